//! What senders ask of a client: a channel, and room for each message.
//!
//! A call that is pending has queued nothing.

use super::buffers::{Budget, Shortage};
use super::channel::{SendChannel, State};
use super::chunk::{Appended, Appender, Chunk};
use super::close::Mark;
use super::message::Message;
use super::outcome::ChannelRef;
use super::round::Urgency;
use super::sender::{Call, Sender};
use crate::config::LinkConfig;
use crate::error::Error;
use crate::id::{IdMap, TaskId};
use crate::message::TaskMessage;
use crate::pool::BufferPool;
use crate::reason::LostReason;
use crate::wake::Wait;
use crate::wire::{CONTROL_WINDOW, ChannelNumber, Ending, MAX_MARKER_LEN, Tenure, marker_cost, messages};
use bytes::Bytes;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

/// An idle channel may keep a chunk of this size.
pub(super) const SMALLEST_CHUNK: usize = 1024;
/// Whatever fits in a chunk is within every server's limit, so an append need not check.
const LARGEST_CHUNK: usize = LinkConfig::SMALLEST_MESSAGE_LIMIT;
/// A larger chunk is taken from a writer that has been idle for one to two of these.
pub(super) const TRIM_INTERVAL: Duration = Duration::from_millis(500);

/// An open chunk has no loan of its own, so it has to fit the guaranteed buffer.
fn largest_chunk(guaranteed_buffer: usize) -> usize {
    1 << guaranteed_buffer.min(LARGEST_CHUNK).ilog2()
}

/// A longer message gets a buffer of its own, so that little of a chunk is wasted.
pub(crate) fn longest_in_chunk(guaranteed_buffer: usize) -> usize {
    largest_chunk(guaranteed_buffer) / 4 - messages::MAX_PREFIX_LEN
}

/// A full chunk and its CRC.
pub(crate) struct Summed(Arc<Chunk>, u32);

impl Summed {
    pub fn of(appender: &Appender) -> Option<Self> {
        let chunk = appender.chunk()?;
        let crc = crc32fast::hash(chunk.bytes());
        Some(Self(chunk, crc))
    }
}

/// The message for which a chunk is opened.
#[derive(Clone, Copy)]
pub(crate) enum First<'a> {
    Payload(&'a [u8]),
    /// The writer has yet to write a message of this length.
    Room(usize),
}

/// Why a sender has to wait.
#[derive(Clone, Copy)]
struct Refusal {
    shortage: Shortage,
    /// The length of its message, if credit for that would make room.
    wants_credit_for: Option<usize>,
}

impl Refusal {
    /// The channel has to move on first, and credit for the message would not help.
    const CHANNEL: Self = Self { shortage: Shortage::Channel, wants_credit_for: None };
}

/// The channel, if it still takes messages.
pub(super) fn accepting<'a>(
    channels: &'a mut IdMap<ChannelNumber, Box<SendChannel>>,
    name: &ChannelRef,
) -> Result<&'a mut SendChannel, Error> {
    match channels.get_mut(&name.number) {
        Some(channel) if channel.ending.is_none() => Ok(channel),
        _ => Err(name.refusal()),
    }
}

impl Sender {
    /// A channel that is past the server's limit is lost from the start, and the server never hears of it.
    pub fn open(
        &mut self,
        (source, target): (TaskId, TaskId),
        is_leased: bool,
        wait: Wait<'_>,
        call: &mut Call<'_>,
    ) -> Poll<Result<ChannelRef, Error>> {
        self.check_open()?;
        let is_refused = self.limits.is_some() && self.targets.is_at_limit(target);
        if !is_refused && self.targets.is_full(target) {
            return self.openers.add(wait);
        }
        let mut channel = SendChannel::new(self.next_number, source, target);
        (channel.is_leased, channel.waits_for_place) = (is_leased, self.targets.is_crowded(target));
        let name = channel.name.clone();
        self.next_number.0 += 1;
        if is_refused {
            channel.fail(&LostReason::ChannelLimit, 0, &mut self.budget, call.wakes);
        } else {
            self.targets.add(target, name.number, channel.tenure());
            self.channels.insert(name.number, channel.into());
            self.round.flush(Urgency::Soon);
        }
        Poll::Ready(Ok(name))
    }

    pub fn is_accepting(&mut self, name: &ChannelRef) -> bool {
        accepting(&mut self.channels, name).is_ok()
    }

    /// Notes that a `Channel` has the writer, and says whether the channel still takes messages.
    pub fn lease(&mut self, name: &ChannelRef) -> bool {
        let Ok(channel) = accepting(&mut self.channels, name) else { return false };
        self.targets.change(channel.target, channel.tenure(), Tenure::Leased);
        channel.is_leased = true;
        self.round.add(channel);
        self.round.flush(Urgency::Soon);
        true
    }

    /// Whether writers should bring a [`Summed`] to [`start_chunk`](Self::start_chunk).
    pub fn is_behind(&self) -> bool {
        self.round.is_behind()
    }

    /// The writer has appended a message that was watched for, or a stride's worth. Returns its next stride.
    pub fn announce(&mut self, name: &ChannelRef, call: &mut Call<'_>) -> usize {
        // Whoever ended the channel meanwhile has sealed the chunk, and so has seen the message.
        if let Ok(channel) = accepting(&mut self.channels, name) {
            channel.backlog.open_chunk().inspect(|chunk| chunk.unwatch());
            channel.backlog.collect();
            self.round.add_data(channel, call.link_is_quiet, call.now);
        }
        self.round.stride()
    }

    /// Closes the channel's chunk, and opens another that begins with `first`.
    pub fn start_chunk(
        &mut self,
        name: &ChannelRef,
        first: First<'_>,
        previous: Option<&Summed>,
        pool: &BufferPool,
        wait: Wait<'_>,
        call: &mut Call<'_>,
    ) -> Poll<Result<Appender, Error>> {
        let largest = largest_chunk(self.budget.guaranteed() as usize);
        let len = match first {
            First::Payload(payload) => payload.len(),
            First::Room(len) => len,
        };
        let channel = accepting(&mut self.channels, name)?;
        let filled = channel.backlog.open_chunk().map_or(0, Chunk::capacity);
        channel.close_chunk(&mut self.budget);
        previous.inspect(|Summed(chunk, crc)| channel.backlog.note_crc(chunk, *crc));
        let admitted = check_place_and_lead(channel, len, &self.budget).and_then(|room| {
            let room = usize::try_from(room).unwrap_or(usize::MAX);
            // Chunks grow with what is in flight. They also grow with use, since each new one takes the client's lock.
            let in_flight = channel.buffers.closed_bytes() as usize;
            let least = (4 * messages::encoded_len(len)).max(SMALLEST_CHUNK);
            let wanted = in_flight.max((2 * filled).min(largest / 4)).min(room).max(least).next_power_of_two();
            let mut admit = |size: usize| {
                let has_credit = channel.backlog.is_covered_with(size as u64, &channel.credit);
                channel.buffers.admit(size as u64, has_credit, &mut self.budget).map(|()| (size, room))
            };
            // If even a small one finds no room, the guaranteed buffer is full of the channel's own data. That will
            // make room when it is acknowledged, so there is no need to ask for credit.
            let admitted = admit(wanted.min(largest)).or_else(|_| admit(wanted.min(largest / 4)));
            admitted.map_err(|shortage| Refusal { shortage, wants_credit_for: None })
        });
        let (size, room) = match admitted {
            Ok(admitted) => admitted,
            Err(refusal) => return self.refuse(name, refusal, wait, call),
        };
        let (chunk, mut appender) = Chunk::new(pool.take(size));
        appender.end_at(room.max(messages::encoded_len(len)));
        channel.buffers.open_chunk(size as u64);
        channel.backlog.open(chunk);
        stop_waiting(channel, call);
        if let First::Payload(payload) = first {
            let appended = appender.append(payload);
            debug_assert_eq!(appended, Appended::Quietly);
            channel.backlog.collect();
            self.round.add_data(channel, call.link_is_quiet, call.now);
        } else {
            // The channel may be out of the round, so its writer has to announce the message.
            _ = channel.backlog.watch();
        }
        appender.extend(self.round.stride());
        if size > SMALLEST_CHUNK {
            self.next_trim.get_or_insert(call.now + TRIM_INTERVAL);
        }
        self.offer_budget(call);
        Poll::Ready(Ok(appender))
    }

    /// Makes room for a message of `len` bytes in a buffer of its own, of `size`. The writer then makes its copy, if
    /// it needs one, without the lock, and calls [`push_message`](Self::push_message).
    pub fn admit_message(
        &mut self,
        name: &ChannelRef,
        len: usize,
        size: usize,
        wait: Wait<'_>,
        call: &mut Call<'_>,
    ) -> Poll<Result<(), Error>> {
        let channel = accepting(&mut self.channels, name)?;
        if len > self.max_message_size {
            return Poll::Ready(Err(Error::too_large(len, self.max_message_size, "max_message_size")));
        }
        // A caller that can wait learns the server's limit first, so that it gets an oversized message back.
        if let Some(waiters) = &mut self.awaiting_limits
            && len > LinkConfig::SMALLEST_MESSAGE_LIMIT
            && !matches!(wait, Wait::Never)
        {
            channel.blocked.run_if(true, call.now);
            _ = waiters.add::<()>(wait);
            return channel.waiters.add(wait);
        }
        channel.backlog.collect();
        let has_credit = channel.backlog.is_covered_with(messages::encoded_len(len) as u64, &channel.credit)
            || channel.backlog.is_empty() && channel.credit.is_reserved(len);
        let admitted = check_place_and_lead(channel, len, &self.budget).and_then(|_| {
            channel.buffers.admit(size as u64, has_credit, &mut self.budget).map_err(|shortage| {
                let credit_would_help = !has_credit && shortage != Shortage::Channel;
                Refusal { shortage, wants_credit_for: credit_would_help.then_some(len) }
            })
        });
        if let Err(refusal) = admitted {
            return self.refuse(name, refusal, wait, call);
        }
        channel.buffers.hold(channel.backlog.appended() + 1, size as u64);
        // Until the message is in, a recall must not take the credit that admitted it.
        channel.is_copying = true;
        Poll::Ready(Ok(()))
    }

    /// Whether [`admit_message`](Self::admit_message) could hold a caller up only to learn the server's limit.
    pub fn is_awaiting_limits(&self) -> bool {
        self.awaiting_limits.is_some()
    }

    pub fn push_message(&mut self, name: &ChannelRef, message: &Message, call: &mut Call<'_>) -> Result<(), Error> {
        let channel = accepting(&mut self.channels, name)?;
        channel.is_copying = false;
        channel.backlog.push_message(message.clone());
        stop_waiting(channel, call);
        self.round.add_data(channel, call.link_is_quiet, call.now);
        Ok(())
    }

    /// The message that was admitted last will not come.
    pub fn cancel_message(&mut self, name: &ChannelRef, call: &mut Call<'_>) {
        let Ok(channel) = accepting(&mut self.channels, name) else { return };
        channel.is_copying = false;
        channel.buffers.cancel(channel.backlog.appended() + 1);
        channel.buffers.release(channel.confirmed, &mut self.budget);
        stop_waiting(channel, call);
        self.offer_budget(call);
    }

    /// Queues a message that has found no room and cannot wait for any.
    pub fn overdraw(&mut self, name: &ChannelRef, payload: &Bytes, call: &mut Call<'_>) -> Result<(), Error> {
        let channel = accepting(&mut self.channels, name)?;
        channel.close_chunk(&mut self.budget);
        channel.buffers.overdraw(channel.backlog.appended() + 1, payload.len().max(1) as u64);
        self.push_message(name, &payload.clone().into(), call)
    }

    pub fn push_marker(
        &mut self,
        name: &ChannelRef,
        payload: &[u8],
        wait: Wait<'_>,
        call: &mut Call<'_>,
    ) -> Poll<Result<(), Error>> {
        if payload.len() > MAX_MARKER_LEN {
            return Poll::Ready(Err(Error::too_large(payload.len(), MAX_MARKER_LEN, "Marker::MAX_SIZE")));
        }
        let channel = accepting(&mut self.channels, name)?;
        let (position, cost) = (channel.appended() + 1, marker_cost(payload));
        if channel.waits_for_place || !channel.buffers.admit_marker(position, cost) {
            return self.refuse(name, Refusal::CHANNEL, wait, call);
        }
        channel.backlog.push_marker(Bytes::copy_from_slice(payload));
        stop_waiting(channel, call);
        self.round.add(channel);
        self.round.flush(Urgency::Soon);
        Poll::Ready(Ok(()))
    }

    pub fn push_control(&mut self, message: &TaskMessage, wait: Wait<'_>) -> Poll<Result<(), Error>> {
        let (size, limit) = (message.payload().len(), TaskMessage::MAX_CONTROL_SIZE);
        if size > limit {
            return Poll::Ready(Err(Error::too_large(size, limit, "TaskMessage::MAX_CONTROL_SIZE")));
        }
        self.check_open()?;
        if !self.control.has_room_for(message) {
            self.mark_control();
            return self.control.waiters.add(wait);
        }
        self.control.push(message);
        self.round.flush(Urgency::Soon);
        Poll::Ready(Ok(()))
    }

    /// Has the caller wait for any change to the channel, unless that lacks a place which only a user could free. It then
    /// ends as lost, behind what it has accepted.
    pub(super) fn wait_for_channel<T>(
        &mut self,
        name: &ChannelRef,
        wait: Wait<'_>,
        call: &mut Call<'_>,
    ) -> Poll<Result<T, Error>> {
        let channel = accepting(&mut self.channels, name)?;
        if channel.state != State::Unopened || !self.targets.is_refused(channel.target) {
            return channel.waiters.add(wait);
        }
        self.end(name, Ending::Lost(LostReason::ChannelLimit), call)?;
        Poll::Ready(Err(name.refusal()))
    }

    fn refuse<T>(
        &mut self,
        name: &ChannelRef,
        refusal: Refusal,
        wait: Wait<'_>,
        call: &mut Call<'_>,
    ) -> Poll<Result<T, Error>> {
        let Some(channel) = self.channels.get_mut(&name.number) else { return Poll::Pending };
        channel.blocked.run_if(true, call.now);
        let fits_at = if let Shortage::Budget { fits_at } = refusal.shortage { fits_at } else { None };
        channel.buffers.wait_for(fits_at.map(|fits_at| (fits_at, name.number)), &mut self.budget);
        let wanted = (refusal.wants_credit_for, channel.backlog.appended());
        // A caller that spins on `try_send` disturbs the connection only once.
        if wanted != (channel.refused_len, channel.awaited) {
            (channel.refused_len, channel.awaited) = wanted;
            self.round.add(channel);
            self.round.flush(Urgency::Now);
        }
        let pending = self.wait_for_channel(name, wait, call);
        self.offer_budget(call);
        pending
    }

    /// Undoes what a pending send of `len` bytes, or of a marker, has left behind.
    pub fn withdraw(&mut self, name: &ChannelRef, len: usize, call: &mut Call<'_>) {
        let Some(channel) = self.channels.get_mut(&name.number) else { return };
        channel.withdraw(len);
        self.round.add(channel);
        self.round.flush(Urgency::Soon);
        // Others who share the writer may have been counting on this request.
        channel.wake(call.now, call.wakes);
    }

    /// Like [`overdraw`](Self::overdraw), for a sink, which then waits for the mark.
    pub fn overdraw_item(&mut self, name: &ChannelRef, payload: &Bytes, call: &mut Call<'_>) -> Result<Mark, Error> {
        if !self.targets.lets_sinks_overdraw(accepting(&mut self.channels, name)?.target, self.budget.total()) {
            return Err(Error::Full);
        }
        self.overdraw(name, payload, call).map(|()| self.mark(name))
    }

    /// The same for a control message.
    pub fn overdraw_control(&mut self, message: &TaskMessage) -> Result<Mark, Error> {
        self.check_open()?;
        if self.control.left_by_sinks.total() >= CONTROL_WINDOW {
            return Err(Error::Full);
        }
        self.control.push(message);
        Ok(self.mark_control())
    }

    /// Like [`poll_confirmed`](Self::poll_confirmed), for a sink that takes nothing more until then.
    pub fn poll_excess(&mut self, mark: &Mark, wait: Wait<'_>, call: &Call<'_>) -> Poll<Result<(), Error>> {
        let outcome = self.poll_confirmed(mark, wait);
        if let Some(channel) = mark.channel.as_ref().and_then(|name| self.channels.get_mut(&name.number)) {
            channel.blocked.run_if(outcome.is_pending(), call.now);
        }
        outcome
    }

    /// A sink is gone, and nobody waits any more for its item of `len` bytes.
    pub fn abandon_excess(&mut self, mark: &Mark, len: usize) {
        if self.poll_confirmed(mark, Wait::Never).is_ready() {
            return;
        }
        // An empty item takes memory too, and so may a channel that exists only for its sake.
        let size = (len + SMALLEST_CHUNK) as u64;
        let Some(name) = &mark.channel else { return self.control.left_by_sinks.hold(mark.position, size) };
        if let Some(channel) = self.channels.get_mut(&name.number) {
            channel.left_by_sinks.hold(mark.position, size);
            self.targets.count_left_by_sinks(channel.target, size, 0);
        }
    }

    /// Queues the channel's end. It fails as a message would.
    pub fn end(&mut self, name: &ChannelRef, ending: Ending, call: &mut Call<'_>) -> Result<(), Error> {
        let channel = accepting(&mut self.channels, name)?;
        channel.close_chunk(&mut self.budget);
        self.targets.change(channel.target, channel.tenure(), Tenure::Finished);
        channel.end(ending);
        channel.awaited = channel.appended();
        channel.wake(call.now, call.wakes);
        self.round.add(channel);
        self.round.flush(Urgency::Soon);
        self.offer_budget(call);
        Ok(())
    }
}

/// Returns how much the channel should take at most, though one message may pass that.
fn check_place_and_lead(channel: &SendChannel, len: usize, budget: &Budget) -> Result<u64, Refusal> {
    if channel.waits_for_place {
        return Err(Refusal::CHANNEL);
    }
    channel.room(budget).ok_or(Refusal { shortage: Shortage::Channel, wants_credit_for: Some(len) })
}

fn stop_waiting(channel: &mut SendChannel, call: &Call<'_>) {
    channel.refused_len = None;
    channel.blocked.run_if(false, call.now);
}
