//! The entry point.

use super::blocking::Deadline;
use super::client::{AsyncClient, Client, Core};
use super::manual::Reactor;
use super::runtime::Runtime;
use super::server::Server;
use crate::address::Address;
use crate::config::{ClientConfig, ContextConfig, ServerConfig};
use crate::error::{Error, FlushError, Shortfall, Unsupported};
use crate::wire::Ending;
use std::fmt;
use std::sync::{Arc, Weak};
use std::time::Duration;

/// Owns the I/O threads, and makes servers and clients on them. A process usually has one.
///
/// Clones share the threads. So do the handles that it makes: the threads end once all are dropped and what they had
/// queued is delivered. Dropping never blocks, so call `close` or [`shutdown`](Self::shutdown) before the process
/// exits.
///
/// Callers do part of the I/O: a send may write to the socket, and a blocking call may run the event loop while it
/// waits. So a waker, or the destructor of a [`Bytes`](crate::Bytes) that was sent, can run on any thread that is
/// inside one of this crate's calls.
#[derive(Clone)]
pub struct Context {
    pub(super) runtime: Arc<Runtime>,
}

impl Context {
    /// Starts a context with one I/O thread.
    pub fn new() -> Result<Self, Error> {
        Self::new_with(ContextConfig::default())
    }

    /// Starts a context with the given settings.
    pub fn new_with(config: ContextConfig) -> Result<Self, Error> {
        config.check()?;
        Ok(Self { runtime: Arc::new(Runtime::start(config).map_err(Error::reactor)?) })
    }

    /// Makes a context with no I/O thread, and the [`Reactor`] that this thread has to turn for it.
    ///
    /// Only a host name still takes a short-lived thread to look up.
    pub fn manual() -> Result<(Self, Reactor), Error> {
        Self::manual_with(ContextConfig::default())
    }

    /// Like [`manual`](Self::manual), with the given settings. `io_threads` has to stay at 1.
    pub fn manual_with(config: ContextConfig) -> Result<(Self, Reactor), Error> {
        config.check()?;
        if config.io_threads != 1 {
            return Err(Error::invalid_setting("io_threads", "a manual context has one reactor"));
        }
        let (runtime, owner) = Runtime::manual(config).map_err(Error::reactor)?;
        let runtime = Arc::new(runtime);
        let reactor = Reactor::new(owner);
        Ok((Self { runtime }, reactor))
    }

    #[cfg(feature = "testing")]
    pub(crate) fn simulated(simulator: impl super::Simulator + 'static, clock: crate::clock::Clock) -> Self {
        let mut runtime = Runtime::new(ContextConfig::default(), &[], clock);
        runtime.simulator = Some(Box::new(simulator));
        Self { runtime: Arc::new(runtime) }
    }

    /// Listens on `address`. Port 0 picks a free one, which [`Server::local_addr`] tells.
    ///
    /// A name is resolved on this thread, and the first of its addresses that can be bound is used.
    pub fn bind(&self, address: impl Into<Address>) -> Result<Server, Error> {
        self.bind_with(address, ServerConfig::default())
    }

    /// Like [`bind`](Self::bind), with the given settings.
    pub fn bind_with(&self, address: impl Into<Address>, config: ServerConfig) -> Result<Server, Error> {
        Server::bind(&self.runtime, &address.into(), config)
    }

    /// Makes a client whose sends return once the message is queued.
    ///
    /// It returns at once and dials in the background, so the server need not exist yet. It fails here only for a
    /// malformed address, for port 0, or after a shutdown.
    pub fn connect_async(&self, address: impl Into<Address>) -> Result<AsyncClient, Error> {
        self.connect_async_with(address, ClientConfig::default())
    }

    /// Like [`connect_async`](Self::connect_async), with the given settings.
    pub fn connect_async_with(&self, address: impl Into<Address>, config: ClientConfig) -> Result<AsyncClient, Error> {
        Core::dial(&self.runtime, address.into(), config).map(AsyncClient::new)
    }

    /// Makes a client whose sends return once the server holds the message. It dials as
    /// [`connect_async`](Self::connect_async) does.
    pub fn connect(&self, address: impl Into<Address>) -> Result<Client, Error> {
        self.connect_with(address, ClientConfig::default())
    }

    /// Like [`connect`](Self::connect), with the given settings. It fails with [`Error::Unsupported`] for a protocol
    /// that has no confirmations.
    pub fn connect_with(&self, address: impl Into<Address>, config: ClientConfig) -> Result<Client, Error> {
        config.protocol.check(Unsupported::ConfirmedSend)?;
        Core::dial(&self.runtime, address.into(), config).map(Client)
    }

    /// Whether this thread drives one of the context's reactors, as it does in an event hook. Waiting for the context
    /// would then never end, so its blocking calls fail with [`Error::WouldDeadlock`]. Calls built on it can do the same.
    pub fn would_deadlock(&self) -> bool {
        self.runtime.is_driven_by_this_thread()
    }

    /// Closes every client and then every server, all within `timeout`, and joins the I/O threads.
    ///
    /// The error has the first failure's cause and the counts of all, also of clients that were dropped without a
    /// `close`. Either way the context is finished: its handles fail with [`Error::Closed`], and what its servers hold
    /// stays readable.
    ///
    /// On a thread that drives one of its reactors, it does nothing and fails with [`Error::WouldDeadlock`].
    pub fn shutdown(&self, timeout: Duration) -> Result<(), FlushError> {
        let (runtime, deadline) = (&self.runtime, Deadline::after(timeout));
        if runtime.is_driven_by_this_thread() {
            return Err(FlushError::new(Error::WouldDeadlock, Shortfall::default()));
        }
        let (mut clients, servers, mut failure, _resolver) = runtime.registry(|registry| {
            let servers: Vec<_> = registry.servers.iter().filter_map(Weak::upgrade).collect();
            (registry.clients.clone(), servers, registry.unreported.take(), registry.resolver.take())
        });
        // A client that was closed before has given its own answer.
        clients.retain(|outbox| !outbox.look(|sender| sender.is_concluded()));
        clients.iter().for_each(|outbox| outbox.drain(&Ending::Finished));
        let mut outcomes: Vec<_> = clients.iter().map(|outbox| Core::close(runtime, outbox, deadline)).collect();
        servers.iter().for_each(|inbox| _ = Server::close_inbox(runtime, inbox, Deadline::Now));
        outcomes.extend(servers.iter().map(|inbox| Server::close_inbox(runtime, inbox, deadline)));

        runtime.spawner.stop();
        for thread in runtime.registry(|registry| std::mem::take(&mut registry.threads)) {
            // A loop that panicked has already failed its handles.
            _ = thread.join();
        }
        outcomes.into_iter().filter_map(Result::err).for_each(|error| error.add_to(&mut failure));
        failure.map_or(Ok(()), Err)
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").finish_non_exhaustive()
    }
}
