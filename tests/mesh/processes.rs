//! Workers that are killed, stopped and restarted.

use crate::child::{Child, play_child_if_asked};
use crate::kit::*;
use crate::support::proxy::Proxy;
use crate::support::{DEADLINE, loopback, wait_until};
use std::time::Duration;
use taskwire::mesh::{Cause, Change, Why};
use taskwire::{IConnection, LostReason};

/// Joins `child` to `workers`, and leaves a channel open from it to each of them.
#[track_caller]
fn join_child(child: &mut Child, epoch: u64, table: &Table, workers: &[&Worker]) {
    child.update(epoch, table);
    join(epoch, table, workers);
    open_channels(child, workers);
}

#[track_caller]
fn open_channels(child: &mut Child, workers: &[&Worker]) {
    child.run("settle");
    for worker in workers {
        child.run(&format!("send {} 0 10", worker.name()));
        worker.expect_messages(0..10);
    }
}

fn table_with(child: &Child, workers: &[&Worker]) -> Table {
    [table_of(workers), vec![child.entry.clone()]].concat()
}

#[test]
fn every_survivor_learns_of_a_killed_worker_without_a_timeout() {
    play_child_if_asked();
    let (a, b, mut child) = (Worker::new("a"), Worker::new("b"), Child::start("c", loopback()));
    let table = table_with(&child, &[&a, &b]);
    join_child(&mut child, 0, &table, &[&a, &b]);
    let mut between_survivors = a.open_channel_to(&b);

    drop(child);
    for survivor in [&a, &b] {
        let cause = Cause::Outbound(LostReason::ServerGone);
        assert_eq!(survivor.expect_loss("c"), cause);
        assert_eq!(survivor.expect_lost_channel("c"), LostReason::ServerGone);
        assert_eq!(survivor.missing(), [("c".into(), Why::Lost(cause))]);
        assert!(survivor.client("c").unwrap().is_closed());
        survivor.expect_no_event();
    }
    send(&mut between_survivors, 1..10);
    b.expect_messages(1..10);
}

#[test]
fn a_worker_comes_back_in_the_same_epoch() {
    play_child_if_asked();
    let (a, mut child) = (Worker::new("a"), Child::start("c", loopback()));
    let table = table_with(&child, &[&a]);
    join_child(&mut child, 0, &table, &[&a]);

    for _ in 0..3 {
        drop(child);
        a.expect_loss("c");
        a.expect_lost_channel("c");
        child = Child::start("c", table[1].1);
        child.update(0, &table);
        assert_eq!(a.next_change("c"), Change::Joined);
        open_channels(&mut child, &[&a]);
        send(&mut a.channel_to("c"), 0..10);
        child.run("expect 0 10");
    }
}

/// Behind a proxy no dial is refused, so only the successor shows that the worker is dead.
#[test]
fn a_successor_ends_the_sessions_of_its_predecessor_and_keeps_its_own() {
    play_child_if_asked();
    let (a, mut child) = (Worker::new("a"), Child::start("c", loopback()));
    let proxy = Proxy::to(child.entry.1);
    let table = vec![a.entry(), ("c".into(), proxy.address())];
    join_child(&mut child, 0, &table, &[&a]);

    proxy.set_target(None);
    drop(child);
    let mut successor = Child::start("c", loopback());
    successor.update(0, &table);
    assert_eq!(a.expect_loss("c"), Cause::Replaced);
    assert_eq!(a.expect_lost_channel("c"), LostReason::ServerRestarted);
    successor.run("send a 0 10");
    a.expect_messages(0..10);

    proxy.set_target(Some(successor.entry.1));
    assert_eq!(a.next_change("c"), Change::Joined);
    successor.run("send a 10 20");
    successor.run("finish a");
    a.expect_messages(10..20);
    a.expect_end();
}

#[test]
fn a_restarted_server_ends_the_sessions_of_its_predecessor() {
    play_child_if_asked();
    let (a, mut child) = (Worker::new("a"), Child::start("c", loopback()));
    let proxy = Proxy::to(child.entry.1);
    join_child(&mut child, 0, &vec![a.entry(), ("c".into(), proxy.address())], &[&a]);

    proxy.set_target(None);
    drop(child);
    wait_until("the connection is gone", || a.server().stats().connections == 0);
    // It has no table yet, so it dials nobody.
    let successor = Worker::new("c");
    proxy.set_target(Some(successor.server().local_addr()));
    assert_eq!(a.expect_loss("c"), Cause::Outbound(LostReason::ServerRestarted));
    a.expect_lost_channel("c");
    a.open_channel_to(&successor);
}

#[test]
fn a_worker_comes_back_in_a_new_epoch_at_a_new_address() {
    play_child_if_asked();
    let (a, b, mut child) = (Worker::new("a"), Worker::new("b"), Child::start("c", loopback()));
    let table = table_with(&child, &[&a, &b]);
    join_child(&mut child, 0, &table, &[&a, &b]);

    drop(child);
    [&a, &b].into_iter().for_each(|survivor| _ = survivor.expect_lost_channel("c"));
    let mut successor = Child::start("c", loopback());
    let table = table_with(&successor, &[&a, &b]);
    join_child(&mut successor, 1, &table, &[&a, &b]);
    a.open_channel_to(&b);
}

#[test]
fn without_trust_in_refusals_a_killed_worker_is_only_away_until_it_is_declared_dead() {
    play_child_if_asked();
    let (wary, trusting) = (Worker::with("a", config().trust_refusals(false)), Worker::new("b"));
    let mut child = Child::start("c", loopback());
    let table = table_with(&child, &[&wary, &trusting]);
    join_child(&mut child, 0, &table, &[&wary, &trusting]);

    drop(child);
    trusting.expect_loss("c");
    let is_refusal = |failure: String| failure.contains("refused");
    wait_until("a dial is refused", || wary.client("c").unwrap().stats().last_failure.is_some_and(is_refusal));
    wary.expect_no_event();
    wary.declare_dead("c").unwrap();
    assert_eq!(wary.expect_loss("c"), Cause::Declared);
    assert_eq!(wary.expect_lost_channel("c"), LostReason::Evicted);
}

#[test]
fn a_stopped_worker_loses_nothing() {
    play_child_if_asked();
    let hasty = link().silence_timeout(Duration::from_millis(250));
    let (a, mut child) = (Worker::with("a", config_with(hasty)), Child::start("c", loopback()));
    let table = table_with(&child, &[&a]);
    join_child(&mut child, 0, &table, &[&a]);
    let mut channel = a.channel_to("c");

    child.run("send a 10 1000");
    child.signal(libc::SIGSTOP);
    send(&mut channel, 0..1000);
    wait_until("both connections are given up", || {
        a.client("c").unwrap().stats().connections == 0 && a.server().stats().peers.iter().all(|it| !it.connected)
    });
    child.signal(libc::SIGCONT);

    child.run("expect 0 1000");
    child.run("finish a");
    a.expect_messages(10..1000);
    a.expect_end();
    a.expect_no_event();
    child.run("settle");
}

#[test]
fn a_worker_that_closes_and_exits_is_not_dead_and_loses_nothing() {
    play_child_if_asked();
    let (a, mut child) = (Worker::new("a"), Child::start("c", loopback()));
    let table = table_with(&child, &[&a]);
    join_child(&mut child, 0, &table, &[&a]);

    ["send a 10 5000", "finish a", "close"].into_iter().for_each(|order| child.run(order));
    child.exit();
    assert_eq!(a.next_change("c"), Change::Left);
    assert_eq!(end_of(a.client("c").unwrap().wait_closed(DEADLINE)), LostReason::ServerClosed);
    a.expect_messages(10..5000);
    a.expect_end();
    a.close(DEADLINE).unwrap();
    a.expect_no_event();
}

#[test]
fn a_close_does_not_wait_for_a_worker_that_was_killed() {
    play_child_if_asked();
    let (a, mut child) = (Worker::new("a"), Child::start("c", loopback()));
    let table = table_with(&child, &[&a]);
    join_child(&mut child, 0, &table, &[&a]);

    drop(child);
    wait_until("a connection is gone", || a.server().stats().connections == 0);
    a.close(DEADLINE).unwrap();
}
