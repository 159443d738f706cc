//! What the operators at the two ends of a flow are like.

use std::hint::black_box;

/// A message's sequence number and task.
const SHORTEST: usize = 16;
/// Each takes five cycles and needs the one before, so together they take a microsecond at 3 GHz.
const STEPS: u64 = 600;

/// The switches are constants, so that a scenario pays nothing for one that it leaves off.
#[derive(Clone, Copy)]
pub struct Operator<const VARIES: bool, const COMPUTES: bool> {
    pub mean_size: usize,
}

pub type Uniform = Operator<false, false>;
pub type Varied = Operator<true, false>;
pub type Computing = Operator<true, true>;

impl<const VARIES: bool, const COMPUTES: bool> Operator<VARIES, COMPUTES> {
    pub fn new(mean_size: usize) -> Self {
        Self { mean_size }
    }

    pub fn max_size(self) -> usize {
        if VARIES { self.mean_size + (self.mean_size - SHORTEST) } else { self.mean_size }
    }

    /// Any size up to the largest is equally likely. It is a hash, so the consumer can check it.
    #[inline]
    pub fn size_of(self, seq: u64, task: usize) -> usize {
        if !VARIES {
            return self.mean_size;
        }
        let choices = (self.max_size() - SHORTEST + 1) as u64;
        SHORTEST + ((u64::from(scramble(seq as u32 ^ (task as u32).rotate_right(8))) * choices) >> 32) as usize
    }

    /// Stands in for what an operator does with one message.
    #[inline]
    pub fn compute(self) {
        if COMPUTES {
            arithmetic();
        }
    }
}

/// MurmurHash3's finalizer.
#[inline]
fn scramble(mut bits: u32) -> u32 {
    for (shift, factor) in [(16, 0x85eb_ca6b), (13, 0xc2b2_ae35)] {
        bits = (bits ^ bits >> shift).wrapping_mul(factor);
    }
    bits ^ bits >> 16
}

/// Not inlined, so that every contender runs the same instructions.
#[inline(never)]
fn arithmetic() {
    let mut value = black_box(3_u64);
    for step in 0..STEPS {
        value = value.wrapping_mul(value).rotate_left(23) ^ step;
    }
    black_box(value);
}
