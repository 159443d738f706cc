//! Recycles large buffers. Fresh ones cost a page fault per 4 KiB and have to be zeroed before a read.

use crate::alignment::Alignment;
use bytes::Bytes;
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut, Range, RangeInclusive};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

/// Below this the allocator is as fast; above it a few buffers would fill the pool.
const POOLED_SIZES: RangeInclusive<usize> = 4 * 1024..=4 * 1024 * 1024;
/// The most that a pool keeps idle.
pub(crate) const POOL_BYTES: usize = 16 * 1024 * 1024;

/// The most that is lent to buffers of which a small part may keep the whole alive.
const PINNABLE_BYTES: usize = 16 * 1024 * 1024;

/// Buffers above the pooled sizes that are kept for the next such message: one for each way.
const SPARES: usize = 2;
const SPARE_LIFE: Duration = Duration::from_secs(1);

/// A shared store of idle buffers, by size class.
#[derive(Clone, Default)]
pub struct BufferPool(Arc<Store>);

#[derive(Default)]
struct Store {
    shelves: Mutex<Shelves>,
    has_spares: AtomicBool,
}

#[derive(Default)]
struct Shelves {
    by_size: BTreeMap<usize, Vec<Vec<u8>>>,
    bytes: usize,
    pinnable_bytes: usize,
    /// Each with the time at which it was first seen idle.
    spares: Vec<(Vec<u8>, Option<Instant>)>,
}

impl BufferPool {
    /// The size of the buffer that [`take`](Self::take) returns for `len`: at most a quarter more.
    pub(crate) fn capacity_for(len: usize) -> usize {
        if POOLED_SIZES.contains(&len) { len.next_multiple_of(1 << (len.ilog2() - 2)) } else { len }
    }

    /// A buffer of at least `len` bytes, which holds whatever its last user left.
    pub(crate) fn take(&self, len: usize) -> Buffer {
        let size = Self::capacity_for(len);
        if size < *POOLED_SIZES.start() {
            return Buffer { bytes: vec![0; size], home: None, is_pinnable: false };
        }
        let idle = if POOLED_SIZES.contains(&size) { self.0.shelves.lock().take(size) } else { self.take_spare(size) };
        Buffer { bytes: idle.unwrap_or_else(|| vec![0; size]), home: Some(self.clone()), is_pinnable: false }
    }

    /// Room for a payload of exactly `len` bytes.
    pub(crate) fn take_aligned(&self, len: usize, alignment: Alignment) -> AlignedBuffer {
        let buffer = self.take(len + alignment.most_padding());
        let start = alignment.padding(buffer.as_ptr(), len);
        AlignedBuffer { buffer, range: start..start + len }
    }

    fn take_spare(&self, size: usize) -> Option<Vec<u8>> {
        let (mut spare, _) = self.0.shelves.lock().spares.pop()?;
        // An allocator resizes so large a block by remapping it, which keeps its pages.
        spare.reserve_exact(size.saturating_sub(spare.len()));
        spare.resize(size, 0);
        spare.shrink_to_fit();
        Some(spare)
    }

    /// Connections call this in every turn, and their heartbeats see to it that there are turns.
    pub(crate) fn free_idle_spares(&self, now: Instant) {
        if self.0.has_spares.load(Ordering::Relaxed) {
            let mut shelves = self.0.shelves.lock();
            let idle: Vec<_> =
                shelves.spares.extract_if(.., |(_, since)| now >= *since.get_or_insert(now) + SPARE_LIFE).collect();
            self.0.has_spares.store(!shelves.spares.is_empty(), Ordering::Relaxed);
            // Unmapping takes milliseconds, which others should not wait for.
            drop(shelves);
            drop(idle);
        }
    }

    pub(crate) fn copy(&self, bytes: &[u8]) -> Bytes {
        if bytes.len() < *POOLED_SIZES.start() {
            return Bytes::copy_from_slice(bytes);
        }
        let mut buffer = self.take(bytes.len());
        buffer[..bytes.len()].copy_from_slice(bytes);
        buffer.freeze(bytes.len())
    }
}

impl Shelves {
    fn take(&mut self, size: usize) -> Option<Vec<u8>> {
        let buffer = self.by_size.get_mut(&size)?.pop()?;
        self.bytes -= size;
        Some(buffer)
    }

    fn put(&mut self, buffer: Vec<u8>) {
        self.bytes += buffer.len();
        self.by_size.entry(buffer.len()).or_default().push(buffer);
        // Evicting from the fullest shelf lets the pool follow a change of workload.
        while self.bytes > POOL_BYTES {
            let fullest = self.by_size.iter().max_by_key(|(size, shelf)| *size * shelf.len());
            let Some((&size, _)) = fullest else { break };
            self.take(size);
        }
    }
}

/// Returns to its pool when dropped.
pub(crate) struct Buffer {
    bytes: Vec<u8>,
    home: Option<BufferPool>,
    is_pinnable: bool,
}

impl Buffer {
    /// Shares the first `len` bytes.
    pub fn freeze(self, len: usize) -> Bytes {
        let mut bytes = Bytes::from_owner(self);
        bytes.truncate(len);
        bytes
    }

    /// Counts the whole buffer, for as long as any part of it lives, if the allowance for that has room.
    pub fn make_pinnable(&mut self) -> bool {
        if let Some(pool) = self.home.as_ref().filter(|_| !self.is_pinnable) {
            let mut shelves = pool.0.shelves.lock();
            self.is_pinnable = shelves.pinnable_bytes + self.bytes.len() <= PINNABLE_BYTES;
            shelves.pinnable_bytes += if self.is_pinnable { self.bytes.len() } else { 0 };
        }
        self.is_pinnable
    }

    /// A pointer that stays valid, unlike one from a slice, when the buffer moves.
    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        self.bytes.as_mut_ptr()
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.bytes
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Some(pool) = &self.home {
            let mut shelves = pool.0.shelves.lock();
            shelves.pinnable_bytes -= if self.is_pinnable { self.bytes.len() } else { 0 };
            if POOLED_SIZES.contains(&self.bytes.len()) {
                shelves.put(std::mem::take(&mut self.bytes));
            } else if shelves.spares.len() < SPARES {
                shelves.spares.push((std::mem::take(&mut self.bytes), None));
                pool.0.has_spares.store(true, Ordering::Relaxed);
            }
        }
    }
}

/// The part of a buffer that one payload takes.
pub(crate) struct AlignedBuffer {
    buffer: Buffer,
    range: Range<usize>,
}

impl AlignedBuffer {
    pub fn payload(&mut self) -> &mut [u8] {
        &mut self.buffer[self.range.clone()]
    }

    pub fn freeze(self) -> Bytes {
        let mut bytes = self.buffer.freeze(self.range.end);
        bytes::Buf::advance(&mut bytes, self.range.start);
        bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_class_wastes_at_most_a_quarter_and_is_its_own_class() {
        for len in (0..5_000_000).step_by(997) {
            let size = BufferPool::capacity_for(len);
            assert!(size >= len && size - len <= len / 4, "{len} became {size}");
            assert_eq!(BufferPool::capacity_for(size), size);
        }
    }

    #[test]
    fn only_so_many_buffers_can_be_pinned_at_once() {
        let pool = BufferPool::default();
        let mut buffers: Vec<_> = (0..20).map(|_| pool.take(1 << 20)).collect();
        buffers.retain_mut(Buffer::make_pinnable);
        assert_eq!(buffers.len(), PINNABLE_BYTES >> 20);
        assert!(!pool.take(8192).make_pinnable());
        buffers.pop();
        assert!(pool.take(8192).make_pinnable());
    }

    #[test]
    fn a_few_huge_buffers_serve_any_huge_size_until_they_have_been_idle() {
        let (pool, now) = (BufferPool::default(), Instant::now());
        let spares = || pool.0.shelves.lock().spares.len();
        drop([5, 6, 7].map(|mebibytes| pool.copy(&vec![7; mebibytes << 20])));
        assert_eq!(spares(), SPARES);
        for size in [5 << 20, 9 << 20] {
            let buffer = pool.take(size);
            assert_eq!((buffer[0], buffer.len(), buffer.bytes.capacity()), (7, size, size));
        }
        pool.free_idle_spares(now);
        pool.free_idle_spares(now + SPARE_LIFE / 2);
        assert_eq!(spares(), SPARES);
        pool.free_idle_spares(now + SPARE_LIFE);
        assert_eq!(spares(), 0);
    }

    #[test]
    fn a_full_pool_makes_room_for_a_new_size() {
        let pool = BufferPool::default();
        drop((0..40).map(|_| pool.take(1 << 20)).collect::<Vec<_>>());
        assert_eq!(pool.0.shelves.lock().bytes, POOL_BYTES);
        pool.take(8192)[0] = 7;
        assert_eq!(pool.take(8192)[0], 7);
        assert!(pool.0.shelves.lock().bytes <= POOL_BYTES);
    }
}
