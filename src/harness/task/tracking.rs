//! What tasks tell the ackers, and what the ackers make of it.

use crate::TaskId;
use crate::harness::model::codec::Codec;
use crate::harness::model::error::TaskResult;
use bytes::Buf;
use std::collections::hash_map::{Entry, HashMap};
use std::hash::{BuildHasherDefault, Hasher};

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

/// The trees that one acker follows. Steps come from different tasks, so they may arrive in any order.
#[derive(Default)]
pub struct Trees(HashMap<u64, Tree, BuildHasherDefault<RootHasher>>);

#[derive(Default)]
struct Tree {
    edges: u64,
    spout: Option<TaskId>,
    has_failed: bool,
    /// The calls of `expire` since its last step.
    age: u8,
}

impl Tree {
    #[inline]
    fn apply(&mut self, ack: Ack) -> Option<(TaskId, bool)> {
        (self.edges, self.age) = (self.edges ^ ack.edges, 0);
        match ack.kind {
            AckKind::Emitted { spout } => self.spout = Some(spout),
            AckKind::Acked => {}
            AckKind::Failed => self.has_failed = true,
        }
        self.spout.filter(|_| self.has_failed || self.edges == 0).map(|spout| (spout, self.has_failed))
    }
}

impl Trees {
    /// Once the tree is decided, returns its spout and whether it has failed.
    #[inline]
    pub fn apply(&mut self, ack: Ack) -> Option<(TaskId, bool)> {
        match self.0.entry(ack.root) {
            Entry::Occupied(mut tree) => tree.get_mut().apply(ack).inspect(|_| _ = tree.remove()),
            Entry::Vacant(slot) => {
                let mut tree = Tree::default();
                tree.apply(ack).or_else(|| {
                    slot.insert(tree);
                    None
                })
            }
        }
    }

    /// To be called every half timeout. It forgets old trees without a word: their spouts keep the time themselves,
    /// since an acker can be lost.
    pub fn expire(&mut self) {
        self.0.retain(|_, tree| {
            tree.age += 1;
            tree.age < 3
        });
        self.0.shrink_to(2 * self.0.len());
    }
}

/// Roots are spread evenly already, but those of one acker have their top bits in common.
#[derive(Default)]
struct RootHasher(u64);

impl Hasher for RootHasher {
    fn write(&mut self, _: &[u8]) {
        unreachable!("a root is a `u64`");
    }

    #[inline]
    fn write_u64(&mut self, root: u64) {
        self.0 = root ^ root << 32;
    }

    #[inline]
    fn finish(&self) -> u64 {
        self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SPOUT: TaskId = TaskId(9);
    const EMITTED: (u64, AckKind) = (0b001, AckKind::Emitted { spout: SPOUT });

    fn verdicts(steps: &[(u64, AckKind)]) -> Vec<Option<(TaskId, bool)>> {
        let mut trees = Trees::default();
        steps.iter().map(|&(edges, kind)| trees.apply(Ack { root: 7, edges, kind })).collect()
    }

    #[test]
    fn a_tree_is_acked_at_its_last_step_in_any_order() {
        let mut steps = [EMITTED, (0b111, AckKind::Acked), (0b010, AckKind::Acked), (0b100, AckKind::Acked)];
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            rng.shuffle(&mut steps);
            assert_eq!(verdicts(&steps), [None, None, None, Some((SPOUT, false))]);
        }
    }

    #[test]
    fn a_failure_that_overtakes_the_spouts_own_step_is_not_forgotten() {
        assert_eq!(verdicts(&[(0b001, AckKind::Failed), EMITTED]), [None, Some((SPOUT, true))]);
    }

    #[test]
    fn an_undecided_tree_is_forgotten_at_the_third_rotation() {
        let mut trees = Trees::default();
        trees.apply(Ack { root: 7, edges: 1, kind: AckKind::Acked });
        let sizes = [(); 3].map(|()| {
            trees.expire();
            trees.0.len()
        });
        assert_eq!(sizes, [1, 1, 0]);
    }
}
