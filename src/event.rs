//! What an engine can learn about its links as it happens.

use crate::peer::Peer;
use crate::reason::LostReason;
use std::net::SocketAddr;
use std::sync::Arc;

/// A change in the link between a client and a server, as [`LinkConfig::on_event`](crate::LinkConfig::on_event) reports
/// it.
///
/// ```
/// use std::sync::mpsc;
/// use taskwire::{ClientConfig, Context, LinkChange, LinkConfig};
///
/// let (changes, received) = mpsc::channel();
/// let link = LinkConfig::new().on_event(move |event| _ = changes.send(event.change().clone()));
///
/// let context = Context::new()?;
/// let server = context.bind("127.0.0.1:0")?;
/// let client = context.connect_async_with(server.local_addr(), ClientConfig::new().link(link))?;
/// assert_eq!(received.recv()?, LinkChange::Up);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct LinkEvent {
    pub(crate) peer: Option<SocketAddr>,
    pub(crate) remote: Option<Peer>,
    pub(crate) change: LinkChange,
}

impl LinkEvent {
    /// The address of the other end of the latest connection. It is `None` for a local client, and for one that never
    /// connected.
    pub fn peer(&self) -> Option<SocketAddr> {
        self.peer
    }

    /// Who is at the other end. `None` for a client that the server refused before it had a session.
    pub fn remote(&self) -> Option<&Peer> {
        self.remote.as_ref()
    }

    /// What happened.
    pub fn change(&self) -> &LinkChange {
        &self.change
    }
}

/// The kinds of [`LinkEvent`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LinkChange {
    /// A new session has started.
    Up,
    /// The connection broke, for the reason given. The session lives on, and nothing is lost yet.
    Down(Arc<str>),
    /// The session has a new connection.
    Resumed,
    /// The client closed the session, and the server has received all that it was sent.
    Closed,
    /// The session is over, or was refused. In JStorm's format each connection stands alone, so after
    /// [`Disconnected`](LostReason::Disconnected) a client can come `Up` again.
    Lost(LostReason),
}
