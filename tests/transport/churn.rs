//! Channels that come and go faster than the server's limit lets them.

use crate::rig::*;
use crate::support::{DEADLINE, wait_until};
use std::ops::Range;
use std::thread;
use std::time::Duration;
use taskwire::{AsyncClient, ClientConfig, IConnection, LostReason, Outbound, ServerConfig, TaskId, TaskQueue};

const LIMIT: u32 = 8;
const LEN: usize = 100;

fn limited(client: ClientConfig) -> Rig {
    Rig::with(ServerConfig::new().max_channels(LIMIT as usize), client)
}

/// One channel after another, each with one message.
fn churn(client: &AsyncClient, target: TaskId, sources: Range<u32>) {
    for source in sources {
        let mut flow = Flow::open(client, TaskId(source), target, LEN);
        flow.send(1);
        flow.channel.finish().unwrap();
    }
}

#[track_caller]
fn take_channels(queue: &TaskQueue, count: u32) {
    let mut tally = Tally::new(LEN);
    tally.take_to_end(queue, count as usize);
    assert_eq!(tally.total(), u64::from(count));
}

fn churn_at_once(rig: &Rig, clients: &[AsyncClient]) {
    const EACH: u32 = 300;
    thread::scope(|scope| {
        for (n, client) in (0..).zip(clients) {
            scope.spawn(move || {
                churn(client, TARGET, n * EACH..(n + 1) * EACH);
                client.close(DEADLINE).unwrap();
            });
        }
        take_channels(&rig.queue, EACH * clients.len() as u32);
    });
}

#[test]
fn one_short_channel_after_another_loses_nothing() {
    let rig = limited(ClientConfig::new());
    churn_at_once(&rig, std::slice::from_ref(&rig.client));
}

#[test]
fn short_channels_of_several_clients_lose_nothing() {
    let rig = limited(ClientConfig::new());
    churn_at_once(&rig, &[(); 4].map(|()| rig.another_client()));
}

#[test]
fn short_channels_of_a_local_client_lose_nothing() {
    let rig = limited(ClientConfig::new());
    churn_at_once(&rig, &[rig.server.local_client()]);
}

#[test]
fn a_channel_does_not_wait_for_ever_for_places_that_another_task_keeps() {
    const OTHER: TaskId = TaskId(77);
    // Without a queue the finished channels stay on the client, and with one they stay on the server.
    for stalled in [TARGET, TaskId(78)] {
        let rig = limited(ClientConfig::new().queue_timeout(Duration::MAX));
        let _other = rig.server.register_queue(OTHER).unwrap();
        churn(&rig.client, stalled, 0..LIMIT);
        let mut channel = rig.client.channel(TaskId(100), OTHER).unwrap();
        let sent = channel.send_timeout(b"text", DEADLINE).map_err(|error| error.to_string());
        let error = sent.and_then(|()| channel.flush(DEADLINE).map_err(|error| error.to_string())).unwrap_err();
        assert!(error.contains(&LostReason::ChannelLimit.to_string()), "{error}");
    }
}

#[test]
fn a_new_channel_has_room_for_a_marker_even_at_the_limit() {
    let rig = limited(ClientConfig::new());
    // With no queue, they stay on the client.
    churn(&rig.client, TaskId(78), 0..LIMIT);
    wait_until("the limit is known", || rig.client.stats().sessions == 1);
    let mut channel = rig.client.channel(TaskId(100), TaskId(78)).unwrap();
    assert!(channel.try_send(b"text").is_err());
    channel.try_send_marker(b"first").unwrap();
}

#[test]
fn a_stalled_consumer_holds_short_channels_back_and_later_gets_them_all() {
    let rig = limited(ClientConfig::new());
    churn(&rig.client, TARGET, 0..LIMIT);
    rig.client.flush(DEADLINE).unwrap();
    churn(&rig.client, TARGET, LIMIT..LIMIT + 1);
    // Longer than the server's grace before a refusal.
    let error = rig.client.flush(Duration::from_millis(1500)).unwrap_err();
    assert!(error.is_timeout(), "{error}");
    thread::scope(|scope| {
        scope.spawn(|| churn(&rig.client, TARGET, LIMIT + 1..20 * LIMIT));
        take_channels(&rig.queue, 20 * LIMIT);
    });
    rig.client.close(DEADLINE).unwrap();
}

#[test]
fn a_new_channel_waits_behind_ended_ones_for_longer_than_the_queue_timeout() {
    const QUEUE_TIMEOUT: Duration = Duration::from_millis(500);
    let rig = limited(ClientConfig::new().queue_timeout(QUEUE_TIMEOUT));
    let earlier = rig.another_client();
    churn(&earlier, TARGET, 0..LIMIT);
    earlier.flush(DEADLINE).unwrap();

    let mut late = rig.flow(LIMIT, LEN);
    late.send(1);
    let error = late.channel.flush(3 * QUEUE_TIMEOUT).unwrap_err();
    assert!(error.is_timeout(), "{error}");
    assert!(channel_stats(&rig.server, late.source()).is_none());
    assert_eq!(channel_stats(&rig.client, late.source()).unwrap().credit, 0);

    late.channel.finish().unwrap();
    take_channels(&rig.queue, LIMIT + 1);
    rig.client.close(DEADLINE).unwrap();
}

#[test]
fn a_client_at_the_limit_buffers_nothing_for_a_new_channel_until_a_finished_one_is_confirmed() {
    let (rig, task) = (limited(ClientConfig::new()), TaskId(8));
    wait_until("the client knows the limit", || rig.client.stats().round_trip.is_some());
    // The task has no queue yet, so none of these can be confirmed.
    churn(&rig.client, task, 0..LIMIT);
    let mut late = Flow::open(&rig.client, TaskId(LIMIT), task, LEN);
    let error = late.channel.try_send(b"early").unwrap_err();
    assert!(error.is_full(), "{error}");

    let queue = rig.server.register_queue(task).unwrap();
    thread::scope(|scope| {
        scope.spawn(move || {
            let message = numbered(late.source(), task, 0, LEN);
            block_on(late.channel.send_async(message.payload())).unwrap();
            late.channel.finish().unwrap();
        });
        take_channels(&queue, LIMIT + 1);
    });
    rig.client.close(DEADLINE).unwrap();
}

#[test]
fn a_channel_is_refused_while_open_ones_fill_the_limit() {
    let rig = limited(ClientConfig::new());
    let mut open: Vec<_> = (0..LIMIT).map(|source| rig.flow(source, LEN)).collect();
    open.iter_mut().for_each(|flow| flow.deposit(1));

    let other = rig.another_client();
    let mut channel = other.channel(TaskId(LIMIT), TARGET).unwrap();
    // The refusal may come before the send or after it.
    let error = match channel.send(b"one too many") {
        Ok(()) => channel.flush(DEADLINE).unwrap_err().error().clone(),
        Err(error) => error.error().clone(),
    };
    assert_failed_with(&error, LostReason::ChannelLimit);
    drain(&rig.queue, &open);
}
