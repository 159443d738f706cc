//! Where a client's records go.

use super::message::{Fragment, Message};
use crate::chunk::Chunk;
use crate::wire::{ChannelNumber, FRAME_TARGET, FrameBuilder, Payment, Record, Seq};
use bytes::Bytes;
use std::ops::Range;
use std::sync::Arc;

/// In a frame, a longer message goes in fragments, between other channels' data.
pub(crate) const LONGEST_UNFRAGMENTED: usize = FRAME_TARGET / 2;
/// With its headers, it fills four of the kernel's largest packets, which hold a little less than 64 KiB. A fifth
/// packet for the last few bytes would cost a sixth of the rate.
pub(super) const LONGEST_PLACED_FRAGMENT: usize = FRAME_TARGET - 2048;

/// Takes one frame's worth of records, under the client's lock.
pub(crate) trait Sink {
    /// How many more bytes it wants. The run or message that crosses the limit is still taken.
    fn room(&self) -> usize;

    fn record(&mut self, record: &Record<'_>);

    fn run(&mut self, channel: ChannelNumber, run: &Run<'_>);

    /// Takes a message whole, or returns false to have it sent in fragments.
    fn message(&mut self, channel: ChannelNumber, message: &Message, payment: Payment) -> bool;

    fn fragment(&mut self, channel: ChannelNumber, fragment: &Fragment<'_>) {
        fragment.pieces().for_each(|piece| self.record(&Record::Fragment { channel, bytes: &piece.bytes }));
    }

    /// Whether fragments can be read straight into their places. A hand-over of the whole message needs no copy at all.
    fn can_place(&self) -> bool {
        false
    }

    /// Makes the next record, a placed fragment, the first of its frame.
    fn start_frame(&mut self) {}
}

/// Whole messages in a chunk, each after its length.
pub(crate) struct Run<'a> {
    chunk: &'a Arc<Chunk>,
    range: Range<usize>,
    count: usize,
}

struct SharedChunk(Arc<Chunk>);

impl AsRef<[u8]> for SharedChunk {
    fn as_ref(&self) -> &[u8] {
        self.0.bytes()
    }
}

impl<'a> Run<'a> {
    pub(super) fn new(chunk: &'a Arc<Chunk>, range: Range<usize>, count: usize) -> Self {
        Self { chunk, range, count }
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn bytes(&self) -> &[u8] {
        &self.chunk.bytes()[self.range.clone()]
    }

    /// Whether sharing it keeps at most twice its length alive.
    pub fn is_most_of_its_chunk(&self) -> bool {
        2 * self.range.len() >= self.chunk.capacity()
    }

    pub fn share(&self) -> Bytes {
        let mut bytes = Bytes::from_owner(SharedChunk(self.chunk.clone()));
        bytes.truncate(self.range.end);
        bytes::Buf::advance(&mut bytes, self.range.start);
        bytes
    }
}

/// The data frames of one write. There is one, unless fragments have asked for more.
pub(crate) struct Frames {
    closed: Vec<FrameBuilder>,
    closed_len: usize,
    open: FrameBuilder,
    seq: Seq,
    /// The length at which it is full.
    target: usize,
}

impl Frames {
    pub fn new(first: Seq) -> Self {
        Self { closed: Vec::new(), closed_len: 0, open: FrameBuilder::data(first), seq: first, target: FRAME_TARGET }
    }

    /// All but the last frame, and that one, unless nothing was added at all.
    pub fn finish(self) -> Option<(Vec<FrameBuilder>, FrameBuilder)> {
        (!self.open.is_empty()).then_some((self.closed, self.open))
    }
}

impl Sink for Frames {
    fn room(&self) -> usize {
        self.target.saturating_sub(self.closed_len + self.open.len())
    }

    fn record(&mut self, record: &Record<'_>) {
        self.open.record(record);
    }

    fn run(&mut self, channel: ChannelNumber, run: &Run<'_>) {
        self.open.run(channel, run.bytes(), || run.share().into());
    }

    fn message(&mut self, channel: ChannelNumber, message: &Message, payment: Payment) -> bool {
        // Only `BeginReserved` can say that a reservation pays.
        let goes_whole = payment == Payment::Credit && message.len() <= LONGEST_UNFRAGMENTED;
        if goes_whole {
            self.open.message(channel, message.len(), message.whole().pieces());
        }
        goes_whole
    }

    fn fragment(&mut self, channel: ChannelNumber, fragment: &Fragment<'_>) {
        self.open.fragment(channel, fragment.len(), fragment.pieces());
    }

    fn can_place(&self) -> bool {
        true
    }

    fn start_frame(&mut self) {
        self.target = LONGEST_PLACED_FRAGMENT;
        if !self.open.is_empty() {
            (self.seq, self.closed_len) = (self.seq.next(), self.closed_len + self.open.len());
            self.closed.push(std::mem::replace(&mut self.open, FrameBuilder::data(self.seq)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::message::Cursor;
    use super::*;

    #[test]
    fn the_longest_placed_fragment_is_a_write_of_four_packets() {
        // What Linux passes to an Ethernet device at once: 45 segments. On loopback it is a little more.
        const PACKET: usize = 45 * 1448;
        let (message, mut frames) = (Message::from(Bytes::from(vec![0; 1 << 20])), Frames::new(Seq(u64::MAX)));
        frames.start_frame();
        frames.fragment(ChannelNumber(7), &message.next_fragment(&mut Cursor::default(), LONGEST_PLACED_FRAGMENT));
        assert_eq!(frames.room(), 0);
        assert_eq!(frames.finish().unwrap().1.finish().wire_len().div_ceil(PACKET), 4);
    }
}
