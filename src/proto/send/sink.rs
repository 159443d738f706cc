//! Where a client's records go.

use super::chunk::Chunk;
use crate::wire::{ChannelNumber, FRAME_TARGET, FrameBuilder, Payment, Piece, Record};
use bytes::Bytes;
use std::ops::Range;
use std::sync::Arc;

/// In a frame, a longer message goes in fragments, between other channels' data.
pub(crate) const LONGEST_UNFRAGMENTED: usize = FRAME_TARGET / 2;

/// Takes one frame's worth of records. It is called under the client's lock, so it must not drop a caller's `Bytes`,
/// whose destructor can be the caller's code.
pub(crate) trait Sink {
    /// How many more bytes it wants. The run or message that crosses the limit is still taken.
    fn room(&self) -> usize;

    fn record(&mut self, record: &Record<'_>);

    fn run(&mut self, channel: ChannelNumber, run: &Run<'_>);

    /// Takes a message whole, or hands it back to be sent in fragments.
    fn message(&mut self, channel: ChannelNumber, message: Piece, payment: Payment) -> Option<Bytes>;

    fn fragment(&mut self, channel: ChannelNumber, bytes: Bytes) {
        self.record(&Record::Fragment { channel, bytes: &bytes });
    }
}

/// Whole messages in a chunk, each after its length.
pub(crate) struct Run<'a> {
    pub(super) chunk: &'a Arc<Chunk>,
    pub(super) range: Range<usize>,
    pub(super) crc: Option<u32>,
    pub count: usize,
}

struct SharedChunk(Arc<Chunk>);

impl AsRef<[u8]> for SharedChunk {
    fn as_ref(&self) -> &[u8] {
        self.0.bytes()
    }
}

impl Run<'_> {
    pub fn bytes(&self) -> &[u8] {
        &self.chunk.bytes()[self.range.clone()]
    }

    /// Whether sharing it keeps at most twice its length alive.
    pub fn is_most_of_its_chunk(&self) -> bool {
        2 * self.range.len() >= self.chunk.capacity()
    }

    pub fn share(&self) -> Piece {
        let mut bytes = Bytes::from_owner(SharedChunk(self.chunk.clone()));
        bytes.truncate(self.range.end);
        bytes::Buf::advance(&mut bytes, self.range.start);
        Piece { bytes, crc: self.crc }
    }
}

impl Sink for FrameBuilder {
    fn room(&self) -> usize {
        FRAME_TARGET.saturating_sub(self.len())
    }

    fn record(&mut self, record: &Record<'_>) {
        self.record(record);
    }

    fn run(&mut self, channel: ChannelNumber, run: &Run<'_>) {
        self.run(channel, run.bytes(), || run.share());
    }

    fn message(&mut self, channel: ChannelNumber, message: Piece, payment: Payment) -> Option<Bytes> {
        // Only `BeginReserved` can say that a reservation pays.
        if payment == Payment::Reservation || message.bytes.len() > LONGEST_UNFRAGMENTED {
            return Some(message.bytes);
        }
        self.message(channel, &message);
        None
    }

    fn fragment(&mut self, channel: ChannelNumber, bytes: Bytes) {
        self.fragment(channel, &bytes);
    }
}
