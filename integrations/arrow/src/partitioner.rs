//! Spreads rows over several channels by a hash of their keys.

use crate::arrays::{conform, select, with_columns};
use crate::encoder::Plan;
use crate::error::SendError;
use crate::hash;
use crate::sender::{Backlog, BatchSender, Wait, backlog_after, or_full};
use arrow_array::{RecordBatch, UInt64Array};
use arrow_schema::ArrowError;
use std::future::poll_fn;
use std::task::{Poll, ready};

/// Divides `batch` into `count` batches, so that rows with equal values in the columns `keys` land in the same one.
///
/// Rows keep their order. A key goes to the same partition in every process and in every release of this crate. That
/// holds for text in any of its encodings, for a dictionary or runs and their plain values, and for both zeros and all
/// NaNs. Otherwise the key columns must have the same types. The hash has no secret, so chosen keys can skew it.
pub fn partition(batch: &RecordBatch, keys: &[usize], count: usize) -> Result<Vec<RecordBatch>, ArrowError> {
    Ok(divide(batch, keys, count)?.into_iter().map(|part| part.batch).collect())
}

struct Part {
    batch: RecordBatch,
    /// Each row's index in the whole batch.
    rows: UInt64Array,
    plan: Option<Plan>,
}

fn divide(batch: &RecordBatch, keys: &[usize], count: usize) -> Result<Vec<Part>, ArrowError> {
    if count == 0 || keys.is_empty() {
        return Err(ArrowError::InvalidArgumentError("partitioning needs at least one output and one key".into()));
    }
    if let Some(key) = keys.iter().find(|&&key| key >= batch.num_columns()) {
        let columns = batch.num_columns();
        return Err(ArrowError::InvalidArgumentError(format!("the key is column {key}, but the batch has {columns}")));
    }
    let batch = &*conform::batch(batch)?;
    let mut rows = vec![Vec::new(); count];
    for (row, hash) in hash::rows(keys.iter().map(|&key| batch.column(key)), batch.num_rows())?.into_iter().enumerate()
    {
        rows[((u128::from(hash) * count as u128) >> 64) as usize].push(row as u64);
    }
    let part = |rows: UInt64Array| {
        let columns = match rows.len() == batch.num_rows() {
            true => batch.columns().to_vec(),
            false => batch.columns().iter().map(|column| select::rows(column, &rows)).collect::<Result<_, _>>()?,
        };
        Ok(Part { batch: with_columns(batch, columns, rows.len())?, rows, plan: None })
    };
    rows.into_iter().map(UInt64Array::from).map(part).collect()
}

/// Sends each row on one of several channels, as [`partition`] picks it. A channel with no row of a batch gets nothing.
///
/// A batch is accepted whole or not at all, once no output has a backlog. The parts that find no room then wait in
/// their senders' [`Backlog`]s. So a stalled output holds up the next batch, but not the parts of this one that have
/// room.
///
/// ```
/// # use taskwire_arrow::{arrow_array, arrow_schema};
/// use arrow_array::record_batch;
/// use taskwire::{Context, TaskId};
/// use taskwire_arrow::{BatchSender, Partitioner};
///
/// let server = Context::new()?.bind("127.0.0.1:0")?;
/// let client = server.local_client();
/// let (mut queues, mut outputs) = (Vec::new(), Vec::new());
/// for task in (0..4).map(TaskId) {
///     queues.push(server.register_queue(task)?);
///     outputs.push(BatchSender::new(client.channel(TaskId(9), task)?));
/// }
///
/// let mut by_city = Partitioner::new(outputs, [0]);
/// by_city.send(&record_batch!(("city", Utf8, ["Oslo", "Lima", "Oslo"]), ("price", Int64, [3, 4, 5]))?)?;
/// for output in by_city.outputs() {
///     output.send_marker(b"barrier 1")?;
/// }
/// by_city.finish()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Partitioner {
    outputs: Vec<BatchSender>,
    keys: Vec<usize>,
}

impl Partitioner {
    /// `keys` are the indices of the columns to hash. Every sender of an exchange has to list its outputs in one order.
    pub fn new(outputs: impl IntoIterator<Item = BatchSender>, keys: impl IntoIterator<Item = usize>) -> Self {
        Self { outputs: outputs.into_iter().collect(), keys: keys.into_iter().collect() }
    }

    /// The senders, for markers and progress.
    pub fn outputs(&mut self) -> &mut [BatchSender] {
        &mut self.outputs
    }

    /// Queues each part of `batch`, and waits while there is no room.
    pub fn send(&mut self, batch: &RecordBatch) -> Result<(), SendError> {
        or_full(self.offer(batch, &mut None, Wait::Block))?;
        self.drain()
    }

    /// Accepts `batch` if that needs no wait, or fails with [`SendError::Full`].
    pub fn try_send(&mut self, batch: &RecordBatch) -> Result<Backlog, SendError> {
        or_full(self.offer(batch, &mut None, Wait::Never))?;
        self.try_drain()
    }

    /// Like [`send`](Self::send), on any executor.
    ///
    /// # Cancellation
    ///
    /// Dropping the future sends no row, unless the batch has been accepted. The [`backlog`](Self::backlog) then has
    /// the rest. To tell the two apart, start with an empty backlog.
    pub async fn send_async(&mut self, batch: &RecordBatch) -> Result<(), SendError> {
        let mut parts = None;
        poll_fn(|context| self.offer(batch, &mut parts, Wait::Wake(context.waker()))).await?;
        self.drain_async().await
    }

    /// Whether accepted rows are waiting for room in any channel.
    pub fn backlog(&self) -> Backlog {
        self.outputs
            .iter()
            .map(BatchSender::backlog)
            .find(|backlog| *backlog != Backlog::Empty)
            .unwrap_or(Backlog::Empty)
    }

    /// Waits until the channels have taken every backlog.
    pub fn drain(&mut self) -> Result<(), SendError> {
        // A wait for one output should not keep rows from the others.
        match self.try_drain()? {
            Backlog::Empty => Ok(()),
            Backlog::Waiting => or_full(self.push_backlogs(Wait::Block)),
        }
    }

    /// Gives each channel as much of its backlog as it has room for now.
    pub fn try_drain(&mut self) -> Result<Backlog, SendError> {
        backlog_after(self.push_backlogs(Wait::Never))
    }

    /// Like [`drain`](Self::drain), on any executor. Cancelling it loses nothing.
    pub async fn drain_async(&mut self) -> Result<(), SendError> {
        poll_fn(|context| self.push_backlogs(Wait::Wake(context.waker()))).await
    }

    /// Drains the backlogs and ends every channel cleanly. After an error, the unfinished ones end as lost.
    pub fn finish(mut self) -> Result<(), SendError> {
        self.drain()?;
        self.outputs.into_iter().try_for_each(BatchSender::finish)
    }

    /// Like [`finish`](Self::finish), on any executor. Dropping the future ends the channels as lost.
    pub async fn finish_async(mut self) -> Result<(), SendError> {
        self.drain_async().await?;
        self.finish()
    }

    /// [Aborts](BatchSender::abort) every output.
    pub fn abort(self) {
        self.outputs.into_iter().for_each(BatchSender::abort);
    }

    /// Ready once `batch` is accepted. `parts` is kept between the attempts for one batch.
    fn offer(
        &mut self,
        batch: &RecordBatch,
        parts: &mut Option<Vec<Part>>,
        wait: Wait<'_>,
    ) -> Poll<Result<(), SendError>> {
        ready!(self.push_backlogs(wait))?;
        let parts = match parts {
            Some(parts) => parts,
            None => parts.insert(divide(batch, &self.keys, self.outputs.len())?),
        };
        let mut is_planned = true;
        for (output, part) in self.outputs.iter_mut().zip(&mut *parts) {
            if part.plan.is_none() && !part.rows.is_empty() {
                match output.plan(&part.batch, wait).map_err(|error| part.locate(error))? {
                    Poll::Ready(plan) => part.plan = Some(plan),
                    Poll::Pending => is_planned = false,
                }
            }
        }
        if !is_planned {
            return Poll::Pending;
        }
        for (output, part) in self.outputs.iter_mut().zip(parts) {
            output.accept(part.plan.take().unwrap_or_default());
        }
        Poll::Ready(Ok(()))
    }

    fn push_backlogs(&mut self, wait: Wait<'_>) -> Poll<Result<(), SendError>> {
        let mut outcome = Poll::Ready(Ok(()));
        for output in &mut self.outputs {
            if output.push_backlog(wait)?.is_pending() {
                outcome = Poll::Pending;
            }
        }
        outcome
    }
}

impl Part {
    /// Makes an error name the row of the whole batch.
    fn locate(&self, mut error: SendError) -> SendError {
        if let SendError::RowTooLarge { row, .. } | SendError::RowAboveLimit { row, .. } = &mut error {
            *row = self.rows.value(*row) as usize;
        }
        error
    }
}
