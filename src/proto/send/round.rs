//! Which of a client's channels the connection has to visit, and how soon.

use super::channel::SendChannel;
use super::pacer::Pacer;
use crate::stats::Traffic;
use crate::wire::{ChannelNumber, FRAME_TARGET};
use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// With many channels in a stream, each writer reports at least this much at a time.
const SHORTEST_STRIDE: usize = 1024;
/// With this many channels a frame holds little of each, and the cost per channel outweighs that per byte. Writing is
/// then left to the event loop's timer: while the loop is busy the runs grow, whereas a sender that writes stops them.
const CROWD: usize = FRAME_TARGET / 2048;
/// How long a channel of a crowd stays listed without data, for each channel. It has to outlast a sender's trip round
/// them all, even while every message still takes the lock.
const LINGER_EACH: Duration = Duration::from_micros(20);
/// A crowd gathers this much longer for each channel, or looking at them would keep the lock from their writers.
const PAUSE_EACH: Duration = Duration::from_micros(1);
const REPORTS_PER_GATHER: usize = 4;
/// When to come back for a message that its writer was preempted in the middle of.
const RECHECK: Duration = Duration::from_millis(1);

/// What a call needs of the connection, from the least to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Urgency {
    /// It has left data that a write is already planned for.
    Planned,
    /// A write soon, which others may share.
    Soon,
    /// A stream has gathered for as long as it may, without filling a frame.
    Overdue,
    /// A stream has filled a frame.
    Full,
    /// A write now, since the caller is about to wait for the outcome.
    Now,
}

/// What the connection has to write.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Due {
    Nothing,
    FullFrames,
    Everything,
}

pub(super) struct Round {
    channels: VecDeque<ChannelNumber>,
    /// What the listed channels have queued and have credit for, as far as their writers have reported.
    ready_bytes: u64,
    due: Due,
    /// When everything is due, although nobody has asked.
    deadline: Option<Instant>,
    is_for_timer: bool,
    last_was_full: bool,
    pacer: Pacer,
    urgency: Option<Urgency>,
}

impl Round {
    pub fn new(gather: Duration) -> Self {
        Self {
            channels: VecDeque::new(),
            ready_bytes: 0,
            due: Due::Nothing,
            deadline: None,
            is_for_timer: false,
            last_was_full: false,
            pacer: Pacer::new(gather),
            urgency: None,
        }
    }

    pub fn len(&self) -> usize {
        self.channels.len()
    }

    pub fn is_due(&self) -> bool {
        self.due != Due::Nothing
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// What the calls since the last look need of the connection.
    pub fn take_urgency(&mut self) -> Option<Urgency> {
        self.urgency.take()
    }

    /// Whether another thread is a frame behind with writing. Writers then checksum their own chunks, which takes that
    /// off the busier thread, and costs less, since the bytes are still in the writer's cache. In a crowd they are
    /// not, and a chunk seldom leaves whole.
    pub fn is_behind(&self) -> bool {
        self.ready_bytes >= 2 * FRAME_TARGET as u64 && self.len() < CROWD
    }

    /// How much a writer may append before it reports again, so that together they notice a full frame, and the end
    /// of the gather time.
    pub fn stride(&self) -> usize {
        let Some(per_gather) = self.pacer.stream_rate().filter(|_| self.len() < CROWD) else { return usize::MAX };
        (FRAME_TARGET.min(per_gather as usize / REPORTS_PER_GATHER) / self.len().max(1)).max(SHORTEST_STRIDE)
    }

    pub fn add(&mut self, channel: &mut SendChannel) {
        if !std::mem::replace(&mut channel.is_listed, true) {
            self.channels.push_back(channel.name.number);
        }
        self.recount(channel, channel.backlog.unsent_bytes().min(channel.credit.available()));
    }

    pub fn next(&mut self) -> Option<ChannelNumber> {
        self.channels.pop_front()
    }

    /// The channel has been taken by [`next`](Self::next), or is gone.
    pub fn remove(&mut self, channel: &mut SendChannel) {
        channel.is_listed = false;
        self.recount(channel, 0);
    }

    fn recount(&mut self, channel: &mut SendChannel, ready_bytes: u64) {
        self.ready_bytes = self.ready_bytes - std::mem::replace(&mut channel.ready_bytes, ready_bytes) + ready_bytes;
    }

    /// Has the connection write all that it can.
    pub fn flush(&mut self, urgency: Urgency) {
        self.request(Due::Everything, urgency);
    }

    fn request(&mut self, due: Due, urgency: Urgency) {
        // Whoever made the first request has already told the connection.
        let urgency = if self.is_due() && urgency == Urgency::Soon { Urgency::Planned } else { urgency };
        (self.due, self.urgency) = (self.due.max(due), self.urgency.max(Some(urgency)));
    }

    /// `channel` has new data. `link_is_quiet` says whether the connection has been idle for as long as a write takes.
    pub fn add_data(&mut self, channel: &mut SendChannel, link_is_quiet: bool, now: Instant) {
        if link_is_quiet && self.channels.is_empty() {
            self.pacer.on_lone_message();
        }
        if self.len() >= CROWD {
            self.pacer.on_crowd();
        }
        let may_gather = self.pacer.is_streaming();
        let lacks_credit = channel.backlog.unsent_bytes() > channel.credit.available();
        if channel.is_out_of_credit && !channel.is_listed {
            // The server has been asked, and its answer will list the channel.
            return;
        }
        self.add(channel);
        if !may_gather {
            self.flush(Urgency::Soon);
        } else if self.len() >= CROWD && !lacks_credit {
            self.request(Due::Nothing, Urgency::Planned);
        } else if self.ready_bytes >= FRAME_TARGET as u64 && !lacks_credit {
            self.request(Due::FullFrames, Urgency::Full);
        } else if lacks_credit {
            // The server has to hear of a lack of credit now, or a window could grow only once in each gather time.
            self.flush(if self.len() < CROWD { Urgency::Now } else { Urgency::Soon });
        } else if self.deadline.is_some_and(|deadline| now >= deadline) {
            self.flush(Urgency::Overdue);
        } else {
            self.request(Due::Nothing, Urgency::Planned);
        }
    }

    pub fn on_timeout(&mut self, now: Instant) {
        if self.deadline.take_if(|deadline| *deadline <= now).is_some() {
            (self.is_for_timer, self.due) = (!self.is_due(), Due::Everything);
        }
    }

    /// For how long after its last data a channel may stay listed. Only a stream that fills frames, or a crowd, is
    /// likely to go on.
    pub fn linger(&self) -> Option<Duration> {
        let fills_frames = self.last_was_full || self.ready_bytes >= FRAME_TARGET as u64;
        match self.pacer.is_streaming() {
            true if self.len() >= CROWD => Some(LINGER_EACH * self.len() as u32),
            is_streaming => (is_streaming && fills_frames).then_some(Duration::ZERO),
        }
    }

    /// A pass over the channels is done. `has_more` says that some could have sent more.
    pub fn end_pass(&mut self, data: Traffic, is_full: bool, has_more: bool, now: Instant) {
        self.last_was_full = is_full;
        let timer = self.pacer.on_write(data, std::mem::take(&mut self.is_for_timer), now);
        self.due = match self.due {
            _ if !has_more => Due::Nothing,
            // What a stream has added since the pass began can wait for the next frame.
            _ if timer.is_some() && !is_full => Due::Nothing,
            Due::FullFrames if timer.is_some() && self.ready_bytes < FRAME_TARGET as u64 => Due::Nothing,
            due => due,
        };
        let pause = if self.len() < CROWD { Duration::ZERO } else { PAUSE_EACH * self.len() as u32 };
        self.deadline = timer.map(|timer| timer + pause).or((!self.channels.is_empty()).then(|| now + RECHECK));
    }
}
