//! A server's half of a session: whom to let in, taking each frame once, and when to acknowledge.

use super::{Link, features, wrong_epoch};
use crate::config::{LinkConfig, ServerConfig};
use crate::reason::LostReason;
use crate::wire::{
    Frame, FrameKind, Hello, Limits, LinkMessage, Record, Seq, SessionKey, VERSION, Welcome, WireError, data_frame,
    require,
};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Unless the client asks, an acknowledgement waits for this many bytes or this long. A lone message then costs one
/// packet, and delivery never waits for either.
const ACK_BYTES: usize = 2 * 1024 * 1024;
const ACK_DELAY: Duration = Duration::from_millis(25);

/// The answer to a well-formed hello.
pub(crate) enum Verdict {
    Admit(Hello),
    Refuse(LostReason),
    /// The client is a mesh's, and no mesh has taken this server over and named it yet. It should try again.
    Early,
}

pub(crate) fn judge_hello(
    frame: Frame<'_>,
    config: &LinkConfig,
    (epoch, worker): (u64, Arc<str>),
) -> Result<Verdict, WireError> {
    require(frame.kind == FrameKind::Hello, "the client did not begin with a hello")?;
    let versions = Hello::versions(frame.body)?;
    if !versions.contains(&VERSION) {
        let (first, last) = versions.into_inner();
        let text = format!("the client speaks protocol versions {first} to {last}, the server version {VERSION}");
        return Ok(Verdict::Refuse(LostReason::Incompatible(text.into())));
    }
    let hello = Hello::decode(frame.body)?;
    let mismatch = if hello.job != config.job {
        format!("the client is of job {:?}, the server of job {:?}", hello.job, config.job)
    } else if hello.epoch != epoch {
        return Ok(Verdict::Refuse(wrong_epoch(hello.epoch, epoch)));
    } else if worker.is_empty() && hello.introduction.as_ref().is_some_and(|it| it.origin.is_some()) {
        return Ok(Verdict::Early);
    } else if !hello.worker.is_empty() && hello.worker != worker {
        format!("the client expects worker {:?}, the server is worker {worker:?}", hello.worker)
    } else {
        return Ok(Verdict::Admit(hello));
    };
    Ok(Verdict::Refuse(LostReason::WrongPeer(mismatch.into())))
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
    key: SessionKey,
    /// The client's number for the one connection that may use the session.
    connection: Option<u64>,
    features: u64,
    received: Seq,
    unacked_bytes: usize,
    /// When to send an acknowledgement at the latest. It is also the heartbeat.
    ack_due: Instant,
    heartbeat: Duration,
    ping: Option<u64>,
    goodbye: Option<Option<LostReason>>,
}

impl ServerSession {
    pub fn new(key: SessionKey, now: Instant) -> Self {
        Self {
            key,
            connection: None,
            features: 0,
            received: Seq(0),
            unacked_bytes: 0,
            ack_due: now,
            heartbeat: Duration::ZERO,
            ping: None,
            goodbye: None,
        }
    }

    /// Hands the session to the connection that sent `hello`, unless a later one has it.
    pub fn attach(&mut self, hello: &Hello, config: &ServerConfig, now: Instant) -> Option<Welcome> {
        if self.connection >= Some(hello.connection) {
            return None;
        }
        self.connection = Some(hello.connection);
        // Slower than the client's, whose pings get answers: this one matters when they queue behind its data.
        self.heartbeat = Link::heartbeat_for(hello.silence_timeout, 4);
        (self.ack_due, self.ping) = (now, None);
        self.features = hello.features & features(config.has_tls);
        Some(Welcome {
            version: VERSION,
            features: self.features,
            session: self.key,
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
                    records.try_for_each(|record| {
                        let record = record?;
                        require(
                            record.features() & !self.features == 0,
                            "a record needs a feature that was not agreed",
                        )?;
                        on_record(record)
                    })?;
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
