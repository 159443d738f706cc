//! A barrier as a marker's payload.

use crate::Overtaken;

/// No UTF-8 text starts like this, so an engine's own markers are unlikely to.
const PREFIX: &[u8; 8] = b"\xffbarrier";

/// Names a checkpoint, and marks its place in a channel. A later checkpoint has a higher id.
///
/// # Encoding
///
/// | Bytes | Content |
/// |---|---|
/// | 0 | `0xff` |
/// | 1 to 7 | `barrier` in ASCII |
/// | 8 to 15 | The id, little-endian |
///
/// Further bytes are reserved for later versions, and ignored. Any other payload is no barrier.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Barrier(u64);

impl Barrier {
    /// The barrier of checkpoint `id`. Any value is legal.
    pub const fn new(id: u64) -> Self {
        Self(id)
    }

    /// The checkpoint's id.
    pub const fn id(self) -> u64 {
        self.0
    }

    /// The payload for [`send_marker`](crate::Channel::send_marker) or [`send_urgent`](crate::Channel::send_urgent).
    pub fn encode(self) -> Vec<u8> {
        [*PREFIX, self.0.to_le_bytes()].concat()
    }

    /// The barrier that `payload` holds, if it is one.
    pub fn decode(payload: &[u8]) -> Option<Self> {
        Some(Self(u64::from_le_bytes(*payload.strip_prefix(PREFIX)?.first_chunk()?)))
    }

    /// What a sender has to store after an upgrade: it has sent this barrier as a marker, then again as an urgent
    /// marker, and `overtaken` is what the second call returned.
    ///
    /// That is the messages in front of the marker, or none if the marker had already left. Do not cut the view of an
    /// urgent marker that upgrades nothing: all of it has to be stored.
    #[must_use]
    pub fn cut(self, mut overtaken: Overtaken) -> Overtaken {
        let Some(in_front) = self.position_in(&overtaken) else { return Overtaken::default() };
        overtaken.truncate(in_front);
        overtaken
    }

    /// How many of the view's messages lie in front of this barrier's marker, if that is in the view.
    pub(super) fn position_in(self, view: &Overtaken) -> Option<usize> {
        view.markers().find(|(_, payload)| Self::decode(payload) == Some(self)).map(|(in_front, _)| in_front)
    }
}
