//! How an [`Egress`] serves a connection in JStorm's format: it heeds pauses in place of credit, and its caller
//! confirms what the socket has taken.

use super::backlog::Parcel;
use super::{Egress, Receipt};
use crate::error::{Error, FlushError, Shortfall};
use crate::id::TaskId;
use crate::proto::jstorm::Batch;
use crate::queue::Wakes;
use crate::reason::LostReason;
use crate::wire::LinkMessage;
use std::collections::hash_map::Entry;

impl Egress {
    /// Gives the control lane, and then each scheduled channel, one turn at `batch`.
    pub fn fill_batch(&mut self, batch: &mut Batch, wakes: &mut Wakes) -> Vec<Receipt> {
        let mut receipts = Vec::new();
        if !self.has_work() {
            return receipts;
        }
        if std::mem::take(&mut self.control_is_due) {
            let (messages, position) = self.outbox.control.take_unsent();
            messages.iter().for_each(|message| batch.add_control(message.target(), message.payload()));
            receipts.push(Receipt::Control(position));
        }
        for _ in 0..self.round.len() {
            if batch.room() == 0 {
                break;
            }
            receipts.extend(self.visit_next(batch.room(), wakes, |target, parcel| match parcel {
                Parcel::Run { bytes, count } => batch.add_run(target, &bytes, count),
                Parcel::Message(payload) => batch.add_message(target, payload),
            }));
        }
        receipts
    }

    /// Retires the channels that have ended and have nothing unsent, which takes no connection. Every earlier receipt
    /// has to be confirmed.
    pub fn confirm_ends(&mut self, wakes: &mut Wakes) {
        self.has_work();
        for _ in 0..self.round.len() {
            if let Some(receipt) = self.visit_next(0, wakes, |_, _| {}) {
                self.confirm(&receipt, wakes);
            }
        }
    }

    fn visit_next(&mut self, room: usize, wakes: &mut Wakes, mut add: impl FnMut(TaskId, Parcel)) -> Option<Receipt> {
        let number = self.round.pop_front()?;
        let channel = match self.opened.entry(number) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(self.outbox.registry.lock().channels.get(&number)?.clone()),
        };
        let hub = &self.outbox.hub;
        let is_paused = hub.status(|status| status.paused.contains(&channel.target));
        let (parcels, visit) = channel.take_unsent(room, is_paused, wakes);
        parcels.into_iter().for_each(|parcel| add(channel.target, parcel));
        if visit.again {
            self.round.push_back(number);
        }
        visit.sent.map(|position| Receipt::Channel(number, position))
    }

    pub fn has_pauses(&self) -> bool {
        self.outbox.hub.status(|status| !status.paused.is_empty())
    }

    pub fn set_paused(&mut self, task: TaskId, paused: bool, wakes: &mut Wakes) {
        if self.outbox.hub.status(|status| status.paused.contains(&task)) == paused {
            return;
        }
        self.on_notice(if paused { LinkMessage::Pause(task) } else { LinkMessage::Release(task) }, wakes);
        for channel in self.opened.values().filter(|channel| channel.target == task) {
            channel.schedule(&mut channel.state.lock(), &self.outbox.hub, wakes);
        }
    }

    /// A pause lasts no longer than its connection.
    pub fn forget_pauses(&mut self, wakes: &mut Wakes) {
        let paused = self.outbox.hub.status(|status| status.paused.clone());
        paused.into_iter().for_each(|task| self.set_paused(task, false, wakes));
    }

    /// A connection has broken, and `count` messages that were confirmed may not have arrived after all.
    pub fn doubt(&self, count: u64, reason: &LostReason) {
        let loss = FlushError::new(Error::Lost(reason.clone()), Shortfall { not_sent: 0, unconfirmed: count });
        self.outbox.hub.status(|status| status.record_loss(loss));
    }
}
