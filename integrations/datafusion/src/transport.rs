//! The public calls.

use crate::fetch::Remote;
use crate::probe::Probes;
use crate::serve::{ClosesOnDrop, serve};
use async_trait::async_trait;
use datafusion::common::{Result, config_err};
use datafusion_distributed::grpc::DefaultChannelResolver;
use datafusion_distributed::{ChannelResolver, Worker, WorkerChannel};
use http::HeaderMap;
use std::fmt;
use std::sync::Arc;
use taskwire::streams::{Streams, StreamsConfig};
use taskwire::{Address, Context, Peer};
use url::Url;

type Locate = dyn Fn(&Url) -> Result<Address> + Send + Sync;

/// A [`ChannelResolver`] that reads partitions over taskwire, and the [server](Self::serve) that answers it.
///
/// Make one for each process, and give a clone to each session. Plans and metrics stay on gRPC.
#[derive(Clone)]
pub struct Transport {
    streams: Streams,
    probes: Arc<Probes>,
    locate: Arc<Locate>,
    grpc: Arc<dyn ChannelResolver + Send + Sync>,
}

impl Transport {
    /// Listens on `address`, with an I/O thread of its own and the default settings.
    ///
    /// A worker is [expected](Self::with_addresses) on the port after that of its URL. A coordinator can have any port.
    pub fn bind(address: impl Into<Address>) -> Result<Self, taskwire::Error> {
        Streams::bind(&Context::new()?, address, StreamsConfig::new()).map(Self::new)
    }

    /// Uses streams with your own settings, such as TLS or memory budgets. Nothing else may accept their requests.
    pub fn new(streams: Streams) -> Self {
        let grpc = Arc::new(DefaultChannelResolver::default());
        Self { streams, probes: Arc::default(), locate: Arc::new(next_port), grpc }
    }

    /// Sets where the worker with a given URL listens for taskwire. Default: the URL's host, and its port plus one.
    #[must_use]
    pub fn with_addresses(self, locate: impl Fn(&Url) -> Result<Address> + Send + Sync + 'static) -> Self {
        Self { locate: Arc::new(locate), ..self }
    }

    /// Sets the resolver for what stays on gRPC, if you have one of your own. Default: the engine's.
    #[must_use]
    pub fn with_grpc(self, resolver: impl ChannelResolver + Send + Sync + 'static) -> Self {
        Self { grpc: Arc::new(resolver), ..self }
    }

    /// Its streams, for their address and their statistics, or to close them.
    pub fn streams(&self) -> &Streams {
        &self.streams
    }

    /// Runs `worker`'s partitions for whoever asks, until the [streams](Self::streams) are closed. Spawn it beside the
    /// worker's gRPC server. Dropping the future closes the streams, and so fails the partitions that are running.
    pub fn serve(&self, worker: Worker) -> impl Future<Output = ()> + Send + use<> {
        self.serve_with(worker, |_, _| Ok(()))
    }

    /// Like [`serve`](Self::serve), but first shows each request's sender and headers to `check`, whose error fails the
    /// query. These requests do not pass your gRPC server's interceptors, so repeat their checks here.
    pub fn serve_with<F>(&self, worker: Worker, check: F) -> impl Future<Output = ()> + Send + use<F>
    where
        F: Fn(&Peer, &HeaderMap) -> Result<()> + Send + Sync + 'static,
    {
        serve(ClosesOnDrop(self.streams.clone()), worker, Arc::new(check))
    }
}

fn next_port(url: &Url) -> Result<Address> {
    match (url.host(), url.port_or_known_default().and_then(|port| port.checked_add(1))) {
        (Some(host), Some(port)) => Ok(format!("{host}:{port}").into()),
        _ => config_err!("the worker URL {url} needs a host, and a port below 65535"),
    }
}

#[async_trait]
impl ChannelResolver for Transport {
    async fn get_worker_client_for_url(&self, url: &Url) -> Result<Box<dyn WorkerChannel>> {
        let Self { streams, probes, locate, grpc } = self.clone();
        Ok(Box::new(Remote { url: url.clone(), address: locate(url)?, streams, probes, grpc }))
    }
}

impl fmt::Debug for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transport").field("streams", &self.streams).finish_non_exhaustive()
    }
}
