//! Accepts a server's connections and deals them to the loops.

use super::layer::server_layer;
use super::reactor::{Io, Next, Service};
use super::socket::Socket;
use super::{Carrier, Spawner};
use crate::endpoint::{Incident, Janitor, ServerEndpoint, Turn};
use mio::Interest;
use mio::event::Event;
use mio::net::{TcpListener, TcpStream};
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

const ACCEPTS_PER_TURN: usize = 64;
/// Out of descriptors, the waiting connection brings no second event, and trying again at once would spin.
const ACCEPT_RETRY: Duration = Duration::from_millis(50);

pub(crate) struct Listener {
    socket: TcpListener,
    is_registered: bool,
    is_readable: bool,
    retry_at: Option<Instant>,
    spawner: Arc<Spawner>,
    /// Last, so that the port is free by the time `close` returns.
    janitor: Janitor,
}

impl Listener {
    pub fn new(socket: TcpListener, janitor: Janitor, spawner: Arc<Spawner>) -> Self {
        Self { socket, is_registered: false, is_readable: true, retry_at: None, spawner, janitor }
    }

    /// Says whether more connections may be waiting.
    fn accept_some(&mut self, io: &Io<'_>, turn: &mut Turn<'_>) -> io::Result<bool> {
        if !self.is_registered {
            io.registry.register(&mut self.socket, io.token, Interest::READABLE)?;
            self.is_registered = true;
        }
        for _ in 0..ACCEPTS_PER_TURN {
            use io::ErrorKind::{ConnectionAborted, ConnectionReset, Interrupted, WouldBlock};
            match self.socket.accept() {
                Ok((stream, peer)) => self.hand_over(stream, peer, turn),
                Err(error) if error.kind() == WouldBlock => return Ok(false),
                Err(error) if matches!(error.kind(), ConnectionAborted | ConnectionReset | Interrupted) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(true)
    }

    fn hand_over(&self, stream: TcpStream, peer: SocketAddr, turn: &mut Turn<'_>) {
        let host = self.janitor.host();
        // Setting options fails if the peer has already gone, and then there is nothing to serve.
        let Ok(socket) = Socket::accepted(stream, &host.config().link) else { return };
        let seat = self.spawner.seat();
        #[cfg(feature = "jstorm")]
        if host.config().protocol == crate::config::Protocol::JStorm {
            if let Some(endpoint) = crate::endpoint::JStormServer::accept(host, Some(peer), seat.waker(), turn) {
                seat.spawn(Carrier::accepted(endpoint, socket));
            }
            return;
        }
        if let Some(endpoint) = ServerEndpoint::accept(host, Some(peer), seat.waker(), turn) {
            seat.spawn(Carrier::accepted(endpoint, socket).through(server_layer(host.config())));
        }
    }
}

impl Service for Listener {
    fn on_event(&mut self, _: &Event) {
        self.is_readable = true;
    }

    fn run(&mut self, io: &Io<'_>, turn: &mut Turn<'_>) -> Next {
        if self.janitor.host().is_closing() {
            _ = io.registry.deregister(&mut self.socket);
            return Next::Done;
        }
        self.retry_at.take_if(|due| *due <= turn.now);
        if self.is_readable && self.retry_at.is_none() {
            match self.accept_some(io, turn) {
                Ok(more) => self.is_readable = more,
                Err(error) => {
                    self.janitor.host().note(Incident::AcceptFailure, None, &error, turn);
                    self.retry_at = Some(turn.now + ACCEPT_RETRY);
                }
            }
        }
        let next_sweep = self.janitor.run(turn);
        if self.is_readable && self.retry_at.is_none() {
            return Next::Again;
        }
        Next::Wait(next_sweep.into_iter().chain(self.retry_at).min())
    }
}
