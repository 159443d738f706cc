//! The public simulated network, used as an engine would use it.

mod addresses;
mod faults;
mod recovery;
mod running;
mod sharing;

use std::time::Duration;
use taskwire::testing::{Host, Network};
use taskwire::{AsyncClient, Channel, Delivery, IConnection, Server, TaskId, TaskQueue};

const SECOND: Duration = Duration::from_secs(1);
const HOUR: Duration = Duration::from_secs(3600);

/// One channel from the host `near` to the host `far`, over which a first message has gone.
struct Link {
    network: Network,
    near: Host,
    far: Host,
    server: Server,
    client: AsyncClient,
    channel: Channel,
    queue: TaskQueue,
}

impl Link {
    fn new(seed: u64) -> Self {
        let mut network = Network::new(seed);
        let (near, far) = (network.host("near"), network.host("far"));
        let server = network.context(far).bind("far:7000").unwrap();
        let client = network.context(near).connect_async("far:7000").unwrap();
        let queue = server.register_queue(TaskId(2)).unwrap();
        let channel = client.channel(TaskId(1), TaskId(2)).unwrap();
        let mut link = Self { network, near, far, server, client, channel, queue };
        link.time_to_cross();
        link.network.run_for(SECOND);
        link
    }

    fn next(&mut self) -> Delivery {
        self.network.block_on(HOUR, self.queue.recv_async()).unwrap().unwrap()
    }

    #[track_caller]
    fn time_to_cross(&mut self) -> Duration {
        let started = self.network.clock().now();
        self.channel.try_send(b"probe").unwrap();
        assert!(matches!(self.next(), Delivery::Batch(batch) if batch.iter().eq([b"probe"])));
        self.network.clock().now() - started
    }

    fn resumes(&self) -> u64 {
        self.client.stats().resumes
    }
}
