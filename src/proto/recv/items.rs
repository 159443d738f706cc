//! What one channel has queued for its consumer.

use crate::wire::messages::{self, Uniform};
use crate::wire::{Ending, Payment};
use bytes::Bytes;
use std::collections::VecDeque;

/// A shorter run joins the one before it, or a trickle would cost more in entries than it pays in credit.
pub(crate) const SHORTEST_SEPARATE_RUN: usize = 4 * 1024;
const LONGEST_JOINED_RUN: usize = 32 * 1024;

pub(crate) enum Item {
    Data(Data, Payment),
    Marker(Bytes),
    End(Ending),
}

#[derive(Clone)]
pub(crate) enum Data {
    /// Messages with their length prefixes, which have been checked.
    Run { bytes: Bytes, count: usize, uniform: Uniform },
    /// One payload.
    Message(Bytes),
}

impl Data {
    pub fn count(&self) -> usize {
        match self {
            Self::Run { count, .. } => *count,
            Self::Message(_) => 1,
        }
    }

    pub fn cost(&self) -> u64 {
        match self {
            Self::Run { bytes, .. } => bytes.len() as u64,
            Self::Message(payload) => messages::encoded_len(payload.len()) as u64,
        }
    }
}

#[derive(Default)]
pub(super) struct Items {
    closed: VecDeque<Item>,
    /// The last item, while short runs can join it.
    tail: Vec<u8>,
    tail_count: usize,
}

impl Items {
    pub fn is_empty(&self) -> bool {
        self.closed.is_empty() && self.tail_count == 0
    }

    pub fn push(&mut self, item: Item) {
        self.close_tail();
        self.closed.push_back(item);
    }

    pub fn join(&mut self, run: &[u8], count: usize) {
        if self.tail.len() + run.len() > LONGEST_JOINED_RUN {
            self.close_tail();
        }
        self.tail.extend_from_slice(run);
        self.tail_count += count;
    }

    pub fn pop(&mut self) -> Option<Item> {
        let item = self.closed.pop_front().or_else(|| self.take_tail());
        if self.closed.is_empty() {
            self.closed.shrink_to(16);
        }
        item
    }

    fn close_tail(&mut self) {
        let tail = self.take_tail();
        self.closed.extend(tail);
    }

    fn take_tail(&mut self) -> Option<Item> {
        let count = std::mem::take(&mut self.tail_count);
        let run = || Data::Run { bytes: std::mem::take(&mut self.tail).into(), count, uniform: Uniform::default() };
        (count > 0).then(run).map(|run| Item::Data(run, Payment::Credit))
    }
}
