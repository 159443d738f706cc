//! The order of a close, and what peers make of an exit.

use crate::kit::*;
use crate::support::{DEADLINE, wait_until};
use std::thread;
use std::time::Duration;
use taskwire::mesh::{Change, Error, Why};
use taskwire::{IConnection, LostReason, RecvError, TaskId};

const BRIEF: Duration = Duration::from_millis(50);

fn is_broken(worker: &Worker, to: &str) -> bool {
    worker.client(to).unwrap().stats().connections == 0
}

#[test]
fn workers_close_one_after_another_and_none_is_lost() {
    let [a, b, c] = joined(["a", "b", "c"]);
    for (sender, receiver) in [(&a, &b), (&b, &c), (&c, &c)] {
        let mut channel = sender.channel_to(receiver.name());
        send(&mut channel, 0..200);
        channel.finish().unwrap();
        sender.close(DEADLINE).unwrap();
        receiver.expect_messages(0..200);
        receiver.expect_end();
        [&a, &b, &c].into_iter().filter(|other| other.name() > sender.name()).for_each(|other| {
            assert_eq!(other.next_change(sender.name()), Change::Left);
            other.try_wait().unwrap();
        });
    }
    assert_eq!([&a, &b, &c].map(|worker| worker.recv()), [const { Err(RecvError::Closed) }; 3]);
    assert!(matches!(a.update(1, [a.entry()]), Err(Error::Transport(taskwire::Error::Closed))));
    a.close(DEADLINE).unwrap();
}

#[test]
fn closing_together_keeps_the_server_for_a_peer_that_still_sends() {
    let [a, b] = ["a", "b"].map(|name| Worker::with(name, config().close_together(true)));
    join(0, &table_of(&[&a, &b]), &[&a, &b]);
    thread::scope(|scope| {
        scope.spawn(|| a.close(DEADLINE).unwrap());
        assert_eq!(b.next_change("a"), Change::Left);
        b.open_channel_to(&a).finish().unwrap();
        b.close(DEADLINE).unwrap();
    });
    a.expect_end();
}

#[test]
fn a_close_that_times_out_says_for_whom_it_waited() {
    let (a, b) = (Worker::with("a", config().close_together(true)), Worker::new("b"));
    join(0, &table_of(&[&a, &b]), &[&a, &b]);
    assert_eq!(waited_for(a.close(BRIEF).unwrap_err()), [("b".into(), Why::Open)]);
    assert!(a.server().is_closed());
}

#[test]
fn a_close_lets_a_broken_connection_heal_in_either_direction() {
    for broken in [0, 1] {
        let (a, b) = (Worker::new("a"), Worker::new("b"));
        let (proxies, (to, from)) = (join_through_proxies([&a, &b]), [(&a, &b), (&b, &a)][broken]);
        block(&proxies[broken]);
        wait_until("both see the cut", || is_broken(from, to.name()) && to.server().stats().connections == 0);
        // The statistics show it before the mesh's hook has run. A dial comes after that.
        let dials = proxies[broken].connections_accepted();
        wait_until("it dials", || proxies[broken].connections_accepted() > dials + 1);
        thread::scope(|scope| {
            scope.spawn(|| a.close(DEADLINE).unwrap());
            let dials = proxies[broken].connections_accepted();
            wait_until("it goes on dialling", || proxies[broken].connections_accepted() > dials + 5);
            assert!(!a.server().is_closed());
            proxies[broken].set_target(Some(to.server().local_addr()));
        });
        assert_eq!(b.next_change("a"), Change::Left);
        assert_eq!(end_of(b.client("a").unwrap().wait_closed(DEADLINE)), LostReason::ServerClosed);
    }
}

#[test]
fn a_peer_that_is_away_is_named_and_does_not_hold_up_the_others() {
    let (a, b, c) = (Worker::new("a"), Worker::new("b"), Worker::new("c"));
    let proxies = join_through_proxies([&a, &b]);
    let table = vec![a.entry(), ("b".into(), proxies[1].address()), c.entry()];
    [&a, &c].into_iter().for_each(|worker| worker.update(0, table.clone()).unwrap());
    a.settle();
    block(&proxies[1]);
    wait_until("it sees the cut", || is_broken(&a, "b"));
    send(&mut a.channel_to("b"), 0..3);

    thread::scope(|scope| {
        let patient = scope.spawn(|| a.close(DEADLINE));
        while c.recv_timeout(DEADLINE).unwrap().change() != &Change::Left {}
        assert!(!patient.is_finished());
        let error = a.close(Duration::ZERO).unwrap_err();
        assert!(matches!(&error, Error::Undelivered { name, cause, .. } if name == "b" && cause.not_sent() == 3));
    });
}

#[test]
fn a_close_that_gives_up_a_channels_end_is_not_ok() {
    let [a, _b] = joined(["a", "b"]);
    // Its task has no queue, so the end cannot leave.
    a.client("b").unwrap().channel(TaskId(1), TaskId(999)).unwrap().finish().unwrap();
    let error = a.close(BRIEF).unwrap_err();
    assert!(matches!(&error, Error::Undelivered { name, .. } if name == "b"), "{error}");
}

#[test]
fn a_mesh_that_is_dropped_is_lost_to_its_peers() {
    let [a, b] = joined(["a", "b"]);
    let _channel = a.open_channel_to(&b);
    drop(a.mesh);
    b.expect_loss("a");
    b.expect_lost_channel("a");
    assert_eq!(a.queue.recv_timeout(DEADLINE).unwrap_err(), RecvError::Closed);
}

#[test]
fn a_worker_that_has_left_can_come_back() {
    let [a, b] = joined(["a", "b"]);
    let table = table_of(&[&a, &b]);
    b.close(DEADLINE).unwrap();
    assert_eq!(a.next_change("b"), Change::Left);

    let again = Worker::at("b", table[1].1, config());
    again.update(0, table).unwrap();
    assert_eq!(a.next_change("b"), Change::Joined);
    a.open_channel_to(&again);
}
