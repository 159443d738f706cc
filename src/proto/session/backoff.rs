//! The pause between dials.

use std::time::Duration;

/// Doubles up to a ceiling. Jitter keeps the clients of a restarted server from dialling in step.
pub(crate) struct Backoff {
    first: Duration,
    longest: Duration,
    next: Duration,
    random: fastrand::Rng,
}

impl Backoff {
    pub fn new(first: Duration, longest: Duration, seed: u64) -> Self {
        Self { first, longest, next: first, random: fastrand::Rng::with_seed(seed) }
    }

    pub fn next_pause(&mut self) -> Duration {
        let pause = self.next.mul_f64(0.5 + self.random.f64() / 2.0);
        self.next = (self.next * 2).min(self.longest);
        pause
    }

    pub fn reset(&mut self) {
        self.next = self.first;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_with_jitter_until_the_ceiling_and_start_again_after_a_reset() {
        let ms = Duration::from_millis;
        let mut backoff = Backoff::new(ms(10), ms(100), 1);
        let pauses = [10, 20, 40, 80, 100, 100].map(|full| (ms(full), backoff.next_pause()));
        assert!(pauses.iter().all(|&(full, pause)| (full / 2..=full).contains(&pause)), "{pauses:?}");
        assert_ne!(pauses[4], pauses[5]);
        backoff.reset();
        assert!(backoff.next_pause() <= ms(10));
    }
}
