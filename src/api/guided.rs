//! What the mesh and the streams do to their servers and clients beyond the public calls.

use super::reading::lift_own_targets;
use super::{AsyncClient, Channel, Server};
use crate::error::{Error, FlushError};
use crate::peer::Peer;
use crate::proto::send::ChannelRef;
use crate::reason::LostReason;
use crate::wake::until;
use std::task::Poll;

impl AsyncClient {
    /// Ends the session as `abort` does, but what that loses is still reported.
    pub(crate) fn fail(&self, reason: &LostReason) {
        self.0.outbox().fail(reason);
    }

    /// What `take_loss` would return.
    pub(crate) fn loss(&self) -> Option<FlushError> {
        self.0.outbox().look(|sender| sender.total_loss())
    }

    /// This thread is about to wait for it to deliver everything.
    pub(crate) fn lift_own_targets(&self) {
        lift_own_targets(self.0.outbox(), |_| true);
    }

    /// Like `wait_closed_async`, and also fails if the channel's queue is dropped before its message or marker at
    /// `position`, which counts from 1.
    pub(crate) async fn wait_closed_before(&self, channel: &ChannelKey, position: u64) -> Result<(), Error> {
        let closed = until(|wait| {
            self.0.outbox().look(|sender| match channel.0.was_dropped_before(position) {
                true => Poll::Ready(Err(LostReason::QueueDropped)),
                false => sender.poll_closed(wait),
            })
        });
        closed.await.map_err(Error::Lost)
    }

    /// Has the connection look at its guide.
    pub(crate) fn wake(&self) {
        self.0.outbox().run_soon();
    }
}

/// Names a channel to its client, without borrowing it.
pub(crate) struct ChannelKey(ChannelRef);

impl Channel {
    pub(crate) fn key(&self) -> ChannelKey {
        ChannelKey(self.writer.name.clone())
    }
}

impl Server {
    pub(crate) fn incarnation(&self) -> u64 {
        self.serving.inbox.incarnation()
    }

    /// Replaces the `worker` name of its settings.
    pub(crate) fn set_worker(&self, name: &str) {
        self.serving.inbox.set_worker(name);
    }

    /// Has its close tell the clients that this worker leaves in good order, unless they lack some of its messages.
    pub(crate) fn announce_leaving(&self, undelivered: Vec<String>) {
        self.serving.inbox.announce_leaving(undelivered);
    }

    /// Like `evict_session`, with the reason that both ends are given.
    pub(crate) fn end_session(&self, peer: &Peer, reason: &LostReason) {
        self.serving.inbox.evict(|other| other == peer, reason);
    }
}
