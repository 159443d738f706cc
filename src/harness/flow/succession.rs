//! Keeps a source's order when its worker dials anew.
//!
//! The server merges a lost channel's backlog with the channel that replaces it. Holding the new one back would mean
//! waiting for the old session to time out, so the backlog is dropped instead, like the rest of what that session lost.

use crate::harness::model::hash::random_seed;
use crate::{ChannelId, Delivery, Marker, TaskId};
use std::collections::BTreeMap;

/// Says which session a channel is of. Each channel opens with it, as a marker.
#[derive(Clone, Copy, Debug)]
pub struct Generation {
    /// Random for each run of a worker. A restarted source starts afresh, so it has no order to keep.
    run: u64,
    pub number: u64,
}

impl Generation {
    pub fn first() -> Self {
        Self { run: random_seed(), number: 0 }
    }

    pub fn next(self) -> Self {
        Self { number: self.number + 1, ..self }
    }

    pub fn encode(self) -> [u8; 16] {
        (u128::from(self.run) << 64 | u128::from(self.number)).to_le_bytes()
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let both = u128::from_le_bytes(bytes.try_into().ok()?);
        Some(Self { run: (both >> 64) as u64, number: both as u64 })
    }
}

/// What one task knows of the channels into it.
#[derive(Default)]
pub struct Succession {
    open: BTreeMap<ChannelId, Generation>,
    /// The highest number that each run of each source has shown.
    latest: BTreeMap<(TaskId, u64), u64>,
}

impl Succession {
    pub fn is_opening(marker: &Marker) -> bool {
        Generation::decode(marker.payload()).is_some()
    }

    /// Says whether to pass `delivery` on. It has to see every delivery, in order.
    pub fn admits(&mut self, delivery: &Delivery) -> bool {
        let (source, channel) = (delivery.source(), delivery.channel());
        if let Delivery::Marker(marker) = delivery
            && let Some(generation) = Generation::decode(marker.payload())
        {
            self.open.insert(channel, generation);
            let latest = self.latest.entry((source, generation.run)).or_default();
            *latest = generation.number.max(*latest);
        }
        if let Delivery::End(_) | Delivery::Lost(_) = delivery {
            self.open.remove(&channel);
        }
        self.open.get(&channel).is_none_or(|own| self.latest.get(&(source, own.run)) == Some(&own.number))
    }
}
