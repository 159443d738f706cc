//! The side that asks a worker for partitions.

use crate::probe::{PATIENCE, Probes};
use crate::{error, memory, request};
use async_trait::async_trait;
use datafusion::arrow::array::RecordBatch;
use datafusion::common::Result;
use datafusion::common::runtime::SpawnedTask;
use datafusion::common::utils::memory::get_record_batch_memory_size;
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricBuilder};
use datafusion_distributed::{
    BytesCounterMetric, BytesMetricExt, ChannelResolver, CoordinatorToWorkerMsg, ExecuteTaskRequest,
    GetWorkerInfoRequest, GetWorkerInfoResponse, SetPlanRequest, WorkerChannel, WorkerToCoordinatorMsg,
};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use http::HeaderMap;
use std::sync::Arc;
use taskwire::Address;
use taskwire::streams::{self, Receiver, Streams};
use taskwire_arrow::{StreamError, StreamReceiver};
use tokio::sync::mpsc;
use url::Url;

/// One worker, as this process reaches it.
#[derive(Clone)]
pub(crate) struct Remote {
    pub url: Url,
    pub address: Address,
    pub streams: Streams,
    pub probes: Arc<Probes>,
    pub grpc: Arc<dyn ChannelResolver + Send + Sync>,
}

/// A batch that waits for its operator, with its share of the pool.
type Handover = Result<(RecordBatch, MemoryReservation)>;

impl Remote {
    async fn grpc(&self) -> Result<Box<dyn WorkerChannel>> {
        self.grpc.get_worker_client_for_url(&self.url).await.map_err(|cause| error::at(&self.url, cause))
    }

    /// gRPC's errors do not say which worker they are about.
    fn named<T: 'static>(&self, stream: BoxStream<'static, Result<T>>) -> BoxStream<'static, Result<T>> {
        let url = self.url.clone();
        stream.map_err(move |cause| cause.context(format!("worker {url}"))).boxed()
    }

    /// `None` means that the worker has not seen the request, so Flight can make it instead. If the worker is dead,
    /// Flight then says so at once, where taskwire would go on dialling.
    async fn open(&self, request: Vec<u8>, count: usize) -> Result<Option<Vec<Receiver>>> {
        if !self.probes.can_answer(&self.streams, &self.address).await {
            return Ok(None);
        }
        match tokio::time::timeout(PATIENCE, self.streams.open_async(self.address.clone(), request, count)).await {
            Ok(Ok(receivers)) => Ok(Some(receivers)),
            Ok(Err(streams::Error::Lost { .. })) | Err(_) => {
                self.probes.forget(&self.address);
                Ok(None)
            }
            Ok(Err(cause)) => Err(error::at(&self.url, cause)),
        }
    }

    /// Stays one batch ahead of the operator. It is a task of its own, so that it can count what is queued for an
    /// operator that has stopped polling.
    async fn read(
        self,
        mut receiver: StreamReceiver,
        operator: mpsc::Sender<Handover>,
        reservation: MemoryReservation,
        transferred: BytesCounterMetric,
    ) {
        let pool = &reservation;
        while let Ok(room) = memory::counting(pool, || receiver.get_ref().queued_bytes(), operator.reserve()).await {
            match receiver.recv_async().await {
                Ok(Some(batch)) => {
                    let share = reservation.new_empty();
                    share.grow(get_record_batch_memory_size(&batch));
                    transferred.add_bytes(share.size());
                    room.send(Ok((batch, share)));
                }
                Ok(None) => return,
                Err(cause) => {
                    if matches!(cause, StreamError::Stream(streams::Error::Lost { .. })) {
                        self.probes.forget(&self.address);
                    }
                    return room.send(Err(error::decode(&self.url, &cause)));
                }
            }
        }
    }
}

#[async_trait]
impl WorkerChannel for Remote {
    async fn coordinator_channel(
        &mut self,
        headers: HeaderMap,
        plan: SetPlanRequest,
        messages: BoxStream<'static, CoordinatorToWorkerMsg>,
        metrics: ExecutionPlanMetricsSet,
        context: &Arc<TaskContext>,
    ) -> Result<BoxStream<'static, Result<WorkerToCoordinatorMsg>>> {
        let answers = self.grpc().await?.coordinator_channel(headers, plan, messages, metrics, context).await;
        Ok(self.named(answers.map_err(|cause| error::at(&self.url, cause))?))
    }

    async fn execute_task(
        &mut self,
        headers: HeaderMap,
        task: ExecuteTaskRequest,
        metrics: ExecutionPlanMetricsSet,
        context: &Arc<TaskContext>,
    ) -> Result<Vec<BoxStream<'static, Result<RecordBatch>>>> {
        let count = task.target_partition_end.saturating_sub(task.target_partition_start);
        if count == 0 {
            return Ok(Vec::new());
        }
        let Some(receivers) = self.open(request::encode(&headers, &task, context)?, count).await? else {
            MetricBuilder::new(&metrics).global_counter("flight_fallbacks").add(1);
            let streams = self.grpc().await?.execute_task(headers, task, metrics, context).await?;
            return Ok(streams.into_iter().map(|stream| self.named(stream)).collect());
        };
        let transferred = MetricBuilder::new(&metrics).bytes_counter("bytes_transferred");
        let reservation = memory::register("TaskwireReceiver", context);
        let streams = receivers.into_iter().map(|receiver| {
            let (operator, handovers) = mpsc::channel(1);
            let receiver = StreamReceiver::new(receiver);
            let reader = self.clone().read(receiver, operator, reservation.new_empty(), transferred.clone());
            // Dropping the stream aborts the task, which cancels the partition at the worker.
            let state = (handovers, SpawnedTask::spawn(reader), self.url.clone());
            futures::stream::try_unfold(state, async |(mut handovers, reader, url)| match handovers.recv().await {
                Some(handover) => Ok(Some((handover?.0, (handovers, reader, url)))),
                // A reader that has panicked or was aborted must not pass for the partition's end.
                None => reader.await.map(|()| None).map_err(|cause| error::at(&url, cause)),
            })
            .boxed()
        });
        Ok(streams.collect())
    }

    async fn get_worker_info(&mut self, request: GetWorkerInfoRequest) -> Result<GetWorkerInfoResponse> {
        self.grpc().await?.get_worker_info(request).await
    }
}
