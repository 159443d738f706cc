//! What an error in `execute` leads to.

use crate::kit::*;
use crate::support::{DEADLINE, wait_until};
use std::sync::Arc;
use std::time::Instant;
use taskwire::harness::{
    Bolt, Collector, ErrorPolicy, Event, Grouping, RunError, Running, TaskContext, TaskResult, Topology, TopologyConfig,
};

/// Returns an error for the calls whose places in the shared log are listed.
#[derive(Clone)]
struct Brittle {
    calls: Log<String>,
    failing: &'static [usize],
    _port: Arc<()>,
}

impl Brittle {
    fn call(&self, name: String) -> TaskResult {
        let place = self.calls.len();
        self.calls.push(name);
        if self.failing.contains(&place) { Err(format!("call {place} broke").into()) } else { Ok(()) }
    }
}

impl Bolt for Brittle {
    type Input = u64;
    type Output = ();

    fn prepare(&mut self, _: &TaskContext) -> TaskResult {
        self.call("prepare".into())
    }

    fn execute(&mut self, number: u64, _: &mut Collector<()>) -> TaskResult {
        self.call(number.to_string())
    }

    fn cleanup(&mut self) -> TaskResult {
        self.call("cleanup".into())
    }
}

struct Case {
    running: Running,
    numbers: Replaying,
    calls: Log<String>,
    events: Log<Event>,
}

/// Three tuples, one at a time if there are ackers.
fn start(config: TopologyConfig, policy: ErrorPolicy, failing: &'static [usize]) -> Case {
    let (numbers, calls, (worker, events)) = (Replaying::new(3), Log::new(), watched());
    let mut topology = Topology::builder_with("test", config.max_pending(1));
    topology.spout("numbers", 1, clones(&numbers));
    let brittle = clones(&Brittle { calls: calls.clone(), failing, _port: Arc::default() });
    topology.bolt("brittle", 1, brittle).input("numbers", Grouping::shuffle()).on_error(policy);
    Case { running: topology.build().unwrap().start_with(2, worker).unwrap(), numbers, calls, events }
}

impl Case {
    fn story(&self) -> (String, Vec<String>) {
        (self.calls.all().join(" "), self.events.all().iter().map(Event::to_string).collect())
    }
}

#[test]
fn by_default_it_stops_the_topology() {
    let case = start(acking(), ErrorPolicy::default(), &[2]);
    assert_eq!(outcome(&case.running).unwrap_err().to_string(), "task brittle[0] failed: call 2 broke");
    assert_eq!(case.story(), ("prepare 0 1 cleanup".into(), vec![]));
}

#[test]
fn a_failed_tuple_is_replayed_or_stops_a_topology_that_cannot_replay_it() {
    let case = start(acking(), ErrorPolicy::fail_tuple(), &[2]);
    assert_eq!(outcome(&case.running).unwrap()[1].metrics.failed, 1);
    let events = vec!["task brittle[0] fails a tuple: call 2 broke".into()];
    assert_eq!(case.story(), ("prepare 0 1 2 1 cleanup".into(), events));
    for policy in [ErrorPolicy::fail_tuple(), ErrorPolicy::restart(1, MILLISECOND)] {
        let error = outcome(&start(TopologyConfig::new(), policy, &[2]).running).unwrap_err().to_string();
        assert!(error.contains("no `ackers`"), "{error}");
    }
}

#[test]
fn a_restart_fails_the_tuple_and_prepares_a_new_bolt_after_the_pause() {
    let started = Instant::now();
    // The second error is that of the new bolt's `prepare`.
    let case = start(acking(), ErrorPolicy::restart(2, 50 * MILLISECOND), &[2, 4]);
    assert_eq!(outcome(&case.running).unwrap()[1].metrics.restarts, 2);
    assert!(started.elapsed() >= 100 * MILLISECOND);
    let events = [2, 4].map(|call| format!("task brittle[0] is made afresh: call {call} broke"));
    assert_eq!(case.story(), ("prepare 0 1 cleanup prepare prepare 2 1 cleanup".into(), events.into()));
    assert_eq!((case.numbers.failed.all(), case.numbers.acked.sorted()), (vec![1], below(3)));
}

#[test]
fn a_restart_drops_the_old_bolt_first_and_goes_on_if_its_cleanup_fails() {
    let (calls, mut topology) = (Log::new(), Topology::builder("test"));
    topology.spout("numbers", 1, emitting(0..2u64));
    let (log, port) = (calls.clone(), Arc::new(()));
    let exclusive = move || {
        assert_eq!(Arc::strong_count(&port), 1, "the port is taken");
        Brittle { calls: log.clone(), failing: &[1, 2], _port: port.clone() }
    };
    let policy = ErrorPolicy::restart(1, MILLISECOND);
    topology.bolt("brittle", 1, exclusive).input("numbers", Grouping::all()).on_error(policy);
    run(topology, 1).unwrap();
    assert_eq!(calls.all().join(" "), "prepare 0 cleanup prepare 1 cleanup");
}

#[test]
fn the_error_after_the_last_restart_stops_the_topology() {
    let case = start(acking(), ErrorPolicy::restart(1, MILLISECOND), &[1, 4]);
    assert_eq!(outcome(&case.running).unwrap_err().to_string(), "task brittle[0] failed: call 4 broke");
    assert_eq!(case.story().0, "prepare 0 cleanup prepare 1 cleanup");
}

#[test]
fn the_pause_holds_up_neither_the_failure_nor_a_stop() {
    let case = start(acking(), ErrorPolicy::restart(1, 100 * DEADLINE), &[1]);
    wait_until("the spout hears of it", || case.numbers.failed.len() == 1);
    case.running.stop().unwrap();
    assert_eq!(case.story().0, "prepare 0 cleanup");
}

#[test]
fn no_policy_covers_the_first_prepare_or_a_panic() {
    for policy in [ErrorPolicy::fail_tuple(), ErrorPolicy::restart(9, MILLISECOND)] {
        assert!(matches!(outcome(&start(acking(), policy, &[0]).running), Err(RunError::Task { .. })));
        let mut topology = Topology::builder("test");
        topology.spout("numbers", 1, emitting(0..1u64));
        topology.bolt("wild", 1, sink(|_: u64| panic!("wild"))).input("numbers", Grouping::all()).on_error(policy);
        assert!(matches!(run(topology, 1), Err(RunError::Panic { .. })));
    }
}
