//! All of one client's channels, and what they share.
//!
//! Its methods are in several files, by who calls them: `accept` and `signalling` for those who send, `close` and
//! `cancel` for those who flush and end, and `transmit` for the connection.

use super::backlog::Position;
use super::buffers::Budget;
use super::channel::SendChannel;
use super::control::ControlLane;
use super::losses::Losses;
use super::round::{Round, Urgency};
use super::targets::Targets;
use crate::config::{ClientConfig, ServerConfig};
use crate::error::{Destination, Error, FlushError};
use crate::id::{IdMap, TaskId};
use crate::peer::{Facts, Peer};
use crate::proto::log::{self, ChannelName};
use crate::reason::LostReason;
use crate::stats::{SessionLabel, SocketBuffers, Stats, Traffic};
use crate::wake::{WaitList, Wakes};
use crate::wire::{ChannelNumber, Limits, Tenure};
use std::collections::{BTreeSet, HashSet, VecDeque};
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// The circumstances of one call.
pub(crate) struct Call<'a> {
    pub now: Instant,
    /// Whether the connection has been idle for as long as a write takes.
    pub link_is_quiet: bool,
    pub wakes: &'a mut Wakes,
}

/// Where a client is in its life.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    Open,
    /// It takes nothing new, and delivers what it has.
    Draining,
    /// It has drained.
    Closed,
    Lost(LostReason),
}

/// The state of the link, for statistics.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Health {
    pub connected: bool,
    pub has_session: bool,
    pub session: SessionLabel,
    pub resumes: u64,
    pub checksum_failures: u64,
    pub saved_bytes: u64,
    pub unknown_messages: u64,
    pub round_trip: Option<Duration>,
    pub buffers: SocketBuffers,
}

pub(crate) struct Sender {
    pub(super) phase: Phase,
    /// Every channel whose end the server does not hold yet.
    pub(super) channels: IdMap<ChannelNumber, Box<SendChannel>>,
    pub(super) next_number: ChannelNumber,
    pub(super) targets: Targets,
    /// Those who wait until there can be another channel.
    pub(super) openers: WaitList,
    /// When each channel gives up on its task's queue, soonest first.
    pub(super) awaiting_queue: VecDeque<(Instant, ChannelNumber)>,
    /// Refused channels, which the server remembers until it hears that we know.
    pub(super) dismissals: Vec<ChannelNumber>,
    pub(super) round: Round,
    /// The channels whose urgent markers may have credit.
    pub(super) urgent: BTreeSet<ChannelNumber>,
    pub(super) control: ControlLane,
    pub(super) control_went_alone: bool,
    pub(super) budget: Budget,
    /// When to look for chunks whose writers have gone idle.
    pub(super) next_trim: Option<Instant>,
    pub(super) queue_timeout: Duration,
    /// The lower of the two sides' limits, as far as it is known.
    pub(super) max_message_size: usize,
    pub(super) limits: Option<Limits>,
    /// Until the first dial has an outcome, the senders that wait to learn the server's size limit.
    pub(super) awaiting_limits: Option<WaitList>,
    pub(super) paused: HashSet<TaskId>,
    pub(super) pauses: u64,
    /// What channels that are gone carried.
    past_traffic: Traffic,
    pub(super) losses: Losses,
    pub(super) is_aborted: bool,
    /// Whether the connection has nothing more to write.
    pub(super) has_hung_up: bool,
    /// Whether a `close` has reported the outcome.
    pub(super) is_concluded: bool,
    pub(super) closers: WaitList,
    /// Without acknowledgements: how many messages count as confirmed, and may not even have left this host.
    pub in_doubt: u64,
    pub health: Health,
    pub server: Peer,
    /// Why there is no connection.
    pub last_failure: Option<Arc<io::Error>>,
}

impl Sender {
    pub fn new(config: &ClientConfig, gather: Duration) -> Self {
        Self {
            phase: Phase::Open,
            channels: IdMap::default(),
            next_number: ChannelNumber(0),
            targets: Targets::new(ServerConfig::DEFAULT_MAX_CHANNELS),
            openers: WaitList::default(),
            awaiting_queue: VecDeque::new(),
            dismissals: Vec::new(),
            round: Round::new(gather),
            urgent: BTreeSet::new(),
            control: ControlLane::default(),
            control_went_alone: false,
            budget: Budget::new(config),
            next_trim: None,
            queue_timeout: config.queue_timeout,
            max_message_size: config.link.max_message_size,
            limits: None,
            awaiting_limits: Some(WaitList::default()),
            paused: HashSet::new(),
            pauses: 0,
            past_traffic: Traffic::default(),
            losses: Losses::default(),
            is_aborted: false,
            has_hung_up: false,
            is_concluded: false,
            closers: WaitList::default(),
            in_doubt: 0,
            health: Health::default(),
            server: Facts::default().into(),
            last_failure: None,
        }
    }

    pub fn is_open(&self) -> bool {
        self.phase == Phase::Open
    }

    pub fn is_alive(&self) -> bool {
        matches!(self.phase, Phase::Open | Phase::Draining)
    }

    /// Whether [`fill`](Self::fill) has anything to look at.
    pub fn is_due(&self) -> bool {
        self.round.is_due()
    }

    /// What the calls since the last look need of the connection.
    pub fn take_urgency(&mut self) -> Option<Urgency> {
        self.round.take_urgency()
    }

    pub fn is_available(&self, task: TaskId) -> bool {
        self.phase == Phase::Open && !self.paused.contains(&task)
    }

    pub fn is_all_available(&self) -> bool {
        self.phase == Phase::Open && self.paused.is_empty()
    }

    /// Fails with what a new channel or control message is refused with.
    pub(super) fn check_open(&self) -> Result<(), Error> {
        match &self.phase {
            Phase::Open => Ok(()),
            Phase::Draining | Phase::Closed | Phase::Lost(LostReason::ClientClosed) => Err(Error::Closed),
            Phase::Lost(reason) => Err(Error::Lost(reason.clone())),
        }
    }

    pub fn destination(&self, task: Option<TaskId>) -> Destination {
        Destination { peer: self.server.clone(), task, last_failure: self.last_failure.clone() }
    }

    /// For a loss that belongs to no one channel.
    pub fn record_loss(&mut self, loss: FlushError) {
        self.losses.record(loss.at(self.destination(None)), None);
    }

    /// Gives up on a channel, which then still has to tell the server, unless it is forgotten.
    pub(super) fn fail_channel(
        &mut self,
        number: ChannelNumber,
        reason: &LostReason,
        accepted: u64,
        call: &mut Call<'_>,
    ) {
        let Some(channel) = self.channels.get_mut(&number).filter(|channel| !channel.has_failed()) else { return };
        self.targets.change(channel.target, channel.tenure(), Tenure::Finished);
        self.targets.count_left_by_sinks(channel.target, 0, channel.left_by_sinks.release(Position::MAX));
        let lost = channel.fail(reason, accepted, &mut self.budget, call.wakes);
        let (target, lease) = (channel.target, channel.is_leased.then_some(number));
        let name = ChannelName::new(self.health.session, number, channel.source, channel.target);
        log::sender_lost(name, reason, lost.unwrap_or_default(), call.wakes);
        channel.wake(call.now, call.wakes);
        self.round.add(channel);
        self.round.flush(Urgency::Soon);
        if let Some(shortfall) = lost {
            let loss = FlushError::new(Error::Lost(reason.clone()), shortfall).at(self.destination(Some(target)));
            self.losses.record(loss, lease);
        }
        self.offer_budget(call);
    }

    pub(super) fn forget(&mut self, number: ChannelNumber, call: &mut Call<'_>) {
        let Some(mut channel) = self.channels.remove(&number) else { return };
        self.targets.remove(channel.target, channel.tenure());
        self.round.remove(&mut channel);
        self.urgent.remove(&number);
        channel.buffers.wait_for(None, &mut self.budget);
        self.past_traffic += channel.backlog.traffic();
        self.openers.wake_all(call.wakes);
    }

    /// Call it whenever a loan may have been repaid.
    pub(super) fn offer_budget(&mut self, call: &mut Call<'_>) {
        while let Some(number) = self.budget.next_served() {
            self.channels.get_mut(&number).into_iter().for_each(|channel| channel.wake(call.now, call.wakes));
        }
    }

    /// How many messages and control messages it has accepted.
    #[cfg(feature = "unstable-internals")]
    pub fn accepted(&mut self, now: Instant) -> u64 {
        self.control.appended() + self.stats(now).messages
    }

    pub fn stats(&mut self, now: Instant) -> Stats {
        let health = self.health;
        let mut channels: Vec<_> =
            self.channels.values_mut().map(|it| it.stats(health.session, &self.server, now)).collect();
        channels.sort_unstable_by_key(|channel| channel.channel);
        let is_alive = self.is_alive();
        Stats {
            messages: self.past_traffic.messages + channels.iter().map(|channel| channel.messages).sum::<u64>(),
            bytes: self.past_traffic.bytes + channels.iter().map(|channel| channel.bytes).sum::<u64>(),
            queued_bytes: channels.iter().map(|channel| channel.queued_bytes).sum(),
            borrowed_bytes: self.budget.lent(),
            connections: (is_alive && health.connected).into(),
            sessions: (is_alive && health.has_session).into(),
            resumes: health.resumes,
            last_failure: self.last_failure.as_ref().map(ToString::to_string),
            pauses: self.pauses,
            saved_bytes: health.saved_bytes,
            checksum_failures: health.checksum_failures,
            unknown_messages: health.unknown_messages,
            round_trip: health.round_trip,
            socket_send_buffer: health.buffers.send,
            socket_recv_buffer: health.buffers.recv,
            channels,
            ..Stats::default()
        }
    }
}
