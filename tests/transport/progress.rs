//! Progress keeps its place, and never waits.

use crate::rig::*;
use crate::support::{DEADLINE, next};
use taskwire::{Delivery, TaskQueue};

/// What is deliverable now: a letter for each message and marker, and the number of each progress.
fn deliverable(queue: &TaskQueue) -> String {
    let describe = |delivery| match delivery {
        Delivery::Batch(batch) => "d".repeat(batch.len()),
        Delivery::Marker(_) => "m".into(),
        Delivery::Progress(progress) => progress.time().to_string(),
        other => panic!("unexpected {other:?}"),
    };
    std::iter::from_fn(|| queue.try_recv().ok()).map(describe).collect()
}

#[test]
fn it_replaces_only_an_earlier_one_with_nothing_behind_it() {
    // With a flush after each, they meet in the queue. Without, and with no queue yet, they meet in the sender.
    for is_flushed in [true, false] {
        let rig = Rig::new();
        let (mut channel, mut queue) = (rig.client.channel(SOURCE, SOURCE).unwrap(), None);
        let mut register = || queue.get_or_insert_with(|| rig.server.register_queue(SOURCE).unwrap()).clone();
        for step in "12d34m5dd678".chars() {
            match step.to_digit(10) {
                Some(time) => channel.send_progress(time.into()).unwrap(),
                None if step == 'd' => channel.send(b"data").unwrap(),
                None => channel.send_marker(&[]).unwrap(),
            }
            if is_flushed {
                register();
                channel.flush(DEADLINE).unwrap();
            }
        }
        let queue = register();
        channel.flush(DEADLINE).unwrap();
        assert_eq!(deliverable(&queue), "2d4m5dd8");
    }
}

#[test]
fn a_full_channel_takes_any_number_and_delivers_the_last_behind_its_data() {
    let rig = Rig::cramped();
    let mut flows = [rig.flow(1, 100)];
    stall(&rig.server, &mut flows);
    back_up(&rig.client, &mut flows);
    (0..=100_000).for_each(|time| flows[0].channel.send_progress(time).unwrap());
    drain(&rig.queue, &flows);
    assert!(matches!(next(&rig.queue), Delivery::Progress(progress) if progress.time() == 100_000));
}

#[test]
fn it_needs_no_credit() {
    let rig = Rig::cramped();
    let mut flow = rig.flow(1, SMALLEST - 5);
    flow.send(1);
    flow.channel.send_progress(u64::MAX).unwrap();
    flow.channel.flush(DEADLINE).unwrap();
    assert_eq!(deliverable(&rig.queue), format!("d{}", u64::MAX));
}

#[test]
fn one_after_every_message_loses_none_and_stalls_nothing() {
    const COUNT: u64 = 500;
    for len in [0, 1000, SMALLEST - 5, 3 * SMALLEST] {
        let rig = Rig::cramped();
        let mut flow = rig.flow(1, len);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for time in 1..=COUNT {
                    flow.send(1);
                    flow.channel.send_progress(time).unwrap();
                }
            });
            let mut tally = Tally::new(len);
            for time in 1..=COUNT {
                let delivery = tally.take_batches(&rig.queue);
                assert!(matches!(delivery, Delivery::Progress(it) if it.time() == time && tally.total() == time));
            }
        });
    }
}

#[test]
fn it_waits_behind_a_held_marker() {
    let rig = Rig::new();
    let mut channel = rig.channel();
    channel.send_marker(&[]).unwrap();
    channel.send_progress(7).unwrap();
    channel.flush(DEADLINE).unwrap();
    let held = as_marker(next(&rig.queue));
    assert_eq!(deliverable(&rig.queue), "");
    drop(held);
    assert_eq!(deliverable(&rig.queue), "7");
}
