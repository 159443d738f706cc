//! A task's way out: straight into a queue for a task of the same worker, through the codec for any other.

use super::bundle::{AnyBundle, Content, Parcel};
use super::cell::TaskCell;
use super::links::{Link, Links, Session};
use super::queue::{Producer, Queue, Weight};
use super::stop::Waiter;
use super::worker_state::WorkerState;
use crate::harness::model::error::Stopped;
use crate::{Channel, Error, Outbound, TaskId};
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A packet buffer that a large tuple has grown beyond this is not kept.
const LARGEST_KEPT_PACKET: usize = 1024 * 1024;

/// Sending never waits. It notes who has no room, and [`settle`](Self::settle) then waits for those.
pub struct TaskTransfer {
    exits: BTreeMap<TaskId, Exit>,
    crowded: Vec<TaskId>,
    sender: Sender,
}

enum Exit {
    Local(Arc<TaskCell>),
    Serializer(Arc<Queue<Job>>),
    Wire(Box<Wire>),
}

/// A bundle for the target, or the end of the stream.
type Job = (TaskId, Option<Box<dyn AnyBundle>>);

impl TaskTransfer {
    /// Starts the task's serialize threads, as far as it has targets for them.
    pub fn start(state: &Arc<WorkerState>, cell: &Arc<TaskCell>, links: &Links) -> Self {
        let config = &state.plan.config;
        let sender = |waiter| Sender {
            state: state.clone(),
            cell: cell.clone(),
            waiter,
            packet: Vec::new(),
            encoding_time: Duration::ZERO,
        };
        let (mut exits, mut wires) = (BTreeMap::new(), Vec::new());
        for target in state.plan.targets_of(cell.name.id()) {
            match links.get(&state.placement.worker_of(target)) {
                Some(link) => wires.push((target, Wire::new(target, link.clone()))),
                None => _ = exits.insert(target, Exit::Local(state.cells[&target].clone())),
            }
        }
        // One thread has all of a target's tuples, which keeps their order.
        for thread in (0..config.serialize_threads.min(wires.len())).rev() {
            let share: BTreeMap<_, _> = wires.drain(..wires.len() / (thread + 1)).collect();
            let jobs = Arc::new(Queue::new(config.queue_capacity, config));
            exits.extend(share.keys().map(|&target| (target, Exit::Serializer(jobs.clone()))));
            let sender = sender(state.stop.waiter());
            state.spawn(cell, &format!("-ser{thread}"), move || serialize(&jobs, share, sender));
        }
        exits.extend(wires.into_iter().map(|(target, wire)| (target, Exit::Wire(Box::new(wire)))));
        Self { exits, crowded: Vec::new(), sender: sender(cell.waiter.clone()) }
    }

    pub fn send(&mut self, target: TaskId, bundle: Box<dyn AnyBundle>) -> Result<(), Stopped> {
        let (source, weight) = (self.sender.cell.name.id(), Weight(bundle.len()));
        let is_crowded = match self.exits.get_mut(&target).expect("tuples are routed by the plan") {
            Exit::Local(cell) => {
                cell.queue.push(Producer::Task(source), Parcel { source, content: Content::Tuples(bundle) }, weight)
            }
            Exit::Serializer(jobs) => jobs.push(Producer::Task(source), (target, Some(bundle)), weight),
            Exit::Wire(wire) => wire.offer(bundle, &mut self.sender)?,
        };
        self.crowded.extend(is_crowded.then_some(target));
        Ok(())
    }

    pub fn is_crowded(&self) -> bool {
        !self.crowded.is_empty()
    }

    /// Waits until every target that had no room has some.
    pub fn settle(&mut self) -> Result<(), Stopped> {
        let (sender, producer) = (&self.sender, Producer::Task(self.sender.cell.name.id()));
        self.crowded.drain(..).try_for_each(|target| match self.exits.get_mut(&target) {
            Some(Exit::Local(cell)) => sender.waiter.until(|waker| cell.queue.poll_room(producer, waker)),
            Some(Exit::Serializer(jobs)) => sender.waiter.until(|waker| jobs.poll_room(producer, waker)),
            Some(Exit::Wire(wire)) => wire.settle(sender),
            None => Ok(()),
        })
    }

    /// Tells every target that nothing follows, and waits until the other workers hold all that was sent.
    pub fn finish(&mut self) -> Result<(), Stopped> {
        let (source, mut ended) = (self.sender.cell.name.id(), Ended::default());
        for (target, exit) in std::mem::take(&mut self.exits) {
            match exit {
                Exit::Local(cell) => {
                    _ = cell.queue.push(Producer::Task(source), Parcel { source, content: Content::End }, Weight(0))
                }
                Exit::Serializer(jobs) => _ = jobs.push(Producer::Task(source), (target, None), Weight(0)),
                Exit::Wire(mut wire) => ended.add(&mut wire, &self.sender)?,
            }
        }
        ended.confirm(&self.sender)
    }

    /// The time that the caller's own thread has spent on encoding since it last asked.
    pub fn take_encoding_time(&mut self) -> Duration {
        std::mem::take(&mut self.sender.encoding_time)
    }
}

fn serialize(jobs: &Queue<Job>, mut wires: BTreeMap<TaskId, Wire>, mut sender: Sender) -> Result<(), Stopped> {
    let mut ended = Ended::default();
    while !wires.is_empty() {
        let ((target, bundle), weight) = sender.waiter.until(|waker| jobs.poll_pop(waker))?;
        let wire = wires.get_mut(&target).expect("a serializer is given its own targets' jobs");
        match bundle {
            Some(bundle) => wire.offer(bundle, &mut sender).and_then(|_| wire.settle(&sender))?,
            None => {
                ended.add(wire, &sender)?;
                wires.remove(&target);
            }
        }
        jobs.release(weight);
    }
    ended.confirm(&sender)
}

/// The sessions in which a thread has ended its channels, by worker.
///
/// Ending a channel does not wait, so the channel can still be lost, and its target would then wait for ever.
#[derive(Default)]
struct Ended(BTreeMap<usize, Session>);

impl Ended {
    fn add(&mut self, wire: &mut Wire, sender: &Sender) -> Result<(), Stopped> {
        wire.finish(sender)?;
        self.0.insert(sender.state.placement.worker_of(wire.target), wire.session.clone());
        Ok(())
    }

    /// This also waits for other tasks' tuples, so it comes after the thread's last end: then no task waits for it.
    /// It is woken at the worker's end by the closing of the client.
    fn confirm(self, sender: &Sender) -> Result<(), Stopped> {
        for (worker, session) in self.0 {
            if let Err(failure) = session.client.flush(Duration::MAX)
                && !session.is_ended_by(failure.error())
            {
                let cause = format!("worker {worker} has not taken all tuples: {}", failure.error());
                return Err(sender.state.fail(&sender.cell, cause));
            }
        }
        sender.state.stop.check()
    }
}

/// One thread that sends for a task.
struct Sender {
    state: Arc<WorkerState>,
    cell: Arc<TaskCell>,
    waiter: Waiter,
    packet: Vec<u8>,
    encoding_time: Duration,
}

/// The channel to one task of another worker, through any number of sessions.
struct Wire {
    target: TaskId,
    link: Arc<Link>,
    session: Session,
    channel: Option<Channel>,
    unsent: VecDeque<Vec<u8>>,
}

impl Wire {
    fn new(target: TaskId, link: Arc<Link>) -> Self {
        Self { target, session: link.session(), link, channel: None, unsent: VecDeque::new() }
    }

    /// Encodes the bundle and sends what there is room for. Says whether anything is left to settle.
    fn offer(&mut self, mut bundle: Box<dyn AnyBundle>, sender: &mut Sender) -> Result<bool, Stopped> {
        let (mut packet, mut time) = (std::mem::take(&mut sender.packet), Duration::ZERO);
        while bundle.len() > 0 {
            let start = Instant::now();
            bundle.pack(&mut packet).map_err(|cause| self.fail(sender, "encode", &cause))?;
            time += start.elapsed();
            // Whatever the reason for a refusal, settling meets it again and deals with it.
            if !self.unsent.is_empty() || !self.channel(sender).is_ok_and(|channel| channel.try_send(&packet).is_ok()) {
                self.unsent.push_back(packet.clone());
            }
        }
        if packet.capacity() <= LARGEST_KEPT_PACKET {
            sender.packet = packet;
        }
        sender.encoding_time += time;
        sender.cell.vitals(|vitals| vitals.metrics.serialize_time += time);
        Ok(!self.unsent.is_empty())
    }

    /// A send that waits here is woken at the worker's end by the closing of its client.
    fn settle(&mut self, sender: &Sender) -> Result<(), Stopped> {
        while let Some(packet) = self.unsent.pop_front() {
            self.persist(sender, |wire| wire.channel(sender)?.send(&packet).map_err(|error| error.error().clone()))?;
        }
        Ok(())
    }

    fn finish(&mut self, sender: &Sender) -> Result<(), Stopped> {
        self.persist(sender, |wire| wire.take_channel(sender)?.finish())
    }

    fn take_channel(&mut self, sender: &Sender) -> Result<Channel, Error> {
        if let Some(channel) = self.channel.take() {
            return Ok(channel);
        }
        let mut channel = self.session.client.channel(sender.cell.name.id(), self.target)?;
        // A new channel has room for it.
        channel.try_send_marker(&self.session.generation.encode()).map_err(|error| error.error().clone())?;
        Ok(channel)
    }

    fn channel(&mut self, sender: &Sender) -> Result<&mut Channel, Error> {
        let channel = self.take_channel(sender)?;
        Ok(self.channel.insert(channel))
    }

    /// Repeats `attempt` on each new session until it succeeds.
    fn persist(&mut self, sender: &Sender, attempt: impl Fn(&mut Self) -> Result<(), Error>) -> Result<(), Stopped> {
        while let Err(error) = attempt(self) {
            if !self.session.is_ended_by(&error) {
                return Err(self.fail(sender, "send", &error));
            }
            self.channel = None;
            self.session = self.link.session_after(&self.session, &sender.waiter)?;
        }
        Ok(())
    }

    fn fail(&self, sender: &Sender, verb: &str, cause: &dyn std::fmt::Display) -> Stopped {
        let target = sender.state.plan.name_of(self.target);
        sender.state.fail(&sender.cell, format!("cannot {verb} a tuple for {target}: {cause}"))
    }
}
