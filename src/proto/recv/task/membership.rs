//! How channels join a task and leave it, and how the task itself begins and ends.

use super::{Stage, Task};
use crate::alignment::Alignment;
use crate::config::QueueConfig;
use crate::id::{ChannelId, TaskId};
use crate::peer::Peer;
use crate::proto::log::{self, ChannelName};
use crate::proto::recv::allocator::Lender;
use crate::proto::recv::channel::{Key, Origin, RecvChannel, State};
use crate::proto::recv::items::Item;
use crate::proto::recv::notices::SessionId;
use crate::proto::recv::server::{Call, Common};
use crate::proto::recv::watermark::Watermark;
use crate::proto::recv::window::Window;
use crate::reason::LostReason;
use crate::wire::{ChannelNumber, Ending, LinkMessage, Tenure};

/// What an `Open` says.
#[derive(Clone, Copy)]
pub(crate) struct NewChannel<'a> {
    pub session: SessionId,
    pub peer: &'a Peer,
    pub number: ChannelNumber,
    pub source: TaskId,
    pub tenure: Tenure,
    pub credit: u64,
}

impl Task {
    /// The task is [`Stage::Awaited`].
    pub fn register(&mut self, config: &QueueConfig, call: &mut Call<'_>) {
        self.stage = Stage::Registered;
        self.alignment = config.alignment();
        self.load.register(config);
        self.watermark = Watermark::new(config);
        // Otherwise a sender has to hear of the queue's terms first.
        if self.load.target.is_none() && self.alignment == Alignment::NONE {
            call.server.common().places.set_credit(self.id, self.load.guaranteed_window);
        }
        // A sender that knows no credit may have brought data already, and been paused by the default marks.
        self.observe_level(call);
        if !self.watermark.is_paused() {
            self.release_senders(call);
        }
        self.indices().into_iter().for_each(|index| self.settle(index, false, call));
    }

    /// Frees everything, and refuses the senders. Returns what was queued, to be dropped outside the lock.
    pub fn drop_queue(&mut self, call: &mut Call<'_>) -> impl Send + use<> {
        self.stage = Stage::Gone;
        self.release_senders(call);
        self.turns = Default::default();
        let common = call.server.common();
        common.allocator.withdraw(&mut self.claims);
        common.places.set_credit(self.id, 0);
        while common.missed.take(self.id).is_some() {}
        let indices = self.indices().into_iter();
        indices.map(|index| self.refuse(index, LostReason::QueueDropped, call).items).collect::<Vec<_>>()
    }

    /// Every session has ended, so the queue reports that it is closed when it runs out.
    pub fn close(&mut self, call: &mut Call<'_>) {
        self.is_closed = true;
        self.waiters.wake_all(call.wakes);
    }

    /// Ends a task that has no queue, if no channel waits for it.
    pub fn end_if_unused(&mut self, call: &mut Call<'_>) {
        if self.stage == Stage::Awaited && self.channels.is_empty() {
            self.stage = Stage::Gone;
            call.allocator().withdraw(&mut self.claims);
        }
    }

    /// Adds a channel that has a place.
    pub fn add(&mut self, new: NewChannel<'_>, call: &mut Call<'_>) -> Key {
        let label = call.server.common().remotes.get(new.session).map(|remote| remote.label).unwrap_or_default();
        let id = ChannelId::next();
        let origin = Origin { channel: id, source: new.source, target: self.id, peer: new.peer.clone() };
        let window = Window::new(self.load.guaranteed_window, new.credit);
        let mut channel = RecvChannel::new(origin, new.session, new.number, label, window);
        (channel.tenure, channel.is_behind) = (new.tenure, self.oldest_of(new.session, new.source).is_some());
        let index = self.channels.insert(channel.into());
        self.pairs.insert((new.session, new.source, id), index);
        self.load.channels += 1;
        if new.credit > 0 && self.stage == Stage::Awaited {
            // The credit was for a queue that has gone since.
            self.refuse(index, LostReason::QueueDropped, call);
        } else {
            self.settle(index, false, call);
        }
        Key { index, channel: id }
    }

    /// The task [`has`](Self::has) the channel.
    pub fn set_tenure(&mut self, key: Key, tenure: Tenure, call: &mut Call<'_>) {
        self.channels[key.index].tenure = tenure;
        self.channels[key.index].count_place(call);
    }

    fn oldest_of(&self, session: SessionId, source: TaskId) -> Option<usize> {
        let (&(first_session, first_source, _), &index) =
            self.pairs.range((session, source, ChannelId::FIRST)..).next()?;
        ((first_session, first_source) == (session, source)).then_some(index)
    }

    fn refuse(&mut self, index: usize, reason: LostReason, call: &mut Call<'_>) -> RecvChannel {
        let channel = self.remove(index, call);
        if channel.state != State::Ended {
            call.post(
                channel.session,
                LinkMessage::Refuse { channel: channel.number, accepted: channel.accepted, reason },
            );
        }
        channel
    }

    /// Queues the channel's end behind its data. The task [`has`](Self::has) the channel.
    pub fn end(&mut self, key: Key, ending: Ending, call: &mut Call<'_>) {
        let channel = &mut self.channels[key.index];
        if self.stage == Stage::Awaited {
            let origin = self.remove(key.index, call).origin;
            if let Ending::Lost(reason) = ending {
                call.server.common().missed.add(origin, reason);
            }
            return self.observe_level(call);
        }
        self.reservations.leave(channel.turn.take());
        if channel.queued_on_reservation == 0 {
            self.reservations.release(key.index, call);
        }
        let common = call.server.common();
        channel.label = common.remotes.get(channel.session).map_or(channel.label, |remote| remote.label);
        if let Ending::Lost(reason) = &ending {
            let name = ChannelName::new(channel.label, channel.number, channel.origin.source, self.id);
            log::receiver_lost(name, reason, call.wakes);
        }
        (channel.state, channel.tenure) = (State::Ended, Tenure::Finished);
        channel.window.close(channel.queued_on_credit(), call);
        channel.items.push(Item::End(ending), call.now);
        self.settle(key.index, false, call);
    }

    /// How many messages and markers the channel has brought.
    pub fn accepted(&self, key: Key) -> u64 {
        self.channels[key.index].accepted
    }

    /// Gives back all that the channel had. It waits for no turn, unless the whole task is going.
    pub(super) fn remove(&mut self, index: usize, call: &mut Call<'_>) -> RecvChannel {
        let mut channel = *self.channels.remove(index);
        self.load.level -= channel.level();
        self.load.borrowers -= u64::from(channel.is_borrowing);
        channel.window.close(0, call);
        channel.count_loan(call);
        self.reservations.leave(channel.turn);
        self.reservations.release(index, call);
        self.load.channels -= 1;
        let Common { places, remotes, .. } = call.server.common();
        places.free((self.id, channel.session), channel.place, 1, remotes, call.wakes);
        self.pairs.remove(&(channel.session, channel.origin.source, channel.origin.channel));
        if let Some(next) = self.oldest_of(channel.session, channel.origin.source).filter(|_| self.stage != Stage::Gone)
        {
            self.channels[next].is_behind = false;
            self.resume(next, call);
        }
        if self.is_closed && self.channels.is_empty() {
            self.waiters.wake_all(call.wakes);
        }
        channel
    }
}
