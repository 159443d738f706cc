//! Plain data: no thread, lock or socket.

pub mod codec;
pub mod component;
pub mod config;
pub mod error;
pub mod event;
pub mod hash;
pub mod meters;
pub mod plan;
pub mod report;
pub mod stream;
