//! Windows by count and by event time.

use crate::cluster::Cluster;
use crate::kit::*;
use crate::support::{DEADLINE, wait_until};
use crate::window_kit::*;
use std::collections::BTreeMap;
use taskwire::harness::{
    Bolt, Collector, ErrorPolicy, Grouping, Next, Spout, SpoutCollector, Stream, TaskResult, Topology, TopologyConfig,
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
    topology.spout("times", 1, scripted((0..35).map(Progress).collect(), Next::Done));
    let log = times.clone();
    topology.bolt("watch", 1, move || Watching(log.clone())).input("times", Grouping::all()).event_time(10);
    run(topology, 1).unwrap();
    assert_eq!(times.all(), [10, 20, 30, u64::MAX]);
}

#[test]
fn a_failure_downstream_of_a_window_fails_exactly_its_tuples() {
    let (numbers, mut topology) = (Replaying::new(10), Topology::builder_with("test", acking()));
    topology.spout("numbers", 1, clones(&numbers));
    record(&mut topology, "windows", Windows::by_count(4).every(2), &["numbers"]);
    let mut is_first = true;
    let picky = bolt(move |start: u64, out: &mut Collector<()>, _| {
        if start == 2 && std::mem::take(&mut is_first) {
            out.reject();
        }
        Ok(())
    });
    topology.bolt("picky", 1, picky).input("windows", Grouping::global());
    run(topology, 2).unwrap();
    assert_eq!((numbers.failed.sorted(), numbers.acked.sorted()), (vec![2, 3, 4, 5], below(10)));
}

#[test]
fn tracked_tuples_are_acked_when_their_last_window_by_time_has_closed() {
    struct Tracked(std::ops::Range<u64>, Log<u64>);

    impl Spout for Tracked {
        type Output = u64;

        fn next_tuple(&mut self, out: &mut SpoutCollector<u64>) -> TaskResult<Next> {
            let Some(time) = self.0.next() else { return Ok(Next::Idle) };
            out.emit_progress(time)?;
            out.emit_tracked(time, time)?;
            Ok(Next::More)
        }

        fn ack(&mut self, id: u64) -> TaskResult {
            self.1.push(id);
            Ok(())
        }
    }

    let (acked, mut topology) = (Log::new(), Topology::builder_with("test", acking()));
    let log = acked.clone();
    topology.spout("times", 1, move || Tracked(0..23, log.clone()));
    record(&mut topology, "windows", by_time(10).every(5), &["times"]);
    let running = topology.build().unwrap().start(2).unwrap();
    wait_until("all have arrived", || running.tasks()[1].metrics.executed == 23 && acked.len() >= 15);
    assert_eq!(acked.sorted(), below(15));
    running.shutdown(DEADLINE).unwrap();
    assert_eq!(acked.sorted(), below(23));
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
fn a_restarted_worker_puts_the_replays_of_a_spout_that_was_done_into_whole_windows() {
    let (numbers, mut topology) = (Replaying::new(2000), Topology::builder_with("test", acking()));
    topology.spout("numbers", 1, clones(&numbers));
    let closed = record(&mut topology, "windows", by_time(1000), &["numbers"]);
    let forgotten = Log::new();
    topology.bolt("sink", 1, forgetful(&forgotten, 2)).input("windows", Grouping::global());
    let mut cluster = Cluster::start(topology.build().unwrap(), 2);
    wait_until("both windows are lost", || forgotten.len() == 2);
    cluster.kill(1, || ());
    cluster.restart(1);
    cluster.finish();
    assert_eq!(closed.all()[2..], [(0, 1000, below(1000)), (1000, 2000, (1000..2000).collect())]);
}

#[test]
fn a_tuple_that_times_out_leaves_its_window_by_time() {
    let (numbers, mut topology) =
        (Replaying::new(5), Topology::builder_with("test", acking().ack_timeout(20 * MILLISECOND)));
    topology.spout("numbers", 1, clones(&numbers));
    topology.spout("untracked", 1, scripted(vec![Tuple(7)], Next::Idle));
    let closed = record(&mut topology, "windows", by_time(10), &["numbers", "untracked"]);
    let running = topology.build().unwrap().start(1).unwrap();
    wait_until("there were replays", || running.tasks()[2].metrics.executed > 15);
    running.shutdown(DEADLINE).unwrap();
    let [(0, 10, tuples)] = &closed.all()[..] else { panic!("{:?}", closed.all()) };
    assert!(tuples.is_sorted_by(|a, b| a < b) && tuples.contains(&7), "{tuples:?}");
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
fn a_window_that_closes_before_any_replay_keeps_its_timed_out_tuples() {
    /// Promises the window's end when its one tuple has failed.
    struct Impatient(Option<Step>);

    impl Spout for Impatient {
        type Output = u64;

        fn next_tuple(&mut self, out: &mut SpoutCollector<u64>) -> TaskResult<Next> {
            match self.0.take() {
                Some(Tuple(time)) => out.emit_tracked(time, time)?,
                Some(Progress(time)) => return Ok(out.emit_progress(time).map(|()| Next::Done)?),
                None => {}
            }
            Ok(Next::Idle)
        }

        fn fail(&mut self, _: u64) -> TaskResult {
            self.0 = Some(Progress(10));
            Ok(())
        }
    }

    let mut topology = Topology::builder_with("test", acking().ack_timeout(200 * MILLISECOND));
    topology.spout("times", 1, || Impatient(Some(Tuple(3))));
    let closed = record(&mut topology, "windows", by_time(10), &["times"]);
    // On a busy machine the tuple can time out before the bolt has it.
    let executed = run(topology, 1).unwrap()[1].metrics.executed;
    assert_eq!(closed.all(), vec![(0, 10, vec![3]); executed as usize]);
}

#[test]
fn a_restarted_worker_waits_for_the_replays_of_every_spout() {
    let (forgotten, mut topology) = (Log::new(), Topology::builder_with("test", acking()));
    topology.spout("few", 1, clones(&Replaying::new(1)));
    let closed = record(&mut topology, "windows", by_time(10_000), &["few", "many"]);
    // It takes far longer than the other to fail its tuples.
    topology.spout("many", 1, clones(&Replaying::new(10_000)));
    topology.bolt("sink", 1, forgetful(&forgotten, 1)).input("windows", Grouping::global());
    let mut cluster = Cluster::start(topology.build().unwrap(), 2);
    wait_until("the window is lost", || forgotten.len() == 1);
    cluster.kill(1, || ());
    cluster.restart(1);
    cluster.finish();
    assert_eq!(Vec::from_iter(closed.all().iter().map(|window| window.2.len())), [10_001; 2]);
}
