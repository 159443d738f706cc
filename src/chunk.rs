//! A buffer that one thread appends to while others read what it has written.
//!
//! A lock here would cost a second atomic operation per message, and would stall the connection whenever the writer is
//! preempted while holding it.
//!
//! # Invariant
//!
//! An append first *claims* its bytes in `Cursor::claimed`, then writes them, and then publishes them in
//! `Cursor::written` with `Release`. Readers look only below `written`, and those bytes never change again.
//!
//! A claim that finds the chunk sealed writes nothing, and a seal waits for the one claim that can have come before it.
//! So once a seal has returned the appender never touches the buffer again, and a chunk seals itself before it frees the
//! buffer. That is what lets a client take the memory back from a writer that has gone idle.
//!
//! A seal must not wait for a caller's code. So `append_with` keeps the whole chunk alive instead, writes above
//! `written`, and claims and publishes only then.
#![allow(unsafe_code)]

use crate::pool::Buffer;
use crate::sync::{AtomicU64, Ordering, spin_loop, yield_now};
use crate::wire::messages::{self, Extent};
use std::sync::{Arc, Weak};

/// A word holds a length, a message count and two flags, so that one operation both claims room for a message and
/// tells the writer what the reader wants.
const FIELD_BITS: u32 = 30;
const FIELD: u64 = (1 << FIELD_BITS) - 1;
const WATCHED: u64 = 1 << 62;
const SEALED: u64 = 1 << 63;
const FLAGS: u64 = WATCHED | SEALED;

/// Enough for an append on another core to finish. One that takes longer has been preempted.
const SPINS: usize = if cfg!(loom) { usize::MAX } else { 100 };
const CACHE_LINE: usize = 64;
const PREFETCH_DISTANCE: usize = 4 * CACHE_LINE;

/// What a message of this encoded length adds to a word.
#[inline]
fn step(len: usize) -> u64 {
    1 << FIELD_BITS | len as u64
}

#[derive(Default)]
struct Cursor {
    claimed: AtomicU64,
    written: AtomicU64,
}

pub(crate) struct Chunk {
    cursor: Arc<Cursor>,
    start: *mut u8,
    capacity: usize,
    /// Owns the memory. It is never dereferenced, since a reference to all of it would alias the writer's.
    _buffer: Buffer,
}

/// The one handle that can write to a chunk. It does not keep the chunk alive.
pub(crate) struct Appender {
    cursor: Arc<Cursor>,
    start: *mut u8,
    /// The value of `Cursor::written`.
    word: u64,
    capacity: usize,
    chunk: Weak<Chunk>,
}

// SAFETY: `start` points into `_buffer`, which is `Send`, and the invariant keeps accesses through it from racing.
unsafe impl Send for Chunk {}
// SAFETY: as above.
unsafe impl Sync for Chunk {}
// SAFETY: as above.
unsafe impl Send for Appender {}
// SAFETY: `start` is used only through `&mut self`.
unsafe impl Sync for Appender {}

/// What became of an append.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Appended {
    /// The reader will find the message by itself.
    Quietly,
    /// The message is in, and the reader has to be told.
    Watched,
    /// The message is not in: it does not fit, or the chunk is sealed.
    No,
}

impl Appender {
    #[inline]
    pub fn append(&mut self, payload: &[u8]) -> Appended {
        let (at, len) = (self.len(), messages::encoded_len(payload.len()));
        if len > self.capacity - at {
            return Appended::No;
        }
        let Some(flags) = self.claim(len) else { return Appended::No };
        // SAFETY: the claim came before any seal, so the buffer lives until `written` is stored. The range lies within
        // the buffer, which is initialised, and above `written`, where nothing else refers to it.
        let space = unsafe { std::slice::from_raw_parts_mut(self.start.add(at), len) };
        messages::put_prefix(space, payload.len()).copy_from_slice(payload);
        self.publish(len, flags)
    }

    /// Appends a message of `payload_len` bytes that `fill` writes. If the chunk turns out not to take it, the message
    /// comes back in a buffer of its own.
    pub fn append_with(&mut self, payload_len: usize, fill: impl FnOnce(&mut [u8])) -> Result<Appended, Vec<u8>> {
        let (at, len) = (self.len(), messages::encoded_len(payload_len));
        let Some(_chunk) = self.chunk.upgrade().filter(|_| len <= self.capacity - at) else {
            let mut payload = vec![0; payload_len];
            fill(&mut payload);
            return Err(payload);
        };
        // SAFETY: `_chunk` keeps the buffer alive. The range lies within it, and above `written`, which only this
        // appender moves, so nothing else refers to it.
        let space = unsafe { std::slice::from_raw_parts_mut(self.start.add(at), len) };
        let payload = messages::put_prefix(space, payload_len);
        fill(payload);
        self.claim(len).map(|flags| self.publish(len, flags)).ok_or_else(|| payload.to_vec())
    }

    /// Whether a message of this encoded length fits the chunk. A seal may still come between.
    #[inline]
    pub fn has_room_for(&self, len: usize) -> bool {
        len <= self.capacity - self.len() && self.cursor.claimed.load(Ordering::Relaxed) < SEALED
    }

    /// Returns the reader's flags, unless the chunk is sealed.
    #[inline]
    fn claim(&mut self, len: usize) -> Option<u64> {
        let flags = self.cursor.claimed.fetch_add(step(len), Ordering::Acquire) & FLAGS;
        if flags >= SEALED {
            // No second claim, so that the word cannot overflow into its flags.
            self.capacity = self.len();
            return None;
        }
        Some(flags)
    }

    #[inline]
    fn publish(&mut self, len: usize, flags: u64) -> Appended {
        let at = self.len();
        self.word += step(len);
        self.cursor.written.store(self.word, Ordering::Release);
        prefetch_for_writing(self.start.wrapping_add(at + len + PREFETCH_DISTANCE));
        if len > CACHE_LINE {
            prefetch_for_writing(self.start.wrapping_add(at + len + PREFETCH_DISTANCE - CACHE_LINE));
        }
        if flags == 0 { Appended::Quietly } else { Appended::Watched }
    }

    #[inline]
    fn len(&self) -> usize {
        (self.word & FIELD) as usize
    }

    /// Makes the chunk full at `len` bytes, if it is not by then.
    pub fn end_at(&mut self, len: usize) {
        self.capacity = len.clamp(self.len(), self.capacity);
    }
}

impl Chunk {
    pub fn new(mut buffer: Buffer) -> (Arc<Self>, Appender) {
        let (cursor, capacity) = (Arc::<Cursor>::default(), buffer.len().min(FIELD as usize));
        let start = buffer.as_mut_ptr();
        let chunk = Arc::new(Self { cursor: cursor.clone(), start, capacity, _buffer: buffer });
        let appender = Appender { cursor, start, word: 0, capacity, chunk: Arc::downgrade(&chunk) };
        (chunk, appender)
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    pub fn written(&self) -> Extent {
        let word = self.cursor.written.load(Ordering::Acquire);
        Extent { count: (word >> FIELD_BITS & FIELD) as usize, len: (word & FIELD) as usize }
    }

    /// Makes every later append report [`Appended::Watched`], and says whether all earlier ones are written. If not,
    /// one message is on its way that nobody will be told of, and the caller has to look again.
    #[must_use]
    pub fn watch(&self) -> bool {
        let claimed = self.cursor.claimed.fetch_or(WATCHED, Ordering::Acquire);
        let has_landed = |_| {
            let has_landed = self.has_written(claimed);
            if !has_landed {
                spin_loop();
            }
            has_landed
        };
        (0..SPINS).any(has_landed)
    }

    pub fn unwatch(&self) {
        self.cursor.claimed.fetch_and(!WATCHED, Ordering::Relaxed);
    }

    /// Refuses every later append, and waits for one that is under way, which is a copy of a few kilobytes at most.
    pub fn seal(&self) {
        let claimed = self.cursor.claimed.fetch_or(SEALED, Ordering::Acquire);
        while !self.has_written(claimed) {
            yield_now();
        }
    }

    /// Only a chunk's backlog seals it, and after that its destructor. So an earlier seal has returned, and whatever
    /// has been claimed since will never be written.
    fn has_written(&self, claimed: u64) -> bool {
        claimed & SEALED != 0 || self.cursor.written.load(Ordering::Acquire) >= claimed & !FLAGS
    }

    /// All that is written so far.
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: by the invariant these bytes lie within the buffer, their writes happened before the load of the
        // length, and they do not change while `self` lives.
        unsafe { std::slice::from_raw_parts(self.start, self.written().len) }
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        self.seal();
    }
}

/// An atomic operation waits for all earlier stores, so without this each append would wait for the cache misses of
/// the one before.
#[inline]
fn prefetch_for_writing(_address: *const u8) {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    // SAFETY: a prefetch is a hint. It cannot fault and changes no memory, whatever the address.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) _address, options(nostack, preserves_flags, readonly));
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::pool::BufferPool;

    #[test]
    fn a_reader_sees_whole_messages_and_a_seal_splits_them_exactly() {
        for round in 0..200 {
            let (chunk, mut appender) = Chunk::new(BufferPool::default().take(20_000));
            let writer = std::thread::spawn(move || {
                (0..).take_while(|&n: &usize| appender.append(&[n as u8; 3]) == Appended::Quietly).count()
            });
            while chunk.written().count < round * 20 {
                std::thread::yield_now();
            }
            chunk.seal();
            let sealed = chunk.written();
            let expected: Vec<u8> = (0..sealed.count).flat_map(|n| [3, n as u8, n as u8, n as u8]).collect();
            assert_eq!(chunk.bytes(), expected);
            assert_eq!(writer.join().unwrap(), sealed.count);
        }
    }

    #[test]
    fn a_writer_never_touches_a_buffer_that_was_taken_from_it() {
        let pool = BufferPool::default();
        for round in 0..200 {
            let (chunk, mut appender) = Chunk::new(pool.take(1 << 16));
            let writer = std::thread::spawn(move || while appender.append(&[1; 200]) != Appended::No {});
            while chunk.written().count < round {
                std::thread::yield_now();
            }
            drop(chunk);
            let mut reused = pool.take(1 << 16);
            reused.fill(0);
            writer.join().unwrap();
            assert!(reused.iter().all(|&byte| byte == 0), "round {round}");
        }
    }

    #[test]
    fn a_seal_does_not_wait_for_a_closure_whose_message_then_comes_back() {
        let (chunk, mut appender) = Chunk::new(BufferPool::default().take(300));
        assert_eq!(appender.append_with(2, |room| room.fill(1)), Ok(Appended::Quietly));
        let sealed_meanwhile = appender.append_with(3, |room| {
            chunk.seal();
            assert_eq!(chunk.bytes(), [2, 1, 1]);
            drop(chunk);
            room.fill(7);
        });
        assert_eq!(sealed_meanwhile, Err(vec![7; 3]));
        assert_eq!(appender.append_with(1, |room| room.fill(9)), Err(vec![9]));
    }

    #[test]
    fn a_chunk_fills_to_its_last_byte_and_no_further() {
        let (chunk, mut appender) = Chunk::new(BufferPool::default().take(300));
        assert_eq!(appender.append(&[1; 296]), Appended::No);
        assert_eq!(appender.append(&[1; 294]), Appended::Quietly);
        assert!(chunk.watch());
        assert_eq!(appender.append(&[]), Appended::Watched);
        assert_eq!(appender.append(&[]), Appended::No);
        assert_eq!(chunk.written(), Extent { count: 2, len: 300 });
    }
}
