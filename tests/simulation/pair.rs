//! One client and one server with one task.

use crate::calls::once;
use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::time::Duration;
use taskwire::internals::network::{Direction, Fault, Network, Path, Shape, Trap};
use taskwire::{
    AsyncClient, Channel, ClientConfig, Delivery, FlushError, LinkChange, LinkConfig, LostReason, QueueConfig, Server,
    ServerConfig, TaskId, TaskQueue,
};

pub const SOURCE: TaskId = TaskId(1);
pub const TARGET: TaskId = TaskId(7);
pub const WINDOW: usize = 4096;
pub const HEARTBEAT: Duration = Duration::from_secs(1);
pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(2);
pub const SILENCE_TIMEOUT: Duration = Duration::from_secs(4);
pub const SESSION_TIMEOUT: Duration = Duration::from_secs(30);
/// Long enough for a few round trips, and shorter than any timeout.
pub const MOMENT: Duration = Duration::from_millis(200);

/// What a consumer has taken.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Seen {
    Message(Vec<u8>),
    Marker(Vec<u8>),
    Progress(u64),
    End,
    Lost(LostReason),
}

/// The events of one side.
#[derive(Clone, Default)]
pub struct Changes(Arc<Mutex<Vec<LinkChange>>>);

impl Changes {
    pub fn all(&self) -> Vec<LinkChange> {
        self.0.lock().unwrap().clone()
    }

    fn link(&self) -> LinkConfig {
        let log = self.clone();
        LinkConfig::new()
            .heartbeat(HEARTBEAT)
            .handshake_timeout(HANDSHAKE_TIMEOUT)
            .silence_timeout(SILENCE_TIMEOUT)
            .session_timeout(SESSION_TIMEOUT)
            .on_event(move |event| log.0.lock().unwrap().push(event.change().clone()))
    }
}

pub struct Pair {
    pub network: Network,
    pub path: Path,
    pub client: AsyncClient,
    pub server: Server,
    pub queue: TaskQueue,
    pub client_changes: Changes,
    pub server_changes: Changes,
}

impl Pair {
    /// Nothing has run yet, so a planned trap meets the first connection.
    pub fn new() -> Self {
        Self::with(|client, _| client, |server, _| server)
    }

    /// Each function gets the usual settings and their link, and may change them.
    pub fn with(
        client: impl FnOnce(ClientConfig, LinkConfig) -> ClientConfig,
        server: impl FnOnce(ServerConfig, LinkConfig) -> ServerConfig,
    ) -> Self {
        let (mut network, path) = (Network::new(0), Path::new(Shape::default()));
        let (client_changes, server_changes) = (Changes::default(), Changes::default());
        let config = ServerConfig::new().link(server_changes.link()).guaranteed_window(WINDOW).max_window(WINDOW);
        let server = network.bind(server(config, server_changes.link())).unwrap();
        let queue = server.register_queue_with(TARGET, QueueConfig::new().capacity(WINDOW)).unwrap();
        let config = ClientConfig::new().link(client_changes.link());
        let client = network.connect(client(config, client_changes.link()), &path).unwrap();
        Self { network, path, client, server, queue, client_changes, server_changes }
    }

    /// A channel that has its credit.
    pub fn open(&mut self) -> Channel {
        let channel = self.client.channel(SOURCE, TARGET).unwrap();
        self.network.run_for(MOMENT);
        channel
    }

    /// Makes `fault` happen now.
    pub fn strike(&self, direction: Direction, fault: Fault) {
        self.path.set_trap(Trap { direction, after: 0, fault });
    }

    /// All that the consumer can take in the next `time`.
    pub fn consume_for(&mut self, time: Duration) -> Vec<Seen> {
        let mut seen = Vec::new();
        _ = self.network.run_until(time, || {
            take_all(&self.queue, &mut seen);
            false
        });
        seen
    }

    /// Closes the client while the consumer takes all that comes.
    pub fn close(&mut self) -> (Result<(), FlushError>, Vec<Seen>) {
        let mut seen = Vec::new();
        let mut closed = Poll::Pending;
        _ = self.network.run_until(10 * SESSION_TIMEOUT, || {
            take_all(&self.queue, &mut seen);
            closed = once(self.client.close_async());
            closed.is_ready()
        });
        let Poll::Ready(closed) = closed else { panic!("the close never ended") };
        (closed, seen)
    }
}

fn take_all(queue: &TaskQueue, seen: &mut Vec<Seen>) {
    while let Ok(delivery) = queue.try_recv() {
        match delivery {
            Delivery::Batch(batch) => seen.extend(batch.iter().map(|payload| Seen::Message(payload.to_vec()))),
            Delivery::Marker(marker) => seen.push(Seen::Marker(marker.payload().to_vec())),
            Delivery::Progress(progress) => seen.push(Seen::Progress(progress.time())),
            Delivery::End(_) => seen.push(Seen::End),
            Delivery::Lost(lost) => seen.push(Seen::Lost(lost.reason().clone())),
            _ => panic!("unknown delivery: {delivery:?}"),
        }
    }
}

#[track_caller]
pub fn send(channel: &mut Channel, payload: &[u8]) -> Seen {
    channel.try_send(payload).expect("the message was refused");
    Seen::Message(payload.to_vec())
}
