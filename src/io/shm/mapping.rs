//! The memory that two processes share: a sealed memfd for each to write, with a header of words and then a ring.
//! The client makes both, so that a server allocates nothing that a stranger could keep.
//!
//! # Invariants
//!
//! - Every byte of a mapping can be accessed without a signal. Its file is ordinary memory that is allocated whole, and
//!   the seals keep anyone from shrinking it or punching a hole in it.
//! - A side never reads the file that it writes, so nothing that it relies on is within the peer's reach.
//! - No reference to a ring's bytes is ever formed, since the peer may change its own at any moment. They are copied, and
//!   any value will do. Words are accessed only as atomics.
//! - A forked child inherits no mapping, and may put something else at its address. There nothing is accessed or unmapped.
#![allow(unsafe_code)]

use crate::io::system::Process;
use crate::ring::{Memory, Word, Words};
use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags, SeekFrom};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering, fence};

/// The length of the ring that a client writes.
pub const CLIENT_RING: usize = 1 << 20;
/// A server sends only notices and acknowledgements.
pub const SERVER_RING: usize = 1 << 16;

/// Each word has cache lines of its own.
const WORD_STRIDE: usize = 128;
const HEADER_LEN: usize = 4096;
const FIXED_SIZE: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW);
/// No further mapping can write, and no hole can be punched.
const NO_NEW_WRITER: SealFlags = SealFlags::FUTURE_WRITE.union(SealFlags::SEAL);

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
    fn new(file: &OwnedFd, ring_len: usize, access: ProtFlags, flags: MapFlags) -> io::Result<Self> {
        let (len, flags, process) = (HEADER_LEN + ring_len, MapFlags::SHARED | flags, Process::current());
        // SAFETY: the kernel picks an address that nothing else has.
        let start = unsafe { mm::mmap(std::ptr::null_mut(), len, access, flags, file, 0)? };
        let mapping = Self { start: start.cast(), ring_len, process };
        // SAFETY: it is the range just mapped, and the advice changes nothing in this process.
        unsafe { mm::madvise(start, len, Advice::LinuxDontFork)? };
        Ok(mapping)
    }

    fn to_read(file: &OwnedFd, ring_len: usize) -> io::Result<Self> {
        Self::new(file, ring_len, ProtFlags::READ, MapFlags::POPULATE)
    }

    fn to_write(file: &OwnedFd, ring_len: usize, flags: MapFlags) -> io::Result<Self> {
        // This fails for anything but a memfd. Mapping another kind of file could block.
        fs::fcntl_add_seals(file, FIXED_SIZE)?;
        let mapping = Self::new(file, ring_len, ProtFlags::READ | ProtFlags::WRITE, flags)?;
        fs::fcntl_add_seals(file, NO_NEW_WRITER)?;
        check(file, ring_len).map(|()| mapping)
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

/// Fails unless `file` keeps the first invariant.
fn check(file: &OwnedFd, ring_len: usize) -> io::Result<()> {
    let len = (HEADER_LEN + ring_len) as u64;
    // The seals come first, since only they make the rest stay true.
    let is_sound = fs::fcntl_get_seals(file)?.contains(FIXED_SIZE | NO_NEW_WRITER)
        && i128::from(fs::fstatfs(file)?.f_type) == libc::TMPFS_MAGIC.into()
        && fs::seek(file, SeekFrom::Hole(0))? == len
        && fs::seek(file, SeekFrom::End(0))? == len;
    let problem = "the shared memory is not sealed and whole";
    is_sound.then_some(()).ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, problem))
}

fn allocate(ring_len: usize) -> io::Result<OwnedFd> {
    let (len, mut limit) = (HEADER_LEN + ring_len, libc::rlimit { rlim_cur: 0, rlim_max: 0 });
    // SAFETY: it writes one `rlimit`.
    unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &mut limit) };
    if limit.rlim_cur < len as libc::rlim_t {
        // The limit holds for a memfd too, and trying would raise SIGXFSZ.
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    let file = fs::memfd_create("taskwire", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    fs::fallocate(&file, FallocateFlags::empty(), 0, len as u64)?;
    Ok(file)
}

/// A client's memory, until its server has sealed the file that it is going to write.
pub struct Allocated {
    files: [OwnedFd; 2],
    headers: Headers,
}

impl Allocated {
    /// Takes all of the memory now. A page counts as a hole until it has been touched, so both files are populated.
    pub fn new() -> io::Result<Self> {
        let [own, peer] = [allocate(CLIENT_RING)?, allocate(SERVER_RING)?];
        let headers = Headers {
            own: Mapping::to_write(&own, CLIENT_RING, MapFlags::POPULATE)?,
            peer: Mapping::to_read(&peer, SERVER_RING)?,
        };
        Ok(Self { files: [own, peer], headers })
    }

    /// What [`Mappings::of_server`] needs.
    pub fn files(&self) -> [BorrowedFd<'_>; 2] {
        self.files.each_ref().map(AsFd::as_fd)
    }

    /// The server says that it has done its part.
    pub fn confirm(self) -> io::Result<Mappings> {
        check(&self.files[1], SERVER_RING).map(|()| Mappings(self.headers.into()))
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
    /// Maps a client's files, if they keep the invariants.
    pub fn of_server([peer, own]: &[OwnedFd; 2]) -> io::Result<Self> {
        check(peer, CLIENT_RING)?;
        let peer = Mapping::to_read(peer, CLIENT_RING)?;
        // Populating it before it is sealed and checked would fill its holes at our cost.
        Ok(Self(Headers { own: Mapping::to_write(own, SERVER_RING, MapFlags::empty())?, peer }.into()))
    }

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
