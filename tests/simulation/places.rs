//! Who gets a place for a channel when there are few.

use crate::pair::{MOMENT, Pair, SOURCE, Seen, TARGET, WINDOW, send};
use std::time::Duration;
use taskwire::internals::network::{Direction, Fault, Path, Shape};
use taskwire::{
    AsyncClient, ClientConfig, IConnection, LinkChange, LostReason, Outbound, QueueConfig, TaskId, TaskMessage,
};

fn with_places(count: usize) -> Pair {
    Pair::with(|client, _| client.name("worker"), |server, _| server.max_channels(count))
}

fn another_client(pair: &mut Pair, name: &str) -> AsyncClient {
    pair.network.connect(ClientConfig::new().name(name), &Path::default()).unwrap()
}

fn unplug(pair: &mut Pair) {
    pair.path.set_blocked(true);
    pair.strike(Direction::ToServer, Fault::Cut);
    pair.network.run_for(MOMENT);
}

#[test]
fn a_refused_channel_fails_if_it_is_empty_and_otherwise_waits_for_its_place() {
    let mut pair = with_places(1);
    let (holder, other) = (pair.open(), another_client(&mut pair, "other"));
    let [mut used, empty] = [2, 3].map(|source| other.channel(TaskId(source), TARGET).unwrap());
    let sent = send(&mut used, b"accepted");
    assert_eq!(pair.consume_for(5 * MOMENT), []);
    assert_eq!((used.lost_reason(), empty.lost_reason()), (None, Some(LostReason::ChannelLimit)));
    holder.finish().unwrap();
    assert_eq!(pair.consume_for(MOMENT), [Seen::End, sent]);
}

#[test]
fn a_client_that_has_stopped_does_not_gather_a_tasks_places() {
    let mut pair = with_places(64);
    (0..100).for_each(|_| pair.client.channel(SOURCE, TARGET).unwrap().finish().unwrap());
    let server = &pair.server;
    assert!(pair.network.run_until(MOMENT, || server.stats().peers.iter().any(|peer| peer.channels > 0)));
    pair.network.suspend(Some(&pair.path));
    pair.network.run_for(10 * MOMENT);

    let other = another_client(&mut pair, "other");
    let mut channel = other.channel(SOURCE, TARGET).unwrap();
    let sent = send(&mut channel, b"live");
    assert_eq!(pair.consume_for(MOMENT), [sent]);
}

#[test]
fn a_stalled_tasks_shared_channels_leave_places_for_a_live_task() {
    let mut pair = with_places(16);
    let _stalled = pair.server.register_queue(TaskId(8)).unwrap();
    let crowd = another_client(&mut pair, "crowd");
    (0..16).for_each(|source| crowd.try_send(TaskMessage::new(TaskId(source), TaskId(8), "unread")).unwrap());
    pair.network.run_for(10 * MOMENT);

    let mut channel = pair.client.channel(SOURCE, TARGET).unwrap();
    let sent = send(&mut channel, b"live");
    assert_eq!(pair.consume_for(MOMENT), [sent]);
}

#[test]
fn a_place_that_comes_free_does_not_go_to_a_client_without_a_connection() {
    let mut pair = with_places(1);
    let other = another_client(&mut pair, "other");
    let holder = other.channel(SOURCE, TARGET).unwrap();
    pair.network.run_for(MOMENT);
    let mut waiting = pair.client.channel(SOURCE, TARGET).unwrap();
    waiting.send_progress(7).unwrap();
    pair.network.run_for(MOMENT);
    unplug(&mut pair);
    holder.finish().unwrap();
    other.channel(SOURCE, TARGET).unwrap().finish().unwrap();
    assert_eq!(pair.consume_for(MOMENT), [Seen::End, Seen::End]);
    pair.path.heal();
    assert_eq!(pair.consume_for(20 * MOMENT), [Seen::Progress(7)]);
}

#[test]
fn a_session_without_places_does_not_give_way_to_a_namesake_that_waits_for_one() {
    let mut pair = with_places(1);
    pair.network.run_for(MOMENT);
    let [other, namesake] = ["other", "worker"].map(|name| another_client(&mut pair, name));
    let _holder = other.channel(SOURCE, TARGET).unwrap();
    unplug(&mut pair);
    namesake.channel(SOURCE, TARGET).unwrap().finish().unwrap();
    pair.network.run_for(5 * MOMENT);
    pair.path.heal();
    pair.network.run_for(20 * MOMENT);
    assert_eq!(pair.client_changes.all().last(), Some(&LinkChange::Resumed));
}

#[test]
fn pairs_that_take_turns_in_one_place_each_get_a_large_message_through() {
    let mut pair = with_places(1);
    // Its channels open without credit.
    let queue = pair.server.register_queue_with(TaskId(8), QueueConfig::new().target_delay(MOMENT)).unwrap();
    let config = ClientConfig::new().guaranteed_buffer(WINDOW).budget(WINDOW);
    let shape = Shape { latency: Duration::from_millis(60), ..Shape::default() };
    let mut waiting = Vec::from([(); 2].map(|()| pair.network.connect(config.clone(), &Path::new(shape)).unwrap()));
    // No budget has room for it, so it is accepted only once the server has reserved for it.
    let (large, mut done) = (TaskMessage::new(SOURCE, queue.task(), vec![7; 8 * WINDOW]), Vec::new());
    for _ in 0..1000 {
        done.extend(waiting.extract_if(.., |client| client.try_send(large.clone()).is_ok()));
        pair.network.run_for(MOMENT / 20);
        while queue.try_recv().is_ok() {}
    }
    assert_eq!((done.len(), pair.server.stats().messages), (2, 2));
}
