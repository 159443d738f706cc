//! Futures, streams, sinks and the selector, and what statistics and logs show. Async tests run on two executors.

#[path = "../faults/log.rs"]
mod log;
#[path = "../memory/meter.rs"]
#[allow(dead_code, reason = "the memory tests use the rest")]
mod meter;
#[path = "../transport/rig.rs"]
#[allow(dead_code, reason = "the transport tests use the rest")]
mod rig;
#[path = "../support/mod.rs"]
mod support;

#[macro_use]
mod executor;

#[cfg(feature = "futures")]
mod adapters;
mod cancelling;
mod failing;
mod observing;
mod selecting;
mod sending;
#[cfg(feature = "futures")]
mod sinks;
mod wakers;
