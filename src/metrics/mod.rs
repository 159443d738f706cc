#![doc = include_str!("../../docs/metrics.md")]

mod labels;
mod publisher;
mod table;

pub use publisher::Publisher;
