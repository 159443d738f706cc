//! The pause between dials.

use std::time::{Duration, Instant};

/// A connection that lasts this long, or for the longest pause, was no part of a busy loop.
const LASTING: Duration = Duration::from_secs(1);

/// Doubles up to a ceiling. Jitter keeps the clients of a restarted server from dialling in step.
///
/// Short-lived connections are counted apart from failed dials. So a peer that drops each one is dialled ever less
/// often, while one break after a long wait is still looked into at once.
pub(crate) struct Backoff {
    first: Duration,
    longest: Duration,
    next: Duration,
    /// The pause after the next connection, should it prove short-lived.
    after_drop: Duration,
    connected_at: Option<Instant>,
    random: fastrand::Rng,
}

impl Backoff {
    pub fn new(first: Duration, longest: Duration, seed: u64) -> Self {
        let random = fastrand::Rng::with_seed(seed);
        Self { first, longest, next: first, after_drop: first, connected_at: None, random }
    }

    /// A connection is past its handshake.
    pub fn connected(&mut self, now: Instant) {
        (self.next, self.connected_at) = (self.after_drop, Some(now));
        self.after_drop = (self.after_drop * 2).min(self.longest);
    }

    /// The connection has been of use.
    pub fn reset(&mut self) {
        (self.next, self.after_drop) = (self.first, self.first);
    }

    pub fn next_pause(&mut self, now: Instant) -> Duration {
        if self.connected_at.take().is_some_and(|since| now >= since + self.longest.min(LASTING)) {
            self.reset();
        }
        let pause = self.next.mul_f64(0.5 + self.random.f64() / 2.0);
        self.next = (self.next * 2).min(self.longest);
        pause
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn ms(count: u64) -> Duration {
        Duration::from_millis(count)
    }

    #[test]
    fn pauses_double_with_jitter_until_the_ceiling_and_start_again_after_a_reset() {
        let (mut backoff, now) = (Backoff::new(ms(10), ms(100), 1), Instant::now());
        let pauses = [10, 20, 40, 80, 100, 100].map(|full| (ms(full), backoff.next_pause(now)));
        assert!(pauses.iter().all(|&(full, pause)| (full / 2..=full).contains(&pause)), "{pauses:?}");
        assert_ne!(pauses[4], pauses[5]);
        backoff.reset();
        assert!(backoff.next_pause(now) <= ms(10));
    }

    #[test]
    fn short_lived_connections_lengthen_the_pause_until_one_lasts() {
        let (mut backoff, now) = (Backoff::new(ms(10), ms(100), 1), Instant::now());
        (0..10).for_each(|_| _ = backoff.next_pause(now));
        for (lasts, full) in [(0, 10), (0, 20), (99, 40), (0, 80), (0, 100), (100, 10), (0, 10), (0, 20)] {
            backoff.connected(now);
            assert!((ms(full) / 2..=ms(full)).contains(&backoff.next_pause(now + ms(lasts))), "{lasts}, {full}");
        }
    }
}
