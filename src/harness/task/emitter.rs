//! All that leaves a task: its tuples, its acks and its counters.

use super::TaskHook;
use super::outlet::{AnyOutlet, Outlet, Which};
use super::tracking::{Ack, Acks};
use crate::TaskId;
use crate::harness::flow::bundle::Bundle;
use crate::harness::flow::cell::TaskCell;
use crate::harness::flow::lineage::Lineage;
use crate::harness::flow::transfer::TaskTransfer;
use crate::harness::flow::worker_state::WorkerState;
use crate::harness::model::codec::Codec;
use crate::harness::model::error::Stopped;
use crate::harness::model::hash::spread;
use crate::harness::model::plan::{DEFAULT_STREAM, Role, SYSTEM_STREAM};
use crate::harness::model::stream::Stream;
use fastrand::Rng;
use std::sync::Arc;
use std::time::Duration;

/// Keeps a packet of acks well below the smallest limit that the transport can have on a message.
const LARGEST_ACK_BATCH: usize = 1024;

/// A task's outlets, by the number of their stream. The default one keeps its type, for speed.
pub struct Outlets<O> {
    pub default: Outlet<O>,
    pub others: Vec<Box<dyn AnyOutlet>>,
}

pub struct Emitter<O> {
    pub state: Arc<WorkerState>,
    pub cell: Arc<TaskCell>,
    pub hooks: Vec<Box<dyn TaskHook>>,
    /// Makes roots and edges.
    pub rng: Rng,
    /// What has happened since the counters were last published.
    pub tally: Tally,
    /// Time on this thread that is not the user's code, since it was last taken.
    pub overhead: Duration,
    outlets: Outlets<O>,
    stream_names: Vec<&'static str>,
    /// The stream of the last tuple, if a bolt takes several streams and so can see their order.
    last_stream: Option<usize>,
    acks: Vec<(TaskId, Acks)>,
    has_full_batch: bool,
    transfer: TaskTransfer,
}

#[derive(Default)]
pub struct Tally {
    pub emitted: u64,
    pub executed: u64,
    acked: u64,
    failed: u64,
}

impl<O: Codec> Emitter<O> {
    pub fn new(state: Arc<WorkerState>, cell: Arc<TaskCell>, outlets: Outlets<O>, transfer: TaskTransfer) -> Self {
        let (plan, task) = (&state.plan, cell.name.id());
        Self {
            hooks: Vec::new(),
            // A restarted task must not repeat its roots, and the fallback is seeded from the clock.
            rng: getrandom::u64().map_or_else(|_| Rng::new(), Rng::with_seed),
            tally: Tally::default(),
            overhead: Duration::ZERO,
            outlets,
            stream_names: plan.component_of(task).streams.iter().map(|stream| stream.name).collect(),
            last_stream: plan.streams_meet(task).then_some(SYSTEM_STREAM),
            acks: plan.tasks_in(Role::Acker).into_iter().map(|acker| (acker, Acks::default())).collect(),
            has_full_batch: false,
            transfer,
            state,
            cell,
        }
    }

    #[inline]
    pub fn has_ackers(&self) -> bool {
        !self.acks.is_empty()
    }

    /// Adds a tuple to the default stream's batches. [`send_full`](Self::send_full) has to follow.
    #[inline]
    pub fn push(&mut self, tuple: O, mut lineage: impl FnMut(&mut Rng) -> Lineage) -> Result<(), Stopped> {
        self.enter(DEFAULT_STREAM)?;
        self.has_full_batch |= self.outlets.default.push(tuple, || lineage(&mut self.rng));
        Ok(())
    }

    /// Like [`push`](Self::push), for any stream.
    pub fn push_to<T: Codec>(
        &mut self,
        stream: Stream<T>,
        tuple: T,
        mut lineage: impl FnMut(&mut Rng) -> Lineage,
    ) -> Result<(), Stopped> {
        if let Some(number) = self.stream_names.iter().position(|&name| name == stream.name()) {
            self.enter(number)?;
            let outlet = match number.checked_sub(1) {
                Some(other) => self.outlets.others[other].as_any(),
                None => self.outlets.default.as_any(),
            };
            if let Some(outlet) = outlet.downcast_mut::<Outlet<T>>() {
                self.has_full_batch |= outlet.push(tuple, || lineage(&mut self.rng));
                return Ok(());
            }
        }
        let (name, tuples) = (stream.name(), std::any::type_name::<T>());
        Err(self.state.fail(&self.cell, format!("its component declares no stream `{name}` of `{tuples}`")))
    }

    #[inline]
    fn enter(&mut self, stream: usize) -> Result<(), Stopped> {
        self.state.stop.check()?;
        if self.last_stream.is_some_and(|last| last != stream) {
            self.last_stream = Some(stream);
            self.flush()?;
        }
        self.tally.emitted += 1;
        self.hooks.iter_mut().for_each(|hook| hook.emitted(self.stream_names[stream]));
        Ok(())
    }

    /// Adds to the batch of the root's acker. [`send_full`](Self::send_full) has to follow.
    #[inline]
    pub fn push_ack(&mut self, ack: Ack) {
        let acker = spread(ack.root, self.acks.len());
        if let Some((_, Acks(batch))) = self.acks.get_mut(acker) {
            batch.push(ack);
            self.has_full_batch |= batch.len() >= LARGEST_ACK_BATCH;
        }
    }

    #[inline]
    pub fn count_ack(&mut self) {
        self.tally.acked += 1;
        self.hooks.iter_mut().for_each(|hook| hook.acked());
    }

    pub fn count_failure(&mut self) {
        self.tally.failed += 1;
        self.hooks.iter_mut().for_each(|hook| hook.failed());
    }

    /// Sends the batches that are full, and waits if a target has no room.
    #[inline]
    pub fn send_full(&mut self) -> Result<(), Stopped> {
        if self.has_full_batch { self.send_and_settle(Which::FullBatches) } else { Ok(()) }
    }

    /// Sends everything, and waits if a target has no room.
    pub fn flush(&mut self) -> Result<(), Stopped> {
        self.send_and_settle(Which::Everything)
    }

    #[inline(never)]
    fn send_and_settle(&mut self, which: Which) -> Result<(), Stopped> {
        self.state.stop.check()?;
        self.send(which)?;
        if self.transfer.is_crowded() {
            // Nothing stays behind in a task that waits.
            self.send(Which::Everything)?;
            self.publish(Duration::ZERO);
            let (settled, time) = self.cell.waiting(|| self.transfer.settle());
            self.cell.vitals(|vitals| vitals.metrics.blocked_time += time);
            self.overhead += time;
            settled?;
        }
        self.overhead += self.transfer.take_encoding_time();
        Ok(())
    }

    fn send(&mut self, which: Which) -> Result<(), Stopped> {
        self.has_full_batch = false;
        // The system stream is first among the others, and its start-up tuple precedes all else.
        self.outlets.others.iter_mut().try_for_each(|outlet| outlet.send(which, &mut self.transfer))?;
        self.outlets.default.send(which, &mut self.transfer)?;
        let least = if which == Which::Everything { 1 } else { LARGEST_ACK_BATCH };
        for (acker, batch) in self.acks.iter_mut().filter(|(_, batch)| batch.0.len() >= least) {
            // One call can ack any number of held tuples.
            let tuples =
                batch.0.chunks(LARGEST_ACK_BATCH).map(|acks| (Acks(acks.to_vec()), Lineage::Untracked)).collect();
            batch.0.clear();
            batch.0.shrink_to(2 * LARGEST_ACK_BATCH);
            self.transfer.send(*acker, Box::new(Bundle { stream: DEFAULT_STREAM, tuples }))?;
        }
        Ok(())
    }

    /// Sends everything, and then the end of every stream.
    pub fn finish(&mut self) -> Result<(), Stopped> {
        self.flush()?;
        self.cell.waiting(|| self.transfer.finish()).0
    }

    /// Adds the tally to the task's metrics, and shows that the executor is alive.
    pub fn publish(&mut self, execute_time: Duration) {
        let tally = std::mem::take(&mut self.tally);
        self.cell.vitals(|vitals| {
            vitals.pulse.turns += 1;
            vitals.metrics.emitted += tally.emitted;
            vitals.metrics.executed += tally.executed;
            vitals.metrics.acked += tally.acked;
            vitals.metrics.failed += tally.failed;
            vitals.metrics.execute_time += execute_time;
        });
    }

    /// Whether the executor should leave its data for its control tuples.
    #[inline]
    pub fn is_called_away(&self) -> bool {
        self.cell.mailbox.has_mail() || self.state.stop.is_set()
    }
}
