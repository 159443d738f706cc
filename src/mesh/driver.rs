//! Joins the rules to a server and its clients. It has no thread: link events drive it, from the hooks.

use super::clients::{Clients, fail};
use super::member::{Member, Session};
use super::state::{Command, Order, Phase, State};
use super::{Error, MeshConfig, Missing, Why};
use crate::guide::{Guide, Origin};
use crate::wake::{PollWaiter, Wait, WaitList, Wakes, until};
use crate::{Address, AsyncClient, Context, IConnection, LinkChange, LinkEvent, LostReason, Peer, PeerStats, Server};
use parking_lot::{Mutex, ReentrantMutex};
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::{Arc, Weak};
use std::task::{self, Poll, Waker};
use std::time::Duration;

/// A session on this worker's server, as of one event.
#[derive(Clone)]
pub(super) struct Remote {
    peer: Peer,
    origin: Origin,
    connection: Option<SocketAddr>,
}

impl Remote {
    /// `None` for a client that is no mesh's.
    fn new(peer: &Peer, connection: Option<SocketAddr>) -> Option<Self> {
        Some(Self { peer: peer.clone(), origin: peer.origin()?, connection })
    }
}

impl PartialEq for Remote {
    fn eq(&self, other: &Self) -> bool {
        self.peer == other.peer
    }
}

impl Session for Remote {
    fn name(&self) -> &str {
        self.peer.name()
    }

    fn epoch(&self) -> u64 {
        self.peer.epoch()
    }

    fn origin(&self) -> Origin {
        self.origin
    }

    fn has_credentials_of(&self, other: &Self) -> bool {
        self.peer.certificates().next() == other.peer.certificates().next()
    }

    fn has_connection_of(&self, other: &Self) -> bool {
        self.connection.zip(other.connection).is_none_or(|(own, other)| own == other)
    }
}

pub(super) struct Driver {
    pub name: String,
    pub server: Server,
    pub config: MeshConfig,
    pub context: Context,
    /// Keeps the server's epoch and the state's in step. An update can run a waker, and that may update again.
    updating: ReentrantMutex<()>,
    polled: PollWaiter,
    inner: Mutex<Inner>,
}

struct Inner {
    state: State<Remote>,
    clients: Clients,
    waiters: WaitList,
}

impl Inner {
    /// A caller can know of a client's loss before the mesh's hook has run, and must not find the mesh unaware of it.
    fn catch_up(&mut self, name: &str) {
        if let Some(reason) = self.clients.latest(name).and_then(AsyncClient::lost_reason) {
            self.state.on_outbound(name, None, &LinkChange::Lost(reason));
        }
    }
}

/// The server's hook. The server drops it when it closes, whoever asked for that.
struct ServerHook(Weak<Driver>);

impl ServerHook {
    fn call(&self, event: &LinkEvent) {
        let session = event.remote().and_then(|peer| Remote::new(peer, event.peer()));
        let (Some(driver), Some(session)) = (self.0.upgrade(), session) else { return };
        // Sessions that end with this worker's own server say nothing about the peers.
        if !driver.server.is_closed() {
            driver.change(|state| state.on_inbound(&session, event.change()));
        }
    }
}

impl Drop for ServerHook {
    fn drop(&mut self) {
        if let Some(driver) = self.0.upgrade() {
            driver.change(State::end);
        }
    }
}

impl Driver {
    pub fn start(
        context: &Context,
        server: Server,
        name: &str,
        peers: BTreeMap<String, Address>,
        config: MeshConfig,
    ) -> Result<Arc<Self>, Error> {
        let epoch = server.epoch();
        // So that bad settings fail here, even with no peer to dial.
        config.client_between(name, name, epoch).check()?;
        let state = State::new(epoch, server.incarnation());
        let inner = Mutex::new(Inner { state, clients: Clients::default(), waiters: WaitList::default() });
        let (name, context, updating) = (name.into(), context.clone(), ReentrantMutex::new(()));
        let driver = Arc::new(Self { name, server, config, context, updating, polled: PollWaiter::default(), inner });

        let hook = ServerHook(Arc::downgrade(&driver));
        driver.server.also_on_event(move |event| hook.call(event));
        driver.server.set_worker(&driver.name);
        // Listed under the lock, so that the hook cannot hear of a session's end before the state has the session.
        driver.change(|state| {
            for PeerStats { peer, connected, .. } in driver.server.stats().peers {
                Remote::new(&peer, None).inspect(|session| state.adopt(session, connected));
            }
        });
        driver.update(epoch, peers)?;
        Ok(driver)
    }

    pub fn update(self: &Arc<Self>, epoch: u64, peers: BTreeMap<String, Address>) -> Result<(), Error> {
        let _updating = self.updating.lock();
        if self.look(|state| state.prepare_for(epoch))? {
            // First, so that a peer which sees one of the new clients finds the server ready for its own.
            self.server.set_epoch(epoch)?;
        }
        self.try_change(|inner| {
            // A waker that has run meanwhile may have given a later order.
            inner.state.prepare_for(epoch)?;
            peers.keys().for_each(|name| inner.catch_up(name));
            inner.state.update(peers);
            Ok(())
        })
    }

    /// Applies a caller's `change` to one peer.
    pub fn change_peer(self: &Arc<Self>, name: &str, change: fn(&mut Member<Remote>)) -> Result<(), Error> {
        self.try_change(|inner| {
            inner.state.check_open()?;
            if !inner.state.has_peer(name) {
                return Err(if name == self.name { Error::OwnName } else { Error::UnknownName }(name.into()));
            }
            inner.catch_up(name);
            inner.state.change(name, change);
            Ok(())
        })
    }

    /// For a change that nobody waits for. A dial that fails in it is reported as an event.
    pub fn change(self: &Arc<Self>, change: impl FnOnce(&mut State<Remote>)) {
        _ = self.try_change(|inner| {
            change(&mut inner.state);
            Ok(())
        });
    }

    /// Changes the state, does what it asks for, and wakes all who wait.
    fn try_change(self: &Arc<Self>, change: impl FnOnce(&mut Inner) -> Result<(), Error>) -> Result<(), Error> {
        // For all that can run the engine's wakers, which may call the mesh.
        let mut later = Wakes::default();
        let inner = &mut *self.inner.lock();
        let mut outcome = change(inner);
        while let Some(command) = inner.state.next_command() {
            match command {
                Command::Evict(session, reason) => {
                    let server = self.server.clone();
                    later.call(move || server.end_session(&session.peer, &reason));
                }
                Command::Forgive => inner.clients.forgive(&mut later),
                Command::Client(name, order) => outcome = outcome.and(self.obey(inner, &name, order, &mut later)),
            }
        }
        if inner.state.phase() == Phase::Closed {
            inner.clients.dismiss_standby(&mut later);
        }
        inner.waiters.wake_all(&mut later);
        outcome
    }

    fn obey(self: &Arc<Self>, inner: &mut Inner, name: &str, order: Order, later: &mut Wakes) -> Result<(), Error> {
        let Inner { state, clients, .. } = inner;
        match (order, clients.latest(name).cloned()) {
            // Under the lock, so that the client is listed before its first event is heard.
            (Order::Dial { address, guide, is_standby }, _) => {
                let client = self.dial(name, address, guide, state.epoch()).inspect_err(|cause| {
                    let reason = LostReason::Unreachable(cause.to_string().into());
                    state.change(name, |member| member.on_dial_error(&reason));
                })?;
                clients.insert(name, client, is_standby, later);
            }
            (Order::HandOut, _) => clients.hand_out(name, later),
            (Order::Remove, _) => clients.remove(name, later),
            (Order::Wake, Some(client)) => later.call(move || client.wake()),
            (Order::Close, Some(client)) => later.call(move || begin_close(&client)),
            (Order::Fail(reason), Some(client)) => later.call(move || fail(&client, &reason)),
            (_, None) => {}
        }
        Ok(())
    }

    fn dial(
        self: &Arc<Self>,
        to: &str,
        at: Address,
        guide: Arc<Guide>,
        epoch: u64,
    ) -> Result<AsyncClient, crate::Error> {
        let (driver, name, origin) = (Arc::downgrade(self), to.to_owned(), guide.origin);
        let hook = move |event: &LinkEvent| {
            if let Some(driver) = driver.upgrade() {
                driver.change(|state| state.on_outbound(&name, Some(origin), event.change()));
            }
        };
        let mut config = self.config.client_between(&self.name, to, epoch).map_link(|link| link.also_on_event(hook));
        config.guide = Some(guide);
        self.context.connect_async_with(at, config)
    }

    pub fn look<T>(&self, look: impl FnOnce(&mut State<Remote>) -> T) -> T {
        look(&mut self.inner.lock().state)
    }

    pub fn clients<T>(&self, look: impl FnOnce(&Clients) -> T) -> T {
        look(&self.inner.lock().clients)
    }

    /// The local one is made on first use, since it takes one of the server's sessions.
    pub fn client(&self, name: &str) -> Option<AsyncClient> {
        let mut later = Wakes::default();
        let clients = &mut self.inner.lock().clients;
        if name == self.name && clients.current(name).is_none() {
            let config = self.config.client_between(name, name, self.server.epoch());
            clients.insert(name, self.server.local_client_with(config).ok()?, false, &mut later);
        }
        clients.current(name).cloned()
    }

    /// Adds to each peer that is being dialled what its client knows.
    pub fn explain(&self, mut missing: Vec<Missing>) -> Vec<Missing> {
        for Missing { name, why, .. } in &mut missing {
            if let Why::Dialling(failure) = why {
                *failure = self.clients(|it| it.latest(name).cloned()).and_then(|client| client.stats().last_failure);
            }
        }
        missing
    }

    /// Makes `attempt`, and if it finds nothing has `waker` woken at the next change.
    pub fn poll<T>(&self, waker: &Waker, mut attempt: impl FnMut(&mut State<Remote>) -> Option<T>) -> Poll<T> {
        self.polled.poll_latest(waker, |wait| self.attempt(wait, &mut attempt))
    }

    /// Repeats `attempt` at each change until it finds something.
    pub async fn until<T>(&self, mut attempt: impl FnMut(&mut State<Remote>) -> Option<T>) -> T {
        until(|wait| self.attempt(wait, &mut attempt)).await
    }

    fn attempt<T>(&self, wait: Wait<'_>, attempt: impl FnOnce(&mut State<Remote>) -> Option<T>) -> Poll<T> {
        let inner = &mut *self.inner.lock();
        attempt(&mut inner.state).map_or_else(|| inner.waiters.add(wait), Poll::Ready)
    }
}

/// The client goes on delivering in the background, and a later close has the outcome.
pub(super) fn begin_close(client: &AsyncClient) {
    _ = pin!(client.close_async()).poll(&mut task::Context::from_waker(Waker::noop()));
}

/// A worker that panics drops its mesh too, and that must not look like an orderly exit.
impl Drop for Driver {
    fn drop(&mut self) {
        let clients = &mut self.inner.get_mut().clients;
        clients.dismiss_standby(&mut Wakes::default());
        clients.all().iter().filter(|client| !client.is_closed()).for_each(|client| fail(client, &LostReason::Aborted));
        _ = self.server.close(Duration::ZERO);
    }
}
