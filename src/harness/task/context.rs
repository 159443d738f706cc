//! What a task knows about itself, and who watches it.

use crate::TaskId;
use crate::harness::model::error::TaskResult;
use crate::harness::model::meters::{Counter, Gauge, Meters};
use crate::harness::model::plan::Plan;
use crate::harness::model::report::{TaskMetrics, TaskName};
use parking_lot::Mutex;
use std::fmt;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;
use std::task::Waker;

/// Tells a spout, a bolt or a hook which task it is.
///
/// ```
/// use taskwire::harness::TaskContext;
///
/// /// A spout's tasks share the partitions of their source.
/// fn own_partitions(context: &TaskContext, partitions: usize) -> Vec<usize> {
///     (context.task().index()..partitions).step_by(context.parallelism()).collect()
/// }
/// ```
#[derive(Clone)]
pub struct TaskContext {
    pub(super) task: TaskName,
    pub(super) worker: usize,
    pub(super) waker: Waker,
    pub(super) plan: Arc<Plan>,
    pub(super) meters: Arc<Mutex<Meters>>,
}

// The plan never changes, and none of the user's code runs under the lock.
impl UnwindSafe for TaskContext {}
impl RefUnwindSafe for TaskContext {}

impl TaskContext {
    /// Its id, its component, and its index in that.
    pub fn task(&self) -> &TaskName {
        &self.task
    }

    /// How many tasks its component has.
    pub fn parallelism(&self) -> usize {
        self.plan.component_of(self.task.id()).parallelism
    }

    /// The ids of a component's tasks, by index, for a direct emit. There are none if it does not exist.
    pub fn tasks_of(&self, component: &str) -> Vec<TaskId> {
        self.plan.tasks_of(component)
    }

    /// The task's counter of this name, which is made at the first call. A name has 1 to 64 characters and no control
    /// character, and a task has at most 100 counters and gauges.
    pub fn counter(&self, name: &str) -> TaskResult<Counter> {
        self.meters.lock().counter(name)
    }

    /// Like [`counter`](Self::counter), for a gauge.
    pub fn gauge(&self, name: &str) -> TaskResult<Gauge> {
        self.meters.lock().gauge(name)
    }

    /// The index of its worker.
    pub fn worker(&self) -> usize {
        self.worker
    }

    /// Ends a spout's [`Next::Idle`](crate::harness::Next::Idle), or gives a bolt a
    /// [`tick`](crate::harness::Bolt::tick), from any thread. A wake-up that comes while the task is busy is not lost,
    /// but several may count as one.
    pub fn waker(&self) -> &Waker {
        &self.waker
    }
}

impl fmt::Debug for TaskContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TaskContext").field("task", &self.task).field("worker", &self.worker).finish_non_exhaustive()
    }
}

/// Watches one task, on its executor's thread. See [`TopologyBuilder::hook`](crate::harness::TopologyBuilder::hook).
///
/// ```
/// use taskwire::harness::{TaskHook, TaskMetrics, TaskName, Topology};
///
/// struct Summary(TaskName);
///
/// impl TaskHook for Summary {
///     fn shutdown(&mut self, metrics: &TaskMetrics) {
///         println!("{} has emitted {} tuples", self.0, metrics.emitted);
///     }
/// }
///
/// Topology::builder("orders").hook(|context| Summary(context.task().clone()));
/// ```
#[expect(unused_variables, reason = "the names document the arguments")]
pub trait TaskHook: Send + 'static {
    /// The task has emitted a tuple to `stream`.
    fn emitted(&mut self, stream: &str) {}

    /// The bolt has executed a tuple from `source`.
    fn executed(&mut self, source: &TaskName) {}

    /// The bolt has acked a tracked tuple, or one of the spout's was acked.
    fn acked(&mut self) {}

    /// The bolt has failed a tuple, or one of the spout's has failed.
    fn failed(&mut self) {}

    /// The task is ending, for whatever reason. Its spout or bolt is closed next.
    fn shutdown(&mut self, metrics: &TaskMetrics) {}
}
