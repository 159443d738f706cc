//! What all connections, and all clients, have in common.

use crate::error::{FlushError, SendError};
use crate::id::TaskId;
use crate::message::TaskMessage;
use crate::stats::Stats;
use std::fmt::Debug;
use std::time::Duration;

pub trait Sealed {}

/// The calls that a [`Server`](crate::Server), a [`Client`](crate::Client) and an [`AsyncClient`](crate::AsyncClient)
/// have in common. It cannot be implemented outside this crate.
pub trait IConnection: Sealed + Debug + Send + Sync {
    /// Whether `task` is keeping up with its input. It is false while the task is *under flow control*, which means
    /// that its backlog has passed the [upper limit](crate::QueueConfig::watermarks) and not yet fallen to the lower
    /// one. It is also false once the connection is closed.
    ///
    /// A client learns this only about tasks that it sends to. A client that is still dialling returns true, since it
    /// can buffer. A server returns false for a task that has no queue.
    ///
    /// The answer is advice, for choosing among tasks or for slowing a source. Sends still work while it is false, and
    /// one channel can be out of room while it is true.
    fn available(&self, task: TaskId) -> bool;

    /// Closes the client or server for all of its handles, and waits up to `timeout`. Calling it again does no harm.
    ///
    /// A client first delivers what it has queued. The channels that [`Outbound::send`] opened end cleanly, and an
    /// unfinished [`Channel`](crate::Channel) ends as lost. `Ok` means that the server has everything that the client
    /// ever accepted. When the timeout passes, the remaining messages are discarded, and the error counts them.
    ///
    /// A server accepts nothing more, and its open channels end as lost. Its queues can still be drained. `Ok` means
    /// that its port is free and its connections are gone.
    fn close(&self, timeout: Duration) -> Result<(), FlushError>;

    /// Whether the connection takes no more messages, because it was closed or its session is lost. This is final.
    fn is_closed(&self) -> bool;

    /// A snapshot of the connection, its tasks and its channels. It takes time in proportion to their number.
    fn stats(&self) -> Stats;
}

/// Sends [`TaskMessage`]s through either kind of client. `Ok` means at least that the message is queued.
///
/// The first data message from one task to another opens a channel between them. If that channel is lost while the
/// client's session goes on, one send reports the loss, and the next send opens a new channel. At its
/// [channel limit](crate::ServerConfig::max_channels) a server ends such channels cleanly, to free their places. The next
/// send then opens another, which delivers behind the first.
pub trait Outbound: IConnection {
    /// Sends `message`, and waits while there is no room. A [`Client`](crate::Client) then also waits until the
    /// server has received it.
    fn send(&self, message: TaskMessage) -> Result<(), SendError>;

    /// Queues `message` if there is room now. It never waits, not even on a [`Client`](crate::Client).
    fn try_send(&self, message: TaskMessage) -> Result<(), SendError>;

    /// Like [`send`](Self::send), for at most `timeout`.
    fn send_timeout(&self, message: TaskMessage, timeout: Duration) -> Result<(), SendError>;

    /// Sends `messages` in order. A [`Client`](crate::Client) waits for the server once, for all of them.
    ///
    /// If a message cannot be queued, the error hands back that message and all after it. Those before it stay queued.
    /// An error that [`is_unconfirmed`](SendError::is_unconfirmed) hands back nothing, because all were queued.
    fn send_batch(&self, messages: Vec<TaskMessage>) -> Result<(), SendError<Vec<TaskMessage>>>;

    /// Waits up to `timeout` until the server has everything that this client and its channels had accepted before
    /// the call.
    ///
    /// Messages are sent without a flush, and they stay queued after a timeout. Once any channel has lost messages,
    /// every flush fails until you call [`take_loss`](crate::AsyncClient::take_loss). To ask about one channel alone,
    /// use [`Channel::flush`](crate::Channel::flush).
    fn flush(&self, timeout: Duration) -> Result<(), FlushError>;
}
