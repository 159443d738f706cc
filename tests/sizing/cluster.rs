//! One server and any number of clients, which the test drives call by call.

use crate::job::SECOND;
use std::time::Duration;
use taskwire::testing::{Host, Network};
use taskwire::{AsyncClient, ClientConfig, Delivery, LostReason, Server, ServerConfig, TaskId, TaskQueue};

pub const ROUND_TRIP: Duration = Duration::from_millis(2);

pub struct Cluster {
    pub network: Network,
    pub server: Server,
    server_host: Host,
    /// Each client's, in the order in which they were made.
    pub hosts: Vec<Host>,
}

impl Cluster {
    pub fn new(config: ServerConfig) -> Self {
        let mut network = Network::new(0);
        let server_host = network.host("server");
        let server = network.context(server_host).bind_with("0.0.0.0:7000", config).unwrap();
        Self { network, server, server_host, hosts: Vec::new() }
    }

    /// A client that has yet to dial.
    pub fn connect(&mut self, config: ClientConfig) -> AsyncClient {
        let host = self.network.host(&format!("client-{}", self.hosts.len()));
        self.hosts.push(host);
        self.network.set_latency(host, self.server_host, ROUND_TRIP / 2);
        self.network.context(host).connect_async_with("server:7000", config).unwrap()
    }

    pub fn queue(&self, task: TaskId) -> TaskQueue {
        self.server.register_queue(task).unwrap()
    }

    /// A client that has reached the server.
    pub fn client(&mut self) -> AsyncClient {
        let client = self.connect(ClientConfig::new());
        self.settle();
        client
    }

    /// Longer than the server takes to decide anything.
    pub fn settle(&mut self) {
        self.network.run_for(2 * SECOND);
    }

    /// Calls `work` once in each round trip, until it says that it is done.
    #[track_caller]
    pub fn repeat(&mut self, mut work: impl FnMut() -> bool) {
        let deadline = self.network.clock().now() + 100 * SECOND;
        while !work() {
            assert!(self.network.clock().now() < deadline, "the work never ends");
            self.network.run_for(ROUND_TRIP);
        }
    }

    /// Takes deliveries until no more come.
    pub fn drain(&mut self, queue: &TaskQueue) -> Vec<(TaskId, Seen)> {
        let mut seen = Vec::new();
        loop {
            self.settle();
            let before = seen.len();
            seen.extend(take(queue));
            if seen.len() == before {
                return seen;
            }
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Seen {
    Message(Vec<u8>),
    Marker,
    End,
    Lost(LostReason),
}

/// What the queue has now, with the source of each.
pub fn take(queue: &TaskQueue) -> Vec<(TaskId, Seen)> {
    let mut seen = Vec::new();
    while let Ok(delivery) = queue.try_recv() {
        let source = delivery.source();
        match delivery {
            Delivery::Batch(batch) => seen.extend(batch.iter().map(|it| (source, Seen::Message(it.to_vec())))),
            Delivery::Marker(_) => seen.push((source, Seen::Marker)),
            Delivery::End(_) => seen.push((source, Seen::End)),
            Delivery::Lost(lost) => seen.push((source, Seen::Lost(lost.reason().clone()))),
            other => panic!("nobody sent {other:?}"),
        }
    }
    seen
}

pub fn from_source(seen: &[(TaskId, Seen)], source: TaskId) -> Vec<Seen> {
    seen.iter().filter(|it| it.0 == source).map(|it| it.1.clone()).collect()
}
