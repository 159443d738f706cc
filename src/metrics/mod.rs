//! Publishes the statistics through any exporter of the `metrics` crate.
//!
//! Install the exporter first. Then give each server and client a [`Publisher`], and call it every few seconds.
//! `docs/operating.md` lists the names and labels.
//!
//! ```
//! use taskwire::{Context, IConnection, metrics::Publisher};
//!
//! let server = Context::new()?.bind("127.0.0.1:0")?;
//! let mut publisher = Publisher::new("server").label("job", "clicks");
//! publisher.publish(&server.stats());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod labels;
mod publisher;
mod table;

pub use publisher::Publisher;
