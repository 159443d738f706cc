//! A message that has buffers of its own, and the fragments in which it leaves.

use crate::wire::Piece;
use bytes::Bytes;
use std::sync::Arc;

/// Its buffers may be a caller's, whose destructors are the caller's code. So the last reference to one must not go
/// under the client's lock.
#[derive(Clone)]
pub(crate) enum Message {
    Whole(Piece),
    Parts { parts: Arc<[Bytes]>, len: usize },
}

impl From<Bytes> for Message {
    fn from(bytes: Bytes) -> Self {
        Self::Whole(bytes.into())
    }
}

impl Message {
    pub fn len(&self) -> usize {
        match self {
            Self::Whole(piece) => piece.bytes.len(),
            Self::Parts { len, .. } => *len,
        }
    }

    /// It is a copy if the message has several parts.
    pub fn joined(&self) -> Bytes {
        match self {
            Self::Whole(piece) => piece.bytes.clone(),
            Self::Parts { parts, .. } => parts.concat().into(),
        }
    }

    pub fn whole(&self) -> Fragment<'_> {
        self.next_fragment(&mut Cursor::default(), usize::MAX)
    }

    /// Up to `most` bytes from `cursor` on, which moves past them.
    pub(super) fn next_fragment(&self, cursor: &mut Cursor, most: usize) -> Fragment<'_> {
        let len = most.min(self.len() - cursor.sent);
        let (parts, crc) = match self {
            Self::Whole(piece) => (std::slice::from_ref(&piece.bytes), piece.crc.filter(|_| len == self.len())),
            Self::Parts { parts, .. } => (&parts[..], None),
        };
        let fragment = Fragment { parts: &parts[cursor.part..], skip: cursor.within, len, crc };
        (cursor.sent, cursor.within) = (cursor.sent + len, cursor.within + len);
        while let Some(part) = parts.get(cursor.part).filter(|part| part.len() <= cursor.within) {
            (cursor.part, cursor.within) = (cursor.part + 1, cursor.within - part.len());
        }
        fragment
    }
}

/// How much of a message has left.
#[derive(Default)]
pub(super) struct Cursor {
    pub sent: usize,
    part: usize,
    within: usize,
}

/// Consecutive bytes of a message.
pub(crate) struct Fragment<'a> {
    parts: &'a [Bytes],
    skip: usize,
    len: usize,
    crc: Option<u32>,
}

impl Fragment<'_> {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn pieces(&self) -> impl Iterator<Item = Piece> {
        let (mut skip, mut left) = (self.skip, self.len);
        self.parts.iter().map_while(move |part| {
            let (start, is_done) = (std::mem::take(&mut skip), left == 0);
            let len = left.min(part.len() - start);
            left -= len;
            (!is_done).then(|| Piece { bytes: part.slice(start..start + len), crc: self.crc })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fragments_of_any_size_add_up_to_the_parts() {
        let parts: Arc<[Bytes]> = ["", "abc", "", "", "d", "efghijk", ""].map(Bytes::from).into();
        let message = Message::Parts { parts, len: 11 };
        for size in 1..=12 {
            let (mut cursor, mut fragments) = (Cursor::default(), Vec::new());
            while cursor.sent < message.len() {
                let fragment = message.next_fragment(&mut cursor, size);
                fragments.push(fragment.pieces().flat_map(|piece| piece.bytes).collect::<Vec<u8>>());
            }
            assert_eq!(fragments, b"abcdefghijk".chunks(size).collect::<Vec<_>>());
        }
    }
}
