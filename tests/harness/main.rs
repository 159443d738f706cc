//! The harness's behaviour through its public API, over real sockets.
#![cfg(feature = "harness")]

#[path = "../support/mod.rs"]
mod support;

mod acking;
mod backpressure;
mod building;
mod codecs;
mod ending;
mod executors;
mod kit;
mod processes;
mod routing;
mod store;
mod word_count;
