//! A client without a socket behaves as one with a socket does.

use crate::rig::*;
use crate::support::{DEADLINE, KIB, MIB, next, wait_until};
use std::time::Instant;
use taskwire::{ClientConfig, IConnection, LostReason, Outbound, ServerConfig, TaskId, TaskMessage};

/// A rig whose client is local, and whose server has no other.
fn local(server: ServerConfig, client: ClientConfig) -> Rig {
    let (context, server) = crate::support::serve(server);
    let (queue, client) = (server.register_queue(TARGET).unwrap(), server.local_client_with(client).unwrap());
    Rig { context, server, queue, client }
}

#[test]
fn it_delivers_every_kind_and_size_in_order() {
    let rig = local(ServerConfig::new(), ClientConfig::new());
    let mut flow = rig.flow(1, 0);
    for (len, count) in [(0, 1000), (100, 5000), (20 * KIB, 200), (5 * MIB, 2)] {
        flow.len = len;
        stream(&mut flow, &rig.queue, count);
        flow.channel.send_marker(b"barrier").unwrap();
        as_marker(next(&rig.queue));
    }
    rig.client.send(TaskMessage::control(SOURCE, TARGET, "done")).unwrap();
    flow.channel.finish().unwrap();
    rig.client.close(DEADLINE).unwrap();
    assert_eq!(rig.server.control_queue().try_recv().unwrap().payload(), b"done");
    assert_end(rig.queue.try_recv().unwrap());
    wait_until("the session is over", || rig.server.stats().sessions == 0 && rig.server.stats().connections == 0);
}

#[test]
fn it_is_bounded_paused_and_released() {
    let rig = local(fixed_window(SMALLEST), fixed_buffer(SMALLEST));
    let mut flows = [rig.flow(1, 500)];
    wait_until("the client is paused", || {
        flows[0].top_up();
        !rig.client.available(TARGET)
    });
    assert!(rig.server.stats().queued_bytes <= SMALLEST as u64);
    assert!(rig.client.stats().queued_bytes <= SMALLEST as u64);
    drain(&rig.queue, &flows);
    wait_until("the client is released", || rig.client.available(TARGET));
}

#[test]
fn it_takes_turns_with_a_remote_client() {
    let rig = local(fixed_window(8 * MIB), ClientConfig::new());
    let mut flows = [rig.flow(1, 8 * KIB), Flow::open(&rig.another_client(), TaskId(2), TARGET, 8 * KIB)];
    flows.iter_mut().for_each(|flow| flow.deposit(500));
    let mut tally = Tally::new(8 * KIB);
    while tally.total() < 500 {
        tally.check(&next_batch(&rig.queue));
    }
    assert!(flows.iter().all(|flow| tally.of(flow.source()) > 150), "{} were local", tally.of(TaskId(1)));
}

#[test]
fn it_hands_back_a_message_above_the_servers_limit() {
    let link = taskwire::LinkConfig::new().max_message_size(MIB);
    let rig = local(ServerConfig::new().link(link), ClientConfig::new());
    assert!(rig.client.try_send(numbered(SOURCE, TARGET, 0, MIB + 1)).unwrap_err().is_too_large());
    stream(&mut rig.flow(1, MIB), &rig.queue, 1);
}

#[test]
fn it_ends_with_its_server() {
    let rig = local(fixed_window(SMALLEST), ClientConfig::new());
    let mut flow = rig.flow(1, 1000);
    flow.deposit(4);
    flow.send(6);
    rig.server.close(DEADLINE).unwrap();
    let error = rig.client.close(DEADLINE).unwrap_err();
    assert_failed_with(error.error(), LostReason::ServerClosed);
    assert_eq!((error.not_sent(), error.unconfirmed()), (6, 0));
    let mut tally = Tally::new(1000);
    assert_lost(tally.take_batches(&rig.queue), LostReason::ServerClosed);
    assert_eq!(tally.total(), 4);

    let late = rig.server.local_client();
    assert_failed_with(late.send(numbered(SOURCE, TARGET, 0, 1)).unwrap_err().error(), LostReason::ServerClosed);
    let started = Instant::now();
    late.close(DEADLINE).unwrap();
    assert!(started.elapsed() < DEADLINE, "close waited for a client that never started");
}

#[test]
fn it_hands_over_large_bytes_without_a_copy_and_in_order() {
    let rig = local(ServerConfig::new(), ClientConfig::new());
    let mut channel = rig.channel();
    for len in [16 * KIB, 100 * KIB, MIB, 5 * MIB] {
        let large = numbered(SOURCE, TARGET, 0, len).into_payload();
        let mut arrived = Vec::new();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                channel.send(b"before").unwrap();
                channel.send_bytes(large.clone()).unwrap();
                channel.send(b"after").unwrap();
            });
            while arrived.len() < 3 {
                arrived.extend(next_batch(&rig.queue).iter().map(|it| (it.as_ptr(), it.to_vec())));
            }
        });
        assert!(arrived.iter().map(|it| &it.1[..]).eq([b"before", &large[..], b"after"]));
        assert_eq!(arrived[1].0, large.as_ptr(), "{len} bytes were copied");
    }
}

#[test]
fn a_stalled_task_bounds_its_large_bytes_and_lets_other_tasks_go_on() {
    const LEN: usize = 64 * KIB;
    let rig = local(fixed_window(4 * LEN), fixed_buffer(4 * LEN));
    let (mut stalled, mut sent) = (rig.channel(), 0);
    let mut top_up = || {
        loop {
            match stalled.try_send_bytes(numbered(SOURCE, TARGET, sent, LEN).into_payload()) {
                Ok(()) => sent += 1,
                Err(error) => return assert!(error.is_full(), "{error}"),
            }
            assert!(sent <= 8, "more than a window and a buffer were taken");
        }
    };
    wait_until("the server holds some", || {
        top_up();
        rig.task_stats().queued_bytes > 0
    });
    let other = rig.server.register_queue(TaskId(8)).unwrap();
    stream(&mut Flow::open(&rig.client, TaskId(2), TaskId(8), LEN), &other, 100);
    top_up();
    let refused = stalled.send_timeout(&[0; LEN], BRIEF).unwrap_err();
    assert!(matches!(refused.error(), taskwire::Error::TimedOut), "{refused}");
    Tally::new(LEN).take(&rig.queue, sent);
}
