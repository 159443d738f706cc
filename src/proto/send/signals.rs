//! A channel's urgent markers and progress.
//!
//! They have no position among its messages, so they are numbered by themselves, for a flush to wait on.

use super::credit::SendCredit;
use super::sink::Sink;
use crate::wire::{ChannelNumber, MARKER_WINDOW, Record, marker_cost};
use bytes::Bytes;
use std::collections::VecDeque;

/// A count of a channel's signals.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Serial(u64);

impl Serial {
    pub const ALL: Self = Self(u64::MAX);
}

/// Each unsent signal is listed with the count of those before it.
#[derive(Default)]
pub(super) struct Signals {
    urgent: VecDeque<(Serial, Bytes)>,
    urgent_cost: u64,
    progress: VecDeque<(Serial, u64)>,
    accepted: Serial,
    pub confirmed: Serial,
    /// Someone waits for this many, so their acknowledgement should not be delayed.
    pub awaited: Serial,
}

impl Signals {
    pub fn accepted(&self) -> Serial {
        self.accepted
    }

    /// How many come before the first that is unsent.
    pub fn sent(&self) -> Serial {
        let firsts = [self.urgent.front().map(|(before, _)| *before), self.progress.front().map(|(before, _)| *before)];
        firsts.into_iter().flatten().fold(self.accepted, Serial::min)
    }

    pub fn wants_ack(&self) -> bool {
        self.confirmed < self.awaited.min(self.sent())
    }

    fn accept(&mut self) -> Serial {
        let before = self.accepted;
        self.accepted.0 += 1;
        before
    }

    pub fn has_urgent(&self) -> bool {
        !self.urgent.is_empty()
    }

    /// Queues a copy if there is room, and says whether there was.
    pub fn push_urgent(&mut self, payload: &[u8], credit: &SendCredit) -> bool {
        // Without credit it would hold up data that has taken the budget on the promise to leave.
        let fits = self.urgent_cost + marker_cost(payload) <= credit.room_for_urgent().min(MARKER_WINDOW);
        if fits {
            let before = self.accept();
            self.urgent_cost += marker_cost(payload);
            self.urgent.push_back((before, Bytes::copy_from_slice(payload)));
        }
        fits
    }

    /// Writes the urgent markers that have credit. That is at most a window's worth, which fits in any frame.
    pub fn write_urgent(&mut self, channel: ChannelNumber, sink: &mut impl Sink, credit: &mut SendCredit) {
        while let Some((_, payload)) =
            self.urgent.front().filter(|(_, payload)| credit.spend_on_urgent(marker_cost(payload)))
        {
            sink.record(&Record::Urgent { channel, payload });
            self.urgent_cost -= marker_cost(payload);
            self.urgent.pop_front();
        }
    }

    pub fn unsent_progress(&self) -> usize {
        self.progress.len()
    }

    pub fn push_progress(&mut self, time: u64) {
        let before = self.accept();
        self.progress.push_back((before, time));
    }

    /// Changes the last progress, which is unsent.
    pub fn replace_progress(&mut self, time: u64) {
        self.progress.back_mut().into_iter().for_each(|(_, last)| *last = time);
    }

    pub fn pop_progress(&mut self) -> Option<u64> {
        let first = self.progress.pop_front();
        if self.progress.is_empty() {
            self.progress.shrink_to(4);
        }
        first.map(|(_, time)| time)
    }

    /// Drops what is unsent.
    pub fn discard(&mut self) {
        *self = Self { accepted: self.accepted, confirmed: self.confirmed, ..Self::default() };
    }
}
