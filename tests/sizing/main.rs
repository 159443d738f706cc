//! Windows that follow a consumer and a link. The clock is simulated, so every delay and rate is exact and repeatable.

mod job;
mod long_link;
mod statistics;
mod target;
