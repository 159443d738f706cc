//! What a server makes of a JStorm client's bytes.

use crate::peer::*;
use crate::support::{DEADLINE, KIB, MIB, next, take_payloads, wait_until};
use std::time::Duration;
use taskwire::{
    Delivery, IConnection, LinkChange, LinkConfig, LostReason, QueueConfig, ServerConfig, TaskId, TaskMessage,
};

#[test]
fn batches_direct_messages_and_control_messages_arrive_wherever_a_read_ends() {
    let server = server(ServerConfig::new());
    let [first, last] = [0, 32_767].map(|task| server.register_queue(TaskId(task)).unwrap());
    let stream = [
        message(DATA, 0, b"one"),
        message(DATA, 32_767, b"far"),
        message(DATA, 0, b""),
        mark(-201),
        message(CONTROL, 9, b"beat"),
        mark(-200),
        message(DATA, 0, b"direct"),
    ]
    .concat();
    let mut peer = Peer::dial(&server);
    for cut in 0..stream.len() {
        // The first message shows that the server has read up to the cut.
        peer.send(&[&message(DATA, 32_767, b"ahead"), &stream[..cut]].concat());
        let Delivery::Batch(batch) = next(&last) else { panic!("no batch") };
        peer.send(&stream[cut..]);
        let mut far: Vec<_> = batch.iter().map(<[u8]>::to_vec).collect();
        far.extend(take_payloads(&last, 2 - batch.len()));
        assert_eq!((batch.source(), far), (TaskId(u32::MAX), vec![b"ahead".to_vec(), b"far".to_vec()]));
        assert_eq!(take_payloads(&first, 3), [&b"one"[..], b"", b"direct"]);
        let control = server.control_queue().recv_timeout(DEADLINE).unwrap();
        assert_eq!(control, TaskMessage::control(TaskId(u32::MAX), TaskId(9), "beat"));
    }
}

#[test]
fn a_task_is_paused_and_resumed_once_on_the_connections_that_send_to_it_and_nothing_else_is_ever_written() {
    let server = server(ServerConfig::new());
    let slow = server.register_queue_with(TaskId(7), QueueConfig::new().capacity(100 * KIB)).unwrap();
    let other = server.register_queue(TaskId(8)).unwrap();
    let (mut sender, mut bystander) = (Peer::dial(&server), Peer::dial(&server));
    for start in [0, 200] {
        sender.send(&numbered(7, start..start + 200, KIB));
        sender.expect_flow(1, 7);
        wait_until("all has arrived", || server.stats().tasks[0].messages == start + 200);
        assert!(!server.available(TaskId(7)) && server.stats().tasks[0].paused_remotes == 1);
        assert_eq!(server.stats().channels[0].peer, sender.0.local_addr().ok());
        for peer in [&mut sender, &mut bystander] {
            peer.send(&numbered(8, 0..100, KIB));
            take_numbered(&other, 0..100, KIB);
        }
        take_numbered(&slow, start..start + 200, KIB);
        sender.expect_flow(0, 7);
    }
    assert_eq!(server.stats().pauses, 2);
    server.close(DEADLINE).unwrap();
    assert_eq!((sender.rest(), bystander.rest()), (vec![], vec![]));
    assert_eq!(next_loss(&slow), LostReason::ServerClosed);
}

#[test]
fn unknown_types_and_negative_tasks_are_counted_and_skipped() {
    let server = server(ServerConfig::new());
    let queue = server.register_queue(TaskId(7)).unwrap();
    let strays = [(3, 7, MIB), (-1, 7, 0), (FLOW, 7, 33), (DATA, -7, 5), (CONTROL, i16::MIN, 100 * KIB)];
    let mut peer = Peer::dial(&server);
    for (number, (kind, task, len)) in (0..).zip(strays) {
        peer.send(&[message(kind, task, &vec![0; len]), numbered(7, number..number + 1, 9)].concat());
    }
    take_numbered(&queue, 0..5, 9);
    let stats = server.stats();
    assert_eq!((stats.unknown_messages, stats.discarded_messages, stats.messages), (3, 2, 5));
}

#[test]
fn a_negative_or_oversized_length_closes_that_connection_alone_after_what_came_before() {
    let server = server(ServerConfig::new().link(LinkConfig::new().max_message_size(MIB)));
    let queue = server.register_queue(TaskId(7)).unwrap();
    let mut good = Peer::dial(&server);
    for (kind, len) in [(DATA, -1), (DATA, i32::MIN), (DATA, MIB as i32 + 1), (CONTROL, i32::MAX), (9, i32::MAX)] {
        let mut bad = Peer::dial(&server);
        bad.send(&[numbered(7, 0..3, 9), header(kind, 7, len)].concat());
        assert_eq!(bad.rest(), []);
        take_numbered(&queue, 0..3, 9);
        assert!(matches!(next_loss(&queue), LostReason::Violation(_)));
    }
    good.send(&numbered(7, 0..1, MIB));
    take_numbered(&queue, 0..1, MIB);
    assert_eq!(server.stats().rejected_connections, 5);
}

#[test]
fn the_end_of_a_connection_is_a_possible_loss_and_half_a_message_is_never_delivered() {
    let (link, changes) = watched();
    let server = server(ServerConfig::new().link(link));
    let queue = server.register_queue(TaskId(7)).unwrap();
    for kept in [0, 5, 8, 100, 400 * KIB] {
        Peer::dial(&server).send(&[&numbered(7, 0..3, 9), &numbered(7, 3..4, MIB)[..kept]].concat());
        take_numbered(&queue, 0..3, 9);
        let reason = next_loss(&queue);
        assert!(matches!(&reason, LostReason::Disconnected(cause) if cause.contains("middle") == (kept > 0)));
        let seen = [(); 2].map(|()| changes.recv_timeout(DEADLINE).unwrap());
        assert_eq!(seen, [LinkChange::Up, LinkChange::Lost(reason)]);
    }
    let stats = server.stats();
    assert_eq!((stats.connections, stats.borrowed_bytes, stats.channels.len()), (0, 0, 0));
}

#[test]
fn data_waits_for_its_queue_even_after_its_connection_has_ended_and_holds_up_no_other() {
    let server = server(ServerConfig::new());
    let early = server.register_queue(TaskId(8)).unwrap();
    Peer::dial(&server).send(&[numbered(7, 0..500, KIB), numbered(8, 0..1, 9)].concat());
    take_numbered(&early, 0..1, 9);
    next_loss(&early);
    let late = server.register_queue(TaskId(7)).unwrap();
    take_numbered(&late, 0..500, KIB);
    assert!(matches!(next_loss(&late), LostReason::Disconnected(_)));
}

#[test]
fn a_task_that_was_paused_before_it_had_a_queue_is_resumed_by_a_large_one() {
    let server = server(ServerConfig::new());
    let mut peer = Peer::dial(&server);
    peer.send(&numbered(7, 0..4, MIB));
    peer.expect_flow(1, 7);
    let queue = server.register_queue_with(TaskId(7), QueueConfig::new().capacity(16 * MIB)).unwrap();
    peer.expect_flow(0, 7);
    take_numbered(&queue, 0..4, MIB);
}

#[test]
fn data_for_a_queue_that_never_comes_is_discarded_and_counted_and_its_sender_resumed() {
    let server = server(ServerConfig::new().link(LinkConfig::new().session_timeout(Duration::from_millis(50))));
    let mut peer = Peer::dial(&server);
    peer.send(&numbered(7, 0..5000, KIB));
    wait_until("all is discarded", || server.stats().discarded_messages == 5000);
    let stats = server.stats();
    assert_eq!((stats.connections, stats.borrowed_bytes, stats.channels.len()), (1, 0, 0));
    let queue = server.register_queue(TaskId(7)).unwrap();
    assert_eq!(next_loss(&queue), LostReason::NoQueue);
    peer.send(&numbered(7, 0..1, 9));
    take_numbered(&queue, 0..1, 9);
    server.close(DEADLINE).unwrap();
    let said = peer.rest();
    assert!(said.is_empty() || said == [flow(1, 7), flow(0, 7)].concat(), "{said:?}");
}

#[test]
fn a_dropped_queue_resumes_its_sender_and_its_data_is_discarded_until_there_is_a_new_one() {
    let server = server(ServerConfig::new());
    let queue = server.register_queue_with(TaskId(7), QueueConfig::new().capacity(4 * KIB)).unwrap();
    let mut peer = Peer::dial(&server);
    peer.send(&numbered(7, 0..1, 100 * KIB));
    peer.expect_flow(1, 7);
    drop(queue);
    peer.expect_flow(0, 7);
    peer.send(&numbered(7, 1..11, 9));
    wait_until("they are discarded", || server.stats().discarded_messages == 10);
    let queue = server.register_queue(TaskId(7)).unwrap();
    peer.send(&numbered(7, 11..12, 9));
    take_numbered(&queue, 11..12, 9);
    assert_eq!(server.stats().borrowed_bytes, 0);
}

#[test]
fn a_connection_that_needs_a_channel_above_the_limit_is_closed() {
    let server = server(ServerConfig::new().max_channels(1));
    let [queue, _other] = [7, 8].map(|task| server.register_queue(TaskId(task)).unwrap());
    let mut peer = Peer::dial(&server);
    peer.send(&[numbered(7, 0..1, 9), numbered(8, 0..1, 9)].concat());
    assert_eq!(peer.rest(), []);
    take_numbered(&queue, 0..1, 9);
    assert_eq!(next_loss(&queue), LostReason::ChannelLimit);
}
