//! What was sent and what was promised, against which every delivery is checked.

use super::barriers::Complete;
use super::flow::{Count, Flow, Item};
use super::settings::is_barred;
use super::trace;
use std::mem::{Discriminant, discriminant};
use std::net::{Ipv4Addr, SocketAddr};
use std::ops::{Index, IndexMut};
use taskwire::checkpoint::Barrier;
use taskwire::{Delivery, Error, FlushError, LostReason, Peer, TaskId, TaskMessage};

/// A count for each of some flows.
pub type Counts = Vec<(TaskId, Count)>;

/// A client, as its server should see it.
pub struct Client {
    pub name: &'static str,
    pub epoch: u64,
    pub has_aborted: bool,
    /// How many items were in the losses that it has taken, if it has taken any.
    pub taken: Option<u64>,
}

/// Tells a server which of the ledger's clients a connection is from.
pub fn address_of(client: usize) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, client as u16).into()
}

/// What a failed flush or close said about these flows, which had accepted so many items by then.
struct Claim {
    accepted: Counts,
    error: FlushError,
    /// Whether what was not sent never will be.
    is_final: bool,
}

#[derive(Default)]
pub struct Ledger {
    /// That of every queue.
    pub align: usize,
    /// How many places one client can have, if they are few.
    pub places: Option<usize>,
    pub clients: Vec<Client>,
    flows: Vec<Flow>,
    claims: Vec<Claim>,
    /// Items of which at most so many may fail to arrive, since a flush or close has said so.
    accounts: Vec<(Counts, u64)>,
    checkpoints: Vec<Complete>,
    /// For the run's summary.
    notes: Vec<String>,
    /// The kinds of loss for which this run has given cause.
    excuses: Vec<Discriminant<LostReason>>,
}

impl Index<TaskId> for Ledger {
    type Output = Flow;

    fn index(&self, source: TaskId) -> &Flow {
        &self.flows[source.0 as usize]
    }
}

impl IndexMut<TaskId> for Ledger {
    fn index_mut(&mut self, source: TaskId) -> &mut Flow {
        &mut self.flows[source.0 as usize]
    }
}

impl Ledger {
    pub fn add_flow(&mut self, client: usize, target: Option<TaskId>, has_admit: bool) -> TaskId {
        let source = TaskId(self.flows.len() as u32);
        let is_barred = has_admit && is_barred(self.clients[client].name, source);
        self.flows.push(Flow { is_barred, ..Flow::new(source, client, target) });
        source
    }

    pub fn client_at(&self, address: Option<SocketAddr>) -> &Client {
        &self.clients[usize::from(address.expect("a client has no address").port())]
    }

    pub fn client_of(&self, peer: &Peer) -> &Client {
        self.client_at(peer.address())
    }

    pub fn check_peer(&self, peer: &Peer) {
        let client = self.client_of(peer);
        assert_eq!((peer.name(), peer.epoch()), (client.name, client.epoch), "{peer} is somebody else");
    }

    fn check_sender(&mut self, source: TaskId, peer: &Peer) {
        self.check_peer(peer);
        let flow = &mut self[source];
        assert_eq!(peer.address(), Some(address_of(flow.client)), "flow {source} came from another client");
        assert_eq!(flow.peer.get_or_insert_with(|| peer.clone()), peer, "flow {source} came in two sessions");
    }

    pub fn flows(&self) -> &[Flow] {
        &self.flows
    }

    pub fn note(&mut self, what: impl Into<String>) {
        self.notes.push(what.into());
    }

    pub fn complete(&mut self, checkpoint: Complete) {
        checkpoint.check(self);
        self.checkpoints.push(checkpoint);
    }

    pub fn drop_queue(&mut self, task: TaskId) {
        self.excuse(&LostReason::QueueDropped);
        self.flows.iter_mut().for_each(|flow| flow.has_met_a_drop |= flow.target == Some(task));
    }

    pub fn excuse(&mut self, reason: &LostReason) {
        self.excuses.push(discriminant(reason));
    }

    pub fn excuses_nothing(&self) -> bool {
        self.excuses.is_empty()
    }

    pub fn check_reason(&self, reason: &LostReason) {
        assert!(self.excuses.contains(&discriminant(reason)), "lost without cause: {reason:?}");
    }

    /// A call may be refused at the channel limit, but only if `Channel`s can have taken every place.
    pub fn check_refusal(&self, error: &Error) {
        let leased = self.flows.iter().filter(|flow| flow.leased_from.is_some()).count();
        if !matches!(error, Error::Lost(LostReason::ChannelLimit)) || self.places.is_none_or(|places| leased < places) {
            self.check_error(error);
        }
    }

    pub fn check_error(&self, error: &Error) {
        match error {
            Error::Lost(reason) => self.check_reason(reason),
            Error::Closed | Error::TimedOut => {}
            _ => panic!("unexpected error: {error:?}"),
        }
    }

    pub fn accepted(&self, sources: impl IntoIterator<Item = TaskId>) -> Counts {
        sources.into_iter().map(|source| (source, self[source].accepted())).collect()
    }

    /// At most `missing` of `covered` may fail to arrive.
    pub fn account(&mut self, covered: Counts, missing: u64) {
        self.accounts.push((covered, missing));
    }

    /// Takes note of a failure that may count no more than what these flows have accepted.
    pub fn claim(&mut self, accepted: Counts, error: FlushError, is_final: bool) {
        self.check_error(error.error());
        let claim = Claim { accepted, error, is_final };
        trace!("  of {:?}: {}", claim.accepted, claim.error);
        self.check_not_sent(&claim);
        self.claims.push(claim);
    }

    /// How many items there are in all, and how many of them have been delivered.
    fn tally(&self, counts: &Counts, delivered_of: fn(&Flow) -> Count) -> (u64, u64) {
        counts.iter().fold((0, 0), |(accepted, delivered), &(source, count)| {
            (accepted + count.items as u64, delivered + delivered_of(&self[source]).items.min(count.items) as u64)
        })
    }

    fn check_not_sent(&self, claim: &Claim) {
        let ((accepted, delivered), error) = (self.tally(&claim.accepted, |flow| flow.delivered), &claim.error);
        assert!(error.not_sent() + error.unconfirmed() <= accepted, "\"{error}\" of only {accepted}");
        assert!(delivered + error.not_sent() <= accepted, "\"{error}\", yet {delivered} of {accepted} arrived");
    }

    pub fn deliver_control(&mut self, message: &TaskMessage) {
        self.check_sender(message.source(), message.peer().expect("a control message has no peer"));
        let flow = &mut self[message.source()];
        assert!(message.is_control() && flow.target.is_none(), "data came through the control queue");
        flow.deliver(Item::Message(message.payload().len()), message.payload());
    }

    pub fn deliver(&mut self, task: TaskId, delivery: &Delivery) {
        let source = delivery.source();
        self.check_sender(source, delivery.peer());
        let has_client_aborted = self.clients[self[source].client].has_aborted;
        let is_aligned = |payload: &[u8]| payload.len() < 256 || payload.as_ptr().addr().is_multiple_of(self.align);
        match delivery {
            Delivery::Batch(batch) => assert!(batch.iter().all(is_aligned), "a payload is not aligned"),
            Delivery::Urgent(urgent) => assert!(urgent.overtaken().iter().all(is_aligned), "a view is not aligned"),
            _ => {}
        }
        if self[source].may_have_a_gap() {
            let flow = &mut self[source];
            (flow.is_discarded, flow.outcome) = (true, flow.outcome.take().or(Some(Ok(()))));
            return;
        }
        if self[source].is_retirable && self[source].outcome.take().is_some() {
            assert_ne!(self[source].channel.take(), Some(delivery.channel()), "flow {source} delivered after its end");
            self[source].delivered_bytes = 0;
            self.note("flows that went on in another channel");
        }
        let flow = &mut self[source];
        assert!(!flow.is_barred, "flow {source} is not admitted, and brought {delivery:?}");
        assert_eq!(flow.target, Some(task), "flow {source} reached the wrong task");
        assert_eq!(*flow.channel.get_or_insert(delivery.channel()), delivery.channel(), "flow {source} came twice");
        assert_eq!(flow.outcome, None, "flow {source} delivered after its end");
        if let Delivery::Urgent(urgent) = delivery {
            // An input's urgent barriers are checked by what its checkpoints store.
            return if Barrier::decode(urgent.payload()).is_none() {
                flow.deliver_urgent(urgent)
            };
        }
        assert!(!flow.is_held, "flow {source} delivered while it was held");
        assert!(flow.confirmed.urgent <= flow.delivered.urgent, "an urgent marker waits in the queue: {flow:?}");
        let outcome = match delivery {
            Delivery::Progress(_) if flow.is_input => return,
            Delivery::Progress(progress) => return flow.deliver_progress(progress.time()),
            Delivery::Batch(batch) => {
                assert!(batch.len() > 0 && batch.iter().count() == batch.len(), "a batch miscounts its messages");
                return batch.iter().for_each(|payload| flow.deliver(Item::Message(payload.len()), payload));
            }
            Delivery::Marker(marker) => {
                let payload = marker.payload();
                return flow
                    .deliver(Barrier::decode(payload).map_or(Item::Marker(payload.len()), Item::Barrier), payload);
            }
            Delivery::End(_) => Ok(()),
            Delivery::Lost(lost) => Err(lost.reason().clone()),
            _ => panic!("unknown delivery: {delivery:?}"),
        };
        trace!("  flow {source} ends as {outcome:?} after {:?} of {:?}", flow.delivered, flow.accepted());
        let is_as_intended = flow.intent.as_ref() == Some(&outcome) && flow.delivered_at_most() == flow.accepted();
        flow.outcome = Some(outcome.clone());
        assert!(flow.fenced_at.is_none_or(|held| held == flow.delivered_bytes), "not what the server held: {flow:?}");
        match outcome {
            Err(LostReason::Aborted) => assert!(flow.is_aborted || has_client_aborted, "nobody aborted {flow:?}"),
            _ if is_as_intended => {}
            Ok(()) if flow.is_retirable && flow.leased_from.is_none_or(|from| flow.delivered.items <= from) => {}
            Ok(()) => panic!("a failure looks like a clean end: {flow:?}"),
            Err(reason) => self.check_reason(&reason),
        }
    }

    /// Call it when nothing more can arrive. The server is said to hold the clean ends of `finished`.
    pub fn settle(&self, finished: impl Iterator<Item = TaskId>) {
        for flow in self.flows.iter().filter(|flow| flow.is_due()) {
            let due = if self.excuses_nothing() && !flow.is_aborted { flow.accepted() } else { flow.confirmed };
            assert!(flow.delivered_at_most().max(due) == flow.delivered_at_most(), "{due:?} were due: {flow:?}");
            assert!(flow.channel.is_none() || flow.outcome.is_some(), "a channel never ended: {flow:?}");
        }
        self.flows.iter().for_each(Flow::check_views_again);
        // A sender may have upgraded its barrier since.
        self.checkpoints.iter().for_each(|checkpoint| checkpoint.check(self));
        let is_due = |flow: &&Flow| flow.is_due() && (flow.leased_from.is_some() || !flow.sent.is_empty());
        let is_owed = |flow: &&Flow| self.excuses_nothing() && flow.target.is_some() && flow.intent == Some(Ok(()));
        for flow in finished.map(|source| &self[source]).chain(self.flows.iter().filter(is_owed)).filter(is_due) {
            assert_eq!(flow.outcome, Some(Ok(())), "a confirmed end never came: {flow:?}");
        }
        self.claims.iter().filter(|claim| claim.is_final).for_each(|claim| self.check_not_sent(claim));
        for (covered, missing) in &self.accounts {
            let (accepted, delivered) = self.tally(covered, Flow::delivered_at_most);
            assert!(
                delivered + missing >= accepted || covered.iter().any(|&(source, _)| self[source].is_discarded),
                "{missing} were said to be in doubt, yet only {delivered} arrived of {covered:?}"
            );
        }
    }

    pub fn outcomes(&self) -> impl Iterator<Item = String> {
        let kind = |reason: &LostReason| format!("{reason:?}").split('(').next().unwrap_or_default().to_owned();
        let ends = self.flows.iter().filter_map(move |flow| match flow.outcome.as_ref()? {
            Ok(()) if flow.sent.is_empty() => Some("channels finished: empty".to_owned()),
            Ok(()) if matches!(flow.sent[..], [Item::Marker(_)]) => Some("channels finished: one marker".to_owned()),
            Ok(()) => Some("channels finished".to_owned()),
            Err(reason) => Some(format!("channels lost: {}", kind(reason))),
        });
        let signals = self.flows.iter().flat_map(Flow::signal_outcomes).map(str::to_owned);
        let checkpoints = self.checkpoints.iter().flat_map(|checkpoint| checkpoint.outcomes(self));
        ends.chain(signals).chain(checkpoints).chain(self.notes.iter().cloned()).chain(self.claims.iter().map(
            move |claim| match claim.error.error() {
                Error::Lost(reason) => format!("flushes failed: {}", kind(reason)),
                error => format!("flushes failed: {error:?}"),
            },
        ))
    }
}
