//! Record batches over [streams that the consumer opens](taskwire::streams).

use crate::decoder::Decoder;
use crate::encoder::{Encoder, Kind, Plan, Step};
use crate::error::{SendError, StreamError};
use crate::ipc::message::Message;
use crate::ipc::stream::{Settings, State};
use crate::receiver::TURN;
use arrow_array::RecordBatch;
use std::fmt;
use std::future::poll_fn;
use std::task::Poll;
use taskwire::Bytes;
use taskwire::streams::{Receiver, Sender};

/// Sends record batches on the producer's end of a [stream](taskwire::streams).
///
/// It encodes and splits them as a [`BatchSender`](crate::BatchSender) does. A batch that is refused leaves the stream
/// usable. Dropped without [`finish`](Self::finish), it ends as lost. The [crate's page](crate) has an example.
pub struct StreamSender {
    stream: Sender,
    encoder: Encoder,
    /// The rest of a split batch whose first rows the stream has taken.
    backlog: Plan,
    /// Where a small message is put together.
    scratch: Vec<u8>,
}

impl StreamSender {
    /// Takes over a stream. It sends nothing until the first batch.
    pub fn new(stream: Sender) -> Self {
        Self { stream, encoder: Encoder::default(), backlog: Plan::new(), scratch: Vec::new() }
    }

    /// Keeps within the limits of `decoder`, in place of the default ones. Call it before the first batch.
    #[must_use]
    pub fn limits_of(mut self, decoder: &Decoder) -> Self {
        self.encoder.limits = decoder.settings.limits;
        self
    }

    /// Queues `batch`, and waits while the consumer is behind. Its buffers are kept alive until the consumer's process
    /// holds them.
    pub fn send(&mut self, batch: &RecordBatch) -> Result<(), SendError> {
        self.drain()?;
        let mut plan = self.encoder.plan(batch, self.stream.max_message_size())?;
        while let Some(step) = plan.pop_front() {
            push(&mut self.stream, &step.message, &mut self.scratch)?;
            self.on_sent(step, &mut plan);
        }
        self.drain()
    }

    /// Like [`send`](Self::send), on any executor.
    ///
    /// # Cancellation
    ///
    /// Dropping the future sends no row, unless the batch was split and its first rows have gone. The next send or
    /// finish then sends the rest first.
    pub async fn send_async(&mut self, batch: &RecordBatch) -> Result<(), SendError> {
        self.drain_async().await?;
        let mut plan = self.encoder.plan(batch, self.stream.max_message_size())?;
        while let Some(step) = plan.pop_front() {
            push_async(&mut self.stream, &step.message, &mut self.scratch).await?;
            self.on_sent(step, &mut plan);
        }
        self.drain_async().await
    }

    /// Ends the stream cleanly. It waits only for the rest of a batch whose send was cancelled.
    pub fn finish(mut self) -> Result<(), SendError> {
        self.drain()?;
        Ok(self.stream.finish()?)
    }

    /// Like [`finish`](Self::finish), on any executor. Dropping the future ends the stream as lost.
    pub async fn finish_async(mut self) -> Result<(), SendError> {
        self.drain_async().await?;
        self.finish()
    }

    /// The stream, to [wait for the consumer's going](Sender::wait_closed) or to read its statistics.
    pub fn get_ref(&self) -> &Sender {
        &self.stream
    }

    /// The stream, to [end it with an error](Sender::fail). The rest of a batch whose send was cancelled is discarded.
    pub fn into_inner(self) -> Sender {
        self.stream
    }

    /// Once some rows have gone, the `rest` of their batch has to follow, whatever becomes of the call.
    fn on_sent(&mut self, step: Step, rest: &mut Plan) {
        if matches!(step.kind, Kind::Rows) {
            self.backlog = std::mem::take(rest);
        }
        self.encoder.record(step);
    }

    fn drain(&mut self) -> Result<(), SendError> {
        while let Some(step) = self.backlog.front() {
            push(&mut self.stream, &step.message, &mut self.scratch)?;
            self.backlog.pop_front().into_iter().for_each(|step| self.encoder.record(step));
        }
        Ok(())
    }

    async fn drain_async(&mut self) -> Result<(), SendError> {
        while let Some(step) = self.backlog.front() {
            push_async(&mut self.stream, &step.message, &mut self.scratch).await?;
            self.backlog.pop_front().into_iter().for_each(|step| self.encoder.record(step));
        }
        Ok(())
    }
}

fn push(stream: &mut Sender, message: &Message, scratch: &mut Vec<u8>) -> Result<(), SendError> {
    Ok(if message.is_small() { stream.send(message.joined_in(scratch)) } else { stream.send_parts(&message.parts()) }?)
}

async fn push_async(stream: &mut Sender, message: &Message, scratch: &mut Vec<u8>) -> Result<(), SendError> {
    Ok(if message.is_small() {
        stream.send_async(message.joined_in(scratch)).await
    } else {
        stream.send_parts_async(&message.parts()).await
    }?)
}

impl fmt::Debug for StreamSender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StreamSender").field("stream", &self.stream).finish_non_exhaustive()
    }
}

/// Receives and validates the record batches of a [stream](taskwire::streams). Dropping it cancels the stream.
///
/// Each column of a batch keeps its whole message alive. The [crate's page](crate) has an example.
#[derive(Debug)]
pub struct StreamReceiver {
    stream: Receiver,
    settings: Settings,
    state: State,
}

impl StreamReceiver {
    /// Takes over a stream, with the default limits.
    pub fn new(stream: Receiver) -> Self {
        Self::with_decoder(stream, &Decoder::new())
    }

    /// Like [`new`](Self::new), with the limits and the expected schema of `decoder`.
    pub fn with_decoder(stream: Receiver, decoder: &Decoder) -> Self {
        Self { stream, settings: decoder.settings.clone(), state: State::default() }
    }

    /// Takes the next batch, and waits while there is none. `None` is the stream's clean end. After an error every
    /// later call fails too.
    pub fn recv(&mut self) -> Result<Option<RecordBatch>, StreamError> {
        self.state.check().map_err(StreamError::Decode)?;
        while let Some(payload) = self.stream.recv()? {
            if let Some(batch) = self.decode(payload)? {
                return Ok(Some(batch));
            }
        }
        Ok(None)
    }

    /// Like [`recv`](Self::recv), on any executor. Cancelling it loses no batch.
    pub async fn recv_async(&mut self) -> Result<Option<RecordBatch>, StreamError> {
        self.state.check().map_err(StreamError::Decode)?;
        let mut count = 0;
        while let Some(payload) = self.stream.recv_async().await? {
            if let Some(batch) = self.decode(payload)? {
                return Ok(Some(batch));
            }
            count += 1;
            if count % TURN == 0 {
                give_way().await;
            }
        }
        Ok(None)
    }

    /// The stream, to read its statistics.
    pub fn get_ref(&self) -> &Receiver {
        &self.stream
    }

    fn decode(&mut self, payload: Bytes) -> Result<Option<RecordBatch>, StreamError> {
        let decoded = self.state.read(payload.into(), &self.settings).map_err(StreamError::Decode)?;
        Ok(decoded.map(|decoded| decoded.batch))
    }
}

/// Lets the executor run its other tasks.
async fn give_way() {
    let mut has_waited = false;
    poll_fn(|context| {
        if std::mem::replace(&mut has_waited, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
