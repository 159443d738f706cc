//! One server behind its lock, and its tasks behind theirs.

use super::Overtaken;
use super::delivery::{Delivery, Hold};
use super::table::Sessions;
use crate::alignment::Alignment;
use crate::clock::Clock;
use crate::config::{QueueConfig, ServerConfig};
use crate::error::{Error, RecvError};
use crate::id::TaskId;
use crate::message::TaskMessage;
use crate::pool::BufferPool;
use crate::proto::recv::{Access, Call, Common, Key, Resource, Stage, Task, Tasks};
use crate::stats::{SessionLabel, Stats, Traffic};
use crate::sync::{Mutex, MutexGuard};
use crate::wake::{Wait, WaitList, Waiter, Wakes};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

pub(crate) type SharedTask = Arc<Mutex<Task>>;

pub(crate) struct Inbox {
    pub config: ServerConfig,
    pub pool: BufferPool,
    pub clock: Clock,
    pub(super) state: Mutex<State>,
}

pub(super) struct State {
    pub common: Common,
    pub sessions: Sessions,
    /// Registered tasks, and those that a channel waits for.
    tasks: BTreeMap<TaskId, SharedTask>,
    /// Whether every session has ended for good.
    is_closed: bool,
    awaiting_close: WaitList,
    /// What dropped queues carried, and how often they paused.
    past_traffic: Traffic,
    past_pauses: u64,
}

/// Takes the server's lock when it is first needed.
struct Lazy<'a> {
    state: &'a Mutex<State>,
    guard: Option<MutexGuard<'a, State>>,
}

impl Lazy<'_> {
    fn state(&mut self) -> &mut State {
        self.guard.get_or_insert_with(|| self.state.lock())
    }
}

impl Access for Lazy<'_> {
    fn common(&mut self) -> &mut Common {
        &mut self.state().common
    }
}

impl State {
    fn next_served(&mut self) -> Option<(SharedTask, Resource)> {
        std::iter::from_fn(|| self.common.allocator.next_served())
            .find_map(|(id, resource)| Some((self.tasks.get(&id)?.clone(), resource)))
    }
}

impl Inbox {
    pub(super) fn new(
        config: &ServerConfig,
        sessions: Sessions,
        pool: BufferPool,
        clock: Clock,
        sweeper: Waker,
    ) -> Self {
        let (common, (tasks, awaiting_close, past_traffic)) = (Common::new(config, sweeper), Default::default());
        let state = State { common, sessions, tasks, is_closed: false, awaiting_close, past_traffic, past_pauses: 0 };
        Self { config: config.without_hooks(), pool, clock, state: Mutex::new(state) }
    }

    /// Its tasks, for one turn of a connection or one call of a consumer.
    pub fn tasks<'a>(&'a self, now: Instant, wakes: &'a mut Wakes) -> InboxTasks<'a> {
        InboxTasks { inbox: self, now, wakes }
    }

    fn with<T>(&self, task: &SharedTask, act: impl FnOnce(&mut Task, &mut Call<'_>) -> T) -> T {
        self.tasks(self.clock.now(), &mut Wakes::default()).with(task, act)
    }

    fn all_tasks(&self) -> Vec<SharedTask> {
        self.state.lock().tasks.values().cloned().collect()
    }

    pub fn register(self: &Arc<Self>, id: TaskId, config: &QueueConfig) -> Result<Arc<Queue>, Error> {
        let (task, registered) = self.tasks(self.clock.now(), &mut Wakes::default()).with_id(id, |task, call| {
            match task.stage() {
                _ if task.is_closed() => return Err(Error::Closed),
                Stage::Awaited => task.register(config, call),
                Stage::Registered | Stage::Gone => return Err(Error::AlreadyRegistered(id)),
            }
            Ok(())
        });
        registered.map(|()| Arc::new(Queue { id, alignment: config.alignment(), task, inbox: self.clone() }))
    }

    pub fn is_available(&self, id: TaskId) -> bool {
        let task = self.state.lock().tasks.get(&id).cloned();
        task.is_some_and(|task| task.lock().is_available())
    }

    /// Takes the next control message, or has `wait` woken when there may be one.
    pub fn take_control(&self, wait: Wait<'_>) -> Poll<Result<TaskMessage, RecvError>> {
        let mut wakes = Wakes::default();
        let Common { control, remotes, .. } = &mut self.state.lock().common;
        control.take(wait, remotes, &mut wakes)
    }

    pub fn give_up_control(&self, waiter: &Arc<Waiter>) {
        let mut wakes = Wakes::default();
        self.state.lock().common.control.give_up(waiter, &mut wakes);
    }

    /// Every session has ended. Queues then report that they are closed when they run out.
    pub(super) fn close_queues(&self, wakes: &mut Wakes) {
        let mut state = self.state.lock();
        state.is_closed = true;
        state.awaiting_close.wake_all(wakes);
        state.common.control.close(wakes);
        drop(state);
        self.all_tasks().iter().for_each(|task| self.tasks(self.clock.now(), wakes).with(task, Task::close));
    }

    /// Looks for idle loans, stalled consumers and channels that wait at a limit. What has not moved since the previous
    /// sweep counts as idle or stalled.
    pub(super) fn sweep(&self, now: Instant, wakes: &mut Wakes) {
        let mut state = self.state.lock();
        let Common { allocator, places, remotes, is_sweep_wanted, .. } = &mut state.common;
        let budget_is_scarce = allocator.used(Resource::Loans) > allocator.total(Resource::Loans) / 4;
        let shortage = places.sweep(remotes, wakes);
        // Cleared before the tasks are visited, so that no request of theirs is lost.
        *is_sweep_wanted = places.has_waiting();
        drop(state);
        if !shortage.predecessors.is_empty() {
            self.evict_awaited(|id, _| shortage.predecessors.contains(&id), wakes);
        }
        for task in self.all_tasks() {
            self.tasks(now, wakes).with(&task, |task, call| task.sweep(budget_is_scarce, &shortage.holders, call));
        }
    }

    pub fn stats(&self) -> Stats {
        // The totals and the list come from one moment, so a queue that is dropped meanwhile is counted once.
        let state = self.state.lock();
        let borrowed = [Resource::Loans, Resource::Reservations].map(|it| state.common.allocator.used(it));
        let mut stats = Stats {
            messages: state.past_traffic.messages,
            bytes: state.past_traffic.bytes,
            pauses: state.past_pauses,
            borrowed_bytes: borrowed.iter().sum(),
            peers: state.common.remotes.stats(),
            ..state.sessions.stats()
        };
        stats.shared_memory_sessions = stats.peers.iter().filter(|peer| peer.shared_memory).count() as u64;
        stats.discarded_messages += state.common.control.refused;
        let tasks: Vec<_> = state.tasks.values().cloned().collect();
        drop(state);
        for task in tasks {
            let (task, stage) = self.with(&task, |task, call| (task.stats(&mut stats.channels, call), task.stage()));
            stats.messages += task.messages;
            stats.bytes += task.bytes;
            stats.queued_bytes += task.queued_bytes;
            stats.pauses += task.pauses;
            stats.tasks.extend((stage == Stage::Registered).then_some(task));
        }
        stats.channels.sort_by_key(|channel| channel.channel);
        stats
    }
}

pub(crate) struct InboxTasks<'a> {
    inbox: &'a Inbox,
    pub now: Instant,
    wakes: &'a mut Wakes,
}

impl InboxTasks<'_> {
    /// Offers what has come free to the tasks that wait for it. No thread may hold two tasks' locks, so this comes
    /// after the call that freed it.
    fn offer(&mut self, mut served: Option<(SharedTask, Resource)>) {
        while let Some((task, resource)) = served {
            served = self.lock(&task, true, |task, call| task.on_room(resource, call)).1;
        }
    }

    /// Also returns a task for which the call has made room, if it came to take the server's lock or `must_ask`.
    fn lock<T>(
        &mut self,
        task: &SharedTask,
        must_ask: bool,
        act: impl FnOnce(&mut Task, &mut Call<'_>) -> T,
    ) -> (T, Option<(SharedTask, Resource)>) {
        let mut task = task.lock();
        let mut server = Lazy { state: &self.inbox.state, guard: None };
        let (call, stage) = (&mut Call { now: self.now, server: &mut server, wakes: self.wakes }, task.stage());
        let outcome = act(&mut task, call);
        task.end_if_unused(call);
        if task.stage() == Stage::Gone && stage != Stage::Gone {
            // Still under the task's lock, so that whoever finds it gone will find the table without it.
            let (state, (traffic, pauses)) = (server.state(), task.totals());
            state.tasks.remove(&task.id());
            if stage == Stage::Registered {
                state.past_traffic += traffic;
                state.past_pauses += pauses;
            }
        }
        (outcome, if must_ask || server.guard.is_some() { server.state().next_served() } else { None })
    }
}

impl Tasks for InboxTasks<'_> {
    type Task = SharedTask;

    fn with_id<T>(&mut self, id: TaskId, act: impl FnOnce(&mut Task, &mut Call<'_>) -> T) -> (SharedTask, T) {
        let mut act = Some(act);
        loop {
            let mut state = self.inbox.state.lock();
            let is_closed = state.is_closed;
            let make = || Arc::new(Mutex::new(Task::new(id, &self.inbox.config, is_closed)));
            let task = state.tasks.entry(id).or_insert_with(make).clone();
            // A task's lock comes before the server's, so the task can be gone by the time we have it.
            drop(state);
            let outcome =
                self.with(&task, |it, call| act.take_if(|_| it.stage() != Stage::Gone).map(|act| act(it, call)));
            if let Some(outcome) = outcome {
                return (task, outcome);
            }
        }
    }

    fn with<T>(&mut self, task: &SharedTask, act: impl FnOnce(&mut Task, &mut Call<'_>) -> T) -> T {
        let (outcome, served) = self.lock(task, false, act);
        self.offer(served);
        outcome
    }

    fn with_common<T>(&mut self, act: impl FnOnce(&mut Common, &mut Wakes) -> T) -> T {
        let mut state = self.inbox.state.lock();
        let (outcome, served) = (act(&mut state.common, self.wakes), state.next_served());
        drop(state);
        self.offer(served);
        outcome
    }
}

/// A registered task, as its consumers and its markers use it.
pub(crate) struct Queue {
    pub id: TaskId,
    alignment: Alignment,
    task: SharedTask,
    inbox: Arc<Inbox>,
}

impl Queue {
    /// Takes the next delivery, or has `wait` woken when there may be one.
    pub fn take(self: &Arc<Self>, wait: Wait<'_>) -> Poll<Result<Delivery, RecvError>> {
        let taken = self.inbox.with(&self.task, |task, call| task.take(wait, call));
        taken.map_ok(|(key, origin, mut taken)| {
            // Padding is added only now, so that a queue holds no more than its credit says.
            taken.align(self.alignment, &self.inbox.pool);
            Delivery::new(key, origin, taken, || self.clone())
        })
    }

    pub fn give_up(&self, waiter: &Arc<Waiter>) {
        let mut wakes = Wakes::default();
        self.task.lock().give_up(waiter, &mut wakes);
    }

    pub fn set_default_target(&self, target: Duration) {
        self.task.lock().set_default_target(target);
    }

    /// See [`Task::lift_target_for`].
    pub fn lift_target_for(&self, session: SessionLabel) {
        self.inbox.with(&self.task, |task, call| task.lift_target_for(session, call));
    }

    pub fn queued_bytes(&self) -> u64 {
        self.task.lock().queued_bytes()
    }

    /// See [`Task::backlogs`].
    pub fn backlogs(&self) -> Vec<(TaskId, Option<Overtaken>)> {
        let backlogs = self.task.lock().backlogs();
        backlogs.into_iter().map(|(source, rest)| (source, rest.map(Overtaken::new))).collect()
    }

    /// Ready once the server has closed, so that no channel will be added.
    pub fn poll_closed(&self, wait: Wait<'_>) -> Poll<()> {
        let mut state = self.inbox.state.lock();
        if state.is_closed { Poll::Ready(()) } else { state.awaiting_close.add(wait) }
    }

    pub fn unregister(&self) {
        drop(self.inbox.with(&self.task, Task::drop_queue));
    }
}

impl Hold for Queue {
    fn release(&self, key: Key) {
        self.inbox.with(&self.task, |task, call| task.release(key, call));
    }
}
