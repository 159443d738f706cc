//! What the scheduler runs: a listener, or a connection over simulated sockets.

use super::{Path, Signal, Socket};
use crate::clock::Clock;
use crate::endpoint::{Endpoint, Next, Turn, pump};
use crate::io::connection::Transport;
use crate::io::service::{Driver, Readiness, Service, Slot};
use crate::proto::session::Want;
use crate::shared::Sweeper;
use parking_lot::Mutex;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

pub(super) struct Node {
    pub slot: Arc<Slot>,
    pub signal: Signal,
    pub deadline: Option<Instant>,
    /// `None` for a listener.
    pub port: Option<Arc<Mutex<Port>>>,
    /// Only a client has one.
    pub path: Option<Path>,
    pub is_suspended: bool,
    /// The time that it has missed, and hears of before its next turn.
    pub absence: Duration,
}

/// Where a connection has its socket, and where the scheduler answers its dials.
#[derive(Default)]
pub(super) struct Port {
    pub socket: Option<Socket>,
    pub wants_dial: bool,
    pub dialled: Option<Socket>,
    pub was_refused: bool,
}

impl Node {
    pub fn new(clock: &Clock) -> Self {
        let signal = Signal::default();
        let slot = Slot::new(Scheduled { signal: signal.clone(), clock: clock.clone() });
        Self { slot, signal, deadline: None, port: None, path: None, is_suspended: false, absence: Duration::ZERO }
    }

    pub fn is_ready(&self, now: Instant) -> bool {
        !self.is_suspended && (self.signal.is_raised() || self.deadline.is_some_and(|deadline| deadline <= now))
    }

    /// Whether it is part of the client on `path`, or with `None` of a server.
    pub fn belongs_to(&self, path: Option<&Path>) -> bool {
        self.path.as_ref() == path
    }

    pub fn with_socket<T>(&self, look: impl FnOnce(&Socket) -> T) -> Option<T> {
        self.port.as_ref()?.lock().socket.as_ref().map(look)
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        drop(self.slot.take());
    }
}

struct Scheduled {
    signal: Signal,
    clock: Clock,
}

impl Driver for Scheduled {
    fn schedule(&self, _: bool) {
        self.signal.raise();
    }

    fn admit_writer(&self) -> Option<Instant> {
        Some(self.clock.now())
    }
}

pub(super) struct Listener(pub Sweeper);

impl Service for Listener {
    fn run(&mut self, _: Readiness, turn: &mut Turn<'_>) -> Next {
        if self.0.inbox().is_closing() { Next::Done } else { Next::Wait(self.0.run(turn.now, turn.wakes)) }
    }
}

impl Transport for Arc<Mutex<Port>> {
    fn dial(&mut self, _: Instant) -> Poll<io::Result<Option<SocketAddr>>> {
        let mut port = self.lock();
        if std::mem::take(&mut port.was_refused) {
            return Poll::Ready(Err(io::ErrorKind::ConnectionRefused.into()));
        }
        port.socket = port.dialled.take();
        port.wants_dial = port.socket.is_none();
        if port.wants_dial { Poll::Pending } else { Poll::Ready(Ok(None)) }
    }

    fn transfer(&mut self, endpoint: &mut dyn Endpoint, turn: &mut Turn<'_>) -> Option<io::Result<bool>> {
        let mut port = self.lock();
        let socket = port.socket.as_mut()?;
        Some(pump(endpoint, socket, turn).inspect(|_| {
            if endpoint.want() == Want::HalfClose {
                socket.half_close();
            }
        }))
    }

    fn close(&mut self) {
        self.lock().socket = None;
    }
}
