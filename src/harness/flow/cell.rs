//! What a task shares with the other threads of its worker.

use super::bundle::Parcel;
use super::queue::Queue;
use super::stop::Waiter;
use crate::harness::control::{Heartbeat, Pulse, Verdicts, Wait};
use crate::harness::model::report::{TaskMetrics, TaskName, TaskStatus};
use parking_lot::Mutex;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Wake;
use std::time::{Duration, Instant};

pub struct TaskCell {
    pub name: TaskName,
    /// The execute queue.
    pub queue: Queue<Parcel>,
    pub mailbox: Arc<Mailbox>,
    /// The executor's.
    pub waiter: Waiter,
    started: Instant,
    vitals: Mutex<Vitals>,
}

#[derive(Default)]
pub struct Vitals {
    pub status: TaskStatus,
    pub pulse: Pulse,
    pub confirmed_wait: u64,
    pub metrics: TaskMetrics,
    pub ended: Option<Instant>,
}

impl TaskCell {
    pub fn new(name: TaskName, queue: Queue<Parcel>, waiter: Waiter) -> Self {
        let mailbox = Mailbox { has_mail: AtomicBool::new(false), mail: Mutex::default(), executor: waiter.clone() };
        Self { name, queue, mailbox: Arc::new(mailbox), waiter, started: Instant::now(), vitals: Mutex::default() }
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
        self.vitals(|vitals| Heartbeat {
            status: vitals.status,
            confirmed_wait: vitals.confirmed_wait,
            uptime: vitals.ended.unwrap_or_else(Instant::now) - self.started,
            metrics: TaskMetrics { queue_fill, ..vitals.metrics.clone() },
            ..Heartbeat::default()
        })
    }
}

/// A task's control tuples. Posting never waits, which is what keeps the cycle formed by acks from deadlocking.
/// It is bounded all the same: there is at most one verdict per tuple, and the rest is overwritten.
pub struct Mailbox {
    has_mail: AtomicBool,
    mail: Mutex<Mail>,
    executor: Waiter,
}

#[derive(Default)]
pub struct Mail {
    pub verdicts: Vec<Verdicts>,
    pub wait: Option<Wait>,
    /// The component's own waker was used.
    pub is_woken: bool,
}

impl Mailbox {
    /// Executors look between any two tuples.
    #[inline]
    pub fn has_mail(&self) -> bool {
        self.has_mail.load(Ordering::Relaxed)
    }

    pub fn post(&self, write: impl FnOnce(&mut Mail)) {
        let mut mail = self.mail.lock();
        write(&mut mail);
        self.has_mail.store(true, Ordering::Relaxed);
        drop(mail);
        self.executor.waker().wake_by_ref();
    }

    /// Makes a busy executor end its batch after this call, and so show that it is alive. An idle one sleeps on.
    pub fn probe(&self) {
        self.has_mail.store(true, Ordering::Relaxed);
    }

    pub fn take(&self) -> Mail {
        let mut mail = self.mail.lock();
        self.has_mail.store(false, Ordering::Relaxed);
        std::mem::take(&mut mail)
    }
}

impl Wake for Mailbox {
    fn wake(self: Arc<Self>) {
        self.post(|mail| mail.is_woken = true);
    }
}
