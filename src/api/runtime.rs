//! What a context's handles keep alive, and how they wait on it.

use crate::config::ContextConfig;
use crate::endpoint::Host;
use crate::error::{Error, FlushError, RecvError};
use crate::io::{EventLoop, Resolver, Spawner};
use crate::pool::BufferPool;
use crate::queue::outbound::Outbox;
use crate::queue::{Waiter, block};
use parking_lot::Mutex;
use std::io;
use std::sync::{Arc, Weak};
use std::task::Poll;
use std::thread::{self, JoinHandle, ThreadId};
use std::time::{Duration, Instant};

pub(super) struct Runtime {
    pub spawner: Arc<Spawner>,
    pub resolver: Resolver,
    pub pool: BufferPool,
    roster: Mutex<Roster>,
}

/// What a shutdown has to close and join.
#[derive(Default)]
pub(super) struct Roster {
    pub clients: Vec<Arc<Outbox>>,
    /// What clients lost that were dropped without a `close`, and are no longer listed.
    pub unreported: Option<FlushError>,
    pub servers: Vec<Weak<Host>>,
    pub threads: Vec<JoinHandle<()>>,
    /// The threads that turn the loops, which must never wait for them.
    pub drivers: Vec<ThreadId>,
    pub is_shut_down: bool,
}

/// Each list is pruned only when it would grow, which keeps the cost per member constant.
impl Roster {
    pub fn add_client(&mut self, outbox: &Arc<Outbox>) {
        if self.clients.len() == self.clients.capacity() {
            for gone in self.clients.extract_if(.., |outbox| Arc::strong_count(outbox) == 1) {
                if let Some(loss) = (!gone.is_concluded()).then(|| gone.conclude_flush(Ok(())).err()).flatten() {
                    loss.add_to(&mut self.unreported);
                }
            }
        }
        self.clients.push(outbox.clone());
    }

    pub fn add_server(&mut self, host: &Arc<Host>) {
        if self.servers.len() == self.servers.capacity() {
            self.servers.retain(|host| host.strong_count() > 0);
        }
        self.servers.push(Arc::downgrade(host));
    }
}

/// How long a call may wait.
#[derive(Clone, Copy, Debug)]
pub(super) enum Patience {
    None,
    Until(Instant),
    Endless,
}

impl Patience {
    pub fn of(timeout: Duration) -> Self {
        Instant::now().checked_add(timeout).map_or(Self::Endless, Self::Until)
    }
}

/// Why a call stopped waiting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum GaveUp {
    WouldWait,
    TimedOut,
    WouldDeadlock,
}

impl From<GaveUp> for Error {
    fn from(why: GaveUp) -> Self {
        match why {
            GaveUp::WouldWait => Self::Full,
            GaveUp::TimedOut => Self::TimedOut,
            GaveUp::WouldDeadlock => Self::WouldDeadlock,
        }
    }
}

impl From<GaveUp> for RecvError {
    fn from(why: GaveUp) -> Self {
        match why {
            GaveUp::WouldWait => Self::Empty,
            GaveUp::TimedOut => Self::TimedOut,
            GaveUp::WouldDeadlock => Self::WouldDeadlock,
        }
    }
}

impl Runtime {
    /// Starts the I/O threads.
    pub fn start(config: ContextConfig) -> io::Result<Self> {
        let loops = (0..config.io_threads).map(|_| EventLoop::new()).collect::<io::Result<Vec<_>>>()?;
        let mut runtime = Self::new(config, &loops);
        let roster = runtime.roster.get_mut();
        for (index, event_loop) in loops.into_iter().enumerate() {
            let thread = thread::Builder::new().name(format!("taskwire-io-{index}")).spawn(|| event_loop.run())?;
            roster.drivers.push(thread.thread().id());
            roster.threads.push(thread);
        }
        Ok(runtime)
    }

    /// Makes one loop, for this thread to turn.
    pub fn manual(config: ContextConfig) -> io::Result<(Self, EventLoop)> {
        let event_loop = EventLoop::new()?;
        let mut runtime = Self::new(config, std::slice::from_ref(&event_loop));
        runtime.roster.get_mut().drivers.push(thread::current().id());
        Ok((runtime, event_loop))
    }

    fn new(config: ContextConfig, loops: &[EventLoop]) -> Self {
        Self {
            spawner: Arc::new(Spawner::new(loops)),
            resolver: Resolver::new(config.resolver),
            pool: BufferPool::default(),
            roster: Mutex::default(),
        }
    }

    pub fn is_driven_by_this_thread(&self) -> bool {
        self.roster.lock().drivers.contains(&thread::current().id())
    }

    /// Adds to the roster, unless the context has shut down.
    pub fn enrol(&self, add: impl FnOnce(&mut Roster)) -> Result<(), Error> {
        let mut roster = self.roster.lock();
        if roster.is_shut_down || self.spawner.is_stopped() {
            return Err(Error::Closed);
        }
        add(&mut roster);
        Ok(())
    }

    pub fn roster<T>(&self, access: impl FnOnce(&mut Roster) -> T) -> T {
        access(&mut self.roster.lock())
    }

    /// Repeats `attempt` on this thread until it is ready or `patience` runs out.
    #[inline]
    pub fn wait<T, E: From<GaveUp>>(
        &self,
        patience: Patience,
        mut attempt: impl FnMut(Waiter<'_>) -> Poll<Result<T, E>>,
    ) -> Result<T, E> {
        match attempt(if matches!(patience, Patience::None) { Waiter::Nobody } else { Waiter::Patient }) {
            Poll::Ready(outcome) => outcome,
            Poll::Pending => self.keep_waiting(patience, &mut attempt),
        }
    }

    #[cold]
    fn keep_waiting<T, E: From<GaveUp>>(
        &self,
        patience: Patience,
        attempt: &mut dyn FnMut(Waiter<'_>) -> Poll<Result<T, E>>,
    ) -> Result<T, E> {
        let (outcome, why) = match patience {
            Patience::None => (Poll::Pending, GaveUp::WouldWait),
            _ if self.is_driven_by_this_thread() => (attempt(Waiter::Nobody), GaveUp::WouldDeadlock),
            Patience::Until(deadline) => (block(Some(deadline), attempt), GaveUp::TimedOut),
            Patience::Endless => (block(None, attempt), GaveUp::TimedOut),
        };
        match outcome {
            Poll::Ready(outcome) => outcome,
            Poll::Pending => Err(why.into()),
        }
    }
}

/// The loops first finish what dropped clients had queued.
impl Drop for Runtime {
    fn drop(&mut self) {
        self.spawner.stop_when_idle();
    }
}
