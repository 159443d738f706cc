//! Moves messages between the tasks of a stream engine's worker processes, over TCP or through shared memory.
//!
//! On one channel it is about as fast as a bare socket. Unlike a socket, it bounds memory, keeps a slow task from
//! stalling the others, and loses nothing when a connection breaks. It needs no async runtime.
//!
//! ```
//! use taskwire::{Context, Delivery, TaskId};
//!
//! let context = Context::new()?;
//! let server = context.bind("127.0.0.1:0")?;
//! let queue = server.register_queue(TaskId(7))?;
//!
//! let client = context.connect_async(server.local_addr())?;
//! let mut channel = client.channel(TaskId(1), TaskId(7))?;
//! channel.send(b"hello")?;
//!
//! match queue.recv()? {
//!     Delivery::Batch(batch) => assert!(batch.iter().eq([b"hello"])),
//!     Delivery::Lost(lost) => return Err(lost.reason().clone().into()),
//!     other => unreachable!("nothing else was sent: {other:?}"),
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # Where to start
//!
//! | To | Use |
//! |---|---|
//! | Set up a worker process | One [`Context`], which does the reading and writing |
//! | Receive | A [`Server`] with a [`TaskQueue`] for each task. Each receive returns a [`Delivery`]. |
//! | Read several queues on one thread | A [`Selector`] |
//! | Send | An [`AsyncClient`] for each other worker, and a [`Channel`] for each pair of tasks |
//! | Connect all workers, and notice when one dies | The module [`mesh`] |
//! | Take checkpoints, and track event time | The module [`checkpoint`] |
//! | Ask another worker for streams, as query engines do | The module [`streams`] |
//! | Send a byte stream | The module [`pipe`] |
//!
//! A call that may have to wait has three forms: `send` blocks, `try_send` returns an error, and `send_async` returns a
//! future for any executor.
//!
//! The README lists the optional features. The manual is in the folder `docs`, and starts with `guide.md`.
#![cfg_attr(docsrs, feature(doc_cfg))]

mod address;
mod alignment;
mod api;
mod chunk;
mod clock;
mod config;
mod endpoint;
mod error;
mod event;
mod guide;
mod id;
mod io;
#[cfg(feature = "jstorm")]
mod jstorm;
mod log_limit;
mod message;
mod peer;
mod pool;
// Some of what these two offer is only for sinks, or for senders without credit.
#[cfg_attr(not(all(feature = "futures", feature = "jstorm")), allow(dead_code, unused_imports))]
mod proto;
mod prune;
mod reason;
// Only Linux has the memory for one.
#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
mod ring;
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
pub mod streams;
#[cfg(feature = "testing")]
pub mod testing;
#[cfg(feature = "tls")]
pub mod tls {
    //! TLS and mutual TLS, from your own rustls 0.23 configuration and crypto provider.
    //!
    //! Only mutual TLS keeps strangers from sending. `docs/tls.md` shows how to set it up, and how to revoke a
    //! certificate.

    pub use crate::config::{ClientTls, ServerTls};
    pub use rustls;
}

/// The manual's examples are tests too.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../README.md")]
    struct Readme;
    #[doc = include_str!("../docs/checkpoints.md")]
    struct Checkpoints;
    #[cfg(feature = "serde")]
    #[doc = include_str!("../docs/guide.md")]
    struct Guide;
    #[cfg(feature = "harness")]
    #[doc = include_str!("../docs/harness.md")]
    struct Harness;
    #[cfg(feature = "jstorm")]
    #[doc = include_str!("../docs/jstorm.md")]
    struct Jstorm;
    #[cfg(feature = "metrics")]
    #[doc = include_str!("../docs/operating.md")]
    struct Operating;
    #[doc = include_str!("../docs/query-engines.md")]
    struct QueryEngines;
    #[doc = include_str!("../docs/recovery.md")]
    struct Recovery;
    #[doc = include_str!("../docs/settings.md")]
    struct Settings;
    #[cfg(feature = "testing")]
    #[doc = include_str!("../docs/testing.md")]
    struct Testing;
    #[doc = include_str!("../docs/threads.md")]
    struct Threads;
    #[cfg(feature = "tls")]
    #[doc = include_str!("../docs/tls.md")]
    struct Tls;
}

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
