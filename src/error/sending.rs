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

/// A failed send. The message was either *not sent*, and is handed back, or is *unconfirmed*, and is not.
///
/// `T` is what the call took: `()` where it only borrowed the payload. While the link is down, or after it has
/// expired, [`source`](std::error::Error::source) is the [`io::Error`] that it last met.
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

/// Counts of accepted messages and markers that the server is not known to hold.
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

/// A failed `flush`, `close` or `shutdown`: the server is not known to hold everything.
///
/// The counts cover messages and markers, but not urgent markers or progress. On each channel they are the last ones
/// accepted: first the unconfirmed, then the ones not sent. After a `flush` that merely timed out, both kinds are still
/// on their way. One that meets a loss counts all that may still arrive as unconfirmed.
///
/// Its [`source`](std::error::Error::source) is that of a [`SendError`].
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

    /// The target of the channel that was flushed, or of the first that lost anything.
    pub fn task(&self) -> Option<TaskId> {
        self.destination.as_ref()?.task
    }

    /// How many never left this side.
    pub fn not_sent(&self) -> u64 {
        self.shortfall.not_sent
    }

    /// How many may have arrived, or may yet arrive.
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
