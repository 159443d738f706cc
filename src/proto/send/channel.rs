//! The sending end of one channel.

use super::backlog::{Backlog, Position, Stop};
use super::buffers::{Budget, Buffers, Ledger};
use super::credit::SendCredit;
use super::outcome::{ChannelRef, Loss};
use super::signals::Serial;
use super::sink::Sink;
use crate::error::Shortfall;
use crate::id::{ChannelId, TaskId};
use crate::peer::Peer;
use crate::reason::LostReason;
use crate::stats::{ChannelStats, SessionLabel, Stopwatch, Traffic};
use crate::wake::{WaitList, Wakes};
use crate::wire::{ChannelNumber, Ending, Limits, Record, Tenure, messages};
use std::time::{Duration, Instant};

/// How far a channel has come with the server. Its user can end it, and it can fail, in any state.
///
/// | State | May send | Goes on to |
/// |---|---|---|
/// | `Unopened` | `Open`, once it has a place | `Flowing` if that came with credit, or else `AwaitingQueue` |
/// | `AwaitingQueue` | `Tenure`, and `End` as lost | `Flowing` on a `Grant` |
/// | `Flowing` | Data, markers, signals, `Blocked`, `Forfeit`, and `End` once all else is sent | `Ended` with its `End` |
/// | `Ended` | Nothing | It is forgotten when the `End` is acknowledged. |
///
/// A `Refuse` makes the client forget it in any state after `Unopened`, and answer with `Dismiss`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Unopened,
    AwaitingQueue,
    Flowing,
    Ended,
}

pub(super) struct SendChannel {
    pub name: ChannelRef,
    id: ChannelId,
    pub source: TaskId,
    pub target: TaskId,
    pub state: State,
    /// Set once the channel takes nothing more.
    pub ending: Option<Ending>,
    /// Whether a `Channel` has its writer.
    pub is_leased: bool,
    /// The tenure that the server knows of.
    pub told_tenure: Tenure,
    /// Whether it was made while its client was crowded. It then takes nothing until it has a place.
    pub waits_for_place: bool,
    /// The items that sinks queued without room, and then left behind.
    pub left_by_sinks: Ledger,
    /// How often the server has asked for unused credit.
    pub recalls: u64,
    last_sent: Option<Instant>,
    pub backlog: Backlog,
    pub buffers: Buffers,
    pub credit: SendCredit,
    pub confirmed: Position,
    /// Someone waits for this position, so its acknowledgement should not be delayed.
    pub awaited: Position,
    /// The length of a message that was refused for want of credit, which the channel asks for on its behalf.
    pub refused_len: Option<usize>,
    /// The place and length of the last message whose send was cancelled.
    withdrawn: Option<(Position, usize)>,
    /// Whether the writer has been given room for a message that it is still copying.
    pub is_copying: bool,
    /// Whether the channel owes the server a `Forfeit`.
    pub is_recalled: bool,
    /// Whether its last turn ended for want of credit.
    pub is_out_of_credit: bool,
    /// Whether it is in the client's round.
    pub is_listed: bool,
    /// Its part of the client's count of bytes that are ready to go.
    pub ready_bytes: u64,
    /// Its position when the client last looked for idle chunks.
    last_seen: Position,
    pub waiters: WaitList,
    pub blocked: Stopwatch,
    pub stalled: Stopwatch,
}

/// When a channel wants its next turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Next {
    /// It has more to send.
    Now,
    /// Its writer may append without a word, so the connection has to come back by itself.
    Later,
    /// Its writer or the server will say when.
    WhenTold,
    /// A queued message is above the server's limit.
    Fail,
}

/// What one turn did.
pub(super) struct Turn {
    pub next: Next,
    /// The position that the frame's acknowledgement confirms, if it has moved.
    pub sent: Option<Position>,
    /// The same for its signals.
    pub sent_signals: Option<Serial>,
    pub data: Traffic,
    pub wants_ack: bool,
}

impl SendChannel {
    pub fn new(number: ChannelNumber, source: TaskId, target: TaskId) -> Self {
        Self {
            name: ChannelRef::new(number),
            id: ChannelId::next(),
            source,
            target,
            state: State::Unopened,
            ending: None,
            is_leased: false,
            waits_for_place: false,
            told_tenure: Tenure::Leased,
            left_by_sinks: Ledger::default(),
            recalls: 0,
            last_sent: None,
            backlog: Backlog::default(),
            buffers: Buffers::default(),
            credit: SendCredit::default(),
            confirmed: 0,
            awaited: 0,
            refused_len: None,
            withdrawn: None,
            is_copying: false,
            is_recalled: false,
            is_out_of_credit: false,
            is_listed: false,
            ready_bytes: 0,
            last_seen: 0,
            waiters: WaitList::default(),
            blocked: Stopwatch::default(),
            stalled: Stopwatch::default(),
        }
    }

    pub fn tenure(&self) -> Tenure {
        match self.ending {
            Some(_) => Tenure::Finished,
            None if self.is_leased => Tenure::Leased,
            None => Tenure::Shared,
        }
    }

    /// Whether it has accepted nothing, not even its end.
    pub fn is_unused(&mut self) -> bool {
        self.appended() == 0 && self.backlog.is_empty() && !self.is_copying
    }

    pub fn has_failed(&self) -> bool {
        self.name.loss().is_some()
    }

    /// How much more it should take. `None` if more data would only wait: it would leave no sooner, delay the next
    /// marker, and go cold in memory.
    pub fn room(&self, budget: &Budget) -> Option<u64> {
        let unsent = self.backlog.unsent_bytes();
        match self.buffers.window {
            Some(_) => self.credit.room_beyond(unsent),
            None => self.credit.room_beyond(unsent.saturating_sub(budget.guaranteed())).map(|_| u64::MAX),
        }
    }

    /// Whether a notice could let it send or ask something.
    pub fn waits_for_server(&self) -> bool {
        let is_stuck = !self.is_listed && (!self.backlog.is_empty() || self.ending.is_some());
        is_stuck || self.refused_len.is_some() || self.is_recalled
    }

    /// Lets its senders try again.
    pub fn wake(&mut self, now: Instant, wakes: &mut Wakes) {
        self.blocked.run_if(false, now);
        self.waiters.wake_all(wakes);
    }

    /// The position of the last thing accepted.
    pub fn appended(&mut self) -> Position {
        self.backlog.collect();
        self.backlog.appended() + u64::from(self.ending.is_some())
    }

    pub fn sent(&self) -> Position {
        self.backlog.sent() + u64::from(self.state == State::Ended)
    }

    pub fn shortfall(&mut self) -> Shortfall {
        self.backlog.collect();
        let sent = self.backlog.sent();
        Shortfall { not_sent: self.backlog.appended() - sent, unconfirmed: sent.saturating_sub(self.confirmed) }
    }

    /// Takes the open chunk from the writer. Its memory comes free when its messages are confirmed.
    pub fn close_chunk(&mut self, budget: &mut Budget) {
        self.backlog.seal();
        self.buffers.close_chunk(self.backlog.appended());
        self.buffers.release(self.confirmed, budget);
    }

    /// Closes an open chunk above `keep` bytes if nothing was sent since the last call. Says whether one is left.
    pub fn trim(&mut self, keep: usize, budget: &mut Budget) -> bool {
        if self.backlog.open_chunk().is_none_or(|chunk| chunk.capacity() <= keep) {
            return false;
        }
        let position = self.appended();
        let is_idle = std::mem::replace(&mut self.last_seen, position) == position;
        if is_idle {
            self.close_chunk(budget);
        }
        !is_idle
    }

    /// A send of `len` bytes has stopped waiting, so the server need not keep room for it.
    ///
    /// A message that is withdrawn twice is being retried. Its request then stands until the server recalls it, or a
    /// caller that gives up more often than once per round trip would never get its reservation.
    pub fn withdraw(&mut self, len: usize) {
        let message = (self.appended(), len);
        let is_retried = self.withdrawn.replace(message) == Some(message);
        if !is_retried && self.refused_len.take_if(|refused| *refused == len).is_some() {
            // The forfeit voids the request on both sides.
            self.is_recalled |= self.state == State::Flowing;
        }
    }

    /// It takes nothing more.
    pub fn end(&mut self, ending: Ending) {
        if let Ending::Lost(reason) = &ending {
            self.name.set_lost_reason(reason);
        }
        (self.ending, self.refused_len) = (Some(ending), None);
    }

    /// Gives up on all that is not confirmed. `accepted` is the server's own count, if it is known.
    ///
    /// Returns what the client has to report, which is nothing if the server holds all that matters.
    pub fn fail(
        &mut self,
        reason: &LostReason,
        accepted: Position,
        budget: &mut Budget,
        wakes: &mut Wakes,
    ) -> Option<Shortfall> {
        let unsent = self.backlog.discard();
        wakes.call(move || drop(unsent));
        self.confirmed = self.confirmed.max(accepted.min(self.backlog.sent()));
        let shortfall = self.shortfall();
        let end_is_lost = self.ending == Some(Ending::Finished) && self.confirmed <= self.backlog.appended();
        let signal_is_lost = self.backlog.signals.confirmed < self.backlog.signals.accepted();
        // A consumer that took every message and then dropped its queue has no use for those.
        let is_loss = !shortfall.is_empty() || (end_is_lost || signal_is_lost) && *reason != LostReason::QueueDropped;
        // A later flush waits for `last`, and so learns of a lost signal too.
        let last = self.appended() + u64::from(signal_is_lost);
        let (confirmed, confirmed_signals) =
            if is_loss { (self.confirmed, self.backlog.signals.confirmed) } else { (last, Serial::ALL) };
        self.name.set_loss(Loss { reason: reason.clone(), confirmed, last, confirmed_signals, shortfall });
        self.end(Ending::Lost(reason.clone()));
        self.buffers.close_chunk(0);
        self.buffers.release(Position::MAX, budget);
        (is_loss && !self.name.is_aborted()).then_some(shortfall)
    }

    /// Writes what the channel can send now. For `linger` after its last data, its writer is not asked to announce
    /// the next message, which in a stream would cost a lock for each channel in each frame.
    pub fn write(
        &mut self,
        sink: &mut impl Sink,
        limits: &Limits,
        linger: Option<Duration>,
        now: Instant,
        wakes: &mut Wakes,
    ) -> Turn {
        let (before, signals_before, room_before) = (self.sent(), self.backlog.signals.sent(), sink.room());
        self.backlog.collect();
        self.forget_overtaken_retry(now, wakes);
        let unsent = self.backlog.unsent_bytes();
        let mut gone = Vec::new();
        let stop = self.backlog.write(self.name.number, sink, &mut self.credit, limits.max_message_size, &mut gone);
        if !gone.is_empty() {
            wakes.call(move || drop(gone));
        }
        let data = Traffic { messages: self.sent() - before, bytes: unsent - self.backlog.unsent_bytes() };
        let sent_signals = Some(self.backlog.signals.sent()).filter(|sent| *sent > signals_before);
        let wrote_data = self.sent() > before || sink.room() < room_before && sent_signals.is_none();
        // A channel that is using its credit need not give it back.
        let must_forfeit = std::mem::take(&mut self.is_recalled) && !wrote_data && !self.is_copying;
        match stop {
            Stop::NoCredit { len } => self.ask_for(len, self.backlog.unsent_bytes(), sink),
            // A request would void a reservation, and may not come between fragments.
            Stop::NoMarkerCredit if self.backlog.signals.has_urgent() => {}
            // With no backlog, this asks for nothing. It lets the server's statistics show the stall.
            Stop::NoMarkerCredit => self.ask_for(0, 0, sink),
            Stop::Empty => self.write_after_data(must_forfeit, sink, limits, now, wakes),
            Stop::SinkFull | Stop::TooLarge => {}
        }
        let tenure = self.tenure();
        if matches!(self.state, State::AwaitingQueue | State::Flowing) && self.told_tenure != tenure {
            sink.record(&Record::Tenure { channel: self.name.number, tenure });
            self.told_tenure = tenure;
        }

        if wrote_data {
            self.stalled.restart(now);
            self.last_sent = Some(now);
        }
        let lingers = linger.zip(self.last_sent).is_some_and(|(linger, last)| wrote_data || now < last + linger);
        let awaits_reservation = self.refused_len.is_some_and(|len| !self.credit.is_reserved(len));
        self.is_out_of_credit = matches!(stop, Stop::NoCredit { .. } | Stop::NoMarkerCredit);
        self.stalled.run_if(awaits_reservation || self.is_out_of_credit, now);
        let next = match stop {
            Stop::SinkFull => Next::Now,
            Stop::TooLarge => Next::Fail,
            Stop::NoCredit { .. } | Stop::NoMarkerCredit => Next::WhenTold,
            Stop::Empty if lingers && self.ending.is_none() => Next::Later,
            // The last look comes after the watch is set, so that each message is either seen or announced.
            Stop::Empty => match (self.backlog.watch(), self.backlog.is_empty()) {
                (_, false) => Next::Now,
                (false, true) => Next::Later,
                (true, true) => Next::WhenTold,
            },
        };
        let sent = self.sent();
        let is_awaited = self.confirmed < self.awaited.min(sent) || self.backlog.signals.wants_ack();
        let wants_ack = self.has_failed() || stop != Stop::SinkFull && is_awaited;
        Turn { next, sent: (sent > before).then_some(sent), sent_signals, data, wants_ack }
    }

    /// With nothing left in the backlog: the end, a forfeit, or a request for the message that was refused.
    fn write_after_data(
        &mut self,
        must_forfeit: bool,
        sink: &mut impl Sink,
        limits: &Limits,
        now: Instant,
        wakes: &mut Wakes,
    ) {
        let channel = self.name.number;
        if let Some(ending) = &self.ending {
            // A clean end waits for the task's queue, as data does.
            let may_end = match self.state {
                State::Flowing => true,
                State::AwaitingQueue => *ending != Ending::Finished,
                State::Unopened | State::Ended => false,
            };
            if may_end {
                sink.record(&Record::End { channel, ending: ending.clone() });
                self.state = State::Ended;
            }
            return;
        }
        if must_forfeit && self.state == State::Flowing {
            let kept = if self.buffers.window.is_some() { 0 } else { limits.guaranteed_window as u64 };
            sink.record(&Record::Forfeit { channel, credit: self.credit.forfeit(kept) });
        } else if let Some(len) = self.refused_len {
            let cost = messages::encoded_len(len) as u64;
            // It may have been refused before the server's limit was known. The next attempt will say so.
            if cost > self.credit.available() && len <= limits.max_message_size {
                return self.ask_for(len, cost, sink);
            }
        } else {
            return;
        }
        // The sender can go on now, or else asks again.
        self.refused_len = None;
        self.wake(now, wakes);
    }

    fn ask_for(&mut self, len: usize, backlog: u64, sink: &mut impl Sink) {
        if self.state == State::Flowing
            && let Some(ticket) = self.credit.request(len)
        {
            sink.record(&Record::Blocked { channel: self.name.number, ticket, len, backlog });
        }
    }

    /// A sender that has queued something else since it withdrew a message is no longer retrying that one.
    fn forget_overtaken_retry(&mut self, now: Instant, wakes: &mut Wakes) {
        if let Some((_, len)) = self.withdrawn.take_if(|(place, _)| *place < self.backlog.appended())
            && self.refused_len.take_if(|refused| *refused == len).is_some()
        {
            self.wake(now, wakes);
        }
    }

    pub fn stats(&mut self, session: SessionLabel, server: &Peer, now: Instant) -> ChannelStats {
        self.backlog.collect();
        ChannelStats {
            channel: self.id,
            tag: session.tag(self.name.number.0),
            peer: session.peer,
            remote: server.clone(),
            source: self.source,
            target: self.target,
            messages: self.backlog.traffic().messages,
            bytes: self.backlog.traffic().bytes,
            queued_bytes: self.backlog.unsent_bytes(),
            credit: self.credit.available(),
            blocked: self.blocked.total(now),
            stalled: self.stalled.current(now),
            held: false,
            held_for: Duration::ZERO,
        }
    }
}
