//! A bound on how often one kind of warning is logged, for those that a peer can repeat at will.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

const INTERVAL: Duration = Duration::from_secs(1);

/// `BURST` lines pass at once, and then one in each interval.
#[derive(Default)]
pub(crate) struct LogLimit<const BURST: u32 = 5>(Mutex<State>);

#[derive(Default)]
struct State {
    /// Each line moves it on by an interval.
    paid_until: Option<Instant>,
    suppressed: u64,
}

impl<const BURST: u32> LogLimit<BURST> {
    pub const fn new() -> Self {
        Self(Mutex::new(State { paid_until: None, suppressed: 0 }))
    }

    /// If a line may be logged, returns how many were left out before it.
    pub fn admit(&self) -> Option<u64> {
        self.admit_at(Instant::now())
    }

    pub fn admit_at(&self, now: Instant) -> Option<u64> {
        let mut state = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let paid_until = state.paid_until.map_or(now, |paid| paid.max(now));
        if paid_until > now + (BURST - 1) * INTERVAL {
            state.suppressed += 1;
            return None;
        }
        state.paid_until = Some(paid_until + INTERVAL);
        Some(std::mem::take(&mut state.suppressed))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_gets_a_burst_and_then_a_line_a_second_that_counts_the_rest() {
        let (limit, start) = (LogLimit::<5>::new(), Instant::now());
        let lines = (0..=2000).filter_map(|millis| limit.admit_at(start + Duration::from_millis(millis)));
        assert_eq!(Vec::from_iter(lines), [0, 0, 0, 0, 0, 995, 999]);
    }
}
