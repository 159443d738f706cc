//! What an aligner yields.

use super::{Barrier, Cause, Checkpoint};
use crate::{Batch, Delivery, End, Lost, TaskId};

/// The next thing that a task has to act on. Deal with each one before receiving the next.
///
/// A checkpoint yields `Started`, `Snapshot` and `Complete`, in that order, unless `Abandoned` cuts it short. It ends
/// before the next one starts.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// Messages of an input. Process all of them, whether or not a checkpoint also stores them.
    Batch(Batch),
    /// Every input has reached at least this event time. Inputs that have ended or are idle do not count.
    /// Once only idle ones are left, it is the greatest time that any input has reached.
    Progress(u64),
    /// A checkpoint's first barrier has arrived, and its [`deadline`](super::Aligner::deadline) is set.
    Started(Barrier),
    /// Copy the task's state now, and send the barrier on every output.
    #[non_exhaustive]
    Snapshot {
        /// The checkpoint's barrier.
        barrier: Barrier,
        /// Whether every input has brought the barrier as an ordinary marker, or has ended. If not, the checkpoint is
        /// unaligned, and the task should pass the barrier on as an urgent marker.
        aligned: bool,
    },
    /// Every input has brought its barrier or has ended. Store this beside the snapshot.
    Complete(Checkpoint),
    /// The checkpoint will not complete. Discard its snapshot, if it has one. No message is lost by this.
    #[non_exhaustive]
    Abandoned {
        /// The checkpoint's barrier.
        barrier: Barrier,
        /// Why.
        cause: Cause,
    },
    /// An input's channel has finished, and nothing waits for that input any more. If another channel is to follow,
    /// call [`add_input`](super::Aligner::add_input) before the next receive.
    End(End),
    /// A channel was cut short, whether or not it is an input's.
    ///
    /// A lost input keeps its last progress, and every checkpoint that needs its barrier is abandoned. That lasts until
    /// the engine accepts the loss with [`add_input`](super::Aligner::add_input) or
    /// [`remove_input`](super::Aligner::remove_input).
    Lost(Lost),
    /// The server of this task's queue has closed, and the queue is drained. Its inputs that had not ended are lost.
    Closed(TaskId),
    /// Every input has ended or been removed, and no checkpoint is under way.
    Finished,
    /// A delivery from an input that the aligner does not handle, such as a marker that is not a barrier. No checkpoint
    /// stores it.
    Other(Delivery),
    /// A delivery from a source that was not declared as an input. It has no part in checkpoints or progress.
    Undeclared(Delivery),
}
