//! One client, as the reactor sees it: which channel goes next, and what the server's answers mean for each.

use super::channel::{SendChannel, Visit};
use super::hub::Health;
use super::{Outbox, Phase, Position};
use crate::id::IdMap;
use crate::proto::FRAME_TARGET;
use crate::queue::Wakes;
use crate::reason::LostReason;
use crate::wire::{ChannelNumber, FrameBuilder, Limits, LinkMessage, Record};
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

/// No honest server pauses more tasks than this, and a dishonest one must not fill memory.
const MOST_PAUSED_TASKS: usize = 1 << 16;

/// What a frame's acknowledgement confirms.
pub(crate) enum Receipt {
    Channel(ChannelNumber, Position),
    Control(Position),
}

/// What [`Egress::fill`] put in a frame.
#[derive(Default)]
pub(crate) struct Filled {
    pub receipts: Vec<Receipt>,
    pub wants_ack: bool,
}

pub(crate) struct Egress {
    pub(super) outbox: Arc<Outbox>,
    limits: Option<Limits>,
    /// The channels that the server knows of.
    pub(super) opened: IdMap<ChannelNumber, Arc<SendChannel>>,
    /// Scheduled channels, in the order of their turns.
    pub(super) round: VecDeque<ChannelNumber>,
    pub(super) control_is_due: bool,
    control_went_alone: bool,
    /// Refused channels, which the server remembers until it hears that we know.
    dismissals: Vec<ChannelNumber>,
    /// When each channel gives up on its first credit, soonest first.
    awaiting_queue: VecDeque<(Instant, ChannelNumber)>,
}

impl Egress {
    pub fn new(outbox: Arc<Outbox>) -> Self {
        Self {
            outbox,
            limits: None,
            opened: IdMap::default(),
            round: VecDeque::new(),
            control_is_due: false,
            control_went_alone: false,
            dismissals: Vec::new(),
            awaiting_queue: VecDeque::new(),
        }
    }

    pub fn outbox(&self) -> &Outbox {
        &self.outbox
    }

    pub fn update_health(&self, update: impl FnOnce(&mut Health)) {
        self.outbox.hub.status(|status| update(&mut status.health));
    }

    /// A dial has an outcome: a session with these limits, or none.
    pub fn learn_limits(&mut self, limits: Option<Limits>) {
        self.limits = self.limits.or(limits);
        self.outbox.hub.learn_limits(limits.map(|limits| limits.max_message_size));
    }

    /// The server repeats the pauses that still hold, and the queue timeouts start again.
    pub fn resumed(&mut self, now: Instant) {
        self.outbox.hub.status(|status| status.paused.clear());
        let deadline = now + self.outbox.hub.config.queue_timeout;
        self.awaiting_queue.iter_mut().for_each(|entry| entry.0 = deadline);
    }

    /// Whether [`fill`](Self::fill) has anything to look at.
    pub fn has_work(&mut self) -> bool {
        self.outbox.hub.agenda(|agenda| {
            self.round.extend(agenda.channels.drain(..));
            self.control_is_due |= std::mem::take(&mut agenda.control);
        });
        self.control_is_due || !self.round.is_empty() || !self.dismissals.is_empty()
    }

    /// Gives the control lane, and then each scheduled channel, one turn at `frame`.
    pub fn fill(&mut self, frame: &mut FrameBuilder, now: Instant, wakes: &mut Wakes) -> Filled {
        let mut filled = Filled::default();
        let Some(limits) = self.limits else { return filled };
        let mut note = |visit: Visit, receipt: &dyn Fn(Position) -> Receipt| {
            filled.receipts.extend(visit.sent.map(receipt));
            filled.wants_ack |= visit.wants_ack;
            visit.again
        };
        if self.control_is_due {
            self.control_is_due = note(self.outbox.control.visit(frame), &Receipt::Control);
        }
        // A frame is delivered only when all of it has come, so control goes alone, though never twice in a row.
        self.control_went_alone = !frame.is_empty() && !self.control_went_alone;
        if self.control_went_alone {
            return filled;
        }
        // Before any `Open`, so that the server never counts more channels than we do.
        while frame.len() < FRAME_TARGET
            && let Some(channel) = self.dismissals.pop()
        {
            frame.record(&Record::Dismiss { channel });
        }
        for _ in 0..self.round.len() {
            let Some(number) = (frame.len() < FRAME_TARGET).then(|| self.round.pop_front()).flatten() else { break };
            if !self.opened.contains_key(&number) {
                self.open(number, frame, &limits, now, wakes);
            }
            let Some(channel) = self.opened.get(&number) else { continue };
            let visit = channel.visit(frame, &limits, &self.outbox.hub, wakes);
            if note(visit, &|position| Receipt::Channel(number, position)) {
                self.round.push_back(number);
            }
        }
        filled
    }

    fn open(
        &mut self,
        number: ChannelNumber,
        frame: &mut FrameBuilder,
        limits: &Limits,
        now: Instant,
        wakes: &mut Wakes,
    ) {
        let Some(channel) = self.outbox.registry.lock().channels.get(&number).cloned() else { return };
        if self.opened.len() >= limits.max_channels {
            channel.fail(&LostReason::ChannelLimit, None, &self.outbox.hub, wakes);
            return self.retire(&channel);
        }
        frame.record(&Record::Open { channel: number, source: channel.source, target: channel.target });
        self.opened.insert(number, channel);
        if self.awaiting_queue.len() > 2 * self.opened.len() {
            self.awaiting_queue.retain(|(_, number)| self.opened.get(number).is_some_and(|open| !open.is_granted()));
        }
        self.awaiting_queue.push_back((now + self.outbox.hub.config.queue_timeout, number));
    }

    fn retire(&mut self, channel: &SendChannel) {
        self.opened.remove(&channel.number);
        let traffic = channel.traffic();
        let mut registry = self.outbox.registry.lock();
        registry.channels.remove(&channel.number);
        self.outbox.hub.status(|status| status.past_traffic += traffic);
    }

    pub fn on_notice(&mut self, notice: LinkMessage, wakes: &mut Wakes) {
        let hub = &self.outbox.hub;
        let opened = |number| self.opened.get(&number).into_iter();
        match notice {
            LinkMessage::Credit { channel, data, markers, lead } => {
                opened(channel).for_each(|channel| channel.grant(data, markers, lead, hub, wakes));
            }
            LinkMessage::Reserved { channel, ticket } => {
                opened(channel).for_each(|channel| channel.reserve(ticket, hub, wakes));
            }
            LinkMessage::Recall(channel) => opened(channel).for_each(|channel| channel.recall(hub, wakes)),
            LinkMessage::Refuse { channel: number, accepted, reason } => {
                let Some(channel) = opened(number).next().cloned() else { return };
                channel.fail(&reason, Some(accepted), hub, wakes);
                self.retire(&channel);
                self.dismissals.push(number);
            }
            LinkMessage::ControlCredit(limit) => {
                self.outbox.control.grant(limit);
                self.control_is_due = true;
            }
            LinkMessage::Pause(task) => hub.status(|status| {
                if status.paused.len() < MOST_PAUSED_TASKS {
                    status.pauses += u64::from(status.paused.insert(task));
                }
            }),
            LinkMessage::Release(task) => hub.status(|status| _ = status.paused.remove(&task)),
            _ => {}
        }
    }

    pub fn confirm(&mut self, receipt: &Receipt, wakes: &mut Wakes) {
        match *receipt {
            Receipt::Control(position) => self.outbox.control.confirm(position, wakes),
            Receipt::Channel(number, position) => {
                let ended = self.opened.get(&number).filter(|open| open.confirm(position, &self.outbox.hub, wakes));
                if let Some(channel) = ended.cloned() {
                    self.retire(&channel);
                }
            }
        }
    }

    /// Wakes the senders that wait for the budget or for the server's limits, unless they would wait again.
    pub fn relieve_starved(&self, wakes: &mut Wakes) {
        let hub = &self.outbox.hub;
        if hub.is_awaiting_limits() || hub.budget.lent() > hub.budget.total() {
            return;
        }
        for number in hub.agenda(|agenda| std::mem::take(&mut agenda.starved)) {
            let channel = self.outbox.registry.lock().channels.get(&number).cloned();
            channel.iter().for_each(|channel| channel.relieve(wakes));
        }
    }

    pub fn queue_deadline(&self) -> Option<Instant> {
        self.awaiting_queue.front().map(|(deadline, _)| *deadline)
    }

    /// Fails the channels whose queue was not registered in time.
    pub fn expire_queues(&mut self, now: Instant, wakes: &mut Wakes) {
        while let Some(&(_, number)) = self.awaiting_queue.front().filter(|(deadline, _)| *deadline <= now) {
            self.awaiting_queue.pop_front();
            if let Some(channel) = self.opened.get(&number).filter(|channel| !channel.is_granted()) {
                channel.fail(&LostReason::NoQueue, None, &self.outbox.hub, wakes);
            }
        }
    }

    /// Moves a draining client to closed if the server holds everything. Says whether it did.
    pub fn finish_draining(&self) -> bool {
        // The phase comes first: only once it is draining can nothing be added behind our back.
        self.outbox.phase() == Phase::Draining
            && self.outbox.registry.lock().channels.is_empty()
            && self.outbox.control.outstanding().is_empty()
            && self.outbox.hub.status(|status| {
                let was_draining = status.phase == Phase::Draining;
                if was_draining {
                    status.phase = Phase::Closed;
                }
                was_draining
            })
    }

    /// Lets `close` return.
    pub fn hang_up(&self, wakes: &mut Wakes) {
        self.outbox.hub.status(|status| {
            status.hung_up = true;
            status.closers.wake_all(wakes);
        });
    }
}

/// Nothing will be sent any more, so nobody may be left waiting.
impl Drop for Egress {
    fn drop(&mut self) {
        let mut wakes = Wakes::default();
        self.outbox.fail(&LostReason::ReactorStopped, &mut wakes);
        self.hang_up(&mut wakes);
    }
}
