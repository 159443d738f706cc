//! A client's table of channels: how they come and go, and their turns at the connection.

use super::channel::{Common, Filled, SendChannel, State, Visit};
use super::outcome::{ChannelRef, Loss, Point};
use super::schedule::Need;
use super::sink::Sink;
use super::targets::Step;
use crate::clock::Absence;
use crate::id::{IdMap, TaskId};
use crate::reason::LostReason;
use crate::stats::{ChannelStats, Traffic};
use crate::wake::{Wait, WaitList, Wakes};
use crate::wire::{ChannelNumber, Places, Record};
use std::collections::VecDeque;
use std::task::Poll;
use std::time::{Duration, Instant};

/// Every channel whose end the server does not hold yet.
#[derive(Default)]
pub(super) struct Channels {
    by_number: IdMap<ChannelNumber, Box<SendChannel>>,
    next_number: ChannelNumber,
    /// Those who wait until there can be another channel.
    openers: WaitList,
    /// When each channel gives up on its task's queue, soonest first.
    awaiting_queue: VecDeque<(Instant, ChannelNumber)>,
    queue_timeout: Duration,
    /// Refused channels, which the server remembers until it hears that we know.
    dismissals: Vec<ChannelNumber>,
    /// What channels that are gone carried.
    past_traffic: Traffic,
}

impl Channels {
    pub fn new(queue_timeout: Duration) -> Self {
        Self { queue_timeout, ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.by_number.is_empty()
    }

    pub fn get(&mut self, number: ChannelNumber) -> Option<&mut SendChannel> {
        self.by_number.get_mut(&number).map(|channel| &mut **channel)
    }

    /// The channel that a notice names. That may have crossed the channel's end.
    pub fn opened(&mut self, number: ChannelNumber) -> Option<&mut SendChannel> {
        self.get(number).filter(|channel| channel.state() != State::Unopened)
    }

    /// In no order.
    pub fn iter(&mut self) -> impl Iterator<Item = &mut SendChannel> {
        self.by_number.values_mut().map(|channel| &mut **channel)
    }

    pub fn oldest_first(&mut self) -> Vec<&mut SendChannel> {
        let mut channels: Vec<_> = self.iter().collect();
        channels.sort_unstable_by_key(|channel| channel.name().number());
        channels
    }

    /// A channel that is past the server's limit is lost from the start, and the server never hears of it.
    pub fn add(
        &mut self,
        pair: (TaskId, TaskId),
        is_leased: bool,
        wait: Wait<'_>,
        common: &mut Common,
    ) -> Poll<ChannelRef> {
        let (number, targets) = (self.next_number, &mut common.targets);
        // A channel that its consumer has cancelled gives its place up with no help from its user.
        if common.guaranteed_window.is_some() && !common.lets_consumers_cancel && targets.is_at_limit(pair.1) {
            self.next_number.0 += 1;
            let (name, reason, nothing) = (ChannelRef::new(number), LostReason::ChannelLimit, Point::default());
            name.set_lost_reason(&reason);
            name.set_loss(Loss {
                reason,
                accepted: 0,
                confirmed: nothing,
                last: nothing,
                shortfall: Default::default(),
            });
            return Poll::Ready(name);
        }
        if targets.is_full(pair.1) {
            return self.openers.add(wait);
        }
        self.next_number.0 += 1;
        let channel = SendChannel::new(number, pair, is_leased, targets);
        targets.add(pair, number, channel.tenure());
        common.schedule.request(Need::Soon);
        Poll::Ready(self.by_number.entry(number).or_insert(channel.into()).name().clone())
    }

    pub fn wake_openers(&mut self, wakes: &mut Wakes) {
        self.openers.wake_all(wakes);
    }

    fn forget(&mut self, number: ChannelNumber, visit: &mut Visit<'_>) {
        self.by_number
            .remove(&number)
            .into_iter()
            .for_each(|channel| self.past_traffic += channel.forget(visit.common));
        self.wake_openers(visit.wakes);
    }

    /// The session is over.
    pub fn fail(&mut self, reason: &LostReason, visit: &mut Visit<'_>) {
        let numbers: Vec<_> = self.oldest_first().iter().map(|channel| channel.name().number()).collect();
        numbers.into_iter().for_each(|number| self.give_up(number, reason, 0, visit));
    }

    fn give_up(&mut self, number: ChannelNumber, reason: &LostReason, accepted: u64, visit: &mut Visit<'_>) {
        self.get(number).into_iter().for_each(|channel| channel.fail(reason, accepted, visit));
        self.forget(number, visit);
    }

    pub fn on_refusal(&mut self, number: ChannelNumber, reason: &LostReason, accepted: u64, visit: &mut Visit<'_>) {
        if self.opened(number).is_some() {
            self.give_up(number, reason, accepted, visit);
            self.dismissals.push(number);
            visit.common.schedule.request(Need::Soon);
        }
    }

    /// A refusal fails the channels that have nothing to lose. The others go on waiting.
    pub fn on_places(&mut self, task: TaskId, places: Places, visit: &mut Visit<'_>) {
        let mut refused = visit.common.targets.on_answer(task, places);
        refused.retain(|&number| {
            self.get(number).is_some_and(|channel| {
                channel.wake(visit);
                channel.is_unused()
            })
        });
        visit.common.targets.withdraw(task, &refused);
        refused.into_iter().for_each(|number| self.give_up(number, &LostReason::ChannelLimit, 0, visit));
        if places.is_refused {
            self.wake_openers(visit.wakes);
        }
        visit.common.schedule.request(Need::Soon);
    }

    pub fn confirm(&mut self, number: ChannelNumber, point: Point, visit: &mut Visit<'_>) {
        if self.get(number).is_some_and(|channel| channel.confirm(point, visit)) {
            self.forget(number, visit);
        }
    }

    /// Call it whenever a loan may have been repaid.
    pub fn offer_budget(&mut self, visit: &mut Visit<'_>) {
        while let Some(number) = visit.common.budget.next_served() {
            self.get(number).into_iter().for_each(|channel| channel.wake(visit));
        }
    }

    /// Writes the urgent markers that have credit.
    pub fn write_urgent(&mut self, sink: &mut impl Sink, filled: &mut Filled, visit: &mut Visit<'_>) {
        while sink.room() > 0
            && let Some(number) = visit.common.urgent.pop_first()
        {
            self.get(number).into_iter().for_each(|channel| channel.write_urgent(sink, filled, visit));
        }
    }

    /// Opens what can be opened, and gives each channel that has something one turn.
    pub fn write(&mut self, sink: &mut impl Sink, filled: &mut Filled, visit: &mut Visit<'_>) {
        // Before any `Open`, so that the server never counts more channels than we do.
        while sink.room() > 0
            && let Some(channel) = self.dismissals.pop()
        {
            sink.record(&Record::Dismiss { channel });
        }
        while sink.room() > 0
            && let Some(step) = visit.common.targets.next_step()
        {
            match step {
                Step::Ask(task, ask) => sink.record(&Record::Ask(task, ask)),
                Step::Open { channel, credit } => self.open(channel, credit, sink, visit),
            }
        }
        visit.common.schedule.absorb();
        for _ in 0..visit.common.schedule.round_len() {
            let Some(number) = (sink.room() > 0).then(|| visit.common.schedule.next_turn()).flatten() else { break };
            self.get(number).into_iter().for_each(|channel| channel.write(sink, filled, visit));
        }
        visit.common.schedule.end_pass(filled.data, sink.room() == 0, visit.now);
        if !self.dismissals.is_empty() || visit.common.targets.is_due() || !visit.common.urgent.is_empty() {
            visit.common.schedule.request(Need::Soon);
        }
    }

    fn open(&mut self, number: ChannelNumber, credit: u64, sink: &mut impl Sink, visit: &mut Visit<'_>) {
        self.get(number).into_iter().for_each(|channel| channel.open(credit, sink, visit));
        if self.awaiting_queue.len() > 2 * self.by_number.len() {
            let is_waiting = |number| self.by_number.get(&number).is_some_and(|it| it.state() == State::AwaitingQueue);
            self.awaiting_queue.retain(|(_, number)| is_waiting(*number));
        }
        self.awaiting_queue.extend((credit == 0).then_some((visit.now + self.queue_timeout, number)));
    }

    /// Lists what writers have appended without a word.
    pub fn look(&mut self, is_timer: bool, visit: &mut Visit<'_>) {
        for number in visit.common.schedule.take_gathering() {
            self.get(number).into_iter().for_each(|channel| channel.look(is_timer, visit));
        }
    }

    /// When the next channel gives up on its task's queue.
    pub fn deadline(&self) -> Option<Instant> {
        self.awaiting_queue.front().map(|(deadline, _)| *deadline)
    }

    /// The server had no chance to grant credit while there was no connection.
    pub fn restart_timeouts(&mut self, now: Instant) {
        self.awaiting_queue.iter_mut().for_each(|entry| entry.0 = now + self.queue_timeout);
    }

    pub fn excuse(&mut self, absence: Absence) {
        self.awaiting_queue.iter_mut().for_each(|(deadline, _)| absence.extend(deadline, self.queue_timeout));
    }

    pub fn on_timeout(&mut self, visit: &mut Visit<'_>) {
        if visit.common.schedule.on_timeout(visit.now) {
            self.look(true, visit);
        }
        while visit.common.health.connected
            && let Some(&(_, number)) = self.awaiting_queue.front().filter(|(deadline, _)| *deadline <= visit.now)
        {
            self.awaiting_queue.pop_front();
            if let Some(channel) = self.get(number).filter(|channel| channel.state() == State::AwaitingQueue) {
                channel.fail(&LostReason::NoQueue, 0, visit);
            }
        }
        if visit.common.next_trim.take_if(|due| *due <= visit.now).is_some() {
            self.iter().for_each(|channel| channel.trim(visit));
        }
    }

    /// Also returns what all of its channels have carried.
    pub fn stats(&mut self, common: &Common, now: Instant) -> (Vec<ChannelStats>, Traffic) {
        let channels: Vec<_> = self.oldest_first().into_iter().map(|channel| channel.stats(common, now)).collect();
        let mut total = self.past_traffic;
        channels.iter().for_each(|it| total += Traffic { messages: it.messages, bytes: it.bytes });
        (channels, total)
    }
}
