//! What a client has accepted and will never see confirmed.

use crate::error::FlushError;
use crate::wire::ChannelNumber;
use std::collections::BTreeMap;

/// Each loss is kept after its place among all of them, so that the total can have the first cause.
#[derive(Default)]
pub(super) struct Losses {
    settled: Option<(u64, FlushError)>,
    /// Those of channels whose `Channel` still lives, and can take its loss back by aborting.
    leased: BTreeMap<ChannelNumber, (u64, FlushError)>,
    count: u64,
}

fn join(one: Option<(u64, FlushError)>, other: (u64, FlushError)) -> Option<(u64, FlushError)> {
    let Some(one) = one else { return Some(other) };
    let (mut first, later) = if one.0 < other.0 { (one, other) } else { (other, one) };
    first.1.absorb(&later.1);
    Some(first)
}

impl Losses {
    pub fn record(&mut self, loss: FlushError, lease: Option<ChannelNumber>) {
        self.count += 1;
        match lease {
            Some(channel) => _ = self.leased.insert(channel, (self.count, loss)),
            None => self.settled = join(self.settled.take(), (self.count, loss)),
        }
    }

    /// The channel's lease is over, and its loss stands.
    pub fn settle(&mut self, channel: ChannelNumber) {
        if let Some(loss) = self.leased.remove(&channel) {
            self.settled = join(self.settled.take(), loss);
        }
    }

    pub fn forgive(&mut self, channel: ChannelNumber) {
        self.leased.remove(&channel);
    }

    /// The first cause, and the sum of the counts.
    pub fn total(&self) -> Option<FlushError> {
        self.leased.values().cloned().fold(self.settled.clone(), join).map(|(_, total)| total)
    }
}
