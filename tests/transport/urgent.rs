//! Urgent markers pass what is queued, and show it.

use crate::rig::*;
use crate::support::proxy::{Direction, Faults, Proxy};
use crate::support::{DEADLINE, KIB, MIB, next, payload, serve, wait_until};
use std::ops::Range;
use taskwire::{
    Bytes, ClientConfig, Delivery, IConnection, LostReason, Marker, Overtaken, ServerConfig, TaskId, TaskQueue, Urgent,
};

#[track_caller]
fn next_urgent(queue: &TaskQueue) -> Urgent {
    match next(queue) {
        Delivery::Urgent(urgent) => urgent,
        other => panic!("expected an urgent marker, got {other:?}"),
    }
}

/// The two views together are exactly these messages of the flow.
#[track_caller]
fn assert_views(flow: &Flow, urgent: &Urgent, unsent: &Overtaken, expected: Range<u64>) {
    let expected = expected.map(|sequence| payload(flow.source().0, sequence, flow.len));
    assert!(urgent.overtaken().iter().chain(unsent.iter()).eq(expected), "{urgent:?} and {unsent:?}");
}

#[test]
fn it_passes_full_buffers_on_both_sides_and_what_it_passed_still_arrives() {
    for (len, is_local) in [(100, false), (100, true), (20 * KIB, false), (MIB, false)] {
        let rig = Rig::with(fixed_window(2 * MIB), ClientConfig::new());
        let client = if is_local { rig.server.local_client() } else { rig.client.clone() };
        let mut flows = [Flow::open(&client, SOURCE, TARGET, len)];
        stall(&rig.server, &mut flows);
        back_up(&client, &mut flows);
        let ([flow], mut tally) = (&mut flows, Tally::new(len));
        let unsent = flow.channel.send_urgent(b"barrier").unwrap();
        wait_until("the marker has come", || match rig.queue.try_recv() {
            Ok(Delivery::Urgent(urgent)) => {
                assert_eq!(urgent.payload(), b"barrier");
                assert!(!unsent.is_empty());
                assert_views(flow, &urgent, &unsent, tally.total()..flow.sent);
                true
            }
            Ok(Delivery::Batch(batch)) => {
                tally.check(&batch);
                false
            }
            _ => false,
        });
        tally.take(&rig.queue, flow.sent);
    }
}

#[test]
fn it_comes_before_other_channels_data_and_a_flush_waits_for_it() {
    let rig = Rig::new();
    let mut flows: Vec<_> = (0..4).map(|source| rig.flow(source, 100)).collect();
    flows.iter_mut().for_each(|flow| flow.deposit(3));
    let unsent = flows[3].channel.send_urgent(&[]).unwrap();
    flows[3].channel.flush(DEADLINE).unwrap();
    let Ok(Delivery::Urgent(urgent)) = rig.queue.try_recv() else { panic!("expected the marker first") };
    assert_views(&flows[3], &urgent, &unsent, 0..3);
    drain(&rig.queue, &flows);
}

#[test]
fn several_pass_a_held_marker_each_with_what_was_sent_before_it_and_the_end_comes_last() {
    let rig = Rig::new();
    let mut flow = rig.flow(1, 10);
    flow.channel.send_marker(b"held").unwrap();
    let held = as_marker(next(&rig.queue));
    let views = [1, 2, 3].map(|count| {
        flow.deposit(count);
        (flow.channel.send_urgent(&[count as u8]).unwrap(), flow.sent)
    });
    flow.deposit(4);
    for (count, (unsent, sent)) in (1..).zip(&views) {
        let urgent = next_urgent(&rig.queue);
        assert_eq!(urgent.payload(), [count]);
        assert_views(&flow, &urgent, unsent, 0..*sent);
    }
    flow.channel.finish().unwrap();
    drop(held);
    let mut tally = Tally::new(10);
    tally.take_to_end(&rig.queue, 1);
    assert_eq!(tally.total(), 10);
}

#[test]
fn a_view_shows_where_markers_lie_and_can_be_cut_there() {
    let rig = Rig::new();
    let mut flow = rig.flow(1, 10);
    for (count, marker) in [(0, b"a"), (3, b"b"), (0, b"c"), (2, b"d")] {
        flow.send(count);
        flow.channel.send_marker(marker).unwrap();
    }
    flow.deposit(1);
    flow.channel.send_urgent(&[]).unwrap();
    flow.channel.flush(DEADLINE).unwrap();
    let whole = next_urgent(&rig.queue).overtaken().clone();
    let markers = [(0, &b"a"[..]), (3, b"b"), (3, b"c"), (5, b"d")];
    for len in 0..8 {
        let mut view = whole.clone();
        view.truncate(len);
        assert_eq!((view.len(), view.iter().len()), (len.min(6), len.min(6)));
        assert!(view.iter().eq(whole.iter().take(len)));
        assert!(view.markers().eq(markers.into_iter().filter(|(at, _)| *at <= len)), "cut at {len}");
    }
}

#[test]
fn views_share_the_payloads() {
    let rig = Rig::cramped();
    let (mut channel, large) = (rig.channel(), Bytes::from(vec![7; 20 * KIB]));
    channel.send(b"queued").unwrap();
    channel.flush(DEADLINE).unwrap();
    // Its task has no queue, so the message stays with the sender.
    let mut other = rig.another_client().channel(TaskId(2), TaskId(999)).unwrap();
    other.send_bytes(large.clone()).unwrap();
    assert_eq!(other.send_urgent(&[]).unwrap().iter().next().unwrap().as_ptr(), large.as_ptr());

    channel.send_urgent(&[]).unwrap();
    channel.flush(DEADLINE).unwrap();
    let (urgent, batch) = (next_urgent(&rig.queue), next_batch(&rig.queue));
    assert_eq!(urgent.overtaken().iter().next().unwrap().as_ptr(), batch.iter().next().unwrap().as_ptr());
}

#[test]
fn a_message_in_fragments_belongs_to_the_sender_also_across_a_cut() {
    let (context, server) = serve(ServerConfig::new());
    let (queue, proxy) = (server.register_queue(TARGET).unwrap(), Proxy::to(server.local_addr()));
    let client = context.connect_async(proxy.address()).unwrap();
    let mut flow = Flow::open(&client, SOURCE, TARGET, 40 * MIB);
    proxy.set_faults(Direction::ToServer, Faults { cut_at: Some(MIB as u64), ..Faults::default() });
    flow.channel.send_progress(0).unwrap();
    assert!(matches!(next(&queue), Delivery::Progress(_)));
    proxy.set_target(None);
    flow.send(1);
    wait_until("the cut", || client.stats().connections == 0);
    let unsent = flow.channel.send_urgent(&[]).unwrap();
    proxy.set_target(Some(server.local_addr()));
    assert_eq!(unsent.len(), 1);
    assert_views(&flow, &next_urgent(&queue), &unsent, 0..1);
    drain(&queue, &[flow]);
}

#[test]
fn it_waits_for_an_earlier_channel_of_its_pair() {
    let rig = Rig::new();
    let mut first = rig.flow(1, 10);
    first.send(2);
    first.channel.finish().unwrap();
    let mut second = rig.channel();
    second.send_urgent(&[]).unwrap();
    second.flush(DEADLINE).unwrap();
    Tally::new(10).take_to_end(&rig.queue, 1);
    next_urgent(&rig.queue);
}

#[test]
fn those_that_nobody_takes_hold_up_only_the_next_one() {
    let rig = Rig::new();
    let mut flow = rig.flow(1, 10);
    flow.deposit(1);
    let accepted = (0..1000).take_while(|_| flow.channel.try_send_urgent(&[]).is_ok()).count();
    assert_eq!(accepted, 128);
    flow.deposit(1);
    std::thread::scope(|scope| {
        scope.spawn(|| (0..accepted).for_each(|_| _ = next_urgent(&rig.queue)));
        block_on(flow.channel.send_urgent_async(&[])).unwrap();
    });
    flow.channel.flush(DEADLINE).unwrap();
    next_urgent(&rig.queue);
    drain(&rig.queue, &[flow]);
}

#[test]
fn a_flood_of_them_leaves_turns_for_data() {
    let rig = Rig::new();
    let (mut flood, mut flow) = (rig.server.local_client().channel(TaskId(9), TARGET).unwrap(), rig.flow(1, 10));
    flow.deposit(1);
    flood.send_urgent(&[]).unwrap();
    let mut deliveries = (0..5000).map(|_| {
        flood.send_urgent(&[]).unwrap();
        flood.flush(DEADLINE).unwrap();
        next(&rig.queue)
    });
    assert!(deliveries.any(|delivery| matches!(delivery, Delivery::Batch(_))));
}

#[test]
fn it_is_taken_before_the_server_is_known_and_says_why_it_cannot_go() {
    let (context, server) = serve(ServerConfig::new());
    let (queue, proxy) = (server.register_queue(TARGET).unwrap(), Proxy::without_target());
    let client = context.connect_async(proxy.address()).unwrap();
    let mut channel = client.channel(SOURCE, TARGET).unwrap();
    assert!(channel.send_urgent(&[0; Marker::MAX_SIZE + 1]).unwrap_err().is_too_large());
    channel.try_send_urgent(&[0; Marker::MAX_SIZE]).unwrap();
    proxy.set_target(Some(server.local_addr()));
    assert_eq!(next_urgent(&queue).payload().len(), Marker::MAX_SIZE);
    drop(queue);
    wait_until("the refusal", || client.stats().channels.is_empty());
    assert_failed_with(channel.send_urgent(&[]).unwrap_err().error(), LostReason::QueueDropped);
}

#[test]
fn one_that_is_lost_fails_the_flush() {
    let (context, server) = serve(ServerConfig::new());
    let client = context.connect_async(server.local_addr()).unwrap();
    let mut channel = client.channel(SOURCE, TARGET).unwrap();
    channel.send_urgent(&[]).unwrap();
    wait_until("the server knows the channel", || !server.stats().channels.is_empty());
    server.close(DEADLINE).unwrap();
    // Once as it happens, and once when it has.
    for _ in 0..2 {
        assert_failed_with(channel.flush(DEADLINE).unwrap_err().error(), LostReason::ServerClosed);
    }
    assert!(client.close(DEADLINE).is_err());
}
