//! What a consumer takes from its queue.

use super::Overtaken;
use crate::alignment::Alignment;
use crate::id::{ChannelId, TaskId};
use crate::message::TaskMessage;
use crate::peer::Peer;
use crate::proto::data::{self, Data};
use crate::proto::recv::{Item, Key, Origin, Taken};
use crate::reason::LostReason;
use crate::wire::Ending;
use bytes::{Buf, Bytes};
use std::fmt;
use std::iter::FusedIterator;
use std::sync::Arc;

/// The next thing from one of a task's channels. Each channel yields batches, markers and progress in the order sent,
/// and then exactly one `End` or `Lost`. Only an urgent marker comes out of that order.
#[derive(Debug)]
#[non_exhaustive]
pub enum Delivery {
    /// One or more messages.
    Batch(Batch),
    /// A marker, which holds its channel until it is dropped.
    Marker(Marker),
    /// The channel finished, and all that it carried has been delivered.
    End(End),
    /// The channel did not finish and never will. What came before is intact, and the rest is missing.
    Lost(Lost),
    /// A marker that has passed the data in front of it.
    Urgent(Urgent),
    /// How far the channel has come in event time.
    Progress(Progress),
}

impl Delivery {
    /// `holder` is asked only for a marker.
    pub(super) fn new(key: Key, origin: Origin, taken: Taken, holder: impl FnOnce() -> Arc<dyn Hold>) -> Self {
        let item = match taken {
            Taken::Item(item) => item,
            Taken::Urgent { payload, passed } => {
                return Self::Urgent(Urgent { origin, payload, overtaken: Overtaken::new(passed) });
            }
        };
        match item {
            Item::Progress { time, .. } => Self::Progress(Progress { origin, time }),
            Item::Data(data, _) => Self::Batch(Batch { origin, data }),
            Item::Marker(payload) => Self::Marker(Marker { origin, payload, holder: holder(), key }),
            Item::End(Ending::Finished) => Self::End(End { origin }),
            Item::End(Ending::Lost(reason)) => Self::Lost(Lost { origin, reason }),
        }
    }

    fn origin(&self) -> &Origin {
        match self {
            Self::Batch(Batch { origin, .. })
            | Self::Marker(Marker { origin, .. })
            | Self::Urgent(Urgent { origin, .. })
            | Self::Progress(Progress { origin, .. })
            | Self::End(End { origin })
            | Self::Lost(Lost { origin, .. }) => origin,
        }
    }

    /// The task that sent it.
    pub fn source(&self) -> TaskId {
        self.origin().source
    }

    /// The channel that it came through.
    pub fn channel(&self) -> ChannelId {
        self.origin().channel
    }

    /// The client that sent it.
    pub fn peer(&self) -> &Peer {
        &self.origin().peer
    }
}

macro_rules! origin_accessors {
    ($($kind:ident),*) => {$(
        impl $kind {
            /// The task that sent it.
            pub fn source(&self) -> TaskId {
                self.origin.source
            }

            /// The task that it is for.
            pub fn target(&self) -> TaskId {
                self.origin.target
            }

            /// The channel that it came through.
            pub fn channel(&self) -> ChannelId {
                self.origin.channel
            }

            /// The client that sent it.
            pub fn peer(&self) -> &Peer {
                &self.origin.peer
            }
        }
    )*};
}

origin_accessors!(Batch, Marker, Urgent, Progress, End, Lost);

/// Consecutive messages of one channel, in one buffer. It is never empty.
///
/// Its credit went back when it was taken, so from then on its memory is the consumer's to bound. A batch, or any
/// message from it, keeps at most twice the batch's size alive, apart from 16 MiB for a whole context. A local
/// client's large `Bytes` are handed over as they are, with all that they keep alive. The padding of an
/// [aligned](crate::QueueConfig::align) queue comes on top.
#[derive(Clone)]
pub struct Batch {
    origin: Origin,
    data: Data,
}

#[expect(clippy::len_without_is_empty, reason = "it never is")]
impl Batch {
    /// How many messages it has.
    pub fn len(&self) -> usize {
        self.data.count()
    }

    /// The payloads, borrowed. This is the fast way.
    #[inline]
    pub fn iter(&self) -> Payloads<'_> {
        Payloads::of(&self.data)
    }

    /// The messages, owned. They share the batch's buffer.
    pub fn messages(&self) -> Messages {
        self.clone().into_iter()
    }
}

impl fmt::Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch").field("origin", &self.origin).field("len", &self.len()).finish()
    }
}

impl<'a> IntoIterator for &'a Batch {
    type Item = &'a [u8];
    type IntoIter = Payloads<'a>;

    #[inline]
    fn into_iter(self) -> Payloads<'a> {
        self.iter()
    }
}

impl IntoIterator for Batch {
    type Item = TaskMessage;
    type IntoIter = Messages;

    fn into_iter(self) -> Messages {
        Messages(self)
    }
}

/// The borrowed payloads of a [`Batch`].
#[derive(Clone, Debug)]
pub struct Payloads<'a> {
    rest: &'a [u8],
    left: usize,
    /// The last this many are found by their length prefixes, and those before them by `stride`.
    irregular: usize,
    stride: usize,
    prefix_len: usize,
    padding: Alignment,
}

impl<'a> Payloads<'a> {
    #[inline]
    pub(super) fn of(data: &'a Data) -> Self {
        match data {
            &Data::Run { ref bytes, count, uniform, padding } => {
                let (stride, payload_len) = (uniform.stride(), uniform.payload_len as usize);
                let irregular = count - uniform.count as usize;
                Payloads { rest: bytes, left: count, irregular, stride, prefix_len: stride - payload_len, padding }
            }
            Data::Message(payload) => {
                let padding = Alignment::NONE;
                Payloads { rest: payload, left: 1, irregular: 0, stride: payload.len(), prefix_len: 0, padding }
            }
        }
    }
}

impl<'a> Iterator for Payloads<'a> {
    type Item = &'a [u8];

    #[inline]
    fn next(&mut self) -> Option<&'a [u8]> {
        let payload;
        if self.left > self.irregular {
            payload = self.rest.get(self.prefix_len..self.stride)?;
            self.rest = &self.rest[self.stride..];
        } else {
            (payload, self.rest) = data::split_first(self.rest, self.padding)?;
        }
        self.left -= 1;
        Some(payload)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.left, Some(self.left))
    }
}

impl ExactSizeIterator for Payloads<'_> {}
impl FusedIterator for Payloads<'_> {}

/// The owned messages of a [`Batch`].
#[derive(Clone, Debug)]
pub struct Messages(Batch);

impl Iterator for Messages {
    type Item = TaskMessage;

    fn next(&mut self) -> Option<TaskMessage> {
        let payload = match &mut self.0.data {
            Data::Run { bytes, count, padding, .. } => {
                let (payload, rest) = data::split_first(bytes, *padding)?;
                let len = payload.len();
                bytes.advance(bytes.len() - rest.len() - len);
                *count -= 1;
                bytes.split_to(len)
            }
            Data::Message(payload) => {
                let payload = std::mem::take(payload);
                self.0.data = Data::run(Bytes::new(), 0);
                payload
            }
        };
        Some(TaskMessage::new(self.0.source(), self.0.target(), payload))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.0.len(), Some(self.0.len()))
    }
}

impl ExactSizeIterator for Messages {}
impl FusedIterator for Messages {}

/// Whatever keeps a marker's channel back.
pub(super) trait Hold: Send + Sync {
    fn release(&self, key: Key);
}

/// A small message in a channel's order, such as a checkpoint barrier.
///
/// While it lives, its channel delivers nothing more and its sender soon runs out of credit. The task's other
/// channels go on. Keep it to align, or drop it at once to let the channel flow.
pub struct Marker {
    origin: Origin,
    payload: Bytes,
    holder: Arc<dyn Hold>,
    key: Key,
}

impl Marker {
    /// The largest payload of a marker, in bytes.
    pub const MAX_SIZE: usize = crate::wire::MAX_MARKER_LEN;

    /// The payload.
    pub fn payload(&self) -> &[u8] {
        &self.payload
    }
}

impl Drop for Marker {
    fn drop(&mut self) {
        self.holder.release(self.key);
    }
}

impl fmt::Debug for Marker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Marker").field("origin", &self.origin).field("payload", &self.payload).finish()
    }
}

/// A marker that has passed all that its channel had queued, a held [`Marker`] too. It holds nothing.
///
/// Each message that the channel accepted before it is in exactly one of three places: the consumer has already taken
/// it, or it is in [`overtaken`](Self::overtaken), or it is in the view that
/// [`send_urgent`](crate::Channel::send_urgent) gave the sender. Nothing that was sent later has been delivered yet.
#[derive(Clone, Debug)]
pub struct Urgent {
    origin: Origin,
    payload: Bytes,
    overtaken: Overtaken,
}

impl Urgent {
    /// The payload.
    pub fn payload(&self) -> &[u8] {
        &self.payload
    }

    /// What it has passed in this queue.
    pub fn overtaken(&self) -> &Overtaken {
        &self.overtaken
    }
}

/// The event time that a sender gave to [`send_progress`](crate::Channel::send_progress), behind all that it had sent
/// by then. It holds nothing.
#[derive(Clone, Debug)]
pub struct Progress {
    origin: Origin,
    time: u64,
}

impl Progress {
    /// The time, in whatever unit the engine uses.
    pub fn time(&self) -> u64 {
        self.time
    }
}

/// The clean end of a channel.
#[derive(Clone, Debug)]
pub struct End {
    origin: Origin,
}

/// The end of a channel that was cut short.
#[derive(Clone, Debug)]
pub struct Lost {
    origin: Origin,
    reason: LostReason,
}

impl Lost {
    /// Why.
    pub fn reason(&self) -> &LostReason {
        &self.reason
    }
}
