//! `ChannelStats::stalled` is long on both ends of a channel that is stuck, and on no other.

use crate::rig::*;
use crate::support::{KIB, MIB, next, wait_until};
use std::time::{Duration, Instant};
use taskwire::{Delivery, IConnection};

/// Longer than a server leaves between two signs of progress.
const LONG: Duration = Duration::from_millis(300);

fn stalled(end: &dyn IConnection) -> Duration {
    channel_stats(end, SOURCE).unwrap().stalled
}

#[test]
fn each_delivery_restarts_the_stall_on_both_ends_although_it_returns_no_credit() {
    const TAKES: usize = 3;
    let rig = Rig::with(fixed_window(MIB), fixed_buffer(64 * KIB));
    let mut flow = rig.flow(SOURCE.0, 8 * KIB);
    // Each is a delivery of its own, and together they are far below the step in which credit returns.
    (0..TAKES).for_each(|_| flow.deposit(1));
    for _ in 0..TAKES {
        wait_until("both ends show a stall", || {
            flow.top_up();
            stalled(&rig.server) > LONG && stalled(&rig.client) > LONG
        });
        let before = Instant::now();
        next_batch(&rig.queue);
        // A stall that began before the delivery stays longer than the time since.
        wait_until("the server's stall restarts", || stalled(&rig.server) <= before.elapsed());
        wait_until("the client's stall restarts", || stalled(&rig.client) <= before.elapsed());
    }
}

#[test]
fn a_sender_out_of_marker_credit_is_stalled_on_both_ends_until_the_marker_is_released() {
    let rig = Rig::new();
    let mut channel = rig.channel();
    channel.send_marker(&[0; KIB]).unwrap();
    let held = as_marker(next(&rig.queue));
    let mut behind = 0;
    wait_until("the client shows a stall", || {
        behind += (0..100).take_while(|_| channel.try_send_marker(&[0; KIB]).is_ok()).count();
        stalled(&rig.client) > LONG
    });
    wait_until("the server shows it too", || stalled(&rig.server) > LONG);

    drop(held);
    (0..behind).for_each(|_| assert!(matches!(next(&rig.queue), Delivery::Marker(_))));
    wait_until("neither end shows a stall", || stalled(&rig.server).is_zero() && stalled(&rig.client).is_zero());
}
