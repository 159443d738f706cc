//! What a bolt's sources have signalled.

use crate::TaskId;
use std::collections::{BTreeMap, BTreeSet};

pub struct Sources {
    /// The progress of each whose end has not come.
    open: BTreeMap<TaskId, u64>,
    /// Those that are not done, by their progress.
    busy: BTreeSet<(u64, TaskId)>,
    count: usize,
}

impl Sources {
    pub fn new(sources: &[TaskId]) -> Self {
        Self {
            open: sources.iter().map(|&source| (source, 0)).collect(),
            busy: sources.iter().map(|&source| (0, source)).collect(),
            count: sources.len(),
        }
    }

    pub fn advance(&mut self, source: TaskId, time: u64) {
        if let Some(progress) = self.open.get_mut(&source).filter(|progress| time > **progress)
            && self.busy.remove(&(std::mem::replace(progress, time), source))
        {
            self.busy.insert((time, source));
        }
    }

    pub fn set_done(&mut self, source: TaskId, is_done: bool) {
        match self.open.get(&source) {
            Some(&progress) if is_done => _ = self.busy.remove(&(progress, source)),
            Some(&progress) => _ = self.busy.insert((progress, source)),
            None => {}
        }
    }

    /// It stays done, or not done, for good.
    pub fn end(&mut self, source: TaskId) {
        self.open.remove(&source);
    }

    /// `None` if all are done.
    pub fn least_progress(&self) -> Option<u64> {
        self.busy.first().map(|&(time, _)| time)
    }

    pub fn are_done(&self) -> bool {
        self.busy.is_empty()
    }

    pub fn has_any_ended(&self) -> bool {
        self.open.len() < self.count
    }

    pub fn have_all_ended(&self) -> bool {
        self.open.is_empty()
    }
}
