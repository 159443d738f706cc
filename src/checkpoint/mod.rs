#![doc = include_str!("../../docs/checkpoints.md")]

mod aligner;
mod barrier;
mod config;
mod event;
mod in_flight;
mod inputs;
mod state;

pub use aligner::Aligner;
pub use barrier::Barrier;
pub use config::AlignerConfig;
pub use event::Event;
pub use in_flight::{Checkpoint, InFlight};
pub use inputs::{Cause, Input};
