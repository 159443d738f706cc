//! Streams that the consumer opens, for engines that pull their data.
//!
//! Each process binds one [`Streams`]. A *consumer* [opens](Streams::open) streams by sending a request to a *producer*,
//! which [accepts](Streams::accept) it and gets a [`Sender`] for each. A process can be both.
//!
//! ```
//! use taskwire::Context;
//! use taskwire::streams::{Streams, StreamsConfig};
//!
//! let context = Context::new()?;
//! let producer = Streams::bind(&context, "127.0.0.1:0", StreamsConfig::new())?;
//! let consumer = Streams::bind(&context, "127.0.0.1:0", StreamsConfig::new())?;
//!
//! let receivers = consumer.open(producer.local_addr(), "scan orders", 2)?;
//!
//! let request = producer.accept()?;
//! assert_eq!(request.payload, "scan orders");
//! for mut sender in request.senders {
//!     sender.send(b"rows")?;
//!     sender.finish()?;
//! }
//!
//! for mut receiver in receivers {
//!     assert_eq!(receiver.recv()?, Some("rows".into()));
//!     assert_eq!(receiver.recv()?, None);
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A stream is a channel with a queue of its own, so it has its own flow control and survives broken connections. It
//! ends in exactly one way, and that touches no other stream.
//!
//! | What happens | The consumer gets | The producer gets |
//! |---|---|---|
//! | [`Sender::finish`] | The messages, then `None` | |
//! | [`Sender::fail`] | The messages, then [`Error::Failed`] | |
//! | The sender is dropped. | The messages, then [`Error::Lost`] | |
//! | The receiver is dropped. | | [`Error::Cancelled`], within a round trip |
//! | The other process dies, closes or cannot be reached. | [`Error::Lost`], also if the request was still waiting | [`Error::Lost`] |
//!
//! A request that is cancelled while it waits is still accepted, and its senders learn of it a round trip later.
//!
//! The producer answers on a connection of its own, to the host that the request came from. So it has to be able to
//! dial the consumer's port, or the one that the consumer [advertises](StreamsConfig::advertised_port).
//!
//! Calls that wait have a blocking and an async form. For a timeout, pass the async one to
//! [`Context::block_on`](crate::Context::block_on).

mod config;
mod consumer;
mod error;
mod handle;
mod header;
mod poll_lock;
mod port;
mod producer;

pub use config::StreamsConfig;
pub use consumer::Receiver;
pub use error::Error;
pub use handle::Streams;
pub use producer::{Request, Sender};
