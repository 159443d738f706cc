//! How a new tuple joins the trees of the tuples that it is anchored to.

use crate::harness::flow::lineage::{Branch, Lineage};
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
