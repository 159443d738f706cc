//! The sending side of a session: from a caller's message to records, and back from acknowledgements to free room.
//!
//! A [`Sender`] is one client. It has the control lane and `Channels`, the table of each [`SendChannel`], which has a
//! `Backlog` and its credit. What the channels share is `Common`. `schedule.rs` says who writes, and when.

mod backlog;
mod buffers;
mod channel;
mod channels;
mod control;
mod credit;
mod message;
mod outcome;
mod schedule;
mod sender;
mod sink;
mod targets;

pub(crate) use buffers::longest_in_chunk;
pub(crate) use channel::{First, SendChannel, Visit};
pub(crate) use message::Message;
pub(crate) use outcome::{ChannelRef, Receipt};
pub(crate) use schedule::{Caller, Who};
pub(crate) use sender::{Call, Mark, Sender};
pub(crate) use sink::{Frames, LONGEST_UNFRAGMENTED, Run, Sink};
