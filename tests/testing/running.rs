//! Tasks, threads and the clock.

use crate::{HOUR, Link, SECOND};
use std::future::{pending, poll_fn};
use std::sync::Arc;
use std::task::Poll;
use std::thread;
use std::time::{Duration, Instant};
use taskwire::checkpoint::{Aligner, AlignerConfig, Barrier, Event};
use taskwire::testing::Network;
use taskwire::{Delivery, RecvError, TaskId};

#[test]
fn timers_are_exact_and_a_suspended_hosts_task_waits() {
    let mut network = Network::new(1);
    let (host, clock) = (network.host("a"), network.clock());
    assert_eq!(network.block_on(SECOND, clock.sleep(SECOND)), Ok(()));
    assert!(network.block_on(Duration::MAX, clock.timeout(SECOND, pending::<()>())).unwrap().is_err());
    assert!(network.block_on(SECOND, clock.sleep(Duration::MAX)).is_err());
    assert_eq!(clock.elapsed(), 3 * SECOND);

    let task = network.spawn(host, clock.timeout(HOUR, clock.sleep(SECOND)));
    network.suspend(host);
    assert!(network.run_until(10 * SECOND, || task.is_finished()).is_err());
    network.resume(host);
    assert_eq!(network.block_on(Duration::ZERO, task), Ok(Some(Ok(()))));
}

#[test]
fn work_that_never_waits_does_not_stop_the_clock() {
    let spin = || {
        poll_fn(|context| {
            context.waker().wake_by_ref();
            Poll::<()>::Pending
        })
    };
    let mut link = Link::new(1);
    assert!(link.network.block_on(SECOND / 10, spin()).is_err());
    link.network.spawn(link.near, spin());
    assert!(link.time_to_cross() < SECOND / 10);
}

#[test]
fn the_aligners_timeout_runs_on_the_simulated_clock() {
    let mut link = Link::new(1);
    let mut aligner = Aligner::new(AlignerConfig::new().timeout(HOUR));
    aligner.add_queue(&link.queue, [TaskId(1), TaskId(9)]);
    link.channel.try_send_marker(&Barrier::new(1).encode()).unwrap();
    assert!(matches!(link.network.block_on(SECOND, aligner.recv_async()), Ok(Ok(Event::Started(_)))));
    assert_eq!(aligner.deadline(), Some(link.network.clock().now() + HOUR));
    link.network.run_for(HOUR - SECOND);
    assert!(aligner.try_recv().is_err());
    link.network.run_for(SECOND);
    assert!(matches!(aligner.try_recv(), Ok(Event::Snapshot { aligned: false, .. })));
}

#[test]
fn other_threads_may_block_but_the_networks_own_may_not() {
    let Link { mut network, near, far, mut channel, queue, .. } = Link::new(1);
    assert!(matches!(queue.recv(), Err(RecvError::WouldDeadlock)));
    let producer = thread::spawn(move || {
        (0..2000).for_each(|_| channel.send(&[7; 5000]).unwrap());
        channel.finish().unwrap();
    });
    let consumer = thread::spawn(move || {
        let mut count = 0;
        loop {
            match queue.recv().unwrap() {
                Delivery::Batch(batch) => count += batch.len(),
                Delivery::End(_) => return count,
                other => panic!("{other:?}"),
            }
        }
    });
    let deadline = Instant::now() + 60 * SECOND;
    network.cut(near, far);
    while !consumer.is_finished() {
        assert!(Instant::now() < deadline);
        network.run_for(Duration::from_millis(1));
        thread::yield_now();
    }
    assert_eq!((producer.join().unwrap(), consumer.join().unwrap()), ((), 2000));
}

#[test]
fn dropping_the_network_frees_what_its_hosts_held() {
    let (mut link, held) = (Link::new(1), Arc::new(()));
    let in_hook = (held.clone(), link.server.clone());
    link.server.also_on_event(move |_| drop(in_hook.clone()));
    let in_task = held.clone();
    link.network.spawn(link.near, async move {
        pending::<()>().await;
        drop(in_task)
    });
    drop(link);
    assert_eq!(Arc::strong_count(&held), 1);
}
