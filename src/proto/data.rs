//! Messages in a shared buffer, as a queue holds them and as an urgent marker shows them.

use crate::wire::messages::{self, Uniform};
use bytes::Bytes;

#[derive(Clone)]
pub(crate) enum Data {
    /// Messages with their length prefixes, which have been checked.
    Run { bytes: Bytes, count: usize, uniform: Uniform },
    /// One payload.
    Message(Bytes),
}

/// Something that an urgent marker has passed.
#[derive(Clone)]
pub(crate) enum Passed {
    Data(Data),
    Marker(Bytes),
}

impl Data {
    /// `bytes` consists of `count` whole messages.
    pub fn run(bytes: Bytes, count: usize) -> Self {
        Self::Run { bytes, count, uniform: Uniform::default() }
    }

    pub fn count(&self) -> usize {
        match self {
            Self::Run { count, .. } => *count,
            Self::Message(_) => 1,
        }
    }

    pub fn cost(&self) -> u64 {
        match self {
            Self::Run { bytes, .. } => bytes.len() as u64,
            Self::Message(payload) => messages::encoded_len(payload.len()) as u64,
        }
    }

    /// Shares the first `most` messages, which is at least one.
    pub fn first(&self, most: usize) -> Self {
        match self {
            Self::Run { bytes, count, .. } if most < *count => {
                let rest = (0..most).try_fold(&bytes[..], |rest, _| Some(messages::split_first(rest)?.1));
                Self::run(bytes.slice(..bytes.len() - rest.map_or(0, <[u8]>::len)), most)
            }
            whole => whole.clone(),
        }
    }
}
