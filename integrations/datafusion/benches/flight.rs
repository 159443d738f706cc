//! taskwire beside the engine's own Flight transport, on three worker processes.
//!
//! The workers have every transport, and a header chooses one for each query. So the contenders take turns query by query,
//! in the same processes.

#[path = "../tests/support/mod.rs"]
mod support;

use async_trait::async_trait;
use clap::{Parser, ValueEnum};
use datafusion::common::Result;
use datafusion::execution::SessionStateBuilder;
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_distributed::grpc::{BoxCloneSyncChannel, DefaultChannelResolver, create_worker_client};
use datafusion_distributed::{
    ChannelResolver, CompressionType, DistributedExt, SessionStateBuilderExt, Worker, WorkerChannel, WorkerQueryContext,
};
use futures::StreamExt;
use std::collections::HashMap;
use std::process::Stdio;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::time::{Duration, Instant};
use support::{Batches, Pool, Resolver, Tapped, Urls, lines, parameter, tpch};
use taskwire::streams::{Streams, StreamsConfig};
use taskwire::{Context, LinkConfig};
use taskwire_datafusion::Transport;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Endpoint, Server};
use url::Url;

const WORKERS: usize = 3;
const PARTITIONS: usize = 2;
const CONTENDERS: [&str; 5] = ["Flight, lz4", "Flight", "Flight, wide", "taskwire, TCP", "taskwire, shared memory"];
const FLIGHTS: usize = 3;

/// Moves all of `lineitem` to the task of its key, where few rows find a partner.
const SHUFFLE: &str = "select lineitem.* from supplier join lineitem on s_suppkey = l_orderkey";

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Case {
    Tpch,
    Shuffle,
    Slow,
}

#[derive(Parser)]
struct Arguments {
    #[arg(default_values = ["tpch", "shuffle", "slow"])]
    cases: Vec<Case>,
    /// TPC-H's scale factor
    #[arg(long, default_value_t = 1.0)]
    scale: f64,
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    #[arg(long, hide = true)]
    worker: bool,
    /// Cargo passes it.
    #[arg(long, hide = true)]
    bench: bool,
}

/// gRPC with windows of 16 MiB and frames of 1 MiB.
#[derive(Default)]
struct Wide(Mutex<HashMap<Url, Channel>>);

#[async_trait]
impl ChannelResolver for Wide {
    async fn get_worker_client_for_url(&self, url: &Url) -> Result<Box<dyn WorkerChannel>> {
        let connect = || {
            let endpoint = Endpoint::new(url.to_string()).unwrap().max_frame_size(1 << 20);
            endpoint.initial_stream_window_size(16 << 20).initial_connection_window_size(256 << 20).connect_lazy()
        };
        let channel = self.0.lock().unwrap().entry(url.clone()).or_insert_with(connect).clone();
        Ok(create_worker_client(BoxCloneSyncChannel::new(channel)))
    }
}

/// One resolver for each contender.
fn resolvers() -> ([Resolver; 5], [Transport; 2]) {
    let grpc: Resolver = Arc::new(DefaultChannelResolver::default());
    let transports = [("tcp", false), ("shared", true)].map(|(name, is_shared)| {
        let config = StreamsConfig::new().link(LinkConfig::new().shared_memory(is_shared));
        let streams = Streams::bind(&Context::new().unwrap(), "127.0.0.1:0", config).unwrap();
        let tap = Arc::new(|_, _| -> Batches { panic!("taskwire fell back to Flight") });
        let only_plans = Tapped { plans: grpc.clone(), data: grpc.clone(), tap };
        Transport::new(streams).with_addresses(move |url| Ok(parameter(url, name).into())).with_grpc(only_plans)
    });
    let [tcp, shared] = transports.clone().map(|transport| Arc::new(transport) as Resolver);
    ([grpc.clone(), grpc, Arc::new(Wide::default()), tcp, shared], transports)
}

/// Pauses after each batch of partition 0, and counts the other partitions' streams that have ended.
fn slowed(resolver: Resolver, pause: Duration, ended: Arc<AtomicUsize>) -> Resolver {
    let tap = Arc::new(move |partition, batches: Batches| {
        let ended = ended.clone();
        let count = futures::stream::poll_fn(move |_| {
            ended.fetch_add(1, Relaxed);
            Poll::Ready(None)
        });
        let wait = move |batch| async move {
            tokio::time::sleep(pause).await;
            batch
        };
        if partition == 0 { batches.then(wait).boxed() } else { batches.chain(count).fuse().boxed() }
    });
    Arc::new(Tapped { plans: resolver.clone(), data: resolver, tap })
}

/// Answers each line of its input with its counts, and starts them anew if the line is `reset`.
async fn work() {
    let ((resolvers, transports), pool, ended) = (resolvers(), Arc::<Pool>::default(), Arc::<AtomicUsize>::default());
    let counter = ended.clone();
    let worker = Worker::from_session_builder(move |query: WorkerQueryContext| {
        let number = |name| query.headers[name].to_str().unwrap().parse::<u64>().unwrap();
        let resolver = match (resolvers[number("x-contender") as usize].clone(), number("x-pause")) {
            (resolver, 0) => resolver,
            (resolver, pause) => slowed(resolver, Duration::from_millis(pause), counter.clone()),
        };
        std::future::ready(Ok(query.builder.with_distributed_channel_resolver(resolver).build()))
    });
    let worker = worker.with_runtime_env(pool.runtime());
    transports.iter().for_each(|transport| drop(tokio::spawn(transport.serve(worker.clone()))));
    let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap().with_nodelay(Some(true));
    let [tcp, shared] = transports.map(|transport| transport.streams().local_addr());
    println!("http://{}/?tcp={tcp}&shared={shared}", incoming.local_addr().unwrap());
    tokio::spawn(Server::builder().add_service(worker.into_worker_server()).serve_with_incoming(incoming));

    let mut input = BufReader::new(tokio::io::stdin()).lines();
    while let Ok(Some(line)) = input.next_line().await {
        let counts = [&*ended, &pool.transport.peak, &pool.all.peak];
        counts.iter().filter(|_| line == "reset").for_each(|count| count.store(0, Relaxed));
        let [ended, transport, all] = counts.map(|count| count.load(Relaxed));
        println!("{ended} {transport} {all} {}", pool.all.now.load(Relaxed));
    }
}

struct Cluster {
    workers: Vec<(Child, Lines<BufReader<ChildStdout>>)>,
    urls: Urls,
    resolvers: [Resolver; 5],
    scale: f64,
    rounds: usize,
}

impl Cluster {
    async fn start(scale: f64, rounds: usize) -> Self {
        let (mut workers, mut urls) = (Vec::new(), Vec::new());
        for _ in 0..WORKERS {
            let mut command = Command::new(std::env::current_exe().unwrap());
            command.arg("--worker").stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true);
            let mut child = command.spawn().unwrap();
            let mut output = BufReader::new(child.stdout.take().unwrap()).lines();
            urls.push(output.next_line().await.unwrap().unwrap().parse().unwrap());
            workers.push((child, output));
        }
        Self { workers, urls: Urls(urls), resolvers: resolvers().0, scale, rounds }
    }

    /// Summed over the workers: the streams that have ended, the peaks of the transport and of the pool, and the pool now.
    async fn counts(&mut self, command: &str) -> [usize; 4] {
        let mut sums = [0; 4];
        for (child, output) in &mut self.workers {
            child.stdin.as_mut().unwrap().write_all(format!("{command}\n").as_bytes()).await.unwrap();
            let line = output.next_line().await.unwrap().unwrap();
            sums.iter_mut().zip(line.split(' ')).for_each(|(sum, count)| *sum += count.parse::<usize>().unwrap());
        }
        sums
    }

    async fn session(&self, contender: usize, case: Case, pause_ms: usize) -> SessionContext {
        let mut config = SessionConfig::new().with_target_partitions(PARTITIONS);
        if case != Case::Tpch {
            config.options_mut().optimizer.hash_join_single_partition_threshold = 0;
            config.options_mut().optimizer.hash_join_single_partition_threshold_rows = 0;
        }
        // The shuffle has a task on each worker for both tables, so that every run has the same streams.
        let bytes_per_partition = if case == Case::Tpch { (4e6 * self.scale) as usize } else { 1 };
        let headers = [("x-contender", contender), ("x-pause", pause_ms)];
        let headers = headers.into_iter().map(|(name, value)| (http::HeaderName::from_static(name), value.into()));
        let builder = SessionStateBuilder::new()
            .with_default_features()
            .with_config(config)
            .with_distributed_worker_resolver(self.urls.clone())
            .with_distributed_channel_resolver(self.resolvers[contender].clone())
            .with_distributed_compression((contender == 0).then_some(CompressionType::LZ4_FRAME))
            .and_then(|builder| builder.with_distributed_passthrough_headers(headers.collect()))
            .and_then(|builder| builder.with_distributed_file_scan_config_bytes_per_partition(bytes_per_partition));
        let session = SessionContext::from(builder.unwrap().with_distributed_planner().build());
        tpch::register(&session, self.scale).await;
        session
    }

    /// Prints the time of all `queries` together, and returns the best Flight's.
    async fn race(&self, title: &str, case: Case, queries: &[String]) -> f64 {
        let mut sessions = Vec::new();
        for contender in 0..CONTENDERS.len() {
            sessions.push(self.session(contender, case, 0).await);
            // Makes the connections, and reads the files into the page cache.
            sessions[contender].sql(&tpch::query(12)).await.unwrap().collect().await.unwrap();
        }
        let mut times = vec![Vec::new(); CONTENDERS.len()];
        for round in 0..self.rounds {
            let mut totals = [0.0; CONTENDERS.len()];
            for (number, sql) in queries.iter().enumerate() {
                let mut first_result = None;
                for contender in (0..CONTENDERS.len()).map(|turn| (turn + round + number) % CONTENDERS.len()) {
                    let started = Instant::now();
                    let batches = sessions[contender].sql(sql).await.unwrap().collect().await.unwrap();
                    totals[contender] += started.elapsed().as_secs_f64();
                    let result = lines(&batches);
                    assert!(*first_result.get_or_insert_with(|| result.clone()) == result, "the results differ: {sql}");
                }
            }
            times.iter_mut().zip(totals).for_each(|(times, total)| times.push(total));
        }
        let median = |contender: usize| spread(times[contender].clone())[1];
        let best = (0..FLIGHTS).min_by(|&one, &other| median(one).total_cmp(&median(other))).unwrap();
        println!("\n| {title} | Seconds | Speed, to the best Flight's |\n|---|---|---|");
        for (contender, name) in CONTENDERS.iter().enumerate() {
            let [least, ratio, most] = spread(times[best].iter().zip(&times[contender]).map(|(a, b)| a / b).collect());
            println!("| {name} | {:.2} | {ratio:.2} ({least:.2} to {most:.2}) |", median(contender));
        }
        median(best)
    }

    /// The shuffle, with a consumer that would need a hundred times `usual` seconds. It is cancelled once the others have
    /// all of their rows.
    async fn slow(&mut self, usual: f64) {
        let batches_of_a_stream = 6e6 * self.scale / 8192.0 / (WORKERS * WORKERS * PARTITIONS) as f64;
        let pause_ms = (100.0 * usual * 1000.0 / batches_of_a_stream) as usize;
        let others = self.other_streams().await;
        println!(
            "\n| One slow consumer | Seconds until the others have all | Transport's peak, MB | Pools' peak, MB |"
        );
        println!("|---|---|---|---|");
        for (contender, name) in CONTENDERS.iter().enumerate() {
            let session = self.session(contender, Case::Slow, pause_ms).await;
            let mut samples = [(); 3].map(|()| Vec::new());
            for _ in 0..self.rounds {
                self.settle().await;
                let started = Instant::now();
                let query = tokio::spawn(session.sql(SHUFFLE).await.unwrap().collect());
                let mut counts = [0; 4];
                while counts[0] < others && started.elapsed().as_secs_f64() < 10.0 * usual {
                    tokio::time::sleep(Duration::from_millis(20)).await;
                    counts = self.counts("").await;
                }
                let time = if counts[0] < others { f64::INFINITY } else { started.elapsed().as_secs_f64() };
                let values = [time, counts[1] as f64 / 1e6, counts[2] as f64 / 1e6];
                samples.iter_mut().zip(values).for_each(|(samples, value)| samples.push(value));
                query.abort();
            }
            let [time, transport, all] = samples.map(|samples| spread(samples)[1]);
            println!("| {name} | {time:.2} | {transport:.0} | {all:.0} |");
        }
    }

    /// How many streams of other partitions than 0 go from worker to worker in the shuffle.
    async fn other_streams(&mut self) -> usize {
        self.settle().await;
        self.session(1, Case::Slow, 1).await.sql(SHUFFLE).await.unwrap().collect().await.unwrap();
        self.counts("").await[0]
    }

    async fn settle(&mut self) {
        let started = Instant::now();
        while self.counts("reset").await[3] > 0 {
            assert!(started.elapsed() < Duration::from_secs(60), "a cancelled query keeps its memory");
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }
}

/// The least, the median and the greatest.
fn spread(mut values: Vec<f64>) -> [f64; 3] {
    values.sort_by(f64::total_cmp);
    [values[0], values[values.len() / 2], values[values.len() - 1]]
}

#[tokio::main]
async fn main() {
    let Arguments { cases, scale, rounds, worker, .. } = Arguments::parse();
    if worker {
        return work().await;
    }
    let mut cluster = Cluster::start(scale, rounds.into()).await;
    if cases.contains(&Case::Tpch) {
        cluster.race("The 22 queries", Case::Tpch, &Vec::from_iter((1..=22).map(tpch::query))).await;
    }
    if cases.iter().any(|case| *case != Case::Tpch) {
        let usual = cluster.race("The shuffle", Case::Shuffle, &[SHUFFLE.into()]).await;
        if cases.contains(&Case::Slow) {
            cluster.slow(usual).await;
        }
    }
}
