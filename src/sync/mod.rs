//! The locks, atomics and poller of the wake-up protocols, in one place so that a model checker can stand in for them.

#[cfg(all(test, loom))]
mod modelled;

#[cfg(all(test, loom))]
pub(crate) use modelled::*;
#[cfg(not(all(test, loom)))]
pub(crate) use {
    mio::{Poll as Poller, Waker as PollerWaker},
    parking_lot::{Condvar, Mutex, MutexGuard},
    std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering, fence},
    std::{hint::spin_loop, thread::yield_now, thread_local},
};
