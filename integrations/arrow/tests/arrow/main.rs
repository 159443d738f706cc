//! Record batches through real channels.

mod arbitrary;
mod checkpoints;
mod copies;
mod fuzzed;
mod invalid;
mod link;
mod partitions;
mod round_trips;
mod sending;
#[path = "../../../../tests/support/mod.rs"]
mod support;
mod values;
