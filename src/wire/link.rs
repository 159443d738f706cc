//! Messages about the link itself. They have no sequence number: each is safe to repeat.

use super::field::{Fields, Put};
use super::{ChannelNumber, Seq, Ticket, WireError};
use crate::id::TaskId;
use crate::reason::LostReason;
use std::sync::Arc;

const ACK: u8 = 1;
const ACK_REQUEST: u8 = 2;
const PING: u8 = 3;
const PONG: u8 = 4;
const GOODBYE: u8 = 5;
const MISMATCH: u8 = 6;
const GRANT: u8 = 7;
const REFUSE: u8 = 8;
const PLACES: u8 = 9;
const PAUSE: u8 = 10;
const RELEASE: u8 = 11;
const CONTROL_CREDIT: u8 = 12;
const REFUSE_CONTROL: u8 = 13;

/// What a server has that a hello did not expect.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Mismatch {
    /// This job name.
    Job(Arc<str>),
    /// This epoch.
    Epoch(u64),
    /// This worker name.
    Worker(Arc<str>),
    /// Another TLS key for the session.
    Identity,
}

/// All that a server has to say of one channel. Limits and counts are totals since it opened, and never fall.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Grant {
    /// The limit for data.
    pub data: u64,
    /// The limit for markers.
    pub markers: u64,
    /// The limit for urgent markers.
    pub urgent: u64,
    /// How much data is worth buffering beyond the limit.
    pub lead: u64,
    /// An upper bound of the window, if that is sized by time. The lead is then exact.
    pub window: Option<u64>,
    /// The last request for whose one message there is room.
    pub reserved: Ticket,
    /// How often the server has asked for unused credit.
    pub recalls: u64,
    /// Whether large messages should come as fragments that each begin a frame, so that they need no copy.
    pub is_placed: bool,
    /// Whether the channel should finish if it is [shared](super::Tenure::Shared), since others wait for its place.
    pub is_retired: bool,
}

/// The answer to an [`Ask`](super::Ask).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Places {
    /// The client may open channels to the task while it has spent less than this.
    pub limit: u64,
    /// The data credit that each of them may start with.
    pub credit: u64,
    /// Whether unfinished channels keep every place, so that no consumer can free one for the rest.
    pub is_refused: bool,
    /// A source that should let the others go first, since the consumer could not take from another channel of it.
    pub passed_over: Option<TaskId>,
}

/// One entry of a link frame. Only `AckRequest`, `Ping` and `Goodbye` come from a client.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each variant's text covers its fields")]
pub enum LinkMessage {
    /// The server holds every data frame up to this one.
    Ack(Seq),
    /// Someone is waiting: acknowledge at once.
    AckRequest,
    /// A heartbeat, with a stamp to echo.
    Ping(u64),
    /// The stamp of the latest ping.
    Pong(u64),
    /// The session is over or refused: cleanly if there is no reason.
    Goodbye(Option<LostReason>),
    /// The hello was meant for another server.
    Mismatch(Mismatch),
    /// What the channel may send.
    Grant(ChannelNumber, Grant),
    /// The channel is dead. The server took its first `accepted` messages and markers, and takes no others.
    Refuse { channel: ChannelNumber, accepted: u64, reason: LostReason },
    /// How many channels the session may open to the task.
    Places(TaskId, Places),
    /// The task is under flow control.
    Pause(TaskId),
    /// It no longer is.
    Release(TaskId),
    /// The total that the session may spend on control messages.
    ControlCredit(u64),
    /// The server has refused `count` control messages in all. The latest was the session's `last`, counted from 1.
    RefuseControl { count: u64, last: u64 },
}

impl LinkMessage {
    pub(super) fn encode(&self, put: &mut Put<'_>) {
        match self {
            Self::Ack(seq) => put.byte(ACK).varint(seq.0),
            Self::AckRequest => put.byte(ACK_REQUEST),
            Self::Ping(stamp) => put.byte(PING).varint(*stamp),
            Self::Pong(stamp) => put.byte(PONG).varint(*stamp),
            Self::Goodbye(reason) => put.byte(GOODBYE).outcome(reason.as_ref()),
            Self::Mismatch(Mismatch::Job(job)) => put.byte(MISMATCH).byte(0).text(job),
            Self::Mismatch(Mismatch::Epoch(epoch)) => put.byte(MISMATCH).byte(1).varint(*epoch),
            Self::Mismatch(Mismatch::Worker(worker)) => put.byte(MISMATCH).byte(2).text(worker),
            Self::Mismatch(Mismatch::Identity) => put.byte(MISMATCH).byte(3),
            Self::Grant(channel, grant) => {
                put.byte(GRANT).channel(*channel).varint(grant.data).varint(grant.markers).varint(grant.urgent);
                put.varint(grant.lead).optional(grant.window).varint(grant.reserved.0).varint(grant.recalls);
                put.flag(grant.is_placed).flag(grant.is_retired)
            }
            Self::Refuse { channel, accepted, reason } => {
                put.byte(REFUSE).channel(*channel).varint(*accepted).outcome(Some(reason))
            }
            Self::Places(task, places) => {
                put.byte(PLACES).task(*task).varint(places.limit).varint(places.credit).flag(places.is_refused);
                places.passed_over.into_iter().fold(put.flag(places.passed_over.is_some()), Put::task)
            }
            Self::Pause(task) => put.byte(PAUSE).task(*task),
            Self::Release(task) => put.byte(RELEASE).task(*task),
            Self::ControlCredit(limit) => put.byte(CONTROL_CREDIT).varint(*limit),
            Self::RefuseControl { count, last } => put.byte(REFUSE_CONTROL).varint(*count).varint(*last),
        };
    }

    /// The messages in a link frame's body.
    pub fn decode_all(body: &[u8]) -> impl Iterator<Item = Result<Self, WireError>> {
        Fields(body).items(Self::decode)
    }

    fn decode(fields: &mut Fields<'_>) -> Result<Self, WireError> {
        Ok(match fields.byte()? {
            ACK => Self::Ack(Seq(fields.varint()?)),
            ACK_REQUEST => Self::AckRequest,
            PING => Self::Ping(fields.varint()?),
            PONG => Self::Pong(fields.varint()?),
            GOODBYE => Self::Goodbye(fields.outcome()?),
            MISMATCH => Self::Mismatch(match fields.byte()? {
                0 => Mismatch::Job(fields.text()?),
                1 => Mismatch::Epoch(fields.varint()?),
                2 => Mismatch::Worker(fields.text()?),
                3 => Mismatch::Identity,
                _ => return Err(WireError::Violation("unknown mismatch")),
            }),
            GRANT => Self::Grant(
                fields.channel()?,
                Grant {
                    data: fields.varint()?,
                    markers: fields.varint()?,
                    urgent: fields.varint()?,
                    lead: fields.varint()?,
                    window: fields.optional()?,
                    reserved: Ticket(fields.varint()?),
                    recalls: fields.varint()?,
                    is_placed: fields.flag()?,
                    is_retired: fields.flag()?,
                },
            ),
            REFUSE => Self::Refuse { channel: fields.channel()?, accepted: fields.varint()?, reason: fields.reason()? },
            PLACES => Self::Places(
                fields.task()?,
                Places {
                    limit: fields.varint()?,
                    credit: fields.varint()?,
                    is_refused: fields.flag()?,
                    passed_over: fields.flag()?.then(|| fields.task()).transpose()?,
                },
            ),
            PAUSE => Self::Pause(fields.task()?),
            RELEASE => Self::Release(fields.task()?),
            CONTROL_CREDIT => Self::ControlCredit(fields.varint()?),
            REFUSE_CONTROL => Self::RefuseControl { count: fields.varint()?, last: fields.varint()? },
            _ => return Err(WireError::Violation("unknown link message")),
        })
    }
}
