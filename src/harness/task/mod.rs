//! Spouts and bolts, and the executors that call them.

mod acker;
mod anchor;
mod bolt;
mod collector;
mod component;
mod context;
mod emitter;
mod executor;
mod launch;
mod outlet;
mod pending;
mod rhythm;
mod snapshot;
mod sources;
mod spout;
mod spout_collector;
mod state;
mod tracking;
mod window;

pub use anchor::Anchor;
pub use collector::Collector;
pub use component::{Bolt, Next, Spout};
pub use context::{TaskContext, TaskHook};
pub use launch::{Blueprint, HookFactory};
pub use spout_collector::SpoutCollector;
pub use state::State;
pub use window::{Window, WindowBolt, Windowed, Windows};
