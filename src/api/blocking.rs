//! How a call blocks its thread.

use super::runtime::Runtime;
use crate::error::{Error, RecvError};
use crate::io::{self, EventLoop};
use crate::shared::before_sleeping;
use crate::wake::{Wait, Waiter};
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

/// How long a call may wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Deadline {
    /// Not at all: it is a `try_` call.
    Now,
    At(Instant),
    Never,
}

impl Deadline {
    pub fn after(timeout: Duration) -> Self {
        Instant::now().checked_add(timeout).map_or(Self::Never, Self::At)
    }

    /// What a call's first attempt is made with.
    pub fn first_wait(self) -> Wait<'static> {
        if self == Self::Now { Wait::Never } else { Wait::Later }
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

type Attempt<'a, T, E> = &'a mut dyn FnMut(Wait<'_>) -> Poll<Result<T, E>>;

impl Runtime {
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
}

/// Repeats `attempt` each time that it is woken, and turns `event_loop` in between if that can be had.
///
/// There is no last attempt at the deadline. It would find nothing unless a wake-up had been lost, and then hide that.
#[cold]
pub(super) fn block<T, E: From<GaveUp>>(
    deadline: Deadline,
    event_loop: Option<&Arc<EventLoop>>,
    busy_poll: Duration,
    attempt: Attempt<'_, T, E>,
) -> Result<T, E> {
    let deadline = match deadline {
        Deadline::Now => return Err(GaveUp::WouldWait.into()),
        Deadline::At(deadline) => Some(deadline),
        Deadline::Never => None,
    };
    let since = Instant::now();
    let spin_until = deadline.map_or(since + busy_poll, |deadline| deadline.min(since + busy_poll));
    let waiter = Arc::new(event_loop.map_or_else(Waiter::default, |event_loop| event_loop.waiter()));
    loop {
        if let Poll::Ready(outcome) = attempt(Wait::With(&waiter)) {
            return outcome;
        }
        // Checked here too, since a busy condition could wake it for ever.
        if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            return Err(GaveUp::TimedOut.into());
        }
        before_sleeping();
        match event_loop.filter(|_| !waiter.is_woken()) {
            Some(event_loop) => event_loop.wait(&waiter, since, spin_until, deadline),
            None => io::sleep(&waiter, spin_until, deadline),
        }
        if !waiter.take_wake_up() {
            return Err(GaveUp::TimedOut.into());
        }
    }
}
