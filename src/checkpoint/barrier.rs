//! A barrier as a marker's payload.

use crate::Overtaken;

/// No UTF-8 text starts like this, so an engine's own markers are unlikely to.
const PREFIX: &[u8; 8] = b"\xffbarrier";

/// A checkpoint's id, which is sent as a marker to show where in a channel the checkpoint lies. A later checkpoint has
/// a higher id.
///
/// ```
/// use taskwire::checkpoint::Barrier;
///
/// let payload = Barrier::new(7).encode();
/// assert_eq!(Barrier::decode(&payload).map(Barrier::id), Some(7));
/// assert_eq!(Barrier::decode(b"the engine's own marker"), None);
/// ```
///
/// # Encoding
///
/// | Bytes | Content |
/// |---|---|
/// | 0 | `0xff` |
/// | 1 to 7 | `barrier` in ASCII |
/// | 8 to 15 | The id, little-endian |
///
/// Further bytes are reserved for later versions, and ignored. Any other payload is not a barrier.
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

    /// The barrier that `payload` encodes, if it is one.
    pub fn decode(payload: &[u8]) -> Option<Self> {
        Some(Self(u64::from_le_bytes(*payload.strip_prefix(PREFIX)?.first_chunk()?)))
    }

    /// Returns the messages that a sender has to store after *upgrading* this barrier. To upgrade a barrier that is
    /// late, a sender that has already sent it as a marker sends it again as an urgent marker. Pass what
    /// [`send_urgent`](crate::Channel::send_urgent) returned.
    ///
    /// The result has the messages in front of the ordinary marker, or none if that marker had already left. Do not
    /// call this for a barrier that was sent only as an urgent marker: then all of `overtaken` has to be stored.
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
