//! Model checks of the wake-ups between senders, the event loop and consumers, on the real handles and a local link.
//!
//! The clock stands still, so no timer can hide a lost wake-up: loom reports it as a deadlock.

use super::runtime::Runtime;
use super::{AsyncClient, Channel, IConnection, Server, TaskQueue};
use crate::clock::{AtomicInstant, Clock};
use crate::config::{ClientConfig, ContextConfig, ServerConfig};
use crate::error::Error;
use crate::id::TaskId;
use crate::io::Owner;
use crate::shared::{Delivery, Sweeper};
use crate::sync::{explore, spawn};
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

const TASK: TaskId = TaskId(7);
const WINDOW: usize = 4096;

/// Who moves the data.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Mover {
    TheLoop,
    WhoeverSends,
}

/// A session that is up, with one channel open.
struct World {
    owner: Owner,
    runtime: Arc<Runtime>,
    client: AsyncClient,
    queue: TaskQueue,
    _sweeper: Sweeper,
}

impl World {
    fn new(mover: Mover) -> (Self, Channel) {
        let owner = Owner::new(mover == Mover::TheLoop).unwrap();
        let clock = Clock::following(Arc::new(AtomicInstant::new(Instant::now() + Duration::from_secs(3600))));
        let mut runtime = Runtime::new(ContextConfig::new(), std::slice::from_ref(&owner), clock.clone());
        runtime.is_manual = mover == Mover::TheLoop;
        let (runtime, config) = (Arc::new(runtime), ServerConfig::new().guaranteed_window(WINDOW).budget(0));
        let sweeper = Sweeper::start(&config, runtime.pool.clone(), clock, Waker::noop().clone(), 1);
        let server = Server::new(&runtime, sweeper.inbox().clone(), ([0, 0, 0, 0], 0).into());
        let config = ClientConfig::new().guaranteed_buffer(WINDOW).max_buffer(WINDOW).gather(Duration::ZERO);
        let (queue, client) = (server.register_queue(TASK).unwrap(), server.local_client_with(config).unwrap());
        let channel = client.channel(TaskId(1), TASK).unwrap();
        let mut world = Self { owner, runtime, client, queue, _sweeper: sweeper };
        world.settle();
        (world, channel)
    }

    /// Turns the loop on this thread until it would sleep.
    fn settle(&mut self) {
        while self.owner.turn(Some(Duration::ZERO)).unwrap() {}
    }

    /// Runs `application` on this thread against the loop on another.
    fn race(mut self, application: impl FnOnce(&AsyncClient, &TaskQueue)) {
        self.settle();
        let thread = spawn(|| self.owner.run());
        application(&self.client, &self.queue);
        self.runtime.spawner.stop();
        thread.join().unwrap();
    }
}

fn with_either_mover(preemptions: usize, scenario: fn(World, Channel)) {
    for mover in [Mover::TheLoop, Mover::WhoeverSends] {
        explore(preemptions, move || {
            let (world, channel) = World::new(mover);
            scenario(world, channel);
        });
    }
}

/// The first bytes of the next `count` messages.
fn take(queue: &TaskQueue, count: usize) -> Vec<u8> {
    let mut taken = Vec::new();
    while taken.len() < count {
        let Delivery::Batch(batch) = queue.recv().unwrap() else { panic!("expected a batch") };
        taken.extend(batch.iter().map(|payload| payload[0]));
    }
    taken
}

#[test]
fn an_append_is_sent_wherever_the_loop_is_in_going_to_sleep() {
    with_either_mover(2, |world, mut channel| {
        world.race(|_, queue| {
            (1..=3).for_each(|number| channel.send(&[number]).unwrap());
            assert_eq!(take(queue, 3), [1, 2, 3]);
        });
    });
}

#[test]
fn an_acknowledgement_frees_a_blocked_sender_and_its_flush() {
    with_either_mover(2, |world, mut channel| {
        world.race(|client, _| {
            (1..=2).for_each(|number| channel.send(&[number; 2048]).unwrap());
            // The buffer is full, and only the first message has credit.
            channel.send(&[3; 2048]).unwrap();
            assert_eq!(client.stats().messages, 3);
        });
    });
    with_either_mover(2, |world, mut channel| {
        world.race(|_, queue| {
            channel.send(&[1]).unwrap();
            channel.flush(Duration::MAX).unwrap();
            assert!(queue.try_recv().is_ok());
        });
    });
}

#[test]
fn a_send_that_races_a_close_is_either_delivered_or_refused() {
    with_either_mover(2, |mut world, mut channel| {
        channel.send(&[1]).unwrap();
        world.settle();
        let sender = spawn(move || ([2, 3].into_iter().filter(|&it| channel.send(&[it]).is_ok()).collect(), channel));
        world.client.0.outbox().drain(&crate::wire::Ending::Finished);
        world.settle();
        let (accepted, _channel): (Vec<u8>, _) = sender.join().unwrap();
        world.settle();
        world.client.close(Duration::MAX).unwrap();
        assert_eq!(take(&world.queue, 1 + accepted.len())[1..], accepted);
        assert!(matches!(world.queue.recv(), Ok(Delivery::Lost(_))));
    });
}

#[test]
fn a_close_wakes_a_blocked_sender() {
    explore(3, || {
        let (world, mut channel) = World::new(Mover::TheLoop);
        channel.send(&[1; WINDOW]).unwrap();
        let sender = spawn(move || channel.send(&[2; WINDOW]));
        world.client.0.outbox().drain(&crate::wire::Ending::Finished);
        assert!(matches!(sender.join().unwrap().unwrap_err().error(), Error::Closed));
    });
}

#[test]
fn the_loop_wakes_a_close_once_all_is_delivered() {
    with_either_mover(2, |world, mut channel| {
        channel.send(&[1]).unwrap();
        world.race(|client, _| client.close(Duration::MAX).unwrap());
    });
}

#[test]
fn a_waiting_consumer_is_woken_by_a_dropped_marker_or_by_the_arrival_behind_it() {
    explore(2, || {
        let (mut world, mut channel) = World::new(Mover::TheLoop);
        channel.send_marker(b"barrier").unwrap();
        world.settle();
        let (marker, queue) = (world.queue.recv().unwrap(), world.queue.clone());
        channel.send(&[1]).unwrap();
        let consumer = spawn(move || take(&queue, 1));
        let aligner = spawn(move || drop(marker));
        world.settle();
        aligner.join().unwrap();
        assert_eq!(consumer.join().unwrap(), [1]);
    });
}

#[test]
fn credit_that_a_consumer_returns_reaches_the_sender_while_the_connection_collects_notices() {
    with_either_mover(2, |mut world, mut channel| {
        let mut sibling = world.client.channel(TaskId(2), TASK).unwrap();
        for number in 1..=2 {
            channel.send(&[number; 3000]).unwrap();
            sibling.send(&[number; 3000]).unwrap();
            world.settle();
        }
        world.race(|_, queue| assert_eq!(take(queue, 4), [1, 1, 2, 2]));
    });
}
