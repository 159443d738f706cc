//! The consumers' handles.

use super::blocking::Deadline;
use super::reading::Reading;
use super::runtime::Runtime;
use crate::error::RecvError;
use crate::id::TaskId;
use crate::message::TaskMessage;
use crate::reason::LostReason;
use crate::shared::{Delivery, Inbox, Queue};
use crate::wake::{PollWaiter, Wait, Waiter, until};
use std::fmt;
use std::sync::Arc;
use std::task::{self, Poll};
use std::time::Duration;

/// Keeps a server open. Its handles and its queues share one.
pub(super) struct Serving {
    pub inbox: Arc<Inbox>,
    pub runtime: Arc<Runtime>,
}

impl Drop for Serving {
    fn drop(&mut self) {
        self.inbox.close(&LostReason::ServerClosed);
    }
}

/// The queue from which a task receives. It merges all channels to that task, and gives each a fair share of the bytes.
///
/// [`Server::register_queue`](crate::Server::register_queue) makes one. A queue does not close when its senders finish,
/// so a task counts the [`End`](crate::End) of each channel that it expects.
///
/// ```
/// use taskwire::{Context, Delivery, TaskId};
///
/// let server = Context::new()?.bind("127.0.0.1:0")?;
/// let queue = server.register_queue(TaskId(7))?;
/// let client = server.local_client();
/// for source in [TaskId(1), TaskId(2)] {
///     let mut channel = client.channel(source, TaskId(7))?;
///     channel.send(b"record")?;
///     channel.finish()?;
/// }
///
/// let (mut records, mut open_channels) = (0, 2);
/// while open_channels > 0 {
///     match queue.recv()? {
///         Delivery::Batch(batch) => records += batch.len(),
///         Delivery::End(_) => open_channels -= 1,
///         Delivery::Lost(lost) => return Err(lost.reason().clone().into()),
///         _ => {}
///     }
/// }
/// assert_eq!(records, 2);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// Clones share the queue, and each delivery goes to only one of them. Several consumers take a channel's deliveries in
/// order, but may then process them in any order. A delivery wakes one of the threads that wait.
///
/// Dropping the last clone discards what is queued, fails the task's senders with
/// [`QueueDropped`](LostReason::QueueDropped), and lets the task be registered again.
#[derive(Clone)]
pub struct TaskQueue(Arc<Registration>, PollWaiter);

struct Registration {
    queue: Arc<Queue>,
    serving: Arc<Serving>,
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.queue.unregister();
    }
}

impl TaskQueue {
    pub(super) fn new(queue: Arc<Queue>, serving: Arc<Serving>) -> Self {
        Self(Arc::new(Registration { queue, serving }), PollWaiter::default())
    }

    /// The task that it belongs to.
    pub fn task(&self) -> TaskId {
        self.0.queue.id
    }

    pub(crate) fn is_same_as(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(super) fn runtime(&self) -> &Arc<Runtime> {
        &self.0.serving.runtime
    }

    /// The system's clock, unless the queue is on a simulated network.
    pub(crate) fn clock(&self) -> crate::clock::Clock {
        self.runtime().clock.clone()
    }

    pub(super) fn take(&self, wait: Wait<'_>) -> Poll<Result<Delivery, RecvError>> {
        self.0.queue.take(wait)
    }

    fn give_up(&self, waiter: &Arc<Waiter>) {
        self.0.queue.give_up(waiter);
    }

    /// Gives the queue a target delay from its next receive on, unless it has one.
    pub(crate) fn default_target_delay(&self, delay: Duration) {
        self.0.queue.set_default_target(delay);
    }

    /// Says that this thread reads it.
    pub(crate) fn read_here(&self) -> Reading {
        Reading::here(self.0.queue.clone())
    }

    pub(super) fn poll_closed(&self, wait: Wait<'_>) -> Poll<()> {
        self.0.queue.poll_closed(wait)
    }

    pub(crate) fn queued_bytes(&self) -> u64 {
        self.0.queue.queued_bytes()
    }

    /// Each channel's source, with all that the channel has left if it has finished.
    pub(crate) fn backlogs(&self) -> Vec<(TaskId, Option<crate::Overtaken>)> {
        self.0.queue.backlogs()
    }
}

impl fmt::Debug for TaskQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TaskQueue").field("task", &self.task()).finish_non_exhaustive()
    }
}

/// The queue in which a server receives [control messages](TaskMessage::control), from all clients and for all tasks.
///
/// Clones share the queue, and each message goes to only one of them. If nobody reads it, sending a control message
/// soon has to wait. Data is not affected by that.
///
/// ```
/// use taskwire::{Context, Outbound, TaskId, TaskMessage};
///
/// let context = Context::new()?;
/// let server = context.bind("127.0.0.1:0")?;
/// let client = context.connect_async(server.local_addr())?;
///
/// // Task 7 needs no queue of its own for this.
/// client.send(TaskMessage::control(TaskId(0), TaskId(7), "pause"))?;
/// let message = server.control_queue().recv()?;
/// assert_eq!(message.target(), TaskId(7));
/// assert_eq!(message.payload(), b"pause");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct ControlQueue(Arc<Serving>, PollWaiter);

impl ControlQueue {
    pub(super) fn new(serving: Arc<Serving>) -> Self {
        Self(serving, PollWaiter::default())
    }

    pub(super) fn runtime(&self) -> &Arc<Runtime> {
        &self.0.runtime
    }

    pub(super) fn take(&self, wait: Wait<'_>) -> Poll<Result<TaskMessage, RecvError>> {
        self.0.inbox.take_control(wait)
    }

    fn give_up(&self, waiter: &Arc<Waiter>) {
        self.0.inbox.give_up_control(waiter);
    }
}

impl fmt::Debug for ControlQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ControlQueue").finish_non_exhaustive()
    }
}

macro_rules! receive_methods {
    ($queue:ident, $item:ident) => {
        impl $queue {
            /// Takes the next item, and waits while there is none.
            ///
            /// It fails with [`RecvError::Closed`] once the server has closed and the queue is drained. The queue stays
            /// open when its senders finish or disconnect.
            pub fn recv(&self) -> Result<$item, RecvError> {
                self.recv_until(Deadline::Never)
            }

            /// Takes the next item if there is one now, or fails with [`RecvError::Empty`].
            pub fn try_recv(&self) -> Result<$item, RecvError> {
                self.recv_until(Deadline::Now)
            }

            /// Like [`recv`](Self::recv), for at most `timeout`.
            pub fn recv_timeout(&self, timeout: Duration) -> Result<$item, RecvError> {
                self.recv_until(Deadline::after(timeout))
            }

            fn recv_until(&self, deadline: Deadline) -> Result<$item, RecvError> {
                let mut in_line = None;
                let outcome = self.runtime().wait(deadline, |wait| match wait {
                    Wait::With(waiter) => self.take(Wait::InLine(in_line.get_or_insert_with(|| waiter.clone()))),
                    wait => self.take(wait),
                });
                in_line.filter(|_| outcome.is_err()).inspect(|waiter| self.give_up(waiter));
                outcome
            }

            /// Like [`recv`](Self::recv), on any executor. Cancelling it takes nothing from the queue.
            pub async fn recv_async(&self) -> Result<$item, RecvError> {
                until(|wait| self.take(wait)).await
            }

            /// Takes the next item, or returns `Pending` and wakes the waker when there may be one. Any number of async
            /// tasks can wait at once.
            ///
            /// Each waker is kept until then, or until this clone is dropped. Code that often gives up waiting should
            /// use [`recv_async`](Self::recv_async), which removes its waker when it is cancelled.
            pub fn poll_recv(&self, context: &mut task::Context<'_>) -> Poll<Result<$item, RecvError>> {
                self.1.poll(context.waker(), |wait| self.take(wait))
            }
        }

        /// The stream ends once the server has closed and the queue is drained. It keeps nothing between polls, so
        /// dropping it, or a future of its next item, takes nothing from the queue.
        #[cfg(feature = "futures")]
        impl futures_core::Stream for $queue {
            type Item = $item;

            fn poll_next(self: std::pin::Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Option<$item>> {
                self.1.poll_latest(context.waker(), |wait| self.take(wait)).map(Result::ok)
            }
        }
    };
}

receive_methods!(TaskQueue, Delivery);
receive_methods!(ControlQueue, TaskMessage);
