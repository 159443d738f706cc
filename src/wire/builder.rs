//! Builds frames out of small copied pieces and large shared ones.

use super::field::Put;
use super::record::{FRAGMENT, SEGMENT};
use super::{ChannelNumber, FrameKind, HEADER_LEN, Header, LinkMessage, MAGIC, MAX_BODY_LEN, Record, Seq, messages};
use bytes::Bytes;

/// A run below this is cheaper to copy than to share, and to give an entry of its own in a vectored write.
const SMALLEST_SHARED_RUN: usize = 2048;
/// The same for a piece, which is shared already.
pub const SMALLEST_SHARED_PIECE: usize = 256;

/// Bytes for a frame to share, and their CRC-32 if it is already known.
#[derive(Clone, Debug)]
pub struct Piece {
    /// The bytes.
    pub bytes: Bytes,
    /// Their CRC-32.
    pub crc: Option<u32>,
}

impl From<Bytes> for Piece {
    fn from(bytes: Bytes) -> Self {
        Self { bytes, crc: None }
    }
}

/// A frame that is ready to be written, any number of times.
#[derive(Clone, Debug, Default)]
pub struct EncodedFrame {
    copied: Vec<u8>,
    /// Each piece belongs before that offset in `copied`.
    shared: Vec<(usize, Piece)>,
    shared_len: usize,
}

impl EncodedFrame {
    /// The bytes that open a connection, which are written like a frame.
    pub fn magic() -> Self {
        Self { copied: MAGIC.to_vec(), ..Self::default() }
    }

    /// The frame's length on the wire.
    pub fn wire_len(&self) -> usize {
        self.copied.len() + self.shared_len
    }

    /// The memory that the frame keeps alive, counting shared pieces at their length.
    pub fn footprint(&self) -> usize {
        self.copied.capacity() + self.shared.capacity() * size_of::<(usize, Piece)>() + self.shared_len
    }

    /// The frame's bytes, in order.
    pub fn slices(&self) -> impl Iterator<Item = &[u8]> {
        self.parts_from(0).map(|(slice, _)| slice)
    }

    /// Each slice from `start` on, with its CRC if that is known.
    fn parts_from(&self, mut start: usize) -> impl Iterator<Item = (&[u8], Option<u32>)> {
        let tail = &self.copied[self.shared.last().map_or(start, |(offset, _)| *offset)..];
        let pairs = self.shared.iter().flat_map(move |(offset, piece)| {
            [(&self.copied[std::mem::replace(&mut start, *offset)..*offset], None), (&piece.bytes[..], piece.crc)]
        });
        pairs.chain([(tail, None)]).filter(|(slice, _)| !slice.is_empty())
    }

    /// Gives a data frame the checksum that it was [finished without](FrameBuilder::finish_without_body_crc).
    pub fn add_body_crc(&mut self) {
        self.seal(FrameKind::Data, self.body_crc());
    }

    fn body_crc(&self) -> u32 {
        let mut crc = crc32fast::Hasher::new();
        for (slice, known) in self.parts_from(HEADER_LEN) {
            match known {
                Some(known) => crc.combine(&crc32fast::Hasher::new_with_initial_len(known, slice.len() as u64)),
                None => crc.update(slice),
            }
        }
        crc.finalize()
    }

    fn seal(&mut self, kind: FrameKind, body_crc: u32) {
        let body_len = self.wire_len() - HEADER_LEN;
        debug_assert!(body_len <= MAX_BODY_LEN);
        self.copied[..HEADER_LEN].copy_from_slice(&Header { kind, body_len: body_len as u32, body_crc }.encode());
    }

    pub(super) fn compact(mut self) -> Self {
        self.copied.shrink_to_fit();
        self
    }

    /// The frame's bytes in one buffer.
    pub fn to_vec(&self) -> Vec<u8> {
        self.slices().collect::<Vec<_>>().concat()
    }
}

/// A frame under construction. The caller keeps its body within [`MAX_BODY_LEN`].
#[derive(Debug)]
pub struct FrameBuilder {
    kind: FrameKind,
    frame: EncodedFrame,
    /// The frame's length before anything was added.
    empty_len: usize,
    segment: Option<OpenSegment>,
}

/// The last record, while more messages can join it.
#[derive(Debug)]
struct OpenSegment {
    channel: ChannelNumber,
    length_at: usize,
    starts_at: usize,
}

impl FrameBuilder {
    /// An empty frame. Data frames come from [`data`](Self::data).
    pub fn new(kind: FrameKind) -> Self {
        let mut copied = Vec::with_capacity(192);
        copied.resize(HEADER_LEN, 0);
        Self { kind, frame: EncodedFrame { copied, ..EncodedFrame::default() }, empty_len: HEADER_LEN, segment: None }
    }

    /// An empty data frame.
    pub fn data(seq: Seq) -> Self {
        let mut builder = Self::new(FrameKind::Data);
        builder.put().varint(seq.0);
        builder.empty_len = builder.frame.wire_len();
        builder
    }

    /// The length of what has been added.
    pub fn len(&self) -> usize {
        self.frame.wire_len() - self.empty_len
    }

    /// Whether nothing has been added.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Adds an entry to a link frame.
    pub fn link_message(&mut self, message: &LinkMessage) {
        message.encode(&mut self.put());
    }

    /// Adds a record to a data frame, by copying it.
    pub fn record(&mut self, record: &Record<'_>) {
        record.encode(&mut self.put());
    }

    /// Adds encoded messages. `share` is called for the same bytes if they are worth sharing.
    pub fn run(&mut self, channel: ChannelNumber, run: &[u8], share: impl FnOnce() -> Piece) {
        self.open_segment(channel);
        if run.len() < SMALLEST_SHARED_RUN { self.frame.copied.extend_from_slice(run) } else { self.share(share()) }
    }

    /// Adds one message, whose pieces have `len` bytes in all.
    pub fn message(&mut self, channel: ChannelNumber, len: usize, pieces: impl IntoIterator<Item = Piece>) {
        self.open_segment(channel);
        let mut prefix = [0; messages::MAX_PREFIX_LEN];
        let spare = messages::put_prefix(&mut prefix, len).len();
        self.frame.copied.extend_from_slice(&prefix[..prefix.len() - spare]);
        pieces.into_iter().for_each(|piece| self.share(piece));
    }

    /// Adds the next `len` bytes of the message that the channel has begun.
    pub fn fragment(&mut self, channel: ChannelNumber, len: usize, pieces: impl IntoIterator<Item = Piece>) {
        self.put().byte(FRAGMENT).channel(channel).bytes(&(len as u32).to_le_bytes());
        pieces.into_iter().for_each(|piece| self.share(piece));
    }

    /// Computes the checksums.
    pub fn finish(mut self) -> EncodedFrame {
        self.close_segment();
        self.frame.seal(self.kind, self.frame.body_crc());
        self.frame
    }

    /// For a data frame on a connection that has agreed on [that](super::Options::no_body_crc).
    pub fn finish_without_body_crc(mut self) -> EncodedFrame {
        self.close_segment();
        self.frame.seal(self.kind, 0);
        self.frame
    }

    pub(super) fn put(&mut self) -> Put<'_> {
        self.close_segment();
        Put(&mut self.frame.copied)
    }

    pub(super) fn share(&mut self, piece: Piece) {
        if piece.bytes.len() < SMALLEST_SHARED_PIECE {
            return self.frame.copied.extend_from_slice(&piece.bytes);
        }
        self.frame.shared_len += piece.bytes.len();
        self.frame.shared.push((self.frame.copied.len(), piece));
    }

    fn open_segment(&mut self, channel: ChannelNumber) {
        if self.segment.as_ref().is_none_or(|segment| segment.channel != channel) {
            self.put().byte(SEGMENT).channel(channel).bytes(&[0; 4]);
            let length_at = self.frame.copied.len() - 4;
            self.segment = Some(OpenSegment { channel, length_at, starts_at: self.frame.wire_len() });
        }
    }

    fn close_segment(&mut self) {
        if let Some(OpenSegment { length_at, starts_at, .. }) = self.segment.take() {
            let len = (self.frame.wire_len() - starts_at) as u32;
            self.frame.copied[length_at..length_at + 4].copy_from_slice(&len.to_le_bytes());
        }
    }
}
