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
    /// Discards what is queued, and ends the channel. It does not wait.
    ///
    /// The consumer gets what has already left, and then [`Lost`](crate::Lost) with
    /// [`Aborted`](LostReason::Aborted). This is no loss to the client, whose `flush` and `close` can still be `Ok`. That
    /// holds even if the channel had failed before, as it does when its consumer is cancelled first.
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

    /// Why the channel has been cut short, if it has.
    pub fn lost_reason(&self) -> Option<LostReason> {
        self.writer.name.lost_reason().cloned()
    }

    /// Waits up to `timeout` for the channel to be cut short, and returns [`Error::Lost`] or [`Error::TimedOut`]. A
    /// sender with nothing to send learns this way that its consumer or its server has gone.
    pub fn wait_closed(&self, timeout: Duration) -> Result<(), Error> {
        self.core.runtime.wait(Deadline::after(timeout), self.attempt_wait_closed())
    }

    /// Like [`wait_closed`](Self::wait_closed), on any executor and with no timeout.
    ///
    /// The future does not borrow the channel, so it can wait beside a send. If the channel is finished meanwhile, it
    /// is `Ok` once the server holds the end.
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

            /// Takes the losses that make every `flush` and `close` fail, so that these can succeed again. It has the
            /// first cause, and the counts of all.
            ///
            /// They are the whole client's, so one thread should answer for them. A lost session stays lost.
            pub fn take_loss(&self) -> Option<FlushError> {
                self.0.outbox().look(|sender| sender.take_loss())
            }

            /// Why the session is lost, if it is.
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
