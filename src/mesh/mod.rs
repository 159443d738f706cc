//! Connects all workers of a job, and reports those that die.
//!
//! A [`Mesh`] gives a worker its server and a client for every worker. It yields an [`Event`] when a peer joins, leaves
//! or is lost, and [`Mesh::update`] moves it to a new table or to the job's next attempt.
//!
//! `docs/guide.md` starts with a whole exchange, and `docs/recovery.md` shows how to roll a job back.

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
