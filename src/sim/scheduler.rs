//! The clock, the one address, and who runs next.

use super::connection::{Clock, Connection};
use super::node::{Carrier, Next, Node, Role};
use super::{Client, Direction, Path, Server, Signal, Socket};
use crate::config::{ClientConfig, ServerConfig};
use crate::endpoint::{ClientEndpoint, Host, Janitor, SCRATCH_LEN, ServerEndpoint, Turn};
use crate::error::Error;
use crate::pool::BufferPool;
use crate::queue::Wakes;
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// This many turns with the clock standing still are a busy loop.
const MOST_TURNS_AT_ONCE: u32 = 1_000_000;

/// Any number of clients, and one address for a server.
pub struct Network {
    nodes: Vec<Node>,
    connections: Vec<Rc<RefCell<Connection>>>,
    address: Address,
    clock: Clock,
    started: Instant,
    turns_at_once: u32,
    random: fastrand::Rng,
    pool: BufferPool,
    scratch: Vec<u8>,
}

/// Who answers a dial.
enum Address {
    Vacant,
    Server(Arc<Host>),
    /// The caller, who has yet to accept these.
    Bare(VecDeque<Socket>),
}

impl Network {
    /// `seed` decides the order of turns, the lengths of partial transfers and the jitter of redials.
    pub fn new(seed: u64) -> Self {
        let started = Instant::now();
        Self {
            nodes: Vec::new(),
            connections: Vec::new(),
            address: Address::Vacant,
            clock: Rc::new(Cell::new(started)),
            started,
            turns_at_once: 0,
            random: fastrand::Rng::with_seed(seed),
            pool: BufferPool::default(),
            scratch: vec![0; SCRATCH_LEN],
        }
    }

    /// The time on its clock.
    pub fn now(&self) -> Instant {
        self.clock.get()
    }

    /// How far its clock has moved.
    pub fn elapsed(&self) -> Duration {
        self.now() - self.started
    }

    /// How many endpoints have not exited, on either side.
    pub fn endpoints(&self) -> usize {
        self.nodes.iter().filter_map(Node::carrier).count()
    }

    /// Starts a server, which takes over the address.
    pub fn bind(&mut self, config: ServerConfig) -> Result<Server, Error> {
        config.check()?;
        let signal = Signal::default();
        let janitor = Janitor::new(config, self.pool.clone(), signal.waker(), self.random.u64(..));
        let host = janitor.host().clone();
        self.address = Address::Server(host.clone());
        self.nodes.push(Node { signal, deadline: None, role: Role::Listener(janitor) });
        Ok(Server::new(host))
    }

    /// Starts a client, which dials over `path`.
    pub fn connect(&mut self, config: ClientConfig, path: &Path) -> Result<Client, Error> {
        config.check()?;
        let (signal, seed) = (Signal::default(), self.random.u64(..));
        let (endpoint, outbox) = ClientEndpoint::new(config, self.pool.clone(), signal.waker(), seed, self.now());
        let carrier = Carrier { socket: None, path: Some(path.clone()), endpoint: Box::new(endpoint) };
        self.nodes.push(Node { signal, deadline: None, role: Role::Carrier(carrier) });
        Ok(Client::new(outbox))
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
        self.crash(lost_power, |node| node.path().is_none());
    }

    /// Stops the client on `path` in the same way.
    pub fn crash_client(&mut self, path: &Path, lost_power: bool) {
        self.crash(lost_power, |node| node.path().is_some_and(|own| own.is(path)));
    }

    fn crash(&mut self, lost_power: bool, is_hit: impl Fn(&Node) -> bool) {
        self.nodes.iter().filter(|node| lost_power && is_hit(node)).filter_map(Node::socket).for_each(Socket::unplug);
        self.nodes.retain(|node| !is_hit(node));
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
        let arrivals = self.connections.iter().filter_map(|connection| connection.borrow().next_arrival());
        let next = arrivals.chain(self.nodes.iter().filter_map(|node| node.deadline)).min();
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
            self.clock.set(self.now() + time);
            self.turns_at_once = 0;
        }
        self.connections.retain(|connection| !connection.borrow().is_abandoned());
        self.connections.iter().for_each(|connection| connection.borrow_mut().deliver());
    }

    /// Runs those that are not ready, and says whether any of them had something to write.
    ///
    /// That is a lost wake-up, which the next heartbeat would have hidden.
    #[must_use]
    pub fn has_overlooked_work(&mut self) -> bool {
        (0..self.nodes.len()).rev().any(|index| {
            let node = &self.nodes[index];
            let Some(before) = node.socket().map(Socket::written).filter(|_| !node.is_ready(self.now())) else {
                return false;
            };
            self.run(index) && self.nodes[index].socket().is_some_and(|socket| socket.written() > before)
        })
    }

    fn with_turn<T>(scratch: &mut [u8], now: Instant, act: impl FnOnce(&mut Turn<'_>) -> T) -> T {
        act(&mut Turn { now, scratch, wakes: &mut Wakes::default() })
    }

    /// Says whether the node lives on.
    fn run(&mut self, index: usize) -> bool {
        let (now, node) = (self.now(), &mut self.nodes[index]);
        match Self::with_turn(&mut self.scratch, now, |turn| node.run(turn)) {
            Next::Again => node.signal.raise(),
            Next::Wait(deadline) => node.deadline = deadline,
            Next::Dial => self.redial(index),
            Next::Done => {
                self.nodes.remove(index);
                return false;
            }
        }
        true
    }

    fn redial(&mut self, index: usize) {
        let (now, signal) = (self.now(), self.nodes[index].signal.clone());
        signal.raise();
        let socket = self.nodes[index].path().cloned().and_then(|path| self.dial(&path, signal));
        let Role::Carrier(carrier) = &mut self.nodes[index].role else { return };
        carrier.socket = socket;
        Self::with_turn(&mut self.scratch, now, |turn| match carrier.socket {
            Some(_) => carrier.endpoint.connected(None, turn),
            None => carrier.endpoint.disconnected(&io::ErrorKind::ConnectionRefused.into(), turn),
        });
    }

    fn dial(&mut self, path: &Path, dialler: Signal) -> Option<Socket> {
        if matches!(&self.address, Address::Server(host) if host.is_closing()) {
            self.address = Address::Vacant;
        }
        let connection = path.dial(!matches!(self.address, Address::Vacant), &self.clock, self.random.u64(..))?;
        let (now, signal) = (self.now(), Signal::default());
        let dialled = Socket::new(&connection, Direction::ToServer, dialler);
        let accepted = Socket::new(&connection, Direction::ToClient, signal.clone());
        self.connections.push(connection);
        match &mut self.address {
            Address::Vacant => {}
            Address::Bare(waiting) => waiting.push_back(accepted),
            Address::Server(host) => {
                let accept = |turn: &mut Turn<'_>| ServerEndpoint::accept(host, None, signal.waker(), turn);
                if let Some(endpoint) = Self::with_turn(&mut self.scratch, now, accept) {
                    let carrier = Carrier { socket: Some(accepted), path: None, endpoint: Box::new(endpoint) };
                    self.nodes.push(Node { signal, deadline: None, role: Role::Carrier(carrier) });
                }
            }
        }
        Some(dialled)
    }
}
