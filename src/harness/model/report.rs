//! What can be known about a task from outside.

use crate::TaskId;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

/// Says which task is meant. It is displayed as `component[index]`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct TaskName {
    pub(in crate::harness) id: TaskId,
    pub(in crate::harness) component: Arc<str>,
    pub(in crate::harness) index: usize,
}

impl TaskName {
    /// Its id on the transport. Tasks are numbered from zero, in the order in which their components were added.
    pub fn id(&self) -> TaskId {
        self.id
    }

    /// The name of its spout or bolt. Ackers belong to `__acker`.
    pub fn component(&self) -> &str {
        &self.component
    }

    /// Its place among the component's tasks, from zero.
    pub fn index(&self) -> usize {
        self.index
    }
}

impl fmt::Display for TaskName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{}[{}]", self.component, self.index))
    }
}

/// Where a task is in its life.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum TaskStatus {
    /// `open` or `prepare` has not returned yet.
    #[default]
    Starting,
    /// It takes or produces tuples.
    Running,
    /// A spout that is deactivated, or waits for the other tasks to start.
    Inactive,
    /// A spout that will emit no more and has no tuple pending.
    Exhausted,
    /// It processed all of its input, and is closed.
    Finished,
    /// It was stopped before the end of its input.
    Stopped,
    /// It returned an error or panicked.
    Failed,
}

/// A task's counters since it started. They are brought up to date after each batch.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct TaskMetrics {
    /// Tuples emitted, each counted once however many tasks get it.
    pub emitted: u64,
    /// Tuples that a bolt has executed. An acker counts batches.
    pub executed: u64,
    /// Tracked tuples that a bolt has acked, or calls of a spout's `ack`.
    pub acked: u64,
    /// Tuples that a bolt has failed or could not decode, or calls of a spout's `fail`.
    pub failed: u64,
    /// Tuples that a bolt was not given, because their spout had given them up, after a timeout or a lost worker.
    pub skipped: u64,
    /// How often the bolt was made afresh after an error.
    pub restarts: u64,
    /// How full the execute queue is, as a fraction of its capacity. Batches in flight can take it above 1.
    pub queue_fill: f64,
    /// Time spent on encoding tuples for other workers. For a quick codec it is estimated from samples.
    pub serialize_time: Duration,
    /// Time spent on decoding tuples from other workers, estimated likewise.
    pub deserialize_time: Duration,
    /// Time spent in `execute` or `next_tuple`, less any of the other three.
    pub execute_time: Duration,
    /// Time that the executor has waited for room downstream.
    pub blocked_time: Duration,
    /// The component's own [counters](crate::harness::Counter), by name.
    pub counters: BTreeMap<String, u64>,
    /// The component's own [gauges](crate::harness::Gauge), by name.
    pub gauges: BTreeMap<String, f64>,
}

/// A snapshot of one task.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TaskReport {
    /// The task.
    pub task: TaskName,
    /// The index of its worker.
    pub worker: usize,
    /// Where it is in its life.
    pub status: TaskStatus,
    /// How long it has run.
    pub uptime: Duration,
    /// Its counters.
    pub metrics: TaskMetrics,
}
