//! Spouts and bolts, and the executors that call them.

mod acker;
mod bolt;
mod collector;
mod component;
mod context;
mod emitter;
mod executor;
mod launch;
mod outlet;
mod pending;
mod spout;
mod spout_collector;
mod state;
mod timing;
mod tracking;
mod window;

pub use collector::Collector;
pub use component::{Bolt, Next, Spout};
pub use context::{TaskContext, TaskHook};
pub use launch::{Blueprint, HookFactory};
pub use spout_collector::SpoutCollector;
pub use state::State;
pub use tracking::Anchor;
pub use window::{Window, WindowBolt, Windowed, Windows};
