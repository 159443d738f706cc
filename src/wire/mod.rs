//! Frames to bytes and back, as `docs/internals/protocol.md` specifies them.

mod builder;
#[cfg(feature = "lz4")]
mod compressed;
mod field;
mod frame;
mod handshake;
mod link;
pub mod messages;
mod reader;
mod record;
mod split;

pub use builder::{EncodedFrame, FrameBuilder, Piece, SMALLEST_SHARED_PIECE};
#[cfg(feature = "lz4")]
pub use compressed::compress;
pub use frame::{FrameKind, HEADER_LEN, Header, MAGIC, MAX_BODY_LEN};
pub use handshake::{Hello, Limits, Offer, Options, VERSION, Welcome};
pub use link::{Grant, LinkMessage, Mismatch, Places};
#[cfg(feature = "jstorm")]
pub(crate) use reader::read_some;
pub use reader::{Frame, FrameReader, Placed, Recipient};
pub use record::{Ask, Ending, Payment, Record, Tenure, data_frame};
pub use split::split;

/// A frame is closed once it has this many bytes: enough to spread a system call thin, and little enough to stay in
/// a core's cache between its checksum and its write.
pub const FRAME_TARGET: usize = 256 * 1024;
/// A channel's credit for markers, and as much again for urgent ones. Three quarters of it cover the largest one.
pub const MARKER_WINDOW: u64 = 16 * 1024;
/// A session's credit for control messages. Three quarters of it cover the largest one.
pub const CONTROL_WINDOW: u64 = 256 * 1024;
/// The largest marker payload.
pub const MAX_MARKER_LEN: usize = 8 * 1024;
/// The credit that a marker costs besides its payload.
pub const MARKER_OVERHEAD: u64 = 128;
/// The data credit that progress costs, if a message has spent some since the progress before it.
pub const PROGRESS_COST: u64 = 256;
/// The credit that a control message costs besides its payload.
pub const CONTROL_OVERHEAD: u64 = 128;
/// Shorter messages never travel in fragments, which would cost more memory than they pay for in credit.
pub const MIN_FRAGMENTED_LEN: usize = 1024;
/// A shorter message is cheaper to copy than to read into a place of its own.
pub const MIN_PLACED_LEN: usize = 16 * 1024;

/// Names a channel within its session. A client counts them up from 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ChannelNumber(pub u64);

/// The position of a data frame in its session. The first is 1, so 0 means "none yet".
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Seq(pub u64);

impl Seq {
    /// The position after this one.
    #[must_use]
    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

/// Tells a channel's requests for credit apart, so that a late answer is not taken for a current one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ticket(pub u64);

/// Bytes that are not what the protocol allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum WireError {
    /// The stream does not begin with the magic bytes.
    #[error("the peer does not speak taskwire's protocol")]
    BadMagic,
    /// The stream begins as a TLS handshake does.
    #[error("the peer uses TLS, this side does not")]
    Tls,
    /// A header was damaged on its way.
    #[error("a frame header failed its checksum")]
    HeaderChecksum,
    /// A body was damaged on its way.
    #[error("a frame body failed its checksum")]
    BodyChecksum,
    /// The bytes are as the peer sent them, and they break the rule given.
    #[error("{0}")]
    Violation(&'static str),
}

impl WireError {
    /// Whether a checksum failed.
    pub fn is_damage(self) -> bool {
        matches!(self, Self::HeaderChecksum | Self::BodyChecksum)
    }
}

pub(crate) const STRAY_FRAGMENT: WireError = WireError::Violation("a fragment belongs to no message");

/// Without the feature no session agrees to compress.
#[cfg(not(feature = "lz4"))]
pub(crate) fn compress(_: &EncodedFrame, _: &crate::pool::BufferPool) -> Option<EncodedFrame> {
    None
}

/// Fails with a violation of `rule` unless `holds`.
pub(crate) fn require(holds: bool, rule: &'static str) -> Result<(), WireError> {
    if holds { Ok(()) } else { Err(WireError::Violation(rule)) }
}

/// What a marker, ordinary or urgent, takes of its window.
pub(crate) fn marker_cost(payload: &[u8]) -> u64 {
    payload.len() as u64 + MARKER_OVERHEAD
}
