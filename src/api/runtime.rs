//! What a context's handles keep alive.

use super::blocking::{Deadline, GaveUp, block, block_on};
use crate::address::Address;
use crate::clock::Clock;
use crate::config::{ClientConfig, ContextConfig, ServerConfig};
use crate::endpoint::{LocalLink, Wakers};
use crate::error::{Error, FlushError};
use crate::io::{EventLoop, Owner, Resolver, Spawner};
use crate::pool::BufferPool;
use crate::prune::push_pruning;
use crate::shared::{Inbox, Outbox};
use crate::wake::Wait;
use parking_lot::Mutex;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::task::Poll;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};
use std::{io, thread};

/// How long dropping a context's last handle waits for a backlog that does not move, and how often it looks.
const LINGER: Duration = Duration::from_secs(2);
const LOOK: Duration = Duration::from_millis(100);

pub(crate) struct Runtime {
    pub(super) spawner: Arc<Spawner>,
    pub(crate) pool: BufferPool,
    pub(crate) clock: Clock,
    pub(super) busy_poll: Duration,
    pub(super) is_manual: bool,
    pub(super) simulator: Option<Box<dyn Simulator>>,
    registry: Mutex<Registry>,
}

/// What a shutdown has to close and join.
#[derive(Default)]
pub(crate) struct Registry {
    pub clients: Vec<Arc<Outbox>>,
    /// What clients lost that were dropped without a `close`, and are no longer listed.
    pub unreported: Option<FlushError>,
    pub servers: Vec<Weak<Inbox>>,
    pub threads: Vec<JoinHandle<()>>,
    /// `None` after a shutdown, since the user's resolver may hold the context.
    pub resolver: Option<Resolver>,
}

/// Each list is pruned only when it would grow, and then has room for as many again, which keeps the cost per member constant.
impl Registry {
    pub fn add_client(&mut self, outbox: &Arc<Outbox>) {
        if self.clients.len() == self.clients.capacity() {
            for gone in self.clients.extract_if(.., |outbox| Arc::strong_count(outbox) == 1) {
                let loss = gone.look(|sender| (!sender.is_concluded()).then(|| sender.conclude_flush(Ok(())).err()));
                loss.flatten().into_iter().for_each(|loss| loss.add_to(&mut self.unreported));
            }
            self.clients.reserve(self.clients.len());
        }
        self.clients.push(outbox.clone());
    }

    pub fn add_server(&mut self, inbox: &Arc<Inbox>) {
        push_pruning(&mut self.servers, Arc::downgrade(inbox), |other| other.strong_count() > 0);
    }
}

impl Runtime {
    /// Starts the I/O threads.
    pub(super) fn start(config: ContextConfig) -> io::Result<Self> {
        let owners = (0..config.io_threads).map(|_| Owner::new(false)).collect::<io::Result<Vec<_>>>()?;
        let mut runtime = Self::new(config, &owners, Clock::default());
        for (index, owner) in owners.into_iter().enumerate() {
            let thread = thread::Builder::new().name(format!("taskwire-io-{index}")).spawn(|| owner.run())?;
            runtime.registry.get_mut().threads.push(thread);
        }
        Ok(runtime)
    }

    /// Makes one loop, for this thread to turn.
    pub(super) fn manual(config: ContextConfig) -> io::Result<(Self, Owner)> {
        let owner = Owner::manual()?;
        let mut runtime = Self::new(config, std::slice::from_ref(&owner), Clock::default());
        runtime.is_manual = true;
        Ok((runtime, owner))
    }

    /// The caller sees to it that the loops are turned. A simulation has none.
    pub(crate) fn new(config: ContextConfig, owners: &[Owner], clock: Clock) -> Self {
        Self {
            spawner: Arc::new(Spawner::new(owners.iter().map(|owner| owner.event_loop().clone()).collect())),
            pool: BufferPool::default(),
            clock,
            busy_poll: config.busy_poll,
            is_manual: false,
            simulator: None,
            registry: Mutex::new(Registry { resolver: Some(Resolver::new(config.resolver)), ..Registry::default() }),
        }
    }

    /// Repeats `attempt` on this thread until it is ready or the deadline passes.
    #[inline]
    pub(super) fn wait<T, E: From<GaveUp>>(
        &self,
        deadline: Deadline,
        mut attempt: impl FnMut(Wait<'_>) -> Poll<Result<T, E>>,
    ) -> Result<T, E> {
        match attempt(deadline.first_wait()) {
            Poll::Ready(outcome) => outcome,
            Poll::Pending if deadline != Deadline::Now && self.is_driven_by_this_thread() => {
                Err(GaveUp::WouldDeadlock.into())
            }
            Poll::Pending => block(deadline, self.loop_to_borrow(), self.busy_poll, &mut attempt),
        }
    }

    pub(super) fn block_on<F: Future>(&self, deadline: Deadline, future: F) -> Result<F::Output, Error> {
        block_on(future, |attempt| self.wait(deadline, attempt))
    }

    pub(super) fn is_driven_by_this_thread(&self) -> bool {
        self.spawner.loops().iter().any(|event_loop| event_loop.is_turned_by_this_thread())
            || self.simulator.as_ref().is_some_and(|simulator| simulator.is_driven_by_this_thread())
    }

    pub(super) fn reserve_local(&self) -> LocalPlace {
        if let Some(simulator) = &self.simulator {
            return simulator.reserve_local();
        }
        let place = self.spawner.reserve();
        (place.wakers(), Box::new(|link| place.spawn(link)))
    }

    /// The loop that a waiting thread may turn. With several, it could not know which one has its message.
    /// On Windows, a thread that has once polled counts against the completion port while it runs, and can starve it.
    pub(super) fn loop_to_borrow(&self) -> Option<&Arc<EventLoop>> {
        match self.spawner.loops() {
            [only] if !self.is_manual && !cfg!(windows) => Some(only),
            _ => None,
        }
    }

    /// It fails once the context has shut down.
    pub(super) fn resolver(&self) -> Result<Resolver, Error> {
        self.registry.lock().resolver.clone().ok_or(Error::Closed)
    }

    /// Adds to the registry, unless the context has shut down.
    pub(crate) fn register(&self, add: impl FnOnce(&mut Registry)) -> Result<(), Error> {
        let mut registry = self.registry.lock();
        if registry.resolver.is_none() || self.spawner.is_stopped() {
            return Err(Error::Closed);
        }
        add(&mut registry);
        Ok(())
    }

    pub(super) fn registry<T>(&self, access: impl FnOnce(&mut Registry) -> T) -> T {
        access(&mut self.registry.lock())
    }
}

/// The process may be about to end, so this waits for as long as what is queued keeps leaving. It cannot wait for a
/// consumer that stands still, which may be this very thread. The loops go on with the rest while the process lives.
impl Drop for Runtime {
    fn drop(&mut self) {
        let mut clients = std::mem::take(&mut self.registry.get_mut().clients);
        clients.retain(|outbox| self.simulator.is_none() && outbox.look(|sender| sender.has_unconfirmed()));
        let (mut acknowledged, mut moved) = (Vec::new(), Instant::now());
        while !clients.is_empty() && moved.elapsed() < LINGER {
            let deadline = Deadline::after(LOOK);
            clients.retain(|outbox| matches!(self.wait(deadline, outbox.begin_close()), Err(Error::TimedOut)));
            let latest =
                Vec::from_iter(clients.iter().map(|outbox| outbox.look(|sender| sender.health().acknowledgements)));
            if latest != acknowledged {
                (acknowledged, moved) = (latest, Instant::now());
            }
        }
        for server in clients.iter().map(|outbox| outbox.server()) {
            tracing::warn!(%server, "a context was dropped with messages queued, which are lost if the process ends");
        }
        self.spawner.stop_when_idle();
    }
}

/// The wakers of a local link that is yet to be made, and what starts it.
pub(crate) type LocalPlace = (Wakers, Box<dyn FnOnce(LocalLink)>);

/// Where a simulated network takes the place of a context's sockets and event loops. The callers have checked
/// the settings and the form of the address.
pub(crate) trait Simulator: Send + Sync {
    fn bind(
        &self,
        runtime: &Runtime,
        address: &Address,
        config: &ServerConfig,
    ) -> Result<(Arc<Inbox>, SocketAddr), Error>;

    fn dial(&self, runtime: &Runtime, address: &Address, config: ClientConfig) -> Result<Arc<Outbox>, Error>;

    fn reserve_local(&self) -> LocalPlace;

    fn is_driven_by_this_thread(&self) -> bool;
}
