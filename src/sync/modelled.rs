//! Loom's primitives behind the interfaces of the real ones.
//!
//! No timeout ever passes here, so a lost wake-up that a timer would have hidden shows as a deadlock.

use std::cell::RefCell;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, mem};

pub(crate) use loom::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering, fence};
pub(crate) use loom::{hint::spin_loop, thread::yield_now, thread_local};

/// Runs `scenario` under every schedule with up to `preemptions` forced switches. `LOOM_MAX_PREEMPTIONS` overrides it.
pub(crate) fn explore(preemptions: usize, scenario: impl Fn() + Copy + Send + Sync + 'static) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(preemptions);
    model.max_branches = 20_000;
    model.check(move || spawn(scenario).join().unwrap());
}

/// A modelled thread. Loom's default stack is too small for unoptimised code.
pub(crate) fn spawn<T: Send + 'static>(run: impl FnOnce() -> T + Send + 'static) -> loom::thread::JoinHandle<T> {
    loom::thread::Builder::new().stack_size(1 << 16).spawn(run).unwrap()
}

#[derive(Default)]
pub(crate) struct Mutex<T>(loom::sync::Mutex<T>);

/// Empty only during a wait.
pub(crate) struct MutexGuard<'a, T>(Option<loom::sync::MutexGuard<'a, T>>);

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self(loom::sync::Mutex::new(value))
    }

    #[track_caller]
    pub fn lock(&self) -> MutexGuard<'_, T> {
        MutexGuard(Some(self.0.lock().unwrap()))
    }

    #[track_caller]
    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        self.0.try_lock().ok().map(|guard| MutexGuard(Some(guard)))
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().unwrap()
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        self.0.as_mut().unwrap()
    }
}

#[derive(Default)]
pub(crate) struct Condvar(loom::sync::Condvar);

pub(crate) struct InTime;

impl InTime {
    pub fn timed_out(&self) -> bool {
        false
    }
}

impl Condvar {
    pub fn wait<T>(&self, guard: &mut MutexGuard<'_, T>) {
        guard.0 = guard.0.take().map(|guard| self.0.wait(guard).unwrap());
    }

    pub fn wait_until<T>(&self, guard: &mut MutexGuard<'_, T>, _: Instant) -> InTime {
        self.wait(guard);
        InTime
    }

    pub fn notify_one(&self) {
        self.0.notify_one();
    }
}

/// Stays set until a wait takes it, as an event descriptor does.
#[derive(Default)]
pub(crate) struct Signal(Mutex<bool>, Condvar);

impl Signal {
    pub fn set(&self) {
        *self.0.lock() = true;
        self.1.notify_one();
    }

    /// Clears it, and says whether it was set.
    pub fn take(&self) -> bool {
        mem::take(&mut self.0.lock())
    }

    pub fn wait(&self) {
        let mut is_set = self.0.lock();
        while !mem::take(&mut *is_set) {
            self.1.wait(&mut is_set);
        }
    }
}

std::thread_local! {
    /// A registry cannot lead a waker to its poller's signal, so the waker joins the poller that was made last.
    static LATEST_SIGNAL: RefCell<Option<Arc<Signal>>> = const { RefCell::new(None) };
}

/// A poller that only its waker can wake.
pub(crate) struct Poller(mio::Poll, Arc<Signal>);

impl Poller {
    pub fn new() -> io::Result<Self> {
        let signal = Arc::<Signal>::default();
        LATEST_SIGNAL.set(Some(signal.clone()));
        Ok(Self(mio::Poll::new()?, signal))
    }

    pub fn registry(&self) -> &mio::Registry {
        self.0.registry()
    }

    pub fn poll(&mut self, _: &mut mio::Events, timeout: Option<Duration>) -> io::Result<()> {
        if timeout == Some(Duration::ZERO) {
            _ = self.1.take()
        } else {
            self.1.wait()
        }
        Ok(())
    }
}

pub(crate) struct PollerWaker(Arc<Signal>);

impl PollerWaker {
    pub fn new(_: &mio::Registry, _: mio::Token) -> io::Result<Self> {
        Ok(Self(LATEST_SIGNAL.take().unwrap()))
    }

    pub fn wake(&self) -> io::Result<()> {
        self.0.set();
        Ok(())
    }
}
