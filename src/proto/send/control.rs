//! A client's lane for control messages.

use super::buffers::Ledger;
use super::outcome::Position;
use super::sink::Sink;
use crate::error::Shortfall;
use crate::message::TaskMessage;
use crate::wake::{Wait, WaitList, Wakes};
use crate::wire::{CONTROL_OVERHEAD, CONTROL_WINDOW, Record};
use bytes::Bytes;
use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::task::Poll;

/// No more can be outstanding, and a sender that waits for one looks as soon as it is woken.
const MOST_REFUSALS: usize = (CONTROL_WINDOW / CONTROL_OVERHEAD) as usize;

#[derive(Default)]
pub(super) struct ControlLane {
    unsent: VecDeque<TaskMessage>,
    held: Ledger,
    limit: u64,
    spent: u64,
    sent: Position,
    confirmed: Position,
    /// Someone waits for this position, so its acknowledgement should not be delayed.
    awaited: Position,
    refused: u64,
    /// Where the latest refused messages lie, in order.
    refusals: VecDeque<RangeInclusive<Position>>,
    /// The items that sinks queued without room, and then left behind.
    left_by_sinks: Ledger,
    waiters: WaitList,
}

fn cost(message: &TaskMessage) -> u64 {
    message.payload().len() as u64 + CONTROL_OVERHEAD
}

impl ControlLane {
    pub fn appended(&self) -> Position {
        self.sent + self.unsent.len() as u64
    }

    /// Has all that it has accepted acknowledged at once. Says whether that is news.
    pub fn await_all(&mut self) -> bool {
        let position = self.appended();
        std::mem::replace(&mut self.awaited, position) < position
    }

    pub fn is_confirmed(&self, position: Position) -> bool {
        self.confirmed >= position
    }

    pub fn wait<T>(&mut self, wait: Wait<'_>) -> Poll<T> {
        self.waiters.add(wait)
    }

    pub fn wake(&mut self, wakes: &mut Wakes) {
        self.waiters.wake_all(wakes);
    }

    /// Sinks that come and go could fill memory with their one item each.
    pub fn lets_sinks_overdraw(&self) -> bool {
        self.left_by_sinks.total() < CONTROL_WINDOW
    }

    pub fn abandon_item(&mut self, position: Position, size: u64) {
        self.left_by_sinks.hold(position, size);
    }

    pub fn shortfall(&self) -> Shortfall {
        // A refusal can come before its frame's acknowledgement. All up to it is held, or already counted as lost.
        let known = self.refusals.back().map_or(0, |last| *last.end()).max(self.confirmed);
        Shortfall { not_sent: self.unsent.len() as u64, unconfirmed: self.sent.saturating_sub(known) }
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

    pub fn confirm(&mut self, position: Position, wakes: &mut Wakes) {
        self.confirmed = position;
        self.held.release(position);
        self.left_by_sinks.release(position);
        self.waiters.wake_all(wakes);
    }

    /// The server has refused `count` in all, up to the one at `last`. Returns how many of them are news.
    pub fn refuse(&mut self, count: u64, last: Position) -> u64 {
        let first = self.refusals.back().map_or(0, |earlier| *earlier.end()).max(self.confirmed) + 1;
        if count <= self.refused || !(first..=self.sent).contains(&last) {
            return 0;
        }
        let new = (count - std::mem::replace(&mut self.refused, count)).min(last + 1 - first);
        // Of several, only the last is named, so all since the previous word are in doubt.
        self.refusals.push_back(if new == 1 { last..=last } else { first..=last });
        if self.refusals.len() > MOST_REFUSALS
            && let (Some(oldest), Some(next)) = (self.refusals.pop_front(), self.refusals.front_mut())
        {
            *next = *oldest.start()..=*next.end();
        }
        new
    }

    pub fn may_be_refused(&self, position: Position) -> bool {
        let at = self.refusals.partition_point(|range| *range.end() < position);
        self.refusals.get(at).is_some_and(|range| range.contains(&position))
    }

    /// Gives up on all that is not confirmed, and returns its count.
    pub fn fail(&mut self, wakes: &mut Wakes) -> Shortfall {
        let lost = self.shortfall();
        (self.unsent, self.sent) = (VecDeque::new(), self.confirmed);
        self.waiters.wake_all(wakes);
        lost
    }
}
