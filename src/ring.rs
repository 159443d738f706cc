//! A byte stream between two processes, as a ring in shared memory for each way.
//!
//! Each side writes only to memory of its own: its ring, and four [`Word`]s. The peer can change its own at any moment,
//! so a side keeps its positions privately, checks each of the peer's as it loads it, and copies bytes out before anyone
//! looks at them.
//!
//! A side that is about to sleep announces the position that it waits at, fences, and looks again. A side that has moved
//! publishes its position, fences, and rings the peer's bell if it has passed the announced one. Of the two fences one
//! comes first, so either the sleeper sees the move or the mover sees the announcement.

use crate::sync::{Ordering, fence};
use std::io::{self, IoSlice, IoSliceMut};
use std::sync::{Arc, Weak};

/// What a side tells its peer. Each is a position, which counts bytes and wraps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Word {
    /// How far it has written its own ring.
    Written,
    /// How far it has read the peer's.
    Read,
    /// It wants the bell once the peer has written past here.
    AwaitsWritten,
    /// It wants the bell once the peer has read past here.
    AwaitsRead,
}

/// The words of both sides.
pub trait Words: Send + Sync + 'static {
    /// Sets one of this side's, with `Release`.
    fn store(&self, word: Word, position: u32);

    /// Gets one of the peer's, with `Acquire`.
    fn load(&self, word: Word) -> u32;
}

/// The memory of both sides. The length of each ring is a power of two.
pub trait Memory {
    /// The part that another thread may use meanwhile.
    type Words: Words;

    /// That part.
    fn words(&self) -> &Arc<Self::Words>;

    /// The length of this side's ring.
    fn own_len(&self) -> usize;

    /// The length of the peer's.
    fn peer_len(&self) -> usize;

    /// Copies into this side's ring.
    fn write(&mut self, offset: usize, bytes: &[u8]);

    /// Copies out of the peer's.
    fn read(&self, offset: usize, into: &mut [u8]);
}

/// One side's end of the stream. It never blocks.
pub struct Rings<M> {
    memory: M,
    written: u32,
    read: u32,
    /// The peer's [`Word::Read`] when it was last loaded. Each load costs a cache miss, so it waits until room is short.
    peer_read: u32,
    owes_bell: bool,
}

impl<M: Memory> Rings<M> {
    /// This side's words have to be zero.
    pub fn new(memory: M) -> Self {
        Self { memory, written: 0, read: 0, peer_read: 0, owes_bell: false }
    }

    /// What it lies in.
    pub fn memory(&self) -> &M {
        &self.memory
    }

    /// Whether the calls since the last time have to wake the peer.
    pub fn take_bell(&mut self) -> bool {
        std::mem::take(&mut self.owes_bell)
    }

    /// Writes as much as there is room for. After `WouldBlock` the peer rings when there is more.
    pub fn write(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        let (len, start) = (self.memory.own_len(), self.written);
        let mut room = self.room_for(slices.iter().map(|slice| slice.len()).sum())?;
        for slice in slices {
            let (bytes, offset) = (&slice[..slice.len().min(room)], self.written as usize & (len - 1));
            let (first, wrapped) = bytes.split_at(bytes.len().min(len - offset));
            self.memory.write(offset, first);
            self.memory.write(0, wrapped);
            self.written = self.written.wrapping_add(bytes.len() as u32);
            room -= bytes.len();
        }
        Ok(self.publish(Word::Written, Word::AwaitsWritten, start, self.written))
    }

    fn room_for(&mut self, wanted: usize) -> io::Result<usize> {
        let len = self.memory.own_len();
        let known = len - self.written.wrapping_sub(self.peer_read) as usize;
        let room = if known >= wanted { known } else { self.load_room()? };
        if room > 0 {
            return Ok(room);
        }
        // Waking when half is free leaves the peer something to read meanwhile, and is worth the wake-up.
        self.memory.words().store(Word::AwaitsRead, self.written.wrapping_sub(len as u32 / 2));
        fence(Ordering::SeqCst);
        some(self.load_room()?)
    }

    fn load_room(&mut self) -> io::Result<usize> {
        let (len, peer_read) = (self.memory.own_len(), self.memory.words().load(Word::Read));
        let used = distance(peer_read, self.written, len)?;
        self.peer_read = peer_read;
        Ok(len - used)
    }

    /// Reads as much as has come. After `WouldBlock` only a [`Watch`] tells of more.
    pub fn read(&mut self, buffers: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        let (len, start) = (self.memory.peer_len(), self.read);
        let mut unread = some(distance(start, self.memory.words().load(Word::Written), len)?)?;
        for buffer in buffers {
            let (count, offset) = (buffer.len().min(unread), self.read as usize & (len - 1));
            let (first, wrapped) = buffer[..count].split_at_mut(count.min(len - offset));
            self.memory.read(offset, first);
            self.memory.read(0, wrapped);
            self.read = self.read.wrapping_add(count as u32);
            unread -= count;
        }
        Ok(self.publish(Word::Read, Word::AwaitsRead, start, self.read))
    }

    /// Tells the peer of a move, and returns its length.
    fn publish(&mut self, moved: Word, awaited: Word, from: u32, to: u32) -> usize {
        self.memory.words().store(moved, to);
        fence(Ordering::SeqCst);
        self.owes_bell |= self.memory.words().load(awaited).wrapping_sub(from) < to.wrapping_sub(from);
        to.wrapping_sub(from) as usize
    }

    /// Watches for bytes beyond those that have been read.
    pub fn watch(&self) -> Watch {
        Watch { words: Arc::<M::Words>::downgrade(self.memory.words()), read: self.read }
    }
}

fn distance(read: u32, written: u32, len: usize) -> io::Result<usize> {
    let distance = Some(written.wrapping_sub(read) as usize).filter(|distance| *distance <= len);
    distance.ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, "the peer's position is outside its ring"))
}

fn some(count: usize) -> io::Result<usize> {
    if count > 0 { Ok(count) } else { Err(io::ErrorKind::WouldBlock.into()) }
}

/// Lets an event loop look at a ring itself, so that the peer has to ring only when the loop sleeps.
pub struct Watch {
    words: Weak<dyn Words>,
    read: u32,
}

impl Watch {
    /// Whether there is anything to read.
    pub fn has_news(&self) -> bool {
        self.words.upgrade().is_some_and(|words| words.load(Word::Written) != self.read)
    }

    /// Asks for the bell, and then says whether there is anything to read. If there is, the bell may not come.
    pub fn announce(&self) -> bool {
        self.words.upgrade().inspect(|words| words.store(Word::AwaitsWritten, self.read));
        fence(Ordering::SeqCst);
        self.has_news()
    }
}

#[cfg(all(test, loom))]
mod model {
    use super::*;
    use crate::sync::{Signal, explore, spawn};
    use loom::cell::UnsafeCell;
    use loom::sync::atomic::AtomicU32;

    const LEN: usize = 2;

    #[derive(Default)]
    struct Side {
        words: [AtomicU32; 4],
        ring: [UnsafeCell<u8>; LEN],
        bell: Signal,
    }

    /// This side, and the peer's.
    struct Sides(Arc<Side>, Arc<Side>);

    #[expect(unsafe_code)]
    // SAFETY: loom fails the test at any access to a cell that races.
    unsafe impl Sync for Side {}

    impl Words for Sides {
        fn store(&self, word: Word, position: u32) {
            self.0.words[word as usize].store(position, Ordering::Release);
        }

        fn load(&self, word: Word) -> u32 {
            self.1.words[word as usize].load(Ordering::Acquire)
        }
    }

    #[expect(unsafe_code)]
    impl Memory for Arc<Sides> {
        type Words = Sides;

        fn words(&self) -> &Self {
            self
        }

        fn own_len(&self) -> usize {
            LEN
        }

        fn peer_len(&self) -> usize {
            LEN
        }

        fn write(&mut self, offset: usize, bytes: &[u8]) {
            // SAFETY: as above.
            self.0.ring[offset..].iter().zip(bytes).for_each(|(cell, byte)| cell.with_mut(|at| unsafe { *at = *byte }));
        }

        fn read(&self, offset: usize, into: &mut [u8]) {
            // SAFETY: as above.
            self.1.ring[offset..].iter().zip(into).for_each(|(cell, byte)| *byte = cell.with(|at| unsafe { *at }));
        }
    }

    fn ring_if_owed(rings: &mut Rings<Arc<Sides>>) {
        if rings.take_bell() {
            rings.memory.1.bell.set();
        }
    }

    #[test]
    fn neither_side_sleeps_through_bytes_or_room_and_no_byte_is_raced_for() {
        const SENT: [u8; 5] = [1, 2, 3, 4, 5];
        for (write_step, read_step) in [(1, 2), (3, 1)] {
            explore(3, move || {
                let (near, far) = (Arc::<Side>::default(), Arc::<Side>::default());
                let mut reader = Rings::new(Arc::new(Sides(far.clone(), near.clone())));
                let mut writer = Rings::new(Arc::new(Sides(near, far)));
                let writing = spawn(move || {
                    let mut rest = &SENT[..];
                    while !rest.is_empty() {
                        match writer.write(&[IoSlice::new(&rest[..rest.len().min(write_step)])]) {
                            Ok(count) => rest = &rest[count..],
                            Err(_) => writer.memory.0.bell.wait(),
                        }
                        ring_if_owed(&mut writer);
                    }
                });
                let (mut received, mut buffer) = (Vec::new(), [0; LEN]);
                while received.len() < SENT.len() {
                    match reader.read(&mut [IoSliceMut::new(&mut buffer[..read_step])]) {
                        Ok(count) => received.extend(&buffer[..count]),
                        Err(_) if reader.watch().announce() => {}
                        Err(_) => reader.memory.0.bell.wait(),
                    }
                    ring_if_owed(&mut reader);
                }
                writing.join().unwrap();
                assert_eq!(SENT[..], received[..]);
            });
        }
    }
}
