//! Windows by count and by event time.

use crate::kit::*;
use crate::support::{DEADLINE, wait_until};
use crate::window_kit::*;
use std::collections::BTreeMap;
use taskwire::harness::{
    Bolt, Collector, ErrorPolicy, Grouping, Next, Stream, TaskResult, Topology, TopologyConfig, Window, WindowBolt,
    Windows,
};

/// The windows and the late tuples.
fn windows_of(steps: Vec<Step>, windows: Windows<u64>, workers: usize) -> (Vec<Closed>, Vec<u64>) {
    let (late, mut topology) = (Log::new(), Topology::builder("test"));
    topology.spout("times", 1, scripted(steps, Next::Done));
    let closed = record(&mut topology, "windows", windows, &["times"]);
    topology.bolt("late", 1, logging(&late)).input_from("windows", Stream::LATE, Grouping::global());
    let tasks = run(topology, workers).unwrap();
    assert_eq!(tasks[1].metrics.counters["late"], late.len() as u64);
    (closed.all(), late.all())
}

#[test]
fn by_count_they_tumble_or_slide_and_a_short_one_takes_the_rest() {
    let windows_of = |count: u64, windows| {
        let mut topology = Topology::builder("test");
        topology.spout("numbers", 1, emitting(0..count));
        let closed = record(&mut topology, "windows", windows, &["numbers"]);
        run(topology, 2).unwrap();
        Vec::from_iter(closed.all().into_iter().map(|window| window.2))
    };
    assert_eq!(windows_of(7, Windows::by_count(3)), [vec![0, 1, 2], vec![3, 4, 5], vec![6]]);
    assert_eq!(windows_of(6, Windows::by_count(3)), [[0, 1, 2], [3, 4, 5]]);
    assert_eq!(windows_of(6, Windows::by_count(3).every(2)), [vec![0, 1, 2], vec![2, 3, 4], vec![4, 5]]);
    assert_eq!(windows_of(4, Windows::by_count(3).every(1)), [[0, 1, 2], [1, 2, 3]]);
    assert_eq!(windows_of(2, Windows::by_count(3).every(1)), [[0, 1]]);
    assert!(windows_of(0, Windows::by_count(3)).is_empty());
}

#[test]
fn by_time_a_tuple_is_late_once_all_of_its_windows_have_closed() {
    let steps = vec![Tuple(12), Tuple(3), Progress(9), Tuple(4), Progress(10), Tuple(9), Tuple(2), Tuple(1_000_000)];
    let tumbling = vec![(0, 10, vec![3, 4]), (10, 20, vec![12]), (1_000_000, 1_000_010, vec![1_000_000])];
    assert_eq!(windows_of(steps.clone(), by_time(10), 2), (tumbling, vec![9, 2]));
    let (sliding, late) = windows_of(steps, by_time(10).every(5), 1);
    assert_eq!(sliding[..3], [(0, 10, vec![3, 4]), (5, 15, vec![9, 12]), (10, 20, vec![12])]);
    assert_eq!((sliding.len(), late), (5, vec![2]));
}

#[test]
fn by_time_they_agree_with_a_plain_model() {
    let mut rng = fastrand::Rng::with_seed(1);
    for round in 0..40 {
        let size = rng.u64(1..12);
        let slide = rng.u64(1..=size);
        let (mut steps, mut progress, mut expected, mut late) =
            (Vec::new(), 0, BTreeMap::<_, Vec<_>>::new(), Vec::new());
        for now in 0..200u64 {
            let time = (now + rng.u64(..20)).saturating_sub(15);
            let starts = (0..=time).step_by(slide as usize).filter(|start| start + size > time.max(progress));
            if starts.map(|start| expected.entry(start).or_default().push(time)).count() == 0 {
                late.push(time);
            }
            let promise = now.saturating_sub(rng.u64(..30));
            progress = progress.max(promise);
            steps.extend([Tuple(time), Progress(promise)]);
        }
        expected.values_mut().for_each(|times| times.sort_unstable());
        let expected = expected.into_iter().map(|(start, times)| (start, start + size, times)).collect();
        assert_eq!(windows_of(steps, by_time(size).every(slide), 1 + round % 2), (expected, late), "{size}/{slide}");
    }
}

#[test]
fn the_greatest_times_and_sizes_overflow_nothing() {
    const MAX: u64 = u64::MAX;
    let steps = vec![Tuple(MAX), Tuple(0), Progress(MAX - 1), Tuple(MAX - 1)];
    let (closed, late) = windows_of(steps.clone(), by_time(10), 2);
    assert_eq!((closed, late), (vec![(0, 10, vec![0]), (MAX - 5, MAX, vec![MAX - 1, MAX])], vec![]));
    let (closed, _) = windows_of(steps, by_time(MAX), 1);
    assert_eq!(closed, [(0, MAX, vec![0, MAX - 1]), (MAX, MAX, vec![MAX])]);
}

#[test]
fn a_window_closes_when_the_slowest_spout_has_passed_it_through_any_bolts_between() {
    for (threads, workers) in [(0, 1), (0, 3), (2, 3)] {
        let config = TopologyConfig::new().serialize_threads(threads).deserialize_threads(threads);
        let mut topology = Topology::builder_with("test", config);
        topology.spout("ahead", 1, scripted(vec![Tuple(1), Tuple(11), Tuple(21), Progress(100)], Next::Idle));
        topology.spout("behind", 1, scripted(vec![Tuple(2), Tuple(12), Progress(25), Tuple(26)], Next::Idle));
        topology.spout("done", 1, scripted(vec![Tuple(3)], Next::Done));
        topology.bolt("relay", 2, relay::<u64>).input("behind", Grouping::shuffle());
        let tens = record(&mut topology, "tens", by_time(10), &["ahead", "relay", "done"]);
        let twenties = record(&mut topology, "twenties", by_time(20), &["tens"]);
        let running = topology.build().unwrap().start(workers).unwrap();
        wait_until("the windows close", || twenties.len() == 1 && running.tasks()[5].metrics.executed == 7);
        assert_eq!(tens.all(), [(0, 10, vec![1, 2, 3]), (10, 20, vec![11, 12])]);
        assert_eq!(twenties.all(), [(0, 20, vec![0, 10])]);
        running.shutdown(DEADLINE).unwrap();
        assert_eq!(tens.all()[2..], [(20, 30, vec![21, 26])]);
    }
}

#[test]
fn a_plain_bolt_can_ask_for_progress() {
    struct Watching(Log<u64>);

    impl Bolt for Watching {
        type Input = u64;
        type Output = ();

        fn execute(&mut self, _: u64, _: &mut Collector<()>) -> TaskResult {
            Ok(())
        }

        fn on_progress(&mut self, time: u64, _: &mut Collector<()>) -> TaskResult {
            self.0.push(time);
            Ok(())
        }
    }

    let (times, mut topology) = (Log::new(), Topology::builder("test"));
    topology.spout("times", 1, scripted((0..35).flat_map(|time| [Progress(time), Tuple(time)]).collect(), Next::Done));
    let log = times.clone();
    topology.bolt("watch", 1, move || Watching(log.clone())).input("times", Grouping::all()).event_time(10);
    run(topology, 1).unwrap();
    assert_eq!(times.all(), [10, 20, 30, u64::MAX]);
}

#[test]
fn senseless_windows_and_a_restart_that_would_lose_them_are_refused() {
    for (windows, policy, problem) in [
        (by_time(0), ErrorPolicy::stop(), "size 0 and slide 0 of bolt `w` do not satisfy 1 <= slide <= size"),
        (Windows::by_count(3).every(4), ErrorPolicy::stop(), "1 <= slide <= size"),
        (by_time(1 << 20).every(1), ErrorPolicy::stop(), "size <= 65536 * slide"),
        (by_time(1), ErrorPolicy::restart(1, MILLISECOND), "a restart of bolt `w` would lose its windows"),
    ] {
        let mut topology = Topology::builder("test");
        topology.spout("numbers", 1, emitting(0..1u64));
        let bolt = topology.window_bolt("w", 1, windows, clones(&Recording(Log::new())));
        bolt.input("numbers", Grouping::all()).on_error(policy);
        let refusal = topology.build().unwrap_err().to_string();
        assert!(refusal.ends_with(problem), "{refusal}");
    }
}

#[test]
fn what_a_bolt_emits_at_the_end_of_its_input_is_not_late() {
    for config in [TopologyConfig::new(), acking()] {
        let mut topology = Topology::builder_with("test", config);
        topology.spout("numbers", 1, emitting(0..6u64));
        record(&mut topology, "fours", Windows::by_count(4), &["numbers"]);
        let closed = record(&mut topology, "windows", by_time(100), &["fours"]);
        run(topology, 2).unwrap();
        assert_eq!(closed.all(), [(0, 100, vec![0, 4])]);
    }
}

#[test]
fn what_several_tasks_emit_in_finish_goes_into_the_same_windows() {
    struct Totals;

    impl Bolt for Totals {
        type Input = u64;
        type Output = u64;

        fn execute(&mut self, _: u64, _: &mut Collector<u64>) -> TaskResult {
            Ok(())
        }

        fn finish(&mut self, out: &mut Collector<u64>) -> TaskResult {
            Ok((0..3).try_for_each(|time| out.emit(time))?)
        }
    }

    for (windows, size) in [(by_time(10), 10), (Windows::by_count(100), 100)] {
        let mut topology = Topology::builder("test");
        topology.spout("numbers", 1, emitting(0..4u64));
        topology.bolt("totals", 2, || Totals).input("numbers", Grouping::shuffle());
        let closed = record(&mut topology, "windows", windows, &["totals"]);
        run(topology, 2).unwrap();
        assert_eq!(closed.all(), [(0, size, vec![0, 0, 1, 1, 2, 2])]);
    }
}

#[test]
fn what_finish_emits_joins_the_windows_that_have_tuples_already() {
    #[derive(Default)]
    struct Fours(Vec<u64>);

    impl Bolt for Fours {
        type Input = u64;
        type Output = u64;

        fn execute(&mut self, time: u64, out: &mut Collector<u64>) -> TaskResult {
            self.0.push(time);
            if self.0.len() == 4 { self.finish(out) } else { Ok(()) }
        }

        fn finish(&mut self, out: &mut Collector<u64>) -> TaskResult {
            Ok(self.0.drain(..).try_for_each(|time| out.emit(time))?)
        }
    }

    for has_checkpoints in [false, true] {
        let (folder, mut topology) = (tempfile::tempdir().unwrap(), Topology::builder("test"));
        if has_checkpoints {
            topology.checkpoints(taskwire::harness::DirectoryStore::open(&folder).unwrap(), DEADLINE);
        }
        topology.spout("numbers", 1, emitting(0..11u64));
        topology.spout("ahead", 1, scripted(vec![Progress(1000)], Next::Done));
        topology.bolt("fours", 2, Fours::default).input("numbers", Grouping::shuffle());
        topology.bolt("relay", 1, relay::<u64>).input("fours", Grouping::shuffle());
        let by_time = record(&mut topology, "by time", by_time(20), &["relay", "ahead"]);
        let by_count = record(&mut topology, "by count", Windows::by_count(20), &["relay"]);
        run(topology, 2).unwrap();
        assert_eq!([by_time.all(), by_count.all()], [[(0, 20, below(11))], [(0, 20, below(11))]]);
    }
}

#[test]
fn a_tuple_that_an_acker_follows_is_refused_with_a_pointer_to_checkpoints() {
    for windows in [by_time(10), Windows::by_count(10)] {
        let mut topology = Topology::builder_with("test", acking());
        topology.spout("numbers", 1, clones(&Replaying::new(5)));
        let bolt = topology.window_bolt("w", 1, windows, clones(&Recording(Log::new())));
        bolt.input("numbers", Grouping::all()).on_error(ErrorPolicy::fail_tuple());
        let error = run(topology, 2).unwrap_err().to_string();
        assert!(error.starts_with("task w[0] failed: windows") && error.contains("`checkpoints`"), "{error}");
    }
}

#[test]
fn between_the_windows_of_a_burst_results_leave_ticks_come_and_a_stop_is_heard() {
    const WINDOWS: u64 = 20_000;

    #[derive(Clone)]
    struct Slow(Log<u64>, Log<usize>);

    impl WindowBolt for Slow {
        type Input = u64;
        type Output = u64;

        fn execute(&mut self, window: Window<u64>, out: &mut Collector<u64>) -> TaskResult {
            std::thread::sleep(MILLISECOND);
            self.0.push(window.start());
            Ok(if window.start() == 0 { out.emit(0) } else { Ok(()) }?)
        }

        fn tick(&mut self, _: &mut Collector<u64>) -> TaskResult {
            self.1.push(self.0.len());
            Ok(())
        }
    }

    for (promise, last) in [(WINDOWS, Next::Idle), (0, Next::Done)] {
        let (slow, results, mut topology) = (Slow(Log::new(), Log::new()), Log::new(), Topology::builder("test"));
        topology.spout("times", 1, scripted((0..WINDOWS).map(Tuple).chain([Progress(promise)]).collect(), last));
        topology.window_bolt("slow", 1, by_time(1), clones(&slow)).input("times", Grouping::all()).tick(MILLISECOND);
        topology.bolt("sink", 1, logging::<u64>(&results)).input("slow", Grouping::all());
        let running = topology.build().unwrap().start(1).unwrap();
        wait_until("a result and a tick come", || results.len() > 0 && slow.1.all().last() > Some(&0));
        running.stop().unwrap();
        assert!(slow.0.len() < WINDOWS as usize);
    }
}

#[test]
fn a_late_tuple_that_no_bolt_takes_is_an_error_of_the_window_bolt() {
    let outcome_with = |policy| {
        let (closed, mut topology) = (Log::new(), Topology::builder("test"));
        topology.spout("times", 1, scripted(vec![Tuple(1), Progress(10), Tuple(12), Tuple(2)], Next::Done));
        let windows = topology.window_bolt("windows", 1, by_time(10), clones(&Recording(closed.clone())));
        windows.input("times", Grouping::global()).on_error(policy);
        run(topology, 1).map(|tasks| (closed.all(), tasks[1].metrics.counters["late"]))
    };
    let error = outcome_with(ErrorPolicy::default()).unwrap_err().to_string();
    assert!(error.contains("a tuple of time 2 is late") && error.contains("Stream::LATE"), "{error}");
    assert_eq!(outcome_with(ErrorPolicy::fail_tuple()).unwrap(), (vec![(0, 10, vec![1]), (10, 20, vec![12])], 1));
}
