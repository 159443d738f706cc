//! A client and its server in one process.
//!
//! The client's records go straight to the server's routes, and the server's notices straight back. So a local channel
//! has the same order, bounds and fair share as any other, and no frame, checksum or replay. Whoever sends, or returns
//! credit, moves the data; the event loop sees only the beginning, the end and what a stream leaves behind.

use super::{Next, Turn, Wakers};
use crate::clock::Absence;
use crate::config::EventHook;
use crate::event::LinkChange;
use crate::peer::Peer;
use crate::proto::recv::Routes;
use crate::proto::send::{Message, Run, Sink};
use crate::proto::session::limits;
use crate::reason::LostReason;
use crate::shared::{
    Attached, Connection, ConnectionPermit, Inbox, InboxTasks, Membership, Outbox, Session, SharedTask,
};
use crate::stats::SessionLabel;
use crate::sync::Mutex;
use crate::wake::Wakes;
use crate::wire::{ChannelNumber, FRAME_TARGET, Payment, Record, WireError, messages};
use std::sync::Arc;
use std::task::{Wake, Waker};

/// The exchanges of records and notices in one turn.
const MOST_EXCHANGES: usize = 16;

pub(crate) struct LocalLink {
    /// Moves the data on the thread that has returned credit.
    on_notice: Waker,
    on_event: Option<EventHook>,
    /// The client, as its server sees it.
    client: Peer,
    secret: u128,
    session: Option<(Arc<Mutex<Session>>, ConnectionPermit)>,
    membership: Membership,
    outbox: Attached,
}

struct OnNotice(Arc<dyn Connection>);

impl Wake for OnNotice {
    fn wake(self: Arc<Self>) {
        self.0.write_here();
    }
}

/// Takes a client's records to its server.
struct Direct<'a, 'b> {
    routes: &'a mut Routes<SharedTask>,
    tasks: InboxTasks<'b>,
    len: usize,
    outcome: Result<(), WireError>,
}

impl Direct<'_, '_> {
    fn note(&mut self, len: usize, outcome: Result<(), WireError>) {
        self.len += len;
        self.outcome = self.outcome.and(outcome);
    }
}

impl Sink for Direct<'_, '_> {
    fn room(&self) -> usize {
        FRAME_TARGET.saturating_sub(self.len)
    }

    fn record(&mut self, record: &Record<'_>) {
        let outcome = self.routes.on_record(record, |_| None, &mut self.tasks);
        // Roughly the work of a record, so that a turn stays short.
        self.note(if let Record::Fragment { bytes, .. } = record { bytes.len() } else { 64 }, outcome);
    }

    fn run(&mut self, channel: ChannelNumber, run: &Run<'_>) {
        let (bytes, share) = (run.bytes(), |_: &[u8]| run.is_most_of_its_chunk().then(|| run.share()));
        let outcome =
            self.routes.on_run(channel, bytes, (run.count(), messages::uniform(bytes)), share, &mut self.tasks);
        self.note(bytes.len(), outcome);
    }

    /// A message in parts goes as fragments, which the server joins.
    fn message(&mut self, channel: ChannelNumber, message: &Message, payment: Payment) -> bool {
        let Message::Whole(whole) = message else { return false };
        let outcome = self.routes.on_message(channel, &whole.bytes, payment, &mut self.tasks);
        self.note(message.len(), outcome);
        true
    }
}

impl LocalLink {
    pub fn new(
        outbox: Arc<Outbox>,
        inbox: &Arc<Inbox>,
        (client, secret): (Peer, u128),
        on_event: Option<EventHook>,
        wakers: Wakers,
    ) -> Self {
        let membership = inbox.join(wakers.turn.clone());
        Self {
            on_notice: Arc::new(OnNotice(wakers.connection)).into(),
            on_event,
            client,
            secret,
            session: None,
            membership,
            outbox: Attached(outbox),
        }
    }

    pub fn excuse(&mut self, absence: Absence) {
        self.outbox.look(|sender| sender.excuse(absence));
    }

    pub fn run(&mut self, turn: &mut Turn<'_>) -> Next {
        if turn.is_write_only {
            return self.exchange(turn);
        }
        if self.session.is_none() {
            return self.start(turn);
        }
        self.outbox.pool.free_idle_spares(turn.now);
        self.outbox.in_turn(turn.now, turn.wakes, |sender, call| sender.on_timeout(call));
        let next = self.exchange(turn);
        if self.end(turn) { Next::Done } else { next }
    }

    fn start(&mut self, turn: &mut Turn<'_>) -> Next {
        let inbox = &self.membership.inbox;
        let started = inbox.admit_connection(None, turn.wakes).ok_or(LostReason::SessionLimit).and_then(|permit| {
            let session = inbox.session(&self.client, self.secret, None, turn.wakes);
            let session = session.map_err(|refusal| refusal.reason("", self.client.epoch(), ""))?;
            Ok((session.ok_or(LostReason::ServerClosed)?, permit))
        });
        let (shared, _) = match started {
            Ok(started) => self.session.insert(started),
            Err(reason) => {
                self.outbox.in_turn(turn.now, turn.wakes, |sender, call| sender.fail(&reason, call));
                turn.report(self.on_event.as_ref(), Some(self.outbox.server()), None, LinkChange::Lost(reason));
                return Next::Done;
            }
        };
        let session = shared.lock();
        let label = SessionLabel::new(session.secret, None, false);
        inbox.attach(session.id, self.on_notice.clone(), label, turn.wakes);
        self.outbox.in_turn(turn.now, turn.wakes, |sender, call| {
            let health = sender.health();
            (health.connected, health.has_session, health.session) = (true, true, label);
            health.round_trip = Some(std::time::Duration::ZERO);
            sender.learn_limits(Some(limits(&inbox.config)), call);
        });
        turn.report(self.membership.hook().as_ref(), Some(&self.client), None, LinkChange::Up);
        turn.report(self.on_event.as_ref(), Some(self.outbox.server()), None, LinkChange::Up);
        Next::Again
    }

    /// Moves records one way and notices the other, until neither side has any.
    fn exchange(&mut self, turn: &mut Turn<'_>) -> Next {
        let Some((session, _)) = &self.session else { return Next::Again };
        let (session, inbox, mut server_wakes) = (&mut *session.lock(), &self.membership.inbox, Wakes::default());
        let mut next = Next::Again;
        for _ in 0..MOST_EXCHANGES {
            let tasks = inbox.tasks(turn.now, &mut server_wakes);
            let mut sink = Direct { routes: &mut session.routes, tasks, len: 0, outcome: Ok(()) };
            let (is_due, deadline, is_open) = self.outbox.in_turn(turn.now, turn.wakes, |sender, call| {
                let receipts = if session.ended.is_none() { sender.fill(&mut sink, call).receipts } else { Vec::new() };
                // As on the wire, a refusal comes before the confirmation that it takes back.
                inbox.collect_notices(session.id).into_iter().for_each(|notice| sender.on_notice(notice, call));
                sender.confirm(&receipts, call);
                (sender.is_due(), sender.deadline(), sender.is_open())
            });
            if let Err(violation) = sink.outcome {
                inbox.end_session(session, LostReason::Violation(violation.to_string().into()), turn.wakes);
            }
            if !is_due || session.ended.is_some() {
                // Only a whole turn can end the link, which this exchange may have made possible.
                let may_end = turn.is_write_only && (!is_open || session.ended.is_some());
                next = if may_end { Next::Again } else { Next::Wait(deadline) };
                break;
            }
        }
        // The notices that asked for this link have just been collected.
        server_wakes.cancel(&self.on_notice);
        turn.wakes.append(server_wakes);
        next
    }

    /// Ends both sides if either is over. Says whether it did.
    fn end(&mut self, turn: &mut Turn<'_>) -> bool {
        let Some((session, _)) = &self.session else { return false };
        let (session, inbox) = (&mut *session.lock(), &self.membership.inbox);
        let ending = self.outbox.in_turn(turn.now, turn.wakes, |sender, call| {
            let own = sender.ending();
            if let (None, Some(reason)) = (&own, &session.ended) {
                inbox.collect_notices(session.id).into_iter().for_each(|notice| sender.on_notice(notice, call));
                sender.fail(reason, call);
            }
            own.or_else(|| session.ended.clone().map(Some))
        });
        let Some(reason) = ending else { return false };
        inbox.end_session(session, reason.clone().unwrap_or(LostReason::ClientClosed), turn.wakes);
        let change = reason.map_or(LinkChange::Closed, LinkChange::Lost);
        turn.report(self.on_event.as_ref(), Some(self.outbox.server()), None, change.clone());
        turn.report(self.membership.hook().as_ref(), Some(&self.client), None, change);
        true
    }
}

impl Drop for LocalLink {
    fn drop(&mut self) {
        let (mut wakes, inbox) = (Wakes::default(), &self.membership.inbox);
        if let Some((session, _)) = &self.session {
            let session = &mut *session.lock();
            inbox.end_session(session, LostReason::ReactorStopped, &mut wakes);
            inbox.detach(session.id);
        }
    }
}
