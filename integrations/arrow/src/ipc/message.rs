//! The frame around a message: a prefix, the metadata as a flatbuffer, and a body of aligned buffers.

use super::metadata::{self, Header, Writer};
use crate::ALIGNMENT;
use crate::error::Problem;
use arrow_buffer::Buffer;
use taskwire::Bytes;

const CONTINUATION: [u8; 4] = [0xff; 4];
const PREFIX_LEN: usize = 8;
const USUAL_HEAD_LEN: usize = 1024;
const SMALLEST_SHARED: usize = 16 * 1024;
static PADDING: [u8; ALIGNMENT] = [0; ALIGNMENT];

pub fn padded(len: usize) -> usize {
    len.next_multiple_of(ALIGNMENT)
}

/// The same memory as taskwire's type. Arrow 59 has no such conversion.
pub fn share(buffer: Buffer) -> Bytes {
    struct Owner(Buffer);
    impl AsRef<[u8]> for Owner {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }
    Bytes::from_owner(Owner(buffer))
}

/// A message to send. It shares the arrays' buffers.
#[derive(Clone, Debug)]
pub struct Message {
    head: Vec<u8>,
    buffers: Vec<Buffer>,
    size: usize,
}

impl Message {
    pub fn new(writer: &mut Writer, header: Header<'_>, buffers: Vec<Buffer>) -> Self {
        let mut head = Vec::with_capacity(USUAL_HEAD_LEN);
        head.extend([CONTINUATION, [0; 4]].as_flattened());
        writer.append(header, &mut head);
        head.resize(padded(head.len()), 0);
        let metadata_len = (head.len() - PREFIX_LEN) as u32;
        head[CONTINUATION.len()..PREFIX_LEN].copy_from_slice(&metadata_len.to_le_bytes());
        let size = head.len() + buffers.iter().map(|buffer| padded(buffer.len())).sum::<usize>();
        Self { head, buffers, size }
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// Whether taskwire would copy its [`parts`](Self::parts) anyway, so that making them is a waste.
    pub fn is_small(&self) -> bool {
        self.size < SMALLEST_SHARED
    }

    pub fn parts(&self) -> Vec<Bytes> {
        let mut parts = Vec::with_capacity(1 + 2 * self.buffers.len());
        parts.push(Bytes::copy_from_slice(&self.head));
        for buffer in &self.buffers {
            parts.push(share(buffer.clone()));
            let padding = &PADDING[..padded(buffer.len()) - buffer.len()];
            parts.extend((!padding.is_empty()).then_some(Bytes::from_static(padding)));
        }
        parts
    }

    /// `room` is zeroed, and has the message's size.
    pub fn copy_to(&self, room: &mut [u8]) {
        let mut start = 0;
        for part in std::iter::once(&self.head[..]).chain(self.buffers.iter().map(Buffer::as_slice)) {
            room[start..start + part.len()].copy_from_slice(part);
            start += padded(part.len());
        }
    }

    /// The whole message, in place of what `buffer` held.
    pub fn joined_in<'a>(&self, buffer: &'a mut Vec<u8>) -> &'a [u8] {
        buffer.clear();
        buffer.resize(self.size, 0);
        self.copy_to(buffer);
        buffer
    }

    pub fn to_bytes(&self) -> Bytes {
        let mut bytes = Vec::new();
        self.joined_in(&mut bytes);
        bytes.into()
    }
}

/// A received message's verified metadata, and its body.
pub fn parse(payload: &Buffer) -> Result<(arrow_ipc::Message<'_>, Buffer), Problem> {
    let after_prefix = payload.strip_prefix(&CONTINUATION).and_then(<[u8]>::split_first_chunk);
    let (len, rest) = after_prefix.ok_or_else(|| Problem::invalid("the message does not start as Arrow's do"))?;
    let (metadata, body) = rest
        .split_at_checked(u32::from_le_bytes(*len) as usize)
        .ok_or_else(|| Problem::invalid("the metadata is cut short"))?;

    let message = metadata::verify(metadata)?;
    if message.bodyLength() != body.len() as i64 {
        return Err(Problem::invalid(format!("the body has {} bytes, not {}", body.len(), message.bodyLength())));
    }
    Ok((message, payload.slice(payload.len() - body.len())))
}
