//! Stored state that meets another hash, another initial value, another run, or a store that fails.

use crate::kit::{Log, outcome};
use crate::support::DEADLINE;
use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use taskwire::harness::{
    Bolt, Codec, Collector, DirectoryStore, Grouping, Next, Spout, SpoutCollector, State, Store, StoreError,
    TaskResult, Topology, Window, WindowBolt, Windows,
};

/// Its hash depends on `SALT`, as a key's may on the compiler.
#[derive(Clone, PartialEq, Eq)]
struct Key<const SALT: u8>(u64);

impl<const SALT: u8> Hash for Key<SALT> {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        (SALT, self.0).hash(hasher);
    }
}

impl<const SALT: u8> Codec for Key<SALT> {
    fn encode(&self, out: &mut Vec<u8>) -> TaskResult {
        self.0.encode(out)
    }

    fn decode(bytes: &[u8]) -> TaskResult<Self> {
        Codec::decode(bytes).map(Self)
    }
}

struct Upto {
    next: u64,
    end: u64,
}

impl Spout for Upto {
    type Output = u64;

    fn checkpoint_state(&mut self, state: &mut State) -> TaskResult {
        state.keep("next", &mut self.next)
    }

    fn next_tuple(&mut self, out: &mut SpoutCollector<u64>) -> TaskResult<Next> {
        if self.next >= self.end {
            return Ok(Next::Done);
        }
        out.emit(self.next)?;
        self.next += 1;
        Ok(Next::More)
    }
}

#[derive(Clone)]
struct Count<const SALT: u8> {
    keys: u64,
    counts: HashMap<Key<SALT>, u64>,
    report: Log<(u64, u64)>,
}

impl<const SALT: u8> Bolt for Count<SALT> {
    type Input = u64;
    type Output = ();

    fn checkpoint_state(&mut self, state: &mut State) -> TaskResult {
        state.keyed("counts", &mut self.counts)
    }

    fn execute(&mut self, number: u64, _: &mut Collector<()>) -> TaskResult {
        *self.counts.entry(Key(number % self.keys)).or_default() += 1;
        Ok(())
    }

    fn finish(&mut self, _: &mut Collector<()>) -> TaskResult {
        self.counts.drain().for_each(|(key, count)| self.report.push((key.0, count)));
        Ok(())
    }
}

impl<const SALT: u8> WindowBolt for Count<SALT> {
    type Input = u64;
    type Output = ();

    fn checkpoint_state(&mut self, state: &mut State) -> TaskResult {
        Bolt::checkpoint_state(self, state)
    }

    fn execute(&mut self, window: Window<u64>, out: &mut Collector<()>) -> TaskResult {
        window.iter().try_for_each(|&number| Bolt::execute(self, number, out))
    }
}

/// Goes on from the store's checkpoint until each key has come `times` times, and takes one checkpoint.
#[derive(Clone, Copy)]
struct Job {
    keys: u64,
    times: u64,
    tasks: usize,
    /// What the bolt is made with for each key.
    opening: Option<u64>,
    has_windows: bool,
}

const JOB: Job = Job { keys: 20, times: 1, tasks: 2, opening: None, has_windows: false };

impl Job {
    fn run<const SALT: u8>(self, store: impl Store) -> Result<(), String> {
        let (Self { keys, times, tasks, opening, .. }, report) = (self, Log::new());
        let mut topology = Topology::builder("test");
        topology.checkpoints(store, DEADLINE);
        topology.spout("numbers", 1, move || Upto { next: 0, end: keys * times });
        let counts = (0..keys).filter_map(|key| Some((Key(key), opening?))).collect();
        let count = Count::<SALT> { keys, counts, report: report.clone() };
        let (make, by_key) = (move || count.clone(), Grouping::fields_by(move |number| Key::<SALT>(number % keys)));
        if self.has_windows {
            topology.window_bolt("count", tasks, Windows::by_count(1), make).input("numbers", by_key);
        } else {
            topology.bolt("count", tasks, make).input("numbers", by_key);
        }
        outcome(&topology.build().unwrap().start(2).unwrap()).map_err(|error| error.to_string())?;
        let expected = (0..keys).map(|key| (key, opening.unwrap_or(0) + times));
        assert!(self.has_windows || report.sorted().into_iter().eq(expected), "{:?}", report.sorted());
        Ok(())
    }
}

fn open(folder: impl AsRef<Path>) -> DirectoryStore {
    DirectoryStore::open(folder).unwrap()
}

#[test]
fn keys_that_hash_differently_go_to_their_new_tasks() {
    for (keys, tasks) in [(1, 5), (3, 8), (500, 2), (500, 5)] {
        let (folder, job) = (tempfile::tempdir().unwrap(), Job { keys, tasks, ..JOB });
        job.run::<0>(open(&folder)).unwrap();
        Job { times: 2, ..job }.run::<1>(open(&folder)).unwrap();
        Job { times: 3, tasks: 3, ..job }.run::<2>(open(&folder)).unwrap();
    }
}

#[test]
fn keys_that_hash_differently_are_not_parted_from_their_windows() {
    let (folder, job) = (tempfile::tempdir().unwrap(), Job { has_windows: true, ..JOB });
    job.run::<0>(open(&folder)).unwrap();
    let error = job.run::<1>(open(&folder)).unwrap_err();
    assert!(error.ends_with("the keys of `counts` hash differently now, and its windows are not keyed"), "{error}");
}

#[test]
fn a_change_of_parallelism_replaces_the_map_that_a_bolt_is_made_with() {
    let folder = tempfile::tempdir().unwrap();
    for (times, tasks) in [(1, 1), (2, 3), (3, 3), (4, 1)] {
        Job { times, tasks, opening: Some(100), ..JOB }.run::<0>(open(&folder)).unwrap();
    }
}

/// A directory store that calls `hook` before each commit and each load, with the name of what is loaded.
struct Hooked<F>(DirectoryStore, F);

impl<F: Fn(&str) -> TaskResult + Send + Sync + 'static> Store for Hooked<F> {
    fn save(&self, checkpoint: u64, task: &str, state: &[u8]) -> Result<(), StoreError> {
        self.0.save(checkpoint, task, state)
    }

    fn commit(&self, checkpoint: u64) -> Result<(), StoreError> {
        self.1("commit")?;
        self.0.commit(checkpoint)
    }

    fn latest(&self) -> Result<Option<u64>, StoreError> {
        self.0.latest()
    }

    fn load(&self, checkpoint: u64, task: &str) -> Result<Option<Vec<u8>>, StoreError> {
        self.1(task)?;
        self.0.load(checkpoint, task)
    }

    fn prune(&self, before: u64) -> Result<(), StoreError> {
        self.1("prune")?;
        self.0.prune(before)
    }
}

fn hooked(folder: &Path, call: &'static str, hook: impl Fn() -> TaskResult + Send + Sync + 'static) -> impl Store {
    Hooked(open(folder), move |name: &str| if name == call { hook() } else { Ok(()) })
}

#[test]
fn a_restore_does_not_have_every_task_read_every_state() {
    let (folder, job, loads) =
        (tempfile::tempdir().unwrap(), Job { keys: 1000, tasks: 4, ..JOB }, Arc::new(AtomicU64::new(0)));
    job.run::<0>(open(&folder)).unwrap();
    let counted = loads.clone();
    job.run::<0>(hooked(folder.path(), "count[3]", move || Ok(_ = counted.fetch_add(1, SeqCst)))).unwrap();
    assert_eq!(loads.load(SeqCst), 1);
}

#[test]
fn a_checkpoint_that_cannot_be_deleted_goes_with_the_next() {
    let folder = tempfile::tempdir().unwrap();
    for times in 1..=2 {
        Job { times, ..JOB }.run::<0>(hooked(folder.path(), "prune", || Err("it is busy".into()))).unwrap();
    }
    Job { times: 3, ..JOB }.run::<0>(open(&folder)).unwrap();
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
}

/// A state of a run that had gone further.
fn foreign_state(task: &str) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    Job { times: 9, ..JOB }.run::<0>(open(&folder)).unwrap();
    open(&folder).load(1, task).unwrap().unwrap()
}

#[test]
fn a_checkpoint_with_a_state_of_another_run_is_not_committed() {
    for task in ["numbers[0]", "count[1]", "__topology"] {
        let (folder, state) = (tempfile::tempdir().unwrap(), foreign_state(task));
        JOB.run::<0>(open(&folder)).unwrap();
        let other = open(&folder);
        let store = hooked(folder.path(), "commit", move || Ok(other.save(2, task, &state)?));
        let error = Job { times: 2, ..JOB }.run::<0>(store).unwrap_err();
        assert!(error.contains("another run"), "{error}");
        assert_eq!(open(&folder).latest().unwrap(), Some(1));
        Job { times: 3, ..JOB }.run::<0>(open(&folder)).unwrap();
    }
}

#[test]
fn a_run_fails_when_another_has_committed_in_its_place() {
    for others in 1..=2 {
        let folder = tempfile::tempdir().unwrap();
        let other = open(&folder);
        let overtake = move || Ok((0..others).try_for_each(|_| Job { times: 5, ..JOB }.run::<0>(other.clone()))?);
        let error = JOB.run::<0>(hooked(folder.path(), "commit", overtake)).unwrap_err();
        assert!(error.contains("another run"), "{error}");
        Job { times: 6, ..JOB }.run::<0>(open(&folder)).unwrap();
    }
}

#[test]
fn runs_that_start_together_leave_a_checkpoint_that_can_be_restored() {
    for _ in 0..10 {
        let folder = tempfile::tempdir().unwrap();
        JOB.run::<0>(open(&folder)).unwrap();
        let twin = || Job { times: 2, ..JOB }.run::<0>(open(&folder));
        std::thread::scope(|scope| drop([scope.spawn(twin), scope.spawn(twin)]));
        Job { times: 3, ..JOB }.run::<0>(open(&folder)).unwrap();
    }
}

/// A store of the user's own commits whatever it was given.
#[test]
fn a_mixed_checkpoint_is_not_restored_from_any_store() {
    struct Mixing(DirectoryStore, Vec<u8>);

    impl Store for Mixing {
        fn save(&self, checkpoint: u64, task: &str, state: &[u8]) -> Result<(), StoreError> {
            self.0.save(checkpoint, task, state)
        }

        fn commit(&self, checkpoint: u64) -> Result<(), StoreError> {
            self.0.commit(checkpoint)
        }

        fn latest(&self) -> Result<Option<u64>, StoreError> {
            self.0.latest()
        }

        fn load(&self, checkpoint: u64, task: &str) -> Result<Option<Vec<u8>>, StoreError> {
            if task == "numbers[0]" { Ok(Some(self.1.clone())) } else { self.0.load(checkpoint, task) }
        }

        fn prune(&self, before: u64) -> Result<(), StoreError> {
            self.0.prune(before)
        }
    }

    let folder = tempfile::tempdir().unwrap();
    JOB.run::<0>(open(&folder)).unwrap();
    let error = Job { times: 10, ..JOB }.run::<0>(Mixing(open(&folder), foreign_state("numbers[0]"))).unwrap_err();
    assert!(error.contains("another run"), "{error}");
}

#[test]
fn the_states_of_failed_attempts_do_not_pile_up() {
    let (folder, state) = (tempfile::tempdir().unwrap(), foreign_state("count[0]"));
    JOB.run::<0>(open(&folder)).unwrap();
    (2..10).for_each(|checkpoint| open(&folder).save(checkpoint, "count[0]", &state).unwrap());
    assert_eq!(folder.path().read_dir().unwrap().count(), 2);
    Job { times: 2, ..JOB }.run::<0>(open(&folder)).unwrap();
}
