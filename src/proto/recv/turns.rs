//! Whose turn it is among a task's channels.

use super::channel::RecvChannel;
use slab::Slab;
use std::collections::VecDeque;

/// After this many urgent markers in a row, data gets a turn. A flood of them would otherwise starve it.
const MOST_URGENT_IN_A_ROW: u32 = 1024;
/// The bytes that one turn is worth. A channel that delivers more sits out further turns, so that its share does not
/// depend on the size of its batches. Shorter runs are joined.
const QUANTUM: u64 = super::SHORTEST_SEPARATE_RUN as u64;

/// The turns that a channel sits out after a batch of this cost.
pub(super) fn turns_owed_for(cost: u64) -> u64 {
    cost.saturating_sub(1) / QUANTUM
}

/// Channels are named by their index in the task. One can be in both lines, and is in each at most once.
#[derive(Default)]
pub(super) struct Turns {
    /// Those that have an urgent marker.
    urgent: VecDeque<usize>,
    /// Those that have something to deliver in order.
    ordinary: VecDeque<usize>,
    urgent_in_a_row: u32,
}

#[derive(Clone, Copy)]
pub(super) enum Turn {
    Urgent(usize),
    Ordinary(usize),
}

impl Turns {
    pub fn is_empty(&self) -> bool {
        self.urgent.is_empty() && self.ordinary.is_empty()
    }

    /// How many channels have something to deliver in order.
    pub fn waiting(&self) -> usize {
        self.ordinary.len()
    }

    /// Puts the channel in each line that it belongs in and is not in. Returns how many those were.
    pub fn list(&mut self, index: usize, channel: &mut RecvChannel) -> usize {
        let is_ordinary = !channel.is_listed && channel.is_deliverable() && !channel.items.is_empty();
        if is_ordinary {
            channel.is_listed = true;
            self.ordinary.push_back(index);
        }
        let is_urgent = !channel.is_listed_as_urgent && channel.has_urgent_turn();
        if is_urgent {
            channel.is_listed_as_urgent = true;
            self.urgent.push_back(index);
        }
        usize::from(is_ordinary) + usize::from(is_urgent)
    }

    pub fn next(&mut self, channels: &mut Slab<Box<RecvChannel>>) -> Option<Turn> {
        if self.urgent.is_empty() || self.urgent_in_a_row >= MOST_URGENT_IN_A_ROW {
            self.urgent_in_a_row = 0;
            // Nothing on a channel may pass its own urgent marker.
            while let Some(at) = self.ordinary.iter().position(|&index| channels[index].urgent.is_empty()) {
                let index = self.ordinary.remove(at)?;
                let turns_owed = &mut channels[index].turns_owed;
                if *turns_owed == 0 || self.ordinary.is_empty() {
                    return Some(Turn::Ordinary(index));
                }
                *turns_owed -= 1;
                self.ordinary.push_back(index);
            }
        }
        self.urgent_in_a_row += 1;
        self.urgent.pop_front().map(Turn::Urgent)
    }
}
