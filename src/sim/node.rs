//! What the scheduler runs: a listener, a local link, or a connection over simulated sockets.

use super::{Path, Pipes, Signal, Socket};
use crate::api::Runtime;
use crate::clock::Clock;
use crate::config::ServerConfig;
use crate::endpoint::{Endpoint, Next, Turn, pump};
use crate::io::Connection;
use crate::io::connection::Transport;
use crate::io::service::{Driver, Readiness, Service, Slot};
use crate::proto::session::Want;
use crate::shared::{Inbox, Sweeper};
use parking_lot::Mutex;
use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

/// The nodes that crash, or are suspended, together.
#[derive(Clone, PartialEq)]
pub(crate) enum Process {
    Servers,
    Client(Path),
    Host(u32),
}

/// Answers each dial of one client, given a seed for the connection.
pub(crate) type Route = dyn Fn(u64) -> Answer + Send + Sync;

pub(crate) enum Answer {
    Accepted { pipes: Arc<Mutex<Pipes>>, by: Acceptor, from: Option<SocketAddr>, at: Option<SocketAddr> },
    Failed { error: io::Error, after: Duration },
}

#[derive(Clone)]
pub(crate) enum Acceptor {
    Server(Arc<Inbox>, Process),
    /// A test, which has yet to accept these.
    Bare(Arc<Mutex<VecDeque<Socket>>>),
}

/// When a client learns how its dial went, and the socket and address that it then has.
pub(super) type Dial = (Instant, io::Result<(Socket, Option<SocketAddr>)>);

pub(crate) struct Node {
    pub slot: Arc<Slot>,
    pub process: Process,
    /// Only a client has one.
    pub route: Option<Arc<Route>>,
    pub(super) signal: Signal,
    pub(super) deadline: Option<Instant>,
    /// `None` for a listener or a local link.
    pub(super) port: Option<Arc<Mutex<Port>>>,
    pub(super) is_suspended: bool,
    /// The time that it has missed, and hears of before its next turn.
    pub(super) absence: Duration,
}

/// Where a connection has its socket, and where the scheduler answers its dials.
#[derive(Default)]
pub(super) struct Port {
    pub socket: Option<Socket>,
    pub wants_dial: bool,
    pub dial: Option<Dial>,
}

impl Node {
    pub fn new(clock: &Clock, process: Process) -> Self {
        let signal = Signal::default();
        let slot = Slot::new(Scheduled { signal: signal.clone(), clock: clock.clone() });
        let absence = Duration::ZERO;
        Self { slot, process, route: None, signal, deadline: None, port: None, is_suspended: false, absence }
    }

    /// Makes it a connection. A client starts without a socket.
    pub fn connect(&mut self, endpoint: Box<dyn Endpoint>, socket: Option<Socket>) {
        let transport = Arc::new(Mutex::new(Port { socket, ..Port::default() }));
        self.port = Some(transport.clone());
        self.slot.fill(Box::new(Connection { transport, endpoint }));
    }

    pub fn is_ready(&self, now: Instant) -> bool {
        !self.is_suspended && (self.signal.is_raised() || self.deadline.is_some_and(|deadline| deadline <= now))
    }

    /// Closes its socket. Without power the peer does not hear of that.
    pub fn disconnect(&self, has_lost_power: bool) {
        let Some(mut port) = self.port.as_ref().map(|port| port.lock()) else { return };
        let dialled = port.dial.take().and_then(|(_, outcome)| outcome.ok()).map(|(socket, _)| socket);
        port.socket.take().into_iter().chain(dialled).filter(|_| has_lost_power).for_each(|socket| socket.unplug());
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

pub(crate) struct Listener(Sweeper);

impl Listener {
    pub fn start(runtime: &Runtime, process: Process, config: &ServerConfig, incarnation: u64) -> (Node, Arc<Inbox>) {
        let (node, Runtime { pool, clock, .. }) = (Node::new(&runtime.clock, process), runtime);
        let sweeper = Sweeper::start(config, pool.clone(), clock.clone(), node.slot.wakers().turn, incarnation);
        let inbox = sweeper.inbox().clone();
        node.slot.fill(Box::new(Self(sweeper)));
        (node, inbox)
    }
}

impl Service for Listener {
    fn run(&mut self, _: Readiness, turn: &mut Turn<'_>) -> Next {
        if self.0.inbox().is_closing() { Next::Done } else { Next::Wait(self.0.run(turn.now, turn.wakes)) }
    }
}

impl Transport for Arc<Mutex<Port>> {
    fn dial(&mut self, now: Instant) -> Poll<io::Result<Option<SocketAddr>>> {
        let mut port = self.lock();
        port.wants_dial = port.dial.is_none();
        let Some((_, outcome)) = port.dial.take_if(|(due, _)| *due <= now) else { return Poll::Pending };
        let (socket, address) = outcome?;
        port.socket = Some(socket);
        Poll::Ready(Ok(address))
    }

    fn dial_deadline(&self) -> Option<Instant> {
        self.lock().dial.as_ref().map(|(due, _)| *due)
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
