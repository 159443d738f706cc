//! A server's one queue of control messages.

use super::remote::{Remote, RemoteId};
use crate::error::RecvError;
use crate::message::TaskMessage;
use crate::proto::{Allowance, CONTROL_WINDOW};
use crate::queue::{Waiter, Waiters, Wakes};
use crate::sync::Mutex;
use crate::wire::{CONTROL_OVERHEAD, LinkMessage, WireError};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::task::Poll;

/// Messages outlive their session's credit. Above this backlog a new session gets none until the queue drains, or
/// clients that come and go could fill memory.
const CROWDED: u64 = 16 * 1024 * 1024;

#[derive(Default)]
pub(crate) struct ControlInbox(Mutex<State>);

#[derive(Default)]
struct State {
    messages: VecDeque<(RemoteId, TaskMessage)>,
    queued: u64,
    senders: BTreeMap<RemoteId, Sender>,
    without_credit: BTreeSet<RemoteId>,
    closed: bool,
    waiters: Waiters,
}

struct Sender {
    remote: Arc<Remote>,
    allowance: Allowance<CONTROL_WINDOW>,
}

impl State {
    fn push(&mut self, remote: RemoteId, message: TaskMessage, wakes: &mut Wakes) {
        self.queued += cost(&message);
        self.messages.push_back((remote, message));
        self.waiters.wake_all(wakes);
    }

    fn grant(&mut self, remote: RemoteId, consumed: u64, wakes: &mut Wakes) {
        let Some(sender) = self.senders.get_mut(&remote) else { return };
        sender.allowance.consume(consumed);
        if sender.allowance.grant() {
            sender.remote.post(LinkMessage::ControlCredit(sender.allowance.limit()), wakes);
        }
    }

    fn admit_waiting(&mut self, wakes: &mut Wakes) {
        while self.queued < CROWDED
            && let Some(remote) = self.without_credit.pop_first()
        {
            self.grant(remote, 0, wakes);
        }
    }
}

fn cost(message: &TaskMessage) -> u64 {
    message.payload().len() as u64 + CONTROL_OVERHEAD
}

impl ControlInbox {
    pub(super) fn add(&self, remote: Arc<Remote>, wakes: &mut Wakes) {
        let mut state = self.0.lock();
        state.without_credit.insert(remote.id);
        state.senders.insert(remote.id, Sender { remote, allowance: Allowance::default() });
        state.admit_waiting(wakes);
    }

    pub(super) fn remove(&self, remote: RemoteId) {
        let mut state = self.0.lock();
        state.senders.remove(&remote);
        state.without_credit.remove(&remote);
    }

    pub(super) fn arrive(&self, remote: RemoteId, message: TaskMessage, wakes: &mut Wakes) -> Result<(), WireError> {
        let mut state = self.0.lock();
        let Some(sender) = state.senders.get_mut(&remote) else { return Ok(()) };
        sender.allowance.receive(cost(&message))?;
        state.push(remote, message, wakes);
        Ok(())
    }

    /// For a sender that knows no credit: takes from `messages` until the queue is crowded.
    #[cfg(feature = "jstorm")]
    pub(super) fn arrive_without_credit(
        &self,
        remote: RemoteId,
        messages: &mut VecDeque<TaskMessage>,
        wakes: &mut Wakes,
    ) {
        let mut state = self.0.lock();
        while state.queued < CROWDED
            && let Some(message) = messages.pop_front()
        {
            state.push(remote, message, wakes);
        }
    }

    pub(super) fn close(&self, wakes: &mut Wakes) {
        let mut state = self.0.lock();
        state.closed = true;
        state.waiters.wake_all(wakes);
    }

    /// Takes the next message, or changes nothing and enlists `waiter`.
    pub fn take(&self, waiter: Waiter<'_>) -> Poll<Result<TaskMessage, RecvError>> {
        let mut wakes = Wakes::default();
        let mut state = self.0.lock();
        let Some((remote, message)) = state.messages.pop_front() else {
            state.messages.shrink_to(64);
            return if state.closed { Poll::Ready(Err(RecvError::Closed)) } else { state.waiters.enlist(waiter) };
        };
        state.queued -= cost(&message);
        state.grant(remote, cost(&message), &mut wakes);
        state.admit_waiting(&mut wakes);
        Poll::Ready(Ok(message))
    }
}
