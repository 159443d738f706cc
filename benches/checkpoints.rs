//! How long a barrier takes behind a slow consumer, and what sizing by time costs a fast one or gains on a long link.
//!
//! `cargo bench --bench checkpoints [aligned] [change] [urgent] [fast] [link] [large]`

#[path = "checkpoints/job.rs"]
mod job;
mod support;

use job::Job;
use std::io::{BufReader, BufWriter};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};
use support::links::{BARE_BUFFER, Receiver, Sender, Workers, flood};
use support::proxy::{Direction, Faults, Proxy};
use support::{SMALL, Samples, interleave, interleave_for, is_selected};
use taskwire::{Delivery, QueueConfig, TaskId};

const TARGET: Duration = Duration::from_millis(100);
const CHECKPOINTS: usize = 15;
const URGENT_MARKERS: usize = 101;
const KB: f64 = 1e3;
const MB: f64 = 1e6;

fn targeted() -> QueueConfig {
    QueueConfig::new().target_delay(TARGET)
}

/// In milliseconds, with time in between for the queues to fill again.
fn checkpoints(job: &mut Job) -> Samples {
    let checkpoint = |_| {
        job.consume_for(3 * TARGET);
        job.checkpoint().as_secs_f64() * 1e3
    };
    (0..CHECKPOINTS).map(checkpoint).collect()
}

fn aligned() {
    println!("ms from a checkpoint's start until the consumer has every input's marker");
    for (busy, idle, size, rate) in
        [(8, 0, SMALL, MB), (8, 0, SMALL, 50.0 * KB), (64, 0, SMALL, MB), (1, 63, SMALL, MB), (2, 0, 200_000, MB)]
    {
        let mut job = Job::start(targeted(), [busy, idle], size, rate);
        let delay = checkpoints(&mut job);
        let share = job.consume_for(Duration::from_secs(1)) / rate;
        println!(
            "  {busy} busy and {idle} idle inputs of {size} B, {} KB/s\t{delay}, {share:.2} of the rate",
            rate / KB
        );
    }
}

fn change() {
    println!("8 inputs, 4 to 5 s after the consumer's change: its share of the new rate, and then ms for a checkpoint");
    for (before, after) in [(10.0 * MB, 5.0 * MB), (100.0 * KB, 10.0 * MB)] {
        let mut job = Job::start(targeted(), [8, 0], SMALL, before);
        job.consume_for(Duration::from_secs(2));
        job.rate = after;
        job.consume_for(Duration::from_secs(4));
        let share = job.consume_for(Duration::from_secs(1)) / after;
        let first = job.checkpoint().as_secs_f64() * 1e3;
        let later = checkpoints(&mut job);
        println!("  {} to {} MB/s\t{share:.2}, the first {first:.0}, later ones {later}", before / MB, after / MB);
    }
}

/// The consumer holds the full channel, so that it waits for the urgent marker alone.
fn urgent() {
    println!("ms from the call of `send_urgent` on a full channel until the consumer has the marker");
    for (name, queue) in [("with a target", targeted()), ("without", QueueConfig::new())] {
        let (mut channels, queue) = Workers::new().link_with(TaskId(0), 1, queue);
        let (channel, (arrival, arrived)) = (&mut channels[0], mpsc::channel());
        channel.send_marker(&[]).unwrap();
        let _held = queue.recv().unwrap();
        let times: Samples = thread::scope(|scope| {
            scope.spawn(|| (0..URGENT_MARKERS).for_each(|_| arrival.send((queue.recv(), Instant::now())).unwrap()));
            let time = |_| {
                while channel.send_timeout(&[7; SMALL], Duration::from_millis(10)).is_ok() {}
                let sent = Instant::now();
                channel.send_urgent(b"barrier").unwrap();
                let (Ok(Delivery::Urgent(_)), taken) = arrived.recv().unwrap() else { panic!("expected the marker") };
                (taken - sent).as_secs_f64() * 1e3
            };
            (0..URGENT_MARKERS).map(time).collect()
        });
        println!("  {name}\t{times}");
    }
}

/// In MB/s, after a warm-up in which the windows open.
fn rate(mut link: (impl Sender, impl Receiver + Send), channels: usize, size: usize, bytes: usize) -> f64 {
    let count = (bytes / size).next_multiple_of(2 * channels) as u64;
    flood(&mut link, channels, size, count / 2);
    count as f64 * size as f64 / flood(&mut link, channels, size, count).as_secs_f64() / MB
}

fn fast() {
    println!("MB/s to a fast consumer on loopback");
    for (channels, size) in [(1, SMALL), (64, SMALL), (1, 64 * 1024)] {
        let rate = |queue| rate(Workers::new().link_with(TaskId(0), channels, queue), channels, size, 600_000_000);
        let [without, with] = interleave(|| [QueueConfig::new(), targeted()].map(rate));
        let share = with.median() / without.median();
        println!("  {channels} of {size} B\twithout a target {without}, with {with}, {share:.2}");
    }
}

fn relay(server: SocketAddr, delay: Duration) -> Proxy {
    let proxy = Proxy::to(server);
    for direction in [Direction::ToServer, Direction::ToClient] {
        proxy.set_faults(direction, Faults { delay, ..Faults::default() });
    }
    proxy
}

fn relayed_rate(delay: Duration, queue: QueueConfig, channels: usize, size: usize, bytes: usize) -> f64 {
    let mut proxy = None;
    let workers = Workers::through(|server| proxy.insert(relay(server, delay)).address());
    rate(workers.link_with(TaskId(0), channels, queue), channels, size, bytes)
}

fn link() {
    const DELAY: Duration = Duration::from_millis(10);
    const BYTES: usize = 600_000_000;
    let bare = || {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = relay(listener.local_addr().unwrap(), DELAY);
        let sending = BufWriter::with_capacity(BARE_BUFFER, TcpStream::connect(proxy.address()).unwrap());
        rate((sending, BufReader::with_capacity(BARE_BUFFER, listener.accept().unwrap().0)), 1, SMALL, BYTES)
    };
    let subjects =
        [(1, "a", targeted()), (64, "a", targeted()), (1, "no", QueueConfig::new()), (64, "no", QueueConfig::new())];
    let [bare, rates @ ..] = interleave_for(5, || {
        let [a, b, c, d] =
            subjects.clone().map(|(channels, _, queue)| relayed_rate(DELAY, queue, channels, SMALL, BYTES));
        [bare(), a, b, c, d]
    });
    println!("MB/s of {SMALL} B through a relay with {DELAY:?} each way\n  bare TCP\t{bare}");
    for ((channels, target, _), rate) in subjects.iter().zip(rates) {
        println!("  {channels} with {target} target\t{rate}, {:.2} of bare TCP", rate.median() / bare.median());
    }
}

fn large() {
    const DELAY: Duration = Duration::from_millis(50);
    let rate = |channels| relayed_rate(DELAY, QueueConfig::new(), channels, 1 << 20, 500_000_000);
    let [one, many] = interleave_for(3, || [1, 64].map(rate));
    println!("MB/s of 1 MiB through a relay with {DELAY:?} each way\n  one channel {one}, 64 channels {many}");
}

fn main() {
    let scenarios = [aligned as fn(), change, urgent, fast, link, large];
    for (name, scenario) in ["aligned", "change", "urgent", "fast", "link", "large"].into_iter().zip(scenarios) {
        if is_selected(name) {
            scenario();
        }
    }
}
