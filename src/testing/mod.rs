#![doc = include_str!("../../docs/testing.md")]

mod clock;
mod hosts;
mod network;
mod process;
mod tasks;

pub use clock::{Clock, TimedOut};
pub use hosts::Host;
pub use network::Network;
pub use tasks::Task;
