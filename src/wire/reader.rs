//! Cuts a byte stream into checked frames.

use super::{FrameKind, HEADER_LEN, Header, MAGIC, MAX_BODY_LEN, NO_BODY_CRC, WireError};
use crate::pool::{Buffer, BufferPool};
use bytes::Bytes;
use std::io::{self, Read};

/// The first frame comes from a stranger, who gets no more memory than this.
const MAX_FIRST_BODY_LEN: usize = 2048;
/// The first byte that a TLS client sends.
const TLS_HANDSHAKE: u8 = 0x16;

/// A frame whose checksums are right.
#[derive(Clone, Copy, Debug)]
pub struct Frame<'a> {
    /// What the body holds.
    pub kind: FrameKind,
    /// The body.
    pub body: &'a [u8],
    /// The whole buffer that `body` lies in, unless that is about to be reused.
    buffer: Option<&'a SharedBuffer>,
}

#[derive(Debug)]
struct SharedBuffer {
    bytes: Bytes,
    is_pinnable: bool,
}

impl Frame<'_> {
    /// Shares `part` of the body, if that keeps no more than twice its length alive, or the pool counts the rest.
    pub fn share(&self, part: &[u8]) -> Option<Bytes> {
        let buffer = self.buffer.filter(|buffer| buffer.is_pinnable || buffer.bytes.len() <= 2 * part.len())?;
        Some(buffer.bytes.slice_ref(part))
    }
}

/// One direction of one connection. It holds a buffer only while it is in the middle of a frame.
pub struct FrameReader {
    pool: BufferPool,
    magic_seen: usize,
    max_body_len: usize,
    features: u64,
    header: [u8; HEADER_LEN],
    header_seen: usize,
    partial: Option<PartialBody>,
}

struct PartialBody {
    header: Header,
    /// Has room for the next header too, so that a stream of large frames costs one read each.
    buffer: Buffer,
    filled: usize,
}

impl FrameReader {
    /// A reader at the start of a connection.
    pub fn new(pool: BufferPool) -> Self {
        let max_body_len = MAX_FIRST_BODY_LEN;
        Self { pool, magic_seen: 0, max_body_len, features: 0, header: [0; HEADER_LEN], header_seen: 0, partial: None }
    }

    /// The handshake has agreed on these feature bits.
    pub fn agree(&mut self, features: u64) {
        self.features = features;
    }

    /// Reads once, and passes each frame that is now complete to `on_frame`. Returns how many bytes were read, or
    /// what was wrong with them; after that the reader is of no more use. The end of the stream is an I/O error.
    ///
    /// Small frames are decoded in `scratch`; the rest of a large one goes straight into a buffer of its own.
    pub fn read(
        &mut self,
        input: &mut dyn Read,
        scratch: &mut [u8],
        mut on_frame: impl FnMut(Frame<'_>) -> Result<(), WireError>,
    ) -> io::Result<Result<usize, WireError>> {
        let Some(partial) = &mut self.partial else {
            let read = read_some(input, scratch)?;
            return Ok(self.feed(&scratch[..read], &mut on_frame).map(|()| read));
        };
        let body_len = partial.header.body_len as usize;
        let read = read_some(input, &mut partial.buffer[partial.filled..body_len + HEADER_LEN])?;
        partial.filled += read;
        let Some(PartialBody { header, mut buffer, filled }) =
            self.partial.take_if(|partial| partial.filled >= body_len)
        else {
            return Ok(Ok(read));
        };
        let buffer = SharedBuffer { is_pinnable: buffer.make_pinnable(), bytes: Bytes::from_owner(buffer) };
        let (body, next) = buffer.bytes[..filled].split_at(body_len);
        let delivered = self.deliver(header, body, Some(&buffer), &mut on_frame);
        Ok(delivered.and_then(|()| self.feed(next, &mut on_frame)).map(|()| read))
    }

    fn feed(
        &mut self,
        mut bytes: &[u8],
        on_frame: &mut impl FnMut(Frame<'_>) -> Result<(), WireError>,
    ) -> Result<(), WireError> {
        let magic = take_up_to(&mut bytes, MAGIC.len() - self.magic_seen);
        if !MAGIC[self.magic_seen..].starts_with(magic) {
            let is_tls = self.magic_seen == 0 && magic.first() == Some(&TLS_HANDSHAKE);
            return Err(if is_tls { WireError::Tls } else { WireError::BadMagic });
        }
        self.magic_seen += magic.len();
        while !bytes.is_empty() {
            let part = take_up_to(&mut bytes, HEADER_LEN - self.header_seen);
            self.header[self.header_seen..][..part.len()].copy_from_slice(part);
            self.header_seen += part.len();
            if self.header_seen < HEADER_LEN {
                break;
            }
            self.header_seen = 0;
            let header = Header::decode(&self.header, self.max_body_len)?;
            let body_len = header.body_len as usize;
            let body = take_up_to(&mut bytes, body_len);
            if body.len() == body_len {
                self.deliver(header, body, None, on_frame)?;
            } else {
                let mut buffer = self.pool.take(body_len + HEADER_LEN);
                buffer[..body.len()].copy_from_slice(body);
                self.partial = Some(PartialBody { header, buffer, filled: body.len() });
            }
        }
        Ok(())
    }

    fn deliver(
        &mut self,
        header: Header,
        body: &[u8],
        buffer: Option<&SharedBuffer>,
        on_frame: &mut impl FnMut(Frame<'_>) -> Result<(), WireError>,
    ) -> Result<(), WireError> {
        let has_crc = header.kind != FrameKind::Data || self.features & NO_BODY_CRC == 0;
        if has_crc && crc32fast::hash(body) != header.body_crc {
            return Err(WireError::BodyChecksum);
        }
        if header.kind == FrameKind::Skippable {
            return Ok(());
        }
        self.max_body_len = MAX_BODY_LEN;
        on_frame(Frame { kind: header.kind, body, buffer })
    }
}

/// Reads once. The end of the stream is an error.
pub(crate) fn read_some(input: &mut dyn Read, into: &mut [u8]) -> io::Result<usize> {
    match input.read(into)? {
        0 => Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the peer closed the connection")),
        read => Ok(read),
    }
}

fn take_up_to<'a>(bytes: &mut &'a [u8], len: usize) -> &'a [u8] {
    let (head, rest) = bytes.split_at(len.min(bytes.len()));
    *bytes = rest;
    head
}
