//! Why a channel or a session ended before its time.

use std::sync::Arc;

/// Why a channel, or the whole session that carried it, will deliver nothing more.
///
/// Senders find it in [`Error::Lost`](crate::Error::Lost), consumers in [`Lost::reason`](crate::Lost::reason).
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum LostReason {
    /// The sender dropped its channel or client without finishing it.
    #[error("the sender dropped the channel without finishing it")]
    Abandoned,
    /// The client closed while the channel was unfinished, or gave up waiting in `close`.
    #[error("the client closed")]
    ClientClosed,
    /// The server closed.
    #[error("the server closed")]
    ServerClosed,
    /// The reactor on this side stopped.
    #[error("the reactor stopped")]
    ReactorStopped,
    /// No session could be opened within the connect timeout, or in JStorm's format no new connection within the
    /// session timeout. It carries the last attempt's failure.
    #[error("the server could not be reached: {0}")]
    Unreachable(Arc<str>),
    /// The link stayed broken for longer than the session timeout.
    #[error("the session expired before its link was repaired")]
    SessionExpired,
    /// Another server now answers at the address, and it does not have the session. In a [mesh](crate::mesh), consumers
    /// get it too when a new process has taken their sender's place.
    #[error("the peer has restarted")]
    ServerRestarted,
    /// The job name, epoch or worker name differs between the two sides. It carries both values.
    ///
    /// With TLS it can also mean that the client tried to resume with another key than it began with.
    #[error("wrong peer: {0}")]
    WrongPeer(Arc<str>),
    /// The two sides have no protocol in common. It carries what each one speaks.
    #[error("incompatible peer: {0}")]
    Incompatible(Arc<str>),
    /// One side refused the other's TLS handshake on several dials in a row: a certificate is missing, foreign,
    /// expired or for another name, say. It carries the last failure.
    #[error("TLS failed: {0}")]
    Tls(Arc<str>),
    /// The server has as many sessions as it allows.
    #[error("the server is at its session limit")]
    SessionLimit,
    /// Unfinished channels keep all the places that the server [allows](crate::ServerConfig::max_channels), in all or for
    /// this peer.
    #[error("the server is at its channel limit")]
    ChannelLimit,
    /// No queue was registered for the target task within the queue timeout.
    #[error("no queue was registered for the task in time")]
    NoQueue,
    /// The target task's queue was dropped.
    #[error("the task's queue was dropped")]
    QueueDropped,
    /// A message that was queued before the server could be reached is above the server's limit.
    #[error("a queued message is larger than the server allows")]
    MessageTooLarge,
    /// One side broke the protocol. It carries the rule.
    #[error("protocol violation: {0}")]
    Violation(Arc<str>),
    /// A connection in JStorm's format ended, which has no way to tell whether everything arrived. It has the cause.
    /// A client dials again, and goes on with what it has not sent.
    #[error("the connection ended, and messages may be missing: {0}")]
    Disconnected(Arc<str>),
    /// The sender called `abort` on its channel or its client.
    #[error("the sender aborted")]
    Aborted,
    /// The server [evicted](crate::Server::evict) the session. It also does that by itself when it is at a limit, and a
    /// disconnected session takes the room that a new client of the same name needs.
    #[error("the server evicted the session")]
    Evicted,
    /// The server's [`admit`](crate::ServerConfig::admit) refused the channel or the control message.
    #[error("the server does not admit this sender to the task")]
    NotAdmitted,
    /// The server's address refused a connection, and [`trust_refusals`](crate::ClientConfig::trust_refusals) is on.
    /// In a [mesh](crate::mesh), consumers get it too when their sender is found dead in that way.
    #[error("the peer is gone: its port refuses connections")]
    ServerGone,
    /// A reason that has no variant of its own. It carries its words.
    #[error("{0}")]
    Other(Arc<str>),
}
