//! Keeps a target delay from making a thread wait for itself.
//!
//! Under a target, a queue has room only for what its consumer has lately taken. A thread that sends to a queue which it
//! reads itself takes nothing while it waits for room, so the target is lifted until the queue's next receive.

use super::blocking::keeps_consumers_waiting;
use crate::id::TaskId;
use crate::prune::push_pruning;
use crate::shared::{Outbox, Queue};
use crate::wake::Wait;
use std::cell::RefCell;
use std::sync::{Arc, Weak};
use std::task::Poll;
use std::thread::{self, ThreadId};

thread_local! {
    static READ_HERE: RefCell<Vec<Weak<Claim>>> = const { RefCell::new(Vec::new()) };
}

struct Claim {
    queue: Arc<Queue>,
    thread: ThreadId,
}

/// Says which thread reads a queue, until it is dropped.
pub(crate) struct Reading(Arc<Claim>);

impl Reading {
    pub(super) fn here(queue: Arc<Queue>) -> Self {
        let claim = Arc::new(Claim { queue, thread: thread::current().id() });
        let entry = Arc::downgrade(&claim);
        _ = READ_HERE.try_with(|all| push_pruning(&mut all.borrow_mut(), entry, |other| other.strong_count() > 0));
        Self(claim)
    }

    /// Moves it to this thread. Says whether it was elsewhere.
    pub fn move_here(&mut self) -> bool {
        let was_elsewhere = self.0.thread != thread::current().id();
        if was_elsewhere {
            *self = Self::here(self.0.queue.clone());
        }
        was_elsewhere
    }
}

/// Wraps a blocking call's `attempt` that waits for `outbox` to deliver to the tasks that are `awaited`.
pub(super) fn lifting_targets<T>(
    outbox: &Outbox,
    awaited: impl Fn(TaskId) -> bool,
    mut attempt: impl FnMut(Wait<'_>) -> Poll<T>,
) -> impl FnMut(Wait<'_>) -> Poll<T> {
    move |wait| {
        let outcome = attempt(wait);
        if outcome.is_pending() && matches!(wait, Wait::With(_)) {
            lift_own_targets(outbox, &awaited);
        }
        outcome
    }
}

/// The same for a future's. It lifts nothing where the consumer may be a task or a future beside it.
pub(super) fn lifting_if_blocked<T>(
    outbox: &Outbox,
    awaited: impl Fn(TaskId) -> bool,
    attempt: impl FnMut(Wait<'_>) -> Poll<T>,
) -> impl FnMut(Wait<'_>) -> Poll<T> {
    lifting_targets(outbox, move |task| keeps_consumers_waiting() && awaited(task), attempt)
}

pub(super) fn lift_own_targets(outbox: &Outbox, awaited: impl Fn(TaskId) -> bool) {
    let is_awaited = |claim: &Arc<Claim>| awaited(claim.queue.id);
    let own =
        READ_HERE.try_with(|all| Vec::from_iter(all.borrow().iter().filter_map(Weak::upgrade).filter(is_awaited)));
    for claim in own.unwrap_or_default() {
        // Another server may have a task of the same id.
        claim.queue.lift_target_for(outbox.look(|sender| sender.health().session));
    }
}
