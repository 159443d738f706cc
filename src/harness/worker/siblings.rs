//! The workers of a topology that runs wholly in this process.

use crate::harness::flow::stop::{Ending, StopSignal};
use parking_lot::Mutex;
use std::sync::Arc;

/// They tell each other of the end directly, so that does not wait for a connection that may never come about.
#[derive(Clone, Default)]
pub struct Siblings(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    workers: Vec<Arc<StopSignal>>,
    ending: Option<Ending>,
}

impl Siblings {
    pub fn join(&self, worker: &Arc<StopSignal>) {
        let mut state = self.0.lock();
        state.ending.iter().for_each(|ending| worker.set(ending.clone()));
        state.workers.push(worker.clone());
    }

    pub fn end(&self, ending: Ending) {
        let State { workers, ending: first } = &mut *self.0.lock();
        let ending = first.get_or_insert(ending);
        workers.iter().for_each(|worker| worker.set(ending.clone()));
    }
}
