//! What passes from task to task: batches of tuples, and the signals between them.

use super::lineage::Lineage;
use super::packet::{Malformed, PacketReader, PacketWriter};
use super::queue::Weight;
use crate::TaskId;
use crate::checkpoint::Barrier;
use crate::harness::model::codec::Codec;
use crate::harness::model::error::{BoxError, TaskResult};
use std::any::Any;
use std::collections::VecDeque;

/// A packet weighs at least one tuple for each so many bytes, so that few large tuples fill a queue too.
const BYTES_PER_WEIGHT: usize = 1024;

/// Tuples of one stream, from one task to one task.
pub struct Bundle<T> {
    pub stream: usize,
    pub tuples: VecDeque<(T, Lineage)>,
}

/// A bundle, to those who do not know its type.
pub trait AnyBundle: Send {
    fn len(&self) -> usize;

    fn stream(&self) -> usize;

    /// Moves tuples from the front into `packet`, until that is full.
    fn pack(&mut self, packet: &mut PacketWriter) -> TaskResult;

    fn into_any(self: Box<Self>) -> Box<dyn Any>;
}

impl<T: Codec> AnyBundle for Bundle<T> {
    fn len(&self) -> usize {
        self.tuples.len()
    }

    fn stream(&self) -> usize {
        self.stream
    }

    fn pack(&mut self, packet: &mut PacketWriter) -> TaskResult {
        while !packet.is_full()
            && let Some((tuple, lineage)) = self.tuples.pop_front()
        {
            packet.push(&tuple, &lineage)?;
        }
        Ok(())
    }

    fn into_any(self: Box<Self>) -> Box<dyn Any> {
        self
    }
}

/// What a source says in order with its tuples.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    /// It will send nothing earlier in event time. Only an aligner reads this and the next.
    Progress(u64),
    Barrier(Barrier),
    /// The spouts upstream are done.
    Done,
    /// A spout upstream replays tuples, or may have been restarted. Each channel opens with it.
    NotDone,
    /// It has sent all that it ever will.
    End,
}

/// The payloads of two markers.
pub const DONE: &[u8] = b"done";
pub const NOT_DONE: &[u8] = b"not done";

/// What an execute queue holds.
pub struct Parcel {
    /// The consumer itself for a signal that holds for all of its sources, as an aligner's do.
    pub source: TaskId,
    pub content: Content,
}

pub enum Content {
    Tuples(Box<dyn AnyBundle>),
    /// For the executor to decode.
    Packet(PacketReader),
    Undecodable(Vec<Reject>),
    Signal(Signal),
}

pub struct Reject {
    pub lineage: Lineage,
    pub cause: BoxError,
}

impl Content {
    pub fn weight(&self) -> Weight {
        Weight(match self {
            Self::Tuples(bundle) => bundle.len(),
            Self::Packet(packet) => packet.tuples_left().max(packet.bytes_left() / BYTES_PER_WEIGHT).max(1),
            Self::Undecodable(rejects) => rejects.len(),
            Self::Signal(_) => 1,
        })
    }
}

/// A packet's tuples, and those of them that the codec refused.
pub type Unpacked = (Box<dyn AnyBundle>, Vec<Reject>);
pub type Unpack = fn(PacketReader) -> Result<Unpacked, Malformed>;

pub fn unpack<T: Codec>(mut packet: PacketReader) -> Result<Unpacked, Malformed> {
    // The count is the peer's claim.
    let (mut tuples, mut rejects) = (VecDeque::with_capacity(packet.tuples_left().min(1024)), Vec::new());
    while packet.tuples_left() > 0 {
        let (encoding, lineage) = packet.take()?;
        match T::decode(encoding) {
            Ok(tuple) => tuples.push_back((tuple, lineage)),
            Err(cause) => rejects.push(Reject { lineage, cause }),
        }
    }
    Ok((Box::new(Bundle { stream: packet.stream, tuples }), rejects))
}
