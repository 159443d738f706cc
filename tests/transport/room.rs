//! Room that one task frees reaches another, whose consumer has not started.

use crate::rig::*;
use crate::support::{DEADLINE, KIB, MIB, wait_until};
use std::time::Duration;
use taskwire::{Bytes, ClientConfig, Context, IConnection, LinkConfig, TaskId, TaskQueue};

/// The server has room for one such message, and not for two.
const LARGE: usize = 3 * MIB;

fn rig_with_room_for_one() -> (Rig, TaskQueue) {
    let link = LinkConfig::new().max_message_size(4 * MIB).session_timeout(Duration::from_millis(100));
    let rig = Rig::with(fixed_window(SMALLEST).link(link), ClientConfig::new());
    let first = rig.server.register_queue(TaskId(8)).unwrap();
    (rig, first)
}

fn assert_goes_on_after(rig: &Rig, mut waiting: Flow, free: impl FnOnce()) {
    // Long enough for the server's timers to run out, so that only `free` can move it.
    let error = waiting.channel.flush(Duration::from_millis(600)).unwrap_err();
    assert!(error.is_timeout(), "{error}");
    free();
    waiting.channel.flush(DEADLINE).expect("the room was not passed on");
    drain(&rig.queue, &[waiting]);
}

fn large_message(rig: &Rig, target: TaskId) -> Flow {
    let mut flow = Flow::open(&rig.client, SOURCE, target, LARGE);
    flow.send(1);
    flow
}

#[test]
fn a_large_message_gets_the_room_of_one_that_was_consumed() {
    let (rig, first) = rig_with_room_for_one();
    let mut occupant = large_message(&rig, first.task());
    occupant.channel.flush(DEADLINE).unwrap();
    assert_goes_on_after(&rig, large_message(&rig, TARGET), || drain(&first, std::slice::from_ref(&occupant)));
}

#[test]
fn a_large_message_gets_the_room_of_one_whose_queue_was_dropped() {
    let (rig, first) = rig_with_room_for_one();
    let mut occupant = large_message(&rig, first.task());
    occupant.channel.flush(DEADLINE).unwrap();
    assert_goes_on_after(&rig, large_message(&rig, TARGET), || drop(first));
}

#[test]
fn a_large_message_gets_the_room_of_one_whose_sender_has_gone() {
    let (rig, first) = rig_with_room_for_one();
    let (context, mut reactor) = Context::manual().unwrap();
    let client = context.connect_async(rig.server.local_addr()).unwrap();
    let mut occupant = client.channel(TaskId(2), first.task()).unwrap();
    occupant.try_send_bytes(Bytes::from(vec![0; LARGE])).unwrap();
    // A turn writes far less than the message, so it stops half-way.
    wait_until("the server has reserved the room", || {
        reactor.turn(Some(Duration::ZERO)).unwrap();
        rig.server.stats().borrowed_bytes >= LARGE as u64
    });
    assert_goes_on_after(&rig, large_message(&rig, TARGET), || drop(reactor));
}

/// Stalled tasks have borrowed all that the server lends before a consumer starts.
fn assert_loan_is_passed_on(free: impl FnOnce(&[Flow], &mut Vec<TaskQueue>)) {
    let rig = Rig::with(fixed_window(SMALLEST).max_window(MIB).budget(256 * KIB), fixed_buffer(16 * KIB));
    let (borrowers, mut queues) = rig.stalled_tasks(64, KIB);
    let mut waiting = rig.flow(1, KIB);
    waiting.send(10);
    assert_goes_on_after(&rig, waiting, || free(&borrowers, &mut queues));
}

#[test]
fn a_waiting_sender_gets_a_loan_once_other_tasks_have_drained() {
    assert_loan_is_passed_on(|flows, queues| {
        flows.chunks(1).zip(queues).for_each(|(flow, queue)| drain(queue, flow));
    });
}

#[test]
fn a_waiting_sender_gets_a_loan_once_other_queues_are_dropped() {
    assert_loan_is_passed_on(|_, queues| queues.clear());
}
