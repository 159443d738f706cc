//! A task that reads its queue through an aligner.

use super::barriers::Complete;
use super::flow::Flow;
use super::ledger::Ledger;
use super::trace;
use crate::calls::{Pending, context};
use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::task::{Poll, ready};
use taskwire::checkpoint::{Aligner, AlignerConfig, Barrier, Cause, Event, Input};
use taskwire::internals::network::Signal;
use taskwire::{Delivery, RecvError, TaskId, TaskQueue};

pub struct Aligning {
    task: TaskId,
    aligner: Rc<RefCell<Aligner>>,
    /// A receive that waits. It has the aligner borrowed.
    call: Option<Pending<Result<Event, RecvError>>>,
    /// That of the task's reader.
    signal: Signal,
    inputs: BTreeSet<TaskId>,
    /// How many of the ledger's flows it has looked at.
    known: usize,
    is_cramped: bool,
    /// Whether its server has closed. An input without a channel is then lost too.
    pub is_closed: bool,
    /// The checkpoint that is under way.
    current: Option<Barrier>,
    /// Its snapshot: whether it is aligned, and how many of each input's items it has.
    snapshot: Option<(bool, BTreeMap<TaskId, usize>)>,
    given_up: Option<Barrier>,
    /// The last checkpoint that was completed or abandoned.
    pub concluded: Option<Barrier>,
}

impl Aligning {
    pub fn new(queue: &TaskQueue, max_in_flight: Option<usize>, signal: Signal) -> Self {
        let mut aligner = Aligner::new(AlignerConfig::new().max_in_flight(max_in_flight.unwrap_or(usize::MAX)));
        aligner.add_queue(queue, []);
        Self {
            task: queue.task(),
            aligner: Rc::new(RefCell::new(aligner)),
            call: None,
            signal,
            inputs: BTreeSet::new(),
            known: 0,
            is_cramped: max_in_flight.is_some(),
            is_closed: false,
            current: None,
            snapshot: None,
            given_up: None,
            concluded: None,
        }
    }

    pub fn inputs(&self) -> &BTreeSet<TaskId> {
        &self.inputs
    }

    pub fn has_started(&self, barrier: Barrier) -> bool {
        self.current.max(self.concluded) >= Some(barrier)
    }

    /// Cancels the receive for a call of the engine's, and has the task receive again.
    fn tell(&mut self, call: impl FnOnce(&mut Aligner)) {
        self.call = None;
        call(&mut self.aligner.borrow_mut());
        self.signal.raise();
    }

    /// Declares the inputs that are new, unless they have gone to an earlier queue.
    pub fn learn_inputs(&mut self, ledger: &Ledger) {
        for flow in &ledger.flows()[std::mem::replace(&mut self.known, ledger.flows().len())..] {
            if flow.is_input && flow.channel.is_none() && !flow.is_discarded {
                let input = Input::new(flow.source, self.task);
                self.inputs.insert(flow.source);
                self.tell(|aligner| aligner.add_input(input));
            }
        }
    }

    pub fn remove_inputs(&mut self, ledger: &Ledger, is_unwanted: impl Fn(&Flow) -> bool) {
        for source in self.inputs.clone().into_iter().filter(|&source| is_unwanted(&ledger[source])) {
            let input = Input::new(source, self.task);
            self.inputs.remove(&source);
            self.tell(|aligner| aligner.remove_input(input));
        }
    }

    /// What a timeout does.
    pub fn stop_aligning(&mut self) {
        self.tell(Aligner::stop_aligning);
    }

    pub fn abandon(&mut self, barrier: Barrier) {
        self.given_up = Some(barrier);
        self.tell(|aligner| aligner.abandon(barrier));
    }

    /// Takes one event, and returns the delivery in it, if it has one.
    pub fn poll_recv(&mut self, ledger: &mut Ledger) -> Poll<Result<Option<Delivery>, RecvError>> {
        let mut event = ready!(self.poll_event())?;
        // The batch that was too much is out of the queue already, so an audit must not come before its event. An early
        // barrier's start can lie in between.
        let is_too_large = matches!(event, Event::Abandoned { cause: Cause::TooLarge, .. });
        while is_too_large && matches!(event, Event::Abandoned { .. } | Event::Started(_)) {
            self.handle(event, ledger);
            let Poll::Ready(next) = self.poll_event() else { return Poll::Ready(Ok(None)) };
            event = next?;
        }
        Poll::Ready(Ok(self.handle(event, ledger)))
    }

    fn poll_event(&mut self) -> Poll<Result<Event, RecvError>> {
        let call = self.call.get_or_insert_with(|| Box::pin(receive(self.aligner.clone())));
        let event = ready!(call.as_mut().poll(&mut context(&self.signal)));
        self.call = None;
        Poll::Ready(event)
    }

    fn handle(&mut self, event: Event, ledger: &mut Ledger) -> Option<Delivery> {
        let (delivery, is_declared) = match event {
            Event::Batch(batch) => (Delivery::Batch(batch), true),
            Event::End(end) => (Delivery::End(end), true),
            Event::Other(delivery) => (delivery, true),
            Event::Undeclared(delivery) => (delivery, false),
            Event::Lost(lost) => return Some(Delivery::Lost(lost)),
            event => {
                trace!("  the aligner says {event:?}");
                self.conclude(event, ledger);
                return None;
            }
        };
        assert_eq!(self.inputs.contains(&delivery.source()), is_declared, "{delivery:?}");
        Some(delivery)
    }

    /// Checks a conclusion that the aligner has drawn.
    fn conclude(&mut self, event: Event, ledger: &mut Ledger) {
        let mut unfinished = self.inputs.iter().map(|&source| &ledger[source]).filter(|it| it.outcome != Some(Ok(())));
        match event {
            Event::Progress(time) => {
                unfinished.for_each(|flow| assert!(flow.has_promised(time), "{time} is too late for {flow:?}"));
                ledger.note("event time has risen");
            }
            Event::Finished => assert!(unfinished.next().is_none(), "finished before its inputs"),
            Event::Closed(_) => assert!(self.is_closed, "a queue closed before its server"),
            Event::Started(barrier) => {
                assert!(self.current.replace(barrier).is_none() && self.concluded < Some(barrier), "{barrier:?}");
            }
            Event::Snapshot { barrier, aligned, .. } => {
                assert!(self.current == Some(barrier) && self.snapshot.is_none(), "a stray snapshot of {barrier:?}");
                let taken = self.inputs.iter().map(|&source| (source, ledger[source].delivered.items));
                self.snapshot = Some((aligned, taken.collect()));
            }
            Event::Complete(checkpoint) => {
                let (is_aligned, then) = self.end(checkpoint.barrier()).expect("complete without a snapshot");
                // An input that was declared after the snapshot has nothing in it, and was not aligned.
                let is_aligned = is_aligned && self.inputs.iter().all(|source| then.contains_key(source));
                let taken = self.inputs.iter().map(|&source| (source, then.get(&source).copied().unwrap_or(0)));
                ledger.complete(Complete { checkpoint, is_aligned, taken: taken.collect() });
            }
            Event::Abandoned { barrier, cause, .. } => {
                self.end(barrier);
                let (has_cause, kind) = match cause {
                    Cause::Requested => (Some(barrier) <= self.given_up, "on request"),
                    Cause::Superseded(later) => (later > barrier, "superseded"),
                    Cause::TooLarge => (self.is_cramped, "too large"),
                    Cause::Lost(input) => {
                        (self.is_closed || matches!(ledger[input.source()].outcome, Some(Err(_))), "an input is lost")
                    }
                    _ => (false, ""),
                };
                assert!(has_cause, "{barrier:?} was abandoned without cause: {cause}");
                ledger.note(format!("checkpoints abandoned: {kind}"));
            }
            _ => panic!("unknown event: {event:?}"),
        }
    }

    fn end(&mut self, barrier: Barrier) -> Option<(bool, BTreeMap<TaskId, usize>)> {
        assert_eq!(self.current.take(), Some(barrier), "a checkpoint ended that had not started");
        self.concluded = Some(barrier);
        self.snapshot.take()
    }
}

#[expect(clippy::await_holding_refcell_ref, reason = "it is cancelled before any other call")]
async fn receive(aligner: Rc<RefCell<Aligner>>) -> Result<Event, RecvError> {
    aligner.borrow_mut().recv_async().await
}
