//! What the two kinds of executor have in common: their life, their checkpoints and their runs of calls.

use super::emitter::Emitter;
use super::{State, TaskContext};
use crate::checkpoint::Barrier;
use crate::harness::flow::bundle::Signal;
use crate::harness::model::codec::Codec;
use crate::harness::model::error::{RunError, Stopped, TaskResult};
use crate::harness::model::report::TaskStatus;
use crate::harness::store::Store;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// What a task starts with.
#[derive(Clone)]
pub struct Setup {
    pub context: TaskContext,
    pub store: Option<Arc<dyn Store>>,
    /// The one to start from.
    pub checkpoint: Option<u64>,
    pub stamp: u64,
}

pub trait Executor {
    type Output: Codec;

    fn parts(&mut self) -> (&mut Emitter<Self::Output>, &Setup);

    fn checkpoint_state(&mut self, state: &mut State) -> TaskResult;

    fn open(&mut self) -> TaskResult;

    /// Returns `Ok` at the end of the input.
    fn run(&mut self) -> TaskResult;

    fn close(&mut self) -> TaskResult;

    fn emitter(&mut self) -> &mut Emitter<Self::Output> {
        self.parts().0
    }

    fn restore(&mut self) -> TaskResult {
        let (_, Setup { context, store: Some(store), checkpoint: Some(id), .. }) = self.parts() else { return Ok(()) };
        let (id, Some(mut state)) = (*id, State::load(store.clone(), *id, context)?) else { return Ok(()) };
        let restored = self.checkpoint_state(&mut state).and_then(|()| state.finish_restoring());
        let progress = restored.map_err(|cause| format!("cannot restore checkpoint {id}: {cause}"))?;
        // A spout that has fallen silent would never promise it again.
        Ok(self.emitter().send_progress(progress)?)
    }

    fn checkpoint(&mut self, barrier: Barrier) -> TaskResult {
        let (emitter, setup) = self.parts();
        // The barrier goes first, so that the tasks downstream store their state at the same time.
        emitter.signal(Signal::Barrier(barrier))?;
        let mut state = State::saving(&setup.context, setup.stamp, emitter.lasting_progress);
        self.checkpoint_state(&mut state)?;
        let (emitter, Setup { context, store: Some(store), .. }) = self.parts() else { return Ok(()) };
        state.save(&**store, barrier.id(), context)?;
        emitter.cell.vitals(|vitals| vitals.saved = barrier.id());
        emitter.state.announce_news();
        Ok(())
    }
}

/// Takes a task from `open` to its last status, whatever the user's code does.
pub fn live(mut executor: impl Executor) {
    let (state, cell) = (executor.emitter().state.clone(), executor.emitter().cell.clone());
    let mut is_open = false;
    let outcome = state.guard(&cell, || {
        executor.restore()?;
        executor.open()?;
        is_open = true;
        // The start-up tuple.
        executor.emitter().flush()?;
        executor.run()?;
        TaskResult::Ok(executor.emitter().finish()?)
    });
    let has_panicked = outcome.is_none();
    let is_finished = outcome.is_some_and(|outcome| outcome.map_err(|cause| state.fail(&cell, cause)).is_ok());

    executor.emitter().publish(Duration::ZERO);
    let metrics = cell.heartbeat().metrics;
    for mut hook in std::mem::take(&mut executor.emitter().hooks) {
        state.guard(&cell, || hook.shutdown(&metrics));
        state.guard(&cell, || drop(hook));
    }
    if is_open
        && !has_panicked
        && let Some(Err(cause)) = state.guard(&cell, || executor.close())
    {
        state.blame(&cell, RunError::Task { task: cell.name.clone(), cause: cause.into() });
    }
    state.guard(&cell, || drop(executor));
    state.set_status(&cell, if is_finished { TaskStatus::Finished } else { TaskStatus::Stopped });
    cell.vitals(|vitals| vitals.pulse.is_waiting = true);
}

/// About how long the user's code runs before what it has emitted is sent.
const STRETCH: Duration = Duration::from_micros(500);
const LONGEST_STRIDE: u32 = 2048;

/// Sizes the runs of calls between two flushes by how long calls take, so that the clock is read once a run. Slow code
/// is flushed after every call, and fast code fills its batches.
pub struct Pace {
    stride: u32,
    started: Instant,
}

impl Pace {
    pub fn new() -> Self {
        Self { stride: 1, started: Instant::now() }
    }

    /// Starts a run, and returns how many calls it may have.
    pub fn begin<O: Codec>(&mut self, emitter: &mut Emitter<O>) -> u32 {
        emitter.begin_run();
        if self.stride > 1 {
            emitter.state.ask_for_probe();
        }
        self.started = Instant::now();
        self.stride
    }

    /// Ends the run: publishes its counters, and sends what it has emitted. Returns the time of its calls.
    pub fn end<O: Codec>(&mut self, calls: u32, emitter: &mut Emitter<O>) -> Result<Duration, Stopped> {
        let mut busy = Duration::ZERO;
        if calls > 0 {
            busy = self.started.elapsed().saturating_sub(emitter.aside);
            let fitting = STRETCH.as_nanos() * u128::from(calls) / busy.as_nanos().max(1);
            // It grows only when it was used up, or a trickle of quick calls would earn a long run of slow ones.
            let longest = LONGEST_STRIDE.min(self.stride.max(2 * calls));
            self.stride = fitting.clamp(1, longest.into()) as u32;
        }
        emitter.publish(busy);
        emitter.flush().map(|()| busy)
    }
}
