//! The reactor and everything that it runs. No other code touches a socket.

mod carrier;
mod dial;
mod layer;
mod listener;
#[cfg(all(test, loom))]
mod model;
mod reactor;
mod resolver;
mod socket;
#[cfg(feature = "tls")]
mod tls;

pub(crate) use carrier::Carrier;
pub(crate) use dial::Dialler;
pub(crate) use layer::client_layer;
pub(crate) use listener::Listener;
pub(crate) use reactor::{EventLoop, Spawner};
pub(crate) use resolver::Resolver;
pub(crate) use socket::listen;
