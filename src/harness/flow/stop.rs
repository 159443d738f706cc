//! How a worker ends, and how its threads wait so that the end reaches them.

use crate::Context;
use crate::harness::model::error::{RunError, Stopped};
use parking_lot::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::task::{Poll, Wake, Waker};
use std::time::{Duration, Instant};

#[derive(Clone, Debug)]
pub enum Ending {
    Drained,
    Stopped,
    Failed(RunError),
}

/// Stops the tasks: for good when the worker ends, or for a rollback.
pub struct StopSignal {
    is_set: AtomicBool,
    state: Mutex<State>,
    /// Weak, since this outlives the sockets.
    context: Weak<Context>,
}

#[derive(Default)]
struct State {
    ending: Option<Ending>,
    alarms: Vec<Weak<Alarm>>,
}

impl State {
    fn wake_all(&self) {
        self.alarms.iter().filter_map(Weak::upgrade).for_each(Wake::wake);
    }
}

impl StopSignal {
    pub fn new(context: &Arc<Context>) -> Arc<Self> {
        Arc::new(Self { is_set: AtomicBool::new(false), state: Mutex::default(), context: Arc::downgrade(context) })
    }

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
        self.is_set.store(true, Ordering::Release);
        self.wake_all();
    }

    /// Has every thread look again at what it waits for.
    pub fn wake_all(&self) {
        self.state.lock().wake_all();
    }

    /// Undoes [`halt`](Self::halt), unless the worker has ended since.
    pub fn resume(&self) {
        let mut state = self.state.lock();
        self.is_set.store(state.ending.is_some(), Ordering::Release);
        state.alarms.retain(|alarm| alarm.strong_count() > 0);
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
        }
    }

    pub fn wait_until_ended(self: &Arc<Self>, deadline: Instant) {
        let waiter = self.waiter();
        while !self.has_ended() && Instant::now() < deadline {
            waiter.pause(Some(deadline));
        }
    }

    /// A waiter for one thread.
    pub fn waiter(self: &Arc<Self>) -> Waiter {
        let alarm = Arc::<Alarm>::default();
        self.state.lock().alarms.push(Arc::downgrade(&alarm));
        Waiter { waker: alarm.clone().into(), alarm, stop: self.clone() }
    }
}

/// Remembers a wake-up that comes while its thread is busy, and passes on one that comes in a pause.
#[derive(Default)]
struct Alarm(Mutex<(bool, Option<Waker>)>);

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        let (_, paused) = std::mem::replace(&mut *self.0.lock(), (true, None));
        paused.into_iter().for_each(Waker::wake);
    }
}

/// Lets one thread wait for any number of things at once: each is given its waker. The stop signal wakes it too.
#[derive(Clone)]
pub struct Waiter {
    alarm: Arc<Alarm>,
    waker: Waker,
    stop: Arc<StopSignal>,
}

impl Waiter {
    pub fn waker(&self) -> &Waker {
        &self.waker
    }

    /// Does the worker's I/O until it has been woken since the last pause, or until the deadline. Whoever else waits on
    /// this thread may use up a wake-up, so look at every condition afresh before each pause.
    pub fn pause(&self, deadline: Option<Instant>) {
        let Some(context) = self.stop.context.upgrade() else { return };
        let timeout = deadline.map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(Instant::now()));
        let woken = std::future::poll_fn(|task| {
            let (is_woken, paused) = &mut *self.alarm.0.lock();
            *paused = (!*is_woken).then(|| task.waker().clone());
            if std::mem::take(is_woken) { Poll::Ready(()) } else { Poll::Pending }
        });
        _ = context.block_on(timeout, woken);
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
