//! New tables and epochs, cuts, and the engine's word that a peer is dead.

use crate::kit::*;
use crate::support::proxy::Proxy;
use crate::support::{DEADLINE, loopback, next, wait_until};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use taskwire::mesh::{Cause, Change, Error, Mesh, Why};
use taskwire::{Context, ContextConfig, Delivery, IConnection, LostReason};

#[test]
fn cut_connections_lose_nothing_and_are_no_event() {
    let (a, b) = (Worker::new("a"), Worker::new("b"));
    let proxies = join_through_proxies([&a, &b]);
    let mut channels = [a.channel_to("b"), b.channel_to("a")];
    for round in 0..10 {
        let numbers = round * 200..(round + 1) * 200;
        channels.iter_mut().for_each(|channel| send(channel, numbers.clone()));
        proxies.iter().for_each(|proxy| proxy.cut());
        [&a, &b].into_iter().for_each(|worker| worker.expect_messages(numbers.clone()));
    }
    [&a, &b].into_iter().for_each(Worker::expect_no_event);
    assert!(a.server().stats().resumes > 0);
}

#[test]
fn a_new_epoch_ends_every_session_and_keeps_the_port_and_the_queue() {
    let [a, b] = joined(["a", "b"]);
    let (table, mut old, local) = (table_of(&[&a, &b]), a.channel_to("b"), b.client("b").unwrap());
    send(&mut old, 0..1);
    old.flush(DEADLINE).unwrap();

    b.update(1, table.clone()).unwrap();
    assert!(local.is_closed());
    a.expect_loss("b");
    // The worker that is ahead waits for the other.
    wait_until("a dial is turned away", || matches!(b.missing()[..], [(_, Why::Dialling(Some(_)))]));
    b.expect_no_event();
    join(1, &table, &[&a, &b]);

    let held = next(&b.queue);
    assert!(matches!(&held, Delivery::Batch(_)) && held.peer().epoch() == 0);
    b.expect_lost_channel("a");
    for sender in [&a, &b] {
        sender.open_channel_to(&b).finish().unwrap();
        assert_eq!(next(&b.queue).peer().epoch(), 1);
    }
}

#[test]
fn without_waiting_for_epochs_an_older_server_is_a_wrong_peer() {
    let (a, b) = (Worker::with("a", config().wait_for_epoch(false)), Worker::new("b"));
    a.update(1, table_of(&[&a, &b])).unwrap();
    assert!(matches!(a.wait(DEADLINE), Err(Error::Unreachable { reason: LostReason::WrongPeer(_), .. })));
}

#[test]
fn a_rescale_in_a_new_epoch_shuts_out_the_workers_that_it_drops() {
    let ([a, b, dropped], c, d) = (joined(["a", "b", "x"]), Worker::new("c"), Worker::new("d"));
    let _channel = dropped.open_channel_to(&a);
    join(1, &table_of(&[&a, &b, &c, &d]), &[&a, &b, &c, &d]);

    a.expect_lost_channel("x");
    assert!(a.client("x").is_none());
    end_of(dropped.client("a").unwrap().wait_closed(DEADLINE));
    d.open_channel_to(&a);
}

#[test]
fn a_rescale_in_the_same_epoch_leaves_the_other_sessions_alone() {
    let ([a, b, dropped], c) = (joined(["a", "b", "x"]), Worker::new("c"));
    let (mut kept, _cut) = (b.open_channel_to(&a), dropped.open_channel_to(&a));
    let table = table_of(&[&a, &b, &c]);
    // The newcomer is there before the others have heard of it.
    c.update(0, table.clone()).unwrap();
    wait_until("it is connected", || c.missing().iter().all(|(_, why)| *why == Why::NotArrived));
    join(0, &table, &[&a, &b, &c]);

    assert_eq!(a.expect_lost_channel("x"), LostReason::Evicted);
    send(&mut kept, 1..10);
    a.expect_messages(1..10);
}

#[test]
fn a_peer_with_a_new_address_is_replaced() {
    let ([a, old], new) = (joined(["a", "b"]), Worker::new("b"));
    let (_channel, table) = (old.open_channel_to(&a), table_of(&[&a, &new]));
    new.update(0, table.clone()).unwrap();
    let mut early = new.open_channel_to(&a);

    a.update(0, table).unwrap();
    assert_eq!(a.expect_loss("b"), Cause::Replaced);
    assert_eq!(a.next_change("b"), Change::Joined);
    a.expect_lost_channel("b");
    send(&mut early, 1..10);
    a.expect_messages(1..10);
    a.open_channel_to(&new);
}

#[test]
fn a_peer_that_is_declared_dead_is_cut_off_and_comes_back_if_it_lives() {
    // A successor that dialled sooner could end the old sessions itself, for another reason.
    let config = config().client(client_config(link()).redial(Duration::from_millis(5), Duration::from_secs(2)));
    let [a, b] = ["a", "b"].map(|name| Worker::with(name, config.clone()));
    join(0, &table_of(&[&a, &b]), &[&a, &b]);
    let (_channel, old) = (b.open_channel_to(&a), [a.client("b"), b.client("a")]);
    a.declare_dead("b").unwrap();
    assert_eq!(a.expect_loss("b"), Cause::Declared);
    assert_eq!(a.expect_lost_channel("b"), LostReason::Evicted);
    b.expect_loss("a");
    for client in old {
        assert_eq!(end_of(client.unwrap().wait_closed(DEADLINE)), LostReason::Evicted);
    }
    assert_eq!(a.next_change("b"), Change::Joined);
    b.wait(DEADLINE).unwrap();
    b.open_channel_to(&a);
}

#[test]
fn unread_events_are_bounded_and_hide_no_loss() {
    let [a, _b] = joined(["a", "b"]);
    for _ in 0..20 {
        a.declare_dead("b").unwrap();
        a.wait(DEADLINE).unwrap();
    }
    let changes: Vec<_> = std::iter::from_fn(|| a.try_recv().ok()).map(|event| event.change().clone()).collect();
    assert_eq!((changes.len(), &changes[14..]), (16, &[Change::Lost(Cause::Declared), Change::Joined][..]));
}

#[test]
fn a_refusal_is_a_death_only_once_the_peers_own_connection_is_down() {
    let (a, b) = (Worker::new("a"), Worker::new("b"));
    let [to_a, to_b] = join_through_proxies([&a, &b]);
    let client = a.client("b").unwrap();
    drop(to_b);
    wait_until("a dial is refused", || client.stats().last_failure.is_some_and(|it| it.contains("refused")));
    let _channel = b.open_channel_to(&a);
    assert_eq!(client.lost_reason(), None);
    a.expect_no_event();

    block(&to_a);
    assert_eq!(a.expect_loss("b"), Cause::Outbound(LostReason::ServerGone));
    assert_eq!(a.expect_lost_channel("b"), LostReason::ServerGone);
}

#[test]
fn a_peer_comes_back_under_its_host_name_at_another_address() {
    let (old, new) = (Worker::new("b"), Worker::new("b"));
    let record = Arc::new(Mutex::new(loopback()));
    let answer = record.clone();
    let context = Context::new_with(ContextConfig::new().resolver(move |_| Ok(vec![*answer.lock().unwrap()]))).unwrap();
    let mesh = Mesh::bind(&context, "a", [("a", loopback())], config().trust_refusals(false)).unwrap();
    let a = Worker { queue: mesh.server().register_queue(TASK).unwrap(), mesh };
    let [to_a, to_old] = [&a, &old].map(|worker| Proxy::to(worker.entry().1));
    *record.lock().unwrap() = to_old.address();
    let table = |own: SocketAddr| [("a", own.to_string()), ("b", "b.test:7000".into())];
    [&a, &old].into_iter().for_each(|worker| worker.update(0, table(to_a.address())).unwrap());
    a.settle();

    // The old address neither refuses nor answers.
    [&to_a, &to_old].into_iter().for_each(block);
    *record.lock().unwrap() = new.entry().1;
    new.update(0, table(a.entry().1)).unwrap();
    a.expect_loss("b");
    assert_eq!(a.next_change("b"), Change::Joined);
    a.open_channel_to(&new);
}
