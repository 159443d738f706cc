//! The contents of data frames. They are numbered by their frame, and take effect once and in order.

use super::field::{Fields, Put};
use super::{ChannelNumber, Seq, Ticket, WireError};
use crate::id::TaskId;
use crate::reason::LostReason;

const OPEN: u8 = 1;
pub(super) const SEGMENT: u8 = 2;
const BEGIN: u8 = 3;
const BEGIN_RESERVED: u8 = 4;
pub(super) const FRAGMENT: u8 = 5;
const MARKER: u8 = 6;
const END: u8 = 7;
const BLOCKED: u8 = 8;
const FORFEIT: u8 = 9;
const DISMISS: u8 = 10;
const CONTROL: u8 = 11;
const URGENT: u8 = 12;
const PROGRESS: u8 = 13;

/// How a channel ends.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ending {
    /// The sender finished it.
    Finished,
    /// It was cut short.
    Lost(LostReason),
}

/// What pays for a message that travels in fragments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Payment {
    /// The channel's credit.
    Credit,
    /// A reservation.
    Reservation,
}

/// One entry of a data frame.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each variant's text covers its fields")]
pub enum Record<'a> {
    /// Starts a channel.
    Open { channel: ChannelNumber, source: TaskId, target: TaskId },
    /// A run of whole messages, each after its length.
    Segment { channel: ChannelNumber, run: &'a [u8] },
    /// Starts a message of `len` bytes, which follow in fragments.
    Begin { channel: ChannelNumber, len: usize, payment: Payment },
    /// The next bytes of the message that was begun.
    Fragment { channel: ChannelNumber, bytes: &'a [u8] },
    /// A marker.
    Marker { channel: ChannelNumber, payload: &'a [u8] },
    /// Ends a channel.
    End { channel: ChannelNumber, ending: Ending },
    /// The next message has `len` bytes and lacks credit; `backlog` bytes wait in all.
    Blocked { channel: ChannelNumber, ticket: Ticket, len: usize, backlog: u64 },
    /// Spends credit on nothing, in answer to a recall.
    Forfeit { channel: ChannelNumber, credit: u64 },
    /// The client has seen the channel's refusal, and will not name it again.
    Dismiss { channel: ChannelNumber },
    /// A control message from task to task.
    Control { source: TaskId, target: TaskId, payload: &'a [u8] },
    /// A marker that passes all that its channel has queued.
    Urgent { channel: ChannelNumber, payload: &'a [u8] },
    /// How far the channel has come in event time.
    Progress { channel: ChannelNumber, time: u64 },
}

impl<'a> Record<'a> {
    /// The feature bits that a session needs for it.
    pub fn features(&self) -> u64 {
        match self {
            Self::Urgent { .. } => super::URGENT,
            Self::Progress { .. } => super::PROGRESS,
            _ => 0,
        }
    }

    pub(super) fn encode(&self, put: &mut Put<'_>) {
        let length = |bytes: &[u8]| (bytes.len() as u32).to_le_bytes();
        match *self {
            Self::Open { channel, source, target } => put.byte(OPEN).channel(channel).task(source).task(target),
            Self::Segment { channel, run } => put.byte(SEGMENT).channel(channel).bytes(&length(run)).bytes(run),
            Self::Begin { channel, len, payment: Payment::Credit } => put.byte(BEGIN).channel(channel).size(len),
            Self::Begin { channel, len, .. } => put.byte(BEGIN_RESERVED).channel(channel).size(len),
            Self::Fragment { channel, bytes } => put.byte(FRAGMENT).channel(channel).bytes(&length(bytes)).bytes(bytes),
            Self::Marker { channel, payload } => put.byte(MARKER).channel(channel).blob(payload),
            Self::End { channel, ending: Ending::Finished } => put.byte(END).channel(channel).outcome(None),
            Self::End { channel, ending: Ending::Lost(ref why) } => put.byte(END).channel(channel).outcome(Some(why)),
            Self::Blocked { channel, ticket, len, backlog } => {
                put.byte(BLOCKED).channel(channel).varint(ticket.0).size(len).varint(backlog)
            }
            Self::Forfeit { channel, credit } => put.byte(FORFEIT).channel(channel).varint(credit),
            Self::Dismiss { channel } => put.byte(DISMISS).channel(channel),
            Self::Control { source, target, payload } => put.byte(CONTROL).task(source).task(target).blob(payload),
            Self::Urgent { channel, payload } => put.byte(URGENT).channel(channel).blob(payload),
            Self::Progress { channel, time } => put.byte(PROGRESS).channel(channel).varint(time),
        };
    }

    fn decode(fields: &mut Fields<'a>) -> Result<Self, WireError> {
        let tag = fields.byte()?;
        if tag == CONTROL {
            return Ok(Self::Control { source: fields.task()?, target: fields.task()?, payload: fields.blob()? });
        }
        let channel = fields.channel()?;
        let mut counted = || fields.array().and_then(|len| fields.take(u32::from_le_bytes(len) as usize));
        Ok(match tag {
            SEGMENT => Self::Segment { channel, run: counted()? },
            FRAGMENT => Self::Fragment { channel, bytes: counted()? },
            OPEN => Self::Open { channel, source: fields.task()?, target: fields.task()? },
            BEGIN => Self::Begin { channel, len: fields.size()?, payment: Payment::Credit },
            BEGIN_RESERVED => Self::Begin { channel, len: fields.size()?, payment: Payment::Reservation },
            MARKER => Self::Marker { channel, payload: fields.blob()? },
            END => Self::End { channel, ending: fields.outcome()?.map_or(Ending::Finished, Ending::Lost) },
            BLOCKED => Self::Blocked {
                channel,
                ticket: Ticket(fields.varint()?),
                len: fields.size()?,
                backlog: fields.varint()?,
            },
            FORFEIT => Self::Forfeit { channel, credit: fields.varint()? },
            DISMISS => Self::Dismiss { channel },
            URGENT => Self::Urgent { channel, payload: fields.blob()? },
            PROGRESS => Self::Progress { channel, time: fields.varint()? },
            _ => return Err(WireError::Violation("unknown record")),
        })
    }
}

/// Splits a data frame's body into its sequence number and its records.
pub fn data_frame(body: &[u8]) -> Result<(Seq, impl Iterator<Item = Result<Record<'_>, WireError>>), WireError> {
    let mut fields = Fields(body);
    let seq = Seq(fields.varint()?);
    Ok((seq, fields.items(Record::decode)))
}
