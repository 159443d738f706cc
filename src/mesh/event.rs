//! What a mesh reports.

use crate::LostReason;
use std::fmt;

/// A report that a peer has joined, has left or is lost. A connection that breaks and is repaired causes no event.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    pub(super) name: String,
    pub(super) epoch: u64,
    pub(super) change: Change,
}

impl Event {
    /// The peer's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The epoch that this worker was in.
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// What happened.
    pub fn change(&self) -> &Change {
        &self.change
    }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.change {
            Change::Joined => write!(f, "{:?} has joined", self.name),
            Change::Left => write!(f, "{:?} has left", self.name),
            Change::Lost(cause) => write!(f, "{:?} is lost: {cause}", self.name),
        }
    }
}

/// The kinds of [`Event`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Change {
    /// This worker and the peer are connected in both directions, and both sessions are with the same process. If the
    /// peer had left or been lost, call [`client`](super::Mesh::client) again, since the client may be a new one.
    Joined,
    /// The peer has closed its client, and this worker's server has all that it sent. There is no further event when
    /// its process exits.
    Left,
    /// Messages to or from the peer may be missing. A peer's death ends a session in each direction, but is reported
    /// once.
    Lost(Cause),
}

/// How a mesh came to know that a peer is lost.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Cause {
    /// This worker's client lost its session with the peer, or never got one.
    #[error("the session to it ended: {0}")]
    Outbound(LostReason),
    /// The peer's session with this worker's server was lost.
    #[error("the session from it ended: {0}")]
    Inbound(LostReason),
    /// A new process has taken the peer's place. Either one of the same name turned up while the old one had no
    /// connection, or [`update`](super::Mesh::update) gave the peer a new address.
    #[error("a successor has arrived")]
    Replaced,
    /// The engine called [`declare_dead`](super::Mesh::declare_dead).
    #[error("it was declared dead")]
    Declared,
}

impl Cause {
    /// The reason that the session ended with.
    pub fn reason(&self) -> LostReason {
        match self {
            Self::Outbound(reason) | Self::Inbound(reason) => reason.clone(),
            Self::Replaced => LostReason::ServerRestarted,
            Self::Declared => LostReason::Evicted,
        }
    }
}
