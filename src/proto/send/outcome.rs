//! How a channel has ended, for handles that outlive it.

use super::backlog::Position;
use super::signals::Serial;
use crate::error::{Error, Shortfall};
use crate::reason::LostReason;
use crate::wire::ChannelNumber;
use std::sync::{Arc, OnceLock};

/// What a channel's failure cost.
#[derive(Debug)]
pub(crate) struct Loss {
    pub reason: LostReason,
    pub confirmed: Position,
    /// The position of the last thing that the channel had accepted.
    pub last: Position,
    pub confirmed_signals: Serial,
    pub shortfall: Shortfall,
}

/// Names a channel, and can tell what it lost even after the client has forgotten it.
#[derive(Clone, Debug)]
pub(crate) struct ChannelRef {
    pub(super) number: ChannelNumber,
    outcome: Arc<Outcome>,
}

#[derive(Debug, Default)]
struct Outcome {
    loss: OnceLock<Loss>,
    /// A channel that its user cuts short has a reason, and may yet deliver all that it accepted.
    reason: OnceLock<LostReason>,
    aborted: OnceLock<()>,
}

impl ChannelRef {
    pub(super) fn new(number: ChannelNumber) -> Self {
        Self { number, outcome: Arc::default() }
    }

    /// Only the first counts.
    pub(super) fn set_loss(&self, loss: Loss) {
        self.outcome.loss.get_or_init(|| loss);
    }

    /// Only the first counts.
    pub(super) fn set_lost_reason(&self, reason: &LostReason) {
        self.outcome.reason.get_or_init(|| reason.clone());
    }

    pub fn loss(&self) -> Option<&Loss> {
        self.outcome.loss.get()
    }

    /// Why it will have no clean end.
    pub fn lost_reason(&self) -> Option<&LostReason> {
        self.outcome.reason.get()
    }

    /// Whether its user has given it up, so that the client's flush does not answer for it.
    pub(super) fn is_aborted(&self) -> bool {
        self.outcome.aborted.get().is_some()
    }

    pub(super) fn set_aborted(&self) {
        self.outcome.aborted.get_or_init(|| ());
    }

    /// What a new message is refused with once the channel has ended or failed.
    pub(super) fn refusal(&self) -> Error {
        match self.loss().map(|loss| &loss.reason).or(self.lost_reason()) {
            None | Some(LostReason::ClientClosed) => Error::Closed,
            Some(reason) => Error::Lost(reason.clone()),
        }
    }
}
