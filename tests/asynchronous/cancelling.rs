//! What a dropped future leaves behind.

use crate::executor::{Executor, count_to_end, impatiently};
use crate::rig::*;
use crate::support::proxy::Proxy;
use crate::support::{KIB, MIB, loopback, payload, serve, take_payloads, wait_until};
use futures::FutureExt;
use futures::future::join_all;
use std::pin::pin;
use std::time::Duration;
use taskwire::{
    AsyncClient, Bytes, Channel, ChannelStats, Context, Delivery, IConnection, Outbound, ServerConfig, TaskId,
    TaskMessage, TaskQueue,
};

on_both_executors! {
    random_cancellations_lose_no_message_and_no_credit,
    a_cancelled_large_send_gives_its_reservation_back,
    a_cancelled_send_stops_counting_as_blocked_on_both_ends,
    a_cancelled_send_does_not_take_anothers_request_with_it,
    a_retried_send_gives_its_reservation_back_when_its_sender_moves_on,
    a_confirmed_send_that_is_cancelled_after_queueing_arrives_once,
    a_cancelled_close_goes_on_delivering,
    a_cancelled_close_can_be_given_up_and_counted,
}

const LENS: [usize; 6] = [8, 100, 900, 3 * KIB, 20 * KIB, 150 * KIB];

/// What a source's sends have returned `Ok` for, or what has arrived from it.
#[derive(Debug, Default, PartialEq)]
struct Account {
    lens: Vec<usize>,
    markers_at: Vec<usize>,
}

impl Account {
    fn next_payload(&self, source: TaskId, len: usize) -> Bytes {
        payload(source.0, self.lens.len() as u64, len).into()
    }
}

/// Returns its account, how often it cancelled, and the channel if it leased one.
async fn produce(client: AsyncClient, source: TaskId, seed: u64) -> (Account, u64, Option<Channel>) {
    let (mut account, mut cancelled, dice) = (Account::default(), 0, &mut fastrand::Rng::with_seed(seed));
    let mut channel = source.0.is_multiple_of(2).then(|| client.channel(source, source).unwrap());
    while account.lens.len() < 60 {
        let len = dice.choice(LENS).unwrap();
        let bytes = account.next_payload(source, len);
        let sent = match (&mut channel, dice.u8(..8)) {
            (None, 0) => {
                impatiently(dice, client.flush_async()).await.transpose().unwrap();
                continue;
            }
            (None, _) => {
                impatiently(dice, client.send_async(TaskMessage::new(source, source, bytes))).await.map(Result::unwrap)
            }
            (Some(channel), 0) => {
                impatiently(dice, channel.flush_async()).await.transpose().unwrap();
                continue;
            }
            (Some(channel), 1 | 2) => {
                let sent = impatiently(dice, channel.send_marker_async(&[0; 6 * KIB])).await.transpose().unwrap();
                account.markers_at.extend(sent.map(|()| account.lens.len()));
                continue;
            }
            (Some(channel), 3 | 4) => impatiently(dice, channel.send_bytes_async(bytes)).await.map(Result::unwrap),
            (Some(channel), _) => impatiently(dice, channel.send_async(&bytes)).await.map(Result::unwrap),
        };
        account.lens.extend(sent.map(|()| len));
        cancelled += u64::from(sent.is_none());
    }
    (account, cancelled, channel)
}

/// Returns its account when the channel ends.
async fn consume(queue: TaskQueue, seed: u64) -> Account {
    let (mut account, dice) = (Account::default(), &mut fastrand::Rng::with_seed(seed));
    loop {
        match impatiently(dice, queue.recv_async()).await.transpose().unwrap() {
            None => {}
            Some(Delivery::Batch(batch)) => {
                for arrived in &batch {
                    assert!(arrived == account.next_payload(batch.source(), arrived.len()), "a wrong message");
                    account.lens.push(arrived.len());
                }
            }
            Some(Delivery::Marker(_)) => account.markers_at.push(account.lens.len()),
            Some(end) => {
                assert_end(end);
                return account;
            }
        }
    }
}

async fn random_cancellations_lose_no_message_and_no_credit(executor: Executor) {
    for seed in 0..6 {
        println!("seed {seed}");
        let (rig, mut dice) = (Rig::cramped(), fastrand::Rng::with_seed(seed));
        let tasks = [0, 1, 2, 3].map(TaskId);
        let queues = tasks.map(|task| rig.server.register_queue(task).unwrap());
        let consumers = queues.clone().map(|queue| executor.spawn(consume(queue, dice.u64(..))));
        let producers = tasks.map(|task| executor.spawn(produce(rig.client.clone(), task, dice.u64(..))));
        let mut produced = join_all(producers).await;
        assert!(produced.iter().any(|(_, cancelled, _)| *cancelled > 0));

        // The channels are still open, so what has come back was not merely freed by their end.
        rig.client.flush_async().await.unwrap();
        wait_until("both ends agree that all credit is back", || {
            let (ours, theirs) = (rig.client.stats(), rig.server.stats());
            let agree = |ours: &ChannelStats| {
                let theirs = theirs.channels.iter().find(|theirs| theirs.tag == ours.tag).unwrap();
                // The server returns credit in steps of a quarter of the window.
                ours.credit == theirs.credit
                    && ours.credit > SMALLEST as u64 * 3 / 4
                    && (ours.stalled + theirs.stalled).is_zero()
            };
            ours.channels.iter().all(agree) && theirs.queued_bytes + theirs.borrowed_bytes + ours.borrowed_bytes == 0
        });
        produced.iter_mut().filter_map(|(.., channel)| channel.take()).for_each(|channel| channel.finish().unwrap());
        while impatiently(&mut dice, rig.client.close_async()).await.transpose().unwrap().is_none() {}
        for ((sent, ..), arrived) in produced.iter().zip(join_all(consumers).await) {
            assert_eq!(*sent, arrived);
        }
    }
}

/// Polls `send` once, and drops it when `is_time` holds.
fn cancel_when(rig: &Rig, send: impl Future, is_time: impl FnMut() -> bool) {
    let mut send = pin!(send);
    // A reactor that is running could get the room before the poll has returned.
    while_io_is_frozen(&rig.context, || assert!(send.as_mut().now_or_never().is_none()));
    wait_until("it is time to cancel", is_time);
}

/// Long enough to need a reservation in a cramped rig, and short enough not to wait for the server's size limit.
const LARGE: usize = 50 * KIB;

async fn a_cancelled_large_send_gives_its_reservation_back(_: Executor) {
    let rig = Rig::cramped();
    let (mut channel, large) = (rig.channel(), vec![0; LARGE]);
    let reserved = || rig.server.stats().borrowed_bytes;
    cancel_when(&rig, channel.send_async(&large), || reserved() > 0);
    wait_until("the channel's reservation is back", || reserved() == 0);
    cancel_when(&rig, rig.client.send_async(TaskMessage::new(TaskId(2), TARGET, large)), || reserved() > 0);
    wait_until("the client's reservation is back", || reserved() == 0);
    assert_eq!(rig.client.stats().messages, 0);
}

async fn a_cancelled_send_stops_counting_as_blocked_on_both_ends(_: Executor) {
    let rig = Rig::cramped();
    let mut channel = rig.channel();
    channel.send_marker_async(b"barrier").await.unwrap();
    let _held = as_marker(rig.queue.recv_async().await.unwrap());
    // Or the first grant could wake the send at once, and it counts as blocked again only when it is polled.
    channel.flush_async().await.unwrap();
    let ends = || [&rig.client as &dyn IConnection, &rig.server].map(|end| channel_stats(end, SOURCE).unwrap());
    cancel_when(&rig, channel.send_async(&[0; LARGE]), || ends().iter().all(|end| !end.stalled.is_zero()));
    wait_until("neither end is stalled", || ends().iter().all(|end| end.stalled.is_zero()));
    let blocked = ends().map(|end| end.blocked);
    assert!(!blocked.contains(&Duration::ZERO));
    assert_eq!(ends().map(|end| end.blocked), blocked);
}

async fn a_cancelled_send_does_not_take_anothers_request_with_it(executor: Executor) {
    let Rig { server, client, queue, .. } = Rig::cramped();
    drop(queue);
    let (other, message) = (client.clone(), numbered(SOURCE, TARGET, 0, LARGE));
    // Without a queue nothing is granted, so nothing else wakes the first sender.
    let patient = executor.spawn_waiting(async move { other.send_async(numbered(SOURCE, TARGET, 0, LARGE)).await });
    assert!(client.send_async(message).now_or_never().is_none());
    let queue = server.register_queue(TARGET).unwrap();
    patient.await.unwrap();
    client.close_async().await.unwrap();
    assert_eq!(count_to_end(queue, LARGE).await, 1);
}

#[test]
fn a_large_send_that_is_cancelled_at_every_try_still_goes() {
    // Turned by hand, the reactor never runs while a try is waiting.
    let (context, mut reactor) = Context::manual().unwrap();
    let server = context.bind_with(loopback(), fixed_window(SMALLEST)).unwrap();
    let (queue, client) =
        (server.register_queue(TARGET).unwrap(), server.local_client_with(fixed_buffer(SMALLEST)).unwrap());
    let (mut channel, large) = (client.channel(SOURCE, TARGET).unwrap(), vec![7; MIB]);
    wait_until("a try succeeds", || {
        reactor.turn(Some(Duration::ZERO)).unwrap();
        channel.send_async(&large).now_or_never().transpose().unwrap().is_some()
    });
    reactor.block_on(channel.flush_async()).unwrap().unwrap();
    assert!(take_payloads(&queue, 1) == [large]);
}

async fn a_retried_send_gives_its_reservation_back_when_its_sender_moves_on(_: Executor) {
    let rig = Rig::cramped();
    let (mut channel, reserved) = (rig.channel(), || rig.server.stats().borrowed_bytes);
    channel.send_async(b"opens a buffer").await.unwrap();
    // With this still queued at the server, there is no reservation between the tries.
    channel.flush_async().await.unwrap();
    let is_asked_for = || !channel_stats(&rig.server, SOURCE).unwrap().stalled.is_zero();
    cancel_when(&rig, channel.send_async(&[0; LARGE]), is_asked_for);
    wait_until("the request is withdrawn", || !is_asked_for());
    cancel_when(&rig, channel.send_async(&[0; LARGE]), is_asked_for);
    take_payloads(&rig.queue, 1);
    wait_until("there is room for the next try", || reserved() > 0);
    channel.send_async(b"fits in that buffer").await.unwrap();
    channel.flush_async().await.unwrap();
    take_payloads(&rig.queue, 1);
    assert_eq!((reserved(), channel_stats(&rig.client, SOURCE).unwrap().stalled), (0, Duration::ZERO));
}

async fn a_confirmed_send_that_is_cancelled_after_queueing_arrives_once(_: Executor) {
    let (context, server) = serve(ServerConfig::new());
    let (queue, proxy) = (server.register_queue(TARGET).unwrap(), Proxy::without_target());
    let client = context.connect(proxy.address()).unwrap();
    assert!(client.send_async(numbered(SOURCE, TARGET, 0, 10)).now_or_never().is_none());
    proxy.set_target(Some(server.local_addr()));
    client.close_async().await.unwrap();
    assert_eq!(count_to_end(queue, 10).await, 1);
}

/// A client with 20 messages, of which the server can hold 4, and whose close has been cancelled.
fn half_closed() -> Rig {
    let rig = Rig::with(fixed_window(SMALLEST), Default::default());
    rig.client.send_batch((0..20).map(|sequence| numbered(SOURCE, TARGET, sequence, 1000)).collect()).unwrap();
    drop(rig.client.close_async());
    assert!(!rig.client.is_closed(), "a future that is never polled does nothing");
    assert!(rig.client.close_async().now_or_never().is_none() && rig.client.is_closed());
    rig
}

async fn a_cancelled_close_goes_on_delivering(_: Executor) {
    let rig = half_closed();
    assert_eq!(count_to_end(rig.queue.clone(), 1000).await, 20);
    rig.client.close_async().await.unwrap();
}

async fn a_cancelled_close_can_be_given_up_and_counted(_: Executor) {
    let rig = half_closed();
    wait_until("the window is full", || rig.server.stats().messages == 4);
    assert_eq!(rig.client.close(Duration::ZERO).unwrap_err().not_sent(), 16);
    assert_eq!(rig.client.close_async().await.unwrap_err().not_sent(), 16);
}
