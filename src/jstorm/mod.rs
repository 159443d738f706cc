//! JStorm's wire format, as a second pair of endpoints in front of the same channels and queues.
//!
//! The format has no credit. So its client plays the server's part towards its own channels, and grants credit for the
//! tasks that are not paused; and its server lets channels borrow for whatever arrives.

mod batch;
mod client;
mod grantor;
mod intake;
mod link;
mod pauses;
mod receiver;
mod server;
pub mod wire;

pub(crate) use client::Client;
pub(crate) use server::Server;
