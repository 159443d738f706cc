//! Arrow's stream format, with one of its messages in each of taskwire's.
//!
//! `arrow-ipc` defines and verifies the metadata and converts schemas, and Arrow's own constructors validate each array.
//! Only the walk over a batch's arrays is here, because that of `arrow-ipc` cannot keep this crate's promises:
//!
//! - Its reader panics on some damaged messages, such as a dense union whose offsets are not aligned. It also sets no
//!   bound on the work that a small message can demand through overlapping buffers, shared views or runs.
//! - Its `StreamEncoder`, the one writer that does not copy, counts a dictionary as sent once it is encoded. Here a
//!   batch can still find no room, or prove too large. It also writes every data buffer and dictionary that a slice
//!   shares with its parent, so splitting would not shrink such a batch. And it cannot be read back when views lie
//!   inside sliced runs.
//!
//! The tests check that `arrow-ipc` reads all that is written here.

pub mod message;
pub mod metadata;
pub mod read;
pub mod schema;
#[cfg(feature = "arrow-59")]
mod schema_59;
pub mod stream;
pub mod write;
