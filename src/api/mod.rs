//! The public handles.

mod asynchronous;
mod blocking;
mod cancel;
mod channel;
mod client;
mod context;
mod core;
mod guided;
mod manual;
#[cfg(all(test, loom))]
mod model;
pub(crate) mod protocols;
mod queues;
mod reading;
mod routes;
mod runtime;
mod selector;
mod server;
#[cfg(feature = "futures")]
mod sink_state;
#[cfg(feature = "futures")]
mod sinks;
mod traits;

pub(crate) use blocking::note_async_consumer;
pub use channel::Channel;
pub use client::{AsyncClient, Client};
pub use context::Context;
pub(crate) use guided::ChannelKey;
pub use manual::Reactor;
pub use queues::{ControlQueue, TaskQueue};
pub(crate) use reading::Reading;
pub use routes::Routes;
#[cfg(feature = "testing")]
pub(crate) use runtime::{LocalPlace, Runtime, Simulator};
pub use selector::{Selected, Selector};
pub use server::Server;
pub use traits::{IConnection, Outbound};
