//! The aligner, behind real handles.

#[path = "../support/mod.rs"]
mod support;

mod barriers;
mod exactness;
mod inputs;
mod own_queue;
mod progress;
mod rig;
mod unaligned;
mod waiting;
