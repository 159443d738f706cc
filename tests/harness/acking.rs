//! Every tracked tuple comes back to its spout, acked or failed.

use crate::kit::*;
use crate::support::KIB;
use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::Instant;
use taskwire::LinkConfig;
use taskwire::harness::{
    Anchor, Collector, Grouping, Next, Stream, TaskResult, Topology, TopologyBuilder, TopologyConfig, WorkerConfig,
};

fn from_numbers(count: u64, config: TopologyConfig) -> (Replaying, TopologyBuilder) {
    let (numbers, mut topology) = (Replaying::new(count), Topology::builder_with("test", config));
    topology.spout("numbers", 1, clones(&numbers));
    (numbers, topology)
}

/// Does `mishandle` to each chosen tuple the first time that it comes.
fn once_each(
    chosen: fn(u64) -> bool,
    mishandle: fn(&mut Collector<()>),
) -> impl FnMut(u64, &mut Collector<()>, usize) -> TaskResult + Clone {
    let mut seen = HashSet::new();
    move |number, out, _| {
        if chosen(number) && seen.insert(number) {
            mishandle(out);
        }
        Ok(())
    }
}

#[test]
fn a_tuple_is_acked_once_and_only_after_its_whole_tree() {
    for (workers, ackers) in [(1, 1), (3, 2)] {
        let (numbers, mut topology) = from_numbers(2000, acking().ackers(ackers).queue_capacity(64));
        topology.bolt("copy", 2, relay::<u64>).input("numbers", Grouping::all());
        let acked = numbers.acked.clone();
        let leaf = bolt(move |number: u64, _: &mut Collector<()>, index| {
            if number.is_multiple_of(500) && index == 1 {
                // Time for an early ack to show.
                std::thread::sleep(10 * MILLISECOND);
                assert!(!acked.all().contains(&number));
            }
            Ok(())
        });
        topology.bolt("leaf", 2, leaf).input("copy", Grouping::all());
        let tasks = run(topology, workers).unwrap();
        assert_eq!((numbers.acked.sorted(), numbers.failed.len()), (below(2000), 0));
        assert!(tasks[..5].iter().map(|task| task.metrics.acked).eq([2000, 2000, 2000, 4000, 4000]));
    }
}

#[test]
fn a_rejection_deep_in_the_tree_fails_the_spouts_tuple_at_once() {
    let (numbers, mut topology) = from_numbers(100, acking());
    topology.bolt("relay", 2, relay::<u64>).input("numbers", Grouping::shuffle());
    topology.bolt("picky", 1, bolt(once_each(|n| n % 40 == 0, Collector::reject))).input("relay", Grouping::shuffle());
    let tasks = run(topology, 3).unwrap();
    assert_eq!((numbers.failed.sorted(), numbers.acked.sorted()), (vec![0, 40, 80], below(100)));
    assert_eq!((tasks[0].metrics.emitted, tasks[0].metrics.failed, tasks[3].metrics.failed), (103, 3, 3));
}

#[test]
fn a_forgotten_tuple_fails_no_sooner_than_the_timeout() {
    let (numbers, mut topology) = from_numbers(1, acking().ack_timeout(200 * MILLISECOND));
    topology.bolt("forgetful", 1, bolt(once_each(|_| true, |out| drop(out.hold())))).input("numbers", Grouping::all());
    let start = Instant::now();
    run(topology, 2).unwrap();
    assert!(start.elapsed() >= 200 * MILLISECOND);
    assert_eq!((numbers.failed.all()[0], numbers.acked.all()), (0, vec![0]));
}

#[test]
fn a_join_ties_its_output_to_all_of_its_inputs_even_to_two_of_one_root() {
    let (numbers, mut topology) = from_numbers(300, acking());
    let twice = bolt(|number: u64, out, _| Ok(out.emit(number).and_then(|()| out.emit(number))?));
    topology.bolt("twice", 1, twice).input("numbers", Grouping::shuffle());
    let held = Arc::new(Mutex::new(Vec::<Anchor>::new()));
    let join = bolt(move |_: u64, out: &mut Collector<u64>, _| {
        let mut held = held.lock().unwrap();
        held.push(out.hold());
        if held.len() == 600 {
            out.emit_anchored(Stream::DEFAULT, 0u64, &mut held)?;
            held.drain(..).for_each(|anchor| out.ack(anchor));
        }
        Ok(())
    });
    topology.bolt("join", 1, join).input("twice", Grouping::global());
    topology.bolt("relay", 1, relay::<u64>).input("join", Grouping::shuffle());
    topology.bolt("picky", 1, bolt(once_each(|_| true, Collector::reject))).input("relay", Grouping::shuffle());
    run(topology, 2).unwrap();
    assert_eq!((numbers.failed.sorted(), numbers.acked.sorted()), (below(300), below(300)));
}

#[test]
fn the_failure_of_an_unanchored_tuple_does_not_reach_the_spout() {
    let (numbers, mut topology) = from_numbers(10, acking());
    let cut =
        bolt(|number: u64, out: &mut Collector<u64>, _| Ok(out.emit_anchored(Stream::DEFAULT, number, &mut [])?));
    topology.bolt("cut", 1, cut).input("numbers", Grouping::shuffle());
    topology.bolt("picky", 1, bolt(once_each(|_| true, Collector::reject))).input("cut", Grouping::shuffle());
    let tasks = run(topology, 2).unwrap();
    assert_eq!((numbers.failed.len(), numbers.acked.len(), tasks[2].metrics.failed), (0, 10, 10));
}

#[test]
fn a_tuple_that_nobody_follows_is_acked_all_the_same() {
    for config in [acking(), TopologyConfig::new().max_pending(1)] {
        let (numbers, topology) = from_numbers(50, config);
        run(topology, 2).unwrap();
        assert_eq!(numbers.acked.all(), below(50));
    }
}

#[test]
fn a_spout_never_has_more_pending_than_its_cap() {
    let (numbers, mut topology) = from_numbers(500, acking().max_pending(10));
    let (acked, held) = (numbers.acked.clone(), Arc::new(Mutex::new(Vec::new())));
    let in_tens = bolt(move |number: u64, out: &mut Collector<()>, _| {
        assert!(number < acked.len() as u64 + 10);
        let mut held = held.lock().unwrap();
        held.push(out.hold());
        if held.len() == 10 {
            held.drain(..).for_each(|anchor| out.ack(anchor));
        }
        Ok(())
    });
    topology.bolt("in tens", 1, in_tens).input("numbers", Grouping::shuffle());
    run(topology, 2).unwrap();
    assert_eq!(numbers.acked.len(), 500);
}

#[test]
fn acks_flow_back_through_a_topology_whose_every_queue_is_full() {
    let (numbers, mut topology) = from_numbers(10_000, acking().max_pending(usize::MAX).queue_capacity(8));
    topology.bolt("relay", 2, relay::<u64>).input("numbers", Grouping::shuffle());
    topology.bolt("sink", 2, sink(drop::<u64>)).input("relay", Grouping::shuffle());
    run(topology, 2).unwrap();
    assert_eq!(numbers.acked.sorted(), below(10_000));
}

#[test]
fn more_acks_in_one_call_than_fit_in_a_message_all_arrive() {
    const COUNT: u64 = 5000;
    let (numbers, mut topology) = from_numbers(COUNT, acking());
    let held = Arc::new(Mutex::new(Vec::new()));
    let hoard = bolt(move |_: u64, out: &mut Collector<()>, _| {
        let mut held = held.lock().unwrap();
        held.push(out.hold());
        if held.len() as u64 == COUNT {
            held.drain(..).for_each(|anchor| out.ack(anchor));
        }
        Ok(())
    });
    topology.bolt("hoard", 1, hoard).input("numbers", Grouping::global());
    let config = WorkerConfig::new().link(LinkConfig::new().max_message_size(64 * KIB));
    outcome(&topology.build().unwrap().start_with(2, config).unwrap()).unwrap();
    assert_eq!(numbers.acked.sorted(), below(COUNT));
}

#[test]
fn without_ackers_the_failure_of_what_descends_from_a_tracked_tuple_stops_the_topology() {
    let failures: [fn(&mut Collector<()>); 2] = [Collector::reject, |out| {
        let anchor = out.hold();
        out.fail(anchor);
    }];
    for (failure, workers) in failures.into_iter().zip([1, 3]) {
        let (_, mut topology) = from_numbers(10, TopologyConfig::new());
        topology.bolt("relay", 1, relay::<u64>).input("numbers", Grouping::shuffle());
        topology.bolt("picky", 1, bolt(once_each(|n| n == 7, failure))).input("relay", Grouping::shuffle());
        let error = run(topology, workers).unwrap_err().to_string();
        assert!(error.starts_with("task picky[0] failed") && error.contains("no `ackers`"), "{error}");
    }
}

#[test]
fn a_failed_tuple_stops_the_topology_if_its_spout_does_not_implement_fail() {
    let mut topology = Topology::builder_with("test", acking());
    topology.spout("one", 1, spout(|out| Ok(out.emit_tracked(1u64, 7).map(|()| Next::Done)?)));
    topology.bolt("picky", 1, bolt(once_each(|_| true, Collector::reject))).input("one", Grouping::shuffle());
    let error = run(topology, 2).unwrap_err().to_string();
    assert!(error.starts_with("task one[0] failed: tuple 7 has failed"), "{error}");
}
