//! A client's half of a session: dialling, the handshake, numbering, replay, heartbeats and giving up.

use super::backoff::Backoff;
use super::compression::Compression;
use super::refusal::{Certainty, Refusal};
use super::replay::Replay;
use super::{Link, Want, invalid_data};
use crate::clock::Absence;
use crate::config::ClientConfig;
use crate::guide::Guide;
use crate::pool::BufferPool;
use crate::reason::LostReason;
use crate::wire::{
    FRAME_TARGET, Frame, FrameBuilder, FrameKind, Hello, Limits, LinkMessage, Offer, Options, Seq, Welcome, WireError,
    require,
};
use bytes::Bytes;
use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// When two connections in a row cannot get one frame through, the replay is cut into frames of this size. A link
/// that breaks every few kilobytes then still makes progress.
const RESCUE_FRAME_LEN: usize = 4096;
/// How long a client that closes waits for the answer to a dial, so that its server hears a goodbye.
const LAST_DIAL: Duration = Duration::from_secs(1);

/// What a [`ClientSession`] has learnt, in the order in which it has to be acted on.
pub(crate) enum ClientEvent<R> {
    Up(Limits),
    Resumed,
    Down(Arc<str>),
    /// A handshake was refused, and another will be tried.
    Refused(Arc<str>),
    ChecksumFailed,
    /// Credit, a pause or the like.
    Notice(LinkMessage),
    /// The server holds the frame that was sent with these receipts.
    Confirmed(Vec<R>),
    RoundTrip(Duration),
    /// Compression has taken this many bytes off a frame.
    Saved(usize),
    Lost(LostReason),
}

/// Feed it with `connected`, `disconnected`, `read` and `on_timeout`; then drain `next_event`, build frames while
/// `can_send`, `write`, and do what `want` says until `deadline`.
pub(crate) struct ClientSession<R> {
    config: ClientConfig,
    pool: BufferPool,
    state: State,
    /// No further connection will be made.
    over: bool,
    id: u128,
    /// The server's, once it has welcomed the session.
    incarnation: Option<u64>,
    /// What the latest hello offered, and what the latest welcome agreed to.
    offered: Options,
    options: Options,
    connections: u64,
    backoff: Backoff,
    replay: Replay<R>,
    compression: Option<Compression>,
    ack_requested: Seq,
    sent_since_request: usize,
    /// The server's position at the last resume, if there was anything to replay.
    replayed_from: Option<Seq>,
    /// Since when the session has been without a connection that works. A handshake alone does not end that while
    /// frames are outstanding, or a frame that always fails would be replayed for ever.
    broken_since: Option<Instant>,
    last_failure: Arc<str>,
    /// The last failure, if it was a refusal. Should the time run out, that is the reason.
    refusal: Option<LostReason>,
    /// Of the latest connection.
    certainty: Certainty,
    /// When a clean close stops waiting for a welcome.
    leave_by: Option<Instant>,
    was_standing_by: bool,
    last_progress: Instant,
    started: Instant,
    heartbeat: Duration,
    next_ping: Instant,
    events: VecDeque<ClientEvent<R>>,
}

#[allow(clippy::large_enum_variant, reason = "a session has one, and is nearly always connected")]
enum State {
    Resting { until: Instant },
    Dialling,
    Connected(Link),
}

impl<R> ClientSession<R> {
    /// `id` is random and secret, and `seed` drives the jitter of redials.
    pub fn new(config: ClientConfig, pool: BufferPool, id: u128, seed: u64, now: Instant) -> Self {
        // A peer that evicts every session would otherwise be dialled in a tight loop.
        let is_standby = config.guide.as_deref().is_some_and(Guide::is_standby);
        Self {
            state: if is_standby { State::Resting { until: now + config.longest_redial } } else { State::Dialling },
            backoff: Backoff::new(config.first_redial, config.longest_redial, seed),
            heartbeat: config.link.heartbeat,
            config,
            pool,
            over: false,
            id,
            incarnation: None,
            offered: Options::default(),
            options: Options::default(),
            connections: 0,
            replay: Replay::new(),
            compression: None,
            ack_requested: Seq(0),
            sent_since_request: 0,
            replayed_from: None,
            broken_since: Some(now),
            last_failure: "no answer".into(),
            refusal: None,
            certainty: Certainty::Fixed,
            leave_by: None,
            was_standing_by: false,
            last_progress: now,
            started: now,
            next_ping: now,
            events: VecDeque::new(),
        }
    }

    pub fn want(&self) -> Want {
        match &self.state {
            State::Connected(link) => link.want(),
            _ if self.over => Want::Exit,
            State::Resting { .. } => Want::NoConnection,
            State::Dialling => Want::Dial,
        }
    }

    pub fn is_over(&self) -> bool {
        self.over
    }

    pub fn is_open(&self) -> bool {
        matches!(&self.state, State::Connected(link) if link.is_open())
    }

    pub fn has_checksums(&self) -> bool {
        !self.options.no_body_crc
    }

    /// Whether all that there is to write has been written.
    pub fn is_flushed(&self) -> bool {
        !matches!(&self.state, State::Connected(link) if !link.is_flushed())
    }

    pub fn next_event(&mut self) -> Option<ClientEvent<R>> {
        self.events.pop_front()
    }

    pub fn connected(&mut self, certainty: Certainty, offer: Option<Offer>, now: Instant) {
        if self.guide().is_some_and(|guide| guide.is_probe) {
            return self.rest(now);
        }
        self.certainty = certainty;
        // TLS already finds damage and memory does none, so checksums would only cost time there.
        self.offered = Options { no_body_crc: self.config.has_tls || offer.is_some(), lz4: self.config.compresses };
        let config = &self.config.link;
        self.connections += 1;
        let hello = Hello {
            options: self.offered,
            job: config.job.clone(),
            epoch: config.epoch,
            worker: config.worker.clone(),
            silence_timeout: config.silence_timeout,
            connection: self.connections,
            name: self.config.name.clone(),
            session: self.id,
            resume: self.incarnation,
            origin: self.guide().map(|guide| guide.origin),
            offer,
        };
        let mut link = Link::new(config, self.pool.clone(), now);
        link.send_magic();
        link.send(hello.encode());
        self.state = State::Connected(link);
    }

    /// The connection broke, or the dial failed.
    pub fn disconnected(&mut self, cause: &io::Error, now: Instant) {
        // This is how a refused connection ends.
        if matches!(self.state, State::Resting { .. }) {
            return;
        }
        let is_refusal = matches!(self.state, State::Dialling) && cause.kind() == io::ErrorKind::ConnectionRefused;
        let verdict = match self.guide() {
            Some(guide) => guide.judge_failure(is_refusal, self.config.trusts_refusals),
            None => (is_refusal && self.config.trusts_refusals && self.incarnation.is_some())
                .then_some(LostReason::ServerGone),
        };
        if let Some(reason) = verdict.filter(|_| !self.over) {
            return self.lose(reason, now);
        }
        (self.last_failure, self.refusal) = (cause.to_string().into(), None);
        if self.is_open() {
            self.events.push_back(ClientEvent::Down(self.last_failure.clone()));
        }
        self.rest(now);
    }

    /// Whoever answered has turned the handshake down, or failed TLS's. The connection has to be dropped.
    pub fn refused(&mut self, refusal: &Refusal, now: Instant) {
        if self.over {
            return;
        }
        let reason = refusal.reason(&self.config.link.job, self.config.link.epoch, &self.config.link.worker);
        if !self.is_standing_by() && refusal.is_final(self.certainty, self.incarnation.is_some(), &self.config) {
            return self.lose(reason, now);
        }
        (self.last_failure, self.refusal) = (reason.to_string().into(), Some(reason));
        self.events.push_back(ClientEvent::Refused(self.last_failure.clone()));
        self.rest(now);
    }

    fn guide(&self) -> Option<&Guide> {
        self.config.guide.as_deref()
    }

    fn is_standing_by(&self) -> bool {
        self.incarnation.is_none() && self.guide().is_some_and(Guide::is_standby)
    }

    fn rest(&mut self, now: Instant) {
        self.broken_since.get_or_insert(now);
        self.state = State::Resting { until: now + self.backoff.next_pause(now) };
    }

    pub fn excuse(&mut self, absence: Absence) {
        self.broken_since.iter_mut().chain([&mut self.last_progress]).for_each(|since| absence.shift(since));
        self.leave_by.iter_mut().for_each(|deadline| absence.extend(deadline, LAST_DIAL));
        if let State::Connected(link) = &mut self.state {
            link.excuse(absence);
        }
    }

    /// Whether a clean close can go ahead. A server would take a handshake that is cut short for a break, and a mesh's
    /// peer would also wait for a worker that it has never heard from.
    pub fn may_close(&mut self, now: Instant) -> bool {
        let awaits_answer = match &self.state {
            State::Resting { .. } => false,
            State::Dialling => self.incarnation.is_none() && self.guide().is_some(),
            State::Connected(link) => !link.is_open(),
        };
        !awaits_answer || now >= *self.leave_by.get_or_insert(now + LAST_DIAL)
    }

    /// Ends the session, with a goodbye if there is a connection to say it on. No reason means a clean close.
    pub fn leave(&mut self, reason: Option<LostReason>, now: Instant) {
        (self.over, self.leave_by) = (true, None);
        match &mut self.state {
            State::Connected(link) if link.is_open() => link.leave(reason, now),
            _ => self.state = State::Resting { until: now },
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        let own = match &self.state {
            State::Resting { until } => Some(*until),
            State::Dialling => None,
            State::Connected(link) if link.is_open() => Some(link.deadline().min(self.next_ping)),
            State::Connected(link) => Some(link.deadline()),
        };
        own.into_iter().chain(self.give_up_at()).chain(self.leave_by).min()
    }

    pub fn on_timeout(&mut self, now: Instant) {
        // The connect timeout runs from when somebody is given the client.
        let is_standing_by = self.is_standing_by();
        if std::mem::replace(&mut self.was_standing_by, is_standing_by) || is_standing_by {
            self.broken_since = Some(now);
        }
        if self.give_up_at().is_some_and(|deadline| now >= deadline) {
            let reason = self.refusal.take().unwrap_or_else(|| match self.incarnation {
                None => LostReason::Unreachable(self.last_failure.clone()),
                Some(_) => LostReason::SessionExpired,
            });
            self.lose(reason, now);
        }
        match &mut self.state {
            State::Resting { until }
                if now >= *until || self.config.guide.as_deref().is_some_and(Guide::take_hurry) =>
            {
                self.state = State::Dialling
            }
            State::Connected(link) => {
                if let Err(cause) = link.check_deadline(now) {
                    self.disconnected(&cause, now);
                } else if link.is_open() && now >= self.next_ping {
                    if link.is_flushed() {
                        link.send_messages([LinkMessage::Ping((now - self.started).as_micros() as u64)]);
                    }
                    self.next_ping = now + self.heartbeat;
                }
            }
            _ => {}
        }
    }

    /// Whether a new frame could be written now. Numbering frames this late lets control overtake data.
    pub fn can_send(&self) -> bool {
        matches!(&self.state, State::Connected(link) if link.is_open() && link.is_flushed())
            && self.replay.footprint() < self.replay_limit()
    }

    fn replay_limit(&self) -> usize {
        (self.config.budget / 4).max(4 * FRAME_TARGET)
    }

    pub fn next_seq(&self) -> Seq {
        self.replay.last().next()
    }

    /// Sends the frame that has the number [`next_seq`](Self::next_seq).
    pub fn send(&mut self, frame: FrameBuilder, receipts: Vec<R>, now: Instant) {
        if self.replay.is_empty() {
            self.last_progress = now;
        }
        let mut frame =
            Arc::new(if self.options.no_body_crc { frame.finish_without_body_crc() } else { frame.finish() });
        self.sent_since_request += frame.wire_len();
        // The replay keeps the plain frame, which shares the sender's buffers and can be cut up.
        self.replay.push(frame.clone(), receipts);
        // Each acknowledgement wakes two threads, so they are asked for just often enough to keep the buffers moving.
        let mut wants_ack = self.sent_since_request >= self.config.max_buffer.bytes().min(self.replay_limit()) / 8;
        if let Some(compression) = &mut self.compression {
            wants_ack |= compression.on_sent(self.replay.last(), frame.wire_len(), now);
            if let Some(shorter) = compression.apply(&frame, &self.pool) {
                self.events.push_back(ClientEvent::Saved(frame.wire_len() - shorter.wire_len()));
                frame = shorter.into();
            }
        }
        if let State::Connected(link) = &mut self.state {
            link.send(frame);
        }
        if wants_ack {
            self.request_ack();
        }
    }

    /// Asks the server not to delay its acknowledgement of what has been sent.
    pub fn request_ack(&mut self) {
        if let State::Connected(link) = &mut self.state
            && link.is_open()
            && self.ack_requested.max(self.replay.acked()) < self.replay.last()
        {
            (self.ack_requested, self.sent_since_request) = (self.replay.last(), 0);
            link.send_messages([LinkMessage::AckRequest]);
        }
    }

    pub fn write(&mut self, output: &mut dyn Write) -> io::Result<usize> {
        match &mut self.state {
            State::Connected(link) => link.write(output),
            _ => Ok(0),
        }
    }

    /// Reads once. After an error other than `WouldBlock`, drop the connection and call `disconnected`.
    ///
    /// Events go to `on_event` as they arise, since a frame's worth of them would be many times its size.
    pub fn read(
        &mut self,
        input: &mut dyn Read,
        scratch: &mut [u8],
        now: Instant,
        mut on_event: impl FnMut(ClientEvent<R>),
    ) -> io::Result<usize> {
        let State::Connected(link) = &mut self.state else { return Ok(0) };
        let mut frames = Vec::new();
        let read = link.read(input, scratch, now, &mut |frame: Frame<'_>| {
            frames.push((frame.kind, frame.share(frame.body).unwrap_or_else(|| Bytes::copy_from_slice(frame.body))));
            Ok(())
        })?;
        let handled = frames.iter().try_for_each(|(kind, body)| match kind {
            _ if self.over => Ok(()),
            FrameKind::Welcome => self.welcomed(&Welcome::decode(body)?, now),
            FrameKind::Link => LinkMessage::decode_all(body).try_for_each(|message| {
                self.handle(message?, now)?;
                self.events.drain(..).for_each(&mut on_event);
                Ok(())
            }),
            _ => Err(WireError::Violation("the peer answered as a client")),
        });
        match handled.and(read) {
            Ok(read) => Ok(read),
            Err(WireError::Violation(rule)) if self.is_open() => {
                self.lose(LostReason::Violation(rule.into()), now);
                Ok(0)
            }
            // Whatever answered may not be our server, or the bytes were damaged: another dial can do better.
            Err(error) => {
                self.events.extend(error.is_damage().then_some(ClientEvent::ChecksumFailed));
                Err(invalid_data(error))
            }
        }
    }

    fn handle(&mut self, message: LinkMessage, now: Instant) -> Result<(), WireError> {
        match message {
            _ if self.over => {}
            LinkMessage::Goodbye(Some(reason)) if !self.is_open() => self.refused(&Refusal::Other(reason), now),
            LinkMessage::Mismatch(mismatch) if !self.is_open() => self.refused(&Refusal::Mismatch(mismatch), now),
            LinkMessage::Goodbye(reason) => {
                self.state = State::Resting { until: now };
                self.guide().filter(|_| reason.is_none()).inspect(|guide| guide.on_farewell());
                self.lose(reason.unwrap_or(LostReason::ServerClosed), now);
            }
            _ if !self.is_open() => return Err(WireError::Violation("the server did not begin with a welcome")),
            LinkMessage::Ack(seq) => self.acknowledged(seq, now)?,
            LinkMessage::Pong(stamp) => {
                let round_trip = (now - self.started).checked_sub(Duration::from_micros(stamp));
                self.compression.iter_mut().zip(round_trip).for_each(|(it, time)| it.on_round_trip(time));
                self.events.extend(round_trip.map(ClientEvent::RoundTrip));
            }
            LinkMessage::Ping(_) | LinkMessage::AckRequest => {
                return Err(WireError::Violation("the server sent a client's message"));
            }
            LinkMessage::Mismatch(_) => return Err(WireError::Violation("the server refused after its welcome")),
            notice => self.events.push_back(ClientEvent::Notice(notice)),
        }
        Ok(())
    }

    fn welcomed(&mut self, welcome: &Welcome, now: Instant) -> Result<(), WireError> {
        let agreed = welcome.options.and(self.offered);
        let State::Connected(link) = &mut self.state else { return Ok(()) };
        require(link.is_greeting(), "the server sent a second welcome")?;
        // Only clients compress. Expanding a server's frames would let a few bytes take megabytes.
        link.open(Options { lz4: false, ..agreed });
        require(
            self.incarnation.is_none_or(|known| known == welcome.incarnation),
            "another server resumed the session",
        )?;
        if std::mem::replace(&mut self.options, agreed).no_body_crc && !agreed.no_body_crc {
            self.replay.add_body_crcs();
        }
        self.compression = agreed.lz4.then(|| self.compression.take().unwrap_or_else(|| Compression::new(now)));
        self.compression.iter_mut().for_each(Compression::forget_probes);
        let possible = self.replay.acked()..=self.replay.last();
        require(possible.contains(&welcome.received), "the server's position is not one that it can have")?;
        let is_behind = welcome.received < self.replay.last();
        let is_stuck =
            std::mem::replace(&mut self.replayed_from, is_behind.then_some(welcome.received)) == Some(welcome.received);
        if is_stuck
            && self.replay.after(welcome.received).next().is_some_and(|next| next.wire_len() > 2 * RESCUE_FRAME_LEN)
        {
            self.replay.split_after(welcome.received, RESCUE_FRAME_LEN)?;
        }
        // This confirms nothing yet: refusals of data in those frames come first, and then an acknowledgement.
        self.replay.after(welcome.received).for_each(|frame| link.send(frame));
        self.ack_requested = Seq(0);
        self.request_ack();

        let shortest_timeout = welcome.silence_timeout.min(self.config.link.silence_timeout);
        self.heartbeat = self.config.link.heartbeat.min(Link::heartbeat_for(shortest_timeout, 3));
        // A new session learns its round trip at once.
        self.next_ping = if self.incarnation.is_none() { now } else { now + self.heartbeat };
        self.guide().inspect(|guide| guide.on_welcome(welcome.incarnation));
        (self.refusal, self.was_standing_by) = (None, false);
        self.backoff.connected(now);
        if self.replay.is_empty() {
            self.made_progress(now);
        }
        self.events.push_back(match self.incarnation.replace(welcome.incarnation) {
            None => ClientEvent::Up(welcome.limits),
            Some(_) => ClientEvent::Resumed,
        });
        Ok(())
    }

    fn acknowledged(&mut self, seq: Seq, now: Instant) -> Result<(), WireError> {
        require(seq <= self.replay.last(), "the server acknowledged a frame that was never sent")?;
        self.compression.iter_mut().for_each(|compression| compression.on_ack(seq, now));
        while let Some(receipts) = self.replay.pop_through(seq) {
            self.events.push_back(ClientEvent::Confirmed(receipts));
            self.backoff.reset();
            self.made_progress(now);
        }
        Ok(())
    }

    fn made_progress(&mut self, now: Instant) {
        self.broken_since = None;
        self.last_progress = now;
    }

    fn give_up_at(&self) -> Option<Instant> {
        let link = &self.config.link;
        match self.broken_since {
            _ if self.over => None,
            Some(since) if self.incarnation.is_none() => Some(since + self.config.connect_timeout),
            Some(since) => Some(since + link.session_timeout),
            // A server acknowledges whatever its consumers do, so one that talks and never does so is broken.
            None if !self.replay.is_empty() => Some(self.last_progress + link.silence_timeout + link.session_timeout),
            None => None,
        }
    }

    fn lose(&mut self, reason: LostReason, now: Instant) {
        self.leave(Some(reason.clone()), now);
        self.events.push_back(ClientEvent::Lost(reason));
    }
}
