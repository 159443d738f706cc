//! A hash that is the same in every process.

use std::hash::{Hash, Hasher};

/// Has no random key, and takes integers by value, so that neither byte order nor the width of `usize` matters.
#[derive(Default)]
pub struct StableHasher(u64);

pub fn stable_hash(value: &(impl Hash + ?Sized)) -> u64 {
    let mut hasher = StableHasher::default();
    value.hash(&mut hasher);
    hasher.finish()
}

/// Differs between programs whose standard libraries feed a hasher differently, or whose byte orders differ. Such
/// workers would send one key to two tasks.
pub fn fingerprint() -> u64 {
    let text = ("longer than a word", 'c', std::path::Path::new("a/b"), std::net::IpAddr::from([1, 2, 3, 4]));
    let lists = (&[1u8, 2][..], [1u32, 2], ["a", "b"], std::collections::BTreeSet::from([1u8]));
    stable_hash(&(text, lists, true, -1i32, -1i128, Some(1u8), None::<u8>, std::time::Duration::new(1, 2)))
}

/// Maps a hash, or any evenly spread number, to an index below `count`.
#[inline]
pub fn spread(hash: u64, count: usize) -> usize {
    ((u128::from(hash) * count as u128) >> 64) as usize
}

/// Differs between runs of a program. The fallback is seeded from the clock.
pub fn random_seed() -> u64 {
    getrandom::u64().unwrap_or_else(|_| fastrand::u64(..))
}

pub const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;

macro_rules! by_value {
    ($($method:ident($kind:ty)),*) => {$(
        #[inline]
        fn $method(&mut self, value: $kind) {
            self.write_u64(value as u64);
        }
    )*};
}

impl Hasher for StableHasher {
    #[inline]
    fn write(&mut self, bytes: &[u8]) {
        for chunk in bytes.chunks(8) {
            self.write_u64(chunk.iter().fold(0, |word, &byte| word << 8 | u64::from(byte)));
        }
    }

    #[inline]
    fn write_u64(&mut self, value: u64) {
        let product = u128::from(self.0 ^ value ^ GOLDEN_RATIO) * u128::from(GOLDEN_RATIO);
        self.0 = product as u64 ^ (product >> 64) as u64;
    }

    fn write_u128(&mut self, value: u128) {
        self.write_u64(value as u64);
        self.write_u64((value >> 64) as u64);
    }

    by_value!(write_u8(u8), write_u16(u16), write_u32(u32), write_usize(usize), write_isize(isize));

    #[inline]
    fn finish(&self) -> u64 {
        (self.0 ^ self.0 >> 32).wrapping_mul(GOLDEN_RATIO)
    }
}
