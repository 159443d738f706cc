//! The receiving end.

use super::blocking::Deadline;
use super::client::{AsyncClient, Core};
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

/// A worker's one port, with a queue for each of its tasks.
///
/// Clones share it. It serves until it is closed, or until its last clone and its last queue are dropped.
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
            return simulator.bind(runtime, address, &config);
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

    /// Makes the queue for `task`. Senders that were waiting for it start at once.
    ///
    /// It fails with [`Error::AlreadyRegistered`] until the task's previous queue is dropped.
    pub fn register_queue(&self, task: TaskId) -> Result<TaskQueue, Error> {
        self.register_queue_with(task, QueueConfig::default())
    }

    /// Like [`register_queue`](Self::register_queue), with the given settings.
    pub fn register_queue_with(&self, task: TaskId, config: QueueConfig) -> Result<TaskQueue, Error> {
        config.check()?;
        Ok(TaskQueue::new(self.serving.inbox.register(task, &config)?, self.serving.clone()))
    }

    /// A handle to the server's one queue of control messages, which exists from the start.
    pub fn control_queue(&self) -> ControlQueue {
        ControlQueue::new(self.serving.clone())
    }

    /// A new client of this server that uses no socket. Its channels have the same order, bounds and fair share as
    /// remote ones, and it counts as a connection and a session.
    ///
    /// The threads that send and receive move the data themselves, and a large [`Bytes`](crate::Bytes) reaches the
    /// consumer uncopied.
    ///
    /// If the server has closed, so has the client.
    pub fn local_client(&self) -> AsyncClient {
        AsyncClient::new(Core::local(&self.serving.runtime, &self.serving.inbox, ClientConfig::default()))
    }

    /// Like [`local_client`](Self::local_client), with the given settings. Of their link settings only the event
    /// hook is used; the rest are the server's. The protocol is always the native one.
    pub fn local_client_with(&self, config: ClientConfig) -> Result<AsyncClient, Error> {
        config.check()?;
        Ok(AsyncClient::new(Core::local(&self.serving.runtime, &self.serving.inbox, config)))
    }

    /// Ends the sessions of this [name](ClientConfig::name) now, and returns how many there were. The empty name means
    /// all that have none. It does not wait.
    ///
    /// Their consumers get what the server holds, and then [`Lost`](crate::Lost) with
    /// [`Evicted`](LostReason::Evicted). A client that has no connection just then finds its session expired.
    ///
    /// The name may come back with a new session: to keep it out, use [`admit`](ServerConfig::admit). A connection in
    /// JStorm's format is no session, and stays.
    ///
    /// ```
    /// use std::time::Duration;
    /// use taskwire::{ClientConfig, Context, Delivery, TaskId};
    ///
    /// let server = Context::new()?.bind("127.0.0.1:0")?;
    /// let queue = server.register_queue(TaskId(2))?;
    /// let client = server.local_client_with(ClientConfig::new().name("worker-3"))?;
    /// let mut channel = client.channel(TaskId(1), TaskId(2))?;
    /// channel.send(b"its last words")?;
    /// assert_eq!(queue.recv()?.peer().name(), "worker-3");
    ///
    /// assert_eq!(server.evict("worker-3"), 1);
    /// assert!(matches!(queue.recv()?, Delivery::Lost(_)));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn evict(&self, name: &str) -> usize {
        self.serving.inbox.evict(|peer| peer.name() == name)
    }

    /// Like [`evict`](Self::evict), for this one session and not for a successor of the same name. Says whether it
    /// was still alive.
    pub fn evict_session(&self, peer: &Peer) -> bool {
        self.serving.inbox.evict(|other| other == peer) > 0
    }

    /// The [epoch](crate::LinkConfig::epoch) that its clients have to be of.
    pub fn epoch(&self) -> u64 {
        self.serving.inbox.epoch()
    }

    /// Takes only clients of `epoch` from now on, and ends every other session as [`evict`](Self::evict) does, with
    /// [`WrongPeer`](LostReason::WrongPeer). That includes local clients, which have the epoch in which they were made.
    ///
    /// The port and the queues stay. So does the old data in them, which [`Peer::epoch`] tells from the new.
    pub fn set_epoch(&self, epoch: u64) {
        self.serving.inbox.set_epoch(epoch);
    }

    /// Adds an [event hook](crate::LinkConfig::on_event) that runs after those which the server has. It also hears of
    /// the sessions that exist already, which [`Stats::peers`] lists. A closed server drops it at once.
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
