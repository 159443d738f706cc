//! A client's handles, with attempts in place of calls that wait.
//!
//! An attempt that is pending has changed nothing, and raises its signal when another may go better.

use super::Signal;
use super::signal::waiter;
use crate::error::{Error, FlushError};
use crate::id::TaskId;
use crate::message::TaskMessage;
use crate::queue::Wakes;
use crate::queue::outbound::{Flush, Outbox, Payload, Writer};
use crate::reason::LostReason;
use crate::stats::Stats;
use crate::wire::Ending;
use bytes::Bytes;
use std::sync::Arc;
use std::task::Poll;

/// Stands for a [`crate::AsyncClient`]. Dropping it abandons its channels.
pub struct Client(Arc<Outbox>);

/// A wait until the server holds certain messages.
pub struct Confirmation {
    flush: Flush,
    outbox: Arc<Outbox>,
}

impl Confirmation {
    /// Ready once the server holds them, or never will.
    pub fn poll(&mut self, signal: Option<&Signal>) -> Poll<Result<(), Error>> {
        self.flush.poll(&self.outbox, waiter(signal))
    }
}

impl Client {
    pub(super) fn new(outbox: Arc<Outbox>) -> Self {
        Self(outbox)
    }

    /// See [`crate::AsyncClient::channel`].
    pub fn channel(&self, source: TaskId, target: TaskId) -> Result<Channel, Error> {
        Ok(Channel { writer: self.0.lease(source, target)?, outbox: self.0.clone(), is_leased: true })
    }

    /// Queues `message`.
    pub fn send(&self, message: &TaskMessage, signal: Option<&Signal>) -> Poll<Result<(), Error>> {
        self.0.push(message, None, waiter(signal))
    }

    /// Queues `message` as a [`crate::Client`] does.
    pub fn send_confirmed(&self, message: &TaskMessage, signal: Option<&Signal>) -> Poll<Result<Confirmation, Error>> {
        let mut flush = Flush::default();
        self.0
            .push(message, Some(&mut flush), waiter(signal))
            .map_ok(|()| Confirmation { flush, outbox: self.0.clone() })
    }

    /// The first half of [`crate::Outbound::flush`].
    pub fn begin_flush(&self) -> Confirmation {
        Confirmation { flush: self.0.flush(), outbox: self.0.clone() }
    }

    /// The second half. `waited` is how the wait ended.
    pub fn conclude_flush(&self, waited: Result<(), Error>) -> Result<(), FlushError> {
        self.0.conclude_flush(waited)
    }

    /// The first half of [`crate::IConnection::close`].
    pub fn begin_close(&self) {
        self.0.drain(&Ending::Finished);
    }

    /// What `close` waits for.
    pub fn poll_hung_up(&self, signal: Option<&Signal>) -> Poll<()> {
        self.0.poll_hung_up(waiter(signal))
    }

    /// The second half. `waited` is how the wait ended.
    pub fn conclude_close(&self, waited: Result<(), Error>) -> Result<(), FlushError> {
        self.0.conclude_close(waited)
    }

    /// See [`crate::IConnection::available`].
    pub fn available(&self, task: TaskId) -> bool {
        self.0.is_available(task)
    }

    /// See [`crate::IConnection::stats`].
    pub fn stats(&self) -> Stats {
        self.0.stats()
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.0.drain(&Ending::Lost(LostReason::Abandoned));
    }
}

/// Stands for a [`crate::Channel`].
pub struct Channel {
    writer: Writer,
    outbox: Arc<Outbox>,
    is_leased: bool,
}

impl Channel {
    /// Queues a copy of `payload`.
    pub fn send(&mut self, payload: &[u8], signal: Option<&Signal>) -> Poll<Result<(), Error>> {
        if self.writer.append(payload) { Poll::Ready(Ok(())) } else { self.push(Payload::Borrowed(payload), signal) }
    }

    /// Queues `payload`, and shares it if it is large.
    pub fn send_bytes(&mut self, payload: &Bytes, signal: Option<&Signal>) -> Poll<Result<(), Error>> {
        self.push(Payload::Shared(payload), signal)
    }

    fn push(&mut self, payload: Payload<'_>, signal: Option<&Signal>) -> Poll<Result<(), Error>> {
        self.writer.push(payload, waiter(signal), &mut Wakes::default())
    }

    /// Queues a marker.
    pub fn send_marker(&mut self, payload: &[u8], signal: Option<&Signal>) -> Poll<Result<(), Error>> {
        self.writer.push_marker(payload, waiter(signal))
    }

    /// The first half of [`crate::Channel::flush`].
    pub fn begin_flush(&self) -> Confirmation {
        Confirmation { flush: Flush::of(self.writer.expedite(&mut Wakes::default())), outbox: self.outbox.clone() }
    }

    /// What that fails with if its wait ends in `error`.
    pub fn flush_error(&self, error: Error) -> FlushError {
        FlushError::new(error, self.writer.shortfall())
    }

    /// See [`crate::Channel::finish`].
    pub fn finish(mut self) -> Result<(), Error> {
        self.is_leased = false;
        self.outbox.end_lease(&mut self.writer, Ending::Finished)
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        if self.is_leased {
            _ = self.outbox.end_lease(&mut self.writer, Ending::Lost(LostReason::Abandoned));
        }
    }
}
