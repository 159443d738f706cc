//! What a mesh's calls fail with.

use super::Missing;
use crate::{Address, FlushError, LostReason};

/// Why a call on a [`Mesh`](super::Mesh) failed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The table has a worker without a name.
    #[error("the table has an empty name")]
    EmptyName,
    /// The table has this name more than once.
    #[error("the table has {0:?} more than once")]
    DuplicateName(String),
    /// The table lacks this name. A table also has to list the worker that uses it.
    #[error("the table has no worker {0:?}")]
    UnknownName(String),
    /// A worker's address is malformed or cannot be dialled, or its name is too long.
    #[error("bad entry for {name:?}: {cause}")]
    #[non_exhaustive]
    BadEntry {
        /// The worker's name.
        name: String,
        /// What is wrong.
        #[source]
        cause: crate::Error,
    },
    /// The call needs the name of a peer, but was given this worker's own.
    #[error("{0:?} is this worker, and no peer")]
    OwnName(String),
    /// The order is of an epoch that this worker has left. Nothing has changed.
    #[error("epoch {given} is over: this worker is in epoch {current}")]
    #[non_exhaustive]
    OldEpoch {
        /// The epoch of the order.
        given: u64,
        /// The one that this worker is in.
        current: u64,
    },
    /// A setting is wrong, the port cannot be bound, the mesh is closed, or the call would deadlock.
    #[error(transparent)]
    Transport(#[from] crate::Error),
    /// The timeout passed while the call was still waiting for these peers.
    #[error("still waiting for {}", list(.0))]
    Waiting(Vec<Missing>),
    /// A client gave up without ever having a session.
    #[error("cannot connect to {name:?} at {address}: {reason}")]
    #[non_exhaustive]
    Unreachable {
        /// The peer's name.
        name: String,
        /// Its address in the table.
        address: Address,
        /// Why the client gave up.
        #[source]
        reason: LostReason,
    },
    /// The mesh has closed, but the named peer may not have received everything that was sent to it.
    #[error("{name:?} may lack messages: {cause}")]
    #[non_exhaustive]
    Undelivered {
        /// The first such peer, in the order of names. For the counts of another, call `close` on its client.
        name: String,
        /// The error from closing the first of its clients that lost any, which counts the messages.
        #[source]
        cause: FlushError,
    },
}

fn list(missing: &[Missing]) -> String {
    missing.iter().map(Missing::to_string).collect::<Vec<_>>().join(", ")
}
