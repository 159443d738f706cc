//! The event loop and everything that it runs. No other code touches a socket.

pub(crate) mod connection;
mod dial;
mod event_loop;
mod listener;
#[cfg(all(test, loom))]
mod model;
mod owner;
mod reactor;
mod resolver;
pub(crate) mod service;
#[cfg(target_os = "linux")]
pub(crate) mod shm;
mod socket;
mod spawner;
mod system;
mod tcp;
#[cfg(feature = "tls")]
mod tls;

pub(crate) use connection::Connection;
pub(crate) use event_loop::{EventLoop, sleep};
pub(crate) use listener::{Accept, Listener};
pub(crate) use owner::Owner;
pub(crate) use resolver::Resolver;
pub(crate) use socket::{listen, report_settings};
pub(crate) use spawner::Spawner;
pub(crate) use tcp::Tcp;
