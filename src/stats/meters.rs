//! What channels count and time with.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// Times a state that comes and goes.
#[derive(Default)]
pub(crate) struct Stopwatch {
    since: Option<Instant>,
    earlier: Duration,
    /// The last total that was read. An event loop can stop it with a time from before that, as its turn began earlier.
    read: Cell<Duration>,
}

impl Stopwatch {
    pub fn run_if(&mut self, condition: bool, now: Instant) {
        if condition {
            self.since.get_or_insert(now);
        } else if let Some(since) = self.since.take() {
            self.earlier += now.saturating_duration_since(since);
        }
    }

    /// Starts a new lap, if it is running.
    pub fn restart(&mut self, now: Instant) {
        let was_running = self.since.is_some();
        self.run_if(false, now);
        self.run_if(was_running, now);
    }

    /// The length of this lap, or zero if it is stopped.
    pub fn current(&self, now: Instant) -> Duration {
        self.since.map_or(Duration::ZERO, |since| now.saturating_duration_since(since))
    }

    pub fn total(&self, now: Instant) -> Duration {
        self.read.set(self.read.get().max(self.earlier + self.current(now)));
        self.read.get()
    }
}

/// The rate of a consumer, in periods that end with a delivery.
#[derive(Default)]
pub(crate) struct Rate {
    since: Option<Instant>,
    bytes: u64,
    /// The bytes and the length of the period before.
    last: (u64, Duration),
}

impl Rate {
    const SHORTEST_PERIOD: Duration = Duration::from_millis(500);

    /// The bytes count towards the time that follows, in which the consumer works on them.
    pub fn add(&mut self, bytes: u64, now: Instant) {
        let since = self.since.get_or_insert(now);
        if now >= *since + Self::SHORTEST_PERIOD {
            self.last = (std::mem::take(&mut self.bytes), now - std::mem::replace(since, now));
        }
        self.bytes += bytes;
    }

    pub fn per_second(&self, now: Instant) -> u64 {
        let elapsed = self.since.map_or(Duration::ZERO, |since| now.saturating_duration_since(since));
        // A period that has outlasted the one before shows a consumer that has slowed or stopped.
        let (bytes, time) = if elapsed > self.last.1 { (self.bytes, elapsed) } else { self.last };
        if time.is_zero() { 0 } else { (bytes as f64 / time.as_secs_f64()) as u64 }
    }
}

/// Messages and their encoded size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Traffic {
    pub messages: u64,
    pub bytes: u64,
}

impl std::ops::AddAssign for Traffic {
    fn add_assign(&mut self, other: Self) {
        self.messages += other.messages;
        self.bytes += other.bytes;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_total_never_falls_below_one_that_was_read() {
        let (mut watch, start, second) = (Stopwatch::default(), Instant::now(), Duration::from_secs(1));
        watch.run_if(true, start + second);
        assert_eq!(watch.total(start + 3 * second), 2 * second);
        watch.run_if(false, start);
        assert_eq!(watch.total(start + 4 * second), 2 * second);
    }
}
