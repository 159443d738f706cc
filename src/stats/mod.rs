//! Snapshots of what a connection has done.

mod buffers;
mod meters;
#[cfg(feature = "serde-stats")]
mod serialize;
mod tag;

pub(crate) use buffers::SocketBuffers;
pub(crate) use meters::{Rate, Stopwatch, Traffic};
pub use tag::ChannelTag;
pub(crate) use tag::SessionLabel;

use crate::id::{ChannelId, TaskId};
use crate::peer::Peer;
use std::net::SocketAddr;
use std::time::Duration;

/// A snapshot of a client or a server. Byte counts include each message's length prefix, as credit does.
#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "serde-stats", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Stats {
    /// Data messages accepted so far: from callers on a client, from the wire on a server.
    pub messages: u64,
    /// Their size.
    pub bytes: u64,
    /// The bytes that compression has spared a client's link.
    pub saved_bytes: u64,
    /// Data not yet sent (client), or not yet taken by a consumer (server).
    pub queued_bytes: u64,
    /// Memory that channels have borrowed from the budget.
    pub borrowed_bytes: u64,
    /// Open connections, including those still in their handshake on a server.
    pub connections: u64,
    /// Live sessions, connected or not.
    pub sessions: u64,
    /// Times that a session went on over a new connection.
    pub resumes: u64,
    /// Why a client's last connection broke or its last dial failed, until it has a connection again.
    pub last_failure: Option<String>,
    /// Times that a task came under flow control.
    pub pauses: u64,
    /// Frames whose header or body checksum was wrong.
    pub checksum_failures: u64,
    /// Connections dropped or refused for anything else that the peer did, or for a limit.
    pub rejected_connections: u64,
    /// Times that `accept` failed for want of descriptors or memory.
    pub accept_failures: u64,
    /// Messages in JStorm's format that were skipped, because their type means nothing to this side.
    pub unknown_messages: u64,
    /// Control messages that `admit` refused, and messages in JStorm's format that a server had no queue for.
    pub discarded_messages: u64,
    /// The latest heartbeat's round trip, on a client. The first heartbeat follows the handshake at once.
    pub round_trip: Option<Duration>,
    /// What the system has made of [`socket_send_buffer`](crate::LinkConfig::socket_send_buffer), on a server's port or
    /// a client's latest connection. Linux caps it and then doubles it. `None` if it is unset, and so being tuned.
    pub socket_send_buffer: Option<u64>,
    /// The same for [`socket_recv_buffer`](crate::LinkConfig::socket_recv_buffer).
    pub socket_recv_buffer: Option<u64>,
    /// A server's [`backlog`](crate::ServerConfig::backlog) after the system's cap. Only Linux tells.
    pub backlog: Option<u64>,
    /// The registered tasks of a server, by id.
    pub tasks: Vec<TaskStats>,
    /// The live channels, oldest first. A server leaves out those that wait for a place within its channel limit.
    pub channels: Vec<ChannelStats>,
    /// A server's live sessions, oldest first.
    pub peers: Vec<PeerStats>,
}

/// A snapshot of one session on a server.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde-stats", derive(serde::Serialize))]
#[non_exhaustive]
pub struct PeerStats {
    /// Its client.
    pub peer: Peer,
    /// Whether it has a connection.
    pub connected: bool,
    /// Its channels, each until its consumer has taken its end.
    pub channels: u64,
    /// The credit that they have borrowed from the budget.
    pub borrowed_bytes: u64,
}

/// A snapshot of one task queue.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde-stats", derive(serde::Serialize))]
#[non_exhaustive]
pub struct TaskStats {
    /// The task.
    pub task: TaskId,
    /// Messages that have arrived.
    pub messages: u64,
    /// Their size.
    pub bytes: u64,
    /// Data that waits for the consumer, on held channels too.
    pub queued_bytes: u64,
    /// The part of it that is deliverable now, which is what the watermarks look at.
    pub level: u64,
    /// The queue's capacity.
    pub capacity: u64,
    /// How much data the queue lets its senders have queued or on the way now: the sum of its channels' windows.
    pub size: u64,
    /// How long the oldest queued message has waited here, on held channels too. Zero if there is none.
    pub oldest: Duration,
    /// The bytes a second that the consumer has taken, over about the last half second or its last delivery.
    pub rate: u64,
    /// Whether the task is under flow control.
    pub paused: bool,
    /// How many remotes have been told so.
    pub paused_remotes: u64,
    /// Times that it came under flow control.
    pub pauses: u64,
}

/// A snapshot of one end of a channel.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde-stats", derive(serde::Serialize))]
#[non_exhaustive]
pub struct ChannelStats {
    /// The channel, as this end knows it.
    pub channel: ChannelId,
    /// The channel, as both ends know it. `None` on a client that has not had a session yet, and in JStorm's format.
    pub tag: Option<ChannelTag>,
    /// The other end of the session's latest connection. `None` for a local client, and for one that never connected.
    pub peer: Option<SocketAddr>,
    /// Who is at the other end.
    pub remote: Peer,
    /// The sending task.
    pub source: TaskId,
    /// The receiving task.
    pub target: TaskId,
    /// Messages accepted so far.
    pub messages: u64,
    /// Their size.
    pub bytes: u64,
    /// Data not yet sent (client), or not yet taken by the consumer (server).
    pub queued_bytes: u64,
    /// Credit granted and not yet used.
    pub credit: u64,
    /// The time spent under backpressure, in all. On a client it runs from each refused or waiting send until there
    /// is room or the send is cancelled, and on a server while the sender waits for credit.
    ///
    /// It grows on any channel whose consumer is slower than its sender.
    pub blocked: Duration,
    /// How long the channel's next message or marker has waited for credit with no progress, or zero if none waits.
    ///
    /// It starts again whenever data moves or the consumer takes a delivery, which a client hears of about every
    /// 100 ms. So it is long only on a channel that is stuck, as behind a held marker, and then on both ends.
    pub stalled: Duration,
    /// On a server, whether a marker holds the channel.
    pub held: bool,
    /// For how long that marker has held it, or zero.
    pub held_for: Duration,
}
