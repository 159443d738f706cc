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
///
/// It counts only time that grows with the number of tuples: the bolt's calls, and its waits for room as far as the
/// targets' work explains them, so that the queues upstream of a slow bolt are short too. Handing a batch over and
/// waiting for a core take as long for one tuple as for many. If they counted, a shorter queue would lower the rate, and
/// that would shorten the queue again.
pub struct Sizing {
    delay: Duration,
    most: usize,
    capacity: usize,
    tuples: usize,
    busy: Duration,
    waits: Waits,
}

/// What a task has waited for room, and what it has sent that could explain it.
#[derive(Clone, Copy, Default)]
pub struct Waits {
    pub time: Duration,
    /// The work of its busiest target, in full queues of that target. Each takes half of the delay.
    pub load: f64,
}

impl Sizing {
    pub fn new(target_delay: Duration, most: usize) -> Self {
        Self { delay: target_delay / 2, most, capacity: 1, tuples: 0, busy: Duration::ZERO, waits: Waits::default() }
    }

    pub fn note_tick(&mut self, busy: Duration) {
        self.busy += busy;
    }

    /// Returns the queue's new capacity, whenever it has seen enough to tell.
    pub fn note_run(&mut self, calls: u32, busy: Duration, waits: Waits) -> Option<usize> {
        self.tuples += calls as usize;
        self.busy += busy;
        self.waits = Waits { time: self.waits.time + waits.time, load: self.waits.load + waits.load };
        let waited = self.waits.time.div_duration_f64(self.delay).min(self.waits.load);
        let delays = self.busy.div_duration_f64(self.delay) + waited;
        if self.tuples == 0 || self.tuples < self.capacity && delays < 1.0 {
            return None;
        }
        let fitting = (self.tuples as f64 / delays) as usize;
        // It only doubles, since a bolt that is quick for a moment would earn a queue that takes minutes.
        self.capacity = fitting.clamp(1, self.most.min(self.capacity.saturating_mul(2)));
        (self.tuples, self.busy, self.waits) = Default::default();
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
        let mut sizing = Sizing::new(Duration::from_millis(200), 4096);
        let mut capacities = |micros, tuples| {
            let run = |_| sizing.note_run(1, Duration::from_micros(micros), Waits::default());
            Vec::from_iter((0..tuples).filter_map(run))
        };
        assert_eq!(capacities(3000, 96), [2, 4, 8, 16, 32, 33, 33]);
        assert_eq!(capacities(1, 8287), [66, 132, 264, 528, 1056, 2112, 4096, 4096]);
        assert_eq!(capacities(30_000, 4), [3]);
    }

    /// A bolt whose calls take no time, and which waits twice the target delay for room after each queueful.
    fn capacity_between_waits(load_per_tuple: f64) -> usize {
        let delay = Duration::from_millis(100);
        let mut sizing = Sizing::new(delay, 4096);
        (0..20).fold(1, |capacity, _| {
            let waits = Waits { time: 2 * delay, load: capacity as f64 * load_per_tuple };
            sizing.note_run(capacity as u32, Duration::ZERO, waits).unwrap()
        })
    }

    #[test]
    fn waits_shorten_the_queue_only_as_far_as_the_targets_are_slow() {
        assert_eq!([1.0 / 2048.0, 1.0 / 16.0, f64::INFINITY].map(capacity_between_waits), [2048, 16, 1]);
    }
}
