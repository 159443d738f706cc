//! Closing never loses the tail, and says what it could not deliver.

use crate::rig::*;
use crate::support::proxy::{Direction, Faults, Proxy};
use crate::support::{DEADLINE, KIB, MIB, next, serve, wait_until};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};
use taskwire::{
    ClientConfig, Context, Delivery, Error, IConnection, LinkConfig, LostReason, Outbound, RecvError, ServerConfig,
    TaskId, TaskMessage,
};

/// The test program runs itself as the child, with this variable set to the server's address.
const PARENT: &str = "TASKWIRE_TEST_PARENT";

#[test]
fn a_process_that_sends_closes_and_exits_loses_nothing() {
    const COUNT: u64 = 300;
    if let Ok(address) = env::var(PARENT) {
        let client = Context::new().unwrap().connect_async(address).unwrap();
        (0..COUNT).for_each(|sequence| client.send(numbered(SOURCE, TARGET, sequence, KIB)).unwrap());
        client.close(DEADLINE).unwrap();
        std::process::exit(0);
    }
    let rig = Rig::new();
    for _ in 0..25 {
        let mut child = Command::new(env::current_exe().unwrap());
        child.args(["--exact", "close::a_process_that_sends_closes_and_exits_loses_nothing"]);
        child.env(PARENT, rig.server.local_addr().to_string()).stdout(Stdio::null());
        assert!(child.status().unwrap().success());
        assert_eq!(rig.task_stats().queued_bytes, COUNT * (KIB as u64 + 5), "the child is gone, so this is all");
        let mut tally = Tally::new(KIB);
        tally.take_to_end(&rig.queue, 1);
        assert_eq!(tally.total(), COUNT);
    }
}

#[test]
fn the_server_holds_what_was_queued_once_the_last_handle_of_a_context_is_dropped() {
    let rig = Rig::new();
    for last in 0..3 {
        let context = Context::new().unwrap();
        let client = context.connect_async(rig.server.local_addr()).unwrap();
        let mut flow = Flow::open(&client, TaskId(last), TARGET, 100);
        flow.send(50);
        match last {
            0 => drop((flow.channel.finish().unwrap(), client, context)),
            1 => drop((flow.channel.finish().unwrap(), context, client)),
            _ => {
                drop((context, client));
                flow.channel.finish().unwrap();
            }
        }
        // Nothing here waits, just as a process that returns from `main` would not.
        let mut tally = Tally::new(100);
        let end = std::iter::from_fn(|| rig.queue.try_recv().ok()).find(|delivery| match delivery {
            Delivery::Batch(batch) => {
                tally.check(batch);
                false
            }
            _ => true,
        });
        assert_eq!(tally.total(), 50);
        assert_end(end.expect("the end is missing"));
    }
}

#[test]
fn dropping_a_context_stops_waiting_for_a_stalled_consumer_which_still_gets_everything() {
    let rig = Rig::cramped();
    let client = Context::new().unwrap().connect_async(rig.server.local_addr()).unwrap();
    let mut flow = Flow::open(&client, SOURCE, TARGET, KIB);
    flow.send(50);
    flow.channel.finish().unwrap();
    let dropping = thread::spawn(|| drop(client));
    wait_until("the drop returns", || dropping.is_finished());
    let mut tally = Tally::new(KIB);
    tally.take_to_end(&rig.queue, 1);
    assert_eq!(tally.total(), 50);
}

#[test]
fn dropping_a_context_waits_for_as_long_as_its_backlog_moves() {
    // Many messages or one, which take the link four seconds.
    thread::scope(|scope| {
        for (count, len) in [(2048, KIB), (1, 2 * MIB)] {
            scope.spawn(move || {
                let rig = Rig::new();
                let proxy = Proxy::to(rig.server.local_addr());
                let slow = Faults { bytes_per_second: Some(512 * KIB as u64), ..Faults::default() };
                proxy.set_faults(Direction::ToServer, slow);
                let client = Context::new().unwrap().connect_async(proxy.address()).unwrap();
                (0..count).for_each(|sequence| client.send(numbered(SOURCE, TARGET, sequence, len)).unwrap());
                drop(client);
                assert_eq!(rig.task_stats().messages, count);
            });
        }
    });
}

#[test]
fn dropping_a_context_with_nothing_queued_does_not_wait_for_its_peer() {
    let rig = Rig::new();
    let proxy = Proxy::to(rig.server.local_addr());
    // If each drop waited for as long as one may, they would together take twice the deadline.
    let clients: Vec<_> = (0..DEADLINE.as_secs() as u32)
        .map(|source| {
            let client = Context::new().unwrap().connect_async(proxy.address()).unwrap();
            client.send(numbered(TaskId(source), TARGET, 0, 10)).unwrap();
            client.flush(DEADLINE).unwrap();
            client
        })
        .collect();
    proxy.set_faults(Direction::ToClient, Faults { swallow: true, ..Faults::default() });
    let dropping = thread::spawn(|| drop(clients));
    wait_until("the drops return", || dropping.is_finished());
}

#[test]
fn close_waits_for_a_message_larger_than_the_socket_buffers_on_a_slow_link() {
    let rig = Rig::new();
    let proxy = Proxy::to(rig.server.local_addr());
    proxy.set_faults(Direction::ToServer, Faults { bytes_per_second: Some(64 * MIB as u64), ..Faults::default() });
    let link = LinkConfig::new().socket_send_buffer(64 * KIB);
    let client = rig.context.connect_async_with(proxy.address(), ClientConfig::new().link(link)).unwrap();
    client.send(numbered(SOURCE, TARGET, 0, 16 * MIB)).unwrap();
    client.close(DEADLINE).unwrap();
    proxy.cut();
    Tally::new(16 * MIB).take(&rig.queue, 1);
    assert_end(next(&rig.queue));
}

#[test]
fn a_message_that_close_gives_up_on_halfway_is_never_delivered_in_part() {
    let rig = Rig::new();
    let proxy = Proxy::to(rig.server.local_addr());
    let client = rig.context.connect_async(proxy.address()).unwrap();
    wait_until("the client has connected", || client.stats().connections == 1);
    proxy.set_target(None);
    proxy.set_faults(Direction::ToServer, Faults { cut_at: Some(4 * MIB as u64), ..Faults::default() });
    client.send(numbered(SOURCE, TARGET, 0, 8 * MIB)).unwrap();
    wait_until("the link is cut", || client.stats().connections == 0);

    let error = client.close(BRIEF).unwrap_err();
    assert!(error.is_timeout() && error.not_sent() + error.unconfirmed() == 1, "{error}");
    rig.server.close(DEADLINE).unwrap();
    assert_lost(next(&rig.queue), LostReason::ServerClosed);
}

#[test]
fn a_slow_reader_with_a_window_of_one_message_gets_all_ten_and_the_end() {
    let (rig, len) = (Rig::with(fixed_window(SMALLEST), ClientConfig::new()), SMALLEST - 5);
    (0..10).for_each(|sequence| rig.client.send(numbered(SOURCE, TARGET, sequence, len)).unwrap());
    thread::scope(|scope| {
        scope.spawn(|| rig.client.close(DEADLINE).unwrap());
        wait_until("the client is closing", || rig.client.is_closed());
        let mut tally = Tally::new(len);
        for taken in 0..10 {
            wait_until("the window is full", || rig.server.stats().messages == taken + 1);
            tally.take(&rig.queue, taken + 1);
        }
        assert_end(next(&rig.queue));
    });
}

#[test]
fn closing_while_credit_and_heartbeats_are_inbound_always_ends_cleanly() {
    let rig = Rig::with(fixed_window(SMALLEST), ClientConfig::new());
    let config = ClientConfig::new().link(LinkConfig::new().heartbeat(Duration::from_millis(1)));
    thread::scope(|scope| {
        scope.spawn(|| {
            for source in (0..200).map(TaskId) {
                let client = rig.context.connect_async_with(rig.server.local_addr(), config.clone()).unwrap();
                client.send_batch((0..10).map(|sequence| numbered(source, TARGET, sequence, 900)).collect()).unwrap();
                client.close(DEADLINE).unwrap();
            }
        });
        let mut tally = Tally::new(900);
        tally.take_to_end(&rig.queue, 200);
        assert_eq!(tally.total(), 2000);
    });
    wait_until("every closed session is gone", || rig.server.stats().sessions == 1);
}

#[test]
fn a_close_that_times_out_counts_what_the_server_does_not_hold() {
    let rig = Rig::with(fixed_window(SMALLEST), ClientConfig::new());
    let message = |sequence| numbered(SOURCE, TARGET, sequence, 1000);
    rig.client.send_batch((0..4).map(message).collect()).unwrap();
    rig.client.flush(DEADLINE).unwrap();
    rig.client.send_batch((4..10).map(message).collect()).unwrap();

    let error = rig.client.close(BRIEF).unwrap_err();
    assert_eq!((error.is_timeout(), error.not_sent(), error.unconfirmed()), (true, 6, 0), "{error}");
    assert_eq!(rig.client.close(DEADLINE).unwrap_err().not_sent(), 6, "a second close must not look like success");
    wait_until("the session is over", || rig.server.stats().sessions == 0);
    let mut tally = Tally::new(1000);
    assert_lost(tally.take_batches(&rig.queue), LostReason::ClientClosed);
    assert_eq!(tally.total(), 4);
}

#[test]
fn a_close_without_acknowledgements_counts_what_left_as_unconfirmed() {
    let rig = Rig::new();
    let proxy = Proxy::to(rig.server.local_addr());
    let client = rig.context.connect_async(proxy.address()).unwrap();
    let mut flow = Flow::open(&client, SOURCE, TARGET, 10);
    flow.deposit(2);
    proxy.set_faults(Direction::ToClient, Faults { swallow: true, ..Faults::default() });
    flow.send(3);
    flow.channel.send_marker(b"barrier").unwrap();
    client.send(TaskMessage::control(SOURCE, TARGET, "last")).unwrap();
    as_marker(Tally::new(10).take_batches(&rig.queue));
    rig.server.control_queue().recv_timeout(DEADLINE).unwrap();

    let error = client.close(BRIEF).unwrap_err();
    assert_eq!((error.is_timeout(), error.not_sent(), error.unconfirmed()), (true, 0, 5), "{error}");
}

#[test]
fn a_client_that_never_reached_its_server_closes_cleanly_only_if_it_sent_nothing() {
    let (context, nobody) = (Context::new().unwrap(), Proxy::without_target());
    context.connect_async(nobody.address()).unwrap().close(DEADLINE).unwrap();

    let client = context.connect_async(nobody.address()).unwrap();
    client.send_batch(vec![numbered(SOURCE, TARGET, 0, 10), TaskMessage::control(SOURCE, TARGET, "x")]).unwrap();
    let error = client.close(Duration::ZERO).unwrap_err();
    assert_eq!((error.is_timeout(), error.not_sent(), error.unconfirmed()), (true, 2, 0), "{error}");
}

#[test]
fn a_closed_client_refuses_everything_and_ends_an_unfinished_channel_as_lost() {
    let rig = Rig::new();
    let mut flow = rig.flow(2, 10);
    flow.send(3);
    rig.client.close(Duration::MAX).unwrap();
    for message in [numbered(SOURCE, TARGET, 0, 10), TaskMessage::control(SOURCE, TARGET, "late")] {
        let error = rig.client.send(message.clone()).unwrap_err();
        assert!(matches!(error.error(), Error::Closed), "{error}");
        assert_eq!(error.into_inner(), Some(message));
    }
    assert!(matches!(rig.client.channel(SOURCE, TARGET), Err(Error::Closed)));
    assert!(matches!(flow.channel.send(b"late").unwrap_err().error(), Error::Closed));
    assert!(matches!(flow.channel.send_marker(b"late").unwrap_err().error(), Error::Closed));
    assert!(matches!(flow.channel.finish(), Err(Error::Closed)));

    let mut tally = Tally::new(10);
    assert_lost(tally.take_batches(&rig.queue), LostReason::ClientClosed);
    assert_eq!(tally.total(), 3);
}

#[test]
fn every_send_that_succeeds_while_another_thread_closes_is_delivered() {
    for round in 0..30 {
        let rig = Rig::new();
        let mut flow = rig.flow(1, 20);
        let send_until_closed = |send: &mut dyn FnMut(TaskMessage) -> bool, source| {
            (0..20_000).take_while(|&sequence| send(numbered(source, TARGET, sequence, 20))).count() as u64
        };
        let accepted = thread::scope(|scope| {
            let leased = scope.spawn(|| send_until_closed(&mut |it| flow.channel.send(it.payload()).is_ok(), SOURCE));
            let shared = scope.spawn(|| send_until_closed(&mut |it| rig.client.send(it).is_ok(), TaskId(2)));
            wait_until("messages flow", || rig.server.stats().messages > round);
            rig.client.close(DEADLINE).unwrap();
            [leased, shared].map(|sender| sender.join().unwrap())
        });
        rig.server.close(DEADLINE).unwrap();
        let mut tally = Tally::new(20);
        tally.take_all_that_is_held(&rig.queue);
        assert_eq!([tally.of(SOURCE), tally.of(TaskId(2))], accepted);
    }
}

#[test]
fn a_server_that_closes_keeps_what_it_holds_and_fails_a_blocked_sender() {
    let rig = Rig::cramped();
    let mut flow = rig.flow(1, 500);
    flow.deposit(4);
    thread::scope(|scope| {
        let sender = scope
            .spawn(|| (4..1000).find_map(|it| flow.channel.send(numbered(SOURCE, TARGET, it, 500).payload()).err()));
        wait_until("the sender waits", || !channel_stats(&rig.client, SOURCE).unwrap().blocked.is_zero());
        rig.server.close(DEADLINE).unwrap();
        assert_failed_with(sender.join().unwrap().unwrap().error(), LostReason::ServerClosed);
    });
    assert!(matches!(rig.server.register_queue(TaskId(8)), Err(Error::Closed)));
    let mut tally = Tally::new(500);
    assert_lost(tally.take_batches(&rig.queue), LostReason::ServerClosed);
    assert_eq!(rig.queue.try_recv().err(), Some(RecvError::Closed));

    let missing = rig.client.stats().messages - tally.total();
    let (not_sent, unconfirmed) =
        rig.client.close(DEADLINE).map_or_else(|it| (it.not_sent(), it.unconfirmed()), |()| (0, 0));
    assert!((not_sent..=not_sent + unconfirmed).contains(&missing), "{missing} missing: {not_sent} + {unconfirmed}");
}

#[test]
fn shutdown_delivers_every_clients_tail_and_finishes_the_context() {
    let rig = Rig::new();
    let clients = [rig.client.clone(), rig.another_client(), rig.server.local_client()];
    for (source, client) in (0..).map(TaskId).zip(&clients) {
        client.send_batch((0..100).map(|sequence| numbered(source, TARGET, sequence, 1000)).collect()).unwrap();
    }
    rig.context.shutdown(DEADLINE).unwrap();
    rig.context.shutdown(DEADLINE).unwrap();

    assert!(rig.server.is_closed() && clients.iter().all(IConnection::is_closed));
    assert!(matches!(rig.context.bind("127.0.0.1:0"), Err(Error::Closed)));
    assert!(matches!(rig.context.connect(rig.server.local_addr()), Err(Error::Closed)));
    assert!(rig.server.local_client().is_closed());
    let mut tally = Tally::new(1000);
    tally.take_to_end(&rig.queue, 3);
    assert_eq!((tally.total(), rig.queue.recv().err()), (300, Some(RecvError::Closed)));
}

#[test]
fn a_shutdown_that_times_out_adds_up_the_counts_of_all_clients() {
    let (context, server) = serve(ServerConfig::new());
    let clients = [3, 4].map(|count| {
        let client = context.connect_async(server.local_addr()).unwrap();
        client.send_batch((0..count).map(|sequence| numbered(SOURCE, TARGET, sequence, 10)).collect()).unwrap();
        client
    });
    let error = context.shutdown(BRIEF).unwrap_err();
    assert_eq!((error.is_timeout(), error.not_sent(), error.unconfirmed()), (true, 7, 0), "{error}");
    assert!(server.is_closed() && clients.iter().all(IConnection::is_closed));
}

#[test]
fn no_channel_takes_a_message_once_its_client_says_that_it_is_closed() {
    let enders: [fn(&Rig); 2] = [|rig| _ = rig.client.close(DEADLINE), |rig| _ = rig.server.close(DEADLINE)];
    for end in enders.repeat(3) {
        let rig = Rig::new();
        // Ending them all takes long enough for another thread to get in between.
        let mut channels: Vec<_> =
            (0..3000).map(|source| rig.client.channel(TaskId(source), TARGET).unwrap()).collect();
        wait_until("the channels are open", || rig.server.stats().channels.len() == channels.len());
        thread::scope(|scope| {
            scope.spawn(|| end(&rig));
            let deadline = Instant::now() + DEADLINE;
            while !rig.client.is_closed() {
                assert!(Instant::now() < deadline, "the client did not close");
            }
            assert!(channels.iter_mut().rev().all(|channel| channel.try_send(b"late").is_err()));
        });
    }
}
