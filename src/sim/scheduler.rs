//! The clock, and who runs next.

use super::node::{Acceptor, Answer, Dial, Node, Process, Route};
use super::{Direction, Pipes, Signal, Socket};
use crate::api::{Runtime, protocols};
use crate::clock::{Absence, AtomicInstant, Attendance, Clock};
use crate::config::ContextConfig;
use crate::endpoint::{Next, SCRATCH_LEN, Turn};
use crate::io::service::Readiness;
use crate::shared::forget_sends;
use crate::wake::Wakes;
use parking_lot::Mutex;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// This many turns with the clock standing still are a busy loop.
const MOST_TURNS_AT_ONCE: u32 = 1_000_000;

/// Runs servers and clients one turn at a time.
pub struct Scheduler {
    nodes: Vec<Node>,
    connections: Vec<Arc<Mutex<Pipes>>>,
    #[cfg(feature = "unstable-internals")]
    pub(super) address: super::single::Address,
    /// The processes that do not run, each with its event loop's record.
    suspended: Vec<(Process, Attendance)>,
    time: Arc<AtomicInstant>,
    started: Instant,
    turns_at_once: u32,
    pub(super) random: fastrand::Rng,
    pub(super) runtime: Arc<Runtime>,
    scratch: Vec<u8>,
}

impl Scheduler {
    /// `seed` decides the order of turns, the lengths of partial transfers and the jitter of redials.
    pub fn new(seed: u64) -> Self {
        forget_sends();
        let started = Instant::now();
        let time = Arc::new(AtomicInstant::new(started));
        Self {
            nodes: Vec::new(),
            connections: Vec::new(),
            #[cfg(feature = "unstable-internals")]
            address: Arc::default(),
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

    pub(crate) fn clock(&self) -> Clock {
        self.runtime.clock.clone()
    }

    pub(crate) fn add(&mut self, mut node: Node) {
        node.is_suspended = self.is_suspended(&node.process);
        self.nodes.push(node);
    }

    /// Stops `process` without a goodbye.
    pub(crate) fn crash(&mut self, process: &Process, has_lost_power: bool) {
        // The sockets go first, since one node's end can make another write.
        self.nodes.iter().filter(|node| node.process == *process).for_each(|node| node.disconnect(has_lost_power));
        self.nodes.retain(|node| node.process != *process);
    }

    pub(crate) fn is_suspended(&self, process: &Process) -> bool {
        self.suspended.iter().any(|(suspended, _)| suspended == process)
    }

    /// Gives `process` no more turns. Its sockets go on working.
    pub(crate) fn suspend_process(&mut self, process: Process) {
        if self.is_suspended(&process) {
            return;
        }
        let (now, mut attendance) = (self.now(), Attendance::new(self.now()));
        let nodes = self.nodes.iter_mut().filter(|node| node.process == process);
        let next = nodes.filter_map(|node| {
            node.is_suspended = true;
            node.deadline
        });
        attendance.plan(next.min().map_or(Duration::MAX, |next| next.saturating_duration_since(now)));
        self.suspended.push((process, attendance));
    }

    /// Ends a suspension. The process finds out what it has missed as an event loop does.
    pub(crate) fn wake_process(&mut self, process: &Process) {
        let Some(index) = self.suspended.iter().position(|(own, _)| own == process) else { return };
        let absence = self.suspended.swap_remove(index).1.arrive(self.now());
        for node in self.nodes.iter_mut().filter(|node| node.process == *process) {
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
        let outcome = act(&mut Turn { now, is_write_only: false, scratch, wakes, hooks, watch: None });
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
        if let (Some(port), Some(route)) = (node.port.clone(), node.route.clone())
            && std::mem::take(&mut port.lock().wants_dial)
        {
            let signal = node.signal.clone();
            signal.raise();
            let dial = self.dial(&*route, signal);
            port.lock().dial = Some(dial);
        }
        true
    }

    pub(super) fn dial(&mut self, route: &Route, dialler: Signal) -> Dial {
        let now = self.now();
        let (pipes, acceptor, from, at) = match route(self.random.u64(..)) {
            Answer::Accepted { pipes, by, from, at } => (pipes, by, from, at),
            Answer::Failed { error, after } => return (now + after, Err(error)),
        };
        let dialled = Socket::new(&pipes, Direction::ToServer, dialler);
        match acceptor {
            Acceptor::Bare(waiting) => {
                waiting.lock().push_back(Socket::new(&pipes, Direction::ToClient, Signal::default()))
            }
            Acceptor::Server(inbox, process) => {
                let mut node = Node::new(&self.runtime.clock, process);
                let accepted = Socket::new(&pipes, Direction::ToClient, node.signal.clone());
                let accept = protocols::server(inbox.config.protocol);
                let accept = |turn: &mut Turn<'_>| accept(&inbox, from, node.slot.wakers(), turn);
                if let Some(endpoint) = Self::with_turn(&mut self.scratch, now, accept) {
                    node.connect(endpoint, Some(accepted));
                    self.add(node);
                }
            }
        }
        self.connections.push(pipes);
        (now, Ok((dialled, at)))
    }
}
