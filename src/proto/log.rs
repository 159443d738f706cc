//! The channels' `tracing` events. A subscriber is the user's code, so each is emitted once the locks are released.

use crate::error::Shortfall;
use crate::id::TaskId;
use crate::log_limit::LogLimit;
use crate::reason::LostReason;
use crate::stats::{ChannelTag, SessionLabel};
use crate::wake::Wakes;
use crate::wire::ChannelNumber;
use std::net::SocketAddr;

/// A channel, as an event names it.
pub(super) struct ChannelName {
    tag: Option<ChannelTag>,
    peer: Option<SocketAddr>,
    source: TaskId,
    target: TaskId,
}

impl ChannelName {
    pub fn new(session: SessionLabel, number: ChannelNumber, source: TaskId, target: TaskId) -> Self {
        Self { tag: session.tag(number.0), peer: session.peer, source, target }
    }
}

macro_rules! channel_event {
    ($level:ident, $channel:ident, $($rest:tt)*) => {
        tracing::$level!(
            tag = $channel.tag.map(tracing::field::display),
            peer = $channel.peer.map(tracing::field::display),
            source = $channel.source.0,
            target = $channel.target.0,
            $($rest)*
        )
    };
}

pub(super) fn task_paused(task: TaskId, level: u64, wakes: &mut Wakes) {
    wakes.call(move || tracing::debug!(task = task.0, bytes = level, "task paused"));
}

pub(super) fn task_released(task: TaskId, level: u64, wakes: &mut Wakes) {
    wakes.call(move || tracing::debug!(task = task.0, bytes = level, "task released"));
}

pub(super) fn sender_lost(channel: ChannelName, reason: &LostReason, shortfall: Shortfall, wakes: &mut Wakes) {
    // For the whole process, since each redial may bring a new client.
    static LIMIT: LogLimit = LogLimit::new();
    let (reason, Shortfall { not_sent, unconfirmed }) = (reason.clone(), shortfall);
    wakes.call(move || {
        if shortfall.is_empty() {
            channel_event!(debug, channel, %reason, "outgoing channel lost");
        } else if let Some(suppressed) = LIMIT.admit() {
            channel_event!(warn, channel, %reason, not_sent, unconfirmed, suppressed, "outgoing channel lost messages");
        } else {
            channel_event!(debug, channel, %reason, not_sent, unconfirmed, "outgoing channel lost messages");
        }
    });
}

/// A peer can cause any number of these, so they are no warnings.
pub(super) fn receiver_lost(channel: ChannelName, reason: &LostReason, wakes: &mut Wakes) {
    let reason = reason.clone();
    wakes.call(move || channel_event!(debug, channel, %reason, "incoming channel lost"));
}
