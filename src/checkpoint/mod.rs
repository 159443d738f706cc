//! Aligned and unaligned checkpoints, and event time.
//!
//! A source starts a checkpoint by sending a [`Barrier`] on all of its channels. Every other task reads its queues
//! through an [`Aligner`], whose [`Event`]s say when to make the task's snapshot and what to store beside it. The engine
//! provides the storage, and commits a checkpoint once every task has stored its part.
//!
//! `docs/checkpoints.md` is the manual.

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
