//! What a client does with urgent markers and progress.

use super::accept::accepting;
use super::backlog::Unsent;
use super::outcome::ChannelRef;
use super::round::Urgency;
use super::sender::{Call, Sender};
use super::sink::Sink;
use super::transmit::Receipt;
use crate::error::Error;
use crate::wake::Wait;
use crate::wire::{MAX_MARKER_LEN, PROGRESS_COST};
use std::task::Poll;

impl Sender {
    /// Queues an urgent marker, and returns what it passes here: all that is not yet whole in numbered frames.
    pub fn push_urgent(
        &mut self,
        name: &ChannelRef,
        payload: &[u8],
        wait: Wait<'_>,
        call: &mut Call<'_>,
    ) -> Poll<Result<Vec<Unsent>, Error>> {
        if payload.len() > MAX_MARKER_LEN {
            return Poll::Ready(Err(Error::too_large(payload.len(), MAX_MARKER_LEN, "Marker::MAX_SIZE")));
        }
        let channel = accepting(&mut self.channels, name)?;
        if channel.waits_for_place || !channel.backlog.signals.push_urgent(payload, &channel.credit) {
            return self.wait_for_channel(name, wait, call);
        }
        self.urgent.insert(name.number);
        self.round.flush(Urgency::Now);
        Poll::Ready(Ok(channel.backlog.view()))
    }

    pub fn push_progress(&mut self, name: &ChannelRef, time: u64, call: &mut Call<'_>) -> Result<(), Error> {
        let channel = accepting(&mut self.channels, name)?;
        if channel.backlog.push_progress(time) {
            // Messages go into an open chunk unchecked, so without room the next one has to ask for a new chunk.
            let has_credit = channel.backlog.is_covered_with(0, &channel.credit);
            match channel.buffers.admit(PROGRESS_COST, has_credit, &mut self.budget) {
                Ok(()) => channel.buffers.hold(channel.backlog.appended(), PROGRESS_COST),
                Err(_) => {
                    channel.buffers.overdraw(channel.backlog.appended(), PROGRESS_COST);
                    channel.close_chunk(&mut self.budget);
                }
            }
        }
        self.round.add_data(channel, call.link_is_quiet, call.now);
        self.offer_budget(call);
        Ok(())
    }

    /// Writes the urgent markers that have credit, ahead of every channel's data.
    pub(super) fn write_urgent(&mut self, sink: &mut impl Sink, receipts: &mut Vec<Receipt>, call: &mut Call<'_>) {
        while sink.room() > 0
            && let Some(number) = self.urgent.pop_first()
        {
            let Some(channel) = self.channels.get_mut(&number) else { continue };
            let (signals, room) = (&mut channel.backlog.signals, sink.room());
            signals.write_urgent(number, sink, &mut channel.credit);
            if sink.room() < room {
                receipts.push(Receipt::Signals(number, signals.sent()));
                channel.waiters.wake_all(call.wakes);
                // Its data has waited for them.
                self.round.add(channel);
            }
        }
    }
}
