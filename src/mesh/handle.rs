//! The mesh's public calls.

use super::clients::Clients;
use super::driver::{Driver, Remote, begin_close};
use super::member::{Closing, Member};
use super::state::{Phase, State};
use super::table::Table;
use super::{Error, Event, MeshConfig};
use crate::{Address, AsyncClient, Context, IConnection, RecvError, Server};
use std::fmt;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{self, Poll};
use std::time::Duration;

/// Connects one worker to all the others, its *peers*, and reports when one of them joins, leaves or dies.
///
/// It takes a *table* of every worker's name and address. It keeps this worker's server, and a client for each worker
/// in the table. `docs/recovery.md` explains how it notices a death.
///
/// ```
/// use std::time::Duration;
/// use taskwire::mesh::{Change, Mesh, MeshConfig};
/// use taskwire::{Context, Delivery, Outbound, TaskId, TaskMessage};
///
/// let (context, timeout) = (Context::new()?, Duration::from_secs(30));
/// // Each worker is usually a process of its own. With port 0, the whole table is known only after all have bound.
/// let a = Mesh::bind(&context, "a", [("a", "127.0.0.1:0")], MeshConfig::new())?;
/// let b = Mesh::bind(&context, "b", [("b", "127.0.0.1:0")], MeshConfig::new())?;
/// let queue = b.server().register_queue(TaskId(7))?;
/// let table = [("a", a.server().local_addr()), ("b", b.server().local_addr())];
/// a.update(0, table)?;
/// b.update(0, table)?;
/// a.wait(timeout)?;
/// assert_eq!(b.recv()?.change(), &Change::Joined);
///
/// let client = a.client("b").ok_or("not in the table")?;
/// client.send(TaskMessage::new(TaskId(1), TaskId(7), "hello"))?;
/// assert!(matches!(queue.recv()?, Delivery::Batch(_)));
///
/// // A worker that goes without `close` is lost, for its peers and for their consumers.
/// drop(a);
/// assert!(matches!(b.recv()?.change(), Change::Lost(_)));
/// assert!(matches!(queue.recv()?, Delivery::Lost(_)));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// Clones share the mesh. It has no thread of its own, and works on a [manual](Context::manual) context too. Dropping
/// the last clone without [`close`](Self::close) discards what the clients have queued, and closes the server.
#[derive(Clone)]
pub struct Mesh(Arc<Driver>);

impl Mesh {
    /// Listens on the address that `table` has for `name`, and starts to dial the other workers. It does not wait for
    /// them.
    pub fn bind(
        context: &Context,
        name: &str,
        table: impl IntoIterator<Item = (impl Into<String>, impl Into<Address>)>,
        config: MeshConfig,
    ) -> Result<Self, Error> {
        let Table { own, peers } = Table::new(name, table)?;
        let server = context.bind_with(own, config.server_named(name))?;
        Driver::start(context, server, name, peers, config).map(Self)
    }

    /// Like [`bind`](Self::bind), but takes over a server of `context`, and starts in its epoch. The table's address
    /// for `name` is not used.
    ///
    /// The server's [`worker`](crate::LinkConfig::worker) name becomes `name`. While it has none, peers that reach it
    /// keep dialling.
    pub fn with_server(
        context: &Context,
        server: Server,
        name: &str,
        table: impl IntoIterator<Item = (impl Into<String>, impl Into<Address>)>,
        config: MeshConfig,
    ) -> Result<Self, Error> {
        Driver::start(context, server, name, Table::new(name, table)?.peers, config).map(Self)
    }

    /// This worker's name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// This worker's server. Change its epoch only through [`update`](Self::update).
    pub fn server(&self) -> &Server {
        &self.0.server
    }

    /// The client for the worker `name`, or `None` if the table has no such worker. For this worker's own name it is a
    /// local client. It buffers messages until it has connected.
    ///
    /// After a loss this returns the lost client, which fails every send, until the peer is back, or until
    /// [`redial`](Self::redial) or [`update`](Self::update).
    ///
    /// What a client has lost fails its own `flush` and `close`, and the mesh's [`close`](Self::close), even after it has
    /// been replaced. To go on without those messages, call [`take_loss`](AsyncClient::take_loss) or
    /// [`abort`](AsyncClient::abort) on that client, or begin a new epoch.
    pub fn client(&self, name: &str) -> Option<AsyncClient> {
        self.0.client(name)
    }

    /// Waits up to `timeout` until every peer has [joined](super::Change::Joined) or [left](super::Change::Left). If
    /// the time runs out, it fails with [`Error::Waiting`], which lists the missing peers and why each is missing.
    ///
    /// It fails at once with [`Error::Unreachable`] if a client has given up without ever connecting, for as long as
    /// that peer stays away. If a peer is lost in any other way, it waits for that peer to come back.
    pub fn wait(&self, timeout: Duration) -> Result<(), Error> {
        match self.0.context.block_on(timeout, self.wait_async()) {
            Ok(outcome) => outcome,
            Err(crate::Error::TimedOut) => self.try_wait(),
            Err(error) => Err(error.into()),
        }
    }

    /// Like [`wait`](Self::wait), but returns at once. It fails with [`Error::Waiting`] if a peer is still missing.
    pub fn try_wait(&self) -> Result<(), Error> {
        let outcome = self.0.look(|state| state.outcome_of_wait().ok_or_else(|| state.missing(Member::why_absent)));
        outcome.map_err(|missing| Error::Waiting(self.0.explain(missing)))?
    }

    /// Like [`wait`](Self::wait), on any executor and with no timeout. Cancelling it changes nothing.
    pub async fn wait_async(&self) -> Result<(), Error> {
        self.0.until(|state| state.outcome_of_wait()).await
    }

    /// Takes the next event, and waits while there is none. Once the server has closed and every event is taken, it
    /// fails with [`RecvError::Closed`].
    ///
    /// You need not read events. At most 16 are kept for each peer, and a further one replaces the oldest of the same
    /// kind.
    pub fn recv(&self) -> Result<Event, RecvError> {
        self.recv_timeout(Duration::MAX)
    }

    /// Takes the next event if there is one now, or fails with [`RecvError::Empty`].
    pub fn try_recv(&self) -> Result<Event, RecvError> {
        self.0.look(next_event).unwrap_or(Err(RecvError::Empty))
    }

    /// Like [`recv`](Self::recv), for at most `timeout`.
    pub fn recv_timeout(&self, timeout: Duration) -> Result<Event, RecvError> {
        self.0.context.block_on(timeout, self.recv_async()).map_err(|why| match why {
            crate::Error::TimedOut => RecvError::TimedOut,
            _ => RecvError::WouldDeadlock,
        })?
    }

    /// Like [`recv`](Self::recv), on any executor. Cancelling it loses nothing.
    pub async fn recv_async(&self) -> Result<Event, RecvError> {
        self.0.until(next_event).await
    }

    /// Takes the next event, or returns `Pending` and wakes the waker when there may be one. Only the latest waker is
    /// kept, for all clones together.
    pub fn poll_recv(&self, context: &mut task::Context<'_>) -> Poll<Result<Event, RecvError>> {
        self.0.poll(context.waker(), next_event)
    }

    /// Switches to a new table, a new [epoch](crate::LinkConfig::epoch) or both. The port and the queues stay. It does
    /// not wait, and an invalid table changes nothing.
    ///
    /// With a new epoch, every session ends at once and every client is replaced. Unread events are dropped, and so are
    /// the losses of the old clients. An earlier epoch is refused with [`Error::OldEpoch`].
    ///
    /// With the same epoch, only the sessions of peers that were removed or have a new address end. Clients that have
    /// ended are replaced, and the others go on undisturbed.
    pub fn update(
        &self,
        epoch: u64,
        table: impl IntoIterator<Item = (impl Into<String>, impl Into<Address>)>,
    ) -> Result<(), Error> {
        self.0.update(epoch, Table::new(self.name(), table)?.peers)
    }

    /// Replaces the client for the peer `name` if it has ended, so that messages can be queued before the peer is
    /// back. If the peer has left, it is waited for again. The mesh keeps dialling a lost peer without this call.
    pub fn redial(&self, name: &str) -> Result<(), Error> {
        self.0.change_peer(name, Member::redial)
    }

    /// Tells the mesh that the peer `name` is dead, for example because the engine's scheduler says so. The mesh ends
    /// its client for the peer, ends the peer's sessions on this server, and reports the peer as lost if it has not yet
    /// done so.
    ///
    /// It ends every session of that name. So if the peer restarts in the same epoch, call this before the new process
    /// starts, which can then join as usual. So can a peer that was alive after all, unless a new table or epoch shuts
    /// it out.
    pub fn declare_dead(&self, name: &str) -> Result<(), Error> {
        self.0.change_peer(name, Member::declare_dead)
    }

    /// Delivers what the clients have queued and closes them, and then closes the server, all within `timeout`. Peers
    /// see that this worker has [left](super::Change::Left). The queues can still be drained.
    ///
    /// Call it once this worker has received all that it needs: a peer that is still sending gets
    /// [`ServerClosed`](crate::LostReason::ServerClosed), unless [`close_together`](MeshConfig::close_together) is on.
    ///
    /// If a connection is broken, the mesh waits for it to be repaired, so that the peer can be told. When the timeout
    /// passes, the remaining messages are discarded and the mesh closes anyway. With `Duration::ZERO` it closes without
    /// waiting.
    pub fn close(&self, timeout: Duration) -> Result<(), Error> {
        let (own, mut closing) = (self.client(self.name()), pin!(self.close_async()));
        // The own client has to deliver meanwhile, since the wait for the peers may take all the time.
        let closing = poll_fn(|context| {
            let outcome = closing.as_mut().poll(context);
            own.iter().filter(|_| outcome.is_pending()).for_each(AsyncClient::lift_own_targets);
            outcome
        });
        match self.0.context.block_on(timeout, closing) {
            Ok(outcome) => outcome,
            Err(crate::Error::TimedOut) => self.conclude_close(),
            Err(error) => Err(error.into()),
        }
    }

    /// Like [`close`](Self::close), on any executor and with no timeout.
    ///
    /// # Cancellation
    ///
    /// From the first poll on, the mesh refuses a new table, and each client closes as soon as its peer can be told. If
    /// the future is then dropped, a later close does the rest.
    pub async fn close_async(&self) -> Result<(), Error> {
        let driver = &self.0;
        let closing = if driver.config.close_together { Closing::Together } else { Closing::Alone };
        driver.change(|state| state.begin_close(closing));
        driver.clients(|clients| clients.current(self.name()).cloned()).inspect(begin_close);
        driver.until(|state| state.may_close_server().then_some(())).await;
        for client in driver.clients(Clients::all) {
            // `conclude_close` asks for the outcome again.
            _ = client.close_async().await;
        }
        driver.server.announce_leaving(driver.clients(Clients::undelivered));
        _ = driver.server.close_async().await;
        self.conclude_close()
    }

    /// Gives up on whatever is still open, and finds the gravest failure.
    fn conclude_close(&self) -> Result<(), Error> {
        let (driver, mut missing) = (&self.0, Vec::new());
        driver.change(|state| {
            if state.phase() != Phase::Closed {
                missing = state.missing(|member| member.why_keep_client().or(member.why_keep_server()));
            }
            state.end();
        });
        let (missing, mut losses) = (driver.explain(missing), driver.clients(Clients::settled));
        for (name, client) in driver.clients(Clients::given) {
            // A peer that died while nothing was on its way to it has been reported as an event.
            if let Some(cause) = client.close(Duration::ZERO).err().filter(|_| client.loss().is_some()) {
                losses.entry(name).or_insert(cause);
            }
        }
        let closed = driver.server.close(Duration::ZERO);
        match losses.pop_first() {
            Some((name, cause)) => Err(Error::Undelivered { name, cause }),
            None if !missing.is_empty() => Err(Error::Waiting(missing)),
            None => closed.map_err(|error| error.error().clone().into()),
        }
    }
}

fn next_event(state: &mut State<Remote>) -> Option<Result<Event, RecvError>> {
    state.next_event().map(Ok).or((state.phase() == Phase::Closed).then_some(Err(RecvError::Closed)))
}

impl fmt::Debug for Mesh {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Mesh").field("name", &self.0.name).field("server", &self.0.server).finish_non_exhaustive()
    }
}
