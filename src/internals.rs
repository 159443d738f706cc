//! For this project's own tests, benches and fuzzers. Nothing here is stable.

/// The in-memory network.
pub mod network {
    pub use crate::sim::{Scheduler as Network, *};
}

pub use crate::pool::BufferPool;

/// The codec of JStorm's format.
#[cfg(feature = "jstorm")]
pub mod jstorm {
    pub use crate::jstorm::wire::*;
}

/// The rings in shared memory.
pub mod ring {
    #[cfg(target_os = "linux")]
    pub use crate::io::shm::{handover::*, mapping::*};
    pub use crate::ring::*;
}

/// The codec.
pub mod wire {
    pub use crate::wire::*;
}
