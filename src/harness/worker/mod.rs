//! A worker: its share of the tasks, and its place in the mesh.

mod coordinator;
mod monitor;
mod peers;
mod running;
mod supervisor;
mod tasks;

pub use running::Running;
pub use supervisor::Siblings;
pub use tasks::Program;

use super::control::Attempt;
use super::flow::links::{Link, Routes, name_of};
use super::flow::stop::StopSignal;
use super::flow::worker_state::WorkerState;
use super::model::config::WorkerConfig;
use super::model::error::RunError;
use super::model::plan::Placement;
use crate::Address;
use coordinator::Coordinator;
use peers::{Peers, Transport};
use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use supervisor::{Parting, Supervisor};
use tasks::Tasks;

/// One worker of a topology that runs in several processes. It listens, and has yet to be started.
///
/// It comes from [`Topology::bind`](crate::harness::Topology::bind). Every process builds the same topology, binds the
/// worker with its own index, and starts it with the same table of addresses, in any order. Task `n` runs on worker
/// `n % workers`, and worker 0 also runs the topology master.
///
/// ```
/// # use taskwire::harness::{Next, Spout, SpoutCollector, TaskResult, Topology};
/// # struct Orders;
/// # impl Spout for Orders {
/// #     type Output = u64;
/// #     fn next_tuple(&mut self, _: &mut SpoutCollector<u64>) -> TaskResult<Next> { Ok(Next::Done) }
/// # }
/// # let mut builder = Topology::builder("orders");
/// # builder.spout("orders", 2, || Orders);
/// # let topology = builder.build()?;
/// // Each of these would be in a process of its own.
/// let (first, second) = (topology.bind(0, "127.0.0.1:0")?, topology.bind(1, "127.0.0.1:0")?);
/// let table = [first.local_addr(), second.local_addr()];
/// let (first, second) = (first.start(table)?, second.start(table)?);
/// first.wait()?;
/// second.wait()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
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
        Ok(Self { transport: Transport::bind(index, address, &program.plan, &config)?, program, index, config })
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.transport.server.local_addr()
    }

    /// Starts its tasks. `addresses` says where to dial each worker, by index; its own entry is not used.
    ///
    /// It returns at once. The spouts are activated when every task of every worker is ready.
    pub fn start(self, addresses: impl IntoIterator<Item = impl Into<Address>>) -> Result<Running, RunError> {
        self.start_among(addresses, None)
    }

    pub(super) fn start_among(
        self,
        addresses: impl IntoIterator<Item = impl Into<Address>>,
        siblings: Option<Siblings>,
    ) -> Result<Running, RunError> {
        let addresses: Vec<Address> = addresses.into_iter().map(Into::into).collect();
        let placement = Placement { worker: self.index, workers: addresses.len() };
        if placement.worker >= placement.workers {
            let problem = format!("a table of {} addresses has no worker {}", placement.workers, placement.worker);
            return Err(RunError::Placement(problem));
        }
        let plan = &self.program.plan;
        let stop = StopSignal::new(&self.transport.context);
        let state = Arc::new(WorkerState::new(plan.clone(), placement, self.config.events.clone(), stop));
        let mesh = self.transport.join(addresses, &state, &self.config).map_err(RunError::of_mesh)?;
        let own = state.cells.keys().any(|&task| plan.is_aligned(task)).then_some(placement.worker);
        let link = |worker| Some((worker, Link::new(mesh.client(&name_of(worker))?)));
        let links = placement.peers().chain(own).filter_map(link).collect();
        let routes = Routes { mesh, links, attempt: Attempt::default() };
        let peers = Peers::new(state.clone(), self.transport, routes.clone());
        let tasks = Tasks::new(self.program.clone(), state.clone(), self.config.queue, routes);
        let coordinator =
            (placement.worker == Placement::MASTER).then(|| Coordinator::new(&state, self.program.store.clone()));
        siblings.iter().for_each(|siblings| siblings.join(&state.stop));
        let parting = siblings.map_or(Parting::Within(self.config.close_timeout), Parting::Directly);

        let mut supervisor = Supervisor::new(state.clone(), peers, tasks, coordinator, parting);
        // With checkpoints the master says when, and from which.
        if plan.checkpoints.is_none() {
            supervisor.tasks.start()?;
        }
        Running::supervise(state, supervisor)
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker")
            .field("index", &self.index)
            .field("address", &self.local_addr())
            .finish_non_exhaustive()
    }
}
