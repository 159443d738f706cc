//! Giving up on purpose, and waiting for an end.

use super::outcome::ChannelRef;
use super::sender::{Call, Phase, Sender};
use crate::error::{Error, FlushError};
use crate::reason::LostReason;
use crate::wake::Wait;
use crate::wire::Ending;
use std::task::Poll;

impl Sender {
    /// The channel's `Channel` is gone. It fails as a message would.
    pub fn end_lease(&mut self, name: &ChannelRef, ending: Ending, call: &mut Call<'_>) -> Result<(), Error> {
        if ending == Ending::Lost(LostReason::Aborted) {
            name.set_aborted();
            self.fail_channel(name.number, &LostReason::Aborted, 0, call);
            self.losses.forgive(name.number);
            return Ok(());
        }
        self.losses.settle(name.number);
        let ended = self.end(name, ending, call);
        self.channels.get_mut(&name.number).into_iter().for_each(|channel| channel.is_leased = false);
        ended
    }

    /// Ends the session, and from now on reports no loss.
    pub fn abort(&mut self, call: &mut Call<'_>) {
        self.fail(&LostReason::Aborted, call);
        self.is_aborted = true;
    }

    pub fn is_aborted(&self) -> bool {
        self.is_aborted
    }

    /// Hands over what has been lost, which is then no longer reported.
    pub fn take_loss(&mut self) -> Option<FlushError> {
        // After an abort they stay, for the calls that were waiting then.
        self.total_loss().inspect(|_| self.losses = Default::default())
    }

    /// Ready once the client has closed or lost its session.
    pub fn poll_closed(&mut self, wait: Wait<'_>) -> Poll<Result<(), LostReason>> {
        match &self.phase {
            Phase::Open | Phase::Draining => self.closers.add(wait),
            Phase::Closed => Poll::Ready(Ok(())),
            Phase::Lost(reason) => Poll::Ready(Err(reason.clone())),
        }
    }

    /// Ready once the server holds the channel's clean end, or never will.
    pub fn poll_channel_closed(&mut self, name: &ChannelRef, wait: Wait<'_>) -> Poll<Result<(), LostReason>> {
        match (name.lost_reason(), self.channels.get_mut(&name.number)) {
            (Some(reason), _) => Poll::Ready(Err(reason.clone())),
            (None, Some(channel)) => channel.waiters.add(wait),
            (None, None) => Poll::Ready(Ok(())),
        }
    }
}
