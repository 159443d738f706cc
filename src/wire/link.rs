//! Messages about the link itself. They have no sequence number: each is safe to repeat.

use super::field::{Fields, Put};
use super::{ChannelNumber, Seq, Ticket, WireError};
use crate::id::TaskId;
use crate::reason::LostReason;

const ACK: u8 = 1;
const ACK_REQUEST: u8 = 2;
const PING: u8 = 3;
const PONG: u8 = 4;
const GOODBYE: u8 = 5;
const CREDIT: u8 = 6;
const CONTROL_CREDIT: u8 = 7;
const RESERVED: u8 = 8;
const RECALL: u8 = 9;
const REFUSE: u8 = 10;
const PAUSE: u8 = 11;
const RELEASE: u8 = 12;
const URGENT_CREDIT: u8 = 13;
const SIZED: u8 = 14;
const REFUSE_CONTROL: u8 = 15;
const PLACE: u8 = 16;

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
    /// The totals that a channel may spend, since it opened, on data and on markers. The lead is advice: how much
    /// data is worth buffering beyond that.
    Credit { channel: ChannelNumber, data: u64, markers: u64, lead: u64 },
    /// The total that the session may spend on control messages.
    ControlCredit(u64),
    /// There is room for the one message that the request with this ticket named.
    Reserved { channel: ChannelNumber, ticket: Ticket },
    /// Please give back the channel's unused credit.
    Recall(ChannelNumber),
    /// The channel is dead. The server took its first `accepted` messages and markers, and takes no others.
    Refuse { channel: ChannelNumber, accepted: u64, reason: LostReason },
    /// The task is under flow control.
    Pause(TaskId),
    /// It no longer is.
    Release(TaskId),
    /// The total that a channel may spend, since it opened, on urgent markers.
    UrgentCredit { channel: ChannelNumber, limit: u64 },
    /// The channel's window is sized by time, and is now at most this large. From here on its lead is exact.
    Sized { channel: ChannelNumber, window: u64 },
    /// The server has refused `count` control messages in all. The latest was the session's `last`, counted from 1.
    RefuseControl { count: u64, last: u64 },
    /// Please send the channel's large messages as fragments that each begin a frame, so that they need no copy.
    Place(ChannelNumber),
}

impl LinkMessage {
    /// The feature bits that a session needs for it.
    pub fn features(&self) -> u64 {
        match self {
            Self::UrgentCredit { .. } => super::URGENT,
            Self::Sized { .. } => super::SIZED,
            Self::RefuseControl { .. } => super::NAMED,
            Self::Place(_) => super::PLACED,
            _ => 0,
        }
    }

    pub(super) fn encode(&self, put: &mut Put<'_>) {
        match self {
            Self::Ack(seq) => put.byte(ACK).varint(seq.0),
            Self::AckRequest => put.byte(ACK_REQUEST),
            Self::Ping(stamp) => put.byte(PING).varint(*stamp),
            Self::Pong(stamp) => put.byte(PONG).varint(*stamp),
            Self::Goodbye(reason) => put.byte(GOODBYE).outcome(reason.as_ref()),
            Self::Credit { channel, data, markers, lead } => {
                put.byte(CREDIT).channel(*channel).varint(*data).varint(*markers).varint(*lead)
            }
            Self::ControlCredit(limit) => put.byte(CONTROL_CREDIT).varint(*limit),
            Self::Reserved { channel, ticket } => put.byte(RESERVED).channel(*channel).varint(ticket.0),
            Self::Recall(channel) => put.byte(RECALL).channel(*channel),
            Self::Refuse { channel, accepted, reason } => {
                put.byte(REFUSE).channel(*channel).varint(*accepted).outcome(Some(reason))
            }
            Self::Pause(task) => put.byte(PAUSE).task(*task),
            Self::Release(task) => put.byte(RELEASE).task(*task),
            Self::UrgentCredit { channel, limit } => put.byte(URGENT_CREDIT).channel(*channel).varint(*limit),
            Self::Sized { channel, window } => put.byte(SIZED).channel(*channel).varint(*window),
            Self::RefuseControl { count, last } => put.byte(REFUSE_CONTROL).varint(*count).varint(*last),
            Self::Place(channel) => put.byte(PLACE).channel(*channel),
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
            CREDIT => Self::Credit {
                channel: fields.channel()?,
                data: fields.varint()?,
                markers: fields.varint()?,
                lead: fields.varint()?,
            },
            CONTROL_CREDIT => Self::ControlCredit(fields.varint()?),
            RESERVED => Self::Reserved { channel: fields.channel()?, ticket: Ticket(fields.varint()?) },
            RECALL => Self::Recall(fields.channel()?),
            REFUSE => Self::Refuse { channel: fields.channel()?, accepted: fields.varint()?, reason: fields.reason()? },
            PAUSE => Self::Pause(fields.task()?),
            RELEASE => Self::Release(fields.task()?),
            URGENT_CREDIT => Self::UrgentCredit { channel: fields.channel()?, limit: fields.varint()? },
            SIZED => Self::Sized { channel: fields.channel()?, window: fields.varint()? },
            REFUSE_CONTROL => Self::RefuseControl { count: fields.varint()?, last: fields.varint()? },
            PLACE => Self::Place(fields.channel()?),
            _ => return Err(WireError::Violation("unknown link message")),
        })
    }
}
