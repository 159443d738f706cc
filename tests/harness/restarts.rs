//! With acking, a topology goes on when a lost worker is back. No test here reaches the ack timeout.

use crate::cluster::Cluster;
use crate::kit::*;
use crate::support::proxy::Proxy;
use crate::support::{DEADLINE, loopback, wait_until};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;
use taskwire::harness::{
    Anchor, Bolt, Collector, DirectoryStore, Grouping, Next, RunError, Running, SpoutCollector, TaskResult, TaskStatus,
    Topology, TopologyBuilder, TopologyConfig, WorkerConfig,
};
use taskwire::{ClientConfig, LinkConfig, LostReason};

#[test]
fn tuples_that_were_lost_with_any_other_worker_are_replayed_without_a_timeout() {
    // One task on each: the spout, the relay, the sink and the acker.
    for doomed in 1..4 {
        let (numbers, is_back, mut topology) =
            (Replaying::new(1000), Gate::default(), Topology::builder_with("test", acking().max_pending(100)));
        topology.spout("numbers", 1, clones(&numbers));
        topology.bolt("relay", 1, relay::<u64>).input("numbers", Grouping::shuffle());
        let (back, held) = (is_back.clone(), Log::new());
        let log = held.clone();
        let forgetful = bolt(move |number: u64, out: &mut Collector<()>, _| {
            if number >= 200 && !back.is_open() {
                drop(out.hold());
                log.push(());
            }
            Ok(())
        });
        topology.bolt("sink", 1, forgetful).input("relay", Grouping::shuffle());
        let mut cluster = Cluster::start(topology.build().unwrap(), 4);
        wait_until("the spout is at its limit", || held.len() == 100);
        cluster.kill(doomed, || is_back.open());
        cluster.restart(doomed);
        cluster.finish();
        assert_eq!(numbers.acked.sorted(), below(1000));
        // Each of the three other workers fails what is pending when it has reached the new one.
        assert!(numbers.failed.all()[..100] == Vec::from_iter(200..300) && numbers.failed.len() <= 300);
    }
}

#[test]
fn a_bolt_that_survives_skips_the_backlog_that_its_spout_has_given_up() {
    let (numbers, gate, mut topology) =
        (Replaying::new(1000), Gate::default(), Topology::builder_with("test", acking()));
    topology.spout("numbers", 1, clones(&numbers));
    topology.bolt("doomed", 1, sink(drop::<u64>)).input("numbers", Grouping::all());
    let stall = gate.clone();
    topology.bolt("stalled", 1, sink(move |_: u64| stall.pass())).input("numbers", Grouping::all());
    let mut cluster = Cluster::start(topology.build().unwrap(), 2);
    wait_until("all are on their way", || cluster.worker(1).tasks()[0].metrics.executed == 1000);
    cluster.kill(1, || ());
    cluster.restart(1);
    wait_until("all are replayed", || cluster.worker(0).tasks()[0].metrics.emitted == 2000);
    gate.open();
    let stalled = cluster.finish().remove(2).metrics;
    assert!(stalled.skipped >= 999 && stalled.skipped + stalled.executed == 2000, "{stalled:?}");
}

#[test]
fn a_restarted_spout_loses_none_of_its_new_tuples() {
    let (numbers, held, mut topology) = (Replaying::new(2000), Log::new(), Topology::builder_with("test", acking()));
    topology.spout("numbers", 1, clones(&numbers));
    topology.bolt("sink", 1, forgetful(&held, 2000)).input("numbers", Grouping::shuffle());
    let mut cluster = Cluster::start(topology.build().unwrap(), 3);
    wait_until("the first spout has emitted all", || held.len() == 2000);
    cluster.kill(0, || ());
    cluster.restart(0);
    cluster.finish();
    assert_eq!((numbers.acked.sorted(), numbers.failed.len()), (below(2000), 0));
}

#[test]
fn a_spout_is_not_activated_until_every_worker_has_dialled_its_own() {
    let (numbers, mut topology) = (Replaying::new(10), Topology::builder_with("test", acking()));
    topology.spout("numbers", 1, clones(&numbers));
    // The spout's worker is the master's and the acker's too, so nothing else needs the missing link.
    topology.bolt("sink", 1, sink(drop::<u64>)).input("numbers", Grouping::shuffle());
    topology.spout("other", 1, emitting(0..10u64));
    let topology = topology.build().unwrap();
    let workers = [0, 1, 2].map(|index| topology.bind(index, loopback()).unwrap());
    let (table, missing) = (workers.each_ref().map(|worker| worker.local_addr()), Proxy::without_target());
    let tables = [table, [table[0], table[1], missing.address()], table];
    let running = Vec::from_iter(workers.into_iter().zip(tables).map(|(worker, table)| worker.start(table).unwrap()));
    wait_until("the first spout is through", || numbers.acked.len() == 10);
    let dials = missing.connections_accepted();
    wait_until("some time has passed", || missing.connections_accepted() > dials + 1);
    let other = &running[2].tasks()[0];
    assert_eq!((other.status, other.metrics.emitted), (TaskStatus::Inactive, 0));
    missing.set_target(Some(table[2]));
    assert_eq!(outcome(&running[2]).unwrap()[0].metrics.emitted, 10);
}

/// Holds its tuples until its input ends. The first `finish` of all waits for the gate.
#[derive(Clone, Default)]
struct Lingering {
    finishes: Arc<AtomicU64>,
    gate: Gate,
}

struct Batching(Lingering, Vec<Anchor>);

impl Bolt for Batching {
    type Input = u64;
    type Output = u64;

    fn execute(&mut self, _: u64, out: &mut Collector<u64>) -> TaskResult {
        self.1.push(out.hold());
        Ok(())
    }

    fn end_of_input(&mut self, out: &mut Collector<u64>) -> TaskResult {
        self.1.drain(..).for_each(|anchor| out.ack(anchor));
        Ok(())
    }

    fn finish(&mut self, _: &mut Collector<u64>) -> TaskResult {
        if self.0.finishes.fetch_add(1, SeqCst) == 0 {
            self.0.gate.pass();
        }
        Ok(())
    }
}

#[test]
fn the_loss_of_any_worker_in_the_final_drain_is_no_success() {
    for doomed in 0..4 {
        let (numbers, lingering) = (Replaying::new(100), Lingering::default());
        let (shared, mut topology) = (lingering.clone(), Topology::builder_with("test", acking()));
        topology.spout("numbers", 1, clones(&numbers));
        topology.bolt("batch", 1, move || Batching(shared.clone(), Vec::new())).input("numbers", Grouping::shuffle());
        topology.bolt("sink", 1, sink(drop::<u64>)).input("batch", Grouping::shuffle());
        let mut cluster = Cluster::start(topology.build().unwrap(), 4);
        wait_until("the drain has begun", || lingering.finishes.load(SeqCst) == 1);
        cluster.kill(doomed, || {
            if doomed == 1 {
                lingering.gate.open();
            }
        });
        cluster.restart(doomed);
        let survivors = Vec::from_iter((0..4).filter(|&worker| worker != doomed).map(|worker| cluster.worker(worker)));
        wait_until("the others end", || survivors.iter().all(|worker| worker.has_ended()));
        lingering.gate.open();
        for error in survivors.iter().map(|worker| worker.wait().unwrap_err().to_string()) {
            assert!(error.contains(&format!("worker {doomed} was lost")), "{error}");
        }
    }
}

#[test]
fn a_restarted_bolt_learns_that_its_input_has_ended() {
    let (numbers, stall, lingering) = (Replaying::new(100), Gate::default(), Lingering::default());
    lingering.gate.open();
    let mut topology = Topology::builder_with("test", acking());
    topology.spout("numbers", 1, clones(&numbers));
    topology.bolt("batch", 1, move || Batching(lingering.clone(), Vec::new())).input("numbers", Grouping::all());
    let gate = stall.clone();
    topology.bolt("stalled", 1, sink(move |_: u64| gate.pass())).input("numbers", Grouping::all());
    let mut cluster = Cluster::start(topology.build().unwrap(), 4);
    wait_until("the first batch is acked", || cluster.worker(1).tasks()[0].metrics.acked == 100);
    cluster.kill(1, || ());
    cluster.restart(1);
    wait_until("the replays are acked too", || cluster.worker(1).tasks()[0].metrics.acked >= 100);
    stall.open();
    cluster.finish();
    assert_eq!(numbers.acked.sorted(), below(100));
}

#[test]
fn after_a_loss_that_may_have_taken_untracked_tuples_the_topology_goes_on_but_its_end_is_no_success() {
    let (seen, gate, mut topology) = (Log::new(), Gate::default(), Topology::builder_with("test", acking()));
    let end = gate.clone();
    let untracked = spout(move |out| {
        out.emit(0u64)?;
        Ok(if end.is_open() { Next::Done } else { Next::IdleFor(MILLISECOND) })
    });
    topology.spout("untracked", 1, untracked);
    topology.bolt("sink", 1, logging::<u64>(&seen)).input("untracked", Grouping::all());
    let mut cluster = Cluster::start(topology.build().unwrap(), 2);
    wait_until("tuples flow", || seen.len() > 0);
    cluster.kill(1, || ());
    cluster.restart(1);
    wait_until("they flow again", || cluster.worker(1).tasks()[0].metrics.executed > 0);
    gate.open();
    assert!(matches!(outcome(cluster.worker(0)), Err(RunError::WorkerLost { worker: 1, .. })));
    assert!(matches!(outcome(cluster.worker(1)), Err(RunError::Remote { worker: 0, .. })));
}

#[test]
fn workers_that_start_after_the_end_give_up_even_if_they_find_each_other() {
    let (folder, ended) = (tempfile::tempdir().unwrap(), Proxy::without_target());
    let quick = TopologyConfig::new().heartbeat(100 * MILLISECOND).stuck_timeout(400 * MILLISECOND);
    let (acked, mut saved) =
        (Topology::builder_with("test", quick.clone().ackers(1)), Topology::builder_with("test", quick));
    saved.checkpoints(DirectoryStore::open(&folder).unwrap(), MILLISECOND);
    for mut topology in [acked, saved] {
        topology.spout("numbers", 3, emitting(0..1u64));
        let (topology, impatient) = (topology.build().unwrap(), ClientConfig::new().connect_timeout(300 * MILLISECOND));
        let config = WorkerConfig::new().client(impatient).close_timeout(MILLISECOND);
        let workers = [0, 1].map(|index| topology.bind_with(index, loopback(), config.clone()).unwrap());
        let table = [workers[0].local_addr(), workers[1].local_addr(), ended.address()];
        let running = workers.map(|worker| worker.start(table).unwrap());
        let errors = running.each_ref().map(|worker| outcome(worker).unwrap_err());
        let is_cause = |it: &RunError| matches!(it, RunError::WorkerLost { reason: LostReason::Unreachable(_), .. });
        assert!(errors.iter().any(is_cause), "{errors:?}");
    }
}

/// Gives up on a worker that stays away for a moment.
fn impatient(topology: TopologyBuilder, workers: usize) -> Cluster {
    let (config, events) = watched();
    let client = ClientConfig::new().connect_timeout(300 * MILLISECOND).redial(2 * MILLISECOND, 20 * MILLISECOND);
    let config = config.client(client).link(LinkConfig::new().session_timeout(300 * MILLISECOND));
    Cluster::start_with(topology.build().unwrap(), workers, config.close_timeout(Duration::ZERO), events)
}

fn quickly_stuck() -> TopologyConfig {
    TopologyConfig::new().heartbeat(100 * MILLISECOND).stuck_timeout(1000 * MILLISECOND)
}

#[test]
fn workers_that_are_cut_off_while_the_others_end_give_up() {
    let folder = tempfile::tempdir().unwrap();
    let mut saved = Topology::builder_with("test", quickly_stuck());
    saved.checkpoints(DirectoryStore::open(&folder).unwrap(), DEADLINE);
    for mut topology in [Topology::builder_with("test", quickly_stuck().ackers(1)), saved] {
        topology.spout("idle", 3, spout(|_: &mut SpoutCollector<u64>| Ok(Next::Idle)));
        let mut cluster = impatient(topology, 3);
        wait_until("all run", || cluster.workers().all(|worker| worker.tasks()[0].status == TaskStatus::Running));
        // The two that are left still hear from each other.
        cluster.kill(0, || ());
        for error in cluster.workers().map(|worker| outcome(worker).unwrap_err().to_string()) {
            assert!(error.contains("was lost"), "{error}");
        }
    }
}

/// The successor meets workers that are closing, and whose farewell is cut short.
#[test]
fn a_worker_that_is_restarted_just_as_the_topology_ends_does_not_wait_for_the_others() {
    for round in 0..12 {
        let (lingering, mut topology) =
            (Lingering::default(), Topology::builder_with("test", quickly_stuck().ackers(1)));
        lingering.gate.open();
        let shared = lingering.clone();
        topology.spout("nothing", 2, emitting(0..0u64));
        topology.bolt("batch", 2, move || Batching(shared.clone(), Vec::new())).input("nothing", Grouping::shuffle());
        let mut cluster = impatient(topology, 3);
        wait_until("the bolts finish", || lingering.finishes.load(SeqCst) == 2);
        cluster.kill(round % 3, || ());
        cluster.restart(round % 3);
        wait_until("all have ended", || cluster.workers().all(Running::has_ended));
    }
}
