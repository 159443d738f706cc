//! The decoder of JStorm's format.

use crate::dice::Dice;
use taskwire::internals::jstorm::{Decoder, Item};
use taskwire::internals::wire::WireError;

/// What the decoder made of a stream.
#[derive(Debug, Default, PartialEq)]
struct Outcome {
    /// The whole frames, encoded again.
    frames: Vec<u8>,
    fault: Option<WireError>,
    is_midway: bool,
}

fn decode(stream: &[u8], step: usize, max_len: usize) -> Outcome {
    let (mut decoder, mut outcome, mut payload) = (Decoder::new(max_len), Outcome::default(), Vec::new());
    for mut input in stream.chunks(step) {
        loop {
            match decoder.next(&mut input) {
                Ok(Some(Item::Mark(mark))) => outcome.frames.extend(mark.encode()),
                Ok(Some(Item::Part(part))) => {
                    assert!(part.header.len <= max_len && part.offset == payload.len());
                    assert!(part.header.len == 0 || !part.bytes.is_empty());
                    payload.extend(part.bytes);
                    if part.is_last() {
                        outcome.frames.extend(part.header.encode());
                        outcome.frames.append(&mut payload);
                    }
                }
                Ok(None) => break assert!(input.is_empty()),
                Err(fault) => return Outcome { fault: Some(fault), ..outcome },
            }
        }
    }
    Outcome { is_midway: decoder.is_midway(), ..outcome }
}

/// Any stream decodes the same however it is split, and its frames encode to the bytes that they came from.
pub fn jstorm_decoder(input: &[u8]) {
    let mut dice = Dice::Scripted(input);
    let (step, max_len) = (dice.size(1..=32), dice.pick(&[16, 64 * 1024, usize::MAX]));
    let stream = dice.bytes(usize::MAX);
    let whole = decode(stream, usize::MAX, max_len);
    assert_eq!(decode(stream, step, max_len), whole);
    assert!(stream.starts_with(&whole.frames));
    assert_eq!(whole.frames.len() < stream.len(), whole.is_midway || whole.fault.is_some());
}
