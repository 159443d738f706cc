//! A round trip through engine-driven reactors, a control message in a flood, and what batching costs a steady stream
//! and a closed loop.
//!
//! `cargo bench --bench latency [round_trip] [control] [stream[/1|10|50]] [bursts[/same|separate]]`

#[path = "latency/bursts.rs"]
mod bursts;
#[path = "latency/stream.rs"]
mod stream;
mod support;

use std::net::SocketAddr;
use std::sync::OnceLock;
use std::thread;
use std::time::{Duration, Instant};
use support::links::{Receiver, Sender, Workers, bare_tcp, bind};
use support::proxy::gigabit_link;
use support::{SMALL, Samples, interleave, is_selected};
use taskwire::{Channel, Context, Delivery, Outbound, Reactor, TaskId, TaskMessage, TaskQueue};

const TASK: TaskId = TaskId(0);
const TRIPS: usize = 10_000;

fn main() {
    for (name, scenario) in
        [("round_trip", round_trip as fn()), ("control", control), ("stream", stream::run), ("bursts", bursts::run)]
    {
        if is_selected(name) {
            scenario();
        }
    }
}

fn micros(time: Duration) -> f64 {
    time.as_secs_f64() * 1e6
}

/// A queue whose consumer turns the reactor.
struct Turned(Reactor, TaskQueue);

impl Receiver for Turned {
    fn receive(&mut self) -> usize {
        loop {
            self.0.turn(None).unwrap();
            if let Ok(Delivery::Batch(batch)) = self.1.try_recv() {
                return batch.len();
            }
        }
    }
}

/// The last answer still has to leave.
impl Drop for Turned {
    fn drop(&mut self) {
        self.0.turn(Some(Duration::ZERO)).unwrap();
    }
}

fn manual_worker(own: &OnceLock<SocketAddr>, peer: &OnceLock<SocketAddr>) -> (Vec<Channel>, Turned) {
    let (context, reactor) = Context::manual().unwrap();
    let server = bind(&context);
    own.get_or_init(|| server.local_addr());
    let channel = context.connect_async(*peer.wait()).unwrap().channel(TASK, TASK).unwrap();
    (vec![channel], Turned(reactor, server.register_queue(TASK).unwrap()))
}

/// The median round trip between two threads, each of which makes its own end.
fn ping_pong<S: Sender, R: Receiver>(near: impl FnOnce() -> (S, R), far: impl FnOnce() -> (S, R) + Send) -> f64 {
    let send = |sender: &mut S| {
        sender.send(0, &[7; SMALL]);
        sender.push();
    };
    thread::scope(|scope| {
        scope.spawn(|| {
            let (mut pong, mut pings) = far();
            for _ in 0..TRIPS {
                pings.receive();
                send(&mut pong);
            }
        });
        let (mut ping, mut pongs) = near();
        let times = (0..TRIPS).map(|_| {
            let started = Instant::now();
            send(&mut ping);
            pongs.receive();
            micros(started.elapsed())
        });
        times.collect::<Samples>().median()
    })
}

fn round_trip() {
    let [bare, manual] = interleave(|| {
        let ((ping, pings), (pong, pongs)) = (bare_tcp(), bare_tcp());
        let (near, far) = (OnceLock::new(), OnceLock::new());
        [
            ping_pong(|| (ping, pongs), || (pong, pings)),
            ping_pong(|| manual_worker(&near, &far), || manual_worker(&far, &near)),
        ]
    });
    println!("round trip of {SMALL} B, median in µs");
    println!("  bare TCP               {bare}");
    println!("  engine-driven reactor  {manual}, {:.2} times bare TCP", manual.median() / bare.median());
}

/// Floods one channel, sends a control message now and then, and returns the 99th percentiles of both their delays.
fn flood_with_control(workers: Workers, messages_between: usize) -> [f64; 2] {
    const CONTROL_MESSAGES: usize = 1000;
    let origin = Instant::now();
    let ((mut channels, queue), control) = (workers.link(TASK, 1), workers.server.control_queue());
    let stamp = || micros(origin.elapsed()).to_le_bytes();
    let age = |stamp: &[u8]| micros(origin.elapsed()) - f64::from_le_bytes(stamp.try_into().unwrap());
    thread::scope(|scope| {
        let data = scope.spawn(|| {
            let mut ages = Vec::new();
            while ages.len() < CONTROL_MESSAGES {
                let Ok(Delivery::Batch(batch)) = queue.recv() else { panic!("expected a batch") };
                ages.extend(batch.iter().filter(|payload| payload.len() != SMALL).map(age));
            }
            Samples::from_iter(ages)
        });
        let control = scope.spawn(|| (0..CONTROL_MESSAGES).map(|_| age(control.recv().unwrap().payload())).collect());
        for _ in 0..CONTROL_MESSAGES {
            (0..messages_between).for_each(|_| channels.send(0, &[7; SMALL]));
            channels.send(0, &stamp());
            workers.client.send(TaskMessage::control(TASK, TASK, stamp().to_vec())).unwrap();
        }
        [data, control].map(|ages| ages.join().unwrap().quantile(0.99))
    })
}

fn control() {
    println!("delay during a flood, 99th percentile in µs");
    for (limit, [data, control]) in [
        ("a 1 Gbit/s link", interleave(|| flood_with_control(Workers::through(gigabit_link), 2000))),
        ("the processors", interleave(|| flood_with_control(Workers::new(), 20_000))),
    ] {
        let share = control.median() / data.median();
        println!("  limited by {limit}: data {data}, control {control}, {share:.2} of the data's");
    }
}
