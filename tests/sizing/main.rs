//! How windows and places are shared out. The clock is simulated, so every delay and rate is exact and repeatable.

mod cluster;
#[cfg(feature = "lz4")]
mod compression;
mod isolation;
mod job;
mod late_queues;
mod long_link;
mod places;
mod statistics;
mod target;
