//! Record batches through real channels.

#[cfg(feature = "arrow-59")]
extern crate arrow_array_59 as arrow_array;
#[cfg(feature = "arrow-59")]
extern crate arrow_buffer_59 as arrow_buffer;
#[cfg(feature = "arrow-59")]
extern crate arrow_data_59 as arrow_data;
#[cfg(feature = "arrow-59")]
extern crate arrow_ipc_59 as arrow_ipc;
#[cfg(feature = "arrow-59")]
extern crate arrow_schema_59 as arrow_schema;
#[cfg(feature = "arrow-59")]
extern crate arrow_select_59 as arrow_select;

mod arbitrary;
mod checkpoints;
mod copies;
mod fuzzed;
mod invalid;
mod limits;
mod link;
mod partitions;
mod round_trips;
mod sending;
mod shapes;
mod streams;
#[path = "../../../../tests/support/mod.rs"]
mod support;
mod values;
