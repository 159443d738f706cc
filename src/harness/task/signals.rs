//! What a task has told its bolts about event time and the end of its input.

use crate::TaskId;
use crate::harness::flow::bundle::Signal;
use crate::harness::model::plan::Plan;

/// A source that is done holds no progress back, not even if it replays tuples later.
const DONE: [Signal; 2] = [Signal::Done, Signal::Progress(u64::MAX)];

pub struct Signals {
    bolts: Vec<TaskId>,
    progress_targets: Vec<TaskId>,
    /// Zero if no bolt downstream uses event time.
    time_step: u64,
    /// The task's own progress, and the last that it has sent. Zero promises nothing, and is never sent.
    progress: u64,
    sent_progress: u64,
    /// The progress for a checkpoint. The greatest time ends only this run, and would freeze the next.
    lasting_progress: u64,
    is_done: bool,
}

impl Signals {
    pub fn new(plan: &Plan, task: TaskId) -> Self {
        Self {
            bolts: plan.targets_of(task).into_iter().filter(|&target| plan.is_bolt(target)).collect(),
            progress_targets: plan.targets_of(task).into_iter().filter(|&target| plan.follows_time(target)).collect(),
            time_step: plan.time_step_after(task),
            progress: 0,
            sent_progress: 0,
            lasting_progress: 0,
            is_done: false,
        }
    }

    pub fn progress(&self) -> u64 {
        self.progress
    }

    pub fn lasting_progress(&self) -> u64 {
        self.lasting_progress
    }

    pub fn targets_of(&self, signal: Signal) -> &[TaskId] {
        if let Signal::Progress(_) = signal { &self.progress_targets } else { &self.bolts }
    }

    /// Each signal ends the batches, so there is one only for a time that can close a window.
    #[inline]
    pub fn advance(&mut self, time: u64) -> Option<Signal> {
        self.progress = self.progress.max(time);
        if self.progress < u64::MAX {
            self.lasting_progress = self.progress;
        }
        let next = self.sent_progress.saturating_add(self.time_step);
        if self.time_step == 0 || self.sent_progress == u64::MAX || time < next {
            return None;
        }
        self.sent_progress = if time == u64::MAX { time } else { time - time % self.time_step };
        Some(Signal::Progress(self.sent_progress))
    }

    pub fn set_done(&mut self, is_done: bool) -> impl Iterator<Item = Signal> + use<> {
        let is_news = std::mem::replace(&mut self.is_done, is_done) != is_done;
        let signals = if is_done { &DONE[..] } else { &[Signal::NotDone] };
        signals.iter().copied().filter(move |_| is_news)
    }

    /// All that a bolt has to hear which has heard nothing yet.
    pub fn standing(&self) -> impl Iterator<Item = Signal> + use<> {
        let progress = (self.sent_progress > 0).then_some(Signal::Progress(self.sent_progress));
        progress.into_iter().chain(self.is_done.then_some(DONE).into_iter().flatten())
    }
}
