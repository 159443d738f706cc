//! Waiting until the server holds what was sent, ending a client, and saying what was lost.

use super::backlog::Position;
use super::channel::SendChannel;
use super::outcome::ChannelRef;
use super::round::Urgency;
use super::sender::{Call, Phase, Sender};
use super::signals::Serial;
use crate::error::{Error, FlushError, Shortfall};
use crate::reason::LostReason;
use crate::wake::Wait;
use crate::wire::Ending;
use std::task::{Poll, ready};

/// A place in a channel, or in the control lane, to wait for. What is sent later does not prolong the wait.
#[derive(Clone, Debug)]
pub(crate) struct Mark {
    pub(super) channel: Option<ChannelRef>,
    pub(super) position: Position,
    signals: Serial,
    scope: Scope,
}

/// What a mark answers for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Scope {
    /// All up to its position.
    Lane,
    /// The same for a client's flush, which passes over an aborted channel.
    Client,
    /// The one control message at its position, which the server may refuse.
    Message,
}

impl Sender {
    /// Marks the last thing that the channel has accepted, and has the server asked to acknowledge it at once.
    pub fn mark(&mut self, name: &ChannelRef) -> Mark {
        let (position, signals) = match self.channels.get_mut(&name.number).filter(|channel| !channel.has_failed()) {
            Some(channel) => {
                let position = channel.appended();
                let signals = &mut channel.backlog.signals;
                let serial = signals.accepted();
                let is_new = std::mem::replace(&mut channel.awaited, position).max(channel.confirmed) < position;
                if is_new | (std::mem::replace(&mut signals.awaited, serial).max(signals.confirmed) < serial) {
                    self.round.add(channel);
                    self.round.flush(Urgency::Now);
                }
                (position, serial)
            }
            None => (name.loss().map_or(0, |loss| loss.last), Serial::default()),
        };
        Mark { channel: Some(name.clone()), position, signals, scope: Scope::Lane }
    }

    /// The same for the control lane.
    pub fn mark_control(&mut self) -> Mark {
        let position = self.control.appended();
        if std::mem::replace(&mut self.control.awaited, position) < position {
            self.round.flush(Urgency::Now);
        }
        Mark { channel: None, position, signals: Serial::default(), scope: Scope::Lane }
    }

    /// Marks the control message that has just been accepted.
    pub fn mark_control_message(&mut self) -> Mark {
        Mark { scope: Scope::Message, ..self.mark_control() }
    }

    /// Marks everything accepted so far, but for failed channels: the losses speak for those.
    pub fn mark_all(&mut self) -> Vec<Mark> {
        let mut names = self.channel_names();
        names.retain(|name| name.loss().is_none());
        let marks = std::iter::once(self.mark_control()).chain(names.iter().map(|name| self.mark(name)));
        marks.map(|mark| Mark { scope: Scope::Client, ..mark }).collect()
    }

    /// Oldest first.
    fn channel_names(&self) -> Vec<ChannelRef> {
        let mut names: Vec<_> = self.channels.values().map(|channel| channel.name.clone()).collect();
        names.sort_unstable_by_key(|name| name.number);
        names
    }

    /// Has the connection write what has gathered, without asking for an acknowledgement.
    pub fn push_out(&mut self) {
        if self.round.len() > 0 || self.round.is_due() {
            self.round.flush(Urgency::Now);
        }
    }

    pub fn poll_confirmed(&mut self, mark: &Mark, wait: Wait<'_>) -> Poll<Result<(), Error>> {
        if mark.scope == Scope::Message && self.control.may_be_refused(mark.position) {
            return Poll::Ready(Err(Error::Lost(LostReason::NotAdmitted)));
        }
        let (confirmed, signals, failure, waiters) = match &mark.channel {
            None => {
                let failure = if let Phase::Lost(reason) = &self.phase { Some(reason) } else { None };
                (self.control.confirmed, Serial::ALL, failure, Some(&mut self.control.waiters))
            }
            Some(name) => match (name.loss(), self.channels.get_mut(&name.number)) {
                (Some(loss), _) => (loss.confirmed, loss.confirmed_signals, Some(&loss.reason), None),
                (None, Some(it)) => (it.confirmed, it.backlog.signals.confirmed, None, Some(&mut it.waiters)),
                // Without a loss, a channel is forgotten only when the server holds its end.
                (None, None) => (Position::MAX, Serial::ALL, None, None),
            },
        };
        match (failure, waiters) {
            _ if confirmed >= mark.position && signals >= mark.signals => Poll::Ready(Ok(())),
            (Some(reason), _) => Poll::Ready(Err(Error::Lost(reason.clone()))),
            (None, waiters) => waiters.map_or(Poll::Ready(Ok(())), |waiters| waiters.add(wait)),
        }
    }

    /// Takes the marks off the list as they are confirmed.
    pub fn poll_all_confirmed(&mut self, marks: &mut Vec<Mark>, wait: Wait<'_>) -> Poll<Result<(), Error>> {
        while let Some(mark) = marks.last() {
            if !(mark.scope == Scope::Client && mark.channel.as_ref().is_some_and(ChannelRef::is_aborted)) {
                ready!(self.poll_confirmed(mark, wait))?;
            }
            marks.pop();
        }
        Poll::Ready(Ok(()))
    }

    /// What the channel has accepted and the server is not known to hold.
    pub fn shortfall(&mut self, name: &ChannelRef) -> Shortfall {
        match (name.loss(), self.channels.get_mut(&name.number)) {
            (Some(loss), _) => loss.shortfall,
            (None, channel) => channel.map(|channel| channel.shortfall()).unwrap_or_default(),
        }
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
        self.losses.total().filter(|_| !self.is_aborted)
    }

    /// Adds the losses to what is still on its way.
    fn flush_error(&self, error: Error, live: Shortfall) -> FlushError {
        let losses = self.losses.total();
        let mut failure = FlushError::new(error, live).at(self.destination(losses.as_ref().and_then(FlushError::task)));
        losses.iter().for_each(|losses| failure.absorb(losses));
        failure
    }

    /// Turns the end of a wait for [`mark_all`](Self::mark_all) into the caller's answer. A loss fails every later
    /// flush until it is taken: reported only once, it could go to another thread than the one whose messages they were.
    pub fn conclude_flush(&mut self, waited: Result<(), Error>) -> Result<(), FlushError> {
        let Some(error) = self.failure().or(waited.err()) else { return Ok(()) };
        let mut live = self.control.shortfall();
        self.channels
            .values_mut()
            .filter(|channel| !channel.has_failed())
            .for_each(|channel| live += channel.shortfall());
        if matches!(error, Error::Lost(_)) {
            // Beside a loss, "not sent" invites the caller to send again, and these are still on their way.
            live = Shortfall { not_sent: 0, unconfirmed: live.not_sent + live.unconfirmed };
        }
        Err(self.flush_error(error, live))
    }

    /// Takes nothing more, and lets the connection deliver the rest. A channel that is still leased ends as lost, and
    /// the others end as `shared`.
    pub fn drain(&mut self, shared: &Ending, call: &mut Call<'_>) {
        if self.phase != Phase::Open {
            return;
        }
        self.phase = Phase::Draining;
        self.openers.wake_all(call.wakes);
        for name in self.channel_names() {
            let is_leased = self.channels.get(&name.number).is_some_and(|channel| channel.is_leased);
            // It fails only for a channel that has ended already.
            _ = self.end(&name, if is_leased { Ending::Lost(LostReason::ClientClosed) } else { shared.clone() }, call);
        }
        self.mark_control();
        self.control.waiters.wake_all(call.wakes);
    }

    /// Whether the connection should now end the session: cleanly, or for the reason given. A draining client closes
    /// here, once the server holds everything.
    pub fn ending(&mut self) -> Option<Option<LostReason>> {
        if self.phase == Phase::Draining && self.channels.is_empty() && self.control.shortfall().is_empty() {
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
        let in_doubt = Shortfall { not_sent: 0, unconfirmed: std::mem::take(&mut self.in_doubt) };
        let gave_up = self.fail(&LostReason::ClientClosed, call) || !in_doubt.is_empty();
        if !in_doubt.is_empty() && !self.is_concluded {
            self.record_loss(FlushError::new(Error::Lost(LostReason::ClientClosed), in_doubt));
        }
        self.is_concluded = true;
        let error = match waited {
            Err(error @ Error::Lost(LostReason::Aborted)) => Some(error),
            Err(error) if gave_up && self.total_loss().is_some() => Some(error),
            _ => self.failure(),
        };
        error.map_or(Ok(()), |error| Err(self.flush_error(error, Shortfall::default())))
    }

    /// Whether it has accepted anything that the server is not known to hold: a message, a marker or a clean end.
    pub fn has_unconfirmed(&mut self) -> bool {
        let has_any = |channel: &mut SendChannel| {
            !channel.has_failed() && (channel.ending == Some(Ending::Finished) || !channel.shortfall().is_empty())
        };
        self.in_doubt > 0 || !self.control.shortfall().is_empty() || self.channels.values_mut().any(|it| has_any(it))
    }

    pub fn is_concluded(&self) -> bool {
        self.is_concluded
    }

    /// Ends the session and fails every waiter. Says whether the session was still alive.
    pub fn fail(&mut self, reason: &LostReason, call: &mut Call<'_>) -> bool {
        if !self.is_alive() {
            return false;
        }
        self.phase = Phase::Lost(reason.clone());
        self.closers.wake_all(call.wakes);
        for name in self.channel_names() {
            self.fail_channel(name.number, reason, 0, call);
            self.forget(name.number, call);
        }
        let lost = self.control.fail(call.wakes);
        if !lost.is_empty() {
            self.record_loss(FlushError::new(Error::Lost(reason.clone()), lost));
        }
        true
    }
}
