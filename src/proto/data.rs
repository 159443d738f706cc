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

    /// Copies of its messages, in runs of up to `len` bytes or one message. Shared, the last of them would keep the whole
    /// buffer alive after most of its credit had gone back.
    pub fn pieces(&self, len: usize) -> Vec<Self> {
        let Self::Run { bytes, .. } = self else { return vec![self.clone()] };
        let (mut rest, mut pieces) = (&bytes[..], Vec::new());
        while let Some((first, _)) = messages::split_first(rest) {
            let piece = messages::scan(&rest[..len.max(messages::encoded_len(first.len())).min(rest.len())]);
            pieces.push(Self::run(Bytes::copy_from_slice(&rest[..piece.len]), piece.count));
            rest = &rest[piece.len..];
        }
        pieces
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
