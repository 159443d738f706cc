//! What a server has to tell each of its clients.

use crate::id::TaskId;
use crate::wire::{ChannelNumber, LinkMessage};
use std::collections::{BTreeMap, BTreeSet};

/// Tells a server's sessions apart, oldest first. Unlike the id on the wire it is no secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct SessionId(pub u64);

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
    ControlRefusal,
    Channel(ChannelNumber),
    /// After the refusals, so that a client dismisses a channel before it uses that one's place again.
    Places(TaskId),
}

impl Notices {
    pub(super) fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// Makes all that still stand due again.
    pub(super) fn repeat(&mut self) {
        self.unsent.extend(self.standing.keys());
    }

    pub(super) fn post(&mut self, notice: LinkMessage) {
        let topic = match notice {
            LinkMessage::Pause(task) | LinkMessage::Release(task) => Topic::Task(task),
            LinkMessage::Places(task, _) => Topic::Places(task),
            LinkMessage::Grant(channel, _) | LinkMessage::Refuse { channel, .. } => Topic::Channel(channel),
            LinkMessage::RefuseControl { .. } => Topic::ControlRefusal,
            _ => Topic::Session,
        };
        self.standing.insert(topic, notice);
        self.unsent.insert(topic);
    }

    pub(super) fn next_unsent(&mut self) -> Option<LinkMessage> {
        let topic = self.unsent.pop_first()?;
        match self.standing.get(&topic)? {
            // A client forgets its pauses when it resumes.
            LinkMessage::Release(_) => self.standing.remove(&topic),
            notice => Some(notice.clone()),
        }
    }

    pub fn paused_tasks(&self) -> impl Iterator<Item = TaskId> {
        self.standing.values().filter_map(|notice| match notice {
            LinkMessage::Pause(task) => Some(*task),
            _ => None,
        })
    }

    pub fn forget(&mut self, channel: ChannelNumber) {
        self.remove(Topic::Channel(channel));
    }

    pub(super) fn forget_places(&mut self, task: TaskId) {
        self.remove(Topic::Places(task));
    }

    fn remove(&mut self, topic: Topic) {
        self.standing.remove(&topic);
        self.unsent.remove(&topic);
    }
}
