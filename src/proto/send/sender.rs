//! One client: its life, what its handles and its connection ask of it, and what it reports as lost.

use super::buffers::{Budget, SMALLEST_CHUNK};
use super::channel::{Common, Filled, SendChannel, Visit};
use super::channels::Channels;
use super::control::ControlLane;
use super::outcome::{ChannelRef, Health, Point, Receipt};
use super::schedule::{Caller, Need, Schedule, Who};
use super::sink::Sink;
use super::targets::Targets;
use crate::clock::Absence;
use crate::config::{ClientConfig, ServerConfig};
use crate::error::{Destination, Error, FlushError, Shortfall};
use crate::id::TaskId;
use crate::message::TaskMessage;
use crate::peer::Peer;
use crate::reason::LostReason;
use crate::stats::Stats;
use crate::wake::{Wait, WaitList, Wakes};
use crate::wire::{Ending, Limits, LinkMessage, Tenure};
use bytes::Bytes;
use std::collections::HashSet;
use std::task::{Poll, ready};
use std::time::{Duration, Instant};

/// No honest server pauses more tasks than this, and a dishonest one must not fill memory.
const MOST_PAUSED_TASKS: usize = 1 << 16;

/// The circumstances of one call.
pub(crate) struct Call<'a> {
    pub now: Instant,
    pub wakes: &'a mut Wakes,
}

/// A place in a channel, or in the control lane, to wait for. What is sent later does not prolong the wait.
#[derive(Clone, Debug)]
pub(crate) struct Mark {
    channel: Option<ChannelRef>,
    point: Point,
    scope: Scope,
}

/// What a mark answers for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Scope {
    /// All up to its point.
    Lane,
    /// The same for a client's flush, which passes over an aborted channel.
    Client,
    /// The one control message at its position, which the server may refuse.
    Message,
}

/// Where a client is in its life.
#[derive(Clone, Debug, PartialEq, Eq)]
enum Phase {
    Open,
    /// It takes nothing new, and delivers what it has.
    Draining,
    /// It has drained.
    Closed,
    Lost(LostReason),
}

pub(crate) struct Sender {
    phase: Phase,
    is_aborted: bool,
    /// Whether the connection has nothing more to write.
    has_hung_up: bool,
    /// Whether a `close` has reported the outcome.
    is_concluded: bool,
    closers: WaitList,
    channels: Channels,
    common: Common,
    control: ControlLane,
    control_went_alone: bool,
    paused: HashSet<TaskId>,
    pauses: u64,
}

/// What its handles call.
impl Sender {
    pub fn new(config: &ClientConfig, gather: Duration, server: Peer) -> Self {
        let common = Common {
            schedule: Schedule::new(gather),
            budget: Budget::new(config),
            targets: Targets::new(ServerConfig::DEFAULT_MAX_CHANNELS),
            urgent: Default::default(),
            next_trim: None,
            max_message_size: config.link.max_message_size,
            awaiting_limits: Some(WaitList::default()),
            guaranteed_window: None,
            losses: Default::default(),
            lets_consumers_cancel: config.lets_consumers_cancel,
            health: Health::default(),
            server,
        };
        Self {
            phase: Phase::Open,
            is_aborted: false,
            has_hung_up: false,
            is_concluded: false,
            closers: WaitList::default(),
            channels: Channels::new(config.queue_timeout),
            common,
            control: ControlLane::default(),
            control_went_alone: false,
            paused: HashSet::new(),
            pauses: 0,
        }
    }

    /// Every change to a channel goes through here, so that what it frees is offered to the others.
    fn visit<T>(&mut self, call: &mut Call<'_>, act: impl FnOnce(&mut Channels, &mut Visit<'_>) -> T) -> T {
        let visit = &mut Visit { now: call.now, wakes: call.wakes, common: &mut self.common };
        let outcome = act(&mut self.channels, visit);
        self.channels.offer_budget(visit);
        outcome
    }

    /// Calls `act` on the channel, if that still takes messages.
    pub fn channel<T>(
        &mut self,
        name: &ChannelRef,
        call: &mut Call<'_>,
        act: impl FnOnce(&mut SendChannel, &mut Visit<'_>) -> T,
    ) -> Result<T, Error> {
        self.visit(call, |channels, visit| {
            let channel = channels.get(name.number()).filter(|channel| channel.tenure() != Tenure::Finished);
            channel.map(|channel| act(channel, visit)).ok_or_else(|| name.refusal())
        })
    }

    pub fn is_accepting(&mut self, name: &ChannelRef) -> bool {
        self.channels.get(name.number()).is_some_and(|channel| channel.tenure() != Tenure::Finished)
    }

    /// Who has to write what the calls since the last time have left.
    pub fn decide(&mut self, caller: impl FnOnce() -> Caller) -> Who {
        self.common.schedule.decide(caller)
    }

    /// Takes the place of a decision after the connection's own calls.
    pub fn absorb(&mut self) {
        self.common.schedule.absorb();
    }

    pub fn is_streaming(&self) -> bool {
        self.common.schedule.is_streaming()
    }

    pub fn is_open(&self) -> bool {
        self.phase == Phase::Open
    }

    pub fn is_alive(&self) -> bool {
        matches!(self.phase, Phase::Open | Phase::Draining)
    }

    pub fn is_aborted(&self) -> bool {
        self.is_aborted
    }

    pub fn is_concluded(&self) -> bool {
        self.is_concluded
    }

    pub fn is_available(&self, task: TaskId) -> bool {
        self.is_open() && !self.paused.contains(&task)
    }

    pub fn is_all_available(&self) -> bool {
        self.is_open() && self.paused.is_empty()
    }

    /// Whether a large message could be held up only to learn the server's limit.
    pub fn is_awaiting_limits(&self) -> bool {
        self.common.awaiting_limits.is_some()
    }

    /// Fails with what a new channel or control message is refused with.
    fn check_open(&self) -> Result<(), Error> {
        match &self.phase {
            Phase::Open => Ok(()),
            Phase::Draining | Phase::Closed | Phase::Lost(LostReason::ClientClosed) => Err(Error::Closed),
            Phase::Lost(reason) => Err(Error::Lost(reason.clone())),
        }
    }

    pub fn open(&mut self, pair: (TaskId, TaskId), is_leased: bool, wait: Wait<'_>) -> Poll<Result<ChannelRef, Error>> {
        self.check_open()?;
        self.channels.add(pair, is_leased, wait, &mut self.common).map(Ok)
    }

    /// The channel's `Channel` is gone. It fails as a message would.
    pub fn end_lease(&mut self, name: &ChannelRef, ending: Ending, call: &mut Call<'_>) -> Result<(), Error> {
        let ended = if ending == Ending::Lost(LostReason::Aborted) {
            name.set_aborted();
            self.visit(call, |all, visit| all.get(name.number()).map(|it| it.fail(&LostReason::Aborted, 0, visit)));
            Ok(())
        } else {
            self.channel(name, call, |channel, visit| channel.end(ending, visit))
        };
        self.channels.get(name.number()).into_iter().for_each(SendChannel::end_lease);
        self.common.losses.end_lease(name);
        ended
    }

    pub fn push_control(&mut self, message: &TaskMessage, wait: Wait<'_>) -> Poll<Result<(), Error>> {
        let (size, limit) = (message.payload().len(), TaskMessage::MAX_CONTROL_SIZE);
        if size > limit {
            return Poll::Ready(Err(Error::too_large(size, limit, "TaskMessage::MAX_CONTROL_SIZE")));
        }
        self.check_open()?;
        if !self.control.has_room_for(message) {
            self.mark_control();
            return self.control.wait(wait);
        }
        self.control.push(message);
        self.common.schedule.request(Need::Soon);
        Poll::Ready(Ok(()))
    }

    /// Queues a sink's item that has just found no room. The sink then waits for the mark.
    pub fn overdraw(&mut self, name: &ChannelRef, payload: &Bytes, call: &mut Call<'_>) -> Result<Mark, Error> {
        let queued = self.channel(name, call, |channel, visit| {
            channel.lets_sinks_overdraw(visit.common).then(|| channel.overdraw(payload, visit))
        });
        queued?.ok_or(Error::Full).map(|()| self.mark(name, call))
    }

    /// The same for a control message.
    pub fn overdraw_control(&mut self, message: &TaskMessage) -> Result<Mark, Error> {
        self.check_open()?;
        self.control.lets_sinks_overdraw().then(|| self.control.push(message)).ok_or(Error::Full)?;
        Ok(self.mark_control())
    }

    /// Like [`poll_confirmed`](Self::poll_confirmed), for a sink that takes nothing more until then.
    pub fn poll_excess(&mut self, mark: &Mark, wait: Wait<'_>, call: &Call<'_>) -> Poll<Result<(), Error>> {
        let outcome = self.poll_confirmed(mark, wait);
        let channel = mark.channel.as_ref().and_then(|name| self.channels.get(name.number()));
        channel.into_iter().for_each(|channel| channel.set_sink_is_waiting(outcome.is_pending(), call.now));
        outcome
    }

    /// A sink is gone, and nobody waits any more for its item of `len` bytes.
    pub fn abandon_excess(&mut self, mark: &Mark, len: usize) {
        // An empty item takes memory too, and so may a channel that exists only for its sake.
        let (position, size) = (mark.point.position, (len + SMALLEST_CHUNK) as u64);
        if self.poll_confirmed(mark, Wait::Never).is_pending() {
            match mark.channel.as_ref().and_then(|name| self.channels.get(name.number())) {
                Some(channel) => channel.abandon_item(position, size, &mut self.common.targets),
                None => self.control.abandon_item(position, size),
            }
        }
    }

    /// Marks the last thing that the channel has accepted, and has the server asked to acknowledge it at once.
    pub fn mark(&mut self, name: &ChannelRef, call: &mut Call<'_>) -> Mark {
        let live = || self.visit(call, |all, visit| all.get(name.number()).map(|channel| channel.await_all(visit)));
        let point = name.loss().map(|loss| loss.last).or_else(live).unwrap_or_default();
        Mark { channel: Some(name.clone()), point, scope: Scope::Lane }
    }

    /// The same for the control lane.
    fn mark_control(&mut self) -> Mark {
        if self.control.await_all() {
            self.common.schedule.request(Need::Now);
        }
        Mark { channel: None, point: Point { position: self.control.appended(), signals: 0 }, scope: Scope::Lane }
    }

    /// Marks the control message that has just been accepted.
    pub fn mark_control_message(&mut self) -> Mark {
        Mark { scope: Scope::Message, ..self.mark_control() }
    }

    /// Marks everything accepted so far, but for failed channels: the losses speak for those.
    pub fn mark_all(&mut self, call: &mut Call<'_>) -> Vec<Mark> {
        let mut marks = vec![self.mark_control()];
        self.visit(call, |channels, visit| {
            marks.extend(channels.oldest_first().into_iter().filter(|it| !it.has_failed()).map(|channel| Mark {
                channel: Some(channel.name().clone()),
                point: channel.await_all(visit),
                scope: Scope::Client,
            }));
        });
        marks
    }

    /// Has the connection write what has gathered, without asking for an acknowledgement.
    pub fn push_out(&mut self, call: &mut Call<'_>) {
        self.visit(call, |channels, visit| channels.look(false, visit));
        if self.common.schedule.has_anything() {
            self.common.schedule.request(Need::Now);
        }
    }

    fn poll_confirmed(&mut self, mark: &Mark, wait: Wait<'_>) -> Poll<Result<(), Error>> {
        let lost = |reason: &LostReason| Poll::Ready(Err(Error::Lost(reason.clone())));
        let Some(name) = &mark.channel else {
            return match &self.phase {
                _ if mark.scope == Scope::Message && self.control.may_be_refused(mark.point.position) => {
                    lost(&LostReason::NotAdmitted)
                }
                _ if self.control.is_confirmed(mark.point.position) => Poll::Ready(Ok(())),
                Phase::Lost(reason) => lost(reason),
                _ => self.control.wait(wait),
            };
        };
        match (name.loss(), self.channels.get(name.number())) {
            _ if mark.scope == Scope::Client && name.is_aborted() => Poll::Ready(Ok(())),
            (Some(loss), _) if !loss.confirmed.covers(mark.point) => lost(&loss.reason),
            (None, Some(channel)) if !channel.is_confirmed(mark.point) => channel.wait(wait),
            // Without a loss, a channel is forgotten only when the server holds its end.
            _ => Poll::Ready(Ok(())),
        }
    }

    /// Takes the marks off the list as they are confirmed.
    pub fn poll_all_confirmed(&mut self, marks: &mut Vec<Mark>, wait: Wait<'_>) -> Poll<Result<(), Error>> {
        while let Some(mark) = marks.last() {
            ready!(self.poll_confirmed(mark, wait))?;
            marks.pop();
        }
        Poll::Ready(Ok(()))
    }

    /// Ready once the client has closed or lost its session.
    pub fn poll_closed(&mut self, wait: Wait<'_>) -> Poll<Result<(), LostReason>> {
        match &self.phase {
            Phase::Open | Phase::Draining => self.closers.add(wait),
            Phase::Closed => Poll::Ready(Ok(())),
            Phase::Lost(reason) => Poll::Ready(Err(reason.clone())),
        }
    }

    /// Ready once the server holds the channel's clean end, or never will.
    pub fn poll_channel_closed(&mut self, name: &ChannelRef, wait: Wait<'_>) -> Poll<Result<(), LostReason>> {
        match (name.lost_reason(), self.channels.get(name.number())) {
            (Some(reason), _) => Poll::Ready(Err(reason.clone())),
            (None, Some(channel)) => channel.wait(wait),
            (None, None) => Poll::Ready(Ok(())),
        }
    }

    /// What the channel has accepted and the server is not known to hold.
    pub fn shortfall(&mut self, name: &ChannelRef) -> Shortfall {
        let live = || self.channels.get(name.number()).map(SendChannel::shortfall);
        name.loss().map(|loss| loss.shortfall).or_else(live).unwrap_or_default()
    }

    pub fn queued_bytes(&mut self, name: &ChannelRef, now: Instant) -> u64 {
        self.channels.get(name.number()).map_or(0, |channel| channel.stats(&self.common, now).queued_bytes)
    }

    /// Whether it has accepted anything that the server is not known to hold: a message, a marker or a clean end.
    pub fn has_unconfirmed(&mut self) -> bool {
        let has_control = !self.control.shortfall().is_empty();
        has_control || self.common.health.in_doubt > 0 || self.channels.iter().any(SendChannel::has_unconfirmed)
    }

    pub fn destination(&self, task: Option<TaskId>) -> Destination {
        self.common.health.destination(&self.common.server, task)
    }

    /// The cause of the first loss. A session that ended badly counts even if nothing was outstanding, but an orderly
    /// close by either side does not: what the server held stays readable.
    pub fn failure(&self) -> Option<Error> {
        match &self.phase {
            _ if self.is_aborted => None,
            Phase::Lost(reason) if !matches!(reason, LostReason::ClientClosed | LostReason::ServerClosed) => {
                Some(Error::Lost(reason.clone()))
            }
            _ => self.first_loss(),
        }
    }

    pub fn first_loss(&self) -> Option<Error> {
        self.total_loss().map(|losses| losses.error().clone())
    }

    pub fn total_loss(&self) -> Option<FlushError> {
        self.common.losses.total().filter(|_| !self.is_aborted)
    }

    /// Hands over what has been lost, which is then no longer reported.
    pub fn take_loss(&mut self) -> Option<FlushError> {
        // After an abort they stay, for the calls that were waiting then.
        self.total_loss().inspect(|_| self.common.losses = Default::default())
    }

    /// Adds the losses to what is still on its way.
    fn flush_error(&self, error: Error, live: Shortfall) -> FlushError {
        let losses = self.common.losses.total();
        let mut failure = FlushError::new(error, live).at(self.destination(losses.as_ref().and_then(FlushError::task)));
        losses.iter().for_each(|losses| failure.absorb(losses));
        failure
    }

    /// Turns the end of a wait for [`mark_all`](Self::mark_all) into the caller's answer. A loss fails every later
    /// flush until it is taken: reported only once, it could go to another thread than the one whose messages they were.
    pub fn conclude_flush(&mut self, waited: Result<(), Error>) -> Result<(), FlushError> {
        let Some(error) = self.failure().or(waited.err()) else { return Ok(()) };
        let mut live = self.control.shortfall();
        self.channels.iter().filter(|channel| !channel.has_failed()).for_each(|channel| live += channel.shortfall());
        if matches!(error, Error::Lost(_)) {
            // Beside a loss, "not sent" invites the caller to send again, and these are still on their way.
            live = Shortfall { not_sent: 0, unconfirmed: live.not_sent + live.unconfirmed };
        }
        Err(self.flush_error(error, live))
    }

    /// Takes nothing more, and lets the connection deliver the rest. A channel that is still leased ends as lost, and
    /// the others end as `shared`.
    pub fn drain(&mut self, shared: &Ending, call: &mut Call<'_>) {
        if !self.is_open() {
            return;
        }
        self.phase = Phase::Draining;
        self.visit(call, |channels, visit| {
            channels.wake_openers(visit.wakes);
            channels.oldest_first().into_iter().for_each(|channel| match channel.tenure() {
                Tenure::Leased => channel.end(Ending::Lost(LostReason::ClientClosed), visit),
                Tenure::Shared => channel.end(shared.clone(), visit),
                Tenure::Finished => {}
            });
        });
        self.mark_control();
        self.control.wake(call.wakes);
    }

    /// A close that began before an abort fails, since its caller does not know of the abort.
    pub fn poll_hung_up(&mut self, was_aborted: bool, wait: Wait<'_>) -> Poll<Result<(), Error>> {
        if !self.has_hung_up {
            return self.closers.add(wait);
        }
        Poll::Ready(if self.is_aborted == was_aborted { Ok(()) } else { Err(Error::Lost(LostReason::Aborted)) })
    }

    /// Turns the end of a wait for [`poll_hung_up`](Self::poll_hung_up) into the caller's answer, and gives up on
    /// whatever is left.
    pub fn conclude_close(&mut self, waited: Result<(), Error>, call: &mut Call<'_>) -> Result<(), FlushError> {
        let in_doubt = Shortfall { not_sent: 0, unconfirmed: std::mem::take(&mut self.common.health.in_doubt) };
        let gave_up = self.fail(&LostReason::ClientClosed, call) || !in_doubt.is_empty();
        if !std::mem::replace(&mut self.is_concluded, true) {
            self.record_loss(LostReason::ClientClosed, in_doubt);
        }
        let error = match waited {
            Err(error @ Error::Lost(LostReason::Aborted)) => Some(error),
            Err(error) if gave_up && self.total_loss().is_some() => Some(error),
            _ => self.failure(),
        };
        error.map_or(Ok(()), |error| Err(self.flush_error(error, Shortfall::default())))
    }

    /// Ends the session and fails every waiter. Says whether the session was still alive.
    pub fn fail(&mut self, reason: &LostReason, call: &mut Call<'_>) -> bool {
        if !self.is_alive() {
            return false;
        }
        self.phase = Phase::Lost(reason.clone());
        self.closers.wake_all(call.wakes);
        self.visit(call, |channels, visit| channels.fail(reason, visit));
        let lost = self.control.fail(call.wakes);
        self.record_loss(reason.clone(), lost);
        true
    }

    /// Ends the session, and from now on reports no loss.
    pub fn abort(&mut self, call: &mut Call<'_>) {
        self.fail(&LostReason::Aborted, call);
        self.is_aborted = true;
    }

    /// How many messages and control messages it has accepted.
    #[cfg(feature = "unstable-internals")]
    pub fn accepted(&mut self, now: Instant) -> u64 {
        self.control.appended() + self.stats(now).messages
    }

    pub fn stats(&mut self, now: Instant) -> Stats {
        let ((channels, total), health) = (self.channels.stats(&self.common, now), &self.common.health);
        Stats {
            #[cfg(feature = "metrics")]
            session: health.session.digest,
            messages: total.messages,
            bytes: total.bytes,
            queued_bytes: channels.iter().map(|channel| channel.queued_bytes).sum(),
            borrowed_bytes: self.common.budget.lent(),
            connections: (self.is_alive() && health.connected).into(),
            sessions: (self.is_alive() && health.has_session).into(),
            shared_memory_sessions: (self.is_alive() && health.connected && health.session.is_shared).into(),
            resumes: health.resumes,
            last_failure: health.last_failure.as_ref().map(ToString::to_string),
            pauses: self.pauses,
            saved_bytes: health.saved_bytes,
            checksum_failures: health.checksum_failures,
            unknown_messages: health.unknown_messages,
            round_trip: health.round_trip,
            socket_send_buffer: health.buffers.send,
            socket_recv_buffer: health.buffers.recv,
            channels,
            ..Stats::default()
        }
    }
}

/// What its connection calls.
impl Sender {
    pub fn health(&mut self) -> &mut Health {
        &mut self.common.health
    }

    /// For a loss that belongs to no one channel. One of nothing is none.
    pub fn record_loss(&mut self, reason: LostReason, lost: Shortfall) {
        if !lost.is_empty() {
            self.common.losses.record(FlushError::new(Error::Lost(reason), lost).at(self.destination(None)), None);
        }
    }

    /// A dial has an outcome: a session with these limits, or none.
    pub fn learn_limits(&mut self, limits: Option<Limits>, call: &mut Call<'_>) {
        if let Some(limits) = limits {
            self.common.max_message_size = self.common.max_message_size.min(limits.max_message_size);
            self.common.guaranteed_window = Some(limits.guaranteed_window as u64);
            self.common.targets.set_limit(limits.max_channels);
            self.channels.wake_openers(call.wakes);
        }
        self.common.awaiting_limits.take().into_iter().for_each(|mut waiters| waiters.wake_all(call.wakes));
    }

    /// The session has a new connection. The server repeats the pauses that still hold.
    pub fn resume(&mut self, now: Instant) {
        self.paused.clear();
        self.channels.restart_timeouts(now);
    }

    pub fn excuse(&mut self, absence: Absence) {
        self.channels.excuse(absence);
    }

    pub fn has_unsent_control(&self) -> bool {
        self.control.shortfall().not_sent > 0
    }

    /// Whether [`fill`](Self::fill) has anything to look at.
    pub fn is_due(&mut self) -> bool {
        self.common.schedule.is_due()
    }

    /// Gives the control lane, the urgent markers, and then each channel that has something, one turn at `sink`.
    pub fn fill(&mut self, sink: &mut impl Sink, call: &mut Call<'_>) -> Filled {
        let mut filled = Filled::default();
        if self.common.guaranteed_window.is_none() || !self.is_due() {
            return filled;
        }
        filled.receipts.extend(self.control.write(sink).map(Receipt::Control));
        filled.wants_ack = self.control.wants_ack();
        self.visit(call, |channels, visit| channels.write_urgent(sink, &mut filled, visit));
        // A frame is delivered only when all of it has come, so these go alone. They never do so twice in a row, or a
        // flood of them would starve the data.
        self.control_went_alone = !filled.receipts.is_empty() && !self.control_went_alone;
        if !self.control_went_alone {
            self.visit(call, |channels, visit| channels.write(sink, &mut filled, visit));
        }
        if self.control.can_send() {
            self.common.schedule.request(Need::Soon);
        }
        filled.has_more = self.is_due();
        filled
    }

    pub fn on_notice(&mut self, notice: LinkMessage, call: &mut Call<'_>) {
        match notice {
            LinkMessage::Grant(number, grant) => {
                self.visit(call, |all, visit| all.opened(number).map(|channel| channel.on_grant(&grant, visit)));
                // The thread that waits for the close may be this channel's consumer, and has to lift the target.
                if grant.window.is_some() && !self.is_open() {
                    self.closers.wake_all(call.wakes);
                }
            }
            LinkMessage::Refuse { channel, accepted, reason } => {
                self.visit(call, |channels, visit| channels.on_refusal(channel, &reason, accepted, visit));
                // Streams wait here for the loss of their requests. Each acknowledgement would wake them on the channel.
                self.closers.wake_all(call.wakes);
            }
            LinkMessage::Places(task, places) => self.visit(call, |all, visit| all.on_places(task, places, visit)),
            LinkMessage::ControlCredit(limit) => {
                self.control.grant(limit);
                if self.control.can_send() {
                    self.common.schedule.request(Need::Soon);
                }
            }
            LinkMessage::RefuseControl { count, last } => {
                let refused = Shortfall { not_sent: 0, unconfirmed: self.control.refuse(count, last) };
                self.record_loss(LostReason::NotAdmitted, refused);
            }
            LinkMessage::Pause(task) if self.paused.len() < MOST_PAUSED_TASKS => {
                self.pauses += u64::from(self.paused.insert(task));
            }
            LinkMessage::Release(task) => _ = self.paused.remove(&task),
            _ => {}
        }
    }

    /// The server holds the frame that was sent with these receipts.
    pub fn confirm(&mut self, receipts: &[Receipt], call: &mut Call<'_>) {
        // What a lost session had outstanding has been counted as lost, and must stay so.
        if matches!(self.phase, Phase::Lost(_)) {
            return;
        }
        self.common.health.acknowledgements += receipts.len() as u64;
        for receipt in receipts {
            match *receipt {
                Receipt::Control(position) => self.control.confirm(position, call.wakes),
                Receipt::Channel(number, point) => self.visit(call, |all, visit| all.confirm(number, point, visit)),
            }
        }
    }

    /// When to call [`on_timeout`](Self::on_timeout). No channel is given up without a connection.
    pub fn deadline(&self) -> Option<Instant> {
        let giving_up = self.channels.deadline().filter(|_| self.common.health.connected);
        [giving_up, self.common.schedule.deadline(), self.common.next_trim].into_iter().flatten().min()
    }

    pub fn on_timeout(&mut self, call: &mut Call<'_>) {
        self.visit(call, Channels::on_timeout);
    }

    /// Whether the connection should now end the session: cleanly, or for the reason given. A draining client closes
    /// here, once the server holds everything.
    pub fn ending(&mut self) -> Option<Option<LostReason>> {
        let is_all_held = self.channels.is_empty() && self.control.is_confirmed(self.control.appended());
        if self.phase == Phase::Draining && is_all_held {
            self.phase = Phase::Closed;
        }
        match &self.phase {
            Phase::Open | Phase::Draining => None,
            Phase::Closed => Some(None),
            Phase::Lost(reason) => Some(Some(reason.clone())),
        }
    }

    /// The connection has written its last, which lets `close` return.
    pub fn hang_up(&mut self, call: &mut Call<'_>) {
        self.has_hung_up = true;
        self.closers.wake_all(call.wakes);
    }
}
