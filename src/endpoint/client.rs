//! A client's session and its outbox.

#[cfg(feature = "tls")]
use super::TlsEvent;
use super::{Dialled, Endpoint, Stream, Turn, repeat};
use crate::clock::Absence;
use crate::config::{ClientConfig, EventHook};
use crate::event::LinkChange;
use crate::pool::BufferPool;
use crate::proto::send::{Frames, Receipt};
use crate::proto::session::{ClientEvent, ClientSession, Want};
use crate::shared::{Attached, Outbox};
use crate::stats::SessionLabel;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

pub(crate) struct ClientEndpoint {
    session: ClientSession<Receipt>,
    /// The sender's, as of the last time that this endpoint had its lock.
    sender_deadline: Option<Instant>,
    /// Last, so that the session has let go of the caller's buffers by the time `close` returns.
    client: Client,
}

/// What the session's events act on.
struct Client {
    /// As of the latest connection.
    label: SessionLabel,
    on_event: Option<EventHook>,
    outbox: Attached,
}

impl ClientEndpoint {
    /// `id` is the session's secret, and `seed` drives the jitter of its redials.
    pub fn new(config: ClientConfig, outbox: Arc<Outbox>, pool: BufferPool, id: u128, seed: u64) -> Self {
        let (on_event, now) = (config.link.on_event.clone(), outbox.clock.now());
        let client = Client { label: SessionLabel::new(id, None, false), on_event, outbox: Attached(outbox) };
        Self { session: ClientSession::new(config, pool, id, seed, now), sender_deadline: None, client }
    }

    fn handle_events(&mut self, turn: &mut Turn<'_>) {
        while let Some(event) = self.session.next_event() {
            self.client.handle(event, turn);
        }
    }

    /// Gives the session its next frame, if anything is due. Says whether more is.
    fn fill(&mut self, turn: &mut Turn<'_>) -> bool {
        let (frames, filled) = self.client.outbox.in_turn(turn.now, turn.wakes, |sender, call| {
            let mut frames = sender.is_due().then(|| Frames::new(self.session.next_seq()));
            let filled = frames.as_mut().map(|frames| sender.fill(frames, call)).unwrap_or_default();
            self.sender_deadline = sender.deadline();
            (frames, filled)
        });
        // The checksums are computed here, with the client's lock free for its other senders.
        if let Some((earlier, last)) = frames.and_then(Frames::finish) {
            earlier.into_iter().for_each(|frame| self.session.send(frame, Vec::new(), turn.now));
            self.session.send(last, filled.receipts, turn.now);
        }
        if filled.wants_ack {
            self.session.request_ack();
        }
        filled.has_more
    }
}

impl Client {
    fn handle(&self, event: ClientEvent<Receipt>, turn: &mut Turn<'_>) {
        let change = self.outbox.in_turn(turn.now, turn.wakes, |sender, call| {
            let health = sender.health();
            match event {
                ClientEvent::Notice(notice) => sender.on_notice(notice, call),
                ClientEvent::Confirmed(receipts) => {
                    // A frame from the middle of a large message has no receipt.
                    health.acknowledgements += u64::from(receipts.is_empty());
                    sender.confirm(&receipts, call)
                }
                ClientEvent::RoundTrip(time) => health.round_trip = Some(time),
                ClientEvent::Refused(cause) => health.last_failure = Some(io::Error::other(&*cause).into()),
                ClientEvent::ChecksumFailed => health.checksum_failures += 1,
                ClientEvent::Saved(bytes) => health.saved_bytes += bytes as u64,
                ClientEvent::Up(limits) => {
                    (health.connected, health.has_session) = (true, true);
                    health.session = self.label;
                    health.last_failure = None;
                    sender.learn_limits(Some(limits), call);
                    return Some(LinkChange::Up);
                }
                ClientEvent::Resumed => {
                    (health.connected, health.resumes) = (true, health.resumes + 1);
                    health.session = self.label;
                    health.last_failure = None;
                    sender.resume(call.now);
                    return Some(LinkChange::Resumed);
                }
                ClientEvent::Down(cause) => {
                    health.connected = false;
                    // Silence is found by the session, and does not come through `disconnected`.
                    health.last_failure.get_or_insert_with(|| io::Error::new(io::ErrorKind::TimedOut, &*cause).into());
                    return Some(LinkChange::Down(cause));
                }
                ClientEvent::Lost(reason) => {
                    // A clean close may have been waiting only to say goodbye.
                    let was_closed = !sender.fail(&reason, call) && sender.ending() == Some(None);
                    return Some(if was_closed { LinkChange::Closed } else { LinkChange::Lost(reason) });
                }
            }
            None
        });
        change.into_iter().for_each(|change| self.report(change, turn));
    }

    fn report(&self, change: LinkChange, turn: &mut Turn<'_>) {
        turn.report(self.on_event.as_ref(), Some(self.outbox.server()), self.label.peer, change);
    }
}

impl Endpoint for ClientEndpoint {
    fn read(&mut self, stream: &mut dyn Stream, turn: &mut Turn<'_>) -> io::Result<bool> {
        let (scratch, was_open) = (std::mem::take(&mut turn.scratch), self.session.is_open());
        self.client.label.is_shared = stream.is_shared();
        let has_more = repeat(|| {
            let read = self.session.read(stream, scratch, turn.now, |event| self.client.handle(event, turn));
            self.handle_events(turn);
            read
        });
        turn.scratch = scratch;
        if !was_open {
            self.client.outbox.set_has_checksums(self.session.has_checksums());
        }
        has_more
    }

    fn advance(&mut self, turn: &mut Turn<'_>) {
        self.client.outbox.pool.free_idle_spares(turn.now);
        self.session.on_timeout(turn.now);
        self.handle_events(turn);
        let ending = self.client.outbox.in_turn(turn.now, turn.wakes, |sender, call| {
            if self.session.want() == Want::NoConnection {
                sender.learn_limits(None, call);
            }
            sender.on_timeout(call);
            self.sender_deadline = sender.deadline();
            sender.ending()
        });
        if let Some(reason) = ending.filter(|_| !self.session.is_over())
            && (reason.is_some() || self.session.may_close(turn.now))
        {
            self.session.leave(reason.clone(), turn.now);
            self.client.report(reason.map_or(LinkChange::Closed, LinkChange::Lost), turn);
        }
    }

    fn write(&mut self, stream: &mut dyn Stream, turn: &mut Turn<'_>) -> io::Result<bool> {
        let (mut may_be_due, mut is_writing) = (true, false);
        let stopped_for_budget = repeat(|| {
            // A frame is built only when the socket has taken the last one, so it has all that gathered meanwhile.
            while may_be_due && self.session.can_send() {
                may_be_due = self.fill(turn);
            }
            if !self.session.is_flushed() && !std::mem::replace(&mut is_writing, true) {
                self.client.outbox.begin_write(turn.now);
            }
            self.session.write(stream)
        });
        if is_writing {
            self.client.outbox.end_write(turn.now);
        }
        if self.session.want() == Want::HalfClose {
            self.client.outbox.in_turn(turn.now, turn.wakes, |sender, call| sender.hang_up(call));
        }
        Ok(stopped_for_budget? && (may_be_due || !self.session.is_flushed()))
    }

    fn connected(&mut self, peer: Option<SocketAddr>, dialled: Dialled, turn: &mut Turn<'_>) {
        self.client.label.peer = peer;
        self.client.outbox.look(|sender| sender.health().buffers = dialled.buffers);
        self.session.connected(dialled.certainty, dialled.offer, turn.now);
    }

    fn disconnected(&mut self, cause: &io::Error, turn: &mut Turn<'_>) {
        if !self.session.is_over() {
            let failure = io::Error::new(cause.kind(), cause.to_string());
            self.client.outbox.look(|sender| sender.health().last_failure = Some(failure.into()));
        }
        self.session.disconnected(cause, turn.now);
        self.advance(turn);
    }

    #[cfg(feature = "tls")]
    fn on_tls(&mut self, event: TlsEvent, turn: &mut Turn<'_>) {
        match event {
            TlsEvent::Damaged(_) => self.client.handle(ClientEvent::ChecksumFailed, turn),
            TlsEvent::Refused(reason) => self.session.refused(&crate::proto::session::Refusal::Other(reason), turn.now),
            TlsEvent::Identified(_) | TlsEvent::Failed(_) => {}
        }
    }

    fn excuse(&mut self, absence: Absence) {
        self.session.excuse(absence);
        self.client.outbox.look(|sender| sender.excuse(absence));
    }

    fn want(&self) -> Want {
        self.session.want()
    }

    fn has_session(&self) -> bool {
        self.session.is_open()
    }

    fn deadline(&self) -> Option<Instant> {
        self.session.deadline().into_iter().chain(self.sender_deadline).min()
    }
}
