//! The order in which a task's channels deliver.

use std::collections::VecDeque;

/// After this many urgent markers in a row, data gets a turn. A flood of them would otherwise starve it.
const MOST_URGENT_IN_A_ROW: u32 = 1024;

/// Channels are named by their index in the task. One can be in both lines, and is in each at most once.
#[derive(Default)]
pub(super) struct Turns {
    /// Those that have an urgent marker.
    pub urgent: VecDeque<usize>,
    /// Those that have something to deliver in order.
    pub ordinary: VecDeque<usize>,
    urgent_in_a_row: u32,
}

#[derive(Clone, Copy)]
pub(super) enum Turn {
    Urgent(usize),
    Ordinary(usize),
}

impl Turns {
    pub fn next(&mut self, has_urgent: impl Fn(usize) -> bool) -> Option<Turn> {
        if self.urgent.is_empty() || self.urgent_in_a_row >= MOST_URGENT_IN_A_ROW {
            self.urgent_in_a_row = 0;
            // Nothing on a channel may pass its own urgent marker.
            if let Some(at) = self.ordinary.iter().position(|&index| !has_urgent(index)) {
                return self.ordinary.remove(at).map(Turn::Ordinary);
            }
        }
        self.urgent_in_a_row += 1;
        self.urgent.pop_front().map(Turn::Urgent)
    }
}
