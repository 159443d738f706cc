//! What an urgent marker has passed.

use super::delivery::Payloads;
use crate::proto::data::Passed;
use std::{fmt, slice};

/// The messages and markers that an [`Urgent`](crate::Urgent) marker has overtaken on one side of a channel, in their
/// order.
///
/// They are still delivered afterwards. An engine stores them with its snapshot, and replays them when it restores that
/// snapshot. [`send_urgent`](crate::Channel::send_urgent) has an example.
///
/// This is a view that shares the messages' buffers and keeps them allocated. Keeping it does not slow the sender, so
/// the engine itself has to limit how many it keeps.
#[derive(Clone, Default)]
pub struct Overtaken {
    parts: Vec<Passed>,
}

fn messages_in(part: &Passed) -> usize {
    if let Passed::Data(data) = part { data.count() } else { 0 }
}

impl Overtaken {
    pub(super) fn new(parts: Vec<Passed>) -> Self {
        Self { parts }
    }

    /// How many messages it has. Markers are not counted.
    pub fn len(&self) -> usize {
        self.parts.iter().map(messages_in).sum()
    }

    /// Whether it has no message.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The payloads of the messages.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[u8]> + Clone {
        Iter { current: None, rest: self.parts.iter(), left: self.len() }
    }

    /// Iterates over the overtaken markers. Each item has the number of messages in front of the marker, and the
    /// marker's payload.
    pub fn markers(&self) -> impl Iterator<Item = (usize, &[u8])> {
        let mut in_front = 0;
        self.parts.iter().filter_map(move |part| {
            in_front += messages_in(part);
            if let Passed::Marker(payload) = part { Some((in_front, &payload[..])) } else { None }
        })
    }

    /// Keeps only the first `len` messages, and the markers in front of the next one.
    pub fn truncate(&mut self, len: usize) {
        let mut left = len;
        for (index, part) in self.parts.iter_mut().enumerate() {
            match part {
                Passed::Data(_) if left == 0 => return self.parts.truncate(index),
                Passed::Data(data) if left < data.count() => {
                    *data = data.first(left);
                    return self.parts.truncate(index + 1);
                }
                _ => left -= messages_in(part),
            }
        }
    }
}

impl fmt::Debug for Overtaken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Overtaken").field("messages", &self.len()).field("markers", &self.markers().count()).finish()
    }
}

#[derive(Clone)]
struct Iter<'a> {
    current: Option<Payloads<'a>>,
    rest: slice::Iter<'a, Passed>,
    left: usize,
}

impl<'a> Iterator for Iter<'a> {
    type Item = &'a [u8];

    fn next(&mut self) -> Option<&'a [u8]> {
        loop {
            if let Some(payload) = self.current.as_mut().and_then(Iterator::next) {
                self.left -= 1;
                return Some(payload);
            }
            if let Passed::Data(data) = self.rest.next()? {
                self.current = Some(Payloads::of(data));
            }
        }
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.left, Some(self.left))
    }
}

impl ExactSizeIterator for Iter<'_> {}
