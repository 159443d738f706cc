//! The thread that answers for an event loop.

use super::event_loop::{EventLoop, LEASE, State};
use super::reactor::{Reactor, Stop};
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Dropping it ends the loop, and fails everyone who waits on its services.
pub(crate) struct Owner {
    event_loop: Arc<EventLoop>,
    /// `None` only while it stands by.
    reactor: Option<Box<Reactor>>,
}

impl Owner {
    /// A loop for a thread to [`run`](Self::run). If it `is_manual`, no other thread does its work.
    pub fn new(is_manual: bool) -> io::Result<Self> {
        let (event_loop, reactor) = EventLoop::new(is_manual)?;
        Ok(Self { event_loop, reactor: Some(reactor) })
    }

    /// A loop for this thread to [`turn`](Self::turn).
    pub fn manual() -> io::Result<Self> {
        Self::new(true).inspect(|owner| owner.event_loop.set_turned_by_this_thread(true))
    }

    pub fn event_loop(&self) -> &Arc<EventLoop> {
        &self.event_loop
    }

    /// Turns, or stands by for a borrower, until it is told to stop.
    pub fn run(mut self) {
        let event_loop = self.event_loop.clone();
        event_loop.set_turned_by_this_thread(true);
        let mut has_turned = false;
        while let Some(reactor) = &mut self.reactor {
            let mut state = event_loop.state.lock();
            if is_finished(&state, reactor) {
                break;
            }
            // Giving way only after a turn spares the thread that asked a wake-up: it has probably just had its
            // message, and will find the loop free when it comes back.
            if has_turned && std::mem::take(&mut state.is_wanted) {
                state.renewed = Instant::now();
                let Some(reactor) = self.reactor.take() else { break };
                event_loop.release(state, reactor);
                event_loop.run_hooks(self.reactor.insert(stand_by(&event_loop)));
                has_turned = false;
            } else if let Err(error) = event_loop.turn(state, reactor, None, None) {
                return tracing::error!("the reactor failed: {error}");
            } else {
                has_turned = true;
            }
        }
        self.finish();
    }

    /// Waits up to `timeout` for work, and does one round of it. Says whether there was any.
    ///
    /// A forked child that does so goes on in its parent's place, as a daemon does.
    pub fn turn(&mut self, timeout: Option<Duration>) -> io::Result<bool> {
        self.event_loop.process.take_over();
        let Some(reactor) = &mut self.reactor else { return Ok(false) };
        self.event_loop.turn(self.event_loop.state.lock(), reactor, timeout, None)
    }

    /// How long the caller may wait for the poller's descriptor before the next turn. Mail then makes it readable.
    pub fn next_timeout(&mut self) -> Option<Duration> {
        let reactor = self.reactor.as_mut()?;
        let mut state = self.event_loop.state.lock();
        // A caller that waits for an edge would never hear again of events that are already there.
        let is_due = reactor.has_unseen_events() || is_finished(&state, reactor);
        reactor.plan(&mut state.mail, is_due.then_some(Duration::ZERO))
    }

    pub fn is_finished(&self) -> bool {
        self.reactor.as_ref().is_none_or(|reactor| is_finished(&self.event_loop.state.lock(), reactor))
    }

    /// Takes a last turn, since a shutdown that has run out of time has just queued its goodbyes.
    pub fn finish(mut self) {
        // A hook ends a connection's turn before its write, so it takes two.
        for _ in 0..2 {
            _ = self.turn(Some(Duration::ZERO));
        }
    }
}

fn is_finished(state: &State, reactor: &Reactor) -> bool {
    let is_idle = !reactor.has_services() && state.mail.spawned.is_empty();
    state.mail.stop == Stop::Now || state.mail.stop == Stop::WhenIdle && is_idle
}

/// Waits until the loop lies free, and is either called for or overdue.
fn stand_by(event_loop: &EventLoop) -> Box<Reactor> {
    let mut state = event_loop.state.lock();
    loop {
        let due = state.renewed + LEASE;
        let is_overdue = Instant::now() >= due;
        let is_wanted_back = is_overdue || state.is_recalled;
        if let Some(reactor) = state.reactor.take_if(|_| is_wanted_back) {
            (state.is_recalled, state.owner_is_parked) = (false, false);
            return reactor;
        }
        // While messages come often, looking once in a while costs less than being woken whenever the borrower leaves.
        // Once the borrower has slept for a whole lease, it is the other way round.
        state.owner_is_parked = is_overdue;
        if is_overdue {
            event_loop.standby.wait(&mut state);
        } else {
            event_loop.standby.wait_until(&mut state, due);
        }
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        let mut state = self.event_loop.state.lock();
        (state.mail.stop, state.mail.is_asleep) = (Stop::Now, false);
        let never_started = std::mem::take(&mut state.mail.spawned);
        drop(state);
        never_started.iter().for_each(|(_, slot)| drop(slot.take()));
        self.reactor = None;
        self.event_loop.set_turned_by_this_thread(false);
    }
}
