//! Counts what a stream has queued against DataFusion's memory pool.
//!
//! Credit bounds those bytes, and the transport cannot spill them. So they are counted even where the pool is full, as
//! Flight's are, and it is the operators that spill or fail.

use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use std::pin::pin;
use std::time::Duration;

/// How often a stream that is waiting counts again.
const INTERVAL: Duration = Duration::from_millis(50);

pub(crate) fn register(name: &str, context: &TaskContext) -> MemoryReservation {
    MemoryConsumer::new(name).register(context.memory_pool())
}

/// Keeps `reservation` at `queued` until `future` is ready, since the queue fills and drains by itself meanwhile.
pub(crate) async fn counting<T>(
    reservation: &MemoryReservation,
    queued: impl Fn() -> u64,
    future: impl Future<Output = T>,
) -> T {
    let mut future = pin!(future);
    loop {
        reservation.resize(queued() as usize);
        if let Ok(outcome) = tokio::time::timeout(INTERVAL, future.as_mut()).await {
            return outcome;
        }
    }
}
