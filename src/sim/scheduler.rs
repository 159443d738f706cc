//! The clock, the one address, and who runs next.

use super::node::{Listener, Node, Port};
use super::pipes::Pipes;
use super::{Direction, Path, Signal, Socket};
use crate::api::{AsyncClient, Runtime, Server, protocols};
use crate::clock::{Absence, AtomicInstant, Attendance, Clock};
use crate::config::{ClientConfig, ContextConfig, ServerConfig};
use crate::endpoint::{Next, SCRATCH_LEN, Turn};
use crate::error::Error;
use crate::io::Connection;
use crate::io::service::Readiness;
use crate::shared::{Inbox, Sweeper, forget_sends};
use crate::wake::Wakes;
use parking_lot::Mutex;
use std::collections::VecDeque;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// This many turns with the clock standing still are a busy loop.
const MOST_TURNS_AT_ONCE: u32 = 1_000_000;

/// Any number of clients, and one address for a server.
pub struct Network {
    nodes: Vec<Node>,
    connections: Vec<Arc<Mutex<Pipes>>>,
    address: Address,
    /// The processes that do not run, each with its event loop's record.
    suspended: Vec<(Option<Path>, Attendance)>,
    time: Arc<AtomicInstant>,
    started: Instant,
    turns_at_once: u32,
    random: fastrand::Rng,
    runtime: Arc<Runtime>,
    scratch: Vec<u8>,
}

/// Who answers a dial.
enum Address {
    Vacant,
    Server(Arc<Inbox>),
    /// The caller, who has yet to accept these.
    Bare(VecDeque<Socket>),
}

impl Network {
    /// `seed` decides the order of turns, the lengths of partial transfers and the jitter of redials.
    pub fn new(seed: u64) -> Self {
        forget_sends();
        let started = Instant::now();
        let time = Arc::new(AtomicInstant::new(started));
        Self {
            nodes: Vec::new(),
            connections: Vec::new(),
            address: Address::Vacant,
            suspended: Vec::new(),
            runtime: Arc::new(Runtime::new(ContextConfig::new(), &[], Clock::following(time.clone()))),
            time,
            started,
            turns_at_once: 0,
            random: fastrand::Rng::with_seed(seed),
            scratch: vec![0; SCRATCH_LEN],
        }
    }

    /// The time on its clock.
    pub fn now(&self) -> Instant {
        self.time.get()
    }

    /// How far its clock has moved.
    pub fn elapsed(&self) -> Duration {
        self.now() - self.started
    }

    /// How many endpoints have not exited, on either side.
    pub fn endpoints(&self) -> usize {
        self.nodes.iter().filter(|node| node.port.is_some()).count()
    }

    /// Starts a server, which takes over the address.
    pub fn bind(&mut self, config: ServerConfig) -> Result<Server, Error> {
        config.check()?;
        let (node, Runtime { pool, clock, .. }) = (Node::new(&self.runtime.clock), &*self.runtime);
        let sweeper =
            Sweeper::start(&config, pool.clone(), clock.clone(), node.slot.wakers().turn, self.random.u64(..));
        let inbox = sweeper.inbox().clone();
        self.address = Address::Server(inbox.clone());
        node.slot.fill(Box::new(Listener(sweeper)));
        self.nodes.push(node);
        Ok(Server::new(&self.runtime, inbox, SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0))))
    }

    /// Starts a client, which dials over `path`.
    pub fn connect(&mut self, config: ClientConfig, path: &Path) -> Result<AsyncClient, Error> {
        config.check()?;
        let (mut node, transport) = (Node::new(&self.runtime.clock), Arc::<Mutex<Port>>::default());
        let (outbox, endpoint) =
            protocols::client(&self.runtime, None, config, node.slot.wakers(), self.random.u64(..));
        (node.port, node.path) = (Some(transport.clone()), Some(path.clone()));
        node.slot.fill(Box::new(Connection { transport, endpoint }));
        self.nodes.push(node);
        Ok(AsyncClient::simulated(&self.runtime, outbox))
    }

    /// Takes over the address, for a caller that plays the server through [`accept_bare`](Self::accept_bare).
    pub fn bind_bare(&mut self) {
        self.address = Address::Bare(VecDeque::new());
    }

    /// The oldest connection to [`bind_bare`](Self::bind_bare) that has not been accepted.
    pub fn accept_bare(&mut self) -> Option<Socket> {
        if let Address::Bare(waiting) = &mut self.address { waiting.pop_front() } else { None }
    }

    /// Dials, for a caller that plays a client.
    pub fn connect_bare(&mut self, path: &Path) -> Option<Socket> {
        self.dial(path, Signal::default())
    }

    /// Stops every server without a goodbye. Their sockets are closed, unless their machine has `lost_power`.
    pub fn crash_servers(&mut self, lost_power: bool) {
        self.crash(lost_power, |node| node.belongs_to(None));
    }

    /// Stops the client on `path` in the same way.
    pub fn crash_client(&mut self, path: &Path, lost_power: bool) {
        self.crash(lost_power, |node| node.belongs_to(Some(path)));
    }

    fn crash(&mut self, lost_power: bool, is_hit: impl Fn(&Node) -> bool) {
        self.nodes
            .iter()
            .filter(|node| lost_power && is_hit(node))
            .for_each(|node| _ = node.with_socket(Socket::unplug));
        self.nodes.retain(|node| !is_hit(node));
    }

    /// Gives no more turns to the client on `path`, or with `None` to the servers. Their sockets go on working.
    pub fn suspend(&mut self, path: Option<&Path>) {
        let (now, mut attendance) = (self.now(), Attendance::new(self.now()));
        let nodes = self.nodes.iter_mut().filter(|node| node.belongs_to(path));
        let next = nodes.filter_map(|node| {
            node.is_suspended = true;
            node.deadline
        });
        attendance.plan(next.min().map_or(Duration::MAX, |next| next.saturating_duration_since(now)));
        self.suspended.push((path.cloned(), attendance));
    }

    /// Ends a [`suspend`](Self::suspend). The process finds out what it has missed as an event loop does.
    pub fn wake(&mut self, path: Option<&Path>) {
        let Some(index) = self.suspended.iter().position(|(own, _)| own.as_ref() == path) else { return };
        let absence = self.suspended.swap_remove(index).1.arrive(self.now());
        for node in self.nodes.iter_mut().filter(|node| node.belongs_to(path)) {
            (node.is_suspended, node.absence) = (false, node.absence + absence);
        }
    }

    /// Gives a turn to one of those that are ready. Says whether there was one.
    ///
    /// # Panics
    /// If somebody stays ready for ever.
    pub fn turn(&mut self) -> bool {
        let (now, count) = (self.now(), self.nodes.len());
        let first = self.random.usize(..count.max(1));
        let Some(index) = (first..count).chain(0..first).find(|&index| self.nodes[index].is_ready(now)) else {
            return false;
        };
        self.turns_at_once += 1;
        assert!(self.turns_at_once < MOST_TURNS_AT_ONCE, "an endpoint spins");
        self.run(index);
        true
    }

    /// Gives one turn, or else moves the clock to the next event but not past `limit`. False once it can do neither.
    pub fn step(&mut self, limit: Instant) -> bool {
        if self.turn() {
            return true;
        }
        let arrivals = self.connections.iter().filter_map(|connection| connection.lock().next_arrival());
        let next =
            arrivals.chain(self.nodes.iter().filter_map(|node| node.deadline.filter(|_| !node.is_suspended))).min();
        self.skip(next.map_or(limit, |next| next.min(limit)).saturating_duration_since(self.now()));
        next.is_some_and(|next| next <= limit)
    }

    /// Runs all that happens in the next `time`.
    pub fn run_for(&mut self, time: Duration) {
        let limit = self.now() + time;
        while self.step(limit) {}
    }

    /// Runs until `is_done`, for at most `time`. Says whether it got there.
    #[must_use]
    pub fn run_until(&mut self, time: Duration, mut is_done: impl FnMut() -> bool) -> bool {
        let limit = self.now() + time;
        while !is_done() {
            if !self.step(limit) {
                return false;
            }
        }
        true
    }

    /// Moves the clock while nobody runs, as on machines that are overloaded.
    pub fn skip(&mut self, time: Duration) {
        if !time.is_zero() {
            self.time.set(self.now() + time);
            self.turns_at_once = 0;
        }
        self.connections.retain(|connection| !connection.lock().is_abandoned());
        self.connections.iter().for_each(|connection| connection.lock().deliver());
    }

    /// Runs those that are not ready, and says whether any of them had something to write.
    ///
    /// That is a lost wake-up, which the next heartbeat would have hidden.
    #[must_use]
    pub fn has_overlooked_work(&mut self) -> bool {
        (0..self.nodes.len()).rev().any(|index| {
            let node = &self.nodes[index];
            let Some(before) =
                node.with_socket(Socket::written).filter(|_| !node.is_suspended && !node.is_ready(self.now()))
            else {
                return false;
            };
            self.run(index) && self.nodes[index].with_socket(Socket::written) > Some(before)
        })
    }

    fn with_turn<T>(scratch: &mut [u8], now: Instant, act: impl FnOnce(&mut Turn<'_>) -> T) -> T {
        let (wakes, hooks) = (&mut Wakes::default(), &mut Vec::new());
        let outcome = act(&mut Turn { now, is_write_only: false, scratch, wakes, hooks });
        hooks.drain(..).for_each(|hook| hook());
        outcome
    }

    /// Says whether the node lives on.
    fn run(&mut self, index: usize) -> bool {
        let (now, node) = (self.now(), &mut self.nodes[index]);
        node.signal.take();
        if !node.absence.is_zero() {
            node.slot.excuse(Absence::new(std::mem::take(&mut node.absence), now));
        }
        match Self::with_turn(&mut self.scratch, now, |turn| node.slot.run(Readiness::default(), turn)) {
            Next::Again => node.signal.raise(),
            Next::Wait(deadline) => node.deadline = deadline,
            Next::Done => {
                self.nodes.remove(index);
                return false;
            }
        }
        if let (Some(port), Some(path)) = (node.port.clone(), node.path.clone())
            && std::mem::take(&mut port.lock().wants_dial)
        {
            let signal = node.signal.clone();
            signal.raise();
            let (dialled, mut port) = (self.dial(&path, signal), port.lock());
            (port.was_refused, port.dialled) = (dialled.is_none(), dialled);
        }
        true
    }

    fn dial(&mut self, path: &Path, dialler: Signal) -> Option<Socket> {
        if matches!(&self.address, Address::Server(inbox) if inbox.is_closing()) {
            self.address = Address::Vacant;
        }
        let pipes = path.dial(!matches!(self.address, Address::Vacant), &self.runtime.clock, self.random.u64(..))?;
        let (now, mut node) = (self.now(), Node::new(&self.runtime.clock));
        let dialled = Socket::new(&pipes, Direction::ToServer, dialler);
        let accepted = Socket::new(&pipes, Direction::ToClient, node.signal.clone());
        self.connections.push(pipes);
        match &mut self.address {
            Address::Vacant => {}
            Address::Bare(waiting) => waiting.push_back(accepted),
            Address::Server(inbox) => {
                let accept = protocols::server(inbox.config.protocol);
                let accept = |turn: &mut Turn<'_>| accept(inbox, path.origin(), node.slot.wakers(), turn);
                if let Some(endpoint) = Self::with_turn(&mut self.scratch, now, accept) {
                    let transport = Arc::new(Mutex::new(Port { socket: Some(accepted), ..Port::default() }));
                    node.port = Some(transport.clone());
                    node.is_suspended = self.suspended.iter().any(|(path, _)| path.is_none());
                    node.slot.fill(Box::new(Connection { transport, endpoint }));
                    self.nodes.push(node);
                }
            }
        }
        Some(dialled)
    }
}
