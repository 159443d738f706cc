//! How a call blocks its thread.

use crate::error::{Error, RecvError};
use crate::io;
use crate::io::EventLoop;
use crate::shared::before_sleeping;
use crate::wake::{Wait, Waiter};
use parking_lot::Mutex;
use std::cell::Cell;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::task;
use std::task::{Poll, Wake, Waker};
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

pub(super) type Attempt<'a, T, E> = &'a mut dyn FnMut(Wait<'_>) -> Poll<Result<T, E>>;

thread_local! {
    static KEEPS_CONSUMERS_WAITING: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread is in a `block_on` that runs no aligner, so that its aligners wait while the future does.
pub(super) fn keeps_consumers_waiting() -> bool {
    KEEPS_CONSUMERS_WAITING.get()
}

pub(crate) fn note_async_consumer() {
    KEEPS_CONSUMERS_WAITING.set(false);
}

/// Puts back what [`keeps_consumers_waiting`] said before, also if the future panics.
struct Outer(bool);

impl Drop for Outer {
    fn drop(&mut self) {
        KEEPS_CONSUMERS_WAITING.set(self.0);
    }
}

/// Polls `future` on this thread each time that it is woken, for as long as `wait` repeats its attempt.
pub(super) fn block_on<F: Future>(
    future: F,
    wait: impl FnOnce(Attempt<'_, F::Output, Error>) -> Result<F::Output, Error>,
) -> Result<F::Output, Error> {
    thread_local! {
        /// Empty during a call, so that a nested one cannot use up the outer one's wake-up.
        static SPARE: Cell<Option<(Arc<Relay>, Waker)>> = const { Cell::new(None) };
    }
    let (relay, waker) = SPARE.try_with(Cell::take).ok().flatten().unwrap_or_else(|| {
        let relay = Arc::<Relay>::default();
        (relay.clone(), relay.into())
    });
    let (mut future, _outer) = (pin!(future), Outer(KEEPS_CONSUMERS_WAITING.replace(true)));
    let outcome = wait(&mut |wait| {
        if let Wait::With(waiter) = wait {
            *relay.waiter.lock() = Arc::downgrade(waiter);
        }
        let is_due = relay.is_woken.swap(false, Ordering::AcqRel) || !matches!(wait, Wait::With(_));
        if is_due { future.as_mut().poll(&mut task::Context::from_waker(&waker)).map(Ok) } else { Poll::Pending }
    });
    _ = SPARE.try_with(|spare| spare.set(Some((relay, waker))));
    outcome
}

/// A thread's waker, which passes a wake-up on to the call that the thread is blocked in.
///
/// It outlasts the call. With a new waker for each, a quiet source that is polled in a loop would collect them all.
#[derive(Default)]
struct Relay {
    is_woken: AtomicBool,
    waiter: Mutex<Weak<Waiter>>,
}

impl Wake for Relay {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.is_woken.swap(true, Ordering::AcqRel) {
            let waiter = self.waiter.lock().upgrade();
            waiter.inspect(|waiter| waiter.wake());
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
