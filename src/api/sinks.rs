//! `Sink` for the handles that queue.

use super::{AsyncClient, Channel};
use crate::error::{Error, SendError};
use crate::message::TaskMessage;
use crate::queue::outbound::{Flush, Outbox, Overdraft, Payload};
use crate::queue::{Waiter, Wakes};
use crate::wire::Ending;
use bytes::Bytes;
use futures_sink::Sink;
use std::pin::Pin;
use std::task::{self, Poll, ready};

/// What one handle's sink waits for. It never holds an item.
#[derive(Default)]
pub(super) struct SinkState {
    overdraft: Option<Overdraft>,
    closing: Option<Flush>,
}

/// A clone of a handle is a sink of its own.
impl Clone for SinkState {
    fn clone(&self) -> Self {
        Self::default()
    }
}

impl SinkState {
    fn poll_ready<T>(&mut self, outbox: &Outbox, context: &task::Context<'_>) -> Poll<Result<(), SendError<T>>> {
        let Some(overdraft) = &self.overdraft else { return Poll::Ready(Ok(())) };
        let repaid = ready!(overdraft.poll_repaid(outbox, Waiter::Task(context.waker())));
        self.overdraft = None;
        Poll::Ready(repaid.map_err(SendError::unconfirmed))
    }

    fn start_send<T>(
        &mut self,
        item: T,
        queue: impl FnOnce(&T) -> Result<Option<Overdraft>, Error>,
    ) -> Result<(), SendError<T>> {
        let queued = if self.overdraft.is_some() { Err(Error::Full) } else { queue(&item) };
        self.overdraft = queued.map_err(|error| SendError::not_sent(error, item))?;
        self.closing = None;
        Ok(())
    }
}

/// An item is queued as soon as the sink takes it, so dropping the sink, or any future on it, loses none. An item that
/// finds no room is queued all the same, and the sink then takes no other until the server holds that one.
///
/// - `poll_flush` is the same as `poll_ready`, since nothing needs a flush to be sent. To know that the server holds
///   the items, use [`Channel::flush_async`].
/// - `poll_close` [finishes](Channel::finish) the channel, and waits until the server holds all of it and its end.
///
/// Like [`Channel::try_send`], it does not wait to learn the server's size limit.
///
/// The inherent [`send`](Channel::send) hides `SinkExt`'s, so use `feed`, `send_all` or `forward`.
impl Sink<Bytes> for Channel {
    type Error = SendError<Bytes>;

    fn poll_ready(self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Result<(), Self::Error>> {
        let Self { sink, core, .. } = self.get_mut();
        sink.poll_ready(&core.outbox, context)
    }

    fn start_send(self: Pin<&mut Self>, payload: Bytes) -> Result<(), Self::Error> {
        let Self { sink, writer, .. } = self.get_mut();
        let mut wakes = Wakes::default();
        sink.start_send(payload, |payload| match writer.push(Payload::Shared(payload), Waiter::Nobody, &mut wakes) {
            Poll::Ready(pushed) => pushed.map(|()| None),
            Poll::Pending => writer.overdraw(payload, &mut wakes).map(Some),
        })
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.poll_ready(context)
    }

    fn poll_close(mut self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.end(Ending::Finished).map_err(SendError::unconfirmed)?;
        self.poll_confirmed(context).map_err(|failure| SendError::unconfirmed(failure.error().clone()))
    }
}

/// Items are taken as by a [`Channel`]'s sink, so none is lost, and `poll_flush` is the same as `poll_ready`. Each
/// clone is a sink of its own: a full channel holds up only the clones that have sent to it.
///
/// `poll_close` waits as [`flush_async`](AsyncClient::flush_async) does, until the server holds all that the client
/// had accepted at the first `poll_close` since this sink's last item. It leaves the client open for its other handles,
/// so end with [`close_async`](AsyncClient::close_async).
impl Sink<TaskMessage> for AsyncClient {
    type Error = SendError;

    fn poll_ready(self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Result<(), Self::Error>> {
        let Self(core, sink) = self.get_mut();
        sink.poll_ready(&core.outbox, context)
    }

    fn start_send(self: Pin<&mut Self>, message: TaskMessage) -> Result<(), Self::Error> {
        let Self(core, sink) = self.get_mut();
        sink.start_send(message, |message| core.outbox.overdraw(message))
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.poll_ready(context)
    }

    fn poll_close(self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Result<(), Self::Error>> {
        let Self(core, sink) = self.get_mut();
        let flush = sink.closing.get_or_insert_with(|| core.outbox.flush());
        let waited = ready!(flush.poll(&core.outbox, Waiter::Task(context.waker())));
        *sink = SinkState::default();
        Poll::Ready(
            core.outbox.conclude_flush(waited).map_err(|failure| SendError::unconfirmed(failure.error().clone())),
        )
    }
}
