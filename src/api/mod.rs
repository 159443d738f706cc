//! The public handles.

mod asynchronous;
mod channel;
mod client;
mod context;
mod manual;
mod queues;
mod routes;
mod runtime;
mod selector;
mod server;
#[cfg(feature = "futures")]
mod sinks;
mod traits;

pub use channel::Channel;
pub use client::{AsyncClient, Client};
pub use context::Context;
pub use manual::Reactor;
pub use queues::{ControlQueue, TaskQueue};
pub use routes::Routes;
pub use selector::{Selected, Selector};
pub use server::Server;
pub use traits::{IConnection, Outbound};
