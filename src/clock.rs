//! Where the time comes from.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// The system's clock, or in a simulation one that moves only when it is told to.
#[derive(Clone, Default)]
pub(crate) struct Clock(Option<Arc<AtomicInstant>>);

impl Clock {
    #[cfg(any(all(test, loom), feature = "unstable-internals"))]
    pub fn following(time: Arc<AtomicInstant>) -> Self {
        Self(Some(time))
    }

    pub fn now(&self) -> Instant {
        self.0.as_deref().map_or_else(Instant::now, AtomicInstant::get)
    }
}

/// A point in time that threads share without a lock. It orders no other memory.
pub(crate) struct AtomicInstant {
    origin: Instant,
    nanos: AtomicU64,
}

impl AtomicInstant {
    /// It can never be set to before `origin`.
    pub fn new(origin: Instant) -> Self {
        Self { origin, nanos: AtomicU64::new(0) }
    }

    pub fn get(&self) -> Instant {
        self.origin + Duration::from_nanos(self.nanos.load(Relaxed))
    }

    pub fn set(&self, time: Instant) {
        self.nanos.store(self.nanos_of(time), Relaxed);
    }

    /// Sets it, unless it is later already.
    pub fn raise(&self, time: Instant) {
        self.nanos.fetch_max(self.nanos_of(time), Relaxed);
    }

    fn nanos_of(&self, time: Instant) -> u64 {
        time.saturating_duration_since(self.origin).as_nanos() as u64
    }
}
