//! The job's input, which can be read again from any position, as a log can.

use std::collections::BTreeMap;

const KEYS: u32 = 1000;
/// How many records lie between two checkpoints. A checkpoint's id is its position in the input.
pub const INTERVAL: u64 = 10_000;

/// How often each key has been seen.
pub type Counts = BTreeMap<u32, u64>;

pub fn key_at(position: u64) -> u32 {
    fastrand::Rng::with_seed(position).u32(..KEYS)
}

/// The worker that counts `key`.
pub fn owner(key: u32, workers: usize) -> usize {
    key as usize % workers
}

/// The right answer for the records before `end`.
pub fn count_directly(end: u64) -> Counts {
    let mut counts = Counts::new();
    (0..end).for_each(|position| *counts.entry(key_at(position)).or_default() += 1);
    counts
}
