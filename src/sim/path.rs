//! The way from one client to the server's address.

use super::pipes::Pipes;
use super::{Direction, Shape, Trap};
use crate::clock::Clock;
use parking_lot::Mutex;
use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Carries one client's connections, and is where its faults are set. Clones share it.
#[derive(Clone, Default)]
pub struct Path(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    shape: Shape,
    origin: Option<SocketAddr>,
    is_blocked: bool,
    planned: VecDeque<Trap>,
    dials: Vec<Instant>,
    latest: Option<Arc<Mutex<Pipes>>>,
}

/// A path equals its clones.
impl PartialEq for Path {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Path {
    /// A path whose connections have this shape.
    pub fn new(shape: Shape) -> Self {
        Self(Arc::new(Mutex::new(State { shape, ..State::default() })))
    }

    /// Has the server see its connections come from `address`. Otherwise they have none.
    pub fn set_origin(&self, address: SocketAddr) {
        self.0.lock().origin = Some(address);
    }

    pub(super) fn origin(&self) -> Option<SocketAddr> {
        self.0.lock().origin
    }

    /// While it is blocked, dials are refused. The current connection is not affected.
    pub fn set_blocked(&self, is_blocked: bool) {
        self.0.lock().is_blocked = is_blocked;
    }

    /// Changes the latency of the latest connection, if there has been one.
    pub fn set_latency(&self, latency: Duration) {
        self.0.lock().latest.iter().for_each(|connection| connection.lock().set_latency(latency));
    }

    /// Sets `trap` on the latest connection, if there has been one.
    pub fn set_trap(&self, trap: Trap) {
        self.0.lock().latest.iter().for_each(|connection| connection.lock().set_trap(trap));
    }

    /// Keeps `trap` for a future connection. Each new connection takes one, in the order planned.
    pub fn plan_trap(&self, trap: Trap) {
        self.0.lock().planned.push_back(trap);
    }

    /// Unblocks it, and removes the traps that have not sprung.
    pub fn heal(&self) {
        let mut state = self.0.lock();
        state.is_blocked = false;
        state.planned.clear();
        state.latest.iter().for_each(|connection| connection.lock().clear_traps());
    }

    /// When each dial was made, refused ones too.
    pub fn dials(&self) -> Vec<Instant> {
        self.0.lock().dials.clone()
    }

    /// The bytes that have been written to the latest connection.
    pub fn written(&self, direction: Direction) -> usize {
        self.0.lock().latest.as_ref().map_or(0, |connection| connection.lock().written(direction))
    }

    pub(super) fn dial(&self, is_listening: bool, clock: &Clock, seed: u64) -> Option<Arc<Mutex<Pipes>>> {
        let mut state = self.0.lock();
        state.dials.push(clock.now());
        if state.is_blocked || !is_listening {
            return None;
        }
        let mut connection = Pipes::new(state.shape, clock.clone(), seed);
        state.planned.pop_front().into_iter().for_each(|trap| connection.set_trap(trap));
        state.latest = Some(Arc::new(Mutex::new(connection)));
        state.latest.clone()
    }
}
