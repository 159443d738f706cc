//! State that counts each tuple once, through losses, restarts and a change of parallelism.

use crate::cluster::Cluster;
use crate::kit::*;
use crate::support::proxy::Faults;
use crate::support::{DEADLINE, wait_until};
use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;
use taskwire::harness::{
    Bolt, Collector, DirectoryStore, ErrorPolicy, Event, Grouping, Next, RunError, Spout, SpoutCollector, State, Store,
    StoreError, TaskResult, TaskStatus, Topology, TopologyBuilder, TopologyConfig, WorkerConfig,
};
use taskwire::{ServerConfig, TaskId};

const KEYS: u64 = 50;

/// Each of two spout tasks emits the numbers below `available`, and ends at `end`. A bolt adds them up by key.
#[derive(Clone)]
struct Job {
    name: &'static str,
    bolt: &'static str,
    grouping: fn() -> Grouping<u64>,
    config: TopologyConfig,
    available: Arc<AtomicU64>,
    end: u64,
    interval: Duration,
    parallelism: usize,
    entry: Entry,
    sums: Log<(u64, u64)>,
}

/// A target delay that is longer than any wait for a core.
fn patient() -> TopologyConfig {
    TopologyConfig::new().target_delay(DEADLINE)
}

/// How the bolt names its state.
#[derive(Clone, Copy)]
enum Entry {
    Keyed(&'static str),
    Plain,
    Discarded,
}

impl Job {
    fn new(end: u64) -> Self {
        let (config, available) = (patient(), Arc::new(end.into()));
        let grouping = || Grouping::fields_by(|number| number % KEYS);
        Self {
            name: "test",
            bolt: "sum",
            grouping,
            config,
            available,
            end,
            interval: 5 * MILLISECOND,
            parallelism: 3,
            entry: Entry::Keyed("sums"),
            sums: Log::new(),
        }
    }

    fn builder(&self, store: impl Store) -> TopologyBuilder {
        let mut topology = Topology::builder_with(self.name, self.config.clone());
        topology.checkpoints(store, self.interval);
        topology.spout("numbers", 2, clones(&Numbers(self.clone(), 0)));
        topology.bolt("relay", 2, relay::<u64>).input("numbers", Grouping::shuffle());
        let sum = clones(&Sum(self.clone(), HashMap::new()));
        topology.bolt(self.bolt, self.parallelism, sum).input("relay", (self.grouping)());
        topology
    }

    fn topology(&self, folder: &Path) -> Topology {
        self.builder(DirectoryStore::open(folder).unwrap()).build().unwrap()
    }

    /// Returns how many tuples the spouts have emitted.
    fn run(&self, folder: &Path) -> Result<u64, String> {
        let tasks = outcome(&self.topology(folder).start(2).unwrap()).map_err(|error| error.to_string())?;
        Ok(tasks[0].metrics.emitted + tasks[1].metrics.emitted)
    }

    #[track_caller]
    fn assert_exact(&self) {
        let sum = |key| (key, 2 * (key..self.end).step_by(KEYS as usize).sum::<u64>());
        assert_eq!(self.sums.sorted(), Vec::from_iter((0..KEYS).map(sum)));
    }
}

#[derive(Clone)]
struct Numbers(Job, u64);

impl Spout for Numbers {
    type Output = u64;

    fn checkpoint_state(&mut self, state: &mut State) -> TaskResult {
        state.keep("next", &mut self.1)
    }

    fn next_tuple(&mut self, out: &mut SpoutCollector<u64>) -> TaskResult<Next> {
        if self.1 >= self.0.available.load(SeqCst) {
            return Ok(if self.1 == self.0.end { Next::Done } else { Next::IdleFor(MILLISECOND) });
        }
        out.emit(self.1)?;
        self.1 += 1;
        Ok(Next::More)
    }
}

#[derive(Clone)]
struct Sum(Job, HashMap<u64, u64>);

impl Bolt for Sum {
    type Input = u64;
    type Output = ();

    fn checkpoint_state(&mut self, state: &mut State) -> TaskResult {
        match self.0.entry {
            Entry::Keyed(name) => state.keyed(name, &mut self.1),
            Entry::Plain => state.keep("sums", &mut self.1),
            Entry::Discarded => {
                state.discard("sums");
                Ok(())
            }
        }
    }

    fn execute(&mut self, number: u64, _: &mut Collector<()>) -> TaskResult {
        *self.1.entry(number % KEYS).or_default() += number;
        Ok(())
    }

    fn finish(&mut self, _: &mut Collector<()>) -> TaskResult {
        self.1.drain().for_each(|sum| self.0.sums.push(sum));
        Ok(())
    }
}

fn count(events: &Log<Event>, is_wanted: fn(&Event) -> bool) -> usize {
    events.all().iter().filter(|event| is_wanted(event)).count()
}

fn commits(events: &Log<Event>) -> usize {
    count(events, |event| matches!(event, Event::Checkpointed { .. }))
}

#[test]
fn the_sums_are_exact_after_the_loss_of_each_worker_and_of_two_at_once() {
    for config in [patient(), patient().serialize_threads(1).deserialize_threads(2).queue_capacity(64)] {
        let (job, folder) = (Job { config, ..Job::new(20_000) }, tempfile::tempdir().unwrap());
        job.available.store(1000, SeqCst);
        let mut cluster = Cluster::start(job.topology(folder.path()), 3);
        for doomed in [&[1][..], &[0], &[2], &[0, 1]] {
            let before = commits(&cluster.events);
            wait_until("checkpoints are taken", || commits(&cluster.events) > before + 1);
            let emitted = || cluster.worker(0).tasks()[0].metrics.emitted;
            let (before, _) = (emitted(), job.available.fetch_add(4000, SeqCst));
            wait_until("tuples are on their way", || emitted() > before);
            doomed.iter().for_each(|&worker| cluster.kill(worker, || ()));
            doomed.iter().for_each(|&worker| cluster.restart(worker));
        }
        job.available.store(job.end, SeqCst);
        let tasks = cluster.finish();
        job.assert_exact();
        assert!(tasks[0].metrics.emitted < job.end, "it has started from nothing");
        assert!(count(&cluster.events, |event| matches!(event, Event::Restored { .. })) >= 12);
    }
}

#[test]
fn a_later_run_goes_on_from_the_last_checkpoint_and_deals_the_keys_to_any_number_of_tasks() {
    let folder = tempfile::tempdir().unwrap();
    for (end, parallelism) in [(1000, 3), (2000, 3), (3000, 5), (4000, 1), (5000, 2)] {
        let job = Job { parallelism, ..Job::new(end) };
        assert_eq!(job.run(folder.path()), Ok(2000));
        job.assert_exact();
    }
    assert_eq!(folder.path().read_dir().unwrap().filter(|it| it.as_ref().unwrap().path().is_dir()).count(), 1);
}

#[test]
fn a_graceful_shutdown_ends_with_a_checkpoint_of_all_that_was_emitted() {
    let (job, folder) = (Job::new(u64::MAX), tempfile::tempdir().unwrap());
    job.available.store(20_000, SeqCst);
    let running = job.topology(folder.path()).start(2).unwrap();
    wait_until("tuples flow", || running.tasks()[0].metrics.emitted > 0);
    let tasks = running.shutdown(DEADLINE).unwrap();
    let rest = Job::new(20_000);
    assert_eq!(rest.run(folder.path()), Ok(40_000 - tasks[0].metrics.emitted - tasks[1].metrics.emitted));
    rest.assert_exact();
}

#[test]
fn a_checkpoint_that_does_not_fit_the_topology_is_refused_and_kept() {
    let (plain, folder) = (Job { entry: Entry::Plain, ..Job::new(100) }, tempfile::tempdir().unwrap());
    plain.run(folder.path()).unwrap();
    for (job, cause) in [
        (Job { parallelism: 2, ..plain.clone() }, "`sums` is not keyed, so the parallelism has to stay 3"),
        (
            Job { entry: Entry::Keyed("other"), ..plain.clone() },
            "has `sums`, which the component's `checkpoint_state` does not name",
        ),
        (Job { name: "another", ..plain.clone() }, r#"is of topology "test""#),
        (Job { bolt: "renamed", ..plain.clone() }, r#"has state of "sum", which is no component"#),
    ] {
        let error = job.run(folder.path()).unwrap_err();
        assert!(error.ends_with(cause), "{error}");
    }
    let again = Job { entry: Entry::Plain, ..Job::new(100) };
    assert_eq!(again.run(folder.path()), Ok(0));
    again.assert_exact();
}

#[test]
fn a_component_can_go_once_it_has_discarded_its_state() {
    let folder = tempfile::tempdir().unwrap();
    assert_eq!(Job::new(100).run(folder.path()), Ok(200));
    assert_eq!(Job { entry: Entry::Discarded, ..Job::new(100) }.run(folder.path()), Ok(0));
    assert_eq!(Job { bolt: "renamed", ..Job::new(100) }.run(folder.path()), Ok(0));
}

#[test]
fn keyed_state_under_another_grouping_is_refused() {
    let job = Job { grouping: || Grouping::partial_key_by(|number| number % KEYS), ..Job::new(1000) };
    let error = job.run(tempfile::tempdir().unwrap().path()).unwrap_err();
    assert!(error.ends_with("`sums` has a key that a fields grouping sends to another task"), "{error}");
}

#[test]
fn what_a_run_that_died_has_saved_under_the_same_id_is_not_restored() {
    let folder = tempfile::tempdir().unwrap();
    let store = DirectoryStore::open(folder.path()).unwrap();
    Job { parallelism: 4, ..Job::new(100) }.run(folder.path()).unwrap();
    let latest = store.latest().unwrap().unwrap();
    let stale = store.load(latest, "sum[3]").unwrap().unwrap();
    // It takes only its last checkpoint.
    let next_run = Job { parallelism: 2, interval: DEADLINE, ..Job::new(200) };
    store.save(latest + 1, "sum[3]", &stale).unwrap();
    next_run.run(folder.path()).unwrap();
    assert_eq!(store.load(latest + 1, "sum[3]").unwrap(), Some(stale));
    let last = Job { parallelism: 4, ..Job::new(300) };
    last.run(folder.path()).unwrap();
    last.assert_exact();
}

#[test]
fn a_refused_channel_that_carries_only_barriers_stops_the_topology() {
    let (folder, mut topology) = (tempfile::tempdir().unwrap(), Topology::builder("test"));
    topology.checkpoints(DirectoryStore::open(folder.path()).unwrap(), MILLISECOND);
    topology.spout("idle", 1, spout::<u64, _>(|_| Ok(Next::Idle)));
    topology.bolt("sink", 1, sink(drop::<u64>)).input("idle", Grouping::global());
    let config = WorkerConfig::new().server(ServerConfig::new().admit(|_, source, _| source != TaskId(0)));
    // The refusal has to come after the barrier could have been sent.
    let slow = Faults { delay: 20 * MILLISECOND, ..Faults::default() };
    let (workers, _proxies) = start_with_faults(&topology.build().unwrap(), 2, &config, slow);
    let error = outcome(&workers[0]).unwrap_err();
    assert!(error.to_string().starts_with("task idle[0] failed: cannot send"), "{error}");
}

#[test]
fn a_damaged_file_stops_the_topology_and_is_named() {
    let folder = tempfile::tempdir().unwrap();
    Job::new(100).run(folder.path()).unwrap();
    let paths = |folder: &Path| folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let checkpoint = paths(folder.path()).find(|path| path.is_dir()).unwrap();
    for file in paths(&checkpoint) {
        let whole = std::fs::read(&file).unwrap();
        std::fs::write(&file, &whole[..whole.len() - 1]).unwrap();
        let error = Job::new(200).run(folder.path()).unwrap_err();
        assert!(error.contains(file.file_name().unwrap().to_str().unwrap()), "{error}");
        std::fs::write(&file, whole).unwrap();
    }
}

/// Has no checkpoint, and hands the name of each call to a closure.
struct Mock(Box<dyn Fn(&str) -> TaskResult + Send + Sync>);

impl Mock {
    fn failing(call: &'static str) -> Self {
        Self(Box::new(move |name| if name == call { Err(format!("no {name} today").into()) } else { Ok(()) }))
    }

    /// Holds up each call of this name, and logs it.
    fn stalling(call: &'static str, gate: &Gate, calls: &Log<()>) -> Self {
        let (gate, calls) = (gate.clone(), calls.clone());
        Self(Box::new(move |name| {
            if name == call {
                calls.push(());
                gate.pass();
            }
            Ok(())
        }))
    }

    fn call(&self, name: &str) -> Result<(), StoreError> {
        Ok(self.0(name)?)
    }
}

impl Store for Mock {
    fn save(&self, _: u64, _: &str, _: &[u8]) -> Result<(), StoreError> {
        self.call("save")
    }

    fn commit(&self, _: u64) -> Result<(), StoreError> {
        self.call("commit")
    }

    fn latest(&self) -> Result<Option<u64>, StoreError> {
        self.call("latest").map(|()| None)
    }

    fn load(&self, _: u64, _: &str) -> Result<Option<Vec<u8>>, StoreError> {
        unreachable!("there is no checkpoint")
    }

    fn prune(&self, _: u64) -> Result<(), StoreError> {
        self.call("prune")
    }
}

#[test]
fn an_error_of_the_store_stops_the_topology() {
    for call in ["latest", "save", "commit"] {
        let error = run(Job::new(100).builder(Mock::failing(call)), 2).unwrap_err();
        assert_eq!(matches!(error, RunError::Store { .. }), call != "save");
        assert!(error.to_string().ends_with(&format!("no {call} today")), "{error}");
    }
}

#[test]
fn a_slow_commit_holds_up_no_order() {
    let (gate, calls, job) = (Gate::default(), Log::new(), Job::new(u64::MAX));
    job.available.store(10, SeqCst);
    let cluster = Cluster::start(job.builder(Mock::stalling("commit", &gate, &calls)).build().unwrap(), 2);
    wait_until("the commit has begun", || calls.len() == 1);
    cluster.worker(1).deactivate();
    wait_until("the master's spout is inactive", || cluster.worker(0).tasks()[0].status == TaskStatus::Inactive);
    assert_eq!(commits(&cluster.events), 0);
    gate.open();
    wait_until("checkpoints go on", || commits(&cluster.events) > 1);
}

#[test]
fn a_task_that_does_not_stop_for_a_rollback_is_reported_as_stuck() {
    let config = TopologyConfig::new().heartbeat(10 * MILLISECOND).stuck_timeout(100 * MILLISECOND);
    let (gate, calls, mut topology) = (Gate::default(), Log::new(), Topology::builder_with("test", config));
    topology.checkpoints(Mock::stalling("save", &gate, &calls), MILLISECOND);
    topology.spout("idle", 1, spout::<u64, _>(|_| Ok(Next::Idle)));
    let mut cluster = Cluster::start(topology.build().unwrap(), 2);
    let reports = |cluster: &Cluster| count(&cluster.events, |event| matches!(event, Event::Stuck { .. }));
    wait_until("it is stuck in its attempt", || calls.len() == 1);
    wait_until("that is reported", || reports(&cluster) > 0);
    cluster.kill(1, || ());
    let before = reports(&cluster);
    cluster.restart(1);
    wait_until("the next attempt's master reports it", || reports(&cluster) > before);
    gate.open();
}

#[test]
fn ackers_and_restarts_are_refused_beside_checkpoints() {
    let acked = Job { config: acking(), ..Job::new(1) }.builder(Mock::failing(""));
    assert!(acked.build().unwrap_err().to_string().contains("a topology has ackers or checkpoints"));
    let mut restarted = Job::new(1).builder(Mock::failing(""));
    restarted
        .bolt("b", 1, relay::<u64>)
        .input("numbers", Grouping::all())
        .on_error(ErrorPolicy::restart(1, MILLISECOND));
    assert!(restarted.build().unwrap_err().to_string().contains("a restart of bolt `b` would lose state"));
}

#[test]
fn by_default_few_tuples_lie_between_a_barrier_and_a_slow_bolt() {
    let (config, events) = watched();
    let mut topology = Topology::builder("test");
    topology.checkpoints(Mock::failing(""), MILLISECOND);
    topology.spout("numbers", 1, emitting(0u64..));
    topology.bolt("slow", 1, sink(|_: u64| std::thread::sleep(MILLISECOND))).input("numbers", Grouping::all());
    let running = topology.build().unwrap().start_with(2, config).unwrap();
    wait_until("the bolt has had many", || running.tasks()[1].metrics.executed > 300);
    let tasks = running.tasks();
    let ahead = tasks[0].metrics.emitted.saturating_sub(tasks[1].metrics.executed);
    assert!(ahead < 1000, "{ahead} tuples lie before the bolt");
    wait_until("checkpoints are taken", || commits(&events) > 2);
}
