//! What the tests and the benchmark share.
#![allow(dead_code, reason = "each program uses its own part")]

pub mod tpch;

use async_trait::async_trait;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::csv::WriterBuilder;
use datafusion::common::Result;
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::{MemoryPool, MemoryReservation};
use datafusion::execution::runtime_env::{RuntimeEnv, RuntimeEnvBuilder};
use datafusion::physical_plan::metrics::ExecutionPlanMetricsSet;
use datafusion_distributed::{
    ChannelResolver, CoordinatorToWorkerMsg, ExecuteTaskRequest, GetWorkerInfoRequest, GetWorkerInfoResponse,
    SetPlanRequest, WorkerChannel, WorkerResolver, WorkerToCoordinatorMsg,
};
use futures::stream::BoxStream;
use http::HeaderMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use url::Url;

pub type Resolver = Arc<dyn ChannelResolver + Send + Sync>;
pub type Batches = BoxStream<'static, Result<RecordBatch>>;

#[derive(Clone)]
pub struct Urls(pub Vec<Url>);

impl WorkerResolver for Urls {
    fn get_urls(&self) -> Result<Vec<Url>> {
        Ok(self.0.clone())
    }
}

/// Every port is the system's choice, so a worker's URL names its other addresses.
pub fn parameter(url: &Url, name: &str) -> String {
    url.query_pairs().find(|(key, _)| key == name).unwrap().1.into()
}

/// A result's rows as text, sorted.
pub fn lines(batches: &[RecordBatch]) -> Vec<String> {
    let mut text = Vec::new();
    batches.iter().for_each(|batch| WriterBuilder::new().with_header(false).build(&mut text).write(batch).unwrap());
    let mut lines: Vec<_> = String::from_utf8(text).unwrap().lines().map(String::from).collect();
    lines.sort();
    lines
}

/// Sends plans through one resolver, and reads partitions through another. `tap` gets each partition with its number.
#[derive(Clone)]
pub struct Tapped {
    pub plans: Resolver,
    pub data: Resolver,
    pub tap: Arc<dyn Fn(usize, Batches) -> Batches + Send + Sync>,
}

struct TappedChannel(Tapped, Url);

#[async_trait]
impl ChannelResolver for Tapped {
    async fn get_worker_client_for_url(&self, url: &Url) -> Result<Box<dyn WorkerChannel>> {
        Ok(Box::new(TappedChannel(self.clone(), url.clone())))
    }
}

#[async_trait]
impl WorkerChannel for TappedChannel {
    async fn coordinator_channel(
        &mut self,
        headers: HeaderMap,
        plan: SetPlanRequest,
        messages: BoxStream<'static, CoordinatorToWorkerMsg>,
        metrics: ExecutionPlanMetricsSet,
        context: &Arc<TaskContext>,
    ) -> Result<BoxStream<'static, Result<WorkerToCoordinatorMsg>>> {
        let mut channel = self.0.plans.get_worker_client_for_url(&self.1).await?;
        channel.coordinator_channel(headers, plan, messages, metrics, context).await
    }

    async fn execute_task(
        &mut self,
        headers: HeaderMap,
        task: ExecuteTaskRequest,
        metrics: ExecutionPlanMetricsSet,
        context: &Arc<TaskContext>,
    ) -> Result<Vec<Batches>> {
        let (mut channel, first) = (self.0.data.get_worker_client_for_url(&self.1).await?, task.target_partition_start);
        let partitions = channel.execute_task(headers, task, metrics, context).await?;
        Ok((first..).zip(partitions).map(|(number, batches)| (self.0.tap)(number, batches)).collect())
    }

    async fn get_worker_info(&mut self, request: GetWorkerInfoRequest) -> Result<GetWorkerInfoResponse> {
        self.0.plans.get_worker_client_for_url(&self.1).await?.get_worker_info(request).await
    }
}

#[derive(Debug, Default)]
pub struct Level {
    pub now: AtomicUsize,
    pub peak: AtomicUsize,
}

/// A pool without a limit, which tells the transport's share from the whole.
#[derive(Debug, Default)]
pub struct Pool {
    pub all: Level,
    pub transport: Level,
}

impl Pool {
    pub fn runtime(self: &Arc<Self>) -> Arc<RuntimeEnv> {
        RuntimeEnvBuilder::new().with_memory_pool(self.clone()).build_arc().unwrap()
    }

    fn levels(&self, reservation: &MemoryReservation) -> impl Iterator<Item = &Level> {
        let names = ["TaskwireReceiver", "TaskwireSender", "WorkerConnection", "NetworkBoundary"];
        [&self.all].into_iter().chain(names.contains(&reservation.consumer().name()).then_some(&self.transport))
    }
}

impl MemoryPool for Pool {
    fn name(&self) -> &str {
        "levels"
    }

    fn grow(&self, reservation: &MemoryReservation, bytes: usize) {
        for level in self.levels(reservation) {
            level.peak.fetch_max(level.now.fetch_add(bytes, Relaxed) + bytes, Relaxed);
        }
    }

    fn shrink(&self, reservation: &MemoryReservation, bytes: usize) {
        self.levels(reservation).for_each(|level| _ = level.now.fetch_sub(bytes, Relaxed));
    }

    fn try_grow(&self, reservation: &MemoryReservation, bytes: usize) -> Result<()> {
        self.grow(reservation, bytes);
        Ok(())
    }

    fn reserved(&self) -> usize {
        self.all.now.load(Relaxed)
    }
}

impl fmt::Display for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
