//! What has to get through although queues are full, and what keeps them short.

use crate::kit::*;
use crate::support::{DEADLINE, KIB, MIB, wait_until};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::task::Waker;
use std::thread;
use taskwire::harness::{
    Bolt, Collector, Grouping, Next, Running, Spout, SpoutCollector, TaskContext, TaskResult, TaskStatus, Topology,
    TopologyConfig,
};

/// Opens the gate and only then stops the topology, also when the test fails.
struct Jam(Gate, Running);

impl Drop for Jam {
    fn drop(&mut self) {
        self.0.open();
    }
}

/// Wakes itself in every tick, and emits so many tuples there.
struct Restless {
    waker: Waker,
    per_tick: u64,
}

impl Bolt for Restless {
    type Input = u64;
    type Output = u64;

    fn prepare(&mut self, context: &TaskContext) -> TaskResult {
        self.waker = context.waker().clone();
        self.waker.wake_by_ref();
        Ok(())
    }

    fn execute(&mut self, _: u64, _: &mut Collector<u64>) -> TaskResult {
        Ok(())
    }

    fn tick(&mut self, out: &mut Collector<u64>) -> TaskResult {
        self.waker.wake_by_ref();
        Ok((0..self.per_tick).try_for_each(|number| out.emit(number))?)
    }
}

#[test]
fn a_bolt_that_keeps_waking_itself_gets_its_tuples_and_ends() {
    for (per_tick, workers) in [(0, 1), (0, 2), (50, 1), (50, 3)] {
        let mut topology = Topology::builder_with("test", TopologyConfig::new().queue_capacity(16));
        topology.spout("numbers", 1, emitting(0..300u64));
        let restless = move || Restless { waker: Waker::noop().clone(), per_tick };
        topology.bolt("restless", 1, restless).input("numbers", Grouping::shuffle());
        topology.bolt("sink", 1, sink(drop::<u64>)).input("restless", Grouping::shuffle());
        assert_eq!(run(topology, workers).unwrap()[1].metrics.executed, 300);
    }
}

#[test]
fn a_failure_and_a_deactivation_reach_a_spout_that_waits_for_room() {
    for workers in [1, 2] {
        let (numbers, gate, rejecting) = (Replaying::new(1 << 20), Gate::default(), Gate::default());
        let mut topology = Topology::builder_with("test", acking().queue_capacity(16).max_pending(usize::MAX));
        topology.spout("numbers", 1, clones(&numbers));
        let (stall, go) = (gate.clone(), rejecting.clone());
        let stalling = bolt(move |number: u64, out: &mut Collector<()>, _| {
            if number == 0 && !stall.is_open() {
                go.pass();
                out.reject();
            } else {
                stall.pass();
            }
            Ok(())
        });
        topology.bolt("stalling", 1, stalling).input("numbers", Grouping::shuffle());
        let jam = Jam(gate, topology.build().unwrap().start_with(workers, narrow(watched().0)).unwrap());
        await_standstill(&jam.1);
        rejecting.open();
        wait_until("the spout hears of the failure", || numbers.failed.all() == [0]);
        jam.1.deactivate();
        wait_until("the spout is inactive", || jam.1.tasks()[0].status == TaskStatus::Inactive);
    }
}

#[test]
fn a_deactivation_reaches_a_spout_whose_one_large_tuple_has_no_room() {
    let (gate, mut topology) =
        (Gate::default(), Topology::builder_with("test", TopologyConfig::new().queue_capacity(16)));
    topology.spout("large", 1, emitting(std::iter::repeat(vec![0; 2 * MIB])));
    let stall = gate.clone();
    topology.bolt("stalled", 1, sink(move |_: Vec<u8>| stall.pass())).input("large", Grouping::all());
    let jam = Jam(gate, topology.build().unwrap().start_with(2, narrow(watched().0)).unwrap());
    await_standstill(&jam.1);
    jam.1.deactivate();
    wait_until("the spout is inactive", || jam.1.tasks()[0].status == TaskStatus::Inactive);
}

/// Waits until the first task has emitted something, and then nothing for a while. Returns how much.
fn await_standstill(running: &Running) -> u64 {
    let (mut last, mut looks) = (0, 0);
    wait_until("the spout stands still", || {
        let emitted = running.tasks()[0].metrics.emitted;
        looks = if std::mem::replace(&mut last, emitted) == emitted && emitted > 0 { looks + 1 } else { 0 };
        looks > 100
    });
    last
}

#[test]
fn a_failure_leaves_a_quick_bolt_before_its_next_call() {
    let (numbers, mut topology) = (Replaying::new(10_000), Topology::builder_with("test", acking()));
    topology.spout("numbers", 1, clones(&numbers));
    let (failed, mut rejected) = (numbers.failed.clone(), 0);
    let turning_slow = bolt(move |number: u64, out: &mut Collector<()>, _| {
        wait_until("the spout has heard", || failed.len() == rejected);
        if number == 1000 * rejected as u64 + 999 {
            out.reject();
            rejected += 1;
        }
        Ok(())
    });
    topology.bolt("turning slow", 1, turning_slow).input("numbers", Grouping::shuffle());
    run(topology, 2).unwrap();
    assert_eq!(numbers.failed.len(), 10);
}

#[test]
fn a_bolt_that_waits_for_room_still_gets_its_ticks() {
    struct Forwarding(Log<()>);

    impl Bolt for Forwarding {
        type Input = u64;
        type Output = u64;

        fn execute(&mut self, number: u64, out: &mut Collector<u64>) -> TaskResult {
            Ok(out.emit(number)?)
        }

        fn tick(&mut self, _: &mut Collector<u64>) -> TaskResult {
            self.0.push(());
            Ok(())
        }
    }

    let (ticks, gate) = (Log::new(), Gate::default());
    let mut topology = Topology::builder_with("test", TopologyConfig::new().queue_capacity(16));
    topology.spout("numbers", 1, emitting(0u64..));
    let (log, stall) = (ticks.clone(), gate.clone());
    topology.bolt("relay", 1, move || Forwarding(log.clone())).input("numbers", Grouping::all()).tick(MILLISECOND);
    topology.bolt("stalled", 1, sink(move |_: u64| stall.pass())).input("relay", Grouping::all());
    let jam = Jam(gate, topology.build().unwrap().start(1).unwrap());
    let (emitted, before) = (await_standstill(&jam.1), ticks.len());
    wait_until("more ticks come", || ticks.len() > before + 50);
    assert!(emitted < 100 && jam.1.tasks()[0].metrics.emitted < 100);
}

#[test]
fn one_call_that_emits_large_tuples_waits_for_room_even_with_mail() {
    let (gate, mut topology) = (Gate::default(), Topology::builder("test"));
    let flood = spout(|out| {
        (0..100).try_for_each(|_| out.emit(vec![0; MIB / 4]))?;
        Ok(Next::Done)
    });
    topology.spout("flood", 1, flood);
    let stall = gate.clone();
    topology.bolt("stalled", 1, sink(move |_: Vec<u8>| stall.pass())).input("flood", Grouping::all());
    let jam = Jam(gate, topology.build().unwrap().start_with(2, narrow(watched().0)).unwrap());
    await_standstill(&jam.1);
    jam.1.deactivate();
    assert!(await_standstill(&jam.1) < 50);
}

#[test]
fn a_full_remote_target_does_not_hold_back_what_is_left_for_another() {
    const LARGE: usize = 256 * KIB;
    for (threads, free) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
        let config = TopologyConfig::new().queue_capacity(64).serialize_threads(threads);
        let (gates, mut topology) = ([Gate::default(), Gate::default()], Topology::builder_with("test", config));
        topology.spout("flood", 1, emitting(std::iter::repeat_n(vec![0; LARGE], 1000)));
        let (shared, executed) = (gates.clone(), Arc::new(AtomicU64::new(0)));
        let count = executed.clone();
        let stalled = bolt(move |_: Vec<u8>, _: &mut Collector<()>, index| {
            shared[index].pass();
            count.fetch_add(1, SeqCst);
            Ok(())
        });
        topology.bolt("stalled", 2, stalled).input("flood", Grouping::all());
        let running = topology.build().unwrap().start_with(3, narrow(watched().0)).unwrap();
        let jam = Jam(gates[1 - free].clone(), running);
        await_standstill(&jam.1);
        gates[free].open();
        wait_until("the free task has all", || executed.load(SeqCst) == jam.1.tasks()[0].metrics.emitted);
    }
}

/// A bolt that takes 2 ms for each of 500 tuples, which time out after 400 ms.
fn overrun(config: TopologyConfig, workers: usize) -> (Replaying, Running) {
    let numbers = Replaying::new(500);
    let mut topology = Topology::builder_with("test", config.ackers(1).ack_timeout(400 * MILLISECOND));
    topology.spout("numbers", 1, clones(&numbers));
    let failed = numbers.failed.clone();
    let slow = sink(move |number: u64| {
        // However late the spout runs, the bolt does not finish first.
        wait_until("some have timed out", || number != 300 || failed.len() > 0);
        thread::sleep(2 * MILLISECOND);
    });
    topology.bolt("slow", 1, slow).input("numbers", Grouping::shuffle());
    (numbers, topology.build().unwrap().start(workers).unwrap())
}

#[test]
fn a_backlog_longer_than_the_timeout_causes_no_storm_of_replays() {
    for (numbers, running) in [1, 2].map(|workers| overrun(TopologyConfig::new(), workers)) {
        let slow = outcome(&running).unwrap().remove(1).metrics;
        assert_eq!(numbers.acked.sorted(), below(500));
        assert!(slow.skipped > 0 && slow.executed < 1000, "{slow:?}");
        assert_eq!(slow.skipped + slow.executed, 500 + numbers.failed.len() as u64);
    }
}

/// Logs the tuples that fail, and replays none.
#[derive(Clone)]
struct Resigned(std::ops::Range<u64>, Log<u64>);

impl Spout for Resigned {
    type Output = u64;

    fn next_tuple(&mut self, out: &mut SpoutCollector<u64>) -> TaskResult<Next> {
        let Some(number) = self.0.next() else { return Ok(Next::Done) };
        out.emit_tracked(number, number)?;
        Ok(Next::More)
    }

    fn fail(&mut self, id: u64) -> TaskResult {
        self.1.push(id);
        Ok(())
    }
}

#[test]
fn tuples_that_time_out_in_a_queue_are_executed_if_their_spout_does_not_replay() {
    let (failed, mut topology) = (Log::new(), Topology::builder_with("test", acking().ack_timeout(20 * MILLISECOND)));
    topology.spout("numbers", 1, clones(&Resigned(0..100, failed.clone())));
    let stalled = sink(move |_: u64| wait_until("most have timed out", || failed.len() >= 50));
    topology.bolt("stalled", 1, stalled).input("numbers", Grouping::shuffle());
    assert_eq!(run(topology, 1).unwrap()[1].metrics.executed, 100);
}

#[test]
fn after_timeouts_a_spout_keeps_fewer_tuples_pending() {
    let config = acking().ack_timeout(100 * MILLISECOND).max_pending(2000).skip_timed_out(true);
    let mut topology = Topology::builder_with("test", config);
    topology.spout("endless", 1, || Resigned(0..u64::MAX, Log::new()));
    topology.bolt("slow", 1, sink(|_: u64| thread::sleep(MILLISECOND))).input("endless", Grouping::shuffle());
    let running = topology.build().unwrap().start(1).unwrap();
    let mut acked_before = 0;
    wait_until("few are pending while many are acked", || {
        let spout = running.tasks().remove(0).metrics;
        if spout.failed == 0 || spout.emitted > spout.acked + spout.failed + 500 {
            acked_before = spout.acked;
        }
        spout.acked > acked_before + 100
    });
}

#[test]
fn tuples_that_have_timed_out_are_executed_if_skipping_is_off() {
    let (numbers, running) = overrun(TopologyConfig::new().skip_timed_out(false), 2);
    wait_until("tuples have timed out", || numbers.failed.len() > 0);
    let tasks = running.shutdown(DEADLINE).unwrap();
    assert_eq!((tasks[1].metrics.skipped, tasks[1].metrics.executed), (0, tasks[0].metrics.emitted));
}

#[test]
fn a_target_delay_keeps_few_tuples_before_a_slow_bolt() {
    let threads = TopologyConfig::new().serialize_threads(1).deserialize_threads(1);
    let cases = [(TopologyConfig::new(), 1), (TopologyConfig::new(), 3), (threads, 3)].map(|(config, workers)| {
        let (relief, mut topology) =
            (Gate::default(), Topology::builder_with("test", config.target_delay(20 * MILLISECOND)));
        topology.spout("source", 1, emitting(std::iter::repeat([0u8; 100])));
        topology.bolt("relay", 1, relay::<[u8; 100]>).input("source", Grouping::shuffle());
        let relieved = relief.clone();
        let slow = sink(move |_: [u8; 100]| {
            if !relieved.is_open() {
                thread::sleep(MILLISECOND);
            }
        });
        topology.bolt("slow", 1, slow).input("relay", Grouping::shuffle());
        (relief, topology.build().unwrap().start(workers).unwrap())
    });
    for (relief, running) in cases {
        let counts =
            || running.tasks().into_iter().map(|it| (it.metrics.emitted, it.metrics.executed)).collect::<Vec<_>>();
        wait_until("the bolt has had many", || counts()[2].1 > 300);
        // Without the setting there are over 6,000 on one worker, and over 100,000 on three.
        let ahead = counts()[0].0.saturating_sub(counts()[2].1);
        assert!(ahead < 500, "{ahead} tuples lie before the bolt");
        relief.open();
        let tasks = running.shutdown(DEADLINE).unwrap();
        assert_eq!(tasks[2].metrics.executed, tasks[0].metrics.emitted);
    }
}
