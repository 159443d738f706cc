//! Waiting without a runtime.

use parking_lot::{Condvar, Mutex};
use std::collections::BTreeMap;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

/// Names a waiter, so that it has one waker at most and can take that back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key(u64);

impl Key {
    /// Shared by all polled calls, which have no future to keep a key in.
    pub const POLLED: Self = Self(0);
}

/// Those who wait for the mesh's next change. Wakers are handed out to be woken or dropped with no lock held.
#[derive(Default)]
pub(super) struct Waiters {
    wakers: BTreeMap<Key, Waker>,
    last: Key,
}

impl Waiters {
    pub fn new_key(&mut self) -> Key {
        self.last.0 += 1;
        self.last
    }

    pub fn insert(&mut self, key: Key, waker: Waker) -> Option<Waker> {
        self.wakers.insert(key, waker)
    }

    pub fn remove(&mut self, key: Key) -> Option<Waker> {
        self.wakers.remove(&key)
    }

    pub fn take_all(&mut self) -> impl Iterator<Item = Waker> + use<> {
        std::mem::take(&mut self.wakers).into_values()
    }
}

/// Runs `futures` side by side.
pub(super) async fn join_all(futures: impl IntoIterator<Item = impl Future<Output = ()>>) {
    let mut pending: Vec<Pin<Box<_>>> = futures.into_iter().map(Box::pin).collect();
    std::future::poll_fn(|context| {
        pending.retain_mut(|future| future.as_mut().poll(context).is_pending());
        if pending.is_empty() { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
}

pub(super) enum GaveUp {
    TimedOut,
    WouldDeadlock,
}

/// Not `thread::park`, whose token belongs to the caller: an engine may be about to park on it.
#[derive(Default)]
struct Alarm {
    has_rung: Mutex<bool>,
    rung: Condvar,
}

impl Alarm {
    fn wait(&self, deadline: Option<Instant>) {
        let mut has_rung = self.has_rung.lock();
        match deadline {
            Some(deadline) => _ = self.rung.wait_while_until(&mut has_rung, |has_rung| !*has_rung, deadline),
            None => self.rung.wait_while(&mut has_rung, |has_rung| !*has_rung),
        }
        *has_rung = false;
    }
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        *self.has_rung.lock() = true;
        self.rung.notify_one();
    }
}

/// Runs `future` on this thread for at most `timeout`.
pub(super) fn block_on<T>(future: impl Future<Output = T>, timeout: Duration, may_wait: bool) -> Result<T, GaveUp> {
    let (deadline, alarm) = (Instant::now().checked_add(timeout), Arc::new(Alarm::default()));
    let (mut future, waker) = (pin!(future), Waker::from(alarm.clone()));
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return Ok(output);
        }
        if !may_wait {
            return Err(GaveUp::WouldDeadlock);
        }
        alarm.wait(deadline);
        // As in the core there is no last attempt, which would hide a lost wake-up.
        if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            return Err(GaveUp::TimedOut);
        }
    }
}
