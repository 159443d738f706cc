//! Model checks of the event loop: its sleep, and the hand-over of a service and of the loop itself between threads.

use super::service::{Readiness, Service};
use super::{EventLoop, Owner, Spawner};
use crate::endpoint::{Next, Turn, Wakers};
use crate::sync::{AtomicBool, AtomicU64, Mutex, Ordering, Signal, explore, spawn};
use crate::wake::{Wait, WaitList, Waiter};
use loom::thread::JoinHandle;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// What threads ask of a [`Worker`], and what it has done.
#[derive(Default)]
struct Work {
    asked: AtomicU64,
    /// A list for each wait: one list wakes in the order of addresses, and loom needs every replay to be the same.
    done: Mutex<(u64, Vec<WaitList>)>,
    wants_hook: AtomicBool,
    is_in_hook: AtomicBool,
    hooked: Signal,
    dropped: Signal,
}

/// Does what has been asked, in either kind of turn, and ends when that is `until`.
struct Worker {
    work: Arc<Work>,
    until: u64,
}

impl Service for Worker {
    fn run(&mut self, _: Readiness, turn: &mut Turn<'_>) -> Next {
        assert!(turn.is_write_only || !self.work.is_in_hook.load(Ordering::SeqCst), "the loop turned beside a hook");
        let (asked, mut done) = (self.work.asked.load(Ordering::Relaxed), self.work.done.lock());
        done.0 = asked;
        done.1.drain(..).for_each(|mut list| list.wake_all(turn.wakes));
        if !turn.is_write_only && self.work.wants_hook.swap(false, Ordering::Relaxed) {
            let work = self.work.clone();
            turn.hooks.push(Box::new(move || {
                assert!(IS_OWNER.with(std::cell::Cell::get), "a hook ran on a borrower's thread");
                work.is_in_hook.store(true, Ordering::SeqCst);
                work.is_in_hook.store(false, Ordering::SeqCst);
                work.hooked.set();
            }));
        }
        if asked == self.until && !turn.is_write_only { Next::Done } else { Next::Wait(None) }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.work.dropped.set();
    }
}

loom::thread_local! {
    static IS_OWNER: std::cell::Cell<bool> = std::cell::Cell::new(false);
}

fn new_loop() -> (Owner, Spawner) {
    let owner = Owner::new(false).unwrap();
    let spawner = Spawner::new(vec![owner.event_loop().clone()]);
    (owner, spawner)
}

fn start(owner: Owner) -> JoinHandle<()> {
    spawn(|| {
        IS_OWNER.with(|it| it.set(true));
        owner.run();
    })
}

/// A loop that runs one worker that never ends.
struct Running {
    spawner: Spawner,
    event_loop: Arc<EventLoop>,
    work: Arc<Work>,
    wakers: Wakers,
    thread: JoinHandle<()>,
}

impl Running {
    fn new() -> Self {
        let ((mut owner, spawner), work) = (new_loop(), Arc::<Work>::default());
        let place = spawner.reserve();
        let wakers = place.wakers();
        place.spawn(Worker { work: work.clone(), until: u64::MAX });
        owner.turn(Some(Duration::ZERO)).unwrap();
        Self { spawner, event_loop: owner.event_loop().clone(), work, wakers, thread: start(owner) }
    }

    fn stop(self) {
        self.spawner.stop();
        self.thread.join().unwrap();
    }
}

/// Blocks until `count` things are done, on `event_loop` if there is one.
fn await_done(work: &Work, count: u64, event_loop: Option<&EventLoop>) {
    let (waiter, since) = (Arc::new(event_loop.map_or_else(Waiter::default, EventLoop::waiter)), Instant::now());
    loop {
        let mut done = work.done.lock();
        if done.0 >= count {
            return;
        }
        let mut list = WaitList::default();
        _ = list.add::<()>(Wait::With(&waiter));
        done.1.push(list);
        drop(done);
        match event_loop {
            Some(event_loop) => event_loop.wait(&waiter, since, since, None),
            None => waiter.sleep(None),
        }
        assert!(waiter.take_wake_up());
    }
}

#[test]
fn a_loop_never_sleeps_on_a_new_service_or_a_wake_up() {
    explore(2, || {
        let (owner, spawner) = new_loop();
        let (thread, place, work) = (start(owner), spawner.reserve(), Arc::<Work>::default());
        let (waker, asked_of) = (place.wakers().turn, work.clone());
        let ask = move || {
            asked_of.asked.fetch_add(1, Ordering::Relaxed);
            waker.wake_by_ref();
        };
        let other = spawn(ask.clone());
        place.spawn(Worker { work: work.clone(), until: 2 });
        ask();
        work.dropped.wait();
        other.join().unwrap();
        spawner.stop_when_idle();
        thread.join().unwrap();
    });
}

#[test]
fn a_stop_ends_the_loop_and_drops_a_service_that_races_it() {
    explore(3, || {
        let (owner, spawner) = new_loop();
        let (thread, place, work) = (start(owner), spawner.reserve(), Arc::<Work>::default());
        let worker = Worker { work: work.clone(), until: 2 };
        let starter = spawn(|| place.spawn(worker));
        spawner.stop();
        thread.join().unwrap();
        starter.join().unwrap();
        assert!(work.dropped.take());
    });
}

#[test]
fn a_write_is_never_lost_to_another_writer_or_to_the_loop() {
    for other_writes_too in [false, true] {
        explore(2, move || {
            let running = Running::new();
            let (work, wakers) = (running.work.clone(), running.wakers.clone());
            let other = spawn(move || {
                work.asked.fetch_add(1, Ordering::Relaxed);
                if other_writes_too { wakers.connection.write_here() } else { wakers.turn.wake() }
            });
            running.work.asked.fetch_add(1, Ordering::Relaxed);
            running.wakers.connection.write_here();
            await_done(&running.work, 2, None);
            other.join().unwrap();
            running.stop();
        });
    }
}

#[test]
fn work_gets_done_whoever_has_the_loop_and_after_its_borrower_has_left() {
    explore(2, || {
        let running = Running::new();
        // The first wait asks for the loop, the second may borrow it, and the third leaves it to the owner.
        for (count, event_loop) in (1..).zip([Some(&*running.event_loop), Some(&*running.event_loop), None]) {
            running.work.asked.fetch_add(1, Ordering::Relaxed);
            running.wakers.turn_unhurried.wake_by_ref();
            await_done(&running.work, count, event_loop);
        }
        running.stop();
    });
}

#[test]
fn two_borrowers_and_a_writer_on_another_thread_all_get_on() {
    explore(2, || {
        let running = Running::new();
        let (work, event_loop, wakers) = (running.work.clone(), running.event_loop.clone(), running.wakers.clone());
        let other = spawn(move || {
            work.asked.fetch_add(1, Ordering::Relaxed);
            wakers.turn.wake_by_ref();
            await_done(&work, 1, Some(&event_loop));
            work.asked.fetch_add(1, Ordering::Relaxed);
            wakers.connection.write_here();
        });
        await_done(&running.work, 2, Some(&running.event_loop));
        other.join().unwrap();
        running.stop();
    });
}

#[test]
fn a_hook_that_a_borrower_meets_runs_on_the_owner() {
    explore(3, || {
        let running = Running::new();
        for count in 1..=2 {
            running.work.wants_hook.store(count == 2, Ordering::Relaxed);
            running.work.asked.fetch_add(1, Ordering::Relaxed);
            running.wakers.turn_unhurried.wake_by_ref();
            await_done(&running.work, count, Some(&running.event_loop));
        }
        running.work.hooked.wait();
        running.stop();
    });
}
