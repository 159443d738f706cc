//! What an executor works out from the clock.

use std::time::{Duration, Instant};

/// When a bolt gets a tick.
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

/// Keeps the execute queue at what the bolt gets through in half of the delay. The transport has the other half.
/// Time spent waiting for room counts, so the queues upstream of a slow bolt are short too.
pub struct Sizing {
    delay: Duration,
    most: usize,
    capacity: usize,
    since: Instant,
    tuples: usize,
}

impl Sizing {
    pub fn new(target_delay: Duration, most: usize, now: Instant) -> Self {
        Self { delay: target_delay / 2, most, capacity: 1, since: now, tuples: 0 }
    }

    pub fn note_idle(&mut self, time: Duration) {
        self.since += time;
    }

    /// Returns the queue's new capacity, whenever it has seen enough to tell.
    pub fn note_run(&mut self, calls: u32, now: Instant) -> Option<usize> {
        self.tuples += calls as usize;
        let time = now.saturating_duration_since(self.since);
        if self.tuples == 0 || self.tuples < self.capacity && time < self.delay {
            return None;
        }
        let fitting = (self.tuples as f64 * self.delay.div_duration_f64(time)) as usize;
        // It only doubles, since a bolt that is quick for a moment would earn a queue that takes minutes.
        self.capacity = fitting.clamp(1, self.most.min(self.capacity.saturating_mul(2)));
        (self.since, self.tuples) = (now, 0);
        Some(self.capacity)
    }
}

/// A call that takes longer is timed every time.
const QUICK: Duration = Duration::from_micros(2);
/// Even, so that the samples fall on every place of a batch in turn.
const UNTIMED_CALLS: u32 = 126;

/// The time spent in a call that may be quicker than a reading of the clock.
#[derive(Default)]
pub struct Stopwatch {
    untimed_left: u32,
    /// What the untimed calls since the last sample are taken to have cost.
    untimed_cost: Duration,
    total: Duration,
}

impl Stopwatch {
    /// Whether the next call has to go through [`time`](Self::time). The others are made directly: a result that is
    /// passed through a wrapper is copied, which costs more than a quick codec does.
    #[inline(always)]
    pub fn is_due(&mut self) -> bool {
        let is_due = self.untimed_left == 0;
        self.untimed_left -= u32::from(!is_due);
        is_due
    }

    #[cold]
    pub fn time<T>(&mut self, call: impl FnOnce() -> T) -> T {
        let (before, started) = (Instant::now(), Instant::now());
        let outcome = call();
        // Less what a reading of the clock costs.
        self.record(started.elapsed().saturating_sub(started - before).max(Duration::from_nanos(1)));
        outcome
    }

    fn record(&mut self, time: Duration) {
        self.total += time + std::mem::take(&mut self.untimed_cost);
        // A slow sample stands for itself alone, or one preemption would be counted a hundred times.
        if time < QUICK {
            (self.untimed_left, self.untimed_cost) = (UNTIMED_CALLS, time * UNTIMED_CALLS);
        }
    }

    /// The time since this was last called.
    pub fn take(&mut self) -> Duration {
        std::mem::take(&mut self.total)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_capacity_doubles_up_to_what_fits_and_shrinks_at_once() {
        let mut now = Instant::now();
        let mut sizing = Sizing::new(Duration::from_millis(200), 4096, now);
        let mut capacities = |micros, tuples| {
            let run = |_| {
                let idle = Duration::from_secs(1);
                sizing.note_idle(idle);
                now += idle + Duration::from_micros(micros);
                sizing.note_run(1, now)
            };
            Vec::from_iter((0..tuples).filter_map(run))
        };
        assert_eq!(capacities(3000, 96), [2, 4, 8, 16, 32, 33, 33]);
        assert_eq!(capacities(1, 8287), [66, 132, 264, 528, 1056, 2112, 4096, 4096]);
        assert_eq!(capacities(30_000, 4), [3]);
    }
}
