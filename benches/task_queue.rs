//! A task queue with no socket in front of it: taking what is queued, and a whole trip from a local client.

mod support;

use std::hint::black_box;
use std::time::{Duration, Instant};
use support::{interleave, is_selected, million_per_second};
use taskwire::{Batch, Context, Delivery, Outbound, TaskId};

const MESSAGES: usize = 16 * 1024;
const PAYLOAD: [u8; 100] = [7; 100];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Timed {
    TakeBorrowed,
    TakeOwned,
    WholeTrip,
}

fn walk(batch: Batch, timed: Timed) -> usize {
    if timed == Timed::TakeOwned {
        batch.into_iter().map(black_box).count()
    } else {
        batch.iter().map(black_box).count()
    }
}

fn main() {
    for sources in [1, 64, 4096].into_iter().filter(|sources| is_selected(&sources.to_string())) {
        let server = Context::new().unwrap().bind("127.0.0.1:0").unwrap();
        let (queue, client) = (server.register_queue(TaskId(0)).unwrap(), server.local_client());
        let mut channels: Vec<_> =
            (0..sources).map(|source| client.channel(TaskId(source), queue.task()).unwrap()).collect();
        let mut rate = |timed| {
            let mut round = || {
                let mut started = Instant::now();
                for _ in 0..MESSAGES / channels.len() {
                    channels.iter_mut().for_each(|channel| channel.send(&PAYLOAD).unwrap());
                }
                if timed != Timed::WholeTrip {
                    client.flush(Duration::from_secs(10)).unwrap();
                    started = Instant::now();
                }
                let mut taken = 0;
                while taken < MESSAGES {
                    let Ok(Delivery::Batch(batch)) = queue.recv() else { panic!("expected a batch") };
                    taken += walk(batch, timed);
                }
                started.elapsed()
            };
            million_per_second(MESSAGES, |rounds| (0..rounds).map(|_| round()).sum())
        };
        let [borrowed, owned, trip] =
            interleave(|| [Timed::TakeBorrowed, Timed::TakeOwned, Timed::WholeTrip].map(&mut rate));
        println!("{sources} sources, million messages a second: borrowed {borrowed}, owned {owned}, whole trip {trip}");
    }
}
