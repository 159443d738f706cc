//! Replays what the fuzzers have found. `fuzz/run` packs and unpacks these files.

use crate::targets::{self, Reached};
use std::panic::catch_unwind;

/// A packed corpus has one input per line, in hexadecimal.
fn replay<T>(packed: &str, target: fn(&[u8]) -> T) -> Vec<T> {
    assert!(packed.lines().count() > 5, "the corpus is missing");
    let outcomes = packed.lines().enumerate().map(|(index, line)| {
        let byte = |at: usize| u8::from_str_radix(&line[at..at + 2], 16).unwrap();
        let input: Vec<u8> = (0..line.len()).step_by(2).map(byte).collect();
        catch_unwind(|| target(&input)).unwrap_or_else(|_| panic!("the input on line {} failed", index + 1))
    });
    outcomes.collect()
}

/// A change to a target can leave its corpus short of what is hard to reach. `fuzz/run` finds them again.
#[track_caller]
fn assert_reached(outcomes: Vec<Reached>, wanted: &[&str]) {
    let reached: Reached = outcomes.into_iter().flatten().collect();
    wanted.iter().for_each(|what| assert!(reached.contains(*what), "no input reaches {what:?}, only {reached:#?}"));
}

#[test]
fn the_frame_decoder_passes_its_corpus() {
    replay(include_str!("corpus/decoder.hex"), targets::decoder);
}

#[test]
fn the_round_trip_passes_its_corpus() {
    replay(include_str!("corpus/round_trip.hex"), targets::round_trip);
}

#[test]
fn a_server_session_passes_its_corpus() {
    let wanted = [
        "an urgent marker that passed messages",
        "Progress",
        "a refused request",
        "a retired channel",
        "RefuseControl",
        "NotAdmitted",
        "Evicted",
        "a session found after a lost welcome",
        "a channel was opened without a place",
        "a channel was used before it had credit",
    ];
    assert_reached(replay(include_str!("corpus/server_session.hex"), targets::server_session), &wanted);
}

#[test]
fn a_client_session_passes_its_corpus() {
    let wanted =
        ["Urgent", "Progress", "Ask", "Tenure", "Forfeit", "ChannelLimit", "NotAdmitted", "an aborted channel"];
    assert_reached(replay(include_str!("corpus/client_session.hex"), targets::client_session), &wanted);
}

#[test]
fn a_ring_passes_its_corpus() {
    replay(include_str!("corpus/ring.hex"), targets::ring);
}

#[test]
fn operations_pass_their_corpus() {
    replay(include_str!("corpus/operations.hex"), targets::operations);
}

#[test]
#[cfg(feature = "jstorm")]
fn the_decoder_of_jstorm_frames_passes_its_corpus() {
    replay(include_str!("corpus/jstorm_decoder.hex"), targets::jstorm_decoder);
}

#[test]
#[cfg(feature = "lz4")]
fn the_decompressor_passes_its_corpus() {
    replay(include_str!("corpus/decompressor.hex"), targets::decompressor);
}
