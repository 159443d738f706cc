//! What a server has to tell one client.

use crate::id::TaskId;
use crate::wire::{ChannelNumber, LinkMessage};
use std::collections::{BTreeMap, BTreeSet};

/// The latest word on each topic. A client that does not read costs one entry per topic, and one that resumes is
/// simply told everything again.
#[derive(Debug, Default)]
pub(crate) struct Notices {
    standing: BTreeMap<Topic, LinkMessage>,
    unsent: BTreeSet<Topic>,
}

/// In the order of sending.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Topic {
    Task(TaskId),
    Session,
    Credit(ChannelNumber),
    Reservation(ChannelNumber),
    Recall(ChannelNumber),
    Refusal(ChannelNumber),
}

impl Notices {
    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    pub fn post(&mut self, notice: LinkMessage) {
        let topic = match notice {
            LinkMessage::Pause(task) | LinkMessage::Release(task) => Topic::Task(task),
            LinkMessage::Credit { channel, .. } => Topic::Credit(channel),
            LinkMessage::Reserved { channel, .. } => Topic::Reservation(channel),
            LinkMessage::Recall(channel) => Topic::Recall(channel),
            LinkMessage::Refuse { channel, .. } => Topic::Refusal(channel),
            _ => Topic::Session,
        };
        self.standing.insert(topic, notice);
        self.unsent.insert(topic);
    }

    pub fn next_unsent(&mut self) -> Option<LinkMessage> {
        let topic = self.unsent.pop_first()?;
        match self.standing.get(&topic)? {
            // A client forgets its pauses when it resumes, and a recall that is still needed is made again.
            LinkMessage::Release(_) | LinkMessage::Recall(_) => self.standing.remove(&topic),
            notice => Some(notice.clone()),
        }
    }

    pub fn paused_tasks(&self) -> impl Iterator<Item = TaskId> {
        self.standing.values().filter_map(|notice| match notice {
            LinkMessage::Pause(task) => Some(*task),
            _ => None,
        })
    }

    pub fn repeat_all(&mut self) {
        self.unsent.extend(self.standing.keys());
    }

    pub fn forget(&mut self, channel: ChannelNumber) {
        for topic in [Topic::Credit, Topic::Reservation, Topic::Recall, Topic::Refusal].map(|topic| topic(channel)) {
            self.standing.remove(&topic);
            self.unsent.remove(&topic);
        }
    }
}
