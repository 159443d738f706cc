//! The one way to wait, for threads and futures alike.
//!
//! Each operation is written once, as an attempt that takes a [`Wait`]. If it cannot go on, it adds its [`Waiter`] to
//! a [`WaitList`] under the lock that guards its condition. Whoever changes the condition wakes the whole list, so a
//! waiter that gives up never has a wake-up to pass on. Only a queue's [`Consumers`] are woken one at a time.

use crate::id::IdMap;
use crate::log_limit::LogLimit;
use crate::sync::{AtomicU8, Condvar, Mutex, Ordering};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock, Weak};
use std::task::{Poll, Waker};
use std::time::Instant;

/// What an attempt does if it cannot go on.
#[derive(Clone, Copy)]
pub(crate) enum Wait<'a> {
    /// Nothing: the caller does not wait.
    Never,
    /// Nothing yet: the caller will try again with a waiter. Most attempts succeed without one.
    Later,
    /// Has this waiter woken when another attempt may go better.
    With(&'a Arc<Waiter>),
    /// The same for a thread that waits for one queue alone. Once woken it either tries again or
    /// [gives up](Consumers::give_up), so it can be woken in place of others.
    InLine(&'a Arc<Waiter>),
}

const AWAKE: u8 = 0;
/// On its condition variable, or as a task that has left its waker.
const ASLEEP: u8 = 1;
/// In an event loop's poll, which only `interrupt` ends.
const POLLING: u8 = 2;
const WOKEN: u8 = 3;

/// A thread or a task that waits. Lists hold it weakly, so dropping it drops its wakers at once, and takes no lock.
#[derive(Default)]
pub(crate) struct Waiter {
    /// Lets a waiter that is not asleep be woken without a lock.
    state: AtomicU8,
    wakers: Mutex<Wakers>,
    // Not `thread::park`, whose token belongs to the caller: an engine may be about to park on it.
    sleep: Condvar,
    interrupt: Option<Waker>,
}

#[derive(Default)]
struct Wakers {
    latest: Option<Waker>,
    /// By identity, for a handle that several tasks poll at once.
    others: IdMap<(usize, usize), Waker>,
}

impl Waiter {
    /// For a thread that may wait in an event loop, whose poll `interrupt` ends.
    pub fn polling_with(interrupt: Waker) -> Self {
        Self { interrupt: Some(interrupt), ..Self::default() }
    }

    /// Passes the next wake-up to `waker`, in place of the one that the last call gave.
    pub fn relay_to<'a>(self: &'a Arc<Self>, waker: &Waker) -> Wait<'a> {
        self.relay(waker.clone(), |wakers, waker| wakers.latest.replace(waker))
    }

    /// Passes the next wake-up to `waker` too.
    fn relay_also_to<'a>(self: &'a Arc<Self>, waker: &Waker) -> Wait<'a> {
        let identity = (waker.data().addr(), std::ptr::from_ref(waker.vtable()).addr());
        self.relay(waker.clone(), |wakers, waker| wakers.others.insert(identity, waker))
    }

    fn relay<'a>(self: &'a Arc<Self>, waker: Waker, add: impl FnOnce(&mut Wakers, Waker) -> Option<Waker>) -> Wait<'a> {
        // A waker's destructor can drop a task and its handles, so it must not run under a lock.
        let _replaced = add(&mut self.wakers.lock(), waker);
        self.state.swap(ASLEEP, Ordering::AcqRel);
        Wait::With(self)
    }

    pub fn wake(&self) {
        match self.state.swap(WOKEN, Ordering::AcqRel) {
            ASLEEP => {
                // A thread holds the lock from its last look at `state` until it sleeps, so it cannot miss this.
                let Wakers { latest, others } = std::mem::take(&mut *self.wakers.lock());
                self.sleep.notify_one();
                latest.into_iter().chain(others.into_values()).for_each(|waker| contain_panic(|| waker.wake()));
            }
            POLLING => self.interrupt.iter().for_each(Waker::wake_by_ref),
            _ => {}
        }
    }

    pub fn is_woken(&self) -> bool {
        self.state.load(Ordering::Acquire) == WOKEN
    }

    /// Says whether it has been woken since the last call.
    pub fn take_wake_up(&self) -> bool {
        self.change(WOKEN, AWAKE)
    }

    /// Sleeps until it is woken or the deadline passes.
    pub fn sleep(&self, deadline: Option<Instant>) {
        let mut wakers = self.wakers.lock();
        self.change(AWAKE, ASLEEP);
        while !self.is_woken() {
            match deadline {
                None => self.sleep.wait(&mut wakers),
                Some(deadline) if self.sleep.wait_until(&mut wakers, deadline).timed_out() => break,
                Some(_) => {}
            }
        }
        self.change(ASLEEP, AWAKE);
    }

    /// Runs `poll`, which a wake-up meanwhile interrupts. It is told whether it may block.
    pub fn poll_with<T>(&self, poll: impl FnOnce(bool) -> T) -> T {
        let outcome = poll(self.change(AWAKE, POLLING));
        self.change(POLLING, AWAKE);
        outcome
    }

    fn change(&self, from: u8, to: u8) -> bool {
        self.state.compare_exchange(from, to, Ordering::AcqRel, Ordering::Acquire).is_ok()
    }
}

/// A handle's waiter for its `poll_` calls. The wakers go when the handle does, and a clone starts without any.
#[derive(Default)]
pub(crate) struct PollWaiter(OnceLock<Arc<Waiter>>);

impl Clone for PollWaiter {
    fn clone(&self) -> Self {
        Self::default()
    }
}

impl PollWaiter {
    /// Makes `attempt`, and if it is pending has every task woken that has polled since the last wake-up.
    pub fn poll<T>(&self, waker: &Waker, mut attempt: impl FnMut(Wait<'_>) -> Poll<T>) -> Poll<T> {
        let outcome = attempt(Wait::Later);
        if outcome.is_ready() { outcome } else { attempt(self.0.get_or_init(Arc::default).relay_also_to(waker)) }
    }

    /// Like [`poll`](Self::poll), where only the latest task is owed a wake-up, as by a future, a stream or a sink.
    pub fn poll_latest<T>(&self, waker: &Waker, mut attempt: impl FnMut(Wait<'_>) -> Poll<T>) -> Poll<T> {
        let outcome = attempt(Wait::Later);
        if outcome.is_ready() { outcome } else { attempt(self.0.get_or_init(Arc::default).relay_to(waker)) }
    }
}

/// Repeats `attempt` whenever the task is polled. It is as safe to cancel as a pending attempt is.
pub(crate) async fn until<T>(mut attempt: impl FnMut(Wait<'_>) -> Poll<T>) -> T {
    let waiter = PollWaiter::default();
    std::future::poll_fn(|context| waiter.poll_latest(context.waker(), &mut attempt)).await
}

const SHORT_LIST: usize = 7;

/// Those who wait for one condition, by address. It lives under that condition's lock.
#[derive(Default)]
pub(crate) struct WaitList(IdMap<usize, Weak<Waiter>>);

impl WaitList {
    /// Returns `Pending`, for the attempt to pass on.
    pub fn add<T>(&mut self, wait: Wait<'_>) -> Poll<T> {
        if let Wait::With(waiter) | Wait::InLine(waiter) = wait {
            // Pruning a large table only when it would grow keeps the cost constant, however many have given up.
            if self.0.len() == self.0.capacity() || self.0.capacity() <= SHORT_LIST {
                self.0.retain(|_, other| other.strong_count() > 0);
                self.0.reserve(self.0.len());
            }
            self.0.entry(Arc::as_ptr(waiter).addr()).or_insert_with(|| Arc::downgrade(waiter));
        }
        Poll::Pending
    }

    pub fn wake_all(&mut self, wakes: &mut Wakes) {
        if !self.0.is_empty() {
            self.0.drain().for_each(|(_, waiter)| wakes.push(Deferred::Waiter(waiter)));
            self.0.shrink_to(SHORT_LIST);
        }
    }
}

/// Those who wait for a queue. One item is work for one thread. A future or a selector may never come to take it, so
/// each of those is woken too.
#[derive(Default)]
pub(crate) struct Consumers {
    /// The latest is last. It goes first, since it is the most likely to have the event loop and a warm cache.
    threads: Vec<Arc<Waiter>>,
    others: WaitList,
}

impl Consumers {
    /// A thread [leaves](Self::remove) the line before each attempt.
    pub fn add<T>(&mut self, wait: Wait<'_>) -> Poll<T> {
        let Wait::InLine(waiter) = wait else { return self.others.add(wait) };
        self.threads.push(waiter.clone());
        Poll::Pending
    }

    pub fn has_threads(&self) -> bool {
        !self.threads.is_empty()
    }

    pub fn remove(&mut self, waiter: &Arc<Waiter>) {
        self.threads.retain(|other| !Arc::ptr_eq(other, waiter));
    }

    pub fn give_up(&mut self, waiter: &Arc<Waiter>, has_items: bool, wakes: &mut Wakes) {
        self.remove(waiter);
        if has_items {
            self.wake_one(wakes);
        }
    }

    pub fn wake_one(&mut self, wakes: &mut Wakes) {
        self.threads.pop().inspect(|waiter| wakes.push(Deferred::Waiter(Arc::downgrade(waiter))));
        self.others.wake_all(wakes);
    }

    pub fn wake_all(&mut self, wakes: &mut Wakes) {
        self.threads.drain(..).for_each(|waiter| wakes.push(Deferred::Waiter(Arc::downgrade(&waiter))));
        self.others.wake_all(wakes);
    }
}

enum Deferred {
    Waiter(Weak<Waiter>),
    Waker(Waker),
    Call(Box<dyn FnOnce() + Send>),
}

/// Wake-ups and calls that are owed, and run when this is dropped or fired.
///
/// Declare it before any lock guard. The woken then find the locks free, and user code never runs under one.
#[derive(Default)]
pub(crate) struct Wakes {
    /// There is seldom more than one, which then costs no allocation.
    first: Option<Deferred>,
    rest: Vec<Deferred>,
}

impl Wakes {
    pub fn wake(&mut self, waker: &Waker) {
        self.push(Deferred::Waker(waker.clone()));
    }

    pub fn call(&mut self, call: impl FnOnce() + Send + 'static) {
        self.push(Deferred::Call(Box::new(call)));
    }

    /// Takes back what is owed to `waker`, whose owner has just done the work itself.
    pub fn cancel(&mut self, waker: &Waker) {
        let is_it = |owed: &Deferred| matches!(owed, Deferred::Waker(other) if other.will_wake(waker));
        self.rest.retain(|owed| !is_it(owed));
        if self.first.take_if(|owed| is_it(owed)).is_some() && !self.rest.is_empty() {
            self.first = Some(self.rest.remove(0));
        }
    }

    pub fn append(&mut self, mut other: Self) {
        other.first.take().into_iter().chain(other.rest.drain(..)).for_each(|owed| self.push(owed));
    }

    fn push(&mut self, owed: Deferred) {
        if self.first.is_none() { self.first = Some(owed) } else { self.rest.push(owed) }
    }

    /// Runs what is owed.
    pub fn fire(&mut self) {
        let Some(first) = self.first.take() else { return };
        for owed in std::iter::once(first).chain(self.rest.drain(..)) {
            contain_panic(|| match owed {
                Deferred::Waiter(waiter) => waiter.upgrade().into_iter().for_each(|waiter| waiter.wake()),
                Deferred::Waker(waker) => waker.wake(),
                Deferred::Call(call) => call(),
            });
        }
    }
}

impl Drop for Wakes {
    #[inline]
    fn drop(&mut self) {
        if self.first.is_some() {
            self.fire();
        }
    }
}

/// Runs the user's code, whose panic must not take the thread's other work with it.
pub(crate) fn contain_panic(call: impl FnOnce()) {
    static LIMIT: LogLimit = LogLimit::new();
    if catch_unwind(AssertUnwindSafe(call)).is_err()
        && let Some(suppressed) = LIMIT.admit()
    {
        tracing::error!(suppressed, "a waker or an event hook panicked");
    }
}
