//! What all the tasks and sessions of one server have in common.

use super::allocator::{Allocator, Lender};
use super::control::ControlInbox;
use super::missed::Missed;
use super::notices::SessionId;
use super::places::Places;
use super::remotes::Remotes;
use crate::config::ServerConfig;
use crate::wake::Wakes;
use crate::wire::LinkMessage;
use std::task::Waker;
use std::time::Instant;

pub(crate) struct Common {
    pub allocator: Allocator,
    pub places: Places,
    pub missed: Missed,
    pub remotes: Remotes,
    pub control: ControlInbox,
    /// Whether idle loans, stalled consumers or waiting channels are worth looking for.
    pub is_sweep_wanted: bool,
    sweeper: Waker,
}

impl Common {
    /// `sweeper` is woken when `is_sweep_wanted` turns true.
    pub fn new(config: &ServerConfig, sweeper: Waker) -> Self {
        let (remotes, control) = Default::default();
        let (allocator, places, missed) =
            (Allocator::new(config), Places::new(config), Missed::new(config.max_channels));
        Self { allocator, places, missed, remotes, control, is_sweep_wanted: false, sweeper }
    }

    pub(super) fn request_sweep(&mut self, wakes: &mut Wakes) {
        if !std::mem::replace(&mut self.is_sweep_wanted, true) {
            wakes.wake(&self.sweeper);
        }
    }
}

/// Leads to [`Common`]. Most messages never need it, so the lock around it is taken only at the first call.
pub(crate) trait Access {
    fn common(&mut self) -> &mut Common;
}

impl Access for Common {
    fn common(&mut self) -> &mut Common {
        self
    }
}

/// The circumstances of one call on a task.
pub(crate) struct Call<'a> {
    pub now: Instant,
    pub server: &'a mut dyn Access,
    pub wakes: &'a mut Wakes,
}

impl Call<'_> {
    pub fn post(&mut self, session: SessionId, notice: LinkMessage) {
        self.server.common().remotes.post(session, notice, self.wakes);
    }

    pub fn request_sweep(&mut self) {
        self.server.common().request_sweep(self.wakes);
    }
}

impl Lender for Call<'_> {
    fn allocator(&mut self) -> &mut Allocator {
        &mut self.server.common().allocator
    }
}
