//! The time spent in a call that may be quicker than a reading of the clock.

use std::time::{Duration, Instant};

/// A call that takes longer is timed every time.
const QUICK: Duration = Duration::from_micros(2);
/// Even, so that the samples fall on every place of a batch in turn.
const UNTIMED_CALLS: u32 = 126;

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
