//! What all connections, and all clients, have in common.

use crate::error::{FlushError, SendError};
use crate::id::TaskId;
use crate::message::TaskMessage;
use crate::stats::Stats;
use std::fmt::Debug;
use std::time::Duration;

pub trait Sealed {}

/// One end of a link: a [`Server`](crate::Server), a [`Client`](crate::Client) or an
/// [`AsyncClient`](crate::AsyncClient). It cannot be implemented outside this crate.
pub trait IConnection: Sealed + Debug + Send + Sync {
    /// Whether `task` is worth sending to: false while it is under flow control, and once the connection is closed.
    ///
    /// A client is told of flow control only for tasks that it sends to, and a client that is still dialling counts as
    /// available, since it buffers. On a server the task must also have a queue.
    ///
    /// This is advice, for choosing among tasks or for slowing a source. Sends still work while it is false, and one
    /// channel can be out of room while it is true.
    fn available(&self, task: TaskId) -> bool;

    /// Closes the connection for all of its handles, and waits up to `timeout`. Calling it again does no harm.
    ///
    /// A client delivers what it has queued. The channels that `send` opened end cleanly, and an unfinished
    /// [`Channel`](crate::Channel) ends as lost. `Ok` means that the server holds everything that the client ever
    /// accepted. When the timeout passes the rest is given up, and the error counts it.
    ///
    /// A server takes nothing more, and its open channels end as lost. What it holds stays readable. `Ok` means that
    /// its port is free and its connections are gone.
    fn close(&self, timeout: Duration) -> Result<(), FlushError>;

    /// Whether the connection takes no more messages, because it was closed or its session is lost. This is final.
    fn is_closed(&self) -> bool;

    /// A snapshot of the connection, its tasks and its channels. It takes time in proportion to their number.
    fn stats(&self) -> Stats;
}

/// Sending owned messages through either kind of client. `Ok` means at least that the message is queued.
///
/// The first data message from one task to another opens their channel. If that channel is lost while the session
/// lives, one send reports it, and the next opens a new channel.
pub trait Outbound: IConnection {
    /// Sends `message`, and waits while there is no room. A [`Client`](crate::Client) then also waits until the
    /// server holds it.
    fn send(&self, message: TaskMessage) -> Result<(), SendError>;

    /// Queues `message` if there is room now. It never waits, not even on a [`Client`](crate::Client).
    fn try_send(&self, message: TaskMessage) -> Result<(), SendError>;

    /// Like [`send`](Self::send), for at most `timeout`.
    fn send_timeout(&self, message: TaskMessage, timeout: Duration) -> Result<(), SendError>;

    /// Sends `messages` in order. A [`Client`](crate::Client) waits once, for all of them.
    ///
    /// An error that is not unconfirmed hands back the message that failed and all after it; those before it are
    /// queued.
    fn send_batch(&self, messages: Vec<TaskMessage>) -> Result<(), SendError<Vec<TaskMessage>>>;

    /// Waits up to `timeout` until the server holds all that this client and its channels had accepted at the call.
    ///
    /// Nothing needs a flush to be sent, and a timeout discards nothing. Once any channel has lost messages, this
    /// fails for good; [`Channel::flush`](crate::Channel::flush) answers for one channel alone.
    fn flush(&self, timeout: Duration) -> Result<(), FlushError>;
}
