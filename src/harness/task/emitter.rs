//! All that leaves a task: its tuples, its signals, its acks and its counters.

use super::TaskHook;
use super::outlet::{AnyOutlet, Outlet, Packing, Which};
use super::timing::{Stopwatch, Waits};
use super::tracking::{Ack, Acks};
use crate::TaskId;
use crate::harness::flow::bundle::{Bundle, Signal};
use crate::harness::flow::cell::TaskCell;
use crate::harness::flow::lineage::Lineage;
use crate::harness::flow::transfer::TaskTransfer;
use crate::harness::flow::worker_state::WorkerState;
use crate::harness::model::codec::Codec;
use crate::harness::model::component::{DEFAULT_STREAM, Role, SYSTEM_STREAM};
use crate::harness::model::error::{BoxError, Stopped};
use crate::harness::model::hash::{random_seed, spread};
use crate::harness::model::stream::Stream;
use fastrand::Rng;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Keeps a packet of acks well below the smallest limit that the transport can have on a message.
const LARGEST_ACK_BATCH: usize = 1024;
/// With a target delay, a queue's capacity would be far too much to send to a target without room.
const OVERSHOOT_WITH_TARGET_DELAY: u64 = 32;
/// So would a queue's capacity of large tuples.
const OVERSHOOT_BYTES: usize = 1 << 20;

/// A task's outlets, by the number of their stream. The default one keeps its type, for speed.
pub struct Outlets<O> {
    pub default: Outlet<O>,
    pub others: Vec<Box<dyn AnyOutlet>>,
}

pub struct Emitter<O> {
    pub state: Arc<WorkerState>,
    pub cell: Arc<TaskCell>,
    pub hooks: Vec<Box<dyn TaskHook>>,
    /// Makes edges.
    pub rng: Rng,
    /// What has happened since the counters were last published.
    pub tally: Tally,
    /// The time of this run that was not the user's code's, since it went into waiting or fetching tuples.
    pub aside: Duration,
    /// The time of this run that went into codecs.
    pub coding: Duration,
    /// The time that it has waited for room since the last [`take_waits`](Self::take_waits).
    waited: Duration,
    /// When the executor has something to do besides its tuples.
    pub deadline: Option<Instant>,
    pub progress: u64,
    /// The progress for a checkpoint. The greatest time ends only this run, and would freeze the next.
    pub lasting_progress: u64,
    outlets: Outlets<O>,
    packing: Packing,
    stream_names: Vec<&'static str>,
    /// The stream of the last tuple, if a bolt takes several streams and so can see their order.
    last_stream: Option<usize>,
    acks: Vec<(TaskId, Acks)>,
    /// The targets of signals, and those among them that get progress.
    bolts: Vec<TaskId>,
    time_followers: Vec<TaskId>,
    /// Zero if no bolt downstream uses event time.
    time_step: u64,
    /// The last progress that it has sent. Zero promises nothing, and is never sent.
    sent_progress: u64,
    is_done: bool,
    /// The tuples and signals of the task's life, apart from those in the tally.
    sent: u64,
    /// What `sent` and the unsent bytes were when a target last turned out to have no room.
    crowded_since: Option<(u64, usize)>,
    /// Whether the run has to end after this call: it has failed a tuple, or has left a wait for room.
    ends_run: bool,
    transfer: TaskTransfer,
}

#[derive(Default)]
pub struct Tally {
    pub emitted: u64,
    pub executed: u64,
    pub skipped: u64,
    pub decoding: Stopwatch,
    acked: u64,
    failed: u64,
}

impl<O: Codec> Emitter<O> {
    pub fn new(state: Arc<WorkerState>, cell: Arc<TaskCell>, outlets: Outlets<O>, transfer: TaskTransfer) -> Self {
        let (plan, task) = (&state.plan, cell.name.id());
        Self {
            hooks: Vec::new(),
            rng: Rng::with_seed(random_seed()),
            tally: Tally::default(),
            aside: Duration::ZERO,
            coding: Duration::ZERO,
            waited: Duration::ZERO,
            deadline: None,
            progress: 0,
            lasting_progress: 0,
            outlets,
            packing: Packing::default(),
            stream_names: plan.component_of(task).streams.iter().map(|stream| stream.name).collect(),
            last_stream: plan.streams_meet(task).then_some(SYSTEM_STREAM),
            acks: plan.tasks_in(Role::Acker).into_iter().map(|acker| (acker, Acks::default())).collect(),
            bolts: plan.targets_of(task).into_iter().filter(|&target| plan.is_bolt(target)).collect(),
            time_followers: plan.targets_of(task).into_iter().filter(|&target| plan.follows_time(target)).collect(),
            time_step: plan.time_step_after(task),
            sent_progress: 0,
            is_done: false,
            sent: 0,
            crowded_since: None,
            ends_run: false,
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
        let pushed = self.outlets.default.push(tuple, || lineage(&mut self.rng), &mut self.packing);
        pushed.map_err(|cause| self.fail(cause))
    }

    /// Like [`push`](Self::push), for any stream, and for one task if the stream is direct.
    pub fn push_to<T: Codec>(
        &mut self,
        stream: Stream<T>,
        target: Option<TaskId>,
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
                let pushed = match target {
                    Some(target) => outlet.push_direct(target, tuple, lineage(&mut self.rng), &mut self.packing),
                    None => outlet.push(tuple, || lineage(&mut self.rng), &mut self.packing),
                };
                return pushed.map_err(|cause| self.fail(cause));
            }
        }
        let (name, tuples) = (stream.name(), std::any::type_name::<T>());
        Err(self.fail(format!("its component declares no stream `{name}` of `{tuples}`").into()))
    }

    #[cold]
    fn fail(&self, cause: BoxError) -> Stopped {
        self.state.fail(&self.cell, cause)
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
        if let Some((_, batch)) = self.acks.get_mut(acker) {
            batch.push(ack);
            self.packing.has_full_batch |= batch.len() >= LARGEST_ACK_BATCH;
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

    /// Has all that has gathered sent after this call, however long the next may take.
    pub fn end_run(&mut self) {
        self.ends_run = true;
    }

    /// Promises the bolts that use event time that nothing earlier follows. It does not wait for room.
    #[inline]
    pub fn send_progress(&mut self, time: u64) -> Result<(), Stopped> {
        self.progress = self.progress.max(time);
        if self.progress < u64::MAX {
            self.lasting_progress = self.progress;
        }
        // Each signal ends the batches, so there is one only for a time that can close a window.
        let next = self.sent_progress.saturating_add(self.time_step);
        if self.time_step == 0 || self.sent_progress == u64::MAX || time < next {
            return Ok(());
        }
        self.sent_progress = if time == u64::MAX { time } else { time - time % self.time_step };
        self.signal(Signal::Progress(self.sent_progress))
    }

    /// Tells the bolts whether their input from this task has ended, for now.
    pub fn set_done(&mut self, is_done: bool) -> Result<(), Stopped> {
        match (std::mem::replace(&mut self.is_done, is_done), is_done) {
            // From then on it holds no progress back, not even if it replays tuples.
            (false, true) => self.signal(Signal::Done).and_then(|()| self.signal(Signal::Progress(u64::MAX))),
            (true, false) => self.signal(Signal::NotDone),
            _ => Ok(()),
        }
    }

    /// For the bolts of a restarted worker, which have heard none.
    pub fn repeat_signals(&mut self) -> Result<(), Stopped> {
        if self.sent_progress > 0 {
            self.signal(Signal::Progress(self.sent_progress))?;
        }
        let is_done = std::mem::take(&mut self.is_done);
        self.set_done(is_done)
    }

    pub fn signal(&mut self, signal: Signal) -> Result<(), Stopped> {
        self.send(Which::Everything)?;
        self.sent += 1;
        let targets = if let Signal::Progress(_) = signal { &self.time_followers } else { &self.bolts };
        targets.iter().try_for_each(|&target| self.transfer.send_signal(target, signal))?;
        // The next `send_full` then waits for room.
        self.packing.has_full_batch = self.transfer.is_crowded();
        Ok(())
    }

    /// Sends the batches that are full, and then [waits](Self::flush) if a target has no room.
    #[inline]
    pub fn send_full(&mut self) -> Result<(), Stopped> {
        if self.packing.has_full_batch { self.send_and_wait(Which::FullBatches, true) } else { Ok(()) }
    }

    /// Sends everything, and waits if a target has no room.
    ///
    /// Mail or the deadline ends the wait early, so that the executor can see to them. That stops once the task has
    /// sent a queue's capacity since it last had room.
    pub fn flush(&mut self) -> Result<(), Stopped> {
        self.send_and_wait(Which::Everything, true)
    }

    /// For a thread that is about to block: when it returns, the transport has everything and is writing it.
    pub fn flush_fully(&mut self) -> Result<(), Stopped> {
        self.send_and_wait(Which::Everything, false)?;
        self.transfer.write_now();
        Ok(())
    }

    #[inline]
    pub fn is_crowded(&self) -> bool {
        self.transfer.is_crowded()
    }

    pub fn take_waits(&mut self) -> Waits {
        // The component's other tasks send as much.
        let senders = self.state.plan.component_of(self.cell.name.id()).parallelism;
        Waits { time: std::mem::take(&mut self.waited), load: self.transfer.take_load() * senders as f64 }
    }

    pub fn sent(&self) -> u64 {
        self.sent + self.tally.emitted
    }

    #[inline(never)]
    fn send_and_wait(&mut self, which: Which, may_leave: bool) -> Result<(), Stopped> {
        self.state.stop.check()?;
        self.send(which)?;
        if !self.transfer.is_crowded() {
            return Ok(());
        }
        // Nothing stays behind in a task that waits.
        self.send(Which::Everything)?;
        self.transfer.write_now();
        self.publish(Duration::ZERO);
        let config = &self.state.plan.config;
        let most = config.target_delay.map_or(config.queue_capacity as u64, |_| OVERSHOOT_WITH_TARGET_DELAY);
        let unsent = self.transfer.most_unsent_bytes();
        let (sent_then, unsent_then) = *self.crowded_since.get_or_insert((self.sent, unsent));
        let may_leave = may_leave && self.sent - sent_then < most && unsent < unsent_then + OVERSHOOT_BYTES;
        let deadline = self.deadline.filter(|_| may_leave);
        let (waited, time) = self.cell.waiting(|| {
            while self.transfer.poll_room()?.is_pending() {
                self.state.stop.check()?;
                if may_leave && self.cell.mailbox.has_mail() || deadline.is_some_and(|due| due <= Instant::now()) {
                    self.ends_run = true;
                    return Ok(());
                }
                self.transfer.write_now();
                self.cell.waiter.pause(deadline);
            }
            self.crowded_since = None;
            Ok(())
        });
        self.cell.vitals(|vitals| vitals.metrics.blocked_time += time);
        self.aside += time;
        self.waited += time;
        waited
    }

    fn send(&mut self, which: Which) -> Result<(), Stopped> {
        self.packing.has_full_batch = false;
        if std::mem::take(&mut self.packing.has_untracked) && self.has_ackers() {
            self.state.amend_orders(|orders| orders.has_untracked = true);
        }
        // The system stream is first among the others, and its start-up tuple precedes all else.
        self.outlets.others.iter_mut().try_for_each(|outlet| outlet.send(which, &self.state, &mut self.transfer))?;
        self.outlets.default.send(which, &self.state, &mut self.transfer)?;
        let least = if which == Which::Everything { 1 } else { LARGEST_ACK_BATCH };
        for (acker, batch) in self.acks.iter_mut().filter(|(_, batch)| batch.len() >= least) {
            // One call can ack any number of held tuples.
            let tuples =
                batch.take_in_parts(LARGEST_ACK_BATCH).into_iter().map(|acks| (acks, Lineage::Untracked)).collect();
            self.transfer.send_bundle(*acker, Box::new(Bundle { stream: DEFAULT_STREAM, tuples }))?;
        }
        Ok(())
    }

    /// Sends everything, and then the end of every stream.
    pub fn finish(&mut self) -> Result<(), Stopped> {
        self.flush_fully()?;
        self.cell.waiting(|| self.transfer.finish()).0
    }

    /// Waits for a wake-up or the deadline. Returns how long that took.
    pub fn pause(&mut self, deadline: Option<Instant>) -> Duration {
        self.transfer.write_now();
        self.cell.waiting(|| self.cell.waiter.pause(deadline)).1
    }

    /// Adds the tally to the task's metrics, and shows that the executor is alive. `busy` includes the codecs' time.
    pub fn publish(&mut self, busy: Duration) {
        let tally = &mut self.tally;
        let (encoding, decoding) =
            (self.packing.encoding.take() + self.transfer.take_encoding_time(), tally.decoding.take());
        self.coding += encoding + decoding;
        self.sent += tally.emitted;
        self.cell.vitals(|vitals| {
            let metrics = &mut vitals.metrics;
            vitals.pulse.turns += 1;
            metrics.emitted += std::mem::take(&mut tally.emitted);
            metrics.executed += std::mem::take(&mut tally.executed);
            metrics.skipped += std::mem::take(&mut tally.skipped);
            metrics.acked += std::mem::take(&mut tally.acked);
            metrics.failed += std::mem::take(&mut tally.failed);
            metrics.serialize_time += encoding;
            metrics.deserialize_time += decoding;
            metrics.execute_time += busy.saturating_sub(self.coding);
        });
    }

    /// For a burst of calls that is no run: it ends at a stop, and the task does not look stuck in it.
    #[inline]
    pub fn between_calls(&mut self) -> Result<(), Stopped> {
        if self.cell.mailbox.take_probe() {
            self.publish(Duration::ZERO);
        }
        self.state.stop.check()
    }

    pub fn begin_run(&mut self) {
        (self.aside, self.coding, self.ends_run) = (Duration::ZERO, Duration::ZERO, false);
    }

    /// Whether the executor should leave its data after this call.
    #[inline]
    pub fn is_called_away(&self) -> bool {
        self.ends_run || self.cell.mailbox.has_mail_or_probe() || self.state.stop.is_set()
    }
}
