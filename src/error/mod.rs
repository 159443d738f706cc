//! What calls fail with.

mod sending;

pub(crate) use sending::{Destination, Shortfall};
pub use sending::{FlushError, SendError};

use crate::id::TaskId;
use crate::reason::LostReason;
use std::io;
use std::sync::Arc;

/// Why a call failed. [`SendError`] and [`FlushError`] wrap it, and add what became of the messages.
///
/// Every error type at the top level of this crate converts into an [`io::Error`].
///
/// ```
/// use std::io::ErrorKind;
/// use taskwire::{Context, Error, TaskId};
///
/// let context = Context::new()?;
/// let server = context.bind("127.0.0.1:0")?;
/// let queue = server.register_queue(TaskId(7))?;
/// assert!(matches!(server.register_queue(TaskId(7)), Err(Error::AlreadyRegistered(TaskId(7)))));
///
/// let error = context.bind(server.local_addr()).unwrap_err();
/// assert_eq!(error.io_kind(), ErrorKind::AddrInUse);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting makes no sense.
    #[error("invalid setting `{setting}`: {problem}")]
    #[non_exhaustive]
    InvalidSetting {
        /// The name of its setter.
        setting: &'static str,
        /// What is wrong with the value.
        problem: String,
    },
    /// An address is not of the form `host:port`.
    #[error("invalid address `{address}`: {problem}")]
    #[non_exhaustive]
    InvalidAddress {
        /// The address as given.
        address: String,
        /// What is wrong with it.
        problem: String,
    },
    /// The server could not listen.
    #[error("cannot listen on {address}: {cause}")]
    #[non_exhaustive]
    Bind {
        /// The address as given.
        address: String,
        /// The system's error, such as [`io::ErrorKind::AddrInUse`].
        #[source]
        cause: Arc<io::Error>,
    },
    /// The operating system could not provide a poller or a thread.
    #[error("the reactor failed: {cause}")]
    #[non_exhaustive]
    Reactor {
        /// The system's error.
        #[source]
        cause: Arc<io::Error>,
    },
    /// The task already has a queue on this server.
    #[error("task {0} already has a queue")]
    AlreadyRegistered(TaskId),
    /// A [`Channel`](crate::Channel) is open between these two tasks, and has the sole use of the pair.
    #[error("a channel has already leased the pair from task {from} to task {to}")]
    #[non_exhaustive]
    Leased {
        /// The source task.
        from: TaskId,
        /// The target task.
        to: TaskId,
    },
    /// [`Routes`](crate::Routes) has no connection for the task.
    #[error("no route to task {0}")]
    NoRoute(TaskId),
    /// The payload is above its limit. Nothing else is affected.
    #[error("a payload of {size} bytes is above the limit of {limit} (`{setting}`)")]
    #[non_exhaustive]
    TooLarge {
        /// The payload's size in bytes.
        size: usize,
        /// The largest size allowed.
        limit: usize,
        /// The name of the setter or the constant that the limit comes from. For `max_message_size` it is the lower of
        /// the client's and the server's.
        setting: &'static str,
    },
    /// The connection's [`Protocol`](crate::Protocol) has no way to do this. Nothing else is affected.
    #[error("the protocol cannot carry {0}")]
    Unsupported(Unsupported),
    /// There is no room now, and the call does not wait.
    #[error("the send buffer is full")]
    Full,
    /// The timeout passed.
    #[error("timed out")]
    TimedOut,
    /// The connection or its context was closed on this side.
    #[error("closed")]
    Closed,
    /// The call would have to wait for I/O on the very thread that does the I/O, as in an event hook or on the thread
    /// of a manual [`Reactor`](crate::Reactor).
    #[error("waiting on the reactor's own thread would deadlock")]
    WouldDeadlock,
    /// The channel or its session is gone for good.
    #[error("{0}")]
    Lost(LostReason),
}

/// What a call needed that JStorm's wire format cannot carry. See
/// [`Error::Unsupported`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Unsupported {
    /// A target task whose id is above 32,767.
    #[error("a message to task {0}, whose id is above 32,767")]
    Target(TaskId),
    /// A [`Marker`](crate::Marker).
    #[error("a marker")]
    Marker,
    /// A payload of no bytes.
    #[error("an empty payload")]
    EmptyPayload,
    /// A [`Client`](crate::Client), whose sends wait for the server's confirmation.
    #[error("the confirmation of a send; use `connect_async`")]
    ConfirmedSend,
    /// An [`Urgent`](crate::Urgent) marker.
    #[error("an urgent marker to this server")]
    Urgent,
    /// [`Progress`](crate::Progress).
    #[error("progress to this server")]
    Progress,
}

impl Error {
    pub(crate) fn too_large(size: usize, limit: usize, setting: &'static str) -> Self {
        Self::TooLarge { size, limit, setting }
    }

    pub(crate) fn invalid_setting(setting: &'static str, problem: impl Into<String>) -> Self {
        Self::InvalidSetting { setting, problem: problem.into() }
    }

    pub(crate) fn reactor(cause: io::Error) -> Self {
        Self::Reactor { cause: cause.into() }
    }

    /// The nearest [`io::ErrorKind`]: `AddrInUse` for a port that is taken, `WouldBlock` for [`Error::Full`].
    pub fn io_kind(&self) -> io::ErrorKind {
        use io::ErrorKind as Kind;
        match self {
            Self::InvalidSetting { .. } | Self::InvalidAddress { .. } | Self::TooLarge { .. } => Kind::InvalidInput,
            Self::Bind { cause, .. } => cause.kind(),
            // A refused thread's own kind is `WouldBlock`, which would pass for `Full`.
            Self::Reactor { .. } => Kind::Other,
            Self::AlreadyRegistered(_) | Self::Leased { .. } => Kind::AlreadyExists,
            Self::NoRoute(_) => Kind::NotFound,
            Self::Unsupported(_) => Kind::Unsupported,
            Self::Full => Kind::WouldBlock,
            Self::TimedOut => Kind::TimedOut,
            Self::Closed => Kind::BrokenPipe,
            Self::WouldDeadlock => Kind::Deadlock,
            Self::Lost(_) => Kind::ConnectionAborted,
        }
    }
}

/// Why a receive returned nothing. A channel that fails is not one of these errors: it arrives as
/// [`Delivery::Lost`](crate::Delivery::Lost).
///
/// ```
/// use std::time::Duration;
/// use taskwire::{IConnection, RecvError};
/// # let server = taskwire::Context::new()?.bind("127.0.0.1:0")?;
/// # let queue = server.register_queue(taskwire::TaskId(7))?;
///
/// assert!(matches!(queue.try_recv(), Err(RecvError::Empty)));
/// assert!(matches!(queue.recv_timeout(Duration::from_millis(1)), Err(RecvError::TimedOut)));
/// server.close(Duration::from_secs(30))?;
/// assert!(matches!(queue.recv(), Err(RecvError::Closed)));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RecvError {
    /// Nothing is deliverable now, and the call does not wait.
    #[error("the queue is empty")]
    Empty,
    /// The timeout passed.
    #[error("timed out")]
    TimedOut,
    /// The server has closed, and everything in it has been taken. From a [`Selector`](crate::Selector): it
    /// has no queue left.
    #[error("closed and drained")]
    Closed,
    /// The call would have to wait on the very thread that does the I/O. See [`Error::WouldDeadlock`].
    #[error("waiting on the reactor's own thread would deadlock")]
    WouldDeadlock,
}

impl From<LostReason> for Error {
    fn from(reason: LostReason) -> Self {
        Self::Lost(reason)
    }
}

impl From<LostReason> for io::Error {
    fn from(reason: LostReason) -> Self {
        Error::Lost(reason).into()
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(error.io_kind(), error)
    }
}

impl<T: Send + Sync + 'static> From<SendError<T>> for io::Error {
    fn from(error: SendError<T>) -> Self {
        Self::new(error.error().io_kind(), error)
    }
}

impl From<FlushError> for io::Error {
    fn from(error: FlushError) -> Self {
        Self::new(error.error().io_kind(), error)
    }
}

impl From<RecvError> for io::Error {
    fn from(error: RecvError) -> Self {
        let kind = match error {
            RecvError::Empty => io::ErrorKind::WouldBlock,
            RecvError::TimedOut => io::ErrorKind::TimedOut,
            // Not `UnexpectedEof`, which readers of framed data take for a clean end.
            RecvError::Closed => io::ErrorKind::ConnectionAborted,
            RecvError::WouldDeadlock => io::ErrorKind::Deadlock,
        };
        Self::new(kind, error)
    }
}
