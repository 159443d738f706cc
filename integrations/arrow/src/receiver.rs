//! Receives the record batches of one queue.

use crate::decoder::{Decoder, Rows, Undecoded};
use crate::error::{DecodeError, RecvError};
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};
use taskwire::{Delivery, End, Lost, Marker, Progress, TaskQueue, Urgent};

/// Schemas, dictionaries and a failed channel's messages make no event, and a peer can send them without end. After this
/// many deliveries of them a call checks its timeout, or lets its executor run other tasks.
pub const TURN: usize = 64;

/// The next thing from one of a task's channels, in the order of a [`Delivery`].
///
/// Each channel ends with exactly one `End`, `Lost` or [`DecodeError`].
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// A record batch.
    Rows(Rows),
    /// A marker, which holds its channel until it is dropped.
    Marker(Marker),
    /// A marker that has passed the rows in front of it. Its view has the messages still encoded.
    Urgent(Urgent),
    /// How far the channel has come in event time.
    Progress(Progress),
    /// The channel finished, and all of its rows have been delivered.
    End(End),
    /// The channel did not finish and never will. What came before is intact, and the rest is missing.
    Lost(Lost),
    /// A kind of delivery that is newer than this crate.
    Other(Delivery),
}

/// Receives record batches from all the channels of a [`TaskQueue`]. It has to be the queue's only consumer.
///
/// After a [`DecodeError`] it discards whatever else that channel sends, and the other channels go on.
///
/// It is also a [`Stream`](futures_core::Stream), which ends once the server has closed and the queue is drained.
///
/// ```
/// # use taskwire_arrow::{arrow_array, arrow_schema};
/// use arrow_array::record_batch;
/// use futures::TryStreamExt;
/// use taskwire::{Context, QueueConfig, TaskId};
/// use taskwire_arrow::{ALIGNMENT, BatchReceiver, BatchSender, Event};
///
/// # futures::executor::block_on(async {
/// let server = Context::new()?.bind("127.0.0.1:0")?;
/// let mut input = BatchReceiver::new(server.register_queue_with(TaskId(7), QueueConfig::new().align(ALIGNMENT))?);
///
/// let batch = record_batch!(("price", Int64, [3, 4]))?;
/// let mut output = BatchSender::new(server.local_client().channel(TaskId(1), TaskId(7))?);
/// output.send_async(&batch).await?;
/// output.finish_async().await?;
///
/// while let Some(event) = input.try_next().await? {
///     match event {
///         Event::Rows(rows) => assert_eq!(rows.batch(), &batch),
///         Event::Lost(lost) => return Err(lost.reason().clone().into()),
///         Event::End(_) => break,
///         _ => {}
///     }
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// # }).unwrap();
/// ```
#[derive(Debug)]
pub struct BatchReceiver {
    queue: TaskQueue,
    decoder: Decoder,
    undecoded: Option<Undecoded>,
}

impl BatchReceiver {
    /// Takes over a queue, which should [align](crate::ALIGNMENT) its payloads.
    pub fn new(queue: TaskQueue) -> Self {
        Self::with_decoder(queue, Decoder::new())
    }

    /// Like [`new`](Self::new), with a decoder that has other settings or has been restored.
    pub fn with_decoder(queue: TaskQueue, decoder: Decoder) -> Self {
        Self { queue, decoder, undecoded: None }
    }

    /// The decoder, as it is after the last event.
    pub fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    /// Takes the next event, and waits while there is none.
    pub fn recv(&mut self) -> Result<Event, RecvError> {
        self.take(TaskQueue::recv)
    }

    /// Takes the next event if there is one now.
    pub fn try_recv(&mut self) -> Result<Event, RecvError> {
        self.take(TaskQueue::try_recv)
    }

    /// Like [`recv`](Self::recv), for at most `timeout`.
    pub fn recv_timeout(&mut self, timeout: Duration) -> Result<Event, RecvError> {
        let started = Instant::now();
        let mut taken = 0..TURN;
        self.take(|queue| match (taken.next(), timeout.saturating_sub(started.elapsed())) {
            (None, Duration::ZERO) => Err(taskwire::RecvError::TimedOut),
            (_, left) => queue.recv_timeout(left),
        })
    }

    /// Like [`recv`](Self::recv), on any executor. Cancelling it loses no event.
    pub async fn recv_async(&mut self) -> Result<Event, RecvError> {
        poll_fn(|context| self.poll_recv(context)).await
    }

    /// Takes the next event, or has the task woken when there may be one.
    pub fn poll_recv(&mut self, context: &mut Context<'_>) -> Poll<Result<Event, RecvError>> {
        let mut taken = 0..TURN;
        self.take_or_pend(|queue| {
            if taken.next().is_none() {
                context.waker().wake_by_ref();
                return Poll::Pending;
            }
            queue.poll_recv(context)
        })
    }

    fn take(
        &mut self,
        mut next: impl FnMut(&TaskQueue) -> Result<Delivery, taskwire::RecvError>,
    ) -> Result<Event, RecvError> {
        match self.take_or_pend(|queue| Poll::Ready(next(queue))) {
            Poll::Ready(event) => event,
            Poll::Pending => Err(taskwire::RecvError::Empty.into()),
        }
    }

    fn take_or_pend(
        &mut self,
        mut next: impl FnMut(&TaskQueue) -> Poll<Result<Delivery, taskwire::RecvError>>,
    ) -> Poll<Result<Event, RecvError>> {
        loop {
            if let Some(rows) = self.next_rows() {
                return Poll::Ready(Ok(Event::Rows(rows?)));
            }
            if let Some(event) = self.on_delivery(ready!(next(&self.queue))?) {
                return Poll::Ready(Ok(event));
            }
        }
    }

    fn next_rows(&mut self) -> Option<Result<Rows, DecodeError>> {
        let mut undecoded = self.undecoded.take()?;
        let rows = self.decoder.next(&mut undecoded)?;
        self.undecoded = (!undecoded.is_empty()).then_some(undecoded);
        Some(rows)
    }

    fn on_delivery(&mut self, delivery: Delivery) -> Option<Event> {
        // A failed channel's barrier or end would make its rows look complete.
        let has_failed = self.decoder.has_failed(delivery.channel());
        if matches!(delivery, Delivery::End(_) | Delivery::Lost(_)) {
            self.decoder.forget(delivery.channel());
        }
        Some(match delivery {
            _ if has_failed => return None,
            Delivery::Batch(batch) => {
                self.undecoded = Some(Undecoded::new(batch));
                return None;
            }
            Delivery::Marker(marker) => Event::Marker(marker),
            Delivery::Urgent(urgent) => Event::Urgent(urgent),
            Delivery::Progress(progress) => Event::Progress(progress),
            Delivery::End(end) => Event::End(end),
            Delivery::Lost(lost) => Event::Lost(lost),
            other => Event::Other(other),
        })
    }
}

impl futures_core::Stream for BatchReceiver {
    type Item = Result<Event, DecodeError>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.poll_recv(context).map(|received| match received {
            Ok(event) => Some(Ok(event)),
            Err(RecvError::Decode(error)) => Some(Err(error)),
            Err(RecvError::Queue(_)) => None,
        })
    }
}
