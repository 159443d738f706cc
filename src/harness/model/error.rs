//! What building and running a topology fail with.

use super::report::TaskName;
use crate::{LostReason, mesh};
use std::io;
use std::sync::Arc;

pub const MOST_TASKS: usize = 1 << 16;

/// Any error of a spout, a bolt or a codec.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// What the methods of spouts and bolts return. An error stops the topology, and reaches its caller as
/// [`RunError::Task`], unless the bolt has an [`ErrorPolicy`](crate::harness::ErrorPolicy) for it.
pub type TaskResult<T = ()> = Result<T, BoxError>;

/// The worker is stopping, so nothing more can be emitted. Pass it on with `?`; the cause is recorded already.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the topology is stopping")]
#[non_exhaustive]
pub struct Stopped;

/// Why a topology was refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum TopologyError {
    /// A setting makes no sense.
    #[error("invalid setting `{setting}`: {problem}")]
    #[non_exhaustive]
    InvalidSetting {
        /// The name of its setter.
        setting: &'static str,
        /// What is wrong with the value.
        problem: String,
    },
    /// There is no spout, so nothing would ever happen.
    #[error("the topology has no spout")]
    NoSpout,
    /// A name is empty, has a control character or starts with `__`, which the harness keeps for itself.
    #[error("the name {0:?} is empty, has a control character or starts with `__`")]
    InvalidName(String),
    /// Two components have this name.
    #[error("two components are named `{0}`")]
    DuplicateComponent(String),
    /// The component has no task.
    #[error("component `{0}` has a parallelism of zero")]
    ZeroParallelism(String),
    /// With this component the topology has more than 65,536 tasks.
    #[error("component `{0}` takes the topology above {most} tasks", most = MOST_TASKS)]
    TooManyTasks(String),
    /// The bolt subscribes to nothing.
    #[error("bolt `{0}` has no input")]
    NoInput(String),
    /// A component declares two streams of one name.
    #[error("component `{component}` declares stream `{stream}` twice")]
    #[non_exhaustive]
    DuplicateStream {
        /// The component.
        component: String,
        /// The stream.
        stream: String,
    },
    /// A bolt subscribes to a component that does not exist.
    #[error("bolt `{bolt}` subscribes to unknown component `{component}`")]
    #[non_exhaustive]
    UnknownComponent {
        /// The subscriber.
        bolt: String,
        /// The name that it gave.
        component: String,
    },
    /// A bolt subscribes to a stream that its component does not declare.
    #[error("bolt `{bolt}` subscribes to stream `{stream}`, which `{component}` does not declare")]
    #[non_exhaustive]
    UnknownStream {
        /// The subscriber.
        bolt: String,
        /// The component that it subscribes to.
        component: String,
        /// The stream.
        stream: String,
    },
    /// A bolt subscribes to one stream twice.
    #[error("bolt `{bolt}` subscribes to stream `{stream}` of `{component}` twice")]
    #[non_exhaustive]
    DuplicateInput {
        /// The subscriber.
        bolt: String,
        /// The component that it subscribes to.
        component: String,
        /// The stream.
        stream: String,
    },
    /// A stream's tuples are not of the type that its subscriber takes.
    #[error("bolt `{bolt}` takes `{takes}`, but stream `{stream}` of `{component}` carries `{carries}`")]
    #[non_exhaustive]
    TypeMismatch {
        /// The subscriber.
        bolt: String,
        /// The name of its input type.
        takes: &'static str,
        /// The component that it subscribes to.
        component: String,
        /// The stream.
        stream: String,
        /// The name of the stream's type.
        carries: &'static str,
    },
    /// A bolt subscribes directly to a stream that cannot be direct: another bolt has another grouping for it, or the
    /// harness itself emits to it.
    #[error("bolt `{bolt}` takes stream `{stream}` of `{component}` directly, but that stream is not only direct")]
    #[non_exhaustive]
    NotDirect {
        /// The subscriber.
        bolt: String,
        /// The component that it subscribes to.
        component: String,
        /// The stream.
        stream: String,
    },
    /// These bolts feed each other, and would wait for ever once their queues were full. The first is also the last.
    #[error("the cycle {} could deadlock", .0.join(" -> "))]
    Cycle(Vec<String>),
}

/// Why a topology did not start, or did not reach its end.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RunError {
    /// The number of workers or the address table makes no sense, or differs between workers.
    #[error("invalid placement: {0}")]
    Placement(String),
    /// The transport refused an address or a setting.
    #[error(transparent)]
    Transport(#[from] crate::Error),
    /// The system refused a thread.
    #[error("cannot start a thread: {cause}")]
    #[non_exhaustive]
    Thread {
        /// The system's error.
        cause: Arc<io::Error>,
    },
    /// The process has run out of file descriptors before the workers were connected.
    #[error("cannot connect the workers: {cause}")]
    #[non_exhaustive]
    Descriptors {
        /// The system's error.
        cause: Arc<io::Error>,
    },
    /// The master could not find or commit a checkpoint, or the latest one does not fit the topology.
    #[error("cannot use the checkpoint store: {cause}")]
    #[non_exhaustive]
    Store {
        /// The cause. The store's own errors can be downcast to a [`StoreError`](crate::harness::StoreError).
        cause: Arc<dyn std::error::Error + Send + Sync>,
    },
    /// A task's code returned an error, or the task met a tuple that it could not send or decode.
    #[error("task {task} failed: {cause}")]
    #[non_exhaustive]
    Task {
        /// The task.
        task: TaskName,
        /// Its error, which can be downcast.
        cause: Arc<dyn std::error::Error + Send + Sync>,
    },
    /// A task's code panicked.
    #[error("task {task} panicked: {message}")]
    #[non_exhaustive]
    Panic {
        /// The task.
        task: TaskName,
        /// The panic's message.
        message: String,
    },
    /// A worker was lost, and what was on its way cannot be replayed. Or it was never reached.
    #[error("worker {worker} was lost: {reason}")]
    #[non_exhaustive]
    WorkerLost {
        /// The worker's index.
        worker: usize,
        /// What the transport found.
        reason: LostReason,
    },
    /// A worker in another process failed, or was stopped before the end.
    #[error("on worker {worker}: {message}")]
    #[non_exhaustive]
    Remote {
        /// The worker's index.
        worker: usize,
        /// Its error, as text.
        message: String,
    },
    /// A graceful shutdown ran out of time, and the rest was discarded.
    #[error("the topology did not drain in time")]
    DrainTimedOut,
}

impl RunError {
    /// Not a `From`, which would be public.
    pub(in crate::harness) fn of_mesh(error: mesh::Error) -> Self {
        match error {
            mesh::Error::Transport(cause) | mesh::Error::BadEntry { cause, .. } => cause.into(),
            other => Self::Placement(other.to_string()),
        }
    }
}
