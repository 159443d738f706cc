//! How long batching holds back the messages of a steady stream.

use crate::support::links::{flood, taskwire};
use crate::support::{SMALL, Samples, interleave, is_selected};
use std::time::{Duration, Instant};
use std::{hint, thread};
use taskwire::Delivery;

/// How long the sender of one stream spins in all.
const LENGTH: Duration = Duration::from_millis(400);

pub fn run() {
    println!("one-way delay in a steady stream of {SMALL} B, in µs");
    for pause in [1, 10, 50].into_iter().filter(|pause| is_selected(&format!("stream/{pause}"))) {
        let [p50, p99] = interleave(|| {
            let delays = delays(Duration::from_micros(pause));
            [delays.median(), delays.quantile(0.99)]
        });
        println!("  {pause:2} µs between sends: p50 {p50}, p99 {p99}");
    }
}

/// The sender never flushes or sleeps, so nothing tells the link when to write.
fn delays(pause: Duration) -> Samples {
    let count = LENGTH.div_duration_f64(pause) as usize;
    let mut link = taskwire(1);
    // Keeps connecting out of the delays.
    flood(&mut link, 1, SMALL, 1);
    let ((mut channels, queue), origin) = (link, Instant::now());
    let now = || crate::micros(origin.elapsed());
    thread::scope(|scope| {
        let consumer = scope.spawn(|| {
            let mut delays = Vec::with_capacity(count);
            while delays.len() < count {
                let Ok(Delivery::Batch(batch)) = queue.recv() else { panic!("expected a batch") };
                let arrival = now();
                delays
                    .extend(batch.iter().map(|payload| arrival - f64::from_le_bytes(*payload.first_chunk().unwrap())));
            }
            Samples::from_iter(delays)
        });
        let mut payload = [7; SMALL];
        for _ in 0..count {
            payload[..8].copy_from_slice(&now().to_le_bytes());
            channels[0].send(&payload).unwrap();
            let due = Instant::now() + pause;
            while Instant::now() < due {
                hint::spin_loop();
            }
        }
        consumer.join().unwrap()
    })
}
