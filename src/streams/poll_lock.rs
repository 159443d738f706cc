//! A value that futures use in turns.
//!
//! A turn lasts for one poll. One that lasted across a wait would let a future that nobody polls stop all the others.

use crate::wake::{WaitList, Wakes, until};
use parking_lot::Mutex;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

pub(super) struct PollLock<T> {
    /// Only whoever has the turn locks it, so a waker that runs meanwhile cannot wait for it.
    value: Mutex<T>,
    line: Arc<Line>,
}

/// As a waker, it wakes all whose attempts were pending.
#[derive(Default)]
struct Line(Mutex<State>);

#[derive(Default)]
struct State {
    waiters: WaitList,
    is_taken: bool,
    /// Those who have found the turn taken. If its end woke the others too, they would keep each other busy.
    next: WaitList,
}

impl Wake for Line {
    fn wake(self: Arc<Self>) {
        let mut wakes = Wakes::default();
        self.0.lock().waiters.wake_all(&mut wakes);
    }
}

/// Dropping it ends the turn.
struct Turn<'a>(&'a Line);

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let mut wakes = Wakes::default();
        let mut state = self.0.0.lock();
        state.is_taken = false;
        state.next.wake_all(&mut wakes);
    }
}

impl<T> PollLock<T> {
    pub fn new(value: T) -> Self {
        Self { value: Mutex::new(value), line: Arc::default() }
    }

    /// Repeats `attempt` until it is ready. The waker that it is given has every caller try again.
    pub async fn until<R>(&self, mut attempt: impl FnMut(&mut T, &mut Context<'_>) -> Poll<R>) -> R {
        let waker = Waker::from(self.line.clone());
        until(|wait| {
            let mut state = self.line.0.lock();
            if std::mem::replace(&mut state.is_taken, true) {
                return state.next.add(wait);
            }
            _ = state.waiters.add::<()>(wait);
            drop(state);
            let _turn = Turn(&self.line);
            let mut value = self.value.lock();
            attempt(&mut value, &mut Context::from_waker(&waker))
        })
        .await
    }
}
