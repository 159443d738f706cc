//! What all threads of a worker share. It holds nothing of the transport, so it can outlive the sockets.

use super::cell::TaskCell;
use super::queue::Queue;
use super::stop::{Ending, StopSignal, Waiter};
use crate::TaskId;
use crate::harness::control::Orders;
use crate::harness::model::config::EventSink;
use crate::harness::model::error::{BoxError, RunError, Stopped};
use crate::harness::model::plan::{Placement, Plan, Role};
use crate::harness::model::report::{TaskName, TaskStatus};
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Instant;

/// An acker's tuples are whole batches of acks.
const ACKER_QUEUE_CAPACITY: usize = 256;

pub struct WorkerState {
    pub plan: Arc<Plan>,
    pub placement: Placement,
    pub stop: Arc<StopSignal>,
    pub events: EventSink,
    /// The tasks of this worker.
    pub cells: BTreeMap<TaskId, Arc<TaskCell>>,
    pub supervisor: Waiter,
    orders: Mutex<Orders>,
    /// Whether a task has something to tell the master before its next heartbeat.
    has_news: AtomicBool,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

impl WorkerState {
    pub fn new(plan: Arc<Plan>, placement: Placement, events: EventSink) -> Self {
        let stop = Arc::<StopSignal>::default();
        let cell = |task: &TaskName| {
            let is_acker = plan.component_of(task.id()).role == Role::Acker;
            let capacity = if is_acker { ACKER_QUEUE_CAPACITY } else { plan.config.queue_capacity };
            (task.id(), Arc::new(TaskCell::new(task.clone(), Queue::new(capacity, &plan.config), stop.waiter())))
        };
        let cells = plan.tasks().filter(|task| placement.is_local(task.id())).map(cell).collect();
        let (orders, has_news, threads) = Default::default();
        Self { supervisor: stop.waiter(), plan, placement, stop, events, cells, orders, has_news, threads }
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
            self.cells.values().for_each(|cell| cell.mailbox.post(|_| {}));
            self.announce_news();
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

    /// Waits for every task's threads, and drops the tuples that are left.
    pub fn join_tasks(&self) {
        for thread in std::mem::take(&mut *self.threads.lock()) {
            // Its guard has reported any panic.
            _ = thread.join();
        }
        self.cells.values().for_each(|cell| _ = self.guard(cell, || drop(cell.queue.abandon())));
    }
}
