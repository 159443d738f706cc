//! A reactor that the engine drives.

use super::runtime::Runtime;
use crate::error::Error;
use crate::io::EventLoop;
use std::fmt;
use std::marker::PhantomData;
use std::pin::pin;
use std::sync::{Arc, Weak};
use std::task::{self, Poll, Waker};
use std::time::Duration;

/// The event loop of a [manual](crate::Context::manual) context. Nothing is sent or received between its turns.
///
/// It stays on the thread that made it. On that thread, a call on the context's handles that would have to wait fails
/// with [`Error::WouldDeadlock`], so use the `try_` and `async` calls there. Other threads can block as usual.
///
/// Turn it at least every few seconds. A peer that hears nothing for its silence timeout drops the connection, and
/// the session then has to resume.
///
/// Dropping it ends every session of the context at once, and fails everyone who waits on them.
///
/// ```
/// use std::time::Duration;
/// use taskwire::{Context, Delivery, TaskId};
///
/// let (context, mut reactor) = Context::manual()?;
/// let server = context.bind("127.0.0.1:0")?;
/// let queue = server.register_queue(TaskId(7))?;
/// let mut channel = context.connect_async(server.local_addr())?.channel(TaskId(1), TaskId(7))?;
///
/// channel.try_send(b"hello")?;
/// let batch = loop {
///     reactor.turn(Some(Duration::from_millis(100)))?;
///     if let Ok(Delivery::Batch(batch)) = queue.try_recv() {
///         break batch;
///     }
/// };
/// assert!(batch.iter().eq([b"hello"]));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Reactor {
    /// `None` once the context has ended.
    event_loop: Option<EventLoop>,
    waker: Waker,
    runtime: Weak<Runtime>,
    /// A call can be known to deadlock only if the reactor cannot move to another thread.
    _not_send: PhantomData<*const ()>,
}

impl Reactor {
    pub(super) fn new(event_loop: EventLoop, runtime: &Arc<Runtime>) -> Self {
        let waker = event_loop.interrupter();
        Self { event_loop: Some(event_loop), waker, runtime: Arc::downgrade(runtime), _not_send: PhantomData }
    }

    /// Waits up to `timeout` for work, does one bounded round of it, and says whether there was any.
    ///
    /// `None` waits without limit, and zero not at all. It may return early, and it does when a queue gets a
    /// delivery or a channel gets room, so look at those after every turn.
    ///
    /// It fails with [`Error::Closed`] once the context has been shut down, or once all its handles are dropped and
    /// what they had queued is delivered.
    pub fn turn(&mut self, timeout: Option<Duration>) -> Result<bool, Error> {
        if let Some(finished) = self.event_loop.take_if(|event_loop| event_loop.is_finished()) {
            finished.finish();
        }
        let event_loop = self.event_loop.as_mut().ok_or(Error::Closed)?;
        event_loop.turn(timeout).map_err(Error::reactor)
    }

    /// Turns until `future` is ready. This is how to flush or close from the reactor's own thread.
    ///
    /// It fails as [`turn`](Self::turn) does, unless the end of the context also completes the future.
    pub fn block_on<F: Future>(&mut self, future: F) -> Result<F::Output, Error> {
        let (mut future, waker, mut turned) = (pin!(future), self.waker(), Ok(true));
        loop {
            if let Poll::Ready(output) = future.as_mut().poll(&mut task::Context::from_waker(&waker)) {
                return Ok(output);
            }
            turned?;
            turned = self.turn(None);
        }
    }

    /// A waker that makes the current turn, or else the next one, return without waiting. Any thread can wake it.
    pub fn waker(&self) -> Waker {
        self.waker.clone()
    }
}

impl Drop for Reactor {
    fn drop(&mut self) {
        self.event_loop = None;
        if let Some(runtime) = self.runtime.upgrade() {
            runtime.roster(|roster| roster.drivers.clear());
        }
    }
}

impl fmt::Debug for Reactor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reactor").finish_non_exhaustive()
    }
}
