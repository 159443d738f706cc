//! A task's way in: from the transport's queue to the execute queue, for as long as that has room.

use super::bundle::{AnyBundle, Content, Parcel, Reject, Unpack};
use super::cell::TaskCell;
use super::queue::{Producer, Weight};
use super::stop::{Waiter, Wakers};
use super::succession::Succession;
use super::worker_state::WorkerState;
use crate::harness::model::error::Stopped;
use crate::{Delivery, TaskId, TaskQueue};
use parking_lot::Mutex;
use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{self, Poll, Waker};
use std::time::Instant;

#[derive(Clone)]
pub struct TaskReceiver {
    state: Arc<WorkerState>,
    cell: Arc<TaskCell>,
    unpack: Unpack,
    queue: TaskQueue,
    succession: Arc<Mutex<Succession>>,
}

/// Deserialize threads decode side by side, and then queue the results in the order in which they took them.
#[derive(Default)]
struct Turnstile {
    issued: u64,
    served: u64,
    waiting: Wakers,
}

impl TaskReceiver {
    pub fn new(state: Arc<WorkerState>, cell: Arc<TaskCell>, unpack: Unpack, queue: TaskQueue) -> Self {
        Self { state, cell, unpack, queue, succession: Arc::default() }
    }

    pub fn start_threads(&self, count: usize) {
        let turnstile = Arc::<Mutex<Turnstile>>::default();
        for thread in 0..count {
            let (receiver, turnstile, waiter) = (self.clone(), turnstile.clone(), self.state.stop.waiter());
            self.state.spawn(&self.cell, &format!("-de{thread}"), move || receiver.deserialize(&turnstile, &waiter));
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
                let Poll::Ready(delivery) = self.poll(self.cell.waiter.waker()) else { break };
                *rest = self.parcels(delivery)?.into();
            }
        }
        Ok(())
    }

    pub fn decode(&self, source: TaskId, packet: &[u8]) -> Result<(Box<dyn AnyBundle>, Vec<Reject>), Stopped> {
        let start = Instant::now();
        let unpacked = (self.unpack)(packet);
        let time = start.elapsed();
        self.cell.vitals(|vitals| vitals.metrics.deserialize_time += time);
        let source = self.state.plan.name_of(source);
        unpacked.ok_or_else(|| self.state.fail(&self.cell, format!("a batch from {source} is malformed")))
    }

    fn deserialize(&self, turnstile: &Mutex<Turnstile>, waiter: &Waiter) -> Result<(), Stopped> {
        loop {
            let (ticket, delivery) = waiter.until(|waker| {
                let mut turnstile = turnstile.lock();
                let delivery = task::ready!(self.poll(waker));
                turnstile.issued += 1;
                Poll::Ready((turnstile.issued - 1, delivery))
            })?;
            let mut decoded = Vec::new();
            for (Parcel { source, content }, weight) in self.parcels(delivery)? {
                let Content::Packet(packet) = content else {
                    decoded.push((Parcel { source, content }, weight));
                    continue;
                };
                let (tuples, rejects) = self.decode(source, &packet)?;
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

    fn poll(&self, waker: &Waker) -> Poll<Delivery> {
        // An error means that the server has closed. It does so only when the worker ends, which wakes every waiter.
        while let Poll::Ready(Ok(delivery)) = self.queue.poll_recv(&mut task::Context::from_waker(waker)) {
            if self.succession.lock().admits(&delivery) {
                return Poll::Ready(delivery);
            }
        }
        Poll::Pending
    }

    fn parcels(&self, delivery: Delivery) -> Result<Vec<(Parcel, Weight)>, Stopped> {
        let source = delivery.source();
        if !self.state.plan.has(source) {
            return Err(self.state.fail(&self.cell, format!("its source {source} is no task of this topology")));
        }
        let parcel = |content: Content| {
            let weight = content.weight();
            (Parcel { source, content }, weight)
        };
        Ok(match delivery {
            Delivery::Batch(batch) => batch.into_iter().map(|it| parcel(Content::Packet(it.into_payload()))).collect(),
            Delivery::End(_) => vec![parcel(Content::End)],
            // A lost channel never counts as an end. Its worker has either gone, which the supervisor learns from its
            // own client, or has opened a new channel long ago, while the old session was still lingering here.
            _ => Vec::new(),
        })
    }
}
