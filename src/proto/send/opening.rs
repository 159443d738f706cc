//! Telling the server of new channels, within its limit for one session.

use super::channel::State;
use super::sender::{Call, Sender};
use super::sink::Sink;
use crate::reason::LostReason;
use crate::wire::{Limits, Record};
use std::collections::HashSet;
use std::time::Duration;

/// How long a new channel waits for a place that another task keeps.
pub(super) const PATIENCE: Duration = Duration::from_secs(1);

impl Sender {
    /// Whether the next channel can be opened or failed now. It waits while finished channels take up the session's
    /// places.
    pub(super) fn can_open(&self) -> bool {
        !self.unopened.is_empty() && !self.has_to_wait()
    }

    fn has_to_wait(&self) -> bool {
        self.limits.is_some_and(|limits| self.census.opened >= limits.max_channels) && self.census.opened_and_ending > 0
    }

    pub(super) fn open_channels(&mut self, sink: &mut impl Sink, limits: &Limits, call: &mut Call<'_>) {
        while sink.room() > 0
            && self.can_open()
            && let Some(number) = self.unopened.pop_front()
        {
            if self.census.opened >= limits.max_channels {
                self.fail_channel(number, &LostReason::ChannelLimit, 0, call);
                self.forget(number);
            }
            let Some(channel) = self.channels.get_mut(&number) else { continue };
            sink.record(&Record::Open { channel: number, source: channel.source, target: channel.target });
            self.census.track(channel, |channel| channel.state = State::AwaitingQueue);
            self.jammed_at = None;
            self.round.add(channel);
            if self.awaiting_queue.len() > 2 * self.census.opened {
                let is_waiting = |number| self.channels.get(number).is_some_and(|it| it.state == State::AwaitingQueue);
                let waiting = self.awaiting_queue.iter().filter(|(_, number)| is_waiting(number));
                self.awaiting_queue = waiting.copied().collect();
            }
            self.awaiting_queue.push_back((call.now + self.queue_timeout, number));
        }
        if !self.unopened.is_empty() {
            self.jammed_at.get_or_insert(call.now + PATIENCE);
        }
    }

    /// No place has come free for a while. A channel may go on waiting for its own task's consumer, but not for
    /// another's, nor for a marker whose release may depend on this very channel.
    pub(super) fn refuse_jammed(&mut self, call: &mut Call<'_>) {
        let finished = || self.channels.values().filter(|it| it.state != State::Unopened && it.ending.is_some());
        if !self.has_to_wait() || finished().any(|channel| channel.state == State::Ended) {
            // An acknowledgement will free a place, whatever the consumers do.
            self.jammed_at = (!self.unopened.is_empty()).then(|| call.now + PATIENCE);
            return;
        }
        let slow_tasks: HashSet<_> = finished().filter(|it| !it.has_markers).map(|it| it.target).collect();
        for number in std::mem::take(&mut self.unopened) {
            match self.channels.get(&number) {
                Some(channel) if channel.ending.is_none() && !slow_tasks.contains(&channel.target) => {
                    self.fail_channel(number, &LostReason::ChannelLimit, 0, call);
                    self.forget(number);
                }
                _ => self.unopened.push_back(number),
            }
        }
    }
}
