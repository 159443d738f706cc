//! When a client compresses. Compressing takes no time here, so these show the decisions and not the speed.

use crate::job::SECOND;
use std::time::Duration;
use taskwire::internals::network::{Direction, Fault, Network, Path, Shape, Trap};
use taskwire::{
    AsyncClient, Channel, ClientConfig, Delivery, IConnection, QueueConfig, Server, ServerConfig, TaskId, TaskQueue,
};

const MILLISECOND: Duration = Duration::from_millis(1);
/// 10 MB/s.
const SLOW: Shape = Shape { latency: MILLISECOND, capacity: 10_000, longest_transfer: None };

struct Stream {
    network: Network,
    path: Path,
    client: AsyncClient,
    channel: Channel,
    queue: TaskQueue,
    _server: Server,
    payload: Vec<u8>,
}

/// `len` bytes, of which about one part in `ratio` is noise.
fn shrinking(len: usize, ratio: usize) -> Vec<u8> {
    let (mut bytes, mut random) = (vec![0; len], fastrand::Rng::with_seed(1));
    bytes.chunks_exact_mut(1000).for_each(|chunk| random.fill(&mut chunk[..1000 / ratio]));
    bytes
}

impl Stream {
    fn start(shape: Shape, config: ClientConfig, ratio: usize) -> Self {
        Self::with_queue(shape, config, ratio, QueueConfig::new())
    }

    fn with_queue(shape: Shape, config: ClientConfig, ratio: usize, queue: QueueConfig) -> Self {
        let (mut network, path) = (Network::new(0), Path::new(shape));
        let server = network.bind(ServerConfig::new()).unwrap();
        let queue = server.register_queue_with(TaskId(0), queue).unwrap();
        let client = network.connect(config, &path).unwrap();
        let channel = client.channel(TaskId(1), TaskId(0)).unwrap();
        // Longer than the distance at which LZ4 would find the message before it.
        Self { network, path, client, channel, queue, _server: server, payload: shrinking(70_000, ratio) }
    }

    /// Sends up to `sends` messages a millisecond, and takes up to `takes` deliveries. Returns the consumer's MB/s.
    fn run(&mut self, time: Duration, sends: f64, takes: f64) -> f64 {
        let (mut bytes, mut may_send, mut may_take) = (0, 0.0, 0.0);
        for _ in 0..time.as_millis() {
            (may_send, may_take) = (f64::min(may_send, 1.0) + sends, f64::min(may_take, 1.0) + takes);
            while may_send >= 1.0 && self.channel.try_send(&self.payload).is_ok() {
                may_send -= 1.0;
            }
            self.network.run_for(MILLISECOND);
            while may_take >= 1.0
                && let Ok(delivery) = self.queue.try_recv()
            {
                let Delivery::Batch(batch) = delivery else { panic!("{delivery:?}") };
                assert!(batch.iter().all(|payload| payload == self.payload));
                (bytes, may_take) = (bytes + batch.len() * self.payload.len(), may_take - batch.len() as f64);
            }
        }
        bytes as f64 / time.as_secs_f64() / 1e6
    }

    fn flood(&mut self, time: Duration) -> f64 {
        self.run(time, 100.0, 100.0)
    }

    fn saved(&self) -> u64 {
        self.client.stats().saved_bytes
    }
}

fn compressing() -> ClientConfig {
    ClientConfig::new().compress(true)
}

#[test]
fn a_slow_link_carries_as_much_more_as_the_data_shrinks_and_goes_on_after_a_cut() {
    let mut stream = Stream::start(SLOW, compressing(), 3);
    for _ in 0..2 {
        stream.flood(SECOND / 2);
        let rate = stream.flood(SECOND);
        assert!(rate > 25.0, "{rate} MB/s");
        stream.path.set_trap(Trap { direction: Direction::ToServer, after: 5000, fault: Fault::Cut });
    }
    assert_eq!(stream.client.stats().resumes, 1);
}

#[test]
fn nothing_is_compressed_unless_the_client_asks_for_it() {
    let mut stream = Stream::start(SLOW, ClientConfig::new(), 3);
    let rate = stream.flood(SECOND / 2);
    assert!(rate > 8.0 && stream.saved() == 0, "{rate} MB/s, {} bytes saved", stream.saved());
}

#[test]
fn nothing_is_compressed_while_something_else_is_the_bottleneck() {
    let long = Shape { latency: 100 * MILLISECOND, capacity: 1 << 30, longest_transfer: None };
    let wide = Shape { capacity: 1 << 20, ..SLOW };
    for (what, shape, config, sends, takes) in [
        ("the sender", SLOW, compressing(), 0.05, 100.0),
        ("the consumer", wide, compressing(), 100.0, 0.1),
        ("the buffer", long, compressing().max_buffer(1 << 20), 100.0, 100.0),
    ] {
        let mut stream = Stream::start(shape, config, 3);
        let rate = stream.run(2 * SECOND, sends, takes);
        assert!(rate > 1.0 && stream.saved() == 0, "{what}: {rate} MB/s, {} bytes saved", stream.saved());
    }
}

#[test]
fn noise_goes_plain_and_compression_follows_the_data_and_the_load() {
    let mut stream = Stream::start(SLOW, compressing(), 1);
    assert!(stream.flood(SECOND) > 9.0 && stream.saved() == 0);
    stream.run(SECOND, 0.0, 100.0);
    stream.payload = shrinking(70_000, 3);
    stream.flood(SECOND);
    assert!(stream.flood(SECOND / 2) > 25.0);

    stream.run(SECOND, 0.05, 100.0);
    let saved = stream.saved();
    assert!(stream.run(SECOND, 0.05, 100.0) > 3.0 && stream.saved() == saved);
}

#[test]
fn a_short_queue_does_not_hide_a_slow_link() {
    let queue = QueueConfig::new().target_delay(20 * MILLISECOND);
    let mut stream = Stream::with_queue(Shape { capacity: 1000, ..SLOW }, compressing(), 3, queue);
    stream.payload = shrinking(2000, 3);
    stream.flood(SECOND);
    let rate = stream.flood(SECOND / 2);
    assert!(rate > 2.0, "{rate} MB/s on a link of 1 MB/s");
}
