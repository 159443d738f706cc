//! One output stream of one task: it picks each tuple's targets, and gathers a batch for each.

use super::timing::Stopwatch;
use crate::TaskId;
use crate::harness::flow::bundle::Bundle;
use crate::harness::flow::lineage::Lineage;
use crate::harness::flow::packet::PacketWriter;
use crate::harness::flow::transfer::TaskTransfer;
use crate::harness::flow::worker_state::WorkerState;
use crate::harness::model::codec::Codec;
use crate::harness::model::error::{BoxError, Stopped, TaskResult};
use crate::harness::model::hash::{spread, stable_hash};
use crate::harness::model::report::TaskName;
use crate::harness::model::stream::{Chooser, Grouping, KeyHash, Rule};
use std::any::Any;
use std::borrow::Borrow;
use std::convert::identity;

pub struct Outlet<T> {
    stream: usize,
    routes: Vec<Route<T>>,
}

/// What all outlets of a task add to as they take tuples.
#[derive(Default)]
pub struct Packing {
    pub has_full_batch: bool,
    pub has_untracked: bool,
    pub encoding: Stopwatch,
}

/// The way to one subscriber.
struct Route<T> {
    choice: Choice<T>,
    batches: Vec<Batch<T>>,
}

enum Choice<T> {
    InTurn { next: usize },
    ByKey(KeyHash<T>),
    LessLoaded { hash: KeyHash<T>, sent: Vec<u64> },
    All,
    Direct,
    Custom { choose: Chooser<T>, chosen: Vec<usize> },
}

struct Batch<T> {
    target: TaskName,
    /// The number of tuples that fills it.
    size: usize,
    tuples: Gathered<T>,
}

enum Gathered<T> {
    Values(Vec<(T, Lineage)>),
    /// Encoded as they come, so that each is freed while the allocator still has it at hand.
    Encoded(PacketWriter),
}

impl<T: Codec> Outlet<T> {
    pub fn new(state: &WorkerState, transfer: &TaskTransfer, task: TaskId, stream: usize) -> Self {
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
                Rule::Shuffle | Rule::LocalFirst | Rule::Global => {
                    Choice::InTurn { next: state.plan.name_of(task).index() % targets.len() }
                }
                Rule::Fields(hash) => Choice::ByKey(hash.clone()),
                Rule::PartialKey(hash) => Choice::LessLoaded { hash: hash.clone(), sent: vec![0; targets.len()] },
                Rule::All => Choice::All,
                Rule::Direct => Choice::Direct,
                Rule::Custom(choose) => Choice::Custom { choose: choose.clone(), chosen: Vec::new() },
            };
            let batch = |target| Batch {
                target: state.plan.name_of(target).clone(),
                size: state.batch_size(target),
                tuples: match transfer.takes_packets(target) {
                    true => Gathered::Encoded(PacketWriter::default()),
                    false => Gathered::Values(Vec::new()),
                },
            };
            routes.push(Route { choice, batches: targets.into_iter().map(batch).collect() });
        }
        Self { stream, routes }
    }

    /// Adds the tuple to its targets' batches, each copy with a `lineage` of its own.
    #[inline(always)]
    pub fn push(&mut self, tuple: T, mut lineage: impl FnMut() -> Lineage, packing: &mut Packing) -> TaskResult {
        let Some((last, others)) = self.routes.split_last_mut() else { return Ok(()) };
        for route in others {
            if let Some(batch) = route.choose(&tuple, &mut lineage, packing)? {
                batch.push_copy(&tuple, lineage(), packing)?;
            }
        }
        match last.choose(&tuple, &mut lineage, packing)? {
            Some(batch) => batch.push(tuple, identity, lineage(), packing),
            None => Ok(()),
        }
    }

    pub fn push_direct(&mut self, target: TaskId, tuple: T, lineage: Lineage, packing: &mut Packing) -> TaskResult {
        let mut routes = self.routes.iter_mut().filter(|route| matches!(route.choice, Choice::Direct));
        // A bolt's tasks have consecutive ids.
        let batch = routes.find_map(|route| {
            let index = target.0.checked_sub(route.batches[0].target.id().0)?;
            route.batches.get_mut(index as usize)
        });
        let batch = batch.ok_or_else(|| format!("task {target} does not take the stream with a direct grouping"))?;
        batch.push(tuple, identity, lineage, packing)
    }
}

impl<T: Codec> Route<T> {
    /// Returns the last batch that is to get the tuple, and gives any others their copies.
    #[inline(always)]
    fn choose(
        &mut self,
        tuple: &T,
        lineage: &mut impl FnMut() -> Lineage,
        packing: &mut Packing,
    ) -> TaskResult<Option<&mut Batch<T>>> {
        let count = self.batches.len();
        let chosen = match &mut self.choice {
            Choice::InTurn { next } => std::mem::replace(next, if *next + 1 == count { 0 } else { *next + 1 }),
            Choice::ByKey(hash) => spread(hash(tuple), count),
            _ => match self.push_copies(tuple, lineage, packing)? {
                Some(last) => last,
                None => return Ok(None),
            },
        };
        Ok(Some(&mut self.batches[chosen]))
    }

    /// The same for the rarer groupings.
    #[inline(never)]
    fn push_copies(
        &mut self,
        tuple: &T,
        lineage: &mut dyn FnMut() -> Lineage,
        packing: &mut Packing,
    ) -> TaskResult<Option<usize>> {
        let (count, bolt) = (self.batches.len(), &self.batches[0].target);
        match &mut self.choice {
            Choice::LessLoaded { hash, sent } => {
                let hash = hash(tuple);
                let first = spread(hash, count);
                // Never the same task twice, unless there is only one.
                let second = (first + 1 + spread(stable_hash(&hash), count - 1)) % count;
                let chosen = if sent[second] < sent[first] { second } else { first };
                sent[chosen] += 1;
                Ok(Some(chosen))
            }
            Choice::Custom { choose, chosen } => {
                chosen.clear();
                choose(tuple, count, chosen);
                if let Some(index) = chosen.iter().find(|&&index| index >= count) {
                    let bolt = bolt.component();
                    return Err(format!("the grouping of `{bolt}` has chosen index {index} of {count} tasks").into());
                }
                let last = chosen.pop();
                chosen.iter().try_for_each(|&it| self.batches[it].push_copy(tuple, lineage(), packing))?;
                Ok(last)
            }
            Choice::Direct => {
                Err(format!("`{}` takes the stream directly, so an emit has to name a task", bolt.component()).into())
            }
            _ => {
                self.batches[1..].iter_mut().try_for_each(|it| it.push_copy(tuple, lineage(), packing))?;
                Ok(Some(0))
            }
        }
    }
}

impl<T: Codec> Batch<T> {
    #[inline(never)]
    fn push_copy(&mut self, tuple: &T, lineage: Lineage, packing: &mut Packing) -> TaskResult {
        self.push(tuple, T::clone, lineage, packing)
    }

    /// It takes no `Cow`, into which each tuple would have to be copied.
    #[inline(always)]
    fn push<U: Borrow<T>>(
        &mut self,
        tuple: U,
        into_owned: impl FnOnce(U) -> T,
        lineage: Lineage,
        packing: &mut Packing,
    ) -> TaskResult {
        packing.has_untracked |= !lineage.is_tracked();
        match &mut self.tuples {
            Gathered::Values(values) => values.push((into_owned(tuple), lineage)),
            Gathered::Encoded(packet) => {
                let tuple = tuple.borrow();
                let pushed = match packing.encoding.is_due() {
                    true => packing.encoding.time(move || packet.push(tuple, &lineage)),
                    false => packet.push(tuple, &lineage),
                };
                pushed.map_err(|cause| cannot_encode(&self.target, &cause))?;
            }
        }
        packing.has_full_batch |= self.is_full();
        Ok(())
    }

    #[inline(always)]
    fn is_full(&self) -> bool {
        match &self.tuples {
            Gathered::Values(values) => values.len() >= self.size,
            Gathered::Encoded(packet) => packet.count() >= self.size || packet.is_full(),
        }
    }

    fn send(&mut self, stream: usize, transfer: &mut TaskTransfer) -> Result<(), Stopped> {
        let target = self.target.id();
        match &mut self.tuples {
            Gathered::Values(values) if !values.is_empty() => {
                let tuples = std::mem::replace(values, Vec::with_capacity(values.len())).into();
                transfer.send_bundle(target, Box::new(Bundle { stream, tuples }))
            }
            Gathered::Encoded(packet) if packet.count() > 0 => transfer.send_packet(target, stream, packet),
            _ => Ok(()),
        }
    }
}

#[cold]
fn cannot_encode(target: &TaskName, cause: &BoxError) -> BoxError {
    format!("cannot encode a tuple for {target}: {cause}").into()
}

/// An outlet, to those who do not know its type.
pub trait AnyOutlet: Send {
    fn send(&mut self, which: Which, state: &WorkerState, transfer: &mut TaskTransfer) -> Result<(), Stopped>;

    fn as_any(&mut self) -> &mut dyn Any;
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Which {
    FullBatches,
    Everything,
}

impl<T: Codec> AnyOutlet for Outlet<T> {
    fn send(&mut self, which: Which, state: &WorkerState, transfer: &mut TaskTransfer) -> Result<(), Stopped> {
        for batch in self.routes.iter_mut().flat_map(|route| &mut route.batches) {
            if which == Which::Everything || batch.is_full() {
                batch.send(self.stream, transfer)?;
                batch.size = state.batch_size(batch.target.id());
            }
        }
        Ok(())
    }

    fn as_any(&mut self) -> &mut dyn Any {
        self
    }
}
