//! The master as worker 0 runs it: joined to the checkpoint store, and made anew for each attempt.

use crate::harness::control::{Action, Attempt, Attempts, Master, Message, Presence};
use crate::harness::flow::worker_state::WorkerState;
use crate::harness::model::error::RunError;
use crate::harness::model::event::Event;
use crate::harness::store::{Store, StoreError};
use parking_lot::Mutex;
use std::sync::Arc;
use std::time::Instant;

pub struct Lead {
    pub master: Arc<Mutex<Master>>,
    attempts: Attempts,
    store: Option<Arc<dyn Store>>,
}

fn new_master(state: &WorkerState, last_checkpoint: u64) -> Master {
    Master::new(state.plan.clone(), state.placement, fastrand::u64(..), last_checkpoint)
}

impl Lead {
    pub fn new(state: &WorkerState, store: Option<Arc<dyn Store>>) -> Self {
        let master = Arc::new(Mutex::new(new_master(state, 0)));
        Self { master, attempts: Attempts::new(state.placement.workers), store }
    }

    pub fn hear(&mut self, presence: Presence) {
        self.attempts.hear(presence);
    }

    /// What follows from all that was heard. A commit is done here, and comes back as its event.
    pub fn decide(&mut self, state: &WorkerState, now: Instant) -> Result<Vec<Action>, RunError> {
        let Some(store) = self.store.clone() else { return Ok(self.master.lock().decide(now)) };
        // A store is the user's code.
        let decide = std::panic::AssertUnwindSafe(|| self.decide_with(&*store, state, now));
        let outcome = std::panic::catch_unwind(decide).unwrap_or_else(|_| Err(StoreError::Other("it panicked".into())));
        outcome.map_err(|cause| RunError::Store { cause: Arc::new(cause) })
    }

    fn decide_with(&mut self, store: &dyn Store, state: &WorkerState, now: Instant) -> Result<Vec<Action>, StoreError> {
        if let Some(next) = self.attempts.decide() {
            let checkpoint = store.latest()?;
            // No id is used twice, since a worker that was given up for dead may still be saving under it.
            *self.master.lock() = new_master(state, checkpoint.unwrap_or(0).max(next.last_checkpoint));
            let order = |(worker, run)| Action::Send {
                worker,
                message: Message::Attempt(Attempt { number: next.number, run, checkpoint }),
            };
            return Ok(next.runs.iter().copied().enumerate().map(order).collect());
        }
        let mut actions = self.master.lock().decide(now);
        for action in &mut actions {
            if let Action::Commit(checkpoint) = *action {
                store.commit(checkpoint)?;
                store.prune(checkpoint)?;
                *action = Action::Report(Event::Checkpointed { checkpoint });
            }
        }
        Ok(actions)
    }
}
