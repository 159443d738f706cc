//! The contents of data frames. They are numbered by their frame, and take effect once and in order.

use super::field::{Fields, Put};
use super::{ChannelNumber, Seq, Ticket, WireError};
use crate::id::TaskId;
use crate::reason::LostReason;

const OPEN: u8 = 1;
pub(super) const SEGMENT: u8 = 2;
const BEGIN: u8 = 3;
const ASK: u8 = 4;
pub(super) const FRAGMENT: u8 = 5;
const MARKER: u8 = 6;
const END: u8 = 7;
const BLOCKED: u8 = 8;
const FORFEIT: u8 = 9;
const DISMISS: u8 = 10;
const CONTROL: u8 = 11;
const URGENT: u8 = 12;
const PROGRESS: u8 = 13;
const TENURE: u8 = 14;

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

/// On whom it depends that a channel's place comes free.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tenure {
    /// On the user, who has a handle for the channel.
    Leased,
    /// On the server, which may [retire](super::Grant::is_retired) it: the client has opened it by itself.
    Shared,
    /// On the consumer: its end is queued.
    Finished,
}

impl Tenure {
    fn decode(fields: &mut Fields<'_>) -> Result<Self, WireError> {
        let tenure = [Self::Leased, Self::Shared, Self::Finished].get(usize::from(fields.byte()?)).copied();
        tenure.ok_or(WireError::Violation("unknown tenure"))
    }
}

/// A request for the right to open channels to one task. It replaces the one before it.
///
/// Both totals count from wherever the client likes, and never fall.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ask {
    /// The channels that it has opened or given up.
    pub spent: u64,
    /// Those, and the ones that wait.
    pub wanted: u64,
    /// How many of the ones that wait are [leased](Tenure::Leased), at most.
    pub unfinished: u64,
    /// The source of the one that would open next.
    pub next: TaskId,
}

impl Default for Ask {
    fn default() -> Self {
        Self { spent: 0, wanted: 0, unfinished: 0, next: TaskId(0) }
    }
}

/// One entry of a data frame.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each variant's text covers its fields")]
pub enum Record<'a> {
    /// Asks for places for channels to the task.
    Ask(TaskId, Ask),
    /// Starts a channel in one of those places, with the data credit that came with it.
    Open { channel: ChannelNumber, source: TaskId, target: TaskId, tenure: Tenure, credit: u64 },
    /// The channel's tenure has changed.
    Tenure { channel: ChannelNumber, tenure: Tenure },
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
    pub(super) fn encode(&self, put: &mut Put<'_>) {
        let length = |bytes: &[u8]| (bytes.len() as u32).to_le_bytes();
        match *self {
            Self::Ask(task, ask) => {
                put.byte(ASK).task(task).varint(ask.spent).varint(ask.wanted).varint(ask.unfinished).task(ask.next)
            }
            Self::Open { channel, source, target, tenure, credit } => {
                put.byte(OPEN).channel(channel).task(source).task(target).byte(tenure as u8).varint(credit)
            }
            Self::Tenure { channel, tenure } => put.byte(TENURE).channel(channel).byte(tenure as u8),
            Self::Segment { channel, run } => put.byte(SEGMENT).channel(channel).bytes(&length(run)).bytes(run),
            Self::Begin { channel, len, payment } => {
                put.byte(BEGIN).channel(channel).size(len).flag(payment == Payment::Reservation)
            }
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
        if tag == ASK {
            let (task, spent, wanted) = (fields.task()?, fields.varint()?, fields.varint()?);
            return Ok(Self::Ask(task, Ask { spent, wanted, unfinished: fields.varint()?, next: fields.task()? }));
        }
        let channel = fields.channel()?;
        let mut counted = || fields.array().and_then(|len| fields.take(u32::from_le_bytes(len) as usize));
        Ok(match tag {
            SEGMENT => Self::Segment { channel, run: counted()? },
            FRAGMENT => Self::Fragment { channel, bytes: counted()? },
            OPEN => {
                let (source, target) = (fields.task()?, fields.task()?);
                Self::Open { channel, source, target, tenure: Tenure::decode(fields)?, credit: fields.varint()? }
            }
            TENURE => Self::Tenure { channel, tenure: Tenure::decode(fields)? },
            BEGIN => {
                let len = fields.size()?;
                Self::Begin {
                    channel,
                    len,
                    payment: if fields.flag()? { Payment::Reservation } else { Payment::Credit },
                }
            }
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
