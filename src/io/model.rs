//! Model checks of the event loop's sleep against those who leave it mail.

use super::reactor::{Io, Next, Service};
use super::{EventLoop, Spawner};
use crate::endpoint::Turn;
use crate::sync::{AtomicU64, Ordering, Signal, explore, spawn};
use std::sync::Arc;

/// Ends when it has been run after two increments, and signals when it is dropped.
struct Counter(Arc<(AtomicU64, Signal)>);

impl Service for Counter {
    fn run(&mut self, _: &Io<'_>, _: &mut Turn<'_>) -> Next {
        if self.0.0.load(Ordering::Relaxed) == 2 { Next::Done } else { Next::Wait(None) }
    }
}

impl Drop for Counter {
    fn drop(&mut self) {
        self.0.1.set();
    }
}

#[test]
fn a_loop_never_sleeps_on_a_new_service_or_a_wake_up() {
    explore(3, || {
        let loops = [EventLoop::new().unwrap()];
        let (spawner, [event_loop]) = (Spawner::new(&loops), loops);
        let reactor = spawn(|| event_loop.run());
        let (seat, shared) = (spawner.seat(), Arc::<(AtomicU64, Signal)>::default());
        let (waker, counted) = (seat.waker(), shared.clone());
        let increment = move || {
            counted.0.fetch_add(1, Ordering::Relaxed);
            waker.wake_by_ref();
        };
        let other = spawn(increment.clone());
        seat.spawn(Counter(shared.clone()));
        increment();
        shared.1.wait();
        other.join().unwrap();
        spawner.stop_when_idle();
        reactor.join().unwrap();
    });
}

#[test]
fn a_stop_ends_the_loop_and_drops_a_service_that_races_it() {
    explore(3, || {
        let loops = [EventLoop::new().unwrap()];
        let (spawner, [event_loop]) = (Spawner::new(&loops), loops);
        let reactor = spawn(|| event_loop.run());
        let (seat, shared) = (spawner.seat(), Arc::<(AtomicU64, Signal)>::default());
        let service = Counter(shared.clone());
        let starter = spawn(|| seat.spawn(service));
        spawner.stop();
        reactor.join().unwrap();
        starter.join().unwrap();
        assert!(shared.1.take());
    });
}
