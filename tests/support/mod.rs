//! What the test programs share.
#![allow(dead_code, reason = "each program uses its own part")]

mod loopback;
pub mod proxy;

pub use loopback::loopback;

use std::time::{Duration, Instant};
use taskwire::{Context, Delivery, Server, ServerConfig, TaskQueue};

/// How long a test waits for something that should happen at once, on a machine that may be busy.
pub const DEADLINE: Duration = Duration::from_secs(30);
pub const KIB: usize = 1024;
pub const MIB: usize = 1024 * KIB;

/// Polls `condition` until it holds, and panics after [`DEADLINE`].
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + DEADLINE;
    while !condition() {
        assert!(Instant::now() < deadline, "timed out waiting until {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// For what holds only on a machine that keeps up with a timeout: tries again with a longer one. A real fault fails
/// at every pace.
#[track_caller]
pub fn at_some_pace(first: Duration, attempt: impl Fn(Duration) -> Result<(), String>) {
    let failures: Vec<_> = [1, 4, 16, 64].iter().map_while(|&factor| attempt(first * factor).err()).collect();
    assert!(failures.len() < 4, "{failures:#?}");
}

/// A server on a free loopback port, and the context that runs it.
pub fn serve(config: ServerConfig) -> (Context, Server) {
    let context = Context::new().unwrap();
    let server = context.bind_with(loopback(), config).unwrap();
    (context, server)
}

#[track_caller]
pub fn next(queue: &TaskQueue) -> Delivery {
    queue.recv_timeout(DEADLINE).unwrap()
}

/// The payloads of the next batches, which have to add up to exactly `count`.
#[track_caller]
pub fn take_payloads(queue: &TaskQueue, count: usize) -> Vec<Vec<u8>> {
    let mut payloads = Vec::new();
    while payloads.len() < count {
        match next(queue) {
            Delivery::Batch(batch) => payloads.extend(batch.iter().map(<[u8]>::to_vec)),
            other => panic!("expected a batch after {} of {count} messages, got {other:?}", payloads.len()),
        }
    }
    assert_eq!(payloads.len(), count, "more messages arrived than expected");
    payloads
}

/// A payload that depends on its channel, its place in it and each byte's offset, so that comparing one with a fresh
/// copy finds a gap, a duplicate, a mix-up or damage.
pub fn payload(channel: u32, sequence: u64, len: usize) -> Vec<u8> {
    // A prime period, so that no shift by a buffer's size maps the pattern onto itself.
    const PERIOD: usize = 251;
    let mut pattern = vec![0; PERIOD.min(len)];
    fastrand::Rng::with_seed(u64::from(channel) << 40 ^ sequence).fill(&mut pattern);
    let mut bytes = pattern.repeat(len.div_ceil(PERIOD));
    bytes.truncate(len);
    bytes
}
