//! A worker with one client, and the tasks that send through it.

use super::flow::Ending;
use super::ledger::{Counts, Ledger};
use super::producer::Producer;
use super::settings::{ClientSettings, Settings};
use super::trace;
use crate::calls::{Pending, context};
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
}

pub struct Sender {
    pub settings: ClientSettings,
    pub path: Path,
    /// The first is the control lane.
    pub producers: Vec<Producer>,
    /// `None` once it is dropped.
    pub client: Option<AsyncClient>,
    call: Option<Call>,
    signal: Signal,
    changes: Arc<Mutex<Vec<LinkChange>>>,
    surest_limit: usize,
    is_open: bool,
    has_closed_cleanly: bool,
}

impl Sender {
    pub fn start(network: &mut Network, settings: &Settings, dice: &mut Dice<'_>, ledger: &mut Ledger) -> Self {
        let own = settings.choose_client(dice);
        trace!("  {own:?}");
        let changes = Arc::<Mutex<Vec<LinkChange>>>::default();
        let log = changes.clone();
        let config =
            settings.client(&own, |link| link.on_event(move |event| log.lock().unwrap().push(event.change().clone())));
        let path = Path::new(own.shape);
        if own.is_old {
            path.hide_features();
        }
        Self {
            client: Some(network.connect(config, &path).unwrap()),
            settings: own,
            path,
            producers: vec![Producer::new(ledger.add_flow(None), TaskMessage::MAX_CONTROL_SIZE)],
            call: None,
            signal: Signal::default(),
            changes,
            surest_limit: settings.max_message_size,
            is_open: true,
            has_closed_cleanly: false,
        }
    }

    pub fn sources(&self) -> impl Iterator<Item = TaskId> {
        self.producers.iter().map(|producer| producer.source)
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
        let mut producer = Producer::new(ledger.add_flow(Some(target)), self.surest_limit);
        trace!("  flow {} goes to task {target}", producer.source);
        if !dice.one_in(4) {
            producer.lease(client, ledger);
        }
        ledger[producer.source].is_old = self.settings.is_old;
        // Only a `Channel` can send barriers.
        ledger[producer.source].is_input = producer.is_leased() && settings.aligner_of(target).is_some();
        self.producers.push(producer);
    }

    /// Says whether anything was tried.
    pub fn act(&mut self, ledger: &mut Ledger) -> bool {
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
            self.call = Some(Call { future, covered: Some(ledger.accepted(self.sources())) });
            self.poll_call(ledger);
        }
    }

    pub fn close(&mut self, ledger: &mut Ledger) {
        let (Some(client), None, true) = (self.client.clone(), &self.call, self.is_open) else { return };
        let cut_short = Err(LostReason::ClientClosed);
        let is_lost = matches!(self.changes.lock().unwrap().last(), Some(LinkChange::Lost(_)));
        self.end_flows(&cut_short, if is_lost { &cut_short } else { &Ok(()) }, ledger);
        self.call = Some(Call { future: Box::pin(async move { client.close_async().await }), covered: None });
        self.poll_call(ledger);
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
        self.conclude(outcome, ledger.accepted(self.sources()), is_close, ledger);
    }

    fn poll_call(&mut self, ledger: &mut Ledger) {
        let Some(call) = &mut self.call else { return };
        let Poll::Ready(outcome) = call.future.as_mut().poll(&mut context(&self.signal)) else { return };
        let covered = self.call.take().and_then(|call| call.covered);
        let is_close = covered.is_none();
        // A flush that succeeded says nothing of what was accepted meanwhile.
        let covered = covered.filter(|_| outcome.is_ok()).unwrap_or_else(|| ledger.accepted(self.sources()));
        self.conclude(outcome, covered, is_close, ledger);
    }

    fn conclude(&mut self, outcome: Result<(), FlushError>, covered: Counts, is_close: bool, ledger: &mut Ledger) {
        match outcome {
            Ok(()) => {
                covered.into_iter().for_each(|(source, count)| ledger[source].confirm(count));
                self.has_closed_cleanly |= is_close;
            }
            Err(error) => {
                // Only after a timeout may what was not sent still go.
                let is_final = is_close || matches!(error.error(), Error::Lost(_));
                ledger.claim(covered, error, is_final);
            }
        }
    }

    /// The flows whose clean end a `close` has confirmed.
    pub fn finished<'a>(&'a self, ledger: &'a Ledger) -> impl Iterator<Item = TaskId> + 'a {
        self.sources().skip(1).filter(|&source| self.has_closed_cleanly && ledger[source].intent == Some(Ok(())))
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
