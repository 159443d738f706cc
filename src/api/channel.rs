//! The fast way to send.

use super::blocking::Deadline;
use super::client::Core;
use crate::error::{Error, FlushError, SendError};
use crate::id::TaskId;
use crate::reason::LostReason;
use crate::shared::{Overtaken, Payload, Writer};
use crate::wake::{PollWaiter, Wait, Wakes};
use crate::wire::Ending;
use bytes::Bytes;
use std::fmt;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

/// The ordered flow from one task to another, leased from an [`AsyncClient`](crate::AsyncClient).
///
/// It has one writer, so a small send is a copy and one atomic operation. `Ok` from a send means queued; the message
/// then leaves at once, or in a sustained stream after [a short time](crate::ClientConfig::gather). An error from a
/// send always means not sent.
///
/// Dropped without [`finish`](Self::finish), it delivers what it has queued and then ends as lost.
pub struct Channel {
    pub(super) writer: Writer,
    pub(super) core: Arc<Core>,
    is_leased: bool,
    pub(super) waiter: PollWaiter,
    #[cfg(feature = "futures")]
    pub(super) sink: super::sinks::SinkState,
}

impl Channel {
    pub(super) fn new(writer: Writer, core: Arc<Core>) -> Self {
        Self {
            writer,
            core,
            is_leased: true,
            waiter: PollWaiter::default(),
            #[cfg(feature = "futures")]
            sink: Default::default(),
        }
    }

    /// The sending task.
    pub fn source(&self) -> TaskId {
        self.writer.source
    }

    /// The receiving task.
    pub fn target(&self) -> TaskId {
        self.writer.target
    }

    /// Queues a copy of `payload`, and waits while there is no room.
    #[inline]
    pub fn send(&mut self, payload: &[u8]) -> Result<(), SendError<()>> {
        if self.writer.append(payload) { Ok(()) } else { self.send_slowly(payload, Deadline::Never) }
    }

    /// Queues a copy of `payload` if there is room now. Otherwise the error [`is_full`](SendError::is_full).
    #[inline]
    pub fn try_send(&mut self, payload: &[u8]) -> Result<(), SendError<()>> {
        if self.writer.append(payload) { Ok(()) } else { self.send_slowly(payload, Deadline::Now) }
    }

    /// Like [`send`](Self::send), for at most `timeout`.
    #[inline]
    pub fn send_timeout(&mut self, payload: &[u8], timeout: Duration) -> Result<(), SendError<()>> {
        if self.writer.append(payload) { Ok(()) } else { self.send_slowly(payload, Deadline::after(timeout)) }
    }

    /// Like [`send`](Self::send), but a payload of 16 KiB or more is not copied. It is kept, with whatever larger
    /// allocation it is a part of, until the server holds it. A local client hands it on to the consumer.
    pub fn send_bytes(&mut self, payload: Bytes) -> Result<(), SendError<Bytes>> {
        self.push(Payload::Shared(&payload), Deadline::Never).map_err(|error| self.writer.not_sent(error, payload))
    }

    /// Like [`send_bytes`](Self::send_bytes), if there is room now.
    pub fn try_send_bytes(&mut self, payload: Bytes) -> Result<(), SendError<Bytes>> {
        self.push(Payload::Shared(&payload), Deadline::Now).map_err(|error| self.writer.not_sent(error, payload))
    }

    /// Queues one message that consists of `parts` in a row, and waits while there is no room.
    ///
    /// A message of 16 KiB or more is written to the socket from the parts themselves, which are kept until the server
    /// holds it. Only parts below 256 bytes are copied, or all of them if that is their average. The consumer gets the
    /// message in one piece.
    ///
    /// ```
    /// use taskwire::{Bytes, Context, Delivery, TaskId};
    ///
    /// let server = Context::new()?.bind("127.0.0.1:0")?;
    /// let queue = server.register_queue(TaskId(2))?;
    /// let mut channel = server.local_client().channel(TaskId(1), TaskId(2))?;
    /// channel.send_parts(&[Bytes::from("header, "), Bytes::from("body")])?;
    ///
    /// let Delivery::Batch(batch) = queue.recv()? else { return Err("expected a batch".into()) };
    /// assert!(batch.iter().eq([b"header, body"]));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn send_parts(&mut self, parts: &[Bytes]) -> Result<(), SendError<()>> {
        self.push(Payload::Parts(parts), Deadline::Never).map_err(|error| self.writer.not_sent(error, ()))
    }

    /// Like [`send_parts`](Self::send_parts), if there is room now.
    pub fn try_send_parts(&mut self, parts: &[Bytes]) -> Result<(), SendError<()>> {
        self.push(Payload::Parts(parts), Deadline::Now).map_err(|error| self.writer.not_sent(error, ()))
    }

    /// Waits for room for a message of `len` bytes, and has `fill` write it straight into the send buffer.
    ///
    /// `fill` gets `len` zeroed bytes. It runs only once there is room, on this thread and under no lock, so it may take
    /// its time. If it panics, nothing is sent and the channel stays usable.
    ///
    /// The room counts against the client's budget while `fill` runs. A send that `fill` makes through the same client
    /// must therefore be a `try_` call: one that waits could be waiting for that very room.
    ///
    /// ```
    /// use taskwire::{Context, Delivery, TaskId};
    ///
    /// let server = Context::new()?.bind("127.0.0.1:0")?;
    /// let queue = server.register_queue(TaskId(2))?;
    /// let mut channel = server.local_client().channel(TaskId(1), TaskId(2))?;
    /// channel.send_with(4, |room| room[..2].copy_from_slice(&7_u16.to_le_bytes()))?;
    ///
    /// let Delivery::Batch(batch) = queue.recv()? else { return Err("expected a batch".into()) };
    /// assert!(batch.iter().eq([[7, 0, 0, 0]]));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn send_with(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> Result<(), SendError<()>> {
        let reserved = self.reserve(len, Deadline::Never);
        self.fill(reserved, len, fill)
    }

    /// Like [`send_with`](Self::send_with), if there is room now. Otherwise `fill` does not run.
    pub fn try_send_with(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> Result<(), SendError<()>> {
        let reserved = self.reserve(len, Deadline::Now);
        self.fill(reserved, len, fill)
    }

    /// Queues a [`Marker`](crate::Marker) behind the data sent so far.
    ///
    /// Markers have room of their own, so this does not wait for a channel that is full of data. It waits only while
    /// 16 KiB of markers, at 128 bytes each plus payload, are unacknowledged.
    pub fn send_marker(&mut self, payload: &[u8]) -> Result<(), SendError<()>> {
        self.push_marker(payload, Deadline::Never)
    }

    /// Like [`send_marker`](Self::send_marker), if there is room now.
    pub fn try_send_marker(&mut self, payload: &[u8]) -> Result<(), SendError<()>> {
        self.push_marker(payload, Deadline::Now)
    }

    /// Sends an [`Urgent`](crate::Urgent) marker, which passes all that the channel has queued on both sides. Returns
    /// what it has passed on this side. That is still delivered, after the marker.
    ///
    /// The payload has at most [`Marker::MAX_SIZE`](crate::Marker::MAX_SIZE) bytes. The call waits until the client has
    /// first reached its server, and while 16 KiB of urgent markers, at 128 bytes each plus payload, have not been
    /// taken by the consumer. With a server of the first release it fails with [`Error::Unsupported`].
    ///
    /// ```
    /// use taskwire::{Context, Delivery, TaskId};
    ///
    /// let server = Context::new()?.bind("127.0.0.1:0")?;
    /// let queue = server.register_queue(TaskId(2))?;
    /// let mut channel = server.local_client().channel(TaskId(1), TaskId(2))?;
    /// channel.send(b"record")?;
    /// let unsent = channel.send_urgent(b"barrier 7")?;
    ///
    /// let Delivery::Urgent(urgent) = queue.recv()? else { unreachable!() };
    /// assert!(urgent.overtaken().iter().chain(unsent.iter()).eq([b"record"]));
    /// assert!(matches!(queue.recv()?, Delivery::Batch(_)));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn send_urgent(&mut self, payload: &[u8]) -> Result<Overtaken, SendError<()>> {
        self.push_urgent(payload, Deadline::Never)
    }

    /// Like [`send_urgent`](Self::send_urgent), if it need not wait.
    pub fn try_send_urgent(&mut self, payload: &[u8]) -> Result<Overtaken, SendError<()>> {
        self.push_urgent(payload, Deadline::Now)
    }

    /// Queues [`Progress`](crate::Progress) in event time behind the data sent so far. It replaces an earlier one that
    /// is still queued and has no message or marker behind it.
    ///
    /// It never waits, so it serves async code too: the next message waits for the room that it takes.
    ///
    /// With a server of the first release it fails with [`Error::Unsupported`]. A call before the client has first
    /// reached its server cannot know that, and its progress is then dropped.
    pub fn send_progress(&mut self, time: u64) -> Result<(), SendError<()>> {
        self.writer.push_progress(time).map_err(|error| self.writer.not_sent(error, ()))
    }

    /// Waits up to `timeout` until the server holds all that this channel has accepted. A timeout discards nothing.
    pub fn flush(&mut self, timeout: Duration) -> Result<(), FlushError> {
        let mut marks = vec![self.core.outbox().with(|sender, _| sender.mark(&self.writer.name))];
        let waited = self
            .core
            .runtime
            .wait(Deadline::after(timeout), |wait| self.core.outbox().poll_confirmed(&mut marks, wait));
        waited.map_err(|error| self.flush_error(error))
    }

    /// Has what a sustained stream has gathered written now. It does not wait, and asks for no acknowledgement.
    ///
    /// Call it when the sender has nothing more for now and somebody waits for the last message. A thread that then
    /// blocks in one of this crate's calls need not: that does the same.
    pub fn write_now(&mut self) {
        self.core.outbox().with(|sender, _| sender.push_out());
    }

    /// Ends the channel cleanly, after its data, and frees the pair for a new channel, which delivers after this one.
    ///
    /// It does not wait: the client's `flush` or `close` tells whether the server holds the end. It fails if the
    /// channel is already lost or its client closed.
    pub fn finish(mut self) -> Result<(), Error> {
        self.end(Ending::Finished)
    }

    pub(super) fn end(&mut self, ending: Ending) -> Result<(), Error> {
        if !std::mem::take(&mut self.is_leased) {
            return Ok(());
        }
        self.core.pairs.end_lease(&self.writer, ending)
    }

    #[inline(never)]
    fn send_slowly(&mut self, payload: &[u8], deadline: Deadline) -> Result<(), SendError<()>> {
        self.push(Payload::Borrowed(payload), deadline).map_err(|error| self.writer.not_sent(error, ()))
    }

    fn push(&mut self, payload: Payload<'_>, deadline: Deadline) -> Result<(), Error> {
        self.core.wait_for_room(payload.len(), deadline, |wait| self.writer.push(payload, wait, &mut Wakes::default()))
    }

    #[inline]
    fn reserve(&mut self, len: usize, deadline: Deadline) -> Result<(), Error> {
        if self.writer.has_room_in_chunk(len) {
            return Ok(());
        }
        self.core.wait_for_room(len, deadline, |wait| self.writer.reserve(len, wait, &mut Wakes::default()))
    }

    #[inline]
    pub(super) fn fill(
        &mut self,
        reserved: Result<(), Error>,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<(), SendError<()>> {
        // A pooled buffer holds other connections' bytes.
        let zero_and_fill = |room: &mut [u8]| {
            room.fill(0);
            fill(room);
        };
        let filled = reserved.and_then(|()| self.writer.fill(len, zero_and_fill, &mut Wakes::default()));
        filled.map_err(|error| self.writer.not_sent(error, ()))
    }

    pub(super) fn attempt_flush(&self, wait: Wait<'_>) -> Poll<Result<(), FlushError>> {
        let mut marks = vec![self.core.outbox().with(|sender, _| sender.mark(&self.writer.name))];
        self.core.outbox().poll_confirmed(&mut marks, wait).map_err(|error| self.flush_error(error))
    }

    fn flush_error(&self, error: Error) -> FlushError {
        self.core.outbox().look(|sender| {
            FlushError::new(error, sender.shortfall(&self.writer.name)).at(sender.destination(Some(self.target())))
        })
    }

    fn push_marker(&mut self, payload: &[u8], deadline: Deadline) -> Result<(), SendError<()>> {
        let pushed = self.core.runtime.wait(deadline, |wait| self.writer.push_marker(payload, wait));
        pushed.map_err(|error| self.writer.not_sent(error, ()))
    }

    fn push_urgent(&mut self, payload: &[u8], deadline: Deadline) -> Result<Overtaken, SendError<()>> {
        let pushed = self.core.runtime.wait(deadline, |wait| self.writer.push_urgent(payload, wait));
        pushed.map_err(|error| self.writer.not_sent(error, ()))
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // If the channel is lost already, the client's `flush` and `close` report that.
        _ = self.end(Ending::Lost(LostReason::Abandoned));
    }
}

impl fmt::Debug for Channel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Channel")
            .field("source", &self.source())
            .field("target", &self.target())
            .finish_non_exhaustive()
    }
}
