//! What a bolt's sources have signalled.

use crate::TaskId;
use std::collections::{BTreeMap, BTreeSet};

pub struct Sources {
    /// The progress of each whose end has not come.
    open: BTreeMap<TaskId, u64>,
    by_progress: BTreeSet<(u64, TaskId)>,
    /// Those that may send more than replays.
    busy: BTreeSet<TaskId>,
}

impl Sources {
    pub fn new(sources: &[TaskId]) -> Self {
        Self {
            open: sources.iter().map(|&source| (source, 0)).collect(),
            by_progress: sources.iter().map(|&source| (0, source)).collect(),
            busy: sources.iter().copied().collect(),
        }
    }

    pub fn advance(&mut self, source: TaskId, time: u64) {
        if let Some(progress) = self.open.get_mut(&source).filter(|progress| time > **progress) {
            self.by_progress.remove(&(std::mem::replace(progress, time), source));
            self.by_progress.insert((time, source));
        }
    }

    pub fn set_done(&mut self, source: TaskId, is_done: bool) {
        if is_done {
            self.busy.remove(&source);
        } else if self.open.contains_key(&source) {
            self.busy.insert(source);
        }
    }

    pub fn end(&mut self, source: TaskId) {
        self.set_done(source, true);
        if let Some(progress) = self.open.remove(&source) {
            self.by_progress.remove(&(progress, source));
        }
    }

    pub fn least_progress(&self) -> u64 {
        self.by_progress.first().map_or(u64::MAX, |&(time, _)| time)
    }

    pub fn are_done(&self) -> bool {
        self.busy.is_empty()
    }

    pub fn have_ended(&self) -> bool {
        self.open.is_empty()
    }
}
