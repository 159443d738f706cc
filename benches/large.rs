//! Messages of 32 and 64 MiB, beside those of 16 MiB.
//!
//! `cargo bench --bench large [send] [send_bytes]`

mod support;

use bytes::Bytes;
use support::links::{taskwire, time_delivery};
use support::{interleave, is_selected};
use taskwire::Channel;

const MEBIBYTES: [usize; 3] = [16, 32, 64];
/// A multiple of every size.
const BYTES: usize = 768 << 20;

type Method = fn(&mut Channel, &Bytes);

/// In GB/s.
fn rate(send: Method, size: usize) -> f64 {
    let ((mut channels, mut queue), payload) = (taskwire(1), Bytes::from(vec![7; size]));
    let mut time =
        |count| time_delivery(&mut queue, count as u64, || (0..count).for_each(|_| send(&mut channels[0], &payload)));
    // The first message connects, and grows the window.
    time(1);
    BYTES as f64 / time(BYTES / size).as_secs_f64() / 1e9
}

fn main() {
    let methods: [(&str, Method); 2] = [
        ("send", |channel, payload| channel.send(payload).unwrap()),
        ("send_bytes", |channel, payload| channel.send_bytes(payload.clone()).unwrap()),
    ];
    for (name, send) in methods.into_iter().filter(|(name, _)| is_selected(name)) {
        let rates = interleave(|| MEBIBYTES.map(|size| rate(send, size << 20)));
        println!("Channel::{name}, GB/s");
        for (size, rate) in MEBIBYTES.into_iter().zip(&rates) {
            println!("  {size} MiB  {rate}, {:.2} of {} MiB", rate.median() / rates[0].median(), MEBIBYTES[0]);
        }
    }
}
