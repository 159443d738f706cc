//! A channel's one writer.

use super::{Followup, Outbox, Overtaken};
use crate::chunk::{Appended, Appender};
use crate::error::{Error, SendError, Unsupported};
use crate::id::TaskId;
use crate::pool::BufferPool;
use crate::proto::send::{ChannelRef, First, LONGEST_UNFRAGMENTED, Message, SendChannel, Visit};
use crate::wake::Wait;
use crate::wire::{MIN_FRAGMENTED_LEN, Piece, SMALLEST_SHARED_PIECE, messages};
use bytes::Bytes;
use std::sync::Arc;
use std::task::{Poll, ready};

/// The bytes that are copied between two steps of a checksum.
const SUM_STEP: usize = 1024;
/// Copying a message of this length costs less than keeping its chunk alive while a closure writes it.
const LONGEST_ON_STACK: usize = 256;

#[derive(Clone, Copy)]
pub(crate) enum Payload<'a> {
    Borrowed(&'a [u8]),
    /// Kept rather than copied, if it is large.
    Shared(&'a Bytes),
    /// Likewise.
    Parts(&'a [Bytes]),
}

impl Payload<'_> {
    pub fn len(self) -> usize {
        match self {
            Self::Borrowed(bytes) => bytes.len(),
            Self::Shared(bytes) => bytes.len(),
            Self::Parts(parts) => parts.iter().map(Bytes::len).fold(0, usize::saturating_add),
        }
    }
}

pub(crate) struct Writer {
    appender: Option<Appender>,
    /// The lengths that may be appended with no further check: `shortest`, and fewer than `span` more.
    shortest: usize,
    span: usize,
    outbox: Arc<Outbox>,
    pub name: ChannelRef,
    pub source: TaskId,
    pub target: TaskId,
}

impl Writer {
    pub(super) fn open(
        outbox: &Arc<Outbox>,
        source: TaskId,
        target: TaskId,
        is_leased: bool,
        wait: Wait<'_>,
        then: &mut Followup,
    ) -> Poll<Result<Self, Error>> {
        outbox.protocol.check_target(target)?;
        let name = ready!(outbox.call(then, |sender, _| sender.open((source, target), is_leased, wait)))?;
        let shortest = usize::from(outbox.protocol.check_payload_len(0).is_err());
        let span = outbox.longest_in_chunk + 1 - shortest;
        Poll::Ready(Ok(Self { appender: None, shortest, span, outbox: outbox.clone(), name, source, target }))
    }

    /// Appends to the open chunk if it can. Otherwise nothing has happened, and [`push`](Self::push) knows why.
    #[inline]
    pub fn append(&mut self, payload: &[u8]) -> bool {
        self.append_then(payload, Self::announce_now)
    }

    /// Like [`append`](Self::append), for a caller that holds a lock.
    #[inline]
    pub(super) fn append_locked(&mut self, payload: &[u8], then: &mut Followup) -> bool {
        self.append_then(payload, |writer| writer.announce(then))
    }

    #[inline]
    fn append_then(&mut self, payload: &[u8], announce: impl FnOnce(&mut Self)) -> bool {
        let appended = match &mut self.appender {
            Some(appender) if payload.len().wrapping_sub(self.shortest) < self.span => appender.append(payload),
            _ => Appended::No,
        };
        if appended == Appended::Watched {
            announce(self);
        }
        appended != Appended::No
    }

    #[cold]
    fn announce_now(&mut self) {
        self.announce(&mut Followup::default());
    }

    fn announce(&self, then: &mut Followup) {
        // Whoever ended the channel meanwhile has sealed the chunk, and so has seen the message.
        _ = self.call(then, SendChannel::announce);
    }

    /// It fails once the channel takes nothing more.
    fn call<T>(
        &self,
        then: &mut Followup,
        act: impl FnOnce(&mut SendChannel, &mut Visit<'_>) -> T,
    ) -> Result<T, Error> {
        self.outbox.call(then, |sender, call| sender.channel(&self.name, call, act))
    }

    /// Queues a message, or changes nothing and has `wait` woken when there may be room.
    pub fn push(&mut self, payload: Payload<'_>, wait: Wait<'_>, then: &mut Followup) -> Poll<Result<(), Error>> {
        let bytes: &[u8] = match payload {
            Payload::Borrowed(bytes) => bytes,
            Payload::Shared(bytes) | Payload::Parts([bytes]) => bytes,
            Payload::Parts(parts) => return self.push_parts(parts, wait, then),
        };
        if self.append_locked(bytes, then) {
            return Poll::Ready(Ok(()));
        }
        self.outbox.protocol.check_payload_len(bytes.len())?;
        if bytes.len() > self.outbox.longest_in_chunk {
            return match payload {
                Payload::Shared(bytes) | Payload::Parts([bytes]) => self.push_shared(bytes, wait, then),
                _ => self.push_copy(bytes, wait, then),
            };
        }
        self.start_chunk(First::Payload(bytes), wait, then)
    }

    fn start_chunk(&mut self, first: First<'_>, wait: Wait<'_>, then: &mut Followup) -> Poll<Result<(), Error>> {
        self.appender = None;
        let started = self.call(then, |channel, visit| channel.start_chunk(first, &self.outbox.pool, wait, visit))?;
        started.map_ok(|appender| self.appender = Some(appender))
    }

    fn push_shared(&self, bytes: &Bytes, wait: Wait<'_>, then: &mut Followup) -> Poll<Result<(), Error>> {
        ready!(self.admit(bytes.len(), bytes.len(), wait, then))?;
        Poll::Ready(self.push_admitted(&bytes.clone().into(), then))
    }

    fn push_copy(&self, bytes: &[u8], wait: Wait<'_>, then: &mut Followup) -> Poll<Result<(), Error>> {
        ready!(self.admit(bytes.len(), BufferPool::capacity_for(bytes.len()), wait, then))?;
        // The connection and the other channels must not wait for a long copy, so it is made between two locks.
        let (pool, is_summed) = (&self.outbox.pool, bytes.len() <= LONGEST_UNFRAGMENTED && self.outbox.has_checksums());
        let piece = if is_summed { copy_and_sum(bytes, pool) } else { pool.copy(bytes).into() };
        Poll::Ready(self.push_admitted(&Message::Whole(piece), then))
    }

    fn push_parts(&mut self, parts: &[Bytes], wait: Wait<'_>, then: &mut Followup) -> Poll<Result<(), Error>> {
        let (len, kept) = (Payload::Parts(parts).len(), parts.iter().filter(|part| !part.is_empty()));
        let count = kept.clone().count();
        // Crumbs would take more time and memory to keep than to copy.
        if len <= self.outbox.longest_in_chunk.max(MIN_FRAGMENTED_LEN) || len / SMALLEST_SHARED_PIECE < count {
            ready!(self.reserve(len, wait, then))?;
            return Poll::Ready(self.fill(len, |room| join(parts, room), then));
        }
        ready!(self.admit(len, len.saturating_add(count * size_of::<Bytes>()), wait, then))?;
        Poll::Ready(self.push_admitted(&Message::Parts { parts: kept.cloned().collect(), len }, then))
    }

    /// Finds room for a message of `len` bytes. If it does, [`fill`](Self::fill) has to be the next call.
    pub fn reserve(&mut self, len: usize, wait: Wait<'_>, then: &mut Followup) -> Poll<Result<(), Error>> {
        self.outbox.protocol.check_payload_len(len)?;
        if len > self.outbox.longest_in_chunk {
            self.admit(len, BufferPool::capacity_for(len), wait, then)
        } else if self.has_room_in_chunk(len) {
            Poll::Ready(Ok(()))
        } else {
            self.start_chunk(First::Room(len), wait, then)
        }
    }

    /// Whether [`reserve`](Self::reserve) has nothing to do.
    #[inline]
    pub fn has_room_in_chunk(&self, len: usize) -> bool {
        len.wrapping_sub(self.shortest) < self.span
            && self.appender.as_ref().is_some_and(|appender| appender.has_room_for(messages::encoded_len(len)))
    }

    /// Queues the message that `fill` writes, with no lock held, over whatever the room held before.
    #[inline]
    pub fn fill(&mut self, len: usize, fill: impl FnOnce(&mut [u8]), then: &mut Followup) -> Result<(), Error> {
        if len > LONGEST_ON_STACK.min(self.outbox.longest_in_chunk) {
            return self.fill_in_place(len, fill, then);
        }
        let payload = &mut [0; LONGEST_ON_STACK][..len];
        fill(payload);
        if self.append_locked(payload, then) {
            return Ok(());
        }
        self.fill_in_place(len, |room| room.copy_from_slice(payload), then)
    }

    fn fill_in_place(&mut self, len: usize, fill: impl FnOnce(&mut [u8]), then: &mut Followup) -> Result<(), Error> {
        let Some(appender) = self.appender.as_mut().filter(|_| len <= self.outbox.longest_in_chunk) else {
            let (admitted, mut buffer) = (Admitted(self), self.outbox.pool.take(len));
            fill(&mut buffer[..len]);
            std::mem::forget(admitted);
            return self.push_admitted(&buffer.freeze(len).into(), then);
        };
        match appender.append_with(len, fill).map_err(Bytes::from) {
            Ok(Appended::Watched) => self.announce(then),
            Ok(_) => {}
            Err(displaced) => self.call(then, |channel, visit| channel.overdraw(&displaced, visit))?,
        }
        Ok(())
    }

    fn admit(&self, len: usize, size: usize, wait: Wait<'_>, then: &mut Followup) -> Poll<Result<(), Error>> {
        self.call(then, |channel, visit| channel.admit_message(len, size, wait, visit))?
    }

    fn push_admitted(&self, message: &Message, then: &mut Followup) -> Result<(), Error> {
        self.call(then, |channel, visit| channel.push_message(message, visit))
    }

    pub fn push_marker(&mut self, payload: &[u8], wait: Wait<'_>) -> Poll<Result<(), Error>> {
        self.outbox.protocol.check(Unsupported::Marker)?;
        self.call(&mut Followup::default(), |channel, visit| channel.push_marker(payload, wait, visit))?
    }

    pub fn push_urgent(&mut self, payload: &[u8], wait: Wait<'_>) -> Poll<Result<Overtaken, Error>> {
        self.outbox.protocol.check(Unsupported::Urgent)?;
        let unsent = self.call(&mut Followup::default(), |channel, visit| channel.push_urgent(payload, wait, visit))?;
        unsent.map_ok(|unsent| Overtaken::new(unsent.into_iter().map(Into::into).collect()))
    }

    pub fn push_progress(&mut self, time: u64) -> Result<(), Error> {
        self.outbox.protocol.check(Unsupported::Progress)?;
        self.call(&mut Followup::default(), |channel, visit| channel.push_progress(time, visit))
    }

    pub fn not_sent<T>(&self, error: Error, payload: T) -> SendError<T> {
        self.outbox.explain(SendError::not_sent(error, payload), Some(self.target))
    }

    /// Undoes what a pending [`push`](Self::push) of `len` bytes, or of a marker, has left behind.
    pub fn withdraw(&self, len: usize, then: &mut Followup) {
        _ = self.call(then, |channel, visit| channel.withdraw(len, visit));
    }

    /// Says whether the channel still takes messages.
    pub(super) fn lease(&self, then: &mut Followup) -> bool {
        self.call(then, SendChannel::lease).is_ok()
    }
}

/// Gives an admitted message's room back if the code that writes it panics.
struct Admitted<'a>(&'a Writer);

impl Drop for Admitted<'_> {
    fn drop(&mut self) {
        _ = self.0.call(&mut Followup::default(), SendChannel::cancel_message);
    }
}

fn join(parts: &[Bytes], mut room: &mut [u8]) {
    parts.iter().for_each(|part| bytes::BufMut::put_slice(&mut room, part));
}

/// Small steps let the checksum run while the copy waits for memory. One after the other, they cost messages of 64 KiB a
/// tenth to a quarter of their rate.
fn copy_and_sum(bytes: &[u8], pool: &BufferPool) -> Piece {
    let (mut buffer, mut crc) = (pool.take(bytes.len()), crc32fast::Hasher::new());
    for (to, from) in buffer[..bytes.len()].chunks_mut(SUM_STEP).zip(bytes.chunks(SUM_STEP)) {
        to.copy_from_slice(from);
        crc.update(from);
    }
    Piece { bytes: buffer.freeze(bytes.len()), crc: Some(crc.finalize()) }
}
