//! What a running topology reports as it happens.

use super::report::TaskName;
use crate::LostReason;
use std::fmt;
use std::sync::Arc;

/// Something worth knowing. See [`WorkerConfig::on_event`](crate::harness::WorkerConfig::on_event).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// For the stuck timeout, a task has not come back from one call, or has sent no heartbeat. The master reports it
    /// once, and again only after the task has recovered. A task that waits for input or for room is not stuck.
    #[non_exhaustive]
    Stuck {
        /// The task.
        task: TaskName,
    },
    /// The topology-wide throttle has changed its state. The master reports it.
    #[non_exhaustive]
    Throttle {
        /// The new state.
        state: ThrottleState,
    },
    /// A tuple could not be decoded, and has been failed.
    #[non_exhaustive]
    Undecodable {
        /// The task that it was for.
        task: TaskName,
        /// The task that sent it.
        source: TaskName,
        /// The codec's error.
        cause: Arc<dyn std::error::Error + Send + Sync>,
    },
    /// A worker is lost, and it is dialled anew. Once it has joined again, the spouts fail their pending
    /// tuples, or the topology goes back to its latest checkpoint.
    #[non_exhaustive]
    Redialling {
        /// The worker's index.
        worker: usize,
        /// What the transport found.
        reason: LostReason,
    },
    /// A bolt's `execute` has returned an error, and its [policy](crate::harness::ErrorPolicy) is to fail the tuple.
    #[non_exhaustive]
    TupleFailed {
        /// The task.
        task: TaskName,
        /// Its error, which can be downcast.
        cause: Arc<dyn std::error::Error + Send + Sync>,
    },
    /// A bolt has returned an error, and its [policy](crate::harness::ErrorPolicy) is to make it afresh.
    #[non_exhaustive]
    Restarting {
        /// The task.
        task: TaskName,
        /// Its error, which can be downcast.
        cause: Arc<dyn std::error::Error + Send + Sync>,
    },
    /// A checkpoint is committed. The master reports it.
    #[non_exhaustive]
    Checkpointed {
        /// Its id.
        checkpoint: u64,
    },
    /// This worker starts its tasks from a checkpoint.
    #[non_exhaustive]
    Restored {
        /// Its id.
        checkpoint: u64,
    },
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Stuck { task } => write!(f, "task {task} is stuck"),
            Self::Throttle { state: ThrottleState::Normal } => f.write_str("the spouts run freely again"),
            Self::Throttle { state: ThrottleState::Throttled } => f.write_str("spouts are throttled"),
            Self::Throttle { state: ThrottleState::Releasing } => f.write_str("the throttle is being released"),
            Self::Undecodable { task, source, cause } => {
                write!(f, "task {task} cannot decode a tuple from {source}: {cause}")
            }
            Self::Redialling { worker, reason } => write!(f, "dialling worker {worker} anew: {reason}"),
            Self::TupleFailed { task, cause } => write!(f, "task {task} fails a tuple: {cause}"),
            Self::Restarting { task, cause } => write!(f, "task {task} is made afresh: {cause}"),
            Self::Checkpointed { checkpoint } => write!(f, "checkpoint {checkpoint} is committed"),
            Self::Restored { checkpoint } => write!(f, "the tasks start from checkpoint {checkpoint}"),
        }
    }
}

/// The states of the topology-wide throttle.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ThrottleState {
    /// No spout waits, and each has confirmed that.
    #[default]
    Normal,
    /// A bolt is overloaded, and the spouts upstream of it wait for each tuple.
    Throttled,
    /// Every bolt has reported relief, and the waits are stepping down.
    Releasing,
}
