//! What a task shares with the other threads of its worker.

use super::bundle::Parcel;
use super::queue::Queue;
use super::stop::Waiter;
use crate::harness::control::{Heartbeat, Verdicts, Wait};
use crate::harness::model::meters::Meters;
use crate::harness::model::report::{TaskMetrics, TaskName, TaskStatus};
use parking_lot::Mutex;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};
use std::task::Wake;
use std::time::{Duration, Instant};

pub struct TaskCell {
    pub name: TaskName,
    /// The execute queue.
    pub queue: Queue<Parcel>,
    pub mailbox: Arc<Mailbox>,
    /// The executor's.
    pub waiter: Waiter,
    pub meters: Arc<Mutex<Meters>>,
    started: Instant,
    vitals: Mutex<Vitals>,
}

#[derive(Default)]
pub struct Vitals {
    pub status: TaskStatus,
    pub pulse: Pulse,
    pub confirmed_wait: u64,
    /// The last checkpoint for which it has stored its state.
    pub saved: u64,
    /// The serial numbers of a spout's tuples that were no longer pending when it last gave some up.
    pub settled: Option<Range<u64>>,
    pub metrics: TaskMetrics,
    pub ended: Option<Instant>,
}

/// An executor's signs of life.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pulse {
    /// Goes up whenever it comes back from the user's code.
    pub turns: u64,
    pub is_waiting: bool,
}

impl TaskCell {
    pub fn new(name: TaskName, queue: Queue<Parcel>, waiter: Waiter) -> Self {
        let mailbox = Arc::new(Mailbox { flags: AtomicU8::new(0), mail: Mutex::default(), executor: waiter.clone() });
        let (meters, vitals) = Default::default();
        Self { name, queue, mailbox, waiter, meters, started: Instant::now(), vitals }
    }

    /// Forgets the task's last attempt, whose threads have ended.
    pub fn reset(&self, capacity: usize) {
        self.queue.reset(capacity);
        self.mailbox.take();
        *self.meters.lock() = Meters::default();
        *self.vitals.lock() = Vitals::default();
    }

    pub fn vitals<T>(&self, access: impl FnOnce(&mut Vitals) -> T) -> T {
        access(&mut self.vitals.lock())
    }

    /// Runs a wait of the executor's, which must not look as if it were stuck. Also returns how long it took.
    pub fn waiting<T>(&self, wait: impl FnOnce() -> T) -> (T, Duration) {
        let mark = |is_waiting| self.vitals(|it| it.pulse = Pulse { turns: it.pulse.turns + 1, is_waiting });
        let start = Instant::now();
        mark(true);
        let outcome = wait();
        mark(false);
        (outcome, start.elapsed())
    }

    /// The part of a heartbeat that the task knows by itself.
    pub fn heartbeat(&self) -> Heartbeat {
        let queue_fill = self.queue.fill();
        let mut beat = self.vitals(|vitals| Heartbeat {
            status: vitals.status,
            confirmed_wait: vitals.confirmed_wait,
            saved: vitals.saved,
            uptime: vitals.ended.unwrap_or_else(Instant::now) - self.started,
            metrics: TaskMetrics { queue_fill, ..vitals.metrics.clone() },
            ..Heartbeat::default()
        });
        self.meters.lock().read_into(&mut beat.metrics);
        beat
    }
}

/// A task's control tuples. Posting never waits, which is what keeps the cycle formed by acks from deadlocking.
/// It is bounded all the same: there is at most one verdict per tuple, and the rest is overwritten.
pub struct Mailbox {
    flags: AtomicU8,
    mail: Mutex<Mail>,
    executor: Waiter,
}

#[derive(Default)]
pub struct Mail {
    pub verdicts: Vec<Verdicts>,
    pub wait: Option<Wait>,
    /// The component's own waker was used.
    pub is_woken: bool,
    /// A spout is to begin this checkpoint.
    pub checkpoint: Option<u64>,
    /// A lost session of this worker's has been replaced.
    pub has_new_session: bool,
    /// Some worker has replaced a lost session, so pending tuples may never be answered.
    pub has_lost_tuples: bool,
    /// Some spout has given up more tuples.
    pub has_settled: bool,
}

const POSTED: u8 = 1;
const PROBED: u8 = 2;

impl Mailbox {
    /// Executors look between any two tuples.
    #[inline]
    pub fn has_mail_or_probe(&self) -> bool {
        self.flags.load(SeqCst) != 0
    }

    pub fn has_mail(&self) -> bool {
        self.flags.load(SeqCst) & POSTED != 0
    }

    pub fn post(&self, write: impl FnOnce(&mut Mail)) {
        let mut mail = self.mail.lock();
        write(&mut mail);
        self.flags.fetch_or(POSTED, SeqCst);
        drop(mail);
        self.executor.waker().wake_by_ref();
    }

    /// Makes a busy executor end its run after this call, and so show that it is alive. An idle one sleeps on.
    pub fn probe(&self) {
        self.flags.fetch_or(PROBED, SeqCst);
    }

    #[inline]
    pub fn take_probe(&self) -> bool {
        self.flags.load(SeqCst) & PROBED != 0 && self.flags.fetch_and(!PROBED, SeqCst) != 0
    }

    pub fn take(&self) -> Mail {
        let mut mail = self.mail.lock();
        self.flags.store(0, SeqCst);
        std::mem::take(&mut mail)
    }
}

impl Wake for Mailbox {
    fn wake(self: Arc<Self>) {
        self.post(|mail| mail.is_woken = true);
    }
}
