//! The handle to a running topology.

use super::supervisor::Supervisor;
use crate::harness::control::{Master, Orders};
use crate::harness::flow::stop::Ending;
use crate::harness::flow::worker_state::WorkerState;
use crate::harness::model::config::FOREVER;
use crate::harness::model::error::RunError;
use crate::harness::model::report::TaskReport;
use parking_lot::Mutex;
use std::fmt;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// The workers of a topology that run in this process. Whatever it is told holds for the whole topology.
///
/// [`wait`](Self::wait), [`shutdown`](Self::shutdown) and [`stop`](Self::stop) can be called any number of times, from
/// any thread but the topology's own. Each returns when every task is closed, every thread joined and every socket
/// closed, and all give the same answer: the first failure, or the last [`tasks`](Self::tasks). A call into a spout
/// or a bolt is never interrupted. Dropping the handle is a `stop`.
///
/// ```
/// # use taskwire::harness::{Next, Spout, SpoutCollector, TaskResult, Topology};
/// # struct Orders;
/// # impl Spout for Orders {
/// #     type Output = u64;
/// #     fn next_tuple(&mut self, _: &mut SpoutCollector<u64>) -> TaskResult<Next> { Ok(Next::Idle) }
/// # }
/// # let mut builder = Topology::builder("orders");
/// # builder.spout("orders", 2, || Orders);
/// # let topology = builder.build()?;
/// let running = topology.start(2)?;
/// for report in running.tasks() {
///     println!("{} has emitted {} tuples", report.task, report.metrics.emitted);
/// }
/// running.shutdown(std::time::Duration::from_secs(30))?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use = "dropping the handle stops the topology"]
pub struct Running {
    workers: Vec<Arc<WorkerState>>,
    master: Option<Arc<Mutex<Master>>>,
    supervisors: Mutex<Vec<JoinHandle<()>>>,
}

impl Running {
    pub(super) fn supervise(state: Arc<WorkerState>, supervisor: Supervisor) -> Result<Self, RunError> {
        let master = supervisor.coordinator.as_ref().map(|coordinator| coordinator.master.clone());
        let thread = thread::Builder::new().name(format!("worker-{}", state.placement.worker));
        let thread = thread.spawn(|| supervisor.run()).map_err(|error| RunError::Thread { cause: error.into() })?;
        Ok(Self { workers: vec![state], master, supervisors: Mutex::new(vec![thread]) })
    }

    pub(in crate::harness) fn absorb(&mut self, mut other: Self) {
        self.workers.append(&mut other.workers);
        self.master = self.master.take().or(other.master.take());
        self.supervisors.get_mut().append(other.supervisors.get_mut());
    }

    /// Waits until the topology ends: because its spouts are done, because it failed, or because it was told to.
    pub fn wait(&self) -> Result<Vec<TaskReport>, RunError> {
        // The lock is held meanwhile, so that a second caller waits too.
        let panics: Vec<_> = self.supervisors.lock().drain(..).filter_map(|thread| thread.join().err()).collect();
        if let Some(panic) = panics.into_iter().next().filter(|_| !thread::panicking()) {
            std::panic::resume_unwind(panic);
        }
        // One worker's failure makes the others fail too, so the one that is nearest to the cause is reported.
        let nearness = |ending: &Ending| match ending {
            Ending::Drained => 0,
            Ending::Failed(RunError::Remote { .. }) => 1,
            Ending::Stopped => 2,
            Ending::Failed(RunError::WorkerLost { .. }) => 3,
            Ending::Failed(_) => 4,
        };
        match self.workers.iter().filter_map(|state| state.stop.ending()).max_by_key(nearness) {
            Some(Ending::Failed(error)) => Err(error),
            _ => Ok(self.tasks()),
        }
    }

    /// Ends the topology gracefully: deactivates the spouts, waits for their pending tuples, and lets every bolt
    /// process all that was emitted. After `timeout` it stops the rest and fails with [`RunError::DrainTimedOut`].
    pub fn shutdown(&self, timeout: Duration) -> Result<Vec<TaskReport>, RunError> {
        self.workers.iter().for_each(|state| state.shut_down());
        let deadline = Instant::now() + timeout.min(FOREVER);
        self.workers.iter().for_each(|state| state.stop.wait_until_ended(deadline));
        // A worker that has ended is about to tell the others how.
        let is_ending = self.workers.iter().any(|state| state.stop.has_ended());
        if is_ending { self.wait() } else { self.end(&Ending::Failed(RunError::DrainTimedOut)) }
    }

    /// Ends the topology now, and discards the tuples that are on their way. Workers in other processes fail with
    /// [`RunError::Remote`].
    pub fn stop(&self) -> Result<Vec<TaskReport>, RunError> {
        self.end(&Ending::Stopped)
    }

    /// Whether the topology has ended, so that [`wait`](Self::wait) has only the closing left to wait for.
    pub fn has_ended(&self) -> bool {
        self.workers.iter().all(|state| state.stop.has_ended())
    }

    /// Stops asking the spouts for tuples. It returns at once; what they have emitted is still processed.
    pub fn deactivate(&self) {
        self.amend_orders(|orders| orders.set_active(false));
    }

    /// Undoes [`deactivate`](Self::deactivate).
    pub fn activate(&self) {
        self.amend_orders(|orders| orders.set_active(true));
    }

    /// The tasks of this process as they are now, by id.
    pub fn tasks(&self) -> Vec<TaskReport> {
        let cells = self.workers.iter().flat_map(|state| state.cells.values().map(move |cell| (state, cell)));
        let mut tasks: Vec<_> =
            cells.map(|(state, cell)| cell.heartbeat().into_report(&cell.name, state.placement)).collect();
        tasks.sort_by_key(|report| report.task.id());
        tasks
    }

    /// The latest heartbeat of each task of the whole topology that has sent one, by id. It is empty unless worker 0,
    /// which runs the master, is in this process.
    pub fn heartbeats(&self) -> Vec<TaskReport> {
        self.master.as_ref().map_or_else(Vec::new, |master| master.lock().reports())
    }

    fn amend_orders(&self, amend: impl Fn(&mut Orders)) {
        self.workers.iter().for_each(|state| state.amend_orders(&amend));
    }

    fn end(&self, ending: &Ending) -> Result<Vec<TaskReport>, RunError> {
        self.workers.iter().for_each(|state| state.stop.set(ending.clone()));
        self.wait()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.stop();
    }
}

impl fmt::Debug for Running {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let workers: Vec<_> = self.workers.iter().map(|state| state.placement.worker).collect();
        f.debug_struct("Running").field("workers", &workers).finish_non_exhaustive()
    }
}
