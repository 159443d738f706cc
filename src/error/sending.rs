//! What sends and flushes fail with: the cause, what became of the messages, and where they were going.

use super::Error;
use crate::id::TaskId;
use crate::message::TaskMessage;
use crate::peer::Peer;
use std::sync::Arc;
use std::{fmt, io};

/// Where a failed call's messages were going.
#[derive(Clone, Debug)]
pub(crate) struct Destination {
    pub peer: Peer,
    pub task: Option<TaskId>,
    /// Why the link is down, if it is.
    pub last_failure: Option<Arc<io::Error>>,
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.task {
            Some(task) => write!(f, "; sending to task {task} of {}", self.peer),
            None => write!(f, "; sending to {}", self.peer),
        }
    }
}

fn source(destination: Option<&Destination>) -> Option<&(dyn std::error::Error + 'static)> {
    Some(&**destination?.last_failure.as_ref()?)
}

/// A failed send, which says what became of the message.
///
/// - A message that was *not sent* will never arrive. [`into_inner`](Self::into_inner) hands it back, and it is safe to
///   send it again.
/// - An *unconfirmed* message was queued and may still arrive, so it is not handed back.
///
/// `T` is what the call took, or `()` if it only borrowed the payload. While the connection is down, or after the
/// session has expired, [`source`](std::error::Error::source) is the connection's last [`io::Error`].
///
/// ```
/// use taskwire::{Context, Outbound, TaskId, TaskMessage};
///
/// let server = Context::new()?.bind("127.0.0.1:0")?;
/// let queue = server.register_queue(TaskId(7))?;
/// let client = server.local_client();
///
/// // Nobody reads the queue, so the buffers fill up.
/// let message = TaskMessage::new(TaskId(1), TaskId(7), vec![0; 10_000]);
/// let failure = (0..10_000).find_map(|_| client.try_send(message.clone()).err()).ok_or("never full")?;
/// assert!(failure.is_full() && !failure.is_unconfirmed());
/// assert_eq!(failure.into_inner(), Some(message));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct SendError<T = TaskMessage> {
    error: Error,
    not_sent: Option<T>,
    destination: Option<Box<Destination>>,
}

impl<T> SendError<T> {
    pub(crate) fn not_sent(error: Error, message: T) -> Self {
        Self { error, not_sent: Some(message), destination: None }
    }

    pub(crate) fn unconfirmed(error: Error) -> Self {
        Self { error, not_sent: None, destination: None }
    }

    pub(crate) fn at(self, destination: Destination) -> Self {
        Self { destination: Some(destination.into()), ..self }
    }

    /// The server that the message was for. `None` if the send was merely [full](Self::is_full), or had no route.
    pub fn peer(&self) -> Option<&Peer> {
        Some(&self.destination.as_ref()?.peer)
    }

    /// The task that it was for, if the error is about one.
    pub fn task(&self) -> Option<TaskId> {
        self.destination.as_ref()?.task
    }

    /// Why the send failed.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// Whether there was no room. The same send can succeed later.
    pub fn is_full(&self) -> bool {
        matches!(self.error, Error::Full)
    }

    /// Whether the timeout passed.
    pub fn is_timeout(&self) -> bool {
        matches!(self.error, Error::TimedOut)
    }

    /// Whether the payload is above its limit.
    pub fn is_too_large(&self) -> bool {
        matches!(self.error, Error::TooLarge { .. })
    }

    /// Whether the message was queued and may still arrive, so that sending it again could duplicate it.
    pub fn is_unconfirmed(&self) -> bool {
        self.not_sent.is_none()
    }

    /// Hands back what was not sent. `None` means that it is unconfirmed.
    pub fn into_inner(self) -> Option<T> {
        self.not_sent
    }
}

impl<T> fmt::Debug for SendError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SendError")
            .field("error", &self.error)
            .field("unconfirmed", &self.is_unconfirmed())
            .field("destination", &self.destination)
            .finish()
    }
}

impl<T> fmt::Display for SendError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", if self.is_unconfirmed() { "unconfirmed" } else { "not sent" }, self.error)?;
        self.destination.iter().try_for_each(|destination| destination.fmt(f))
    }
}

impl<T> std::error::Error for SendError<T> {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        source(self.destination.as_deref())
    }
}

/// Counts of accepted messages and markers that the server is not known to have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Shortfall {
    pub not_sent: u64,
    pub unconfirmed: u64,
}

impl Shortfall {
    pub fn is_empty(self) -> bool {
        self == Self::default()
    }
}

impl std::ops::AddAssign for Shortfall {
    fn add_assign(&mut self, other: Self) {
        self.not_sent += other.not_sent;
        self.unconfirmed += other.unconfirmed;
    }
}

/// A failed `flush`, `close` or `shutdown`: some messages may not have reached the server.
///
/// It counts them as *not sent* or *unconfirmed*. On each channel these are the last ones that were accepted, with the
/// unconfirmed ones first. The counts include markers, but not urgent markers or progress.
///
/// After a `flush` that only timed out, both kinds are still on their way. A `flush` that fails because of a loss
/// counts every message that may still arrive as unconfirmed. The error's [`source`](std::error::Error::source) is the
/// same as that of a [`SendError`].
///
/// ```
/// use std::time::Duration;
/// use taskwire::{Context, IConnection, Outbound, TaskId, TaskMessage};
///
/// let server = Context::new()?.bind("127.0.0.1:0")?;
/// let client = server.local_client();
///
/// // Task 7 has no queue, so the message cannot leave.
/// client.send(TaskMessage::new(TaskId(1), TaskId(7), "hello"))?;
/// let failure = client.close(Duration::from_millis(10)).unwrap_err();
/// assert!(failure.is_timeout());
/// assert_eq!((failure.not_sent(), failure.unconfirmed()), (1, 0));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct FlushError {
    error: Error,
    shortfall: Shortfall,
    destination: Option<Box<Destination>>,
}

impl FlushError {
    pub(crate) fn new(error: Error, shortfall: Shortfall) -> Self {
        Self { error, shortfall, destination: None }
    }

    pub(crate) fn at(self, destination: Destination) -> Self {
        Self { destination: Some(destination.into()), ..self }
    }

    /// The same failure, for a sink.
    #[cfg(feature = "futures")]
    pub(crate) fn into_unconfirmed<T>(self) -> SendError<T> {
        SendError { error: self.error, not_sent: None, destination: self.destination }
    }

    pub(crate) fn absorb(&mut self, other: &Self) {
        self.shortfall += other.shortfall;
    }

    /// Keeps the first cause, and adds the counts.
    pub(crate) fn add_to(self, total: &mut Option<Self>) {
        match total {
            Some(total) => total.absorb(&self),
            None => *total = Some(self),
        }
    }

    /// Why the wait failed.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// Whether the timeout passed.
    pub fn is_timeout(&self) -> bool {
        matches!(self.error, Error::TimedOut)
    }

    /// The server of the client that failed first. `None` if it was a server that failed to close.
    pub fn peer(&self) -> Option<&Peer> {
        Some(&self.destination.as_ref()?.peer)
    }

    /// The target task of the channel that was flushed, or of the first channel that lost anything.
    pub fn task(&self) -> Option<TaskId> {
        self.destination.as_ref()?.task
    }

    /// How many messages have not left this side.
    pub fn not_sent(&self) -> u64 {
        self.shortfall.not_sent
    }

    /// How many messages may have arrived, or may yet arrive.
    pub fn unconfirmed(&self) -> u64 {
        self.shortfall.unconfirmed
    }
}

impl fmt::Display for FlushError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({} not sent, {} unconfirmed)", self.error, self.not_sent(), self.unconfirmed())?;
        self.destination.iter().try_for_each(|destination| destination.fmt(f))
    }
}

impl std::error::Error for FlushError {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        source(self.destination.as_deref())
    }
}
