//! A broken connection loses nothing, whatever state the session is in.

use crate::mock::{Peer, ask, data_frame, hello, open};
use crate::rig::*;
use crate::support::proxy::{Direction, Faults};
use crate::support::{DEADLINE, KIB, MIB, loopback, next, payload, take_payloads, wait_until};
use std::thread;
use taskwire::internals::wire::{ChannelNumber, Hello, Record, Seq};
use taskwire::{
    Context, ContextConfig, Delivery, IConnection, LinkChange, Outbound, QueueConfig, RecvError, ServerConfig, TaskId,
    TaskMessage,
};

const WINDOW: u64 = 8 * 1024;

fn fixed_window() -> ServerConfig {
    server_config().guaranteed_window(WINDOW as usize).budget(0)
}

fn reconnect(rig: &Rig, client: &dyn IConnection) {
    let before = client.stats().resumes;
    rig.unplug();
    rig.plug_in();
    wait_until("the session resumes", || client.stats().resumes > before);
}

fn exchange_under_random_damage(io_threads: usize) {
    const SOURCES: u32 = 4;
    const EACH: u64 = 1000;
    let threads = ContextConfig::new().io_threads(io_threads);
    let context = Context::new_with(threads.clone()).unwrap();
    let server = context.bind_with(loopback(), server_config().max_window(128 * KIB)).unwrap();
    let rig = Rig { context: Scoped::new(threads), ..Rig::around(server) };
    let clients = [rig.client(), rig.client()];
    let (mut sequence, mut random) = (Sequence::mixed(), fastrand::Rng::with_seed(io_threads as u64));
    thread::scope(|scope| {
        for source in 0..SOURCES {
            let mut channel = clients[source as usize % 2].channel(TaskId(source), TASK).unwrap();
            scope.spawn(move || {
                Sequence::mixed().send(&mut channel, 0..EACH);
                channel.finish().unwrap();
            });
        }
        let (mut ends, mut next_fault) = (0, 100);
        while ends < SOURCES {
            match next(&rig.queue) {
                Delivery::End(_) => ends += 1,
                delivery => sequence.check(&delivery),
            }
            if sequence.taken() >= next_fault {
                next_fault += 100;
                let (direction, reach) =
                    if random.bool() { (Direction::ToServer, 200_000) } else { (Direction::ToClient, 100) };
                let at = Some(rig.proxy.bytes_read(direction) + random.u64(..reach));
                let (cut_at, flip_at) = if random.bool() { (at, None) } else { (None, at) };
                rig.proxy.set_faults(direction, Faults { cut_at, flip_at, ..Faults::default() });
            }
        }
    });
    assert_eq!(sequence.taken(), u64::from(SOURCES) * EACH);
    clients.iter().for_each(|client| client.close(DEADLINE).unwrap());
    assert_eq!(rig.queue.try_recv().unwrap_err(), RecvError::Empty);
    let stats = rig.server.stats();
    assert!(stats.resumes > 0, "no fault struck");
    assert_eq!((stats.queued_bytes, stats.borrowed_bytes, stats.channels.len()), (0, 0, 0));
}

#[test]
fn a_long_exchange_that_is_cut_and_damaged_at_random_arrives_exactly() {
    exchange_under_random_damage(1);
}

#[test]
fn a_session_resumes_on_whichever_io_thread_takes_the_new_connection() {
    exchange_under_random_damage(3);
}

#[test]
fn a_damaged_frame_is_counted_by_its_receiver_and_repaired() {
    for direction in [Direction::ToServer, Direction::ToClient] {
        let rig = Rig::new(server_config());
        let client = rig.client();
        assert_flows(&client, &rig.queue);
        let receiver: &dyn IConnection = if direction == Direction::ToServer { &rig.server } else { &client };
        wait_until("a checksum fails", || {
            let flip_at = Some(rig.proxy.bytes_read(direction) + 5);
            rig.proxy.set_faults(direction, Faults { flip_at, ..Faults::default() });
            assert_flows(&client, &rig.queue);
            receiver.stats().checksum_failures > 0
        });
        assert!(client.stats().resumes > 0);
    }
}

#[test]
fn credit_and_releases_that_were_lost_with_a_connection_reach_every_sender() {
    const IN_WINDOW: u64 = WINDOW / 128;
    let rig = Rig::new(fixed_window());
    let queue = rig.server.register_queue_with(TaskId(8), QueueConfig::new().capacity(16 * KIB)).unwrap();
    let mut sequence = Sequence::of(|_| 127);
    let clients: Vec<_> = (0..8).map(|_| rig.client()).collect();
    let mut channels: Vec<_> = (0..).zip(&clients).map(|(n, c)| c.channel(TaskId(n), queue.task()).unwrap()).collect();
    channels.iter_mut().for_each(|channel| sequence.send(channel, 0..IN_WINDOW + 1));
    wait_until("all are paused", || clients.iter().all(|client| !client.available(queue.task())));
    wait_until("all windows are full", || rig.server.stats().queued_bytes == 8 * WINDOW);

    rig.swallow(Direction::ToClient);
    sequence.take_until(&queue, 8 * IN_WINDOW);
    assert!(rig.server.available(queue.task()));
    assert!(clients.iter().all(|client| !client.available(queue.task())));
    rig.unplug();
    rig.plug_in();

    sequence.take_until(&queue, 8 * (IN_WINDOW + 1));
    for (client, channel) in clients.iter().zip(&channels) {
        let granted = channel_stats(&rig.server, channel.source()).credit;
        assert!((WINDOW * 3 / 4..=WINDOW).contains(&granted), "{granted}");
        wait_until("both sides agree on the credit", || channel_stats(client, channel.source()).credit == granted);
        wait_until("the sender is released", || client.available(queue.task()));
    }
}

#[test]
fn a_pause_outlives_its_connection_and_resuming_grants_no_extra_credit() {
    let rig = Rig::new(fixed_window());
    let queue = rig.server.register_queue_with(TaskId(8), QueueConfig::new().capacity(4 * KIB)).unwrap();
    let (client, mut sequence) = (rig.client(), Sequence::of(|_| 127));
    let mut channel = client.channel(SOURCE, queue.task()).unwrap();
    sequence.send(&mut channel, 0..200);
    wait_until("the window is full", || rig.server.stats().queued_bytes == WINDOW);
    for _ in 0..3 {
        reconnect(&rig, &client);
        wait_until("the pause is known", || !client.available(queue.task()));
        client.send(TaskMessage::control(SOURCE, TASK, "overtakes")).unwrap();
        rig.server.control_queue().recv_timeout(DEADLINE).unwrap();
        assert_eq!((rig.server.stats().queued_bytes, channel_stats(&client, SOURCE).credit), (WINDOW, 0));
    }
    sequence.take_until(&queue, 200);
    wait_until("the task is released", || client.available(queue.task()));
}

#[test]
fn a_marker_holds_its_channel_across_a_resume_and_comes_once() {
    let rig = Rig::new(server_config());
    let client = rig.client();
    let mut channel = client.channel(SOURCE, TASK).unwrap();
    channel.send(b"before").unwrap();
    channel.flush(DEADLINE).unwrap();
    rig.swallow(Direction::ToClient);
    channel.send_marker(b"barrier").unwrap();
    assert_eq!(take_payloads(&rig.queue, 1), [b"before"]);
    let Delivery::Marker(marker) = next(&rig.queue) else { panic!("expected the marker") };

    reconnect(&rig, &client);
    channel.send(b"after").unwrap();
    channel.flush(DEADLINE).unwrap();
    assert_eq!(rig.queue.try_recv().unwrap_err(), RecvError::Empty);
    drop(marker);
    assert_eq!(take_payloads(&rig.queue, 1), [b"after"]);
}

#[test]
fn a_large_message_that_is_cut_midway_goes_on_from_there() {
    let rig = Rig::new(server_config().max_window(MIB));
    let client = rig.client();
    let large = payload(0, 0, 32 * MIB);
    rig.proxy.set_faults(Direction::ToServer, Faults { cut_at: Some(30 * MIB as u64), ..Faults::default() });
    client.send(TaskMessage::new(SOURCE, TASK, large.clone())).unwrap();
    client.send(message("behind it")).unwrap();
    assert!(take_payloads(&rig.queue, 2) == [&large[..], b"behind it"]);
    assert_eq!(rig.server.stats().resumes, 1);
    assert!(rig.proxy.bytes_read(Direction::ToServer) < 56 * MIB as u64, "it was sent again from its start");
}

#[test]
fn an_end_comes_once_whether_it_or_its_acknowledgement_was_lost() {
    for direction in [Direction::ToServer, Direction::ToClient] {
        let rig = Rig::new(server_config());
        let client = rig.client();
        let mut channel = client.channel(SOURCE, TASK).unwrap();
        channel.send(b"last").unwrap();
        channel.flush(DEADLINE).unwrap();
        rig.swallow(direction);
        let before = rig.proxy.bytes_read(direction);
        channel.finish().unwrap();
        wait_until("something is swallowed", || rig.proxy.bytes_read(direction) > before);

        reconnect(&rig, &client);
        client.close(DEADLINE).unwrap();
        assert_eq!(take_payloads(&rig.queue, 1), [b"last"]);
        assert!(matches!(next(&rig.queue), Delivery::End(_)));
        assert_eq!(rig.queue.try_recv().unwrap_err(), RecvError::Empty);
    }
}

#[test]
fn control_messages_and_their_credit_survive_resumes_in_order() {
    let rig = Rig::new(server_config());
    let (client, control) = (rig.client(), rig.server.control_queue());
    thread::scope(|scope| {
        scope.spawn(|| {
            for number in 0..200 {
                client.send_timeout(TaskMessage::control(SOURCE, TASK, payload(0, number, 20_000)), DEADLINE).unwrap();
            }
        });
        for number in 0..200 {
            assert!(control.recv_timeout(DEADLINE).unwrap().payload() == payload(0, number, 20_000), "{number}");
            if number % 20 == 0 {
                rig.proxy.cut();
            }
        }
    });
    client.close(DEADLINE).unwrap();
    assert_eq!(control.try_recv().unwrap_err(), RecvError::Empty);
}

#[test]
fn a_new_channel_works_after_an_idle_client_lost_its_connection() {
    let rig = Rig::new(server_config());
    let client = rig.client();
    for _ in 0..3 {
        let mut channel = client.channel(SOURCE, TASK).unwrap();
        channel.send(b"a job").unwrap();
        channel.finish().unwrap();
        client.flush(DEADLINE).unwrap();
        assert_eq!(take_payloads(&rig.queue, 1), [b"a job"]);
        assert!(matches!(next(&rig.queue), Delivery::End(_)));
        rig.proxy.cut();
    }
    assert!(client.stats().resumes >= 2);
}

#[test]
fn a_later_connection_fences_off_an_earlier_one_and_replayed_frames_are_dropped() {
    let rig = Rig::new(server_config());
    let address = rig.server.local_addr();
    let segment = |run| Record::Segment { channel: ChannelNumber(0), run };
    let first_frame = data_frame(1, &[ask(TASK), open(0, TASK), segment(b"\x01a")]);
    let mut old = Peer::connect(address);
    let mut hello = hello();
    hello.resume = Some(old.greet(&hello).unwrap().incarnation);
    old.write(&first_frame);
    assert_eq!(take_payloads(&rig.queue, 1), [b"a"]);

    let mut new = Peer::connect(address);
    assert_eq!(new.greet(&Hello { connection: 3, ..hello.clone() }).unwrap().received, Seq(1));
    old.write(&data_frame(2, &[segment(b"\x01x")]));
    old.expect_hang_up();
    let mut overtaken = Peer::connect(address);
    overtaken.say_hello(&Hello { connection: 2, ..hello });
    assert_eq!(overtaken.frame(), None);

    new.write(&[first_frame, data_frame(2, &[segment(b"\x01b")])].concat());
    assert_eq!(take_payloads(&rig.queue, 1), [b"b"]);
}

#[test]
fn both_sides_report_up_down_resumed_and_closed_in_order() {
    let (at_server, at_client) = (Events::default(), Events::default());
    let rig = Rig::new(ServerConfig::new().link(at_server.watch(quiet_link())));
    let client = rig.client_with(client_config(at_client.watch(quiet_link())));
    assert_flows(&client, &rig.queue);
    rig.unplug();
    at_server.wait_for_down("");
    at_client.wait_for_down("");
    assert_eq!((client.stats().connections, client.stats().sessions, client.is_closed()), (0, 1, false));
    rig.plug_in();
    assert_flows(&client, &rig.queue);
    client.close(DEADLINE).unwrap();

    for events in [&at_server, &at_client] {
        use LinkChange::{Closed, Down, Resumed, Up};
        events.wait_for(&Closed);
        assert!(matches!(events.changes()[..], [Up, Down(_), Resumed, Closed]), "{:?}", events.changes());
    }
    assert!(at_client.all().iter().all(|event| event.peer() == Some(rig.proxy.address())));
    assert!(at_server.all().iter().all(|event| event.peer().is_some()));
}
