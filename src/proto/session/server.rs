//! A server's half of a session: whom to let in, taking each frame once, and when to acknowledge.

use super::{Link, Refusal};
use crate::config::{LinkConfig, ServerConfig};
use crate::reason::LostReason;
use crate::wire::{
    Frame, FrameKind, Hello, Limits, LinkMessage, Mismatch, Options, Record, Seq, VERSION, Welcome, WireError,
    data_frame, require,
};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Unless the client asks, an acknowledgement waits for this many bytes or this long. A lone message then costs one
/// packet, and delivery never waits for either.
const ACK_BYTES: usize = 2 * 1024 * 1024;
const ACK_DELAY: Duration = Duration::from_millis(25);

/// Reads a connection's first frame, which is refused if it is of another version.
pub(crate) fn read_hello(frame: Frame<'_>) -> Result<Result<Hello, LostReason>, WireError> {
    require(frame.kind == FrameKind::Hello, "the client did not begin with a hello")?;
    let (first, last) = Hello::versions(frame.body)?.into_inner();
    if let Some(other) = [first, last].into_iter().find(|version| *version != VERSION) {
        let text = format!("the client speaks protocol version {other}, the server version {VERSION}");
        return Ok(Err(LostReason::Incompatible(text.into())));
    }
    Hello::decode(frame.body).map(Ok)
}

/// `Ok(false)` means that the client is a mesh's, and no mesh has taken this server over yet. It should try again.
pub(crate) fn judge_hello(hello: &Hello, config: &LinkConfig, epoch: u64, worker: Arc<str>) -> Result<bool, Refusal> {
    Err(Refusal::Mismatch(if hello.job != config.job {
        Mismatch::Job(config.job.clone())
    } else if hello.epoch != epoch {
        Mismatch::Epoch(epoch)
    } else if worker.is_empty() && hello.origin.is_some() {
        return Ok(false);
    } else if !hello.worker.is_empty() && hello.worker != worker {
        Mismatch::Worker(worker)
    } else {
        return Ok(true);
    }))
}

/// What a server's clients have to keep to.
pub(crate) fn limits(config: &ServerConfig) -> Limits {
    Limits {
        guaranteed_window: config.guaranteed_window,
        max_message_size: config.link.max_message_size,
        max_channels: config.max_channels,
    }
}

/// The part of a session that outlives its connections.
#[derive(Debug)]
pub(crate) struct ServerSession {
    incarnation: u64,
    /// The client's number for the one connection that may use the session.
    connection: Option<u64>,
    received: Seq,
    unacked_bytes: usize,
    /// When to send an acknowledgement at the latest. It is also the heartbeat.
    ack_due: Instant,
    heartbeat: Duration,
    ping: Option<u64>,
    goodbye: Option<Option<LostReason>>,
}

impl ServerSession {
    pub fn new(incarnation: u64, now: Instant) -> Self {
        Self {
            incarnation,
            connection: None,
            received: Seq(0),
            unacked_bytes: 0,
            ack_due: now,
            heartbeat: Duration::ZERO,
            ping: None,
            goodbye: None,
        }
    }

    /// Hands the session to the connection that sent `hello`, unless a later one has it.
    pub fn attach(&mut self, hello: &Hello, config: &ServerConfig, is_shared: bool, now: Instant) -> Option<Welcome> {
        if self.connection >= Some(hello.connection) {
            return None;
        }
        self.connection = Some(hello.connection);
        // Slower than the client's, whose pings get answers: this one matters when they queue behind its data.
        self.heartbeat = Link::heartbeat_for(hello.silence_timeout, 4);
        (self.ack_due, self.ping) = (now, None);
        let taken = Options { no_body_crc: config.has_tls || is_shared, lz4: cfg!(feature = "lz4") && !is_shared };
        Some(Welcome {
            options: hello.options.and(taken),
            incarnation: self.incarnation,
            received: self.received,
            silence_timeout: config.link.silence_timeout,
            limits: limits(config),
        })
    }

    /// Whether it has never had a connection.
    pub fn is_new(&self) -> bool {
        self.connection.is_none()
    }

    pub fn belongs_to(&self, connection: u64) -> bool {
        self.connection == Some(connection)
    }

    /// What the client gave as its reason for leaving, if it has left.
    pub fn goodbye(&self) -> Option<&Option<LostReason>> {
        self.goodbye.as_ref()
    }

    /// Passes the records of a new data frame to `on_record`. After an error the session has to end.
    pub fn on_frame(
        &mut self,
        frame: Frame<'_>,
        now: Instant,
        mut on_record: impl FnMut(Record<'_>) -> Result<(), WireError>,
    ) -> Result<(), WireError> {
        match frame.kind {
            _ if self.goodbye.is_some() => Ok(()),
            FrameKind::Link => LinkMessage::decode_all(frame.body).try_for_each(|m| self.on_message(m?, now)),
            FrameKind::Data => {
                let (seq, mut records) = data_frame(frame.body)?;
                require(seq <= self.received.next(), "a data frame was skipped")?;
                if seq > self.received {
                    records.try_for_each(|record| on_record(record?))?;
                    self.received = seq;
                }
                self.unacked_bytes = self.unacked_bytes.saturating_add(frame.body.len());
                self.ack_due = self.ack_due.min(if self.unacked_bytes < ACK_BYTES { now + ACK_DELAY } else { now });
                Ok(())
            }
            _ => Err(WireError::Violation("a handshake frame came after the handshake")),
        }
    }

    pub fn reply_due(&self) -> Instant {
        self.ack_due
    }

    /// The acknowledgement, and any pong. All notices go first: a frame's acknowledgement confirms its messages
    /// unless the client has heard that they were refused.
    pub fn reply(&mut self, now: Instant) -> impl Iterator<Item = LinkMessage> + use<> {
        self.unacked_bytes = 0;
        self.ack_due = now + self.heartbeat;
        self.ping.take().map(LinkMessage::Pong).into_iter().chain([LinkMessage::Ack(self.received)])
    }

    fn on_message(&mut self, message: LinkMessage, now: Instant) -> Result<(), WireError> {
        match message {
            LinkMessage::AckRequest => {}
            LinkMessage::Ping(stamp) => self.ping = Some(stamp),
            LinkMessage::Goodbye(reason) => self.goodbye = Some(reason),
            _ => return Err(WireError::Violation("the client sent a server's message")),
        }
        self.ack_due = now;
        Ok(())
    }
}
