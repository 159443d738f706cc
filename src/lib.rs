#![doc = include_str!("../README.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]

mod address;
mod alignment;
mod api;
mod clock;
mod config;
mod endpoint;
mod error;
mod event;
mod id;
mod io;
#[cfg(feature = "jstorm")]
mod jstorm;
mod message;
mod peer;
mod pool;
// Some of what these two offer is only for sinks, or for senders without credit.
#[cfg_attr(not(all(feature = "futures", feature = "jstorm")), allow(dead_code, unused_imports))]
mod proto;
mod reason;
#[cfg_attr(not(all(feature = "futures", feature = "jstorm")), allow(dead_code, unused_imports))]
mod shared;
#[cfg(feature = "testing")]
#[cfg_attr(not(feature = "unstable-internals"), allow(dead_code, unused_imports))]
mod sim;
mod stats;
mod sync;
mod wake;
mod wire;

pub mod checkpoint;
#[cfg(feature = "harness")]
pub mod harness;
#[cfg(feature = "unstable-internals")]
#[doc(hidden)]
pub mod internals;
pub mod mesh;
#[cfg(feature = "metrics")]
pub mod metrics;
pub mod pipe;
#[cfg(feature = "testing")]
pub mod testing;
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
pub use peer::Peer;
pub use reason::LostReason;
pub use shared::{Batch, Delivery, End, Lost, Marker, Messages, Overtaken, Payloads, Progress, Urgent};
pub use stats::{ChannelStats, ChannelTag, PeerStats, Stats, TaskStats};
