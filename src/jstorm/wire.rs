//! JStorm's frames to bytes and back, as `docs/internals/jstorm.md` lays them out.

use crate::id::TaskId;
use crate::wire::{WireError, require};

/// The size of a message's header.
pub const HEADER_LEN: usize = 8;
/// The size of a [`Mark`].
pub const MARK_LEN: usize = 14;
/// The part of a flow-control payload that means something.
pub const FLOW_LEN: usize = 5;
/// JStorm pads a flow-control payload to this, and hangs up on a longer one.
const PADDED_FLOW_LEN: usize = 33;
const END_OF_BATCH: i16 = -201;
const OK: i16 = -200;

/// `None` for an id that the format has room for only in a flow-control message, or that no queue can have.
pub(super) fn task_id(task: i32) -> Option<TaskId> {
    (0..=i16::MAX.into()).contains(&task).then_some(TaskId(task as u32))
}

/// A message's type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// For a task's queue.
    Data,
    /// For the control queue.
    Control,
    /// A [`Flow`], which is all that a server sends.
    Flow,
    /// Any other.
    Unknown(i16),
}

/// What precedes a payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// The message's type.
    pub kind: Kind,
    /// The target task.
    pub task: i16,
    /// The payload's length, which fits an `i32`.
    pub len: usize,
}

impl Header {
    /// The header's bytes.
    #[inline]
    pub fn encode(self) -> [u8; HEADER_LEN] {
        let code = match self.kind {
            Kind::Data => 0,
            Kind::Control => 1,
            Kind::Flow => 2,
            Kind::Unknown(code) => code,
        };
        (u64::from(code as u16) << 48 | u64::from(self.task as u16) << 32 | self.len as u64).to_be_bytes()
    }

    #[inline]
    fn decode(bytes: [u8; HEADER_LEN], max_len: usize) -> Result<Self, WireError> {
        let word = u64::from_be_bytes(bytes);
        let len = usize::try_from(word as i32).map_err(|_| WireError::Violation("a message's length is negative"))?;
        require(len <= max_len, "a message is above the size limit")?;
        let kind = match (word >> 48) as i16 {
            0 => Kind::Data,
            1 => Kind::Control,
            2 => Kind::Flow,
            code => Kind::Unknown(code),
        };
        Ok(Self { kind, task: (word >> 32) as i16, len })
    }
}

/// The frame that is no message. JStorm uses it only to measure the time in transit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mark {
    /// Whether it ends a batch. The other kind, "OK", is never sent.
    pub ends_batch: bool,
    /// The sender's clock, in milliseconds since 1970.
    pub clock: i64,
    /// The port on which the sending worker listens.
    pub port: i32,
}

impl Mark {
    /// The whole frame.
    pub fn encode(self) -> [u8; MARK_LEN] {
        let mut bytes = [0; MARK_LEN];
        bytes[..2].copy_from_slice(&if self.ends_batch { END_OF_BATCH } else { OK }.to_be_bytes());
        bytes[2..10].copy_from_slice(&self.clock.to_be_bytes());
        bytes[10..].copy_from_slice(&self.port.to_be_bytes());
        bytes
    }

    fn decode([high, low, clock @ .., a, b, c, d]: [u8; MARK_LEN]) -> Self {
        let ends_batch = i16::from_be_bytes([high, low]) == END_OF_BATCH;
        Self { ends_batch, clock: i64::from_be_bytes(clock), port: i32::from_be_bytes([a, b, c, d]) }
    }
}

/// A server's word that a task is paused, or no longer is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flow {
    /// Which of the two.
    pub paused: bool,
    /// The task.
    pub task: i32,
}

impl Flow {
    /// The whole frame.
    pub fn encode(self) -> [u8; HEADER_LEN + PADDED_FLOW_LEN] {
        let mut bytes = [0; HEADER_LEN + PADDED_FLOW_LEN];
        bytes[..HEADER_LEN].copy_from_slice(&Header { kind: Kind::Flow, task: 0, len: PADDED_FLOW_LEN }.encode());
        bytes[HEADER_LEN] = self.paused.into();
        bytes[HEADER_LEN + 1..HEADER_LEN + FLOW_LEN].copy_from_slice(&self.task.to_be_bytes());
        bytes
    }

    /// Reads the start of a payload.
    pub fn decode([flag, task @ ..]: [u8; FLOW_LEN]) -> Self {
        Self { paused: flag == 1, task: i32::from_be_bytes(task) }
    }
}

/// Consecutive bytes of one message's payload. It is empty only if the payload is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Part<'a> {
    /// The message's header.
    pub header: Header,
    /// How much of the payload came before.
    pub offset: usize,
    /// The bytes.
    pub bytes: &'a [u8],
}

impl Part<'_> {
    /// Whether it completes its message.
    #[inline]
    pub fn is_last(&self) -> bool {
        self.offset + self.bytes.len() == self.header.len
    }
}

/// What a [`Decoder`] finds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Item<'a> {
    /// A message, or as much of it as the input had.
    Part(Part<'a>),
    /// A mark.
    Mark(Mark),
}

/// One direction of one connection. It never allocates: a payload that spans inputs comes in parts.
#[derive(Debug)]
pub struct Decoder {
    max_len: usize,
    /// The start of a header or a mark that the last input cut short.
    held: [u8; MARK_LEN],
    held_len: usize,
    /// The message that has begun, and how much of its payload has been passed on.
    open: Option<(Header, usize)>,
}

impl Decoder {
    /// A decoder at the start of a connection, for payloads of up to `max_len` bytes.
    pub fn new(max_len: usize) -> Self {
        Self { max_len, held: [0; MARK_LEN], held_len: 0, open: None }
    }

    /// Whether the bytes so far end in the middle of a frame.
    pub fn is_midway(&self) -> bool {
        self.held_len > 0 || self.open.is_some()
    }

    /// Takes the next item off `input`, or else all that is left. After an error the decoder is of no more use.
    #[inline]
    pub fn next<'a>(&mut self, input: &mut &'a [u8]) -> Result<Option<Item<'a>>, WireError> {
        let (header, offset) = match self.open.take() {
            Some(open) => open,
            None => {
                let Some(start) = self.take_start(input) else { return Ok(None) };
                if start_len(&start) == MARK_LEN {
                    return Ok(Some(Item::Mark(Mark::decode(start))));
                }
                let [header @ .., _, _, _, _, _, _] = start;
                (Header::decode(header, self.max_len)?, 0)
            }
        };
        let bytes;
        (bytes, *input) = input.split_at(input.len().min(header.len - offset));
        let part = Part { header, offset, bytes };
        if !part.is_last() {
            self.open = Some((header, offset + bytes.len()));
        }
        Ok((part.is_last() || !bytes.is_empty()).then_some(Item::Part(part)))
    }

    /// A whole mark, or a whole header and some bytes of no meaning.
    #[inline]
    fn take_start(&mut self, input: &mut &[u8]) -> Option<[u8; MARK_LEN]> {
        if let Some(start) = input.first_chunk().filter(|_| self.held_len == 0) {
            *input = &input[start_len(start)..];
            return Some(*start);
        }
        // Stale bytes cannot mislead: the length is right from the second byte on, and at least 8 before.
        while self.held_len < start_len(&self.held) {
            self.held[self.held_len] = *input.split_off_first()?;
            self.held_len += 1;
        }
        self.held_len = 0;
        Some(self.held)
    }
}

#[inline]
fn start_len(start: &[u8; MARK_LEN]) -> usize {
    if matches!(i16::from_be_bytes([start[0], start[1]]), END_OF_BATCH | OK) { MARK_LEN } else { HEADER_LEN }
}
