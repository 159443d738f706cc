//! One task's queue: a fair merge of its channels, and the flow control that follows from what it holds.

use super::Key;
use super::channel::{RecvChannel, Request};
use super::commons::Commons;
use super::delivery::Origin;
use super::items::{Data, Item};
use super::remote::{Remote, RemoteId};
use super::slot::Slot;
use crate::config::QueueConfig;
use crate::id::TaskId;
use crate::proto::{Crossing, Lending, Terms, Watermark};
use crate::queue::{Waiters, Wakes, events};
use crate::reason::LostReason;
use crate::stats::{ChannelStats, TaskStats, Traffic};
use crate::wire::{Ending, LinkMessage, MARKER_OVERHEAD, Payment, Ticket, WireError, messages, require};
use bytes::Bytes;
use slab::Slab;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

/// What the wire brings to a channel.
pub(super) enum Arrival<'a> {
    ShortRun {
        run: &'a [u8],
        count: usize,
    },
    Run(Data),
    Begin {
        len: usize,
        payment: Payment,
    },
    /// The message that was begun.
    Complete {
        payload: Bytes,
        payment: Payment,
    },
    Marker(Bytes),
    Blocked {
        ticket: Ticket,
        len: usize,
        backlog: u64,
    },
    Forfeit(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    /// Senders have named the task, and get no credit until it is registered.
    Awaited,
    Registered,
    Dropped,
}

pub(super) struct Task {
    id: TaskId,
    commons: Arc<Commons>,
    pub stage: Stage,
    capacity: u64,
    channels: Slab<RecvChannel>,
    /// The unheld channels that have something, in the order of their turns.
    round: VecDeque<Key>,
    /// The data queued on unheld channels.
    level: u64,
    watermark: Watermark,
    paused_remotes: BTreeMap<RemoteId, Arc<Remote>>,
    /// How many unheld channels have more than their guaranteed window.
    borrowers: u64,
    slot: Slot,
    consumer_has_started: bool,
    /// Whether the last receive found nothing.
    hungry: bool,
    taken_since_sweep: bool,
    pressed_since_sweep: bool,
    pub pauses: u64,
    pub traffic: Traffic,
    pub waiters: Waiters,
    /// Whether the server has closed, so that no channel will be added.
    pub closed: bool,
}

impl Task {
    pub fn new(id: TaskId, commons: Arc<Commons>) -> Self {
        Self {
            id,
            commons,
            stage: Stage::Awaited,
            capacity: 0,
            channels: Slab::new(),
            round: VecDeque::new(),
            level: 0,
            watermark: Watermark::new(&QueueConfig::default()),
            paused_remotes: BTreeMap::new(),
            borrowers: 0,
            slot: Slot::default(),
            consumer_has_started: false,
            hungry: false,
            taken_since_sweep: false,
            pressed_since_sweep: false,
            pauses: 0,
            traffic: Traffic::default(),
            waiters: Waiters::default(),
            closed: false,
        }
    }

    pub fn has_channels(&self) -> bool {
        !self.channels.is_empty()
    }

    pub fn is_paused(&self) -> bool {
        self.watermark.is_paused()
    }

    fn keys(&self) -> Vec<Key> {
        self.channels.iter().map(|(key, _)| Key(key)).collect()
    }

    pub fn register(&mut self, config: &QueueConfig, wakes: &mut Wakes) {
        (self.stage, self.capacity, self.watermark) =
            (Stage::Registered, config.capacity as u64, Watermark::new(config));
        // A sender that knows no credit may have brought data already, and been paused by the default marks.
        self.observe_level(wakes);
        if !self.is_paused() {
            self.release_remotes(wakes);
        }
        self.keys().into_iter().for_each(|key| self.settle(key, false, wakes));
    }

    /// Frees everything, and refuses the senders.
    pub fn drop_queue(&mut self, wakes: &mut Wakes) {
        self.stage = Stage::Dropped;
        self.release_remotes(wakes);
        for key in self.keys() {
            let channel = self.remove(key);
            if !channel.ended {
                let (accepted, reason) = (channel.accepted, LostReason::QueueDropped);
                channel.remote.post(LinkMessage::Refuse { channel: channel.number, accepted, reason }, wakes);
            }
        }
        self.round.clear();
    }

    /// The caller has counted the channel in `Commons::channels`.
    pub fn add(&mut self, channel: RecvChannel, wakes: &mut Wakes) -> Key {
        let key = Key(self.channels.insert(channel));
        self.settle(key, false, wakes);
        key
    }

    fn remove(&mut self, key: Key) -> RecvChannel {
        let mut channel = self.channels.remove(key.0);
        channel.window.close(0, &self.commons.budget);
        self.slot.leave(channel.place);
        self.slot.release(key, &self.commons.reserved);
        self.commons.channels.repay(1);
        channel
    }

    pub fn arrive(&mut self, key: Key, arrival: Arrival<'_>, wakes: &mut Wakes) -> Result<(), WireError> {
        require(self.stage == Stage::Registered, "a channel was used before it had credit")?;
        self.accept(key, arrival, wakes)
    }

    fn accept(&mut self, key: Key, arrival: Arrival<'_>, wakes: &mut Wakes) -> Result<(), WireError> {
        if let Arrival::Begin { len, payment: Payment::Reservation } = arrival {
            require(self.slot.begin(key, len), "a message was begun without its reservation")?;
        }
        self.void_request(key);
        let channel = &mut self.channels[key.0];
        channel.active = true;
        let mut data = Traffic::default();
        match arrival {
            Arrival::ShortRun { run, count } => {
                data = Traffic { messages: count as u64, bytes: run.len() as u64 };
                channel.window.receive(data.bytes)?;
                channel.items.join(run, count);
            }
            Arrival::Run(run) => {
                data = Traffic { messages: run.count() as u64, bytes: run.cost() };
                channel.window.receive(data.bytes)?;
                channel.items.push(Item::Data(run, Payment::Credit));
            }
            Arrival::Begin { len, payment: Payment::Credit } => {
                channel.window.receive(messages::encoded_len(len) as u64)?
            }
            Arrival::Begin { .. } => {}
            Arrival::Complete { payload, payment } => {
                let message = Data::Message(payload);
                data = Traffic { messages: 1, bytes: message.cost() };
                channel.queued_in_slot += if payment == Payment::Reservation { data.bytes } else { 0 };
                channel.items.push(Item::Data(message, payment));
            }
            Arrival::Marker(payload) => {
                channel.markers.receive(payload.len() as u64 + MARKER_OVERHEAD)?;
                channel.accepted += 1;
                channel.items.push(Item::Marker(payload));
            }
            Arrival::Blocked { ticket, len, backlog } => {
                channel.window.demand(messages::encoded_len(len) as u64, backlog);
                channel.request = Some(Request { ticket, len });
            }
            Arrival::Forfeit(credit) => channel.window.forfeit(credit)?,
        }
        channel.accepted += data.messages;
        channel.traffic += data;
        channel.queued += data.bytes;
        self.traffic += data;
        self.level += if channel.held { 0 } else { data.bytes };
        let is_sending = data.messages > 0 || channel.request.is_some();
        self.observe_level(wakes);
        if is_sending && self.is_paused() {
            self.pause_remote(key, wakes);
        }
        self.settle(key, self.hungry, wakes);
        Ok(())
    }

    /// A piece of the channel's message has arrived.
    pub fn note_progress(&mut self, key: Key) {
        if let Some(channel) = self.channels.get_mut(key.0) {
            channel.active = true;
        }
    }

    /// Any record ends the channel's request, and a reservation that it has not begun to use.
    fn void_request(&mut self, key: Key) {
        let channel = &mut self.channels[key.0];
        if channel.request.take().is_none() {
            return;
        }
        if channel.window.is_blocked() {
            channel.window.withdraw_demand();
        }
        self.slot.leave(channel.place.take());
        if self.slot.is_unused_by(key) {
            self.slot.release(key, &self.commons.reserved);
        }
    }

    pub fn end(&mut self, key: Key, ending: Ending, wakes: &mut Wakes) {
        if self.stage == Stage::Awaited {
            // It carried nothing and no consumer has heard of it. Kept, it would count against the limit for good.
            self.remove(key);
            return;
        }
        self.void_request(key);
        let channel = &mut self.channels[key.0];
        if channel.queued_in_slot == 0 {
            self.slot.release(key, &self.commons.reserved);
        }
        if let Ending::Lost(reason) = &ending {
            events::receiver_lost(channel.name(), reason, wakes);
        }
        channel.ended = true;
        channel.window.close(channel.queued - channel.queued_in_slot, &self.commons.budget);
        channel.items.push(Item::End(ending));
        self.settle(key, false, wakes);
    }

    /// The next item, from the channel whose turn it is. A marker holds its channel until `release_hold`.
    pub fn take(&mut self, wakes: &mut Wakes) -> Option<(Key, Origin, Item)> {
        let next = self.round.pop_front().and_then(|key| Some((key, self.channels[key.0].items.pop()?)));
        self.hungry = next.is_none();
        (self.consumer_has_started, self.taken_since_sweep) = (true, true);
        let Some((key, item)) = next else {
            self.offer_slot(true, wakes);
            return None;
        };
        let channel = &mut self.channels[key.0];
        let origin = channel.origin;
        channel.listed = false;
        match &item {
            Item::Data(data, payment) => {
                channel.queued -= data.cost();
                self.level -= data.cost();
                if *payment == Payment::Credit {
                    channel.window.consume(data.cost());
                } else {
                    channel.queued_in_slot = 0;
                    self.slot.release(key, &self.commons.reserved);
                }
            }
            Item::Marker(payload) => {
                channel.markers.consume(payload.len() as u64 + MARKER_OVERHEAD);
                channel.held = true;
                self.level -= channel.queued;
            }
            Item::End(_) => _ = self.remove(key),
        }
        self.observe_level(wakes);
        if self.channels.contains(key.0) {
            self.settle(key, true, wakes);
        } else if self.closed {
            self.waiters.wake_all(wakes);
        }
        self.offer_slot(true, wakes);
        Some((key, origin, item))
    }

    pub fn release_hold(&mut self, key: Key, wakes: &mut Wakes) {
        let Some(channel) = self.channels.get_mut(key.0) else { return };
        channel.held = false;
        self.level += channel.queued;
        self.observe_level(wakes);
        if self.is_paused() && self.channels[key.0].is_waiting() {
            self.pause_remote(key, wakes);
        }
        self.settle(key, true, wakes);
    }

    /// Brings a channel's turn, credit and place in line up to date, after any change to it.
    fn settle(&mut self, key: Key, consumer_is_present: bool, wakes: &mut Wakes) {
        if self.stage != Stage::Registered {
            return;
        }
        // However many send to a task, about one more capacity waits at their ends. Until the consumer starts they
        // may buffer all they can, since the same thread may be going to read.
        let lead = if self.consumer_has_started { self.capacity / self.channels.len() as u64 } else { u64::MAX };
        let channel = &mut self.channels[key.0];
        if !channel.listed && !channel.held && !channel.items.is_empty() {
            channel.listed = true;
            self.round.push_back(key);
            self.waiters.wake_all(wakes);
        }

        let (config, budget) = (&self.commons.config, &self.commons.budget);
        self.borrowers -= u64::from(channel.borrowing);
        if channel.ended {
            channel.window.repay(budget);
        } else {
            let lending = if self.watermark.is_paused() {
                Lending::Stopped
            } else if channel.held {
                Lending::Frozen
            } else if consumer_is_present && channel.queued == 0 {
                Lending::KeepingUp
            } else {
                Lending::Backlogged
            };
            let share = config.guaranteed_window as u64 + self.capacity / (self.borrowers + 1);
            let terms = Terms { lending, largest: share.min(config.max_window as u64) };
            if channel.window.review(terms, budget) | channel.markers.grant() {
                channel.post_credit(lead, wakes);
            }
        }
        channel.blocked.run_if(channel.window.is_blocked());
        channel.borrowing = channel.window.is_enlarged() && !channel.held;
        self.borrowers += u64::from(channel.borrowing);

        if channel.window.is_pressed() && !channel.held {
            self.pressed_since_sweep = true;
            self.commons.request_sweep(wakes);
        }
        // With nothing queued ahead, a reserved message can always be delivered, which frees the slot again.
        match channel.request.filter(|_| channel.is_waiting() && channel.items.is_empty()) {
            Some(request) => _ = channel.place.get_or_insert_with(|| self.slot.join(key, request.len)),
            None => self.slot.leave(channel.place.take()),
        }
        self.offer_slot(consumer_is_present || self.hungry, wakes);
    }

    fn offer_slot(&mut self, consumer_is_present: bool, wakes: &mut Wakes) {
        let Some(key) = self.slot.offer(consumer_is_present, &self.commons.reserved) else { return };
        let channel = &mut self.channels[key.0];
        (channel.place, channel.active) = (None, true);
        channel.window.withdraw_demand();
        channel.blocked.stop();
        if let Some(Request { ticket, .. }) = channel.request {
            channel.remote.post(LinkMessage::Reserved { channel: channel.number, ticket }, wakes);
        }
        if self.slot.is_contested(key) {
            self.commons.request_sweep(wakes);
        }
    }

    fn observe_level(&mut self, wakes: &mut Wakes) {
        let crossing = self.watermark.observe(self.level);
        self.cross(crossing, wakes);
    }

    fn cross(&mut self, crossing: Option<Crossing>, wakes: &mut Wakes) {
        match crossing {
            None => {}
            Some(Crossing::Pause) => {
                self.pauses += 1;
                events::task_paused(self.id, self.level, wakes);
                // A remote that waits for credit is sending to the task too, though nothing more will arrive from it.
                for key in self.keys() {
                    if self.channels[key.0].is_waiting() {
                        self.pause_remote(key, wakes);
                    }
                }
            }
            Some(Crossing::Release) => {
                events::task_released(self.id, self.level, wakes);
                self.release_remotes(wakes);
                let mut pressed = self.keys();
                pressed.retain(|key| self.channels[key.0].window.is_pressed());
                // The first to ask get the most, so they take turns at being first.
                let first = self.pauses as usize % pressed.len().max(1);
                pressed.rotate_left(first);
                pressed.into_iter().for_each(|key| self.settle(key, true, wakes));
            }
        }
    }

    fn pause_remote(&mut self, key: Key, wakes: &mut Wakes) {
        let remote = &self.channels[key.0].remote;
        self.paused_remotes.entry(remote.id).or_insert_with(|| {
            remote.post(LinkMessage::Pause(self.id), wakes);
            remote.clone()
        });
    }

    fn release_remotes(&mut self, wakes: &mut Wakes) {
        for remote in std::mem::take(&mut self.paused_remotes).into_values() {
            remote.post(LinkMessage::Release(self.id), wakes);
        }
    }

    /// Lets go of a remote whose session is over.
    pub fn forget_remote(&mut self, remote: RemoteId) {
        self.paused_remotes.remove(&remote);
    }

    /// Recalls what has been idle since the last sweep, and pauses a task that is stuck below its high mark.
    pub fn sweep(&mut self, budget_is_scarce: bool, wakes: &mut Wakes) {
        let is_pressed = std::mem::take(&mut self.pressed_since_sweep)
            || self.channels.iter().any(|(_, channel)| channel.is_waiting());
        let (mut look_again, mut is_stuck) = (false, false);
        for (key, channel) in &mut self.channels {
            let was_active = std::mem::take(&mut channel.active);
            // Once its message is complete, only the consumer can free the slot.
            let hogs_slot = self.slot.is_contested(Key(key)) && channel.queued_in_slot == 0;
            let hogs_loan = channel.window.has_spare() && (is_pressed || budget_is_scarce);
            if was_active {
                look_again |= hogs_slot || hogs_loan;
            } else if hogs_slot || hogs_loan {
                channel.remote.post(LinkMessage::Recall(channel.number), wakes);
                if hogs_slot {
                    self.slot.set_aside(Key(key));
                }
            }
            is_stuck |= channel.is_waiting() && channel.queued > 0;
        }
        self.offer_slot(self.hungry, wakes);
        let was_taken_from = std::mem::take(&mut self.taken_since_sweep);
        if is_stuck && !self.is_paused() {
            look_again |= was_taken_from;
            let crossing = (!was_taken_from).then(|| self.watermark.saturate(self.level));
            self.cross(crossing.flatten(), wakes);
        }
        if look_again {
            self.commons.request_sweep(wakes);
        }
    }

    pub fn stats(&self, channels: &mut Vec<ChannelStats>) -> TaskStats {
        channels.extend(self.channels.iter().map(|(_, channel)| channel.stats()));
        TaskStats {
            task: self.id,
            messages: self.traffic.messages,
            bytes: self.traffic.bytes,
            queued_bytes: self.channels.iter().map(|(_, channel)| channel.queued).sum(),
            level: self.level,
            capacity: self.capacity,
            paused: self.is_paused(),
            paused_remotes: self.paused_remotes.len() as u64,
            pauses: self.pauses,
        }
    }
}

/// For senders that know no credit.
#[cfg(feature = "jstorm")]
impl Task {
    /// Takes data of this `cost`, even before there is a queue. `room` is the loan at which its sender will no longer be
    /// read. Half of it serves as a high mark, so that the pause comes first.
    pub fn arrive_without_credit(&mut self, key: Key, data: Arrival<'_>, cost: u64, room: u64, wakes: &mut Wakes) {
        self.channels[key.0].window.overdraw(cost, &self.commons.budget);
        if self.loan(key) > room / 2 {
            let crossing = self.watermark.saturate(self.level + cost);
            self.cross(crossing, wakes);
        }
        let accepted = self.accept(key, data, wakes);
        debug_assert_eq!(accepted, Ok(()));
    }

    /// What the channel has borrowed, which is nothing once the queue is dropped.
    pub fn loan(&self, key: Key) -> u64 {
        self.channels.get(key.0).map_or(0, |channel| channel.window.loan())
    }

    /// Removes a channel whose queue never came, and counts its messages.
    pub fn discard(&mut self, key: Key, wakes: &mut Wakes) -> u64 {
        let channel = self.remove(key);
        self.level -= channel.queued;
        self.observe_level(wakes);
        channel.accepted
    }
}
