//! Inputs that send all they can, and a consumer that takes its time over each delivery.

use std::time::{Duration, Instant};
use taskwire::internals::network::{Network, Path, Shape};
use taskwire::{
    AsyncClient, Channel, ClientConfig, Delivery, IConnection, QueueConfig, Server, ServerConfig, TaskId, TaskQueue,
    TaskStats,
};

pub const TARGET: Duration = Duration::from_millis(100);
pub const SECOND: Duration = Duration::from_secs(1);
pub const KB: f64 = 1e3;
pub const MB: f64 = 1e6;

pub struct Plan {
    pub server: ServerConfig,
    pub client: ClientConfig,
    pub queue: QueueConfig,
    pub one_way: Duration,
    pub inputs: usize,
    pub size: usize,
    /// The consumer's, in bytes of payload a second.
    pub rate: f64,
}

impl Default for Plan {
    fn default() -> Self {
        let (server, client, queue) =
            (ServerConfig::new(), ClientConfig::new(), QueueConfig::new().target_delay(TARGET));
        Self { server, client, queue, one_way: Duration::from_micros(200), inputs: 8, size: 100, rate: MB }
    }
}

pub struct Job {
    pub network: Network,
    pub path: Path,
    pub server: Server,
    pub client: AsyncClient,
    pub queue: TaskQueue,
    pub channels: Vec<Channel>,
    /// The first this many channels send.
    pub busy: usize,
    /// How long the senders' thread waits for a core each time.
    pub lag: Duration,
    pub rate: f64,
    /// The bytes of payload that the consumer has taken from each channel.
    pub taken: Vec<usize>,
    pub largest_batch: usize,
    payload: Vec<u8>,
    busy_until: Instant,
    next_send: Instant,
}

impl Job {
    pub fn start(plan: Plan) -> Self {
        let mut network = Network::new(0);
        let server = network.bind(plan.server).unwrap();
        let queue = server.register_queue_with(TaskId(0), plan.queue).unwrap();
        let path = Path::new(Shape { latency: plan.one_way, capacity: 1 << 30, longest_transfer: None });
        let client = network.connect(plan.client, &path).unwrap();
        let channels =
            (0..plan.inputs as u32).map(|source| client.channel(TaskId(source), TaskId(0)).unwrap()).collect();
        // A target binds a sender only from its first credit.
        network.run_for(SECOND);
        let (busy, rate, taken, payload) = (plan.inputs, plan.rate, vec![0; plan.inputs], vec![7; plan.size]);
        let (lag, busy_until, next_send) = (Duration::ZERO, network.now(), network.now());
        Self {
            network,
            path,
            server,
            client,
            queue,
            channels,
            busy,
            lag,
            rate,
            taken,
            largest_batch: 0,
            payload,
            busy_until,
            next_send,
        }
    }

    /// Lets everybody do what they can, or else moves the clock. Returns a delivery that is no batch.
    fn step(&mut self, limit: Instant) -> Option<Delivery> {
        let now = self.network.now();
        if now >= self.busy_until
            && let Ok(delivery) = self.queue.try_recv()
        {
            let Delivery::Batch(batch) = &delivery else { return Some(delivery) };
            let bytes = batch.len() * self.payload.len();
            self.taken[batch.source().0 as usize] += bytes;
            self.largest_batch = self.largest_batch.max(bytes);
            self.busy_until = now + Duration::from_secs_f64(bytes as f64 / self.rate);
        } else if !self.network.turn() {
            if now >= self.next_send {
                self.next_send = now + self.lag;
                for channel in &mut self.channels[..self.busy] {
                    while channel.try_send(&self.payload).inspect_err(|error| assert!(error.is_full())).is_ok() {}
                }
            }
            let due = [self.busy_until, self.next_send].into_iter().filter(|&due| due > now);
            self.network.step(due.fold(limit, Instant::min));
        }
        None
    }

    /// Returns the consumer's rate meanwhile.
    pub fn run_for(&mut self, time: Duration) -> f64 {
        let (limit, before) = (self.network.now() + time, self.taken.iter().sum::<usize>());
        while self.network.now() < limit {
            assert!(self.step(limit).is_none());
        }
        (self.taken.iter().sum::<usize>() - before) as f64 / time.as_secs_f64()
    }

    /// How long the consumer takes to hold a marker of every input.
    pub fn checkpoint(&mut self) -> Duration {
        let (started, mut held) = (self.network.now(), Vec::new());
        self.channels.iter_mut().for_each(|channel| channel.try_send_marker(b"barrier").unwrap());
        while held.len() < self.channels.len() {
            assert!(self.network.now() < started + 60 * SECOND, "the checkpoint never ends");
            held.extend(self.step(started + 60 * SECOND));
        }
        self.network.now() - started
    }

    pub fn task_stats(&self) -> TaskStats {
        self.server.stats().tasks.remove(0)
    }
}
