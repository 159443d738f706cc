//! The sending side of a session: from a caller's message to records, and back from acknowledgements to free room.

mod accept;
mod backlog;
mod buffers;
mod cancel;
mod channel;
mod chunk;
mod close;
mod control;
mod credit;
mod losses;
mod message;
mod outcome;
mod pacer;
mod round;
mod sender;
mod signalling;
mod signals;
mod sink;
mod targets;
mod transmit;

pub(crate) use accept::{First, Summed, longest_in_chunk};
pub(crate) use chunk::{Appended, Appender};
pub(crate) use close::Mark;
pub(crate) use message::Message;
pub(crate) use outcome::ChannelRef;
pub(crate) use round::Urgency;
pub(crate) use sender::{Call, Sender};
pub(crate) use sink::{Frames, LONGEST_UNFRAGMENTED, Run, Sink};
pub(crate) use transmit::Receipt;
