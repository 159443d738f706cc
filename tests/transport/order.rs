//! The order between channels that one client opens for the same pair of tasks.

use crate::rig::*;
use crate::support::{DEADLINE, KIB, MIB, next};
use Seen::{Data, End, Lost};
use taskwire::{
    AsyncClient, Channel, ClientConfig, Delivery, IConnection, Outbound, RecvError, TaskMessage, TaskQueue,
};

/// Enough for several deliveries, between which a fair merge would put another channel's.
const BACKLOG: usize = 600;

#[derive(Debug, PartialEq)]
enum Seen {
    /// So many messages in a row, of this generation.
    Data(u8, usize),
    End,
    Lost,
}

fn roomy() -> Rig {
    Rig::with(fixed_window(MIB), ClientConfig::new())
}

fn lease(client: &AsyncClient, generation: u8, count: usize) -> Channel {
    let mut channel = client.channel(SOURCE, TARGET).unwrap();
    (0..count).for_each(|_| channel.send_timeout(&[generation; KIB], DEADLINE).unwrap());
    channel
}

/// What comes until this many channels have ended.
fn take(queue: &TaskQueue, channels: usize) -> Vec<Seen> {
    let mut seen = Vec::new();
    while seen.iter().filter(|it| matches!(it, End | Lost)).count() < channels {
        match next(queue) {
            Delivery::Batch(batch) => batch.iter().for_each(|payload| match seen.last_mut() {
                Some(Data(generation, count)) if *generation == payload[0] => *count += 1,
                _ => seen.push(Data(payload[0], 1)),
            }),
            Delivery::End(_) => seen.push(End),
            Delivery::Lost(_) => seen.push(Lost),
            other => panic!("unexpected {other:?}"),
        }
    }
    seen
}

fn assert_generations_keep_their_order(client: &AsyncClient, queue: &TaskQueue, generations: u8) {
    (0..generations).for_each(|generation| lease(client, generation, BACKLOG).finish().unwrap());
    client.flush(DEADLINE).unwrap();
    let expected: Vec<_> = (0..generations).flat_map(|generation| [Data(generation, BACKLOG), End]).collect();
    assert_eq!(take(queue, generations.into()), expected);
}

#[test]
fn a_second_lease_comes_after_the_first_ones_end() {
    let rig = roomy();
    assert_generations_keep_their_order(&rig.client, &rig.queue, 2);
}

#[test]
fn three_leases_come_one_after_another() {
    let rig = roomy();
    assert_generations_keep_their_order(&rig.client, &rig.queue, 3);
}

#[test]
fn a_local_clients_leases_come_one_after_another() {
    let rig = roomy();
    assert_generations_keep_their_order(&rig.server.local_client(), &rig.queue, 3);
}

#[test]
fn a_lease_comes_after_the_loss_of_a_dropped_one() {
    let rig = roomy();
    drop(lease(&rig.client, 0, BACKLOG));
    lease(&rig.client, 1, 1).finish().unwrap();
    rig.client.flush(DEADLINE).unwrap();
    assert_eq!(take(&rig.queue, 2), [Data(0, BACKLOG), Lost, Data(1, 1), End]);
}

#[test]
fn an_owned_message_comes_after_a_finished_lease() {
    let rig = roomy();
    lease(&rig.client, 0, BACKLOG).finish().unwrap();
    rig.client.send(TaskMessage::new(SOURCE, TARGET, vec![1])).unwrap();
    rig.client.close(DEADLINE).unwrap();
    assert_eq!(take(&rig.queue, 2), [Data(0, BACKLOG), End, Data(1, 1), End]);
}

#[test]
fn a_later_lease_can_be_flushed_while_the_earlier_ones_tail_has_not_left_the_client() {
    let rig = Rig::with(fixed_window(SMALLEST), ClientConfig::new());
    lease(&rig.client, 0, 30).finish().unwrap();
    let mut later = lease(&rig.client, 1, 3);
    later.flush(DEADLINE).unwrap();
    later.finish().unwrap();
    assert_eq!(take(&rig.queue, 2), [Data(0, 30), End, Data(1, 3), End]);
}

#[test]
fn a_held_marker_holds_the_later_lease_and_no_other_pair_or_client() {
    let rig = roomy();
    let mut earlier = rig.channel();
    earlier.send_marker(b"barrier").unwrap();
    earlier.finish().unwrap();
    let marker = as_marker(next(&rig.queue));
    lease(&rig.client, 1, 3).finish().unwrap();
    rig.client.flush(DEADLINE).unwrap();
    assert_eq!(rig.queue.try_recv().err(), Some(RecvError::Empty));

    let mut other_pair = rig.flow(2, 100);
    stream(&mut other_pair, &rig.queue, 100);
    let other_client = rig.another_client();
    lease(&other_client, 9, 2).finish().unwrap();
    assert_eq!(take(&rig.queue, 1), [Data(9, 2), End]);

    drop(marker);
    assert_eq!(take(&rig.queue, 2), [End, Data(1, 3), End]);
}
