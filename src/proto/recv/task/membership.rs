//! How channels join a task and leave it, and how the task itself begins and ends.

use super::{Stage, Task};
use crate::config::QueueConfig;
use crate::id::{ChannelId, TaskId};
use crate::peer::Peer;
use crate::proto::log::{self, ChannelName};
use crate::proto::recv::allocator::{Jam, Lender, Resource};
use crate::proto::recv::channel::{Key, Origin, RecvChannel, State};
use crate::proto::recv::items::Item;
use crate::proto::recv::notices::SessionId;
use crate::proto::recv::server::Call;
use crate::proto::recv::watermark::Watermark;
use crate::reason::LostReason;
use crate::wire::{ChannelNumber, Ending, LinkMessage, PLACED, SIZED};

/// What an `Open` says.
#[derive(Clone, Copy)]
pub(crate) struct NewChannel<'a> {
    pub session: SessionId,
    pub peer: &'a Peer,
    pub number: ChannelNumber,
    pub source: TaskId,
    /// Whether its sender can be made to wait for a place.
    pub may_park: bool,
}

impl Task {
    /// The task is [`Stage::Awaited`].
    pub fn register(&mut self, config: &QueueConfig, call: &mut Call<'_>) {
        self.stage = Stage::Registered;
        self.alignment = config.alignment();
        self.load.register(config);
        self.watermark = Watermark::new(config);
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
        call.allocator().withdraw(&mut self.claims);
        let indices = self.indices().into_iter();
        indices.map(|index| self.refuse(index, LostReason::QueueDropped, call).items).collect::<Vec<_>>()
    }

    /// Every session has ended, so the queue reports that it is closed when it runs out.
    pub fn close(&mut self, call: &mut Call<'_>) {
        self.is_closed = true;
        // Only empty channels that have finished are still parked, and their ends must not wait for other tasks.
        self.admit_parked(call);
        self.waiters.wake_all(call.wakes);
    }

    /// Ends a task that has no queue, if no channel waits for it.
    pub fn end_if_unused(&mut self, call: &mut Call<'_>) {
        if self.stage == Stage::Awaited && self.channels.is_empty() {
            self.stage = Stage::Gone;
            call.allocator().withdraw(&mut self.claims);
        }
    }

    /// Adds a channel, unless there is no place for it, nor room to wait for one.
    pub fn add(&mut self, new: NewChannel<'_>, call: &mut Call<'_>) -> Option<Key> {
        if let Some(limit) = self.max_channels_per_peer {
            let remotes = &mut call.server.common().remotes;
            let is_below = remotes.make_room_below(limit as u64, new.session);
            if remotes.wants_sweep() {
                call.request_sweep();
            }
            is_below.then_some(())?;
        }
        let common = call.server.common();
        // It must not pass a parked channel, which may be an earlier one of the same pair.
        let has_place = self.parked.is_empty() && common.allocator.take_place();
        if !has_place {
            common.remotes.note_limit(new.session);
        }
        if !(has_place || new.may_park && common.allocator.park()) {
            return None;
        }
        let (label, features) = common.remotes.get(new.session).map(|it| (it.label, it.features)).unwrap_or_default();
        common.remotes.get(new.session).into_iter().for_each(|remote| remote.channels += 1);
        let id = ChannelId::next();
        let origin = Origin { channel: id, source: new.source, target: self.id, peer: new.peer.clone() };
        let mut channel = RecvChannel::new(origin, new.session, new.number, label, self.load.guaranteed_window);
        (channel.has_place, channel.is_behind) = (has_place, self.oldest_of(new.session, new.source).is_some());
        (channel.client_takes_sizes, channel.may_be_placed) = (features & SIZED != 0, features & PLACED != 0);
        let index = self.channels.insert(channel.into());
        self.pairs.insert((new.session, new.source, id), index);
        self.load.channels += u64::from(has_place);
        if !has_place {
            self.parked.insert(id, index);
            self.admit_parked(call);
            call.request_sweep();
        }
        self.settle(index, false, call);
        Some(Key { index, channel: id })
    }

    fn oldest_of(&self, session: SessionId, source: TaskId) -> Option<usize> {
        let (&(first_session, first_source, _), &index) =
            self.pairs.range((session, source, ChannelId::FIRST)..).next()?;
        ((first_session, first_source) == (session, source)).then_some(index)
    }

    /// Gives parked channels the places that are free, and waits for more.
    pub(super) fn admit_parked(&mut self, call: &mut Call<'_>) {
        while let Some(first) = self.parked.first_entry() {
            let allocator = call.allocator();
            if !allocator.take(
                Resource::Places,
                1,
                if self.is_closed { u64::MAX } else { allocator.total(Resource::Places) },
            ) {
                let fits_at = allocator.total(Resource::Places) - 1;
                return allocator.wait(&mut self.claims, self.id, Resource::Places, fits_at);
            }
            allocator.unpark();
            let index = first.remove();
            if self.channels[index].state == State::Ended {
                allocator.end_place();
            }
            self.channels[index].has_place = true;
            self.load.channels += 1;
            self.settle(index, false, call);
        }
    }

    /// Refuses the channels that wait for a place, unless this task's own consumer can free one. Waiting for that is
    /// flow control. Waiting for another task, or for a held marker, would be a stall and could be a deadlock.
    pub fn refuse_parked(&mut self, jam: Jam, call: &mut Call<'_>) {
        let can_free_a_place = |channel: &RecvChannel| channel.state == State::Ended && channel.is_deliverable();
        if jam == Jam::Stalled && self.channels.iter().any(|(_, channel)| can_free_a_place(channel)) {
            return;
        }
        let parked: Vec<_> = self.parked.values().copied().collect();
        for index in parked {
            // The client has forgotten one that has ended, and takes its end for delivered.
            if self.channels[index].state != State::Ended {
                self.refuse(index, LostReason::ChannelLimit, call);
            }
        }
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
        if self.stage == Stage::Awaited || !channel.has_place && ending != Ending::Finished {
            // No consumer has heard of it. Kept, it would count against a limit for as long as none comes.
            self.remove(key.index, call);
            return self.observe_level(call);
        }
        self.reservations.leave(channel.turn.take());
        if channel.queued_on_reservation == 0 {
            self.reservations.release(key.index, call);
        }
        let common = call.server.common();
        channel.label = common.remotes.get(channel.session).map_or(channel.label, |remote| remote.label);
        if channel.has_place {
            common.allocator.end_place();
        }
        if let Ending::Lost(reason) = &ending {
            let name = ChannelName::new(channel.label, channel.number, channel.origin.source, self.id);
            log::receiver_lost(name, reason, call.wakes);
        }
        channel.state = State::Ended;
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
        call.server.common().remotes.get(channel.session).into_iter().for_each(|remote| remote.channels -= 1);
        self.reservations.leave(channel.turn);
        self.reservations.release(index, call);
        if channel.has_place {
            self.load.channels -= 1;
            call.allocator().free_place(channel.state == State::Ended);
        } else {
            self.parked.remove(&channel.origin.channel);
            call.allocator().unpark();
        }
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
