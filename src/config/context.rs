use super::{Hook, check_range};
use crate::error::Error;
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

pub(crate) type Resolve = Hook<dyn Fn(&str) -> io::Result<Vec<SocketAddr>> + Send + Sync>;

/// Settings of a [`Context`](crate::Context). They are checked when the context is made.
///
/// ```
/// use taskwire::{Context, ContextConfig, Error};
///
/// let context = Context::new_with(ContextConfig::new().io_threads(2))?;
///
/// let refused = Context::new_with(ContextConfig::new().io_threads(0));
/// assert!(matches!(refused, Err(Error::InvalidSetting { setting: "io_threads", .. })));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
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

    /// How many threads do the I/O, from 1 to 1,024. Default: 1. New connections are assigned to them in turn.
    ///
    /// With one thread, a blocking call runs the event loop itself while it waits, so no other thread has to wake it.
    pub fn io_threads(mut self, count: usize) -> Self {
        self.io_threads = count;
        self
    }

    /// How long a blocking call spins before it sleeps, up to 1 s. Default: zero.
    ///
    /// An answer that comes within this time is seen sooner, but the thread uses a whole core meanwhile. Set it only
    /// where each waiting thread has a core of its own.
    pub fn busy_poll(mut self, time: Duration) -> Self {
        self.busy_poll = time;
        self
    }

    /// Sets the function that turns a `host:port` name into addresses, in place of the system's resolver.
    ///
    /// The function may block. `bind` calls it on the caller's thread, and a client calls it on a short-lived thread
    /// before each dial. If it has not returned within the [`handshake_timeout`](crate::LinkConfig::handshake_timeout),
    /// the client calls it again, on up to four threads at once.
    pub fn resolver(mut self, resolve: impl Fn(&str) -> io::Result<Vec<SocketAddr>> + Send + Sync + 'static) -> Self {
        self.resolver = Hook(Arc::new(resolve));
        self
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        check_range("busy_poll", self.busy_poll, Duration::ZERO..=Duration::from_secs(1))?;
        check_range("io_threads", self.io_threads, 1..=1024)
    }
}
