//! What a connection asks of its client: the next frame's records, and what the server's answers mean.

use super::accept::{SMALLEST_CHUNK, TRIM_INTERVAL};
use super::backlog::Position;
use super::channel::{Next, State};
use super::round::Urgency;
use super::sender::{Call, Phase, Sender};
use super::signals::Serial;
use super::sink::Sink;
use super::targets::Step;
use crate::clock::Absence;
use crate::error::{Error, FlushError, Shortfall};
use crate::id::TaskId;
use crate::reason::LostReason;
use crate::stats::Traffic;
use crate::wire::{ChannelNumber, Ending, Grant, Limits, LinkMessage, Places, Record, Tenure};
use std::time::Instant;

/// No honest server pauses more tasks than this, and a dishonest one must not fill memory.
const MOST_PAUSED_TASKS: usize = 1 << 16;

/// What a frame's acknowledgement confirms.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Receipt {
    Channel(ChannelNumber, Position),
    Signals(ChannelNumber, Serial),
    Control(Position),
}

/// What [`Sender::fill`] put in a frame.
#[derive(Default)]
pub(crate) struct Filled {
    pub receipts: Vec<Receipt>,
    pub wants_ack: bool,
    /// Whether another frame is due at once.
    pub has_more: bool,
}

impl Sender {
    /// A dial has an outcome: a session with these limits, or none.
    pub fn learn_limits(&mut self, limits: Option<Limits>, call: &mut Call<'_>) {
        if let Some(limits) = limits {
            self.targets.set_limit(limits.max_channels);
            self.openers.wake_all(call.wakes);
            self.max_message_size = self.max_message_size.min(limits.max_message_size);
            self.limits = Some(Limits { max_message_size: self.max_message_size, ..limits });
        }
        self.awaiting_limits.take().into_iter().for_each(|mut waiters| waiters.wake_all(call.wakes));
    }

    /// The session has a new connection. The server repeats the pauses that still hold, and had no chance to grant
    /// credit meanwhile, so the queue timeouts start again.
    pub fn resume(&mut self, now: Instant) {
        self.paused.clear();
        self.awaiting_queue.iter_mut().for_each(|entry| entry.0 = now + self.queue_timeout);
    }

    pub fn excuse(&mut self, absence: Absence) {
        self.awaiting_queue.iter_mut().for_each(|(deadline, _)| absence.extend(deadline, self.queue_timeout));
    }

    pub fn has_unsent_control(&self) -> bool {
        self.control.shortfall().not_sent > 0
    }

    /// Gives the control lane, the urgent markers, and then each channel that has something, one turn at `sink`.
    pub fn fill(&mut self, sink: &mut impl Sink, call: &mut Call<'_>) -> Filled {
        let mut filled = Filled::default();
        let Some(limits) = self.limits.filter(|_| self.round.is_due()) else { return filled };
        filled.receipts.extend(self.control.write(sink).map(Receipt::Control));
        filled.wants_ack = self.control.wants_ack();
        self.write_urgent(sink, &mut filled.receipts, call);
        // A frame is delivered only when all of it has come, so these go alone. They never do so twice in a row, or a
        // flood of them would starve the data.
        self.control_went_alone = !filled.receipts.is_empty() && !self.control_went_alone;
        if self.control_went_alone {
            filled.has_more = true;
            return filled;
        }
        // Before any `Open`, so that the server never counts more channels than we do.
        while sink.room() > 0
            && let Some(channel) = self.dismissals.pop()
        {
            sink.record(&Record::Dismiss { channel });
        }
        self.open_channels(sink, call);
        let (linger, mut data) = (self.round.linger(), Traffic::default());
        for _ in 0..self.round.len() {
            let Some(number) = (sink.room() > 0).then(|| self.round.next()).flatten() else { break };
            let Some(channel) = self.channels.get_mut(&number) else { continue };
            let turn = channel.write(sink, &limits, linger, call.now, call.wakes);
            filled.receipts.extend(turn.sent.map(|position| Receipt::Channel(number, position)));
            filled.receipts.extend(turn.sent_signals.map(|serial| Receipt::Signals(number, serial)));
            data += turn.data;
            filled.wants_ack |= turn.wants_ack;
            filled.has_more |= matches!(turn.next, Next::Now | Next::Fail);
            self.round.remove(channel);
            match turn.next {
                Next::Now | Next::Later => self.round.add(channel),
                Next::WhenTold => {}
                Next::Fail => self.fail_channel(number, &LostReason::MessageTooLarge, 0, call),
            }
        }
        let is_full = sink.room() == 0;
        self.round.end_pass(data, is_full, filled.has_more || is_full, call.now);
        // Only data may wait to gather.
        if self.control.can_send() || !self.urgent.is_empty() || !self.dismissals.is_empty() || self.targets.is_due() {
            self.round.flush(Urgency::Soon);
        }
        filled.has_more = self.round.is_due();
        filled
    }

    fn open_channels(&mut self, sink: &mut impl Sink, call: &mut Call<'_>) {
        while sink.room() > 0
            && let Some(step) = self.targets.next_step()
        {
            match step {
                Step::Ask(task, ask) => sink.record(&Record::Ask(task, ask)),
                Step::Open { channel, credit } => self.open_channel(channel, credit, sink, call),
            }
        }
    }

    fn open_channel(&mut self, number: ChannelNumber, credit: u64, sink: &mut impl Sink, call: &mut Call<'_>) {
        let Some(channel) = self.channels.get_mut(&number) else { return };
        let (source, target, tenure) = (channel.source, channel.target, channel.tenure());
        sink.record(&Record::Open { channel: number, source, target, tenure, credit });
        channel.told_tenure = tenure;
        if std::mem::take(&mut channel.waits_for_place) {
            channel.wake(call.now, call.wakes);
        }
        self.round.add(channel);
        if credit > 0 {
            channel.state = State::Flowing;
            channel.credit.start_with(credit);
            self.urgent.extend(channel.backlog.signals.has_urgent().then_some(number));
            return;
        }
        channel.state = State::AwaitingQueue;
        if self.awaiting_queue.len() > 2 * self.channels.len() {
            let is_waiting = |number| self.channels.get(&number).is_some_and(|it| it.state == State::AwaitingQueue);
            self.awaiting_queue.retain(|(_, number)| is_waiting(*number));
        }
        self.awaiting_queue.push_back((call.now + self.queue_timeout, number));
    }

    fn on_grant(&mut self, number: ChannelNumber, grant: &Grant, call: &mut Call<'_>) {
        // The notice may have crossed the channel's end.
        let Some(channel) = self.channels.get_mut(&number).filter(|it| it.state != State::Unopened) else { return };
        let (room_for_urgent, old_window) = (channel.credit.room_for_urgent(), channel.buffers.window);
        channel.credit.grant(grant);
        // Even a repeated grant is a sign that the consumer is at work.
        channel.stalled.restart(call.now);
        (channel.backlog.is_placed, channel.buffers.window) = (grant.is_placed, grant.window);
        let is_recalled = std::mem::replace(&mut channel.recalls, grant.recalls) < grant.recalls;
        channel.is_recalled |= is_recalled;
        // The writer fills its open chunk unchecked, and was given that for a larger window.
        if grant.window.is_some_and(|window| is_recalled || old_window.is_none_or(|old| window < old)) {
            channel.close_chunk(&mut self.budget);
        }
        if channel.refused_len.is_some()
            || old_window != grant.window
            || channel.credit.room_for_urgent() > room_for_urgent
        {
            channel.wake(call.now, call.wakes);
        }
        let is_first = channel.state == State::AwaitingQueue;
        if is_first {
            channel.state = State::Flowing;
        }
        self.urgent.extend(channel.backlog.signals.has_urgent().then_some(number));
        if is_first || channel.waits_for_server() || channel.backlog.signals.has_urgent() {
            self.round.add(channel);
            self.round.flush(Urgency::Soon);
        }
        if grant.is_retired && channel.tenure() == Tenure::Shared {
            let name = channel.name.clone();
            _ = self.end(&name, Ending::Finished, call);
        }
        self.offer_budget(call);
    }

    /// A refusal fails the channels that have nothing to lose. The others go on waiting.
    fn on_places(&mut self, task: TaskId, places: Places, call: &mut Call<'_>) {
        let mut refused = self.targets.on_answer(task, places);
        refused.retain(|number| {
            self.channels.get_mut(number).is_some_and(|channel| {
                channel.wake(call.now, call.wakes);
                channel.is_unused()
            })
        });
        self.targets.withdraw(task, &refused);
        for number in refused {
            self.fail_channel(number, &LostReason::ChannelLimit, 0, call);
            self.forget(number, call);
        }
        self.round.flush(Urgency::Soon);
    }

    pub fn on_notice(&mut self, notice: LinkMessage, call: &mut Call<'_>) {
        match notice {
            LinkMessage::Grant(number, grant) => self.on_grant(number, &grant, call),
            LinkMessage::Places(task, places) => self.on_places(task, places, call),
            LinkMessage::Refuse { channel: number, accepted, reason }
                if self.channels.get(&number).is_some_and(|channel| channel.state != State::Unopened) =>
            {
                self.fail_channel(number, &reason, accepted, call);
                self.forget(number, call);
                self.dismissals.push(number);
                self.round.flush(Urgency::Soon);
            }
            LinkMessage::ControlCredit(limit) => {
                self.control.grant(limit);
                if self.control.can_send() {
                    self.round.flush(Urgency::Soon);
                }
            }
            LinkMessage::RefuseControl { count, last } => {
                let refused = Shortfall { not_sent: 0, unconfirmed: self.control.refuse(count, last) };
                if !refused.is_empty() {
                    self.record_loss(FlushError::new(Error::Lost(LostReason::NotAdmitted), refused));
                }
            }
            LinkMessage::Pause(task) if self.paused.len() < MOST_PAUSED_TASKS => {
                self.pauses += u64::from(self.paused.insert(task));
            }
            LinkMessage::Release(task) => _ = self.paused.remove(&task),
            _ => {}
        }
    }

    /// The server holds the frame that was sent with these receipts.
    pub fn confirm(&mut self, receipts: &[Receipt], call: &mut Call<'_>) {
        // What a lost session had outstanding has been counted as lost, and must stay so.
        if matches!(self.phase, Phase::Lost(_)) {
            return;
        }
        for receipt in receipts {
            match *receipt {
                Receipt::Control(position) => self.control.confirm(position, call.wakes),
                Receipt::Signals(number, serial) => {
                    let Some(channel) = self.channels.get_mut(&number).filter(|it| !it.has_failed()) else { continue };
                    channel.backlog.signals.confirmed = serial;
                    channel.waiters.wake_all(call.wakes);
                }
                Receipt::Channel(number, position) => {
                    let Some(channel) = self.channels.get_mut(&number) else { continue };
                    if !channel.has_failed() {
                        channel.confirmed = position;
                        channel.buffers.release(position, &mut self.budget);
                        if channel.left_by_sinks.total() > 0 {
                            self.targets.count_left_by_sinks(
                                channel.target,
                                0,
                                channel.left_by_sinks.release(position),
                            );
                        }
                        channel.wake(call.now, call.wakes);
                    }
                    if channel.state == State::Ended && position == channel.sent() {
                        self.forget(number, call);
                    }
                }
            }
        }
        self.offer_budget(call);
    }

    /// When to call [`on_timeout`](Self::on_timeout). No channel is given up without a connection.
    pub fn deadline(&self) -> Option<Instant> {
        let queue = self.awaiting_queue.front().map(|(deadline, _)| *deadline);
        let giving_up = queue.filter(|_| self.health.connected);
        [giving_up, self.round.deadline(), self.next_trim].into_iter().flatten().min()
    }

    pub fn on_timeout(&mut self, call: &mut Call<'_>) {
        self.round.on_timeout(call.now);
        while self.health.connected
            && let Some(&(_, number)) = self.awaiting_queue.front().filter(|(deadline, _)| *deadline <= call.now)
        {
            self.awaiting_queue.pop_front();
            if self.channels.get(&number).is_some_and(|channel| channel.state == State::AwaitingQueue) {
                self.fail_channel(number, &LostReason::NoQueue, 0, call);
            }
        }
        if self.next_trim.take_if(|due| *due <= call.now).is_some() {
            self.trim_idle_chunks(call);
        }
    }

    fn trim_idle_chunks(&mut self, call: &mut Call<'_>) {
        for channel in self.channels.values_mut() {
            if channel.trim(SMALLEST_CHUNK, &mut self.budget) {
                self.next_trim = Some(call.now + TRIM_INTERVAL);
            }
        }
        self.offer_budget(call);
    }
}
