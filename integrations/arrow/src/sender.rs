//! Sends record batches on one channel.

use crate::decoder::Decoder;
use crate::encoder::{Encoder, Kind, Plan, Step};
use crate::error::SendError;
use crate::ipc::message::Message;
use arrow_array::RecordBatch;
use std::fmt;
use std::future::poll_fn;
use std::pin::pin;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;
use taskwire::{Bytes, Channel, Error, Overtaken, TaskId};

/// No link has a lower `max_message_size`.
const SMALLEST_LIMIT: usize = 64 * 1024;
/// No link has one as high.
const ABOVE_ANY_LIMIT: usize = i32::MAX as usize;

/// Sends record batches on a [`Channel`], with their schema and dictionaries whenever those change.
///
/// A batch above the link's `max_message_size` or a limit of the receiver's [`Decoder`] is split by rows, and arrives as
/// several. A batch is *accepted* when the channel takes its first rows. Until then a failed or cancelled send sends
/// none of them. Afterwards the rest waits in the sender's [`Backlog`], which every later call sends first.
///
/// The first batch that needs a message above 64 KiB waits until the server holds the schema, since only then is the
/// server's limit known.
///
/// Dropped without [`finish`](Self::finish), it ends as lost, as a channel does.
///
/// ```
/// # use taskwire_arrow::{arrow_array, arrow_schema};
/// use arrow_array::record_batch;
/// use taskwire::{Context, TaskId};
/// use taskwire_arrow::BatchSender;
///
/// let server = Context::new()?.bind("127.0.0.1:0")?;
/// let _queue = server.register_queue(TaskId(7))?;
///
/// let mut output = BatchSender::new(server.local_client().channel(TaskId(1), TaskId(7))?);
/// output.send(&record_batch!(("price", Int64, [3, 4]))?)?;
/// output.send_progress(1_700_000_000)?;
/// output.send_marker(b"barrier 1")?;
/// output.finish()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct BatchSender {
    channel: Channel,
    encoder: Encoder,
    limit: Option<usize>,
    backlog: Plan,
    /// It goes behind the backlog.
    progress: Option<u64>,
}

/// Whether a sender has accepted rows that its channel has had no room for yet. It has at most one batch's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use = "rows that are waiting move only during a call, such as `try_drain`"]
pub enum Backlog {
    /// The channel has everything, and sends it with no further call.
    Empty,
    /// Rows are waiting for the next send, drain, flush or finish.
    Waiting,
}

/// What a call does when there is no room.
#[derive(Clone, Copy)]
pub enum Wait<'a> {
    Block,
    Never,
    Wake(&'a Waker),
}

/// The result of an attempt that was not allowed to wait, or that has waited.
pub fn or_full<T>(attempt: Poll<Result<T, SendError>>) -> Result<T, SendError> {
    match attempt {
        Poll::Ready(result) => result,
        Poll::Pending => Err(SendError::Full),
    }
}

pub fn backlog_after(drain: Poll<Result<(), SendError>>) -> Result<Backlog, SendError> {
    Ok(if drain?.is_ready() { Backlog::Empty } else { Backlog::Waiting })
}

impl BatchSender {
    /// Takes over a channel. It sends nothing until the first batch.
    pub fn new(channel: Channel) -> Self {
        Self { channel, encoder: Encoder::default(), limit: None, backlog: Plan::new(), progress: None }
    }

    /// Keeps within the limits of `decoder`, in place of the default ones. Call it before the first batch.
    #[must_use]
    pub fn limits_of(mut self, decoder: &Decoder) -> Self {
        self.encoder.limits = decoder.settings.limits;
        self
    }

    /// The sending task.
    pub fn source(&self) -> TaskId {
        self.channel.source()
    }

    /// The receiving task.
    pub fn target(&self) -> TaskId {
        self.channel.target()
    }

    /// Queues `batch`, and waits while there is no room. Its buffers are kept alive until the server holds them.
    pub fn send(&mut self, batch: &RecordBatch) -> Result<(), SendError> {
        or_full(self.offer(batch, &mut None, Wait::Block))?;
        self.drain()
    }

    /// Accepts `batch` if there is room now, or fails with [`SendError::Full`]. Only a batch that had to be split can
    /// leave a backlog.
    pub fn try_send(&mut self, batch: &RecordBatch) -> Result<Backlog, SendError> {
        or_full(self.offer(batch, &mut None, Wait::Never))?;
        self.try_drain()
    }

    /// Like [`send`](Self::send), on any executor.
    ///
    /// # Cancellation
    ///
    /// Dropping the future sends no row, unless the batch was split and has been accepted. The
    /// [`backlog`](Self::backlog) then has the rest. To tell the two apart, start with an empty backlog.
    pub async fn send_async(&mut self, batch: &RecordBatch) -> Result<(), SendError> {
        let mut plan = None;
        poll_fn(|context| self.offer(batch, &mut plan, Wait::Wake(context.waker()))).await?;
        self.drain_async().await
    }

    /// Whether accepted rows are waiting for room in the channel.
    pub fn backlog(&self) -> Backlog {
        if self.backlog.is_empty() { Backlog::Empty } else { Backlog::Waiting }
    }

    /// Waits until the channel has taken the backlog.
    pub fn drain(&mut self) -> Result<(), SendError> {
        or_full(self.push_backlog(Wait::Block))
    }

    /// Gives the channel as much of the backlog as it has room for now.
    pub fn try_drain(&mut self) -> Result<Backlog, SendError> {
        backlog_after(self.push_backlog(Wait::Never))
    }

    /// Like [`drain`](Self::drain), on any executor. Cancelling it loses nothing.
    pub async fn drain_async(&mut self) -> Result<(), SendError> {
        poll_fn(|context| self.push_backlog(Wait::Wake(context.waker()))).await
    }

    /// Queues a marker behind the rows accepted so far, as [`Channel::send_marker`] does.
    pub fn send_marker(&mut self, payload: &[u8]) -> Result<(), SendError> {
        self.drain()?;
        self.channel.send_marker(payload).map_err(SendError::Channel)
    }

    /// Like [`send_marker`](Self::send_marker), if there is room now for it and for the backlog.
    pub fn try_send_marker(&mut self, payload: &[u8]) -> Result<(), SendError> {
        or_full(self.push_backlog(Wait::Never))?;
        or_full(attempt(self.channel.try_send_marker(payload)))
    }

    /// Like [`send_marker`](Self::send_marker), on any executor. Dropping the future sends no marker.
    pub async fn send_marker_async(&mut self, payload: &[u8]) -> Result<(), SendError> {
        self.drain_async().await?;
        self.channel.send_marker_async(payload).await.map_err(SendError::Channel)
    }

    /// Sends an urgent marker, as [`Channel::send_urgent`] does. It passes the backlog too.
    pub fn send_urgent(&mut self, payload: &[u8]) -> Result<Unsent, SendError> {
        let overtaken = self.channel.send_urgent(payload).map_err(SendError::Channel)?;
        Ok(self.unsent(overtaken))
    }

    /// Like [`send_urgent`](Self::send_urgent), if it need not wait.
    pub fn try_send_urgent(&mut self, payload: &[u8]) -> Result<Unsent, SendError> {
        let overtaken = or_full(attempt(self.channel.try_send_urgent(payload)))?;
        Ok(self.unsent(overtaken))
    }

    /// Like [`send_urgent`](Self::send_urgent), on any executor. Dropping the future sends nothing.
    pub async fn send_urgent_async(&mut self, payload: &[u8]) -> Result<Unsent, SendError> {
        let overtaken = self.channel.send_urgent_async(payload).await.map_err(SendError::Channel)?;
        Ok(self.unsent(overtaken))
    }

    /// Queues progress behind the rows accepted so far, as [`Channel::send_progress`] does. It never waits.
    pub fn send_progress(&mut self, time: u64) -> Result<(), SendError> {
        self.progress = Some(time);
        self.try_drain().map(drop)
    }

    /// Has what a sustained stream has gathered written now, as [`Channel::write_now`] does.
    pub fn write_now(&mut self) {
        self.channel.write_now();
    }

    /// [Drains](Self::drain) the backlog, and then waits up to `timeout` until the server holds everything.
    pub fn flush(&mut self, timeout: Duration) -> Result<(), SendError> {
        self.drain()?;
        Ok(self.channel.flush(timeout)?)
    }

    /// Like [`flush`](Self::flush), on any executor and with no timeout. Cancelling it loses nothing.
    pub async fn flush_async(&mut self) -> Result<(), SendError> {
        self.drain_async().await?;
        Ok(self.channel.flush_async().await?)
    }

    /// Ends the channel cleanly, as [`Channel::finish`] does. It waits only if there is a backlog.
    pub fn finish(mut self) -> Result<(), SendError> {
        self.drain()?;
        self.channel.finish().map_err(SendError::Finish)
    }

    /// Like [`finish`](Self::finish), on any executor. Dropping the future ends the channel as lost.
    pub async fn finish_async(mut self) -> Result<(), SendError> {
        self.drain_async().await?;
        self.finish()
    }

    /// Discards the backlog and the queued rows, and ends the channel as lost, as [`Channel::abort`] does. The client's
    /// `flush` and `close` can still succeed.
    pub fn abort(self) {
        self.channel.abort();
    }

    /// Waits up to `timeout` for the consumer or its server to go, as [`Channel::wait_closed`] does.
    pub fn wait_closed(&self, timeout: Duration) -> Result<(), Error> {
        self.channel.wait_closed(timeout)
    }

    /// Like [`wait_closed`](Self::wait_closed), on any executor and with no timeout. The future does not borrow the
    /// sender, so it can wait beside a send.
    pub fn wait_closed_async(&self) -> impl Future<Output = Result<(), Error>> + Send + use<> {
        self.channel.wait_closed_async()
    }

    fn unsent(&self, overtaken: Overtaken) -> Unsent {
        Unsent { overtaken, backlog: self.backlog.iter().map(|step| step.message.to_bytes()).collect() }
    }

    /// Ready once `batch` is accepted. `plan` is kept between the attempts for one batch.
    fn offer(&mut self, batch: &RecordBatch, plan: &mut Option<Plan>, wait: Wait<'_>) -> Poll<Result<(), SendError>> {
        let plan = match plan {
            Some(plan) => plan,
            None => plan.insert(ready!(self.plan(batch, wait))?),
        };
        while let Some(step) = plan.front() {
            let has_rows = matches!(step.kind, Kind::Rows);
            ready!(push_first(&mut self.channel, &mut self.encoder, plan, wait))?;
            if has_rows {
                break;
            }
        }
        self.accept(std::mem::take(plan));
        Poll::Ready(Ok(()))
    }

    /// Ready once the backlog is empty and the channel is known to take every message of the plan.
    pub(crate) fn plan(&mut self, batch: &RecordBatch, wait: Wait<'_>) -> Poll<Result<Plan, SendError>> {
        ready!(self.push_backlog(wait))?;
        if self.limit.is_none() {
            let mut plan = self.encoder.plan(batch, usize::MAX)?;
            if plan.iter().all(|step| step.message.size() <= SMALLEST_LIMIT) {
                return Poll::Ready(Ok(plan));
            }
            // A channel has the server's limit by the time that anything is confirmed.
            if let Some(Step { kind: Kind::Schema(_), .. }) = plan.front() {
                ready!(push_first(&mut self.channel, &mut self.encoder, &mut plan, wait)).map_err(about_schema)?;
            }
            ready!(self.confirm(wait))?;
            self.limit = self.ask_for_limit()?;
        }
        Poll::Ready(self.encoder.plan(batch, self.limit.unwrap_or(SMALLEST_LIMIT)))
    }

    /// `plan` is the latest that [`plan`](Self::plan) gave, or the rest of it.
    pub(crate) fn accept(&mut self, plan: Plan) {
        self.backlog = plan;
    }

    pub(crate) fn push_backlog(&mut self, wait: Wait<'_>) -> Poll<Result<(), SendError>> {
        while !self.backlog.is_empty() {
            ready!(push_first(&mut self.channel, &mut self.encoder, &mut self.backlog, wait))?;
        }
        Poll::Ready(
            self.progress.take().map_or(Ok(()), |time| self.channel.send_progress(time).map_err(SendError::Channel)),
        )
    }

    fn confirm(&mut self, wait: Wait<'_>) -> Poll<Result<(), SendError>> {
        match wait {
            Wait::Block => Poll::Ready(self.channel.flush(Duration::MAX)),
            Wait::Never => pin!(self.channel.flush_async()).poll(&mut Context::from_waker(Waker::noop())),
            Wait::Wake(waker) => self.channel.poll_confirmed(&mut Context::from_waker(waker)),
        }
        .map_err(SendError::Flush)
    }

    /// A channel names its limit when it refuses a message.
    fn ask_for_limit(&mut self) -> Result<Option<usize>, SendError> {
        let Err(refusal) = self.channel.try_send_with(ABOVE_ANY_LIMIT, |_| {}) else { return Ok(None) };
        match *refusal.error() {
            Error::TooLarge { limit, .. } => Ok(Some(limit)),
            _ => Err(SendError::Channel(refusal)),
        }
    }
}

impl fmt::Debug for BatchSender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BatchSender")
            .field("channel", &self.channel)
            .field("backlog", &self.backlog())
            .finish_non_exhaustive()
    }
}

fn push_first(
    channel: &mut Channel,
    encoder: &mut Encoder,
    plan: &mut Plan,
    wait: Wait<'_>,
) -> Poll<Result<(), SendError>> {
    if let Some(step) = plan.front() {
        ready!(push(channel, &step.message, wait))?;
    }
    plan.pop_front().into_iter().for_each(|step| encoder.record(step));
    Poll::Ready(Ok(()))
}

fn push(channel: &mut Channel, message: &Message, wait: Wait<'_>) -> Poll<Result<(), SendError>> {
    let (size, fill) = (message.size(), |room: &mut [u8]| message.copy_to(room));
    attempt(match (wait, message.is_small()) {
        (Wait::Block, true) => channel.send_with(size, fill),
        (Wait::Never, true) => channel.try_send_with(size, fill),
        (Wait::Wake(waker), true) => ready!(channel.poll_send_with(&mut Context::from_waker(waker), size, fill)),
        (Wait::Block, false) => channel.send_parts(&message.parts()),
        (Wait::Never, false) => channel.try_send_parts(&message.parts()),
        (Wait::Wake(waker), false) => {
            ready!(channel.poll_send_parts(&mut Context::from_waker(waker), &message.parts()))
        }
    })
}

fn attempt<T>(result: Result<T, taskwire::SendError<()>>) -> Poll<Result<T, SendError>> {
    match result {
        Err(error) if error.is_full() => Poll::Pending,
        result => Poll::Ready(result.map_err(SendError::Channel)),
    }
}

fn about_schema(error: SendError) -> SendError {
    match &error {
        SendError::Channel(refusal) => match *refusal.error() {
            Error::TooLarge { size, limit, .. } => SendError::SchemaTooLarge { size, limit },
            _ => error,
        },
        _ => error,
    }
}

/// The messages that an urgent marker has passed before they left. They are still delivered afterwards.
///
/// An unaligned checkpoint stores them. To restore it, send them on the new [`Channel`] before giving that to a
/// [`BatchSender`]. The receiver reads them with the state that it [saved](crate::Decoder::save).
#[derive(Clone, Debug)]
pub struct Unsent {
    overtaken: Overtaken,
    backlog: Vec<Bytes>,
}

impl Unsent {
    /// The payloads, in the order sent.
    pub fn iter(&self) -> impl Iterator<Item = &[u8]> + Clone {
        self.overtaken.iter().chain(self.backlog.iter().map(|payload| &payload[..]))
    }

    /// Only those that the channel had taken, for [`Barrier::cut`](taskwire::checkpoint::Barrier::cut). The backlog
    /// lies behind every marker, so a cut leaves it out anyway.
    pub fn into_overtaken(self) -> Overtaken {
        self.overtaken
    }
}
