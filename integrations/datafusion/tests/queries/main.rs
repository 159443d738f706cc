//! Queries on three workers, over real sockets.

#[path = "../support/mod.rs"]
mod support;

mod cluster;
mod program;
mod transport;
