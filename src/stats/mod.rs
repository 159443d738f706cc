//! Snapshots of what a connection has done.

mod meters;
#[cfg(feature = "serde-stats")]
mod serialize;
mod tag;

pub(crate) use meters::{Rate, Stopwatch, Traffic};
pub use tag::ChannelTag;
pub(crate) use tag::SessionLabel;

use crate::id::{ChannelId, TaskId};
use crate::peer::Peer;
use std::net::SocketAddr;
use std::time::Duration;

/// The statistics of a client or a server at one moment, from [`IConnection::stats`](crate::IConnection::stats).
///
/// Byte counts include each message's length prefix, which is 1 byte for a payload of up to 254 bytes, and 5 for a
/// larger one.
///
/// ```
/// use std::time::Duration;
/// use taskwire::IConnection;
/// # let server = taskwire::Context::new()?.bind("127.0.0.1:0")?;
/// # let queue = server.register_queue(taskwire::TaskId(7))?;
/// # let mut channel = server.local_client().channel(taskwire::TaskId(1), taskwire::TaskId(7))?;
///
/// channel.send(b"record")?;
/// channel.flush(Duration::from_secs(30))?;
///
/// let stats = server.stats();
/// assert_eq!((stats.messages, stats.bytes), (1, 7));
/// // To find a slow consumer, look for the task whose oldest message has waited longest.
/// let slowest = stats.tasks.iter().max_by_key(|task| task.oldest).ok_or("no task")?;
/// assert_eq!((slowest.task, slowest.queued_bytes), (queue.task(), 7));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "serde-stats", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Stats {
    /// The label of a client's session, once it has had one. It tells a client from its successor.
    #[cfg(feature = "metrics")]
    #[cfg_attr(feature = "serde-stats", serde(skip))]
    pub(crate) session: Option<u32>,
    /// Data messages accepted so far: from callers on a client, from the wire on a server.
    pub messages: u64,
    /// The size of those messages.
    pub bytes: u64,
    /// The bytes that compression has spared a client's link.
    pub saved_bytes: u64,
    /// Data not yet sent (client), or not yet taken by a consumer (server).
    pub queued_bytes: u64,
    /// How much of the client's or server's `budget` its channels are using.
    pub borrowed_bytes: u64,
    /// Open connections, including those still in their handshake on a server.
    pub connections: u64,
    /// Live sessions, connected or not.
    pub sessions: u64,
    /// How many of them are connected through [shared memory](crate::LinkConfig::shared_memory), and not over TCP.
    pub shared_memory_sessions: u64,
    /// Times that a session went on over a new connection.
    pub resumes: u64,
    /// Why a client's last connection broke or its last dial failed, until it has a connection again.
    pub last_failure: Option<String>,
    /// Times that a task came under [flow control](crate::QueueConfig::watermarks).
    pub pauses: u64,
    /// Frames whose header or body checksum was wrong.
    pub checksum_failures: u64,
    /// Connections that were dropped or refused because of a limit, or because of a peer's fault other than a bad
    /// checksum.
    pub rejected_connections: u64,
    /// Times that `accept` failed for want of descriptors or memory.
    pub accept_failures: u64,
    /// Messages in JStorm's format that were skipped, because their type means nothing to this side.
    pub unknown_messages: u64,
    /// Control messages that `admit` refused, and messages in JStorm's format that a server had no queue for.
    pub discarded_messages: u64,
    /// The latest heartbeat's round trip, on a client. The first heartbeat follows the handshake at once.
    pub round_trip: Option<Duration>,
    /// The size that the system really uses for [`socket_send_buffer`](crate::LinkConfig::socket_send_buffer), on a
    /// server's port or a client's latest connection. Linux caps the setting and then doubles it. `None` means that it
    /// is unset, so the system tunes it.
    pub socket_send_buffer: Option<u64>,
    /// The same for [`socket_recv_buffer`](crate::LinkConfig::socket_recv_buffer).
    pub socket_recv_buffer: Option<u64>,
    /// A server's [`backlog`](crate::ServerConfig::backlog) after the system's cap. It is known only on Linux.
    pub backlog: Option<u64>,
    /// The registered tasks of a server, by id.
    pub tasks: Vec<TaskStats>,
    /// The live channels, oldest first. A server leaves out those that wait for a place under its
    /// [channel limit](crate::ServerConfig::max_channels).
    pub channels: Vec<ChannelStats>,
    /// A server's live sessions, oldest first.
    pub peers: Vec<PeerStats>,
}

/// The sizes that the system reports for the socket buffers that were set. It tunes the others as it goes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct SocketBuffers {
    pub send: Option<u64>,
    pub recv: Option<u64>,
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
    /// Whether that connection is through [shared memory](crate::LinkConfig::shared_memory), and not over TCP.
    pub shared_memory: bool,
    /// How many channels it has. A channel counts until its consumer has taken its `End` or `Lost`.
    pub channels: u64,
    /// How much of the server's [`budget`](crate::ServerConfig::budget) those channels are using.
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
    /// The size of those messages.
    pub bytes: u64,
    /// Data that waits for the consumer, including data behind a [`Marker`](crate::Marker) that the consumer is
    /// keeping.
    pub queued_bytes: u64,
    /// The part of `queued_bytes` that the consumer could take now. The [watermarks](crate::QueueConfig::watermarks)
    /// are compared with this.
    pub level: u64,
    /// The queue's capacity.
    pub capacity: u64,
    /// How many bytes the task's senders may currently have queued or on the way, which is the sum of their channels'
    /// windows.
    pub size: u64,
    /// How long the oldest queued message has waited here, even if it is behind a kept marker. It is zero if there is
    /// none.
    pub oldest: Duration,
    /// The bytes a second that the consumer has taken, over about the last half second or its last delivery.
    pub rate: u64,
    /// Whether the task is under [flow control](crate::QueueConfig::watermarks).
    pub paused: bool,
    /// How many clients have been told that it is under flow control.
    pub paused_remotes: u64,
    /// Times that it came under flow control.
    pub pauses: u64,
}

/// A snapshot of one end of a channel.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde-stats", derive(serde::Serialize))]
#[non_exhaustive]
pub struct ChannelStats {
    /// The channel's id at this end.
    pub channel: ChannelId,
    /// A name for the channel that is the same at both ends. It is `None` on a client that has not had a session yet,
    /// and in JStorm's format.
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
    /// The size of those messages.
    pub bytes: u64,
    /// Data not yet sent (client), or not yet taken by the consumer (server).
    pub queued_bytes: u64,
    /// How many more bytes the server has allowed the channel to send.
    pub credit: u64,
    /// The total time spent under backpressure. It grows on any channel whose consumer is slower than its sender.
    ///
    /// A client counts from each send that is refused or has to wait, until there is room or the send is cancelled. A
    /// server counts the time in which the sender waits for credit.
    pub blocked: Duration,
    /// How long the channel's next message or marker has waited for credit while nothing moved, or zero if none is
    /// waiting.
    ///
    /// It returns to zero whenever data moves or the consumer takes a delivery, which a client hears of about every 100
    /// ms. A long time therefore means that the channel is stuck, for example behind a marker that its consumer keeps.
    /// Both ends show it.
    pub stalled: Duration,
    /// On a server, whether a marker holds the channel.
    pub held: bool,
    /// For how long that marker has held it, or zero.
    pub held_for: Duration,
}
