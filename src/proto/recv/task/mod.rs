//! One task's queue: a fair merge of its channels.
//!
//! This file has the way of data in and out. `membership` adds and removes channels, and `flow` grants their credit.

mod flow;
mod membership;
mod turns;

pub(crate) use membership::NewChannel;

use super::allocator::Claims;
use super::channel::{Arrival, Key, Origin, RecvChannel, State, Taken};
use super::items::Item;
use super::notices::SessionId;
use super::reservations::Reservations;
use super::server::Call;
use super::share::Load;
use super::watermark::Watermark;
use crate::alignment::Alignment;
use crate::config::{QueueConfig, ServerConfig};
use crate::error::RecvError;
use crate::id::{ChannelId, TaskId};
use crate::proto::data::Passed;
use crate::stats::{ChannelStats, Rate, TaskStats, Traffic};
use crate::wake::{Consumers, Wait, Waiter, Wakes};
use crate::wire::{Ending, Payment, WireError, require};
use slab::Slab;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;
use turns::{QUANTUM, Turn, Turns};

/// Where a task is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    /// Senders have named the task, and get no credit until it is registered.
    Awaited,
    Registered,
    /// Its queue was dropped, or it never had one and no channel is left. The id can have another task.
    Gone,
}

pub(crate) struct Task {
    id: TaskId,
    stage: Stage,
    alignment: Alignment,
    /// Boxed, since a slab keeps the room that it once needed.
    channels: Slab<Box<RecvChannel>>,
    /// Each session's channels from each source, oldest first. Only the oldest delivers.
    pairs: BTreeMap<(SessionId, TaskId, ChannelId), usize>,
    turns: Turns,
    load: Load,
    /// The target delay from the first receive on, if the queue has none of its own.
    default_target: Option<Duration>,
    /// Whether the server may have channels that were lost before the queue came.
    may_have_missed: bool,
    budget_per_peer: Option<usize>,
    reservations: Reservations,
    claims: Claims,
    watermark: Watermark,
    paused_sessions: BTreeSet<SessionId>,
    pauses: u64,
    /// Whether the last receive found nothing.
    is_hungry: bool,
    was_taken_from: bool,
    was_pressed: bool,
    traffic: Traffic,
    rate: Rate,
    waiters: Consumers,
    /// Whether the server has closed, so that no channel will be added.
    is_closed: bool,
}

impl Task {
    pub fn new(id: TaskId, config: &ServerConfig, is_closed: bool) -> Self {
        Self {
            id,
            stage: Stage::Awaited,
            alignment: Alignment::NONE,
            channels: Slab::new(),
            pairs: BTreeMap::new(),
            turns: Turns::default(),
            load: Load::new(config),
            default_target: None,
            may_have_missed: true,
            budget_per_peer: config.budget_per_peer,
            reservations: Reservations::default(),
            claims: Claims::default(),
            watermark: Watermark::new(&QueueConfig::default()),
            paused_sessions: BTreeSet::new(),
            pauses: 0,
            is_hungry: false,
            was_taken_from: false,
            was_pressed: false,
            traffic: Traffic::default(),
            rate: Rate::default(),
            waiters: Consumers::default(),
            is_closed,
        }
    }

    pub fn id(&self) -> TaskId {
        self.id
    }

    pub fn stage(&self) -> Stage {
        self.stage
    }

    pub fn alignment(&self) -> Alignment {
        self.alignment
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    pub fn is_available(&self) -> bool {
        self.stage == Stage::Registered && !self.is_closed && !self.watermark.is_paused()
    }

    /// False once the channel has been refused.
    pub fn has(&self, key: Key) -> bool {
        self.channels.get(key.index).is_some_and(|channel| channel.origin.channel == key.channel)
    }

    fn indices(&self) -> Vec<usize> {
        self.channels.iter().map(|(index, _)| index).collect()
    }

    /// Runs `change`, which may alter what the channel has queued or whether it is deliverable.
    fn update<T>(&mut self, index: usize, change: impl FnOnce(&mut RecvChannel) -> T) -> T {
        let channel = &mut self.channels[index];
        self.load.level -= channel.level();
        let outcome = change(channel);
        self.load.level += channel.level();
        outcome
    }

    /// The task [`has`](Self::has) the channel.
    pub fn arrive(&mut self, key: Key, arrival: Arrival<'_>, call: &mut Call<'_>) -> Result<(), WireError> {
        require(self.stage == Stage::Registered, "a channel was used before it had credit")?;
        self.accept(key.index, arrival, call)
    }

    fn accept(&mut self, index: usize, arrival: Arrival<'_>, call: &mut Call<'_>) -> Result<(), WireError> {
        let (before, is_signal) = (self.channels[index].state, arrival.is_signal());
        let data = self.update(index, |channel| channel.accept(arrival, call.now))?;
        if is_signal {
            self.settle(index, self.is_hungry, call);
            return Ok(());
        }
        let channel = &mut self.channels[index];
        channel.conclude_probe(call);
        // Any other record ends the channel's request, and a reservation that it has not begun to use.
        self.reservations.leave(channel.turn.take());
        if matches!(before, State::Reserved { .. }) && channel.state != State::Receiving(Payment::Reservation) {
            self.reservations.release(index, call);
        }
        let is_sending = data.messages > 0 || matches!(channel.state, State::Asking { .. });
        self.traffic += data;
        self.observe_level(call);
        if is_sending {
            self.pause_sender(index, call);
        }
        self.settle(index, self.is_hungry, call);
        Ok(())
    }

    /// For a sender that knows no credit: takes data of this `cost`, even before there is a queue, and borrows for it
    /// come what may. A loan above `pause_at` counts as passing the high mark.
    pub fn arrive_without_credit(
        &mut self,
        key: Key,
        data: Arrival<'_>,
        cost: u64,
        pause_at: u64,
        call: &mut Call<'_>,
    ) {
        self.channels[key.index].window.overdraw(cost);
        self.channels[key.index].window.borrow_overdraft(call);
        if self.loan(key) > pause_at {
            let crossing = self.watermark.saturate(self.load.level + cost);
            self.cross(crossing, call);
        }
        let accepted = self.accept(key.index, data, call);
        debug_assert_eq!(accepted, Ok(()));
    }

    /// What the channel has borrowed, which is nothing once it is gone.
    pub fn loan(&self, key: Key) -> u64 {
        if self.has(key) { self.channels[key.index].window.loan() } else { 0 }
    }

    /// A fragment of the channel's message has arrived.
    pub fn note_fragment(&mut self, key: Key) {
        self.channels[key.index].is_active = true;
    }

    /// The next item, from the channel whose turn it is. A marker holds its channel until [`release`](Self::release).
    pub fn take(&mut self, wait: Wait<'_>, call: &mut Call<'_>) -> Poll<Result<(Key, Origin, Taken), RecvError>> {
        (self.load.consumer_has_started, self.was_taken_from) = (true, true);
        if let Wait::InLine(waiter) = wait {
            self.waiters.remove(waiter);
        }
        if let Some(target) = self.default_target.take().filter(|_| self.load.target.is_none()) {
            self.set_target(target, call);
        }
        if self.may_have_missed {
            if let Some((origin, reason)) = call.server.common().missed.take(self.id) {
                let key = Key { index: usize::MAX, channel: origin.channel };
                return Poll::Ready(Ok((key, origin, Taken::Item(Item::End(Ending::Lost(reason))))));
            }
            self.may_have_missed = false;
        }
        let turn = self.turns.next(&mut self.channels);
        self.is_hungry = turn.is_none();
        let taken = turn.and_then(|turn| {
            let (Turn::Urgent(index) | Turn::Ordinary(index)) = turn;
            let origin = self.channels[index].origin.clone();
            let taken = match turn {
                Turn::Urgent(_) => self.take_urgent(index, call)?,
                Turn::Ordinary(_) => Taken::Item(self.take_item(index, call)?),
            };
            Some((Key { index, channel: origin.channel }, origin, taken))
        });
        let Some(taken) = taken else {
            self.reserve_next(true, call);
            let is_drained = self.is_closed && self.channels.is_empty();
            return if is_drained { Poll::Ready(Err(RecvError::Closed)) } else { self.waiters.add(wait) };
        };
        Poll::Ready(Ok(taken))
    }

    /// A thread has stopped waiting. It may have been woken for a delivery, which another then has to take.
    pub fn give_up(&mut self, waiter: &Arc<Waiter>, wakes: &mut Wakes) {
        self.waiters.give_up(waiter, !self.turns.is_empty(), wakes);
    }

    /// Not before the first receive, since the same thread may still be sending what it is going to read.
    pub fn set_default_target(&mut self, target: Duration) {
        self.default_target = Some(target);
    }

    fn take_urgent(&mut self, index: usize, call: &mut Call<'_>) -> Option<Taken> {
        let channel = &mut self.channels[index];
        channel.is_listed_as_urgent = false;
        let taken = channel.take_urgent(call);
        self.settle(index, true, call);
        taken
    }

    fn take_item(&mut self, index: usize, call: &mut Call<'_>) -> Option<Item> {
        if let Some(len) = self.load.largest_batch(self.turns.ordinary.len() + 1, call.now) {
            self.channels[index].items.shorten_first(len);
        }
        let item = self.update(index, |channel| channel.take(call.now))?;
        let channel = &mut self.channels[index];
        channel.turns_owed = 0;
        match &item {
            Item::Data(data, _) => {
                channel.turns_owed = data.cost().saturating_sub(1) / QUANTUM;
                self.rate.add(data.cost(), call.now);
                self.load.note_taken(channel, data.count(), data.cost(), call.now);
            }
            Item::Progress { cost, .. } => self.load.note_taken(channel, 0, *cost, call.now),
            Item::Marker(_) | Item::End(_) => {}
        }
        channel.is_listed = false;
        channel.blocked.restart(call.now);
        if let Item::Data(_, Payment::Reservation) = item {
            self.reservations.release(index, call);
        }
        self.observe_level(call);
        if let Item::End(_) = item {
            self.remove(index, call);
            self.reserve_next(true, call);
        } else {
            self.settle(index, true, call);
            self.show_consumer_is_at_work(index, call);
        }
        Some(item)
    }

    /// Each channel's source. One that has finished, and has no urgent marker left, comes with all that it has queued.
    pub fn backlogs(&mut self) -> Vec<(TaskId, Option<Vec<Passed>>)> {
        let channels = self.channels.iter_mut().map(|(_, channel)| channel);
        channels.map(|it| (it.origin.source, it.items.view_to_end().filter(|_| it.urgent.is_empty()))).collect()
    }

    /// The marker that held the channel has been dropped.
    pub fn release(&mut self, key: Key, call: &mut Call<'_>) {
        if self.has(key) {
            self.update(key.index, |channel| channel.held_since = None);
            self.resume(key.index, call);
        }
    }

    /// The channel may have become deliverable.
    fn resume(&mut self, index: usize, call: &mut Call<'_>) {
        self.observe_level(call);
        if self.channels[index].is_waiting() {
            self.pause_sender(index, call);
        }
        self.settle(index, self.load.consumer_has_started, call);
    }

    pub fn stats(&self, channels: &mut Vec<ChannelStats>, call: &mut Call<'_>) -> TaskStats {
        let remotes = &mut call.server.common().remotes;
        channels.extend(self.channels.iter().map(|(_, channel)| {
            channel.stats(remotes.get(channel.session).map_or(channel.label, |remote| remote.label), call.now)
        }));
        let oldest = self.channels.iter().filter_map(|(_, channel)| channel.items.oldest_message()).min();
        TaskStats {
            task: self.id,
            messages: self.traffic.messages,
            bytes: self.traffic.bytes,
            queued_bytes: self.channels.iter().map(|(_, channel)| channel.queued).sum(),
            level: self.load.level,
            capacity: self.load.capacity.bytes() as u64,
            size: self.channels.iter().map(|(_, channel)| channel.size()).sum(),
            oldest: oldest.map(|arrived| call.now.saturating_duration_since(arrived)).unwrap_or_default(),
            rate: self.rate.per_second(call.now),
            paused: self.watermark.is_paused(),
            paused_remotes: self.paused_sessions.len() as u64,
            pauses: self.pauses,
        }
    }

    /// What it has carried, and how often it has paused.
    pub fn totals(&self) -> (Traffic, u64) {
        (self.traffic, self.pauses)
    }
}
