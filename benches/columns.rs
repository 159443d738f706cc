//! What the ways of sending cost, what an aligned queue costs, and what compression gains.
//!
//! `cargo bench --features lz4 --bench columns [ways] [compression]`

mod support;

use std::net::SocketAddr;
use support::links::{Workers, bind, time_delivery};
use support::proxy::gigabit_link;
use support::{interleave, is_selected};
use taskwire::{Bytes, Channel, ClientConfig, Context, QueueConfig, TaskId};

const PARTS: usize = 10;

/// In MB/s, after a tenth as much to open the window.
fn rate(workers: &Workers, queue: QueueConfig, len: usize, bytes: usize, mut send: impl FnMut(&mut Channel)) -> f64 {
    let (mut channels, mut queue) = workers.link_with(TaskId(0), 1, queue);
    let mut time = |count| time_delivery(&mut queue, count as u64, || (0..count).for_each(|_| send(&mut channels[0])));
    time(bytes / len / 10);
    (bytes / len * len) as f64 / time(bytes / len).as_secs_f64() / 1e6
}

/// The engine has each message in ten buffers.
fn ways() {
    println!("MB/s of messages in {PARTS} parts, and the share of joining them for `send`");
    for (len, bytes) in [(100, 100_000_000), (10_000, 400_000_000), (160_000, 400_000_000), (1_300_000, 400_000_000)] {
        let parts: Vec<_> = (0..PARTS).map(|_| Bytes::from(vec![7; len / PARTS])).collect();
        let fill =
            |room: &mut [u8]| room.chunks_mut(len / PARTS).zip(&parts).for_each(|(to, it)| to.copy_from_slice(it));
        let mut joined = vec![0; len];
        let mut join = |channel: &mut Channel| {
            fill(&mut joined);
            channel.send(&joined).unwrap();
        };
        let (plain, aligned) = (QueueConfig::new, || QueueConfig::new().align(64));
        let rates = interleave(|| {
            [
                rate(&Workers::new(), plain(), len, bytes, &mut join),
                rate(&Workers::new(), plain(), len, bytes, |channel| channel.send_with(len, fill).unwrap()),
                rate(&Workers::new(), plain(), len, bytes, |channel| channel.send_parts(&parts).unwrap()),
                rate(&Workers::new(), aligned(), len, bytes, |channel| channel.send_parts(&parts).unwrap()),
            ]
        });
        println!("  {len} B");
        for (way, rate) in ["send", "send_with", "send_parts", "send_parts, aligned"].iter().zip(&rates) {
            println!("    {way:20} {rate}  {:.2}", rate.median() / rates[0].median());
        }
    }
}

/// Lines of a web server's log, which LZ4 shrinks to a little over a third.
fn text(len: usize) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(1);
    let lines = (1_700_000_000_u64..).map(|time| {
        let (user, page) = (random.u32(..100_000), random.choice(["cart", "search", "item", "checkout"]).unwrap());
        format!("{time} user={user} GET /shop/{page}?id={} HTTP/1.1 200 {}\n", random.u32(..5000), random.u16(..))
    });
    lines.flat_map(String::into_bytes).take(len).collect()
}

fn compression() {
    const LEN: usize = 100_000;
    const SOURCE: usize = 40 * LEN;
    println!("MB/s of {LEN} B, without and with `compress`");
    let mut noise = vec![0; SOURCE];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    let data = [("text", Bytes::from(text(SOURCE))), ("noise", noise.into())];
    let links =
        [("1 Gbit/s", gigabit_link as fn(SocketAddr) -> _, 100_000_000), ("loopback", |server| server, 1_000_000_000)];
    for (link, relay, bytes) in links {
        for (kind, source) in &data {
            let measure = |compresses| {
                let server = bind(&Context::new().unwrap());
                let config = ClientConfig::new().compress(compresses);
                let client = Context::new().unwrap().connect_async_with(relay(server.local_addr()), config).unwrap();
                let mut messages = (0..SOURCE).step_by(LEN).cycle().map(|at| source.slice(at..at + LEN));
                let send = |channel: &mut Channel| channel.send_bytes(messages.next().unwrap()).unwrap();
                rate(&Workers { server, client }, QueueConfig::new(), LEN, bytes, send)
            };
            let [without, with] = interleave(|| [false, true].map(measure));
            println!("  {link}, {kind:6} {without}, {with}  {:.2}", with.median() / without.median());
        }
    }
}

fn main() {
    for (name, scenario) in [("ways", ways as fn()), ("compression", compression)] {
        if is_selected(name) {
            scenario();
        }
    }
}
