//! The Unix socket between the two sides of a ring. A byte on it wakes the peer, and its end is the connection's.

use crate::io::service::Readiness;
use crate::io::socket::{Registrar, SHORT_READ_DRAINS};
use mio::Interest;
use mio::net::UnixStream;
use rustix::net::{self, SendFlags};
use std::io::{self, ErrorKind, Read};
use std::net::Shutdown;

pub(in crate::io) struct Bell {
    socket: UnixStream,
    registrar: Registrar,
    is_readable: bool,
    /// An end may wait behind the bytes, with no further event.
    hung_up: bool,
    has_rung: bool,
    has_ended: bool,
    failure: Option<ErrorKind>,
}

impl Bell {
    pub fn new(mut socket: UnixStream, registrar: &Registrar) -> io::Result<Self> {
        let registrar = registrar.clone();
        registrar.register(&mut socket, Interest::READABLE)?;
        Ok(Self {
            socket,
            registrar,
            is_readable: true,
            hung_up: false,
            has_rung: false,
            has_ended: false,
            failure: None,
        })
    }

    pub fn socket(&self) -> &UnixStream {
        &self.socket
    }

    /// A failure ends the connection, since the peer might sleep for ever.
    pub fn ring(&mut self) -> io::Result<()> {
        match net::send(&self.socket, &[0], SendFlags::NOSIGNAL).map_err(io::Error::from) {
            // The peer has bytes to wake it already, or one side has hung up, which wakes it too.
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::BrokenPipe) => Ok(()),
            sent => sent.map(drop).inspect_err(|error| (self.has_ended, self.failure) = (true, Some(error.kind()))),
        }
    }

    /// Fails once a ring has.
    pub fn check(&self) -> io::Result<()> {
        self.failure.map_or(Ok(()), |kind| Err(kind.into()))
    }

    pub fn note(&mut self, ready: Readiness) {
        self.hung_up |= ready.hung_up;
        self.is_readable |= ready.readable || self.hung_up;
    }

    /// Takes bytes off the socket, once. Says whether there may be more.
    pub fn listen(&mut self) -> bool {
        if !self.is_readable || self.has_ended {
            return false;
        }
        let mut bytes = [0; 256];
        match self.socket.read(&mut bytes) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => self.is_readable = false,
            Ok(0) | Err(_) => self.has_ended = true,
            Ok(count) => {
                self.has_rung = true;
                self.is_readable = count == bytes.len() || self.hung_up || !SHORT_READ_DRAINS;
            }
        }
        self.is_readable && !self.has_ended
    }

    pub fn has_rung(&self) -> bool {
        self.has_rung
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    pub fn half_close(&self) -> io::Result<()> {
        self.socket.shutdown(Shutdown::Write)
    }
}

impl Drop for Bell {
    fn drop(&mut self) {
        self.registrar.close(&mut self.socket, |socket| _ = socket.shutdown(Shutdown::Both));
    }
}
