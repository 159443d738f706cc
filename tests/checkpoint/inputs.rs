//! Inputs that end, are lost, come back, or were never declared.

use crate::rig::{Rig, Source, TARGET, input};
use crate::support::{DEADLINE, serve, wait_until};
use taskwire::checkpoint::Input;
use taskwire::{IConnection, RecvError, ServerConfig, TaskId};

#[test]
fn an_end_counts_as_a_barrier() {
    let (mut rig, [mut a, mut b, mut c]) = Rig::new();
    a.marker(1);
    b.marker(1);
    rig.expect(&["started 1"]);
    c.send("c1");
    c.finish();
    rig.expect(&["c1", "end 2", "aligned 1", "complete 1"]);

    a.urgent(2);
    a.finish();
    rig.expect(&["started 2", "unaligned 2", "end 0"]);
    b.send("b1");
    b.finish();
    rig.expect(&["b1", "end 1", "complete 2, 1: b1", "finished"]);
}

#[test]
fn a_new_channel_is_awaited_from_its_first_delivery() {
    let (mut rig, [mut a, mut b, c]) = Rig::new();
    a.urgent(1);
    c.finish();
    rig.expect(&["started 1", "unaligned 1", "end 2"]);
    let mut c = rig.open(2);
    c.send("c1");
    rig.expect(&["c1"]);
    b.marker(1);
    rig.expect(&[]);
    c.marker(1);
    rig.expect(&["complete 1, 2: c1"]);
}

#[test]
fn an_input_that_is_added_again_at_its_end_leaves_no_gap() {
    let (mut rig, [mut a, b]) = Rig::new();
    a.marker(1);
    b.finish();
    rig.take(&["started 1", "end 1"]);
    rig.aligner.add_input(input(1));
    rig.expect(&[]);
    rig.open(1).send("b1").marker(1);
    rig.take(&["b1", "aligned 1", "complete 1"]);
}

#[test]
fn a_new_channel_behind_a_barrier_is_not_stored() {
    let (mut rig, [mut a, mut b]) = Rig::new();
    a.urgent(1);
    a.finish();
    let mut a = rig.open(0);
    a.send("a1");
    rig.expect(&["started 1", "unaligned 1", "end 0", "a1"]);
    b.marker(1);
    rig.expect(&["complete 1"]);
}

#[test]
fn no_checkpoint_completes_after_a_loss_until_the_engine_accepts_it() {
    let (mut rig, [mut a, mut b]) = Rig::new();
    a.marker(1).send("a1");
    b.send("b1");
    rig.expect(&["started 1", "b1"]);
    b.lose();
    rig.expect(&["lost 1", "1 lost 1", "a1"]);

    let mut b = rig.open(1);
    b.send("b2").marker(2);
    rig.expect(&["b2", "started 2", "2 lost 1"]);

    rig.aligner.add_input(input(1));
    a.marker(3);
    b.marker(3);
    rig.expect(&["started 3", "aligned 3", "complete 3"]);
}

#[test]
fn a_loss_is_no_end_until_the_input_is_removed() {
    let (mut rig, [a, mut b]) = Rig::new();
    a.finish();
    rig.expect(&["end 0"]);
    b.send("b1");
    b.lose();
    rig.expect(&["b1", "lost 1"]);
    rig.aligner.remove_input(input(1));
    rig.expect(&["finished"]);
}

#[test]
fn a_loss_behind_the_barrier_spares_that_checkpoint() {
    let (mut rig, [mut a, mut b]) = Rig::new();
    a.send("a1").urgent(1);
    a.lose();
    rig.expect(&["started 1", "unaligned 1", "a1", "lost 0"]);
    b.marker(1).marker(2);
    rig.expect(&["complete 1, 0: a1", "started 2", "2 lost 0"]);
}

#[test]
fn two_channels_at_once_abandon_checkpoints() {
    let (mut rig, [mut old, mut other]) = Rig::new();
    old.marker(1);
    rig.expect(&["started 1"]);
    let mut new = Source::open(&rig.server.local_client(), input(0));
    new.send("n1").marker(2);
    rig.expect(&["1 overlap 0", "n1", "started 2", "2 overlap 0"]);

    old.finish();
    other.marker(3);
    rig.expect(&["end 0", "started 3"]);
    new.marker(3);
    rig.expect(&["aligned 3", "complete 3"]);
}

#[test]
fn an_undeclared_source_is_passed_on_and_counts_for_nothing() {
    let (mut rig, [mut a, mut b]) = Rig::new();
    a.urgent(1).progress(5);
    rig.expect(&["started 1", "unaligned 1"]);
    let mut stranger = rig.open(9);
    stranger.send("s1").marker(1).urgent(7).progress(9);
    stranger.finish();
    rig.expect(&["undeclared 9"; 5]);
    let mut stranger = rig.open(9);
    stranger.send("s2");
    stranger.lose();
    rig.expect(&["undeclared 9", "lost 9"]);
    b.marker(1);
    rig.expect(&["complete 1"]);
}

#[test]
fn calls_about_an_unknown_input_do_nothing() {
    let (mut rig, [_only]) = Rig::new();
    rig.aligner.remove_input(input(9));
    rig.aligner.mark_idle(input(9));
    rig.expect(&[]);
}

#[test]
fn one_source_is_an_input_of_each_queue_and_a_closed_queue_loses_its_own() {
    let (mut rig, [mut first]) = Rig::new();
    let ((_context, server), other) = (serve(ServerConfig::new()), TaskId(u32::MAX));
    rig.aligner.add_queue(&server.register_queue(other).unwrap(), [TaskId(0)]);
    let mut second = Source::open(&server.local_client(), Input::new(TaskId(0), other));
    first.marker(1);
    rig.expect(&["started 1"]);
    second.send("s1").marker(1);
    second.finish();
    rig.expect(&["s1", "aligned 1", "complete 1", "end 0"]);

    rig.aligner.add_input(Input::new(TaskId(5), other));
    first.marker(2);
    rig.expect(&["started 2"]);
    server.close(DEADLINE).unwrap();
    rig.expect(&[&format!("closed {other}"), "2 lost 5"]);

    rig.server.close(DEADLINE).unwrap();
    rig.take(&["lost 0", &format!("closed {TARGET}")]);
    assert_eq!(rig.aligner.recv_timeout(DEADLINE).unwrap_err(), RecvError::Closed);
}

#[test]
fn a_held_barrier_does_not_hide_that_the_server_has_closed() {
    let (mut rig, [mut a]) = Rig::new();
    rig.aligner.add_input(input(1));
    a.marker(1).send("a1");
    a.finish();
    rig.expect(&["started 1"]);
    rig.server.close(DEADLINE).unwrap();
    rig.take(&["1 lost 1", "a1", "end 0", &format!("closed {TARGET}")]);
    assert_eq!(rig.aligner.try_recv().unwrap_err(), RecvError::Closed);
}

#[test]
fn no_channel_follows_an_end_on_a_closed_server() {
    let (mut rig, [mut a, mut b]) = Rig::new();
    a.marker(1);
    b.send("b1");
    [a, b].into_iter().for_each(Source::finish);
    rig.server.close(DEADLINE).unwrap();
    rig.take(&["started 1", "b1", "end 1"]);
    rig.aligner.add_input(input(1));
    rig.take(&["1 lost 1", "end 0", &format!("closed {TARGET}")]);
}

#[test]
fn a_checkpoint_completes_from_what_a_closed_server_still_holds() {
    let (mut rig, [mut a, mut b]) = Rig::new();
    a.marker(1);
    rig.expect(&["started 1"]);
    b.send("b1").marker(1);
    rig.server.close(DEADLINE).unwrap();
    rig.take(&["b1", "aligned 1", "complete 1"]);
}

#[test]
fn an_unaligned_checkpoint_stores_a_finished_inputs_backlog_without_waiting_for_it() {
    let (mut rig, [mut live, mut finished, mut cut]) = Rig::new();
    finished.send("f1").progress(1).send("f2");
    cut.send("c1").marker(1).send("c2");
    [finished, cut].into_iter().for_each(Source::finish);
    live.urgent(1);
    rig.take(&["started 1", "unaligned 1", "complete 1, 1: f1 f2, 2: c1", "f1"]);
    live.urgent(2);
    rig.take(&["started 2", "unaligned 2", "complete 2, 1: f2, 2: c1 c2"]);
}

#[test]
fn an_input_that_finishes_during_an_unaligned_checkpoint_is_not_waited_for_either() {
    let (mut rig, [mut live, mut late]) = Rig::new();
    live.urgent(1);
    rig.expect(&["started 1", "unaligned 1"]);
    // Progress keeps the messages in batches of their own.
    (1..=6).for_each(|time| _ = late.send("m").progress(time));
    late.finish();
    rig.take(&["m", "complete 1, 1: m m m m m m", "m"]);
}

#[test]
fn an_unaligned_checkpoint_waits_for_the_channel_that_follows_a_finished_one() {
    for is_announced in [false, true] {
        let (mut rig, [mut live, mut old]) = Rig::new();
        old.send("o1");
        old.finish();
        let early = (!is_announced).then(|| rig.open(1)).map(|mut new| {
            new.channel.send(b"n1").unwrap();
            wait_until("the server knows of it", || {
                rig.server.stats().channels.iter().filter(|it| it.source.0 == 1).count() == 2
            });
            new
        });
        if is_announced {
            rig.aligner.add_input(input(1));
        }
        live.urgent(1);
        rig.take(&["started 1", "unaligned 1", "o1", "end 1"]);
        rig.aligner.add_input(input(1));
        let mut new = early.unwrap_or_else(|| rig.open(1));
        if is_announced {
            new.send("n1");
        }
        new.marker(1);
        rig.expect(&["n1", "complete 1, 1: o1 n1"]);
    }
}

#[test]
fn a_new_channel_is_stored_behind_the_backlog_of_the_finished_one() {
    let (mut rig, [mut live, mut old, mut slow]) = Rig::new();
    old.send("o1");
    old.finish();
    live.urgent(1);
    rig.take(&["started 1", "unaligned 1", "o1", "end 1"]);
    rig.aligner.add_input(input(1));
    slow.marker(1);
    rig.expect(&[]);
    rig.open(1).send("n1").marker(1);
    rig.take(&["n1", "complete 1, 1: o1 n1"]);
}

#[test]
fn a_queue_that_replaces_another_starts_without_the_old_ones_channels() {
    let (mut rig, [mut old]) = Rig::new();
    old.send("old");
    rig.expect(&["old"]);
    let (_context, server) = serve(ServerConfig::new());
    let queue = server.register_queue(TARGET).unwrap();
    rig.aligner.add_queue(&queue, [TaskId(0)]);
    let mut new = Source::open(&server.local_client(), input(0));
    new.marker(1);
    rig.take(&["started 1", "aligned 1", "complete 1"]);

    // The same queue again replaces nothing.
    rig.aligner.add_queue(&queue, []);
    new.marker(2);
    rig.take(&["started 2", "aligned 2", "complete 2"]);
    new.finish();
    rig.take(&["end 0", "finished"]);
}

#[test]
fn replacing_a_queue_abandons_the_checkpoint_that_held_its_channels() {
    let (mut rig, [mut old, _silent]) = Rig::new();
    old.marker(1);
    rig.expect(&["started 1"]);
    let (_context, server) = serve(ServerConfig::new());
    rig.aligner.add_queue(&server.register_queue(TARGET).unwrap(), [TaskId(0), TaskId(1)]);
    let [mut a, mut b] = [0, 1].map(|source| Source::open(&server.local_client(), input(source)));
    a.send("behind the barrier");
    rig.expect(&["1 lost 0", "behind the barrier"]);
    b.marker(1);
    rig.expect(&[]);
}
