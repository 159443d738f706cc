//! What has become of the messages that a client accepted: how far they are confirmed, and what was lost.

use crate::error::{Destination, Error, FlushError, Shortfall};
use crate::id::TaskId;
use crate::peer::Peer;
use crate::reason::LostReason;
use crate::stats::{SessionLabel, SocketBuffers};
use crate::wire::ChannelNumber;
use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

/// A count of what a channel or the control lane has carried: messages, markers, and last of all the end.
pub(crate) type Position = u64;

/// How far a channel has come. Urgent markers and progress have no position, so these *signals* are counted apart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Point {
    pub position: Position,
    pub signals: u64,
}

impl Point {
    pub fn covers(self, other: Self) -> bool {
        self.position >= other.position && self.signals >= other.signals
    }
}

/// What a frame's acknowledgement confirms.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Receipt {
    Channel(ChannelNumber, Point),
    Control(Position),
}

/// What a channel's failure cost.
#[derive(Debug)]
pub(super) struct Loss {
    pub reason: LostReason,
    /// The server's own count, if it has refused the channel.
    pub accepted: Position,
    pub confirmed: Point,
    /// The last thing that the channel had accepted.
    pub last: Point,
    pub shortfall: Shortfall,
}

/// Names a channel, and can tell what it lost even after the client has forgotten it.
#[derive(Clone, Debug)]
pub(crate) struct ChannelRef {
    number: ChannelNumber,
    outcome: Arc<Outcome>,
}

/// Only the first of each counts.
#[derive(Debug, Default)]
struct Outcome {
    loss: OnceLock<Loss>,
    /// A channel that is cut short has a reason, and may yet deliver all that it accepted.
    reason: OnceLock<LostReason>,
    aborted: OnceLock<()>,
}

impl ChannelRef {
    pub(super) fn new(number: ChannelNumber) -> Self {
        Self { number, outcome: Arc::default() }
    }

    pub(super) fn number(&self) -> ChannelNumber {
        self.number
    }

    pub(super) fn set_loss(&self, loss: Loss) {
        self.outcome.loss.get_or_init(|| loss);
    }

    pub(super) fn set_lost_reason(&self, reason: &LostReason) {
        self.outcome.reason.get_or_init(|| reason.clone());
    }

    pub(super) fn loss(&self) -> Option<&Loss> {
        self.outcome.loss.get()
    }

    /// Why it will have no clean end.
    pub fn lost_reason(&self) -> Option<&LostReason> {
        self.outcome.reason.get()
    }

    /// Why some of what it has accepted will not arrive.
    pub fn known_loss(&self) -> Option<Error> {
        self.loss().filter(|loss| !loss.confirmed.covers(loss.last)).map(|loss| Error::Lost(loss.reason.clone()))
    }

    /// Whether its queue was dropped with fewer than `position` of its messages and markers accepted.
    pub fn was_dropped_before(&self, position: Position) -> bool {
        self.loss().is_some_and(|loss| loss.reason == LostReason::QueueDropped && loss.accepted < position)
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

/// What the connection reports of its link, for statistics and errors.
#[derive(Debug, Default)]
pub(crate) struct Health {
    pub connected: bool,
    pub has_session: bool,
    pub session: SessionLabel,
    pub resumes: u64,
    /// Rises while anything gets through, even in the middle of a large message.
    pub acknowledgements: u64,
    pub checksum_failures: u64,
    pub saved_bytes: u64,
    pub unknown_messages: u64,
    pub round_trip: Option<Duration>,
    pub buffers: SocketBuffers,
    /// Why there is no connection.
    pub last_failure: Option<Arc<io::Error>>,
    /// Without acknowledgements: how many messages count as confirmed, and may not even have left this host.
    pub in_doubt: u64,
}

impl Health {
    pub(super) fn destination(&self, server: &Peer, task: Option<TaskId>) -> Destination {
        Destination { peer: server.clone(), task, last_failure: self.last_failure.clone() }
    }
}

/// What a client has accepted and will never see confirmed. Each loss is kept after its place among all of them, so
/// that the total can have the first cause.
#[derive(Default)]
pub(super) struct Losses {
    settled: Option<(u64, FlushError)>,
    /// Those of channels whose `Channel` still lives, and can take its loss back by aborting.
    leased: BTreeMap<ChannelNumber, (u64, FlushError)>,
    count: u64,
}

fn join(one: Option<(u64, FlushError)>, other: (u64, FlushError)) -> Option<(u64, FlushError)> {
    let Some(one) = one else { return Some(other) };
    let (mut first, later) = if one.0 < other.0 { (one, other) } else { (other, one) };
    first.1.absorb(&later.1);
    Some(first)
}

impl Losses {
    pub fn record(&mut self, loss: FlushError, lease: Option<ChannelNumber>) {
        self.count += 1;
        match lease {
            Some(channel) => _ = self.leased.insert(channel, (self.count, loss)),
            None => self.settled = join(self.settled.take(), (self.count, loss)),
        }
    }

    /// The channel's lease is over. Its loss stands, unless its user has aborted it.
    pub fn end_lease(&mut self, channel: &ChannelRef) {
        if let Some(loss) = self.leased.remove(&channel.number).filter(|_| !channel.is_aborted()) {
            self.settled = join(self.settled.take(), loss);
        }
    }

    /// The first cause, and the sum of the counts.
    pub fn total(&self) -> Option<FlushError> {
        self.leased.values().cloned().fold(self.settled.clone(), join).map(|(_, total)| total)
    }
}
