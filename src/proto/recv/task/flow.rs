//! A task's flow control: credit and reservations for its channels, and pauses for their senders.

use super::{Stage, Task};
use crate::alignment::Alignment;
use crate::proto::log;
use crate::proto::recv::allocator::{Lender, Resource};
use crate::proto::recv::channel::State;
use crate::proto::recv::notices::SessionId;
use crate::proto::recv::server::Call;
use crate::proto::recv::share::Spare;
use crate::proto::recv::watermark::Crossing;
use crate::proto::recv::window::Lending;
use crate::wire::LinkMessage;
use std::collections::BTreeSet;
use std::time::Duration;

/// A channel that could not borrow enough tries again when this fraction of the budget has come back.
const RETRY_DIVISOR: u64 = 64;

impl Task {
    /// Brings a channel's turn, credit and place in line up to date, after any change to it.
    pub(super) fn settle(&mut self, index: usize, consumer_is_present: bool, call: &mut Call<'_>) {
        let channel = &mut self.channels[index];
        channel.count_place(call);
        if self.stage != Stage::Registered {
            return;
        }
        if !channel.is_listed && channel.is_deliverable() && !channel.items.is_empty() {
            channel.is_listed = true;
            self.turns.ordinary.push_back(index);
            self.waiters.wake_one(call.wakes);
        }
        if !channel.is_listed_as_urgent && channel.has_urgent_turn() {
            channel.is_listed_as_urgent = true;
            self.turns.urgent.push_back(index);
            self.waiters.wake_one(call.wakes);
        }
        self.grant(index, consumer_is_present, call);

        // With nothing queued ahead, a reserved message can always be delivered, which frees the room again.
        let channel = &mut self.channels[index];
        let needs_room = channel.is_waiting() && channel.window.is_demand_large();
        match channel.state {
            State::Asking { len, .. } if needs_room && !channel.items.has_more_than_progress() => {
                channel.turn.get_or_insert_with(|| self.reservations.join(index, len));
            }
            _ => self.reservations.leave(channel.turn.take()),
        }
        self.reserve_next(consumer_is_present || self.is_hungry, call);
    }

    fn grant(&mut self, index: usize, consumer_is_present: bool, call: &mut Call<'_>) {
        let channel = &mut self.channels[index];
        self.load.borrowers -= u64::from(channel.is_borrowing);
        let mut share = self.load.share_of(channel, consumer_is_present, call.now);
        if let Some(budget) = self.budget_per_peer.filter(|_| channel.window.is_pressed()) {
            // The server's lock is ours from here on, so no other task can lend the same room.
            let others =
                call.server.common().remotes.loans_of_worker(channel.session).saturating_sub(channel.window.loan());
            let room = (budget as u64).saturating_sub(others);
            share.terms.largest = share.terms.largest.min(self.load.guaranteed_window.saturating_add(room));
        }
        let (was_blocked, old_limit) = (channel.window.is_blocked(), channel.window.limit());
        if channel.state == State::Ended {
            channel.window.repay(call);
        } else if channel.window.review(share.terms, call) | channel.markers.grant() || !channel.has_had_a_grant() {
            channel.grant.is_placed = self.alignment != Alignment::NONE;
            channel.post_share(&share, call);
            if was_blocked && !channel.window.is_blocked() {
                channel.estimate.start_probe(old_limit, call.now);
            }
            if self.load.spare_of(channel, call.now) != Spare::Little {
                call.request_sweep();
            }
        }
        channel.count_loan(call);
        channel.blocked.run_if(channel.is_blocked(), call.now);
        // One that only wants a loan counts too, so that the others shrink to make room for it.
        channel.is_borrowing = (channel.window.is_enlarged() || channel.window.is_pressed()) && !channel.is_held();
        self.load.borrowers += u64::from(channel.is_borrowing);

        if channel.window.is_pressed() && !channel.is_held() {
            self.was_pressed = true;
            call.request_sweep();
        }
        let may_grow = share.terms.lending != Lending::Frozen && channel.window.size() < share.terms.largest;
        if channel.window.is_blocked() && may_grow {
            let allocator = call.allocator();
            let step = (allocator.total(Resource::Loans) / RETRY_DIVISOR).max(1);
            // Whole steps, so that the claim seldom changes.
            if let Some(steps) = (allocator.used(Resource::Loans) / step).checked_sub(1) {
                allocator.wait(&mut self.claims, self.id, Resource::Loans, steps * step);
            }
        }
    }

    /// Puts the channels under a target delay, and has their senders stop filling their buffers.
    pub(super) fn set_target(&mut self, target: Duration, call: &mut Call<'_>) {
        self.load.target = Some(target);
        call.server.common().places.set_credit(self.id, 0);
        call.request_sweep();
        for (_, channel) in &mut self.channels {
            channel.grant.recalls += 1;
            channel.post_share(&self.load.share_of(channel, true, call.now), call);
        }
    }

    /// Repeats the channel's credit, so that its sender can tell a slow consumer from one that has stopped.
    pub(super) fn show_consumer_is_at_work(&mut self, index: usize, call: &mut Call<'_>) {
        let channel = &mut self.channels[index];
        if channel.is_owed_a_sign(call.now) {
            channel.post_share(&self.load.share_of(channel, true, call.now), call);
        }
    }

    pub(super) fn reserve_next(&mut self, consumer_is_present: bool, call: &mut Call<'_>) {
        while self.reservations.has_next(|index| {
            // It may never have had a grant to time.
            let channel = &mut self.channels[index];
            channel.estimate.learn_round_trip(None, call.server.common().remotes.get(channel.session));
            self.load.reservable(channel, call.now)
        }) {
            match self.reservations.serve_next(consumer_is_present, call.allocator()) {
                Some(Ok(index)) => self.announce_reservation(index, call),
                Some(Err(fits_at)) => {
                    return call.allocator().wait(&mut self.claims, self.id, Resource::Reservations, fits_at);
                }
                None => return,
            }
        }
    }

    fn announce_reservation(&mut self, index: usize, call: &mut Call<'_>) {
        let channel = &mut self.channels[index];
        (channel.turn, channel.is_active) = (None, true);
        channel.window.withdraw_demand();
        channel.blocked.run_if(false, call.now);
        if let State::Asking { ticket, len } = channel.state {
            channel.state = State::Reserved { len };
            channel.estimate.start_probe(channel.window.limit(), call.now);
            channel.grant.reserved = ticket;
            channel.post_grant(call);
        }
        if self.reservations.is_contested(index) {
            call.request_sweep();
        }
    }

    /// The allocator has something that the task was waiting for.
    pub fn on_room(&mut self, resource: Resource, call: &mut Call<'_>) {
        match resource {
            Resource::Reservations => self.reserve_next(self.is_hungry, call),
            Resource::Loans => {
                let mut blocked = self.indices();
                blocked.retain(|&index| self.channels[index].window.is_blocked());
                blocked.into_iter().for_each(|index| self.settle(index, self.is_hungry, call));
            }
        }
    }

    pub(super) fn observe_level(&mut self, call: &mut Call<'_>) {
        let crossing = self.watermark.observe(self.load.level);
        self.cross(crossing, call);
    }

    pub(super) fn cross(&mut self, crossing: Option<Crossing>, call: &mut Call<'_>) {
        match crossing {
            None => {}
            Some(Crossing::Pause) => {
                self.pauses += 1;
                log::task_paused(self.id, self.load.level, call.wakes);
                // A sender that waits for credit is sending to the task too, though nothing more will arrive from it.
                for index in self.indices() {
                    if self.channels[index].is_waiting() {
                        self.pause_sender(index, call);
                    }
                }
            }
            Some(Crossing::Release) => {
                log::task_released(self.id, self.load.level, call.wakes);
                self.release_senders(call);
            }
        }
    }

    /// Tells the channel's session once, if the task is paused.
    pub(super) fn pause_sender(&mut self, index: usize, call: &mut Call<'_>) {
        let session = self.channels[index].session;
        if self.watermark.is_paused() && self.paused_sessions.insert(session) {
            call.post(session, LinkMessage::Pause(self.id));
        }
    }

    pub(super) fn release_senders(&mut self, call: &mut Call<'_>) {
        for session in std::mem::take(&mut self.paused_sessions) {
            call.post(session, LinkMessage::Release(self.id));
        }
    }

    /// Lets go of a session that is over.
    pub fn forget_session(&mut self, session: SessionId) {
        self.paused_sessions.remove(&session);
    }

    /// Recalls what has been idle since the last sweep or is stale, and pauses a task that is stuck below its high mark.
    /// The shared channels of the sessions in `retiring` have to give up their places.
    pub fn sweep(&mut self, budget_is_scarce: bool, retiring: &BTreeSet<SessionId>, call: &mut Call<'_>) {
        let is_pressed =
            std::mem::take(&mut self.was_pressed) || self.channels.iter().any(|(_, channel)| channel.is_waiting());
        let (mut look_again, mut is_stuck) = (false, false);
        for (index, channel) in &mut self.channels {
            let was_active = std::mem::take(&mut channel.is_active);
            // Once its message is complete, only the consumer can free a reservation.
            let hogs_reservation = self.reservations.is_contested(index) && channel.queued_on_reservation == 0;
            let hogs_loan = channel.window.has_spare() && (is_pressed || budget_is_scarce);
            let (hogs, spare) = (hogs_reservation || hogs_loan, self.load.spare_of(channel, call.now));
            look_again |= spare == Spare::Earned || was_active && (hogs || spare == Spare::Stale);
            let recalls = spare == Spare::Stale || hogs && !was_active;
            let retires = channel.may_be_retired(call.now) && retiring.contains(&channel.session);
            if retires || recalls && channel.has_had_a_grant() {
                channel.grant.recalls += u64::from(recalls);
                channel.grant.is_retired |= retires;
                channel.post_grant(call);
            }
            if hogs_reservation && !was_active {
                self.reservations.set_aside(index);
            }
            is_stuck |= channel.is_waiting() && channel.queued > 0;
        }
        self.reserve_next(self.is_hungry, call);
        let was_taken_from = std::mem::take(&mut self.was_taken_from);
        if is_stuck && !self.watermark.is_paused() {
            look_again |= was_taken_from;
            let crossing = (!was_taken_from).then(|| self.watermark.saturate(self.load.level));
            self.cross(crossing.flatten(), call);
        }
        if look_again {
            call.request_sweep();
        }
    }
}
