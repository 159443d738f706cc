//! Makes whole messages of what a server reads.

use super::wire::task_id;
use super::wire::{Decoder, Item, Kind, Part};
use crate::id::TaskId;
use crate::pool::{Buffer, BufferPool};
use crate::wire::WireError;
use bytes::Bytes;

/// The most that a connection gets for a message on its word alone. The rest has to be reserved, which is asked for
/// only once this much has nearly arrived, so that a bare header ties up nothing that others need.
const UNRESERVED: usize = 256 * 1024;

pub(super) enum Received<'a> {
    Data(TaskId, Payload<'a>),
    Control(TaskId, Payload<'a>),
    /// A message of a type that a server does not take.
    Unknown,
    /// A message for a negative task id.
    Unaddressed,
}

pub(super) enum Payload<'a> {
    /// It came in one read.
    Borrowed(&'a [u8]),
    Assembled(Bytes),
}

pub(super) struct Receiver {
    decoder: Decoder,
    pool: BufferPool,
    assembly: Option<Assembly>,
}

struct Assembly {
    buffer: Buffer,
    filled: usize,
    len: usize,
}

impl Receiver {
    pub fn new(max_message_size: usize, pool: BufferPool) -> Self {
        Self { decoder: Decoder::new(max_message_size), pool, assembly: None }
    }

    pub fn is_midway(&self) -> bool {
        self.decoder.is_midway()
    }

    /// Whether the message that is arriving has had its [`enlarge`](Self::enlarge).
    pub fn is_enlarged(&self) -> bool {
        self.assembly.as_ref().is_some_and(|assembly| assembly.buffer.len() > UNRESERVED)
    }

    /// The length of the message that has to be reserved, and `enlarge`d, before `input_len` more bytes are fed.
    pub fn needs_room(&self, input_len: usize) -> Option<usize> {
        debug_assert!(input_len <= UNRESERVED);
        let Assembly { buffer, filled, len } = self.assembly.as_ref()?;
        (buffer.len() < (*len).min(filled + input_len)).then_some(*len)
    }

    pub fn enlarge(&mut self) {
        if let Some(Assembly { buffer, filled, len }) = &mut self.assembly {
            let start = std::mem::replace(buffer, self.pool.take(*len));
            buffer[..*filled].copy_from_slice(&start[..*filled]);
        }
    }

    /// Takes the next whole message off `input`, or else all that is left.
    #[inline]
    pub fn next<'a>(&mut self, input: &mut &'a [u8]) -> Result<Option<Received<'a>>, WireError> {
        while let Some(item) = self.decoder.next(input)? {
            let Item::Part(part) = item else { continue };
            let received = match (part.header.kind, task_id(part.header.task.into())) {
                (Kind::Data, Some(task)) => self.complete(part).map(|payload| Received::Data(task, payload)),
                (Kind::Control, Some(task)) => self.complete(part).map(|payload| Received::Control(task, payload)),
                (Kind::Data | Kind::Control, None) => part.is_last().then_some(Received::Unaddressed),
                (Kind::Flow | Kind::Unknown(_), _) => part.is_last().then_some(Received::Unknown),
            };
            if received.is_some() {
                return Ok(received);
            }
        }
        Ok(None)
    }

    #[inline]
    fn complete<'a>(&mut self, part: Part<'a>) -> Option<Payload<'a>> {
        if part.bytes.len() == part.header.len {
            Some(Payload::Borrowed(part.bytes))
        } else {
            self.assemble(part).map(Payload::Assembled)
        }
    }

    fn assemble(&mut self, part: Part<'_>) -> Option<Bytes> {
        let len = part.header.len;
        let begin = || Assembly { buffer: self.pool.take(len.min(UNRESERVED)), filled: 0, len };
        let assembly = self.assembly.get_or_insert_with(begin);
        assembly.buffer[part.offset..][..part.bytes.len()].copy_from_slice(part.bytes);
        assembly.filled += part.bytes.len();
        self.assembly.take_if(|_| part.is_last()).map(|assembly| assembly.buffer.freeze(len))
    }
}
