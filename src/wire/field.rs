//! The field types that frame bodies are made of.

use super::{ChannelNumber, WireError, require};
use crate::id::TaskId;
use crate::reason::LostReason;
use std::sync::Arc;
use std::time::Duration;

const LONGEST_TEXT: usize = 1024;
const TRUNCATED: WireError = WireError::Violation("a field runs past the end of its frame");

/// The unread rest of a frame body.
pub(super) struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    pub fn take(&mut self, len: usize) -> Result<&'a [u8], WireError> {
        self.0.split_off(..len).ok_or(TRUNCATED)
    }

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], WireError> {
        let (head, rest) = self.0.split_first_chunk().ok_or(TRUNCATED)?;
        self.0 = rest;
        Ok(*head)
    }

    pub fn byte(&mut self) -> Result<u8, WireError> {
        self.array().map(u8::from_le_bytes)
    }

    pub fn varint(&mut self) -> Result<u64, WireError> {
        let mut value = 0;
        for shift in (0..63).step_by(7) {
            let byte = self.byte()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(value);
            }
        }
        let last = self.byte()?;
        require(last <= 1, "a varint is above 64 bits")?;
        Ok(value | u64::from(last) << 63)
    }

    pub fn flag(&mut self) -> Result<bool, WireError> {
        let byte = self.byte()?;
        require(byte <= 1, "a flag is neither 0 nor 1").map(|()| byte == 1)
    }

    pub fn optional(&mut self) -> Result<Option<u64>, WireError> {
        self.flag()?.then(|| self.varint()).transpose()
    }

    pub fn end(&self) -> Result<(), WireError> {
        require(self.0.is_empty(), "a frame goes on after its last field")
    }

    pub fn size(&mut self) -> Result<usize, WireError> {
        let size = u32::try_from(self.varint()?).map_err(|_| WireError::Violation("a size is above 32 bits"))?;
        Ok(size as usize)
    }

    pub fn channel(&mut self) -> Result<ChannelNumber, WireError> {
        self.varint().map(ChannelNumber)
    }

    pub fn task(&mut self) -> Result<TaskId, WireError> {
        self.array().map(u32::from_le_bytes).map(TaskId)
    }

    pub fn millis(&mut self) -> Result<Duration, WireError> {
        self.varint().map(Duration::from_millis)
    }

    pub fn blob(&mut self) -> Result<&'a [u8], WireError> {
        let len = self.size()?;
        self.take(len)
    }

    pub fn text(&mut self) -> Result<Arc<str>, WireError> {
        let bytes = self.blob()?;
        require(bytes.len() <= LONGEST_TEXT, "a text is above 1,024 bytes")?;
        Ok(str::from_utf8(bytes).map_err(|_| WireError::Violation("a text is not UTF-8"))?.into())
    }

    /// `None` stands for a clean end.
    pub fn outcome(&mut self) -> Result<Option<LostReason>, WireError> {
        let (code, text) = (self.byte()?, self.text()?);
        Ok(Some(match code {
            0 => return Ok(None),
            1 => LostReason::Abandoned,
            2 => LostReason::ClientClosed,
            3 => LostReason::ServerClosed,
            4 => LostReason::SessionExpired,
            5 => LostReason::ServerRestarted,
            6 => LostReason::WrongPeer(text),
            7 => LostReason::Incompatible(text),
            8 => LostReason::SessionLimit,
            9 => LostReason::ChannelLimit,
            10 => LostReason::NoQueue,
            11 => LostReason::QueueDropped,
            12 => LostReason::MessageTooLarge,
            13 => LostReason::Violation(text),
            14 => LostReason::Aborted,
            15 => LostReason::Evicted,
            16 => LostReason::NotAdmitted,
            17 => LostReason::ServerGone,
            18 => LostReason::ReactorStopped,
            19 => LostReason::Unreachable(text),
            20 => LostReason::Tls(text),
            21 => LostReason::Disconnected(text),
            22 => LostReason::Other(text),
            _ => return Err(WireError::Violation("unknown outcome")),
        }))
    }

    pub fn reason(&mut self) -> Result<LostReason, WireError> {
        self.outcome()?.ok_or(WireError::Violation("a refusal has no reason"))
    }

    /// Decodes items until the body ends or one is malformed.
    pub fn items<T>(
        mut self,
        decode: impl Fn(&mut Self) -> Result<T, WireError>,
    ) -> impl Iterator<Item = Result<T, WireError>> {
        std::iter::from_fn(move || (!self.0.is_empty()).then(|| decode(&mut self).inspect_err(|_| self.0 = &[])))
    }
}

/// Appends fields. The calls chain.
pub(super) struct Put<'a>(pub &'a mut Vec<u8>);

impl Put<'_> {
    pub fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend_from_slice(bytes);
        self
    }

    pub fn byte(&mut self, byte: u8) -> &mut Self {
        self.0.push(byte);
        self
    }

    pub fn varint(&mut self, mut value: u64) -> &mut Self {
        while value >= 0x80 {
            self.byte(value as u8 | 0x80);
            value >>= 7;
        }
        self.byte(value as u8)
    }

    pub fn flag(&mut self, flag: bool) -> &mut Self {
        self.byte(flag.into())
    }

    pub fn optional(&mut self, value: Option<u64>) -> &mut Self {
        value.into_iter().fold(self.flag(value.is_some()), Self::varint)
    }

    pub fn size(&mut self, size: usize) -> &mut Self {
        self.varint(size as u64)
    }

    pub fn channel(&mut self, channel: ChannelNumber) -> &mut Self {
        self.varint(channel.0)
    }

    pub fn task(&mut self, task: TaskId) -> &mut Self {
        self.bytes(&task.0.to_le_bytes())
    }

    pub fn millis(&mut self, duration: Duration) -> &mut Self {
        self.varint(duration.as_millis().try_into().unwrap_or(u64::MAX))
    }

    pub fn blob(&mut self, bytes: &[u8]) -> &mut Self {
        self.size(bytes.len()).bytes(bytes)
    }

    pub fn text(&mut self, text: &str) -> &mut Self {
        let len = (0..=LONGEST_TEXT.min(text.len())).rfind(|&len| text.is_char_boundary(len)).unwrap_or(0);
        self.blob(&text.as_bytes()[..len])
    }

    pub fn outcome(&mut self, outcome: Option<&LostReason>) -> &mut Self {
        let (code, text) = match outcome {
            None => (0, ""),
            Some(LostReason::Abandoned) => (1, ""),
            Some(LostReason::ClientClosed) => (2, ""),
            Some(LostReason::ServerClosed) => (3, ""),
            Some(LostReason::SessionExpired) => (4, ""),
            Some(LostReason::ServerRestarted) => (5, ""),
            Some(LostReason::WrongPeer(text)) => (6, &**text),
            Some(LostReason::Incompatible(text)) => (7, &**text),
            Some(LostReason::SessionLimit) => (8, ""),
            Some(LostReason::ChannelLimit) => (9, ""),
            Some(LostReason::NoQueue) => (10, ""),
            Some(LostReason::QueueDropped) => (11, ""),
            Some(LostReason::MessageTooLarge) => (12, ""),
            Some(LostReason::Violation(text)) => (13, &**text),
            Some(LostReason::Aborted) => (14, ""),
            Some(LostReason::Evicted) => (15, ""),
            Some(LostReason::NotAdmitted) => (16, ""),
            Some(LostReason::ServerGone) => (17, ""),
            Some(LostReason::ReactorStopped) => (18, ""),
            Some(LostReason::Unreachable(text)) => (19, &**text),
            Some(LostReason::Tls(text)) => (20, &**text),
            Some(LostReason::Disconnected(text)) => (21, &**text),
            Some(LostReason::Other(text)) => (22, &**text),
        };
        self.byte(code).text(text)
    }
}
