//! `Sink` for the handles that queue.

use super::sink_state::SinkState;
use super::{AsyncClient, Channel};
use crate::error::{FlushError, SendError};
use crate::message::TaskMessage;
use crate::shared::{Followup, Payload};
use crate::wake::Wait;
use crate::wire::Ending;
use bytes::Bytes;
use futures_sink::Sink;
use std::pin::Pin;
use std::task;
use std::task::{Poll, ready};

/// An item is queued as soon as the sink takes it, so dropping the sink, or any future on it, loses no item.
///
/// An item that finds no room is queued anyway, and the sink then takes no other until the server has that one. Sinks
/// that are dropped in that state leave their item behind. Once such items add up to the client's whole
/// [`budget`](crate::ClientConfig::budget), an item without room is handed back as [full](SendError::is_full), if its
/// task already has one of them.
///
/// - `poll_flush` waits only as long as `poll_ready` does, since items are sent without a flush. It fails if items are
///   known to be lost. To know that the server has received them, use [`Channel::flush_async`].
/// - `poll_close` [finishes](Channel::finish) the channel, and waits until the server has all of its items and its
///   end.
///
/// Like [`Channel::try_send`], the sink does not wait to learn the server's size limit.
///
/// The channel's own [`send`](Channel::send) method hides `SinkExt::send`, so use `feed`, `send_all` or `forward`.
impl Sink<Bytes> for Channel {
    type Error = SendError<Bytes>;

    fn poll_ready(self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.get_mut().sink.poll_ready(context)
    }

    fn start_send(self: Pin<&mut Self>, payload: Bytes) -> Result<(), Self::Error> {
        let (Self { sink, writer, core, .. }, len) = (self.get_mut(), payload.len());
        sink.start_send(core.outbox(), (payload, len, writer.target), |payload| {
            let pushed = writer.push(Payload::Shared(payload), Wait::Never, &mut Followup::default());
            match pushed {
                Poll::Ready(pushed) => pushed.map(|()| None),
                Poll::Pending => {
                    core.outbox().with(|sender, call| sender.overdraw(&writer.name, payload, call)).map(Some)
                }
            }
        })
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Result<(), Self::Error>> {
        ready!(self.sink.poll_ready(context))?;
        let loss = self.core.outbox().loss_on(&self.writer.name);
        Poll::Ready(loss.map_or(Ok(()), |error| Err(self.core.unconfirmed(error, Some(self.target())))))
    }

    fn poll_close(mut self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.end(Ending::Finished).map_err(|error| self.core.unconfirmed(error, Some(self.target())))?;
        let confirmed = self.sink.waiter.poll_latest(context.waker(), |wait| self.attempt_flush(wait));
        confirmed.map_err(FlushError::into_unconfirmed)
    }
}

/// Items are taken as by a [`Channel`]'s sink, so none is lost. Each clone is a sink of its own: a full channel holds
/// up only the clones that have sent to it. `poll_flush` waits as `poll_ready` does, and like the client's own `flush`
/// it fails once any of its channels has lost messages.
///
/// `poll_close` waits as [`flush_async`](AsyncClient::flush_async) does, until the server has all that the client
/// had accepted at the first `poll_close` since this sink's last item. It leaves the client open for its other handles,
/// so end with [`close_async`](AsyncClient::close_async).
impl Sink<TaskMessage> for AsyncClient {
    type Error = SendError;

    fn poll_ready(self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.get_mut().1.poll_ready(context)
    }

    fn start_send(self: Pin<&mut Self>, message: TaskMessage) -> Result<(), Self::Error> {
        let (Self(core, sink), len, task) = (self.get_mut(), message.payload().len(), message.target());
        sink.start_send(core.outbox(), (message, len, task), |message| core.pairs.overdraw(message))
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Result<(), Self::Error>> {
        let Self(core, sink) = self.get_mut();
        ready!(sink.poll_ready(context))?;
        Poll::Ready(
            core.outbox().look(|sender| sender.failure()).map_or(Ok(()), |error| Err(core.unconfirmed(error, None))),
        )
    }

    fn poll_close(self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Result<(), Self::Error>> {
        let Self(core, sink) = self.get_mut();
        let marks = sink.closing.get_or_insert_with(|| core.outbox().with(|sender, call| sender.mark_all(call)));
        let waited = ready!(sink.waiter.poll_latest(context.waker(), |wait| core.outbox().poll_confirmed(marks, wait)));
        *sink = SinkState::default();
        let flushed = core.outbox().look(|sender| sender.conclude_flush(waited));
        Poll::Ready(flushed.map_err(FlushError::into_unconfirmed))
    }
}
