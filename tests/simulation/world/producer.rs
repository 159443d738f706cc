//! A task that sends one flow.

use super::flow::Item;
use super::ledger::Ledger;
use super::places::may_open;
use super::settings::Settings;
use super::signals::time_of;
use super::trace;
use crate::calls::{self, Pending, Watch, cause, context, tried};
use std::collections::VecDeque;
use std::task::{Poll, ready};
use std::time::Duration;
use taskwire::checkpoint::Barrier;
use taskwire::internals::network::{Signal, accepted, confirming};
use taskwire::{AsyncClient, Channel, Error, FlushError, LostReason, Outbound, TaskId, TaskMessage};

#[derive(Clone, Copy, Debug)]
pub enum Job {
    Send(Item),
    /// Sends, and waits until the server holds it.
    Confirm(Item),
    /// An urgent marker of this length. It and all below need a `Channel`.
    Urgent(usize),
    /// It is an upgrade if the barrier has gone as a marker.
    UrgentBarrier(Barrier),
    Progress,
    Flush,
    Finish,
}

#[allow(clippy::large_enum_variant, reason = "a world has only a few, and their sizes depend on the features")]
enum Handle {
    Leased(Channel),
    /// It calls `send` on the client.
    Shared,
    Gone,
}

/// A call on the client that has not returned.
struct Call {
    future: Pending<Result<(), Error>>,
    /// Its message, until the client has accepted that.
    item: Option<Item>,
    confirms: bool,
}

pub struct Producer {
    pub source: TaskId,
    handle: Handle,
    jobs: VecDeque<Job>,
    call: Option<Call>,
    /// Whether its `Channel` is in a flush.
    is_flushing: bool,
    signal: Signal,
    /// Waits for the end of its `Channel`.
    pub closed: Option<Watch<Result<(), Error>>>,
    /// No message up to this size may be refused as too large.
    surest_limit: usize,
}

impl Producer {
    pub fn new(source: TaskId, surest_limit: usize) -> Self {
        let (handle, jobs, signal) = (Handle::Shared, VecDeque::new(), Signal::default());
        Self { source, handle, jobs, call: None, is_flushing: false, signal, closed: None, surest_limit }
    }

    pub fn is_idle(&self) -> bool {
        self.jobs.is_empty() && self.call.is_none() && !self.is_flushing
    }

    pub fn is_leased(&self) -> bool {
        matches!(self.handle, Handle::Leased(_))
    }

    /// Whether it has a `Channel` that has lost nothing.
    pub fn is_sound(&self) -> bool {
        matches!(&self.handle, Handle::Leased(channel) if channel.lost_reason().is_none())
    }

    pub fn is_gone(&self) -> bool {
        matches!(self.handle, Handle::Gone)
    }

    /// Goes on through a `Channel`. The flow has to be sound, or the lease would start another.
    pub fn lease(&mut self, client: &AsyncClient, settings: &Settings, ledger: &mut Ledger) {
        let (Handle::Shared, true, Some(target)) = (&self.handle, self.is_idle(), ledger[self.source].target) else {
            return;
        };
        if !may_open(client, target, settings) {
            return;
        }
        match client.channel(self.source, target) {
            Ok(channel) => {
                ledger[self.source].leased_from = Some(ledger[self.source].sent.len());
                self.closed = Some(Watch::new(channel.wait_closed_async()));
                self.handle = Handle::Leased(channel);
            }
            Err(error) => ledger.check_error(&error),
        }
    }

    pub fn assign(&mut self, job: Job) {
        if self.is_idle() {
            self.signal.raise();
        }
        if !self.is_gone() {
            self.jobs.push_back(job);
        }
    }

    /// Does `job` first, and then goes back to the send that it was waiting in. A flush is given up.
    pub fn interrupt(&mut self, job: Job) {
        if self.is_leased() {
            self.is_flushing = false;
            self.jobs.push_front(job);
            self.signal.raise();
        }
    }

    /// Does a few jobs, unless it waits and has not been woken. Says whether it tried.
    pub fn act(&mut self, client: &AsyncClient, ledger: &mut Ledger) -> bool {
        self.closed.iter_mut().for_each(Watch::poll);
        if self.is_idle() || !self.signal.take() {
            return false;
        }
        let signal = self.signal.clone();
        if (0..8).all(|_| self.work(client, Some(&signal), ledger).is_ready()) {
            signal.raise();
        }
        true
    }

    /// Does `job` if there is room now, and otherwise never comes back to it.
    pub fn try_once(&mut self, job: Job, client: &AsyncClient, ledger: &mut Ledger) {
        if self.is_idle() {
            self.assign(job);
            self.give_up(client, ledger);
        }
    }

    /// Does what a call does whose timeout has passed, and forgets the other jobs.
    pub fn give_up(&mut self, client: &AsyncClient, ledger: &mut Ledger) {
        if self.work(client, None, ledger).is_pending()
            && self.is_flushing
            && let Handle::Leased(channel) = &mut self.handle
        {
            let flushed = channel.flush(Duration::ZERO);
            self.conclude_flush(flushed, ledger);
        }
        (self.jobs, self.call, self.is_flushing) = (VecDeque::new(), None, false);
    }

    /// This gives no cause for any other loss, nor for a failed flush.
    pub fn abort(&mut self, ledger: &mut Ledger) {
        if let Handle::Leased(channel) = std::mem::replace(&mut self.handle, Handle::Gone) {
            ledger.note(if channel.lost_reason().is_some() {
                "channels aborted when lost"
            } else {
                "channels aborted"
            });
            channel.abort();
            let flow = &mut ledger[self.source];
            flow.is_aborted = true;
            flow.intent.get_or_insert(Err(LostReason::Aborted));
        }
        self.abandon(ledger);
    }

    /// Drops its handle.
    pub fn abandon(&mut self, ledger: &mut Ledger) {
        if self.is_leased() {
            ledger[self.source].intent.get_or_insert(Err(LostReason::Abandoned));
        }
        (self.handle, self.jobs, self.call, self.is_flushing) = (Handle::Gone, VecDeque::new(), None, false);
    }

    fn work(&mut self, client: &AsyncClient, signal: Option<&Signal>, ledger: &mut Ledger) -> Poll<()> {
        if self.call.is_some() {
            return self.poll_call(client, ledger);
        }
        if let (Handle::Leased(channel), true) = (&mut self.handle, self.is_flushing) {
            let flushed = ready!(channel.poll_confirmed(&mut context(&self.signal)));
            self.conclude_flush(flushed, ledger);
            return Poll::Ready(());
        }
        let (item, confirms) = match self.jobs.front().copied() {
            None => return Poll::Ready(()),
            Some(Job::Finish) => {
                self.finish(ledger);
                return Poll::Ready(());
            }
            // An interruption has put this barrier, or a later one, in front of it.
            Some(Job::Send(Item::Barrier(barrier))) if !ledger[self.source].may_send(barrier) => {
                self.jobs.pop_front();
                return Poll::Ready(());
            }
            Some(Job::Send(item)) => (item, false),
            Some(Job::Confirm(item)) => (item, true),
            Some(job) => return self.signal(job, signal, ledger),
        };
        let flow = &ledger[self.source];
        let payload = flow.payload(flow.sent.len(), item);
        let sent = if let Handle::Leased(channel) = &mut self.handle {
            let sent = ready!(match item {
                Item::Marker(_) | Item::Barrier(_) => calls::send_marker(channel, &payload, signal),
                Item::Message(len) => match (len + flow.sent.len()) % 4 {
                    0 => calls::send(channel, &payload, signal),
                    1 => calls::send_bytes(channel, &payload, signal),
                    2 => calls::send_parts(channel, &payload, signal),
                    _ => calls::send_with(channel, &payload, signal),
                },
            });
            self.is_flushing = confirms && sent.is_ok();
            sent
        } else {
            let message = match flow.target {
                Some(target) => TaskMessage::new(self.source, target, payload),
                None => TaskMessage::control(self.source, TaskId(0), payload),
            };
            ledger[self.source].is_retirable = ledger.places.is_some() && !message.is_control();
            if signal.is_some() {
                let client = client.clone();
                let future = Box::pin(async move {
                    if confirms {
                        confirming(&client).send_async(message).await
                    } else {
                        client.send_async(message).await
                    }
                    .map_err(cause)
                });
                self.call = Some(Call { future, item: Some(item), confirms });
                self.jobs.pop_front();
                return Poll::Ready(());
            }
            ready!(tried(client.try_send(message)))
        };
        self.jobs.pop_front();
        self.conclude_send(item, sent, ledger);
        Poll::Ready(())
    }

    fn signal(&mut self, job: Job, signal: Option<&Signal>, ledger: &mut Ledger) -> Poll<()> {
        let (Handle::Leased(channel), flow) = (&mut self.handle, &mut ledger[self.source]) else {
            panic!("{job:?} needs a channel")
        };
        let sent = match job {
            Job::Urgent(len) => {
                ready!(calls::send_urgent(channel, flow.urgent_payload(flow.urgent.len(), len), signal))
                    .map(|unsent| flow.accept_urgent(len, unsent))
            }
            Job::UrgentBarrier(barrier) if flow.may_send(barrier) || flow.may_upgrade(barrier) => {
                ready!(calls::send_urgent(channel, &barrier.encode(), signal))
                    .map(|unsent| flow.accept_urgent_barrier(barrier, unsent))
            }
            Job::Progress => {
                channel.send_progress(time_of(flow.progress.len())).map(|()| flow.accept_progress()).map_err(cause)
            }
            _ => Ok(()),
        };
        self.is_flushing = matches!(job, Job::Flush);
        self.jobs.pop_front();
        sent.unwrap_or_else(|error| self.fail(&error, ledger));
        Poll::Ready(())
    }

    fn poll_call(&mut self, client: &AsyncClient, ledger: &mut Ledger) -> Poll<()> {
        let Some(call) = &mut self.call else { return Poll::Ready(()) };
        let before = accepted(client);
        let outcome = call.future.as_mut().poll(&mut context(&self.signal));
        ledger[self.source].sent.extend(call.item.take_if(|_| accepted(client) > before));
        let (outcome, Call { item, confirms, .. }) = (ready!(outcome), self.call.take().unwrap());
        let flow = &mut ledger[self.source];
        match (outcome, item) {
            (Ok(()), Some(_)) => panic!("a send succeeded and queued nothing"),
            (Ok(()), None) if confirms => flow.confirm(flow.accepted()),
            (Ok(()), None) => {}
            (Err(error), Some(item)) => self.conclude_send(item, Err(error), ledger),
            (Err(error), None) => self.fail(&error, ledger),
        }
        Poll::Ready(())
    }

    fn conclude_send(&mut self, item: Item, sent: Result<(), Error>, ledger: &mut Ledger) {
        match sent {
            Ok(()) => ledger[self.source].accept(item),
            Err(Error::TooLarge { size, .. }) => assert!(size == item.len() && size > self.surest_limit),
            Err(error) => self.fail(&error, ledger),
        }
    }

    fn conclude_flush(&mut self, flushed: Result<(), FlushError>, ledger: &mut Ledger) {
        self.is_flushing = false;
        let count = ledger[self.source].accepted();
        let Err(failure) = flushed else { return ledger[self.source].confirm(count) };
        let error = failure.error().clone();
        let is_final = matches!(error, Error::Lost(_));
        assert_eq!(failure.task(), ledger[self.source].target);
        ledger.account(vec![(self.source, count)], failure.not_sent() + failure.unconfirmed());
        ledger.claim(vec![(self.source, count)], failure, is_final);
        if is_final {
            self.fail(&error, ledger);
        }
    }

    fn fail(&mut self, error: &Error, ledger: &mut Ledger) {
        trace!("  flow {} fails: {error}", self.source);
        ledger.check_refusal(error);
        if matches!(error, Error::Lost(LostReason::ChannelLimit)) {
            ledger.note("calls refused at the channel limit");
            // All that it has accepted still has to arrive.
            ledger[self.source].intent = Some(Err(LostReason::ChannelLimit));
        }
        assert!(!matches!(error, Error::Closed) || ledger[self.source].intent.is_some(), "closed, but by nobody");
        let flow = &ledger[self.source];
        if matches!(error, Error::Lost(LostReason::NotAdmitted)) {
            // Among several refused control messages, an admitted one is in doubt too.
            assert!(flow.is_barred || flow.target.is_none(), "refused without cause: {flow:?}");
            let what = if flow.target.is_some() { "channels" } else { "control messages" };
            ledger.note(format!("{what} not admitted"));
        }
        // Some take their loss back, as an engine does that cancels the query.
        if self.is_leased() && self.source.0.is_multiple_of(3) { self.abort(ledger) } else { self.abandon(ledger) }
    }

    fn finish(&mut self, ledger: &mut Ledger) {
        if let Handle::Leased(channel) = std::mem::replace(&mut self.handle, Handle::Gone) {
            match channel.finish() {
                Ok(()) => assert_eq!(ledger[self.source].intent.replace(Ok(())), None, "a channel ended twice"),
                Err(error) => {
                    ledger.check_refusal(&error);
                    ledger[self.source].intent.get_or_insert(Err(LostReason::Abandoned));
                }
            }
        }
        self.abandon(ledger);
    }

    pub fn describe(&self) -> String {
        let (source, job, is_in_a_call) = (self.source, self.jobs.front(), self.call.is_some() || self.is_flushing);
        format!("flow {source} (leased: {}, next: {job:?}, in a call: {is_in_a_call})", self.is_leased())
    }
}
