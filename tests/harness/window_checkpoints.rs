//! Windows and event time from one run to the next.

use crate::kit::*;
use crate::support::{DEADLINE, wait_until};
use crate::window_kit::*;
use std::collections::HashMap;
use std::fs;
use std::path::Path;
use taskwire::harness::{
    Bolt, Collector, DirectoryStore, Grouping, Next, Running, State, Stream, TaskResult, Topology,
};

/// Counts each time, and logs the counts at the end.
#[derive(Clone)]
struct Count(HashMap<u64, u64>, Log<(u64, u64)>);

impl Bolt for Count {
    type Input = u64;
    type Output = ();

    fn execute(&mut self, time: u64, _: &mut Collector<()>) -> TaskResult {
        *self.0.entry(time).or_default() += 1;
        Ok(())
    }

    fn checkpoint_state(&mut self, state: &mut State) -> TaskResult {
        state.keyed("counts", &mut self.0)
    }

    fn finish(&mut self, _: &mut Collector<()>) -> TaskResult {
        self.0.drain().for_each(|count| self.1.push(count));
        Ok(())
    }
}

struct Run {
    running: Running,
    closed: Log<Closed>,
    late: Log<u64>,
    counts: Log<(u64, u64)>,
}

impl Run {
    /// Beside the spout with `steps` is one that promises the time 100, and then nothing more in any run.
    fn start(folder: &Path, steps: &[Step], last: Next) -> Self {
        Self::with_counters(2, folder, steps, last)
    }

    fn with_counters(counters: usize, folder: &Path, steps: &[Step], last: Next) -> Self {
        let (late, counts, mut topology) = (Log::new(), Log::new(), Topology::builder("sample"));
        topology.checkpoints(DirectoryStore::open(folder).unwrap(), DEADLINE);
        topology.spout("times", 1, scripted(steps.into(), last));
        topology.spout("silent", 1, scripted(vec![Progress(100), Tuple(200)], last));
        let closed = record(&mut topology, "windows", by_time(10), &["times", "silent"]);
        topology.bolt("late", 1, logging(&late)).input_from("windows", Stream::LATE, Grouping::global());
        let count = clones(&Count(HashMap::new(), counts.clone()));
        topology.bolt("count", counters, count).input("times", Grouping::fields(|time| time));
        Self { running: topology.build().unwrap().start(2).unwrap(), closed, late, counts }
    }
}

const STEPS: [Step; 8] = [Tuple(1), Tuple(12), Progress(10), Tuple(15), Tuple(3), Tuple(12), Progress(20), Tuple(21)];

/// Takes the first four steps.
fn run_first_half(folder: &Path) {
    let run = Run::start(folder, &STEPS[..4], Next::Idle);
    wait_until("all have arrived", || run.running.tasks()[2].metrics.executed == 4);
    run.running.shutdown(DEADLINE).unwrap();
    assert_eq!(run.closed.all(), [(0, 10, vec![1])]);
}

fn run_second_half(folder: &Path, counters: usize) {
    let run = Run::with_counters(counters, folder, &STEPS, Next::Idle);
    wait_until("a window closes", || run.closed.len() == 1 && run.running.tasks()[2].metrics.executed == 3);
    run.running.shutdown(DEADLINE).unwrap();
    assert_eq!((run.closed.all(), run.late.all()), (vec![(10, 20, vec![12, 12, 15])], vec![3]));
    assert_eq!(run.counts.sorted(), [(1, 1), (3, 1), (12, 2), (15, 1), (21, 1)]);
}

#[test]
fn a_shutdown_leaves_open_windows_and_a_silent_spouts_progress_to_the_next_run() {
    let folder = tempfile::tempdir().unwrap();
    run_first_half(folder.path());
    run_second_half(folder.path(), 2);
}

/// The samples are what `run_first_half` stored in each version of the format. They must never change.
#[test]
fn a_topology_goes_on_from_the_pinned_samples_with_any_parallelism() {
    const CHECKPOINT: &str = "checkpoint-00000000000000000001";
    for (version, counters) in [1, 2].into_iter().flat_map(|version| [1, 2, 3].map(|counters| (version, counters))) {
        let sample = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/harness/topology-v{version}"));
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join(CHECKPOINT)).unwrap();
        for file in sample.join(CHECKPOINT).read_dir().unwrap().map(Result::unwrap) {
            fs::copy(file.path(), folder.path().join(CHECKPOINT).join(file.file_name())).unwrap();
        }
        run_second_half(folder.path(), counters);
    }
}

#[test]
fn after_spouts_that_were_done_only_their_promises_make_a_tuple_of_the_next_run_late() {
    let folder = tempfile::tempdir().unwrap();
    let windows_of = |steps: &[Step]| {
        let run = Run::start(folder.path(), steps, Next::Done);
        outcome(&run.running).unwrap();
        (run.closed.all(), run.late.all())
    };
    let steps = [Tuple(1), Tuple(9000), Progress(20), Tuple(19), Tuple(120), Tuple(205)];
    let first = vec![(0, 10, vec![1]), (200, 210, vec![200]), (9000, 9010, vec![9000])];
    assert_eq!(windows_of(&steps[..3]), (first, vec![]));
    assert_eq!(windows_of(&steps), (vec![(120, 130, vec![120]), (200, 210, vec![205])], vec![19]));
}

#[test]
fn what_a_bolt_has_emitted_at_the_end_of_its_input_is_not_emitted_again_after_a_restore() {
    struct Total(u64);

    impl Bolt for Total {
        type Input = u64;
        type Output = u64;

        fn execute(&mut self, _: u64, _: &mut Collector<u64>) -> TaskResult {
            self.0 += 1;
            Ok(())
        }

        fn checkpoint_state(&mut self, state: &mut State) -> TaskResult {
            state.keep("total", &mut self.0)
        }

        fn end_of_input(&mut self, out: &mut Collector<u64>) -> TaskResult {
            Ok(out.emit(self.0)?)
        }
    }

    let folder = tempfile::tempdir().unwrap();
    let totals_of = |steps: &[Step]| {
        let (counts, mut topology) = (Log::new(), Topology::builder("test"));
        topology.checkpoints(DirectoryStore::open(&folder).unwrap(), DEADLINE);
        topology.spout("times", 1, scripted(steps.into(), Next::Done));
        topology.bolt("total", 1, || Total(0)).input("times", Grouping::global());
        topology.bolt("count", 1, clones(&Count(HashMap::new(), counts.clone()))).input("total", Grouping::global());
        run(topology, 2).unwrap();
        counts.sorted()
    };
    assert_eq!(totals_of(&[Tuple(1), Tuple(2)]), [(2, 1)]);
    assert_eq!(totals_of(&[Tuple(1), Tuple(2)]), [(2, 1)]);
    assert_eq!(totals_of(&[Tuple(1), Tuple(2), Tuple(3)]), [(2, 1), (3, 1)]);
}

#[test]
fn a_promise_of_the_greatest_time_holds_only_for_its_own_run() {
    let folder = tempfile::tempdir().unwrap();
    let steps = [Tuple(1), Progress(u64::MAX), Tuple(31), Progress(40)];
    for (steps, window) in [(&steps[..2], (0, 10, vec![1])), (&steps[..], (30, 40, vec![31]))] {
        let mut topology = Topology::builder("test");
        topology.checkpoints(DirectoryStore::open(&folder).unwrap(), DEADLINE);
        topology.spout("times", 1, scripted(steps.into(), Next::Idle));
        let closed = record(&mut topology, "windows", by_time(10), &["times"]);
        let running = topology.build().unwrap().start(1).unwrap();
        wait_until("a window closes", || closed.len() == 1);
        running.shutdown(DEADLINE).unwrap();
        assert_eq!(closed.all(), [window]);
    }
}

#[test]
fn open_windows_whose_keys_now_go_to_other_tasks_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    let start = |salt: u64, last| {
        let mut topology = Topology::builder("test");
        topology.checkpoints(DirectoryStore::open(&folder).unwrap(), DEADLINE);
        topology.spout("times", 1, scripted((0..64).map(Tuple).collect(), last));
        let windows = topology.window_bolt("windows", 2, by_time(100), clones(&Recording(Log::new())));
        windows.input("times", Grouping::fields_by(move |&time: &u64| (time, salt)));
        topology.build().unwrap().start(1).unwrap()
    };
    let first = start(1, Next::Idle);
    wait_until("all are emitted", || first.tasks()[0].metrics.emitted == 64);
    first.shutdown(DEADLINE).unwrap();
    let error = outcome(&start(2, Next::Done)).unwrap_err().to_string();
    assert!(error.contains("now go to another task"), "{error}");
    outcome(&start(1, Next::Done)).unwrap();
}
