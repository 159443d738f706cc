//! Who is at the other end.

use crate::guide::Origin;
use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

/// The other end of a [session](crate::Context#terms). On a server it is the client that opened the session, and on a
/// client it is the server.
///
/// Cloning it is cheap. Two peers are equal only if they belong to the same session, so a worker that restarts under
/// its old name is a different `Peer`.
///
/// ```
/// use taskwire::{ClientConfig, Context, Delivery, Outbound, TaskId, TaskMessage};
///
/// let context = Context::new()?;
/// let server = context.bind("127.0.0.1:0")?;
/// let queue = server.register_queue(TaskId(7))?;
/// let client = context.connect_with(server.local_addr(), ClientConfig::new().name("worker-3"))?;
/// client.send(TaskMessage::new(TaskId(1), TaskId(7), "hello"))?;
///
/// let peer = match queue.recv()? {
///     Delivery::Batch(batch) => batch.peer().clone(),
///     other => return Err(format!("expected a batch, got {other:?}").into()),
/// };
/// assert_eq!(peer.name(), "worker-3");
/// assert!(peer.address().is_some_and(|address| address.ip().is_loopback()));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Peer(Arc<Facts>);

#[derive(Default)]
pub(crate) struct Facts {
    pub name: Arc<str>,
    pub epoch: u64,
    pub address: Option<SocketAddr>,
    /// The host name and port that a client dials, if it was given no plain address.
    pub host: Option<String>,
    pub identity: Option<Identity>,
    pub origin: Option<Origin>,
}

/// What a peer has proved with TLS.
#[derive(Clone)]
#[cfg_attr(not(feature = "tls"), allow(dead_code))]
pub(crate) struct Identity {
    pub key: Box<[u8]>,
    pub certificates: Vec<Box<[u8]>>,
}

/// A certificate can be renewed, so only the key counts.
impl PartialEq for Identity {
    fn eq(&self, other: &Self) -> bool {
        self.key == other.key
    }
}

impl From<Facts> for Peer {
    fn from(facts: Facts) -> Self {
        Self(Arc::new(facts))
    }
}

impl Peer {
    /// On a server, the client's [`name`](crate::ClientConfig::name). On a client, the
    /// [`worker`](crate::LinkConfig::worker) name that it expects of the server. It is empty if none was given.
    ///
    /// A client can claim any name. To verify it, use mutual TLS, and compare the name with
    /// [`certificates`](Self::certificates) in [`admit`](crate::ServerConfig::admit).
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The session's [`epoch`](crate::LinkConfig::epoch). After [`set_epoch`](crate::Server::set_epoch), use it to
    /// recognise old data that is still in a queue.
    pub fn epoch(&self) -> u64 {
        self.0.epoch
    }

    /// On a server, where the session's first connection came from. On a client, the address that it dials. It is
    /// `None` for a local client, and on a client that dials a host name.
    pub fn address(&self) -> Option<SocketAddr> {
        self.0.address
    }

    /// The certificates that a client presented when it opened the session with mutual TLS, in DER and with its own
    /// first. Without mutual TLS there are none.
    pub fn certificates(&self) -> impl Iterator<Item = &[u8]> {
        self.0.identity.iter().flat_map(|identity| &identity.certificates).map(|certificate| &**certificate)
    }

    pub(crate) fn identity(&self) -> Option<&Identity> {
        self.0.identity.as_ref()
    }

    /// Only a session from a mesh has one.
    pub(crate) fn origin(&self) -> Option<Origin> {
        self.0.origin
    }

    /// Whether both are known to be sessions of one worker.
    pub(crate) fn is_namesake_of(&self, other: &Self) -> bool {
        !self.name().is_empty() && self.name() == other.name() && self.identity() == other.identity()
    }
}

impl PartialEq for Peer {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Peer {}

/// As in `"worker-3" at 10.0.0.3:7000`. The name is quoted and escaped, since it is the peer's own text.
impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.name().is_empty() { f.write_str("the peer") } else { write!(f, "{:?}", self.name()) }?;
        match (&self.0.address, &self.0.host) {
            (Some(address), _) => write!(f, " at {address}"),
            (None, Some(host)) => write!(f, " at {}", host.escape_debug()),
            (None, None) => f.write_str(" in this process"),
        }
    }
}

impl fmt::Debug for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Peer({self}, epoch {})", self.epoch())
    }
}
