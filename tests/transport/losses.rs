//! What a client's flush counts when one channel is lost and another lives.

use crate::rig::*;
use crate::support::{DEADLINE, KIB, wait_until};
use std::time::Duration;
use taskwire::{ClientConfig, LostReason, Outbound, TaskId};

const COUNT: u64 = 20;
const LEN: usize = KIB;
/// How many of them the smallest window covers.
const HELD: u64 = 3;

fn backlog(rig: &Rig, target: TaskId) -> Flow {
    let mut flow = Flow::open(&rig.client, SOURCE, target, LEN);
    flow.send(COUNT);
    flow
}

fn await_full_window(flow: &mut Flow) {
    wait_until("a window's worth is confirmed", || {
        let error = flow.channel.flush(BRIEF).unwrap_err();
        (error.not_sent(), error.unconfirmed()) == (COUNT - HELD, 0)
    });
}

/// A caller who sends the `not_sent` again must not duplicate anything.
fn assert_only_the_lost_are_not_sent(rig: &Rig, mut doomed: Flow, reason: LostReason, lost: u64) {
    assert_eq!(doomed.channel.flush(DEADLINE).unwrap_err().not_sent(), lost);
    let mut live = backlog(rig, TARGET);
    await_full_window(&mut live);
    let error = rig.client.flush(BRIEF).unwrap_err();
    assert_failed_with(error.error(), reason);
    assert_eq!((error.not_sent(), error.unconfirmed()), (lost, COUNT - HELD));

    drain(&rig.queue, &[live]);
    let error = rig.client.flush(DEADLINE).unwrap_err();
    assert_eq!((error.not_sent(), error.unconfirmed()), (lost, 0));
}

#[test]
fn after_a_dropped_queue_a_live_channels_backlog_is_unconfirmed() {
    let rig = Rig::with(fixed_window(SMALLEST), ClientConfig::new());
    let queue = rig.server.register_queue(TaskId(8)).unwrap();
    let mut doomed = backlog(&rig, queue.task());
    await_full_window(&mut doomed);
    drop(queue);
    assert_only_the_lost_are_not_sent(&rig, doomed, LostReason::QueueDropped, COUNT - HELD);
}

#[test]
fn after_a_missing_queue_a_live_channels_backlog_is_unconfirmed() {
    let rig = Rig::with(fixed_window(SMALLEST), ClientConfig::new().queue_timeout(Duration::from_secs(1)));
    let doomed = backlog(&rig, TaskId(8));
    assert_only_the_lost_are_not_sent(&rig, doomed, LostReason::NoQueue, COUNT);
}
