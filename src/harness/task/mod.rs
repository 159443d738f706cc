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
mod pace;
mod pending;
mod signals;
mod sizing;
mod spout;
mod spout_collector;
mod state;
mod ticks;
mod tracking;
mod trees;
mod window;
mod windowed;

pub use anchor::Anchor;
pub use collector::Collector;
pub use component::{Bolt, Next, Spout};
pub use context::{TaskContext, TaskHook};
pub use launch::{Blueprint, HookFactory};
pub use spout_collector::SpoutCollector;
pub use state::State;
pub use window::{Window, WindowBolt, Windows};
pub use windowed::Windowed;
