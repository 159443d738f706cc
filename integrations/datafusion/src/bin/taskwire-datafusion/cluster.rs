//! The worker processes, and the session that uses them.

use anyhow::{Context as _, Result};
use datafusion::common::config_datafusion_err;
use datafusion::execution::SessionStateBuilder;
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_distributed::{DistributedExt, SessionStateBuilderExt, Worker, WorkerQueryContext, WorkerResolver};
use std::process::Stdio;
use taskwire_datafusion::Transport;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use url::Url;

/// The system picks every port, so a worker's URL carries its address for taskwire as the query.
fn transport() -> Result<Transport> {
    let locate = |url: &Url| url.query().map(Into::into).ok_or_else(|| config_datafusion_err!("{url} has no query"));
    Ok(Transport::bind("127.0.0.1:0")?.with_addresses(locate))
}

pub async fn work() -> Result<()> {
    let transport = transport()?;
    let resolver = transport.clone();
    let worker = Worker::from_session_builder(move |query: WorkerQueryContext| {
        std::future::ready(Ok(query.builder.with_distributed_channel_resolver(resolver.clone()).build()))
    });
    tokio::spawn(transport.serve(worker.clone()));

    let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into())?.with_nodelay(Some(true));
    println!("http://{}/?{}", incoming.local_addr()?, transport.streams().local_addr());
    let (mut input, mut nowhere) = (tokio::io::stdin(), tokio::io::sink());
    tokio::select! {
        served = Server::builder().add_service(worker.into_worker_server()).serve_with_incoming(incoming) => Ok(served?),
        // The coordinator has gone, in whatever way.
        _ = tokio::io::copy(&mut input, &mut nowhere) => Ok(()),
    }
}

pub struct Cluster {
    transport: Transport,
    urls: Urls,
    _processes: Vec<Child>,
}

#[derive(Clone)]
struct Urls(Vec<Url>);

impl WorkerResolver for Urls {
    fn get_urls(&self) -> datafusion::common::Result<Vec<Url>> {
        Ok(self.0.clone())
    }
}

impl Cluster {
    pub async fn start(workers: usize) -> Result<Self> {
        let start = |_| {
            let mut command = Command::new(std::env::current_exe()?);
            command.arg("--worker").stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn()
        };
        let mut processes = (0..workers).map(start).collect::<Result<Vec<_>, _>>().context("cannot start a worker")?;
        let mut urls = Vec::new();
        for output in processes.iter_mut().filter_map(|process| process.stdout.take()) {
            let line = BufReader::new(output).lines().next_line().await?;
            urls.push(line.context("a worker has failed to start")?.parse()?);
        }
        Ok(Self { transport: transport()?, urls: Urls(urls), _processes: processes })
    }

    /// Its plans spread a table of `size` bytes over all workers, however small that is.
    pub fn session(&self, size: u64) -> Result<SessionContext> {
        let workers = self.urls.0.len();
        let partitions = (SessionConfig::new().target_partitions() / workers).max(2);
        let config = SessionConfig::new().with_target_partitions(partitions).with_repartition_file_min_size(0);
        let state = SessionStateBuilder::new()
            .with_default_features()
            .with_config(config)
            .with_distributed_worker_resolver(self.urls.clone())
            .with_distributed_channel_resolver(self.transport.clone())
            .with_distributed_file_scan_config_bytes_per_partition((size as usize / (workers * partitions)).max(1))?
            .with_distributed_planner();
        Ok(state.build().into())
    }

    /// How many bytes this process has had from the workers.
    pub fn received(&self) -> u64 {
        self.transport.streams().stats()[0].bytes
    }
}
