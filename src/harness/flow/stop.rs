//! How a worker ends, and how its threads wait so that the end reaches them.

use crate::harness::model::error::{RunError, Stopped};
use parking_lot::{Condvar, Mutex};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::task::{Poll, Wake, Waker};
use std::time::Instant;

#[derive(Clone, Debug)]
pub enum Ending {
    Drained,
    Stopped,
    Failed(RunError),
}

/// Stops the tasks: for good when the worker ends, or for a rollback.
#[derive(Default)]
pub struct StopSignal {
    is_set: AtomicBool,
    state: Mutex<State>,
    condvar: Condvar,
}

#[derive(Default)]
struct State {
    ending: Option<Ending>,
    parkers: Vec<Weak<Parker>>,
}

impl State {
    fn wake_all(&self) {
        self.parkers.iter().filter_map(Weak::upgrade).for_each(|parker| parker.unpark());
    }
}

impl StopSignal {
    /// Whether the tasks have to stop.
    #[inline]
    pub fn is_set(&self) -> bool {
        self.is_set.load(Ordering::Acquire)
    }

    #[inline]
    pub fn check(&self) -> Result<(), Stopped> {
        if self.is_set() { Err(Stopped) } else { Ok(()) }
    }

    pub fn ending(&self) -> Option<Ending> {
        self.state.lock().ending.clone()
    }

    pub fn has_ended(&self) -> bool {
        self.state.lock().ending.is_some()
    }

    /// Stops the tasks, but not the worker.
    pub fn halt(&self) {
        let state = self.state.lock();
        self.is_set.store(true, Ordering::Release);
        state.wake_all();
    }

    /// Undoes [`halt`](Self::halt), unless the worker has ended since.
    pub fn resume(&self) {
        let mut state = self.state.lock();
        self.is_set.store(state.ending.is_some(), Ordering::Release);
        state.parkers.retain(|parker| parker.strong_count() > 0);
    }

    /// Ends the worker. Does nothing if it has ended already: what goes wrong after that is most likely a consequence.
    pub fn set(&self, ending: Ending) {
        self.set_unless(ending, |_| true);
    }

    /// For a failure that is news even while the worker stops. Only an earlier failure takes precedence.
    pub fn overrule(&self, error: RunError) {
        self.set_unless(Ending::Failed(error), |earlier| matches!(earlier, Ending::Failed(_)));
    }

    fn set_unless(&self, ending: Ending, stands: impl FnOnce(&Ending) -> bool) {
        let mut state = self.state.lock();
        if !state.ending.as_ref().is_some_and(stands) {
            state.ending = Some(ending);
            self.is_set.store(true, Ordering::Release);
            state.wake_all();
            self.condvar.notify_all();
        }
    }

    pub fn wait_until_ended(&self, deadline: Instant) {
        self.condvar.wait_while_until(&mut self.state.lock(), |state| state.ending.is_none(), deadline);
    }

    /// A waiter for one thread.
    pub fn waiter(self: &Arc<Self>) -> Waiter {
        let parker = Arc::<Parker>::default();
        self.state.lock().parkers.push(Arc::downgrade(&parker));
        Waiter { waker: parker.clone().into(), parker, stop: self.clone() }
    }
}

#[derive(Default)]
struct Parker {
    is_woken: Mutex<bool>,
    condvar: Condvar,
}

impl Parker {
    fn unpark(&self) {
        *self.is_woken.lock() = true;
        self.condvar.notify_one();
    }
}

impl Wake for Parker {
    fn wake(self: Arc<Self>) {
        self.unpark();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.unpark();
    }
}

/// Lets one thread wait for any number of things at once: each is given its waker. The stop signal wakes it too.
#[derive(Clone)]
pub struct Waiter {
    parker: Arc<Parker>,
    waker: Waker,
    stop: Arc<StopSignal>,
}

impl Waiter {
    pub fn waker(&self) -> &Waker {
        &self.waker
    }

    /// Returns once it has been woken since the last pause, or at the deadline. Whoever else waits on this thread may
    /// use up a wake-up, so look at every condition afresh before each pause.
    pub fn pause(&self, deadline: Option<Instant>) {
        let mut is_woken = self.parker.is_woken.lock();
        match deadline {
            Some(deadline) => _ = self.parker.condvar.wait_while_until(&mut is_woken, |is_woken| !*is_woken, deadline),
            None => self.parker.condvar.wait_while(&mut is_woken, |is_woken| !*is_woken),
        }
        *is_woken = false;
    }

    /// Repeats `attempt` until it is ready or the worker stops.
    pub fn until<T>(&self, mut attempt: impl FnMut(&Waker) -> Poll<T>) -> Result<T, Stopped> {
        loop {
            self.stop.check()?;
            match attempt(&self.waker) {
                Poll::Ready(outcome) => return Ok(outcome),
                Poll::Pending => self.pause(None),
            }
        }
    }
}

/// Those who wait for one condition. It lives under that condition's lock.
#[derive(Default)]
pub struct Wakers(Vec<Waker>);

impl Wakers {
    /// Returns `Pending`, for the attempt to pass on.
    pub fn enlist<T>(&mut self, waker: &Waker) -> Poll<T> {
        if !self.0.iter().any(|known| known.will_wake(waker)) {
            self.0.push(waker.clone());
        }
        Poll::Pending
    }

    pub fn wake_all(&mut self) {
        self.0.drain(..).for_each(Waker::wake);
    }
}
