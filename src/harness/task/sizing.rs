//! The size of a bolt's execute queue under a target delay.

use std::time::{Duration, Instant};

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
