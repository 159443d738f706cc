//! How a stream fails.

use crate::{Bytes, LostReason};
use std::{fmt, io};

/// Why a stream has no clean end, or why a call failed. It converts into an [`io::Error`].
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The producer ended the stream with this error.
    #[error("the producer failed: {:?}", String::from_utf8_lossy(.0))]
    Failed(Bytes),
    /// The consumer has dropped the stream.
    #[error("the consumer cancelled the stream")]
    Cancelled,
    /// The other side is gone, or has dropped its sender without ending the stream.
    #[error("lost the stream with {peer}: {reason}")]
    #[non_exhaustive]
    Lost {
        /// The producer's address as it was given, or the consumer's [`Peer`](crate::Peer) in words.
        peer: String,
        /// What happened.
        reason: LostReason,
    },
    /// The cause is on this side, such as a message that is [too large](crate::Error::TooLarge), or streams that are
    /// [closed](crate::Error::Closed).
    #[error(transparent)]
    Local(#[from] crate::Error),
}

impl Error {
    pub(super) const CLOSED: Self = Self::Local(crate::Error::Closed);

    /// For an error of a client or a channel that leads to `peer`.
    pub(super) fn towards(peer: &impl fmt::Display, error: &crate::Error) -> Self {
        match error {
            crate::Error::Lost(reason) => Self::Lost { peer: peer.to_string(), reason: reason.clone() },
            other => Self::Local(other.clone()),
        }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match &error {
            Error::Failed(_) => io::ErrorKind::Other,
            Error::Cancelled => io::ErrorKind::BrokenPipe,
            Error::Lost { .. } => io::ErrorKind::ConnectionAborted,
            Error::Local(error) => error.io_kind(),
        };
        Self::new(kind, error)
    }
}
