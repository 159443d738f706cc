//! A worker's server, and the mesh that is built around it once the table is known.

use crate::harness::flow::links::name_of;
use crate::harness::flow::worker_state::WorkerState;
use crate::harness::model::config::WorkerConfig;
use crate::harness::model::plan::Plan;
use crate::mesh::{self, Mesh, MeshConfig};
use crate::{Address, Context, Error, LinkChange, LinkEvent, Server};
use parking_lot::Mutex;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

/// How long the server gets to say goodbye to its clients.
const GOODBYE: Duration = Duration::from_secs(1);

/// Dropping it joins the I/O thread.
pub struct Transport {
    context: Context,
    pub server: Server,
    /// The workers that this one has a connection to now, by name.
    reached: Arc<Mutex<BTreeSet<String>>>,
}

impl Transport {
    /// By its two names the server refuses a worker of another topology, and one that has it at another place in the
    /// table.
    pub fn bind(worker: usize, address: Address, plan: &Plan, config: &WorkerConfig) -> Result<Self, Error> {
        let server = config.server.clone().link(config.link.clone().job(&plan.job()).worker(&name_of(worker)));
        let context = Context::new()?;
        let server = context.bind_with(address, server).inspect_err(|_| _ = context.shutdown(GOODBYE))?;
        Ok(Self { context, server, reached: Arc::default() })
    }

    /// Dials the other workers. Every change in a client's link wakes the supervisor.
    pub fn join(
        &self,
        mut table: Vec<Address>,
        state: &WorkerState,
        config: &WorkerConfig,
    ) -> Result<Mesh, mesh::Error> {
        let (reached, supervisor) = (self.reached.clone(), state.supervisor.waker().clone());
        let note = move |event: &LinkEvent| {
            match (event.remote(), event.change()) {
                (Some(peer), LinkChange::Up | LinkChange::Resumed) => _ = reached.lock().insert(peer.name().into()),
                (Some(peer), _) => _ = reached.lock().remove(peer.name()),
                (None, _) => {}
            }
            supervisor.wake_by_ref();
        };
        let link = config.link.clone().job(&state.plan.job()).on_event(note);
        // A worker may listen long before it is started.
        let client = config.client.clone().link(link).queue_timeout(Duration::MAX);
        // These two are left to the client's own settings.
        let config = MeshConfig::new().client(client).trust_refusals(false).wait_for_epoch(false);
        let own = state.placement.worker;
        table[own] = self.server.local_addr().into();
        Mesh::with_server(&self.context, self.server.clone(), &name_of(own), (0..).map(name_of).zip(table), config)
    }

    /// How many other workers this one has a connection to.
    pub fn workers_reached(&self) -> usize {
        self.reached.lock().len()
    }
}

impl Drop for Transport {
    fn drop(&mut self) {
        // Whatever is still unsent is of no use to anyone.
        _ = self.context.shutdown(GOODBYE);
    }
}
