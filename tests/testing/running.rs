//! Tasks, threads and the clock.

use crate::{HOUR, Link, SECOND};
use futures::FutureExt;
use std::future::{pending, poll_fn};
use std::sync::Arc;
use std::task::Poll;
use std::thread;
use std::time::{Duration, Instant};
use taskwire::checkpoint::{Aligner, AlignerConfig, Barrier, Event};
use taskwire::testing::Network;
use taskwire::{ClientConfig, Delivery, Outbound, RecvError, ServerConfig, TaskId, TaskMessage};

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

#[test]
fn two_sends_on_one_pair_that_each_need_a_reservation_both_get_one() {
    const SMALLEST: usize = 4096;
    for (gives_up, lag) in [(false, 0), (true, 0), (false, 7)] {
        let mut network = Network::new(1);
        let (near, far) = (network.host("near"), network.host("far"));
        network.set_latency(near, far, SECOND / 100);
        let config = ServerConfig::new().guaranteed_window(SMALLEST).max_window(SMALLEST).budget(0);
        let queue = network.context(far).bind_with("far:7000", config).unwrap().register_queue(TaskId(2)).unwrap();
        let config = ClientConfig::new().guaranteed_buffer(SMALLEST).max_buffer(SMALLEST).budget(SMALLEST);
        let client = network.context(near).connect_async_with("far:7000", config).unwrap();
        let message = |len| TaskMessage::new(TaskId(1), TaskId(2), vec![0; len]);
        network.spawn(far, async move { while queue.recv_async().await.is_ok() {} });
        network.block_on(HOUR, client.send_async(message(1))).unwrap().unwrap();
        network.run_for(SECOND);
        if gives_up {
            assert!(client.try_send(message(30_000)).unwrap_err().is_full());
            network.run_for(SECOND / 10);
        }
        let [mut first, second] = [20_000, 50_000].map(|len| Box::pin(client.send_async(message(len))));
        assert!(first.as_mut().now_or_never().is_none());
        if lag > 0 {
            network.run_for(Duration::from_millis(lag));
        }
        network.block_on(5 * SECOND, futures::future::try_join(second, first)).unwrap().unwrap();
    }
}

#[test]
fn a_message_that_was_refused_and_dropped_keeps_no_shorter_one_waiting() {
    let mut network = Network::new(1);
    let (near, far) = (network.host("near"), network.host("far"));
    let _unread = network.context(far).bind("far:7000").unwrap().register_queue(TaskId(2)).unwrap();
    let client = network.context(near).connect_async_with("far:7000", ClientConfig::new().budget(4096)).unwrap();
    let message = |len| TaskMessage::new(TaskId(1), TaskId(2), vec![0; len]);
    client.try_send(message(1)).unwrap();
    network.run_for(SECOND);
    assert!(client.try_send(message(8 << 20)).unwrap_err().is_full());
    network.run_for(SECOND);
    network.block_on(SECOND, client.send_async(message(200_000))).unwrap().unwrap();
}
