//! The owned message.

use crate::id::TaskId;
use crate::peer::Peer;
use bytes::Bytes;

/// A payload, together with the task that sends it and the task that it is for. Cloning it does not copy the payload.
///
/// [`Outbound`](crate::Outbound) and [`Routes`](crate::Routes) send these. A [`Channel`](crate::Channel) knows its two
/// tasks, and takes the payload alone.
///
/// ```
/// use taskwire::{TaskId, TaskMessage};
///
/// let data = TaskMessage::new(TaskId(1), TaskId(7), vec![1, 2, 3]);
/// assert_eq!((data.source(), data.target()), (TaskId(1), TaskId(7)));
/// assert_eq!(data.payload(), [1, 2, 3]);
///
/// let control = TaskMessage::control(TaskId(0), TaskId(7), "pause");
/// assert!(control.is_control() && !data.is_control());
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TaskMessage {
    source: TaskId,
    target: TaskId,
    lane: Lane,
    payload: Bytes,
}

#[derive(Clone, Debug)]
enum Lane {
    Data,
    /// It has a peer once it is received.
    Control(Option<Peer>),
}

/// A message that was received equals the one that was sent.
impl PartialEq for Lane {
    fn eq(&self, other: &Self) -> bool {
        std::mem::discriminant(self) == std::mem::discriminant(other)
    }
}

impl Eq for Lane {}

impl TaskMessage {
    /// The largest payload of a control message, in bytes.
    pub const MAX_CONTROL_SIZE: usize = 64 * 1024;

    /// A data message. It reaches `target`'s queue in order with the other data from `source`.
    pub fn new(source: TaskId, target: TaskId, payload: impl Into<Bytes>) -> Self {
        Self { source, target, lane: Lane::Data, payload: payload.into() }
    }

    /// A control message, for signals that must not wait behind data.
    ///
    /// It overtakes queued data, even when the target's channel is full. It arrives in the server's
    /// [`ControlQueue`](crate::ControlQueue), whether or not `target` has a queue. One client's control messages arrive
    /// in order.
    pub fn control(source: TaskId, target: TaskId, payload: impl Into<Bytes>) -> Self {
        Self { source, target, lane: Lane::Control(None), payload: payload.into() }
    }

    pub(crate) fn control_from(peer: &Peer, source: TaskId, target: TaskId, payload: Bytes) -> Self {
        Self { source, target, lane: Lane::Control(Some(peer.clone())), payload }
    }

    /// The client that sent it, if it was taken from a [`ControlQueue`](crate::ControlQueue). For a data message, use
    /// [`Batch::peer`](crate::Batch::peer).
    pub fn peer(&self) -> Option<&Peer> {
        if let Lane::Control(peer) = &self.lane { peer.as_ref() } else { None }
    }

    /// The task that sent it.
    pub fn source(&self) -> TaskId {
        self.source
    }

    /// The task that it is for.
    pub fn target(&self) -> TaskId {
        self.target
    }

    /// Whether it is a [control](Self::control) message.
    pub fn is_control(&self) -> bool {
        matches!(self.lane, Lane::Control(_))
    }

    /// The payload.
    pub fn payload(&self) -> &[u8] {
        &self.payload
    }

    /// Takes the payload without copying it.
    pub fn into_payload(self) -> Bytes {
        self.payload
    }

    pub(crate) fn shared_payload(&self) -> &Bytes {
        &self.payload
    }
}
