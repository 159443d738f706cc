//! Stands in for the server that a client's channels expect: turns their records into a batch, and pauses into a lack
//! of credit.

use super::batch::Batch;
use crate::id::{IdMap, TaskId};
use crate::proto::send::{Call, Message, Receipt, Run, Sender, Sink};
use crate::wire::{ChannelNumber, Grant, LinkMessage, Payment, Places, Record, messages};
use std::collections::{BTreeSet, VecDeque};

#[derive(Default)]
pub(super) struct Grantor {
    channels: IdMap<ChannelNumber, Channel>,
    /// The channels that have asked for credit, and whose tasks were not paused at the last look.
    asking: VecDeque<ChannelNumber>,
    paused: BTreeSet<TaskId>,
}

struct Channel {
    target: TaskId,
    spent: u64,
    grant: Grant,
    /// The cost of its next message, and of all that waits.
    request: Option<(u64, u64)>,
}

/// One pass of the channels over a batch.
struct Filling<'a> {
    grantor: &'a mut Grantor,
    batch: &'a mut Batch,
    answers: Vec<LinkMessage>,
}

impl Grantor {
    pub fn has_pauses(&self) -> bool {
        !self.paused.is_empty()
    }

    /// Fills `batch`, and returns what to confirm once it is written. Without `may_send`, only ends get through.
    ///
    /// Credit is granted just in time and for one batch, so that a pause holds back nearly all that is queued.
    pub fn fill(
        &mut self,
        batch: &mut Batch,
        may_send: bool,
        sender: &mut Sender,
        call: &mut Call<'_>,
    ) -> Vec<Receipt> {
        let mut receipts = Vec::new();
        while batch.room() > 0 {
            if may_send && !sender.is_due() {
                self.grant(batch.room() as u64, sender, call);
            }
            if !sender.is_due() {
                break;
            }
            let mut filling = Filling { grantor: self, batch, answers: Vec::new() };
            receipts.extend(sender.fill(&mut filling, call).receipts);
            filling.answers.into_iter().for_each(|answer| sender.on_notice(answer, call));
        }
        receipts
    }

    fn grant(&mut self, mut room: u64, sender: &mut Sender, call: &mut Call<'_>) {
        while room > 0
            && let Some(number) = self.asking.pop_front()
        {
            let Some(channel) = self.channels.get_mut(&number).filter(|it| !self.paused.contains(&it.target)) else {
                continue;
            };
            let Some((next, backlog)) = channel.request.take() else { continue };
            let amount = backlog.min(room).max(next);
            room = room.saturating_sub(amount);
            channel.grant.data = channel.spent + amount;
            sender.on_notice(LinkMessage::Grant(number, channel.grant), call);
            if !sender.is_due() {
                // The channel had stopped asking, so it takes none of the batch.
                room += amount;
            }
        }
    }

    pub fn set_paused(&mut self, task: TaskId, is_paused: bool, sender: &mut Sender, call: &mut Call<'_>) {
        if !(if is_paused { self.paused.insert(task) } else { self.paused.remove(&task) }) {
            return;
        }
        sender.on_notice(if is_paused { LinkMessage::Pause(task) } else { LinkMessage::Release(task) }, call);
        for (&number, channel) in self.channels.iter_mut().filter(|(_, channel)| channel.target == task) {
            if is_paused {
                // Data with credit may use the last of the budget, so it goes whatever happens. Unused credit must not.
                channel.grant.recalls += 1;
                sender.on_notice(LinkMessage::Grant(number, channel.grant), call);
            } else if channel.request.is_some() {
                self.asking.push_back(number);
            }
        }
    }

    /// A pause lasts no longer than its connection.
    pub fn forget_pauses(&mut self, sender: &mut Sender, call: &mut Call<'_>) {
        self.paused.clone().into_iter().for_each(|task| self.set_paused(task, false, sender, call));
    }
}

impl Filling<'_> {
    /// Returns the channel's target.
    fn spend(&mut self, channel: ChannelNumber, cost: u64) -> Option<TaskId> {
        let channel = self.grantor.channels.get_mut(&channel)?;
        (channel.spent, channel.request) = (channel.spent + cost, None);
        Some(channel.target)
    }
}

impl Sink for Filling<'_> {
    fn room(&self) -> usize {
        self.batch.room()
    }

    fn record(&mut self, record: &Record<'_>) {
        match *record {
            Record::Ask(task, ask) => {
                self.answers.push(LinkMessage::Places(task, Places { limit: ask.wanted, ..Places::default() }));
            }
            Record::Open { channel, target, .. } => {
                let grant = Grant { lead: u64::MAX, ..Grant::default() };
                self.grantor.channels.insert(channel, Channel { target, spent: 0, grant, request: None });
                self.answers.push(LinkMessage::Grant(channel, grant));
            }
            Record::Tenure { .. } => {}
            Record::Blocked { channel: number, len, backlog, .. } => {
                let request = (messages::encoded_len(len) as u64, backlog);
                if self.grantor.channels.get_mut(&number).is_some_and(|it| it.request.replace(request).is_none()) {
                    self.grantor.asking.push_back(number);
                }
            }
            Record::Forfeit { channel, credit } => _ = self.spend(channel, credit),
            Record::End { channel, .. } => _ = self.grantor.channels.remove(&channel),
            Record::Control { target, payload, .. } => self.batch.add_control(target, payload),
            _ => debug_assert!(false, "nothing leads to {record:?}"),
        }
    }

    fn run(&mut self, channel: ChannelNumber, run: &Run<'_>) {
        let target = self.spend(channel, run.bytes().len() as u64);
        target.into_iter().for_each(|target| self.batch.add_run(target, run.bytes(), run.count()));
    }

    fn message(&mut self, channel: ChannelNumber, message: &Message, _: Payment) -> bool {
        let target = self.spend(channel, messages::encoded_len(message.len()) as u64);
        target.into_iter().for_each(|target| self.batch.add_message(target, &message.joined()));
        true
    }
}
