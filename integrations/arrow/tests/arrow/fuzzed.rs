//! The body of the fuzz target, which the tests also run.

use arrow_array::Array;
use taskwire::checkpoint::Input;
use taskwire::{Bytes, TaskId};
use taskwire_arrow::Decoder;

/// What each of Arrow's messages starts with. Cutting there lets the fuzzer change a message's length freely.
const START: [u8; 4] = [0xff; 4];

/// Decodes `stream` as one channel's messages, and says whether it was valid. It panics if the decoder gives an invalid
/// array, or cannot read what it has saved.
pub fn receive(stream: &[u8]) -> bool {
    let input = Input::new(TaskId(1), TaskId(2));
    let mut decoder = Decoder::new().max_expansion(1 << 16);
    for payload in messages(stream) {
        let Ok(batch) = decoder.replay(input, Bytes::copy_from_slice(payload)) else { return false };
        for column in batch.iter().flat_map(|batch| batch.columns()) {
            column.to_data().validate_full().expect("the decoder gave an invalid array");
            assert!(column.logical_nulls().is_none_or(|nulls| nulls.len() == column.len()));
        }
    }
    let mut restored = Decoder::new();
    for (input, payload) in decoder.save() {
        restored.replay(input, payload).expect("cannot restore");
    }
    true
}

pub fn messages(mut stream: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || stream.split_off(..first_len(stream)).filter(|message| !message.is_empty()))
}

/// The next message starts on a boundary of 64 bytes, with metadata that fills a whole number of them.
fn first_len(stream: &[u8]) -> usize {
    let is_start = |rest: &[u8]| matches!(rest.strip_prefix(&START), Some([low, _, 0, 0, ..]) if low % 64 == 56);
    (64..stream.len()).step_by(64).find(|&at| is_start(&stream[at..])).unwrap_or(stream.len())
}
