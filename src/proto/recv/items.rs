//! What one channel has queued for its consumer.

use crate::id::{ChannelId, TaskId};
use crate::peer::Peer;
use crate::proto::data::{Data, Passed};
use crate::wire::{Ending, Payment};
use bytes::Bytes;
use std::collections::VecDeque;
use std::time::Instant;

/// A shorter run joins the one before it, or a trickle would cost more in entries than it pays in credit.
pub(crate) const SHORTEST_SEPARATE_RUN: usize = 4 * 1024;
const LONGEST_JOINED_RUN: usize = 32 * 1024;

/// Where a delivery came from.
#[derive(Clone, Debug)]
pub(crate) struct Origin {
    pub channel: ChannelId,
    pub source: TaskId,
    pub target: TaskId,
    pub peer: Peer,
}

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

/// Each item comes after the time at which it, or its first message, arrived.
#[derive(Default)]
pub(super) struct Items {
    closed: VecDeque<(Instant, Item)>,
    /// The last item, while short runs can join it.
    tail: Option<Tail>,
    /// Whether a view has been taken since the last run joined.
    was_viewed: bool,
}

struct Tail {
    arrived: Instant,
    bytes: Vec<u8>,
    count: usize,
}

impl From<Tail> for Item {
    fn from(tail: Tail) -> Self {
        Self::Data(Data::run(tail.bytes.into(), tail.count), Payment::Credit)
    }
}

impl Items {
    pub fn is_empty(&self) -> bool {
        self.closed.is_empty() && self.tail.is_none()
    }

    /// Whether it has a message, a marker or the end.
    pub fn has_more_than_progress(&self) -> bool {
        self.tail.is_some() || self.closed.iter().any(|(_, item)| !matches!(item, Item::Progress { .. }))
    }

    /// When the first of its messages arrived.
    pub fn oldest_message(&self) -> Option<Instant> {
        let closed = self.closed.iter().find(|(_, item)| matches!(item, Item::Data(..)));
        closed.map(|(arrived, _)| *arrived).or(self.tail.as_ref().map(|tail| tail.arrived))
    }

    pub fn push(&mut self, item: Item, now: Instant) {
        self.close_tail();
        self.closed.push_back((now, item));
    }

    /// Progress replaces an earlier one that has nothing behind it. It then costs nothing.
    pub fn push_progress(&mut self, time: u64, cost: u64, now: Instant) {
        match self.closed.back_mut() {
            Some((_, Item::Progress { time: last, .. })) if self.tail.is_none() => *last = time,
            _ => self.push(Item::Progress { time, cost }, now),
        }
    }

    pub fn join(&mut self, run: &[u8], count: usize, now: Instant) {
        if std::mem::take(&mut self.was_viewed) {
            self.reopen_tail();
        }
        if self.tail.as_ref().is_some_and(|tail| tail.bytes.len() + run.len() > LONGEST_JOINED_RUN) {
            self.close_tail();
        }
        let tail = self.tail.get_or_insert(Tail { arrived: now, bytes: Vec::new(), count: 0 });
        tail.bytes.extend_from_slice(run);
        tail.count += count;
    }

    pub fn pop(&mut self) -> Option<Item> {
        let Some((_, item)) = self.closed.pop_front() else { return self.tail.take().map(Item::from) };
        if self.closed.is_empty() {
            self.closed.shrink_to(16);
        }
        Some(item)
    }

    /// Cuts the first item up if it is a run of more than `len` bytes. The pieces are half as long, so that they need
    /// no second cut when `len` wavers.
    pub fn shorten_first(&mut self, len: usize) {
        if self.closed.is_empty() && self.tail.as_ref().is_some_and(|tail| tail.bytes.len() > len) {
            self.close_tail();
        }
        if let Some(&(arrived, Item::Data(ref run, payment))) = self.closed.front()
            && run.count() > 1
            && run.cost() > len as u64
        {
            let pieces = run.pieces(len / 2);
            self.closed.pop_front();
            pieces.into_iter().rev().for_each(|piece| self.closed.push_front((arrived, Item::Data(piece, payment))));
        }
    }

    /// Shares the first `count` messages and markers.
    pub fn view(&mut self, mut count: usize) -> Vec<Passed> {
        self.close_tail();
        self.was_viewed = true;
        let mut view = Vec::new();
        for (_, item) in &self.closed {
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

    /// Shares all that is left, if the channel has finished.
    pub fn view_to_end(&mut self) -> Option<Vec<Passed>> {
        matches!(self.closed.back(), Some((_, Item::End(Ending::Finished)))).then(|| self.view(usize::MAX))
    }

    /// A view closes the tail however short it is. Left so, each message could come to have an entry of its own.
    fn reopen_tail(&mut self) {
        if let Some(&(arrived, Item::Data(Data::Run { ref bytes, count, .. }, _))) = self.closed.back()
            && bytes.len() < SHORTEST_SEPARATE_RUN
        {
            self.tail = Some(Tail { arrived, bytes: bytes.to_vec(), count });
            self.closed.pop_back();
        }
    }

    fn close_tail(&mut self) {
        self.closed.extend(self.tail.take().map(|tail| (tail.arrived, tail.into())));
    }
}
