//! A worker: one server, its share of the tasks, and a client for each other worker.

mod monitor;
mod post;
mod running;
mod supervisor;

pub use running::Running;

use super::flow::links::{Dialler, Link, Links};
use super::flow::worker_state::WorkerState;
use super::model::config::WorkerConfig;
use super::model::error::RunError;
use super::model::plan::{Placement, Plan};
use super::task::Blueprint;
use crate::{Address, Context, LinkConfig, Server};
use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use supervisor::{Supervisor, Transport};

/// A checked topology: its shape, and how to start the tasks of each component.
pub struct Program {
    pub plan: Arc<Plan>,
    pub blueprints: Vec<Blueprint>,
}

/// One worker of a topology that runs in several processes. It listens, and has yet to be started.
///
/// It comes from [`Topology::bind`](crate::harness::Topology::bind). Every process builds the same topology, binds the
/// worker with its own index, and starts it with the same table of addresses, in any order. Task `n` runs on worker
/// `n % workers`, and worker 0 also runs the topology master.
pub struct Worker {
    program: Arc<Program>,
    index: usize,
    config: WorkerConfig,
    transport: Transport,
}

impl Worker {
    pub(super) fn bind(
        program: Arc<Program>,
        index: usize,
        address: Address,
        config: WorkerConfig,
    ) -> Result<Self, RunError> {
        let server = config.server.clone().link(link_to(index, &program.plan, &config));
        Ok(Self { transport: Transport::bind(address, server)?, program, index, config })
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.server().local_addr()
    }

    /// Starts its tasks. `addresses` says where to dial each worker, by index; its own entry is not used.
    ///
    /// It returns at once. The spouts are activated when every task of every worker is ready.
    pub fn start(self, addresses: impl IntoIterator<Item = impl Into<Address>>) -> Result<Running, RunError> {
        let addresses: Vec<Address> = addresses.into_iter().map(Into::into).collect();
        let placement = Placement { worker: self.index, workers: addresses.len() };
        if placement.worker >= placement.workers {
            let problem = format!("a table of {} addresses has no worker {}", placement.workers, placement.worker);
            return Err(RunError::Placement(problem));
        }
        let plan = &self.program.plan;
        let state = Arc::new(WorkerState::new(plan.clone(), placement, self.config.events.clone()));
        let link = |peer: usize| Ok((peer, Arc::new(Link::open(self.dialler(peer, &addresses[peer], &state))?)));
        let links = placement.peers().map(link).collect::<Result<Links, RunError>>()?;
        let register = |&task| self.server().register_queue_with(task, self.config.queue.clone());
        let queues = state.cells.keys().map(register).collect::<Result<Vec<_>, _>>()?;

        let supervisor = Supervisor::new(state.clone(), self.transport, links.clone(), self.config.close_timeout);
        for (cell, queue) in state.cells.values().zip(queues) {
            self.program.blueprints[plan.component_number(cell.name.id())].start(&state, cell, &links, queue);
        }
        drop(links);
        Running::supervise(state, supervisor)
    }

    fn server(&self) -> &Server {
        &self.transport.server
    }

    fn dialler(&self, peer: usize, address: &Address, state: &WorkerState) -> Dialler {
        Dialler {
            context: Context::clone(&self.transport.context),
            address: address.clone(),
            // A worker may listen long before it is started.
            client: self.config.client.clone().queue_timeout(Duration::MAX),
            link: link_to(peer, &state.plan, &self.config),
            supervisor: state.supervisor.waker().clone(),
        }
    }
}

/// With these names the transport refuses a worker of another topology, and one at the wrong place in the table.
fn link_to(worker: usize, plan: &Plan, config: &WorkerConfig) -> LinkConfig {
    config.link.clone().job(&plan.job()).worker(&format!("worker {worker}"))
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker")
            .field("index", &self.index)
            .field("address", &self.local_addr())
            .finish_non_exhaustive()
    }
}
