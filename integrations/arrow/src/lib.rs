#![doc = include_str!("../README.md")]

#[cfg(not(any(feature = "arrow-59", feature = "arrow-60")))]
compile_error!("taskwire-arrow needs the feature `arrow-60`, which is the default, or `arrow-59`");
#[cfg(target_endian = "big")]
compile_error!("taskwire-arrow sends arrays as they lie in memory, and so needs a little-endian target");

// Only `arrow-59` has to be asked for, so it wins if both features are on.
#[cfg(feature = "arrow-59")]
pub extern crate arrow_array_59 as arrow_array;
#[cfg(feature = "arrow-59")]
extern crate arrow_buffer_59 as arrow_buffer;
#[cfg(feature = "arrow-59")]
extern crate arrow_data_59 as arrow_data;
#[cfg(feature = "arrow-59")]
extern crate arrow_ipc_59 as arrow_ipc;
#[cfg(feature = "arrow-59")]
pub extern crate arrow_schema_59 as arrow_schema;
#[cfg(feature = "arrow-59")]
extern crate arrow_select_59 as arrow_select;
#[cfg(not(feature = "arrow-59"))]
pub use {arrow_array, arrow_schema};

mod arrays;
mod decoder;
mod encoder;
mod error;
mod hash;
mod ipc;
mod partitioner;
mod receiver;
mod sender;
mod streams;

pub use decoder::{Decoder, Rows};
pub use error::{DecodeError, Problem, RecvError, SendError, StreamError};
pub use partitioner::{Partitioner, partition};
pub use receiver::{BatchReceiver, Event};
pub use sender::{Backlog, BatchSender, Unsent};
pub use streams::{StreamReceiver, StreamSender};
pub use taskwire;

/// The boundary on which each buffer starts within its message. Pass it to
/// [`QueueConfig::align`](taskwire::QueueConfig::align), so that batches are decoded in place.
pub const ALIGNMENT: usize = 64;
