#![doc = include_str!("../README.md")]

mod decoder;
mod encoder;
mod error;
mod hash;
mod ipc;
mod partitioner;
mod receiver;
mod sender;
mod trim;

pub use decoder::{Decoder, Rows};
pub use error::{DecodeError, Problem, RecvError, SendError};
pub use partitioner::{Partitioner, partition};
pub use receiver::{BatchReceiver, Event};
pub use sender::{Backlog, BatchSender, Unsent};
pub use taskwire;

/// The boundary on which each buffer starts within its message. Pass it to
/// [`QueueConfig::align`](taskwire::QueueConfig::align), so that batches are decoded in place.
pub const ALIGNMENT: usize = 64;
