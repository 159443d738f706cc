//! What one channel has queued for its consumer.

use crate::proto::data::{Data, Passed};
use crate::wire::{Ending, Payment};
use bytes::Bytes;
use std::collections::VecDeque;

/// A shorter run joins the one before it, or a trickle would cost more in entries than it pays in credit.
pub(crate) const SHORTEST_SEPARATE_RUN: usize = 4 * 1024;
const LONGEST_JOINED_RUN: usize = 32 * 1024;

/// What comes in the channel's order.
pub(crate) enum Item {
    Data(Data, Payment),
    Marker(Bytes),
    /// `cost` is the data credit that it took.
    Progress {
        time: u64,
        cost: u64,
    },
    End(Ending),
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

    /// Whether it has a message, a marker or the end.
    pub fn has_more_than_progress(&self) -> bool {
        self.tail_count > 0 || self.closed.iter().any(|item| !matches!(item, Item::Progress { .. }))
    }

    pub fn push(&mut self, item: Item) {
        self.close_tail();
        self.closed.push_back(item);
    }

    /// Progress replaces an earlier one that has nothing behind it. It then costs nothing.
    pub fn push_progress(&mut self, time: u64, cost: u64) {
        match self.closed.back_mut() {
            Some(Item::Progress { time: last, .. }) if self.tail_count == 0 => *last = time,
            _ => self.push(Item::Progress { time, cost }),
        }
    }

    pub fn join(&mut self, run: &[u8], count: usize) {
        if self.tail.len() + run.len() > LONGEST_JOINED_RUN {
            self.close_tail();
        } else if self.tail_count == 0 {
            self.reopen_tail();
        }
        self.tail.extend_from_slice(run);
        self.tail_count += count;
    }

    pub fn pop(&mut self) -> Option<Item> {
        if self.closed.is_empty() {
            return self.take_tail();
        }
        let item = self.closed.pop_front();
        if self.closed.is_empty() {
            self.closed.shrink_to(16);
        }
        item
    }

    /// Shares the first `count` messages and markers.
    pub fn view(&mut self, mut count: usize) -> Vec<Passed> {
        self.close_tail();
        let mut view = Vec::new();
        for item in &self.closed {
            match item {
                _ if count == 0 => break,
                Item::Data(data, _) => {
                    view.push(Passed::Data(data.first(count)));
                    count = count.saturating_sub(data.count());
                }
                Item::Marker(payload) => {
                    view.push(Passed::Marker(payload.clone()));
                    count -= 1;
                }
                Item::Progress { .. } | Item::End(_) => {}
            }
        }
        view
    }

    /// A view closes the tail however short it is. Left so, each message could come to have an entry of its own.
    fn reopen_tail(&mut self) {
        if let Some(Item::Data(Data::Run { bytes, count, .. }, _)) = self.closed.back()
            && bytes.len() < SHORTEST_SEPARATE_RUN
        {
            (self.tail, self.tail_count) = (bytes.to_vec(), *count);
            self.closed.pop_back();
        }
    }

    fn close_tail(&mut self) {
        let tail = self.take_tail();
        self.closed.extend(tail);
    }

    fn take_tail(&mut self) -> Option<Item> {
        let count = std::mem::take(&mut self.tail_count);
        (count > 0).then(|| Item::Data(Data::run(std::mem::take(&mut self.tail).into(), count), Payment::Credit))
    }
}
