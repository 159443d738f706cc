//! What both ends call a session and its channels.

use std::fmt;
use std::net::SocketAddr;

/// A name for a channel that is the same on its client and its server, for matching their statistics and logs.
///
/// It prints as `5f3a01c2/17`: a label for the session, and the channel's number within the session. Labels are random,
/// so two sessions have the same one with a chance of one in four billion.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ChannelTag {
    session: u32,
    number: u64,
}

impl fmt::Display for ChannelTag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:08x}/{}", self.session, self.number)
    }
}

impl fmt::Debug for ChannelTag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// What statistics and logs call a session.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct SessionLabel {
    /// `None` without a session, and so without a name that both ends know.
    pub digest: Option<u32>,
    pub peer: Option<SocketAddr>,
    /// Whether its latest connection is in shared memory.
    pub is_shared: bool,
}

impl SessionLabel {
    /// The id is what lets a client resume, so a label shows only a quarter of it.
    pub fn new(session_id: u128, peer: Option<SocketAddr>, is_shared: bool) -> Self {
        Self { digest: Some(session_id as u32), peer, is_shared }
    }

    pub fn tag(&self, number: u64) -> Option<ChannelTag> {
        self.digest.map(|session| ChannelTag { session, number })
    }
}
