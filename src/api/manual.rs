//! A reactor that the engine drives.

use crate::error::Error;
use crate::io::Owner;
use std::fmt;
use std::marker::PhantomData;
use std::pin::pin;
use std::task::{self, Poll, Waker};
use std::time::Duration;

/// The event loop of a [manual](crate::Context::manual) context, for an engine that runs its own loop. Each call of
/// [`turn`](Self::turn) does one round of I/O, and nothing is sent or received between turns.
///
/// ```
/// use std::time::Duration;
/// use taskwire::{Context, Delivery, RecvError, TaskId};
///
/// let (context, mut reactor) = Context::manual()?;
/// let server = context.bind("127.0.0.1:0")?;
/// let queue = server.register_queue(TaskId(7))?;
/// let mut channel = context.connect_async(server.local_addr())?.channel(TaskId(1), TaskId(7))?;
///
/// channel.try_send(b"hello")?;
/// let batch = loop {
///     reactor.turn(Some(Duration::from_millis(100)))?;
///     match queue.try_recv() {
///         Ok(Delivery::Batch(batch)) => break batch,
///         Ok(Delivery::Lost(lost)) => return Err(lost.reason().clone().into()),
///         Ok(_) | Err(RecvError::Empty) => {}
///         Err(error) => return Err(error.into()),
///     }
/// };
/// assert!(batch.iter().eq([b"hello"]));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// A reactor stays on the thread that made it. On that thread, a call on the context's handles that would have to wait
/// fails with [`Error::WouldDeadlock`], so use the `try_` and `async` calls there. Other threads can block as usual.
///
/// Turn it at least every few seconds. A peer that hears nothing for its
/// [`silence_timeout`](crate::LinkConfig::silence_timeout) drops the connection, and the session then has to resume.
/// This side does not blame its peers for its own delays: of the time between two turns, their timeouts count at most
/// 100 ms, plus any wait that [`next_timeout`](Self::next_timeout) has allowed.
///
/// Dropping the reactor ends every session of the context at once, and fails every call that waits on them.
pub struct Reactor {
    /// `None` once the context has ended.
    owner: Option<Owner>,
    waker: Waker,
    /// Outlives the context, so that the descriptor stays open for a loop that has registered it.
    #[allow(dead_code, reason = "not every system has a descriptor")]
    poller: std::sync::Arc<mio::Registry>,
    /// A call can be known to deadlock only if the reactor cannot move to another thread.
    _not_send: PhantomData<*const ()>,
}

impl Reactor {
    pub(super) fn new(owner: Owner) -> Self {
        let event_loop = owner.event_loop();
        Self {
            waker: event_loop.clone().into(),
            poller: event_loop.registry().clone(),
            owner: Some(owner),
            _not_send: PhantomData,
        }
    }

    /// Waits up to `timeout` for I/O to do, does one bounded round of it, and returns whether there was any.
    ///
    /// With `None` it waits without limit, and with zero it does not wait. It may return early, and it does so when a
    /// queue gets a delivery or a channel gets room. Check your queues and channels after every turn.
    ///
    /// It fails with [`Error::Closed`] once the context has been shut down, or once all its handles are dropped and
    /// their queued messages are delivered.
    pub fn turn(&mut self, timeout: Option<Duration>) -> Result<bool, Error> {
        if let Some(finished) = self.owner.take_if(|owner| owner.is_finished()) {
            finished.finish();
        }
        self.owner.as_mut().ok_or(Error::Closed)?.turn(timeout).map_err(Error::reactor)
    }

    /// How long an outer event loop, such as tokio's, may wait for the reactor's file descriptor before it has to turn
    /// the reactor anyway. `None` means that there is no limit, and zero that a turn is due now.
    ///
    /// Call it after each turn, right before waiting. From then on a send on any thread makes the descriptor readable.
    /// Edge-triggered waiting works too. The example `tokio_reactor` shows the whole loop.
    ///
    /// The reactor has a descriptor (`AsFd`) only on systems with epoll or kqueue.
    pub fn next_timeout(&mut self) -> Option<Duration> {
        self.owner.as_mut().map_or(Some(Duration::ZERO), Owner::next_timeout)
    }

    /// Turns the reactor until `future` is ready. Use it with `flush_async` or `close_async` to flush or close on the
    /// reactor's own thread.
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

/// The systems on which mio uses epoll or kqueue.
#[cfg(all(
    not(mio_unsupported_force_poll_poll),
    any(
        target_os = "android",
        target_os = "dragonfly",
        target_os = "freebsd",
        target_os = "illumos",
        target_os = "linux",
        target_os = "netbsd",
        target_os = "openbsd",
        target_os = "redox",
        target_vendor = "apple",
    )
))]
mod descriptor {
    use super::Reactor;
    use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

    /// The descriptor is readable when a turn may have work. Only wait on it; see [`Reactor::next_timeout`].
    impl AsFd for Reactor {
        fn as_fd(&self) -> BorrowedFd<'_> {
            self.poller.as_fd()
        }
    }

    impl AsRawFd for Reactor {
        fn as_raw_fd(&self) -> RawFd {
            self.as_fd().as_raw_fd()
        }
    }
}

impl fmt::Debug for Reactor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reactor").finish_non_exhaustive()
    }
}
