//! At the channel limit a sender waits, and what it has had accepted arrives.

use crate::cluster::*;
use std::ops::Range;
use std::time::Duration;
use taskwire::{
    AsyncClient, Channel, ClientConfig, Delivery, Error, IConnection, LostReason, Outbound, ServerConfig, TaskId,
    TaskMessage, TaskQueue,
};

const LIMIT: u32 = 16;
const LIVE: TaskId = TaskId(1);
const STALLED: TaskId = TaskId(2);

fn limited() -> Cluster {
    Cluster::new(ServerConfig::new().max_channels(LIMIT as usize))
}

/// What each short channel carries in front of its end.
fn contents() -> [Option<Seen>; 3] {
    [Some(Seen::Message(b"row".to_vec())), Some(Seen::Marker), None]
}

/// Opens and finishes one channel after another.
struct Producer {
    client: AsyncClient,
    target: TaskId,
    content: Option<Seen>,
    sources: Range<u32>,
    open: Option<Channel>,
}

impl Producer {
    fn new(client: &AsyncClient, target: TaskId, content: &Option<Seen>, sources: Range<u32>) -> Self {
        Self { client: client.clone(), target, content: content.clone(), sources, open: None }
    }

    /// Goes on until it would have to wait.
    fn work(&mut self) {
        while !self.sources.is_empty() {
            let open = || self.client.channel(TaskId(self.sources.start), self.target);
            let mut channel = match self.open.take().map_or_else(open, Ok) {
                Err(Error::WouldDeadlock) => return,
                opened => opened.unwrap(),
            };
            let sent = match &self.content {
                Some(Seen::Message(payload)) => channel.try_send(payload),
                Some(_) => channel.try_send_marker(b"barrier"),
                None => Ok(()),
            };
            if let Err(error) = sent {
                assert!(error.is_full(), "{error}");
                self.open = Some(channel);
                return;
            }
            channel.finish().unwrap();
            self.sources.start += 1;
        }
    }
}

/// Runs the producers until the consumer has all of `sources`, each whole.
#[track_caller]
fn deliver(cluster: &mut Cluster, producers: &mut [Producer], queue: &TaskQueue, sources: Range<u32>) {
    let whole: Vec<_> = producers[0].content.iter().cloned().chain([Seen::End]).collect();
    let (server, mut seen) = (cluster.server.clone(), Vec::new());
    cluster.repeat(|| {
        producers.iter_mut().for_each(Producer::work);
        assert!(server.stats().channels.len() <= LIMIT as usize);
        seen.extend(take(queue));
        seen.len() >= sources.len() * whole.len()
    });
    sources.for_each(|source| assert_eq!(from_source(&seen, TaskId(source)), whole, "from task {source}"));
}

fn hold_every_place(cluster: &mut Cluster) -> Vec<Channel> {
    let client = cluster.client();
    let channels = (1000..1000 + LIMIT).map(|source| client.channel(TaskId(source), STALLED).unwrap()).collect();
    cluster.settle();
    channels
}

#[test]
fn more_clients_than_places_deliver_every_kind_of_short_channel() {
    const CLIENTS: u32 = LIMIT + 2;
    const EACH: u32 = LIMIT;
    for content in contents() {
        let mut cluster = limited();
        let queue = cluster.queue(LIVE);
        let producer = |n| Producer::new(&cluster.client(), LIVE, &content, n * EACH..(n + 1) * EACH);
        let mut producers: Vec<_> = (0..CLIENTS).map(producer).collect();
        deliver(&mut cluster, &mut producers, &queue, 0..CLIENTS * EACH);
        cluster.settle();
        producers.iter().for_each(|producer| producer.client.flush(Duration::ZERO).unwrap());
    }
}

#[test]
fn a_stalled_task_holds_up_only_its_own_short_channels_and_later_gets_them_all() {
    const COUNT: u32 = 10 * LIMIT;
    for (content, shares_the_client) in contents().into_iter().flat_map(|it| [(it.clone(), false), (it, true)]) {
        let mut cluster = limited();
        let (live, stalled, client) = (cluster.queue(LIVE), cluster.queue(STALLED), cluster.client());
        let mut held_up = Producer::new(&client, STALLED, &content, 0..COUNT);
        for _ in 0..40 {
            held_up.work();
            cluster.settle();
        }
        assert!(held_up.sources.start < 3 * LIMIT, "{} channels of {content:?} were taken", held_up.sources.start);

        let other = if shares_the_client { client.clone() } else { cluster.client() };
        deliver(&mut cluster, &mut [Producer::new(&other, LIVE, &content, 0..COUNT)], &live, 0..COUNT);
        deliver(&mut cluster, &mut [held_up], &stalled, 0..COUNT);
    }
}

/// A finished channel to `LIVE`.
fn short(client: &AsyncClient, source: TaskId, has_marker: bool) {
    let mut channel = client.channel(source, LIVE).unwrap();
    if has_marker {
        channel.try_send_marker(b"barrier").unwrap();
    }
    channel.finish().unwrap();
}

#[test]
fn a_consumer_that_found_nothing_and_then_stalls_gets_one_place_beyond_its_share() {
    const HELD: TaskId = TaskId(10);
    for has_many_clients in [false, true] {
        let mut cluster = limited();
        let (queue, client) = (cluster.queue(LIVE), cluster.client());
        let _unfinished = [20, 21].map(|source| client.channel(TaskId(source), LIVE).unwrap());
        (0..LIMIT / 2).for_each(|round| short(&client, HELD, round == 0));
        cluster.settle();
        let held = queue.try_recv().unwrap();
        assert!(matches!(held, Delivery::Marker(_)) && queue.try_recv().is_err());
        cluster.settle();
        let places = cluster.server.stats().channels.len();

        let clients = if has_many_clients { [(); 4].map(|()| cluster.client()).to_vec() } else { vec![client] };
        for (client, source) in clients.iter().zip(30..) {
            (0..2).for_each(|_| short(client, TaskId(source), false));
        }
        (0..10).for_each(|_| cluster.settle());
        assert_eq!(cluster.server.stats().channels.len(), places + 1, "many clients: {has_many_clients}");
    }
}

#[test]
fn channels_behind_held_markers_do_not_keep_out_the_source_that_the_consumer_waits_for() {
    const EARLY: [TaskId; 2] = [TaskId(10), TaskId(11)];
    const LATE: TaskId = TaskId(12);
    for shares_the_client in [false, true] {
        let mut cluster = limited();
        let (queue, client) = (cluster.queue(LIVE), cluster.client());
        (0..LIMIT / 2).for_each(|round| EARLY.iter().for_each(|&source| short(&client, source, round == 0)));
        let (mut markers, mut ends) = (Vec::new(), 0);
        let mut receive = || {
            while let Ok(delivery) = queue.try_recv() {
                match delivery {
                    Delivery::Marker(marker) => markers.push(marker),
                    _ => ends += 1,
                }
            }
            markers.len()
        };
        cluster.repeat(|| receive() == EARLY.len());
        cluster.settle();
        let places = cluster.server.stats().channels.len();
        (0..10).for_each(|_| cluster.settle());
        assert_eq!(cluster.server.stats().channels.len(), places, "the held sources went beyond their share");

        let other = if shares_the_client { client.clone() } else { cluster.client() };
        short(&other, LATE, false);
        let mut late = other.channel(LATE, LIVE).unwrap();
        cluster.repeat(|| receive() > 0 && late.try_send_marker(b"barrier").is_ok());
        cluster.repeat(|| receive() > EARLY.len());
        drop(markers);
        assert_eq!(ends + cluster.drain(&queue).len(), LIMIT as usize + 1);
    }
}

#[test]
fn what_a_client_accepted_before_it_knew_the_limit_arrives() {
    for content in contents() {
        let mut cluster = limited();
        let (queue, client) = (cluster.queue(LIVE), cluster.connect(ClientConfig::new()));
        let mut producer = Producer::new(&client, LIVE, &content, 0..10 * LIMIT);
        producer.work();
        assert!(producer.sources.is_empty());
        cluster.settle();
        deliver(&mut cluster, &mut [producer], &queue, 0..10 * LIMIT);
    }
}

#[test]
fn while_unfinished_channels_keep_every_place_only_a_channel_with_nothing_to_lose_fails() {
    let mut cluster = limited();
    let (queue, stalled) = (cluster.queue(LIVE), cluster.queue(STALLED));
    let holders = hold_every_place(&mut cluster);
    let client = cluster.client();
    let [unused, mut used, mut overfilled] = [1, 2, 3].map(|source| client.channel(TaskId(source), LIVE).unwrap());
    used.try_send(b"row").unwrap();
    overfilled.try_send(b"row").unwrap();
    (0..30).for_each(|_| cluster.settle());
    assert_eq!((unused.lost_reason(), used.lost_reason()), (Some(LostReason::ChannelLimit), None));

    // Its sender could wait for ever, so it is told instead.
    let large = vec![7; 100_000];
    let (accepted, error) = (0..1000).find_map(|n| Some((n, overfilled.try_send(&large).err()?))).unwrap();
    assert!(matches!(error.error(), Error::Lost(LostReason::ChannelLimit)), "{error}");

    used.finish().unwrap();
    holders.into_iter().take(2).for_each(|holder| holder.finish().unwrap());
    cluster.drain(&stalled);
    let (seen, row) = (cluster.drain(&queue), Seen::Message(b"row".to_vec()));
    assert_eq!(from_source(&seen, TaskId(1)), []);
    assert_eq!(from_source(&seen, TaskId(2)), [row.clone(), Seen::End]);
    let whole = [vec![row], vec![Seen::Message(large); accepted], vec![Seen::Lost(LostReason::ChannelLimit)]].concat();
    assert!(from_source(&seen, TaskId(3)) == whole);
}

#[test]
fn a_peers_own_limit_slows_its_short_channels_and_loses_none() {
    let mut cluster = Cluster::new(ServerConfig::new().max_channels_per_peer(2));
    let (queue, client) = (cluster.queue(LIVE), cluster.client());
    let mut producer = Producer::new(&client, LIVE, &contents()[0], 0..100);
    producer.work();
    cluster.settle();
    deliver(&mut cluster, &mut [producer], &queue, 0..100);
}

#[test]
fn owned_messages_between_more_pairs_than_places_arrive_in_order_from_every_client() {
    const PAIRS: u32 = 2 * LIMIT;
    const ROUNDS: u8 = 5;
    let mut cluster = limited();
    let queue = cluster.queue(LIVE);
    let clients = [(); 3].map(|()| cluster.client());
    let messages = |first: u32| {
        let round = move |n| (first..first + PAIRS).map(move |it| TaskMessage::new(TaskId(it), LIVE, vec![n]));
        (0..ROUNDS).flat_map(round).peekable()
    };
    let (mut unsent, mut seen) = ([0, PAIRS, 2 * PAIRS].map(messages), Vec::new());
    cluster.repeat(|| {
        for (client, unsent) in clients.iter().zip(&mut unsent) {
            let is_taken = |it: &TaskMessage| client.try_send(it.clone()).inspect_err(|e| assert!(e.is_full(), "{e}"));
            while unsent.next_if(|message| is_taken(message).is_ok()).is_some() {}
        }
        seen.extend(take(&queue).into_iter().filter(|it| it.1 != Seen::End));
        seen.len() >= 3 * PAIRS as usize * usize::from(ROUNDS)
    });
    let whole: Vec<_> = (0..ROUNDS).map(|n| Seen::Message(vec![n])).collect();
    (0..3 * PAIRS).for_each(|source| assert_eq!(from_source(&seen, TaskId(source)), whole, "from task {source}"));
    cluster.settle();
    clients.iter().for_each(|client| client.flush(Duration::ZERO).unwrap());
}

#[test]
fn the_channels_of_owned_messages_end_only_when_another_needs_the_place() {
    let mut cluster = limited();
    let (queue, idle) = (cluster.queue(LIVE), cluster.client());
    for source in 0..LIMIT {
        idle.try_send(TaskMessage::new(TaskId(source), LIVE, "row")).unwrap();
        assert_eq!(cluster.drain(&queue), [(TaskId(source), Seen::Message(b"row".to_vec()))]);
    }
    let mut channel = cluster.client().channel(TaskId(LIMIT), LIVE).unwrap();
    channel.try_send_marker(b"barrier").unwrap();
    let seen = cluster.drain(&queue);
    assert_eq!(from_source(&seen, TaskId(LIMIT)), [Seen::Marker]);
    assert!(seen.iter().all(|(source, seen)| *source == TaskId(LIMIT) || *seen == Seen::End), "{seen:?}");
    idle.flush(Duration::ZERO).unwrap();
}
