//! A frame of which only a part has come. If it begins with a fragment, that goes straight into its message.

use super::field::Fields;
use super::recipient::{Frame, Placed, Recipient, SharedBuffer};
use super::record::FRAGMENT;
use super::{FrameKind, HEADER_LEN, Header};
use crate::pool::{Buffer, BufferPool};
use std::io::{self, IoSliceMut, Read};

/// Enough of a frame to know where the rest of it goes: its header, a sequence number, and a fragment's tag, channel
/// and length.
pub(super) const HEAD_LEN: usize = HEADER_LEN + 10 + 1 + 10 + 4;

pub(super) struct PartialBody {
    pub header: Header,
    /// The body, but for a placed fragment. It has room for the next head too, so that a stream of large frames costs
    /// one read each.
    buffer: Buffer,
    len: usize,
    filled: usize,
    gap: Option<Gap>,
}

/// The fragment that is missing from a buffer at `offset`, and how much of it has come.
#[derive(Clone, Copy)]
struct Gap {
    placed: Placed,
    offset: usize,
    filled: usize,
}

impl PartialBody {
    /// `start` is less than the body.
    pub fn begin(header: Header, start: &[u8], pool: &BufferPool, recipient: &mut impl Recipient) -> Self {
        let (mut len, mut rest) = (header.body_len as usize, start);
        let found = first_fragment(start, len).filter(|_| header.kind == FrameKind::Data);
        let gap = found.and_then(|(placed, offset)| {
            let place = recipient.place(placed)?;
            (len, rest) = (len - placed.len, &start[offset..]);
            let arrived = take_up_to(&mut rest, placed.len);
            place[..arrived.len()].copy_from_slice(arrived);
            Some(Gap { placed, offset, filled: arrived.len() })
        });
        let (mut buffer, offset) = (pool.take(len + HEAD_LEN), gap.map_or(0, |gap| gap.offset));
        buffer[..offset].copy_from_slice(&start[..offset]);
        buffer[offset..][..rest.len()].copy_from_slice(rest);
        Self { header, buffer, len, filled: offset + rest.len(), gap }
    }

    /// `None` if the recipient has taken its place back.
    pub fn read(&mut self, input: &mut dyn Read, recipient: &mut impl Recipient) -> io::Result<Option<usize>> {
        let rest = &mut self.buffer[self.filled..self.len + HEAD_LEN];
        let Some(gap) = self.gap.as_mut().filter(|gap| gap.filled < gap.placed.len) else {
            return read_some(input, rest).inspect(|read| self.filled += read).map(Some);
        };
        let Some(place) = recipient.place(gap.placed) else { return Ok(None) };
        let read = some(input.read_vectored(&mut [&mut place[gap.filled..], rest].map(IoSliceMut::new))?)?;
        let into_place = read.min(gap.placed.len - gap.filled);
        gap.filled += into_place;
        self.filled += read - into_place;
        Ok(Some(read))
    }

    pub fn is_complete(&self) -> bool {
        self.filled >= self.len && self.gap.is_none_or(|gap| gap.filled == gap.placed.len)
    }

    /// The complete body as it was sent: before the placed fragment, that fragment, and after it.
    pub fn parts<'a>(&'a self, recipient: &'a mut impl Recipient) -> Option<[&'a [u8]; 3]> {
        let body = &self.buffer[..self.len];
        let Some(Gap { placed, offset, .. }) = self.gap else { return Some([body, &[], &[]]) };
        Some([&body[..offset], recipient.place(placed)?, &body[offset..]])
    }

    /// Calls `take` with the complete frame, and with the bytes that came behind it.
    pub fn finish<T>(mut self, take: impl FnOnce(Frame<'_>, &[u8]) -> T) -> T {
        if let Some(Gap { offset, .. }) = self.gap {
            // The fragment's length, so that the body parses without its bytes.
            self.buffer[offset - size_of::<u32>()..offset].fill(0);
        }
        let (buffer, placed) = (SharedBuffer::new(self.buffer), self.gap.map(|gap| gap.placed));
        let (body, next) = buffer.bytes[..self.filled].split_at(self.len);
        take(Frame { kind: self.header.kind, body, placed, buffer: Some(&buffer) }, next)
    }
}

/// The first record of a body of `body_len` bytes that begins with `start`, if it is a fragment, and the offset of its
/// bytes. No checksum has vouched for any of it yet.
fn first_fragment(start: &[u8], body_len: usize) -> Option<(Placed, usize)> {
    let mut fields = Fields(start);
    fields.varint().ok()?;
    fields.byte().ok().filter(|&tag| tag == FRAGMENT)?;
    let (channel, len) = (fields.channel().ok()?, u32::from_le_bytes(fields.array().ok()?) as usize);
    let offset = start.len() - fields.0.len();
    (len <= body_len - offset).then_some((Placed { channel, len }, offset))
}

/// Reads once. The end of the stream is an error.
pub(crate) fn read_some(input: &mut dyn Read, into: &mut [u8]) -> io::Result<usize> {
    some(input.read(into)?)
}

fn some(read: usize) -> io::Result<usize> {
    match read {
        0 => Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the peer closed the connection")),
        read => Ok(read),
    }
}

pub(super) fn take_up_to<'a>(bytes: &mut &'a [u8], len: usize) -> &'a [u8] {
    let (head, rest) = bytes.split_at(len.min(bytes.len()));
    *bytes = rest;
    head
}
