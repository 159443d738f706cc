//! From a component to its running tasks.

use super::acker::Acker;
use super::bolt::BoltExecutor;
use super::emitter::{Emitter, Outlets};
use super::executor::{Executor, live};
use super::outlet::{AnyOutlet, Outlet};
use super::spout::SpoutExecutor;
use super::{Bolt, Spout, TaskContext, TaskHook};
use crate::harness::flow::bundle::unpack;
use crate::harness::flow::cell::TaskCell;
use crate::harness::flow::lineage::Lineage;
use crate::harness::flow::links::Links;
use crate::harness::flow::receiver::TaskReceiver;
use crate::harness::flow::transfer::TaskTransfer;
use crate::harness::flow::worker_state::WorkerState;
use crate::harness::model::codec::Codec;
use crate::harness::model::plan::{DEFAULT_STREAM, SYSTEM_STREAM};
use crate::{TaskId, TaskQueue};
use std::sync::Arc;

pub type HookFactory = Arc<dyn Fn(&TaskContext) -> Box<dyn TaskHook> + Send + Sync>;
type OutletFactory = fn(&WorkerState, TaskId, usize) -> Box<dyn AnyOutlet>;

/// The typed half of a component: how to start one of its tasks.
pub struct Blueprint {
    start: Box<dyn Fn(Task<'_>) + Send + Sync>,
    /// For the streams that the user has declared.
    outlets: Vec<OutletFactory>,
    pub hooks: Vec<HookFactory>,
}

/// A task that is about to start.
struct Task<'a> {
    blueprint: &'a Blueprint,
    state: &'a Arc<WorkerState>,
    cell: &'a Arc<TaskCell>,
    links: &'a Links,
    queue: TaskQueue,
}

impl Blueprint {
    fn new(start: impl Fn(Task<'_>) + Send + Sync + 'static) -> Self {
        Self { start: Box::new(start), outlets: Vec::new(), hooks: Vec::new() }
    }

    pub fn spout<S: Spout>(make: impl Fn() -> S + Send + Sync + 'static) -> Self {
        let make = Arc::new(make);
        Self::new(move |task| {
            let make = make.clone();
            task.start_executor(move |emitter| SpoutExecutor::new(make(), emitter));
        })
    }

    pub fn bolt<B: Bolt>(make: impl Fn() -> B + Send + Sync + 'static) -> Self {
        let make = Arc::new(make);
        Self::new(move |task| {
            let make = make.clone();
            task.start_bolt(move || make());
        })
    }

    pub fn acker() -> Self {
        Self::new(|task| {
            let links = task.links.clone();
            task.start_bolt(|| Acker::new(links));
        })
    }

    pub fn declare<T: Codec>(&mut self) {
        self.outlets.push(|state, task, stream| Box::new(Outlet::<T>::new(state, task, stream)));
    }

    /// Starts a task: its start-up tuple, its transfer, its executor and its receiver, in this order.
    pub fn start(&self, state: &Arc<WorkerState>, cell: &Arc<TaskCell>, links: &Links, queue: TaskQueue) {
        (self.start)(Task { blueprint: self, state, cell, links, queue });
    }
}

impl Task<'_> {
    fn start_bolt<B: Bolt>(self, make: impl FnOnce() -> B + Send + 'static) {
        let receiver = TaskReceiver::new(self.state.clone(), self.cell.clone(), unpack::<B::Input>, self.queue.clone());
        let executors = receiver.clone();
        self.start_executor(move |emitter| BoltExecutor::new(make(), emitter, executors));
        let (plan, placement) = (&self.state.plan, self.state.placement);
        if plan.sources_of(self.cell.name.id()).into_iter().any(|source| !placement.is_local(source)) {
            receiver.start_threads(plan.config.deserialize_threads);
        }
    }

    fn start_executor<E: Executor>(&self, make: impl FnOnce(Emitter<E::Output>) -> E + Send + 'static) {
        let (state, cell, id) = (self.state, self.cell, self.cell.name.id());
        let mut system = Outlet::new(state, id, SYSTEM_STREAM);
        // A subscriber's grouping is the user's code.
        state.guard(cell, || system.push(String::from("startup"), || Lineage::Untracked));
        let declared = self.blueprint.outlets.iter().zip(SYSTEM_STREAM + 1..).map(|(make, it)| make(state, id, it));
        let others = std::iter::once(Box::new(system) as _).chain(declared).collect();
        let outlets = Outlets { default: Outlet::new(state, id, DEFAULT_STREAM), others };

        let transfer = TaskTransfer::start(state, cell, self.links);

        let mut emitter = Emitter::new(state.clone(), cell.clone(), outlets, transfer);
        let hooks = self.blueprint.hooks.clone();
        let context = TaskContext {
            task: cell.name.clone(),
            parallelism: state.plan.component_of(id).parallelism,
            worker: state.placement.worker,
            waker: cell.mailbox.clone().into(),
        };
        state.spawn(cell, "", move || {
            emitter.hooks = hooks.iter().map(|make| make(&context)).collect();
            live(make(emitter), &context);
            Ok(())
        });
    }
}
