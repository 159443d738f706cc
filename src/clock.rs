//! Where the time comes from, and how much of it an event loop has missed.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// A loop with a timer sleeps no longer, since a suspension that begins and ends within one sleep goes unnoticed.
const LONGEST_SLEEP: Duration = Duration::from_millis(500);
/// A loop that is later than this has been absent. This much of an absence still counts, so that a loop that is always
/// late finds a dead peer in the end.
const TOLERANCE: Duration = Duration::from_millis(100);

/// The system's clock, or in a simulation one that moves only when it is told to.
#[derive(Clone, Default)]
pub(crate) struct Clock(Option<Arc<AtomicInstant>>);

impl Clock {
    #[cfg(any(all(test, loom), feature = "testing"))]
    pub fn following(time: Arc<AtomicInstant>) -> Self {
        Self(Some(time))
    }

    pub fn now(&self) -> Instant {
        self.0.as_deref().map_or_else(Instant::now, AtomicInstant::get)
    }
}

/// Adds up the time in which an event loop did not run: its process was stopped, a hook blocked, or nobody turned it.
pub(crate) struct Attendance {
    last_turn: Instant,
    /// How long the loop has meant to sleep since then.
    planned: Duration,
    absent: Duration,
}

impl Attendance {
    pub fn new(now: Instant) -> Self {
        Self { last_turn: now, planned: Duration::ZERO, absent: Duration::ZERO }
    }

    /// The loop would like to sleep for `wait`. Returns how long it may.
    ///
    /// One without a timer may sleep on. That passes for an absence, which does no harm where there is no deadline.
    pub fn plan(&mut self, wait: Duration) -> Duration {
        let sleep = wait.min(LONGEST_SLEEP);
        self.planned = self.planned.max(sleep);
        sleep
    }

    /// The loop begins a turn. Returns for how long it has been absent in all.
    pub fn arrive(&mut self, now: Instant) -> Duration {
        let gap = now.saturating_duration_since(std::mem::replace(&mut self.last_turn, now));
        // Nobody knows when in the planned sleep an absence began, so the peers get the benefit of the doubt.
        if gap > std::mem::take(&mut self.planned) + TOLERANCE {
            self.absent += gap - TOLERANCE;
        }
        self.absent
    }
}

/// Time in which this side did not run. It does not count against a peer, which got no answer meanwhile and may have
/// been suspended too. What this side owes, such as a heartbeat, stays due.
#[derive(Clone, Copy)]
pub(crate) struct Absence {
    length: Duration,
    now: Instant,
}

impl Absence {
    pub fn new(length: Duration, now: Instant) -> Self {
        Self { length, now }
    }

    /// Puts off the end of a `timeout`. One that began during the absence starts again.
    pub fn extend(self, deadline: &mut Instant, timeout: Duration) {
        *deadline = (*deadline + self.length).min(self.now + timeout).max(*deadline);
    }

    /// Likewise for the moment from which a timeout runs.
    pub fn shift(self, since: &mut Instant) {
        self.extend(since, Duration::ZERO);
    }
}

/// A point in time that threads share without a lock. It orders no other memory.
pub(crate) struct AtomicInstant {
    origin: Instant,
    nanos: AtomicU64,
}

impl AtomicInstant {
    /// It can never be set to before `origin`.
    pub fn new(origin: Instant) -> Self {
        Self { origin, nanos: AtomicU64::new(0) }
    }

    pub fn get(&self) -> Instant {
        self.origin + Duration::from_nanos(self.nanos.load(Relaxed))
    }

    pub fn set(&self, time: Instant) {
        self.nanos.store(self.nanos_of(time), Relaxed);
    }

    fn nanos_of(&self, time: Instant) -> u64 {
        time.saturating_duration_since(self.origin).as_nanos() as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn ms(count: u64) -> Duration {
        Duration::from_millis(count)
    }

    #[test]
    fn a_planned_sleep_counts_and_a_late_turn_hardly_does() {
        let start = Instant::now();
        let mut attendance = Attendance::new(start);
        assert_eq!(attendance.plan(ms(60_000)), LONGEST_SLEEP);
        assert_eq!(attendance.plan(ms(0)), ms(0));
        assert_eq!(attendance.arrive(start + ms(550)), ms(0));
        assert_eq!(attendance.arrive(start + ms(850)), ms(200), "the plan was for one turn");
        attendance.plan(ms(400));
        assert_eq!(attendance.arrive(start + ms(9850)), ms(200 + 8900));
    }

    #[test]
    fn an_absence_never_leaves_more_than_the_whole_timeout() {
        let start = Instant::now();
        let absence = Absence::new(ms(1000), start + ms(1300));
        for (began, ends) in [(0, 1500), (800, 1800), (1400, 1900)] {
            let mut deadline = start + ms(began + 500);
            absence.extend(&mut deadline, ms(500));
            assert_eq!(deadline, start + ms(ends));
        }
    }
}
