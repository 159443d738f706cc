//! What calls fail with.

use arrow_schema::{ArrowError, SchemaRef};
use std::fmt;
use taskwire::checkpoint::Input;
use taskwire::{ChannelId, FlushError, Peer, streams};

/// Why a send failed. Unless the channel or stream has ended, nothing of the batch was sent and the sender can go on.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SendError {
    /// There is no room now, and the call does not wait.
    #[error("the send buffer is full")]
    Full,
    /// One row alone is above the link's `max_message_size`.
    #[error("row {row} needs a message of {size} bytes, above the limit of {limit}")]
    #[non_exhaustive]
    RowTooLarge {
        /// The row's index in the batch.
        row: usize,
        /// The bytes that it needs.
        size: usize,
        /// The largest message allowed.
        limit: usize,
    },
    /// One row alone is above a limit of the receiver's [`Decoder`](crate::Decoder).
    #[error("row {row} needs {size} of the receiver's `{setting}`, which is {limit}")]
    #[non_exhaustive]
    RowAboveLimit {
        /// The row's index in the batch.
        row: usize,
        /// How much it needs.
        size: usize,
        /// The name of the decoder's setter.
        setting: &'static str,
        /// Its value.
        limit: usize,
    },
    /// The schema is above the link's `max_message_size`, or the receiver's `max_schema_bytes`.
    #[error("the schema needs a message of {size} bytes, above the limit of {limit}")]
    #[non_exhaustive]
    SchemaTooLarge {
        /// The bytes that it needs.
        size: usize,
        /// The largest message allowed.
        limit: usize,
    },
    /// The batch cannot be encoded or partitioned, as when a key column does not exist.
    #[error(transparent)]
    Arrow(#[from] ArrowError),
    /// The channel refused a message, as when it is lost.
    #[error(transparent)]
    Channel(taskwire::SendError<()>),
    /// A wait for the server's confirmation failed.
    #[error(transparent)]
    Flush(#[from] FlushError),
    /// The channel could not be finished, since it is lost or its client is closed.
    #[error("cannot finish the channel: {0}")]
    Finish(taskwire::Error),
    /// A [`StreamSender`](crate::StreamSender)'s stream has ended, as when the consumer has cancelled it.
    #[error(transparent)]
    Stream(#[from] streams::Error),
}

impl SendError {
    /// Whether there was no room. The same send can succeed later.
    pub fn is_full(&self) -> bool {
        matches!(self, Self::Full)
    }
}

/// Why a receive returned no event.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RecvError {
    /// The queue had nothing to give.
    #[error(transparent)]
    Queue(#[from] taskwire::RecvError),
    /// One channel sent something that cannot be decoded. The other channels go on.
    #[error(transparent)]
    Decode(#[from] DecodeError),
}

/// Why a [`StreamReceiver`](crate::StreamReceiver) has no clean end. The batches before it are intact.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StreamError {
    /// The producer has failed or is lost.
    #[error(transparent)]
    Stream(#[from] streams::Error),
    /// The producer sent something that cannot be decoded.
    #[error(transparent)]
    Decode(Problem),
}

/// A message that cannot be decoded, and where it came from. What its channel delivered before it is intact.
#[derive(Debug)]
pub struct DecodeError(Box<Details>);

#[derive(Debug)]
struct Details {
    input: Input,
    live: Option<(ChannelId, Peer)>,
    problem: Problem,
}

impl DecodeError {
    pub(crate) fn new(input: Input, live: Option<(ChannelId, Peer)>, problem: Problem) -> Self {
        Self(Box::new(Details { input, live, problem }))
    }

    /// The tasks that the message went from and to.
    pub fn input(&self) -> Input {
        self.0.input
    }

    /// The channel that it came through. A [replayed](crate::Decoder::replay) message has none.
    pub fn channel(&self) -> Option<ChannelId> {
        self.0.live.as_ref().map(|(channel, _)| *channel)
    }

    /// The client that sent it. A replayed message has none.
    pub fn peer(&self) -> Option<&Peer> {
        self.0.live.as_ref().map(|(_, peer)| peer)
    }

    /// What is wrong with it.
    pub fn problem(&self) -> &Problem {
        &self.0.problem
    }
}

impl fmt::Display for DecodeError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (source, target) = (self.input().source(), self.input().target());
        match self.peer() {
            Some(peer) => write!(f, "the channel from task {source} of {peer} to task {target}")?,
            None => write!(f, "the stored messages from task {source} to task {target}")?,
        }
        write!(f, ": {}", self.problem())
    }
}

impl std::error::Error for DecodeError {}

/// What is wrong with a message.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Problem {
    /// It is not valid Arrow, or uses a part of the format that no [`BatchSender`](crate::BatchSender) does.
    #[error("invalid Arrow data: {0}")]
    Invalid(ArrowError),
    /// It announces this schema, which is not the [expected](crate::Decoder::expect_schema) one.
    #[error("unexpected schema {:?}", .0.fields())]
    UnexpectedSchema(SchemaRef),
    /// It passes one of the decoder's limits.
    #[error("a message is above `{setting}`, which is {limit}")]
    #[non_exhaustive]
    AboveLimit {
        /// The name of the [`Decoder`](crate::Decoder)'s setter.
        setting: &'static str,
        /// Its value.
        limit: usize,
    },
}

impl Problem {
    pub(crate) fn invalid(what: impl Into<String>) -> Self {
        Self::Invalid(ArrowError::IpcError(what.into()))
    }
}

impl From<ArrowError> for Problem {
    fn from(error: ArrowError) -> Self {
        Self::Invalid(error)
    }
}
