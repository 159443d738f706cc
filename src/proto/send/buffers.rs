//! The memory that a client's channels hold, and whether one may take more.

use super::outcome::Position;
use crate::config::{Cap, ClientConfig, LinkConfig};
use crate::wire::{ChannelNumber, MARKER_WINDOW, messages};
use std::collections::{BTreeSet, VecDeque};

/// An idle channel may keep a chunk of this size.
pub(super) const SMALLEST_CHUNK: usize = 1024;

/// An open chunk has no loan of its own, so it has to fit the guaranteed buffer. Whatever fits in it is also within
/// every server's limit, so an append need not check.
pub(super) fn largest_chunk(guaranteed_buffer: usize) -> usize {
    1 << guaranteed_buffer.min(LinkConfig::SMALLEST_MESSAGE_LIMIT).ilog2()
}

/// A longer message gets a buffer of its own, so that little of a chunk is wasted.
pub(crate) fn longest_in_chunk(guaranteed_buffer: usize) -> usize {
    largest_chunk(guaranteed_buffer) / 4 - messages::MAX_PREFIX_LEN
}

/// What all the channels of a client borrow above their guaranteed buffers.
pub(super) struct Budget {
    guaranteed: u64,
    max_buffer: Cap,
    total: u64,
    lent: u64,
    /// Channels that found no room, each after the value of `lent` at which it would have.
    waiting: BTreeSet<(u64, ChannelNumber)>,
}

impl Budget {
    pub fn new(config: &ClientConfig) -> Self {
        Self {
            guaranteed: config.guaranteed_buffer as u64,
            max_buffer: config.max_buffer,
            // The cap leaves room to add any message's size.
            total: (config.budget as u64).min(u64::MAX / 4),
            lent: 0,
            waiting: BTreeSet::new(),
        }
    }

    pub fn guaranteed(&self) -> u64 {
        self.guaranteed
    }

    pub fn lent(&self) -> u64 {
        self.lent
    }

    pub fn total(&self) -> u64 {
        self.total
    }

    /// A channel that would now find room.
    pub fn next_served(&mut self) -> Option<ChannelNumber> {
        self.waiting.last().filter(|(fits_at, _)| self.lent <= *fits_at)?;
        self.waiting.pop_last().map(|(_, channel)| channel)
    }
}

/// Why there is no room.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Shortage {
    /// The channel's own data has to be acknowledged first.
    Channel,
    /// The budget is spent, until the loans are down to `fits_at`. `None` means that the buffer never fits.
    Budget { fits_at: Option<u64> },
}

/// Sizes, each released when its position is acknowledged.
#[derive(Default)]
pub(super) struct Ledger {
    entries: VecDeque<(Position, u64)>,
    total: u64,
}

impl Ledger {
    pub fn total(&self) -> u64 {
        self.total
    }

    pub fn hold(&mut self, until: Position, size: u64) {
        self.entries.push_back((until, size));
        self.total += size;
    }

    /// Returns how much that has released.
    pub fn release(&mut self, confirmed: Position) -> u64 {
        let before = self.total;
        while let Some(&(_, size)) = self.entries.front().filter(|(until, _)| *until <= confirmed) {
            self.total -= size;
            self.entries.pop_front();
        }
        if self.entries.is_empty() {
            self.entries.shrink_to(16);
        }
        before - self.total
    }
}

/// One channel's memory. `closed.total() + open_chunk` never exceeds the guaranteed buffer plus `loan`.
#[derive(Default)]
pub(super) struct Buffers {
    /// Buffers that are full or shared, and not yet acknowledged.
    closed: Ledger,
    open_chunk: u64,
    loan: u64,
    markers: Ledger,
    /// What it had to take without room.
    overdraft: Ledger,
    /// The channel's entry in [`Budget::waiting`].
    waits_for: Option<(u64, ChannelNumber)>,
}

impl Buffers {
    pub fn closed_bytes(&self) -> u64 {
        self.closed.total()
    }

    /// Makes room for a buffer of `size`, which the caller then passes to `hold` or `open_chunk`.
    ///
    /// A buffer that `has_credit` comes free whatever the consumer does. One without may be stuck for as long as the
    /// consumer is, so such buffers get only three quarters of the budget.
    pub fn admit(
        &mut self,
        size: u64,
        has_credit: bool,
        window: Option<u64>,
        budget: &mut Budget,
    ) -> Result<(), Shortage> {
        // Beyond the window, so that the channel can run out of credit, which is what makes a window grow.
        let most = budget.max_buffer.stretched_to(window.unwrap_or(0).saturating_mul(3) / 2);
        if self.closed.total() >= most || self.overdraft.total() > 0 {
            return Err(Shortage::Channel);
        }
        let extra = (self.closed.total() + self.open_chunk + size).saturating_sub(budget.guaranteed + self.loan);
        // With credit, one buffer may pass the budget, or a message larger than the budget could never go.
        let fits_at = if has_credit { Some(budget.total) } else { (budget.total / 4 * 3).checked_sub(extra) };
        if extra > 0 && fits_at.is_none_or(|fits_at| budget.lent > fits_at) {
            return Err(Shortage::Budget { fits_at });
        }
        budget.lent += extra;
        self.loan += extra;
        Ok(())
    }

    /// Has [`Budget::next_served`] name the channel at that level of loans, or with `None` not at all.
    pub fn wait_for(&mut self, entry: Option<(u64, ChannelNumber)>, budget: &mut Budget) {
        std::mem::replace(&mut self.waits_for, entry).inspect(|old| _ = budget.waiting.remove(old));
        budget.waiting.extend(entry);
    }

    pub fn hold(&mut self, until: Position, size: u64) {
        self.closed.hold(until, size);
    }

    /// The one rule for what cannot wait for room: a sink's item, a message whose chunk was taken back, and progress.
    /// It takes nothing of the budget, and the channel gets no other buffer until it is acknowledged.
    pub fn overdraw(&mut self, until: Position, size: u64) {
        self.overdraft.hold(until, size);
    }

    /// Lets go of what was held for a message that will not come. [`release`](Self::release) returns its loan.
    pub fn cancel(&mut self, position: Position) {
        self.closed.entries.retain(|&(until, size)| {
            self.closed.total -= if until == position { size } else { 0 };
            until != position
        });
    }

    pub fn open_chunk(&mut self, size: u64) {
        self.open_chunk = size;
    }

    pub fn close_chunk(&mut self, until: Position) {
        if self.open_chunk > 0 {
            self.closed.hold(until, std::mem::take(&mut self.open_chunk));
        }
    }

    /// Markers have room of their own, so that a barrier can be queued behind data that has filled its buffer.
    pub fn admit_marker(&mut self, until: Position, cost: u64) -> bool {
        let fits = self.markers.total() + cost <= MARKER_WINDOW;
        if fits {
            self.markers.hold(until, cost);
        }
        fits
    }

    pub fn release(&mut self, confirmed: Position, budget: &mut Budget) {
        self.closed.release(confirmed);
        self.markers.release(confirmed);
        self.overdraft.release(confirmed);
        let needed = (self.closed.total() + self.open_chunk).saturating_sub(budget.guaranteed);
        budget.lent -= self.loan - needed;
        self.loan = needed;
    }
}
