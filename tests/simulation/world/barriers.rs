//! The barriers that flows have sent, and the check that a complete checkpoint has each message exactly once.

use super::flow::{Count, Flow, Item};
use super::ledger::Ledger;
use super::signals::time_of;
use std::collections::BTreeMap;
use taskwire::checkpoint::{Barrier, Checkpoint};
use taskwire::{Overtaken, TaskId};

pub struct SentBarrier {
    /// How many items the flow had accepted before it.
    position: usize,
    is_marker: bool,
    /// What the sender stores, once it has sent the barrier as an urgent marker.
    unsent: Option<Overtaken>,
}

/// A checkpoint that an aligner has called complete.
pub struct Complete {
    pub checkpoint: Checkpoint,
    pub is_aligned: bool,
    /// How many of each input's items the task had taken at its snapshot.
    pub taken: BTreeMap<TaskId, usize>,
}

impl Flow {
    /// Call it before the marker is counted as sent.
    pub fn accept_barrier_marker(&mut self, barrier: Barrier) {
        self.barriers.insert(barrier, SentBarrier { position: self.sent.len(), is_marker: true, unsent: None });
    }

    /// It is an upgrade if the barrier has gone as a marker before.
    pub fn accept_urgent_barrier(&mut self, barrier: Barrier, unsent: Overtaken) {
        self.check_unsent(&unsent);
        let fresh = SentBarrier { position: self.sent.len(), is_marker: false, unsent: None };
        let sent = self.barriers.entry(barrier).or_insert(fresh);
        sent.unsent = Some(if sent.is_marker { barrier.cut(unsent) } else { unsent });
    }

    /// Whether it has not sent this barrier, nor a later one.
    pub fn may_send(&self, barrier: Barrier) -> bool {
        self.barriers.range(barrier..).next().is_none()
    }

    pub fn may_upgrade(&self, barrier: Barrier) -> bool {
        self.barriers.get(&barrier).is_some_and(|sent| sent.unsent.is_none())
    }

    /// What has been delivered, and all that an aligner may have taken besides without yielding it.
    pub fn delivered_at_most(&self) -> Count {
        let next = self.sent[self.delivered.items..].iter();
        let items = self.delivered.items + next.take_while(|item| matches!(item, Item::Barrier(_))).count();
        let progress = if self.is_input { self.progress.len() } else { self.delivered.progress };
        Count { items, progress, ..self.delivered }
    }

    /// Whether an aligner may be holding it.
    pub fn is_at_a_barrier(&self) -> bool {
        matches!(self.sent[..self.delivered_at_most().items].last(), Some(Item::Barrier(_)))
    }

    /// Counts the barriers in front of `position` as taken by the aligner.
    pub(super) fn skip_barriers(&mut self, position: usize) {
        self.delivered.items = position.clamp(self.delivered.items, self.delivered_at_most().items);
    }

    /// Whether progress up to `time` lies behind no more than what has been delivered.
    pub fn has_promised(&self, time: u64) -> bool {
        let delivered = self.delivered_at_most().items;
        self.progress.iter().enumerate().any(|(index, sent)| sent.items <= delivered && time_of(index) >= time)
    }
}

impl Complete {
    /// What lies between an input's part of the snapshot and its barrier has to be stored, and nothing else.
    pub fn check(&self, ledger: &Ledger) {
        let barrier = self.checkpoint.barrier();
        for (&source, &taken) in &self.taken {
            let flow = &ledger[source];
            let sent = flow.barriers.get(&barrier);
            assert!(sent.is_some() || flow.outcome == Some(Ok(())), "{barrier:?} is complete without {flow:?}");
            let end = sent.map_or(flow.sent.len(), |sent| sent.position);
            let messages = |range: std::ops::Range<usize>| {
                let positions = range.filter(|&position| matches!(flow.sent[position], Item::Message(_)));
                positions.map(|position| flow.payload(position, flow.sent[position]))
            };
            assert_eq!(messages(end..taken).count(), 0, "the snapshot of {barrier:?} has later messages of {flow:?}");

            let in_flight = self.checkpoint.in_flight().filter(|part| part.input().source() == source);
            let unsent = sent.and_then(|sent| sent.unsent.as_ref());
            let stored: Vec<_> =
                in_flight.flat_map(|part| part.iter()).chain(unsent.into_iter().flat_map(Overtaken::iter)).collect();
            assert!(
                messages(taken..end).eq(stored.iter().copied()),
                "{barrier:?} stores {} messages for items {taken}..{end} of {flow:?}",
                stored.len()
            );
            assert!(!self.is_aligned || stored.is_empty(), "the aligned {barrier:?} stores messages of {flow:?}");
        }
    }

    /// Its kind, and who stores messages for it.
    pub fn outcomes(&self, ledger: &Ledger) -> impl Iterator<Item = String> + use<> {
        let sent = self.taken.keys().filter_map(|&source| ledger[source].barriers.get(&self.checkpoint.barrier()));
        let urgent: Vec<_> = sent.filter_map(|sent| Some((sent.is_marker, sent.unsent.as_ref()?))).collect();
        let kind = match urgent[..] {
            _ if self.is_aligned => "aligned",
            [] => "unaligned by the receiver",
            _ if urgent.iter().any(|(is_upgrade, _)| *is_upgrade) => "upgraded by a sender",
            _ => "unaligned",
        };
        let by_receiver = self.checkpoint.in_flight().count() > 0;
        let by_sender = urgent.iter().any(|(_, unsent)| !unsent.is_empty());
        [(true, ""), (by_receiver, ", with messages at the receiver"), (by_sender, ", with messages at a sender")]
            .into_iter()
            .filter(|(applies, _)| *applies)
            .map(move |(_, detail)| format!("checkpoints complete: {kind}{detail}"))
    }
}
