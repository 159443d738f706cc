//! A task's way out: straight into the queue of a task of the same worker, or through the codec and the transport.

use super::bundle::{AnyBundle, Content, Parcel, Signal};
use super::cell::TaskCell;
use super::links::Routes;
use super::packet::PacketWriter;
use super::queue::{Producer, Queue, Weight};
use super::remote::{Remote, Sender};
use super::worker_state::WorkerState;
use crate::TaskId;
use crate::harness::model::error::Stopped;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

/// With a target delay, this many batches fill a serialize queue, however small they are.
const JOBS_WITH_TARGET_DELAY: usize = 4;

/// Sending never waits. It notes who has no room, and [`poll_room`](Self::poll_room) then looks after all of those.
pub struct TaskTransfer {
    exits: BTreeMap<TaskId, Exit>,
    crowded: BTreeSet<TaskId>,
    least_job_weight: usize,
    /// For each target, the work that it was sent since the last [`take_load`](Self::take_load), in full queues.
    loads: BTreeMap<TaskId, f64>,
    sender: Sender,
}

enum Exit {
    Local(Arc<TaskCell>),
    Serializer(Arc<Queue<Job>>),
    Remote(Box<Remote>),
}

impl TaskTransfer {
    /// Starts the task's serialize threads, as far as it has targets for them.
    pub fn start(state: &Arc<WorkerState>, cell: &Arc<TaskCell>, routes: &Routes) -> Self {
        let config = &state.plan.config;
        let (mut exits, mut remotes) = (BTreeMap::new(), Vec::new());
        for target in state.plan.targets_of(cell.name.id()) {
            match Remote::new(state, routes, target) {
                // Acks must not queue behind tuples.
                Some(remote) if !state.plan.is_bolt(target) => {
                    exits.insert(target, Exit::Remote(Box::new(remote)));
                }
                Some(remote) => remotes.push((target, remote)),
                None => _ = exits.insert(target, Exit::Local(state.cells[&target].clone())),
            }
        }
        // One thread has all of a target's tuples, which keeps their order.
        for thread in (0..config.serialize_threads.min(remotes.len())).rev() {
            let share: BTreeMap<_, _> = remotes.drain(..remotes.len() / (thread + 1)).collect();
            let jobs = Arc::new(Queue::new(config.queue_capacity, config));
            exits.extend(share.keys().map(|&target| (target, Exit::Serializer(jobs.clone()))));
            let sender = Sender::new(state, cell, state.stop.waiter());
            state.spawn(cell, &format!("-ser{thread}"), move || serialize(&jobs, share, sender));
        }
        exits.extend(remotes.into_iter().map(|(target, remote)| (target, Exit::Remote(Box::new(remote)))));
        let least_job_weight = config.target_delay.map_or(1, |_| config.queue_capacity / JOBS_WITH_TARGET_DELAY);
        let least_job_weight = least_job_weight.min(usize::from(u16::MAX));
        Self {
            exits,
            crowded: BTreeSet::new(),
            least_job_weight,
            loads: BTreeMap::new(),
            sender: Sender::new(state, cell, cell.waiter.clone()),
        }
    }

    /// Whether the executor's own thread encodes the tuples for `target`, and so may [send packets](Self::send_packet).
    pub fn takes_packets(&self, target: TaskId) -> bool {
        matches!(self.exits.get(&target), Some(Exit::Remote(_)))
    }

    pub fn send_packet(&mut self, target: TaskId, stream: usize, packet: &mut PacketWriter) -> Result<(), Stopped> {
        // A full packet may have to wait for the link, whose rate is not known.
        self.note_load(target, Some(packet.count()).filter(|_| !packet.is_full()));
        let Some(Exit::Remote(remote)) = self.exits.get_mut(&target) else { unreachable!("the outlet has asked") };
        packet.finish(stream, |packet| remote.send_packet(packet, &self.sender))?;
        self.crowded.extend(remote.has_unsent().then_some(target));
        Ok(())
    }

    pub fn send_bundle(&mut self, target: TaskId, bundle: Box<dyn AnyBundle>) -> Result<(), Stopped> {
        let weight = Weight(bundle.len());
        self.note_load(
            target,
            Some(weight.0).filter(|_| !matches!(self.exits.get(&target), Some(Exit::Serializer(_)))),
        );
        self.send(Job::Bundle(target, bundle), weight)
    }

    pub fn send_signal(&mut self, target: TaskId, signal: Signal) -> Result<(), Stopped> {
        self.send(Job::Signal(target, signal), Weight(1))
    }

    /// `tuples` is `None` if something else than the target may set the pace.
    fn note_load(&mut self, target: TaskId, tuples: Option<usize>) {
        if self.sender.state.plan.config.target_delay.is_some() {
            let load = tuples.zip(self.sender.state.least_capacity(target));
            *self.loads.entry(target).or_default() +=
                load.map_or(f64::INFINITY, |(tuples, all)| tuples as f64 / all as f64);
        }
    }

    /// With a target delay, the most work that any target was sent since the last call, in full queues of that target.
    pub fn take_load(&mut self) -> f64 {
        std::mem::take(&mut self.loads).into_values().fold(0.0, f64::max)
    }

    fn send(&mut self, job: Job, weight: Weight) -> Result<(), Stopped> {
        let (Job::Bundle(target, _) | Job::Signal(target, _)) = job;
        let source = self.sender.cell.name.id();
        let producer = Producer::Task(source);
        let is_crowded = match (self.exits.get_mut(&target).expect("tuples are routed by the plan"), job) {
            (Exit::Local(cell), Job::Bundle(_, bundle)) => {
                cell.queue.push(producer, Parcel { source, content: Content::Tuples(bundle) }, weight)
            }
            (Exit::Local(cell), Job::Signal(_, signal)) => {
                cell.queue.push(producer, Parcel { source, content: Content::Signal(signal) }, weight)
            }
            (Exit::Serializer(jobs), job) => jobs.push(producer, job, Weight(weight.0.max(self.least_job_weight))),
            (Exit::Remote(remote), Job::Bundle(_, bundle)) => {
                remote.send_bundle(bundle, &mut self.sender).map(|()| remote.has_unsent())?
            }
            (Exit::Remote(remote), Job::Signal(_, signal)) => {
                remote.send_signal(signal, &self.sender).map(|()| remote.has_unsent())?
            }
        };
        self.crowded.extend(is_crowded.then_some(target));
        Ok(())
    }

    #[inline]
    pub fn is_crowded(&self) -> bool {
        !self.crowded.is_empty()
    }

    /// The most that any one channel has had no room for.
    pub fn most_unsent_bytes(&self) -> usize {
        let unsent = |target| if let Exit::Remote(remote) = &self.exits[target] { remote.unsent_bytes() } else { 0 };
        self.crowded.iter().map(unsent).max().unwrap_or(0)
    }

    /// Ready once every target that had no room has some. Each gets on by itself meanwhile.
    pub fn poll_room(&mut self) -> Result<Poll<()>, Stopped> {
        let (sender, producer) = (&self.sender, Producer::Task(self.sender.cell.name.id()));
        for target in std::mem::take(&mut self.crowded) {
            let room = match self.exits.get_mut(&target).expect("tuples are routed by the plan") {
                Exit::Local(cell) => cell.queue.poll_room(producer, sender.waiter.waker()),
                Exit::Serializer(jobs) => jobs.poll_room(producer, sender.waiter.waker()),
                Exit::Remote(remote) => remote.poll_unsent(sender)?,
            };
            self.crowded.extend(room.is_pending().then_some(target));
        }
        Ok(if self.is_crowded() { Poll::Pending } else { Poll::Ready(()) })
    }

    /// Has the transport write what it is gathering. For a thread that is about to wait.
    pub fn write_now(&mut self) {
        for exit in self.exits.values_mut() {
            if let Exit::Remote(remote) = exit {
                remote.write_now();
            }
        }
    }

    /// Tells every target that nothing follows, and waits until the other workers hold all that was sent.
    pub fn finish(&mut self) -> Result<(), Stopped> {
        for target in Vec::from_iter(self.exits.keys().copied()) {
            self.send_signal(target, Signal::End)?;
        }
        // Room in a queue is of no more use, and a target that has finished would make none.
        self.crowded.retain(|target| matches!(self.exits[target], Exit::Remote(_)));
        self.sender.waiter.clone().until(|_| self.poll_room().map_or(Poll::Ready(()), |room| room))?;
        self.sender.state.stop.check()
    }

    /// The time that the caller's own thread has spent on encoding bundles since it last asked.
    pub fn take_encoding_time(&mut self) -> Duration {
        std::mem::take(&mut self.sender.encoding_time)
    }
}

enum Job {
    Bundle(TaskId, Box<dyn AnyBundle>),
    Signal(TaskId, Signal),
}

/// A serialize thread, which encodes a task's tuples for its share of the targets.
///
/// A target without room holds up no other. Its jobs still count towards the queue's level, which stops the executor.
fn serialize(jobs: &Queue<Job>, mut remotes: BTreeMap<TaskId, Remote>, mut sender: Sender) -> Result<(), Stopped> {
    let mut unsent = BTreeMap::<TaskId, usize>::new();
    loop {
        sender.state.stop.check()?;
        let job = jobs.poll_pop(sender.waiter.waker());
        let is_idle = job.is_pending();
        if let Poll::Ready((job, weight)) = job {
            let (Job::Bundle(target, _) | Job::Signal(target, _)) = job;
            let remote = remotes.get_mut(&target).expect("a serializer is given its own targets' jobs");
            match job {
                Job::Bundle(_, bundle) => remote.send_bundle(bundle, &mut sender)?,
                Job::Signal(_, signal) => remote.send_signal(signal, &sender)?,
            }
            *unsent.entry(target).or_default() += weight.0;
            let time = std::mem::take(&mut sender.encoding_time);
            sender.cell.vitals(|vitals| vitals.metrics.serialize_time += time);
        }
        for (target, weight) in std::mem::take(&mut unsent) {
            match remotes.get_mut(&target).map_or(Ok(Poll::Ready(())), |remote| remote.poll_unsent(&sender))? {
                Poll::Ready(()) => jobs.release(Weight(weight)),
                Poll::Pending => _ = unsent.insert(target, weight),
            }
        }
        if is_idle {
            if remotes.values().all(Remote::has_ended) {
                return Ok(());
            }
            remotes.values_mut().for_each(Remote::write_now);
            sender.waiter.pause(None);
        }
    }
}
