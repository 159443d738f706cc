//! What a client keeps for each task that it sends to: above all, the channels that wait for the right to open.

use crate::id::{IdMap, TaskId};
use crate::wire::{Ask, ChannelNumber, Places, Tenure};
use std::collections::VecDeque;

/// A client has at most this many times the server's limit of channels that their user is done with.
const MOST_BACKLOG: usize = 4;

#[derive(Default)]
struct Target {
    channels: usize,
    leased: usize,
    finished: usize,
    /// The size of the items that sinks queued without room, and then left behind when they were dropped.
    left_by_sinks: u64,
    /// The channels without a place, and their sources. Each source's are oldest first, which is how they deliver.
    waiting: VecDeque<(ChannelNumber, TaskId)>,
    /// The channels opened or given up. It starts from a channel's number, which no earlier answer's limit exceeds.
    spent: u64,
    /// The request as the server has it.
    asked: Ask,
    answer: Places,
    is_due: bool,
}

/// What a client has to tell its server next.
pub(super) enum Step {
    Open { channel: ChannelNumber, credit: u64 },
    Ask(TaskId, Ask),
}

pub(super) struct Targets {
    by_task: IdMap<TaskId, Target>,
    /// Those that may have a step to take.
    due: VecDeque<TaskId>,
    /// The requests that the server has, which its limit bounds too, and the tasks that wait to make one.
    requests: usize,
    unasked: VecDeque<TaskId>,
    limit: usize,
    channels: usize,
    leased: usize,
    left_by_sinks: u64,
}

impl Targets {
    pub fn new(limit: usize) -> Self {
        let (by_task, due, unasked) = Default::default();
        Self { by_task, due, requests: 0, unasked, limit, channels: 0, leased: 0, left_by_sinks: 0 }
    }

    pub fn set_limit(&mut self, limit: usize) {
        self.limit = limit.max(1);
    }

    pub fn is_due(&self) -> bool {
        !self.due.is_empty()
    }

    fn finished(&self, task: TaskId) -> usize {
        self.by_task.get(&task).map_or(0, |target| target.finished)
    }

    /// Whether a new channel should take nothing until it has a place. A task's own finished channels count twice, so
    /// that a stalled one leaves room for the others.
    pub fn is_crowded(&self, task: TaskId) -> bool {
        self.channels + self.finished(task) >= self.limit
    }

    /// Whether there cannot even be a new channel for now. Only channels that end with nothing in them get this far.
    pub fn is_full(&self, task: TaskId) -> bool {
        self.channels - self.leased + self.finished(task) >= self.limit.saturating_mul(MOST_BACKLOG)
    }

    /// Whether only the user can make room for another channel, by finishing one.
    pub fn is_at_limit(&self, task: TaskId) -> bool {
        self.leased >= self.limit || self.is_refused(task)
    }

    pub fn is_refused(&self, task: TaskId) -> bool {
        self.by_task.get(&task).is_some_and(|target| target.answer.is_refused && !target.waiting.is_empty())
    }

    pub fn add(&mut self, (source, task): (TaskId, TaskId), channel: ChannelNumber, tenure: Tenure) {
        let target = self.by_task.entry(task).or_default();
        if target.waiting.is_empty() {
            (target.spent, target.answer) = (channel.0, Places::default());
        }
        target.waiting.push_back((channel, source));
        (target.channels, self.channels) = (target.channels + 1, self.channels + 1);
        self.change(task, Tenure::Shared, tenure);
        self.make_due(task);
    }

    pub fn change(&mut self, task: TaskId, old: Tenure, new: Tenure) {
        let moved = |count: &mut usize, kind| *count = *count + usize::from(new == kind) - usize::from(old == kind);
        moved(&mut self.leased, Tenure::Leased);
        if let Some(target) = self.by_task.get_mut(&task) {
            moved(&mut target.leased, Tenure::Leased);
            moved(&mut target.finished, Tenure::Finished);
        }
    }

    /// The channel has been opened or [withdrawn](Self::withdraw), or else the session is over.
    pub fn remove(&mut self, task: TaskId, tenure: Tenure) {
        self.change(task, tenure, Tenure::Shared);
        self.by_task.get_mut(&task).into_iter().for_each(|target| target.channels -= 1);
        self.channels -= 1;
        self.tidy(task);
    }

    fn tidy(&mut self, task: TaskId) {
        if self.by_task.get(&task).is_some_and(|target| target.channels == 0 && !target.is_due) {
            self.by_task.remove(&task);
        }
    }

    fn make_due(&mut self, task: TaskId) {
        if self.by_task.get_mut(&task).is_some_and(|target| !std::mem::replace(&mut target.is_due, true)) {
            self.due.push_back(task);
        }
    }

    /// Returns the channels that the server has just refused a place, in order.
    pub fn on_answer(&mut self, task: TaskId, answer: Places) -> Vec<ChannelNumber> {
        let target = self.by_task.get_mut(&task).filter(|it| it.spent.max(it.answer.limit) <= answer.limit);
        let Some(target) = target else { return Vec::new() };
        target.answer = answer;
        if let Some(passed_over) = answer.passed_over {
            target.waiting.make_contiguous().sort_by_key(|&(_, source)| source == passed_over);
        }
        let placed = if answer.is_refused { (answer.limit - target.spent) as usize } else { usize::MAX };
        let mut refused: Vec<_> = target.waiting.iter().skip(placed).map(|&(channel, _)| channel).collect();
        refused.sort_unstable();
        self.make_due(task);
        refused
    }

    /// Takes channels out of the line. `channels` is in order.
    pub fn withdraw(&mut self, task: TaskId, channels: &[ChannelNumber]) {
        if let Some(target) = self.by_task.get_mut(&task).filter(|_| !channels.is_empty()) {
            target.waiting.retain(|(channel, _)| channels.binary_search(channel).is_err());
            // The server judges the new request afresh.
            (target.spent, target.answer.is_refused) = (target.spent + channels.len() as u64, false);
        }
        self.make_due(task);
    }

    pub fn next_step(&mut self) -> Option<Step> {
        loop {
            let task = *self.due.front()?;
            let target = self.by_task.get_mut(&task)?;
            let had_request = target.asked.spent < target.asked.wanted;
            let step = if target.spent < target.answer.limit.min(target.asked.wanted)
                && let Some((channel, _)) = target.waiting.pop_front()
            {
                (target.spent, target.asked.spent) = (target.spent + 1, target.asked.spent + 1);
                Some(Step::Open { channel, credit: target.answer.credit })
            } else if !had_request && !target.waiting.is_empty() && self.requests >= self.limit {
                // It stays due, so that it is in one line only.
                self.unasked.extend(self.due.pop_front());
                continue;
            } else {
                self.due.pop_front();
                target.is_due = false;
                let (spent, waiting) = (target.spent, target.waiting.len());
                let unfinished = waiting.min(target.leased) as u64;
                let next = target.waiting.front().map_or(target.asked.next, |&(_, source)| source);
                let ask = Ask { spent, wanted: spent + waiting as u64, unfinished, next };
                let is_news = Ask { unfinished, ..target.asked } != ask;
                target.asked = ask;
                (is_news && (had_request || waiting > 0)).then_some(Step::Ask(task, ask))
            };
            self.requests =
                self.requests + usize::from(target.asked.spent < target.asked.wanted) - usize::from(had_request);
            if self.requests < self.limit {
                self.due.extend(self.unasked.pop_front());
            }
            self.tidy(task);
            if step.is_some() {
                return step;
            }
        }
    }

    /// Sinks that come and go could fill memory with their one item each. That is charged to the task that they go to.
    pub fn lets_sinks_overdraw(&self, task: TaskId, budget: u64) -> bool {
        self.left_by_sinks < budget || self.by_task.get(&task).is_none_or(|target| target.left_by_sinks == 0)
    }

    pub fn count_left_by_sinks(&mut self, task: TaskId, added: u64, released: u64) {
        self.left_by_sinks = self.left_by_sinks + added - released;
        if let Some(target) = self.by_task.get_mut(&task) {
            target.left_by_sinks = target.left_by_sinks + added - released;
        }
    }
}
