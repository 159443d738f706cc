//! What the harness costs: 100-byte tuples from a spout to a bolt on another worker, with and without acking, beside
//! the bare transport between two contexts. Both take the default path within one host.
//!
//! An `array` tuple allocates nothing. A `vec` tuple is a `Vec<u8>` of its own, which the spout allocates and the bolt's
//! worker decodes. Every sample starts its workers and drains them inside the timed part, and checks that all has
//! arrived.

mod support;

use std::hint::black_box;
use std::marker::PhantomData;
use std::thread;
use std::time::{Duration, Instant};
use support::{SMALL, interleave, is_selected};
use taskwire::harness::{
    Bolt, Codec, Collector, Grouping, Next, Spout, SpoutCollector, TaskResult, Topology, TopologyConfig,
};
use taskwire::{Context, Delivery, TaskId};

const PAYLOAD: [u8; SMALL] = [7; SMALL];
/// Tuples per sample: enough for starting and draining not to matter.
const TUPLES: u64 = 5_000_000;

fn bare_transport() {
    let (sending, receiving) = (Context::new().unwrap(), Context::new().unwrap());
    let server = receiving.bind("127.0.0.1:0").unwrap();
    let queue = server.register_queue(TaskId(1)).unwrap();
    let mut channel = sending.connect_async(server.local_addr()).unwrap().channel(TaskId(0), TaskId(1)).unwrap();
    let sender = thread::spawn(move || {
        (0..TUPLES).for_each(|_| channel.send(black_box(&PAYLOAD)).unwrap());
        channel.finish().unwrap();
    });
    let mut received = 0;
    while let Delivery::Batch(batch) = queue.recv().unwrap() {
        received += batch.iter().map(black_box).count() as u64;
    }
    sender.join().unwrap();
    assert_eq!(received, TUPLES);
    [sending, receiving].iter().for_each(|context| context.shutdown(Duration::from_secs(5)).unwrap());
}

trait Tuple: Codec + From<[u8; SMALL]> {}

impl<T: Codec + From<[u8; SMALL]>> Tuple for T {}

struct Source<T> {
    left: u64,
    is_tracked: bool,
    tuples: PhantomData<T>,
}

impl<T: Tuple> Spout for Source<T> {
    type Output = T;

    fn next_tuple(&mut self, out: &mut SpoutCollector<T>) -> TaskResult<Next> {
        let Some(left) = self.left.checked_sub(1) else { return Ok(Next::Done) };
        self.left = left;
        let tuple = T::from(*black_box(&PAYLOAD));
        if self.is_tracked { out.emit_tracked(tuple, left) } else { out.emit(tuple) }?;
        Ok(Next::More)
    }
}

struct Sink<T>(PhantomData<T>);

impl<T: Tuple> Bolt for Sink<T> {
    type Input = T;
    type Output = ();

    fn execute(&mut self, tuple: T, _: &mut Collector<()>) -> TaskResult {
        black_box(tuple);
        Ok(())
    }
}

fn spout_to_bolt<T: Tuple>(ackers: usize) {
    let mut topology = Topology::builder_with("bench", TopologyConfig::new().ackers(ackers));
    topology.spout("source", 1, move || Source::<T> { left: TUPLES, is_tracked: ackers > 0, tuples: PhantomData });
    topology.bolt("sink", 1, || Sink::<T>(PhantomData)).input("source", Grouping::shuffle());
    let tasks = topology.build().unwrap().start(2).unwrap().wait().unwrap();
    assert_ne!(tasks[0].worker, tasks[1].worker);
    assert_eq!(tasks[1].metrics.executed, TUPLES);
    assert_eq!(tasks[0].metrics.acked, if ackers > 0 { TUPLES } else { 0 });
}

/// In millions of tuples a second.
fn rate(run: impl FnOnce()) -> f64 {
    let start = Instant::now();
    run();
    TUPLES as f64 / start.elapsed().as_secs_f64() / 1e6
}

fn compare<T: Tuple>(name: &str) {
    if !is_selected(name) {
        return;
    }
    let [bare, plain, acked, plain_share, acked_share] = interleave(|| {
        let (bare, plain, acked) =
            (rate(bare_transport), rate(|| spout_to_bolt::<T>(0)), rate(|| spout_to_bolt::<T>(1)));
        [bare, plain, acked, plain / bare, acked / plain]
    });
    println!("{name}, in millions of tuples a second: median (least to most)");
    println!("  bare transport  {bare}");
    println!("  spout to bolt   {plain}, which is {plain_share} of the transport's");
    println!("  with one acker  {acked}, which is {acked_share} of the rate without");
}

fn main() {
    compare::<[u8; SMALL]>("array");
    compare::<Vec<u8>>("vec");
}
