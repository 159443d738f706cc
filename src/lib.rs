#![doc = include_str!("../README.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]

mod address;
mod api;
mod config;
mod endpoint;
mod error;
mod event;
mod id;
mod io;
mod message;
mod pool;
mod proto;
mod queue;
mod reason;
#[cfg(feature = "unstable-internals")]
mod sim;
mod stats;
mod sync;
mod wire;

#[cfg(feature = "harness")]
pub mod harness;
#[cfg(feature = "unstable-internals")]
#[doc(hidden)]
pub mod internals;
pub mod pipe;
#[cfg(feature = "tls")]
#[doc = include_str!("../docs/tls.md")]
pub mod tls {
    pub use crate::config::{ClientTls, ServerTls};
    pub use rustls;
}

#[cfg(doctest)]
#[doc = include_str!("../docs/integrating.md")]
struct Integrating;
#[cfg(doctest)]
#[doc = include_str!("../docs/configuration.md")]
struct Configuration;

pub use address::Address;
pub use api::{
    AsyncClient, Channel, Client, Context, ControlQueue, IConnection, Outbound, Reactor, Routes, Selected, Selector,
    Server, TaskQueue,
};
pub use bytes::Bytes;
pub use config::{ClientConfig, ContextConfig, LinkConfig, Protocol, QueueConfig, ServerConfig};
pub use error::{Error, FlushError, RecvError, SendError, Unsupported};
pub use event::{LinkChange, LinkEvent};
pub use id::{ChannelId, TaskId};
pub use message::TaskMessage;
pub use queue::inbound::{Batch, Delivery, End, Lost, Marker, Messages, Payloads};
pub use reason::LostReason;
pub use stats::{ChannelStats, ChannelTag, Stats, TaskStats};
