//! The two kinds of client.

use super::blocking::Deadline;
use super::core::{Core, Success};
use super::traits::Sealed;
use super::{Channel, IConnection, Outbound};
use crate::address::Address;
use crate::error::{Error, FlushError, SendError};
use crate::id::TaskId;
use crate::message::TaskMessage;
use crate::stats::Stats;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

/// A client whose sends return as soon as the message is queued. Most engines use this kind, with one for each other
/// worker.
///
/// "Async" means that a send does not wait for the server. The client needs no async runtime, and has blocking, `try_`
/// and `async` calls. It batches messages by itself. Send through a [`Channel`] for the most speed, or through
/// [`Outbound`] to share the client among threads.
///
/// ```
/// use std::time::Duration;
/// use taskwire::{Context, IConnection, Outbound, TaskId, TaskMessage};
///
/// let context = Context::new()?;
/// let server = context.bind("127.0.0.1:0")?;
/// let queue = server.register_queue(TaskId(7))?;
///
/// let client = context.connect_async(server.local_addr())?;
/// for word in ["one", "two", "three"] {
///     client.send(TaskMessage::new(TaskId(1), TaskId(7), word))?;
/// }
/// // Only `flush` or `close` tells that the messages have arrived.
/// client.close(Duration::from_secs(30))?;
/// assert_eq!(server.stats().messages, 3);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// Clones share one [session](crate::Context#terms). If the last clone and the last of its channels are dropped without
/// `close`, the queued messages are still delivered, and then the consumers get [`Lost`](crate::Lost).
#[derive(Clone)]
pub struct AsyncClient(pub(super) Arc<Core>, #[cfg(feature = "futures")] pub(super) super::sink_state::SinkState);

/// A client whose sends return only when the server has the message, so that each send takes a round trip.
///
/// Use it for rare messages whose arrival the sender has to know of. Cloning and dropping work as for an
/// [`AsyncClient`].
///
/// ```
/// use std::time::Duration;
/// use taskwire::{Context, IConnection, Outbound, TaskId, TaskMessage};
///
/// let context = Context::new()?;
/// let server = context.bind("127.0.0.1:0")?;
/// let queue = server.register_queue(TaskId(7))?;
///
/// let client = context.connect(server.local_addr())?;
/// client.send(TaskMessage::new(TaskId(1), TaskId(7), "commit 12"))?;
/// assert_eq!(server.stats().messages, 1);
/// client.close(Duration::from_secs(30))?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Client(pub(super) Arc<Core>);

impl AsyncClient {
    pub(super) fn new(core: Arc<Core>) -> Self {
        Self(
            core,
            #[cfg(feature = "futures")]
            Default::default(),
        )
    }

    /// Opens the [`Channel`] from `source` to `target`.
    ///
    /// The channel has the sole use of this pair of tasks, which is called a *lease*. Until it is finished or dropped,
    /// any other use of the pair on this client fails with [`Error::Leased`]. If [`Outbound::send`] has already used
    /// the pair, the channel continues behind those messages.
    ///
    /// If the server is at its [channel limit](crate::ServerConfig::max_channels), the new channel's sends wait for a
    /// place, or fail if unfinished channels keep them all. The call itself waits only if tens of thousands of channels
    /// have ended with nothing in them, and their consumers have yet to take those ends.
    pub fn channel(&self, source: TaskId, target: TaskId) -> Result<Channel, Error> {
        self.channel_until(source, target, Deadline::Never)
    }

    /// Like [`channel`](Self::channel), but fails with [`Error::Full`] where that would wait.
    pub(crate) fn try_channel(&self, source: TaskId, target: TaskId) -> Result<Channel, Error> {
        self.channel_until(source, target, Deadline::Now)
    }

    fn channel_until(&self, source: TaskId, target: TaskId, deadline: Deadline) -> Result<Channel, Error> {
        let writer = self.0.runtime.wait(deadline, |wait| self.0.pairs.lease(source, target, wait))?;
        Ok(Channel::new(writer, self.0.clone()))
    }
}

macro_rules! client {
    ($client:ident, $success:expr) => {
        impl Sealed for $client {}

        impl IConnection for $client {
            fn available(&self, task: TaskId) -> bool {
                self.0.outbox().is_available(task)
            }

            fn close(&self, timeout: Duration) -> Result<(), FlushError> {
                Core::close(&self.0.runtime, self.0.outbox(), Deadline::after(timeout))
            }

            fn is_closed(&self) -> bool {
                !self.0.outbox().look(|sender| sender.is_open())
            }

            fn stats(&self) -> Stats {
                self.0.outbox().look(|sender| sender.stats(self.0.runtime.clock.now()))
            }
        }

        impl Outbound for $client {
            #[inline]
            fn send(&self, message: TaskMessage) -> Result<(), SendError> {
                self.0.send(message, $success, Deadline::Never)
            }

            #[inline]
            fn try_send(&self, message: TaskMessage) -> Result<(), SendError> {
                self.0.send(message, Success::Queued, Deadline::Now)
            }

            fn send_timeout(&self, message: TaskMessage, timeout: Duration) -> Result<(), SendError> {
                self.0.send(message, $success, Deadline::after(timeout))
            }

            fn send_batch(&self, messages: Vec<TaskMessage>) -> Result<(), SendError<Vec<TaskMessage>>> {
                self.0.send_batch(messages, $success)
            }

            fn flush(&self, timeout: Duration) -> Result<(), FlushError> {
                self.0.flush(timeout)
            }
        }

        impl fmt::Debug for $client {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                let address = self.0.address.as_ref().map_or("local".into(), Address::to_string);
                f.debug_struct(stringify!($client)).field("server", &address).finish_non_exhaustive()
            }
        }
    };
}

client!(AsyncClient, Success::Queued);
client!(Client, Success::Confirmed);

/// For the simulation.
#[cfg(feature = "unstable-internals")]
impl AsyncClient {
    pub(crate) fn simulated(runtime: &Arc<super::Runtime>, outbox: Arc<crate::shared::Outbox>) -> Self {
        Self::new(Core::new(runtime, outbox, None))
    }

    pub(crate) fn outbox(&self) -> &crate::shared::Outbox {
        self.0.outbox()
    }

    pub(crate) fn confirming(&self) -> Client {
        Client(self.0.clone())
    }
}
