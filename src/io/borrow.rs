//! How a thread that has to wait does the I/O meanwhile.

use super::event_loop::{EventLoop, IDLE, State};
use super::mailbox::Stop;
use super::reactor::Reactor;
use crate::sync::{MutexGuard, spin_loop};
use crate::wake::Waiter;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A poll cannot time out sooner.
const SHORTEST_POLL: Duration = Duration::from_millis(1);

impl EventLoop {
    /// A waiter that can [`wait`](Self::wait) here.
    pub fn waiter(&self) -> Waiter {
        Waiter::polling_with(self.interrupt.clone())
    }

    /// Blocks until `waiter` is woken or the deadline passes, and turns the loop meanwhile if it can be had.
    ///
    /// `since` is when the caller began to wait. It does not sleep before `spin_until`.
    pub fn wait(&self, waiter: &Arc<Waiter>, since: Instant, spin_until: Instant, deadline: Option<Instant>) {
        let mut state = self.state.lock();
        if deadline.is_some_and(|deadline| deadline < since + SHORTEST_POLL) {
            // It cannot poll for so short a time, so somebody else has to.
            if state.reactor.is_some() {
                self.recall(&mut state);
            }
        } else if let Some(mut borrowed) = Borrowed::take(self, &mut state) {
            borrowed.turn_until_woken(state, waiter, since, spin_until, deadline);
            drop(borrowed);
            if waiter.is_woken() {
                return;
            }
            state = self.state.lock();
            state.follow(waiter, since);
        } else {
            state.follow(waiter, since);
        }
        drop(state);
        sleep(waiter, spin_until, deadline);
    }
}

/// Blocks until `waiter` is woken or the deadline passes. It does not sleep before `spin_until`.
pub(crate) fn sleep(waiter: &Waiter, spin_until: Instant, deadline: Option<Instant>) {
    while !waiter.is_woken() && Instant::now() < spin_until {
        spin_loop();
    }
    waiter.sleep(deadline);
}

/// A borrowed loop, which goes back when this is dropped.
struct Borrowed<'a> {
    event_loop: &'a EventLoop,
    reactor: Option<Box<Reactor>>,
}

impl<'a> Borrowed<'a> {
    /// Takes the loop if it lies free, and otherwise asks for it.
    fn take(event_loop: &'a EventLoop, state: &mut State) -> Option<Self> {
        let is_free = !state.is_recalled;
        let reactor = state.reactor.take_if(|_| is_free);
        state.is_wanted = reactor.is_none();
        reactor.map(|reactor| {
            event_loop.set_turned_by_this_thread(true);
            Self { event_loop, reactor: Some(reactor) }
        })
    }

    /// It also stops at the deadline, and when the owner or a busier thread should have the loop.
    fn turn_until_woken(
        &mut self,
        mut state: MutexGuard<'a, State>,
        waiter: &Waiter,
        since: Instant,
        spin_until: Instant,
        deadline: Option<Instant>,
    ) {
        let mut now = Instant::now();
        loop {
            let timeout = if now < spin_until {
                Some(Duration::ZERO)
            } else {
                deadline.map(|it| it.saturating_duration_since(now))
            };
            self.turn(state, timeout, waiter);
            let Some(reactor) = &self.reactor else { return };
            if waiter.is_woken() || !reactor.hooks.is_empty() {
                return;
            }
            (now, state) = (Instant::now(), self.event_loop.state.lock());
            let is_over = state.mail.stop == Stop::Now || !reactor.has_services();
            let gives_way = now >= since + IDLE && std::mem::take(&mut state.is_wanted);
            if is_over || gives_way || deadline.is_some_and(|deadline| now >= deadline) {
                return;
            }
        }
    }

    /// A failure or a panic ends the loop, as it would on the I/O thread, and is not the borrower's to unwind with.
    fn turn(&mut self, state: MutexGuard<'a, State>, timeout: Option<Duration>, waiter: &Waiter) {
        let (event_loop, Some(reactor)) = (self.event_loop, &mut self.reactor) else { return };
        match catch_unwind(AssertUnwindSafe(|| event_loop.turn(state, reactor, timeout, Some(waiter)))) {
            Ok(Ok(_)) => return,
            Ok(Err(error)) => tracing::error!("the reactor failed: {error}"),
            Err(_) => tracing::error!("the reactor panicked"),
        }
        reactor.drop_services();
        event_loop.state.lock().mail.stop = Stop::Now;
    }
}

impl Drop for Borrowed<'_> {
    fn drop(&mut self) {
        self.event_loop.set_turned_by_this_thread(false);
        if let Some(reactor) = self.reactor.take() {
            self.event_loop.release(self.event_loop.state.lock(), reactor);
        }
    }
}
