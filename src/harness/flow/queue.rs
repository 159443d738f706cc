//! The bounded queue between two threads of a worker.

use super::stop::Wakers;
use crate::TaskId;
use crate::harness::model::config::TopologyConfig;
use parking_lot::Mutex;
use std::collections::{BTreeMap, VecDeque};
use std::task::{Poll, Waker};

/// A queue of batches with a high and a low mark.
///
/// A push is never refused. It tells the producer that the queue is high, and the producer then waits for room before
/// it makes more. So one that waits holds nothing back, and the queue overshoots by a round of batches per producer.
///
/// At the low mark the room up to the high one is shared out: each producer that waits has a part kept for it, and one
/// part is left for everyone else. Otherwise whoever runs first would take all, and that is always the consumer's own
/// thread when it also fills the queue.
pub struct Queue<T> {
    state: Mutex<State<T>>,
    /// As fractions of the capacity.
    marks: [f64; 2],
}

struct State<T> {
    capacity: usize,
    low: usize,
    high: usize,
    items: VecDeque<(T, Weight)>,
    /// Includes what the consumer has taken and not released.
    level: usize,
    is_high: bool,
    claims: BTreeMap<Producer, Claim>,
    /// The sum of the claims' room.
    reserved: usize,
    consumer: Wakers,
}

/// Who fills a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Producer {
    /// A task of this worker.
    Task(TaskId),
    /// The consumer's receiver, for all tasks of other workers. The transport is fair among those.
    Receiver,
}

/// A producer that waits, or did when the queue last came down to its low mark.
#[derive(Default)]
struct Claim {
    /// What it may still push, even while the queue is high.
    room: usize,
    /// Until it has seen that there is room.
    waker: Option<Waker>,
}

/// How many tuples an item counts as.
#[derive(Clone, Copy, Debug, Default)]
pub struct Weight(pub usize);

impl<T> State<T> {
    fn new(capacity: usize, marks: [f64; 2]) -> Self {
        let ([low, high], (items, claims, consumer)) = (levels(capacity, marks), Default::default());
        Self { capacity, low, high, items, level: 0, is_high: false, claims, reserved: 0, consumer }
    }
}

fn levels(capacity: usize, marks: [f64; 2]) -> [usize; 2] {
    marks.map(|fraction| (capacity as f64 * fraction) as usize)
}

impl<T> Queue<T> {
    pub fn new(capacity: usize, config: &TopologyConfig) -> Self {
        let marks = [config.low_mark, config.high_mark];
        Self { state: Mutex::new(State::new(capacity, marks)), marks }
    }

    /// What is queued stays.
    pub fn resize(&self, capacity: usize) {
        let mut state = self.state.lock();
        (state.capacity, [state.low, state.high]) = (capacity, levels(capacity, self.marks));
        state.is_high |= state.level > state.high;
        drop(state);
        self.release(Weight(0));
    }

    /// Says whether the producer has to wait for room.
    pub fn push(&self, producer: Producer, item: T, weight: Weight) -> bool {
        let mut state = self.state.lock();
        state.items.push_back((item, weight));
        state.level += weight.0;
        let (used, left) = state.claims.get_mut(&producer).map_or((0, 0), |claim| {
            let used = claim.room.min(weight.0);
            claim.room -= used;
            (used, claim.room)
        });
        state.reserved -= used;
        state.is_high |= state.level > state.low && state.level + state.reserved > state.high;
        let (is_crowded, mut consumer) = (state.is_high && left == 0, std::mem::take(&mut state.consumer));
        drop(state);
        consumer.wake_all();
        is_crowded
    }

    pub fn poll_room(&self, producer: Producer, waker: &Waker) -> Poll<()> {
        let mut state = self.state.lock();
        let is_high = state.is_high;
        let claim = state.claims.entry(producer).or_default();
        let has_to_wait = is_high && claim.room == 0;
        claim.waker = has_to_wait.then(|| waker.clone());
        if has_to_wait { Poll::Pending } else { Poll::Ready(()) }
    }

    /// The item counts towards the level until its weight is released.
    pub fn poll_pop(&self, waker: &Waker) -> Poll<(T, Weight)> {
        let mut state = self.state.lock();
        state.items.pop_front().map_or_else(|| state.consumer.enlist(waker), Poll::Ready)
    }

    pub fn release(&self, weight: Weight) {
        let mut state = self.state.lock();
        state.level -= weight.0;
        if state.is_high && state.level <= state.low {
            state.is_high = false;
            state.claims.retain(|_, claim| claim.waker.is_some());
            let share = ((state.high - state.low) / (state.claims.len() + 1)).max(1);
            state.claims.values_mut().for_each(|claim| claim.room = share);
            state.reserved = share * state.claims.len();
            let producers: Vec<_> = state.claims.values().filter_map(|claim| claim.waker.clone()).collect();
            drop(state);
            producers.into_iter().for_each(Waker::wake);
        }
    }

    /// Makes it as good as new.
    pub fn reset(&self, capacity: usize) {
        *self.state.lock() = State::new(capacity, self.marks);
    }

    /// Takes out what will never be consumed.
    pub fn abandon(&self) -> VecDeque<(T, Weight)> {
        std::mem::take(&mut self.state.lock().items)
    }

    /// Whether it has passed the high mark, with the room that is kept, and is not yet back at the low one.
    pub fn is_high(&self) -> bool {
        self.state.lock().is_high
    }

    pub fn fill(&self) -> f64 {
        let state = self.state.lock();
        state.level as f64 / state.capacity as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LOCAL: Producer = Producer::Task(TaskId(0));

    /// Pushes single tuples until it is told to wait, and counts them.
    fn fill(queue: &Queue<()>, producer: Producer) -> usize {
        (1..1000).find(|_| queue.push(producer, (), Weight(1))).unwrap()
    }

    #[test]
    fn each_waiting_producer_gets_its_share_even_if_the_receiver_always_runs_first() {
        let queue = Queue::new(100, &TopologyConfig::new().watermarks(0.25, 0.75));
        let locals = [0, 1, 2, 3].map(|task| Producer::Task(TaskId(task)));
        assert_eq!(fill(&queue, Producer::Receiver), 76);
        for _ in 0..3 {
            assert!(locals.iter().all(|&local| queue.poll_room(local, Waker::noop()).is_pending()));
            queue.release(Weight(51));
            let remote = fill(&queue, Producer::Receiver);
            assert!(queue.is_high());
            for local in locals {
                assert!(queue.poll_room(local, Waker::noop()).is_ready());
                assert_eq!(fill(&queue, local), 10);
            }
            assert_eq!(remote, 11);
        }
    }

    #[test]
    fn room_that_a_producer_leaves_unused_is_kept_for_one_cycle_only() {
        let queue = Queue::new(100, &TopologyConfig::new().watermarks(0.25, 0.75));
        fill(&queue, Producer::Receiver);
        assert!(queue.poll_room(LOCAL, Waker::noop()).is_pending());
        queue.release(Weight(51));
        assert!(queue.poll_room(LOCAL, Waker::noop()).is_ready());
        assert_eq!(fill(&queue, Producer::Receiver), 26);
        queue.release(Weight(26));
        assert_eq!(fill(&queue, Producer::Receiver), 51);
    }

    #[test]
    fn producers_wait_from_above_the_high_mark_until_the_low_one() {
        let queue = Queue::new(100, &TopologyConfig::new().watermarks(0.25, 0.75));
        assert!(!queue.push(LOCAL, (), Weight(75)));
        assert!(queue.push(LOCAL, (), Weight(1)));
        queue.release(Weight(50));
        assert!(queue.poll_room(LOCAL, Waker::noop()).is_pending());
        queue.release(Weight(1));
        assert!(queue.poll_room(LOCAL, Waker::noop()).is_ready());
    }
}
