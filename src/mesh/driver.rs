//! Joins the rules to a server and its clients. It has no thread: link events drive it, from the hooks.

use super::member::{Member, Session};
use super::state::{ClientId, Command, Phase, State};
use super::wait::{Key, Waiters};
use super::{Error, MeshConfig, Missing, Why};
use crate::{Address, AsyncClient, Context, IConnection, LinkChange, LinkEvent, LostReason, Peer, PeerStats, Server};
use parking_lot::{Mutex, ReentrantMutex};
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::task::{Poll, Waker};
use std::time::Duration;

/// A session on this worker's server, as of one event.
#[derive(Clone)]
pub(super) struct Remote {
    peer: Peer,
    connection: Option<SocketAddr>,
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
    inner: Mutex<Inner>,
}

struct Inner {
    state: State<Remote>,
    /// By name. The local one is under this worker's own.
    clients: BTreeMap<String, AsyncClient>,
    waiters: Waiters,
}

impl Inner {
    /// A caller can know of a client's loss before the mesh's hook has run, and must not find the mesh unaware of it.
    fn catch_up(&mut self, name: &str) {
        if let Some(reason) = self.clients.get(name).and_then(AsyncClient::lost_reason) {
            self.state.change(name, |member| member.on_outbound(&LinkChange::Lost(reason)));
        }
    }
}

/// The server's hook. The server drops it when it closes, whoever asked for that.
struct ServerHook(Weak<Driver>);

impl ServerHook {
    fn call(&self, event: &LinkEvent) {
        let (Some(driver), Some(peer)) = (self.0.upgrade(), event.remote()) else { return };
        // Sessions that end with this worker's own server say nothing about the peers.
        if !driver.server.is_closed() {
            let session = Remote { peer: peer.clone(), connection: event.peer() };
            driver.change(|state| state.on_inbound(&session, event.change()));
        }
    }
}

impl Drop for ServerHook {
    fn drop(&mut self) {
        if let Some(driver) = self.0.upgrade() {
            driver.change(|state| state.advance(Phase::Closed));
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
        // A dial checks its settings before it refuses port 0. So bad ones fail here, even with no peer to dial.
        let checked = context.connect_async_with(([127, 0, 0, 1], 0), config.client_between(name, name, epoch));
        if let Err(error @ crate::Error::InvalidSetting { .. }) = checked {
            return Err(error.into());
        }
        let inner =
            Mutex::new(Inner { state: State::new(epoch), clients: BTreeMap::new(), waiters: Waiters::default() });
        let (name, context, updating) = (name.into(), context.clone(), ReentrantMutex::new(()));
        let driver = Arc::new(Self { name, server, config, context, updating, inner });

        let hook = ServerHook(Arc::downgrade(&driver));
        driver.server.also_on_event(move |event| hook.call(event));
        // Listed under the lock, so that the hook cannot hear of a session's end before the state has the session.
        driver.change(|state| {
            for PeerStats { peer, connected, .. } in driver.server.stats().peers {
                state.adopt(&Remote { peer, connection: None }, connected);
            }
        });
        driver.update(epoch, peers)?;
        Ok(driver)
    }

    pub fn update(self: &Arc<Self>, epoch: u64, peers: BTreeMap<String, Address>) -> Result<(), Error> {
        let _updating = self.updating.lock();
        if self.look(|state| state.check_open().map(|()| state.epoch()))? != epoch {
            self.change(State::expect_new_epoch);
            // First, so that a peer which sees one of the new clients finds the server ready for its own.
            self.server.set_epoch(epoch);
            let local = self.inner.lock().clients.remove(&self.name);
            local.iter().for_each(abort);
        }
        self.try_change(|inner| {
            inner.state.check_open()?;
            if inner.state.epoch() == epoch {
                peers.keys().for_each(|name| inner.catch_up(name));
            }
            inner.state.update(epoch, peers);
            Ok(())
        })
    }

    /// Applies a caller's `change` to one peer.
    pub fn change_peer(self: &Arc<Self>, name: &str, change: fn(&mut Member<Remote>)) -> Result<(), Error> {
        self.try_change(|inner| {
            inner.state.check_open()?;
            let unknown = if name == self.name { Error::OwnName } else { Error::UnknownName };
            inner.state.member(name).ok_or_else(|| unknown(name.into()))?;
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
        let (mut aborted, mut evicted) = (Vec::new(), Vec::new());
        let mut inner = self.inner.lock();
        let mut outcome = change(&mut inner);
        while let Some(command) = inner.state.next_command() {
            match command {
                // Under the lock, so that the client is listed before its first event is heard.
                Command::Dial { name, address, id } => match self.dial(&name, address, id, inner.state.epoch()) {
                    Ok(client) => aborted.extend(inner.clients.insert(name, client)),
                    Err(cause) => {
                        aborted.extend(inner.clients.get(&name).cloned());
                        let lost = LinkChange::Lost(LostReason::Unreachable(cause.to_string().into()));
                        inner.state.on_outbound(&name, id, &lost);
                        outcome = outcome.and(Err(cause.into()));
                    }
                },
                Command::Abort(name) => aborted.extend(inner.clients.get(&name).cloned()),
                Command::Remove(name) => aborted.extend(inner.clients.remove(&name)),
                Command::Evict(session) => evicted.push(session),
            }
        }
        let wakers = inner.waiters.take_all();
        // All that follows can run the engine's wakers, which may call the mesh.
        drop(inner);
        aborted.iter().for_each(abort);
        evicted.iter().for_each(|session| _ = self.server.evict_session(&session.peer));
        wakers.for_each(Waker::wake);
        outcome
    }

    fn dial(self: &Arc<Self>, to: &str, at: Address, id: ClientId, epoch: u64) -> Result<AsyncClient, crate::Error> {
        let (driver, name) = (Arc::downgrade(self), to.to_owned());
        let hook = move |event: &LinkEvent| {
            if let Some(driver) = driver.upgrade() {
                driver.change(|state| state.on_outbound(&name, id, event.change()));
            }
        };
        let config = self.config.client_between(&self.name, to, epoch).map_link(|link| link.also_on_event(hook));
        self.context.connect_async_with(at, config)
    }

    pub fn look<T>(&self, look: impl FnOnce(&mut State<Remote>) -> T) -> T {
        look(&mut self.inner.lock().state)
    }

    pub fn client(&self, name: &str) -> Option<AsyncClient> {
        if name == self.name { self.local_client() } else { self.inner.lock().clients.get(name).cloned() }
    }

    /// It is made on first use, since it takes one of the server's sessions.
    fn local_client(&self) -> Option<AsyncClient> {
        let (name, clients) = (&self.name, &mut self.inner.lock().clients);
        if let Some(client) = clients.get(name) {
            return Some(client.clone());
        }
        let client = self.server.local_client_with(self.config.client_between(name, name, self.server.epoch())).ok()?;
        Some(clients.entry(name.clone()).or_insert(client).clone())
    }

    pub fn clients(&self) -> BTreeMap<String, AsyncClient> {
        self.inner.lock().clients.clone()
    }

    /// Adds to each peer that is being dialled what its client knows.
    pub fn explain(&self, mut missing: Vec<Missing>) -> Vec<Missing> {
        for Missing { name, why, .. } in &mut missing {
            if let Why::Dialling(failure) = why {
                *failure = self.client(name).and_then(|client| client.stats().last_failure);
            }
        }
        missing
    }

    /// Makes `attempt`, and if it finds nothing has `waker` woken at the next change.
    pub fn poll<T>(&self, key: Key, waker: &Waker, attempt: impl FnOnce(&mut State<Remote>) -> Option<T>) -> Poll<T> {
        let (waker, mut inner) = (waker.clone(), self.inner.lock());
        let found = attempt(&mut inner.state);
        let _replaced = found.is_none().then(|| inner.waiters.insert(key, waker));
        drop(inner);
        found.map_or(Poll::Pending, Poll::Ready)
    }

    /// Repeats `attempt` at each change until it finds something.
    pub async fn until<T>(&self, mut attempt: impl FnMut(&mut State<Remote>) -> Option<T>) -> T {
        /// A future that is dropped leaves no waker behind.
        struct Waiter<'a>(&'a Driver, Key);

        impl Drop for Waiter<'_> {
            fn drop(&mut self) {
                let _dropped_outside_the_lock = self.0.inner.lock().waiters.remove(self.1);
            }
        }

        let waiter = Waiter(self, self.inner.lock().waiters.new_key());
        std::future::poll_fn(|context| self.poll(waiter.1, context.waker(), &mut attempt)).await
    }
}

/// A client that is lost already is left alone, so that it goes on reporting what it has lost.
fn abort(client: &AsyncClient) {
    if client.lost_reason().is_none() {
        client.abort();
    }
}

/// A worker that panics drops its mesh too, and that must not look like an orderly exit.
impl Drop for Driver {
    fn drop(&mut self) {
        self.inner.get_mut().clients.values().filter(|client| !client.is_closed()).for_each(AsyncClient::abort);
        _ = self.server.close(Duration::ZERO);
    }
}
