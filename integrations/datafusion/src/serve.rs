//! The side that runs a task's partitions, and sends their batches.

use crate::{error, memory, request};
use datafusion::common::runtime::JoinSet;
use datafusion::common::utils::memory::get_record_batch_memory_size;
use datafusion::common::{Result, exec_datafusion_err, exec_err};
use datafusion::execution::SendableRecordBatchStream;
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion_distributed::{ExecuteTaskRequest, ProducerHead, TaskKey, Worker};
use futures::future::join_all;
use futures::{FutureExt, StreamExt};
use http::HeaderMap;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;
use taskwire::Peer;
use taskwire::streams::{Request, Sender, Streams};
use taskwire_arrow::StreamSender;

/// The cache tidies itself at most every 300 ms.
const SWEEP_INTERVAL: Duration = Duration::from_millis(350);

pub(crate) type Check = dyn Fn(&Peer, &HeaderMap) -> Result<()> + Send + Sync;

/// Requests to a port that nobody serves would wait for ever.
pub(crate) struct ClosesOnDrop(pub Streams);

impl Drop for ClosesOnDrop {
    fn drop(&mut self) {
        // The close goes on in the background.
        _ = self.0.close_async().now_or_never();
    }
}

pub(crate) async fn serve(streams: ClosesOnDrop, worker: Worker, check: Arc<Check>) {
    let mut answers = JoinSet::new();
    answers.spawn(sweep(worker.clone()));
    loop {
        tokio::select! {
            request = streams.0.accept_async() => match request {
                Ok(request) => _ = answers.spawn(answer(request, worker.clone(), check.clone())),
                Err(_closed) => return,
            },
            Some(_) = answers.join_next() => {}
        }
    }
}

/// A worker keeps its plans in a cache, which frees those of ended queries only when it is used again. Until then they hold
/// their memory, and the streams that they had not begun to read. So this uses it, by asking for a task that no query has.
async fn sweep(worker: Worker) {
    loop {
        tokio::time::sleep(SWEEP_INTERVAL).await;
        let request = ExecuteTaskRequest {
            task_key: TaskKey { query_id: Default::default(), stage_id: 0, task_number: 0 },
            target_partition_start: 0,
            target_partition_end: 0,
            producer_head: ProducerHead::None,
        };
        _ = tokio::time::timeout(Duration::ZERO, worker.execute_task(request)).await;
    }
}

/// A request that is cancelled already is executed too. Dropping its partitions is what tells a repartition to stop
/// keeping their rows.
async fn answer(Request { payload, peer, senders, .. }: Request, worker: Worker, check: Arc<Check>) {
    if payload == request::PROBE {
        return senders.into_iter().for_each(|sender| _ = sender.finish());
    }
    let execution = catching(async {
        let (headers, task) = request::decode(&payload, senders.len())?;
        check(&peer, &headers)?;
        worker.execute_task(task).await
    });
    match execution.await {
        Ok((partitions, context)) => {
            let (mut tasks, reservation) = (JoinSet::new(), memory::register("TaskwireSender", &context));
            for (partition, sender) in partitions.into_iter().zip(senders) {
                tasks.spawn(send(partition, sender, reservation.new_empty()));
            }
            while tasks.join_next().await.is_some() {}
        }
        Err(cause) => {
            let failure = error::encode(&cause);
            join_all(senders.into_iter().map(|sender| sender.fail_async(&failure))).await;
        }
    }
}

/// Where the consumer has gone, ending the stream fails, and there is nobody to tell.
async fn send(partition: SendableRecordBatchStream, sender: Sender, reservation: MemoryReservation) {
    let mut closed = pin!(sender.wait_closed_async());
    let mut sender = StreamSender::new(sender);
    let outcome = tokio::select! {
        biased;
        _ = &mut closed => return,
        outcome = catching(forward(partition, &mut sender, &reservation)) => outcome,
    };
    match outcome {
        Ok(()) => _ = sender.finish_async().await,
        Err(cause) => _ = sender.into_inner().fail_async(&error::encode(&cause)).await,
    }
    // The last batches stay counted until they have arrived.
    _ = closed.await;
}

async fn forward(
    mut partition: SendableRecordBatchStream,
    sender: &mut StreamSender,
    reservation: &MemoryReservation,
) -> Result<()> {
    while let Some(batch) = memory::counting(reservation, || sender.get_ref().queued_bytes(), partition.next()).await {
        let batch = batch?;
        reservation.resize(sender.get_ref().queued_bytes() as usize + get_record_batch_memory_size(&batch));
        sender.send_async(&batch).await.map_err(|cause| exec_datafusion_err!("cannot send a batch: {cause}"))?;
        // Neither side need ever wait, and the runtime's other tasks would then starve.
        tokio::task::coop::consume_budget().await;
    }
    Ok(())
}

/// Gives the user a panic's text, which would otherwise be only in the worker's log.
async fn catching<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    AssertUnwindSafe(work).catch_unwind().await.unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        exec_err!("a task panicked: {}", text.unwrap_or("with no message"))
    })
}
