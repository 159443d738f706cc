//! What one channel or control lane has sent, and how much of that has been delivered.

use super::barriers::SentBarrier;
use super::settings::LONGEST_MESSAGE;
use super::signals::{SentProgress, SentUrgent};
use std::collections::BTreeMap;
use std::fmt;
use std::sync::LazyLock;
use taskwire::checkpoint::Barrier;
use taskwire::internals::wire::messages::encoded_len;
use taskwire::{Bytes, ChannelId, LostReason, Peer, TaskId};

/// Payloads are slices of this, at offsets that differ from message to message.
static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut noise = vec![0; LONGEST_MESSAGE + OFFSETS];
    fastrand::Rng::with_seed(0).fill(&mut noise);
    noise
});
const OFFSETS: usize = 65_521;

pub fn noise(source: TaskId, position: usize, len: usize) -> &'static [u8] {
    &NOISE[(source.0 as usize * 7919 + position * 13) % OFFSETS..][..len]
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Item {
    Message(usize),
    Marker(usize),
    /// A marker that an aligner takes without yielding it.
    Barrier(Barrier),
}

impl Item {
    pub fn len(self) -> usize {
        match self {
            Self::Message(len) | Self::Marker(len) => len,
            Self::Barrier(barrier) => barrier.encode().len(),
        }
    }
}

/// `Ok` for a clean end.
pub type Ending = Result<(), LostReason>;

/// How far a flow has come in each of the three things that it numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Count {
    pub items: usize,
    pub urgent: usize,
    pub progress: usize,
}

impl Count {
    pub fn max(self, other: Self) -> Self {
        Self {
            items: self.items.max(other.items),
            urgent: self.urgent.max(other.urgent),
            progress: self.progress.max(other.progress),
        }
    }
}

/// A channel or a control lane. Each has a source task of its own, which names it.
pub struct Flow {
    pub source: TaskId,
    /// Its place among the ledger's clients.
    pub client: usize,
    /// The session that it has been delivered from.
    pub peer: Option<Peer>,
    /// `None` for a control lane.
    pub target: Option<TaskId>,
    pub sent: Vec<Item>,
    pub urgent: Vec<SentUrgent>,
    pub progress: Vec<SentProgress>,
    /// If it has had a `Channel`: how many items it had sent through the client before.
    pub leased_from: Option<usize>,
    /// Whether it has used `send` on the client at a server with few places, so that it may go on in another channel.
    pub is_retirable: bool,
    /// The last server that was seen to have it before its task had a queue.
    pub was_early_at: Option<usize>,
    /// Whether an aligner is told of it. That keeps its progress and its barriers to itself.
    pub is_input: bool,
    pub barriers: BTreeMap<Barrier, SentBarrier>,
    /// Whether the server's `admit` refuses it.
    pub is_barred: bool,
    /// Whether its `Channel` has aborted it. Its client then no longer answers for it.
    pub is_aborted: bool,
    /// How many of its bytes the server had when it ended the session.
    pub fenced_at: Option<u64>,
    /// How the sender ended it.
    pub intent: Option<Ending>,
    /// What the server is said to hold.
    pub confirmed: Count,
    pub delivered: Count,
    /// Those of `channel`.
    pub delivered_bytes: u64,
    pub channel: Option<ChannelId>,
    pub is_held: bool,
    pub outcome: Option<Ending>,
    /// Whether a queue that was dropped, or never registered, had a part of it.
    pub is_discarded: bool,
    /// Whether its target dropped a queue while it was there.
    pub has_met_a_drop: bool,
}

impl fmt::Debug for Flow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { source, intent, confirmed, delivered, outcome, .. } = self;
        write!(f, "flow {source}: sent {:?}, confirmed {confirmed:?}, delivered {delivered:?}; ", self.accepted())?;
        write!(f, "ended as {intent:?}, seen to end as {outcome:?}")
    }
}

impl Flow {
    pub fn new(source: TaskId, client: usize, target: Option<TaskId>) -> Self {
        Self {
            source,
            client,
            peer: None,
            target,
            sent: Vec::new(),
            urgent: Vec::new(),
            progress: Vec::new(),
            leased_from: None,
            is_retirable: false,
            was_early_at: None,
            is_input: false,
            barriers: BTreeMap::new(),
            is_barred: false,
            is_aborted: false,
            fenced_at: None,
            intent: None,
            confirmed: Count::default(),
            delivered: Count::default(),
            delivered_bytes: 0,
            channel: None,
            is_held: false,
            outcome: None,
            is_discarded: false,
            has_met_a_drop: false,
        }
    }

    pub fn payload(&self, position: usize, item: Item) -> Bytes {
        match item {
            Item::Barrier(barrier) => barrier.encode().into(),
            _ => Bytes::from_static(noise(self.source, position, item.len())),
        }
    }

    pub fn accept(&mut self, item: Item) {
        if let Item::Barrier(barrier) = item {
            self.accept_barrier_marker(barrier);
        }
        self.sent.push(item);
    }

    pub fn accepted(&self) -> Count {
        Count { items: self.sent.len(), urgent: self.urgent.len(), progress: self.progress.len() }
    }

    /// A flush or close forgives a dropped queue for signals and an end, even if the channel had no place yet.
    pub fn is_due(&self) -> bool {
        !(self.is_discarded || self.has_met_a_drop && self.sent.is_empty())
    }

    /// Whether one of its channels has lost something, so that a later one may go on after a gap.
    pub fn may_have_a_gap(&self) -> bool {
        self.is_retirable && (self.is_discarded || self.has_met_a_drop || matches!(self.outcome, Some(Err(_))))
    }

    pub fn confirm(&mut self, count: Count) {
        self.confirmed = self.confirmed.max(count);
        assert!(!self.is_barred || count.items == 0, "what is not admitted was confirmed: {self:?}");
    }

    pub fn deliver(&mut self, item: Item, payload: &[u8]) {
        let next = self.sent[self.delivered.items..].iter().position(|sent| *sent == item);
        self.skip_barriers(self.delivered.items + next.unwrap_or(0));
        let (source, position) = (self.source, self.delivered.items);
        assert_eq!(Some(&item), self.sent.get(position), "flow {source} is out of order at {position}");
        assert!(payload == self.payload(position, item), "flow {source} has the wrong payload at {position}");
        assert!(!self.is_barred, "flow {source} is not admitted");
        self.check_no_signal_is_due();
        self.delivered.items += 1;
        if let Item::Message(len) = item {
            self.delivered_bytes += encoded_len(len) as u64;
        }
    }
}
