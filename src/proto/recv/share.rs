//! The one rule for how much may lie in front of a task.
//!
//! A task's channels share its capacity twice: once as credit, and once as what their senders buffer beyond that. Each
//! has its guaranteed window and buffer besides, and the server's budget can leave less.

use super::channel::RecvChannel;
use super::window::{Lending, Terms};

/// What the rule needs to know of a task.
pub(super) struct Load {
    pub capacity: u64,
    pub guaranteed_window: u64,
    pub max_window: u64,
    /// The data on its channels that no marker holds.
    pub level: u64,
    pub channels: u64,
    /// The unheld channels that have or want more than their guaranteed window.
    pub borrowers: u64,
    pub consumer_has_started: bool,
}

/// One channel's part.
pub(super) struct Share {
    pub terms: Terms,
    /// How far beyond its credit the sender should buffer.
    pub lead: u64,
}

impl Load {
    /// `channel` is not counted in `borrowers`.
    pub fn share_of(&self, channel: &RecvChannel, consumer_is_present: bool) -> Share {
        let lending = if channel.is_held || self.level >= self.capacity {
            Lending::Frozen
        } else if consumer_is_present && channel.queued == 0 && channel.is_deliverable() {
            Lending::KeepingUp
        } else {
            Lending::Backlogged
        };
        let largest = (self.guaranteed_window + self.capacity / (self.borrowers + 1)).min(self.max_window);
        // Until the consumer starts, senders may buffer all they can, since the same thread may be going to read.
        let lead = if self.consumer_has_started { self.capacity / self.channels.max(1) } else { u64::MAX };
        Share { terms: Terms { lending, largest }, lead }
    }
}
