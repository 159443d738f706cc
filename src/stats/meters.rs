//! What channels count and time with.

use std::time::{Duration, Instant};

/// Times a state that comes and goes.
#[derive(Default)]
pub(crate) struct Stopwatch {
    since: Option<Instant>,
    earlier: Duration,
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
        self.earlier + self.current(now)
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
