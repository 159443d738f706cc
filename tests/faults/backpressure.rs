//! Flow control under races, and what the statistics say of it.

use crate::rig::*;
use crate::support::{DEADLINE, KIB, next, serve, wait_until};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use taskwire::{Error, IConnection, Outbound, QueueConfig, TaskId};

#[test]
fn a_consumer_that_keeps_stopping_and_starting_never_has_more_queued_than_was_granted() {
    const EACH: u64 = 1000;
    let (context, server) = serve(server_config().guaranteed_window(4 * KIB).budget(256 * KIB));
    let queue = server.register_queue_with(TASK, QueueConfig::new().capacity(32 * KIB)).unwrap();
    let mut sequence = Sequence::of(|_| 500);
    thread::scope(|scope| {
        for source in 0..16 {
            let client = context.connect_async(server.local_addr()).unwrap();
            let mut channel = client.channel(TaskId(source), TASK).unwrap();
            scope.spawn(move || {
                Sequence::of(|_| 500).send(&mut channel, 0..EACH);
                channel.flush(DEADLINE).unwrap();
                channel
            });
        }
        let mut random = fastrand::Rng::with_seed(1);
        while sequence.taken() < 16 * EACH {
            match next(&queue) {
                taskwire::Delivery::Lost(_) => {}
                delivery => sequence.check(&delivery),
            }
            if random.u8(..16) == 0 && sequence.taken() < 8 * EACH {
                wait_until("the backlog pauses the task", || !server.available(TASK));
            }
            let stats = server.stats();
            assert!(stats.queued_bytes <= (16 * 4 + 256) * KIB as u64 && stats.borrowed_bytes <= 256 * KIB as u64);
        }
    });
    assert!(server.stats().pauses > 0 && server.available(TASK));
}

#[test]
fn dropping_queues_deliveries_and_channels_at_random_hangs_nothing_and_leaks_nothing() {
    let (context, server) = serve(server_config().guaranteed_window(4 * KIB).max_window(64 * KIB));
    let client = context.connect_async(server.local_addr()).unwrap();
    let is_over = AtomicBool::new(false);
    let consume = |task: u32| {
        let mut random = fastrand::Rng::with_seed(task.into());
        while !is_over.load(Relaxed) {
            let queue = server.register_queue(TaskId(task)).unwrap();
            let mut kept: Vec<_> = Vec::new();
            for _ in 0..random.u8(..30) {
                kept.extend(queue.recv_timeout(ms(1)));
                kept.retain(|_| random.bool());
            }
        }
    };
    let produce = |source: u32| {
        let mut random = fastrand::Rng::with_seed(source.into());
        for _ in 0..400 {
            let mut channel = client.channel(TaskId(source), TaskId(random.u32(..2))).unwrap();
            let outcome = (0..random.u8(..10)).try_for_each(|_| match random.u8(..8) {
                0 => channel.send_marker(b"barrier"),
                1 => channel.send_timeout(&[0; 100_000][..random.usize(..100_000)], DEADLINE),
                _ => channel.send_timeout(&[0; 2000][..random.usize(..2000)], DEADLINE),
            });
            outcome.unwrap_or_else(|error| assert!(matches!(error.error(), Error::Lost(_)), "{error}"));
            match random.u8(..4) {
                0 => assert!(!channel.flush(DEADLINE).is_err_and(|error| error.is_timeout())),
                1 => _ = channel.finish(),
                _ => {}
            }
        }
    };
    thread::scope(|scope| {
        (0..2).for_each(|task| _ = scope.spawn(move || consume(task)));
        let producers: Vec<_> = (0..3).map(|source| scope.spawn(move || produce(source))).collect();
        let outcomes: Vec<_> = producers.into_iter().map(|producer| producer.join()).collect();
        is_over.store(true, Relaxed);
        outcomes.into_iter().for_each(Result::unwrap);
    });

    let queues = [0, 1].map(|task| server.register_queue(TaskId(task)).unwrap());
    wait_until("every channel is gone and every byte repaid", || {
        queues.iter().for_each(|queue| while queue.try_recv().is_ok() {});
        [server.stats(), client.stats()].iter().all(|s| s.channels.is_empty() && s.borrowed_bytes + s.queued_bytes == 0)
    });
    assert_eq!((server.stats().rejected_connections, client.is_closed()), (0, false));
    assert!(server.stats().messages > 0 && !client.flush(DEADLINE).is_err_and(|error| error.is_timeout()));
}

#[test]
fn the_statistics_single_out_the_one_stalled_channel_in_a_hundred() {
    const STALLED: TaskId = TaskId(42);
    let (context, server) = serve(server_config());
    let client = context.connect_async(server.local_addr()).unwrap();
    let queues: Vec<_> = (0..100).map(|task| server.register_queue(TaskId(task)).unwrap()).collect();
    let mut channels: Vec<_> = queues.iter().map(|queue| client.channel(queue.task(), queue.task()).unwrap()).collect();
    for (channel, queue) in channels.iter_mut().zip(&queues).filter(|(_, queue)| queue.task() != STALLED) {
        channel.send(b"flows").unwrap();
        next(queue);
    }
    wait_until("the stall reaches the sender", || {
        while channels[STALLED.0 as usize].try_send(&[0; 10_000]).is_ok() {}
        let stats = channel_stats(&client, STALLED);
        !client.available(STALLED) && stats.queued_bytes > 0 && stats.credit < 10_000 && !stats.blocked.is_zero()
    });

    for channel in client.stats().channels {
        assert_eq!([!channel.blocked.is_zero(), channel.queued_bytes > 0], [channel.target == STALLED; 2]);
    }
    for task in server.stats().tasks {
        assert_eq!([task.paused, task.queued_bytes > 0], [task.task == STALLED; 2]);
    }
}
