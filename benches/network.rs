//! Throughput, round trips and isolation over loopback, each beside bare TCP. Compare figures within one run.
//!
//! `cargo bench --bench network [size] [channels] [round_trip] [isolation]`

mod support;

use std::thread;
use std::time::{Duration, Instant};
use support::links::{Receiver, Sender, Workers, bare_tcp, flood, taskwire};
use support::{SMALL, Samples, interleave, is_selected, million_per_second};
use taskwire::{IConnection, TaskId};

/// The messages in one step of a flood. It is a multiple of every channel count.
const BURST: usize = 4096;

fn rate(link: &mut (impl Sender, impl Receiver + Send), channels: usize, size: usize) -> f64 {
    million_per_second(BURST, |bursts| flood(link, channels, size, bursts * BURST as u64))
}

fn compare(row: &str, [base, subject]: [Samples; 2]) {
    println!("  {row}\t{base}, {subject}, {:.2}", subject.median() / base.median());
}

fn beside_bare_tcp(row: &str, channels: usize, size: usize) {
    let (mut bare, mut link) = (bare_tcp(), taskwire(channels));
    compare(row, interleave(|| [rate(&mut bare, 1, size), rate(&mut link, channels, size)]));
}

fn by_size() {
    println!("million messages a second, over bare TCP and one channel");
    for size in [16, SMALL, 1024, 64 * 1024].into_iter().filter(|size| is_selected(&format!("size/{size}"))) {
        beside_bare_tcp(&format!("{size} B"), 1, size);
    }
}

fn by_channel_count() {
    println!("million messages a second of {SMALL} B, over bare TCP and taskwire");
    for channels in [1, 16, 64, 512, 4096].into_iter().filter(|count| is_selected(&format!("channels/{count}"))) {
        beside_bare_tcp(&format!("{channels} channels"), channels, SMALL);
    }
}

fn round_trip_micros<S: Sender, R: Receiver + Send>(link: fn() -> (S, R)) -> f64 {
    let ((mut ping, mut ping_arrives), (mut pong, mut pong_arrives)) = (link(), link());
    let send = |sender: &mut S| {
        sender.send(0, &[7; SMALL]);
        sender.push();
    };
    let rate = million_per_second(1, |trips| {
        thread::scope(|scope| {
            scope.spawn(|| {
                for _ in 0..trips {
                    ping_arrives.receive();
                    send(&mut pong);
                }
            });
            let started = Instant::now();
            for _ in 0..trips {
                send(&mut ping);
                pong_arrives.receive();
            }
            started.elapsed()
        })
    });
    rate.recip()
}

fn round_trip() {
    println!("µs for a round trip, over bare TCP and taskwire");
    compare(&format!("{SMALL} B"), interleave(|| [round_trip_micros(bare_tcp), round_trip_micros(|| taskwire(1))]));
}

/// A connection with one live channel, and 63 that are full and whose tasks never read.
fn beside_stalled_channels() -> ((impl Sender, impl Receiver + Send), impl Sized) {
    let workers = Workers::new();
    let mut stalled: Vec<_> = (1..64).map(|task| workers.link(TaskId(task), 1)).collect();
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        for (channels, _) in &mut stalled {
            while channels[0].try_send(&[7; SMALL]).is_ok() {}
        }
        if workers.server.stats().tasks.iter().all(|task| task.paused) {
            break;
        }
        assert!(Instant::now() < deadline, "the channels did not stall");
        thread::yield_now();
    }
    (workers.link(TaskId(0), 1), stalled)
}

fn isolation() {
    println!("million messages a second, alone and beside 63 stalled channels");
    let (mut alone, (mut crowded, _stalled)) = (taskwire(1), beside_stalled_channels());
    compare(&format!("{SMALL} B"), interleave(|| [rate(&mut alone, 1, SMALL), rate(&mut crowded, 1, SMALL)]));
}

fn main() {
    let scenarios = [by_size as fn(), by_channel_count, round_trip, isolation];
    for (name, scenario) in ["size", "channels", "round_trip", "isolation"].into_iter().zip(scenarios) {
        if is_selected(name) {
            scenario();
        }
    }
}
