//! One output stream of one task: it picks each tuple's targets, and gathers a batch for each.

use crate::TaskId;
use crate::harness::flow::bundle::Bundle;
use crate::harness::flow::lineage::Lineage;
use crate::harness::flow::transfer::TaskTransfer;
use crate::harness::flow::worker_state::WorkerState;
use crate::harness::model::codec::Codec;
use crate::harness::model::error::Stopped;
use crate::harness::model::grouping::{Grouping, KeyHash, Rule};
use crate::harness::model::hash::spread;
use std::any::Any;

const LARGEST_BATCH: usize = 256;

pub struct Outlet<T> {
    stream: usize,
    routes: Vec<Route<T>>,
    batch_size: usize,
}

/// The way to one subscriber.
struct Route<T> {
    choice: Choice<T>,
    batches: Vec<(TaskId, Vec<(T, Lineage)>)>,
}

enum Choice<T> {
    InTurn { next: usize },
    ByKey(KeyHash<T>),
    All,
}

impl<T: Codec> Outlet<T> {
    pub fn new(state: &WorkerState, task: TaskId, stream: usize) -> Self {
        let mut routes = Vec::new();
        let declared = state.plan.component_of(task).streams.get(stream);
        for (input, mut targets) in declared.iter().flat_map(|stream| state.plan.subscribers(task, stream.name)) {
            let Grouping::<T>(rule) = input.grouping.downcast_ref().expect("the plan has checked the types");
            match rule {
                Rule::Global => targets.truncate(1),
                Rule::LocalFirst if targets.iter().any(|&target| state.placement.is_local(target)) => {
                    targets.retain(|&target| state.placement.is_local(target));
                }
                _ => {}
            }
            let choice = match rule {
                Rule::Fields(hash) => Choice::ByKey(hash.clone()),
                Rule::All => Choice::All,
                _ => Choice::InTurn { next: state.plan.name_of(task).index() % targets.len() },
            };
            routes.push(Route { choice, batches: targets.into_iter().map(|target| (target, Vec::new())).collect() });
        }
        let batch_size = (state.plan.config.queue_capacity / 8).clamp(1, LARGEST_BATCH);
        Self { stream, routes, batch_size }
    }

    /// Adds the tuple to its targets' batches, each copy with a `lineage` of its own. Says whether a batch is full.
    #[inline]
    pub fn push(&mut self, tuple: T, mut lineage: impl FnMut() -> Lineage) -> bool {
        let Some((last, others)) = self.routes.split_last_mut() else { return false };
        let mut longest = 0;
        for route in others {
            longest = longest.max(route.push(tuple.clone(), &mut lineage));
        }
        longest.max(last.push(tuple, &mut lineage)) >= self.batch_size
    }
}

impl<T: Clone> Route<T> {
    /// Returns the length of the batch that took the tuple.
    #[inline]
    fn push(&mut self, tuple: T, lineage: &mut impl FnMut() -> Lineage) -> usize {
        let count = self.batches.len();
        let chosen = match &mut self.choice {
            Choice::InTurn { next } => std::mem::replace(next, if *next + 1 == count { 0 } else { *next + 1 }),
            Choice::ByKey(hash) => spread(hash(&tuple), count),
            Choice::All => {
                self.batches[1..].iter_mut().for_each(|(_, batch)| batch.push((tuple.clone(), lineage())));
                0
            }
        };
        let batch = &mut self.batches[chosen].1;
        batch.push((tuple, lineage()));
        batch.len()
    }
}

/// An outlet, to those who do not know its type.
pub trait AnyOutlet: Send {
    fn send(&mut self, which: Which, transfer: &mut TaskTransfer) -> Result<(), Stopped>;

    fn as_any(&mut self) -> &mut dyn Any;
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Which {
    FullBatches,
    Everything,
}

impl<T: Codec> AnyOutlet for Outlet<T> {
    fn send(&mut self, which: Which, transfer: &mut TaskTransfer) -> Result<(), Stopped> {
        let least = if which == Which::Everything { 1 } else { self.batch_size };
        for (target, batch) in self.routes.iter_mut().flat_map(|route| &mut route.batches) {
            if batch.len() >= least {
                let tuples = std::mem::replace(batch, Vec::with_capacity(batch.len())).into();
                transfer.send(*target, Box::new(Bundle { stream: self.stream, tuples }))?;
            }
        }
        Ok(())
    }

    fn as_any(&mut self) -> &mut dyn Any {
        self
    }
}
