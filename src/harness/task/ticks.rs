//! When a bolt gets a tick.

use std::time::{Duration, Instant};

pub struct Ticks {
    interval: Option<Duration>,
    /// When the interval is over.
    pub next: Option<Instant>,
    pub is_woken: bool,
    /// Until then a wake-up gives way to queued tuples, so that they get as much time as the ticks do.
    tuples_turn: Instant,
}

impl Ticks {
    pub fn new(interval: Option<Duration>, now: Instant) -> Self {
        Self { interval, next: interval.and_then(|it| now.checked_add(it)), is_woken: false, tuples_turn: now }
    }

    pub fn is_due(&self, has_tuples: bool, now: Instant) -> bool {
        self.next.is_some_and(|due| due <= now) || self.is_woken && (!has_tuples || now >= self.tuples_turn)
    }

    pub fn note_tick(&mut self, started: Instant, now: Instant) {
        if self.next.is_some_and(|due| due <= started) {
            self.next = self.interval.and_then(|interval| now.checked_add(interval));
        }
        (self.is_woken, self.tuples_turn) = (false, now + (now - started));
    }
}
