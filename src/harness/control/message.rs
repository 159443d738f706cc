//! The control messages.

use crate::TaskId;
use crate::harness::model::plan::Placement;
use crate::harness::model::report::{TaskMetrics, TaskName, TaskReport, TaskStatus};
use std::ops::Range;
use std::time::Duration;

/// A topology only ever moves down this list.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    /// The spouts wait until every task is ready.
    #[default]
    Starting,
    Running,
    /// The spouts emit no more, and wait for their pending tuples.
    Stopping,
    /// Every spout is exhausted, and the end of the stream passes from task to task.
    Draining,
}

/// What the topology is to do. Any worker can change its copy, and merging makes all copies agree.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Orders {
    pub phase: Phase,
    /// How often the spouts were deactivated or activated, starting with the former.
    pub(super) switches: u64,
    /// With ackers: whether some task has sent a tuple that no spout would replay.
    pub has_untracked: bool,
    /// A worker that was lost after that. The topology goes on, but its end is no success.
    pub unmended: Option<usize>,
}

impl Orders {
    pub fn is_active(self) -> bool {
        self.switches & 1 == 0
    }

    pub fn set_active(&mut self, active: bool) {
        self.switches = self.switches.saturating_add((self.is_active() != active).into());
    }

    pub fn advance(&mut self, phase: Phase) {
        self.phase = self.phase.max(phase);
    }

    pub fn merge(&mut self, other: Self) {
        self.advance(other.phase);
        self.switches = self.switches.max(other.switches);
        self.has_untracked |= other.has_untracked;
        self.unmended = self.unmended.max(other.unmended);
    }
}

/// How long a spout waits per tuple. It confirms by repeating the serial number in its heartbeats.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Wait {
    pub serial: u64,
    pub per_tuple: Duration,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Heartbeat {
    pub status: TaskStatus,
    pub is_stuck: bool,
    /// A bolt's time per tuple, from when it is overloaded until it is relieved.
    pub overload: Option<Duration>,
    pub confirmed_wait: u64,
    /// The last checkpoint for which it has stored its state, or zero.
    pub saved: u64,
    pub uptime: Duration,
    pub metrics: TaskMetrics,
}

impl Heartbeat {
    pub fn into_report(self, task: &TaskName, placement: Placement) -> TaskReport {
        let Self { status, uptime, metrics, .. } = self;
        TaskReport { task: task.clone(), worker: placement.worker_of(task.id()), status, uptime, metrics }
    }
}

/// A worker's own heartbeat.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Standing {
    pub worker: usize,
    pub workers: usize,
    pub orders: Orders,
    pub reaches_all: bool,
    /// The attempt that its orders are of.
    pub attempt: u64,
    /// Random for each run of the worker.
    pub run: u64,
    /// How often it has lost a session and been connected again.
    pub losses: u64,
    pub last_checkpoint: u64,
}

/// The order to stop all tasks, and to start them anew.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Attempt {
    /// Zero in a topology without checkpoints.
    pub number: u64,
    /// The run of the worker that it is meant for.
    pub run: u64,
    /// Marks the states that its tasks save.
    pub stamp: u64,
    pub checkpoint: Option<u64>,
}

/// The roots whose trees are complete, and those whose trees have failed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Verdicts {
    pub acked: Vec<u64>,
    pub failed: Vec<u64>,
}

impl Verdicts {
    /// This many fit in a control message with room to spare.
    pub const MOST: usize = 2048;

    pub fn len(&self) -> usize {
        self.acked.len() + self.failed.len()
    }
}

/// A worker's last message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Farewell {
    pub worker: usize,
    /// Where and why the topology ended early, if it did.
    pub failure: Option<(usize, String)>,
}

impl Farewell {
    /// The text is cut to what fits in a control message.
    pub fn failed(worker: usize, origin: usize, text: &str) -> Self {
        Self { worker, failure: Some((origin, text.chars().take(4096).collect())) }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Message {
    /// From an acker to a spout.
    Verdicts(TaskId, Verdicts),
    /// From a task to the master.
    Heartbeat(TaskId, Heartbeat),
    /// From a worker to the master.
    Standing(Standing),
    /// From the master to a worker.
    Orders(Orders),
    /// From the master to a spout.
    Wait(TaskId, Wait),
    /// From each worker to each other one.
    Farewell(Farewell),
    /// From a worker that has met all others, to each other one: how many lost sessions it has replaced.
    Losses(usize, u64),
    /// From a spout to each worker: none of its tuples with these serial numbers is pending any more.
    Settled(TaskId, Range<u64>),
    /// From a bolt to each worker, with a target delay: how many tuples a batch for it may have.
    BatchSize(TaskId, usize),
    /// From the master to a worker.
    Attempt(Attempt),
    /// From the master to a worker, for its spouts: begin this checkpoint.
    Checkpoint(u64),
}

impl Message {
    /// The task that it is from or for, where it is not between workers.
    pub fn task(&self) -> Option<TaskId> {
        match self {
            Self::Verdicts(task, _) | Self::Heartbeat(task, _) | Self::Wait(task, _) => Some(*task),
            Self::Settled(task, _) | Self::BatchSize(task, _) => Some(*task),
            _ => None,
        }
    }

    /// Whether it holds only for the attempt in which it was sent.
    pub fn is_of_one_attempt(&self) -> bool {
        matches!(self, Self::Heartbeat(..) | Self::Orders(_) | Self::Wait(..) | Self::Checkpoint(_))
    }
}
