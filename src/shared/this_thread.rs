//! What a thread has sent lately, which decides whether it writes its next message itself.

use crate::sync::thread_local;
use std::cell::RefCell;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

/// A thread that sends more often than this is busy sending, and would spend most of its time in system calls.
const PAUSE: Duration = Duration::from_micros(10);
/// A thread with many streams would do nothing but write a little of each, so it writes at most this often.
const BETWEEN_WRITES: Duration = Duration::from_micros(200);
/// What a thread leaves on more connections than this is written by their event loops.
const MOST_REMEMBERED: usize = 16;

/// A client that can be told to write what has gathered.
pub(super) trait Gathering {
    fn push_out(self: Arc<Self>);
}

#[derive(Default)]
struct Sends {
    /// `None` if the thread has slept since.
    last: Option<Instant>,
    last_write: Option<Instant>,
    unwritten: Vec<Weak<dyn Gathering>>,
}

thread_local! {
    static SENDS: RefCell<Sends> = RefCell::default();
}

/// What a thread was doing before a send.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Before {
    /// Waiting in one of this crate's calls, so the message is probably an answer.
    Sleeping,
    SomethingElse,
    Sending,
}

/// A handle can be dropped by another thread-local's destructor, when this one is already gone.
fn with<T>(access: impl FnOnce(&mut Sends) -> T) -> Option<T> {
    SENDS.try_with(|sends| access(&mut sends.borrow_mut())).ok()
}

pub(super) fn note_send(now: Instant) -> Before {
    match with(|sends| sends.last.replace(now)) {
        Some(None) => Before::Sleeping,
        Some(Some(last)) if now >= last + PAUSE => Before::SomethingElse,
        _ => Before::Sending,
    }
}

pub(super) fn note_write(ended: Instant) {
    with(|sends| (sends.last, sends.last_write) = (Some(ended), Some(ended)));
}

pub(super) fn has_time_to_write(now: Instant) -> bool {
    with(|sends| sends.last_write).flatten().is_none_or(|last| now >= last + BETWEEN_WRITES)
}

/// The thread has left data that it may be about to wait for the answer to.
pub(super) fn note_unwritten<T: Gathering + 'static>(client: &Arc<T>) {
    with(|Sends { unwritten, .. }| {
        if !unwritten.iter().any(|known| std::ptr::addr_eq(known.as_ptr(), Arc::as_ptr(client))) {
            if unwritten.len() == MOST_REMEMBERED {
                unwritten.remove(0);
            }
            unwritten.push(Arc::<T>::downgrade(client));
        }
    });
}

/// Writes what this thread has left to gather, since it will add nothing more for now.
pub(crate) fn before_sleeping() {
    while let Some(client) = with(|sends| sends.unwritten.pop()).flatten() {
        client.upgrade().into_iter().for_each(Gathering::push_out);
    }
    with(|sends| sends.last = None);
}

/// Starts afresh, so that one simulation does not affect the next on the same thread.
#[cfg(feature = "testing")]
pub(crate) fn forget_sends() {
    with(std::mem::take);
}
