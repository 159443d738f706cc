//! A worker's server, and the mesh that is built around it once the table is known.

use crate::harness::flow::links::{name_of, worker_named};
use crate::harness::flow::worker_state::WorkerState;
use crate::harness::model::config::WorkerConfig;
use crate::harness::model::plan::{Placement, Plan};
use crate::mesh::{self, Mesh, MeshConfig};
use crate::{Address, Context, Error, LinkChange, LinkEvent, Server};
use parking_lot::Mutex;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

/// How long the server gets to say goodbye to its clients.
const GOODBYE: Duration = Duration::from_secs(1);

/// Dropping it joins the I/O thread.
pub struct Transport {
    context: Context,
    pub server: Server,
    connections: Arc<Mutex<Connections>>,
}

#[derive(Default)]
struct Connections {
    /// The workers that this one has a connection to now.
    reached: BTreeSet<usize>,
    /// Those that have ever opened a session with this one.
    dialled_by: BTreeSet<usize>,
    /// The sessions that were opened without a name, as a worker of the first release does.
    nameless: usize,
    supervisor: Option<Waker>,
}

impl Connections {
    fn note_inbound(&mut self, event: &LinkEvent) {
        if let (Some(peer), LinkChange::Up) = (event.remote(), event.change()) {
            self.dialled_by.extend(worker_named(peer.name()));
            self.nameless += usize::from(peer.name().is_empty());
            self.supervisor.iter().for_each(Waker::wake_by_ref);
        }
    }

    fn note_outbound(&mut self, event: &LinkEvent) {
        match (event.remote().and_then(|peer| worker_named(peer.name())), event.change()) {
            (Some(worker), LinkChange::Up | LinkChange::Resumed) => _ = self.reached.insert(worker),
            (Some(worker), _) => _ = self.reached.remove(&worker),
            (None, _) => {}
        }
        self.supervisor.iter().for_each(Waker::wake_by_ref);
    }
}

impl Transport {
    /// By its two names the server refuses a worker of another topology, and one that has it at another place in the
    /// table.
    pub fn bind(worker: usize, address: Address, plan: &Plan, config: &WorkerConfig) -> Result<Self, Error> {
        let connections = Arc::<Mutex<Connections>>::default();
        let (link, shared) = (config.link.clone().job(&plan.job()).worker(&name_of(worker)), connections.clone());
        let server = config.server.clone().link(link.also_on_event(move |event| shared.lock().note_inbound(event)));
        let context = Context::new()?;
        let server = context.bind_with(address, server).inspect_err(|_| _ = context.shutdown(GOODBYE))?;
        Ok(Self { context, server, connections })
    }

    /// Dials the other workers. Every change in a client's link wakes the supervisor.
    pub fn join(
        &self,
        mut table: Vec<Address>,
        state: &WorkerState,
        config: &WorkerConfig,
    ) -> Result<Mesh, mesh::Error> {
        let shared = self.connections.clone();
        shared.lock().supervisor = Some(state.supervisor.waker().clone());
        let link = config.link.clone().job(&state.plan.job()).on_event(move |event| shared.lock().note_outbound(event));
        // A worker may listen long before it is started.
        let client = config.client.clone().link(link).queue_timeout(Duration::MAX);
        // These two are left to the client's own settings.
        let config = MeshConfig::new().client(client).trust_refusals(false).wait_for_epoch(false);
        let own = state.placement.worker;
        table[own] = self.server.local_addr().into();
        Mesh::with_server(&self.context, self.server.clone(), &name_of(own), (0..).map(name_of).zip(table), config)
    }

    /// How many other workers this one has a connection to, and how many have dialled it.
    pub fn workers_connected(&self, placement: Placement) -> (usize, usize) {
        let connections = self.connections.lock();
        let count = |workers: &BTreeSet<usize>| placement.peers().filter(|peer| workers.contains(peer)).count();
        (count(&connections.reached), count(&connections.dialled_by) + connections.nameless)
    }
}

impl Drop for Transport {
    fn drop(&mut self) {
        // Whatever is still unsent is of no use to anyone.
        _ = self.context.shutdown(GOODBYE);
    }
}
