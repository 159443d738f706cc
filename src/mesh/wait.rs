//! Waiting without a runtime.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::task::{Poll, Waker};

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
