//! Waiting on many queues at once.

use super::runtime::{Patience, Runtime};
use super::{ControlQueue, TaskQueue};
use crate::error::RecvError;
use crate::id::IdMap;
use crate::message::TaskMessage;
use crate::queue::inbound::Delivery;
use crate::queue::{Bell, Waiter, Waiters, Wakes, block, wait};
use crate::sync::Mutex;
use std::collections::VecDeque;
use std::fmt;
use std::sync::{Arc, Weak};
use std::task::{Poll, Wake, Waker, ready};
use std::time::Duration;

/// Receives from many queues, of any servers, each under a key that the caller picks.
///
/// Queues that have something take turns, one item each, and a receive costs the same however many queues there are.
/// Nothing is taken ahead, so a queue can also be read directly or be in other selectors.
///
/// Clones share the set, and any thread can change it while others wait.
///
/// ```
/// use taskwire::{Context, Outbound, Selected, Selector, TaskId, TaskMessage};
///
/// let server = Context::new()?.bind("127.0.0.1:0")?;
/// let selector = Selector::new();
/// for task in 0..100 {
///     selector.insert(task, &server.register_queue(TaskId(task as u32))?);
/// }
/// server.local_client().send(TaskMessage::new(TaskId(1), TaskId(42), "hello"))?;
/// assert!(matches!(selector.recv()?, (42, Selected::Delivery(_))));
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
    waiters: Waiters,
}

struct Entry {
    member: Arc<Member>,
    in_round: bool,
}

struct Member {
    queue: Queue,
    /// Waiting through a bell leaves nothing behind in a queue that is removed.
    bell: Arc<Bell>,
    waker: Waker,
}

enum Queue {
    Task(TaskQueue),
    Control(ControlQueue),
}

impl Queue {
    fn runtime(&self) -> &Arc<Runtime> {
        match self {
            Self::Task(queue) => queue.runtime(),
            Self::Control(queue) => queue.runtime(),
        }
    }

    fn take(&self, waiter: Waiter<'_>) -> Poll<Result<Selected, RecvError>> {
        match self {
            Self::Task(queue) => queue.take(waiter).map_ok(Selected::Delivery),
            Self::Control(queue) => queue.take(waiter).map_ok(Selected::Control),
        }
    }
}

/// Puts a member in the round when its queue may have something.
struct Summons {
    set: Weak<Mutex<Set>>,
    key: usize,
}

impl Wake for Summons {
    fn wake(self: Arc<Self>) {
        let (Some(set), mut wakes) = (self.set.upgrade(), Wakes::default()) else { return };
        set.lock().summon(self.key, &mut wakes);
    }
}

impl Set {
    fn summon(&mut self, key: usize, wakes: &mut Wakes) {
        if self.members.get_mut(&key).is_some_and(|entry| !std::mem::replace(&mut entry.in_round, true)) {
            self.round.push_back(key);
            self.waiters.wake_all(wakes);
        }
    }

    fn next_turn(&mut self, waiter: Waiter<'_>) -> Poll<Result<(usize, Arc<Member>), RecvError>> {
        match self.round.pop_front().and_then(|key| Some((key, self.members.get_mut(&key)?))) {
            Some((key, entry)) => {
                entry.in_round = false;
                Poll::Ready(Ok((key, entry.member.clone())))
            }
            None => {
                if self.members.is_empty() {
                    Poll::Ready(Err(RecvError::Closed))
                } else {
                    self.waiters.enlist(waiter)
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
        self.summon(key, wakes);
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

    /// Adds a clone of `queue` under `key`. Says whether it replaced another queue, as by [`remove`](Self::remove).
    pub fn insert(&self, key: usize, queue: &TaskQueue) -> bool {
        self.add(key, Queue::Task(queue.clone()))
    }

    /// Like [`insert`](Self::insert), for a control queue. It takes its turn with the others.
    pub fn insert_control(&self, key: usize, queue: &ControlQueue) -> bool {
        self.add(key, Queue::Control(queue.clone()))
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
        self.wait(Patience::Endless)
    }

    /// Takes the next item if there is one now, or fails with [`RecvError::Empty`].
    pub fn try_recv(&self) -> Result<(usize, Selected), RecvError> {
        self.wait(Patience::None)
    }

    /// Like [`recv`](Self::recv), for at most `timeout`.
    pub fn recv_timeout(&self, timeout: Duration) -> Result<(usize, Selected), RecvError> {
        self.wait(Patience::of(timeout))
    }

    /// Like [`recv`](Self::recv), on any executor. Cancelling it takes nothing from any queue.
    pub async fn recv_async(&self) -> Result<(usize, Selected), RecvError> {
        wait(|waiter| self.take(waiter)).await
    }

    fn change<T>(&self, change: impl FnOnce(&mut Set, &mut Wakes) -> T) -> T {
        let mut wakes = Wakes::default();
        let mut set = self.0.lock();
        change(&mut set, &mut wakes)
    }

    fn add(&self, key: usize, queue: Queue) -> bool {
        let waker = Arc::new(Summons { set: Arc::downgrade(&self.0), key }).into();
        self.change(|set, wakes| {
            let replaced = set.remove(key, wakes);
            set.add(key, Member { queue, bell: Arc::default(), waker }, wakes);
            replaced
        })
    }

    fn take(&self, waiter: Waiter<'_>) -> Poll<Result<(usize, Selected), RecvError>> {
        loop {
            let (key, member) = ready!(self.0.lock().next_turn(waiter))?;
            let Poll::Ready(taken) = member.queue.take(member.bell.relay_to(&member.waker)) else { continue };
            if let Ok(selected) = taken {
                self.change(|set, wakes| set.summon(key, wakes));
                return Poll::Ready(Ok((key, selected)));
            }
            // Another thread may have reported the close, or put another queue under the key.
            let is_current = |set: &Set| set.members.get(&key).is_some_and(|now| Arc::ptr_eq(&now.member, &member));
            if self.change(|set, wakes| is_current(set) && set.remove(key, wakes)) {
                return Poll::Ready(Ok((key, Selected::Closed)));
            }
        }
    }

    fn wait(&self, patience: Patience) -> Result<(usize, Selected), RecvError> {
        let deadline = match (self.take(Waiter::Nobody), patience) {
            (Poll::Ready(outcome), _) => return outcome,
            (_, Patience::None) => return Err(RecvError::Empty),
            (_, Patience::Until(deadline)) => Some(deadline),
            (_, Patience::Endless) => None,
        };
        // Asked before every sleep, since the set can change.
        let would_deadlock = || self.0.lock().runtimes.iter().any(|(runtime, _)| runtime.is_driven_by_this_thread());
        let waited = block(deadline, |waiter| match self.take(waiter) {
            Poll::Pending if would_deadlock() => Poll::Ready(Err(RecvError::WouldDeadlock)),
            taken => taken,
        });
        if let Poll::Ready(outcome) = waited { outcome } else { Err(RecvError::TimedOut) }
    }
}

impl fmt::Debug for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let queues = self.0.lock().members.len();
        f.debug_struct("Selector").field("queues", &queues).finish_non_exhaustive()
    }
}
