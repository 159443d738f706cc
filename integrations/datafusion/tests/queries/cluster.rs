//! Three workers and a coordinator in this process, each with its own ports, I/O thread and memory pool.

use crate::support::{Pool, Resolver, Tapped, Urls, lines, parameter, tpch};
use async_trait::async_trait;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::{Result, exec_err};
use datafusion::execution::SessionStateBuilder;
use datafusion::logical_expr::{ColumnarValue, ScalarUDF, Volatility, create_udf};
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_distributed::grpc::{DefaultChannelResolver, GetTaskProgressRequest, ObservabilityServiceClient};
use datafusion_distributed::{
    ChannelResolver, DistributedExt, SessionStateBuilderExt, Worker, WorkerChannel, WorkerQueryContext,
};
use http::HeaderMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};
use taskwire::streams::{Streams, StreamsConfig};
use taskwire::{Context, TaskId};
use taskwire_datafusion::Transport;
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Mutex, MutexGuard};
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use url::Url;

pub const SCALE: f64 = 0.05;
pub const DEADLINE: Duration = Duration::from_secs(60);

/// Queries use every core, and a process that is starved of time falls back to Flight.
pub static ONE_AT_A_TIME: Mutex<()> = Mutex::const_new(());

#[derive(Clone, Copy, PartialEq)]
pub enum Network {
    Sound,
    /// Relays cut each connection that carries batches, after at most a megabyte.
    Cutting,
    CuttingFlight,
    CoordinatorIsUnreachable,
}

#[derive(Default)]
pub struct Counts {
    pub cuts: AtomicUsize,
    /// The rows that have passed the function `tick`.
    pub ticks: AtomicUsize,
    /// The partitions that workers, and then the coordinator, have read with Flight.
    pub flights: [AtomicUsize; 2],
}

pub struct Node {
    pub transport: Transport,
    pub pool: Arc<Pool>,
    resolver: Resolver,
    address: SocketAddr,
}

pub struct Cluster {
    pub coordinator: Node,
    pub workers: Vec<Node>,
    pub urls: Vec<Url>,
    pub counts: Arc<Counts>,
    pub session: SessionContext,
    _turn: MutexGuard<'static, ()>,
}

async fn relay(front: TcpListener, target: SocketAddr, counts: Arc<Counts>) {
    let mut random = fastrand::Rng::with_seed(25);
    while let Ok((mut near, _)) = front.accept().await {
        let (limit, counts) = (random.u64(50_000..1_000_000), counts.clone());
        tokio::spawn(async move {
            let Ok(mut far) = TcpStream::connect(target).await else { return };
            [&near, &far].into_iter().for_each(|socket| _ = socket.set_nodelay(true));
            let ((from_near, mut to_near), (from_far, mut to_far)) = (near.split(), far.split());
            let (mut from_near, mut from_far) = (from_near.take(limit), from_far.take(limit));
            let copied = tokio::select! {
                copied = tokio::io::copy(&mut from_near, &mut to_far) => copied,
                copied = tokio::io::copy(&mut from_far, &mut to_near) => copied,
            };
            counts.cuts.fetch_add(copied.is_ok_and(|bytes| bytes == limit).into(), Relaxed);
        });
    }
}

async fn listen() -> (SocketAddr, TcpListener) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    (listener.local_addr().unwrap(), listener)
}

struct RelayedFlight(DefaultChannelResolver);

#[async_trait]
impl ChannelResolver for RelayedFlight {
    async fn get_worker_client_for_url(&self, url: &Url) -> Result<Box<dyn WorkerChannel>> {
        self.0.get_worker_client_for_url(&format!("http://{}", parameter(url, "relay")).parse().unwrap()).await
    }
}

impl Node {
    async fn start(network: Network, is_coordinator: bool, counts: &Arc<Counts>) -> Self {
        let (front, listener) = listen().await;
        let is_unreachable = is_coordinator && network == Network::CoordinatorIsUnreachable;
        let has_front = is_unreachable || network == Network::Cutting;
        let config = if has_front { StreamsConfig::new().advertised_port(front.port()) } else { StreamsConfig::new() };
        let streams = Streams::bind(&Context::new().unwrap(), "127.0.0.1:0", config).unwrap();
        let address = if has_front { front } else { streams.local_addr() };
        if is_unreachable {
            // As silent as a firewall.
            tokio::spawn(async move {
                std::future::pending::<()>().await;
                drop(listener)
            });
        } else {
            tokio::spawn(relay(listener, streams.local_addr(), counts.clone()));
        }

        let (plans, counts): (Resolver, _) = (Arc::new(DefaultChannelResolver::default()), counts.clone());
        let tap = Arc::new(move |_, batches| {
            counts.flights[usize::from(is_coordinator)].fetch_add(1, Relaxed);
            batches
        });
        let flight = Tapped { data: plans.clone(), plans, tap };
        let locate = |url: &Url| Ok(parameter(url, "taskwire").into());
        let transport = Transport::new(streams).with_addresses(locate).with_grpc(flight.clone());
        let resolver: Resolver = match network {
            Network::CuttingFlight => Arc::new(Tapped { data: Arc::new(RelayedFlight(Default::default())), ..flight }),
            _ => Arc::new(transport.clone()),
        };
        Self { transport, pool: Arc::default(), resolver, address }
    }

    /// Its tasks and channels for streams.
    fn in_use(&self) -> usize {
        let stats = self.transport.streams().stats();
        let tasks = stats.iter().flat_map(|stats| &stats.tasks).map(|task| task.task);
        let channels = stats.iter().flat_map(|stats| &stats.channels).map(|channel| channel.target);
        tasks.chain(channels).filter(|task| *task != TaskId(0)).count()
    }

    pub fn received(&self) -> u64 {
        self.transport.streams().stats()[0].bytes
    }
}

/// `tick` counts its rows and `explode` panics. Both pass their argument on.
fn functions(counts: &Arc<Counts>) -> [Arc<ScalarUDF>; 2] {
    ["tick", "explode"].map(|name| {
        let counts = counts.clone();
        let function = Arc::new(move |arguments: &[ColumnarValue]| {
            assert!(name == "tick", "the fuse was lit");
            counts.ticks.fetch_add(arguments[0].to_array(1)?.len(), Relaxed);
            Ok(arguments[0].clone())
        });
        create_udf(name, vec![DataType::Int64], DataType::Int64, Volatility::Volatile, function).into()
    })
}

fn with_functions(mut builder: SessionStateBuilder, counts: &Arc<Counts>) -> SessionStateBuilder {
    builder.scalar_functions().get_or_insert_default().extend(functions(counts));
    builder
}

/// A coordinator's settings, under which even the smallest tables are spread and shuffled.
pub fn coordinator(urls: &[Url], resolver: Resolver) -> SessionStateBuilder {
    let config = SessionConfig::new()
        .with_target_partitions(2)
        .with_repartition_file_min_size(0)
        .set_usize("datafusion.optimizer.hash_join_single_partition_threshold", 10_000)
        .set_usize("datafusion.optimizer.hash_join_single_partition_threshold_rows", 100);
    let builder = SessionStateBuilder::new().with_default_features().with_config(config);
    let builder =
        builder.with_distributed_worker_resolver(Urls(urls.into())).with_distributed_channel_resolver(resolver);
    builder.with_distributed_file_scan_config_bytes_per_partition(1).unwrap().with_distributed_planner()
}

impl Cluster {
    /// Its workers refuse requests with the header `x-token: wrong`.
    pub async fn start(network: Network) -> Self {
        let (turn, counts) = (ONE_AT_A_TIME.lock().await, Arc::<Counts>::default());
        let (mut workers, mut urls) = (Vec::new(), Vec::new());
        for _ in 0..3 {
            let node = Node::start(network, false, &counts).await;
            let (resolver, shared) = (node.resolver.clone(), counts.clone());
            let worker = Worker::from_session_builder(move |query: WorkerQueryContext| {
                let builder =
                    with_functions(query.builder, &shared).with_distributed_channel_resolver(resolver.clone());
                std::future::ready(Ok(builder.build()))
            });
            let worker = worker.with_runtime_env(node.pool.runtime());
            tokio::spawn(node.transport.serve_with(worker.clone(), |_, headers: &HeaderMap| {
                let tokens = Vec::from_iter(headers.get_all("x-token"));
                if tokens.iter().any(|token| *token == "wrong") { exec_err!("refused {tokens:?}") } else { Ok(()) }
            }));

            let ((grpc, listener), (front, relayed)) = (listen().await, listen().await);
            let server = Server::builder().add_service(worker.with_observability_service(Arc::new(Urls(Vec::new()))));
            let incoming = TcpIncoming::from(listener).with_nodelay(Some(true));
            tokio::spawn(server.add_service(worker.into_worker_server()).serve_with_incoming(incoming));
            tokio::spawn(relay(relayed, grpc, counts.clone()));
            urls.push(format!("http://{grpc}/?taskwire={}&relay={front}", node.address).parse().unwrap());
            workers.push(node);
        }
        let node = Node::start(network, true, &counts).await;
        let builder = coordinator(&urls, node.resolver.clone()).with_runtime_env(node.pool.runtime());
        let session = SessionContext::from(with_functions(builder, &counts).build());
        tpch::register(&session, SCALE).await;
        Self { coordinator: node, workers, urls, counts, session, _turn: turn }
    }

    pub fn flights(&self) -> [usize; 2] {
        self.counts.flights.each_ref().map(|count| count.load(Relaxed))
    }

    /// No stream, no memory in a pool, and no task on a worker.
    pub async fn assert_nothing_is_left(&self) {
        let nodes = || self.workers.iter().chain([&self.coordinator]);
        wait_until("no stream is left", async || nodes().all(|node| node.in_use() == 0)).await;
        wait_until("the pools are empty", async || nodes().all(|node| node.pool.all.now.load(Relaxed) == 0)).await;
        for url in &self.urls {
            let channel = tonic::transport::Endpoint::new(url.to_string()).unwrap().connect().await.unwrap();
            let mut client = ObservabilityServiceClient::new(channel);
            wait_until("no task is left", async || {
                client.get_task_progress(GetTaskProgressRequest {}).await.unwrap().into_inner().tasks.is_empty()
            })
            .await;
        }
    }
}

pub async fn run(session: &SessionContext, sql: &str) -> Result<Vec<String>> {
    let query = async { session.sql(sql).await?.collect().await };
    Ok(lines(&tokio::time::timeout(DEADLINE, query).await.expect("the query hangs")?))
}

pub async fn wait_until(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let deadline = Instant::now() + DEADLINE;
    while !condition().await {
        assert!(Instant::now() < deadline, "timed out waiting until {what}");
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}
