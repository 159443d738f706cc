//! The set-ups and checks that the tests share.

use crate::log;
pub use crate::support::at_some_pace;
use crate::support::proxy::{Direction, Faults, Proxy};
use crate::support::{DEADLINE, next, payload, serve, take_payloads, wait_until};
use socket2::{Domain, Socket, Type};
use std::collections::HashMap;
use std::net::SocketAddr;
use std::ops::{Deref, Range};
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};
use std::time::Duration;
use taskwire::{
    AsyncClient, Channel, ChannelStats, ClientConfig, Context, ContextConfig, Delivery, Error, IConnection, LinkChange,
    LinkConfig, LinkEvent, LostReason, Outbound, Protocol, Server, ServerConfig, TaskId, TaskMessage, TaskQueue,
};

pub const SOURCE: TaskId = TaskId(1);
pub const TASK: TaskId = TaskId(7);

pub const PROTOCOLS: &[Protocol] = &[
    Protocol::Native,
    #[cfg(feature = "jstorm")]
    Protocol::JStorm,
];

pub const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub fn message(text: &'static str) -> TaskMessage {
    TaskMessage::new(SOURCE, TASK, text)
}

/// No timer of this link fires during a test, so none can hide a stall.
pub fn quiet_link() -> LinkConfig {
    let never = 100 * DEADLINE;
    LinkConfig::new().heartbeat(never).silence_timeout(never).handshake_timeout(never).session_timeout(never)
}

pub fn client_config(link: LinkConfig) -> ClientConfig {
    ClientConfig::new().link(link).redial(ms(1), ms(10))
}

pub fn server_config() -> ServerConfig {
    ServerConfig::new().link(quiet_link())
}

/// A port that is ours, and refuses connections because nothing listens on it.
pub fn refusing_port() -> (Socket, SocketAddr) {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
    let address = socket.local_addr().unwrap().as_socket().unwrap();
    (socket, address)
}

#[track_caller]
pub fn reason_of(error: &Error) -> LostReason {
    let Error::Lost(reason) = error else { panic!("expected a loss, got {error:?}") };
    reason.clone()
}

#[track_caller]
pub fn end_of(client: &AsyncClient) -> LostReason {
    reason_of(&client.wait_closed(DEADLINE).unwrap_err())
}

#[track_caller]
pub fn next_loss(queue: &TaskQueue) -> LostReason {
    match next(queue) {
        Delivery::Lost(lost) => lost.reason().clone(),
        other => panic!("expected a loss, got {other:?}"),
    }
}

#[track_caller]
pub fn channel_stats(connection: &dyn IConnection, source: TaskId) -> ChannelStats {
    connection.stats().channels.into_iter().find(|channel| channel.source == source).unwrap()
}

/// Sends one message, and takes it from `queue`.
#[track_caller]
pub fn assert_flows(client: &dyn Outbound, queue: &TaskQueue) {
    client.send_timeout(TaskMessage::new(SOURCE, queue.task(), "alive"), DEADLINE).unwrap();
    client.flush(DEADLINE).unwrap();
    assert_eq!(take_payloads(queue, 1), [b"alive"]);
}

/// The link events of one side.
#[derive(Clone, Default)]
pub struct Events(Arc<Mutex<Vec<(LinkEvent, ThreadId)>>>);

impl Events {
    pub fn watch(&self, link: LinkConfig) -> LinkConfig {
        let events = self.clone();
        link.on_event(move |event| events.0.lock().unwrap().push((event.clone(), thread::current().id())))
    }

    pub fn all(&self) -> Vec<LinkEvent> {
        self.0.lock().unwrap().iter().map(|(event, _)| event.clone()).collect()
    }

    pub fn changes(&self) -> Vec<LinkChange> {
        self.all().iter().map(|event| event.change().clone()).collect()
    }

    #[track_caller]
    pub fn wait_for(&self, change: &LinkChange) {
        wait_until(&format!("the link reports {change:?}"), || self.changes().contains(change));
    }

    #[track_caller]
    pub fn wait_for_down(&self, cause: &str) {
        let is_wanted = |change: &LinkChange| matches!(change, LinkChange::Down(text) if text.contains(cause));
        wait_until(&format!("the link goes down with {cause:?}"), || self.changes().iter().any(is_wanted));
    }

    /// The warnings of the I/O thread that reported the first event.
    pub fn warnings(&self) -> Vec<String> {
        self.0.lock().unwrap().first().map_or(Vec::new(), |(_, thread)| log::lines_of(*thread))
    }
}

/// A context that shuts down when dropped. Its clients would otherwise go on dialling ports that the test has freed.
pub struct Scoped(Context);

impl Scoped {
    pub fn new(config: ContextConfig) -> Self {
        Self(Context::new_with(config).unwrap())
    }
}

impl Default for Scoped {
    fn default() -> Self {
        Self::new(ContextConfig::new())
    }
}

impl Deref for Scoped {
    type Target = Context;

    fn deref(&self) -> &Context {
        &self.0
    }
}

impl Drop for Scoped {
    fn drop(&mut self) {
        _ = self.0.shutdown(Duration::ZERO);
    }
}

/// A server with a queue for [`TASK`], behind a proxy. Each field is dropped before what it dials.
pub struct Rig {
    /// For clients. The server has a context of its own.
    pub context: Scoped,
    pub proxy: Proxy,
    pub server: Server,
    pub queue: TaskQueue,
}

impl Rig {
    pub fn new(config: ServerConfig) -> Self {
        Self::around(serve(config).1)
    }

    pub fn around(server: Server) -> Self {
        let (queue, proxy) = (server.register_queue(TASK).unwrap(), Proxy::to(server.local_addr()));
        Self { server, queue, proxy, context: Scoped::default() }
    }

    pub fn client(&self) -> AsyncClient {
        self.client_with(client_config(quiet_link()))
    }

    pub fn client_with(&self, config: ClientConfig) -> AsyncClient {
        self.context.connect_async_with(self.proxy.address(), config).unwrap()
    }

    pub fn swallow(&self, direction: Direction) {
        self.proxy.set_faults(direction, Faults { swallow: true, ..Faults::default() });
    }

    pub fn clear_faults(&self) {
        self.proxy.set_faults(Direction::ToServer, Faults::default());
        self.proxy.set_faults(Direction::ToClient, Faults::default());
    }

    /// Cuts every connection, and lets no new one through.
    pub fn unplug(&self) {
        self.proxy.set_target(None);
        self.proxy.cut();
    }

    pub fn plug_in(&self) {
        self.clear_faults();
        self.proxy.set_target(Some(self.server.local_addr()));
    }

    /// Replaces the server without a word to its clients, as a crash would.
    pub fn restart(&mut self) {
        self.restart_with(server_config());
    }

    pub fn restart_with(&mut self, config: ServerConfig) {
        self.unplug();
        self.server = serve(config).1;
        self.queue = self.server.register_queue(TASK).unwrap();
        self.plug_in();
    }
}

/// Numbered messages, whose size is a function of their number.
pub struct Sequence {
    size: fn(u64) -> usize,
    expected: HashMap<TaskId, u64>,
}

impl Sequence {
    pub fn of(size: fn(u64) -> usize) -> Self {
        Self { size, expected: HashMap::new() }
    }

    pub fn mixed() -> Self {
        Self::of(|number| if number % 97 == 96 { 300_000 } else { [0, 1, 100, 255, 3000, 20_000][number as usize % 6] })
    }

    #[track_caller]
    pub fn send(&self, channel: &mut Channel, numbers: Range<u64>) {
        for number in numbers {
            channel.send_timeout(&payload(channel.source().0, number, (self.size)(number)), DEADLINE).unwrap();
        }
    }

    pub fn taken(&self) -> u64 {
        self.expected.values().sum()
    }

    /// Panics at a gap, a duplicate or damage.
    #[track_caller]
    pub fn check(&mut self, delivery: &Delivery) {
        let Delivery::Batch(batch) = delivery else { panic!("expected a batch, got {delivery:?}") };
        let (source, number) = (batch.source(), self.expected.entry(batch.source()).or_default());
        for bytes in batch {
            assert!(bytes == payload(source.0, *number, (self.size)(*number)), "message {number} of {source} is wrong");
            *number += 1;
        }
    }

    /// Takes and checks messages until there have been exactly `total`.
    #[track_caller]
    pub fn take_until(&mut self, queue: &TaskQueue, total: u64) {
        while self.taken() < total {
            self.check(&next(queue));
        }
        assert_eq!(self.taken(), total);
    }
}
