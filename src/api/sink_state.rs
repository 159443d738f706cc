//! What a handle keeps as a `Sink`: its one item that has found no room.

use crate::error::{Error, SendError};
use crate::id::TaskId;
use crate::proto::send::Mark;
use crate::shared::Outbox;
use crate::wake::{PollWaiter, Wait};
use std::sync::Arc;
use std::task;
use std::task::{Poll, ready};

/// What one handle's sink waits for. It never holds an item.
#[derive(Default)]
pub(super) struct SinkState {
    excess: Option<Excess>,
    pub closing: Option<Vec<Mark>>,
    pub waiter: PollWaiter,
}

/// An item that was queued although there was no room.
///
/// A sink has to take an item before it knows its size or its channel. Queued at once, the item keeps its place, and
/// is delivered or counted as lost like any other, whatever becomes of the sink. The sink takes no other until this one
/// is confirmed, which bounds the excess.
struct Excess {
    outbox: Arc<Outbox>,
    mark: Mark,
    len: usize,
    task: TaskId,
}

impl Drop for Excess {
    fn drop(&mut self) {
        self.outbox.look(|sender| sender.abandon_excess(&self.mark, self.len));
    }
}

/// A clone of a handle is a sink of its own.
impl Clone for SinkState {
    fn clone(&self) -> Self {
        Self::default()
    }
}

impl SinkState {
    pub fn poll_ready<T>(&mut self, context: &task::Context<'_>) -> Poll<Result<(), SendError<T>>> {
        let Some(Excess { outbox, mark, task, .. }) = &self.excess else { return Poll::Ready(Ok(())) };
        let attempt = |wait: Wait<'_>| outbox.with(|sender, call| sender.poll_excess(mark, wait, call));
        let confirmed = ready!(self.waiter.poll_latest(context.waker(), attempt));
        let confirmed = confirmed.map_err(|error| outbox.explain(SendError::unconfirmed(error), Some(*task)));
        self.excess = None;
        Poll::Ready(confirmed)
    }

    pub fn start_send<T>(
        &mut self,
        outbox: &Arc<Outbox>,
        (item, len, task): (T, usize, TaskId),
        queue: impl FnOnce(&T) -> Result<Option<Mark>, Error>,
    ) -> Result<(), SendError<T>> {
        let queued = if self.excess.is_some() { Err(Error::Full) } else { queue(&item) };
        let mark = queued.map_err(|error| outbox.explain(SendError::not_sent(error, item), Some(task)))?;
        self.excess = mark.map(|mark| Excess { outbox: outbox.clone(), mark, len, task });
        self.closing = None;
        Ok(())
    }
}
