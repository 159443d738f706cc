//! The memory that two processes share: a sealed memfd from each, with a header of words and then a ring.
//!
//! # Invariants
//!
//! - Every byte of a mapping can be accessed without a signal. Its file is ordinary memory that is allocated whole, and
//!   the seals keep anyone from shrinking it or punching a hole in it.
//! - Only its maker's one mapping can write to a file, which `F_SEAL_FUTURE_WRITE` sees to.
//! - No reference to a ring's bytes is ever formed, since the peer may change its own at any moment. They are copied, and
//!   any value will do. Words are accessed only as atomics.
//! - A forked child inherits no mapping, and may put something else at its address. There nothing is accessed or unmapped.
#![allow(unsafe_code)]

use crate::io::system::Process;
use crate::ring::{Memory, Word, Words};
use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering, fence};

/// Each word has cache lines of its own.
const WORD_STRIDE: usize = 128;
const HEADER_LEN: usize = 4096;
const SEALS: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW).union(SealFlags::FUTURE_WRITE).union(SealFlags::SEAL);

struct Mapping {
    start: *mut u8,
    ring_len: usize,
    process: Process,
}

// SAFETY: the memory belongs to no thread.
unsafe impl Send for Mapping {}
// SAFETY: shared access only reads the ring, or uses atomics.
unsafe impl Sync for Mapping {}

impl Mapping {
    fn new(file: &OwnedFd, ring_len: usize, access: ProtFlags) -> io::Result<Self> {
        let (len, flags, process) = (HEADER_LEN + ring_len, MapFlags::SHARED | MapFlags::POPULATE, Process::current());
        // SAFETY: the kernel picks an address that nothing else has.
        let start = unsafe { mm::mmap(std::ptr::null_mut(), len, access, flags, file, 0)? };
        let mapping = Self { start: start.cast(), ring_len, process };
        // SAFETY: it is the range just mapped, and the advice changes nothing in this process.
        unsafe { mm::madvise(start, len, Advice::LinuxDontFork)? };
        Ok(mapping)
    }

    fn word(&self, word: Word) -> Option<&AtomicU32> {
        let address = self.start.wrapping_add(word as usize * WORD_STRIDE).cast();
        // SAFETY: it is aligned, lies in the header, and is mapped for as long as `self` lives in this process.
        self.process.is_current().then(|| unsafe { AtomicU32::from_ptr(address) })
    }

    fn bytes(&self, offset: usize, len: usize) -> Option<*mut u8> {
        assert!(offset <= self.ring_len && len <= self.ring_len - offset);
        (len > 0 && self.process.is_current()).then(|| self.start.wrapping_add(HEADER_LEN + offset))
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.process.is_current() {
            // SAFETY: it is this value's own range, and nothing borrows from it any more.
            _ = unsafe { mm::munmap(self.start.cast(), HEADER_LEN + self.ring_len) };
        }
    }
}

/// What this side writes, before it has the peer's.
pub struct OwnMemory(Mapping);

impl OwnMemory {
    /// Also returns the file to pass to the peer.
    pub fn new(ring_len: usize) -> io::Result<(Self, OwnedFd)> {
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: it writes one `rlimit`.
        unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &mut limit) };
        if limit.rlim_cur < (HEADER_LEN + ring_len) as libc::rlim_t {
            // The limit holds for a memfd too, and trying would raise SIGXFSZ.
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let file = fs::memfd_create("taskwire", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::fallocate(&file, FallocateFlags::empty(), 0, (HEADER_LEN + ring_len) as u64)?;
        let mapping = Mapping::new(&file, ring_len, ProtFlags::READ | ProtFlags::WRITE)?;
        fs::fcntl_add_seals(&file, SEALS)?;
        Ok((Self(mapping), file))
    }

    /// Maps the peer's `file`, if that keeps the invariants and has a ring of this length.
    pub fn join(self, file: &OwnedFd, ring_len: usize) -> io::Result<Mappings> {
        // The seals come first, since only they make the rest stay true.
        let (seals, status, len) = (fs::fcntl_get_seals(file)?, fs::fstat(file)?, (HEADER_LEN + ring_len) as i128);
        let is_ordinary = i128::from(fs::fstatfs(file)?.f_type) == libc::TMPFS_MAGIC.into();
        let is_whole = i128::from(status.st_size) == len && i128::from(status.st_blocks) * 512 >= len;
        if !(seals.contains(SEALS) && is_ordinary && is_whole) {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "the peer's memory is not sealed and whole"));
        }
        Ok(Mappings(Arc::new(Headers { own: self.0, peer: Mapping::new(file, ring_len, ProtFlags::READ)? })))
    }
}

/// Both mappings, as far as their words go.
pub struct Headers {
    own: Mapping,
    peer: Mapping,
}

impl Words for Headers {
    fn store(&self, word: Word, position: u32) {
        self.own.word(word).inspect(|word| word.store(position, Ordering::Release));
    }

    fn load(&self, word: Word) -> u32 {
        // Only a relaxed load is sure not to write, which read-only memory would not bear.
        let position = self.peer.word(word).map_or(0, |word| word.load(Ordering::Relaxed));
        fence(Ordering::Acquire);
        position
    }
}

/// Both mappings, and the one right to write to this side's ring.
pub struct Mappings(Arc<Headers>);

impl Mappings {
    /// False in a forked child.
    pub fn are_present(&self) -> bool {
        self.0.own.process.is_current()
    }
}

impl Memory for Mappings {
    type Words = Headers;

    fn words(&self) -> &Arc<Headers> {
        &self.0
    }

    fn own_len(&self) -> usize {
        self.0.own.ring_len
    }

    fn peer_len(&self) -> usize {
        self.0.peer.ring_len
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) {
        if let Some(to) = self.0.own.bytes(offset, bytes.len()) {
            // SAFETY: the range is mapped for writing, no reference overlaps it, and only `&mut self` writes there.
            unsafe { to.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        }
    }

    fn read(&self, offset: usize, into: &mut [u8]) {
        if let Some(from) = self.0.peer.bytes(offset, into.len()) {
            // SAFETY: the range is mapped, no reference overlaps it, and any value is a valid byte.
            unsafe { from.copy_to_nonoverlapping(into.as_mut_ptr(), into.len()) };
            // Or the compiler could put a second read of the ring in the place of a read of the copy.
            std::hint::black_box(into);
        }
    }
}
