//! The endpoints and queues that ship, on one thread, with memory for sockets and a clock that moves when told.
//!
//! An endpoint runs only when its waker was woken, its socket became ready or its deadline passed, so a lost wake-up
//! stalls here as it would on a reactor. The same seed and the same calls give the same run.

mod client;
mod connection;
mod node;
mod path;
mod scheduler;
mod server;
mod signal;

pub use client::{Channel, Client, Confirmation};
pub use connection::{Direction, Fault, Shape, Socket, Trap};
pub use path::Path;
pub use scheduler::Network;
pub use server::{Server, TaskQueue};
pub use signal::Signal;
