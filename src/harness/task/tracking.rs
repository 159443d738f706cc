//! How a tuple joins the trees of those that it is anchored to, and what tasks tell the ackers.

use crate::TaskId;
use crate::harness::flow::lineage::{Branch, Lineage};
use crate::harness::model::codec::Codec;
use crate::harness::model::error::TaskResult;
use bytes::Buf;
use fastrand::Rng;

#[inline]
pub fn new_edge(rng: &mut Rng, opened: &mut u64) -> u64 {
    let edge = rng.u64(..);
    *opened ^= edge;
    edge
}

/// A tuple that a bolt has yet to ack or fail. See [`Collector::hold`](super::Collector::hold).
///
/// If it is dropped instead, the spout tuples that it descends from time out.
#[derive(Debug)]
#[must_use = "a held tuple times out unless it is acked"]
pub struct Anchor {
    pub(super) lineage: Lineage,
    /// The XOR of the edges to the tuples that are anchored to it.
    pub(super) children: u64,
}

impl Anchor {
    pub(super) fn new(lineage: Lineage) -> Self {
        Self { lineage, children: 0 }
    }
}

/// The lineage of a new child of `anchors`.
#[inline]
pub fn descend(anchors: &mut [Anchor], rng: &mut Rng) -> Lineage {
    match anchors {
        [] | [Anchor { lineage: Lineage::Untracked, .. }] => Lineage::Untracked,
        [Anchor { lineage: Lineage::Unfollowed, .. }] => Lineage::Unfollowed,
        [Anchor { lineage: Lineage::One(parent), children }] => {
            Lineage::One(Branch { root: parent.root, edge: new_edge(rng, children) })
        }
        _ => descend_from_all(anchors, rng),
    }
}

fn descend_from_all(anchors: &mut [Anchor], rng: &mut Rng) -> Lineage {
    if anchors.iter().any(|anchor| anchor.lineage == Lineage::Unfollowed) {
        return Lineage::Unfollowed;
    }
    let mut branches = Vec::new();
    for anchor in anchors {
        let edge = new_edge(rng, &mut anchor.children);
        branches.extend(anchor.lineage.branches().iter().map(|parent| Branch { root: parent.root, edge }));
    }
    Lineage::merged(branches)
}

/// One step in the life of a root's tree.
#[derive(Clone, Copy, Debug)]
pub struct Ack {
    pub root: u64,
    /// The XOR of the edges that the step opens and closes.
    pub edges: u64,
    pub kind: AckKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AckKind {
    Emitted { spout: TaskId },
    Acked,
    Failed,
}

/// An acker's tuple. Each ack is kept as it is encoded: its root, its edges, and its spout or its kind.
#[derive(Clone, Default)]
pub struct Acks(Vec<[u8; ACK_LEN]>);

// No task has these ids.
const ACKED: u32 = u32::MAX;
const FAILED: u32 = u32::MAX - 1;
const ACK_LEN: usize = 20;

impl Acks {
    #[inline]
    pub fn len(&self) -> usize {
        self.0.len()
    }

    #[inline]
    pub fn push(&mut self, ack: Ack) {
        let kind = match ack.kind {
            AckKind::Emitted { spout } => spout.0,
            AckKind::Acked => ACKED,
            AckKind::Failed => FAILED,
        };
        let mut entry = [0; ACK_LEN];
        entry[..8].copy_from_slice(&ack.root.to_le_bytes());
        entry[8..16].copy_from_slice(&ack.edges.to_le_bytes());
        entry[16..].copy_from_slice(&kind.to_le_bytes());
        self.0.push(entry);
    }

    pub fn iter(&self) -> impl Iterator<Item = Ack> {
        self.0.iter().map(|entry| {
            let mut entry = &entry[..];
            let (root, edges) = (entry.get_u64_le(), entry.get_u64_le());
            let kind = match entry.get_u32_le() {
                ACKED => AckKind::Acked,
                FAILED => AckKind::Failed,
                spout => AckKind::Emitted { spout: TaskId(spout) },
            };
            Ack { root, edges, kind }
        })
    }

    pub fn take_in_parts(&mut self, most: usize) -> Vec<Self> {
        let next = Vec::with_capacity(self.len().min(most));
        let all = std::mem::replace(&mut self.0, next);
        if all.len() <= most { vec![Self(all)] } else { all.chunks(most).map(|part| Self(part.into())).collect() }
    }
}

impl Codec for Acks {
    fn encode(&self, out: &mut Vec<u8>) -> TaskResult {
        out.extend_from_slice(self.0.as_flattened());
        Ok(())
    }

    fn decode(bytes: &[u8]) -> TaskResult<Self> {
        let (entries, []) = bytes.as_chunks() else { return Err("an ack is cut short".into()) };
        Ok(Self(entries.into()))
    }
}
