//! One connection in JStorm's format, as the queues see it.
//!
//! Its sender knows no credit, so data goes straight into its task's queue, on one channel per task, and the watermarks
//! see all of it. What a channel holds above its guaranteed window is its *overflow*, which is borrowed from the budget.

use super::items::{Data, SHORTEST_SEPARATE_RUN};
use super::remote::{Remote, RemoteId};
use super::task::{Arrival, Stage};
use super::{Inbox, Key, TaskInbox};
use crate::id::TaskId;
use crate::message::TaskMessage;
use crate::queue::Wakes;
use crate::reason::LostReason;
use crate::stats::SessionLabel;
use crate::wire::{ChannelNumber, Ending, LinkMessage, messages};
use bytes::Bytes;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

/// The format has no source task, and no task of JStorm's can have this id.
const NO_SOURCE: TaskId = TaskId(u32::MAX);
/// A connection's overflow limit is the budget divided by this.
const BUDGET_DIVISOR: u64 = 4;
/// Keeps one connection from using up the server's channels on tasks that do not exist.
const MOST_AWAITED: usize = 1024;

pub(crate) struct Intake {
    inbox: Arc<Inbox>,
    remote: Arc<Remote>,
    routes: BTreeMap<TaskId, Route>,
    /// The routes whose task had no queue at the last look, and when each gives up.
    awaited: BTreeMap<TaskId, Instant>,
    /// Tasks whose queue was dropped or never came. Their messages are discarded until they have one.
    gone: BTreeSet<TaskId>,
    /// The sum over the routes.
    overflow: u64,
    /// Control messages that found their queue full.
    control: VecDeque<TaskMessage>,
    reserved: u64,
    discarded: u64,
}

struct Route {
    task: Arc<TaskInbox>,
    key: Key,
    /// As of the last look, so never too low.
    overflow: u64,
}

fn number(task: TaskId) -> ChannelNumber {
    ChannelNumber(task.0.into())
}

impl Intake {
    /// `serial` is one that no other remote of the server has. `connection` is woken for notices.
    pub fn new(inbox: Arc<Inbox>, serial: u64, label: SessionLabel, connection: Waker, wakes: &mut Wakes) -> Self {
        let remote = Arc::new(Remote::new(RemoteId(serial)));
        remote.set_label(label);
        remote.attach(connection, wakes);
        let (routes, awaited, gone, control) = Default::default();
        Self { inbox, remote, routes, awaited, gone, overflow: 0, control, reserved: 0, discarded: 0 }
    }

    /// How many messages have been discarded since the last call.
    pub fn take_discarded(&mut self) -> u64 {
        std::mem::take(&mut self.discarded)
    }

    /// Queues a run of messages that each follow their length.
    pub fn add_run(&mut self, task: TaskId, run: &[u8], now: Instant, wakes: &mut Wakes) -> Result<(), LostReason> {
        let (messages::Extent { count, len }, uniform) = messages::survey(run);
        let arrival = if len < SHORTEST_SEPARATE_RUN {
            Arrival::ShortRun { run, count }
        } else {
            Arrival::Run(Data::Run { bytes: self.inbox.pool().copy(run), count, uniform })
        };
        self.add(task, arrival, (count, len), now, wakes)
    }

    /// Whether a payload is long enough for [`add_message`](Self::add_message).
    pub fn can_stand_alone(payload: &[u8]) -> bool {
        payload.len() >= SHORTEST_SEPARATE_RUN
    }

    pub fn add_message(
        &mut self,
        task: TaskId,
        payload: Bytes,
        now: Instant,
        wakes: &mut Wakes,
    ) -> Result<(), LostReason> {
        let cost = messages::encoded_len(payload.len());
        self.add(task, Arrival::Run(Data::Message(payload)), (1, cost), now, wakes)
    }

    fn add(
        &mut self,
        task: TaskId,
        arrival: Arrival<'_>,
        (count, cost): (usize, usize),
        now: Instant,
        wakes: &mut Wakes,
    ) -> Result<(), LostReason> {
        let room = self.room();
        let Some(route) = self.routes.get_mut(&task) else {
            if self.open(task, now, wakes)? {
                return self.add(task, arrival, (count, cost), now, wakes);
            }
            self.discarded += count as u64;
            return Ok(());
        };
        let mut state = route.task.state.lock();
        if state.stage == Stage::Dropped {
            drop(state);
            // The task may have a new queue by now.
            self.end(task, &LostReason::QueueDropped, wakes);
            return self.add(task, arrival, (count, cost), now, wakes);
        }
        state.arrive_without_credit(route.key, arrival, cost as u64, room + route.overflow, wakes);
        let before = std::mem::replace(&mut route.overflow, state.loan(route.key));
        self.overflow = self.overflow - before + route.overflow;
        Ok(())
    }

    /// Says whether the task now has a route.
    fn open(&mut self, task: TaskId, now: Instant, wakes: &mut Wakes) -> Result<bool, LostReason> {
        let has_queue = self.inbox.task(task).is_some_and(|inbox| inbox.state.lock().stage == Stage::Registered);
        if !has_queue && (self.gone.contains(&task) || self.awaited.len() >= MOST_AWAITED) {
            return Ok(false);
        }
        let opened = self.inbox.open(&self.remote, number(task), (NO_SOURCE, task), wakes);
        let (inbox, key) = opened.ok_or(LostReason::ChannelLimit)?;
        if inbox.state.lock().stage == Stage::Awaited {
            self.awaited.insert(task, now + self.inbox.config().link.session_timeout);
        }
        self.gone.remove(&task);
        self.routes.insert(task, Route { task: inbox, key, overflow: 0 });
        Ok(true)
    }

    pub fn add_control(&mut self, task: TaskId, payload: Bytes, wakes: &mut Wakes) {
        self.control.push_back(TaskMessage::control(NO_SOURCE, task, payload));
        self.inbox.control.arrive_without_credit(self.remote.id, &mut self.control, wakes);
    }

    /// What the connection may add to its overflow.
    fn room(&self) -> u64 {
        let budget = &self.inbox.commons.budget;
        (budget.total() / BUDGET_DIVISOR)
            .saturating_sub(self.overflow)
            .min(budget.total().saturating_sub(budget.lent()))
    }

    /// Whether more may be read. A connection with no overflow always may, whatever the others have done.
    pub fn has_room(&mut self, wakes: &mut Wakes) -> bool {
        if !self.control.is_empty() {
            self.inbox.control.arrive_without_credit(self.remote.id, &mut self.control, wakes);
        }
        if self.overflow > 0 && self.room() == 0 {
            let overflowing = self.routes.iter().filter(|(_, route)| route.overflow > 0);
            let tasks: Vec<_> = overflowing.map(|(task, _)| *task).collect();
            tasks.into_iter().for_each(|task| _ = self.look_at(task, wakes));
        }
        self.control.is_empty() && (self.overflow == 0 || self.room() > 0)
    }

    /// Takes room for one large message, if there is any, until [`release`](Self::release).
    pub fn reserve(&mut self, len: usize) -> bool {
        let (budget, reserved) = (&self.inbox.commons.budget, &self.inbox.commons.reserved);
        let granted = budget.lent() <= budget.total() && reserved.borrow(len as u64, reserved.total());
        self.reserved += if granted { len as u64 } else { 0 };
        granted
    }

    /// The large message is complete. If it is a control message that still waits, it keeps its room.
    pub fn release(&mut self) {
        if self.control.is_empty() {
            self.inbox.commons.reserved.repay(std::mem::take(&mut self.reserved));
        }
    }

    /// Catches up with the consumers, and passes on each pause and release. Says whether there was any news.
    pub fn collect_notices(&mut self, mut on_pause: impl FnMut(TaskId, bool), wakes: &mut Wakes) -> bool {
        let notices = self.remote.collect();
        for notice in &notices {
            match *notice {
                LinkMessage::Pause(task) => on_pause(task, true),
                LinkMessage::Release(task) => on_pause(task, false),
                LinkMessage::Credit { channel, .. } | LinkMessage::Refuse { channel, .. } => {
                    self.look_at(TaskId(channel.0 as u32), wakes);
                }
                _ => {}
            }
        }
        !notices.is_empty()
    }

    /// Brings a route up to date. Says whether it still waits for its queue.
    fn look_at(&mut self, task: TaskId, wakes: &mut Wakes) -> bool {
        let Some(route) = self.routes.get_mut(&task) else { return false };
        let state = route.task.state.lock();
        let (stage, overflow) = (state.stage, state.loan(route.key));
        drop(state);
        self.overflow -= std::mem::replace(&mut route.overflow, overflow) - overflow;
        match stage {
            Stage::Awaited => {}
            Stage::Registered => _ = self.awaited.remove(&task),
            Stage::Dropped => self.end(task, &LostReason::QueueDropped, wakes),
        }
        stage == Stage::Awaited
    }

    /// When the next task that has no queue is given up.
    pub fn deadline(&self) -> Option<Instant> {
        self.awaited.values().min().copied()
    }

    pub fn expire_queues(&mut self, now: Instant, wakes: &mut Wakes) {
        let due: Vec<_> = self.awaited.iter().filter(|(_, due)| **due <= now).map(|(task, _)| *task).collect();
        for task in due {
            if self.look_at(task, wakes) {
                self.end(task, &LostReason::NoQueue, wakes);
            }
        }
    }

    /// Ends the channels after what they have brought, except those that wait for a queue. Says whether that was all.
    pub fn end_registered(&mut self, reason: &LostReason, wakes: &mut Wakes) -> bool {
        for task in self.routes.keys().copied().collect::<Vec<_>>() {
            if !self.look_at(task, wakes) {
                self.end(task, reason, wakes);
            }
        }
        self.discarded += std::mem::take(&mut self.control).len() as u64;
        self.release();
        self.routes.is_empty()
    }

    /// Ends every channel. What waits for a queue is discarded.
    pub fn close(&mut self, reason: &LostReason, wakes: &mut Wakes) {
        self.end_registered(reason, wakes);
        while let Some(&task) = self.routes.keys().next() {
            self.end(task, reason, wakes);
        }
    }

    fn end(&mut self, task: TaskId, reason: &LostReason, wakes: &mut Wakes) {
        let Some(route) = self.routes.remove(&task) else { return };
        self.overflow -= route.overflow;
        self.awaited.remove(&task);
        self.gone.insert(task);
        let mut state = route.task.state.lock();
        state.forget_remote(self.remote.id);
        let stage = state.stage;
        match stage {
            Stage::Awaited => self.discarded += state.discard(route.key, wakes),
            Stage::Registered => state.end(route.key, Ending::Lost(reason.clone()), wakes),
            Stage::Dropped => {}
        }
        drop(state);
        self.remote.forget(number(task));
        self.remote.post(LinkMessage::Release(task), wakes);
        if stage == Stage::Awaited {
            self.inbox.prune(task);
        }
    }
}

/// The connection's channels keep its remote alive for as long as their consumers stall.
impl Drop for Intake {
    fn drop(&mut self) {
        self.remote.clear();
    }
}
