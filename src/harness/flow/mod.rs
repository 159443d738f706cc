//! How tuples and control messages get from thread to thread, and from worker to worker.

pub mod bundle;
pub mod cell;
pub mod events;
pub mod lineage;
pub mod links;
pub mod packet;
pub mod queue;
pub mod receiver;
mod remote;
pub mod stop;
pub mod transfer;
pub mod worker_state;
