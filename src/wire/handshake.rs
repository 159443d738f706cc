//! The first frame in each direction.

use super::field::{Fields, Put};
use super::{EncodedFrame, FrameBuilder, FrameKind, Seq, WireError, require};
use crate::guide::Origin;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

/// The protocol version that this crate speaks.
pub const VERSION: u64 = 1;

/// What a client needs to resume a session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SessionKey {
    /// Random for each start of a server, which tells a restart from an expired session.
    pub incarnation: u64,
    /// Random and secret.
    pub id: u128,
}

impl SessionKey {
    fn decode(fields: &mut Fields<'_>) -> Result<Self, WireError> {
        Ok(Self { incarnation: u64::from_le_bytes(fields.array()?), id: u128::from_le_bytes(fields.array()?) })
    }

    fn encode(&self, put: &mut Put<'_>) {
        put.bytes(&self.incarnation.to_le_bytes()).bytes(&self.id.to_le_bytes());
    }
}

/// The feature bit for data frames whose bodies have no checksum. It is for connections that TLS protects.
pub const NO_BODY_CRC: u64 = 1;
/// The feature bit for urgent markers.
pub const URGENT: u64 = 1 << 1;
/// The feature bit for progress.
pub const PROGRESS: u64 = 1 << 2;
/// The feature bit for windows that are sized by time.
pub const SIZED: u64 = 1 << 3;
/// The feature bit for a hello that has an [`Introduction`], and for refusals of control messages.
pub const NAMED: u64 = 1 << 4;
/// The feature bit for fragments that a server reads straight into their message.
pub const PLACED: u64 = 1 << 5;
/// The feature bit for compressed frames.
pub const LZ4: u64 = 1 << 6;

/// Who a client is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Introduction {
    /// Its name, or empty for none.
    pub name: Arc<str>,
    /// Random, secret, and the same in all of its hellos. It finds the session whose welcome was lost. Zero is none.
    pub nonce: u128,
    /// Only a mesh's client has one.
    pub origin: Option<Origin>,
}

/// A client's request for a new session, or for its old one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hello {
    /// The versions that the client speaks.
    pub versions: RangeInclusive<u64>,
    /// Optional extensions that the client offers, such as [`NO_BODY_CRC`].
    pub features: u64,
    /// The job's name.
    pub job: Arc<str>,
    /// The job's epoch.
    pub epoch: u64,
    /// The worker that the client expects, or empty for any.
    pub worker: Arc<str>,
    /// How long the client bears silence.
    pub silence_timeout: Duration,
    /// Counts the client's connections. The server lets only a later one replace the current one.
    pub connection: u64,
    /// The session to resume.
    pub resume: Option<SessionKey>,
    /// It is read only if [`NAMED`] is offered.
    pub introduction: Option<Introduction>,
}

impl Hello {
    /// The whole frame.
    pub fn encode(&self) -> EncodedFrame {
        let mut frame = FrameBuilder::new(FrameKind::Hello);
        let mut put = frame.put();
        put.varint(*self.versions.start()).varint(*self.versions.end()).varint(self.features);
        put.text(&self.job).varint(self.epoch).text(&self.worker).millis(self.silence_timeout);
        put.varint(self.connection).byte(self.resume.is_some().into());
        if let Some(key) = &self.resume {
            key.encode(&mut put);
        }
        if let Some(Introduction { name, nonce, origin }) = &self.introduction {
            put.text(name).bytes(&nonce.to_le_bytes());
            if let Some(origin) = origin {
                put.bytes(&origin.incarnation.to_le_bytes()).varint(origin.serial);
            }
        }
        frame.finish()
    }

    /// Reads only the versions, which every later layout also starts with.
    pub fn versions(body: &[u8]) -> Result<RangeInclusive<u64>, WireError> {
        let mut fields = Fields(body);
        Ok(fields.varint()?..=fields.varint()?)
    }

    /// Reads a body. Bytes after the known fields are for later versions.
    pub fn decode(body: &[u8]) -> Result<Self, WireError> {
        let mut fields = Fields(body);
        let mut hello = Self {
            versions: fields.varint()?..=fields.varint()?,
            features: fields.varint()?,
            job: fields.text()?,
            epoch: fields.varint()?,
            worker: fields.text()?,
            silence_timeout: fields.millis()?,
            connection: fields.varint()?,
            resume: if fields.byte()? == 0 { None } else { Some(SessionKey::decode(&mut fields)?) },
            introduction: None,
        };
        if hello.features & NAMED != 0 && !fields.0.is_empty() {
            let (name, nonce) = (fields.text()?, u128::from_le_bytes(fields.array()?));
            require(name.len() <= 255, "a name is above 255 bytes")?;
            let origin = match fields.0.is_empty() {
                true => None,
                false => Some(Origin { incarnation: u64::from_le_bytes(fields.array()?), serial: fields.varint()? }),
            };
            hello.introduction = Some(Introduction { name, nonce, origin });
        }
        Ok(hello)
    }
}

/// The server's settings that a client has to keep to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// The credit that a channel never has to give back.
    pub guaranteed_window: usize,
    /// The largest payload.
    pub max_message_size: usize,
    /// The most channels that a session may have open.
    pub max_channels: usize,
}

/// A server's acceptance.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Welcome {
    /// The version chosen.
    pub version: u64,
    /// The offered extensions that the server takes up.
    pub features: u64,
    /// The session.
    pub session: SessionKey,
    /// The last data frame that the server has. Replay starts after it.
    pub received: Seq,
    /// How long the server bears silence.
    pub silence_timeout: Duration,
    /// What the client has to keep to.
    pub limits: Limits,
}

impl Welcome {
    /// The whole frame.
    pub fn encode(&self) -> EncodedFrame {
        let mut frame = FrameBuilder::new(FrameKind::Welcome);
        let mut put = frame.put();
        self.session.encode(put.varint(self.version).varint(self.features));
        put.varint(self.received.0).millis(self.silence_timeout);
        put.size(self.limits.guaranteed_window).size(self.limits.max_message_size).size(self.limits.max_channels);
        frame.finish()
    }

    /// Reads a body. Bytes after the known fields are for later versions.
    pub fn decode(body: &[u8]) -> Result<Self, WireError> {
        let mut fields = Fields(body);
        let version = fields.varint()?;
        require(version == VERSION, "the server chose a version that was not offered")?;
        Ok(Self {
            version,
            features: fields.varint()?,
            session: SessionKey::decode(&mut fields)?,
            received: Seq(fields.varint()?),
            silence_timeout: fields.millis()?,
            limits: Limits {
                guaranteed_window: fields.size()?,
                max_message_size: fields.size()?,
                max_channels: fields.size()?,
            },
        })
    }
}
