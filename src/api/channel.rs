//! The fast way to send.

use super::blocking::Deadline;
use super::core::Core;
use crate::error::{Error, FlushError, SendError};
use crate::id::TaskId;
use crate::reason::LostReason;
use crate::shared::{Followup, Overtaken, Payload, Writer};
use crate::wake::{PollWaiter, Wait};
use crate::wire::Ending;
use bytes::Bytes;
use std::fmt;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

/// The sending end of an ordered stream of messages from one task to another. This is the fastest way to send.
///
/// [`AsyncClient::channel`](crate::AsyncClient::channel) makes one. `Ok` from a send means that the message is queued,
/// and an error always means that it was not sent. A queued message leaves at once, or after
/// [a short time](crate::ClientConfig::gather) if it is part of a steady stream. A small send costs one copy and one
/// atomic operation.
///
/// End a channel with [`finish`](Self::finish). If it is only dropped, its queued messages are still delivered, but the
/// consumer then gets [`Lost`](crate::Lost) instead of [`End`](crate::End).
///
/// ```
/// use std::time::Duration;
/// use taskwire::{Context, Delivery, IConnection, TaskId};
///
/// let context = Context::new()?;
/// let server = context.bind("127.0.0.1:0")?;
/// let queue = server.register_queue(TaskId(7))?;
///
/// let client = context.connect_async(server.local_addr())?;
/// let mut channel = client.channel(TaskId(1), TaskId(7))?;
/// for number in 1..=100_u8 {
///     channel.send(&[number])?;
/// }
/// channel.finish()?;
/// client.close(Duration::from_secs(30))?;
///
/// let mut numbers = Vec::new();
/// loop {
///     match queue.recv()? {
///         Delivery::Batch(batch) => numbers.extend(batch.iter().map(|payload| payload[0])),
///         Delivery::End(_) => break,
///         Delivery::Lost(lost) => return Err(lost.reason().clone().into()),
///         _ => {}
///     }
/// }
/// assert!(numbers.into_iter().eq(1..=100));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Channel {
    pub(super) writer: Writer,
    pub(super) core: Arc<Core>,
    is_leased: bool,
    pub(super) waiter: PollWaiter,
    #[cfg(feature = "futures")]
    pub(super) sink: super::sink_state::SinkState,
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

    /// Queues a copy of `payload`. It waits while the channel's buffer has no room, which is how a slow consumer slows
    /// its sender.
    #[inline]
    pub fn send(&mut self, payload: &[u8]) -> Result<(), SendError<()>> {
        if self.writer.append(payload) { Ok(()) } else { self.send_slowly(payload, Deadline::Never) }
    }

    /// Queues a copy of `payload` if there is room now. Otherwise it fails, and the error's
    /// [`is_full`](SendError::is_full) is true.
    #[inline]
    pub fn try_send(&mut self, payload: &[u8]) -> Result<(), SendError<()>> {
        if self.writer.append(payload) { Ok(()) } else { self.send_slowly(payload, Deadline::Now) }
    }

    /// Like [`send`](Self::send), for at most `timeout`.
    #[inline]
    pub fn send_timeout(&mut self, payload: &[u8], timeout: Duration) -> Result<(), SendError<()>> {
        if self.writer.append(payload) { Ok(()) } else { self.send_slowly(payload, Deadline::after(timeout)) }
    }

    /// Like [`send`](Self::send), but a payload of 16 KiB or more is not copied.
    ///
    /// The client keeps such a payload until the server has it, and so keeps alive any larger allocation that it is a
    /// slice of. A local client passes it on to the consumer.
    pub fn send_bytes(&mut self, payload: Bytes) -> Result<(), SendError<Bytes>> {
        self.push(Payload::Shared(&payload), Deadline::Never).map_err(|error| self.writer.not_sent(error, payload))
    }

    /// Like [`send_bytes`](Self::send_bytes), if there is room now.
    pub fn try_send_bytes(&mut self, payload: Bytes) -> Result<(), SendError<Bytes>> {
        self.push(Payload::Shared(&payload), Deadline::Now).map_err(|error| self.writer.not_sent(error, payload))
    }

    /// Queues one message that consists of `parts`, one after another, and waits while there is no room. The consumer
    /// gets the message in one piece.
    ///
    /// A message of 16 KiB or more is written to the socket straight from its parts, which are kept until the server
    /// has it. Of such a message only the parts below 256 bytes are copied, unless the average part is that small, in
    /// which case all are.
    ///
    /// ```
    /// use taskwire::{Bytes, Delivery};
    /// # let server = taskwire::Context::new()?.bind("127.0.0.1:0")?;
    /// # let queue = server.register_queue(taskwire::TaskId(7))?;
    /// # let mut channel = server.local_client().channel(taskwire::TaskId(1), taskwire::TaskId(7))?;
    ///
    /// channel.send_parts(&[Bytes::from("header, "), Bytes::from("body")])?;
    ///
    /// match queue.recv()? {
    ///     Delivery::Batch(batch) => assert!(batch.iter().eq([b"header, body"])),
    ///     other => return Err(format!("expected a batch, got {other:?}").into()),
    /// }
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn send_parts(&mut self, parts: &[Bytes]) -> Result<(), SendError<()>> {
        self.push(Payload::Parts(parts), Deadline::Never).map_err(|error| self.writer.not_sent(error, ()))
    }

    /// Like [`send_parts`](Self::send_parts), if there is room now.
    pub fn try_send_parts(&mut self, parts: &[Bytes]) -> Result<(), SendError<()>> {
        self.push(Payload::Parts(parts), Deadline::Now).map_err(|error| self.writer.not_sent(error, ()))
    }

    /// Waits for room for a message of `len` bytes, and lets `fill` write it straight into the send buffer, which saves
    /// a copy.
    ///
    /// `fill` gets `len` zeroed bytes. It runs only once there is room, on this thread and under no lock, so it may take
    /// its time. If it panics, nothing is sent and the channel stays usable.
    ///
    /// The room counts against the client's budget while `fill` runs. A send that `fill` makes through the same client
    /// must therefore be a `try_` call: one that waits could be waiting for that very room.
    ///
    /// ```
    /// use taskwire::Delivery;
    /// # let server = taskwire::Context::new()?.bind("127.0.0.1:0")?;
    /// # let queue = server.register_queue(taskwire::TaskId(7))?;
    /// # let mut channel = server.local_client().channel(taskwire::TaskId(1), taskwire::TaskId(7))?;
    ///
    /// channel.send_with(4, |buffer| buffer[..2].copy_from_slice(&7_u16.to_le_bytes()))?;
    ///
    /// match queue.recv()? {
    ///     Delivery::Batch(batch) => assert!(batch.iter().eq([[7, 0, 0, 0]])),
    ///     other => return Err(format!("expected a batch, got {other:?}").into()),
    /// }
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

    /// Queues a [`Marker`](crate::Marker), such as a checkpoint barrier, behind the data sent so far.
    ///
    /// The payload has at most [`Marker::MAX_SIZE`](crate::Marker::MAX_SIZE) bytes. Markers have a buffer of their own,
    /// so this does not wait when the channel is full of data. It waits only while 16 KiB of markers have not been
    /// acknowledged, where each marker counts as its payload plus 128 bytes.
    ///
    /// ```
    /// use taskwire::Delivery;
    /// # let server = taskwire::Context::new()?.bind("127.0.0.1:0")?;
    /// # let queue = server.register_queue(taskwire::TaskId(7))?;
    /// # let mut channel = server.local_client().channel(taskwire::TaskId(1), taskwire::TaskId(7))?;
    ///
    /// channel.send(b"record")?;
    /// channel.send_marker(b"barrier 7")?;
    ///
    /// assert!(matches!(queue.recv()?, Delivery::Batch(_)));
    /// assert!(matches!(queue.recv()?, Delivery::Marker(marker) if marker.payload() == b"barrier 7"));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn send_marker(&mut self, payload: &[u8]) -> Result<(), SendError<()>> {
        self.push_marker(payload, Deadline::Never)
    }

    /// Like [`send_marker`](Self::send_marker), if there is room now.
    pub fn try_send_marker(&mut self, payload: &[u8]) -> Result<(), SendError<()>> {
        self.push_marker(payload, Deadline::Now)
    }

    /// Sends an [`Urgent`](crate::Urgent) marker, which overtakes everything that the channel has queued on the client
    /// and on the server. This is the barrier of an unaligned checkpoint.
    ///
    /// It returns the messages that the marker overtook on the client, for the engine to store with its snapshot. They
    /// are still delivered, after the marker.
    ///
    /// The payload has at most [`Marker::MAX_SIZE`](crate::Marker::MAX_SIZE) bytes. The call waits while the consumer has
    /// not taken 16 KiB of earlier urgent markers, where each counts as its payload plus 128 bytes.
    ///
    /// ```
    /// use taskwire::Delivery;
    /// # let server = taskwire::Context::new()?.bind("127.0.0.1:0")?;
    /// # let queue = server.register_queue(taskwire::TaskId(7))?;
    /// # let mut channel = server.local_client().channel(taskwire::TaskId(1), taskwire::TaskId(7))?;
    ///
    /// channel.send(b"record")?;
    /// let unsent = channel.send_urgent(b"barrier 7")?;
    ///
    /// // The marker arrives first. It has overtaken the record on one side or the other.
    /// match queue.recv()? {
    ///     Delivery::Urgent(urgent) => assert!(urgent.overtaken().iter().chain(unsent.iter()).eq([b"record"])),
    ///     other => return Err(format!("expected an urgent marker, got {other:?}").into()),
    /// }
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

    /// Tells the consumer how far this channel has come in event time, which many engines call a watermark. It arrives
    /// as [`Progress`](crate::Progress), behind the data sent so far.
    ///
    /// It replaces an earlier progress that is still queued with no message or marker behind it. It never waits, so
    /// async code can call it too. The next message may have to wait for the room that it takes.
    ///
    /// ```
    /// use taskwire::Delivery;
    /// # let server = taskwire::Context::new()?.bind("127.0.0.1:0")?;
    /// # let queue = server.register_queue(taskwire::TaskId(7))?;
    /// # let mut channel = server.local_client().channel(taskwire::TaskId(1), taskwire::TaskId(7))?;
    ///
    /// channel.send(b"an event at 1000 ms")?;
    /// channel.send_progress(1000)?;
    ///
    /// assert!(matches!(queue.recv()?, Delivery::Batch(_)));
    /// assert!(matches!(queue.recv()?, Delivery::Progress(progress) if progress.time() == 1000));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn send_progress(&mut self, time: u64) -> Result<(), SendError<()>> {
        self.writer.push_progress(time).map_err(|error| self.writer.not_sent(error, ()))
    }

    /// Waits up to `timeout` until the server has everything that was sent on this channel. After a timeout the
    /// messages stay queued.
    pub fn flush(&mut self, timeout: Duration) -> Result<(), FlushError> {
        let mut marks = vec![self.core.outbox().with(|sender, call| sender.mark(&self.writer.name, call))];
        let waited = self.core.wait_for(self.is_target(), Deadline::after(timeout), |wait| {
            self.core.outbox().poll_confirmed(&mut marks, wait)
        });
        waited.map_err(|error| self.flush_error(error))
    }

    /// Writes out the messages that a steady stream is [gathering](crate::ClientConfig::gather) into a batch. It does
    /// not wait, and asks for no acknowledgement.
    ///
    /// Call it when the sender has nothing more for now and the last message should not be delayed. A thread that goes
    /// on to block in one of this crate's calls does not need it, because blocking has the same effect.
    pub fn write_now(&mut self) {
        self.core.outbox().with(|sender, call| sender.push_out(call));
    }

    /// Ends the channel cleanly, so that the consumer gets [`End`](crate::End) after its data. A new channel between
    /// the same two tasks can then be opened, and delivers after this one.
    ///
    /// It does not wait. To know that the server has the end, call the client's `flush` or `close`. It fails if the
    /// channel is already lost or its client is closed.
    pub fn finish(mut self) -> Result<(), Error> {
        self.end(Ending::Finished)
    }

    /// What it has accepted and not yet sent.
    pub(crate) fn queued_bytes(&self) -> u64 {
        self.core.outbox().look(|sender| sender.queued_bytes(&self.writer.name, self.core.runtime.clock.now()))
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

    pub(super) fn is_target(&self) -> impl Fn(TaskId) -> bool + use<> {
        let target = self.writer.target;
        move |task| task == target
    }

    fn push(&mut self, payload: Payload<'_>, deadline: Deadline) -> Result<(), Error> {
        self.core.wait_for_room(payload.len(), self.is_target(), deadline, |wait| {
            self.writer.push(payload, wait, &mut Followup::default())
        })
    }

    #[inline]
    fn reserve(&mut self, len: usize, deadline: Deadline) -> Result<(), Error> {
        if self.writer.has_room_in_chunk(len) {
            return Ok(());
        }
        self.core.wait_for_room(len, self.is_target(), deadline, |wait| {
            self.writer.reserve(len, wait, &mut Followup::default())
        })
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
        let filled = reserved.and_then(|()| self.writer.fill(len, zero_and_fill, &mut Followup::default()));
        filled.map_err(|error| self.writer.not_sent(error, ()))
    }

    pub(super) fn attempt_flush(&self, wait: Wait<'_>) -> Poll<Result<(), FlushError>> {
        let mut marks = vec![self.core.outbox().with(|sender, call| sender.mark(&self.writer.name, call))];
        self.core.outbox().poll_confirmed(&mut marks, wait).map_err(|error| self.flush_error(error))
    }

    fn flush_error(&self, error: Error) -> FlushError {
        self.core.outbox().look(|sender| {
            FlushError::new(error, sender.shortfall(&self.writer.name)).at(sender.destination(Some(self.target())))
        })
    }

    fn push_marker(&mut self, payload: &[u8], deadline: Deadline) -> Result<(), SendError<()>> {
        let pushed = self.core.wait_for(self.is_target(), deadline, |wait| self.writer.push_marker(payload, wait));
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
