//! One turn of an event loop: waits for sockets, mail and deadlines, and runs each service that is ready once.

use super::service::{Readiness, Slot, slack};
use crate::clock::{Absence, Attendance};
use crate::endpoint::{Hook, Next, SCRATCH_LEN, Turn};
use crate::id::IdMap;
use crate::ring::Watch;
use crate::sync::Poller;
use crate::wake::Wakes;
use mio::{Events, Token};
use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// The part of an event loop that only one thread at a time can have.
pub(super) struct Reactor {
    pub poll: Poller,
    events: Events,
    /// Whether the last turn asked for events.
    has_polled: bool,
    services: IdMap<Token, Entry>,
    ready: VecDeque<Token>,
    /// The rings whose writers will not ring, since this loop has not slept since it read them.
    watched: Vec<(Token, Watch)>,
    timers: BTreeSet<(Instant, Token)>,
    started: Instant,
    attendance: Attendance,
    /// For how long the loop has been absent in all.
    absent: Duration,
    scratch: Box<[u8]>,
    wakes: Wakes,
    /// What the I/O thread has to call before any service runs again.
    pub hooks: Vec<Hook>,
}

struct Entry {
    slot: Arc<Slot>,
    /// `Some` while it is in `ready`.
    readiness: Option<Readiness>,
    /// Its entry in `timers`. A near one is left alone when the deadline moves later, which costs one idle run.
    timer: Option<Instant>,
    /// How much of the loop's absence the service has heard of.
    excused: Duration,
}

impl Reactor {
    pub fn new(poll: Poller) -> Self {
        Self {
            poll,
            events: Events::with_capacity(1024),
            has_polled: false,
            services: IdMap::default(),
            ready: VecDeque::new(),
            watched: Vec::new(),
            timers: BTreeSet::new(),
            started: Instant::now(),
            attendance: Attendance::new(Instant::now()),
            absent: Duration::ZERO,
            scratch: vec![0; SCRATCH_LEN].into(),
            wakes: Wakes::default(),
            hooks: Vec::new(),
        }
    }

    pub fn has_services(&self) -> bool {
        !self.services.is_empty()
    }

    pub fn drop_services(&mut self) {
        self.services.drain().for_each(|(_, entry)| drop(entry.slot.take()));
    }

    /// Whether every service has done all that it can.
    pub fn is_caught_up(&self) -> bool {
        self.ready.is_empty()
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.timers.first().map(|(due, _)| *due)
    }

    /// Whether the system may have events that the last turn did not take.
    pub fn has_unseen_events(&self) -> bool {
        !self.has_polled || self.events.iter().count() == self.events.capacity()
    }

    /// How long the next poll may sleep, at most `timeout`. If at all, `mail` and the rings are told to wake it.
    pub fn plan(&mut self, mail: &mut Mail, timeout: Option<Duration>) -> Option<Duration> {
        let timeout = match timeout {
            _ if mail.has_work() || mail.is_interrupted || !self.ready.is_empty() => Some(Duration::ZERO),
            Some(Duration::ZERO) => timeout,
            _ if self.announce_sleep() => Some(Duration::ZERO),
            _ => self.next_timer().map_or(timeout, |due| {
                let wait = due.saturating_duration_since(Instant::now());
                Some(self.attendance.plan(timeout.map_or(wait, |timeout| timeout.min(wait))))
            }),
        };
        mail.is_asleep = timeout != Some(Duration::ZERO);
        timeout
    }

    /// Says whether a ring has anything to read after all.
    fn announce_sleep(&mut self) -> bool {
        self.watched.retain(|(_, watch)| watch.announce());
        !self.watched.is_empty()
    }

    /// `has_mail` lets an answer to what the last turn brought leave without this system call, and so does a ring
    /// that has something.
    pub fn poll(&mut self, timeout: Option<Duration>, has_mail: bool) -> io::Result<()> {
        // A deadline is never judged without a poll, since the peer may have spoken meanwhile.
        let has_work = || has_mail || self.watched.iter().any(|(_, watch)| watch.has_news());
        let may_skip = self.has_polled && self.ready.is_empty() && has_work();
        self.has_polled = !may_skip || self.next_timer().is_some_and(|due| due <= Instant::now());
        self.events.clear();
        match self.has_polled.then(|| self.poll.poll(&mut self.events, timeout)) {
            // As when a stopped process goes on. The events are still to be fetched.
            Some(Err(error)) if error.kind() == io::ErrorKind::Interrupted => self.has_polled = false,
            Some(Err(error)) => return Err(error),
            _ => {}
        }
        Ok(())
    }

    pub fn collect(&mut self, mail: &mut Mail) {
        (mail.is_asleep, mail.is_interrupted, mail.is_urgent) = (false, false, false);
        for (token, slot) in mail.spawned.drain(..) {
            self.services.insert(token, Entry { slot, readiness: None, timer: None, excused: self.absent });
            mail.woken.push(token);
        }
        mail.woken.drain(..).for_each(|token| _ = make_ready(&mut self.services, &mut self.ready, token));
    }

    /// Lists the services that the last poll or the time has made ready, and returns how many are listed in all.
    pub fn list_ready(&mut self, now: Instant) -> usize {
        self.absent = self.attendance.arrive(now);
        for event in &self.events {
            if let Some(ready) = make_ready(&mut self.services, &mut self.ready, event.token()) {
                ready.readable |= event.is_readable();
                ready.writable |= event.is_writable() || event.is_write_closed() || event.is_error();
                ready.hung_up |= event.is_read_closed() || event.is_error();
            }
        }
        for (token, _) in self.watched.iter().filter(|(_, watch)| watch.has_news()) {
            make_ready(&mut self.services, &mut self.ready, *token);
        }
        while let Some(&(_, token)) = self.timers.first().filter(|(due, _)| *due <= now && self.has_polled) {
            self.timers.pop_first();
            self.services.get_mut(&token).into_iter().for_each(|entry| entry.timer = None);
            make_ready(&mut self.services, &mut self.ready, token);
        }
        self.ready.len()
    }

    /// Runs the service whose turn it is.
    pub fn run_next(&mut self, now: Instant) {
        let Some(token) = self.ready.pop_front() else { return };
        let Some(entry) = self.services.get_mut(&token) else { return };
        if entry.excused < self.absent {
            entry.slot.excuse(Absence::new(self.absent - entry.excused, now));
            entry.excused = self.absent;
        }
        let (scratch, wakes, hooks) = (&mut *self.scratch, &mut self.wakes, &mut self.hooks);
        let turn = &mut Turn { now, is_write_only: false, scratch, wakes, hooks, watch: None };
        let next = entry.slot.run(entry.readiness.take().unwrap_or_default(), turn);
        self.watched.retain(|(other, _)| *other != token);
        self.watched.extend(turn.watch.take().map(|watch| (token, watch)));
        match next {
            Next::Again => _ = make_ready(&mut self.services, &mut self.ready, token),
            Next::Wait(Some(due)) if entry.timer.is_none_or(|timer| is_worth_moving(timer, due, now)) => {
                let due = coarsen(due, now, self.started);
                if entry.timer.is_none_or(|timer| is_worth_moving(timer, due, now)) {
                    entry.timer.replace(due).inspect(|&old| _ = self.timers.remove(&(old, token)));
                    self.timers.insert((due, token));
                }
            }
            Next::Wait(_) => {}
            Next::Done => {
                entry.timer.inspect(|&old| _ = self.timers.remove(&(old, token)));
                let service = self.services.remove(&token).and_then(|entry| entry.slot.take());
                // Dropping it lets a `close` return, whose caller expects the hook to have heard.
                if !self.hooks.is_empty() {
                    self.hooks.push(Box::new(move || drop(service)));
                }
            }
        }
    }
}

fn make_ready<'a>(
    services: &'a mut IdMap<Token, Entry>,
    ready: &mut VecDeque<Token>,
    token: Token,
) -> Option<&'a mut Readiness> {
    Some(services.get_mut(&token)?.readiness.get_or_insert_with(|| {
        ready.push_back(token);
        Readiness::default()
    }))
}

/// A busy connection's deadline moves with every message, so its timer is only ever brought forward. An idle one's
/// moves with each heartbeat, and a run for nothing would find all of its memory cold.
fn is_worth_moving(timer: Instant, due: Instant, now: Instant) -> bool {
    const FAR: Duration = Duration::from_secs(1);
    due < timer || timer > now + FAR && due > timer + FAR
}

/// Puts `due` off by up to its [`slack`], onto a grid that starts at `origin`. The
/// heartbeats of idle connections then share wake-ups, which cost far more than the heartbeats do.
fn coarsen(due: Instant, now: Instant, origin: Instant) -> Instant {
    let Some(power) = slack(due, now).as_millis().checked_ilog2() else { return due };
    let since_origin = due.saturating_duration_since(origin).as_millis() as u64 + 1;
    origin + Duration::from_millis(since_origin.next_multiple_of(1 << power))
}

/// Dropping the services fails whoever waits on them, also when the loop's thread panics.
impl Drop for Reactor {
    fn drop(&mut self) {
        self.drop_services();
    }
}

/// How long a loop goes on.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Stop {
    #[default]
    Never,
    WhenIdle,
    Now,
}

/// What other threads leave for an event loop.
#[derive(Default)]
pub(super) struct Mail {
    pub woken: Vec<Token>,
    pub spawned: Vec<(Token, Arc<Slot>)>,
    /// Set by the loop before it sleeps, and cleared by the first to wake it: one system call however many do.
    pub is_asleep: bool,
    /// Keeps the next poll from sleeping.
    pub is_interrupted: bool,
    /// Whether any of it must not wait for a borrower to come back.
    pub is_urgent: bool,
    pub stop: Stop,
}

impl Mail {
    pub fn has_work(&self) -> bool {
        !self.woken.is_empty() || !self.spawned.is_empty()
    }
}
