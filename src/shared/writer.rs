//! A channel's one writer.

use super::{Outbox, Overtaken};
use crate::error::{Error, SendError, Unsupported};
use crate::id::TaskId;
use crate::pool::BufferPool;
use crate::proto::send::{Appended, Appender, ChannelRef, LONGEST_UNFRAGMENTED, Summed};
use crate::wake::{Wait, Wakes};
use crate::wire::{Piece, messages};
use bytes::Bytes;
use std::sync::Arc;
use std::task::{Poll, ready};

/// The bytes that are copied between two steps of a checksum.
const SUM_STEP: usize = 1024;

#[derive(Clone, Copy)]
pub(crate) enum Payload<'a> {
    Borrowed(&'a [u8]),
    /// Kept rather than copied, if it is large.
    Shared(&'a Bytes),
}

impl<'a> Payload<'a> {
    pub fn bytes(self) -> &'a [u8] {
        match self {
            Self::Borrowed(bytes) => bytes,
            Self::Shared(bytes) => bytes,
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
        wakes: &mut Wakes,
    ) -> Result<Self, Error> {
        outbox.protocol.check_target(target)?;
        let name = outbox.call(wakes, |sender, _| sender.open(source, target, is_leased))?;
        let shortest = usize::from(outbox.protocol.check_payload(&[]).is_err());
        let span = outbox.longest_in_chunk + 1 - shortest;
        Ok(Self { appender: None, shortest, span, outbox: outbox.clone(), name, source, target })
    }

    /// Appends to the open chunk if it can. Otherwise nothing has happened, and [`push`](Self::push) knows why.
    #[inline]
    pub fn append(&mut self, payload: &[u8]) -> bool {
        self.append_then(payload, Self::announce_now)
    }

    /// Like [`append`](Self::append), for a caller that holds a lock.
    #[inline]
    pub(super) fn append_waking(&mut self, payload: &[u8], wakes: &mut Wakes) -> bool {
        self.append_then(payload, |writer| writer.announce(wakes))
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
        self.announce(&mut Wakes::default());
    }

    fn announce(&mut self, wakes: &mut Wakes) {
        let stride = self.outbox.call(wakes, |sender, call| sender.announce(&self.name, call));
        self.appender.iter_mut().for_each(|appender| appender.extend(stride));
    }

    /// Queues a message, or changes nothing and has `wait` woken when there may be room.
    pub fn push(&mut self, payload: Payload<'_>, wait: Wait<'_>, wakes: &mut Wakes) -> Poll<Result<(), Error>> {
        let bytes = payload.bytes();
        if self.append_waking(bytes, wakes) {
            return Poll::Ready(Ok(()));
        }
        self.outbox.protocol.check_payload(bytes)?;
        if bytes.len() > self.outbox.longest_in_chunk {
            return self.push_alone(payload, wait, wakes);
        }
        // It may have come only to the end of its stride, and not of its chunk.
        if let Some(appender) = &mut self.appender {
            appender.extend(messages::encoded_len(bytes.len()));
            if appender.append(bytes) != Appended::No {
                self.announce(wakes);
                return Poll::Ready(Ok(()));
            }
        }
        let outbox = &self.outbox;
        let full = self.appender.take().filter(|_| outbox.is_behind()).and_then(|full| Summed::of(&full));
        let started = outbox
            .call(wakes, |sender, call| sender.start_chunk(&self.name, bytes, full.as_ref(), &outbox.pool, wait, call));
        started.map_ok(|appender| self.appender = Some(appender))
    }

    fn push_alone(&mut self, payload: Payload<'_>, wait: Wait<'_>, wakes: &mut Wakes) -> Poll<Result<(), Error>> {
        let (outbox, len) = (&self.outbox, payload.bytes().len());
        let size = if let Payload::Borrowed(_) = payload { BufferPool::capacity_for(len) } else { len };
        ready!(outbox.call(wakes, |sender, call| sender.admit_message(&self.name, len, size, wait, call)))?;
        // The connection and the other channels must not wait for a long copy, so it is made between two locks.
        let piece = match payload {
            Payload::Borrowed(bytes) if len <= LONGEST_UNFRAGMENTED && outbox.needs_checksums() => {
                copy_and_sum(bytes, &outbox.pool)
            }
            Payload::Borrowed(bytes) => outbox.pool.copy(bytes).into(),
            Payload::Shared(bytes) => bytes.clone().into(),
        };
        Poll::Ready(outbox.call(wakes, |sender, call| sender.push_message(&self.name, &piece, call)))
    }

    pub fn push_marker(&mut self, payload: &[u8], wait: Wait<'_>) -> Poll<Result<(), Error>> {
        self.outbox.protocol.check(Unsupported::Marker)?;
        self.outbox.with(|sender, call| sender.push_marker(&self.name, payload, wait, call))
    }

    pub fn push_urgent(&mut self, payload: &[u8], wait: Wait<'_>) -> Poll<Result<Overtaken, Error>> {
        self.outbox.protocol.check(Unsupported::Urgent)?;
        self.outbox.with(|sender, _| sender.push_urgent(&self.name, payload, wait)).map_ok(Overtaken::new)
    }

    pub fn push_progress(&mut self, time: u64) -> Result<(), Error> {
        self.outbox.protocol.check(Unsupported::Progress)?;
        self.outbox.with(|sender, call| sender.push_progress(&self.name, time, call))
    }

    pub fn not_sent<T>(&self, error: Error, payload: T) -> SendError<T> {
        self.outbox.explain(SendError::not_sent(error, payload), Some(self.target))
    }

    /// Undoes what a pending [`push`](Self::push) of `len` bytes, or of a marker, has left behind.
    pub fn withdraw(&self, len: usize, wakes: &mut Wakes) {
        self.outbox.call(wakes, |sender, call| sender.withdraw(&self.name, len, call));
    }
}

/// Small steps let the checksum run while the copy waits for memory.
fn copy_and_sum(bytes: &[u8], pool: &BufferPool) -> Piece {
    let (mut buffer, mut crc) = (pool.take(bytes.len()), crc32fast::Hasher::new());
    for (to, from) in buffer[..bytes.len()].chunks_mut(SUM_STEP).zip(bytes.chunks(SUM_STEP)) {
        to.copy_from_slice(from);
        crc.update(from);
    }
    Piece { bytes: buffer.freeze(bytes.len()), crc: Some(crc.finalize()) }
}
