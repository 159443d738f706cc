//! Cuts a byte stream into checked frames.

use super::partial::{HEAD_LEN, PartialBody, read_some, take_up_to};
use super::{Frame, FrameKind, Header, MAGIC, MAX_BODY_LEN, Options, Recipient, STRAY_FRAGMENT, WireError};
use crate::pool::BufferPool;
use std::io::{self, Read};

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
                let buffer = super::recipient::SharedBuffer::new(buffer);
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
