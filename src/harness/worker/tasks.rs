//! Starts a worker's tasks: once, or with checkpoints for each attempt.

use crate::harness::control::Attempt;
use crate::harness::flow::links::Routes;
use crate::harness::flow::worker_state::{WorkerState, first_capacity};
use crate::harness::model::event::Event;
use crate::harness::model::plan::Plan;
use crate::harness::store::Store;
use crate::harness::task::Blueprint;
use crate::{Error, QueueConfig, TaskQueue};
use std::sync::Arc;

/// A checked topology: its shape, and how to start the tasks of each component.
pub struct Program {
    pub plan: Arc<Plan>,
    pub blueprints: Vec<Blueprint>,
    pub store: Option<Arc<dyn Store>>,
}

pub struct Tasks {
    program: Arc<Program>,
    state: Arc<WorkerState>,
    config: QueueConfig,
    routes: Routes,
    /// In the order of the cells. They outlive their tasks, so that a sender is refused only by a rollback or the end.
    queues: Vec<TaskQueue>,
    /// Whether the tasks of the attempt have yet to start.
    is_due: bool,
}

impl Tasks {
    pub fn new(program: Arc<Program>, state: Arc<WorkerState>, config: QueueConfig, routes: Routes) -> Self {
        Self { program, state, config, routes, queues: Vec::new(), is_due: false }
    }

    pub fn attempt(&self) -> u64 {
        self.routes.attempt.number
    }

    /// Whether those of an earlier attempt are still stopping.
    pub fn are_rolling_back(&self) -> bool {
        self.is_due
    }

    pub fn roll_back(&mut self, attempt: Attempt) {
        self.state.stop.halt();
        self.state.roll_orders_back();
        (self.routes.attempt, self.is_due) = (attempt, true);
    }

    /// Starts the tasks of a new attempt if the old ones have ended. It does not wait for them.
    pub fn go_on(&mut self) -> Result<(), Error> {
        let state = self.state.clone();
        if !self.is_due || !state.have_tasks_ended() {
            return Ok(());
        }
        state.join_tasks();
        if state.stop.has_ended() {
            return Ok(());
        }
        self.is_due = false;
        state.cells.iter().for_each(|(&task, cell)| cell.reset(first_capacity(&state.plan, task)));
        state.stop.resume();
        if let Some(checkpoint) = self.routes.attempt.checkpoint {
            state.events.report(&Event::Restored { checkpoint });
        }
        state.announce_news();
        self.start()
    }

    pub fn start(&mut self) -> Result<(), Error> {
        let (state, plan) = (&self.state, &self.state.plan);
        let register = |&task| {
            let config = match plan.config.target_delay {
                // The execute queue has the other half.
                Some(delay) if plan.is_bolt(task) => self.config.clone().target_delay(delay / 2),
                _ => self.config.clone(),
            };
            self.routes.mesh.server().register_queue_with(self.routes.queue_of(task), config)
        };
        self.queues.clear();
        self.queues = state.cells.keys().map(register).collect::<Result<_, _>>()?;
        for ((&task, cell), queue) in state.cells.iter().zip(&self.queues) {
            self.program.blueprints[plan.component_number(task)].start(state, cell, &self.routes, queue.clone());
        }
        Ok(())
    }
}
