//! What a sink's flush reports, and how much sinks that were dropped can leave queued.

use crate::rig::*;
use crate::support::{DEADLINE, KIB, next, take_payloads, wait_until};
use futures::{FutureExt, Sink, SinkExt};
use std::fmt::Debug;
use taskwire::{Bytes, ClientConfig, Delivery, LostReason, Outbound, SendError, TaskId, TaskMessage};

const BUDGET: usize = 256 * KIB;
const ITEM: usize = 32 * KIB;
/// The budget, as much again and one item for dropped sinks, the one buffer that may overdraw the budget, and the
/// message that the server reserves room for.
const MOST_ITEMS: usize = 2 * BUDGET / ITEM + 3;

fn offer<T, S: Sink<T> + Unpin>(sink: &mut S, item: T) -> Result<(), S::Error> {
    sink.feed(item).now_or_never().expect("a fresh sink is ready")
}

/// Fills the window, and leaves one item in the client, which then loses it. No item is above the sink's bound.
fn assert_flush_fails_after_a_loss<T, S>(rig: Rig, mut sink: S, item: T, await_loss: impl FnOnce(&mut S))
where
    T: Clone,
    S: Sink<T, Error = SendError<T>> + Unpin,
{
    offer(&mut sink, item.clone()).unwrap();
    wait_until("the first item has arrived", || rig.task_stats().messages == 1);
    offer(&mut sink, item).unwrap();
    block_on(sink.flush()).unwrap();
    drop(rig.queue);
    await_loss(&mut sink);
    let error = block_on(sink.flush()).expect_err("the flush hides the loss");
    assert_failed_with(error.error(), LostReason::QueueDropped);
}

#[test]
fn a_channels_sink_fails_its_flush_after_a_loss() {
    let rig = Rig::with(fixed_window(SMALLEST), ClientConfig::new());
    let channel = rig.channel();
    assert_flush_fails_after_a_loss(rig, channel, Bytes::from(vec![0; 3 * KIB]), |channel| {
        assert_eq!(channel.flush(DEADLINE).unwrap_err().not_sent(), 1);
    });
}

#[test]
fn a_clients_sink_fails_its_flush_after_a_loss() {
    let rig = Rig::with(fixed_window(SMALLEST), ClientConfig::new());
    let client = rig.client.clone();
    assert_flush_fails_after_a_loss(rig, client, numbered(SOURCE, TARGET, 0, 3 * KIB), |client| {
        assert_eq!(Outbound::flush(client, DEADLINE).unwrap_err().not_sent(), 1);
    });
}

fn budgeted() -> Rig {
    Rig::with(fixed_window(SMALLEST), ClientConfig::new().guaranteed_buffer(SMALLEST).budget(BUDGET))
}

/// Offers items until one is handed back, and returns how many were taken.
#[track_caller]
fn count_taken<T: Debug>(most: usize, mut offer: impl FnMut(usize) -> Result<(), SendError<T>>) -> usize {
    let refusal = (0..=most).find_map(|taken| offer(taken).err().map(|error| (taken, error)));
    let (taken, error) = refusal.unwrap_or_else(|| panic!("dropped sinks left more than {most} items"));
    assert!(error.is_full() && !error.is_unconfirmed(), "{error}");
    assert!(taken >= BUDGET / ITEM, "only {taken} were taken");
    taken
}

fn exhaust_with_clones(rig: &Rig) -> usize {
    count_taken(MOST_ITEMS, |n| offer(&mut rig.client.clone(), numbered(SOURCE, TARGET, n as u64, ITEM)))
}

#[test]
fn dropped_clones_leave_a_bounded_backlog_that_is_delivered_and_then_makes_room_again() {
    let rig = budgeted();
    for _ in 0..2 {
        let taken = exhaust_with_clones(&rig);
        Tally::new(ITEM).take(&rig.queue, taken as u64);
        Outbound::flush(&rig.client, DEADLINE).unwrap();
    }
}

#[test]
fn dropped_clones_leave_a_bounded_backlog_of_control_messages() {
    // The lane has its own buffer, and its own credit.
    const LANE: usize = 2 * 256 * KIB;
    let rig = budgeted();
    let message = |n: usize| TaskMessage::control(SOURCE, TARGET, vec![n as u8; ITEM]);
    let taken = count_taken((LANE + BUDGET) / ITEM + 2, |n| offer(&mut rig.client.clone(), message(n)));
    let control = rig.server.control_queue();
    (0..taken).for_each(|n| assert!(control.recv_timeout(DEADLINE).unwrap() == message(n), "message {n} is wrong"));
}

#[test]
fn short_lived_channels_leave_a_bounded_backlog() {
    let rig = budgeted();
    let taken = count_taken(MOST_ITEMS, |n| {
        let mut channel = rig.client.channel(TaskId(n as u32), TARGET).unwrap();
        let offered = offer(&mut channel, Bytes::from(vec![0; ITEM]));
        channel.finish().unwrap();
        offered
    });
    let mut tally = 0;
    for _ in 0..=taken {
        while let Delivery::Batch(batch) = next(&rig.queue) {
            tally += batch.len();
        }
    }
    assert_eq!(tally, taken);
}

#[test]
fn a_sink_to_a_task_with_room_works_while_dropped_ones_are_at_their_bound() {
    let rig = budgeted();
    let live = rig.server.register_queue(TaskId(8)).unwrap();
    exhaust_with_clones(&rig);
    offer(&mut rig.client.clone(), TaskMessage::new(SOURCE, live.task(), "from a clone")).unwrap();
    assert_eq!(take_payloads(&live, 1), [b"from a clone"]);
    let mut channel = rig.client.channel(TaskId(2), live.task()).unwrap();
    offer(&mut channel, Bytes::from("from a lease")).unwrap();
    assert_eq!(take_payloads(&live, 1), [b"from a lease"]);
}

#[test]
fn each_live_sink_takes_one_item_however_many_there_are() {
    let rig = budgeted();
    let mut sinks = vec![rig.client.clone(); 4 * MOST_ITEMS];
    for (n, sink) in (0..).zip(&mut sinks) {
        offer(sink, numbered(SOURCE, TARGET, n, ITEM)).unwrap();
    }
    Tally::new(ITEM).take(&rig.queue, sinks.len() as u64);
}

#[test]
fn what_dropped_sinks_left_for_a_stalled_task_does_not_fail_a_full_sink_to_another() {
    let rig = budgeted();
    let live = rig.server.register_queue(TaskId(8)).unwrap();
    exhaust_with_clones(&rig);
    // Each is far above the room that the stalled task has left.
    let (mut sink, mut tally) = (rig.client.clone(), Tally::new(BUDGET));
    for sequence in 0..5 {
        offer(&mut sink, numbered(SOURCE, live.task(), sequence, BUDGET)).unwrap();
        tally.take(&live, sequence + 1);
        block_on(SinkExt::flush(&mut sink)).unwrap();
    }
}

#[test]
fn items_without_room_take_nothing_of_the_budget_that_other_channels_borrow_from() {
    let rig = budgeted();
    let mut sinks = vec![rig.client.clone(); 4];
    for (n, sink) in (0..).zip(&mut sinks) {
        offer(sink, numbered(TaskId(n), TARGET, 0, BUDGET)).unwrap();
    }
    // With no queue it has no credit, so all that it takes beyond its guaranteed buffer is borrowed.
    let mut other = Flow::open(&rig.client, SOURCE, TaskId(8), KIB);
    other.top_up();
    assert!(other.sent as usize * KIB > BUDGET / 4, "it took only {} messages", other.sent);
}
