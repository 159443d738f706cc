//! The targets' bodies live with the tests, so that `cargo test` replays the corpus through the same code.

#[path = "../../tests/simulation/calls.rs"]
mod calls;
#[allow(dead_code, reason = "seeded runs belong to the tests")]
#[path = "../../tests/simulation/dice.rs"]
mod dice;
#[path = "../../tests/simulation/targets/mod.rs"]
pub mod targets;
#[allow(dead_code, reason = "summaries belong to the tests")]
#[path = "../../tests/simulation/world/mod.rs"]
mod world;
