//! How tuples and control messages get from thread to thread, and from worker to worker.

pub mod bundle;
pub mod cell;
pub mod lineage;
pub mod links;
pub mod queue;
pub mod receiver;
pub mod stop;
pub mod succession;
pub mod transfer;
pub mod worker_state;
