//! For this project's own tests, benches and fuzzers. Nothing here is stable.

/// The in-memory network.
pub mod network {
    pub use crate::sim::*;
}

pub use crate::pool::BufferPool;

/// The codec.
pub mod wire {
    pub use crate::wire::*;
}
