//! Cancelling a channel or a client, and learning that one has ended.

use super::blocking::Deadline;
use super::{AsyncClient, Channel, Client};
use crate::error::{Error, FlushError};
use crate::reason::LostReason;
use crate::wake::{Wait, until};
use crate::wire::Ending;
use std::task::Poll;
use std::time::Duration;

impl Channel {
    /// Discards the channel's queued messages and ends it, as when a query is cancelled. It does not wait.
    ///
    /// The consumer gets the messages that had already left, and then [`Lost`](crate::Lost) with
    /// [`Aborted`](LostReason::Aborted). The client does not count the discarded messages as a loss, so its `flush` and
    /// `close` can still succeed. That is so even if the channel had already failed, for example because its consumer
    /// was cancelled first.
    ///
    /// ```
    /// use std::time::Duration;
    /// use taskwire::{Context, Outbound, TaskId};
    ///
    /// let server = Context::new()?.bind("127.0.0.1:0")?;
    /// let client = server.local_client();
    /// let mut channel = client.channel(TaskId(1), TaskId(2))?;
    /// channel.send(b"for a query that is then cancelled")?;
    /// channel.abort();
    /// client.flush(Duration::from_secs(10))?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn abort(mut self) {
        _ = self.end(Ending::Lost(LostReason::Aborted));
    }

    /// Why the channel is lost, or `None` if it is not.
    pub fn lost_reason(&self) -> Option<LostReason> {
        self.writer.name.lost_reason().cloned()
    }

    /// Waits up to `timeout` for the channel to be lost, and then fails with [`Error::Lost`], or else with
    /// [`Error::TimedOut`]. This is how a sender with nothing to send learns that its consumer or its server has gone.
    pub fn wait_closed(&self, timeout: Duration) -> Result<(), Error> {
        self.core.runtime.wait(Deadline::after(timeout), self.attempt_wait_closed())
    }

    /// Like [`wait_closed`](Self::wait_closed), on any executor and with no timeout.
    ///
    /// The future does not borrow the channel, so it can wait beside a send. If the channel is finished meanwhile, it
    /// is `Ok` once the server has the end.
    pub fn wait_closed_async(&self) -> impl Future<Output = Result<(), Error>> + Send + use<> {
        until(self.attempt_wait_closed())
    }

    fn attempt_wait_closed(&self) -> impl Fn(Wait<'_>) -> Poll<Result<(), Error>> + use<> {
        let (outbox, name) = (self.core.outbox().clone(), self.writer.name.clone());
        move |wait| outbox.look(|sender| sender.poll_channel_closed(&name, wait)).map_err(Error::Lost)
    }
}

macro_rules! client {
    ($client:ident) => {
        impl $client {
            /// Discards all that is queued, and ends the session. It does not wait.
            ///
            /// Consumers get what has already left, and then [`Lost`](crate::Lost) with
            /// [`Aborted`](LostReason::Aborted). Calls that are waiting fail. A later `flush` or `close`, and the
            /// context's `shutdown`, report nothing of what this client has lost.
            pub fn abort(&self) {
                self.0.outbox().abort();
            }

            /// Returns the messages lost so far as one error, and forgets them, so that `flush` and `close` can succeed
            /// again. The error has the cause of the first loss, and the counts of all.
            ///
            /// It covers all channels of the client, so only one thread should call it. It does not revive a lost
            /// session.
            pub fn take_loss(&self) -> Option<FlushError> {
                self.0.outbox().look(|sender| sender.take_loss())
            }

            /// Why the session is lost, or `None` if it is not.
            pub fn lost_reason(&self) -> Option<LostReason> {
                match self.0.outbox().look(|sender| sender.poll_closed(Wait::Never)) {
                    Poll::Ready(Err(reason)) => Some(reason),
                    _ => None,
                }
            }

            /// Waits up to `timeout` for the session to end, without ending it. `Ok` means that this side has closed
            /// it. Otherwise it returns [`Error::Lost`] or [`Error::TimedOut`].
            pub fn wait_closed(&self, timeout: Duration) -> Result<(), Error> {
                self.0.runtime.wait(Deadline::after(timeout), self.attempt_wait_closed())
            }

            /// Like [`wait_closed`](Self::wait_closed), on any executor and with no timeout. The future does not keep
            /// the client open.
            pub fn wait_closed_async(&self) -> impl Future<Output = Result<(), Error>> + Send + use<> {
                until(self.attempt_wait_closed())
            }

            fn attempt_wait_closed(&self) -> impl Fn(Wait<'_>) -> Poll<Result<(), Error>> + use<> {
                let outbox = self.0.outbox().clone();
                move |wait| outbox.look(|sender| sender.poll_closed(wait)).map_err(Error::Lost)
            }
        }
    };
}

client!(AsyncClient);
client!(Client);
