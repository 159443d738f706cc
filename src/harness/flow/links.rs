//! The mesh's clients as tasks use them.

use crate::harness::control::Attempt;
use crate::harness::model::error::MOST_TASKS;
use crate::mesh::Mesh;
use crate::{AsyncClient, IConnection, TaskId};
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::sync::Arc;

const NAME_PREFIX: &str = "worker ";

/// A worker's name in the mesh, and its server's.
pub fn name_of(worker: usize) -> String {
    format!("{NAME_PREFIX}{worker}")
}

pub fn worker_named(name: &str) -> Option<usize> {
    name.strip_prefix(NAME_PREFIX)?.parse().ok()
}

/// How the tasks of one attempt reach their targets.
#[derive(Clone)]
pub struct Routes {
    pub mesh: Mesh,
    /// By the worker at the other end. Where aligners read, there is one to this worker too.
    pub links: BTreeMap<usize, Link>,
    pub attempt: Attempt,
}

impl Routes {
    /// Each attempt has queues of its own, so that nothing from an earlier one can arrive. The sessions go on.
    pub fn queue_of(&self, task: TaskId) -> TaskId {
        let round = self.attempt.number % u64::from(u16::MAX);
        TaskId(task.0 + round as u32 * MOST_TASKS as u32)
    }
}

/// The client for tuples to one worker. It lags behind the mesh's, since only the supervisor can decide whether
/// anything may follow a loss. Clones share it.
#[derive(Clone)]
pub struct Link(Arc<Mutex<AsyncClient>>);

impl Link {
    pub fn new(client: AsyncClient) -> Self {
        Self(Arc::new(Mutex::new(client)))
    }

    pub fn client(&self) -> AsyncClient {
        self.0.lock().clone()
    }

    /// The client, unless its session has ended.
    pub fn live_client(&self) -> Option<AsyncClient> {
        Some(self.client()).filter(|client| !client.is_closed())
    }

    pub fn replace(&self, client: AsyncClient) {
        *self.0.lock() = client;
    }
}
