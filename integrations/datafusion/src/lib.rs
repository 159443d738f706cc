#![doc = include_str!("../README.md")]

mod error;
mod fetch;
mod memory;
mod probe;
mod request;
mod serve;
mod transport;

pub use error::WorkerError;
pub use taskwire;
pub use transport::Transport;
