//! Making sockets, and remembering what each is ready for.

use super::service::Readiness;
use super::system::{self, Process, is_in_progress};
use crate::config::{LinkConfig, ServerConfig};
use crate::endpoint::Stream;
use crate::stats::{SocketBuffers, Stats};
use mio::event::Source;
use mio::net::{TcpListener, TcpStream};
use mio::{Interest, Registry, Token};
use socket2::{Domain, SockRef, Type};
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

/// With epoll a short read proves that the socket is drained. Elsewhere only `WouldBlock` does.
pub(super) const SHORT_READ_DRAINS: bool = cfg!(all(target_os = "linux", not(mio_unsupported_force_poll_poll)));
const BOTH_WAYS: Interest = Interest::READABLE.add(Interest::WRITABLE);

/// Registers sockets with one service's event loop.
#[derive(Clone)]
pub(crate) struct Registrar {
    pub(super) registry: Arc<Registry>,
    pub(super) token: Token,
    pub(super) process: Arc<Process>,
}

impl Registrar {
    pub(super) fn register(&self, source: &mut impl Source, interest: Interest) -> io::Result<()> {
        self.registry.register(source, self.token, interest)
    }

    /// Takes a socket off the poller, and has `end` end it for every process that has a copy. A forked child does
    /// neither to its parent's sockets.
    pub(super) fn close<S: Source>(&self, source: &mut S, end: impl FnOnce(&S)) {
        if self.process.is_current() {
            // It fails only for a socket that was never registered.
            _ = self.registry.deregister(source);
            end(source);
        }
    }
}

/// Buffer sizes go in before `listen` or `connect`, where they still shape the TCP window.
fn new_socket(address: SocketAddr, config: &LinkConfig) -> io::Result<socket2::Socket> {
    let socket = socket2::Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_nonblocking(true)?;
    config.socket_send_buffer.map_or(Ok(()), |size| socket.set_send_buffer_size(size))?;
    config.socket_recv_buffer.map_or(Ok(()), |size| socket.set_recv_buffer_size(size))?;
    Ok(socket)
}

fn configure_stream(socket: &socket2::Socket, config: &LinkConfig) -> io::Result<()> {
    socket.set_tcp_nodelay(config.no_delay)?;
    // A control message cannot overtake what the kernel has taken, which would otherwise be megabytes on a slow link.
    // Some sandboxes lack the option, and nothing depends on it.
    #[cfg(target_os = "linux")]
    let _ = socket.set_tcp_notsent_lowat(crate::wire::FRAME_TARGET as u32);
    #[cfg(target_vendor = "apple")]
    socket.set_nosigpipe(true)?;
    socket.set_keepalive(config.keep_alive)
}

pub(crate) fn listen(address: SocketAddr, config: &ServerConfig) -> io::Result<TcpListener> {
    let socket = new_socket(address, &config.link)?;
    socket.set_reuse_address(config.reuse_address)?;
    socket.bind(&address.into())?;
    socket.listen(config.backlog as i32)?;
    Ok(TcpListener::from_std(socket.into()))
}

/// Notes what the system has made of a listener's settings, which its connections inherit.
pub(crate) fn report_settings(listener: &TcpListener, config: &ServerConfig, stats: &mut Stats) {
    let buffers = buffers(&SockRef::from(listener), &config.link);
    (stats.socket_send_buffer, stats.socket_recv_buffer) = (buffers.send, buffers.recv);
    stats.backlog = system::longest_backlog().map(|cap| cap.min(config.backlog as u64));
}

fn buffers(socket: &socket2::Socket, config: &LinkConfig) -> SocketBuffers {
    SocketBuffers {
        send: config.socket_send_buffer.and_then(|_| socket.send_buffer_size().ok()).map(|size| size as u64),
        recv: config.socket_recv_buffer.and_then(|_| socket.recv_buffer_size().ok()).map(|size| size as u64),
    }
}

/// A non-blocking stream. Events come only on an edge, so it keeps each until a call proves it spent, and until the
/// next one it answers `WouldBlock` without a system call.
pub(crate) struct Socket {
    stream: TcpStream,
    registrar: Registrar,
    is_registered: bool,
    readable: bool,
    writable: bool,
    /// An end or an error may wait behind the data, with no further event.
    hung_up: bool,
    write_half_closed: bool,
}

impl Socket {
    pub fn accepted(stream: TcpStream, config: &LinkConfig, registrar: Registrar) -> io::Result<Self> {
        configure_stream(&SockRef::from(&stream), config)?;
        Ok(Self::new(stream, registrar))
    }

    /// Starts to connect. [`is_connected`](Self::is_connected) tells how it went.
    pub fn connect(address: SocketAddr, config: &LinkConfig, registrar: Registrar) -> io::Result<Self> {
        let socket = new_socket(address, config)?;
        configure_stream(&socket, config)?;
        let can_reach =
            |ip: &IpAddr| ip.is_ipv4() == address.is_ipv4() && (address.ip().is_loopback() || !ip.is_loopback());
        if let Some(ip) = config.source.filter(|ip| !ip.is_unspecified()).filter(can_reach) {
            socket.bind(&SocketAddr::new(ip, 0).into())?;
        }
        match socket.connect(&address.into()) {
            Err(error) if !is_in_progress(&error) => Err(error),
            _ => {
                let mut socket = Self::new(TcpStream::from_std(socket.into()), registrar);
                socket.writable = false;
                socket.register().map(|()| socket)
            }
        }
    }

    fn new(stream: TcpStream, registrar: Registrar) -> Self {
        Self {
            stream,
            registrar,
            is_registered: false,
            readable: true,
            writable: true,
            hung_up: false,
            write_half_closed: false,
        }
    }

    /// Call it from the service's own turn, since the loop drops an event for a service that it does not have yet.
    pub fn register(&mut self) -> io::Result<()> {
        if std::mem::replace(&mut self.is_registered, true) {
            return Ok(());
        }
        self.registrar.register(&mut self.stream, BOTH_WAYS)
    }

    pub fn is_connected(&mut self) -> io::Result<bool> {
        // Until then the calls below prove nothing: Windows names the peer of a connection that is still being made.
        if !self.writable {
            return Ok(false);
        }
        if let Some(error) = self.stream.take_error()? {
            return Err(error);
        }
        match self.stream.peer_addr() {
            // Dialling a free local port can pick that very port as the source, and would keep the server from it.
            Ok(peer) if peer == self.stream.local_addr()? => {
                SockRef::from(&self.stream).set_linger(Some(std::time::Duration::ZERO))?;
                Err(io::ErrorKind::ConnectionRefused.into())
            }
            Ok(_) => Ok(true),
            Err(error) if error.kind() == io::ErrorKind::NotConnected || is_in_progress(&error) => {
                // The event was spurious, and without a call that blocks not every system sends another.
                self.writable = false;
                self.registrar.registry.reregister(&mut self.stream, self.registrar.token, BOTH_WAYS).map(|()| false)
            }
            Err(error) => Err(error),
        }
    }

    /// Its own address, and its peer's.
    #[cfg(target_os = "linux")]
    pub fn ends(&self) -> io::Result<(SocketAddr, SocketAddr)> {
        Ok((self.stream.local_addr()?, self.stream.peer_addr()?))
    }

    #[cfg(target_os = "linux")]
    pub fn registrar(&self) -> &Registrar {
        &self.registrar
    }

    pub fn buffers(&self, config: &LinkConfig) -> SocketBuffers {
        buffers(&SockRef::from(&self.stream), config)
    }

    pub fn half_close(&mut self) -> io::Result<()> {
        if std::mem::replace(&mut self.write_half_closed, true) {
            return Ok(());
        }
        self.stream.shutdown(std::net::Shutdown::Write)
    }

    pub fn note(&mut self, ready: Readiness) {
        self.hung_up |= ready.hung_up;
        self.readable |= ready.readable || self.hung_up;
        self.writable |= ready.writable;
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.registrar.close(&mut self.stream, system::disconnect);
    }
}

impl Stream for Socket {
    #[cfg(any(target_os = "linux", target_os = "android"))]
    fn undelivered(&self) -> Option<usize> {
        system::undelivered(&self.stream)
    }
}

fn while_ready(is_ready: &mut bool, call: impl FnOnce() -> io::Result<usize>) -> io::Result<usize> {
    let outcome = if *is_ready { call() } else { Err(io::ErrorKind::WouldBlock.into()) };
    outcome.inspect_err(|error| *is_ready &= error.kind() != io::ErrorKind::WouldBlock)
}

impl Socket {
    fn read_up_to(&mut self, len: usize, read: impl FnOnce(&mut TcpStream) -> io::Result<usize>) -> io::Result<usize> {
        let read = while_ready(&mut self.readable, || read(&mut self.stream))?;
        if SHORT_READ_DRAINS && read < len && !self.hung_up {
            self.readable = false;
        }
        Ok(read)
    }
}

impl Read for Socket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.read_up_to(buffer.len(), |stream| stream.read(buffer))
    }

    fn read_vectored(&mut self, buffers: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        self.read_up_to(buffers.iter().map(|buffer| buffer.len()).sum(), |stream| stream.read_vectored(buffers))
    }
}

impl Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        while_ready(&mut self.writable, || system::send(&self.stream, slices)).inspect_err(|error| {
            // The peer's last words may have come since the last event.
            self.readable |= error.kind() != io::ErrorKind::WouldBlock;
        })
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(all(test, target_os = "linux", not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_socket_that_has_dialled_itself_is_refused_and_leaves_the_port_free() {
        let any_port = SocketAddr::from(([127, 0, 0, 1], 0));
        let raw = socket2::Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        raw.bind(&any_port.into()).unwrap();
        let address = raw.local_addr().unwrap();
        raw.connect(&address).and_then(|()| raw.set_nonblocking(true)).unwrap();
        let registry = mio::Poll::new().unwrap().registry().try_clone().unwrap().into();
        let mut socket = Socket::new(
            TcpStream::from_std(raw.into()),
            Registrar { registry, token: Token(1), process: Process::current().into() },
        );

        assert_eq!(socket.is_connected().unwrap_err().kind(), io::ErrorKind::ConnectionRefused);
        drop(socket);
        listen(address.as_socket().unwrap(), &ServerConfig::new()).unwrap();
    }
}
