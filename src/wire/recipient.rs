//! What a reader passes on.

use super::{ChannelNumber, FrameKind, WireError};
use crate::pool::Buffer;
use bytes::Bytes;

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
    pub(super) buffer: Option<&'a SharedBuffer>,
}

#[derive(Debug)]
pub(super) struct SharedBuffer {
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
