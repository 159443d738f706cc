//! Workers whose timeouts are far above a test's deadline, so that no test can pass by one of them.

use crate::support::proxy::Proxy;
use crate::support::{DEADLINE, loopback, next, payload, take_payloads};
use std::net::SocketAddr;
use std::ops::{Deref, Range};
use std::time::Duration;
use taskwire::mesh::{Cause, Change, Error, Mesh, MeshConfig, Why};
use taskwire::{Channel, ClientConfig, Context, Delivery, LinkConfig, LostReason, ServerConfig, TaskId, TaskQueue};

pub const HOUR: Duration = Duration::from_secs(3600);
pub const TASK: TaskId = TaskId(7);

pub type Table = Vec<(String, SocketAddr)>;

pub fn link() -> LinkConfig {
    LinkConfig::new().heartbeat(HOUR).silence_timeout(HOUR).handshake_timeout(HOUR).session_timeout(HOUR)
}

pub fn client_config(link: LinkConfig) -> ClientConfig {
    let redial = (Duration::from_millis(5), Duration::from_millis(20));
    ClientConfig::new().link(link).connect_timeout(HOUR).queue_timeout(HOUR).redial(redial.0, redial.1)
}

pub fn config_with(link: LinkConfig) -> MeshConfig {
    MeshConfig::new().server(ServerConfig::new().link(link.clone())).client(client_config(link))
}

pub fn config() -> MeshConfig {
    config_with(link())
}

/// A mesh on a context of its own, with one queue.
pub struct Worker {
    pub mesh: Mesh,
    pub queue: TaskQueue,
}

impl Deref for Worker {
    type Target = Mesh;

    fn deref(&self) -> &Mesh {
        &self.mesh
    }
}

impl Worker {
    /// It listens, and its table has only itself.
    pub fn new(name: &str) -> Self {
        Self::with(name, config())
    }

    pub fn with(name: &str, config: MeshConfig) -> Self {
        Self::at(name, loopback(), config)
    }

    pub fn at(name: &str, address: SocketAddr, config: MeshConfig) -> Self {
        let mesh = Mesh::bind(&Context::new().unwrap(), name, [(name, address)], config).unwrap();
        Self { queue: mesh.server().register_queue(TASK).unwrap(), mesh }
    }

    pub fn entry(&self) -> (String, SocketAddr) {
        (self.name().into(), self.server().local_addr())
    }

    pub fn channel_to(&self, name: &str) -> Channel {
        self.client(name).unwrap().channel(TaskId(1), TASK).unwrap()
    }

    /// An open channel whose first message `other` has taken.
    pub fn open_channel_to(&self, other: &Self) -> Channel {
        let mut channel = self.channel_to(other.name());
        send(&mut channel, 0..1);
        other.expect_messages(0..1);
        channel
    }

    #[track_caller]
    pub fn next_change(&self, name: &str) -> Change {
        let event = self.recv_timeout(DEADLINE).unwrap();
        assert_eq!(event.name(), name, "{event}");
        event.change().clone()
    }

    #[track_caller]
    pub fn expect_loss(&self, name: &str) -> Cause {
        match self.next_change(name) {
            Change::Lost(cause) => cause,
            other => panic!("expected a loss, got {other:?}"),
        }
    }

    /// Waits for all peers, and takes the events, which have to be arrivals.
    #[track_caller]
    pub fn settle(&self) {
        self.wait(DEADLINE).unwrap();
        while let Ok(event) = self.try_recv() {
            assert_eq!(event.change(), &Change::Joined, "{event}");
        }
    }

    #[track_caller]
    pub fn expect_no_event(&self) {
        assert_eq!(self.try_recv().ok(), None);
    }

    #[track_caller]
    pub fn expect_messages(&self, numbers: Range<u64>) {
        let taken = take_payloads(&self.queue, numbers.clone().count());
        assert!(taken.into_iter().eq(numbers.map(message)), "a message is wrong");
    }

    #[track_caller]
    pub fn expect_end(&self) {
        let delivery = next(&self.queue);
        assert!(matches!(delivery, Delivery::End(_)), "{delivery:?}");
    }

    #[track_caller]
    pub fn expect_lost_channel(&self, from: &str) -> LostReason {
        match next(&self.queue) {
            Delivery::Lost(lost) if lost.peer().name() == from => lost.reason().clone(),
            other => panic!("expected a loss from {from}, got {other:?}"),
        }
    }

    pub fn missing(&self) -> Vec<(String, Why)> {
        self.try_wait().err().map_or_else(Vec::new, waited_for)
    }
}

#[track_caller]
pub fn waited_for(error: Error) -> Vec<(String, Why)> {
    let Error::Waiting(missing) = error else { panic!("{error}") };
    missing.iter().map(|peer| (peer.name().into(), peer.why().clone())).collect()
}

/// The reason in what `wait_closed` has returned.
#[track_caller]
pub fn end_of(waited: Result<(), taskwire::Error>) -> LostReason {
    let Err(taskwire::Error::Lost(reason)) = waited else { panic!("expected a loss, got {waited:?}") };
    reason
}

pub fn message(number: u64) -> Vec<u8> {
    payload(1, number, 100)
}

pub fn send(channel: &mut Channel, numbers: Range<u64>) {
    numbers.for_each(|number| channel.send_timeout(&message(number), DEADLINE).unwrap());
}

pub fn table_of(workers: &[&Worker]) -> Table {
    workers.iter().map(|worker| worker.entry()).collect()
}

#[track_caller]
pub fn join(epoch: u64, table: &Table, workers: &[&Worker]) {
    workers.iter().for_each(|worker| worker.update(epoch, table.clone()).unwrap());
    workers.iter().for_each(|worker| worker.settle());
}

#[track_caller]
pub fn joined<const N: usize>(names: [&str; N]) -> [Worker; N] {
    let workers = names.map(Worker::new);
    join(0, &table_of(&workers.each_ref()), &workers.each_ref());
    workers
}

/// Joins two workers, each behind a proxy.
#[track_caller]
pub fn join_through_proxies(workers: [&Worker; 2]) -> [Proxy; 2] {
    let proxies = workers.map(|worker| Proxy::to(worker.server().local_addr()));
    let table = workers.iter().zip(&proxies).map(|(worker, proxy)| (worker.name().into(), proxy.address()));
    join(0, &table.collect(), &workers);
    proxies
}

/// Breaks the connections through `proxy`, and lets no new one through.
pub fn block(proxy: &Proxy) {
    proxy.set_target(None);
    proxy.cut();
}
