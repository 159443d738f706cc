//! Random topologies through kills, outages, restarts and rescales, against a sequential model.
//!
//! `TASKWIRE_SEEDS` says how many seeds, and `TASKWIRE_FIRST_SEED` where to start. A seed fixes the topology and the
//! faults, but not how the threads interleave.

mod components;
mod design;

use crate::cluster::Cluster;
use crate::kit::{MILLISECOND, watched};
use crate::support::{DEADLINE, wait_until};
use components::{World, add_components};
use design::{Counts, Design, Kind, Mode, Policy, pick};
use fastrand::Rng;
use std::collections::BTreeMap;
use std::panic::catch_unwind;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Instant;
use std::{env, thread};
use taskwire::harness::{DirectoryStore, Running, TaskReport, Topology, TopologyConfig};
use taskwire::{ClientConfig, LinkConfig};
use tempfile::TempDir;

const USUAL_SEEDS: u64 = 24;
/// A run mostly waits.
const SIDE_BY_SIDE: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fault {
    /// Breaks a worker's connections, which resume.
    Cut,
    /// Keeps a worker from the others until its sessions have expired.
    Outage,
    Kill,
    /// Stops all workers or shuts them down, and starts others with another parallelism.
    Rescale,
}

struct Trial {
    rng: Rng,
    design: Design,
    faults: Vec<Fault>,
    world: Arc<World>,
    folder: TempDir,
    /// Whether a session may have been lost so far, and whether that may have been in the drain.
    has_lost: bool,
    has_lost_late: bool,
}

impl Trial {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let kinds = [Fault::Cut, Fault::Outage, Fault::Kill, Fault::Kill, Fault::Kill, Fault::Rescale, Fault::Rescale];
        let mut faults = Vec::from_iter((0..rng.usize(..5)).map(|_| pick(&mut rng, &kinds)));
        let design = Design::random(seed, faults.iter().any(|&fault| fault != Fault::Cut), &mut rng);
        faults.retain(|&fault| match design.mode {
            Mode::Plain => fault == Fault::Cut || fault != Fault::Rescale && rng.u8(..4) == 0,
            Mode::Acking => fault != Fault::Rescale,
            Mode::Checkpoints => true,
        });
        let (world, folder) = (Arc::default(), tempfile::tempdir().unwrap());
        Self { rng, design, faults, world, folder, has_lost: false, has_lost_late: false }
    }

    fn start(&mut self) -> Cluster {
        let (rng, mode) = (&mut self.rng, self.design.mode);
        let mut config = TopologyConfig::new()
            .ackers(if mode == Mode::Acking { rng.usize(1..3) } else { 0 })
            // The long one shows a loss that only a timeout makes up for.
            .ack_timeout(pick(rng, &[1000 * MILLISECOND, 100 * DEADLINE, 100 * DEADLINE]))
            .stuck_timeout(3000 * MILLISECOND)
            .max_pending(pick(rng, &[16, 1000]))
            .queue_capacity(pick(rng, &[2, 32, 4096]))
            .serialize_threads(pick(rng, &[0, 0, 0, 1]))
            .deserialize_threads(pick(rng, &[0, 0, 0, 2]));
        if rng.u8(..3) == 0 {
            config = config.target_delay(pick(rng, &[20 * MILLISECOND, DEADLINE]));
        }
        let mut topology = Topology::builder_with(&format!("seed {}", self.design.seed), config);
        if mode == Mode::Checkpoints {
            topology.checkpoints(DirectoryStore::open(&self.folder).unwrap(), pick(rng, &[2, 10, 50]) * MILLISECOND);
        }
        add_components(&mut topology, &self.design, &self.world);
        self.world.finished.lock().unwrap().clear();

        let (mut worker, events) = watched();
        let mut client = ClientConfig::new().redial(2 * MILLISECOND, 20 * MILLISECOND);
        if self.faults.iter().any(|fault| matches!(fault, Fault::Kill | Fault::Outage)) {
            client = client.connect_timeout(3000 * MILLISECOND);
            // A worker that misses both a farewell and a goodbye learns of the end only when its sessions expire.
            worker = worker.close_timeout(50 * MILLISECOND).link(LinkConfig::new().session_timeout(DEADLINE / 3));
        }
        if self.faults.contains(&Fault::Outage) {
            worker = worker.link(LinkConfig::new().session_timeout(50 * MILLISECOND));
        }
        Cluster::start_with(topology.build().unwrap(), pick(rng, &[1, 2, 2, 3, 3]), worker.client(client), events)
    }

    /// Lets the spouts read on, and returns at a random moment: among the calls that follow, or in the drain.
    fn await_moment(&mut self, is_last: bool) {
        let world = &self.world;
        let is_at_end = is_last && self.rng.bool();
        world.available.fetch_add(if is_at_end { 1000 } else { self.rng.u64(..40) }, SeqCst);
        let (count, more) =
            if is_at_end { (&world.finishes, self.rng.u64(..3)) } else { (&world.calls, self.rng.u64(..100)) };
        let (enough, latest) = (count.load(SeqCst) + more, Instant::now() + self.rng.u32(20..400) * MILLISECOND);
        wait_until("the moment has come", || count.load(SeqCst) >= enough || Instant::now() >= latest);
    }

    fn inflict(&mut self, fault: Fault, mut cluster: Cluster) -> Cluster {
        let victim = self.rng.usize(..cluster.workers().count());
        if fault == Fault::Kill || fault == Fault::Outage || fault == Fault::Cut && self.faults.contains(&Fault::Outage)
        {
            self.has_lost = true;
        }
        match fault {
            Fault::Cut => cluster.cut_off(victim, || ()),
            Fault::Outage => cluster.cut_off(victim, || thread::sleep(100 * MILLISECOND)),
            Fault::Kill => {
                cluster.kill(victim, || ());
                cluster.restart(victim);
            }
            Fault::Rescale => {
                if self.rng.bool() {
                    let outcome = cluster.worker(victim).shutdown(DEADLINE);
                    outcome.err().inspect(|error| _ = self.assert_explained(&error.to_string()));
                }
                drop(cluster);
                self.design.sink_tasks = self.rng.usize(1..4);
                let nodes = self.design.nodes.iter_mut();
                nodes.filter(|node| node.can_rescale()).for_each(|node| node.tasks = self.rng.usize(1..4));
                return self.start();
            }
        }
        let available = self.world.available.load(SeqCst);
        let is_read = |kind| !matches!(kind, Kind::Spout { tuples, .. } if tuples > available);
        self.has_lost_late |= self.has_lost && self.design.nodes.iter().all(|node| is_read(node.kind));
        cluster
    }

    /// An error has to have a cause in the design or the faults. Returns which.
    fn assert_explained(&self, error: &str) -> &'static str {
        let (nodes, mode) = (&self.design.nodes, self.design.mode);
        let may_fail_for_loss = mode == Mode::Plain || self.has_lost_late || nodes.iter().any(|it| !it.is_replayed);
        let causes = [
            ("was lost", self.has_lost && may_fail_for_loss),
            ("poison", nodes.iter().any(|it| it.kind == Kind::Flaky(Policy::Stop))),
            ("no `ackers`", mode != Mode::Acking && nodes.iter().any(|it| it.has_tracked)),
            ("in place of `ackers`", mode == Mode::Acking),
        ];
        let cause = causes.iter().find(|&&(text, is_possible)| is_possible && error.contains(text));
        cause.unwrap_or_else(|| panic!("unexplained: {error}")).0
    }

    fn assert_result(&self) -> &'static str {
        let expected = self.design.expected();
        if self.design.mode == Mode::Acking {
            let written = self.world.written.lock().unwrap();
            assert!(written.keys().eq(expected.keys()), "{} values of {}", written.len(), expected.len());
            assert!(expected.iter().all(|(value, count)| written[value] >= *count), "a copy is missing");
            return "at least once";
        }
        let counted = Counts::from_iter(self.world.finished.lock().unwrap().values().flat_map(Counts::clone));
        let total = |counts: &Counts| counts.values().sum::<u64>();
        assert!(counted == expected, "{} tuples are not the {} expected", total(&counted), total(&expected));
        "exact"
    }

    /// Returns how it has ended.
    fn run(&mut self) -> &'static str {
        let mut cluster = self.start();
        for (step, fault) in self.faults.clone().into_iter().enumerate() {
            self.await_moment(step + 1 == self.faults.len());
            if !cluster.workers().any(Running::has_ended) {
                cluster = self.inflict(fault, cluster);
            }
        }
        self.world.available.store(u64::MAX, SeqCst);
        loop {
            let cause = match await_outcome(&cluster, &self.world) {
                Ok(()) => return self.assert_result(),
                Err(error) => self.assert_explained(&error),
            };
            if self.design.mode != Mode::Checkpoints || cause != "was lost" {
                return cause;
            }
            // The store has to be good for a run without faults.
            drop(cluster);
            (self.faults, self.has_lost) = (Vec::new(), false);
            cluster = self.start();
        }
    }
}

/// `Ok` if any worker says so, after which all have to end by themselves. After an error the others are stopped.
fn await_outcome(cluster: &Cluster, world: &World) -> Result<(), String> {
    let await_end = |has_ended: &dyn Fn() -> bool| {
        // A busy machine may take long, but not without a call.
        let (started, mut last_call) = (Instant::now(), (0, Instant::now()));
        while !has_ended() {
            let calls = world.calls.load(SeqCst);
            last_call = if calls == last_call.0 { last_call } else { (calls, Instant::now()) };
            if last_call.1.elapsed() > DEADLINE || started.elapsed() > 10 * DEADLINE {
                let describe = |TaskReport { task, worker, status, metrics: it, .. }| {
                    format!("{task} on {worker} {status:?} {:?}", [it.executed, it.emitted, it.acked, it.failed])
                };
                let tasks = Vec::from_iter(cluster.workers().flat_map(Running::tasks).map(describe));
                let events = cluster.events.all().into_iter().map(|event| event.to_string());
                panic!("it hangs, with {tasks:?} after {:?}", Vec::from_iter(events.rev().take(10)));
            }
            thread::sleep(10 * MILLISECOND);
        }
    };
    await_end(&|| cluster.workers().any(Running::has_ended));
    let outcomes = Vec::from_iter(cluster.workers().filter(|it| it.has_ended()).map(Running::wait));
    if outcomes.iter().all(Result::is_err) {
        return outcomes[0].clone().map(drop).map_err(|error| error.to_string());
    }
    await_end(&|| cluster.workers().all(Running::has_ended));
    Ok(())
}

#[test]
fn every_outcome_is_exact_or_at_least_once_or_an_error_with_a_cause() {
    let setting = |name, usual| env::var(name).map_or(usual, |number| number.parse().unwrap());
    let (first, count) = (setting("TASKWIRE_FIRST_SEED", 0), setting("TASKWIRE_SEEDS", USUAL_SEEDS));
    let (next, outcomes) = (AtomicU64::new(first), Mutex::new(BTreeMap::<_, u64>::new()));
    let run_seeds = || {
        for seed in std::iter::repeat_with(|| next.fetch_add(1, SeqCst)).take_while(|&seed| seed < first + count) {
            let outcome = catch_unwind(|| Trial::new(seed).run()).unwrap_or_else(|_| {
                let Trial { design, faults, .. } = Trial::new(seed);
                println!("TASKWIRE_FIRST_SEED={seed} TASKWIRE_SEEDS=1 has failed: {faults:?} {design:?}");
                "wrong"
            });
            *outcomes.lock().unwrap().entry(outcome).or_default() += 1;
        }
    };
    thread::scope(|scope| (0..SIDE_BY_SIDE).for_each(|_| _ = scope.spawn(run_seeds)));
    let outcomes = outcomes.into_inner().unwrap();
    println!("{outcomes:?}");
    assert!(!outcomes.contains_key("wrong"));
    assert!(count < USUAL_SEEDS || outcomes.contains_key("exact") && outcomes.contains_key("at least once"));
}
