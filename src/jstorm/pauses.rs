//! What a server has to tell one client.

use super::wire::Flow;
use crate::id::TaskId;
use std::collections::BTreeSet;
use std::io::{self, Write};

/// A client that does not read costs one entry per task, and hears only of real changes once it does.
#[derive(Default)]
pub(super) struct Pauses {
    paused: BTreeSet<TaskId>,
    /// What the client will take to be paused, once it has read `unwritten`.
    told: BTreeSet<TaskId>,
    has_news: bool,
    unwritten: Vec<u8>,
}

impl Pauses {
    pub fn set(&mut self, task: TaskId, paused: bool) {
        self.has_news |= if paused { self.paused.insert(task) } else { self.paused.remove(&task) };
    }

    /// Writes once. Returns 0 if there is nothing to write.
    pub fn write(&mut self, output: &mut dyn Write) -> io::Result<usize> {
        if self.unwritten.is_empty() && std::mem::take(&mut self.has_news) {
            let flow = |task: &TaskId| Flow { paused: self.paused.contains(task), task: task.0 as i32 }.encode();
            self.unwritten = self.paused.symmetric_difference(&self.told).flat_map(flow).collect();
            self.told.clone_from(&self.paused);
        }
        if self.unwritten.is_empty() {
            return Ok(0);
        }
        let wrote = output.write(&self.unwritten)?;
        self.unwritten.drain(..wrote);
        Ok(wrote)
    }
}
