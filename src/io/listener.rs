//! Accepts a server's connections and deals them to the loops.

use super::connection::Connection;
use super::service::{Readiness, Service};
use super::socket::{Registrar, Socket};
use super::spawner::Spawner;
use super::tcp::Tcp;
use crate::config::ServerConfig;
use crate::endpoint::{Endpoint, Next, Turn, Wakers};
use crate::shared::{Inbox, Incident, Sweeper};
use mio::Interest;
use mio::net::{TcpListener, TcpStream};
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

const ACCEPTS_PER_TURN: usize = 64;
/// Out of descriptors, the waiting connection brings no second event, and trying again at once would spin.
const ACCEPT_RETRY: Duration = Duration::from_millis(50);

/// Makes the endpoint for a new connection, unless the server has too many.
pub(crate) type Accept = fn(&Arc<Inbox>, Option<SocketAddr>, Wakers, &mut Turn<'_>) -> Option<Box<dyn Endpoint>>;

pub(crate) struct Listener {
    socket: TcpListener,
    registrar: Registrar,
    is_registered: bool,
    is_readable: bool,
    retry_at: Option<Instant>,
    config: ServerConfig,
    accept: Accept,
    spawner: Arc<Spawner>,
    /// Last, so that the port is free by the time `close` returns.
    sweeper: Sweeper,
}

impl Listener {
    pub fn new(
        (socket, registrar): (TcpListener, Registrar),
        config: ServerConfig,
        accept: Accept,
        spawner: Arc<Spawner>,
        sweeper: Sweeper,
    ) -> Self {
        Self {
            socket,
            registrar,
            is_registered: false,
            is_readable: true,
            retry_at: None,
            config,
            accept,
            spawner,
            sweeper,
        }
    }

    /// Says whether more connections may be waiting.
    fn accept_some(&mut self, turn: &mut Turn<'_>) -> io::Result<bool> {
        if !self.is_registered {
            self.registrar.register(&mut self.socket, Interest::READABLE)?;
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
        let place = self.spawner.reserve();
        // Setting options fails if the peer has already gone, and then there is nothing to serve.
        let Ok(socket) = Socket::accepted(stream, &self.config.link, place.registrar()) else { return };
        if let Some(endpoint) = (self.accept)(self.sweeper.inbox(), Some(peer), place.wakers(), turn) {
            let connection = Connection { transport: Tcp::accepted(socket, &self.config), endpoint };
            if turn.hooks.is_empty() {
                place.spawn(connection);
            } else {
                // The hook hears of the connection before anything that it brings.
                turn.hooks.push(Box::new(move || place.spawn(connection)));
            }
        }
    }
}

impl Service for Listener {
    fn run(&mut self, ready: Readiness, turn: &mut Turn<'_>) -> Next {
        if self.sweeper.inbox().is_closing() {
            self.registrar.deregister(&mut self.socket);
            return Next::Done;
        }
        self.is_readable |= ready.readable || ready.hung_up;
        self.retry_at.take_if(|due| *due <= turn.now);
        if self.is_readable && self.retry_at.is_none() {
            match self.accept_some(turn) {
                Ok(more) => self.is_readable = more,
                Err(error) => {
                    self.sweeper.inbox().note(Incident::AcceptFailure, None, &error, turn.wakes);
                    self.retry_at = Some(turn.now + ACCEPT_RETRY);
                }
            }
        }
        let next_sweep = self.sweeper.run(turn.now, turn.wakes);
        if self.is_readable && self.retry_at.is_none() {
            return Next::Again;
        }
        Next::Wait(next_sweep.into_iter().chain(self.retry_at).min())
    }
}
