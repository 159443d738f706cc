//! The first frame in each direction.

use super::field::{Fields, Put};
use super::{EncodedFrame, FrameBuilder, FrameKind, Seq, WireError, require};
use crate::guide::Origin;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

/// The one version of the protocol that this crate speaks.
pub const VERSION: u64 = 2;

/// What a client offers, and what its server takes up of that.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Options {
    /// Data frames have no checksum of their bodies. It is for connections under TLS or in shared memory.
    pub no_body_crc: bool,
    /// The client may send compressed frames.
    pub lz4: bool,
}

impl Options {
    /// Those that both have.
    #[must_use]
    pub fn and(self, other: Self) -> Self {
        Self { no_body_crc: self.no_body_crc && other.no_body_crc, lz4: self.lz4 && other.lz4 }
    }

    fn encode(self, put: &mut Put<'_>) {
        put.flag(self.no_body_crc).flag(self.lz4);
    }

    fn decode(fields: &mut Fields<'_>) -> Result<Self, WireError> {
        Ok(Self { no_body_crc: fields.flag()?, lz4: fields.flag()? })
    }
}

/// A client's offer to move the connection to shared memory. Its three numbers are random, and are used once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Offer {
    /// Names the Unix socket at which the client waits. Anyone on the host can see that name.
    pub name: u128,
    /// What the server has to send there.
    pub server_proof: u128,
    /// What the client will answer.
    pub client_proof: u128,
    /// The addresses of the client and the server, as the client sees them.
    pub ends: [[u8; 18]; 2],
}

impl Offer {
    /// Writes two addresses alike for an IPv4 socket and for an IPv6 one that takes IPv4 too.
    #[cfg_attr(not(target_os = "linux"), allow(dead_code))]
    pub fn ends(client: SocketAddr, server: SocketAddr) -> [[u8; 18]; 2] {
        [client, server].map(|address| {
            let ip = match address.ip() {
                IpAddr::V4(ip) => ip.to_ipv6_mapped(),
                IpAddr::V6(ip) => ip,
            };
            let mut end = [0; 18];
            end[..16].copy_from_slice(&ip.octets());
            end[16..].copy_from_slice(&address.port().to_le_bytes());
            end
        })
    }

    fn encode(&self, put: &mut Put<'_>) {
        put.bytes([self.name, self.server_proof, self.client_proof].map(u128::to_le_bytes).as_flattened());
        put.bytes(self.ends.as_flattened());
    }

    fn decode(fields: &mut Fields<'_>) -> Result<Self, WireError> {
        let mut number = || fields.array().map(u128::from_le_bytes);
        let (name, server_proof, client_proof) = (number()?, number()?, number()?);
        Ok(Self { name, server_proof, client_proof, ends: [fields.array()?, fields.array()?] })
    }
}

/// A client's request for a new session, or for its old one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hello {
    /// What the client offers.
    pub options: Options,
    /// The job's name.
    pub job: Arc<str>,
    /// The job's epoch.
    pub epoch: u64,
    /// The worker that the client expects, or empty for any.
    pub worker: Arc<str>,
    /// The client's own name, or empty for none.
    pub name: Arc<str>,
    /// How long the client bears silence.
    pub silence_timeout: Duration,
    /// Counts the client's connections. The server lets only a later one replace the current one.
    pub connection: u64,
    /// Random, secret, and the same in all of a client's hellos, so that a lost welcome leaves no second session.
    pub session: u128,
    /// The server's [incarnation](Welcome::incarnation), if the session has had a welcome.
    pub resume: Option<u64>,
    /// Only a mesh's client has one.
    pub origin: Option<Origin>,
    /// Only a client that may be on the server's host makes one.
    pub offer: Option<Offer>,
}

impl Hello {
    /// The whole frame.
    pub fn encode(&self) -> EncodedFrame {
        let mut frame = FrameBuilder::new(FrameKind::Hello);
        let mut put = frame.put();
        self.options.encode(put.varint(VERSION).varint(VERSION));
        put.text(&self.job).varint(self.epoch).text(&self.worker).text(&self.name).millis(self.silence_timeout);
        put.varint(self.connection).bytes(&self.session.to_le_bytes()).optional(self.resume);
        put.flag(self.origin.is_some());
        self.origin.inspect(|origin| _ = put.varint(origin.incarnation).varint(origin.serial));
        put.flag(self.offer.is_some());
        self.offer.inspect(|offer| offer.encode(&mut put));
        frame.finish()
    }

    /// Reads only the lowest and the highest version, which the hello of every version starts with.
    pub fn versions(body: &[u8]) -> Result<RangeInclusive<u64>, WireError> {
        let mut fields = Fields(body);
        Ok(fields.varint()?..=fields.varint()?)
    }

    /// Reads a body of this version.
    pub fn decode(body: &[u8]) -> Result<Self, WireError> {
        let mut fields = Fields(body);
        require((fields.varint()?, fields.varint()?) == (VERSION, VERSION), "a hello is of another version")?;
        let hello = Self {
            options: Options::decode(&mut fields)?,
            job: fields.text()?,
            epoch: fields.varint()?,
            worker: fields.text()?,
            name: fields.text()?,
            silence_timeout: fields.millis()?,
            connection: fields.varint()?,
            session: u128::from_le_bytes(fields.array()?),
            resume: fields.optional()?,
            origin: match fields.flag()? {
                true => Some(Origin { incarnation: fields.varint()?, serial: fields.varint()? }),
                false => None,
            },
            offer: fields.flag()?.then(|| Offer::decode(&mut fields)).transpose()?,
        };
        require(hello.name.len() <= 255, "a name is above 255 bytes")?;
        fields.end().map(|()| hello)
    }
}

/// The server's settings that a client has to keep to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// The credit that a channel never has to give back, unless its window is sized by time.
    pub guaranteed_window: usize,
    /// The largest payload.
    pub max_message_size: usize,
    /// The most channels that the server has at once.
    pub max_channels: usize,
}

/// A server's acceptance.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Welcome {
    /// The offered options that the server takes up.
    pub options: Options,
    /// Random for each start of a server, which tells a restart from an expired session.
    pub incarnation: u64,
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
        self.options.encode(&mut put);
        put.varint(self.incarnation).varint(self.received.0).millis(self.silence_timeout);
        put.size(self.limits.guaranteed_window).size(self.limits.max_message_size).size(self.limits.max_channels);
        frame.finish()
    }

    /// Reads a body.
    pub fn decode(body: &[u8]) -> Result<Self, WireError> {
        let mut fields = Fields(body);
        let welcome = Self {
            options: Options::decode(&mut fields)?,
            incarnation: fields.varint()?,
            received: Seq(fields.varint()?),
            silence_timeout: fields.millis()?,
            limits: Limits {
                guaranteed_window: fields.size()?,
                max_message_size: fields.size()?,
                max_channels: fields.size()?,
            },
        };
        fields.end().map(|()| welcome)
    }
}
