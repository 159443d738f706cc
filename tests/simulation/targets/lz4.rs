//! Compressed frames.

use super::codec::{Frames, link, read_all};
use super::invent;
use crate::dice::Dice;
use taskwire::internals::BufferPool;
use taskwire::internals::wire::{
    FrameBuilder, FrameKind, FrameReader, HEADER_LEN, Header, MAGIC, MAX_BODY_LEN, Options, Record, Seq, WireError,
    compress,
};

/// What a session with compression makes of `frames`.
pub fn expand(frames: &[u8], pool: &BufferPool, step: usize) -> (Frames, Option<WireError>) {
    let mut reader = FrameReader::new(pool.clone());
    reader.agree(Options { lz4: true, ..Options::default() });
    // The first frame lifts the limit that a stranger has.
    let (mut read, error) = read_all(reader, &[&MAGIC[..], &link(&[]).to_vec(), frames].concat(), step);
    (read.split_off(1), error)
}

/// A frame whose checksums are right, whatever it claims and holds.
pub fn claiming(len: u32, block: &[u8]) -> Vec<u8> {
    let body = [&len.to_le_bytes(), block].concat();
    let header = Header { kind: FrameKind::Compressed, body_len: body.len() as u32, body_crc: crc32fast::hash(&body) };
    [&header.encode()[..], &body].concat()
}

/// Any block expands to exactly what it claims or is a violation, and never shows what a pooled buffer held before.
pub fn decompressor(input: &[u8]) {
    let dice = &mut Dice::Scripted(input);
    let (step, used, seed_len) = (dice.pick(&[usize::MAX, 100, 7]), BufferPool::default(), dice.size(1..=40));
    let bytes: Vec<_> = dice.bytes(seed_len).iter().copied().cycle().take(dice.size(0..=9000)).collect();
    let mut plain = FrameBuilder::data(Seq(1));
    plain.record(&Record::Fragment { channel: invent::channel(dice), bytes: &bytes });
    let plain = plain.finish();
    let body = plain.to_vec().split_off(HEADER_LEN);
    let mut block = Vec::new();
    if let Some(compressed) = compress(&plain, &used) {
        assert!(compressed.wire_len() < plain.wire_len());
        assert_eq!(expand(&compressed.to_vec(), &used, step), (vec![(FrameKind::Data, body.clone())], None));
        block = compressed.to_vec().split_off(HEADER_LEN + 4);
    }

    let claimed = if dice.one_in(2) { invent::number(dice) as u32 } else { body.len() as u32 };
    while !dice.is_spent() {
        let (at, removed, added) = (dice.size(0..=block.len()), dice.size(0..=3), dice.size(0..=15));
        block.splice(at..block.len().min(at + removed), dice.bytes(added).iter().copied());
    }
    let frame = claiming(claimed, &block);
    let outcome = expand(&frame, &used, step);
    assert_eq!(outcome, expand(&frame, &BufferPool::default(), usize::MAX));
    match (&outcome.0[..], outcome.1) {
        ([(FrameKind::Data, body)], None) => assert!(body.len() == claimed as usize && body.len() <= MAX_BODY_LEN),
        ([], Some(WireError::Violation(_))) => {}
        other => panic!("{other:?}"),
    }
}
