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
    /// What has to be passed to [`stop`](Self::stop) after the call.
    #[inline]
    pub fn start(&mut self) -> Option<Sample> {
        let Some(left) = self.untimed_left.checked_sub(1) else { return Some(Sample::start()) };
        self.untimed_left = left;
        None
    }

    #[inline]
    pub fn stop(&mut self, sample: Option<Sample>) {
        if let Some(sample) = sample {
            self.record(&sample);
        }
    }

    #[cold]
    fn record(&mut self, sample: &Sample) {
        let time = sample.started.elapsed().saturating_sub(sample.reading).max(Duration::from_nanos(1));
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

pub struct Sample {
    started: Instant,
    /// What a reading of the clock costs.
    reading: Duration,
}

impl Sample {
    #[cold]
    fn start() -> Self {
        let (before, started) = (Instant::now(), Instant::now());
        Self { started, reading: started - before }
    }
}
