//! Messages that a closure writes into the send buffer.

use crate::rig::*;
use crate::support::{DEADLINE, KIB, MIB, next, payload, take_payloads, wait_until};
use std::panic::{AssertUnwindSafe, catch_unwind};
use taskwire::{ClientConfig, Error, IConnection, Outbound, QueueConfig, ServerConfig, TaskId};

const SIZES: [usize; 11] = [0, 1, 254, 255, 256, 257, 1020, 5000, 16 * KIB, 100 * KIB, 300 * KIB];

#[test]
fn the_room_is_zeroed_and_keeps_its_place_among_other_sends() {
    for rig in [Rig::new(), Rig::cramped()] {
        let mut channel = rig.channel();
        let lens = || (0..10).flat_map(|_| SIZES).zip(0..);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for (len, sequence) in lens() {
                    channel.send(&vec![0xee; len]).unwrap();
                    let fill = |room: &mut [u8]| {
                        assert!(room == vec![0; len], "the room for {len} bytes is not zeroed");
                        room.copy_from_slice(&payload(1, sequence, len));
                    };
                    match sequence % 2 {
                        0 => channel.send_with(len, fill).unwrap(),
                        _ => block_on(channel.send_with_async(len, fill)).unwrap(),
                    }
                }
            });
            let expected: Vec<_> = lens().flat_map(|(len, n)| [vec![0xee; len], payload(1, n, len)]).collect();
            assert!(take_payloads(&rig.queue, expected.len()) == expected);
        });
    }
}

#[test]
fn a_lone_message_leaves_without_a_flush() {
    let rig = Rig::new();
    let mut channel = rig.channel();
    for len in SIZES.repeat(5) {
        channel.send_with(len, |room| room.fill(3)).unwrap();
        assert!(take_payloads(&rig.queue, 1) == [vec![3; len]]);
    }
}

#[test]
fn closures_that_panic_send_nothing_and_use_up_no_room() {
    let rig = Rig::with(ServerConfig::new(), ClientConfig::new().max_buffer(64 * KIB));
    let mut channel = rig.channel();
    channel.send(b"before").unwrap();
    for len in SIZES.repeat(3) {
        channel.flush(DEADLINE).unwrap();
        let panics = |room: &mut [u8]| {
            room.fill(1);
            std::panic::resume_unwind(Box::new(()));
        };
        assert!(catch_unwind(AssertUnwindSafe(|| channel.try_send_with(len, panics))).is_err(), "{len} found no room");
    }
    channel.send_with(5, |room| room[0] = 9).unwrap();
    channel.finish().unwrap();
    assert_eq!(take_payloads(&rig.queue, 2), [&b"before"[..], &[9, 0, 0, 0, 0]]);
    assert_end(next(&rig.queue));
}

#[test]
fn the_closure_does_not_run_for_a_message_that_is_refused() {
    let rig = Rig::cramped();
    let mut flows = [rig.flow(SOURCE.0, 100)];
    stall(&rig.server, &mut flows);
    back_up(&rig.client, &mut flows);
    let channel = &mut flows[0].channel;
    for len in [500, 100 * KIB] {
        assert!(channel.try_send_with(len, |_| panic!("it ran without room")).unwrap_err().is_full());
    }
    for len in [65 * MIB, usize::MAX] {
        let error = channel.send_with(len, |_| panic!("it ran above the limit")).unwrap_err();
        assert!(matches!(error.error(), Error::TooLarge { .. }), "{error}");
    }
    drain(&rig.queue, &flows);
}

#[test]
fn the_closure_may_use_its_client_and_even_close_the_buffer_that_it_writes_in() {
    let rig = Rig::new();
    let mut other = rig.client.channel(TaskId(2), TARGET).unwrap();
    for (target, len) in [(TaskId(10), 100), (TaskId(11), 300), (TaskId(12), 50 * KIB)] {
        let (mut channel, mut queue) = (rig.client.channel(SOURCE, target).unwrap(), None);
        let fill = |room: &mut [u8]| {
            // The first credit under a target takes the open chunk from the writer.
            queue = rig.server.register_queue_with(target, QueueConfig::new().target_delay(BRIEF)).ok();
            wait_until("the channel is open", || rig.server.stats().channels.iter().any(|it| it.target == target));
            // The grant comes no later than the second acknowledgement.
            for _ in 0..2 {
                other.send(b"meanwhile").unwrap();
                other.flush(DEADLINE).unwrap();
            }
            room.fill(4);
        };
        channel.send_with(len, fill).unwrap();
        channel.send_with(1, |room| room.fill(5)).unwrap();
        assert!(take_payloads(&queue.unwrap(), 2) == [vec![4; len], vec![5]]);
        channel.abort();
    }
    rig.client.flush(DEADLINE).unwrap();
}
