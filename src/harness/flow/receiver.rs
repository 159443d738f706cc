//! A task's way in: from the transport's queue to the execute queue, for as long as that has room.

use super::bundle::{Content, DONE, NOT_DONE, Parcel, Signal, Unpack};
use super::cell::TaskCell;
use super::packet::PacketReader;
use super::queue::{Producer, Weight};
use super::stop::{Waiter, Wakers};
use super::worker_state::WorkerState;
use crate::checkpoint::{Aligner, AlignerConfig, Event};
use crate::harness::model::error::Stopped;
use crate::{Batch, ChannelId, Delivery, RecvError, TaskId, TaskQueue};
use parking_lot::Mutex;
use std::collections::{BTreeMap, VecDeque};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll, Waker};
use std::time::Instant;

#[derive(Clone)]
pub struct TaskReceiver {
    state: Arc<WorkerState>,
    cell: Arc<TaskCell>,
    intake: Arc<Mutex<Intake>>,
}

struct Intake {
    reader: Reader,
    /// The newest channel of each source.
    channels: BTreeMap<TaskId, ChannelId>,
}

enum Reader {
    Plain(TaskQueue),
    Aligned(NextEvent),
}

/// It owns the aligner and hands it back, since the aligner's own future would borrow it.
type NextEvent = Pin<Box<dyn Future<Output = (Result<Event, RecvError>, Aligner)> + Send>>;

fn next_event(mut aligner: Aligner) -> NextEvent {
    Box::pin(async move { (aligner.recv_async().await, aligner) })
}

enum Arrival {
    Batch(Batch),
    Signal(TaskId, Signal),
}

impl Intake {
    /// The execute queue keeps the order, so an aligner can be read on before the snapshot is made.
    fn poll(&mut self, task: TaskId, context: &mut task::Context) -> Poll<Result<Option<Arrival>, RecvError>> {
        let of_all = |signal| Poll::Ready(Ok(Some(Arrival::Signal(task, signal))));
        let delivery = match &mut self.reader {
            Reader::Plain(queue) => task::ready!(queue.poll_recv(context))?,
            Reader::Aligned(next) => {
                let (event, aligner) = task::ready!(next.as_mut().poll(context));
                *next = next_event(aligner);
                match event? {
                    Event::Progress(time) => return of_all(Signal::Progress(time)),
                    Event::Snapshot { barrier, .. } => return of_all(Signal::Barrier(barrier)),
                    Event::Batch(batch) => Delivery::Batch(batch),
                    Event::End(end) => Delivery::End(end),
                    Event::Other(delivery) => delivery,
                    _ => return Poll::Ready(Ok(None)),
                }
            }
        };
        Poll::Ready(Ok(self.admit(delivery)))
    }

    /// A lost channel never counts as an end, and is the supervisor's to deal with. Its backlog would mix with the
    /// channel that replaces it, so that is dropped, like the rest of what its session lost.
    fn admit(&mut self, delivery: Delivery) -> Option<Arrival> {
        let (source, channel) = (delivery.source(), delivery.channel());
        let newest = self.channels.entry(source).or_insert(channel);
        *newest = channel.max(*newest);
        let signal = match delivery {
            _ if channel < *newest => return None,
            Delivery::Batch(batch) => return Some(Arrival::Batch(batch)),
            Delivery::Marker(marker) if marker.payload() == DONE => Signal::Done,
            Delivery::Marker(marker) if marker.payload() == NOT_DONE => Signal::NotDone,
            Delivery::End(_) => Signal::End,
            _ => return None,
        };
        Some(Arrival::Signal(source, signal))
    }
}

/// Deserialize threads decode side by side, and then queue the results in the order in which they took them.
#[derive(Default)]
struct Turnstile {
    issued: u64,
    served: u64,
    waiting: Wakers,
}

impl TaskReceiver {
    pub fn new(state: Arc<WorkerState>, cell: Arc<TaskCell>, queue: TaskQueue) -> Self {
        let task = cell.name.id();
        let reader = if state.plan.is_aligned(task) {
            let mut aligner = Aligner::new(AlignerConfig::new());
            aligner.add_queue(&queue, state.plan.sources_of(task));
            Reader::Aligned(next_event(aligner))
        } else {
            Reader::Plain(queue)
        };
        Self { state, cell, intake: Arc::new(Mutex::new(Intake { reader, channels: BTreeMap::new() })) }
    }

    pub fn start_threads(&self, count: usize, unpack: Unpack) {
        let turnstile = Arc::<Mutex<Turnstile>>::default();
        for thread in 0..count {
            let (receiver, turnstile, waiter) = (self.clone(), turnstile.clone(), self.state.stop.waiter());
            let deserialize = move || receiver.deserialize(unpack, &turnstile, &waiter);
            self.state.spawn(&self.cell, &format!("-de{thread}"), deserialize);
        }
    }

    /// For an executor without deserialize threads. Packets are queued as they are, and decoded when their turn comes.
    ///
    /// One delivery can be far more than the receiver's share of the queue, so what does not fit stays in `rest`.
    pub fn pump(&self, rest: &mut VecDeque<(Parcel, Weight)>) -> Result<(), Stopped> {
        let mut is_crowded = self.cell.queue.is_high();
        while !is_crowded {
            if let Some((parcel, weight)) = rest.pop_front() {
                is_crowded = self.cell.queue.push(Producer::Receiver, parcel, weight);
            } else {
                let Poll::Ready(arrival) = self.poll(self.cell.waiter.waker()) else { break };
                *rest = self.parcels(arrival)?.into();
            }
        }
        Ok(())
    }

    #[cold]
    pub fn fail_malformed(&self, source: TaskId) -> Stopped {
        self.state.fail(&self.cell, format!("a batch from {} is malformed", self.state.plan.name_of(source)))
    }

    fn deserialize(&self, unpack: Unpack, turnstile: &Mutex<Turnstile>, waiter: &Waiter) -> Result<(), Stopped> {
        loop {
            let (ticket, arrival) = waiter.until(|waker| {
                let mut turnstile = turnstile.lock();
                let arrival = task::ready!(self.poll(waker));
                turnstile.issued += 1;
                Poll::Ready((turnstile.issued - 1, arrival))
            })?;
            let mut decoded = Vec::new();
            for (Parcel { source, content }, weight) in self.parcels(arrival)? {
                let Content::Packet(packet) = content else {
                    decoded.push((Parcel { source, content }, weight));
                    continue;
                };
                let start = Instant::now();
                let (tuples, rejects) = unpack(packet).map_err(|_| self.fail_malformed(source))?;
                let time = start.elapsed();
                self.cell.vitals(|vitals| vitals.metrics.deserialize_time += time);
                if !rejects.is_empty() {
                    decoded.push((Parcel { source, content: Content::Undecodable(rejects) }, Weight(0)));
                }
                decoded.push((Parcel { source, content: Content::Tuples(tuples) }, weight));
            }
            waiter.until(|waker| {
                let mut turnstile = turnstile.lock();
                if turnstile.served == ticket { Poll::Ready(()) } else { turnstile.waiting.enlist(waker) }
            })?;
            for (parcel, weight) in decoded {
                if self.cell.queue.push(Producer::Receiver, parcel, weight) {
                    waiter.until(|waker| self.cell.queue.poll_room(Producer::Receiver, waker))?;
                }
            }
            let mut turnstile = turnstile.lock();
            turnstile.served += 1;
            turnstile.waiting.wake_all();
        }
    }

    fn poll(&self, waker: &Waker) -> Poll<Arrival> {
        let (mut intake, context) = (self.intake.lock(), &mut task::Context::from_waker(waker));
        loop {
            match task::ready!(intake.poll(self.cell.name.id(), context)) {
                Ok(Some(arrival)) => return Poll::Ready(arrival),
                Ok(None) => {}
                // The server has closed. It does so only when the worker ends, which wakes every waiter.
                Err(_) => return Poll::Pending,
            }
        }
    }

    fn parcels(&self, arrival: Arrival) -> Result<Vec<(Parcel, Weight)>, Stopped> {
        let source = match &arrival {
            Arrival::Batch(batch) => batch.source(),
            Arrival::Signal(source, _) => *source,
        };
        if !self.state.plan.has(source) {
            return Err(self.state.fail(&self.cell, format!("its source {source} is no task of this topology")));
        }
        let parcel = |content: Content| {
            let weight = content.weight();
            (Parcel { source, content }, weight)
        };
        match arrival {
            Arrival::Batch(batch) => {
                let packets = batch.into_iter().map(|message| PacketReader::new(message.into_payload()));
                let parcels = packets.map(|packet| packet.map(Content::Packet).map(parcel));
                parcels.collect::<Result<_, _>>().map_err(|_| self.fail_malformed(source))
            }
            Arrival::Signal(_, signal) => Ok(vec![parcel(Content::Signal(signal))]),
        }
    }
}
