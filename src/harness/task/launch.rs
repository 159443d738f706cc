//! From a component to its running tasks.

use super::acker::Acker;
use super::bolt::BoltExecutor;
use super::emitter::{Emitter, Outlets};
use super::executor::{Executor, Setup, live};
use super::outlet::{AnyOutlet, Outlet, Packing};
use super::spout::SpoutExecutor;
use super::{Bolt, Spout, TaskContext, TaskHook};
use crate::harness::flow::bundle::unpack;
use crate::harness::flow::cell::TaskCell;
use crate::harness::flow::lineage::Lineage;
use crate::harness::flow::links::Routes;
use crate::harness::flow::receiver::TaskReceiver;
use crate::harness::flow::transfer::TaskTransfer;
use crate::harness::flow::worker_state::WorkerState;
use crate::harness::model::codec::Codec;
use crate::harness::model::component::{DEFAULT_STREAM, SYSTEM_STREAM};
use crate::harness::store::Store;
use crate::{TaskId, TaskQueue};
use std::sync::Arc;

pub type HookFactory = Arc<dyn Fn(&TaskContext) -> Box<dyn TaskHook> + Send + Sync>;
type OutletFactory = fn(&WorkerState, &TaskTransfer, TaskId, usize) -> Box<dyn AnyOutlet>;

/// The typed half of a component: how to start one of its tasks.
pub struct Blueprint {
    start: Box<dyn Fn(Task<'_>) + Send + Sync>,
    /// For the streams that the user has declared.
    outlets: Vec<OutletFactory>,
    pub hooks: Vec<HookFactory>,
    pub store: Option<Arc<dyn Store>>,
}

/// A task that is about to start.
struct Task<'a> {
    blueprint: &'a Blueprint,
    state: &'a Arc<WorkerState>,
    cell: &'a Arc<TaskCell>,
    routes: &'a Routes,
    queue: TaskQueue,
}

impl Blueprint {
    fn new(start: impl Fn(Task<'_>) + Send + Sync + 'static) -> Self {
        Self { start: Box::new(start), outlets: Vec::new(), hooks: Vec::new(), store: None }
    }

    pub fn spout<S: Spout>(make: impl Fn() -> S + Send + Sync + 'static) -> Self {
        let make = Arc::new(make);
        Self::new(move |task| {
            let make = make.clone();
            task.start_executor(move |emitter, setup| SpoutExecutor::new(make(), emitter, setup));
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
            let (mesh, max_pending) = (task.routes.mesh.clone(), task.state.plan.config.max_pending);
            task.start_bolt(move || Acker::new(mesh.clone(), max_pending));
        })
    }

    pub fn declare<T: Codec>(&mut self) {
        self.outlets.push(|state, transfer, task, stream| Box::new(Outlet::<T>::new(state, transfer, task, stream)));
    }

    /// Starts a task: its transfer, its start-up tuple, its executor and its receiver, in this order.
    pub fn start(&self, state: &Arc<WorkerState>, cell: &Arc<TaskCell>, routes: &Routes, queue: TaskQueue) {
        (self.start)(Task { blueprint: self, state, cell, routes, queue });
    }
}

impl Task<'_> {
    fn start_bolt<B: Bolt>(self, make: impl Fn() -> B + Send + 'static) {
        let receiver = TaskReceiver::new(self.state.clone(), self.cell.clone(), self.queue.clone());
        let executors = receiver.clone();
        self.start_executor(move |emitter, setup| BoltExecutor::new(Box::new(make), emitter, setup, executors));
        let (plan, placement, task) = (&self.state.plan, self.state.placement, self.cell.name.id());
        if plan.is_aligned(task) || plan.sources_of(task).into_iter().any(|source| !placement.is_local(source)) {
            receiver.start_threads(plan.config.deserialize_threads, unpack::<B::Input>);
        }
    }

    fn start_executor<E: Executor>(&self, make: impl FnOnce(Emitter<E::Output>, Setup) -> E + Send + 'static) {
        let (state, cell, id) = (self.state, self.cell, self.cell.name.id());
        let transfer = TaskTransfer::start(state, cell, self.routes);

        let mut system = Outlet::new(state, &transfer, id, SYSTEM_STREAM);
        // A subscriber's grouping is the user's code.
        state.guard(cell, || {
            let pushed = system.push(String::from("startup"), || Lineage::Untracked, &mut Packing::default());
            pushed.map_err(|cause| state.fail(cell, cause))
        });
        let declared = self.blueprint.outlets.iter().zip(SYSTEM_STREAM + 1..);
        let declared = declared.map(|(make, stream)| make(state, &transfer, id, stream));
        let others = std::iter::once(Box::new(system) as _).chain(declared).collect();
        let outlets = Outlets { default: Outlet::new(state, &transfer, id, DEFAULT_STREAM), others };

        let mut emitter = Emitter::new(state.clone(), cell.clone(), outlets, transfer);
        let hooks = self.blueprint.hooks.clone();
        let context = TaskContext {
            task: cell.name.clone(),
            worker: state.placement.worker,
            waker: cell.mailbox.clone().into(),
            plan: state.plan.clone(),
            meters: cell.meters.clone(),
        };
        let setup = Setup {
            context,
            store: self.blueprint.store.clone(),
            checkpoint: self.routes.attempt.checkpoint,
            stamp: self.routes.attempt.stamp,
        };
        state.spawn(cell, "", move || {
            emitter.hooks = hooks.iter().map(|make| make(&setup.context)).collect();
            live(make(emitter, setup));
            Ok(())
        });
    }
}
