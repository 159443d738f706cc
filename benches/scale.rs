//! Thousands of channels, tasks and connections, beside one channel.
//!
//! `cargo bench --bench scale [rate] [growth] [channels] [clients]`. `growth` needs 8,200 descriptors.

mod support;

use std::time::{Duration, Instant};
use support::links::{Receiver, bind, flood, look_at};
use support::{SMALL, interleave_for, is_selected};
use taskwire::{Channel, Context, Selected, Selector, TaskId};

/// Fewer than elsewhere, since one round of everything takes a quarter of a minute.
const ROUNDS: usize = 3;

/// What there are many of. One thread sends on all the channels in turn, and one thread receives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Many {
    /// To one task, on one connection.
    Channels,
    /// A channel to each, on one connection.
    Tasks,
    /// A channel on each, to one task.
    Connections,
}

impl Receiver for Selector {
    fn receive(&mut self) -> usize {
        let Ok((_, Selected::Delivery(delivery))) = self.recv() else { panic!("expected a delivery") };
        look_at(delivery)
    }
}

fn connect(many: Many, count: u32, near: &Context, far: &Context) -> (Vec<Channel>, Selector) {
    let server = bind(far);
    let count_of = |kind| if many == kind { count } else { 1 };
    let clients: Vec<_> =
        (0..count_of(Many::Connections)).map(|_| near.connect_async(server.local_addr()).unwrap()).collect();
    let queues: Vec<_> = (0..count_of(Many::Tasks)).map(|task| server.register_queue(TaskId(task)).unwrap()).collect();
    let open = |index: u32| {
        let (client, queue) = (&clients[index as usize % clients.len()], &queues[index as usize % queues.len()]);
        client.channel(TaskId(index), queue.task()).unwrap()
    };
    let selector = Selector::new();
    queues.iter().enumerate().for_each(|(key, queue)| _ = selector.insert(key, queue));
    ((0..count).map(open).collect(), selector)
}

/// Connects, floods and tears down. Returns the time of the flood, and of everything.
fn run(many: Many, count: u32, messages: u64) -> (Duration, Duration) {
    let (near, far, started) = (Context::new().unwrap(), Context::new().unwrap(), Instant::now());
    let mut link = connect(many, count, &near, &far);
    flood(&mut link, count as usize, SMALL, count.into());
    let flooded = flood(&mut link, count as usize, SMALL, messages);
    link.0.into_iter().for_each(|channel| channel.finish().unwrap());
    [near, far].iter().for_each(|context| context.shutdown(Duration::from_secs(60)).unwrap());
    (flooded, started.elapsed())
}

fn millions_per_second(many: Many, count: u32, messages: u64) -> f64 {
    messages as f64 / run(many, count, messages).0.as_secs_f64() / 1e6
}

fn rate() {
    const MESSAGES: u64 = 4096 * 4096;
    let shapes = [(Many::Channels, 1), (Many::Channels, 4096), (Many::Tasks, 4096), (Many::Connections, 256)];
    let rates = interleave_for(ROUNDS, || shapes.map(|(many, count)| millions_per_second(many, count, MESSAGES)));
    println!("million messages of {SMALL} B per second");
    for ((many, count), rate) in shapes.into_iter().zip(&rates) {
        println!("  {many:?}: {count}\t{rate}, {:.2} of one channel", rate.median() / rates[0].median());
    }
}

fn growth() {
    const MESSAGES_EACH: u64 = 1000;
    println!("ms to connect, send {MESSAGES_EACH} messages on each channel, and close");
    for many in [Many::Channels, Many::Tasks, Many::Connections] {
        let millis = |count| run(many, count, u64::from(count) * MESSAGES_EACH).1.as_secs_f64() * 1e3;
        let [few, more] = interleave_for(ROUNDS, || [400, 4000].map(millis));
        println!("  {many:?}: 400 {few}, 4,000 {more}, {:.1} times as long", more.median() / few.median());
    }
}

/// How much of the rate with `few` is left with ten times as many.
fn tenfold(many: Many, few: u32) {
    // A multiple of every count, and more than 16,000 channels can hold in their guaranteed buffers.
    const MESSAGES: u64 = 16_000_000;
    let more = 10 * few;
    let [base, rate] = interleave_for(ROUNDS, || [few, more].map(|count| millions_per_second(many, count, MESSAGES)));
    println!("million messages of {SMALL} B per second");
    println!("  {many:?}: {few}\t{base}");
    println!("  {many:?}: {more}\t{rate}, {:.2} of {few}", rate.median() / base.median());
}

fn main() {
    for (name, scenario) in [
        ("rate", rate as fn()),
        ("growth", growth),
        ("channels", || tenfold(Many::Channels, 1600)),
        ("clients", || tenfold(Many::Connections, 100)),
    ] {
        if is_selected(name) {
            scenario();
        }
    }
}
