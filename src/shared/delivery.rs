//! What a consumer takes from its queue.

use crate::alignment::Alignment;
use crate::id::{ChannelId, TaskId};
use crate::message::TaskMessage;
use crate::peer::Peer;
use crate::proto::data;
use crate::proto::data::{Data, Passed};
use crate::proto::recv::{Item, Key, Origin, Taken};
use crate::reason::LostReason;
use crate::wire::Ending;
use bytes::{Buf, Bytes};
use std::iter::FusedIterator;
use std::sync::Arc;
use std::{fmt, slice};

/// One item from a task's queue.
///
/// Each channel yields its batches, markers and progress in the order in which they were sent, and then exactly one
/// `End` or `Lost`. Only an urgent marker arrives out of that order.
///
/// The enum is non-exhaustive, so a `match` needs a `_` arm. Always give `Lost` an arm of its own, or missing messages
/// will go unnoticed.
///
/// ```
/// use taskwire::Delivery;
/// # let server = taskwire::Context::new()?.bind("127.0.0.1:0")?;
/// # let queue = server.register_queue(taskwire::TaskId(7))?;
/// # let mut channel = server.local_client().channel(taskwire::TaskId(1), taskwire::TaskId(7))?;
///
/// channel.send(b"record")?;
/// channel.send_progress(1000)?;
/// channel.send_marker(b"barrier 7")?;
/// channel.finish()?;
///
/// let mut seen = Vec::new();
/// loop {
///     match queue.recv()? {
///         Delivery::Batch(batch) => seen.push(format!("{} message", batch.len())),
///         Delivery::Progress(progress) => seen.push(format!("time {}", progress.time())),
///         Delivery::Marker(marker) => seen.push(String::from_utf8(marker.payload().to_vec())?),
///         Delivery::End(_) => break,
///         Delivery::Lost(lost) => return Err(lost.reason().clone().into()),
///         _ => {}
///     }
/// }
/// assert_eq!(seen, ["1 message", "time 1000", "barrier 7"]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
#[non_exhaustive]
pub enum Delivery {
    /// One or more messages.
    Batch(Batch),
    /// A marker. Its channel delivers nothing more until the marker is dropped.
    Marker(Marker),
    /// The channel finished, and all that it carried has been delivered.
    End(End),
    /// The channel did not finish and never will. What came before is intact, and the rest is missing.
    Lost(Lost),
    /// A marker that has overtaken the data that was sent before it.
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

/// One or more consecutive messages of one channel, in one buffer.
///
/// Batches form by themselves, so a consumer cannot rely on where one ends and the next begins.
///
/// ```
/// use taskwire::{Delivery, TaskMessage};
/// # let server = taskwire::Context::new()?.bind("127.0.0.1:0")?;
/// # let queue = server.register_queue(taskwire::TaskId(7))?;
/// # let mut channel = server.local_client().channel(taskwire::TaskId(1), taskwire::TaskId(7))?;
///
/// channel.send(b"record")?;
///
/// let batch = match queue.recv()? {
///     Delivery::Batch(batch) => batch,
///     other => return Err(format!("expected a batch, got {other:?}").into()),
/// };
/// // Borrow the payloads to process them now.
/// for payload in &batch {
///     assert_eq!(payload, b"record");
/// }
/// // Or take owned messages to keep them. Neither way copies a payload.
/// let kept: Vec<TaskMessage> = batch.into_iter().collect();
/// assert_eq!(kept[0].payload(), b"record");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Memory
///
/// Taking a batch from the queue lets its sender send more, so the consumer itself has to limit how many batches it
/// keeps.
///
/// A batch, or any message from it, keeps at most twice the batch's size allocated. There are three exceptions. All
/// batches of a context together may keep another 16 MiB. A large `Bytes` from a local client arrives as it is, with
/// the whole allocation that it is a slice of. An [aligned](crate::QueueConfig::align) queue adds its padding.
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

    /// Iterates over the payloads, borrowed from the batch. This is the fastest way to read them.
    #[inline]
    pub fn iter(&self) -> Payloads<'_> {
        Payloads::of(&self.data)
    }

    /// Iterates over owned messages, which share the batch's buffer.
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
    fn of(data: &'a Data) -> Self {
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

/// A small message that keeps its place among a channel's data, such as a checkpoint barrier.
/// [`send_marker`](crate::Channel::send_marker) sends one.
///
/// A marker *holds* its channel: until the marker is dropped, that channel delivers nothing more, and its sender soon
/// has to wait. The task's other channels go on. To align a checkpoint, keep each channel's marker until all have
/// arrived, or let an [`Aligner`](crate::checkpoint::Aligner) do that. Otherwise drop it at once.
///
/// ```
/// use taskwire::{Delivery, RecvError};
/// # let server = taskwire::Context::new()?.bind("127.0.0.1:0")?;
/// # let queue = server.register_queue(taskwire::TaskId(7))?;
/// # let mut channel = server.local_client().channel(taskwire::TaskId(1), taskwire::TaskId(7))?;
///
/// channel.send_marker(b"barrier 7")?;
/// channel.send(b"after the barrier")?;
///
/// let marker = match queue.recv()? {
///     Delivery::Marker(marker) => marker,
///     other => return Err(format!("expected a marker, got {other:?}").into()),
/// };
/// assert!(matches!(queue.try_recv(), Err(RecvError::Empty)));
/// drop(marker);
/// assert!(matches!(queue.recv()?, Delivery::Batch(_)));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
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

/// A marker that has overtaken everything that its channel had queued. [`send_urgent`](crate::Channel::send_urgent)
/// sends one.
///
/// It arrives even while a [`Marker`] holds the channel, and it does not hold the channel itself. Nothing that was sent
/// after it has been delivered yet. Each message that was sent before it is in exactly one of three places:
///
/// - The consumer has already taken it.
/// - It waits in the queue, and [`overtaken`](Self::overtaken) shows it.
/// - It had not left the client, and `send_urgent` has returned it to the sender.
///
/// ```
/// use std::time::Duration;
/// use taskwire::Delivery;
/// # let server = taskwire::Context::new()?.bind("127.0.0.1:0")?;
/// # let queue = server.register_queue(taskwire::TaskId(7))?;
/// # let mut channel = server.local_client().channel(taskwire::TaskId(1), taskwire::TaskId(7))?;
///
/// channel.send(b"record")?;
/// channel.flush(Duration::from_secs(30))?; // The record is now in the queue.
/// channel.send_urgent(b"barrier 7")?;
/// channel.flush(Duration::from_secs(30))?;
///
/// let urgent = match queue.recv()? {
///     Delivery::Urgent(urgent) => urgent,
///     other => return Err(format!("expected an urgent marker, got {other:?}").into()),
/// };
/// assert_eq!(urgent.payload(), b"barrier 7");
/// assert!(urgent.overtaken().iter().eq([b"record"]));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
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

    /// The messages and markers that it has overtaken in this queue. They are still delivered afterwards.
    pub fn overtaken(&self) -> &Overtaken {
        &self.overtaken
    }
}

/// How far a channel has come in event time, which many engines call a watermark.
///
/// It arrives after everything that was sent before its [`send_progress`](crate::Channel::send_progress), and does not
/// hold its channel. A later progress can replace one that is still queued, so a consumer may not see every value.
///
/// ```
/// use taskwire::Delivery;
/// # let server = taskwire::Context::new()?.bind("127.0.0.1:0")?;
/// # let queue = server.register_queue(taskwire::TaskId(7))?;
/// # let mut channel = server.local_client().channel(taskwire::TaskId(1), taskwire::TaskId(7))?;
///
/// channel.send_progress(1000)?;
/// channel.send_progress(2000)?;
/// channel.finish()?;
///
/// let mut event_time = 0;
/// loop {
///     match queue.recv()? {
///         Delivery::Progress(progress) => event_time = progress.time(),
///         Delivery::End(_) => break,
///         Delivery::Lost(lost) => return Err(lost.reason().clone().into()),
///         _ => {}
///     }
/// }
/// assert_eq!(event_time, 2000);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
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

/// The clean end of a channel. Every message that was sent on it has been delivered.
#[derive(Clone, Debug)]
pub struct End {
    origin: Origin,
}

/// The end of a channel that did not finish, for example because its sender died.
///
/// The messages before it are intact and in order, but later ones may be missing. An engine usually fails the task or
/// goes back to its last checkpoint.
///
/// ```
/// use taskwire::{Delivery, LostReason, TaskId};
/// # let server = taskwire::Context::new()?.bind("127.0.0.1:0")?;
/// # let queue = server.register_queue(taskwire::TaskId(7))?;
/// # let mut channel = server.local_client().channel(taskwire::TaskId(1), taskwire::TaskId(7))?;
///
/// channel.send(b"record")?;
/// drop(channel); // As when the sending task panics before `finish`.
///
/// assert!(matches!(queue.recv()?, Delivery::Batch(_)));
/// match queue.recv()? {
///     Delivery::Lost(lost) => assert_eq!((lost.source(), lost.reason()), (TaskId(1), &LostReason::Abandoned)),
///     other => return Err(format!("expected a loss, got {other:?}").into()),
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Lost {
    origin: Origin,
    reason: LostReason,
}

impl Lost {
    /// Why the channel did not finish.
    pub fn reason(&self) -> &LostReason {
        &self.reason
    }
}

/// The messages and markers that an [`Urgent`](crate::Urgent) marker has overtaken on one side of a channel, in their
/// order.
///
/// They are still delivered afterwards. An engine stores them with its snapshot, and replays them when it restores that
/// snapshot. [`send_urgent`](crate::Channel::send_urgent) has an example.
///
/// This is a view that shares the messages' buffers and keeps them allocated. Keeping it does not slow the sender, so
/// the engine itself has to limit how many it keeps.
#[derive(Clone, Default)]
pub struct Overtaken {
    parts: Vec<Passed>,
}

fn messages_in(part: &Passed) -> usize {
    if let Passed::Data(data) = part { data.count() } else { 0 }
}

impl Overtaken {
    pub(super) fn new(parts: Vec<Passed>) -> Self {
        Self { parts }
    }

    /// How many messages it has. Markers are not counted.
    pub fn len(&self) -> usize {
        self.parts.iter().map(messages_in).sum()
    }

    /// Whether it has no message.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The payloads of the messages.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[u8]> + Clone {
        Iter { current: None, rest: self.parts.iter(), left: self.len() }
    }

    /// Iterates over the overtaken markers. Each item has the number of messages in front of the marker, and the
    /// marker's payload.
    pub fn markers(&self) -> impl Iterator<Item = (usize, &[u8])> {
        let mut in_front = 0;
        self.parts.iter().filter_map(move |part| {
            in_front += messages_in(part);
            if let Passed::Marker(payload) = part { Some((in_front, &payload[..])) } else { None }
        })
    }

    /// Keeps only the first `len` messages, and the markers in front of the next one.
    pub fn truncate(&mut self, len: usize) {
        let mut left = len;
        for (index, part) in self.parts.iter_mut().enumerate() {
            match part {
                Passed::Data(_) if left == 0 => return self.parts.truncate(index),
                Passed::Data(data) if left < data.count() => {
                    *data = data.first(left);
                    return self.parts.truncate(index + 1);
                }
                _ => left -= messages_in(part),
            }
        }
    }
}

impl fmt::Debug for Overtaken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Overtaken").field("messages", &self.len()).field("markers", &self.markers().count()).finish()
    }
}

#[derive(Clone)]
struct Iter<'a> {
    current: Option<Payloads<'a>>,
    rest: slice::Iter<'a, Passed>,
    left: usize,
}

impl<'a> Iterator for Iter<'a> {
    type Item = &'a [u8];

    fn next(&mut self) -> Option<&'a [u8]> {
        loop {
            if let Some(payload) = self.current.as_mut().and_then(Iterator::next) {
                self.left -= 1;
                return Some(payload);
            }
            if let Passed::Data(data) = self.rest.next()? {
                self.current = Some(Payloads::of(data));
            }
        }
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.left, Some(self.left))
    }
}

impl ExactSizeIterator for Iter<'_> {}
