//! One connection in JStorm's format, as the queues see it.
//!
//! Its sender knows no credit, so data goes straight into its task's queue, on one channel per task, and the watermarks
//! see all of it. What a channel holds above its guaranteed window is its *overflow*, which is borrowed from the budget.

use crate::clock::Absence;
use crate::id::TaskId;
use crate::message::TaskMessage;
use crate::peer::{Facts, Peer};
use crate::proto::data::Data;
use crate::proto::recv::{
    Arrival, Call, Common, Key, NewChannel, Resource, SHORTEST_SEPARATE_RUN, SessionId, Stage, Task, Tasks,
};
use crate::reason::LostReason;
use crate::shared::{Inbox, SharedTask};
use crate::stats::SessionLabel;
use crate::wake::Wakes;
use crate::wire::{ChannelNumber, Ending, LinkMessage, Tenure, messages};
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

pub(super) struct Intake {
    inbox: Arc<Inbox>,
    session: SessionId,
    pub peer: Peer,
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
    task: SharedTask,
    key: Key,
    /// As of the last look, so never too low.
    overflow: u64,
}

fn number(task: TaskId) -> ChannelNumber {
    ChannelNumber(task.0.into())
}

impl Intake {
    /// `connection` is woken for notices.
    pub fn new(
        inbox: Arc<Inbox>,
        session: SessionId,
        label: SessionLabel,
        connection: Waker,
        wakes: &mut Wakes,
    ) -> Self {
        let peer = Peer::from(Facts { address: label.peer, epoch: inbox.epoch(), ..Facts::default() });
        inbox.tasks(inbox.clock.now(), wakes).with_common(|common, _| _ = common.remotes.add(session, peer.clone()));
        inbox.attach(session, connection, label, wakes);
        let (routes, awaited, gone, control) = Default::default();
        Self { inbox, session, peer, routes, awaited, gone, overflow: 0, control, reserved: 0, discarded: 0 }
    }

    fn with_common<T>(&self, wakes: &mut Wakes, act: impl FnOnce(&mut Common, &mut Wakes) -> T) -> T {
        self.inbox.tasks(self.inbox.clock.now(), wakes).with_common(act)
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
            Arrival::Run(Data::uniform_run(self.inbox.pool.copy(run), count, uniform))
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
        let room = self.room(wakes);
        let Some(route) = self.routes.get_mut(&task) else {
            if self.open(task, now, wakes)? {
                return self.add(task, arrival, (count, cost), now, wakes);
            }
            self.discarded += count as u64;
            return Ok(());
        };
        // Half of the loan at which the connection is no longer read serves as a high mark, so the pause comes first.
        let pause_at = (room + route.overflow) / 2;
        let added = with_task(&self.inbox, route, wakes, |task, key, call| {
            if !task.has(key) {
                return Err(arrival);
            }
            task.arrive_without_credit(key, arrival, cost as u64, pause_at, call);
            Ok(task.loan(key))
        });
        match added {
            Ok(overflow) => self.overflow = self.overflow - std::mem::replace(&mut route.overflow, overflow) + overflow,
            Err(arrival) => {
                // The task may have a new queue by now.
                self.end(task, &LostReason::QueueDropped, wakes);
                return self.add(task, arrival, (count, cost), now, wakes);
            }
        }
        Ok(())
    }

    /// Says whether the task now has a route.
    fn open(&mut self, id: TaskId, now: Instant, wakes: &mut Wakes) -> Result<bool, LostReason> {
        let may_wait = !self.gone.contains(&id) && self.awaited.len() < MOST_AWAITED;
        let new = NewChannel {
            session: self.session,
            peer: &self.peer,
            number: number(id),
            source: NO_SOURCE,
            tenure: Tenure::Leased,
            credit: 0,
        };
        let (task, opened) = self.inbox.tasks(now, wakes).with_id(id, |task, call| {
            (may_wait || task.stage() == Stage::Registered).then(|| {
                let Common { places, remotes, .. } = call.server.common();
                (places.take((id, self.session), remotes).then(|| task.add(new, call)), task.stage())
            })
        });
        let Some((key, stage)) = opened else { return Ok(false) };
        self.routes.insert(id, Route { task, key: key.ok_or(LostReason::ChannelLimit)?, overflow: 0 });
        if stage == Stage::Awaited {
            self.awaited.insert(id, now + self.inbox.config.link.session_timeout);
        }
        self.gone.remove(&id);
        Ok(true)
    }

    pub fn add_control(&mut self, task: TaskId, payload: Bytes, wakes: &mut Wakes) {
        self.control.push_back(TaskMessage::control_from(&self.peer, NO_SOURCE, task, payload));
        self.queue_control(wakes);
    }

    /// Passes control messages on until their queue is crowded.
    fn queue_control(&mut self, wakes: &mut Wakes) {
        let mut waiting = std::mem::take(&mut self.control);
        self.with_common(wakes, |common, wakes| {
            while !common.control.is_crowded()
                && let Some(message) = waiting.pop_front()
            {
                common.control.push(self.session, message, wakes);
            }
        });
        self.control = waiting;
    }

    /// What the connection may add to its overflow.
    fn room(&self, wakes: &mut Wakes) -> u64 {
        self.with_common(wakes, |Common { allocator, .. }, _| {
            let (total, lent) = (allocator.total(Resource::Loans), allocator.used(Resource::Loans));
            (total / BUDGET_DIVISOR).saturating_sub(self.overflow).min(total.saturating_sub(lent))
        })
    }

    /// Whether more may be read. A connection with no overflow always may, whatever the others have done.
    pub fn has_room(&mut self, wakes: &mut Wakes) -> bool {
        if !self.control.is_empty() {
            self.queue_control(wakes);
        }
        if self.overflow > 0 && self.room(wakes) == 0 {
            let overflowing = self.routes.iter().filter(|(_, route)| route.overflow > 0);
            let tasks: Vec<_> = overflowing.map(|(task, _)| *task).collect();
            tasks.into_iter().for_each(|task| _ = self.look_at(task, wakes));
        }
        self.control.is_empty() && (self.overflow == 0 || self.room(wakes) > 0)
    }

    /// Takes room for one large message, if there is any, until [`release`](Self::release).
    pub fn reserve(&mut self, len: usize, wakes: &mut Wakes) -> bool {
        let granted = self.with_common(wakes, |Common { allocator, .. }, _| {
            allocator.used(Resource::Loans) <= allocator.total(Resource::Loans)
                && allocator.take(Resource::Reservations, len as u64, allocator.total(Resource::Reservations))
        });
        self.reserved += if granted { len as u64 } else { 0 };
        granted
    }

    /// The large message is complete. If it is a control message that still waits, it keeps its room.
    pub fn release(&mut self, wakes: &mut Wakes) {
        if self.control.is_empty() && self.reserved > 0 {
            let reserved = std::mem::take(&mut self.reserved);
            self.with_common(wakes, |common, _| common.allocator.give_back(Resource::Reservations, reserved));
        }
    }

    /// Catches up with the consumers, and passes on each pause and release. Says whether there was any news.
    pub fn collect_notices(&mut self, mut on_pause: impl FnMut(TaskId, bool), wakes: &mut Wakes) -> bool {
        let notices = self.inbox.collect_notices(self.session);
        for notice in &notices {
            match *notice {
                LinkMessage::Pause(task) => on_pause(task, true),
                LinkMessage::Release(task) => on_pause(task, false),
                LinkMessage::Grant(channel, _) | LinkMessage::Refuse { channel, .. } => {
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
        let (stage, overflow) = with_task(&self.inbox, route, wakes, |task, key, _| (task.stage(), task.loan(key)));
        self.overflow -= std::mem::replace(&mut route.overflow, overflow) - overflow;
        match stage {
            Stage::Awaited => {}
            Stage::Registered => _ = self.awaited.remove(&task),
            Stage::Gone => self.end(task, &LostReason::QueueDropped, wakes),
        }
        stage == Stage::Awaited
    }

    /// When the next task that has no queue is given up.
    pub fn deadline(&self) -> Option<Instant> {
        self.awaited.values().min().copied()
    }

    pub fn excuse(&mut self, absence: Absence) {
        self.awaited.values_mut().for_each(|due| absence.extend(due, self.inbox.config.link.session_timeout));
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
        self.release(wakes);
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
        self.discarded += with_task(&self.inbox, &route, wakes, |state, key, call| {
            let unread = if state.stage() == Stage::Awaited { state.accepted(key) } else { 0 };
            state.forget_session(self.session);
            if state.has(key) {
                state.end(key, Ending::Lost(reason.clone()), call);
            }
            call.server.common().remotes.get(self.session).into_iter().for_each(|it| it.notices.forget(number(task)));
            call.post(self.session, LinkMessage::Release(task));
            unread
        });
    }
}

fn with_task<T>(
    inbox: &Inbox,
    route: &Route,
    wakes: &mut Wakes,
    act: impl FnOnce(&mut Task, Key, &mut Call<'_>) -> T,
) -> T {
    inbox.tasks(inbox.clock.now(), wakes).with(&route.task, |task, call| act(task, route.key, call))
}

impl Drop for Intake {
    fn drop(&mut self) {
        self.inbox.detach(self.session);
    }
}
