//! The real handles, endpoints and connections on one thread, with memory for sockets and a clock that moves when told.
//!
//! A connection runs only when it was woken, its socket became ready or its deadline passed, so a lost wake-up stalls
//! here as it would on an event loop. The same seed and the same calls give the same run. Nothing may block, since
//! nobody would run the network meanwhile: use the `try_`, `poll_` and `async` calls, and timeouts of zero.
//!
//! The scheduler knows no addresses. `single.rs` gives it one for this project's tests, and `crate::testing` many.

mod node;
mod path;
mod pipes;
mod scheduler;
mod signal;
#[cfg(feature = "unstable-internals")]
mod single;

pub(crate) use node::{Acceptor, Answer, Listener, Node, Process};
pub use path::Path;
pub(crate) use pipes::Pipes;
pub use pipes::{Direction, Fault, Shape, Socket, Trap};
pub use scheduler::Scheduler;
pub use signal::Signal;
#[cfg(feature = "unstable-internals")]
pub use single::{accepted, confirming};
