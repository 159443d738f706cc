//! Whom a mesh waits for, and why.

use super::Cause;
use crate::Address;
use std::fmt;

/// A peer that a call was waiting for. See [`Error::Waiting`](super::Error::Waiting).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Missing {
    pub(super) name: String,
    pub(super) address: Address,
    pub(super) why: Why,
}

impl Missing {
    /// The peer's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its address in the table.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// What is lacking.
    pub fn why(&self) -> &Why {
        &self.why
    }
}

impl fmt::Display for Missing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} at {} ({})", self.name, self.address, self.why)
    }
}

/// Why a peer is [`Missing`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Why {
    /// Its server has not taken this worker's client yet. It carries the last dial's failure, once one has failed.
    Dialling(Option<String>),
    /// Its server answers, but its own client has not arrived here.
    NotArrived,
    /// A connection to or from it is broken, and may still heal.
    Broken,
    /// It is lost, and has not come back.
    Lost(Cause),
    /// It has yet to close its client. See [`close_together`](super::MeshConfig::close_together).
    Open,
}

impl fmt::Display for Why {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dialling(None) => f.write_str("no answer yet"),
            Self::Dialling(Some(failure)) => write!(f, "the last dial failed: {failure}"),
            Self::NotArrived => f.write_str("it answers, but has not connected to this worker"),
            Self::Broken => f.write_str("a connection is broken"),
            Self::Lost(cause) => cause.fmt(f),
            Self::Open => f.write_str("it has not closed its client"),
        }
    }
}
