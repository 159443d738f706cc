//! What an unaligned checkpoint stores.

use crate::rig::Rig;
use crate::support::DEADLINE;
use taskwire::checkpoint::{AlignerConfig, Barrier, Event};

#[test]
fn it_stores_the_views_and_what_other_inputs_deliver_meanwhile() {
    let (mut rig, [mut a, mut b]) = Rig::new();
    a.send("a1");
    rig.expect(&["a1"]);
    a.send("a2").urgent(1).send("a3");
    rig.expect(&["started 1", "unaligned 1", "a2", "a3"]);
    b.send("b1");
    rig.expect(&["b1"]);
    b.send("b2").urgent(1).send("b3");
    rig.expect(&["complete 1, 0: a2, 1: b1 b2", "b2", "b3"]);
}

#[test]
fn a_message_that_two_barriers_pass_is_in_both_checkpoints() {
    let (mut rig, [mut only]) = Rig::new();
    only.send("m1").urgent(1).send("m2").urgent(2);
    rig.take(&["started 1", "unaligned 1", "complete 1, 0: m1"]);
    rig.expect(&["started 2", "unaligned 2", "complete 2, 0: m1 m2", "m1", "m2"]);
}

#[test]
fn the_kinds_of_barrier_can_be_mixed() {
    let (mut rig, [mut held, mut urgent, mut late]) = Rig::new();
    held.marker(1).send("h1");
    rig.expect(&["started 1"]);
    urgent.urgent(1);
    rig.expect(&["unaligned 1", "h1"]);
    late.send("l1").marker(1).send("l2");
    rig.expect(&["l1", "complete 1, 2: l1", "l2"]);
}

#[test]
fn the_receiver_can_stop_aligning() {
    let (mut rig, [mut a, mut b]) = Rig::new();
    rig.aligner.stop_aligning();
    a.marker(1).send("a1");
    b.send("b1");
    rig.expect(&["started 1", "b1"]);
    rig.aligner.stop_aligning();
    rig.expect(&["unaligned 1", "a1"]);
    rig.aligner.stop_aligning();
    b.send("b2").marker(1).send("b3");
    rig.expect(&["b2", "complete 1, 1: b2", "b3"]);
}

#[test]
fn an_upgrade_of_a_marker_that_was_taken_stores_nothing() {
    let (mut rig, [mut a, mut b]) = Rig::new();
    a.marker(1).send("a1");
    rig.expect(&["started 1"]);
    assert!(a.strand().upgrade(1).is_empty());
    assert!(matches!(rig.aligner.recv_timeout(DEADLINE), Ok(Event::Snapshot { aligned: false, .. })));
    b.marker(1);
    assert_eq!(stored(&mut rig), 0);
}

#[test]
fn an_upgrade_stops_at_the_marker_in_the_receivers_view() {
    let (mut rig, [mut only]) = Rig::new();
    only.send("m1").marker(1).send("m2").marker(2).send("m3").marker(3).urgent(2);
    rig.take(&["started 2", "unaligned 2", "complete 2, 0: m1 m2"]);
    rig.expect(&["m1", "m2", "m3", "started 3", "aligned 3", "complete 3"]);
}

#[test]
fn an_upgrade_stops_at_the_marker_in_the_senders_view() {
    let (mut rig, [mut only]) = Rig::new();
    // A marker of the engine's own holds the channel.
    only.channel.send_marker(b"hold").unwrap();
    let _held = rig.aligner.recv_timeout(DEADLINE).unwrap();
    only.send("m1").send("m2").strand().channel.send_marker(&Barrier::new(1).encode()).unwrap();
    assert_eq!((only.upgrade(1).len(), stored(&mut rig)), (1, 2));
}

/// How many messages the next complete checkpoint has.
fn stored(rig: &mut Rig) -> usize {
    loop {
        if let Event::Complete(checkpoint) = rig.aligner.recv_timeout(DEADLINE).unwrap() {
            return checkpoint.in_flight().map(|messages| messages.len()).sum();
        }
    }
}

#[test]
fn stored_messages_are_shared() {
    let (mut rig, [mut a, mut b]) = Rig::new();
    a.urgent(1);
    b.send("b1").marker(1);
    rig.take(&["started 1", "unaligned 1"]);
    let (Ok(Event::Batch(batch)), Ok(Event::Complete(checkpoint))) = (rig.aligner.try_recv(), rig.aligner.try_recv())
    else {
        panic!("other events came")
    };
    let stored = checkpoint.in_flight().flat_map(|messages| messages.iter());
    assert!(stored.map(<[u8]>::as_ptr).eq(batch.iter().map(<[u8]>::as_ptr)));
    assert_eq!(checkpoint.size(), 2 + 4 + 128);
}

#[test]
fn a_checkpoint_above_the_limit_is_abandoned_and_its_messages_are_delivered() {
    let (mut rig, [mut a, mut b]) = Rig::with(AlignerConfig::new().max_in_flight(2 + 4 + 128));
    a.send("a12").urgent(1);
    rig.expect(&["started 1", "1 TooLarge", "a12"]);

    a.send("a2").urgent(2);
    rig.expect(&["started 2", "unaligned 2", "a2"]);
    b.send("");
    rig.expect(&["2 TooLarge", ""]);

    a.send("a3").urgent(3);
    b.urgent(3);
    rig.expect(&["started 3", "unaligned 3", "complete 3, 0: a3", "a3"]);
}
