//! Every rule of the protocol, as state machines that are told the time and handed records. None has a socket, a lock
//! or a clock, and what they want woken they add to a [`Wakes`](crate::wake::Wakes).
//!
//! [`session`] carries numbered frames across connections. [`send`] and [`recv`] are the two ends of its channels.

pub(crate) mod data;
mod log;
#[cfg(all(test, not(loom)))]
mod properties;
pub(crate) mod recv;
pub(crate) mod send;
pub(crate) mod session;
