//! Users' own counters and gauges.

use crate::kit::*;
use crate::support::wait_until;
use taskwire::harness::{
    Bolt, Collector, Counter, Gauge, Grouping, Next, TaskContext, TaskReport, TaskResult, Topology, TopologyConfig,
    WorkerConfig,
};

#[derive(Clone, Default)]
struct Measuring {
    names: Vec<String>,
    sum: Counter,
    last: Gauge,
}

impl Bolt for Measuring {
    type Input = u64;
    type Output = ();

    fn prepare(&mut self, context: &TaskContext) -> TaskResult {
        context.counter("sum")?.add(1000);
        (self.sum, self.last) = (context.counter("sum")?, context.gauge("größe")?);
        self.names.iter().try_for_each(|name| context.counter(name).map(drop))
    }

    fn execute(&mut self, number: u64, _: &mut Collector<()>) -> TaskResult {
        self.sum.add(number);
        self.last.set(number as f64 / 2.0);
        Ok(())
    }
}

#[test]
fn they_are_in_each_tasks_own_report_and_in_the_masters() {
    let mut topology = Topology::builder_with("test", TopologyConfig::new().heartbeat(5 * MILLISECOND));
    topology.spout("numbers", 1, spout(|out| Ok((0..6u64).try_for_each(|it| out.emit(it)).map(|()| Next::Idle)?)));
    topology.bolt("measure", 2, Measuring::default).input("numbers", Grouping::shuffle());
    let (workers, _proxies) = start_apart(&topology.build().unwrap(), 2, &WorkerConfig::new());
    let values = |it: &TaskReport| Some((*it.metrics.counters.get("sum")?, *it.metrics.gauges.get("größe")?));
    let heard = || Vec::from_iter(workers[0].heartbeats().iter().map(values));
    wait_until("the master has them", || heard() == [None, Some((1006, 2.0)), Some((1009, 2.5))]);
    assert_eq!(values(&workers[1].tasks()[0]), Some((1006, 2.0)));
    // Before the proxies, or each worker would spend its `close_timeout` on the other.
    drop(workers);
}

#[test]
fn a_bad_name_or_one_too_many_is_refused() {
    let numbered = |count| (0..count).map(|number: u32| format!("{number:64}")).collect();
    for (names, refusal) in [
        (numbered(98), None),
        (numbered(99), Some("above 100 counters and gauges")),
        (vec!["".into()], Some("has 1 to 64 characters")),
        (vec!["x".repeat(65)], Some("has 1 to 64 characters")),
        (vec!["a\nb".into()], Some(r#"no control character, unlike "a\nb""#)),
    ] {
        let mut topology = Topology::builder("test");
        topology.spout("numbers", 1, emitting(0..1u64));
        topology
            .bolt("measure", 1, clones(&Measuring { names, ..Measuring::default() }))
            .input("numbers", Grouping::all());
        match (run(topology, 2), refusal) {
            (Ok(tasks), None) => assert_eq!(tasks[1].metrics.counters.len(), 99),
            (Err(error), Some(refusal)) => assert!(error.to_string().contains(refusal), "{error}"),
            (outcome, _) => panic!("{outcome:?}"),
        }
    }
}
