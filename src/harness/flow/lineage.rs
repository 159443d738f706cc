//! A tuple's place in the trees that the ackers follow.

use bytes::{Buf, BufMut};

/// Both are random. The edge is XORed into the root's sum once when the tuple is emitted, and once when it is acked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Branch {
    pub root: u64,
    pub edge: u64,
}

impl Branch {
    #[inline(always)]
    fn encode(self, out: &mut Vec<u8>) {
        out.extend_from_slice([self.root, self.edge].map(u64::to_le_bytes).as_flattened());
    }

    #[inline(always)]
    fn take_from(bytes: &mut &[u8]) -> Option<Self> {
        let (root, rest) = bytes.split_first_chunk()?;
        let (edge, rest) = rest.split_first_chunk()?;
        *bytes = rest;
        Some(Self { root: u64::from_le_bytes(*root), edge: u64::from_le_bytes(*edge) })
    }
}

/// One branch for each spout tuple that a tuple descends from.
#[derive(Debug, Default, PartialEq, Eq)]
pub enum Lineage {
    #[default]
    Untracked,
    /// It descends from a tracked tuple, which was acked at once since there are no ackers.
    Unfollowed,
    One(Branch),
    Many(Box<[Branch]>),
}

impl Lineage {
    /// Branches of one root become one: acking a tuple adds its children to each branch, and twice would cancel out.
    pub fn merged(mut branches: Vec<Branch>) -> Self {
        branches.sort_unstable_by_key(|branch| branch.root);
        branches.dedup_by(|later, kept| {
            let is_same = later.root == kept.root;
            kept.edge ^= if is_same { later.edge } else { 0 };
            is_same
        });
        match *branches {
            [] => Self::Untracked,
            [branch] => Self::One(branch),
            _ => Self::Many(branches.into()),
        }
    }

    #[inline]
    pub fn branches(&self) -> &[Branch] {
        match self {
            Self::Untracked | Self::Unfollowed => &[],
            Self::One(branch) => std::slice::from_ref(branch),
            Self::Many(branches) => branches,
        }
    }

    /// Whether an acker follows it.
    #[inline]
    pub fn is_tracked(&self) -> bool {
        matches!(self, Self::One(_) | Self::Many(_))
    }

    #[inline(always)]
    pub fn encode(&self, out: &mut Vec<u8>) {
        match self {
            Self::Untracked => out.push(0),
            Self::One(branch) => {
                out.push(1);
                branch.encode(out);
            }
            Self::Unfollowed => out.push(2),
            Self::Many(branches) => encode_many(branches, out),
        }
    }

    /// Also returns the bytes that follow.
    #[inline(always)]
    pub fn decode(bytes: &[u8]) -> Option<(Self, &[u8])> {
        match bytes.split_first()? {
            (0, rest) => Some((Self::Untracked, rest)),
            (1, mut rest) => Some((Self::One(Branch::take_from(&mut rest)?), rest)),
            (2, rest) => Some((Self::Unfollowed, rest)),
            (_, rest) => decode_many(rest).map(|(branches, rest)| (Self::Many(branches), rest)),
        }
    }
}

fn encode_many(branches: &[Branch], out: &mut Vec<u8>) {
    out.push(3);
    out.put_u64_le(branches.len() as u64);
    branches.iter().for_each(|branch| branch.encode(out));
}

fn decode_many(mut bytes: &[u8]) -> Option<(Box<[Branch]>, &[u8])> {
    let count = bytes.try_get_u64_le().ok()?;
    Some(((0..count).map(|_| Branch::take_from(&mut bytes)).collect::<Option<_>>()?, bytes))
}
