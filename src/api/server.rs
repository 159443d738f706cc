//! The receiving end.

use super::blocking::Deadline;
use super::client::AsyncClient;
use super::core::Core;
use super::queues::Serving;
use super::runtime::Runtime;
use super::traits::Sealed;
use super::{ControlQueue, IConnection, TaskQueue, protocols};
use crate::address::Address;
use crate::config::{ClientConfig, QueueConfig, ServerConfig};
use crate::error::{Error, FlushError, Shortfall};
use crate::event::LinkEvent;
use crate::id::TaskId;
use crate::io::{Listener, listen, report_settings};
use crate::peer::Peer;
use crate::reason::LostReason;
use crate::shared::{Inbox, Sweeper};
use crate::stats::Stats;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

/// The receiving side of a worker: one port, with a queue for each of the worker's tasks.
///
/// [`Context::bind`](crate::Context::bind) makes one, and its clones all refer to the same server. It runs until it is
/// [closed](IConnection::close), or until its last clone and its last queue are dropped.
///
/// ```
/// use std::time::Duration;
/// use taskwire::{Context, Delivery, IConnection, Outbound, TaskId, TaskMessage};
///
/// let context = Context::new()?;
/// let server = context.bind("127.0.0.1:0")?;
/// let queues = [server.register_queue(TaskId(7))?, server.register_queue(TaskId(8))?];
///
/// // One client reaches every task of the server.
/// let client = context.connect(server.local_addr())?;
/// client.send(TaskMessage::new(TaskId(1), TaskId(7), "for 7"))?;
/// client.send(TaskMessage::new(TaskId(1), TaskId(8), "for 8"))?;
///
/// for (queue, expected) in queues.iter().zip([b"for 7", b"for 8"]) {
///     match queue.recv()? {
///         Delivery::Batch(batch) => assert!(batch.iter().eq([expected])),
///         other => return Err(format!("expected a batch, got {other:?}").into()),
///     }
/// }
/// client.close(Duration::from_secs(30))?;
/// server.close(Duration::from_secs(30))?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Server {
    pub(super) serving: Arc<Serving>,
    local_addr: SocketAddr,
}

impl Server {
    pub(super) fn bind(runtime: &Arc<Runtime>, address: &Address, config: ServerConfig) -> Result<Self, Error> {
        config.check()?;
        address.port()?;
        if let Some(simulator) = &runtime.simulator {
            return simulator.bind(runtime, address, &config).map(|(inbox, local)| Self::new(runtime, inbox, local));
        }
        let resolver = runtime.resolver()?;
        let open = || {
            let mut socket = Err(io::ErrorKind::AddrNotAvailable.into());
            for candidate in resolver.resolve_now(address)? {
                socket = listen(candidate, &config);
                // Moving on from a port that is taken would leave two servers behind one name.
                if socket.as_ref().map_or_else(|error| error.kind() == io::ErrorKind::AddrInUse, |_| true) {
                    break;
                }
            }
            let socket = socket?;
            io::Result::Ok((
                socket.local_addr()?,
                socket,
                getrandom::u64().map_err(|e| io::Error::other(e.to_string()))?,
            ))
        };
        let (local_addr, socket, incarnation) =
            open().map_err(|cause| Error::Bind { address: address.to_string(), cause: cause.into() })?;
        let place = runtime.spawner.reserve();
        let sweeper =
            Sweeper::start(&config, runtime.pool.clone(), runtime.clock.clone(), place.wakers().turn, incarnation);
        let inbox = sweeper.inbox().clone();
        inbox.count(|stats| report_settings(&socket, &config, stats));
        runtime.register(|registry| registry.add_server(&inbox))?;
        let (socket, accept) = ((socket, place.registrar()), protocols::server(config.protocol));
        place.spawn(Listener::new(socket, config, accept, runtime.spawner.clone(), sweeper));
        Ok(Self::new(runtime, inbox, local_addr))
    }

    pub(crate) fn new(runtime: &Arc<Runtime>, inbox: Arc<Inbox>, local_addr: SocketAddr) -> Self {
        Self { serving: Arc::new(Serving { inbox, runtime: runtime.clone() }), local_addr }
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.local_addr
    }

    /// Makes the queue in which `task`'s messages arrive. Clients that were already waiting to send to the task start
    /// at once.
    ///
    /// A task has one queue at a time, so this fails with [`Error::AlreadyRegistered`] until the previous one is
    /// dropped.
    pub fn register_queue(&self, task: TaskId) -> Result<TaskQueue, Error> {
        self.register_queue_with(task, QueueConfig::default())
    }

    /// Like [`register_queue`](Self::register_queue), with the given settings.
    pub fn register_queue_with(&self, task: TaskId, config: QueueConfig) -> Result<TaskQueue, Error> {
        config.check()?;
        Ok(TaskQueue::new(self.serving.inbox.register(task, &config)?, self.serving.clone()))
    }

    /// A handle to the server's queue of control messages. There is one such queue, and it needs no registration.
    pub fn control_queue(&self) -> ControlQueue {
        ControlQueue::new(self.serving.clone())
    }

    /// Makes a client for sending to this server from the same process, without a socket.
    ///
    /// Its channels have the same order, memory bounds and fair share as remote ones, and it counts as one connection
    /// and one session. The sending and receiving threads move the data themselves, and a large [`Bytes`](crate::Bytes)
    /// reaches the consumer without being copied.
    ///
    /// If the server has already closed, the new client is closed too.
    pub fn local_client(&self) -> AsyncClient {
        AsyncClient::new(Core::local(&self.serving.runtime, &self.serving.inbox, ClientConfig::default()))
    }

    /// Like [`local_client`](Self::local_client), with the given settings.
    ///
    /// The client takes its [`LinkConfig`](crate::LinkConfig) from the server, except for the event hook. It always
    /// uses the native protocol.
    pub fn local_client_with(&self, config: ClientConfig) -> Result<AsyncClient, Error> {
        config.check()?;
        Ok(AsyncClient::new(Core::local(&self.serving.runtime, &self.serving.inbox, config)))
    }

    /// Ends the sessions of all clients with this [name](ClientConfig::name), and returns how many there were. Call it
    /// when you know that a worker is dead, so that consumers need not wait for a timeout. It does not wait.
    ///
    /// Consumers get the messages that the server has already received, and then [`Lost`](crate::Lost) with
    /// [`Evicted`](LostReason::Evicted). A client that is disconnected at that moment later finds that its session has
    /// expired. The empty name matches every client that has no name.
    ///
    /// A client of the same name may open a new session afterwards. To keep it out, use [`admit`](ServerConfig::admit).
    /// Connections in JStorm's format have no session, and are not affected.
    ///
    /// ```
    /// use taskwire::{ClientConfig, Context, Delivery, LostReason, TaskId};
    ///
    /// let server = Context::new()?.bind("127.0.0.1:0")?;
    /// let queue = server.register_queue(TaskId(7))?;
    /// let client = server.local_client_with(ClientConfig::new().name("worker-3"))?;
    /// let mut channel = client.channel(TaskId(1), TaskId(7))?;
    /// channel.send(b"record")?;
    /// assert!(matches!(queue.recv()?, Delivery::Batch(_)));
    ///
    /// assert_eq!(server.evict("worker-3"), 1);
    /// assert!(matches!(queue.recv()?, Delivery::Lost(lost) if *lost.reason() == LostReason::Evicted));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn evict(&self, name: &str) -> usize {
        self.serving.inbox.evict(|peer| peer.name() == name, &LostReason::Evicted)
    }

    /// Like [`evict`](Self::evict), but ends only the session of `peer`, and not a newer one of the same name. Returns
    /// whether that session was still alive.
    pub fn evict_session(&self, peer: &Peer) -> bool {
        self.serving.inbox.evict(|other| other == peer, &LostReason::Evicted) > 0
    }

    /// The current [epoch](crate::LinkConfig::epoch). The server refuses a client with any other.
    pub fn epoch(&self) -> u64 {
        self.serving.inbox.epoch()
    }

    /// Moves the server to a new [epoch](crate::LinkConfig::epoch), as when a job restarts from a checkpoint.
    ///
    /// Every session of another epoch ends as it does with [`evict`](Self::evict), but with the reason
    /// [`WrongPeer`](LostReason::WrongPeer). That includes local clients, which keep the epoch in which they were made.
    ///
    /// The port stays open, and the queues keep their data. Use [`Peer::epoch`] to recognise the old data.
    ///
    /// An epoch never falls, so that a late order cannot let old workers back in. An earlier one fails with
    /// [`Error::InvalidSetting`], and changes nothing.
    pub fn set_epoch(&self, epoch: u64) -> Result<(), Error> {
        let refusal =
            |current| Error::invalid_setting("epoch", format!("it is {epoch}, and the server is in {current}"));
        self.serving.inbox.set_epoch(epoch).map_err(refusal)
    }

    /// Adds an [event hook](crate::LinkConfig::on_event), which runs after the hooks that the server already has.
    ///
    /// It is also called for later changes of sessions that exist already, which [`Stats::peers`] lists. A closed
    /// server drops the hook at once.
    pub fn also_on_event(&self, hook: impl Fn(&LinkEvent) + Send + Sync + 'static) {
        self.serving.inbox.add_hook(hook);
    }

    pub(super) fn close_inbox(runtime: &Runtime, inbox: &Inbox, deadline: Deadline) -> Result<(), FlushError> {
        inbox.close(&LostReason::ServerClosed);
        let waited = runtime.wait(deadline, |wait| inbox.poll_closed(wait).map(Ok));
        waited.map_err(|error| FlushError::new(error, Shortfall::default()))
    }
}

impl Sealed for Server {}

impl IConnection for Server {
    fn available(&self, task: TaskId) -> bool {
        self.serving.inbox.is_available(task)
    }

    fn close(&self, timeout: Duration) -> Result<(), FlushError> {
        Self::close_inbox(&self.serving.runtime, &self.serving.inbox, Deadline::after(timeout))
    }

    fn is_closed(&self) -> bool {
        self.serving.inbox.is_closing()
    }

    fn stats(&self) -> Stats {
        self.serving.inbox.stats()
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("local_addr", &self.local_addr).finish_non_exhaustive()
    }
}
