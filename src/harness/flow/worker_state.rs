//! What all threads of a worker share. It holds nothing of the transport, so it can outlive the sockets.

use super::cell::{Mail, TaskCell};
use super::events::EventSink;
use super::queue::Queue;
use super::stop::{Ending, StopSignal, Waiter};
use crate::TaskId;
use crate::harness::control::{Orders, Phase};
use crate::harness::model::component::Role;
use crate::harness::model::config::EventHook;
use crate::harness::model::error::{BoxError, RunError, Stopped};
use crate::harness::model::plan::{Placement, Plan};
use crate::harness::model::report::{TaskName, TaskStatus};
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Instant;

/// An acker's tuples are whole batches of acks.
const ACKER_QUEUE_CAPACITY: usize = 256;
const LARGEST_BATCH: usize = 256;
const BATCHES_PER_QUEUE: usize = 8;

pub struct WorkerState {
    pub plan: Arc<Plan>,
    pub placement: Placement,
    pub stop: Arc<StopSignal>,
    pub events: EventSink,
    /// The tasks of this worker.
    pub cells: BTreeMap<TaskId, Arc<TaskCell>>,
    pub supervisor: Waiter,
    orders: Mutex<Orders>,
    /// Whether this worker was asked for a graceful shutdown, which outlasts a rollback.
    is_shutting_down: AtomicBool,
    /// Whether every other worker has joined this one.
    has_met_all: AtomicBool,
    /// Whether a task has something to tell the master before its next heartbeat.
    has_news: AtomicBool,
    /// Whether an executor has begun a run of several calls since the last probe.
    wants_probe: AtomicBool,
    /// For each task of the topology, how many tuples a batch for it may have.
    batch_sizes: Vec<AtomicUsize>,
    /// For each spout that has given tuples up, the serial numbers of tuples that are no longer pending.
    settled: Mutex<BTreeMap<TaskId, Range<u64>>>,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

/// The capacity of a task's execute queue when it starts.
pub fn first_capacity(plan: &Plan, task: TaskId) -> usize {
    match plan.component_of(task).role {
        Role::Acker => ACKER_QUEUE_CAPACITY,
        _ => plan.config.target_delay.map_or(plan.config.queue_capacity, |_| 1),
    }
}

fn batch_size_for(capacity: usize) -> usize {
    (capacity / BATCHES_PER_QUEUE).clamp(1, LARGEST_BATCH)
}

impl WorkerState {
    pub fn new(plan: Arc<Plan>, placement: Placement, hook: EventHook, stop: Arc<StopSignal>) -> Self {
        let cell = |task: &TaskName| {
            let queue = Queue::new(first_capacity(&plan, task.id()), &plan.config);
            (task.id(), Arc::new(TaskCell::new(task.clone(), queue, stop.waiter())))
        };
        Self {
            placement,
            events: EventSink::new(hook),
            cells: plan.tasks().filter(|task| placement.is_local(task.id())).map(cell).collect(),
            supervisor: stop.waiter(),
            orders: Mutex::default(),
            is_shutting_down: AtomicBool::new(false),
            has_met_all: AtomicBool::new(false),
            has_news: AtomicBool::new(false),
            wants_probe: AtomicBool::new(false),
            batch_sizes: plan.tasks().map(|task| batch_size_for(first_capacity(&plan, task.id())).into()).collect(),
            settled: Mutex::default(),
            threads: Mutex::default(),
            stop,
            plan,
        }
    }

    pub fn post_to_all(&self, write: impl Fn(&mut Mail)) {
        self.cells.values().for_each(|cell| cell.mailbox.post(&write));
    }

    pub fn orders(&self) -> Orders {
        *self.orders.lock()
    }

    pub fn amend_orders(&self, amend: impl FnOnce(&mut Orders)) {
        let mut orders = self.orders.lock();
        let before = *orders;
        amend(&mut orders);
        if *orders != before {
            drop(orders);
            self.post_to_all(|_| {});
            self.announce_news();
        }
    }

    pub fn shut_down(&self) {
        self.is_shutting_down.store(true, Ordering::SeqCst);
        self.amend_orders(|orders| orders.advance(Phase::Stopping));
    }

    pub fn roll_orders_back(&self) {
        self.amend_orders(|orders| {
            orders.phase = Phase::Starting;
            if self.is_shutting_down.load(Ordering::SeqCst) {
                orders.advance(Phase::Stopping);
            }
        });
    }

    /// Until then, a peer may still be sending to this worker's predecessor, where answers to new tuples would be lost.
    pub fn has_met_all(&self) -> bool {
        self.has_met_all.load(Ordering::Acquire)
    }

    pub fn note_all_met(&self) {
        if !self.has_met_all.swap(true, Ordering::AcqRel) {
            self.post_to_all(|_| {});
        }
    }

    /// Has the supervisor end the caller's run soon, in case its calls turn slow.
    pub fn ask_for_probe(&self) {
        if !self.wants_probe.load(Ordering::SeqCst) && !self.wants_probe.swap(true, Ordering::SeqCst) {
            self.supervisor.waker().wake_by_ref();
        }
    }

    pub fn wants_probe(&self) -> bool {
        self.wants_probe.load(Ordering::SeqCst)
    }

    pub fn probe_all(&self) {
        // First, so that an executor which has found the flag set is sure to be probed.
        self.wants_probe.store(false, Ordering::SeqCst);
        self.cells.values().for_each(|cell| cell.mailbox.probe());
    }

    #[inline]
    pub fn batch_size(&self, task: TaskId) -> usize {
        self.batch_sizes[task.0 as usize].load(Ordering::Relaxed)
    }

    /// What the batch size shows of the capacity of the task's queue. `None` if the task may be ever so slow.
    pub fn least_capacity(&self, task: TaskId) -> Option<usize> {
        Some(self.batch_size(task)).filter(|&size| size > 1).map(|size| size * BATCHES_PER_QUEUE)
    }

    pub fn set_batch_size(&self, task: TaskId, size: usize) {
        if let Some(known) = self.batch_sizes.get(task.0 as usize) {
            known.store(size.clamp(1, LARGEST_BATCH), Ordering::Relaxed);
        }
    }

    /// The batches for the task follow, on every worker.
    pub fn resize_queue(&self, cell: &TaskCell, capacity: usize) {
        cell.queue.resize(capacity);
        // A power of two, so that the other workers are seldom told.
        let size = 1 << batch_size_for(capacity).ilog2();
        if self.batch_size(cell.name.id()) != size {
            self.set_batch_size(cell.name.id(), size);
            self.announce_news();
        }
    }

    pub fn settled(&self) -> Vec<Range<u64>> {
        self.settled.lock().values().cloned().collect()
    }

    pub fn note_settled(&self, spout: TaskId, serials: Range<u64>) {
        if self.plan.has(spout) {
            self.settled.lock().insert(spout, serials);
            self.post_to_all(|mail| mail.has_settled = true);
        }
    }

    pub fn set_status(&self, cell: &TaskCell, status: TaskStatus) {
        let is_last = matches!(status, TaskStatus::Finished | TaskStatus::Stopped | TaskStatus::Failed);
        let is_news = cell.vitals(|vitals| {
            // A codec's thread can fail a task, whose executor then merely stops.
            let is_news = vitals.status != status && vitals.status != TaskStatus::Failed;
            if is_news {
                (vitals.status, vitals.ended) = (status, is_last.then(Instant::now));
            }
            is_news
        });
        if is_news {
            self.announce_news();
        }
    }

    pub fn announce_news(&self) {
        self.has_news.store(true, Ordering::Release);
        self.supervisor.waker().wake_by_ref();
    }

    pub fn take_news(&self) -> bool {
        self.has_news.swap(false, Ordering::Acquire)
    }

    /// Stops the topology in the task's name, unless it is stopping already.
    pub fn fail(&self, cell: &TaskCell, cause: impl Into<BoxError>) -> Stopped {
        if !self.stop.is_set() {
            self.blame(cell, RunError::Task { task: cell.name.clone(), cause: cause.into().into() });
        }
        Stopped
    }

    pub fn blame(&self, cell: &TaskCell, error: RunError) {
        self.stop.overrule(error);
        self.set_status(cell, TaskStatus::Failed);
    }

    /// Runs code that may be the user's. A panic in it fails the task.
    pub fn guard<T>(&self, cell: &TaskCell, run: impl FnOnce() -> T) -> Option<T> {
        let panic = match catch_unwind(AssertUnwindSafe(run)) {
            Ok(outcome) => return Some(outcome),
            Err(panic) => panic,
        };
        let message = panic.downcast_ref::<&str>().copied().or(panic.downcast_ref::<String>().map(String::as_str));
        let message = message.unwrap_or("(the panic has no message)").into();
        self.blame(cell, RunError::Panic { task: cell.name.clone(), message });
        None
    }

    /// Starts one of a task's threads, named after the task. If that fails, so does the worker.
    pub fn spawn(
        self: &Arc<Self>,
        cell: &Arc<TaskCell>,
        suffix: &str,
        run: impl FnOnce() -> Result<(), Stopped> + Send + 'static,
    ) {
        let thread = thread::Builder::new().name(format!("{}{suffix}", cell.name));
        let (state, cell) = (self.clone(), cell.clone());
        match thread.spawn(move || _ = state.guard(&cell, run)) {
            Ok(thread) => self.threads.lock().push(thread),
            Err(error) => self.stop.set(Ending::Failed(RunError::Thread { cause: error.into() })),
        }
    }

    pub fn have_tasks_ended(&self) -> bool {
        self.threads.lock().iter().all(JoinHandle::is_finished)
    }

    /// Waits for every task's threads, and drops the tuples that are left.
    pub fn join_tasks(&self) {
        for thread in std::mem::take(&mut *self.threads.lock()) {
            // Its guard has reported any panic.
            _ = thread.join();
        }
        self.cells.values().for_each(|cell| _ = self.guard(cell, || drop(cell.queue.abandon())));
    }
}
