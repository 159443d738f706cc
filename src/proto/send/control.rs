//! A client's lane for control messages.

use super::backlog::Position;
use super::buffers::{Budget, Ledger, LeftBySinks};
use super::sink::Sink;
use crate::error::Shortfall;
use crate::message::TaskMessage;
use crate::wake::{WaitList, Wakes};
use crate::wire::{CONTROL_OVERHEAD, CONTROL_WINDOW, Record};
use bytes::Bytes;
use std::collections::VecDeque;

#[derive(Default)]
pub(super) struct ControlLane {
    unsent: VecDeque<TaskMessage>,
    held: Ledger,
    limit: u64,
    spent: u64,
    sent: Position,
    pub confirmed: Position,
    /// Someone waits for this position, so its acknowledgement should not be delayed.
    pub awaited: Position,
    pub left_by_sinks: LeftBySinks,
    pub waiters: WaitList,
}

fn cost(message: &TaskMessage) -> u64 {
    message.payload().len() as u64 + CONTROL_OVERHEAD
}

impl ControlLane {
    pub fn appended(&self) -> Position {
        self.sent + self.unsent.len() as u64
    }

    pub fn shortfall(&self) -> Shortfall {
        Shortfall { not_sent: self.unsent.len() as u64, unconfirmed: self.sent - self.confirmed }
    }

    pub fn has_room_for(&self, message: &TaskMessage) -> bool {
        self.held.total() + cost(message) <= CONTROL_WINDOW
    }

    /// Queues a copy, so that a small slice does not keep a large allocation alive.
    pub fn push(&mut self, message: &TaskMessage) {
        let payload = Bytes::copy_from_slice(message.payload());
        self.unsent.push_back(TaskMessage::control(message.source(), message.target(), payload));
        self.held.hold(self.appended(), cost(message));
    }

    pub fn grant(&mut self, limit: u64) {
        self.limit = self.limit.max(limit);
    }

    pub fn can_send(&self) -> bool {
        self.unsent.front().is_some_and(|message| cost(message) <= self.limit - self.spent)
    }

    /// Writes what has credit. Returns the position reached, if it has moved.
    pub fn write(&mut self, sink: &mut impl Sink) -> Option<Position> {
        let before = self.sent;
        while sink.room() > 0
            && self.can_send()
            && let Some(message) = self.unsent.pop_front()
        {
            let (source, target, payload) = (message.source(), message.target(), message.payload());
            sink.record(&Record::Control { source, target, payload });
            self.spent += cost(&message);
            self.sent += 1;
        }
        (self.sent > before).then_some(self.sent)
    }

    pub fn wants_ack(&self) -> bool {
        self.confirmed < self.awaited.min(self.sent)
    }

    pub fn confirm(&mut self, position: Position, budget: &mut Budget, wakes: &mut Wakes) {
        self.confirmed = position;
        self.held.release(position);
        self.left_by_sinks.release(position, budget);
        self.waiters.wake_all(wakes);
    }

    /// Gives up on all that is not confirmed, and returns its count.
    pub fn fail(&mut self, wakes: &mut Wakes) -> Shortfall {
        let lost = self.shortfall();
        (self.unsent, self.sent) = (VecDeque::new(), self.confirmed);
        self.waiters.wake_all(wakes);
        lost
    }
}
