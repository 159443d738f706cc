//! The settings of streams.

use super::header::{REQUESTS, worker_name};
use crate::{ClientConfig, LinkConfig, Protocol, QueueConfig, ServerConfig};
use std::net::IpAddr;
use std::time::Duration;

/// Settings of [`Streams`](super::Streams). They are checked when it is bound.
///
/// ```
/// use taskwire::streams::{Streams, StreamsConfig};
/// use taskwire::{Context, LinkConfig};
///
/// let config = StreamsConfig::new().link(LinkConfig::new().job("sales")).map_client(|client| client.name("worker-3"));
/// let streams = Streams::bind(&Context::new()?, "127.0.0.1:0", config)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct StreamsConfig {
    server: ServerConfig,
    client: ClientConfig,
    pub(super) queue: QueueConfig,
    pub(super) advertised_port: Option<u16>,
}

impl Default for StreamsConfig {
    fn default() -> Self {
        Self {
            server: ServerConfig::new(),
            client: ClientConfig::new().trust_refusals(true).connect_timeout(Duration::from_secs(10)),
            queue: QueueConfig::new().align(64),
            advertised_port: None,
        }
    }
}

impl StreamsConfig {
    /// The default settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// The job's name, the message limit and the timeouts, for the server and the clients alike. The
    /// [`worker`](LinkConfig::worker) name is not used.
    pub fn link(self, link: LinkConfig) -> Self {
        self.map_server(|server| server.link(link.clone())).map_client(|client| client.link(link))
    }

    /// Changes the settings of the server, which receives this process's streams and the requests to it.
    ///
    /// [`max_channels`](ServerConfig::max_channels) is the most streams that this process can have open as a consumer,
    /// with no separate limit for each peer. [`admit`](ServerConfig::admit) is asked once for each consumer, with both
    /// tasks 0.
    pub fn map_server(mut self, amend: impl FnOnce(ServerConfig) -> ServerConfig) -> Self {
        self.server = amend(self.server);
        self
    }

    /// Changes the settings of the clients, which send requests and streams.
    ///
    /// Since a query is waiting, two defaults differ: [`trust_refusals`](ClientConfig::trust_refusals) is on, and
    /// [`connect_timeout`](ClientConfig::connect_timeout) is 10 s.
    pub fn map_client(mut self, amend: impl FnOnce(ClientConfig) -> ClientConfig) -> Self {
        self.client = amend(self.client);
        self
    }

    /// The settings of each stream's queue. Default: [aligned](QueueConfig::align) to 64 bytes, so that columns can be
    /// read in place.
    pub fn queue(mut self, config: QueueConfig) -> Self {
        self.queue = config;
        self
    }

    /// The port at which producers reach this process, if a container or a proxy maps it. Default: the one it listens on.
    pub fn advertised_port(mut self, port: u16) -> Self {
        self.advertised_port = Some(port);
        self
    }

    pub(super) fn check(&self) -> Result<(), crate::Error> {
        if self.advertised_port == Some(0) {
            return Err(crate::Error::invalid_setting("advertised_port", "port 0 cannot be dialled"));
        }
        if self.server.protocol != Protocol::Native || self.client.protocol != Protocol::Native {
            return Err(crate::Error::invalid_setting("protocol", "streams need the native protocol"));
        }
        self.server.check().and(self.client.check()).and(self.queue.check())
    }

    pub(super) fn most_streams(&self) -> usize {
        self.server.max_channels
    }

    pub(super) fn largest_received(&self) -> usize {
        self.server.link.max_message_size
    }

    pub(super) fn largest_sent(&self) -> usize {
        self.client.link.max_message_size
    }

    /// A consumer does not hear of a channel that its server keeps out, and would wait for it. So the server has a place
    /// for every stream, finished or not, and admits them all.
    pub(super) fn server(&self) -> ServerConfig {
        let places = (2 * (self.server.max_channels + self.server.max_sessions)).min(ServerConfig::MOST_COUNT);
        let config = ServerConfig { lets_consumers_cancel: true, max_channels_per_peer: None, ..self.server.clone() };
        let config = config.max_channels(places);
        match config.admit.clone() {
            Some(admit) => config.admit(move |peer, source, target| target != REQUESTS || admit(peer, source, target)),
            None => config,
        }
    }

    /// For requests. They have to come from the address that the process listens on, since their answers go there.
    pub(super) fn asking_from(&self, own: IpAddr) -> ClientConfig {
        let config = ClientConfig { lets_consumers_cancel: true, trusts_successors: true, ..self.client.clone() };
        // `max_buffer` bounds its one channel. A request that had to wait for a reservation would lose it to any other.
        config.budget(usize::MAX).map_link(|link| LinkConfig { source: Some(own), ..link.worker("") })
    }

    /// For answers, which only the server of that incarnation may get.
    pub(super) fn answering_to(&self, incarnation: u64) -> ClientConfig {
        let config = ClientConfig { lets_consumers_cancel: true, ..self.client.clone() };
        config.map_link(|link| link.worker(&worker_name(incarnation)))
    }
}
