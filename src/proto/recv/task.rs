//! One task's queue: a fair merge of its channels.

use super::allocator::{Claims, Lender, Resource};
use super::channel::{Arrival, Key, RecvChannel, State, Taken};
use super::items::{Item, Origin};
use super::notices::SessionId;
use super::reservations::Reservations;
use super::server::{Call, Common};
use super::share::{Load, Spare};
use super::turns::{Turn, Turns, turns_owed_for};
use super::watermark::{Crossing, Watermark};
use super::window::{Lending, Window};
use crate::alignment::Alignment;
use crate::config::{QueueConfig, ServerConfig};
use crate::error::RecvError;
use crate::id::{ChannelId, TaskId};
use crate::peer::Peer;
use crate::proto::data::Passed;
use crate::proto::log;
use crate::proto::log::ChannelName;
use crate::reason::LostReason;
use crate::stats::{ChannelStats, Rate, SessionLabel, TaskStats, Traffic};
use crate::wake::{Consumers, Wait, Waiter, Wakes};
use crate::wire::{ChannelNumber, Ending, LinkMessage, Payment, Tenure, WireError, require};
use slab::Slab;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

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
    lets_consumer_cancel: bool,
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

/// The way of data in and out.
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
            lets_consumer_cancel: config.lets_consumers_cancel,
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

    /// Whether a consumer wants more. One of several threads may sleep on while another has found something.
    fn is_wanted(&self) -> bool {
        self.is_hungry || self.waiters.has_threads()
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
            self.settle(index, self.is_wanted(), call);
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
        self.settle(index, self.is_wanted(), call);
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
        let default_target = self.default_target.take().filter(|_| self.load.target.is_none());
        if let Some(target) = default_target.or(self.load.target.filter(|_| self.load.is_lifted)) {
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
        if let Some(len) = self.load.largest_batch(self.turns.waiting() + 1, call.now) {
            self.channels[index].items.shorten_first(len);
        }
        self.load.excuse_wait_for_data(&mut self.channels[index]);
        let item = self.update(index, |channel| channel.take(call.now))?;
        let channel = &mut self.channels[index];
        channel.turns_owed = 0;
        match &item {
            Item::Data(data, _) => {
                channel.turns_owed = turns_owed_for(data.cost());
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

    pub fn queued_bytes(&self) -> u64 {
        self.channels.iter().map(|(_, channel)| channel.queued).sum()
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
            queued_bytes: self.queued_bytes(),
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

/// What an `Open` says.
#[derive(Clone, Copy)]
pub(crate) struct NewChannel<'a> {
    pub session: SessionId,
    pub peer: &'a Peer,
    pub number: ChannelNumber,
    pub source: TaskId,
    pub tenure: Tenure,
    pub credit: u64,
}

/// How channels join it and leave it, and how it begins and ends.
impl Task {
    /// The task is [`Stage::Awaited`].
    pub fn register(&mut self, config: &QueueConfig, call: &mut Call<'_>) {
        self.stage = Stage::Registered;
        self.alignment = config.alignment();
        self.load.register(config);
        self.watermark = Watermark::new(config);
        // Otherwise a sender has to hear of the queue's terms first.
        if self.load.target.is_none() && self.alignment == Alignment::NONE {
            call.server.common().places.set_credit(self.id, self.load.guaranteed_window);
        }
        // A sender that knows no credit may have brought data already, and been paused by the default marks.
        self.observe_level(call);
        if !self.watermark.is_paused() {
            self.release_senders(call);
        }
        self.indices().into_iter().for_each(|index| self.settle(index, false, call));
    }

    /// Frees everything, and refuses the senders. Returns what was queued, to be dropped outside the lock.
    pub fn drop_queue(&mut self, call: &mut Call<'_>) -> impl Send + use<> {
        self.stage = Stage::Gone;
        self.release_senders(call);
        self.turns = Default::default();
        let common = call.server.common();
        common.allocator.withdraw(&mut self.claims);
        common.places.set_credit(self.id, 0);
        while common.missed.take(self.id).is_some() {}
        let indices = self.indices().into_iter();
        indices.map(|index| self.refuse(index, LostReason::QueueDropped, call).items).collect::<Vec<_>>()
    }

    /// Every session has ended, so the queue reports that it is closed when it runs out.
    pub fn close(&mut self, call: &mut Call<'_>) {
        self.is_closed = true;
        self.waiters.wake_all(call.wakes);
    }

    /// Ends a task that has no queue, if no channel waits for it.
    pub fn end_if_unused(&mut self, call: &mut Call<'_>) {
        if self.stage == Stage::Awaited && self.channels.is_empty() {
            self.stage = Stage::Gone;
            call.allocator().withdraw(&mut self.claims);
        }
    }

    /// Adds a channel that has a place.
    pub fn add(&mut self, new: NewChannel<'_>, call: &mut Call<'_>) -> Key {
        let label = call.server.common().remotes.get(new.session).map(|remote| remote.label).unwrap_or_default();
        let id = ChannelId::next();
        let origin = Origin { channel: id, source: new.source, target: self.id, peer: new.peer.clone() };
        let window = Window::new(self.load.guaranteed_window, new.credit);
        let mut channel = RecvChannel::new(origin, new.session, new.number, label, window);
        (channel.tenure, channel.is_behind) = (new.tenure, self.oldest_of(new.session, new.source).is_some());
        let index = self.channels.insert(channel.into());
        self.pairs.insert((new.session, new.source, id), index);
        self.load.channels += 1;
        if self.stage == Stage::Awaited && (new.credit > 0 || self.lets_consumer_cancel) {
            // There was a queue, and it has gone since.
            self.refuse(index, LostReason::QueueDropped, call);
        } else {
            self.settle(index, false, call);
        }
        Key { index, channel: id }
    }

    /// The task [`has`](Self::has) the channel.
    pub fn set_tenure(&mut self, key: Key, tenure: Tenure, call: &mut Call<'_>) {
        self.channels[key.index].tenure = tenure;
        self.channels[key.index].count_place(call);
    }

    fn oldest_of(&self, session: SessionId, source: TaskId) -> Option<usize> {
        let (&(first_session, first_source, _), &index) =
            self.pairs.range((session, source, ChannelId::FIRST)..).next()?;
        ((first_session, first_source) == (session, source)).then_some(index)
    }

    fn refuse(&mut self, index: usize, reason: LostReason, call: &mut Call<'_>) -> RecvChannel {
        let channel = self.remove(index, call);
        if channel.state != State::Ended {
            let accepted = if self.lets_consumer_cancel { channel.taken } else { channel.accepted };
            call.post(channel.session, LinkMessage::Refuse { channel: channel.number, accepted, reason });
        }
        channel
    }

    /// Queues the channel's end behind its data. The task [`has`](Self::has) the channel.
    pub fn end(&mut self, key: Key, ending: Ending, call: &mut Call<'_>) {
        let channel = &mut self.channels[key.index];
        if self.stage == Stage::Awaited {
            let origin = self.remove(key.index, call).origin;
            if let Ending::Lost(reason) = ending {
                call.server.common().missed.add(origin, reason);
            }
            return self.observe_level(call);
        }
        self.reservations.leave(channel.turn.take());
        if channel.queued_on_reservation == 0 {
            self.reservations.release(key.index, call);
        }
        let common = call.server.common();
        channel.label = common.remotes.get(channel.session).map_or(channel.label, |remote| remote.label);
        if let Ending::Lost(reason) = &ending {
            let name = ChannelName::new(channel.label, channel.number, channel.origin.source, self.id);
            log::receiver_lost(name, reason, call.wakes);
        }
        (channel.state, channel.tenure) = (State::Ended, Tenure::Finished);
        channel.window.close(channel.queued_on_credit(), call);
        channel.items.push(Item::End(ending), call.now);
        self.settle(key.index, false, call);
    }

    /// How many messages and markers the channel has brought.
    pub fn accepted(&self, key: Key) -> u64 {
        self.channels[key.index].accepted
    }

    /// Gives back all that the channel had. It waits for no turn, unless the whole task is going.
    fn remove(&mut self, index: usize, call: &mut Call<'_>) -> RecvChannel {
        let mut channel = *self.channels.remove(index);
        self.load.level -= channel.level();
        self.load.borrowers -= u64::from(channel.is_borrowing);
        channel.window.close(0, call);
        channel.count_loan(call);
        self.reservations.leave(channel.turn);
        self.reservations.release(index, call);
        self.load.channels -= 1;
        let Common { places, remotes, .. } = call.server.common();
        places.free((self.id, channel.session), channel.place, 1, remotes, call.wakes);
        self.pairs.remove(&(channel.session, channel.origin.source, channel.origin.channel));
        if let Some(next) = self.oldest_of(channel.session, channel.origin.source).filter(|_| self.stage != Stage::Gone)
        {
            self.channels[next].is_behind = false;
            self.resume(next, call);
        }
        if self.is_closed && self.channels.is_empty() {
            self.waiters.wake_all(call.wakes);
        }
        channel
    }
}

/// A channel that could not borrow enough tries again when this fraction of the budget has come back.
const RETRY_DIVISOR: u64 = 64;

/// Flow control: credit and reservations for its channels, and pauses for their senders.
impl Task {
    /// Brings a channel's turn, credit and place in line up to date, after any change to it.
    fn settle(&mut self, index: usize, consumer_is_present: bool, call: &mut Call<'_>) {
        let channel = &mut self.channels[index];
        channel.count_place(call);
        if self.stage != Stage::Registered {
            return;
        }
        for _ in 0..self.turns.list(index, channel) {
            self.waiters.wake_one(call.wakes);
        }
        self.grant(index, consumer_is_present, call);

        // With nothing queued ahead, a reserved message can always be delivered, which frees the room again.
        let channel = &mut self.channels[index];
        let needs_room = channel.is_waiting() && channel.window.is_demand_large();
        match channel.state {
            State::Asking { len, .. } if needs_room && !channel.items.has_more_than_progress() => {
                channel.turn.get_or_insert_with(|| self.reservations.join(index, len));
            }
            _ => self.reservations.leave(channel.turn.take()),
        }
        self.reserve_next(consumer_is_present || self.is_wanted(), call);
    }

    fn grant(&mut self, index: usize, consumer_is_present: bool, call: &mut Call<'_>) {
        let channel = &mut self.channels[index];
        self.load.borrowers -= u64::from(channel.is_borrowing);
        let mut share = self.load.share_of(channel, consumer_is_present, call.now);
        if let Some(budget) = self.budget_per_peer.filter(|_| channel.window.is_pressed()) {
            // The server's lock is ours from here on, so no other task can lend the same room.
            let others =
                call.server.common().remotes.loans_of_worker(channel.session).saturating_sub(channel.window.loan());
            let room = (budget as u64).saturating_sub(others);
            share.terms.largest = share.terms.largest.min(self.load.guaranteed_window.saturating_add(room));
        }
        let (was_blocked, old_limit) = (channel.window.is_blocked(), channel.window.limit());
        if channel.state == State::Ended {
            channel.window.repay(call);
        } else if channel.window.review(share.terms, call) | channel.markers.grant() || !channel.has_had_a_grant() {
            channel.grant.is_placed = self.alignment != Alignment::NONE;
            channel.post_share(&share, call);
            if was_blocked && !channel.window.is_blocked() {
                channel.estimate.start_probe(old_limit, call.now);
            }
            if self.load.spare_of(channel, call.now) != Spare::Little {
                call.request_sweep();
            }
        }
        channel.count_loan(call);
        channel.blocked.run_if(channel.is_blocked(), call.now);
        // One that only wants a loan counts too, so that the others shrink to make room for it.
        channel.is_borrowing = (channel.window.is_enlarged() || channel.window.is_pressed()) && !channel.is_held();
        self.load.borrowers += u64::from(channel.is_borrowing);

        if channel.window.is_pressed() && !channel.is_held() {
            self.was_pressed = true;
            call.request_sweep();
        }
        let may_grow = share.terms.lending != Lending::Frozen && channel.window.size() < share.terms.largest;
        if channel.window.is_blocked() && may_grow {
            let allocator = call.allocator();
            let step = (allocator.total(Resource::Loans) / RETRY_DIVISOR).max(1);
            // Whole steps, so that the claim seldom changes.
            if let Some(steps) = (allocator.used(Resource::Loans) / step).checked_sub(1) {
                allocator.wait(&mut self.claims, self.id, Resource::Loans, steps * step);
            }
        }
    }

    /// Puts the channels under a target delay, and has their senders stop filling their buffers.
    fn set_target(&mut self, target: Duration, call: &mut Call<'_>) {
        (self.load.target, self.load.is_lifted) = (Some(target), false);
        call.server.common().places.set_credit(self.id, 0);
        call.request_sweep();
        for (_, channel) in &mut self.channels {
            channel.grant.recalls += 1;
            channel.post_share(&self.load.share_of(channel, true, call.now), call);
        }
    }

    /// The consumer itself waits for `session` to deliver, so a target would leave it no room until the next receive.
    pub fn lift_target_for(&mut self, session: SessionLabel, call: &mut Call<'_>) {
        let is_sending = || self.channels.iter().any(|(_, channel)| channel.label.digest == session.digest);
        if self.load.target.is_none() || self.load.is_lifted || session.digest.is_none() || !is_sending() {
            return;
        }
        self.load.is_lifted = true;
        for index in self.indices() {
            self.settle(index, false, call);
            let channel = &mut self.channels[index];
            channel.post_share(&self.load.share_of(channel, false, call.now), call);
        }
    }

    /// Repeats the channel's credit, so that its sender can tell a slow consumer from one that has stopped.
    fn show_consumer_is_at_work(&mut self, index: usize, call: &mut Call<'_>) {
        let channel = &mut self.channels[index];
        if channel.is_owed_a_sign(call.now) {
            channel.post_share(&self.load.share_of(channel, true, call.now), call);
        }
    }

    fn reserve_next(&mut self, consumer_is_present: bool, call: &mut Call<'_>) {
        while self.reservations.has_next(|index| {
            // It may never have had a grant to time.
            let channel = &mut self.channels[index];
            channel.estimate.learn_round_trip(None, call.server.common().remotes.get(channel.session));
            self.load.reservable(channel, call.now)
        }) {
            match self.reservations.serve_next(consumer_is_present, call.allocator()) {
                Some(Ok(index)) => self.announce_reservation(index, call),
                Some(Err(fits_at)) => {
                    return call.allocator().wait(&mut self.claims, self.id, Resource::Reservations, fits_at);
                }
                None => return,
            }
        }
    }

    fn announce_reservation(&mut self, index: usize, call: &mut Call<'_>) {
        let channel = &mut self.channels[index];
        (channel.turn, channel.is_active) = (None, true);
        channel.window.withdraw_demand();
        channel.blocked.run_if(false, call.now);
        if let State::Asking { ticket, len } = channel.state {
            channel.state = State::Reserved { len };
            channel.estimate.start_probe(channel.window.limit(), call.now);
            channel.grant.reserved = ticket;
            channel.post_grant(call);
        }
        if self.reservations.is_contested(index) {
            call.request_sweep();
        }
    }

    /// The allocator has something that the task was waiting for.
    pub fn on_room(&mut self, resource: Resource, call: &mut Call<'_>) {
        match resource {
            Resource::Reservations => self.reserve_next(self.is_wanted(), call),
            Resource::Loans => {
                let mut blocked = self.indices();
                blocked.retain(|&index| self.channels[index].window.is_blocked());
                blocked.into_iter().for_each(|index| self.settle(index, self.is_wanted(), call));
            }
        }
    }

    fn observe_level(&mut self, call: &mut Call<'_>) {
        let crossing = self.watermark.observe(self.load.level);
        self.cross(crossing, call);
    }

    fn cross(&mut self, crossing: Option<Crossing>, call: &mut Call<'_>) {
        match crossing {
            None => {}
            Some(Crossing::Pause) => {
                self.pauses += 1;
                log::task_paused(self.id, self.load.level, call.wakes);
                // A sender that waits for credit is sending to the task too, though nothing more will arrive from it.
                for index in self.indices() {
                    if self.channels[index].is_waiting() {
                        self.pause_sender(index, call);
                    }
                }
            }
            Some(Crossing::Release) => {
                log::task_released(self.id, self.load.level, call.wakes);
                self.release_senders(call);
            }
        }
    }

    /// Tells the channel's session once, if the task is paused.
    fn pause_sender(&mut self, index: usize, call: &mut Call<'_>) {
        let session = self.channels[index].session;
        if self.watermark.is_paused() && self.paused_sessions.insert(session) {
            call.post(session, LinkMessage::Pause(self.id));
        }
    }

    fn release_senders(&mut self, call: &mut Call<'_>) {
        for session in std::mem::take(&mut self.paused_sessions) {
            call.post(session, LinkMessage::Release(self.id));
        }
    }

    /// Lets go of a session that is over.
    pub fn forget_session(&mut self, session: SessionId) {
        self.paused_sessions.remove(&session);
    }

    /// Recalls what has been idle since the last sweep or is stale, and pauses a task that is stuck below its high mark.
    /// The shared channels of the sessions in `retiring` have to give up their places.
    pub fn sweep(&mut self, budget_is_scarce: bool, retiring: &BTreeSet<SessionId>, call: &mut Call<'_>) {
        let is_pressed =
            std::mem::take(&mut self.was_pressed) || self.channels.iter().any(|(_, channel)| channel.is_waiting());
        let (mut look_again, mut is_stuck) = (false, false);
        for (index, channel) in &mut self.channels {
            let was_active = std::mem::take(&mut channel.is_active);
            if channel.is_unread && channel.items.is_empty() && !was_active && self.stage == Stage::Registered {
                channel.is_unread = false;
                channel.count_place(call);
            }
            // Once its message is complete, only the consumer can free a reservation.
            let hogs_reservation = self.reservations.is_contested(index) && channel.queued_on_reservation == 0;
            let hogs_loan = channel.window.has_spare() && (is_pressed || budget_is_scarce);
            let (hogs, spare) = (hogs_reservation || hogs_loan, self.load.spare_of(channel, call.now));
            look_again |= spare == Spare::Earned || was_active && (hogs || spare == Spare::Stale);
            let recalls = spare == Spare::Stale || hogs && !was_active;
            let retires = channel.may_be_retired(call.now) && retiring.contains(&channel.session);
            if retires || recalls && channel.has_had_a_grant() {
                channel.grant.recalls += u64::from(recalls);
                channel.grant.is_retired |= retires;
                channel.post_grant(call);
            }
            if hogs_reservation && !was_active {
                self.reservations.set_aside(index);
            }
            is_stuck |= channel.is_waiting() && channel.queued > 0;
        }
        self.reserve_next(self.is_wanted(), call);
        if self.is_wanted() && self.turns.is_empty() {
            let Common { places, remotes, .. } = call.server.common();
            let has_channel = |session, source| self.oldest_of(session, source).is_some();
            places.serve_idle_consumer(self.id, has_channel, remotes, call.wakes);
        }
        let was_taken_from = std::mem::take(&mut self.was_taken_from);
        if is_stuck && !self.watermark.is_paused() {
            look_again |= was_taken_from;
            let crossing = (!was_taken_from).then(|| self.watermark.saturate(self.load.level));
            self.cross(crossing.flatten(), call);
        }
        if look_again {
            call.request_sweep();
        }
    }
}
