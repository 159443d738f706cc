//! JStorm's wire format, against a scripted peer with JStorm's quirks, and between this crate's own two ends.

#[path = "../support/mod.rs"]
mod support;

mod breaks;
mod client;
mod closing;
mod overflow;
mod pair;
mod peer;
mod server;
