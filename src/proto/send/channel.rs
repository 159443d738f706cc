//! The sending end of one channel. A call that is pending has queued nothing.

use super::backlog::{Backlog, Stop, Unsent};
use super::buffers::{Budget, Buffers, Ledger, SMALLEST_CHUNK, Shortage, largest_chunk};
use super::credit::SendCredit;
use super::message::Message;
use super::outcome::{ChannelRef, Health, Loss, Losses, Point, Position, Receipt};
use super::schedule::{Listing, Need, Schedule};
use super::sink::Sink;
use super::targets::Targets;
use crate::chunk::{Appended, Appender, Chunk};
use crate::config::LinkConfig;
use crate::error::{Error, FlushError, Shortfall};
use crate::id::{ChannelId, TaskId};
use crate::peer::Peer;
use crate::pool::BufferPool;
use crate::proto::log::{self, ChannelName};
use crate::reason::LostReason;
use crate::stats::{ChannelStats, Stopwatch, Traffic};
use crate::wake::{Wait, WaitList, Wakes};
use crate::wire::{ChannelNumber, Ending, Grant, MAX_MARKER_LEN, PROGRESS_COST, Record, Tenure, marker_cost, messages};
use bytes::Bytes;
use std::collections::BTreeSet;
use std::task::Poll;
use std::time::{Duration, Instant};

/// A chunk above the smallest is taken from a writer that has been idle for one to two of these.
pub(super) const TRIM_INTERVAL: Duration = Duration::from_millis(500);

/// What all the channels of a client share.
pub(super) struct Common {
    pub schedule: Schedule,
    pub budget: Budget,
    pub targets: Targets,
    /// The channels whose urgent markers may have credit.
    pub urgent: BTreeSet<ChannelNumber>,
    /// When to look for chunks and reservations whose writers have gone idle.
    pub next_trim: Option<Instant>,
    /// The lower of the two sides' limits, as far as it is known.
    pub max_message_size: usize,
    /// Until the first dial has an outcome, the senders that wait to learn the server's size limit.
    pub awaiting_limits: Option<WaitList>,
    /// The server's, once there is a session.
    pub guaranteed_window: Option<u64>,
    pub losses: Losses,
    pub lets_consumers_cancel: bool,
    pub health: Health,
    pub server: Peer,
}

/// The circumstances of one call on a channel.
pub(crate) struct Visit<'a> {
    pub(super) now: Instant,
    pub(super) wakes: &'a mut Wakes,
    pub(super) common: &'a mut Common,
}

/// The message for which a chunk is opened.
#[derive(Clone, Copy)]
pub(crate) enum First<'a> {
    Payload(&'a [u8]),
    /// The writer has yet to write a message of this length.
    Room(usize),
}

/// How far a channel has come with the server. Its user can end it, and it can fail, in any state.
///
/// | State | May send | Goes on to |
/// |---|---|---|
/// | `Unopened` | `Open`, once it has a place | `Flowing` if that came with credit, or else `AwaitingQueue` |
/// | `AwaitingQueue` | `Tenure`, and `End` as lost | `Flowing` on a `Grant` |
/// | `Flowing` | Anything, and `End` once all else is sent | `Ended` with its `End` |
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

/// What one pass over the channels has written.
#[derive(Default)]
pub(crate) struct Filled {
    pub receipts: Vec<Receipt>,
    pub wants_ack: bool,
    /// Whether another frame is due at once.
    pub has_more: bool,
    pub(super) data: Traffic,
}

pub(crate) struct SendChannel {
    name: ChannelRef,
    id: ChannelId,
    source: TaskId,
    target: TaskId,
    state: State,
    /// Set once the channel takes nothing more.
    ending: Option<Ending>,
    /// Whether a `Channel` has its writer.
    is_leased: bool,
    told_tenure: Tenure,
    /// Whether it was made while its client was crowded. It then takes nothing until it has a place.
    waits_for_place: bool,
    listing: Listing,
    backlog: Backlog,
    buffers: Buffers,
    /// The items that sinks queued without room, and then left behind.
    left_by_sinks: Ledger,
    credit: SendCredit,
    confirmed: Point,
    /// Someone waits for this, so its acknowledgement should not be delayed.
    awaited: Point,
    /// The length of a message that was refused for want of credit, which the channel asks for on its behalf.
    refused_len: Option<usize>,
    /// The place and length of the last message whose send was cancelled.
    withdrawn: Option<(Position, usize)>,
    /// Whether the writer has been given room for a message that it is still copying.
    is_copying: bool,
    /// How often the server has asked for unused credit, and whether it is owed a `Forfeit`.
    recalls: u64,
    is_recalled: bool,
    /// Whether its last turn ended for want of credit.
    is_out_of_credit: bool,
    /// Whether its writer waits for its next turn.
    is_ahead: bool,
    /// Whether its writer has filled a chunk since the timer last looked.
    has_filled_a_chunk: bool,
    /// Its position when the client last looked for idle chunks.
    last_seen: Position,
    waiters: WaitList,
    blocked: Stopwatch,
    stalled: Stopwatch,
}

fn check_marker(payload: &[u8]) -> Result<(), Error> {
    let too_large = || Error::too_large(payload.len(), MAX_MARKER_LEN, "Marker::MAX_SIZE");
    (payload.len() <= MAX_MARKER_LEN).then_some(()).ok_or_else(too_large)
}

/// What the writer calls, while the channel still takes messages.
impl SendChannel {
    /// Closes the open chunk, and opens another that begins with `first`.
    pub fn start_chunk(
        &mut self,
        first: First<'_>,
        pool: &BufferPool,
        wait: Wait<'_>,
        visit: &mut Visit<'_>,
    ) -> Poll<Result<Appender, Error>> {
        let len = match first {
            First::Payload(payload) => payload.len(),
            First::Room(len) => len,
        };
        let filled = self.backlog.open_chunk().map_or(0, Chunk::capacity);
        self.close_chunk(&mut visit.common.budget);
        if filled > 0 {
            self.has_filled_a_chunk = true;
            self.offer_data(visit);
        }
        let room = match self.room(len, visit) {
            Ok(room) => usize::try_from(room).unwrap_or(usize::MAX),
            Err(wants_credit_for) => return self.refuse(Shortage::Channel, wants_credit_for, wait, visit),
        };
        let Common { budget, schedule, next_trim, .. } = visit.common;
        let largest = largest_chunk(budget.guaranteed() as usize);
        // Chunks grow with what is in flight. They also grow with use, since each new one takes the client's lock.
        let grown = (self.buffers.closed_bytes() as usize).max((2 * filled).min(largest / 4));
        let least = (4 * messages::encoded_len(len)).max(SMALLEST_CHUNK);
        let wanted = grown.min(schedule.chunk_size()).min(room).max(least).next_power_of_two();
        let mut admit = |size: usize| {
            let has_credit = self.backlog.is_covered_with(size as u64, &self.credit);
            self.buffers.admit(size as u64, has_credit, self.credit.window(), budget).map(|()| size)
        };
        // If even a small one finds no room, the guaranteed buffer is full of the channel's own data. That will make
        // room when it is acknowledged, so there is no need to ask for credit.
        let size = match admit(wanted.min(largest)).or_else(|_| admit(wanted.min(largest / 4))) {
            Ok(size) => size,
            Err(shortage) => return self.refuse(shortage, None, wait, visit),
        };
        if size > SMALLEST_CHUNK {
            next_trim.get_or_insert(visit.now + TRIM_INTERVAL);
        }
        let (chunk, mut appender) = Chunk::new(pool.take(size));
        appender.end_at(room.max(messages::encoded_len(len)));
        self.buffers.open_chunk(size as u64);
        self.backlog.open(chunk);
        self.stop_waiting(visit.now);
        match first {
            First::Payload(payload) => {
                let appended = appender.append(payload);
                debug_assert_eq!(appended, Appended::Quietly);
                if filled > 0 && visit.common.schedule.is_streaming() {
                    visit.common.schedule.gather(&mut self.listing);
                } else {
                    self.announce(visit);
                }
            }
            // The channel may be out of the round, so its writer has to announce the message.
            First::Room(_) => _ = self.backlog.watch(),
        }
        Poll::Ready(Ok(appender))
    }

    /// The writer has appended a message that was watched for.
    pub fn announce(&mut self, visit: &mut Visit<'_>) {
        self.backlog.open_chunk().inspect(|chunk| chunk.unwatch());
        self.backlog.collect();
        self.offer_data(visit);
    }

    /// Makes room for a message of `len` bytes in a buffer of its own, of `size`. The writer then makes its copy, if
    /// it needs one, without the lock, and calls [`push_message`](Self::push_message).
    pub fn admit_message(
        &mut self,
        len: usize,
        size: usize,
        wait: Wait<'_>,
        visit: &mut Visit<'_>,
    ) -> Poll<Result<(), Error>> {
        if len > visit.common.max_message_size {
            return Poll::Ready(Err(Error::too_large(len, visit.common.max_message_size, "max_message_size")));
        }
        // A caller that can wait learns the server's limit first, so that it gets an oversized message back.
        if let Some(waiters) = &mut visit.common.awaiting_limits
            && len > LinkConfig::SMALLEST_MESSAGE_LIMIT
            && !matches!(wait, Wait::Never)
        {
            self.blocked.run_if(true, visit.now);
            _ = waiters.add::<()>(wait);
            return self.waiters.add(wait);
        }
        self.backlog.collect();
        if let Err(wants_credit_for) = self.room(len, visit) {
            return self.refuse(Shortage::Channel, wants_credit_for, wait, visit);
        }
        let has_credit = self.backlog.is_covered_with(messages::encoded_len(len) as u64, &self.credit)
            || self.backlog.is_empty() && self.credit.is_reserved(len);
        if let Err(shortage) =
            self.buffers.admit(size as u64, has_credit, self.credit.window(), &mut visit.common.budget)
        {
            let credit_would_help = !has_credit && shortage != Shortage::Channel;
            return self.refuse(shortage, credit_would_help.then_some(len), wait, visit);
        }
        self.buffers.hold(self.backlog.appended().position + 1, size as u64);
        // Until the message is in, a recall must not take the credit that admitted it.
        self.is_copying = true;
        Poll::Ready(Ok(()))
    }

    pub fn push_message(&mut self, message: &Message, visit: &mut Visit<'_>) {
        self.is_copying = false;
        self.backlog.push_message(message.clone());
        self.stop_waiting(visit.now);
        self.offer_data(visit);
    }

    /// The message that was admitted last will not come.
    pub fn cancel_message(&mut self, visit: &mut Visit<'_>) {
        self.is_copying = false;
        self.buffers.cancel(self.backlog.appended().position + 1);
        self.buffers.release(self.confirmed.position, &mut visit.common.budget);
        self.stop_waiting(visit.now);
    }

    /// Queues a message that has found no room and cannot wait for any.
    pub fn overdraw(&mut self, payload: &Bytes, visit: &mut Visit<'_>) {
        self.close_chunk(&mut visit.common.budget);
        self.buffers.overdraw(self.backlog.appended().position + 1, payload.len().max(1) as u64);
        self.push_message(&payload.clone().into(), visit);
    }

    pub fn push_marker(&mut self, payload: &[u8], wait: Wait<'_>, visit: &mut Visit<'_>) -> Poll<Result<(), Error>> {
        check_marker(payload)?;
        let position = self.appended().position + 1;
        if self.waits_for_place || !self.buffers.admit_marker(position, marker_cost(payload)) {
            return self.refuse(Shortage::Channel, None, wait, visit);
        }
        self.backlog.push_marker(Bytes::copy_from_slice(payload));
        self.stop_waiting(visit.now);
        self.list(Need::Soon, visit);
        Poll::Ready(Ok(()))
    }

    /// Queues an urgent marker, and returns what it passes here: all that is not yet whole in numbered frames.
    pub fn push_urgent(
        &mut self,
        payload: &[u8],
        wait: Wait<'_>,
        visit: &mut Visit<'_>,
    ) -> Poll<Result<Vec<Unsent>, Error>> {
        check_marker(payload)?;
        if self.waits_for_place || !self.backlog.push_urgent(payload, &self.credit) {
            return self.wait_for_room(wait, visit);
        }
        visit.common.urgent.insert(self.name.number());
        visit.common.schedule.request(Need::Now);
        Poll::Ready(Ok(self.backlog.view()))
    }

    pub fn push_progress(&mut self, time: u64, visit: &mut Visit<'_>) {
        if self.backlog.push_progress(time) {
            let (budget, position) = (&mut visit.common.budget, self.backlog.appended().position);
            let has_credit = self.backlog.is_covered_with(0, &self.credit);
            if self.buffers.admit(PROGRESS_COST, has_credit, self.credit.window(), budget).is_ok() {
                self.buffers.hold(position, PROGRESS_COST);
            } else {
                // Messages go into an open chunk unchecked, so the next one has to ask for a new chunk.
                self.buffers.overdraw(position, PROGRESS_COST);
                self.close_chunk(budget);
            }
        }
        self.offer_data(visit);
    }

    /// A send of `len` bytes, or of a marker, has stopped waiting, so the server need not keep room for it.
    ///
    /// A message that is withdrawn twice is being retried. Its request then stands until the server recalls it, or a
    /// caller that gives up more often than once per round trip would never get its reservation.
    pub fn withdraw(&mut self, len: usize, visit: &mut Visit<'_>) {
        let message = (self.appended().position, len);
        let is_retried = self.withdrawn.replace(message) == Some(message);
        // On a shared channel it may have waited behind a request whose caller has gone too.
        if !is_retried && self.refused_len.take_if(|refused| *refused == len || !self.is_leased).is_some() {
            // The forfeit voids the request on both sides.
            self.is_recalled |= self.state == State::Flowing;
        }
        self.list(Need::Soon, visit);
        // Others who share the writer may have been counting on this request.
        self.wake(visit);
    }

    /// From now on a `Channel` has the writer.
    pub fn lease(&mut self, visit: &mut Visit<'_>) {
        visit.common.targets.change(self.target, self.tenure(), Tenure::Leased);
        self.is_leased = true;
        self.list(Need::Soon, visit);
    }

    /// How much it should take at most, though one message may pass that. Otherwise the length to ask credit for.
    fn room(&mut self, len: usize, visit: &Visit<'_>) -> Result<u64, Option<usize>> {
        self.is_ahead = visit.common.schedule.is_ahead(&self.listing);
        if self.waits_for_place || self.is_ahead {
            return Err(None);
        }
        self.credit.room_beyond(self.backlog.unsent_bytes(), visit.common.budget.guaranteed()).ok_or(Some(len))
    }

    fn refuse<T>(
        &mut self,
        shortage: Shortage,
        wants_credit_for: Option<usize>,
        wait: Wait<'_>,
        visit: &mut Visit<'_>,
    ) -> Poll<Result<T, Error>> {
        self.blocked.run_if(true, visit.now);
        let fits_at = if let Shortage::Budget { fits_at } = shortage { fits_at } else { None };
        self.buffers.wait_for(fits_at.map(|fits_at| (fits_at, self.name.number())), &mut visit.common.budget);
        // Callers that share a channel would void each other's requests for ever. So one gives way only to a shorter one,
        // and only until it has its reservation. If its caller does not come back for that, `trim` ends it.
        let is_shorter =
            |standing| wants_credit_for.is_some_and(|len| len < standing) && !self.credit.is_reserved(standing);
        let wants_credit_for =
            self.refused_len.filter(|&standing| !self.is_leased && !is_shorter(standing)).or(wants_credit_for);
        if self.has_shared_reservation() && visit.common.next_trim.is_none() {
            visit.common.next_trim = Some(visit.now + TRIM_INTERVAL);
            self.list(Need::Soon, visit);
        }
        let wanted = (wants_credit_for, self.backlog.appended().position);
        // A caller that spins on `try_send` disturbs the connection only once.
        if !self.is_ahead && wanted != (self.refused_len, self.awaited.position) {
            (self.refused_len, self.awaited.position) = wanted;
            self.list(Need::Now, visit);
        }
        self.wait_for_room(wait, visit)
    }

    fn has_shared_reservation(&self) -> bool {
        !self.is_leased && self.refused_len.is_some_and(|len| self.credit.is_reserved(len))
    }

    /// If it lacks a place that only a user could free, it ends as lost instead, behind what it has accepted.
    fn wait_for_room<T>(&mut self, wait: Wait<'_>, visit: &mut Visit<'_>) -> Poll<Result<T, Error>> {
        if self.state != State::Unopened || !visit.common.targets.is_refused(self.target) {
            return self.waiters.add(wait);
        }
        self.end(Ending::Lost(LostReason::ChannelLimit), visit);
        Poll::Ready(Err(self.name.refusal()))
    }

    fn stop_waiting(&mut self, now: Instant) {
        self.refused_len = None;
        self.blocked.run_if(false, now);
    }

    fn offer_data(&mut self, visit: &mut Visit<'_>) {
        if self.is_out_of_credit && !self.listing.is_in_round() {
            // The server has been asked, and its answer will list the channel.
            return;
        }
        // The server has to hear of a lack of credit now, or a window could grow only once in each gather time.
        let lacks_credit = self.backlog.unsent_bytes() > self.credit.available();
        self.list(if lacks_credit && visit.common.schedule.is_streaming() { Need::Now } else { Need::Data }, visit);
    }

    fn list(&mut self, need: Need, visit: &mut Visit<'_>) {
        visit.common.schedule.add(&mut self.listing, self.backlog.unsent_bytes().min(self.credit.available()));
        visit.common.schedule.request(need);
    }

    /// Takes the open chunk from the writer. Its memory comes free when its messages are confirmed.
    fn close_chunk(&mut self, budget: &mut Budget) {
        self.backlog.seal();
        self.buffers.close_chunk(self.backlog.appended().position);
        self.buffers.release(self.confirmed.position, budget);
    }
}

/// What its client calls.
impl SendChannel {
    pub(super) fn new(
        number: ChannelNumber,
        (source, target): (TaskId, TaskId),
        is_leased: bool,
        targets: &Targets,
    ) -> Self {
        Self {
            name: ChannelRef::new(number),
            id: ChannelId::next(),
            source,
            target,
            state: State::Unopened,
            ending: None,
            is_leased,
            told_tenure: Tenure::Leased,
            waits_for_place: targets.is_crowded(target),
            listing: Listing::new(number),
            backlog: Backlog::default(),
            buffers: Buffers::default(),
            left_by_sinks: Ledger::default(),
            credit: SendCredit::default(),
            confirmed: Point::default(),
            awaited: Point::default(),
            refused_len: None,
            withdrawn: None,
            is_copying: false,
            recalls: 0,
            is_recalled: false,
            is_out_of_credit: false,
            is_ahead: false,
            has_filled_a_chunk: false,
            last_seen: 0,
            waiters: WaitList::default(),
            blocked: Stopwatch::default(),
            stalled: Stopwatch::default(),
        }
    }

    pub(super) fn name(&self) -> &ChannelRef {
        &self.name
    }

    pub(super) fn state(&self) -> State {
        self.state
    }

    pub(super) fn tenure(&self) -> Tenure {
        match self.ending {
            Some(_) => Tenure::Finished,
            None if self.is_leased => Tenure::Leased,
            None => Tenure::Shared,
        }
    }

    pub(super) fn has_failed(&self) -> bool {
        self.name.loss().is_some()
    }

    /// Whether it has accepted nothing, not even its end.
    pub(super) fn is_unused(&mut self) -> bool {
        self.appended() == Point::default() && !self.is_copying
    }

    /// Whether it has a message, a marker or a clean end that the server is not known to hold.
    pub(super) fn has_unconfirmed(&mut self) -> bool {
        !self.has_failed() && (self.ending == Some(Ending::Finished) || !self.shortfall().is_empty())
    }

    /// The last thing accepted.
    fn appended(&mut self) -> Point {
        self.backlog.collect();
        let appended = self.backlog.appended();
        Point { position: appended.position + u64::from(self.ending.is_some()), ..appended }
    }

    fn sent(&self) -> Point {
        let sent = self.backlog.sent();
        Point { position: sent.position + u64::from(self.state == State::Ended), ..sent }
    }

    pub(super) fn shortfall(&mut self) -> Shortfall {
        self.backlog.collect();
        let (appended, sent) = (self.backlog.appended().position, self.backlog.sent().position);
        Shortfall { not_sent: appended - sent, unconfirmed: sent.saturating_sub(self.confirmed.position) }
    }

    /// Lets its senders try again.
    pub(super) fn wake(&mut self, visit: &mut Visit<'_>) {
        self.blocked.run_if(false, visit.now);
        self.waiters.wake_all(visit.wakes);
    }

    pub(super) fn wait<T>(&mut self, wait: Wait<'_>) -> Poll<T> {
        self.waiters.add(wait)
    }

    /// Returns the last thing accepted, and has the server asked to acknowledge it at once.
    pub(super) fn await_all(&mut self, visit: &mut Visit<'_>) -> Point {
        let last = self.appended();
        if !std::mem::replace(&mut self.awaited, last).covers(last) && !self.confirmed.covers(last) {
            self.list(Need::Now, visit);
        }
        last
    }

    pub(super) fn is_confirmed(&self, point: Point) -> bool {
        self.confirmed.covers(point)
    }

    pub(super) fn lets_sinks_overdraw(&self, common: &Common) -> bool {
        common.targets.lets_sinks_overdraw(self.target, common.budget.total())
    }

    pub(super) fn set_sink_is_waiting(&mut self, is_waiting: bool, now: Instant) {
        self.blocked.run_if(is_waiting, now);
    }

    pub(super) fn abandon_item(&mut self, position: Position, size: u64, targets: &mut Targets) {
        self.left_by_sinks.hold(position, size);
        targets.count_left_by_sinks(self.target, size, 0);
    }

    /// Its `Channel` is gone.
    pub(super) fn end_lease(&mut self) {
        debug_assert!(self.ending.is_some());
        self.is_leased = false;
    }

    /// Queues its end.
    pub(super) fn end(&mut self, ending: Ending, visit: &mut Visit<'_>) {
        self.close_chunk(&mut visit.common.budget);
        visit.common.targets.change(self.target, self.tenure(), Tenure::Finished);
        if let Ending::Lost(reason) = &ending {
            self.name.set_lost_reason(reason);
        }
        (self.ending, self.refused_len) = (Some(ending), None);
        self.awaited.position = self.appended().position;
        self.wake(visit);
        self.list(Need::Soon, visit);
    }

    /// Gives up on all that is not confirmed. `accepted` is the server's own count, if it is known. The channel still
    /// has to tell the server, unless it is forgotten.
    pub(super) fn fail(&mut self, reason: &LostReason, accepted: Position, visit: &mut Visit<'_>) {
        if self.has_failed() {
            return;
        }
        if *reason == LostReason::QueueDropped && visit.common.lets_consumers_cancel {
            self.name.set_aborted();
        }
        let unsent = self.backlog.discard();
        visit.wakes.call(move || drop(unsent));
        self.confirmed.position = self.confirmed.position.max(accepted.min(self.backlog.sent().position));
        let (shortfall, last) = (self.shortfall(), self.appended());
        let end_is_lost = self.ending == Some(Ending::Finished) && self.confirmed.position < last.position;
        let more_is_lost = end_is_lost || self.confirmed.signals < last.signals;
        // A consumer that took every message and then dropped its queue has no use for those.
        let is_loss = !shortfall.is_empty() || more_is_lost && *reason != LostReason::QueueDropped;
        let confirmed = if is_loss { self.confirmed } else { last };
        self.name.set_loss(Loss { reason: reason.clone(), accepted, confirmed, last, shortfall });
        self.end(Ending::Lost(reason.clone()), visit);
        let Common { budget, targets, losses, health, server, .. } = visit.common;
        self.buffers.release(Position::MAX, budget);
        targets.count_left_by_sinks(self.target, 0, self.left_by_sinks.release(Position::MAX));
        let lost = Some(shortfall).filter(|_| is_loss && !self.name.is_aborted());
        let name = ChannelName::new(health.session, self.name.number(), self.source, self.target);
        log::sender_lost(name, reason, lost.unwrap_or_default(), visit.wakes);
        if let Some(lost) = lost {
            let loss =
                FlushError::new(Error::Lost(reason.clone()), lost).at(health.destination(server, Some(self.target)));
            losses.record(loss, self.is_leased.then_some(self.name.number()));
        }
    }

    /// Leaves everything that it is listed in. Returns what it has carried.
    pub(super) fn forget(mut self, common: &mut Common) -> Traffic {
        common.targets.remove(self.target, self.tenure());
        common.schedule.remove(&mut self.listing);
        common.urgent.remove(&self.name.number());
        self.buffers.wait_for(None, &mut common.budget);
        self.backlog.traffic()
    }

    /// Takes the place that it has been given.
    pub(super) fn open(&mut self, credit: u64, sink: &mut impl Sink, visit: &mut Visit<'_>) {
        let (channel, source, target, tenure) = (self.name.number(), self.source, self.target, self.tenure());
        sink.record(&Record::Open { channel, source, target, tenure, credit });
        (self.state, self.told_tenure) = (State::AwaitingQueue, tenure);
        if std::mem::take(&mut self.waits_for_place) {
            self.wake(visit);
        }
        if credit > 0 {
            self.state = State::Flowing;
            self.credit.start_with(credit);
        }
        self.resume(visit);
    }

    pub(super) fn on_grant(&mut self, grant: &Grant, visit: &mut Visit<'_>) {
        let (room_for_urgent, old_window) = (self.credit.room_for_urgent(), self.credit.window());
        self.credit.grant(grant);
        // Even a repeated grant is a sign that the consumer is at work.
        self.stalled.restart(visit.now);
        let is_recalled = std::mem::replace(&mut self.recalls, grant.recalls) < grant.recalls;
        self.is_recalled |= is_recalled;
        // The writer fills its open chunk unchecked, and was given that for a larger window.
        if grant.window.is_some_and(|window| is_recalled || old_window.is_none_or(|old| window < old)) {
            self.close_chunk(&mut visit.common.budget);
        }
        if self.refused_len.is_some() || old_window != grant.window || self.credit.room_for_urgent() > room_for_urgent {
            self.wake(visit);
        }
        let is_first = self.state == State::AwaitingQueue;
        if is_first {
            self.state = State::Flowing;
        }
        if is_first || self.is_out_of_credit || self.refused_len.is_some() || self.is_recalled {
            self.resume(visit);
        }
        if grant.is_retired && self.tenure() == Tenure::Shared {
            self.end(Ending::Finished, visit);
        }
    }

    fn resume(&mut self, visit: &mut Visit<'_>) {
        visit.common.urgent.extend(self.backlog.has_urgent().then_some(self.name.number()));
        self.backlog.collect();
        self.list(Need::Soon, visit);
    }

    /// The server holds all up to `point`. Says whether that includes the end.
    pub(super) fn confirm(&mut self, point: Point, visit: &mut Visit<'_>) -> bool {
        if !self.has_failed() {
            self.confirmed = point;
            self.buffers.release(point.position, &mut visit.common.budget);
            if self.left_by_sinks.total() > 0 {
                visit.common.targets.count_left_by_sinks(self.target, 0, self.left_by_sinks.release(point.position));
            }
            self.wake(visit);
        }
        self.state == State::Ended && point.position == self.sent().position
    }

    /// Lists what its writer has appended without a word. The timer passes over a channel that fills chunks by itself.
    pub(super) fn look(&mut self, is_timer: bool, visit: &mut Visit<'_>) {
        self.listing.stop_gathering();
        if std::mem::take(&mut self.has_filled_a_chunk) && is_timer && visit.common.schedule.is_streaming() {
            return visit.common.schedule.gather(&mut self.listing);
        }
        self.backlog.collect();
        if !self.backlog.is_empty() || !self.watch(&mut visit.common.schedule) {
            self.offer_data(visit);
        }
    }

    /// Has its writer announce the next message. Says whether it has nothing to send until then.
    fn watch(&mut self, schedule: &mut Schedule) -> bool {
        // The last look comes after the watch is set, so that each message is either seen or announced.
        if !self.backlog.watch() {
            schedule.gather(&mut self.listing);
        }
        self.backlog.is_empty()
    }

    /// Closes a large open chunk if nothing was sent since the last call, and forfeits a reservation that its caller has
    /// not come for, so that others can ask.
    pub(super) fn trim(&mut self, visit: &mut Visit<'_>) {
        if self.has_shared_reservation() {
            self.is_recalled = true;
            self.list(Need::Soon, visit);
        }
        if self.backlog.open_chunk().is_some_and(|chunk| chunk.capacity() > SMALLEST_CHUNK) {
            let position = self.appended().position;
            if std::mem::replace(&mut self.last_seen, position) == position {
                self.close_chunk(&mut visit.common.budget);
            } else {
                visit.common.next_trim = Some(visit.now + TRIM_INTERVAL);
            }
        }
    }

    pub(super) fn write_urgent(&mut self, sink: &mut impl Sink, filled: &mut Filled, visit: &mut Visit<'_>) {
        let room = sink.room();
        self.backlog.write_urgent(self.name.number(), sink, &mut self.credit);
        if sink.room() < room {
            filled.receipts.push(Receipt::Channel(self.name.number(), self.sent()));
            self.waiters.wake_all(visit.wakes);
            // Its data has waited for them.
            self.list(Need::Soon, visit);
        }
    }

    /// Takes its turn in the round.
    pub(super) fn write(&mut self, sink: &mut impl Sink, filled: &mut Filled, visit: &mut Visit<'_>) {
        let (channel, before, room_before) = (self.name.number(), self.sent(), sink.room());
        // A stream's open chunk is left to fill.
        let is_streaming = visit.common.schedule.is_streaming();
        if !is_streaming || self.is_recalled {
            self.backlog.collect();
        }
        self.forget_overtaken_retry(visit);
        let (unsent, mut gone) = (self.backlog.unsent_bytes(), Vec::new());
        let stop = self.backlog.write(channel, sink, &mut self.credit, visit.common.max_message_size, &mut gone);
        if !gone.is_empty() {
            visit.wakes.call(move || drop(gone));
        }
        let messages = self.sent().position - before.position;
        filled.data += Traffic { messages, bytes: unsent - self.backlog.unsent_bytes() };
        let wrote_data = messages > 0 || sink.room() < room_before && self.sent() == before;
        // A channel that is using its credit need not give it back.
        let must_forfeit = std::mem::take(&mut self.is_recalled) && !wrote_data && !self.is_copying;
        match stop {
            Stop::NoCredit { len } => self.ask_for(len, self.backlog.unsent_bytes(), sink),
            // A request would void a reservation, and may not come between fragments.
            Stop::NoMarkerCredit if self.backlog.has_urgent() => {}
            // With no backlog, this asks for nothing. It lets the server's statistics show the stall.
            Stop::NoMarkerCredit => self.ask_for(0, 0, sink),
            Stop::Empty => self.write_after_data(must_forfeit, sink, visit),
            Stop::SinkFull | Stop::TooLarge => {}
        }
        if matches!(self.state, State::AwaitingQueue | State::Flowing) && self.told_tenure != self.tenure() {
            self.told_tenure = self.tenure();
            sink.record(&Record::Tenure { channel, tenure: self.told_tenure });
        }

        let sent = self.sent();
        filled.receipts.extend((sent != before).then_some(Receipt::Channel(channel, sent)));
        let awaited = Point {
            position: self.awaited.position.min(sent.position),
            signals: self.awaited.signals.min(sent.signals),
        };
        filled.wants_ack |= self.has_failed() || stop != Stop::SinkFull && !self.confirmed.covers(awaited);
        if wrote_data {
            self.stalled.restart(visit.now);
        }
        let awaits_reservation = self.refused_len.is_some_and(|len| !self.credit.is_reserved(len));
        self.is_out_of_credit = matches!(stop, Stop::NoCredit { .. } | Stop::NoMarkerCredit);
        self.stalled.run_if(awaits_reservation || self.is_out_of_credit, visit.now);
        if std::mem::take(&mut self.is_ahead) {
            self.wake(visit);
        }

        let schedule = &mut visit.common.schedule;
        schedule.remove(&mut self.listing);
        let has_more = match stop {
            Stop::SinkFull => true,
            Stop::NoCredit { .. } | Stop::NoMarkerCredit => false,
            Stop::Empty if is_streaming && self.backlog.open_chunk().is_some() => {
                schedule.gather(&mut self.listing);
                false
            }
            Stop::Empty => !self.watch(schedule),
            Stop::TooLarge => return self.fail(&LostReason::MessageTooLarge, 0, visit),
        };
        if has_more {
            schedule.add(&mut self.listing, self.backlog.unsent_bytes().min(self.credit.available()));
        }
    }

    /// With nothing left in the backlog: the end, a forfeit, or a request for the message that was refused.
    fn write_after_data(&mut self, must_forfeit: bool, sink: &mut impl Sink, visit: &mut Visit<'_>) {
        let channel = self.name.number();
        if let Some(ending) = &self.ending {
            // A clean end waits for the task's queue, as data does.
            if self.state == State::Flowing || self.state == State::AwaitingQueue && *ending != Ending::Finished {
                sink.record(&Record::End { channel, ending: ending.clone() });
                self.state = State::Ended;
            }
            return;
        }
        if must_forfeit && self.state == State::Flowing {
            let kept = visit.common.guaranteed_window.filter(|_| self.credit.window().is_none()).unwrap_or(0);
            sink.record(&Record::Forfeit { channel, credit: self.credit.forfeit(kept) });
        } else if let Some(len) = self.refused_len {
            let cost = messages::encoded_len(len) as u64;
            // It may have been refused before the server's limit was known. The next attempt will say so.
            if cost > self.credit.available() && len <= visit.common.max_message_size {
                return self.ask_for(len, cost, sink);
            }
        } else {
            return;
        }
        // The sender can go on now, or else asks again.
        self.refused_len = None;
        self.wake(visit);
    }

    fn ask_for(&mut self, len: usize, backlog: u64, sink: &mut impl Sink) {
        if self.state == State::Flowing
            && let Some(ticket) = self.credit.request(len)
        {
            sink.record(&Record::Blocked { channel: self.name.number(), ticket, len, backlog });
        }
    }

    /// A sender that has queued something else since it withdrew a message is no longer retrying that one.
    fn forget_overtaken_retry(&mut self, visit: &mut Visit<'_>) {
        if let Some((_, len)) = self.withdrawn.take_if(|(place, _)| *place < self.backlog.appended().position)
            && self.refused_len.take_if(|refused| *refused == len).is_some()
        {
            self.wake(visit);
        }
    }

    pub(super) fn stats(&mut self, common: &Common, now: Instant) -> ChannelStats {
        self.backlog.collect();
        ChannelStats {
            channel: self.id,
            tag: common.health.session.tag(self.name.number().0),
            peer: common.health.session.peer,
            remote: common.server.clone(),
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
