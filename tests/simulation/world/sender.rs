//! A worker with one client, and the tasks that send through it.

use super::flow::Ending;
use super::ledger::{Client, Counts, Ledger, address_of};
use super::producer::Producer;
use super::settings::{ClientSettings, Settings};
use super::trace;
use crate::calls::{Pending, Watch, context, once};
use crate::dice::Dice;
use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::time::Duration;
use taskwire::internals::network::{Network, Path, Signal};
use taskwire::{AsyncClient, Error, FlushError, IConnection, LinkChange, LostReason, Outbound, TaskId, TaskMessage};

/// A call on the whole client that has not returned.
struct Call {
    future: Pending<Result<(), FlushError>>,
    /// What a flush covers. `None` for a close.
    covered: Option<Counts>,
    /// Whether it began after the client was aborted, so that it has to succeed and promises nothing.
    follows_abort: bool,
}

pub struct Sender {
    /// Its place among the ledger's clients.
    index: usize,
    pub settings: ClientSettings,
    pub path: Path,
    /// The first is a control lane.
    pub producers: Vec<Producer>,
    /// `None` once it is dropped.
    pub client: Option<AsyncClient>,
    call: Option<Call>,
    signal: Signal,
    changes: Arc<Mutex<Vec<LinkChange>>>,
    closed: Watch<Result<(), Error>>,
    surest_limit: usize,
    is_open: bool,
    has_closed_cleanly: bool,
    /// Whether it may have lost something before it was aborted, which it then no longer reports.
    may_have_forgiven: bool,
}

impl Sender {
    pub fn start(network: &mut Network, settings: &Settings, own: ClientSettings, ledger: &mut Ledger) -> Self {
        trace!("  {own:?}");
        let index = ledger.clients.len();
        ledger.clients.push(Client { name: own.name, epoch: own.epoch, has_aborted: false, taken: None });
        let changes = Arc::<Mutex<Vec<LinkChange>>>::default();
        let log = changes.clone();
        let config =
            settings.client(&own, |link| link.on_event(move |event| log.lock().unwrap().push(event.change().clone())));
        let path = Path::new(own.shape);
        path.set_origin(address_of(index));
        let client = network.connect(config, &path).unwrap();
        let control = ledger.add_flow(index, None, settings.has_admit);
        Self {
            index,
            closed: Watch::new(client.wait_closed_async()),
            client: Some(client),
            settings: own,
            path,
            producers: vec![Producer::new(control, TaskMessage::MAX_CONTROL_SIZE)],
            call: None,
            signal: Signal::default(),
            changes,
            surest_limit: settings.max_message_size,
            is_open: true,
            has_closed_cleanly: false,
            may_have_forgiven: false,
        }
    }

    pub fn sources(&self) -> impl Iterator<Item = TaskId> {
        self.producers.iter().map(|producer| producer.source)
    }

    /// What the flows have accepted that the client answers for.
    fn accepted(&self, ledger: &Ledger) -> Counts {
        ledger.accepted(self.sources().filter(|&source| !ledger[source].is_aborted))
    }

    /// Whether it has been neither closed nor dropped.
    pub fn is_open(&self) -> bool {
        self.is_open
    }

    pub fn is_in_a_call(&self) -> bool {
        self.call.is_some()
    }

    pub fn open(&mut self, settings: &Settings, dice: &mut Dice<'_>, ledger: &mut Ledger) {
        let target = settings.any_task(dice);
        let Some(client) = self.client.as_ref().filter(|_| self.is_open) else { return };
        if settings.has_admit && dice.one_in(3) {
            // A second source on the control lane, so that refused messages lie among admitted ones.
            let source = ledger.add_flow(self.index, None, true);
            return self.producers.push(Producer::new(source, TaskMessage::MAX_CONTROL_SIZE));
        }
        let mut producer =
            Producer::new(ledger.add_flow(self.index, Some(target), settings.has_admit), self.surest_limit);
        trace!("  flow {} goes to task {target}", producer.source);
        if !dice.one_in(4) {
            producer.lease(client, settings, ledger);
        }
        // Only a `Channel` can send barriers.
        ledger[producer.source].is_input = producer.is_leased() && settings.aligner_of(target).is_some();
        self.producers.push(producer);
    }

    /// Says whether anything was tried.
    pub fn act(&mut self, ledger: &mut Ledger) -> bool {
        self.closed.poll();
        let Some(client) = &self.client else { return false };
        let acted = self.producers.iter_mut().fold(false, |acted, producer| producer.act(client, ledger) | acted);
        if self.call.is_none() || !self.signal.take() {
            return acted;
        }
        self.poll_call(ledger);
        true
    }

    pub fn flush(&mut self, ledger: &mut Ledger) {
        if let (Some(client), None) = (self.client.clone(), &self.call) {
            let future = Box::pin(async move { client.flush_async().await });
            self.begin(future, Some(self.accepted(ledger)), ledger);
        }
    }

    fn begin(&mut self, future: Pending<Result<(), FlushError>>, covered: Option<Counts>, ledger: &mut Ledger) {
        self.call = Some(Call { future, covered, follows_abort: ledger.clients[self.index].has_aborted });
        self.poll_call(ledger);
    }

    /// A call that is waiting has to stay truthful.
    pub fn abort(&mut self, ledger: &mut Ledger) {
        self.poll_call(ledger);
        let Some(client) = self.client.as_ref().filter(|_| !ledger.clients[self.index].has_aborted) else { return };
        client.abort();
        assert!(client.is_closed() && client.take_loss().is_none() && client.stats().queued_bytes == 0);
        ledger.note(if self.call.is_some() { "clients aborted in a flush or close" } else { "clients aborted" });
        self.may_have_forgiven = !ledger.excuses_nothing();
        ledger.clients[self.index].has_aborted = true;
        // The goodbye may not get through.
        [LostReason::Aborted, LostReason::SessionExpired].iter().for_each(|reason| ledger.excuse(reason));
    }

    pub fn take_loss(&mut self, ledger: &mut Ledger) {
        let Some(client) = &self.client else { return };
        let Some(loss) = client.take_loss() else { return };
        assert!(client.take_loss().is_none(), "a loss was taken twice");
        if let Poll::Ready(Err(failure)) = once(client.flush_async()) {
            assert!(client.lost_reason().is_some(), "a loss was taken and is still reported: {failure}");
        }
        ledger.note("losses taken");
        *ledger.clients[self.index].taken.get_or_insert(0) += loss.not_sent() + loss.unconfirmed();
        ledger.claim(self.accepted(ledger), loss, true);
    }

    pub fn close(&mut self, ledger: &mut Ledger) {
        let (Some(client), None, true) = (self.client.clone(), &self.call, self.is_open) else { return };
        let cut_short = Err(LostReason::ClientClosed);
        let is_lost = matches!(self.changes.lock().unwrap().last(), Some(LinkChange::Lost(_)));
        self.end_flows(&cut_short, if is_lost { &cut_short } else { &Ok(()) }, ledger);
        self.begin(Box::pin(async move { client.close_async().await }), None, ledger);
    }

    /// Drops the client and its channels.
    pub fn abandon(&mut self, ledger: &mut Ledger) {
        self.producers.iter_mut().for_each(|producer| producer.abandon(ledger));
        self.end_flows(&Err(LostReason::Abandoned), &Err(LostReason::Abandoned), ledger);
        (self.client, self.call) = (None, None);
    }

    fn end_flows(&mut self, leased: &Ending, shared: &Ending, ledger: &mut Ledger) {
        self.is_open = false;
        for producer in &self.producers {
            ledger[producer.source].intent.get_or_insert(if producer.is_leased() { leased } else { shared }.clone());
        }
    }

    /// Lets the timeout of the current call pass. A close loses messages by that.
    pub fn time_out(&mut self, may_lose: bool, ledger: &mut Ledger) {
        let Some(is_close) = self.call.as_ref().map(|call| call.covered.is_none()).filter(|it| !it || may_lose) else {
            return;
        };
        let was_woken = self.signal.is_raised();
        self.poll_call(ledger);
        let (Some(_), Some(client)) = (self.call.take(), &self.client) else {
            return assert!(was_woken, "a flush or close could have returned and was not woken");
        };
        if is_close {
            [LostReason::ClientClosed, LostReason::SessionExpired].iter().for_each(|reason| ledger.excuse(reason));
        }
        let outcome = if is_close { client.close(Duration::ZERO) } else { client.flush(Duration::ZERO) };
        let covered = (!is_close).then(|| self.accepted(ledger));
        self.conclude(outcome, covered, ledger.clients[self.index].has_aborted, ledger);
    }

    fn poll_call(&mut self, ledger: &mut Ledger) {
        let Some(call) = &mut self.call else { return };
        let Poll::Ready(outcome) = call.future.as_mut().poll(&mut context(&self.signal)) else { return };
        let Call { covered, follows_abort, .. } = self.call.take().unwrap();
        self.conclude(outcome, covered, follows_abort, ledger);
    }

    /// Its arguments are as in a [`Call`].
    fn conclude(
        &mut self,
        outcome: Result<(), FlushError>,
        covered: Option<Counts>,
        follows_abort: bool,
        ledger: &mut Ledger,
    ) {
        if follows_abort {
            ledger.note("flushes and closes after their client's abort");
            return outcome.expect("an aborted client still reports a loss");
        }
        let (is_close, accepted, taken) = (covered.is_none(), self.accepted(ledger), ledger.clients[self.index].taken);
        if let Err(error) = outcome {
            ledger.account(accepted.clone(), error.not_sent() + error.unconfirmed() + taken.unwrap_or(0));
            // Only after a timeout may what was not sent still go.
            let is_final = is_close || matches!(error.error(), Error::Lost(_));
            return ledger.claim(accepted, error, is_final);
        }
        assert!(!(is_close && ledger.clients[self.index].has_aborted), "a close was aborted and succeeded");
        if self.may_have_forgiven {
            return;
        }
        if accepted.len() < self.producers.len() {
            ledger.note(if is_close {
                "closes that succeeded after an abort"
            } else {
                "flushes that succeeded after an abort"
            });
        }
        // A flush that succeeded says nothing of what was accepted meanwhile.
        let mut covered = covered.unwrap_or(accepted);
        covered.retain(|&(source, _)| !ledger[source].is_aborted);
        if let Some(taken) = taken {
            ledger.note("flushes and closes that succeeded after a loss");
            ledger.account(covered.clone(), taken);
            covered.retain(|(source, _)| self.producers.iter().any(|it| it.source == *source && it.is_sound()));
        }
        covered.into_iter().for_each(|(source, count)| ledger[source].confirm(count));
        self.has_closed_cleanly |= is_close && taken.is_none();
    }

    /// The flows whose clean end a `close` has confirmed.
    pub fn finished<'a>(&'a self, ledger: &'a Ledger) -> impl Iterator<Item = TaskId> + 'a {
        self.sources().filter(|&source| {
            self.has_closed_cleanly && ledger[source].target.is_some() && ledger[source].intent == Some(Ok(()))
        })
    }

    /// The flows whose clean end `wait_closed` has confirmed. With the session over, every such wait has to be.
    pub fn awaited(&mut self) -> Vec<TaskId> {
        self.closed.poll();
        let is_clean = matches!(self.closed.outcome.as_ref().expect("the client's end is still awaited"), Ok(()));
        let last = self.changes.lock().unwrap().last().cloned();
        assert!(is_clean == (last == Some(LinkChange::Closed)), "{:?} after {last:?}", self.closed.outcome);
        let finished = self.producers.iter_mut().filter_map(|Producer { source, closed, .. }| {
            closed.as_mut()?.poll();
            let outcome = closed.as_ref()?.outcome.as_ref();
            outcome.unwrap_or_else(|| panic!("the end of flow {source} is still awaited")).is_ok().then_some(*source)
        });
        finished.collect()
    }

    /// Link events come in an order that makes sense, and only a crash leaves out the last.
    pub fn check_changes(&self, ledger: &Ledger) {
        use LinkChange::{Closed, Down, Lost, Resumed, Up};
        let changes = self.changes.lock().unwrap();
        for (index, change) in changes.iter().enumerate() {
            let follows = matches!(
                (changes[..index].last(), change),
                (None, Up)
                    | (Some(Up | Resumed), Down(_))
                    | (Some(Down(_)), Resumed)
                    | (None | Some(Up | Resumed | Down(_)), Closed | Lost(_))
            );
            assert!(follows, "link events are out of order: {changes:?}");
        }
        match changes.last() {
            Some(Closed) => {}
            Some(Lost(reason)) => ledger.check_reason(reason),
            _ => ledger.check_reason(&LostReason::ReactorStopped),
        }
    }

    pub fn describe(&self) -> String {
        let producers: Vec<_> = self.producers.iter().map(Producer::describe).collect();
        let (stats, changes) = (self.client.as_ref().map(AsyncClient::stats), self.changes.lock().unwrap());
        format!(
            "client (in a call: {}, last event: {:?}): {producers:#?}\n{stats:?}",
            self.is_in_a_call(),
            changes.last()
        )
    }
}
