//! Where operating systems differ, and the calls that have no safe wrapper.

use mio::net::TcpStream;
use std::io::{self, IoSlice};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// How many forks lie between the first use of a [`Process`] and this process. Asking for the process's id instead
/// would cost each write another system call.
static FORKS: AtomicU32 = AtomicU32::new(0);

/// The process that a poller and its sockets belong to. A forked child shares them with it, so whatever the child did
/// to them, other than closing its descriptors, would be done to its parent.
pub(super) struct Process(AtomicU32);

impl Process {
    pub fn current() -> Self {
        #[cfg(unix)]
        count_forks();
        Self(FORKS.load(Relaxed).into())
    }

    pub fn is_current(&self) -> bool {
        self.0.load(Relaxed) == FORKS.load(Relaxed)
    }

    pub fn take_over(&self) {
        self.0.store(FORKS.load(Relaxed), Relaxed);
    }
}

#[cfg(unix)]
#[expect(unsafe_code, reason = "no safe wrapper has this call")]
fn count_forks() {
    extern "C" fn in_child() {
        FORKS.fetch_add(1, Relaxed);
    }
    static ONCE: std::sync::Once = std::sync::Once::new();
    // SAFETY: the handler only adds to an atomic, which is safe after a fork.
    ONCE.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
}

/// Writes without raising SIGPIPE, which a host program need not be ignoring.
#[cfg(all(unix, not(target_vendor = "apple")))]
pub(super) fn send(stream: &TcpStream, slices: &[IoSlice<'_>]) -> io::Result<usize> {
    let socket = socket2::SockRef::from(stream);
    stream.try_io(|| match slices {
        [only] => socket.send_with_flags(only, libc::MSG_NOSIGNAL),
        _ => socket.send_vectored_with_flags(slices, libc::MSG_NOSIGNAL),
    })
}

/// Apple's sockets have `SO_NOSIGPIPE` instead, and Windows has no such signal.
#[cfg(not(all(unix, not(target_vendor = "apple"))))]
pub(super) fn send(mut stream: &TcpStream, slices: &[IoSlice<'_>]) -> io::Result<usize> {
    io::Write::write_vectored(&mut stream, slices)
}

/// Whether a failed `connect` has only not finished yet.
pub(super) fn is_in_progress(error: &io::Error) -> bool {
    #[cfg(unix)]
    if error.raw_os_error() == Some(libc::EINPROGRESS) {
        return true;
    }
    error.kind() == io::ErrorKind::WouldBlock
}

/// Whether an error of `accept` says nothing of the next connection.
pub(super) fn concerns_one_connection(error: &io::Error) -> bool {
    use io::ErrorKind::*;
    // Linux passes on whatever has already gone wrong with the new connection; see accept(2).
    #[cfg(any(target_os = "linux", target_os = "android"))]
    if let Some(libc::EPROTO | libc::ENOPROTOOPT | libc::EHOSTDOWN | libc::ENONET | libc::EOPNOTSUPP | libc::EPERM) =
        error.raw_os_error()
    {
        return true;
    }
    matches!(
        error.kind(),
        ConnectionAborted
            | ConnectionReset
            | Interrupted
            | TimedOut
            | NetworkDown
            | NetworkUnreachable
            | HostUnreachable
    )
}

/// The cap on a listener's backlog, where the system tells.
pub(super) fn longest_backlog() -> Option<u64> {
    let path = cfg!(target_os = "linux").then_some("/proc/sys/net/core/somaxconn")?;
    std::fs::read_to_string(path).ok()?.trim().parse().ok()
}

/// How many bytes have been written that the peer's host is not known to have.
#[cfg(any(target_os = "linux", target_os = "android"))]
#[expect(unsafe_code, reason = "no safe wrapper has this call")]
pub(super) fn undelivered(stream: &TcpStream) -> Option<usize> {
    let mut bytes: libc::c_int = 0;
    // SAFETY: the descriptor is open, and this request writes one `c_int`.
    let status = unsafe { libc::ioctl(std::os::fd::AsRawFd::as_raw_fd(stream), libc::TIOCOUTQ, &mut bytes) };
    bytes.try_into().ok().filter(|_| status == 0)
}

/// Does to the connection what closing its last descriptor would, since a forked child may hold another.
#[cfg(unix)]
pub(super) fn disconnect(stream: &TcpStream) {
    // Unread input calls for a reset. An orderly end would tell a peer in JStorm's format that all of it was read.
    let has_unread = stream.peek(&mut [0]).is_ok_and(|unread| unread > 0);
    if has_unread || socket2::SockRef::from(stream).linger().is_ok_and(|it| it == Some(std::time::Duration::ZERO)) {
        // Connecting to no address dissolves a connection; see connect(2).
        #[cfg(any(target_os = "linux", target_os = "android"))]
        let _ = rustix::net::connect_unspec(stream);
    } else {
        // It fails only if the connection has ended already.
        _ = stream.shutdown(std::net::Shutdown::Both);
    }
}

#[cfg(not(unix))]
pub(super) fn disconnect(_: &TcpStream) {}

/// The number that stands for a network interface in an IPv6 scope.
#[cfg(target_os = "linux")]
pub(super) fn interface_index(name: &str) -> io::Result<u32> {
    let any_socket = socket2::Socket::new(socket2::Domain::IPV6, socket2::Type::DGRAM, None);
    let index = any_socket.and_then(|socket| Ok(rustix::net::netdevice::name_to_index(socket, name)?));
    index.map_err(|cause| io::Error::other(format!("cannot find the interface {name:?}: {cause}")))
}

#[cfg(all(unix, not(target_os = "linux")))]
#[expect(unsafe_code, reason = "no safe wrapper has this call")]
pub(super) fn interface_index(name: &str) -> io::Result<u32> {
    let text = std::ffi::CString::new(name)?;
    // SAFETY: `text` ends with a zero, and outlives the call.
    match unsafe { libc::if_nametoindex(text.as_ptr()) } {
        0 => Err(io::Error::other(format!("cannot find the interface {name:?}: {}", io::Error::last_os_error()))),
        index => Ok(index),
    }
}

#[cfg(not(unix))]
pub(super) fn interface_index(name: &str) -> io::Result<u32> {
    Err(io::Error::new(io::ErrorKind::Unsupported, format!("this system needs the number of the interface {name:?}")))
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;
    use std::net::{Shutdown, TcpListener};

    /// Whether `write` raises SIGPIPE. On a thread that blocks it, the signal stays pending.
    #[expect(unsafe_code, reason = "std has no calls for signals")]
    fn raises_sigpipe(write: impl FnOnce() -> io::Result<usize> + Send) -> bool {
        // SAFETY: a set of signals is plain data, and each call gets a valid one.
        let probe = || unsafe {
            let mut signals = std::mem::zeroed();
            libc::sigaddset(&mut signals, libc::SIGPIPE);
            libc::pthread_sigmask(libc::SIG_BLOCK, &signals, std::ptr::null_mut());
            assert_eq!(write().unwrap_err().kind(), io::ErrorKind::BrokenPipe);
            libc::sigpending(&mut signals);
            libc::sigismember(&signals, libc::SIGPIPE) == 1
        };
        std::thread::scope(|scope| scope.spawn(probe).join().unwrap())
    }

    #[test]
    fn no_write_raises_sigpipe() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let stream = TcpStream::from_std(std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap());
        stream.shutdown(Shutdown::Write).unwrap();
        let slices = [IoSlice::new(b"a"); 2];
        assert!(!raises_sigpipe(|| send(&stream, &slices[..1])) && !raises_sigpipe(|| send(&stream, &slices)));
        assert!(raises_sigpipe(|| socket2::SockRef::from(&stream).send_vectored(&slices)), "the probe is blind");
    }
}
