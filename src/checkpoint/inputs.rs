//! Where each input stands, and the totals that spare a delivery from looking at all of them.

use super::Barrier;
use crate::{ChannelId, TaskId};
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

/// What one source task sends to one queue, through one channel at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Input {
    // First, so that a queue's inputs sort together.
    target: TaskId,
    source: TaskId,
}

impl Input {
    /// The input from `source` to the queue of `target`.
    pub const fn new(source: TaskId, target: TaskId) -> Self {
        Self { source, target }
    }

    /// The sending task.
    pub const fn source(self) -> TaskId {
        self.source
    }

    /// The task whose queue it arrives in.
    pub const fn target(self) -> TaskId {
        self.target
    }
}

impl fmt::Display for Input {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "from task {} to task {}", self.source, self.target)
    }
}

/// | Stage | Entered on | Checkpoints | Progress |
/// |---|---|---|---|
/// | `Open` | `add_input`, or a new channel when `Ended` | Wait for its barrier | Counts, unless idle |
/// | `Ended` | The `End` of its only channel, when `Open` | Go on without it | Does not count |
/// | `Lost` | `Lost`, or its queue closing when `Open` | Are abandoned | Counts, unless idle |
/// | `Removed` | `remove_input` | Go on without it | Does not count |
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Stage {
    Open,
    Ended,
    Lost,
    #[default]
    Removed,
}

#[derive(Default)]
struct Entry {
    stage: Stage,
    /// Those that have delivered something, but not their end.
    channels: BTreeSet<ChannelId>,
    /// The last barrier that it brought in time.
    barrier: Option<Barrier>,
    /// Whether `barrier` stands for the end of a channel that is still being read.
    is_passed_by_end: bool,
    /// Whether the engine has said that one channel may follow another.
    has_successors: bool,
    time: Option<u64>,
    is_idle: bool,
}

/// What an entry adds to the totals.
#[derive(PartialEq, Eq)]
struct Share {
    is_unfinished: bool,
    is_awaited: bool,
    fault: Option<Cause>,
    holds_progress: bool,
    time: Option<u64>,
}

impl Entry {
    fn share(&self, input: Input, latest: Option<Barrier>) -> Share {
        let is_unfinished = matches!(self.stage, Stage::Open | Stage::Lost);
        Share {
            is_unfinished,
            is_awaited: is_unfinished && self.barrier != latest,
            fault: match self.stage {
                Stage::Lost => Some(Cause::Lost(input)),
                Stage::Open if self.channels.len() > 1 => Some(Cause::Overlap(input)),
                _ => None,
            },
            holds_progress: is_unfinished && !self.is_idle,
            time: self.time,
        }
    }
}

#[derive(Default)]
pub(super) struct Inputs {
    entries: BTreeMap<Input, Entry>,
    /// The barrier of the last checkpoint that started.
    latest: Option<Barrier>,
    unfinished: usize,
    /// How many unfinished inputs have not brought `latest`.
    awaited: usize,
    faults: BTreeMap<Input, Cause>,
    /// The progress of those that count. One that has sent none sorts first.
    times: BTreeSet<(Option<u64>, Input)>,
    /// The most that any input has promised.
    greatest_time: Option<u64>,
}

impl Inputs {
    pub fn add(&mut self, input: Input, has_successors: bool) {
        let entry = self.entries.entry(input).or_default();
        if has_successors && !entry.has_successors && entry.is_passed_by_end {
            tracing::warn!(
                "a checkpoint took the end of the input {input} for its last: call `add_input` at the start"
            );
        }
        entry.has_successors |= has_successors;
        self.change(input, |entry| entry.stage = Stage::Open);
    }

    pub fn remove(&mut self, input: Input) {
        self.change(input, |entry| entry.stage = Stage::Removed);
    }

    pub fn is_declared(&self, input: Input) -> bool {
        self.entries.get(&input).is_some_and(|entry| entry.stage != Stage::Removed)
    }

    /// Notes that `channel` has delivered something. Says whether the input now has more than one.
    pub fn use_channel(&mut self, input: Input, channel: ChannelId) -> bool {
        let mut overlaps = false;
        self.change(input, |entry| {
            entry.channels.insert(channel);
            overlaps = entry.channels.len() > 1;
            if entry.stage == Stage::Ended {
                entry.stage = Stage::Open;
            }
        });
        overlaps
    }

    pub fn end_channel(&mut self, input: Input, channel: ChannelId) {
        self.change(input, |entry| {
            entry.channels.remove(&channel);
            if entry.stage == Stage::Open && entry.channels.is_empty() {
                entry.stage = Stage::Ended;
            }
            // A channel that follows after all has yet to bring the barrier.
            entry.barrier.take_if(|_| entry.is_passed_by_end);
        });
    }

    /// Says whether it had any.
    pub fn forget_channels(&mut self, input: Input) -> bool {
        let mut had_any = false;
        self.change(input, |entry| had_any = !std::mem::take(&mut entry.channels).is_empty());
        had_any
    }

    pub fn lose(&mut self, input: Input) {
        self.change(input, |entry| {
            if entry.stage == Stage::Open {
                entry.stage = Stage::Lost;
            }
        });
    }

    pub fn of_queue(&self, target: TaskId) -> Vec<Input> {
        let range = Input::new(TaskId(0), target)..=Input::new(TaskId(u32::MAX), target);
        self.entries.range(range).map(|(&input, _)| input).collect()
    }

    pub fn set_idle(&mut self, input: Input, is_idle: bool) {
        self.change(input, |entry| entry.is_idle = is_idle);
    }

    pub fn advance(&mut self, input: Input, time: u64) {
        self.greatest_time = self.greatest_time.max(Some(time));
        self.change(input, |entry| (entry.time, entry.is_idle) = (entry.time.max(Some(time)), false));
    }

    /// The least progress of those that count. If only idle ones are left it is the greatest, which it would be anyway
    /// had they fallen idle in the order of their times.
    pub fn progress(&self) -> Option<u64> {
        self.times.first().map_or(self.greatest_time.filter(|_| !self.are_finished()), |&(time, _)| time)
    }

    /// `barrier` is later than any that an input has brought.
    pub fn await_barrier(&mut self, barrier: Barrier) {
        (self.latest, self.awaited) = (Some(barrier), self.unfinished);
    }

    pub fn pass_barrier(&mut self, input: Input) {
        let latest = self.latest;
        self.change(input, |entry| (entry.barrier, entry.is_passed_by_end) = (latest, false));
    }

    /// Takes an end that is still queued for the barrier, unless another channel may follow. Says whether it has.
    pub fn pass_end(&mut self, input: Input) -> bool {
        let (latest, is_last) = (self.latest, self.entries.get(&input).is_some_and(|entry| !entry.has_successors));
        if is_last {
            self.change(input, |entry| (entry.barrier, entry.is_passed_by_end) = (latest, true));
        }
        is_last
    }

    pub fn is_awaited(&self, input: Input) -> bool {
        self.entries.get(&input).is_some_and(|entry| entry.share(input, self.latest).is_awaited)
    }

    pub fn awaits_any(&self) -> bool {
        self.awaited > 0
    }

    pub fn are_finished(&self) -> bool {
        self.unfinished == 0
    }

    /// Why no checkpoint can start now.
    pub fn fault(&self) -> Option<Cause> {
        self.faults.values().next().copied()
    }

    /// Every change to an entry goes through here, so that the totals cannot drift.
    fn change(&mut self, input: Input, change: impl FnOnce(&mut Entry)) {
        let Some(entry) = self.entries.get_mut(&input) else { return };
        let old = entry.share(input, self.latest);
        change(entry);
        let new = entry.share(input, self.latest);
        if new == old {
            return;
        }
        self.unfinished = self.unfinished + usize::from(new.is_unfinished) - usize::from(old.is_unfinished);
        self.awaited = self.awaited + usize::from(new.is_awaited) - usize::from(old.is_awaited);
        match new.fault {
            Some(cause) => self.faults.insert(input, cause),
            None => self.faults.remove(&input),
        };
        self.times.remove(&(old.time, input));
        if new.holds_progress {
            self.times.insert((new.time, input));
        }
    }
}
/// Why a checkpoint was abandoned.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Cause {
    /// The engine called [`abandon`](super::Aligner::abandon).
    #[error("the engine abandoned it")]
    Requested,
    /// This later checkpoint took its place. The later barrier came as an urgent marker, or on an input that had
    /// skipped the earlier one.
    #[error("checkpoint {} superseded it", .0.id())]
    Superseded(Barrier),
    /// Its in-flight messages came to more than [`max_in_flight`](super::AlignerConfig::max_in_flight).
    #[error("its in-flight messages are above the limit")]
    TooLarge,
    /// This input was lost, or its server closed, before it brought the barrier.
    #[error("the input {0} is lost")]
    Lost(Input),
    /// This input had two channels at once, from different clients. They have no common order for a barrier to divide.
    #[error("the input {0} has two channels at once")]
    Overlap(Input),
}
