//! The master as worker 0 runs it: joined to the checkpoint store, and made anew for each attempt.

use crate::harness::control::{Action, Attempt, Attempts, Master, Message, Standing};
use crate::harness::flow::worker_state::WorkerState;
use crate::harness::model::error::{RunError, TaskResult};
use crate::harness::model::hash::random_seed;
use crate::harness::store::{Layout, Store};
use parking_lot::Mutex;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Instant;

pub struct Coordinator {
    pub master: Arc<Mutex<Master>>,
    attempts: Attempts,
    store: Option<Arc<dyn Store>>,
    commit: Option<Commit>,
    /// That of the current attempt.
    stamp: u64,
}

fn new_master(state: &WorkerState, last_checkpoint: u64) -> Master {
    Master::new(state.plan.clone(), state.placement, fastrand::u64(..), last_checkpoint)
}

impl Coordinator {
    pub fn new(state: &WorkerState, store: Option<Arc<dyn Store>>) -> Self {
        let master = Arc::new(Mutex::new(new_master(state, 0)));
        Self { master, attempts: Attempts::new(state.placement.workers), store, commit: None, stamp: 0 }
    }

    /// `attempt` is the one that the master is of.
    pub fn hear(&mut self, standing: Standing, attempt: u64) {
        self.attempts.hear(standing);
        if standing.attempt == attempt {
            self.master.lock().hear_worker(standing);
        }
    }

    /// What follows from all that was heard. Commits are done here, and are not among the actions.
    pub fn decide(&mut self, state: &WorkerState, now: Instant) -> Result<Vec<Action>, RunError> {
        let Some(store) = self.store.clone() else { return Ok(self.master.lock().decide(now)) };
        if let Some(outcome) = self.commit.as_ref().and_then(|commit| commit.outcome.try_recv().ok()) {
            self.commit = None;
            self.master.lock().note_committed(outcome?);
            // An attempt may have waited for it.
            state.supervisor.waker().wake_by_ref();
        } else if self.commit.is_none()
            && let Some(orders) = self.next_attempt(&*store, state, now)?
        {
            return Ok(orders);
        }
        let mut actions = self.master.lock().decide(now);
        for action in actions.extract_if(.., |action| matches!(action, Action::Commit(_))) {
            if let Action::Commit(checkpoint) = action {
                self.commit = Some(Commit::start(store.clone(), checkpoint, self.stamp, state)?);
            }
        }
        Ok(actions)
    }

    /// No commit may be under way: it would prune the checkpoint that the tasks are to start from.
    fn next_attempt(
        &mut self,
        store: &dyn Store,
        state: &WorkerState,
        now: Instant,
    ) -> Result<Option<Vec<Action>>, RunError> {
        let Some(next) = self.attempts.decide() else { return Ok(None) };
        self.stamp = random_seed();
        let checkpoint = use_store(|| {
            let latest = store.latest()?;
            latest.map_or(Ok(()), |id| Layout::of(&state.plan, self.stamp).check_can_restore(store, id))?;
            Ok(latest)
        })?;
        // No id is used twice, since a worker that was given up for dead may still be saving under it.
        let mut master = new_master(state, checkpoint.unwrap_or(0).max(next.last_checkpoint));
        master.expect_all_tasks(now);
        *self.master.lock() = master;
        let order = |(worker, run)| Action::Send {
            worker,
            message: Message::Attempt(Attempt { number: next.number, run, stamp: self.stamp, checkpoint }),
        };
        Ok(Some(next.runs.iter().copied().enumerate().map(order).collect()))
    }
}

/// It has a thread of its own, since a store may be slow and the supervisor never waits. Dropping it joins that.
struct Commit {
    outcome: mpsc::Receiver<Result<u64, RunError>>,
    thread: Option<JoinHandle<()>>,
}

impl Commit {
    fn start(store: Arc<dyn Store>, checkpoint: u64, stamp: u64, state: &WorkerState) -> Result<Self, RunError> {
        let ((report, outcome), layout) = (mpsc::channel(), Layout::of(&state.plan, stamp));
        let supervisor = state.supervisor.waker().clone();
        let commit = move || {
            _ = report.send(use_store(|| layout.commit(&*store, checkpoint).map(|()| checkpoint)));
            supervisor.wake();
        };
        let thread = thread::Builder::new().name("commit".into()).spawn(commit);
        Ok(Self { outcome, thread: Some(thread.map_err(|error| RunError::Thread { cause: error.into() })?) })
    }
}

impl Drop for Commit {
    fn drop(&mut self) {
        _ = self.thread.take().map(JoinHandle::join);
    }
}

/// A store is the user's code.
fn use_store<T>(calls: impl FnOnce() -> TaskResult<T>) -> Result<T, RunError> {
    let outcome = catch_unwind(AssertUnwindSafe(calls)).unwrap_or_else(|_| Err("it panicked".into()));
    outcome.map_err(|cause| RunError::Store { cause: cause.into() })
}
