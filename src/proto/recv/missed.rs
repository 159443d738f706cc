//! Channels that were lost before their task had a queue. A consumer that starts late would wait for them for ever.

use super::items::Origin;
use crate::id::{ChannelId, TaskId};
use crate::reason::LostReason;
use std::collections::BTreeMap;

/// They have no place, since their task may never come. The oldest is forgotten for the newest.
pub(crate) struct Missed {
    by_task: BTreeMap<(TaskId, ChannelId), (Origin, LostReason)>,
    by_age: BTreeMap<ChannelId, TaskId>,
    most: usize,
}

impl Missed {
    pub(super) fn new(most: usize) -> Self {
        Self { by_task: BTreeMap::new(), by_age: BTreeMap::new(), most }
    }

    pub(super) fn add(&mut self, origin: Origin, reason: LostReason) {
        self.by_age.insert(origin.channel, origin.target);
        self.by_task.insert((origin.target, origin.channel), (origin, reason));
        if self.by_age.len() > self.most
            && let Some((channel, task)) = self.by_age.pop_first()
        {
            self.by_task.remove(&(task, channel));
        }
    }

    pub(super) fn take(&mut self, task: TaskId) -> Option<(Origin, LostReason)> {
        let (&key, _) = self.by_task.range((task, ChannelId::FIRST)..).next().filter(|(key, _)| key.0 == task)?;
        self.by_age.remove(&key.1);
        self.by_task.remove(&key)
    }

    /// A new epoch has no use for the old one's losses.
    pub fn keep_epoch(&mut self, epoch: u64) {
        self.by_task.retain(|_, (origin, _)| origin.peer.epoch() == epoch);
        self.by_age.retain(|channel, task| self.by_task.contains_key(&(*task, *channel)));
    }
}
