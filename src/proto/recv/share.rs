//! The one rule for how much may lie in front of a task.
//!
//! A task's channels share its capacity twice: once as credit, and once as what their senders buffer beyond that. Each
//! has its guaranteed window and buffer besides, and the server's budget can leave less.
//!
//! What the consumer has lately drained from a channel moves that share both ways. A long link raises it to what is
//! drained in a few round trips. A target delay lowers it to what is drained in that time, plus those round trips.

use super::channel::RecvChannel;
use super::estimate::Drained;
use super::window::{Lending, Share, Terms};
use crate::config::{Cap, QueueConfig, ServerConfig};
use std::time::{Duration, Instant};

/// Below this round trip the default windows are ample, and a measurement shows mostly the scheduler.
const LONG_LINK: Duration = Duration::from_millis(1);
/// A window covers this many round trips: one in flight, one to let it grow, and one for credit that is held back.
const ROUND_TRIPS: u32 = 3;

// How the bytes that a target allows are divided.
const FOR_WINDOW: f64 = 0.75;
const FOR_LEAD: f64 = 0.125;
const FOR_BATCH: f64 = 0.125;
/// What a starved channel keeps of what was drained, in windows. Two are too few for one message to earn a second.
const MOST_GROWTH: u64 = 4;
/// The window while a target is lifted for a thread that has yet to receive. It is small, since that thread may only have
/// set the queue up for another.
const BEFORE_THE_START: u64 = 512;

/// What the rule needs to know of a task.
pub(super) struct Load {
    pub capacity: Cap,
    pub guaranteed_window: u64,
    max_window: Cap,
    pub target: Option<Duration>,
    /// Whether the target is out of force, since the consumer's own thread waits to send to it.
    pub is_lifted: bool,
    /// The data on its channels that no marker holds.
    pub level: u64,
    pub channels: u64,
    /// The unheld channels that have or want more than their guaranteed window.
    pub borrowers: u64,
    pub consumer_has_started: bool,
    drained: Drained,
    /// That of the last channel that added to `drained`.
    horizon: Duration,
}

/// A channel's unused credit, under a target.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Spare {
    /// No more than it keeps when idle.
    Little,
    Earned,
    /// It was earned at a higher rate, and a burst on it would miss the target.
    Stale,
}

fn time_in_flight(channel: &RecvChannel) -> Duration {
    if channel.estimate.round_trip < LONG_LINK { Duration::ZERO } else { channel.estimate.round_trip * ROUND_TRIPS }
}

impl Load {
    pub fn new(config: &ServerConfig) -> Self {
        Self {
            capacity: Cap::Chosen(0),
            guaranteed_window: config.guaranteed_window as u64,
            max_window: config.max_window,
            target: None,
            is_lifted: false,
            level: 0,
            channels: 0,
            borrowers: 0,
            consumer_has_started: false,
            drained: Drained::default(),
            horizon: Duration::ZERO,
        }
    }

    pub fn register(&mut self, config: &QueueConfig) {
        (self.capacity, self.target) = (config.capacity, config.target_delay);
    }

    fn horizon_of(&self, channel: &RecvChannel) -> Duration {
        self.target.unwrap_or_default() + time_in_flight(channel)
    }

    /// The consumer is about to take from the channel. If that ran empty for want of credit, the time until its data
    /// came says nothing of the consumer. Counting it would shrink the window to one message on a busy host.
    ///
    /// On a slow link that time grows with the window, so this goes no further than the guaranteed one.
    pub fn excuse_wait_for_data(&self, channel: &mut RecvChannel) {
        let window = &channel.window;
        if self.target.is_some()
            && (window.is_pressed() || window.unused() < channel.estimate.usual_cost)
            && let Some(arrived) = channel.items.oldest_message()
        {
            // Little enough that what was earned before a pause does not return.
            let most = (MOST_GROWTH * (channel.queued + window.unused())).min(self.guaranteed_window);
            channel.estimate.drained.keep(most, arrived, self.horizon_of(channel));
        }
    }

    /// The consumer has taken `count` messages, or none, that cost this much.
    pub fn note_taken(&mut self, channel: &mut RecvChannel, count: usize, cost: u64, now: Instant) {
        let horizon = self.horizon_of(channel);
        if !horizon.is_zero() {
            channel.estimate.drained.take(cost, horizon, now);
            self.drained.take(cost, horizon, now);
            self.horizon = horizon;
            let message = cost.checked_div(count as u64).unwrap_or(0).min(self.guaranteed_window);
            channel.estimate.note_message(message);
        }
    }

    /// `channel` is not counted in `borrowers`.
    pub fn share_of(&self, channel: &RecvChannel, consumer_is_present: bool, now: Instant) -> Share {
        let capacity = self.capacity.bytes() as u64;
        let lending = if channel.is_held() || self.level >= capacity {
            Lending::Frozen
        } else if consumer_is_present && channel.queued == 0 && channel.is_deliverable() {
            Lending::KeepingUp
        } else {
            Lending::Backlogged
        };
        let of_capacity = self.guaranteed_window + capacity / (self.borrowers + 1);
        let (usual, lead) = (of_capacity.min(self.max_window.bytes() as u64), capacity / self.channels.max(1));
        // Until the consumer starts, senders may buffer all they can, since the same thread may be going to read.
        let untimed_lead = if self.consumer_has_started { lead } else { u64::MAX };
        let horizon = self.horizon_of(channel);
        if horizon.is_zero() {
            let terms = Terms { lending, largest: usual, in_flight: 0 };
            return Share { terms, lead: untimed_lead, is_timed: false };
        }

        let drained = channel.estimate.drained.within(horizon, now);
        let in_flight = (drained * time_in_flight(channel).div_duration_f64(horizon)) as u64;
        let largest = self.capacity.stretch(of_capacity, in_flight).min(self.max_window.stretched_to(in_flight));
        let (largest, lead, is_timed) = match self.target.filter(|_| !(self.is_lifted && self.consumer_has_started)) {
            None => (largest, untimed_lead, largest > usual.max(ServerConfig::DEFAULT_MAX_WINDOW as u64)),
            Some(_) if self.is_lifted => (BEFORE_THE_START, 0, true),
            Some(_) => (
                // Room for one message of the usual size lets a lone one leave without asking.
                largest.min((drained * FOR_WINDOW) as u64).max(channel.estimate.usual_cost),
                (lead + self.guaranteed_window).min((drained * FOR_LEAD) as u64),
                true,
            ),
        };
        Share { terms: Terms { lending, largest, in_flight }, lead, is_timed }
    }

    /// What the consumer drains from all its channels in `time`, at its present rate.
    fn drained_in(&self, time: Duration, now: Instant) -> f64 {
        if self.horizon.is_zero() {
            0.0
        } else {
            self.drained.within(self.horizon, now) * time.div_duration_f64(self.horizon)
        }
    }

    /// The bytes of reserved messages that should be on their way at once, if `channel`'s is one of them.
    pub fn reservable(&self, channel: &RecvChannel, now: Instant) -> u64 {
        let in_flight = self.drained_in(time_in_flight(channel), now) as u64;
        self.capacity.stretched_to(in_flight).min(in_flight)
    }

    /// The largest batch under a target, while `waiting` channels have data.
    ///
    /// Each channel delivers one batch in its turn, and a larger window makes larger batches. Without a limit near the
    /// even share, a channel that began with a small window would never earn a larger one.
    pub fn largest_batch(&self, waiting: usize, now: Instant) -> Option<usize> {
        let part = FOR_BATCH.min(2.0 * FOR_BATCH / waiting as f64);
        Some((self.drained_in(self.target?, now) * part) as usize)
    }

    pub fn spare_of(&self, channel: &RecvChannel, now: Instant) -> Spare {
        match channel.window.unused() / 2 {
            half if self.target.is_none() || half <= channel.estimate.usual_cost => Spare::Little,
            half if half <= self.share_of(channel, false, now).terms.largest => Spare::Earned,
            _ => Spare::Stale,
        }
    }
}
