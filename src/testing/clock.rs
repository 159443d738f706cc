//! The simulated time, and waiting for it.

use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::fmt;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

/// A longer wait is cut to this, so that `Duration::MAX` can stand for no limit.
const LONGEST_WAIT: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// The time that was allowed has passed on a [`Network`](super::Network)'s clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("timed out on the simulated clock")]
#[non_exhaustive]
pub struct TimedOut;

/// A [`Network`](super::Network)'s clock, for use in place of a runtime's timers. Clones share it.
///
/// ```
/// use std::time::Duration;
/// use taskwire::testing::Network;
///
/// let mut network = Network::new(1);
/// let clock = network.clock();
/// let hour = Duration::from_secs(3600);
/// network.block_on(2 * hour, clock.sleep(hour))?; // Returns at once.
/// assert_eq!(clock.elapsed(), hour);
/// # Ok::<(), taskwire::testing::TimedOut>(())
/// ```
#[derive(Clone)]
pub struct Clock {
    time: crate::clock::Clock,
    started: Instant,
    timers: Arc<Mutex<Timers>>,
}

/// When a timer is due, and its serial number.
type TimerKey = (Instant, u64);

#[derive(Default)]
struct Timers {
    wakers: BTreeMap<TimerKey, Waker>,
    last_serial: u64,
}

/// A sleep that is dropped leaves no waker behind.
struct Timer(Clock, TimerKey);

impl Drop for Timer {
    fn drop(&mut self) {
        let _dropped_outside_the_lock = self.0.timers.lock().wakers.remove(&self.1);
    }
}

impl Clock {
    pub(super) fn new(time: crate::clock::Clock) -> Self {
        Self { started: time.now(), time, timers: Arc::default() }
    }

    /// The simulated time. Compare it with [`Aligner::deadline`](crate::checkpoint::Aligner::deadline), but never with
    /// `Instant::now()`.
    pub fn now(&self) -> Instant {
        self.time.now()
    }

    /// The simulated time since the network was made.
    pub fn elapsed(&self) -> Duration {
        self.now() - self.started
    }

    /// Completes once `time` has passed from this call.
    pub fn sleep(&self, time: Duration) -> impl Future<Output = ()> + Send + use<> {
        let mut timers = self.timers.lock();
        timers.last_serial += 1;
        let timer = Timer(self.clone(), (self.after(time), timers.last_serial));
        poll_fn(move |context| {
            let Timer(clock, key) = &timer;
            let mut timers = clock.timers.lock();
            if clock.now() >= key.0 {
                return Poll::Ready(());
            }
            let _dropped_outside_the_lock = timers.wakers.insert(*key, context.waker().clone());
            drop(timers);
            Poll::Pending
        })
    }

    /// Runs `future`, and drops it if it has not completed once `time` has passed from this call.
    pub fn timeout<F: Future>(
        &self,
        time: Duration,
        future: F,
    ) -> impl Future<Output = Result<F::Output, TimedOut>> + use<F> {
        let sleep = self.sleep(time);
        async move {
            let (mut future, mut sleep) = (pin!(future), pin!(sleep));
            poll_fn(|context| match future.as_mut().poll(context) {
                Poll::Ready(output) => Poll::Ready(Ok(output)),
                Poll::Pending => sleep.as_mut().poll(context).map(|()| Err(TimedOut)),
            })
            .await
        }
    }

    pub(super) fn after(&self, time: Duration) -> Instant {
        self.now() + time.min(LONGEST_WAIT)
    }

    /// Wakes the sleeps that are over, and says when the next one is.
    pub(super) fn wake_sleepers(&self) -> Option<Instant> {
        let mut timers = self.timers.lock();
        let later = timers.wakers.split_off(&(self.now(), u64::MAX));
        let due = std::mem::replace(&mut timers.wakers, later);
        let next = timers.wakers.first_key_value().map(|(key, _)| key.0);
        drop(timers);
        due.into_values().for_each(Waker::wake);
        next
    }
}

impl fmt::Debug for Clock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Clock").field("elapsed", &self.elapsed()).finish_non_exhaustive()
    }
}
