use super::{Hook, check_range};
use crate::error::Error;
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

pub(crate) type Resolve = Hook<dyn Fn(&str) -> io::Result<Vec<SocketAddr>> + Send + Sync>;

/// Settings of a [`Context`](crate::Context).
#[derive(Clone, Debug)]
#[must_use]
pub struct ContextConfig {
    pub(crate) io_threads: usize,
    pub(crate) busy_poll: Duration,
    pub(crate) resolver: Resolve,
}

impl Default for ContextConfig {
    fn default() -> Self {
        Self {
            io_threads: 1,
            busy_poll: Duration::ZERO,
            resolver: Hook(Arc::new(|name: &str| Ok(name.to_socket_addrs()?.collect()))),
        }
    }
}

impl ContextConfig {
    /// The default settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// How many threads do the I/O, from 1 to 1,024. Default: 1. Connections are dealt to them in turn.
    ///
    /// With one, a blocking call runs the event loop itself while it waits, which saves it a wake-up.
    pub fn io_threads(mut self, count: usize) -> Self {
        self.io_threads = count;
        self
    }

    /// How long a blocking call polls before it sleeps, up to 1 s. Default: zero.
    ///
    /// An answer that comes within this time then costs no wake-up, and the thread burns a core meanwhile. Use it only
    /// where each thread that waits has a core of its own.
    pub fn busy_poll(mut self, time: Duration) -> Self {
        self.busy_poll = time;
        self
    }

    /// Turns a `host:port` name into addresses, in place of the system's resolver.
    ///
    /// It may block: a client calls it on a short-lived thread before each dial, and `bind` on the caller's. A
    /// client waits for it no longer than its `handshake_timeout`, and then calls it again, on up to four threads.
    pub fn resolver(mut self, resolve: impl Fn(&str) -> io::Result<Vec<SocketAddr>> + Send + Sync + 'static) -> Self {
        self.resolver = Hook(Arc::new(resolve));
        self
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        check_range("busy_poll", self.busy_poll, Duration::ZERO..=Duration::from_secs(1))?;
        check_range("io_threads", self.io_threads, 1..=1024)
    }
}
