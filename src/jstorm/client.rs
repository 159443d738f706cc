//! A client's connections and its outbox.

use super::batch::Batch;
use super::grantor::Grantor;
use super::link::{Break, Heard, Link};
use crate::clock::Absence;
use crate::config::ClientConfig;
use crate::endpoint::{Dialled, Endpoint, Stream, Turn, repeat};
use crate::error::Shortfall;
use crate::event::LinkChange;
use crate::proto::send::{Receipt, Sender};
use crate::proto::session::Want;
use crate::reason::LostReason;
use crate::shared::{Attached, Outbox};
use crate::stats::SessionLabel;
use crate::wake::Wakes;
use crate::wire::{Limits, LinkMessage};
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

/// No event says when the peer's host has taken the last byte, so the socket is asked this often until it has.
const LOOK_INTERVAL: Duration = Duration::from_millis(20);

pub(crate) struct Client {
    link: Link,
    grantor: Grantor,
    peer: Option<SocketAddr>,
    batch: Batch,
    /// What to confirm once `batch` is written.
    receipts: Vec<Receipt>,
    /// The messages of finished batches that went on this connection. Only its orderly end shows that they arrived.
    written: u64,
    /// Those of them that may not have left this host.
    undelivered: u64,
    next_look: Option<Instant>,
    /// The messages of `batch` that went on a connection that broke. Until their receipts are confirmed, their channels
    /// still count them as unconfirmed.
    doubted: Vec<(u64, LostReason)>,
    sender_deadline: Option<Instant>,
    outbox: Attached,
}

/// `count` messages that were confirmed may not have arrived after all.
fn doubt(sender: &mut Sender, count: u64, reason: LostReason) {
    sender.record_loss(reason, Shortfall { not_sent: 0, unconfirmed: count });
}

impl Client {
    /// `seed` drives the jitter of its redials.
    pub fn new(config: ClientConfig, outbox: Arc<Outbox>, seed: u64) -> Self {
        let now = outbox.clock.now();
        outbox.in_turn(now, &mut Wakes::default(), |sender, call| {
            let limits = Limits { guaranteed_window: 0, max_message_size: usize::MAX, max_channels: usize::MAX };
            sender.learn_limits(Some(limits), call);
            sender.on_notice(LinkMessage::ControlCredit(u64::MAX), call);
        });
        Self {
            link: Link::new(config, seed, now),
            grantor: Grantor::default(),
            peer: None,
            batch: Batch::default(),
            receipts: Vec::new(),
            written: 0,
            undelivered: 0,
            next_look: None,
            doubted: Vec::new(),
            sender_deadline: None,
            outbox: Attached(outbox),
        }
    }

    fn report(&self, change: LinkChange, turn: &mut Turn<'_>) {
        turn.report(self.link.config().link.on_event.as_ref(), Some(self.outbox.server()), self.peer, change);
    }

    fn next_batch(&mut self, may_send: bool, turn: &mut Turn<'_>) {
        self.receipts = self.outbox.in_turn(turn.now, turn.wakes, |sender, call| {
            let receipts = self.grantor.fill(&mut self.batch, may_send, sender, call);
            self.sender_deadline = sender.deadline();
            receipts
        });
        if self.batch.count() > 0 {
            let since_1970 = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
            self.batch.finish(since_1970.as_millis() as i64, self.link.config().worker_port);
        }
    }

    fn confirm_batch(&mut self, turn: &mut Turn<'_>) {
        let count = std::mem::take(&mut self.batch).count();
        (self.written, self.undelivered) = (self.written + count, self.undelivered + count);
        if count > 0 {
            self.next_look.get_or_insert(turn.now + LOOK_INTERVAL);
        }
        let is_open = self.outbox.in_turn(turn.now, turn.wakes, |sender, call| {
            self.doubted.drain(..).for_each(|(count, reason)| doubt(sender, count, reason));
            sender.confirm(&std::mem::take(&mut self.receipts), call);
            sender.health().in_doubt = self.undelivered;
            sender.is_open()
        });
        if !is_open {
            // No acknowledgement will come to bring the turn that ends the connection.
            self.next_look = Some(turn.now);
        }
    }

    /// The peer's host has all that was written, or it has been counted as lost.
    fn settle_undelivered(&mut self) {
        (self.undelivered, self.next_look) = (0, None);
        self.outbox.look(|sender| sender.health().in_doubt = 0);
    }

    /// Keeps what is unsent for the next connection, and owns up to the rest.
    fn on_break(&mut self, cause: &io::Error, turn: &mut Turn<'_>) {
        let (finished, cut_off) = (std::mem::take(&mut self.written), self.batch.rewind());
        if finished + cut_off == 0 {
            return self.report(LinkChange::Down(cause.to_string().into()), turn);
        }
        let reason = LostReason::Disconnected(cause.to_string().into());
        self.outbox.look(|sender| {
            // A close that ran out of time has counted some of them already.
            let counted = self.undelivered - std::mem::take(&mut sender.health().in_doubt);
            doubt(sender, finished - counted, reason.clone());
        });
        self.undelivered = 0;
        self.doubted.extend((cut_off > 0).then(|| (cut_off, reason.clone())));
        if self.batch.is_written() {
            self.confirm_batch(turn);
        }
        self.report(LinkChange::Lost(reason), turn);
    }
}

impl Endpoint for Client {
    fn read(&mut self, stream: &mut dyn Stream, turn: &mut Turn<'_>) -> io::Result<bool> {
        if self.next_look.take_if(|due| *due <= turn.now).is_some() {
            match stream.undelivered() {
                Some(0) => self.settle_undelivered(),
                Some(_) => self.next_look = Some(turn.now + LOOK_INTERVAL),
                // Only the server's hang-up can tell.
                None => {}
            }
        }
        let has_more = repeat(|| {
            self.link.read(stream, turn.scratch, |heard| {
                self.outbox.in_turn(turn.now, turn.wakes, |sender, call| match heard {
                    Heard::Flow { task, paused } => self.grantor.set_paused(task, paused, sender, call),
                    Heard::Unknown => sender.health().unknown_messages += 1,
                });
            })
        });
        has_more.map_err(|error| match error.kind() {
            // The end of our own stream counts as one byte.
            io::ErrorKind::UnexpectedEof if stream.undelivered().is_some_and(|bytes| bytes > 1) => {
                io::Error::new(io::ErrorKind::ConnectionAborted, "the peer hung up before it had all that was written")
            }
            _ => error,
        })
    }

    fn advance(&mut self, turn: &mut Turn<'_>) {
        let timed_out = self.link.on_timeout(self.undelivered == 0, turn.now);
        let is_draining = self.outbox.look(|sender| !sender.is_open() && !sender.has_unsent_control());
        if is_draining && !self.link.is_open() && self.receipts.is_empty() {
            // A channel's end is not sent, so it needs no connection.
            self.next_batch(false, turn);
            if self.batch.count() == 0 {
                self.confirm_batch(turn);
            }
        }
        if !matches!(self.link.want(), Want::Traffic | Want::HalfClose) {
            self.next_look = None;
        }
        let (ending, is_concluded) = self.outbox.in_turn(turn.now, turn.wakes, |sender, call| {
            timed_out.err().into_iter().for_each(|reason| _ = sender.fail(&reason, call));
            sender.on_timeout(call);
            self.sender_deadline = sender.deadline();
            (sender.ending(), sender.is_concluded())
        });
        match (ending, self.link.want()) {
            (None, _) | (_, Want::Exit) => {}
            (Some(Some(reason)), _) => {
                self.link.abort();
                self.report(LinkChange::Lost(reason), turn);
            }
            // The close has run out of time, and has said what may be missing.
            (Some(None), Want::HalfClose) if is_concluded && self.undelivered > 0 => {
                self.link.abort();
                self.report(LinkChange::Lost(LostReason::ClientClosed), turn);
            }
            (Some(None), Want::HalfClose) => {}
            (Some(None), _) => self.link.leave(self.grantor.has_pauses(), turn.now),
        }
    }

    fn write(&mut self, stream: &mut dyn Stream, turn: &mut Turn<'_>) -> io::Result<bool> {
        if !self.link.is_open() {
            return Ok(false);
        }
        let mut is_writing = false;
        let has_more = repeat(|| {
            if self.receipts.is_empty() {
                self.link.caught_up();
                self.next_batch(true, turn);
            }
            if !self.batch.is_written() && !std::mem::replace(&mut is_writing, true) {
                self.outbox.begin_write(turn.now);
            }
            let wrote = self.batch.write(stream)?;
            if self.batch.is_written() && !self.receipts.is_empty() {
                self.confirm_batch(turn);
            }
            Ok(wrote)
        });
        if is_writing {
            self.outbox.end_write(turn.now);
        }
        has_more
    }

    fn connected(&mut self, peer: Option<SocketAddr>, dialled: Dialled, turn: &mut Turn<'_>) {
        self.peer = peer;
        self.link.connected(turn.now);
        self.outbox.look(|sender| {
            let health = sender.health();
            (health.connected, health.session) = (true, SessionLabel { peer, ..SessionLabel::default() });
            health.buffers = dialled.buffers;
        });
        self.report(LinkChange::Up, turn);
    }

    fn disconnected(&mut self, cause: &io::Error, turn: &mut Turn<'_>) {
        match self.link.disconnected(cause, turn.now) {
            Some(Break::Orderly) => self.report(LinkChange::Closed, turn),
            Some(Break::Abrupt) => self.on_break(cause, turn),
            None => {}
        }
        self.settle_undelivered();
        self.outbox.in_turn(turn.now, turn.wakes, |sender, call| {
            self.grantor.forget_pauses(sender, call);
            sender.health().connected = false;
        });
        self.advance(turn);
    }

    fn excuse(&mut self, absence: Absence) {
        self.link.excuse(absence);
        self.outbox.look(|sender| sender.excuse(absence));
    }

    fn want(&self) -> Want {
        self.link.want()
    }

    fn has_session(&self) -> bool {
        self.link.is_open()
    }

    fn deadline(&self) -> Option<Instant> {
        [self.link.deadline(self.undelivered == 0), self.next_look, self.sender_deadline].into_iter().flatten().min()
    }
}
