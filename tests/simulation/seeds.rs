//! Runs the simulation. `TASKWIRE_SEEDS` says how many seeds, and `TASKWIRE_FIRST_SEED` where to start.

use crate::dice::Dice;
use crate::world::{Summary, simulate};
use std::panic::catch_unwind;

const MOST_FAILURES: usize = 10;
const USUAL_SEEDS: u64 = 200;
/// The checks of these would pass unnoticed if no run got that far.
const MUST_BE_REACHED: &[&str] = &[
    "sessions ended by name",
    "sessions ended by their peer",
    "sessions ended by an epoch",
    "channels lost: Evicted",
    "channels lost: WrongPeer",
    "channels lost: Aborted",
    "clients aborted in a flush or close",
    "flushes and closes after their client's abort",
    "flushes that succeeded after an abort",
    "closes that succeeded after an abort",
    "runs with few places in which nothing may be lost",
    "calls refused at the channel limit",
    "channels finished: empty",
    "channels finished: one marker",
    "flows that went on in another channel",
    "channels that came before their queue",
    "live tasks that passed a stalled one's backlog",
    "losses taken",
    "flushes and closes that succeeded after a loss",
    "jobs suspended beyond the session timeout",
    "single processes suspended",
    "sessions that gave way to a successor",
    "channels not admitted",
    "control messages not admitted",
    "urgent markers that passed a marker",
    "urgent markers that passed messages on both sides",
    "checkpoints complete: aligned",
    "checkpoints complete: unaligned, with messages at a sender",
    "checkpoints complete: unaligned, with messages at the receiver",
    "checkpoints complete: unaligned by the receiver, with messages at the receiver",
    "checkpoints complete: upgraded by a sender, with messages at a sender",
];

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

#[test]
fn every_promise_holds_under_random_faults() {
    let (first, count) = (setting("TASKWIRE_FIRST_SEED", 0), setting("TASKWIRE_SEEDS", USUAL_SEEDS));
    println!("{count} seeds from {first}");
    let mut total = Summary::default();
    let fails = |&seed: &u64| match catch_unwind(|| simulate(Dice::seeded(seed))) {
        Ok(summary) => {
            total.absorb(summary);
            false
        }
        Err(_) => {
            println!("seed {seed} failed: TASKWIRE_FIRST_SEED={seed} TASKWIRE_SEEDS=1 TASKWIRE_TRACE=1 repeats it");
            true
        }
    };
    let failed: Vec<_> = (first..first + count).filter(fails).take(MOST_FAILURES).collect();
    println!("{total:#?}");
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
    MUST_BE_REACHED.iter().for_each(|what| assert!(count < USUAL_SEEDS || total.has(what), "no {what}"));
}

/// Its session is lost between a refusal of control messages and their acknowledgement.
#[test]
fn a_refused_control_message_is_counted_once() {
    simulate(Dice::seeded(86821));
}

/// A client closes in the middle of a handshake, which is then refused.
#[test]
fn a_clean_close_is_not_reported_as_a_loss() {
    simulate(Dice::seeded(68243));
}

#[test]
fn a_seed_repeats_exactly() {
    let run = |seed| simulate(Dice::seeded(seed));
    (0..10).for_each(|seed| assert_eq!(run(seed), run(seed), "seed {seed}"));
}
