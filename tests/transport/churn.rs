//! Channels that come and go faster than the server's limit lets them.

use crate::rig::*;
use crate::support::{DEADLINE, wait_until};
use std::ops::Range;
use std::thread;
use std::time::Duration;
use taskwire::{AsyncClient, ClientConfig, IConnection, Outbound, ServerConfig, TaskId, TaskQueue};

const LIMIT: u32 = 8;
/// How many finished channels one task may have.
const SHARE: u32 = 3 * LIMIT / 8;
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
fn short_channels_pass_those_of_a_task_that_is_stalled_or_has_no_queue() {
    const OTHER: TaskId = TaskId(77);
    for stalled in [TARGET, TaskId(78)] {
        let rig = limited(ClientConfig::new().queue_timeout(Duration::MAX));
        let other = rig.server.register_queue(OTHER).unwrap();
        churn(&rig.client, stalled, 0..LIMIT / 2);
        thread::scope(|scope| {
            scope.spawn(|| churn(&rig.client, OTHER, 0..20 * LIMIT));
            take_channels(&other, 20 * LIMIT);
        });
    }
}

#[test]
fn a_new_channel_waits_behind_ended_ones_for_longer_than_the_queue_timeout() {
    const QUEUE_TIMEOUT: Duration = Duration::from_millis(500);
    let rig = limited(ClientConfig::new().queue_timeout(QUEUE_TIMEOUT));
    let earlier = rig.another_client();
    churn(&earlier, TARGET, 0..SHARE);
    earlier.flush(DEADLINE).unwrap();

    let mut late = rig.flow(LIMIT, LEN);
    late.send(1);
    let error = late.channel.flush(3 * QUEUE_TIMEOUT).unwrap_err();
    assert!(error.is_timeout(), "{error}");
    assert!(channel_stats(&rig.server, late.source()).is_none());
    assert_eq!(channel_stats(&rig.client, late.source()).unwrap().credit, 0);

    late.channel.finish().unwrap();
    take_channels(&rig.queue, SHARE + 1);
    rig.client.close(DEADLINE).unwrap();
}

#[test]
fn a_crowded_client_takes_no_message_or_marker_for_a_new_channel_until_it_has_a_place() {
    let (rig, task) = (limited(ClientConfig::new()), TaskId(8));
    wait_until("the client knows the limit", || rig.client.stats().round_trip.is_some());
    // The task has no queue yet, so none of these can be confirmed. Each counts twice for its own task.
    churn(&rig.client, task, 0..LIMIT / 2);
    wait_until("the task has its share", || rig.server.stats().channels.len() >= SHARE as usize);
    let mut late = Flow::open(&rig.client, TaskId(LIMIT), task, LEN);
    assert!(late.channel.try_send(b"early").unwrap_err().is_full());
    assert!(late.channel.try_send_marker(b"early").unwrap_err().is_full());
    assert!(late.channel.try_send_urgent(b"early").unwrap_err().is_full());

    let queue = rig.server.register_queue(task).unwrap();
    thread::scope(|scope| {
        scope.spawn(move || {
            let message = numbered(late.source(), task, 0, LEN);
            block_on(late.channel.send_async(message.payload())).unwrap();
            late.channel.finish().unwrap();
        });
        take_channels(&queue, LIMIT / 2 + 1);
    });
    rig.client.close(DEADLINE).unwrap();
}
