//! Who writes what a client has queued, and when.
//!
//! | What a call leaves | Who writes it | When |
//! |---|---|---|
//! | Something that its caller is about to wait for | The caller | Now |
//! | A full frame | The caller | Now |
//! | A full frame in a stream of many channels, or of one that fills frames slower than they are written | The event loop | As soon as it runs |
//! | Less data than that, in a *stream* | The event loop | Within the `gather` time |
//! | Anything else, after a pause | The caller | Now |
//! | Anything else, in a burst | The event loop | As soon as it runs, with all that has come meanwhile |
//!
//! A thread that is about to sleep in this crate first writes what it has left to the event loop.
//!
//! Bursts that go on are a stream. Many short exchanges look the same, and gathering would hold up the very answers that
//! their senders wait for. Only trying tells the two apart: a real stream keeps its rate. Each time that the rate
//! collapses soon instead, the next try takes twice as much evidence.

use crate::stats::Traffic;
use crate::wire::{ChannelNumber, FRAME_TARGET};
use std::collections::VecDeque;
use std::time::{Duration, Instant};

const FRAME: u64 = FRAME_TARGET as u64;
/// A stream has this many messages in a gather time. With 16, an iterative job lost a seventh of its rate to tries.
const FEWEST_MESSAGES: f64 = 64.0;
/// A try that ends within this many gather times or frames has failed. With 2, a flood of 1 KiB messages was no faster.
const LASTING: u32 = 8;
/// The evidence then takes half a second by default. Without the doubling, an iterative job has a quarter of its rate.
const MOST_FAILURES: u32 = 11;
/// How far a stream's writers may run ahead of the socket, or a chunk each if that is more. With 2 frames, four writers
/// lost a fifth of their rate. With no limit, 1,024 channels took twice the memory.
const AHEAD: u64 = 8 * FRAME;
/// What the open chunks of a stream hold together. From 512 KiB to 4 MiB, the rate of 64 channels hardly differs.
const OPEN_CHUNKS: usize = 2 << 20;
/// With 8 KiB, 1,024 channels took a third less memory and lost a tenth of their rate. 32 KiB gained nothing.
const CROWDED_CHUNK: usize = 16 << 10;
/// Looking at more channels than this takes a share of the gather time that shows, so the timer rests between looks.
const MANY_CHANNELS: usize = 128;
/// How many times as long as a look it rests. With 4, 1,024 channels lost a tenth or more, and 48 gained nothing.
const REST_PER_LOOK: u32 = 16;
/// The longest rest for each further channel, so that a look that was preempted holds nobody up.
const REST_PER_CHANNEL: Duration = Duration::from_micros(64);
/// When to come back for a message that its writer was preempted in the middle of. A poll cannot time out sooner,
/// and a tenth of it gained nothing.
const RECHECK: Duration = Duration::from_millis(1);

/// What a call needs of the connection, from the least to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Need {
    /// A write, which may wait for more.
    Data,
    Soon,
    /// The caller is about to wait for the outcome.
    Now,
}

/// Who has to write what a call has left.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Who {
    #[default]
    Nobody,
    /// The event loop has been told already, or has its timer.
    Planned,
    EventLoop,
    Caller,
}

/// What the thread that has made a call was doing before.
#[derive(Clone, Copy, Default)]
pub(crate) struct Caller {
    /// Whether it has slept, or both it and the connection have sent nothing for a moment.
    pub has_paused: bool,
    /// Whether the last write ended less long ago than it took.
    pub is_quick: bool,
}

/// A channel's entries in its client's schedule.
pub(super) struct Listing {
    number: ChannelNumber,
    is_in_round: bool,
    is_gathering: bool,
    /// What it has queued and has credit for, while it is in the round.
    ready: u64,
}

impl Listing {
    pub fn new(number: ChannelNumber) -> Self {
        Self { number, is_in_round: false, is_gathering: false, ready: 0 }
    }

    pub fn is_in_round(&self) -> bool {
        self.is_in_round
    }

    pub fn stop_gathering(&mut self) {
        self.is_gathering = false;
    }
}

pub(super) struct Schedule {
    /// The channels that have something to write, in the order of their turns.
    round: VecDeque<ChannelNumber>,
    /// The channels whose writers append without a word, so that the timer has to look.
    gathering: Vec<ChannelNumber>,
    ready: u64,
    /// Whether the whole round is due, and not only full frames.
    is_flushing: bool,
    /// What the calls since the last decision need.
    need: Option<Need>,
    deadline: Option<Instant>,
    /// When the timer last looked, until all that it found has been written.
    looked_at: Option<Instant>,
    gather: Duration,
    pace: Pace,
}

impl Schedule {
    pub fn new(gather: Duration) -> Self {
        let (round, gathering, pace) = Default::default();
        Self {
            round,
            gathering,
            ready: 0,
            is_flushing: false,
            need: None,
            deadline: None,
            looked_at: None,
            gather,
            pace,
        }
    }

    /// Decides for the calls since the last time.
    pub fn decide(&mut self, caller: impl FnOnce() -> Caller) -> Who {
        let Some(need) = self.need.take() else { return Who::Nobody };
        let (caller, is_full) = (caller(), self.ready >= FRAME);
        if need == Need::Data && self.is_streaming() && !is_full {
            return Who::Planned;
        }
        // A sender gains a tenth to a quarter if it fills the next frame meanwhile, but a few channels fill their chunks
        // in bursts, so that a gap between writes says nothing of their senders.
        let channels = self.gathering.len();
        let is_slow = self.is_streaming() && (channels > MANY_CHANNELS || channels <= 1 && !caller.is_quick);
        if need == Need::Data && is_full && !is_slow {
            return Who::Caller;
        }
        match std::mem::replace(&mut self.is_flushing, true) {
            _ if need == Need::Now => Who::Caller,
            true => Who::Planned,
            false if caller.has_paused && !is_full => Who::Caller,
            false => Who::EventLoop,
        }
    }

    pub fn request(&mut self, need: Need) {
        self.need = self.need.max(Some(need));
    }

    /// The connection itself has made the calls since the last decision, so nobody has to be told of them.
    pub fn absorb(&mut self) {
        self.decide(Caller::default);
    }

    /// Whether the connection has anything to write now.
    pub fn is_due(&mut self) -> bool {
        self.absorb();
        self.is_flushing || self.ready >= FRAME
    }

    pub fn is_streaming(&self) -> bool {
        self.pace.least_rate.is_some()
    }

    pub fn has_anything(&self) -> bool {
        self.is_flushing || !self.round.is_empty()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// Whether the channel should wait for the connection, rather than fill memory that goes cold meanwhile.
    pub fn is_ahead(&self, listing: &Listing) -> bool {
        let most = AHEAD.max((self.gathering.len().max(self.round.len()) * CROWDED_CHUNK) as u64);
        // A lone channel is left to its window. Stopping it sooner costs it nearly a tenth of its rate.
        let channels = self.round.len() as u64;
        self.is_streaming() && channels > 1 && listing.ready.saturating_mul(channels).min(self.ready) >= most
    }

    /// The size of chunk at which the open ones of all channels stay in the processor's caches.
    pub fn chunk_size(&self) -> usize {
        (OPEN_CHUNKS / self.gathering.len().max(1)).max(CROWDED_CHUNK)
    }

    pub fn add(&mut self, listing: &mut Listing, ready: u64) {
        if !std::mem::replace(&mut listing.is_in_round, true) {
            self.round.push_back(listing.number);
        }
        self.ready = self.ready - std::mem::replace(&mut listing.ready, ready) + ready;
    }

    /// The channel has had its turn, or is gone.
    pub fn remove(&mut self, listing: &mut Listing) {
        listing.is_in_round = false;
        self.ready -= std::mem::take(&mut listing.ready);
    }

    pub fn round_len(&self) -> usize {
        self.round.len()
    }

    pub fn next_turn(&mut self) -> Option<ChannelNumber> {
        self.round.pop_front()
    }

    pub fn gather(&mut self, listing: &mut Listing) {
        if !std::mem::replace(&mut listing.is_gathering, true) {
            self.gathering.push(listing.number);
        }
    }

    /// The caller has to [look](Listing::stop_gathering) at each of them.
    pub fn take_gathering(&mut self) -> Vec<ChannelNumber> {
        std::mem::take(&mut self.gathering)
    }

    /// Says whether it is time to look at what has gathered. A pass follows in any case.
    pub fn on_timeout(&mut self, now: Instant) -> bool {
        let is_time = self.deadline.take_if(|deadline| *deadline <= now).is_some();
        if is_time {
            (self.is_flushing, self.looked_at) = (true, Some(now));
        }
        is_time
    }

    /// A pass over the round has written `data`.
    pub fn end_pass(&mut self, data: Traffic, is_full: bool, now: Instant) {
        self.is_flushing = !self.round.is_empty() && (!self.is_streaming() || self.is_flushing && is_full);
        let longest_rest = REST_PER_CHANNEL * self.gathering.len().saturating_sub(MANY_CHANNELS) as u32;
        if !self.gather.is_zero() {
            self.pace.observe(data, self.gather + longest_rest, now);
        }
        let mut rest = longest_rest;
        if let Some(began) = self.looked_at.take_if(|_| !self.is_flushing) {
            (rest, self.deadline) = (rest.min(now.saturating_duration_since(began) * REST_PER_LOOK), None);
        }
        // Half, since a channel that has just filled a chunk sits out one look.
        let wait = if self.is_streaming() { self.gather / 2 + rest } else { RECHECK };
        if self.is_streaming() || !self.gathering.is_empty() || !self.round.is_empty() && !self.is_flushing {
            self.deadline = Some(self.deadline.map_or(now + wait, |deadline| deadline.min(now + wait)));
        }
    }
}

/// Tells a stream from bursts.
#[derive(Default)]
struct Pace {
    /// While there is a stream, the bytes a second below which it has ended.
    least_rate: Option<f64>,
    /// The present period's beginning, and what has been written since.
    since: Option<Instant>,
    written: Traffic,
    writes: u64,
    /// How many periods in a row have looked like a stream, or been one.
    periods: u32,
    /// The tries in a row that were no stream.
    failures: u32,
}

impl Pace {
    fn observe(&mut self, data: Traffic, gather: Duration, now: Instant) {
        self.written += data;
        self.writes += u64::from(data.messages > 0);
        let elapsed = now.saturating_duration_since(*self.since.get_or_insert(now));
        if elapsed < if self.least_rate.is_some() { gather } else { gather / 4 } {
            return;
        }
        let (Traffic { messages, bytes }, writes) =
            (std::mem::take(&mut self.written), std::mem::take(&mut self.writes));
        let (rate, periods) = (bytes as f64 / elapsed.as_secs_f64(), self.periods);
        self.since = Some(now);
        let goes_on = match self.least_rate {
            // Markers alone would start a stream whose rate cannot fall.
            _ if bytes == 0 => false,
            Some(least) => rate >= least,
            None => {
                let per_gather = messages as f64 * gather.div_duration_f64(elapsed);
                writes >= 2 && messages >= 2 * writes && per_gather >= FEWEST_MESSAGES || bytes >= 2 * FRAME
            }
        };
        self.periods = if goes_on { periods + 1 + (bytes / FRAME) as u32 } else { 0 };
        match self.least_rate {
            None if self.periods >= 1 << self.failures => {
                // Full frames go without the timer, so a stream that fills them holds nobody up.
                (self.least_rate, self.periods) = (Some((rate / 2.0).min(FRAME as f64 / gather.as_secs_f64())), 0);
            }
            Some(_) if !goes_on => {
                self.least_rate = None;
                self.failures = if periods < LASTING { (self.failures + 1).min(MOST_FAILURES) } else { 0 };
            }
            _ => self.periods = self.periods.min(1 << 30),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_of_markers_leaves_no_stream_and_no_timer() {
        let (mut schedule, start) = (Schedule::new(Duration::from_millis(1)), Instant::now());
        for micros in [0, 300] {
            schedule.end_pass(Traffic { messages: 32, bytes: 0 }, false, start + Duration::from_micros(micros));
        }
        let later = start + Duration::from_secs(1);
        schedule.on_timeout(later);
        schedule.end_pass(Traffic::default(), false, later);
        assert_eq!((schedule.is_streaming(), schedule.deadline()), (false, None));
    }
}
