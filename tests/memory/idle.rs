//! What channels keep once they have gone quiet.

use crate::formula::{POOL, Settings};
use crate::support::{DEADLINE, KIB, take_payloads, wait_until};
use crate::{Job, load};

#[test]
fn idle_channels_give_their_send_buffers_back_and_still_work() {
    const CHANNELS: usize = 1600;
    const BURST: usize = 100;
    const BOOKKEEPING: usize = 4 * KIB * CHANNELS;
    let mut job = Job::new(Settings::DEFAULT, load(1, CHANNELS, 1, KIB));
    let meter = job.sending.meter;
    for channel in &mut job.channels {
        meter.charge(|| (0..BURST).for_each(|_| channel.send_timeout(&[1; KIB], DEADLINE).unwrap()));
        take_payloads(&job.queues[0], BURST);
    }
    assert!(meter.peak() > BURST * KIB / 2, "the meter misses the buffers");
    wait_until("only the pool and the bookkeeping are left", || meter.live() < POOL + BOOKKEEPING);

    for channel in &mut job.channels {
        channel.send_timeout(b"awake", DEADLINE).unwrap();
    }
    assert_eq!(take_payloads(&job.queues[0], CHANNELS), [b"awake"; CHANNELS]);
}
