//! `QueueConfig::target_delay`.

use crate::job::*;
use std::time::Duration;
use taskwire::checkpoint::{Aligner, AlignerConfig, Barrier, Event};
use taskwire::internals::network::Network;
use taskwire::{Error, IConnection, QueueConfig, ServerConfig, TaskId};

/// The consumer has all the work that it can do, and a marker waits for about the target.
#[track_caller]
fn assert_on_target(job: &mut Job) {
    let rate = job.run_for(SECOND);
    assert!(rate > 0.95 * job.rate, "{rate} of {}", job.rate);
    let delay = job.checkpoint();
    assert!(delay < 2 * TARGET, "{delay:?}");
}

#[test]
fn a_marker_waits_for_about_the_target_however_slow_the_consumer() {
    for (inputs, rate) in [(1, 20.0 * KB), (8, 50.0 * KB), (8, MB), (64, MB)] {
        let mut job = Job::start(Plan { inputs, rate, ..Plan::default() });
        (0..2).for_each(|_| assert_on_target(&mut job));
    }
}

#[test]
fn it_holds_behind_tiny_slow_messages_and_behind_many_inputs() {
    for (inputs, size, messages_a_second) in [(1, 4, 100.0), (8, 1, 500.0), (300, 16, 10_000.0)] {
        let mut job = Job::start(Plan { inputs, size, rate: size as f64 * messages_a_second, ..Plan::default() });
        assert_on_target(&mut job);
    }
}

/// How long a barrier waits in a full queue that an aligner reads, behind a consumer of 50 KB/s.
fn delay_behind_an_aligner(queue: QueueConfig) -> Duration {
    let Job { mut network, queue, mut channels, .. } = Job::start(Plan { queue, inputs: 1, ..Plan::default() });
    let mut aligner = Aligner::new(AlignerConfig::new());
    aligner.add_queue(&queue, [TaskId(0)]);
    assert!(aligner.try_recv().is_err());
    network.run_for(SECOND);
    let (due, mut sent) = (network.now() + 10 * SECOND, None);
    loop {
        while channels[0].try_send(&[7; 100]).is_ok() {}
        if sent.is_none() && network.now() >= due {
            channels[0].try_send_marker(&Barrier::new(1).encode()).unwrap();
            sent = Some(network.now());
        }
        assert!(network.now() < due + 60 * SECOND, "the barrier never comes");
        match aligner.try_recv() {
            Ok(Event::Batch(batch)) => network.run_for(Duration::from_millis(2) * batch.len() as u32),
            Ok(_) => return network.now() - sent.unwrap(),
            Err(_) => network.run_for(Duration::from_millis(1)),
        }
    }
}

#[test]
fn an_aligner_gives_a_target_to_a_queue_that_has_none() {
    let by_default = delay_behind_an_aligner(QueueConfig::new());
    assert!(by_default < 2 * TARGET, "{by_default:?}");
    let chosen = delay_behind_an_aligner(QueueConfig::new().target_delay(2 * SECOND));
    assert!((SECOND..4 * SECOND).contains(&chosen), "{chosen:?}");
}

#[test]
fn an_aligners_queue_takes_a_backlog_until_the_first_receive() {
    let mut job = Job::start(Plan { queue: QueueConfig::new(), inputs: 1, ..Plan::default() });
    let mut aligner = Aligner::new(AlignerConfig::new());
    aligner.add_queue(&job.queue, [TaskId(0)]);
    (0..1000).for_each(|_| job.channels[0].try_send(&[7; 1000]).unwrap());
    job.network.run_for(SECOND);
    job.channels[0].flush(Duration::ZERO).unwrap();
}

#[test]
fn without_a_target_a_marker_waits_for_seconds() {
    let mut job = Job::start(Plan { queue: QueueConfig::new(), ..Plan::default() });
    job.run_for(SECOND);
    assert!(job.checkpoint() > 5 * SECOND);
}

#[test]
fn it_follows_a_consumer_that_slows_down_or_speeds_up() {
    let mut job = Job::start(Plan { rate: 10.0 * MB, size: 1000, ..Plan::default() });
    for (rate, settling) in [(10.0 * MB, SECOND), (5.0 * MB, SECOND), (200.0 * KB, 4 * SECOND), (20.0 * MB, SECOND)] {
        job.rate = rate;
        job.run_for(settling);
        assert_on_target(&mut job);
    }
}

#[test]
fn a_window_does_not_collapse_when_credit_is_slow_to_bring_data() {
    // The sender's lag, and the round trip.
    let (short, third) = (Duration::from_micros(400), TARGET / 3);
    for (lag, round_trip) in [(Duration::ZERO, third), (Duration::ZERO, 3 * TARGET), (TARGET, short), (third, third)] {
        let mut job = Job::start(Plan { inputs: 1, size: 20, ..Plan::default() });
        // The server learns the round trip while that is still short, and the window then fades.
        job.run_for(TARGET);
        job.busy = 0;
        job.run_for(2 * SECOND);
        (job.busy, job.lag) = (1, lag);
        job.path.set_latency(round_trip / 2);
        job.run_for(10 * SECOND);
        let per_round = job.run_for(3 * SECOND) * (lag + round_trip).as_secs_f64();
        assert!(per_round > 16.0 * KB, "{per_round} B in {lag:?} and {round_trip:?}");
        let delay = job.checkpoint();
        assert!(delay < 2 * (TARGET + round_trip), "{delay:?} with {lag:?} and {round_trip:?}");
    }
}

#[test]
fn one_busy_input_among_idle_ones_gets_the_whole_rate_and_later_shares_it() {
    let mut job = Job::start(Plan { inputs: 100, size: 1000, rate: 10.0 * MB, ..Plan::default() });
    job.busy = 1;
    assert_on_target(&mut job);
    job.busy = 4;
    job.run_for(2 * SECOND);
    job.taken.fill(0);
    assert_on_target(&mut job);
    let (least, most) = (job.taken[..4].iter().min().unwrap(), job.taken.iter().max().unwrap());
    assert!(2 * least > *most, "{:?}", &job.taken[..4]);
}

#[test]
fn a_message_larger_than_the_target_allows_goes_alone() {
    for size in [700, 20_000, 1_000_000] {
        // Each takes the consumer a second.
        let mut job = Job::start(Plan { inputs: 1, size, rate: size as f64, ..Plan::default() });
        assert!(job.run_for(10 * SECOND) > 0.95 * job.rate);
        // One is with the consumer, one in its queue and one with the sender.
        let delay = job.checkpoint();
        assert!(delay <= 3 * SECOND + TARGET, "{delay:?} with {size} B");
    }
}

#[test]
fn a_batch_is_a_small_part_of_the_target_also_after_a_sudden_slowdown() {
    let mut job = Job::start(Plan { inputs: 1, rate: 5.0 * MB, ..Plan::default() });
    job.run_for(SECOND);
    job.rate = 50.0 * KB;
    job.run_for(3 * SECOND);
    job.largest_batch = 0;
    job.run_for(SECOND);
    assert!(job.task_stats().queued_bytes > 50_000, "the old backlog is gone, so this shows nothing");
    assert!(job.largest_batch as f64 <= job.rate * TARGET.as_secs_f64() / 4.0, "{}", job.largest_batch);
}

#[test]
fn credit_from_a_fast_spell_is_not_there_for_a_later_burst() {
    for pause in [SECOND * 2, Duration::from_millis(30)] {
        let mut job = Job::start(Plan { inputs: 1, rate: 5.0 * MB, ..Plan::default() });
        job.run_for(SECOND);
        job.busy = 0;
        for _ in 0..2 * SECOND.as_millis() / pause.as_millis() {
            job.run_for(pause);
            job.channels[0].try_send(&[7; 100]).unwrap();
        }
        (job.busy, job.rate) = (1, 50.0 * KB);
        job.run_for(TARGET);
        let delay = job.checkpoint();
        assert!(delay < 2 * TARGET, "{delay:?} after pauses of {pause:?}");
    }
}

#[test]
fn a_lone_message_of_the_usual_size_finds_its_credit_waiting() {
    let mut job = Job::start(Plan { inputs: 1, size: 5000, ..Plan::default() });
    job.run_for(SECOND);
    job.busy = 0;
    for _ in 0..3 {
        job.run_for(5 * SECOND);
        assert!(job.client.stats().channels[0].credit > 5000);
        job.channels[0].try_send(&[7; 5000]).unwrap();
    }
}

#[test]
fn it_binds_a_sender_before_the_consumer_has_started() {
    let mut job = Job::start(Plan { inputs: 1, ..Plan::default() });
    let mut accepted = 0;
    for _ in 0..10 {
        accepted += (0..).take_while(|_| job.channels[0].try_send(&[7; 100]).is_ok()).count();
        job.network.run_for(TARGET);
    }
    // One on each side of the channel.
    assert!((1..=2).contains(&accepted), "{accepted}");
}

#[test]
fn a_target_out_of_range_is_refused_by_name() {
    let server = Network::new(0).bind(ServerConfig::new()).unwrap();
    for delay in [Duration::ZERO, Duration::MAX] {
        let refusal = server.register_queue_with(TaskId(0), QueueConfig::new().target_delay(delay)).unwrap_err();
        assert!(matches!(refusal, Error::InvalidSetting { setting: "target_delay", .. }), "{refusal}");
    }
}
