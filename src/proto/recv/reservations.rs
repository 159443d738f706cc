//! A task's room for messages that no window covers: one at a time, and more on a long link.

use super::allocator::{Allocator, Lender, Resource};
use std::collections::BTreeMap;

/// A channel's place in the line.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Turn(u64);

/// A message is reserved whole or not at all, so two half-received ones can never block each other.
///
/// Channels are named by their index in the task.
#[derive(Default)]
pub(super) struct Reservations {
    holders: BTreeMap<usize, Holder>,
    /// The bytes of the holders that are not set aside.
    in_the_way: u64,
    line: BTreeMap<Turn, (usize, u64)>,
    last_turn: Turn,
}

struct Holder {
    len: u64,
    /// It keeps its room, but no longer keeps others waiting.
    is_set_aside: bool,
}

impl Reservations {
    pub fn join(&mut self, channel: usize, len: usize) -> Turn {
        self.last_turn.0 += 1;
        self.line.insert(self.last_turn, (channel, len as u64));
        self.last_turn
    }

    pub fn leave(&mut self, turn: Option<Turn>) {
        turn.inspect(|turn| _ = self.line.remove(turn));
    }

    /// Whether somebody waits, and no holder is in the way. `room` says how many bytes may be reserved at once, if that
    /// channel's are among them.
    pub fn has_next(&self, room: impl FnOnce(usize) -> u64) -> bool {
        self.line
            .first_key_value()
            .is_some_and(|(_, &(channel, len))| self.in_the_way == 0 || self.in_the_way + len <= room(channel))
    }

    /// Serves the first in line if [`has_next`](Self::has_next), or else says how low the server's reservations have
    /// to fall for that.
    ///
    /// A task whose consumer is asking always gets one. Any other has to fit within the server's total, or each of a
    /// thousand stalled tasks, or dead senders, could take in the largest message.
    pub fn serve_next(&mut self, consumer_is_present: bool, allocator: &mut Allocator) -> Option<Result<usize, u64>> {
        let first = self.line.first_entry()?;
        let ((channel, len), total) = (*first.get(), allocator.total(Resource::Reservations));
        let is_guaranteed = consumer_is_present && self.holders.is_empty();
        if !allocator.take(Resource::Reservations, len, if is_guaranteed { u64::MAX } else { total }) {
            return Some(Err(total.saturating_sub(len)));
        }
        first.remove();
        self.holders.insert(channel, Holder { len, is_set_aside: false });
        self.in_the_way += len;
        Some(Ok(channel))
    }

    /// Whether `channel` has the room while others wait for it.
    pub fn is_contested(&self, channel: usize) -> bool {
        !self.line.is_empty() && self.holders.get(&channel).is_some_and(|holder| !holder.is_set_aside)
    }

    /// Lets the line pass a holder whose sender has gone quiet.
    pub fn set_aside(&mut self, channel: usize) {
        if let Some(holder) = self.holders.get_mut(&channel).filter(|holder| !holder.is_set_aside) {
            holder.is_set_aside = true;
            self.in_the_way -= holder.len;
        }
    }

    pub fn release(&mut self, channel: usize, lender: &mut impl Lender) {
        self.set_aside(channel);
        if let Some(holder) = self.holders.remove(&channel) {
            lender.allocator().give_back(Resource::Reservations, holder.len);
        }
    }
}
