//! What happens when links break, peers die and strangers knock, over real sockets.

#[path = "../support/mod.rs"]
mod support;

mod log;
mod mock;
mod rig;

mod absence;
mod backpressure;
mod bad_clients;
mod bad_servers;
#[cfg(target_os = "linux")]
mod descriptors;
mod dialling;
mod identity;
mod limits;
mod liveness;
mod loss;
mod panics;
mod refusals;
mod replace_client;
mod restart;
mod resume;
#[cfg(target_os = "linux")]
mod rings;
#[cfg(target_os = "linux")]
mod sockets;
