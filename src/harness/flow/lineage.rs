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
    One(Branch),
    Many(Box<[Branch]>),
}

/// In the encoding, this count is followed by the true one.
const LONG: u8 = u8::MAX;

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
            Self::Untracked => &[],
            Self::One(branch) => std::slice::from_ref(branch),
            Self::Many(branches) => branches,
        }
    }

    #[inline]
    pub fn is_tracked(&self) -> bool {
        !matches!(self, Self::Untracked)
    }

    #[inline(always)]
    pub fn encode(&self, out: &mut Vec<u8>) {
        match self {
            Self::Untracked => out.push(0),
            Self::One(branch) => {
                out.push(1);
                branch.encode(out);
            }
            Self::Many(branches) => encode_many(branches, out),
        }
    }

    /// Also returns the bytes that follow.
    #[inline(always)]
    pub fn decode(bytes: &[u8]) -> Option<(Self, &[u8])> {
        match bytes.split_first()? {
            (0, rest) => Some((Self::Untracked, rest)),
            (1, mut rest) => Some((Self::One(Branch::take_from(&mut rest)?), rest)),
            (&count, rest) => decode_many(count, rest).map(|(branches, rest)| (Self::Many(branches), rest)),
        }
    }
}

fn encode_many(branches: &[Branch], out: &mut Vec<u8>) {
    out.push(branches.len().min(LONG.into()) as u8);
    if branches.len() >= LONG.into() {
        out.put_u64_le(branches.len() as u64);
    }
    branches.iter().for_each(|branch| branch.encode(out));
}

fn decode_many(count: u8, mut bytes: &[u8]) -> Option<(Box<[Branch]>, &[u8])> {
    let count = if count == LONG { bytes.try_get_u64_le().ok()? } else { count.into() };
    Some(((0..count).map(|_| Branch::take_from(&mut bytes)).collect::<Option<_>>()?, bytes))
}
