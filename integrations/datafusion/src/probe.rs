//! Finds out which workers can answer this process. A worker has to dial back, which a firewall or NAT may prevent.

use crate::request::PROBE;
use datafusion::common::runtime::SpawnedTask;
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;
use taskwire::Address;
use taskwire::streams::Streams;
use tokio::time::{Instant, timeout_at};

/// How long a query waits for a worker's first word before it uses Flight.
pub(crate) const PATIENCE: Duration = Duration::from_secs(1);

/// How long a probe's outcome stands.
const VALIDITY: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct Probes(Mutex<HashMap<Address, Probe>>);

#[derive(Clone)]
struct Probe {
    started: Instant,
    has_succeeded: Shared<BoxFuture<'static, bool>>,
}

impl Probes {
    /// A probe that takes too long goes on in the background, for the sake of later queries.
    pub async fn can_answer(&self, streams: &Streams, worker: &Address) -> bool {
        let Probe { started, has_succeeded } = self.latest(streams, worker);
        timeout_at(started + PATIENCE, has_succeeded).await.unwrap_or(false)
    }

    fn latest(&self, streams: &Streams, worker: &Address) -> Probe {
        let mut probes = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(probe) = probes.get(worker).filter(|probe| probe.started.elapsed() < VALIDITY) {
            return probe.clone();
        }
        // Where the last one failed, no query waits for the next.
        let has_failed = probes.get(worker).is_some_and(|probe| probe.has_succeeded.peek() != Some(&true));
        let started = Instant::now() - if has_failed { PATIENCE } else { Duration::ZERO };
        probes.retain(|_, probe| probe.started.elapsed() < 60 * VALIDITY);
        let task = SpawnedTask::spawn(probe(streams.clone(), worker.clone()));
        let has_succeeded = task.map(|outcome| outcome.unwrap_or(false)).boxed().shared();
        probes.entry(worker.clone()).insert_entry(Probe { started, has_succeeded }).get().clone()
    }

    pub fn forget(&self, worker: &Address) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).remove(worker);
    }
}

async fn probe(streams: Streams, worker: Address) -> bool {
    let ask = async { streams.open_async(worker.clone(), PROBE, 1).await?.remove(0).recv_async().await };
    ask.await.inspect_err(|error| tracing::warn!(%worker, %error, "reading from this worker with Flight")).is_ok()
}
