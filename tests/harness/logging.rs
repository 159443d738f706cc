//! What a peer or the data can repeat is an event each time, and a warning only now and then.

use crate::kit::*;
use crate::log;
use crate::support::wait_until;
use std::thread;
use std::time::Instant;
use taskwire::harness::{Collector, ErrorPolicy, Grouping, Running, Topology, WorkerConfig};
use tracing::Level;

const EVENTS: usize = 30;

/// Waits for many events, and returns what the thread that reported them has logged.
fn few_warnings(start: impl FnOnce(WorkerConfig) -> Running) -> Vec<String> {
    log::start(Level::WARN);
    let (reporters, started) = (Log::new(), Instant::now());
    let log = reporters.clone();
    let running = start(WorkerConfig::new().on_event(move |_| log.push(thread::current().id())));
    wait_until("there are many events", || reporters.len() >= EVENTS);
    drop(running);
    let mut lines = log::lines_of(reporters.all()[0]);
    lines.retain(|line| !line.contains("outgoing channel"));
    assert!((5..=5 + started.elapsed().as_secs() as usize).contains(&lines.len()), "{lines:#?}");
    lines
}

#[test]
fn failed_tuples_get_few_warnings_of_one_line_each() {
    let mut topology = Topology::builder("test");
    topology.spout("numbers", 1, emitting(0..EVENTS));
    let broken = bolt(|_: usize, _: &mut Collector<()>, _| Err("two\nlines".into()));
    topology.bolt("broken", 1, broken).input("numbers", Grouping::all()).on_error(ErrorPolicy::fail_tuple());
    let warnings = few_warnings(|config| topology.build().unwrap().start_with(1, config).unwrap());
    assert!(warnings[0].contains("task broken[0] fails a tuple: two lines"), "{warnings:?}");
}
