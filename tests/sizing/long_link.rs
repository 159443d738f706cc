//! Windows that open for a long round trip.

use crate::job::*;
use std::time::Duration;
use taskwire::{ClientConfig, IConnection, QueueConfig, ServerConfig};

const MIB: usize = 1 << 20;
const ONE_WAY: Duration = Duration::from_millis(100);
/// Two and a half times what 4 MiB in each round trip would carry.
const RATE: f64 = 50.0 * MB;

fn plan(inputs: usize, size: usize) -> Plan {
    Plan { queue: QueueConfig::new(), one_way: ONE_WAY, inputs, size, rate: RATE, ..Plan::default() }
}

fn settled_rate(plan: Plan) -> f64 {
    let mut job = Job::start(plan);
    job.run_for(6 * SECOND);
    job.run_for(2 * SECOND)
}

#[test]
fn a_consumer_that_keeps_up_gets_its_whole_rate() {
    for (inputs, size) in [(1, 50_000), (16, 50_000), (1, MIB), (64, MIB)] {
        let rate = settled_rate(plan(inputs, size));
        assert!(rate > 0.9 * RATE, "{rate} with {inputs} inputs of {size} B");
    }
}

#[test]
fn a_limit_that_the_user_has_set_still_holds() {
    let capped = [
        Plan { server: ServerConfig::new().max_window(4 * MIB), ..plan(1, 50_000) },
        Plan { queue: QueueConfig::new().capacity(4 * MIB), ..plan(1, 50_000) },
        Plan { queue: QueueConfig::new().capacity(4 * MIB), ..plan(64, MIB) },
        Plan { client: ClientConfig::new().max_buffer(4 * MIB), ..plan(1, 50_000) },
    ];
    for (index, rate) in capped.map(settled_rate).into_iter().enumerate() {
        let per_round_trip = rate * 2.0 * ONE_WAY.as_secs_f64();
        assert!((0.5..1.3).contains(&(per_round_trip / (4 * MIB) as f64)), "{per_round_trip} in case {index}");
    }
}

#[test]
fn a_window_opens_only_within_the_budget() {
    let mut job = Job::start(Plan { server: ServerConfig::new().budget(6 * MIB), ..plan(1, 50_000) });
    job.run_for(6 * SECOND);
    assert!((1..=2 * MIB as u64).contains(&job.server.stats().borrowed_bytes));
}

#[test]
fn a_slow_consumer_or_a_short_link_keeps_the_default_window() {
    let short = Plan { one_way: Duration::from_micros(400), ..plan(1, 50_000) };
    for plan in [Plan { rate: MB, ..plan(1, 50_000) }, short] {
        let mut job = Job::start(plan);
        job.run_for(3 * SECOND);
        assert_eq!(job.task_stats().size, 4 * MIB as u64);
    }
}

#[test]
fn a_target_is_met_on_top_of_the_round_trips() {
    for rate in [100.0 * KB, 20.0 * MB] {
        let mut job = Job::start(Plan { one_way: ONE_WAY, inputs: 2, size: 1000, rate, ..Plan::default() });
        job.run_for(12 * SECOND);
        assert!(job.run_for(2 * SECOND) > 0.9 * rate);
        let delay = job.checkpoint();
        assert!(delay < TARGET + 6 * ONE_WAY, "{delay:?}");
    }
}
