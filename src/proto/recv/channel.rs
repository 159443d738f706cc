//! The receiving end of one channel.

use super::estimate::Estimate;
use super::items::{Item, Items, Origin};
use super::notices::SessionId;
use super::places::Use;
use super::reservations::Turn;
use super::server::{Call, Common};
use super::window::{Allowance, Share, Window};
use crate::alignment::Alignment;
use crate::id::ChannelId;
use crate::pool::BufferPool;
use crate::proto::data::{Data, Passed};
use crate::stats::{ChannelStats, SessionLabel, Stopwatch, Traffic};
use crate::wire::{
    ChannelNumber, Grant, LinkMessage, MARKER_WINDOW, Payment, Tenure, Ticket, WireError, marker_cost, messages,
    require,
};
use bytes::Bytes;
use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// A waiting sender hears this often that its consumer is at work, even if that has earned it no credit yet.
const SIGN_OF_WORK: Duration = Duration::from_millis(100);

/// A shared channel's first message may need round trips to get credit. Retired sooner, it could start over for ever.
const TIME_FOR_FIRST_MESSAGE: Duration = Duration::from_secs(1);

/// Finds a channel in its task, and finds nothing once the channel is gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Key {
    pub(super) index: usize,
    pub(super) channel: ChannelId,
}

/// What a session brings to a channel.
pub(crate) enum Arrival<'a> {
    /// A run that is copied, to join the one before it.
    ShortRun {
        run: &'a [u8],
        count: usize,
    },
    Run(Data),
    Begin {
        len: usize,
        payment: Payment,
    },
    /// The message that was begun.
    Complete(Bytes),
    Marker(Bytes),
    Blocked {
        ticket: Ticket,
        len: usize,
        backlog: u64,
    },
    Forfeit(u64),
    Urgent(Bytes),
    Progress(u64),
}

impl Arrival<'_> {
    /// Whether it leaves the channel's request, and its reservation, as they are.
    pub(super) fn is_signal(&self) -> bool {
        matches!(self, Self::Urgent(_) | Self::Progress(_))
    }
}

/// What a channel gives its consumer.
pub(crate) enum Taken {
    Item(Item),
    Urgent { payload: Bytes, passed: Vec<Passed> },
}

impl Taken {
    /// It may copy, so call it with no lock held.
    pub fn align(&mut self, alignment: Alignment, pool: &BufferPool) {
        match self {
            _ if alignment == Alignment::NONE => {}
            Self::Item(Item::Data(data, _)) => data.align(alignment, pool),
            Self::Item(_) => {}
            Self::Urgent { passed, .. } => {
                for part in passed {
                    if let Passed::Data(data) = part {
                        data.align(alignment, pool);
                    }
                }
            }
        }
    }
}

/// What the channel's sender is doing, as far as the server knows.
///
/// | State | Entered on | Left on |
/// |---|---|---|
/// | `Flowing` | `Open`, and any record that the rows below do not name | |
/// | `Asking` | `Blocked` | The task's reservation, or any record |
/// | `AskingForMarker` | `Blocked` with no backlog | Any record |
/// | `Reserved` | The task's reservation | Any record. All but its `Begin` give the reservation up. |
/// | `Receiving` | `Begin` | The last `Fragment`, or `End` as lost. Any other record is a violation. |
/// | `Ended` | `End`, or the end of the session | The channel is gone when its consumer has taken the end. |
///
/// `Urgent`, `Progress` and `Tenure` change no state, and all but `Progress` may also come between fragments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Flowing,
    Asking { ticket: Ticket, len: usize },
    AskingForMarker,
    Reserved { len: usize },
    Receiving(Payment),
    Ended,
}

pub(super) struct RecvChannel {
    pub origin: Origin,
    pub session: SessionId,
    pub number: ChannelNumber,
    /// As of its opening or its end. While the session lives, that has a later one.
    pub label: SessionLabel,
    pub state: State,
    pub tenure: Tenure,
    /// How its place is counted.
    pub place: Use,
    /// Until its consumer first takes from it, or a sweep finds nothing there to take.
    pub is_unread: bool,
    pub window: Window,
    pub markers: Allowance<MARKER_WINDOW>,
    pub urgent_credit: Allowance<MARKER_WINDOW>,
    pub items: Items,
    /// Each urgent marker, after the value of `accepted` at its arrival.
    pub urgent: VecDeque<(u64, Bytes)>,
    /// Messages and markers given to the consumer.
    pub taken: u64,
    /// The credit that the progress in `items` took.
    queued_progress: u64,
    /// The cost of the data in `items`.
    pub queued: u64,
    /// The part of it that a reservation paid for, not the window.
    pub queued_on_reservation: u64,
    /// Messages and markers taken from the wire.
    pub accepted: u64,
    pub traffic: Traffic,
    /// Runs while the sender waits for credit.
    pub blocked: Stopwatch,
    last_credit: Option<Instant>,
    pub estimate: Estimate,
    /// What its sender has been told, but for the limits.
    pub grant: Grant,
    /// Its part of its session's loans.
    counted_loan: u64,
    /// Its place in the line for the task's reservation.
    pub turn: Option<Turn>,
    /// Since when a marker has held it.
    pub held_since: Option<Instant>,
    /// Whether an earlier channel of the same session and source has yet to deliver its end.
    pub is_behind: bool,
    /// Whether it is in the task's line for an ordinary turn.
    pub is_listed: bool,
    pub is_listed_as_urgent: bool,
    /// The turns that it sits out for its last delivery.
    pub turns_owed: u64,
    /// Whether it counts among those that share the task's capacity.
    pub is_borrowing: bool,
    /// Whether anything has arrived or been granted since the last sweep.
    pub is_active: bool,
}

impl RecvChannel {
    pub fn new(origin: Origin, session: SessionId, number: ChannelNumber, label: SessionLabel, window: Window) -> Self {
        Self {
            origin,
            session,
            number,
            label,
            state: State::Flowing,
            tenure: Tenure::Leased,
            place: Use::Backlog,
            is_unread: true,
            window,
            markers: Allowance::granted(),
            urgent_credit: Allowance::granted(),
            items: Items::default(),
            urgent: VecDeque::new(),
            taken: 0,
            queued_progress: 0,
            queued: 0,
            queued_on_reservation: 0,
            accepted: 0,
            traffic: Traffic::default(),
            blocked: Stopwatch::default(),
            last_credit: None,
            estimate: Estimate::default(),
            grant: Grant::default(),
            counted_loan: 0,
            turn: None,
            held_since: None,
            is_behind: false,
            is_listed: false,
            is_listed_as_urgent: false,
            turns_owed: 0,
            is_borrowing: false,
            is_active: false,
        }
    }

    pub fn is_held(&self) -> bool {
        self.held_since.is_some()
    }

    pub fn is_deliverable(&self) -> bool {
        !self.is_held() && !self.is_behind
    }

    /// An urgent marker passes a held one, but not an earlier channel, whose messages its view could not show.
    pub fn has_urgent_turn(&self) -> bool {
        !self.urgent.is_empty() && !self.is_behind
    }

    /// The part of its window that `items` take.
    pub fn queued_on_credit(&self) -> u64 {
        self.queued - self.queued_on_reservation + self.queued_progress
    }

    /// Its part of the task's size.
    pub fn size(&self) -> u64 {
        if self.state != State::Ended { self.window.size() } else { 0 }
    }

    /// Its part of the task's level.
    pub fn level(&self) -> u64 {
        if self.is_held() { 0 } else { self.queued }
    }

    /// Whether the sender waits for credit that only the consumer's pace withholds.
    pub fn is_waiting(&self) -> bool {
        self.is_deliverable() && self.window.is_blocked()
    }

    /// Whether the sender waits for credit of either kind.
    pub fn is_blocked(&self) -> bool {
        self.window.is_blocked() || self.state == State::AskingForMarker
    }

    /// Checks `arrival` against the state and the credit, and queues what it brings, which it returns the size of.
    pub fn accept(&mut self, arrival: Arrival<'_>, now: Instant) -> Result<Traffic, WireError> {
        if !arrival.is_signal() && self.window.is_blocked() {
            self.window.withdraw_demand();
        }
        let mut data = Traffic::default();
        self.state = match (self.state, arrival) {
            (_, Arrival::Urgent(payload)) => {
                self.urgent_credit.receive(marker_cost(&payload))?;
                self.urgent.push_back((self.accepted, payload));
                return Ok(data);
            }
            (State::Receiving(payment), Arrival::Complete(payload)) => {
                let message = Data::Message(payload);
                data = Traffic { messages: 1, bytes: message.cost() };
                self.queued_on_reservation += if payment == Payment::Reservation { data.bytes } else { 0 };
                self.items.push(Item::Data(message, payment), now);
                State::Flowing
            }
            (State::Receiving(_) | State::Ended, _) | (_, Arrival::Complete(_)) => {
                return Err(WireError::Violation("a message in fragments was interrupted"));
            }
            (_, Arrival::Progress(time)) => {
                let cost = self.window.receive_progress();
                self.estimate.note_progress(cost);
                self.queued_progress += cost;
                self.items.push_progress(time, cost, now);
                return Ok(data);
            }
            (state, Arrival::Begin { len, payment }) => {
                match payment {
                    Payment::Credit => self.window.receive(messages::encoded_len(len) as u64)?,
                    Payment::Reservation => {
                        require(state == State::Reserved { len }, "a message was begun without its reservation")?;
                    }
                }
                State::Receiving(payment)
            }
            (_, Arrival::ShortRun { run, count }) => {
                data = Traffic { messages: count as u64, bytes: run.len() as u64 };
                self.window.receive(data.bytes)?;
                self.items.join(run, count, now);
                State::Flowing
            }
            (_, Arrival::Run(run)) => {
                data = Traffic { messages: run.count() as u64, bytes: run.cost() };
                self.window.receive(data.bytes)?;
                self.items.push(Item::Data(run, Payment::Credit), now);
                State::Flowing
            }
            (_, Arrival::Marker(payload)) => {
                self.markers.receive(marker_cost(&payload))?;
                self.accepted += 1;
                self.items.push(Item::Marker(payload), now);
                State::Flowing
            }
            (_, Arrival::Blocked { backlog: 0, len: 0, .. }) => State::AskingForMarker,
            (_, Arrival::Blocked { ticket, len, backlog }) => {
                self.window.demand(messages::encoded_len(len) as u64, backlog);
                State::Asking { ticket, len }
            }
            (_, Arrival::Forfeit(credit)) => {
                self.window.forfeit(credit)?;
                State::Flowing
            }
        };
        self.is_active = true;
        self.accepted += data.messages;
        self.traffic += data;
        self.queued += data.bytes;
        Ok(data)
    }

    /// The next item, whose credit is then owed to the sender. A marker holds the channel.
    pub fn take(&mut self, now: Instant) -> Option<Item> {
        let item = self.items.pop()?;
        self.is_unread = false;
        match &item {
            Item::Data(data, payment) => {
                self.queued -= data.cost();
                self.taken += data.count() as u64;
                match payment {
                    Payment::Credit => self.window.consume(data.cost()),
                    Payment::Reservation => self.queued_on_reservation = 0,
                }
            }
            Item::Marker(payload) => {
                self.markers.consume(marker_cost(payload));
                self.taken += 1;
                self.held_since = Some(now);
            }
            Item::Progress { cost, .. } => {
                self.queued_progress -= cost;
                self.window.consume(*cost);
            }
            Item::End(_) => {}
        }
        Some(item)
    }

    /// The next urgent marker, with what had arrived before it and is still queued.
    pub fn take_urgent(&mut self, call: &mut Call<'_>) -> Option<Taken> {
        let (accepted, payload) = self.urgent.pop_front()?;
        self.urgent_credit.consume(marker_cost(&payload));
        if self.urgent_credit.grant() {
            self.post_grant(call);
        }
        Some(Taken::Urgent { payload, passed: self.items.view((accepted - self.taken) as usize) })
    }

    pub fn has_had_a_grant(&self) -> bool {
        self.last_credit.is_some()
    }

    pub fn may_be_retired(&self, now: Instant) -> bool {
        let has_had_its_turn = |last| self.accepted > 0 || now >= last + TIME_FOR_FIRST_MESSAGE;
        self.tenure == Tenure::Shared && !self.grant.is_retired && self.last_credit.is_some_and(has_had_its_turn)
    }

    pub fn is_owed_a_sign(&self, now: Instant) -> bool {
        self.is_blocked() && self.last_credit.is_none_or(|last| now >= last + SIGN_OF_WORK)
    }

    /// Takes the round trip, if what has just arrived needed the grant that is being timed.
    pub fn conclude_probe(&mut self, call: &mut Call<'_>) {
        let paid_up_to = (self.state != State::Receiving(Payment::Reservation)).then(|| self.window.received());
        if let Some(sample) = self.estimate.end_probe(paid_up_to, call.now) {
            self.estimate.learn_round_trip(Some(sample), call.server.common().remotes.get(self.session));
        }
    }

    /// Call it after the window's loan may have changed.
    pub fn count_loan(&mut self, call: &mut Call<'_>) {
        let (old, new) = (std::mem::replace(&mut self.counted_loan, self.window.loan()), self.window.loan());
        if old != new
            && let Some(remote) = call.server.common().remotes.get(self.session)
        {
            remote.loans = remote.loans - old + new;
        }
    }

    /// Call it after its tenure or its hold may have changed.
    pub fn count_place(&mut self, call: &mut Call<'_>) {
        let new = match self.tenure {
            Tenure::Leased => Use::Leased,
            // A consumer that holds a marker may be waiting for a channel that has no place yet.
            Tenure::Finished if !self.is_held() => Use::Backlog,
            Tenure::Shared if self.is_unread => Use::Backlog,
            Tenure::Finished | Tenure::Shared => Use::Other,
        };
        let old = std::mem::replace(&mut self.place, new);
        if old != new {
            let Common { places, remotes, .. } = call.server.common();
            places.recount((self.origin.target, self.session), (old, new), remotes, call.wakes);
        }
    }

    pub fn post_share(&mut self, share: &Share, call: &mut Call<'_>) {
        // Rounded, so that it seldom changes.
        let window = self.window.size().next_power_of_two();
        self.grant.window = (share.is_timed || self.grant.window.is_some()).then_some(window);
        (self.grant.lead, self.is_active, self.last_credit) = (share.lead, true, Some(call.now));
        self.post_grant(call);
    }

    pub fn post_grant(&mut self, call: &mut Call<'_>) {
        if self.state != State::Ended {
            let (data, markers, urgent) = (self.window.limit(), self.markers.limit(), self.urgent_credit.limit());
            call.post(self.session, LinkMessage::Grant(self.number, Grant { data, markers, urgent, ..self.grant }));
        }
    }

    pub fn stats(&self, session: SessionLabel, now: Instant) -> ChannelStats {
        ChannelStats {
            channel: self.origin.channel,
            tag: session.tag(self.number.0),
            peer: session.peer,
            remote: self.origin.peer.clone(),
            source: self.origin.source,
            target: self.origin.target,
            messages: self.traffic.messages,
            bytes: self.traffic.bytes,
            queued_bytes: self.queued,
            credit: self.window.unused(),
            blocked: self.blocked.total(now),
            stalled: self.blocked.current(now),
            held: self.is_held(),
            held_for: self.held_since.map_or(Duration::ZERO, |since| now.saturating_duration_since(since)),
        }
    }
}
