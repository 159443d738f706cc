//! The `async` and polled forms of sending, flushing and closing. They need only a waker, so any executor will do.

use super::core::{Core, is_queue_of};
use super::reading::lifting_if_blocked;
use super::{AsyncClient, Channel, Client, Routes, Server};
use crate::error::{Error, FlushError, SendError};
use crate::id::TaskId;
use crate::message::TaskMessage;
use crate::proto::send::Mark;
use crate::reason::LostReason;
use crate::shared::{Followup, Outbox, Overtaken, Payload};
use crate::wake::{Wait, until};
use bytes::Bytes;
use std::task::{self, Poll};

impl Channel {
    /// Like [`send`](Self::send), on any executor. While there is room, it costs no more than `send` and does not
    /// yield.
    ///
    /// # Cancellation
    ///
    /// Dropping the future sends nothing, and gives back any room that the server had reserved for a large message. If
    /// a send of the same message is cancelled a second time, the room stays reserved for the next try, until this
    /// channel sends something else or another channel needs it.
    #[inline]
    pub async fn send_async(&mut self, payload: &[u8]) -> Result<(), SendError<()>> {
        if self.writer.append(payload) {
            return Ok(());
        }
        self.push_async(Payload::Borrowed(payload)).await.map_err(|error| self.writer.not_sent(error, ()))
    }

    /// Like [`send_bytes`](Self::send_bytes), on any executor.
    ///
    /// # Cancellation
    ///
    /// Dropping the future sends nothing, as with [`send_async`](Self::send_async), and drops `payload`. Pass a clone
    /// to keep it.
    pub async fn send_bytes_async(&mut self, payload: Bytes) -> Result<(), SendError<Bytes>> {
        self.push_async(Payload::Shared(&payload)).await.map_err(|error| self.writer.not_sent(error, payload))
    }

    /// Like [`send_parts`](Self::send_parts), on any executor.
    ///
    /// # Cancellation
    ///
    /// Dropping the future sends nothing, as with [`send_async`](Self::send_async).
    pub async fn send_parts_async(&mut self, parts: &[Bytes]) -> Result<(), SendError<()>> {
        self.push_async(Payload::Parts(parts)).await.map_err(|error| self.writer.not_sent(error, ()))
    }

    /// Like [`send_with`](Self::send_with), on any executor.
    ///
    /// # Cancellation
    ///
    /// Dropping the future sends nothing, as with [`send_async`](Self::send_async), and `fill` has then not run.
    pub async fn send_with_async(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> Result<(), SendError<()>> {
        if self.writer.has_room_in_chunk(len) {
            return self.fill(Ok(()), len, fill);
        }
        let reserved = until_or_withdraw(
            (self.core.outbox(), self.is_target()),
            &mut self.writer,
            |writer, wait| writer.reserve(len, wait, &mut Followup::default()),
            |writer| writer.withdraw(len, &mut Followup::default()),
        );
        let reserved = reserved.await;
        self.fill(reserved, len, fill)
    }

    /// Like [`send_marker`](Self::send_marker), on any executor.
    ///
    /// # Cancellation
    ///
    /// Dropping the future sends nothing.
    pub async fn send_marker_async(&mut self, payload: &[u8]) -> Result<(), SendError<()>> {
        let pushed = until_or_withdraw(
            (self.core.outbox(), self.is_target()),
            &mut self.writer,
            |writer, wait| writer.push_marker(payload, wait),
            |writer| writer.withdraw(payload.len(), &mut Followup::default()),
        );
        pushed.await.map_err(|error| self.writer.not_sent(error, ()))
    }

    /// Like [`send_urgent`](Self::send_urgent), on any executor.
    ///
    /// # Cancellation
    ///
    /// Dropping the future sends nothing.
    pub async fn send_urgent_async(&mut self, payload: &[u8]) -> Result<Overtaken, SendError<()>> {
        until(|wait| self.writer.push_urgent(payload, wait)).await.map_err(|error| self.writer.not_sent(error, ()))
    }

    /// Like [`flush`](Self::flush), on any executor and with no timeout.
    ///
    /// # Cancellation
    ///
    /// Dropping the future discards nothing.
    pub async fn flush_async(&mut self) -> Result<(), FlushError> {
        until(lifting_if_blocked(self.core.outbox(), self.is_target(), |wait| self.attempt_flush(wait))).await
    }

    /// Queues a copy of `payload`, or returns `Pending` and wakes the waker when there may be room.
    ///
    /// `Pending` means that nothing was sent, and the next call may pass another payload. As after a refused
    /// [`try_send`](Self::try_send), the channel goes on asking for room for the message, until another channel needs
    /// that room.
    #[inline]
    pub fn poll_send(&mut self, context: &mut task::Context<'_>, payload: &[u8]) -> Poll<Result<(), SendError<()>>> {
        if self.writer.append(payload) {
            return Poll::Ready(Ok(()));
        }
        self.poll_push(context, Payload::Borrowed(payload))
    }

    /// Like [`poll_send`](Self::poll_send), but a large payload is shared, as by [`send_bytes`](Self::send_bytes).
    pub fn poll_send_bytes(
        &mut self,
        context: &mut task::Context<'_>,
        payload: &Bytes,
    ) -> Poll<Result<(), SendError<()>>> {
        self.poll_push(context, Payload::Shared(payload))
    }

    /// Like [`poll_send`](Self::poll_send), for a message in parts, as by [`send_parts`](Self::send_parts).
    pub fn poll_send_parts(
        &mut self,
        context: &mut task::Context<'_>,
        parts: &[Bytes],
    ) -> Poll<Result<(), SendError<()>>> {
        self.poll_push(context, Payload::Parts(parts))
    }

    /// Like [`poll_send`](Self::poll_send), for a message that `fill` writes, as by [`send_with`](Self::send_with).
    /// `Pending` means that `fill` has not run.
    pub fn poll_send_with(
        &mut self,
        context: &mut task::Context<'_>,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> Poll<Result<(), SendError<()>>> {
        let reserved =
            self.waiter.poll(context.waker(), |wait| self.writer.reserve(len, wait, &mut Followup::default()));
        reserved.map(|reserved| self.fill(reserved, len, fill))
    }

    /// Queues a marker, or returns `Pending` and wakes the waker when there may be room. `Pending` means that nothing
    /// was sent.
    pub fn poll_send_marker(
        &mut self,
        context: &mut task::Context<'_>,
        payload: &[u8],
    ) -> Poll<Result<(), SendError<()>>> {
        self.waiter
            .poll(context.waker(), |wait| self.writer.push_marker(payload, wait))
            .map_err(|error| self.writer.not_sent(error, ()))
    }

    /// Sends an urgent marker, or returns `Pending` and wakes the waker when it is worth trying again. `Pending` means
    /// that nothing was sent.
    pub fn poll_send_urgent(
        &mut self,
        context: &mut task::Context<'_>,
        payload: &[u8],
    ) -> Poll<Result<Overtaken, SendError<()>>> {
        self.waiter
            .poll(context.waker(), |wait| self.writer.push_urgent(payload, wait))
            .map_err(|error| self.writer.not_sent(error, ()))
    }

    /// The polled form of [`flush_async`](Self::flush_async): ready once the server has all that this channel has
    /// accepted.
    pub fn poll_confirmed(&mut self, context: &mut task::Context<'_>) -> Poll<Result<(), FlushError>> {
        self.waiter.poll(context.waker(), |wait| self.attempt_flush(wait))
    }

    fn poll_push(&mut self, context: &task::Context<'_>, payload: Payload<'_>) -> Poll<Result<(), SendError<()>>> {
        let pushed =
            self.waiter.poll(context.waker(), |wait| self.writer.push(payload, wait, &mut Followup::default()));
        pushed.map_err(|error| self.writer.not_sent(error, ()))
    }

    fn push_async(&mut self, payload: Payload<'_>) -> impl Future<Output = Result<(), Error>> {
        until_or_withdraw(
            (self.core.outbox(), self.is_target()),
            &mut self.writer,
            move |writer, wait| writer.push(payload, wait, &mut Followup::default()),
            move |writer| writer.withdraw(payload.len(), &mut Followup::default()),
        )
    }
}

impl Core {
    async fn queue_async(&self, message: TaskMessage, mut confirm: Option<&mut Vec<Mark>>) -> Result<(), SendError> {
        let pushed = until_or_withdraw(
            (self.outbox(), is_queue_of(&message)),
            &self.pairs,
            |pairs, wait| pairs.push(&message, confirm.as_deref_mut(), wait),
            |pairs| pairs.withdraw(&message),
        );
        pushed.await.map_err(|error| self.not_sent(error, message))
    }
}

impl AsyncClient {
    /// Like [`Outbound::send`](crate::Outbound::send), on any executor. `Ok` means queued.
    ///
    /// # Cancellation
    ///
    /// Dropping the future sends nothing, as with [`Channel::send_async`], and drops `message`. Pass a clone to keep
    /// it. The message's channel may have been opened.
    pub async fn send_async(&self, message: TaskMessage) -> Result<(), SendError> {
        if self.0.pairs.append(&message) { Ok(()) } else { self.0.queue_async(message, None).await }
    }
}

impl Client {
    /// Like [`Outbound::send`](crate::Outbound::send), on any executor. `Ok` means that the server has the message.
    ///
    /// # Cancellation
    ///
    /// It waits twice. Dropped while it waits for room, the future sends nothing. Dropped while it waits for the
    /// server, it leaves the message queued, to be delivered. The caller cannot tell which, so treat the message as
    /// unconfirmed. To know, use [`try_send`](crate::Outbound::try_send) and then [`flush_async`](Self::flush_async).
    pub async fn send_async(&self, message: TaskMessage) -> Result<(), SendError> {
        let (mut marks, task, awaited) = (Vec::new(), Some(message.target()), is_queue_of(&message));
        self.0.queue_async(message, Some(&mut marks)).await?;
        let outbox = self.0.outbox();
        until(lifting_if_blocked(outbox, awaited, |wait| outbox.poll_confirmed(&mut marks, wait)))
            .await
            .map_err(|error| self.0.unconfirmed(error, task))
    }
}

macro_rules! client {
    ($client:ident) => {
        impl $client {
            /// Like [`Outbound::flush`](crate::Outbound::flush), on any executor and with no timeout. It waits for
            /// what had been accepted when it was first polled.
            ///
            /// # Cancellation
            ///
            /// Dropping the future discards nothing.
            pub async fn flush_async(&self) -> Result<(), FlushError> {
                let outbox = self.0.outbox();
                let mut marks = outbox.with(|sender, call| sender.mark_all(call));
                let attempt = lifting_if_blocked(outbox, |_| true, |wait| outbox.poll_confirmed(&mut marks, wait));
                let waited = until(attempt).await;
                outbox.look(|sender| sender.conclude_flush(waited))
            }

            /// Like [`IConnection::close`](crate::IConnection::close), on any executor and with no timeout: a stalled
            /// consumer keeps it waiting.
            ///
            /// # Cancellation
            ///
            /// From the first poll the client takes no more messages. If the future is then dropped, the client goes
            /// on delivering what it has, and a later close has the outcome. To give the rest up and count it, call
            /// `close(Duration::ZERO)`, which does not wait.
            pub async fn close_async(&self) -> Result<(), FlushError> {
                let outbox = self.0.outbox();
                outbox.conclude_close(until(lifting_if_blocked(outbox, |_| true, outbox.begin_close())).await)
            }
        }

        impl Routes<$client> {
            #[doc = concat!("[`", stringify!($client), "::send_async`] on the target's client.")]
            ///
            /// It uses the route that it finds when it is first polled, and cancelling it means what it does there.
            pub async fn send_async(&self, message: TaskMessage) -> Result<(), SendError> {
                let (client, message) = self.look_up(message)?;
                client.send_async(message).await
            }
        }
    };
}

client!(AsyncClient);
client!(Client);

impl Server {
    /// Like [`IConnection::close`](crate::IConnection::close), on any executor and with no timeout. A peer that does
    /// not hang up delays it by two seconds at most.
    ///
    /// # Cancellation
    ///
    /// The first poll closes the server. If the future is then dropped, the port and the connections are let go in
    /// the background.
    pub async fn close_async(&self) -> Result<(), FlushError> {
        let inbox = &self.serving.inbox;
        inbox.close(&LostReason::ServerClosed);
        until(|wait| inbox.poll_closed(wait).map(Ok)).await
    }
}

/// Like [`until`], for an attempt that asks for room when pending. If the future is dropped then, `withdraw` runs.
async fn until_or_withdraw<S, T>(
    (outbox, awaited): (&Outbox, impl Fn(TaskId) -> bool),
    sender: S,
    mut attempt: impl FnMut(&mut S, Wait<'_>) -> Poll<T>,
    withdraw: impl FnOnce(&mut S),
) -> T {
    struct Claim<S, F: FnOnce(&mut S)>(S, Option<F>);

    impl<S, F: FnOnce(&mut S)> Drop for Claim<S, F> {
        fn drop(&mut self) {
            if let Some(withdraw) = self.1.take() {
                withdraw(&mut self.0);
            }
        }
    }

    let mut claim = Claim(sender, Some(withdraw));
    let outcome = until(lifting_if_blocked(outbox, awaited, |wait| attempt(&mut claim.0, wait))).await;
    claim.1 = None;
    outcome
}
