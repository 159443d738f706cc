//! Cuts a byte stream into checked frames.

use super::field::Fields;
use super::record::FRAGMENT;
use super::{ChannelNumber, FrameKind, HEADER_LEN, Header, MAGIC, MAX_BODY_LEN, Options, STRAY_FRAGMENT, WireError};
use crate::pool::{Buffer, BufferPool};
use bytes::Bytes;
use std::io;
use std::io::{IoSliceMut, Read};

/// The first frame comes from a stranger, who gets no more memory than this.
const MAX_FIRST_BODY_LEN: usize = 2048;
/// The first byte that a TLS client sends.
const TLS_HANDSHAKE: u8 = 0x16;

/// One direction of one connection. It holds a buffer only while it is in the middle of a frame.
pub struct FrameReader {
    pool: BufferPool,
    magic_seen: usize,
    max_body_len: usize,
    options: Options,
    expects_placed: bool,
    /// The start of a frame, while it is too short to act on.
    head: [u8; HEAD_LEN],
    head_len: usize,
    partial: Option<PartialBody>,
    /// What compressed frames have expanded to in the present read.
    expanded: usize,
}

impl FrameReader {
    /// A reader at the start of a connection.
    pub fn new(pool: BufferPool) -> Self {
        Self {
            pool,
            magic_seen: 0,
            max_body_len: MAX_FIRST_BODY_LEN,
            options: Options::default(),
            expects_placed: false,
            head: [0; HEAD_LEN],
            head_len: 0,
            partial: None,
            expanded: 0,
        }
    }

    /// The handshake has agreed on these.
    pub fn agree(&mut self, options: Options) {
        self.options = options;
    }

    /// From now on each frame's head is read by itself, since whatever comes along with it has to be copied.
    pub fn expect_placed(&mut self) {
        self.expects_placed = true;
    }

    /// Reads once, and passes on each frame that is now complete. Returns how many bytes were read and expanded, or
    /// what was wrong with them; after that the reader is of no more use. The end of the stream is an I/O error.
    ///
    /// Small frames are decoded in `scratch`; the rest of a large one goes straight into a buffer of its own.
    pub fn read(
        &mut self,
        input: &mut dyn Read,
        scratch: &mut [u8],
        recipient: &mut impl Recipient,
    ) -> io::Result<Result<usize, WireError>> {
        let (read, outcome);
        if let Some(partial) = &mut self.partial {
            let Some(count) = partial.read(input, recipient)? else { return Ok(Err(STRAY_FRAGMENT)) };
            let complete = self.partial.take_if(|partial| partial.is_complete());
            (read, outcome) = (count, complete.map_or(Ok(()), |complete| self.finish(complete, recipient)));
        } else if self.head_len > 0 || self.expects_placed {
            read = read_some(input, &mut self.head[self.head_len..])?;
            let (head, len) = (self.head, std::mem::take(&mut self.head_len) + read);
            outcome = self.feed(&head[..len], recipient);
        } else {
            read = read_some(input, scratch)?;
            outcome = self.feed(&scratch[..read], recipient);
        }
        Ok(outcome.map(|()| read + std::mem::take(&mut self.expanded)))
    }

    /// `bytes` start where a frame does, or within the magic.
    fn feed(&mut self, mut bytes: &[u8], recipient: &mut impl Recipient) -> Result<(), WireError> {
        let magic = take_up_to(&mut bytes, MAGIC.len() - self.magic_seen);
        if !MAGIC[self.magic_seen..].starts_with(magic) {
            let is_tls = self.magic_seen == 0 && magic.first() == Some(&TLS_HANDSHAKE);
            return Err(if is_tls { WireError::Tls } else { WireError::BadMagic });
        }
        self.magic_seen += magic.len();
        while let Some((header, rest)) = bytes.split_first_chunk() {
            let header = Header::decode(header, self.max_body_len)?;
            if let Some((body, next)) = rest.split_at_checked(header.body_len as usize) {
                self.check(header, [body])?;
                self.deliver(Frame { kind: header.kind, body, placed: None, buffer: None }, recipient)?;
                bytes = next;
            } else if bytes.len() < HEAD_LEN {
                break;
            } else {
                self.partial = Some(PartialBody::begin(header, rest, &self.pool, recipient));
                return Ok(());
            }
        }
        self.head[..bytes.len()].copy_from_slice(bytes);
        self.head_len = bytes.len();
        Ok(())
    }

    fn finish(&mut self, complete: PartialBody, recipient: &mut impl Recipient) -> Result<(), WireError> {
        self.check(complete.header, complete.parts(recipient).ok_or(STRAY_FRAGMENT)?)?;
        complete.finish(|frame, next| self.deliver(frame, recipient).and_then(|()| self.feed(next, recipient)))
    }

    fn check<const N: usize>(&self, header: Header, body: [&[u8]; N]) -> Result<(), WireError> {
        if header.kind == FrameKind::Data && self.options.no_body_crc {
            return Ok(());
        }
        let mut crc = crc32fast::Hasher::new();
        body.into_iter().for_each(|part| crc.update(part));
        if crc.finalize() == header.body_crc { Ok(()) } else { Err(WireError::BodyChecksum) }
    }

    fn deliver(&mut self, frame: Frame<'_>, recipient: &mut impl Recipient) -> Result<(), WireError> {
        match frame.kind {
            #[cfg(feature = "lz4")]
            FrameKind::Compressed if self.options.lz4 => {
                let (buffer, len) = super::compressed::expand(frame.body, &self.pool)?;
                // It counts towards the connection's turn, or a few bytes could keep the thread from all others.
                self.expanded += len;
                let buffer = SharedBuffer::new(buffer);
                let body = &buffer.bytes[..len];
                recipient.on_frame(Frame { kind: FrameKind::Data, body, placed: None, buffer: Some(&buffer) })
            }
            FrameKind::Compressed => Err(WireError::Violation("compression was not agreed")),
            _ => {
                self.max_body_len = MAX_BODY_LEN;
                recipient.on_frame(frame)
            }
        }
    }
}

/// A fragment whose bytes are read straight into their message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Placed {
    /// Its channel.
    pub channel: ChannelNumber,
    /// Its length.
    pub len: usize,
}

/// A frame whose checksums are right.
#[derive(Clone, Copy, Debug)]
pub struct Frame<'a> {
    /// What the body holds.
    pub kind: FrameKind,
    /// The body.
    pub body: &'a [u8],
    /// The first record, if its bytes are already in their [place](Recipient::place). `body` shows it as empty.
    pub placed: Option<Placed>,
    /// The whole buffer that `body` lies in, unless that is about to be reused.
    buffer: Option<&'a SharedBuffer>,
}

#[derive(Debug)]
struct SharedBuffer {
    pub bytes: Bytes,
    is_pinnable: bool,
}

impl SharedBuffer {
    pub fn new(mut buffer: Buffer) -> Self {
        Self { is_pinnable: buffer.make_pinnable(), bytes: Bytes::from_owner(buffer) }
    }
}

impl Frame<'_> {
    /// Shares `part` of the body, if that keeps no more than twice its length alive, or the pool counts the rest.
    pub fn share(&self, part: &[u8]) -> Option<Bytes> {
        let buffer = self.buffer.filter(|buffer| buffer.is_pinnable || buffer.bytes.len() <= 2 * part.len())?;
        Some(buffer.bytes.slice_ref(part))
    }
}

/// Takes what a [`FrameReader`](super::FrameReader) reads.
pub trait Recipient {
    /// An error ends the reading.
    fn on_frame(&mut self, frame: Frame<'_>) -> Result<(), WireError>;

    /// Room for exactly this fragment in its message. The answer must not change until the next frame is taken. What is
    /// written there counts only when that frame says so, since it may turn out to be damaged or a replay.
    fn place(&mut self, _: Placed) -> Option<&mut [u8]> {
        None
    }
}

impl<F: FnMut(Frame<'_>) -> Result<(), WireError>> Recipient for F {
    fn on_frame(&mut self, frame: Frame<'_>) -> Result<(), WireError> {
        self(frame)
    }
}

/// Enough of a frame to know where the rest of it goes: its header, a sequence number, and a fragment's tag, channel
/// and length.
const HEAD_LEN: usize = HEADER_LEN + 10 + 1 + 10 + 4;

/// A frame of which only a part has come. If it begins with a fragment, that goes straight into its message.
struct PartialBody {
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

fn take_up_to<'a>(bytes: &mut &'a [u8], len: usize) -> &'a [u8] {
    let (head, rest) = bytes.split_at(len.min(bytes.len()));
    *bytes = rest;
    head
}
