//! Deals services to a context's event loops in turn.

use super::event_loop::{EventLoop, WAKER_TOKEN};
use super::reactor::Stop;
use super::service::{Driver, Service, Slot};
use super::socket::Registrar;
use crate::endpoint::Wakers;
use crate::sync::Ordering;
use mio::Token;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Instant;

pub(crate) struct Spawner {
    loops: Vec<Arc<EventLoop>>,
    /// Tokens are never reused, so a stale event or waker cannot reach another service.
    last_token: AtomicUsize,
}

/// Where a service will run.
pub(crate) struct Place {
    slot: Arc<Slot>,
    home: Home,
}

#[derive(Clone)]
struct Home {
    event_loop: Arc<EventLoop>,
    token: Token,
}

impl Driver for Home {
    fn schedule(&self, is_in_a_hurry: bool) {
        self.event_loop.post(is_in_a_hurry, |mail| {
            if mail.stop != Stop::Now && mail.woken.last() != Some(&self.token) {
                mail.woken.push(self.token);
            }
        });
    }

    fn refuse_writers(&self) {
        self.event_loop.admits_writers.store(false, Ordering::SeqCst);
    }

    fn admit_writer(&self) -> Option<Instant> {
        (self.event_loop.admits_writers.load(Ordering::SeqCst) && self.event_loop.process.is_current())
            .then(Instant::now)
    }
}

impl Spawner {
    pub fn new(loops: Vec<Arc<EventLoop>>) -> Self {
        Self { loops, last_token: AtomicUsize::new(WAKER_TOKEN.0) }
    }

    pub fn loops(&self) -> &[Arc<EventLoop>] {
        &self.loops
    }

    pub fn reserve(&self) -> Place {
        let token = Token(self.last_token.fetch_add(1, std::sync::atomic::Ordering::Relaxed) + 1);
        let home = Home { event_loop: self.loops[token.0 % self.loops.len()].clone(), token };
        Place { slot: Slot::new(home.clone()), home }
    }

    /// Has each loop end once its services have.
    pub fn stop_when_idle(&self) {
        self.stop_at(Stop::WhenIdle);
    }

    pub fn stop(&self) {
        self.stop_at(Stop::Now);
    }

    fn stop_at(&self, stop: Stop) {
        for event_loop in &self.loops {
            event_loop.post(true, |mail| (mail.stop, mail.is_interrupted) = (mail.stop.max(stop), true));
        }
    }

    /// Whether any loop has stopped, so that new services might never run.
    pub fn is_stopped(&self) -> bool {
        self.loops.iter().any(|event_loop| event_loop.state.lock().mail.stop == Stop::Now)
    }
}

impl Place {
    pub fn wakers(&self) -> Wakers {
        self.slot.wakers()
    }

    pub fn registrar(&self) -> Registrar {
        let Home { event_loop, token } = &self.home;
        Registrar { registry: event_loop.registry().clone(), token: *token, process: event_loop.process.clone() }
    }

    /// Starts `service`, or drops it if the loop has stopped.
    pub fn spawn(self, service: impl Service + 'static) {
        self.slot.fill(Box::new(service));
        let mut unstarted = Some(self.slot);
        self.home.event_loop.post(true, |mail| {
            mail.spawned.extend(unstarted.take_if(|_| mail.stop != Stop::Now).map(|slot| (self.home.token, slot)));
        });
        unstarted.inspect(|slot| drop(slot.take()));
    }
}
