//! What the network benchmarks share.
//!
//! Arguments choose what runs: `stream` is a whole scenario, and `stream/10` one of its rows. `BENCH_ROUNDS` sets the
//! number of rounds.
#![allow(dead_code, reason = "each benchmark uses its own part")]

pub mod links;
#[path = "../../tests/support/loopback.rs"]
mod loopback;
#[path = "../../tests/support/proxy.rs"]
pub mod proxy;

use std::fmt;
use std::num::NonZeroUsize;
use std::time::Duration;

/// The payload size wherever size is not the subject.
pub const SMALL: usize = 100;
const ROUNDS: usize = 7;

/// Whether the command line names any part of this `scenario` or `scenario/row`, or nothing. `cargo test --benches`
/// runs none.
pub fn is_selected(path: &str) -> bool {
    let overlaps = |name: String| name.split('/').zip(path.split('/')).all(|(asked, own)| asked == own);
    let mut names = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).peekable();
    std::env::args().any(|argument| argument == "--bench") && (names.peek().is_none() || names.any(overlaps))
}

/// Measurements of one thing, in rising order.
pub struct Samples(Vec<f64>);

impl Samples {
    pub fn quantile(&self, fraction: f64) -> f64 {
        self.0[(self.0.len() as f64 * fraction) as usize]
    }

    pub fn median(&self) -> f64 {
        self.quantile(0.5)
    }
}

impl FromIterator<f64> for Samples {
    fn from_iter<I: IntoIterator<Item = f64>>(samples: I) -> Self {
        let mut samples = Vec::from_iter(samples);
        samples.sort_by(f64::total_cmp);
        Self(samples)
    }
}

impl fmt::Display for Samples {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.2} ({:.2} to {:.2})", self.median(), self.0[0], self.0[self.0.len() - 1])
    }
}

/// Millions of items a second, over half a second or more. `run` does a given number of steps, each with `items`, and
/// returns their time.
pub fn million_per_second(items: usize, mut run: impl FnMut(u64) -> Duration) -> f64 {
    // The short runs warm up, and the last is long enough that filling and draining a pipeline is a small part of it.
    let mut steps = 1;
    loop {
        match run(steps) {
            time if time < Duration::from_millis(500) => steps *= 2,
            time => return steps as f64 * items as f64 / time.as_secs_f64() / 1e6,
        }
    }
}

/// Repeats `round`, which measures each of its subjects once. Taking turns keeps a machine's drift from passing for
/// a difference.
pub fn interleave<const SUBJECTS: usize>(round: impl FnMut() -> [f64; SUBJECTS]) -> [Samples; SUBJECTS] {
    interleave_for(ROUNDS, round)
}

/// Like [`interleave`], with another default for `BENCH_ROUNDS`.
pub fn interleave_for<const SUBJECTS: usize>(
    default_rounds: usize,
    mut round: impl FnMut() -> [f64; SUBJECTS],
) -> [Samples; SUBJECTS] {
    let count = std::env::var("BENCH_ROUNDS").map_or(default_rounds, |text| {
        text.parse::<NonZeroUsize>().expect("BENCH_ROUNDS has to be a number above 0").get()
    });
    let rounds: Vec<_> = (0..count).map(|_| round()).collect();
    std::array::from_fn(|subject| rounds.iter().map(|round| round[subject]).collect())
}
