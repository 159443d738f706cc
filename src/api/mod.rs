//! The public handles.

mod asynchronous;
mod blocking;
mod cancel;
mod channel;
mod client;
mod context;
mod guided;
mod manual;
#[cfg(all(test, loom))]
mod model;
pub(crate) mod protocols;
mod queues;
mod routes;
mod runtime;
mod selector;
mod server;
mod simulated;
#[cfg(feature = "futures")]
mod sinks;
mod traits;

pub use channel::Channel;
pub use client::{AsyncClient, Client};
pub use context::Context;
pub use manual::Reactor;
pub use queues::{ControlQueue, TaskQueue};
pub use routes::Routes;
#[cfg(feature = "testing")]
pub(crate) use runtime::Runtime;
pub use selector::{Selected, Selector};
pub use server::Server;
#[cfg(feature = "testing")]
pub(crate) use simulated::{LocalPlace, Simulator};
pub use traits::{IConnection, Outbound};
