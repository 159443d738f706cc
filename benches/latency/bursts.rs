//! Round trips of a burst each way. Nothing follows a burst until it is answered, so waiting for more is pure loss.

use crate::support::links::{Receiver, Sender, bare_tcp, bind};
use crate::support::{SMALL, Samples, interleave, is_selected};
use crate::{TASK, micros};
use std::sync::mpsc;
use std::thread::{self, Scope};
use std::time::Instant;
use taskwire::{Channel, Context, TaskQueue};

const BURST: u64 = 10;
const WARM_UP_TRIPS: usize = 100;
const TRIPS: usize = WARM_UP_TRIPS + 1500;

/// Where a side receives, relative to where it sends.
#[derive(Clone, Copy)]
enum Threads {
    Same,
    /// The sending thread waits on a std channel, where the link cannot see that it is idle.
    Separate,
}

pub fn run() {
    println!("round trip of {BURST} messages of {SMALL} B each way, in µs");
    for (row, title, threads) in [
        ("bursts/same", "one thread on each side", Threads::Same),
        ("bursts/separate", "a sending and a receiving thread on each side", Threads::Separate),
    ] {
        if !is_selected(row) {
            continue;
        }
        let [bare_p50, bare_p99, p50, p99] = interleave(|| {
            let (bare, taskwire) = (trips(bare_sides(), threads), trips(taskwire_sides(), threads));
            [bare.median(), bare.quantile(0.99), taskwire.median(), taskwire.quantile(0.99)]
        });
        let ratio = p50.median() / bare_p50.median();
        println!("  {title}");
        println!("    bare TCP, flushed  p50 {bare_p50}, p99 {bare_p99}");
        println!("    taskwire           p50 {p50}, p99 {p99}, p50 {ratio:.2} times bare TCP");
    }
}

fn bare_sides() -> [(impl Sender, impl Receiver + Send); 2] {
    let ((ping, pings), (pong, pongs)) = (bare_tcp(), bare_tcp());
    [(ping, pongs), (pong, pings)]
}

/// A side sends and receives through one context, as a worker does.
fn taskwire_sides() -> [(Vec<Channel>, TaskQueue); 2] {
    let contexts = [(); 2].map(|()| Context::new().unwrap());
    let servers = contexts.each_ref().map(bind);
    [0, 1].map(|side| {
        let client = contexts[side].connect_async(servers[1 - side].local_addr()).unwrap();
        (vec![client.channel(TASK, TASK).unwrap()], servers[side].register_queue(TASK).unwrap())
    })
}

fn trips(mut sides: [(impl Sender, impl Receiver + Send); 2], threads: Threads) -> Samples {
    let [(ping, pongs), (pong, pings)] = &mut sides;
    thread::scope(|scope| {
        let (mut await_pings, mut await_pongs) = (waiter(scope, pings, threads), waiter(scope, pongs, threads));
        scope.spawn(move || {
            for _ in 0..TRIPS {
                await_pings();
                send_burst(pong);
            }
        });
        let times = (0..TRIPS).map(|_| {
            let started = Instant::now();
            send_burst(ping);
            await_pongs();
            micros(started.elapsed())
        });
        times.skip(WARM_UP_TRIPS).collect()
    })
}

fn send_burst(sender: &mut impl Sender) {
    (0..BURST).for_each(|_| sender.send(0, &[7; SMALL]));
    // Only the bare socket acts on this.
    sender.push();
}

/// Returns a function that waits for the next burst.
fn waiter<'scope>(
    scope: &'scope Scope<'scope, '_>,
    receiver: &'scope mut (impl Receiver + Send),
    threads: Threads,
) -> Box<dyn FnMut() + Send + 'scope> {
    match threads {
        Threads::Same => Box::new(|| receiver.receive_all(BURST)),
        Threads::Separate => {
            let (arrived, arrivals) = mpsc::channel();
            scope.spawn(move || {
                for _ in 0..TRIPS {
                    receiver.receive_all(BURST);
                    arrived.send(()).unwrap();
                }
            });
            Box::new(move || arrivals.recv().unwrap())
        }
    }
}
