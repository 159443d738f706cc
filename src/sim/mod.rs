//! The real handles, endpoints and connections on one thread, with memory for sockets and a clock that moves when told.
//!
//! A connection runs only when it was woken, its socket became ready or its deadline passed, so a lost wake-up stalls
//! here as it would on an event loop. The same seed and the same calls give the same run. Nothing may block, since
//! nobody would run the network meanwhile: use the `try_`, `poll_` and `async` calls, and timeouts of zero.

mod downgrade;
mod node;
mod path;
mod pipes;
mod scheduler;
mod signal;

pub use path::Path;
pub use pipes::{Direction, Fault, Shape, Socket, Trap};
pub use scheduler::Network;
pub use signal::Signal;

use crate::{AsyncClient, Client};

/// The same session, through the handle whose sends wait for the server.
pub fn confirming(client: &AsyncClient) -> Client {
    client.confirming()
}

/// Rises whenever the client accepts something, which tells the two waits of a confirmed send apart.
pub fn accepted(client: &AsyncClient) -> u64 {
    client.outbox().look(|sender| sender.accepted(client.outbox().clock.now()))
}
