//! What an error in `execute` leads to.

use super::config::FOREVER;
use std::time::Duration;

/// What happens when a bolt's [`execute`](crate::harness::Bolt::execute) returns an error. Set it with
/// [`on_error`](crate::harness::BoltBuilder::on_error).
///
/// A panic, or an error in any other call, stops the topology under every policy.
///
/// ```
/// use std::time::Duration;
/// use taskwire::harness::ErrorPolicy;
///
/// let reconnect = ErrorPolicy::restart(5, Duration::from_secs(1));
/// assert_ne!(reconnect, ErrorPolicy::default());
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ErrorPolicy(pub(in crate::harness) OnError);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum OnError {
    #[default]
    Stop,
    FailTuple,
    Restart {
        limit: u64,
        pause: Duration,
    },
}

impl ErrorPolicy {
    /// Stops the topology. This is the default.
    pub fn stop() -> Self {
        Self(OnError::Stop)
    }

    /// Fails the tuple, and goes on with the next. No spout replays an untracked tuple, so that one is dropped.
    /// A tracked one stops a topology that has no ackers.
    pub fn fail_tuple() -> Self {
        Self(OnError::FailTuple)
    }

    /// Fails the tuple, cleans the bolt up, waits for `pause`, and makes and prepares a new one.
    ///
    /// Each task does so at most `limit` times in its life, and its next error stops the topology. An error in the
    /// new bolt's `prepare` takes another restart. Queued tuples are kept, and those that the old bolt held time out.
    pub fn restart(limit: u64, pause: Duration) -> Self {
        Self(OnError::Restart { limit, pause: pause.min(FOREVER) })
    }
}
