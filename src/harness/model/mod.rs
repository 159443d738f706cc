//! Plain data: no thread, lock or socket.

mod checks;
pub mod codec;
pub mod config;
pub mod error;
pub mod event;
pub mod grouping;
pub mod hash;
pub mod meters;
pub mod plan;
pub mod policy;
pub mod report;
pub mod stream;
pub mod window;
