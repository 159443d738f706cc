//! Waiting on many queues at once.

use super::blocking::{Deadline, block};
use super::runtime::Runtime;
use super::{ControlQueue, TaskQueue};
use crate::error::RecvError;
use crate::id::IdMap;
use crate::message::TaskMessage;
use crate::shared::Delivery;
use crate::sync::Mutex;
use crate::wake::{Wait, WaitList, Waiter, Wakes, until};
use std::collections::VecDeque;
use std::fmt;
use std::sync::{Arc, Weak};
use std::task::{Poll, Wake, Waker, ready};
use std::time::Duration;

/// Lets one thread receive from many queues, which may belong to different servers. Each queue is known by a key that
/// you choose.
///
/// Queues that have something take turns, with one item each, and a receive costs the same however many queues there
/// are. The selector takes an item only when you ask for one, so a queue can also be read directly or be in other
/// selectors.
///
/// Clones share the set of queues, and any thread can change it while others wait.
///
/// ```
/// use taskwire::{Context, Delivery, Outbound, Selected, Selector, TaskId, TaskMessage};
///
/// let server = Context::new()?.bind("127.0.0.1:0")?;
/// let selector = Selector::new();
/// for task in 0..100 {
///     selector.insert(task as usize, &server.register_queue(TaskId(task))?);
/// }
/// let client = server.local_client();
/// client.send(TaskMessage::new(TaskId(1), TaskId(42), "hello"))?;
///
/// match selector.recv()? {
///     (key, Selected::Delivery(Delivery::Batch(batch))) => assert_eq!((key, batch.len()), (42, 1)),
///     (_, Selected::Delivery(Delivery::Lost(lost))) => return Err(lost.reason().clone().into()),
///     (_, other) => return Err(format!("expected a batch, got {other:?}").into()),
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Default)]
pub struct Selector(Arc<Mutex<Set>>);

/// What a [`Selector`] got from one of its queues.
#[derive(Debug)]
#[non_exhaustive]
pub enum Selected {
    /// A task queue's next delivery.
    Delivery(Delivery),
    /// A control queue's next message.
    Control(TaskMessage),
    /// The queue's server has closed and the queue is drained, so the selector has removed it.
    Closed,
}

/// No queue is locked, or dropped, under the set's lock.
#[derive(Default)]
struct Set {
    members: IdMap<usize, Entry>,
    /// The members that may have something, in the order of their turns. Each of the others waits on its queue.
    round: VecDeque<usize>,
    /// The members' contexts, and how many members each has.
    runtimes: Vec<(Arc<Runtime>, usize)>,
    waiters: WaitList,
}

struct Entry {
    member: Arc<Member>,
    in_round: bool,
}

struct Member {
    queue: Queue,
    /// A waiter of its own leaves nothing behind in a queue that is removed.
    waiter: Arc<Waiter>,
    waker: Waker,
}

enum Queue {
    Task(TaskQueue),
    Control(ControlQueue),
    Closing(TaskQueue),
}

impl Queue {
    fn runtime(&self) -> &Arc<Runtime> {
        match self {
            Self::Task(queue) | Self::Closing(queue) => queue.runtime(),
            Self::Control(queue) => queue.runtime(),
        }
    }

    fn take(&self, wait: Wait<'_>) -> Poll<Result<Selected, RecvError>> {
        match self {
            Self::Task(queue) => queue.take(wait).map_ok(Selected::Delivery),
            Self::Control(queue) => queue.take(wait).map_ok(Selected::Control),
            Self::Closing(queue) => queue.poll_closed(wait).map(|()| Err(RecvError::Closed)),
        }
    }
}

/// Puts a member in the round when its queue may have something.
struct MemberWaker {
    set: Weak<Mutex<Set>>,
    key: usize,
}

impl Wake for MemberWaker {
    fn wake(self: Arc<Self>) {
        let (Some(set), mut wakes) = (self.set.upgrade(), Wakes::default()) else { return };
        set.lock().add_to_round(self.key, &mut wakes);
    }
}

impl Set {
    fn add_to_round(&mut self, key: usize, wakes: &mut Wakes) {
        if self.members.get_mut(&key).is_some_and(|entry| !std::mem::replace(&mut entry.in_round, true)) {
            self.round.push_back(key);
            self.waiters.wake_all(wakes);
        }
    }

    fn next_turn(&mut self, wait: Wait<'_>) -> Poll<Result<(usize, Arc<Member>), RecvError>> {
        match self.round.pop_front().and_then(|key| Some((key, self.members.get_mut(&key)?))) {
            Some((key, entry)) => {
                entry.in_round = false;
                Poll::Ready(Ok((key, entry.member.clone())))
            }
            None => {
                if self.members.is_empty() {
                    Poll::Ready(Err(RecvError::Closed))
                } else {
                    self.waiters.add(wait)
                }
            }
        }
    }

    fn add(&mut self, key: usize, member: Member, wakes: &mut Wakes) {
        let runtime = member.queue.runtime();
        match self.runtimes.iter_mut().find(|(known, _)| Arc::ptr_eq(known, runtime)) {
            Some((_, members)) => *members += 1,
            None => self.runtimes.push((runtime.clone(), 1)),
        }
        self.members.insert(key, Entry { member: Arc::new(member), in_round: false });
        self.add_to_round(key, wakes);
    }

    /// Says whether there was such a member. It is dropped with `wakes`.
    fn remove(&mut self, key: usize, wakes: &mut Wakes) -> bool {
        let Some(Entry { member, in_round }) = self.members.remove(&key) else { return false };
        if in_round {
            self.round.retain(|other| *other != key);
        }
        self.runtimes.retain_mut(|(runtime, members)| {
            *members -= usize::from(Arc::ptr_eq(runtime, member.queue.runtime()));
            *members > 0
        });
        wakes.call(move || drop(member));
        self.waiters.wake_all(wakes);
        true
    }
}

impl Selector {
    /// An empty selector.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a clone of `queue` under `key`. If the key had a queue, that one is [removed](Self::remove) and the call
    /// returns true.
    pub fn insert(&self, key: usize, queue: &TaskQueue) -> bool {
        self.add(key, Queue::Task(queue.clone()))
    }

    /// Like [`insert`](Self::insert), for a control queue. It takes its turn with the others.
    pub fn insert_control(&self, key: usize, queue: &ControlQueue) -> bool {
        self.add(key, Queue::Control(queue.clone()))
    }

    /// Takes nothing from `queue`, and yields [`Selected::Closed`] as soon as its server has closed.
    pub(crate) fn insert_closing(&self, key: usize, queue: &TaskQueue) {
        self.add(key, Queue::Closing(queue.clone()));
    }

    /// Drops the clone of the queue under `key`, and says whether there was one.
    ///
    /// A receive that another thread has already begun may still return an item of that queue.
    pub fn remove(&self, key: usize) -> bool {
        self.change(|set, wakes| set.remove(key, wakes))
    }

    /// Takes the next item and returns it with its queue's key. It waits while no queue has one.
    ///
    /// It fails with [`RecvError::Closed`] when the selector has no queue left, and with
    /// [`RecvError::WouldDeadlock`] if it would have to wait on a thread that drives any of its queues' reactors.
    pub fn recv(&self) -> Result<(usize, Selected), RecvError> {
        self.wait(Deadline::Never)
    }

    /// Takes the next item if there is one now, or fails with [`RecvError::Empty`].
    pub fn try_recv(&self) -> Result<(usize, Selected), RecvError> {
        self.wait(Deadline::Now)
    }

    /// Like [`recv`](Self::recv), for at most `timeout`.
    pub fn recv_timeout(&self, timeout: Duration) -> Result<(usize, Selected), RecvError> {
        self.wait(Deadline::after(timeout))
    }

    /// Like [`recv`](Self::recv), on any executor. Cancelling it takes nothing from any queue.
    pub async fn recv_async(&self) -> Result<(usize, Selected), RecvError> {
        until(|wait| self.take(wait)).await
    }

    fn change<T>(&self, change: impl FnOnce(&mut Set, &mut Wakes) -> T) -> T {
        let mut wakes = Wakes::default();
        let mut set = self.0.lock();
        change(&mut set, &mut wakes)
    }

    fn add(&self, key: usize, queue: Queue) -> bool {
        let waker = Arc::new(MemberWaker { set: Arc::downgrade(&self.0), key }).into();
        self.change(|set, wakes| {
            let replaced = set.remove(key, wakes);
            set.add(key, Member { queue, waiter: Arc::default(), waker }, wakes);
            replaced
        })
    }

    fn take(&self, wait: Wait<'_>) -> Poll<Result<(usize, Selected), RecvError>> {
        loop {
            let (key, member) = ready!(self.0.lock().next_turn(wait))?;
            let Poll::Ready(taken) = member.queue.take(member.waiter.relay_to(&member.waker)) else { continue };
            if let Ok(selected) = taken {
                self.change(|set, wakes| set.add_to_round(key, wakes));
                return Poll::Ready(Ok((key, selected)));
            }
            // Another thread may have reported the close, or put another queue under the key.
            let is_current = |set: &Set| set.members.get(&key).is_some_and(|now| Arc::ptr_eq(&now.member, &member));
            if self.change(|set, wakes| is_current(set) && set.remove(key, wakes)) {
                return Poll::Ready(Ok((key, Selected::Closed)));
            }
        }
    }

    fn wait(&self, deadline: Deadline) -> Result<(usize, Selected), RecvError> {
        if let Poll::Ready(outcome) = self.take(Wait::Never) {
            return outcome;
        }
        // With queues of several contexts, it could not know which loop has its next item.
        let (event_loop, busy_poll) = match &self.0.lock().runtimes[..] {
            [(only, _)] => (only.loop_to_borrow().cloned(), only.busy_poll),
            several => (None, several.iter().map(|(runtime, _)| runtime.busy_poll).max().unwrap_or_default()),
        };
        // Asked before every sleep, since the set can change.
        let would_deadlock = || self.0.lock().runtimes.iter().any(|(runtime, _)| runtime.is_driven_by_this_thread());
        block(deadline, event_loop.as_ref(), busy_poll, &mut |wait| match self.take(wait) {
            Poll::Pending if would_deadlock() => Poll::Ready(Err(RecvError::WouldDeadlock)),
            taken => taken,
        })
    }
}

impl fmt::Debug for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let queues = self.0.lock().members.len();
        f.debug_struct("Selector").field("queues", &queues).finish_non_exhaustive()
    }
}
