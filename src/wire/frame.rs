//! The frame header.

use super::{WireError, require};

/// Each side's first bytes on a connection.
pub const MAGIC: [u8; 8] = *b"TASKWIRE";
/// The size of a frame header.
pub const HEADER_LEN: usize = 16;
/// The largest frame body.
pub const MAX_BODY_LEN: usize = 512 * 1024;

/// What a frame's body holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrameKind {
    /// A client's [`Hello`](super::Hello).
    Hello,
    /// A server's [`Welcome`](super::Welcome).
    Welcome,
    /// A sequence number and [`Record`](super::Record)s.
    Data,
    /// [`LinkMessage`](super::LinkMessage)s.
    Link,
    /// A data frame's body, compressed.
    Compressed,
}

/// A frame's kind, and the length and checksum of its body.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// What the body holds.
    pub kind: FrameKind,
    /// The body's length.
    pub body_len: u32,
    /// The body's CRC-32.
    pub body_crc: u32,
}

impl Header {
    /// The header's bytes, with its own checksum.
    pub fn encode(&self) -> [u8; HEADER_LEN] {
        let mut bytes = [0; HEADER_LEN];
        bytes[0] = match self.kind {
            FrameKind::Hello => 1,
            FrameKind::Welcome => 2,
            FrameKind::Data => 3,
            FrameKind::Link => 4,
            FrameKind::Compressed => 5,
        };
        bytes[4..8].copy_from_slice(&self.body_len.to_le_bytes());
        bytes[8..12].copy_from_slice(&self.body_crc.to_le_bytes());
        let checksum = crc32fast::hash(&bytes[..12]);
        bytes[12..].copy_from_slice(&checksum.to_le_bytes());
        bytes
    }

    /// Checks and reads a header whose body may have up to `max_body_len` bytes.
    pub fn decode(bytes: &[u8; HEADER_LEN], max_body_len: usize) -> Result<Self, WireError> {
        let word = |at: usize| u32::from_le_bytes([bytes[at], bytes[at + 1], bytes[at + 2], bytes[at + 3]]);
        if crc32fast::hash(&bytes[..12]) != word(12) {
            return Err(WireError::HeaderChecksum);
        }
        let kind = match bytes[0] {
            1 => FrameKind::Hello,
            2 => FrameKind::Welcome,
            3 => FrameKind::Data,
            4 => FrameKind::Link,
            5 => FrameKind::Compressed,
            _ => return Err(WireError::Violation("unknown frame kind")),
        };
        require(word(4) as usize <= max_body_len, "a frame is above the size limit")?;
        Ok(Self { kind, body_len: word(4), body_crc: word(8) })
    }
}
