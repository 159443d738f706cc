//! The encoding, alignment, and barriers that come twice, late or early.

use crate::rig::Rig;
use taskwire::checkpoint::{Barrier, Event};
use taskwire::{Delivery, RecvError};

#[test]
fn the_encoding_is_fixed() {
    let (barrier, bytes) = (Barrier::new(0x0102_0304_0506_0708), b"\xffbarrier\x08\x07\x06\x05\x04\x03\x02\x01");
    assert_eq!(barrier.encode(), bytes);
    assert_eq!(Barrier::decode(bytes), Some(barrier));
    assert_eq!(Barrier::decode(&[&bytes[..], b"from a later version"].concat()), Some(barrier));
    assert!((0..bytes.len()).all(|len| Barrier::decode(&bytes[..len]).is_none()));
    assert_eq!(Barrier::decode(b"_barrier12345678"), None);
}

#[test]
fn an_input_is_held_until_the_last_barrier() {
    let (mut rig, [mut a, mut b]) = Rig::new();
    for id in [0, 1, u64::MAX] {
        a.send("a1").marker(id).send("a2");
        rig.expect(&["a1", &format!("started {id}")]);
        b.send("b1").marker(id);
        rig.expect(&["b1", &format!("aligned {id}"), &format!("complete {id}"), "a2"]);
    }
}

#[test]
fn a_repeated_or_stale_barrier_counts_for_nothing_and_holds_nothing() {
    let (mut rig, [mut a, mut b, mut c]) = Rig::new();
    a.urgent(5).urgent(5).marker(5).send("a1");
    rig.expect(&["started 5", "unaligned 5", "a1"]);
    b.marker(4).urgent(3).send("b1").marker(5).marker(5);
    rig.expect(&["b1"]);
    c.marker(5).marker(5).send("c1");
    rig.expect(&["complete 5, 1: b1", "c1"]);
    a.urgent(5);
    rig.expect(&[]);
}

#[test]
fn an_input_that_skips_a_barrier_supersedes_its_checkpoint() {
    let (mut rig, [mut a, mut b]) = Rig::new();
    a.marker(1).send("a1").marker(2);
    rig.expect(&["started 1"]);
    b.marker(2).send("b1");
    rig.take(&["1 superseded by 2", "started 2", "a1", "aligned 2", "complete 2", "b1"]);
}

#[test]
fn a_later_urgent_barrier_supersedes_an_alignment() {
    let (mut rig, [mut a, mut b]) = Rig::new();
    a.marker(1).send("a1");
    rig.expect(&["started 1"]);
    a.urgent(2);
    rig.expect(&["1 superseded by 2", "started 2", "unaligned 2", "a1"]);
    b.marker(1).send("b1").marker(2);
    rig.expect(&["b1", "complete 2, 0: a1, 1: b1"]);
}

#[test]
fn a_fast_inputs_next_marker_waits_for_the_slow_one() {
    let (mut rig, [mut fast, mut slow]) = Rig::new();
    fast.urgent(1).send("f1").marker(2).send("f2");
    rig.expect(&["started 1", "unaligned 1", "f1"]);
    slow.send("s1").marker(1);
    rig.expect(&["s1", "complete 1, 1: s1", "started 2"]);
    slow.marker(2);
    rig.expect(&["aligned 2", "complete 2", "f2"]);
}

#[test]
fn a_waiting_marker_can_be_upgraded() {
    let (mut rig, [mut fast, mut slow]) = Rig::new();
    fast.urgent(1).marker(2).send("f1");
    rig.expect(&["started 1", "unaligned 1"]);
    fast.urgent(2);
    rig.expect(&["1 superseded by 2", "started 2", "unaligned 2", "f1"]);
    slow.marker(1).marker(2);
    rig.expect(&["complete 2"]);
}

#[test]
fn abandoning_lets_the_inputs_flow_and_ignores_the_other_barriers() {
    let (mut rig, [mut a, mut b]) = Rig::new();
    a.marker(2).send("a1");
    rig.expect(&["started 2"]);
    rig.aligner.abandon(Barrier::new(1));
    rig.expect(&[]);
    rig.aligner.abandon(Barrier::new(2));
    rig.expect(&["2 Requested", "a1"]);

    rig.aligner.abandon(Barrier::new(3));
    b.marker(2).marker(3).send("b1").marker(4);
    rig.expect(&["b1", "started 4"]);
}

#[test]
fn a_checkpoint_whose_snapshot_fails_does_not_complete() {
    let (mut rig, [mut only]) = Rig::new();
    only.marker(1);
    rig.take(&["started 1", "aligned 1"]);
    rig.aligner.abandon(Barrier::new(1));
    rig.expect(&["1 Requested"]);
}

#[test]
fn a_marker_that_is_no_barrier_is_the_engines_to_hold() {
    let (mut rig, [mut only]) = Rig::new();
    only.channel.send_marker(b"mine").unwrap();
    only.channel.send_urgent(b"mine too").unwrap();
    only.send("after");
    rig.take(&["other 0"]);
    let Ok(Event::Other(Delivery::Marker(marker))) = rig.aligner.try_recv() else { panic!("no marker") };
    assert_eq!((marker.payload(), rig.aligner.try_recv().unwrap_err()), (&b"mine"[..], RecvError::Empty));
    drop(marker);
    rig.expect(&["after"]);
}
