//! A receiver's side of a window of fixed size: the credit for markers, urgent markers or control messages.

use crate::wire::{WireError, require};

/// Totals since the start, in bytes of credit.
#[derive(Debug, Default)]
pub(crate) struct Allowance<const WINDOW: u64> {
    limit: u64,
    received: u64,
    consumed: u64,
}

impl<const WINDOW: u64> Allowance<WINDOW> {
    /// For credit that a channel starts with.
    pub fn granted() -> Self {
        Self { limit: WINDOW, received: 0, consumed: 0 }
    }

    pub fn limit(&self) -> u64 {
        self.limit
    }

    pub fn receive(&mut self, cost: u64) -> Result<(), WireError> {
        require(cost <= self.limit - self.received, "a marker or control message was sent without credit")?;
        self.received += cost;
        Ok(())
    }

    pub fn consume(&mut self, cost: u64) {
        self.consumed += cost;
    }

    /// Raises the limit if a quarter of the window is owed, and says whether it did.
    pub fn grant(&mut self) -> bool {
        let due = self.consumed + WINDOW - self.limit >= WINDOW / 4;
        if due {
            self.limit = self.consumed + WINDOW;
        }
        due
    }
}
