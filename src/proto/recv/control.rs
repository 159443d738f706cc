//! A server's one queue of control messages.

use super::notices::SessionId;
use super::remotes::Remotes;
use super::window::Allowance;
use crate::error::RecvError;
use crate::message::TaskMessage;
use crate::wake::{Consumers, Wait, Waiter, Wakes};
use crate::wire::{CONTROL_OVERHEAD, CONTROL_WINDOW, LinkMessage, WireError};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::task::Poll;

/// Messages outlive their session's credit. Above this backlog a new session gets none until the queue drains, or
/// clients that come and go could fill memory.
const CROWDED: u64 = 16 * 1024 * 1024;

#[derive(Default)]
pub(crate) struct ControlInbox {
    messages: VecDeque<(SessionId, TaskMessage)>,
    queued: u64,
    senders: BTreeMap<SessionId, Lane>,
    pub refused: u64,
    without_credit: BTreeSet<SessionId>,
    is_closed: bool,
    waiters: Consumers,
}

/// One session's control messages.
#[derive(Default)]
struct Lane {
    allowance: Allowance<CONTROL_WINDOW>,
    received: u64,
    refused: u64,
}

fn cost(message: &TaskMessage) -> u64 {
    message.payload().len() as u64 + CONTROL_OVERHEAD
}

impl ControlInbox {
    pub(super) fn add(&mut self, session: SessionId, remotes: &mut Remotes, wakes: &mut Wakes) {
        self.without_credit.insert(session);
        self.senders.insert(session, Lane::default());
        self.admit_waiting(remotes, wakes);
    }

    pub(super) fn remove(&mut self, session: SessionId) {
        self.senders.remove(&session);
        self.without_credit.remove(&session);
    }

    pub(super) fn arrive(
        &mut self,
        session: SessionId,
        (message, is_admitted): (TaskMessage, bool),
        remotes: &mut Remotes,
        wakes: &mut Wakes,
    ) -> Result<(), WireError> {
        let Some(lane) = self.senders.get_mut(&session) else { return Ok(()) };
        lane.allowance.receive(cost(&message))?;
        lane.received += 1;
        if is_admitted {
            self.push(session, message, wakes);
        } else {
            (lane.refused, self.refused) = (lane.refused + 1, self.refused + 1);
            remotes.post(session, LinkMessage::RefuseControl { count: lane.refused, last: lane.received }, wakes);
            self.grant(session, cost(&message), remotes, wakes);
        }
        Ok(())
    }

    pub fn is_crowded(&self) -> bool {
        self.queued >= CROWDED
    }

    /// Queues a message that no credit has paid for.
    pub fn push(&mut self, session: SessionId, message: TaskMessage, wakes: &mut Wakes) {
        self.queued += cost(&message);
        self.messages.push_back((session, message));
        self.waiters.wake_one(wakes);
    }

    pub fn close(&mut self, wakes: &mut Wakes) {
        self.is_closed = true;
        self.waiters.wake_all(wakes);
    }

    pub fn take(
        &mut self,
        wait: Wait<'_>,
        remotes: &mut Remotes,
        wakes: &mut Wakes,
    ) -> Poll<Result<TaskMessage, RecvError>> {
        if let Wait::InLine(waiter) = wait {
            self.waiters.remove(waiter);
        }
        let Some((session, message)) = self.messages.pop_front() else {
            self.messages.shrink_to(64);
            return if self.is_closed { Poll::Ready(Err(RecvError::Closed)) } else { self.waiters.add(wait) };
        };
        self.queued -= cost(&message);
        self.grant(session, cost(&message), remotes, wakes);
        self.admit_waiting(remotes, wakes);
        Poll::Ready(Ok(message))
    }

    /// See [`Task::give_up`](super::Task::give_up).
    pub fn give_up(&mut self, waiter: &Arc<Waiter>, wakes: &mut Wakes) {
        self.waiters.give_up(waiter, !self.messages.is_empty(), wakes);
    }

    fn grant(&mut self, session: SessionId, consumed: u64, remotes: &mut Remotes, wakes: &mut Wakes) {
        let Some(Lane { allowance, .. }) = self.senders.get_mut(&session) else { return };
        allowance.consume(consumed);
        if allowance.grant() {
            remotes.post(session, LinkMessage::ControlCredit(allowance.limit()), wakes);
        }
    }

    fn admit_waiting(&mut self, remotes: &mut Remotes, wakes: &mut Wakes) {
        while !self.is_crowded()
            && let Some(session) = self.without_credit.pop_first()
        {
            self.grant(session, 0, remotes, wakes);
        }
    }
}
