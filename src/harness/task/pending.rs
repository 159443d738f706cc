//! A spout's tracked tuples until they are answered, and how many it may have.
//!
//! Each has a *serial number*, counted on from a random start. Its root is that number, scrambled.

use crate::harness::flow::lineage::Lineage;
use crate::harness::model::hash::{GOLDEN_RATIO, random_seed};
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

/// The inverse of [`GOLDEN_RATIO`], modulo 2⁶⁴.
const UNSCRAMBLE: u64 = 0xf1de_83e1_9937_733d;
/// The ring may have this many gaps, and four for each pending tuple.
const FREE_GAPS: usize = 4096;

#[inline]
pub fn serial_of(root: u64) -> u64 {
    root.wrapping_mul(UNSCRAMBLE)
}

/// The spout's own id for each pending tuple. Tuples are mostly answered in order, so a ring needs no hashing.
pub struct Pending {
    start: u64,
    /// The serial number of the ring's front.
    front: u64,
    ring: VecDeque<Option<u64>>,
    /// Old ones, which would have kept the ring growing.
    stragglers: BTreeMap<u64, u64>,
    len: usize,
    /// The next serial number at each of the last two rotations, the older first.
    marks: [u64; 2],
}

impl Pending {
    pub fn new() -> Self {
        // A restarted task must not repeat its roots. With the top bit clear, the count never wraps.
        let start = random_seed() >> 1;
        Self { start, front: start, ring: VecDeque::new(), stragglers: BTreeMap::new(), len: 0, marks: [start; 2] }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    fn next_serial(&self) -> u64 {
        self.front + self.ring.len() as u64
    }

    /// The root of the tuple that is inserted next.
    #[inline]
    pub fn next_root(&self) -> u64 {
        self.next_serial().wrapping_mul(GOLDEN_RATIO)
    }

    #[inline]
    pub fn insert(&mut self, id: u64) {
        self.ring.push_back(Some(id));
        self.len += 1;
        if self.ring.len() > 5 * self.len + FREE_GAPS {
            self.shorten_ring(self.front + self.ring.len() as u64 / 2);
        }
    }

    #[inline]
    pub fn remove(&mut self, root: u64) -> Option<u64> {
        let serial = serial_of(root);
        let id = match usize::try_from(serial.wrapping_sub(self.front)).ok().and_then(|at| self.ring.get_mut(at)) {
            Some(slot) => slot.take(),
            None => self.stragglers.remove(&serial),
        }?;
        self.len -= 1;
        while self.ring.front() == Some(&None) {
            self.ring.pop_front();
            self.front += 1;
        }
        Some(id)
    }

    /// To be called every half timeout. Returns the ids of the tuples that have seen it three times.
    pub fn rotate(&mut self) -> Vec<u64> {
        let [older, newer] = self.marks;
        self.marks = [newer, self.next_serial()];
        self.take_before(older)
    }

    /// The serial numbers before that of the oldest pending tuple.
    pub fn settled(&self) -> Range<u64> {
        self.start..self.stragglers.keys().next().copied().unwrap_or(self.front)
    }

    pub fn take_all(&mut self) -> Vec<u64> {
        self.take_before(self.next_serial())
    }

    fn take_before(&mut self, serial: u64) -> Vec<u64> {
        self.shorten_ring(serial);
        let kept = self.stragglers.split_off(&serial);
        let taken = std::mem::replace(&mut self.stragglers, kept);
        self.len -= taken.len();
        taken.into_values().collect()
    }

    #[cold]
    fn shorten_ring(&mut self, new_front: u64) {
        let old = self.ring.drain(..new_front.saturating_sub(self.front) as usize);
        self.stragglers.extend(old.zip(self.front..).filter_map(|(id, serial)| Some((serial, id?))));
        self.front = self.front.max(new_front);
    }
}

/// Keeps a backlog from turning into a storm of replays.
///
/// After timeouts a spout may have as many tuples pending as were answered in half a timeout, so each is answered in
/// about that time.
pub struct PendingLimit {
    most: usize,
    limit: usize,
    /// Since the last rotation.
    answered: usize,
}

impl PendingLimit {
    pub fn new(most: usize) -> Self {
        Self { most, limit: most, answered: 0 }
    }

    #[inline]
    pub fn get(&self) -> usize {
        self.limit.max(self.answered).min(self.most)
    }

    pub fn note_answers(&mut self, count: usize) {
        self.answered = self.answered.saturating_add(count);
    }

    pub fn rotate(&mut self, has_timeouts: bool) {
        self.limit = match std::mem::take(&mut self.answered) {
            // A backlog would have been answered in part. This may be a bolt that waits until it holds more.
            0 => self.limit.saturating_mul(2),
            answered if has_timeouts => answered,
            answered => answered.max(self.limit),
        }
        .min(self.most);
    }
}

/// What a bolt knows of the tuples that no spout waits for: a range of serial numbers for each spout, in order.
#[derive(Default)]
pub struct Settled(Vec<Range<u64>>);

impl Settled {
    pub fn new(mut ranges: Vec<Range<u64>>) -> Self {
        ranges.sort_unstable_by_key(|range| range.start);
        Self(ranges)
    }

    /// Whether the tuple is tracked, and no spout waits for it any more.
    #[inline]
    pub fn covers(&self, lineage: &Lineage) -> bool {
        let covers = |serial| {
            let begun = self.0.partition_point(|range| range.start <= serial);
            self.0[..begun].last().is_some_and(|range| serial < range.end)
        };
        !self.0.is_empty() && lineage.is_tracked() && lineage.branches().iter().all(|it| covers(serial_of(it.root)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::harness::flow::lineage::Branch;

    #[test]
    fn it_agrees_with_a_plain_map_and_a_straggler_does_not_grow_the_ring() {
        let (mut rng, mut pending) = (fastrand::Rng::with_seed(1), Pending::new());
        // Roots and ids, with the number of rotations that each has seen.
        let mut model = Vec::<(u64, u64, u32)>::new();
        let lineage = |root| Lineage::One(Branch { root, edge: 0 });
        for id in 0..100_000 {
            model.push((pending.next_root(), id, 0));
            pending.insert(id);
            if rng.u32(..1000) > 0 {
                let oldest = if rng.u32(..2000) == 0 { 0 } else { model.len() - 1 };
                let (root, id, _) = model.remove(rng.usize(oldest..model.len()));
                assert_eq!([pending.remove(root), pending.remove(root)], [Some(id), None]);
            }
            if id % 15_000 == 0 {
                model.iter_mut().for_each(|entry| entry.2 += 1);
                let (expected, ids) = (Vec::from_iter(model.extract_if(.., |it| it.2 == 3)), pending.rotate());
                assert_eq!(ids, Vec::from_iter(expected.iter().map(|entry| entry.1)));
                let settled = Settled::new(vec![u64::MAX - 1..u64::MAX, pending.settled(), 0..1]);
                assert!(expected.iter().all(|entry| settled.covers(&lineage(entry.0))));
                assert!(!model.iter().any(|entry| settled.covers(&lineage(entry.0))));
            }
            assert!(pending.len() == model.len() && pending.ring.len() < 2 * FREE_GAPS);
        }
        assert_eq!(pending.take_all(), Vec::from_iter(model.iter().map(|entry| entry.1)));
    }

    #[test]
    fn the_limit_follows_the_answers_after_timeouts_and_grows_when_there_are_none() {
        let mut limit = PendingLimit::new(1000);
        let mut after = |answers, has_timeouts| {
            limit.note_answers(answers);
            limit.rotate(has_timeouts);
            limit.get()
        };
        let steps = [(5, false), (0, true), (100, true), (40, false), (0, true), (300, false), (5000, true)];
        assert_eq!(steps.map(|(answers, timeouts)| after(answers, timeouts)), [1000, 1000, 100, 100, 200, 300, 1000]);
    }
}
