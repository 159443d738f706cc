//! Aborting, taking a loss, and waiting for an end.

use crate::rig::*;
use crate::support::{DEADLINE, MIB, next, wait_until};
use taskwire::{Delivery, Error, IConnection, LostReason, Outbound, TaskId, TaskMessage};

#[test]
fn an_aborted_channel_delivers_a_prefix_and_then_lost_and_its_client_closes_cleanly() {
    for (len, is_local) in [(100, false), (100, true), (MIB, false)] {
        let rig = Rig::cramped();
        let client = if is_local { rig.server.local_client() } else { rig.client.clone() };
        let mut flows = [Flow::open(&client, SOURCE, TARGET, len)];
        stall(&rig.server, &mut flows);
        let [Flow { channel, sent, .. }] = flows;
        channel.abort();
        client.flush(DEADLINE).unwrap();
        assert_eq!(client.stats().queued_bytes + client.stats().borrowed_bytes, 0);
        let mut tally = Tally::new(len);
        assert_lost(tally.take_batches(&rig.queue), LostReason::Aborted);
        assert!((1..=sent).contains(&tally.total()));

        client.send(TaskMessage::new(SOURCE, TARGET, "the pair is free again")).unwrap();
        client.close(DEADLINE).unwrap();
        rig.context.shutdown(DEADLINE).unwrap();
    }
}

#[test]
fn an_abort_releases_a_flush_that_waits_for_the_channel() {
    let rig = Rig::new();
    let mut channel = rig.client.channel(SOURCE, TaskId(999)).unwrap();
    channel.send(b"for a task with no queue").unwrap();
    let mut flush = Box::pin(rig.client.flush_async());
    assert!(flush.as_mut().poll(&mut std::task::Context::from_waker(std::task::Waker::noop())).is_pending());
    channel.abort();
    block_on(flush).unwrap();
}

/// Channels that have lost messages, since their consumers went away.
fn refused(rig: &Rig, count: u32) -> Vec<Flow> {
    let (mut flows, queues) = rig.stalled_tasks(count, 100);
    back_up(&rig.client, &mut flows);
    drop(queues);
    for flow in &flows {
        assert_failed_with(&flow.channel.wait_closed(DEADLINE).unwrap_err(), LostReason::QueueDropped);
    }
    flows
}

#[test]
fn an_abort_takes_back_only_its_own_channels_loss() {
    let rig = Rig::cramped();
    let mut flows = refused(&rig, 2);
    let (both, kept) = (rig.client.flush(DEADLINE).unwrap_err(), flows[0].channel.flush(DEADLINE).unwrap_err());
    assert!(both.not_sent() > kept.not_sent());
    flows.pop().unwrap().channel.abort();
    let left = rig.client.flush(DEADLINE).unwrap_err();
    assert_eq!((left.not_sent(), left.task()), (kept.not_sent(), Some(flows[0].channel.target())));
    flows.pop().unwrap().channel.abort();
    rig.client.close(DEADLINE).unwrap();
}

#[test]
fn a_loss_is_reported_until_it_is_taken() {
    let rig = Rig::cramped();
    assert!(rig.client.take_loss().is_none());
    let mut flows = refused(&rig, 2);
    flows.pop();
    let [_, reported] = [(); 2].map(|()| rig.client.flush(DEADLINE).unwrap_err());
    let taken = rig.client.take_loss().unwrap();
    assert_failed_with(taken.error(), LostReason::QueueDropped);
    assert_eq!((taken.not_sent(), taken.unconfirmed()), (reported.not_sent(), reported.unconfirmed()));
    rig.client.flush(DEADLINE).unwrap();
    assert!(flows[0].channel.flush(DEADLINE).is_err());
    drop(flows);
    rig.client.close(DEADLINE).unwrap();
}

#[test]
fn an_aborted_client_fails_those_who_wait_and_reports_nothing_later() {
    let rig = Rig::cramped();
    let client = rig.context.connect(rig.server.local_addr()).unwrap();
    client.send(TaskMessage::new(SOURCE, TARGET, "held")).unwrap();
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| client.send(TaskMessage::new(SOURCE, TaskId(999), "for a task with no queue")));
        wait_until("it waits", || client.stats().messages == 2);
        client.abort();
        assert_failed_with(waiting.join().unwrap().unwrap_err().error(), LostReason::Aborted);
    });
    assert!(client.is_closed() && client.lost_reason() == Some(LostReason::Aborted));
    assert!(matches!(next(&rig.queue), Delivery::Batch(_)));
    assert_lost(next(&rig.queue), LostReason::Aborted);
    client.flush(DEADLINE).unwrap();
    rig.context.shutdown(DEADLINE).unwrap();
}

#[test]
fn an_idle_sender_can_wait_for_the_end_of_its_channel_or_its_session() {
    let rig = Rig::new();
    let mut flow = rig.flow(1, 10);
    flow.deposit(1);
    assert!(matches!(flow.channel.wait_closed(BRIEF), Err(Error::TimedOut)));
    assert!(matches!(rig.client.wait_closed(BRIEF), Err(Error::TimedOut)));
    assert_eq!((flow.channel.lost_reason(), rig.client.lost_reason()), (None, None));
    let (channel, client) = (flow.channel.wait_closed_async(), rig.client.wait_closed_async());
    std::thread::scope(|scope| {
        scope.spawn(|| assert_failed_with(&block_on(channel).unwrap_err(), LostReason::ServerClosed));
        scope.spawn(|| assert_failed_with(&block_on(client).unwrap_err(), LostReason::ServerClosed));
        rig.server.close(DEADLINE).unwrap();
    });
}

#[test]
fn only_a_clean_end_is_ok() {
    let rig = Rig::new();
    let [finished, dropped, aborted] = [1, 2, 3].map(|source| rig.flow(source, 10).channel);
    let ends = [&finished, &dropped, &aborted].map(|channel| channel.wait_closed_async());
    finished.finish().unwrap();
    drop(dropped);
    aborted.abort();
    let [finished, dropped, aborted] = ends.map(block_on);
    finished.unwrap();
    assert_failed_with(&dropped.unwrap_err(), LostReason::Abandoned);
    assert_failed_with(&aborted.unwrap_err(), LostReason::Aborted);
    let end = rig.client.wait_closed_async();
    rig.client.close(DEADLINE).unwrap();
    block_on(end).unwrap();
}
