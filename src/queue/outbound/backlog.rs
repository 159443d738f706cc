//! What a channel has accepted and not yet sent, and how it goes into frames.

use super::Position;
use super::chunk::Chunk;
use crate::proto::{FRAME_TARGET, SendCredit};
use crate::stats::Traffic;
use crate::wire::messages::{self, Extent};
use crate::wire::{ChannelNumber, FrameBuilder, MARKER_OVERHEAD, MIN_FRAGMENTED_LEN, Payment, Piece, Record};
use bytes::Bytes;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

/// A longer message goes in fragments, between other channels' data.
pub(super) const LONGEST_UNFRAGMENTED: usize = FRAME_TARGET / 2;

#[derive(Default)]
pub(super) struct Backlog {
    entries: VecDeque<Entry>,
    /// The chunk that the writer appends to, and how much of it has been moved to `entries`.
    open: Option<(Arc<Chunk>, Extent)>,
    /// The credit that the data in `entries` needs.
    unsent_bytes: u64,
    /// The credit that the markers in `entries` need.
    unsent_marker_cost: u64,
    appended: Position,
    sent: Position,
    traffic: Traffic,
}

enum Entry {
    Run(Run),
    Message(Piece),
    /// The rest of a message that is paid for and begun.
    Fragments(Bytes),
    Marker(Bytes),
}

struct Run {
    chunk: Arc<Chunk>,
    range: Range<usize>,
    count: usize,
    /// The CRC of exactly `range`.
    crc: Option<u32>,
}

/// Why [`Backlog::write`] stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stop {
    Empty,
    FrameFull,
    NoCredit { len: usize },
    NoMarkerCredit,
    TooLarge,
}

struct SharedChunk(Arc<Chunk>);

impl AsRef<[u8]> for SharedChunk {
    fn as_ref(&self) -> &[u8] {
        self.0.bytes()
    }
}

impl Run {
    fn bytes(&self) -> &[u8] {
        &self.chunk.bytes()[self.range.clone()]
    }

    fn share(&self, part: Range<usize>) -> Piece {
        let mut bytes = Bytes::from_owner(SharedChunk(self.chunk.clone()));
        bytes.truncate(self.range.start + part.end);
        let crc = self.crc.filter(|_| part.len() == self.range.len());
        Piece { bytes: bytes.split_off(self.range.start + part.start), crc }
    }

    fn advance(&mut self, by: Extent) {
        self.range.start += by.len;
        self.count -= by.count;
        self.crc = None;
    }
}

impl Backlog {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Whether all that waits, and `cost` more of data, can leave whatever the consumer does.
    pub fn is_covered_with(&self, cost: u64, credit: &SendCredit) -> bool {
        self.unsent_bytes + cost <= credit.available() && self.unsent_marker_cost <= credit.available_for_markers()
    }

    pub fn unsent_bytes(&self) -> u64 {
        self.unsent_bytes
    }

    /// Whether a frame's worth could go now. The writer then does the checksums: that takes them off the busier thread,
    /// and costs less, since the bytes are still in the writer's cache.
    pub fn is_behind(&self, credit: &SendCredit) -> bool {
        self.unsent_bytes.min(credit.available()) >= FRAME_TARGET as u64
    }

    pub fn appended(&self) -> Position {
        self.appended
    }

    pub fn sent(&self) -> Position {
        self.sent
    }

    pub fn traffic(&self) -> Traffic {
        self.traffic
    }

    pub fn open(&mut self, chunk: Arc<Chunk>) {
        debug_assert!(self.open.is_none());
        self.open = Some((chunk, Extent::default()));
    }

    /// Catches up with the writer. Every other method sees only what has been collected.
    pub fn collect(&mut self) {
        self.collect_with(Chunk::published);
    }

    /// Catches up, and has the writer report its next message.
    pub fn watch(&mut self) {
        self.collect_with(Chunk::watch);
    }

    /// Catches up for the last time with the open chunk.
    pub fn seal(&mut self) {
        self.collect_with(Chunk::seal);
        self.open = None;
    }

    /// Notes the CRC of all of a sealed chunk. It is of use only if none of the chunk has been sent.
    pub fn note_crc(&mut self, chunk: &Arc<Chunk>, crc: u32) {
        if let Some(Entry::Run(run)) = self.entries.back_mut()
            && Arc::ptr_eq(&run.chunk, chunk)
            && run.range == (0..chunk.published().len)
        {
            run.crc = Some(crc);
        }
    }

    fn collect_with(&mut self, look: impl FnOnce(&Chunk) -> Extent) {
        let Some((chunk, taken)) = &mut self.open else { return };
        let published = look(chunk);
        let (range, count) = (taken.len..published.len, published.count - taken.count);
        if count == 0 {
            return;
        }
        *taken = published;
        let len = range.len();
        match self.entries.back_mut() {
            Some(Entry::Run(run)) if Arc::ptr_eq(&run.chunk, chunk) => {
                run.range.end = range.end;
                run.count += count;
            }
            _ => self.entries.push_back(Entry::Run(Run { chunk: chunk.clone(), range, count, crc: None })),
        }
        self.count_in(Extent { count, len });
    }

    pub fn push_message(&mut self, payload: Piece) {
        self.collect();
        self.count_in(Extent { count: 1, len: messages::encoded_len(payload.bytes.len()) });
        self.entries.push_back(Entry::Message(payload));
    }

    pub fn push_marker(&mut self, payload: Bytes) {
        self.collect();
        self.appended += 1;
        self.unsent_marker_cost += payload.len() as u64 + MARKER_OVERHEAD;
        self.entries.push_back(Entry::Marker(payload));
    }

    fn count_in(&mut self, data: Extent) {
        self.appended += data.count as u64;
        self.unsent_bytes += data.len as u64;
        self.traffic += Traffic { messages: data.count as u64, bytes: data.len as u64 };
    }

    /// Hands over everything unsent, to be dropped outside the lock: a caller's `Bytes` can run the caller's code.
    pub fn discard(&mut self) -> impl Send + use<> {
        self.seal();
        (self.unsent_bytes, self.unsent_marker_cost) = (0, 0);
        std::mem::take(&mut self.entries)
    }

    /// Moves entries into `frame`, as far as the credit and the frame's size allow.
    pub fn write(
        &mut self,
        channel: ChannelNumber,
        frame: &mut FrameBuilder,
        credit: &mut SendCredit,
        max_message_size: usize,
    ) -> Stop {
        loop {
            let Some(entry) = self.entries.front_mut() else {
                self.entries.shrink_to(16);
                return Stop::Empty;
            };
            let room = FRAME_TARGET.saturating_sub(frame.len());
            if room == 0 {
                return Stop::FrameFull;
            }
            let finished = match entry {
                Entry::Run(run) => {
                    let bytes = run.bytes();
                    let covered = match bytes.get(..credit.available().try_into().unwrap_or(usize::MAX)) {
                        Some(covered) => messages::scan(covered),
                        None => Extent { count: run.count, len: bytes.len() },
                    };
                    if covered.count == 0 {
                        let len = messages::split_first(bytes).map_or(0, |(payload, _)| payload.len());
                        if !credit.is_reserved(len) {
                            return Stop::NoCredit { len };
                        }
                        let first = Extent { count: 1, len: messages::encoded_len(len) };
                        let payload = run.share(first.len - len..first.len);
                        run.advance(first);
                        if run.count == 0 {
                            self.entries.pop_front();
                        }
                        self.entries.push_front(Entry::Message(payload));
                        continue;
                    }
                    frame.run(channel, &bytes[..covered.len], || run.share(0..covered.len));
                    credit.spend(covered.len as u64);
                    self.unsent_bytes -= covered.len as u64;
                    self.sent += covered.count as u64;
                    run.advance(covered);
                    if run.count == 0 {
                        self.entries.pop_front();
                    }
                    continue;
                }
                Entry::Message(payload) => {
                    let len = payload.bytes.len();
                    let cost = messages::encoded_len(len) as u64;
                    let payment = if len > max_message_size {
                        return Stop::TooLarge;
                    } else if len >= MIN_FRAGMENTED_LEN && credit.is_reserved(len) {
                        Payment::Reservation
                    } else if cost <= credit.available() {
                        Payment::Credit
                    } else {
                        return Stop::NoCredit { len };
                    };
                    credit.spend(if payment == Payment::Credit { cost } else { 0 });
                    self.unsent_bytes -= cost;
                    let whole = payment == Payment::Credit && len <= LONGEST_UNFRAGMENTED;
                    if whole {
                        frame.message(channel, payload);
                    } else {
                        frame.record(&Record::Begin { channel, len, payment });
                        *entry = Entry::Fragments(std::mem::take(&mut payload.bytes));
                    }
                    whole
                }
                Entry::Fragments(rest) => {
                    frame.fragment(channel, &rest.split_to(room.min(rest.len())));
                    rest.is_empty()
                }
                Entry::Marker(payload) => {
                    let cost = payload.len() as u64 + MARKER_OVERHEAD;
                    if !credit.spend_on_marker(cost) {
                        return Stop::NoMarkerCredit;
                    }
                    self.unsent_marker_cost -= cost;
                    frame.record(&Record::Marker { channel, payload });
                    true
                }
            };
            if finished {
                self.sent += 1;
                self.entries.pop_front();
            }
        }
    }
}

/// Data that has left a backlog as it was stored.
#[cfg(feature = "jstorm")]
pub(super) enum Parcel {
    Run { bytes: Bytes, count: usize },
    Message(Bytes),
}

#[cfg(feature = "jstorm")]
impl Backlog {
    /// For a protocol without credit, markers or fragments: takes entries until they fill `room`.
    pub fn take(&mut self, mut room: usize) -> Vec<Parcel> {
        let mut parcels = Vec::new();
        while room > 0
            && let Some(entry) = self.entries.pop_front()
        {
            let (count, len, parcel) = match entry {
                Entry::Run(run) => {
                    let (count, len) = (run.count, run.range.len());
                    (count, len, Parcel::Run { bytes: run.share(0..len).bytes, count })
                }
                Entry::Message(Piece { bytes, .. }) => (1, messages::encoded_len(bytes.len()), Parcel::Message(bytes)),
                Entry::Fragments(_) | Entry::Marker(_) => unreachable!("only a native channel has these"),
            };
            self.unsent_bytes -= len as u64;
            self.sent += count as u64;
            room = room.saturating_sub(len);
            parcels.push(parcel);
        }
        if self.entries.is_empty() {
            self.entries.shrink_to(16);
        }
        parcels
    }
}
