//! What an executor does by the clock: the length of its runs, its bolt's ticks, and the size of its queue.

use super::emitter::Emitter;
use crate::harness::model::codec::Codec;
use crate::harness::model::error::Stopped;
use std::time::{Duration, Instant};

/// About how long the user's code runs before what it has emitted is sent.
const STRETCH: Duration = Duration::from_micros(500);
const LONGEST_STRIDE: u32 = 2048;

/// Sizes the runs of calls between two flushes by how long calls take, so that the clock is read once a run. Slow code
/// is flushed after every call, and fast code fills its batches.
pub struct Pace {
    stride: u32,
    started: Instant,
}

impl Pace {
    pub fn new() -> Self {
        Self { stride: 1, started: Instant::now() }
    }

    /// Starts a run, and returns how many calls it may have.
    pub fn begin<O: Codec>(&mut self, emitter: &mut Emitter<O>) -> u32 {
        emitter.begin_run();
        if self.stride > 1 {
            emitter.state.ask_for_probe();
        }
        self.started = Instant::now();
        self.stride
    }

    /// Ends the run: publishes its counters, and sends what it has emitted.
    pub fn end<O: Codec>(&mut self, calls: u32, emitter: &mut Emitter<O>) -> Result<(), Stopped> {
        let mut busy = Duration::ZERO;
        if calls > 0 {
            busy = self.started.elapsed().saturating_sub(emitter.blocked);
            let fitting = STRETCH.as_nanos() * u128::from(calls) / busy.as_nanos().max(1);
            // It grows only when it was used up, or a trickle of quick calls would earn a long run of slow ones.
            let longest = LONGEST_STRIDE.min(self.stride.max(2 * calls));
            self.stride = fitting.clamp(1, longest.into()) as u32;
        }
        emitter.publish(busy);
        emitter.flush()
    }
}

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

/// With a target delay, keeps the execute queue at what the bolt gets through in half of it. The transport has the
/// other half. Time spent waiting for room counts, so the queues upstream of a slow bolt are short too.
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
