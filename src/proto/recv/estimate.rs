//! What a server measures in order to size a window: how much is drained, and how long credit takes to bring data.

use super::remotes::Remote;
use std::time::{Duration, Instant};

/// A longer wait says more about the sender than about the link.
const LONGEST_ROUND_TRIP: Duration = Duration::from_secs(1);

/// The bytes that a consumer has finished with lately. Each fades as it ages, so a steady rate gives the rate times the
/// horizon.
///
/// It is never more than was really drained. A consumer that is quick for a moment thus earns no large window, which
/// could not be taken back. One that keeps up with a window earns as much again, so the window doubles.
#[derive(Default)]
pub(super) struct Drained {
    bytes: f64,
    /// The last delivery, which counts only once the consumer has come for another.
    in_hand: u64,
    since: Option<Instant>,
}

impl Drained {
    pub fn within(&self, horizon: Duration, now: Instant) -> f64 {
        if horizon.is_zero() { 0.0 } else { self.bytes * self.fading(horizon, now) }
    }

    /// `horizon` is not zero.
    pub fn take(&mut self, cost: u64, horizon: Duration, now: Instant) {
        self.bytes = (self.bytes + std::mem::replace(&mut self.in_hand, cost) as f64) * self.fading(horizon, now);
        self.since = self.since.max(Some(now));
    }

    /// Keeps up to `most` from fading before `until`. The consumer is back for more, and `horizon` is not zero.
    pub fn keep(&mut self, most: u64, until: Instant, horizon: Duration) {
        let bytes = self.bytes + std::mem::take(&mut self.in_hand) as f64;
        self.bytes = (bytes * self.fading(horizon, until)).max(bytes.min(most as f64));
        self.since = self.since.max(Some(until));
    }

    fn fading(&self, horizon: Duration, now: Instant) -> f64 {
        self.since.map_or(0.0, |since| (-now.saturating_duration_since(since).div_duration_f64(horizon)).exp())
    }
}

/// What is known of one channel's consumer and link.
#[derive(Default)]
pub(super) struct Estimate {
    pub drained: Drained,
    /// The cost of the larger among its recent messages.
    pub usual_cost: u64,
    /// A copy of the session's, which is behind the server's lock. Zero until it is known.
    pub round_trip: Duration,
    probe: Option<Probe>,
}

/// Times a round trip: from a grant that a sender was waiting for, to data that needed it.
struct Probe {
    granted_at: Instant,
    /// The channel's limit before the grant.
    old_limit: u64,
}

impl Estimate {
    pub fn note_message(&mut self, cost: u64) {
        self.usual_cost = cost.max(self.usual_cost - self.usual_cost / 8);
    }

    pub fn start_probe(&mut self, old_limit: u64, now: Instant) {
        self.probe = Some(Probe { granted_at: now, old_limit });
    }

    /// A message has arrived, or begun. Returns the time since the grant, if it needed that. `paid_up_to` is the total
    /// of credit spent, or `None` if a reservation pays.
    pub fn end_probe(&mut self, paid_up_to: Option<u64>, now: Instant) -> Option<Duration> {
        let probe = self.probe.take_if(|probe| paid_up_to.is_none_or(|paid| paid > probe.old_limit))?;
        Some(now.saturating_duration_since(probe.granted_at))
    }

    /// Progress may spend beyond the limit, which shows nothing about the grant.
    pub fn note_progress(&mut self, cost: u64) {
        self.probe.iter_mut().for_each(|probe| probe.old_limit += cost);
    }

    /// Any sample can include a wait in a queue, so the shortest of the whole session is the best.
    pub fn learn_round_trip(&mut self, sample: Option<Duration>, session: Option<&mut Remote>) {
        let Some(Remote { round_trip, .. }) = session else { return };
        *round_trip = sample.into_iter().chain(*round_trip).min();
        self.round_trip = round_trip.unwrap_or_default().min(LONGEST_ROUND_TRIP);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HORIZON: Duration = Duration::from_millis(100);

    /// Takes 1,000 bytes at each of `count` steps.
    fn drain(drained: &mut Drained, now: &mut Instant, step: Duration, count: u32) -> f64 {
        for _ in 0..count {
            *now += step;
            drained.take(1000, HORIZON, *now);
        }
        drained.within(HORIZON, *now)
    }

    #[test]
    fn it_follows_a_rate_up_and_down() {
        let (mut drained, mut now) = (Drained::default(), Instant::now());
        for micros in [1000, 10, 2000] {
            let bytes = drain(&mut drained, &mut now, Duration::from_micros(micros), 2_000_000 / micros as u32);
            let expected = 1000.0 * 100_000.0 / micros as f64;
            assert!((0.98..=1.0).contains(&(bytes / expected)), "{bytes} in place of {expected}");
        }
    }

    #[test]
    fn a_quick_moment_earns_only_what_it_has_finished() {
        let (mut drained, mut now) = (Drained::default(), Instant::now());
        assert_eq!(drain(&mut drained, &mut now, Duration::ZERO, 3), 2000.0);
        assert!(drained.within(HORIZON, now + 10 * HORIZON) < 1.0);
    }
}
