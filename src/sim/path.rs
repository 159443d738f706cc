//! The way from one client to the server's address.

use super::connection::{Clock, Connection};
use super::{Direction, Shape, Trap};
use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Instant;

/// Carries one client's connections, and is where its faults are set. Clones share it.
#[derive(Clone, Default)]
pub struct Path(Rc<RefCell<State>>);

#[derive(Default)]
struct State {
    shape: Shape,
    is_blocked: bool,
    planned: VecDeque<Trap>,
    dials: Vec<Instant>,
    latest: Option<Rc<RefCell<Connection>>>,
}

impl Path {
    /// A path whose connections have this shape.
    pub fn new(shape: Shape) -> Self {
        Self(Rc::new(RefCell::new(State { shape, ..State::default() })))
    }

    /// While it is blocked, dials are refused. The current connection is not affected.
    pub fn set_blocked(&self, is_blocked: bool) {
        self.0.borrow_mut().is_blocked = is_blocked;
    }

    /// Sets `trap` on the latest connection, if there has been one.
    pub fn set_trap(&self, trap: Trap) {
        self.0.borrow().latest.iter().for_each(|connection| connection.borrow_mut().set_trap(trap));
    }

    /// Keeps `trap` for a future connection. Each new connection takes one, in the order planned.
    pub fn plan_trap(&self, trap: Trap) {
        self.0.borrow_mut().planned.push_back(trap);
    }

    /// Unblocks it, and removes the traps that have not sprung.
    pub fn heal(&self) {
        let mut state = self.0.borrow_mut();
        state.is_blocked = false;
        state.planned.clear();
        state.latest.iter().for_each(|connection| connection.borrow_mut().clear_traps());
    }

    /// When each dial was made, refused ones too.
    pub fn dials(&self) -> Vec<Instant> {
        self.0.borrow().dials.clone()
    }

    /// The bytes that have been written to the latest connection.
    pub fn written(&self, direction: Direction) -> usize {
        self.0.borrow().latest.as_ref().map_or(0, |connection| connection.borrow().written(direction))
    }

    pub(super) fn is(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.0, &other.0)
    }

    pub(super) fn dial(&self, is_listening: bool, clock: &Clock, seed: u64) -> Option<Rc<RefCell<Connection>>> {
        let mut state = self.0.borrow_mut();
        state.dials.push(clock.get());
        if state.is_blocked || !is_listening {
            return None;
        }
        let mut connection = Connection::new(state.shape, clock.clone(), seed);
        state.planned.pop_front().into_iter().for_each(|trap| connection.set_trap(trap));
        state.latest = Some(Rc::new(RefCell::new(connection)));
        state.latest.clone()
    }
}
