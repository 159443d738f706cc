//! Messages in a shared buffer, as a queue holds them and as an urgent marker shows them.

use crate::alignment::Alignment;
use crate::pool::BufferPool;
use crate::wire::messages::{self, Uniform};
use bytes::Bytes;

#[derive(Clone)]
pub(crate) enum Data {
    /// Messages with their length prefixes, which have been checked. Once it has left its queue, a run may have
    /// `padding` between a prefix and its payload.
    Run { bytes: Bytes, count: usize, uniform: Uniform, padding: Alignment },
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
        Self::uniform_run(bytes, count, Uniform::default())
    }

    pub fn uniform_run(bytes: Bytes, count: usize, uniform: Uniform) -> Self {
        Self::Run { bytes, count, uniform, padding: Alignment::NONE }
    }

    /// Copies its messages, unless they all start where they should.
    pub fn align(&mut self, alignment: Alignment, pool: &BufferPool) {
        match self {
            Self::Message(payload) if !alignment.suits(payload) => {
                let mut buffer = pool.take_aligned(payload.len(), alignment);
                buffer.payload().copy_from_slice(payload);
                *payload = buffer.freeze();
            }
            Self::Run { bytes, count, .. } if !payloads(bytes).all(|payload| alignment.suits(payload)) => {
                let (bytes, uniform) = (pad(bytes, alignment, pool), Uniform::default());
                *self = Self::Run { bytes, count: *count, uniform, padding: alignment };
            }
            _ => {}
        }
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
            &Self::Run { ref bytes, count, padding, .. } if most < count => {
                let rest = (0..most).try_fold(&bytes[..], |rest, _| Some(split_first(rest, padding)?.1));
                let bytes = bytes.slice(..bytes.len() - rest.map_or(0, <[u8]>::len));
                Self::Run { bytes, count: most, uniform: Uniform::default(), padding }
            }
            whole => whole.clone(),
        }
    }
}

/// The first payload of a run that has this padding, and the rest.
#[inline]
pub(crate) fn split_first(run: &[u8], padding: Alignment) -> Option<(&[u8], &[u8])> {
    let (payload, rest) = messages::split_first(run)?;
    if padding == Alignment::NONE {
        return Some((payload, rest));
    }
    let start = run.len() - rest.len() - payload.len() + padding.padding(payload.as_ptr(), payload.len());
    run.get(start..)?.split_at_checked(payload.len())
}

fn payloads(run: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::successors(messages::split_first(run), |(_, rest)| messages::split_first(rest)).map(|(it, _)| it)
}

fn pad(run: &[u8], alignment: Alignment, pool: &BufferPool) -> Bytes {
    let long = payloads(run).filter(|payload| payload.len() >= Alignment::SHORTEST_PAYLOAD).count();
    let mut buffer = pool.take(run.len() + long * alignment.most_padding());
    let mut rest = &mut buffer[..];
    for payload in payloads(run) {
        rest = messages::put_prefix(rest, payload.len());
        let padding = alignment.padding(rest.as_ptr(), payload.len());
        let room;
        // A pooled buffer holds other connections' bytes, which `Debug` would show.
        rest[..padding].fill(0);
        (room, rest) = rest[padding..].split_at_mut(payload.len());
        room.copy_from_slice(payload);
    }
    let spare = rest.len();
    let len = buffer.len() - spare;
    buffer.freeze(len)
}
