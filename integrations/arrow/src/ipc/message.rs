//! The frame around a message: a prefix, the metadata as a flatbuffer, and a body of aligned buffers.

use crate::ALIGNMENT;
use crate::error::Problem;
use arrow_buffer::Buffer;
use arrow_ipc::{MessageBuilder, MessageHeader, MetadataVersion};
use flatbuffers::{FlatBufferBuilder, UnionWIPOffset, VerifierOptions, WIPOffset};
use taskwire::Bytes;

const CONTINUATION: [u8; 4] = [0xff; 4];
const PREFIX_LEN: usize = 8;
static PADDING: [u8; ALIGNMENT] = [0; ALIGNMENT];

pub fn padded(len: usize) -> usize {
    len.next_multiple_of(ALIGNMENT)
}

/// A message to send. It shares the arrays' buffers.
#[derive(Clone, Debug)]
pub struct Message {
    head: Vec<u8>,
    buffers: Vec<Buffer>,
    size: usize,
}

impl Message {
    /// Finishes the metadata whose `header` is in `builder`, and leaves that empty.
    pub fn new(
        builder: &mut FlatBufferBuilder<'_>,
        kind: MessageHeader,
        header: WIPOffset<UnionWIPOffset>,
        buffers: Vec<Buffer>,
    ) -> Self {
        let body_len: usize = buffers.iter().map(|buffer| padded(buffer.len())).sum();
        let mut message = MessageBuilder::new(builder);
        message.add_version(MetadataVersion::V5);
        message.add_header_type(kind);
        message.add_header(header);
        message.add_bodyLength(body_len as i64);
        let root = message.finish();
        builder.finish(root, None);

        let metadata = builder.finished_data();
        let head_len = padded(PREFIX_LEN + metadata.len());
        let mut head = Vec::with_capacity(head_len);
        head.extend(CONTINUATION);
        head.extend(((head_len - PREFIX_LEN) as u32).to_le_bytes());
        head.extend(metadata);
        head.resize(head_len, 0);
        builder.reset();
        Self { head, buffers, size: head_len + body_len }
    }

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn parts(&self) -> Vec<Bytes> {
        let mut parts = Vec::with_capacity(1 + 2 * self.buffers.len());
        parts.push(Bytes::copy_from_slice(&self.head));
        for buffer in &self.buffers {
            parts.push(buffer.clone().into());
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

    pub fn to_bytes(&self) -> Bytes {
        let mut bytes = vec![0; self.size];
        self.copy_to(&mut bytes);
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

    // A flatbuffer can point at one table many times, and so describe a schema far larger than itself.
    let max_apparent_size = metadata.len().saturating_mul(8);
    let options = VerifierOptions { max_apparent_size, max_tables: usize::MAX, ..Default::default() };
    let message = arrow_ipc::root_as_message_with_opts(&options, metadata)
        .map_err(|error| Problem::invalid(format!("bad metadata: {:?}", error.to_string().trim_end())))?;
    if message.version() != MetadataVersion::V5 {
        return Err(Problem::invalid(format!("the metadata has version {:?}, not V5", message.version())));
    }
    if message.bodyLength() != body.len() as i64 {
        return Err(Problem::invalid(format!("the body has {} bytes, not {}", body.len(), message.bodyLength())));
    }
    Ok((message, payload.slice(payload.len() - body.len())))
}
