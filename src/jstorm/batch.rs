//! The messages that a client is writing.

use super::wire::{Decoder, HEADER_LEN, Header, Item, Kind, MARK_LEN, Mark};
use crate::id::TaskId;
use crate::wire::messages;
use bytes::Bytes;
use std::io::{self, IoSlice, Write};

/// A batch takes no more once it has this many bytes, as in JStorm. The run or message that crosses it stays whole.
const THRESHOLD: usize = 64 * 1024;

/// Control messages, then data, then the end-of-batch mark if there was data.
#[derive(Default)]
pub(super) struct Batch {
    copied: Vec<u8>,
    /// The last payload, if it fills a batch by itself.
    shared: Bytes,
    has_data: bool,
    end: Option<[u8; MARK_LEN]>,
    count: u64,
    written: usize,
}

/// The targets of its messages fit the format, since nothing else gets into an outbox.
impl Batch {
    /// How many messages it has.
    pub fn count(&self) -> u64 {
        self.count
    }

    /// How many more bytes it wants.
    pub fn room(&self) -> usize {
        THRESHOLD.saturating_sub(self.copied.len() + self.shared.len())
    }

    pub fn add_control(&mut self, target: TaskId, payload: &[u8]) {
        self.add_header(Kind::Control, target, payload.len());
        self.copied.extend_from_slice(payload);
    }

    /// Adds `count` messages that each follow their length, as a channel stores them.
    pub fn add_run(&mut self, target: TaskId, mut run: &[u8], count: usize) {
        self.copied.reserve(run.len() + count * HEADER_LEN);
        while let Some((payload, rest)) = messages::split_first(run) {
            self.add_header(Kind::Data, target, payload.len());
            self.copied.extend_from_slice(payload);
            run = rest;
        }
    }

    /// Nothing can follow a payload that alone takes all of a batch's [`room`](Self::room).
    pub fn add_message(&mut self, target: TaskId, payload: &Bytes) {
        self.add_header(Kind::Data, target, payload.len());
        if payload.len() < THRESHOLD { self.copied.extend_from_slice(payload) } else { self.shared = payload.clone() }
    }

    #[inline]
    fn add_header(&mut self, kind: Kind, target: TaskId, len: usize) {
        debug_assert!(self.shared.is_empty() && i16::try_from(target.0).is_ok());
        self.copied.extend_from_slice(&Header { kind, task: target.0 as i16, len }.encode());
        self.has_data |= kind == Kind::Data;
        self.count += 1;
    }

    /// `clock` is in milliseconds since 1970.
    pub fn finish(&mut self, clock: i64, port: u16) {
        self.end = self.has_data.then(|| Mark { ends_batch: true, clock, port: port.into() }.encode());
    }

    fn unwritten(&self) -> [&[u8]; 3] {
        let mut skip = self.written;
        [&self.copied[..], &self.shared, self.end.as_ref().map_or(&[], |end| end)].map(|part| {
            let skipped = skip.min(part.len());
            skip -= skipped;
            &part[skipped..]
        })
    }

    pub fn is_written(&self) -> bool {
        self.unwritten().iter().all(|part| part.is_empty())
    }

    /// Writes once. Returns 0 if there is nothing to write.
    pub fn write(&mut self, output: &mut dyn Write) -> io::Result<usize> {
        if self.is_written() {
            return Ok(0);
        }
        let wrote = output.write_vectored(&self.unwritten().map(IoSlice::new))?;
        self.written += wrote;
        if wrote == 0 { Err(io::ErrorKind::WriteZero.into()) } else { Ok(wrote) }
    }

    /// Starts over for a new connection, without the messages that were written whole, and counts those. A message
    /// that was cut short cannot have been delivered, so it goes again.
    pub fn rewind(&mut self) -> u64 {
        let (written, before) = (std::mem::take(&mut self.written), self.count);
        if written >= self.copied.len() + self.shared.len() {
            *self = Self::default();
            return before;
        }
        let (mut decoder, mut input) = (Decoder::new(usize::MAX), &self.copied[..written.min(self.copied.len())]);
        let mut whole = 0;
        while let Ok(Some(Item::Part(part))) = decoder.next(&mut input)
            && part.is_last()
        {
            whole += HEADER_LEN + part.header.len;
            self.count -= 1;
        }
        self.copied.drain(..whole);
        before - self.count
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn batch(payloads: &[Bytes]) -> Batch {
        let mut batch = Batch::default();
        payloads.iter().for_each(|payload| batch.add_message(TaskId(7), payload));
        batch.finish(1, 2);
        batch
    }

    #[test]
    fn a_cut_at_any_byte_repeats_exactly_the_messages_that_were_not_written_whole() {
        for last in [3, THRESHOLD] {
            let payloads = [1, 20, last].map(|len| Bytes::from(vec![len as u8; len]));
            let ends = [9, 37, 45 + last];
            for cut in (1..60).chain(ends[2] - 2..ends[2] + MARK_LEN) {
                let mut broken = batch(&payloads);
                assert_eq!(broken.write(&mut &mut vec![0; cut][..]).unwrap(), cut);
                let whole = ends.iter().filter(|&&end| end <= cut).count();
                assert_eq!(broken.rewind(), whole as u64, "cut at {cut}");
                assert!(broken.unwritten().concat() == batch(&payloads[whole..]).unwritten().concat(), "cut at {cut}");
            }
        }
    }
}
