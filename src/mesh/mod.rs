#![doc = include_str!("../../docs/recovery.md")]

mod clients;
mod config;
mod driver;
mod error;
mod event;
mod handle;
mod member;
mod missing;
mod state;
mod table;

pub use config::MeshConfig;
pub use error::Error;
pub use event::{Cause, Change, Event};
pub use handle::Mesh;
pub use missing::{Missing, Why};
