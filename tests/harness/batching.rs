//! A bolt that holds its tuples is told when its input has ended.

use crate::kit::*;
use crate::support::{DEADLINE, wait_until};
use taskwire::harness::{Anchor, Bolt, Collector, Grouping, Next, Stream, TaskResult, Topology, TopologyConfig};

/// Passes its tuples on, and acks them, only at the end of its input.
struct Batching {
    held: Vec<(u64, Anchor)>,
    calls: Log<&'static str>,
}

fn batching(calls: &Log<&'static str>) -> impl Fn() -> Batching + use<> {
    let calls = calls.clone();
    move || Batching { held: Vec::new(), calls: calls.clone() }
}

impl Bolt for Batching {
    type Input = u64;
    type Output = u64;

    fn execute(&mut self, number: u64, out: &mut Collector<u64>) -> TaskResult {
        self.calls.push("execute");
        self.held.push((number, out.hold()));
        Ok(())
    }

    fn end_of_input(&mut self, out: &mut Collector<u64>) -> TaskResult {
        self.calls.push("end");
        for (number, mut anchor) in self.held.drain(..) {
            out.emit_anchored(Stream::DEFAULT, number, std::slice::from_mut(&mut anchor))?;
            out.ack(anchor);
        }
        Ok(())
    }

    fn finish(&mut self, _: &mut Collector<u64>) -> TaskResult {
        self.calls.push("finish");
        Ok(())
    }
}

#[test]
fn each_bolt_of_a_chain_is_told_once_after_all_of_its_input() {
    let threads = acking().serialize_threads(1).deserialize_threads(2);
    for (config, workers) in [(acking(), 1), (acking(), 3), (threads, 3), (TopologyConfig::new(), 2)] {
        let (numbers, calls, mut topology) = (Replaying::new(500), Log::new(), Topology::builder_with("test", config));
        topology.spout("numbers", 2, clones(&numbers));
        topology.bolt("first", 2, batching(&Log::new())).input("numbers", Grouping::shuffle());
        topology.bolt("second", 1, batching(&calls)).input("first", Grouping::global());
        run(topology, workers).unwrap();
        assert_eq!(calls.all(), [vec!["execute"; 1000], vec!["end", "finish"]].concat());
        assert_eq!((numbers.acked.len(), numbers.failed.len()), (1000, 0));
    }
}

#[test]
fn it_is_told_again_after_replays() {
    let (numbers, mut topology) = (Replaying::new(100), Topology::builder_with("test", acking()));
    topology.spout("numbers", 1, clones(&numbers));
    topology.bolt("first", 1, batching(&Log::new())).input("numbers", Grouping::shuffle());
    topology.bolt("second", 1, batching(&Log::new())).input("first", Grouping::shuffle());
    let mut rejections = 0..3;
    let picky = bolt(move |number: u64, out: &mut Collector<()>, _| {
        if number == 7 && rejections.next().is_some() {
            out.reject();
        }
        Ok(())
    });
    topology.bolt("picky", 1, picky).input("second", Grouping::shuffle());
    run(topology, 2).unwrap();
    assert_eq!((numbers.acked.sorted(), numbers.failed.all()), (below(100), vec![7; 3]));
}

#[test]
fn a_graceful_shutdown_ends_the_input_too() {
    let (calls, mut topology) = (Log::new(), Topology::builder_with("test", acking()));
    let once = spout(|out| Ok(out.emit_tracked(1u64, 1).map(|()| Next::Idle)?));
    topology.spout("once", 1, once);
    topology.bolt("batch", 1, batching(&calls)).input("once", Grouping::shuffle());
    let running = topology.build().unwrap().start(2).unwrap();
    wait_until("the tuple is held", || calls.len() == 1);
    assert_eq!(running.shutdown(DEADLINE).unwrap()[0].metrics.acked, 1);
    assert_eq!(calls.all(), ["execute", "end", "finish"]);
}

#[test]
fn a_finite_branch_is_told_while_another_spout_goes_on() {
    for config in [TopologyConfig::new(), acking()] {
        let (calls, mut topology) = (Log::new(), Topology::builder_with("test", config));
        topology.spout("finite", 1, emitting(0..1u64));
        topology.bolt("batch", 1, batching(&calls)).input("finite", Grouping::shuffle());
        topology.spout("endless", 1, spout::<u64, _>(|_| Ok(Next::Idle)));
        let _running = topology.build().unwrap().start(2).unwrap();
        wait_until("the bolt is told", || calls.all() == ["execute", "end"]);
    }
}
