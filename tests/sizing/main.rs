//! Windows that follow a consumer and a link. The clock is simulated, so every delay and rate is exact and repeatable.

#[cfg(feature = "lz4")]
mod compression;
mod job;
mod long_link;
mod statistics;
mod target;
