//! The entry point.

use super::blocking::Deadline;
use super::client::{AsyncClient, Client};
use super::core::Core;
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

/// The entry point: it owns the I/O threads, and makes the servers and clients that run on them. A process usually has
/// one.
///
/// ```
/// use std::time::Duration;
/// use taskwire::{Context, Delivery, Outbound, TaskId, TaskMessage};
///
/// let context = Context::new()?;
/// let server = context.bind("127.0.0.1:0")?;
/// let queue = server.register_queue(TaskId(7))?;
///
/// let client = context.connect_async(server.local_addr())?;
/// client.send(TaskMessage::new(TaskId(1), TaskId(7), "hello"))?;
/// context.shutdown(Duration::from_secs(30))?;
///
/// // The queue can still be read after the shutdown.
/// match queue.recv()? {
///     Delivery::Batch(batch) => assert!(batch.iter().eq([b"hello"])),
///     other => return Err(format!("expected a batch, got {other:?}").into()),
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Terms
///
/// These words have the same meaning throughout the API.
///
/// | Word | Meaning |
/// |---|---|
/// | Task | A sender or receiver of messages, such as one instance of an operator. It is named by a [`TaskId`](crate::TaskId). |
/// | Consumer | The code that reads a task's [queue](crate::TaskQueue). |
/// | Channel | The ordered messages from one task, its *source*, to another, its *target*. |
/// | Session | Everything that one client sends to one server. If its connection breaks, the client dials again and the session *resumes* with nothing lost. |
/// | Queued | The client has accepted the message into its own buffers, and will send it. |
/// | Received | The message is in the server's memory. The consumer may not have taken it yet. |
/// | Credit | The bytes that the server currently allows a channel to send. The server grants more as the consumer takes messages. |
/// | Window | The most credit that a channel can have at one time. |
/// | Lost | A channel or session has ended early, so messages may be missing. Both sides get a [`LostReason`](crate::LostReason). |
///
/// # Threads
///
/// Clones of a context share its threads, and so do the servers and clients that it makes. The threads end once all of
/// these are dropped and their queued messages are delivered. Dropping the last one waits for those messages, until
/// they have arrived or have not moved for 2 s. It cannot report a loss, so call `close` or
/// [`shutdown`](Self::shutdown) before the process exits.
///
/// Your own threads do part of the I/O: a send may write to the socket, and a blocking call may run the event loop
/// while it waits. A waker, or the destructor of a [`Bytes`](crate::Bytes) that you sent, can therefore run on any
/// thread that is inside one of this crate's calls.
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

    /// Makes a context without an I/O thread. The calling thread does the I/O instead, by turning the [`Reactor`] that
    /// is returned with it.
    ///
    /// Looking up a host name still uses a short-lived thread.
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

    /// Starts a server that listens on `address`. With port 0 the system picks a free port, which
    /// [`Server::local_addr`] returns.
    ///
    /// A host name is resolved on the calling thread, and the server uses the first of its addresses that can be bound.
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

    /// Makes a client whose sends return once the server has the message. It dials as
    /// [`connect_async`](Self::connect_async) does.
    pub fn connect(&self, address: impl Into<Address>) -> Result<Client, Error> {
        self.connect_with(address, ClientConfig::default())
    }

    /// Like [`connect`](Self::connect), with the given settings. It fails with [`Error::Unsupported`] for JStorm's
    /// format, in which a server does not confirm messages.
    pub fn connect_with(&self, address: impl Into<Address>, config: ClientConfig) -> Result<Client, Error> {
        config.protocol.check(Unsupported::ConfirmedSend)?;
        Core::dial(&self.runtime, address.into(), config).map(Client)
    }

    /// Runs `future` on the calling thread for at most `timeout`, and does this context's I/O while it waits, as the
    /// other blocking calls do. So one thread can wait for queues, for room and for the engine's own channels at once.
    ///
    /// ```
    /// use std::time::Duration;
    /// use taskwire::{Context, Error, TaskId};
    ///
    /// let context = Context::new()?;
    /// let server = context.bind("127.0.0.1:0")?;
    /// let queue = server.register_queue(TaskId(7))?;
    /// let outcome = context.block_on(Duration::from_millis(10), queue.recv_async());
    /// assert!(matches!(outcome, Err(Error::TimedOut)));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// The future is polled at least once, and is dropped if the call fails with [`Error::TimedOut`]. Pass a pinned
    /// reference to keep it, or `Duration::MAX` for no timeout. On a thread that
    /// [does the context's I/O](Self::would_deadlock), a future that is not ready at once gives
    /// [`Error::WouldDeadlock`].
    ///
    /// A thread's calls all use the same waker, unless they are nested. They leave its
    /// [park token](std::thread::park) alone.
    pub fn block_on<F: Future>(&self, timeout: Duration, future: F) -> Result<F::Output, Error> {
        self.runtime.block_on(Deadline::after(timeout), future)
    }

    /// Whether the calling thread is one that does this context's I/O, as it is inside an event hook.
    ///
    /// Such a thread would wait for itself, so the context's blocking calls fail on it with [`Error::WouldDeadlock`].
    /// Use this to give your own blocking calls the same check.
    pub fn would_deadlock(&self) -> bool {
        self.runtime.is_driven_by_this_thread()
    }

    /// Closes every client and then every server, all within `timeout`, and joins the I/O threads.
    ///
    /// `Ok` means that every message reached its server. An error has the cause of the first failure, and counts the
    /// missing messages of all clients, including those that were dropped without a `close`. In both cases the context
    /// is finished: its handles fail with [`Error::Closed`], but its queues can still be drained.
    ///
    /// On a thread that [does the context's I/O](Self::would_deadlock), it does nothing and fails with
    /// [`Error::WouldDeadlock`].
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
