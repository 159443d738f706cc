//! Callers that share one channel, and so one request for credit, while their client's budget is spent.

use crate::{HOUR, SECOND};
use futures::FutureExt;
use std::time::Duration;
use taskwire::testing::Network;
use taskwire::{
    AsyncClient, ClientConfig, IConnection, Outbound, Server, ServerConfig, TaskId, TaskMessage, TaskQueue,
};

const SMALLEST: usize = 4096;

fn message(len: usize) -> TaskMessage {
    TaskMessage::new(TaskId(1), TaskId(2), vec![0; len])
}

struct Rig {
    network: Network,
    server: Server,
    client: AsyncClient,
    queue: TaskQueue,
}

impl Rig {
    /// One message is in the queue.
    fn with(config: ServerConfig) -> Self {
        let mut network = Network::new(1);
        let (near, far) = (network.host("near"), network.host("far"));
        network.set_latency(near, far, SECOND / 100);
        let server = network.context(far).bind_with("far:7000", config).unwrap();
        let queue = server.register_queue(TaskId(2)).unwrap();
        let config = ClientConfig::new().guaranteed_buffer(SMALLEST).budget(SMALLEST);
        let client = network.context(near).connect_async_with("far:7000", config).unwrap();
        client.try_send(message(1)).unwrap();
        network.run_for(SECOND);
        Self { network, server, client, queue }
    }

    /// Each longer message needs a reservation, and the consumer takes all that comes.
    fn narrow() -> Self {
        let mut rig = Self::with(ServerConfig::new().guaranteed_window(SMALLEST).max_window(SMALLEST).budget(0));
        let (host, queue) = (rig.network.host("consumer"), rig.queue.clone());
        rig.network.spawn(host, async move { while queue.recv_async().await.is_ok() {} });
        rig.network.run_for(SECOND);
        rig
    }
}

#[test]
fn two_that_each_need_a_reservation_both_get_one() {
    for (lens, lag) in [([20_000, 50_000], 0), ([20_000, 50_000], 7), ([50_000, 20_000], 7)] {
        let Rig { mut network, client, .. } = Rig::narrow();
        let [mut first, second] = lens.map(|len| Box::pin(client.send_async(message(len))));
        assert!(first.as_mut().now_or_never().is_none());
        network.run_for(Duration::from_millis(lag));
        network.block_on(SECOND, futures::future::try_join(second, first)).unwrap().unwrap();
    }
}

#[test]
fn a_reservation_that_nobody_comes_for_gives_way() {
    let Rig { mut network, client, .. } = Rig::narrow();
    assert!(client.try_send(message(30_000)).unwrap_err().is_full());
    network.run_for(SECOND);
    network.block_on(SECOND, client.send_async(message(50_000))).unwrap().unwrap();
}

#[test]
fn a_message_that_was_refused_and_dropped_keeps_no_shorter_one_waiting() {
    let mut rig = Rig::with(ServerConfig::new());
    assert!(rig.client.try_send(message(8 << 20)).unwrap_err().is_full());
    rig.network.run_for(SECOND);
    rig.network.block_on(SECOND, rig.client.send_async(message(200_000))).unwrap().unwrap();
}

#[test]
fn no_reservation_outlasts_the_last_caller_that_gives_up() {
    let mut rig = Rig::narrow();
    for len in [20_000, 20_000, 50_000] {
        assert!(rig.client.send_async(message(len)).now_or_never().is_none());
    }
    rig.network.run_for(HOUR / 60);
    assert_eq!(rig.server.stats().borrowed_bytes, 0);
}
