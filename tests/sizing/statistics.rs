//! The figures that show how a queue keeps up.

use crate::job::*;
use std::time::Duration;
use taskwire::{IConnection, QueueConfig};

#[test]
fn the_rate_follows_the_consumer_with_or_without_a_target() {
    for queue in [Plan::default().queue, QueueConfig::new()] {
        let mut job = Job::start(Plan { inputs: 1, queue, ..Plan::default() });
        assert_eq!(job.task_stats().rate, 0);
        for rate in [MB, 200.0 * KB] {
            job.rate = rate;
            job.run_for(4 * SECOND);
            let shown = job.task_stats().rate as f64;
            assert!((0.9..1.1).contains(&(shown / rate)), "{shown} in place of {rate}");
        }
        job.network.run_for(100 * SECOND);
        assert!(job.task_stats().rate < 10_000);
    }
}

#[test]
fn the_size_and_the_oldest_message_show_the_target() {
    let mut job = Job::start(Plan::default());
    job.run_for(2 * SECOND);
    let stats = job.task_stats();
    assert!((30_000..100_000).contains(&stats.size), "{stats:?}");
    assert!((TARGET / 4..TARGET * 3 / 2).contains(&stats.oldest), "{stats:?}");
    job.busy = 0;
    job.run_for(SECOND);
    assert_eq!(job.task_stats().oldest, Duration::ZERO);
}

#[test]
fn a_held_channel_shows_since_when_and_its_messages_age() {
    let mut job = Job::start(Plan { inputs: 1, one_way: Duration::ZERO, ..Plan::default() });
    job.channels[0].try_send_marker(b"barrier").unwrap();
    job.channels[0].try_send(b"behind it").unwrap();
    job.network.run_for(SECOND);
    let marker = job.queue.try_recv().unwrap();
    job.network.run_for(2 * SECOND);
    assert_eq!(job.server.stats().channels[0].held_for, 2 * SECOND);
    assert!(job.task_stats().oldest.abs_diff(3 * SECOND) < TARGET / 10);
    drop(marker);
    assert_eq!(job.server.stats().channels[0].held_for, Duration::ZERO);
}
