//! What a JStorm server gets from a client, and what the client makes of its answers.

use crate::peer::*;
use crate::support::{DEADLINE, KIB, MIB, at_some_pace, payload, wait_until};
use std::sync::mpsc;
use std::task::{self, Poll, Waker};
use std::thread;
use std::time::{Duration, SystemTime};
use taskwire::{
    AsyncClient, ClientConfig, Context, Error, IConnection, LinkConfig, Outbound, Protocol, TaskId, TaskMessage,
    Unsupported,
};

pub fn send_numbered(client: &AsyncClient, task: u32, numbers: std::ops::Range<u64>, len: usize) {
    for number in numbers {
        client.send_timeout(TaskMessage::new(SOURCE, TaskId(task), payload(task, number, len)), DEADLINE).unwrap();
    }
}

#[test]
fn data_ends_with_the_clock_and_the_port_and_a_control_message_stands_alone() {
    let millis = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as i64;
    let (client, listener) = client(ClientConfig::new().worker_port(6801));
    let (mut peer, before) = (Peer::accept(&listener), millis());
    client.send(TaskMessage::new(TaskId(u32::MAX), TaskId(32_767), "x")).unwrap();
    assert_eq!(peer.frame(), Frame::Message { kind: DATA, task: 32_767, payload: b"x".into() });
    assert!(matches!(peer.frame(), Frame::EndOfBatch { clock, port: 6801 } if (before..=millis()).contains(&clock)));
    client.send(TaskMessage::control(SOURCE, TaskId(3), "beat")).unwrap();
    thread::scope(|scope| {
        scope.spawn(move || assert_eq!(peer.rest(), message(CONTROL, 3, b"beat")));
        client.close(DEADLINE).unwrap();
    });
}

#[test]
fn a_pause_holds_its_task_alone_and_order_is_kept_across_it() {
    let (client, listener) = client(ClientConfig::new());
    let mut peer = Peer::accept(&listener);
    send_numbered(&client, 7, 0..10, 100);
    peer.expect_numbered(7, 0..10, 100);
    peer.pause(7, &client);
    send_numbered(&client, 7, 10..3000, 100);
    send_numbered(&client, 8, 0..3000, 100);
    peer.expect_numbered(8, 0..3000, 100);
    assert!(matches!(peer.frame(), Frame::EndOfBatch { .. }) && client.available(TaskId(8)));
    client.send(TaskMessage::control(SOURCE, TaskId(7), "beat")).unwrap();
    assert_eq!(peer.frame(), Frame::Message { kind: CONTROL, task: 7, payload: b"beat".into() });
    let error = client.flush(Duration::from_millis(20)).unwrap_err();
    assert_eq!((error.is_timeout(), error.not_sent(), client.stats().pauses), (true, 2990, 1));
    let held = client.stats().channels.remove(0);
    assert_eq!((held.peer, held.stalled.is_zero()), (listener.local_addr().ok(), false));
    peer.send(&flow(0, 7));
    send_numbered(&client, 7, 3000..3010, 100);
    peer.expect_numbered(7, 10..3010, 100);
    client.flush(DEADLINE).unwrap();
}

#[test]
fn flow_control_is_understood_however_it_is_padded_or_split_and_the_rest_is_skipped() {
    let (client, listener) = client(ClientConfig::new());
    let mut peer = Peer::accept(&listener);
    let noise = [message(9, 0, &[1, 0, 0, 0, 8]), message(FLOW, 0, &[1, 0, 0, 0]), flow(1, -8), mark(-200)].concat();
    for byte in [noise, message(FLOW, 0, &[1, 0, 0, 0, 7])].concat() {
        peer.send(&[byte]);
    }
    wait_until("the task is paused", || !client.available(TaskId(7)));
    let stats = client.stats();
    assert_eq!((stats.unknown_messages, stats.pauses), (3, 1));
    peer.send(&flow(2, 7));
    wait_until("any other flag resumes it", || client.available(TaskId(7)));
}

#[test]
fn paused_tasks_fill_their_buffers_and_leave_room_for_a_large_message_to_another() {
    let (client, listener) = client(ClientConfig::new().budget(MIB));
    let mut peer = Peer::accept(&listener);
    for task in 10..14 {
        peer.pause(task, &client);
        let refusal =
            (0..100).find_map(|_| client.try_send(TaskMessage::new(SOURCE, TaskId(task), vec![1; 100 * KIB])).err());
        assert!(refusal.unwrap().is_full());
    }
    thread::scope(|scope| {
        scope.spawn(|| send_numbered(&client, 8, 0..3, 2 * MIB));
        peer.expect_numbered(8, 0..3, 2 * MIB);
    });
    assert!(client.close(Duration::ZERO).unwrap_err().not_sent() > 0);
}

#[test]
fn what_the_format_cannot_carry_is_refused_at_the_call_and_handed_back() {
    let lacks = |error: &Error| if let Error::Unsupported(what) = error { *what } else { panic!("{error}") };
    let (client, listener) = client(ClientConfig::new());
    let (far, mut peer) = (TaskId(32_768), Peer::accept(&listener));
    send_numbered(&client, 7, 0..1, 9);
    for (message, what) in [
        (TaskMessage::new(SOURCE, far, "x"), Unsupported::Target(far)),
        (TaskMessage::control(SOURCE, far, "x"), Unsupported::Target(far)),
        (TaskMessage::new(SOURCE, TaskId(7), ""), Unsupported::EmptyPayload),
        (TaskMessage::control(SOURCE, TaskId(7), ""), Unsupported::EmptyPayload),
    ] {
        let error = client.send(message.clone()).unwrap_err();
        assert_eq!((lacks(error.error()), error.into_inner()), (what, Some(message)));
    }
    assert_eq!(lacks(&client.channel(SOURCE, far).unwrap_err()), Unsupported::Target(far));
    let mut channel = client.channel(SOURCE, TaskId(7)).unwrap();
    assert_eq!(lacks(channel.send(b"").unwrap_err().error()), Unsupported::EmptyPayload);
    assert_eq!(lacks(channel.send_marker(b"barrier").unwrap_err().error()), Unsupported::Marker);
    channel.send(&payload(7, 1, 9)).unwrap();
    peer.expect_numbered(7, 0..2, 9);

    let config = ClientConfig::new().protocol(Protocol::JStorm);
    let confirmed = Context::new().unwrap().connect_with(listener.local_addr().unwrap(), config);
    assert_eq!(lacks(&confirmed.unwrap_err()), Unsupported::ConfirmedSend);
}

#[test]
fn urgent_markers_and_progress_are_refused_whether_or_not_the_server_has_answered() {
    let (client, listener) = client(ClientConfig::new());
    let mut channel = client.channel(SOURCE, TaskId(7)).unwrap();
    let mut send_after_refusals = |number| {
        let Poll::Ready(polled) = channel.poll_send_urgent(&mut task::Context::from_waker(Waker::noop()), b"x") else {
            panic!("the call waits")
        };
        let awaited = futures::executor::block_on(channel.send_urgent_async(b"x"));
        for outcome in [polled, awaited, channel.try_send_urgent(b"x"), channel.send_urgent(b"x")] {
            assert!(matches!(outcome.unwrap_err().error(), Error::Unsupported(Unsupported::Urgent)));
        }
        assert!(matches!(channel.send_progress(1).unwrap_err().error(), Error::Unsupported(Unsupported::Progress)));
        channel.send(&payload(7, number, 9)).unwrap();
    };
    send_after_refusals(0);
    let mut peer = Peer::accept(&listener);
    peer.expect_numbered(7, 0..1, 9);
    send_after_refusals(1);
    peer.expect_numbered(7, 1..2, 9);
    channel.flush(DEADLINE).unwrap();
    channel.finish().unwrap();
    thread::scope(|scope| {
        scope.spawn(move || assert!(matches!(peer.frame(), Frame::EndOfBatch { .. }) && peer.rest().is_empty()));
        client.close(DEADLINE).unwrap();
    });
}

#[test]
fn close_writes_everything_out_and_keeps_reading_until_the_server_hangs_up() {
    let (client, listener) = client(ClientConfig::new());
    let mut peer = Peer::accept(&listener);
    send_numbered(&client, 7, 0..3000, KIB);
    thread::scope(|scope| {
        scope.spawn(move || {
            // Any of these would reset a socket that was closed, and its unread rest with it.
            for start in (0..3000).step_by(10) {
                peer.send(&flow(0, 8));
                peer.expect_numbered(7, start..start + 10, KIB);
            }
            assert!(matches!(peer.frame(), Frame::EndOfBatch { .. }) && peer.rest().is_empty());
        });
        client.close(DEADLINE).unwrap();
    });
}

#[test]
fn close_counts_what_a_pause_kept_back() {
    let (client, listener) = client(ClientConfig::new());
    let mut peer = Peer::accept(&listener);
    peer.pause(7, &client);
    send_numbered(&client, 7, 0..5, 9);
    let error = client.close(Duration::from_millis(20)).unwrap_err();
    assert_eq!((error.is_timeout(), error.not_sent(), error.unconfirmed()), (true, 5, 0));
    assert_eq!(peer.rest(), []);
}

#[test]
fn a_pause_before_or_after_the_last_write_gives_the_server_longer_to_hang_up() {
    let attempt = |is_early, silence| {
        let link = LinkConfig::new().heartbeat(silence / 4).silence_timeout(silence);
        let (client, listener) = client(ClientConfig::new().link(link));
        let mut peer = Peer::accept(&listener);
        if is_early {
            peer.pause(8, &client);
        }
        send_numbered(&client, 7, 0..3, 9);
        thread::scope(|scope| {
            let (closed, outcome) = mpsc::channel();
            let client = &client;
            scope.spawn(move || closed.send(client.close(DEADLINE)));
            assert!(!peer.rest().is_empty());
            peer.send(&[flow(1, 8), flow(0, 8)].concat());
            if outcome.recv_timeout(3 * silence).is_ok() {
                return Err("it left a server that is behind".into());
            }
            drop(peer);
            outcome.recv_timeout(DEADLINE).unwrap().map_err(|error| error.to_string())
        })
    };
    for is_early in [true, false] {
        at_some_pace(Duration::from_millis(100), |silence| attempt(is_early, silence));
    }
}

/// Repeats `send` until it has been refused for a while. A busy machine can only make it stop early.
fn send_until_stuck(mut send: impl FnMut() -> bool) {
    let mut refusals = 0;
    wait_until("nothing more is taken", || {
        refusals = if (0..10_000).take_while(|_| send()).count() == 0 { refusals + 1 } else { 0 };
        refusals == 20
    });
}

#[test]
fn what_was_queued_before_a_pause_leaves_room_for_a_large_message_to_another_task() {
    for (sources, len) in [(1, 2 * MIB), (8, 200 * KIB), (8, KIB)] {
        let link = LinkConfig::new().socket_send_buffer(16 * KIB);
        let (client, listener) = client(ClientConfig::new().budget(MIB).link(link));
        let (mut peer, message) = (Peer::accept(&listener), vec![1; len]);
        let send_to_another = |peer: &mut Peer, len| {
            thread::scope(|scope| {
                scope.spawn(|| send_numbered(&client, 8, 0..1, len));
                while !matches!(peer.frame(), Frame::Message { task: 8, .. }) {}
            });
        };
        let mut channels: Vec<_> = (0..sources).map(|it| client.channel(TaskId(it), TaskId(7)).unwrap()).collect();
        // A refused message leaves a request for room, which the reactor then sees.
        channels.iter_mut().for_each(|channel| _ = channel.try_send(&message));
        send_to_another(&mut peer, 9);

        // Control messages fill the socket, so that the data is still queued when the pause comes.
        send_until_stuck(|| client.try_send(TaskMessage::control(SOURCE, TaskId(9), vec![1; 60 * KIB])).is_ok());
        channels.iter_mut().for_each(|channel| send_until_stuck(|| channel.try_send(&message).is_ok()));
        peer.pause(7, &client);
        send_to_another(&mut peer, 2 * MIB);
    }
}
