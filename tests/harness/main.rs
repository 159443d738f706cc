//! The harness's behaviour through its public API, over real sockets.
#![cfg(feature = "harness")]

#[path = "../faults/log.rs"]
mod log;
#[path = "../support/mod.rs"]
mod support;

mod acking;
mod backlog;
mod backpressure;
mod batching;
mod building;
mod checkpoints;
mod cluster;
mod codecs;
mod ending;
mod executors;
mod keyed;
mod kit;
mod logging;
mod meters;
mod policies;
mod processes;
mod restarts;
mod routing;
mod seeded;
mod store;
mod window_checkpoints;
mod window_kit;
mod windows;
mod word_count;
