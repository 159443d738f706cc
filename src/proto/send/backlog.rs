//! What a channel has accepted and not yet sent, and how credit lets it go.

use super::chunk::Chunk;
use super::credit::SendCredit;
use super::message::{Cursor, Message};
use super::signals::Signals;
use super::sink::{LONGEST_PLACED_FRAGMENT, Run, Sink};
use crate::proto::data::{Data, Passed};
use crate::stats::Traffic;
use crate::wire::messages::{self, Extent};
use crate::wire::{ChannelNumber, MIN_FRAGMENTED_LEN, MIN_PLACED_LEN, PROGRESS_COST, Payment, Record, marker_cost};
use bytes::Bytes;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

/// A count of what a channel or the control lane has carried: messages, markers, and last of all the end.
pub(crate) type Position = u64;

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
    pub signals: Signals,
    /// Whether the server wants to read large messages straight into their places.
    pub is_placed: bool,
}

/// Something that an urgent marker has passed on this side.
pub(crate) enum Unsent {
    Passed(Passed),
    Message(Message),
}

/// A view shows each message in one piece. That may take a copy, so it is made once the client's lock is free.
impl From<Unsent> for Passed {
    fn from(unsent: Unsent) -> Self {
        match unsent {
            Unsent::Passed(passed) => passed,
            Unsent::Message(message) => Self::Data(Data::Message(message.joined())),
        }
    }
}

enum Entry {
    /// `crc` is that of exactly `range`.
    Run {
        chunk: Arc<Chunk>,
        range: Range<usize>,
        count: usize,
        crc: Option<u32>,
    },
    Message(Message),
    /// A message that is paid for and begun, and how much of it has gone.
    Fragments(Message, Cursor),
    Marker(Bytes),
    /// The place of a progress that `signals` has.
    Progress,
}

/// Why [`Backlog::write`] stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stop {
    Empty,
    SinkFull,
    NoCredit {
        len: usize,
    },
    /// For a marker of either kind, or for progress on a channel that has had no credit at all.
    NoMarkerCredit,
    TooLarge,
}

impl Backlog {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty() && !self.signals.has_urgent()
    }

    /// Whether all that waits, and `cost` more of data, can leave whatever the consumer does.
    pub fn is_covered_with(&self, cost: u64, credit: &SendCredit) -> bool {
        let progress = self.signals.unsent_progress() as u64 * PROGRESS_COST;
        self.unsent_bytes + progress + cost <= credit.available()
            && self.unsent_marker_cost <= credit.available_for_markers()
    }

    pub fn unsent_bytes(&self) -> u64 {
        self.unsent_bytes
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

    pub fn open_chunk(&self) -> Option<&Chunk> {
        self.open.as_ref().map(|(chunk, _)| &**chunk)
    }

    pub fn open(&mut self, chunk: Arc<Chunk>) {
        debug_assert!(self.open.is_none());
        self.open = Some((chunk, Extent::default()));
    }

    /// Catches up with the writer. Every other method sees only what has been collected.
    pub fn collect(&mut self) {
        let Some((chunk, taken)) = &mut self.open else { return };
        let written = chunk.written();
        let (new, count) = (taken.len..written.len, written.count - taken.count);
        if count == 0 {
            return;
        }
        *taken = written;
        let len = new.len();
        match self.entries.back_mut() {
            Some(Entry::Run { chunk: last, range, count: total, .. }) if Arc::ptr_eq(last, chunk) => {
                range.end = new.end;
                *total += count;
            }
            _ => self.entries.push_back(Entry::Run { chunk: chunk.clone(), range: new, count, crc: None }),
        }
        self.count_in(Extent { count, len });
    }

    /// Has the writer announce its next message, and catches up. See [`Chunk::watch`] for the answer.
    #[must_use]
    pub fn watch(&mut self) -> bool {
        let is_settled = self.open_chunk().is_none_or(Chunk::watch);
        self.collect();
        is_settled
    }

    /// Catches up for the last time with the open chunk.
    pub fn seal(&mut self) {
        self.open_chunk().inspect(|chunk| chunk.seal());
        self.collect();
        self.open = None;
    }

    /// Notes the CRC of all of a sealed chunk. It is of use only if none of the chunk has been sent.
    pub fn note_crc(&mut self, summed: &Arc<Chunk>, sum: u32) {
        if let Some(Entry::Run { chunk, range, crc, .. }) = self.entries.back_mut()
            && Arc::ptr_eq(chunk, summed)
            && *range == (0..chunk.written().len)
        {
            *crc = Some(sum);
        }
    }

    pub fn push_message(&mut self, message: Message) {
        self.collect();
        self.count_in(Extent { count: 1, len: messages::encoded_len(message.len()) });
        self.entries.push_back(Entry::Message(message));
    }

    pub fn push_marker(&mut self, payload: Bytes) {
        self.collect();
        self.appended += 1;
        self.unsent_marker_cost += marker_cost(&payload);
        self.entries.push_back(Entry::Marker(payload));
    }

    /// Says whether it takes a new entry behind others.
    pub fn push_progress(&mut self, time: u64) -> bool {
        self.collect();
        if let Some(Entry::Progress) = self.entries.back() {
            self.signals.replace_progress(time);
            return false;
        }
        self.signals.push_progress(time);
        self.entries.push_back(Entry::Progress);
        self.entries.len() > 1
    }

    /// Shares the messages and markers that are not wholly sent.
    pub fn view(&mut self) -> Vec<Unsent> {
        self.collect();
        let passed = self.entries.iter().filter_map(|entry| match entry {
            Entry::Run { chunk, range, count, .. } => {
                let run = Run { chunk, range: range.clone(), count: *count, crc: None };
                Some(Unsent::Passed(Passed::Data(Data::run(run.share().bytes, *count))))
            }
            Entry::Message(message) | Entry::Fragments(message, _) => Some(Unsent::Message(message.clone())),
            Entry::Marker(payload) => Some(Unsent::Passed(Passed::Marker(payload.clone()))),
            Entry::Progress => None,
        });
        passed.collect()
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
        self.signals.discard();
        std::mem::take(&mut self.entries)
    }

    /// Moves entries into `sink`, as far as the credit and the sink's room allow. Messages that have left go to
    /// `gone`, to be dropped outside the lock.
    pub fn write(
        &mut self,
        channel: ChannelNumber,
        sink: &mut impl Sink,
        credit: &mut SendCredit,
        max_message_size: usize,
        gone: &mut Vec<Message>,
    ) -> Stop {
        // Its view has promised that all of this arrives after it.
        if self.signals.has_urgent() {
            return Stop::NoMarkerCredit;
        }
        while !self.entries.is_empty() {
            if sink.room() == 0 {
                return Stop::SinkFull;
            }
            if let Err(stop) = self.write_first(channel, sink, credit, max_message_size, gone) {
                return stop;
            }
        }
        self.entries.shrink_to(16);
        Stop::Empty
    }

    fn write_first(
        &mut self,
        channel: ChannelNumber,
        sink: &mut impl Sink,
        credit: &mut SendCredit,
        max_message_size: usize,
        gone: &mut Vec<Message>,
    ) -> Result<(), Stop> {
        let entry = self.entries.front_mut().ok_or(Stop::Empty)?;
        let is_done = match entry {
            Entry::Run { chunk, range, count, crc } => {
                let bytes = &chunk.bytes()[range.clone()];
                let covered = match bytes.get(..credit.available().try_into().unwrap_or(usize::MAX)) {
                    Some(part) if part.len() < bytes.len() => messages::scan(part),
                    _ => Extent { count: *count, len: bytes.len() },
                };
                if covered.count == 0 {
                    return self.take_out_reserved(credit);
                }
                let crc = crc.take().filter(|_| covered.count == *count);
                sink.run(
                    channel,
                    &Run { chunk, range: range.start..range.start + covered.len, count: covered.count, crc },
                );
                credit.spend(covered.len as u64);
                self.unsent_bytes -= covered.len as u64;
                self.sent += covered.count as u64;
                range.start += covered.len;
                *count -= covered.count;
                if *count == 0 {
                    self.entries.pop_front();
                }
                return Ok(());
            }
            Entry::Message(message) => {
                let len = message.len();
                let cost = messages::encoded_len(len) as u64;
                let payment = if len > max_message_size {
                    return Err(Stop::TooLarge);
                } else if len >= MIN_FRAGMENTED_LEN && credit.is_reserved(len) {
                    Payment::Reservation
                } else if cost <= credit.available() {
                    Payment::Credit
                } else {
                    return Err(Stop::NoCredit { len });
                };
                credit.spend(if payment == Payment::Credit { cost } else { 0 });
                self.unsent_bytes -= cost;
                if self.is_placed && len >= MIN_PLACED_LEN || !sink.message(channel, message, payment) {
                    sink.record(&Record::Begin { channel, len, payment });
                    *entry = Entry::Fragments(message.clone(), Cursor::default());
                    return Ok(());
                }
                true
            }
            Entry::Fragments(message, cursor) => {
                // A server can place only a frame's first record, and each fragment costs it a read.
                if self.is_placed {
                    sink.start_frame();
                }
                let most = if self.is_placed { LONGEST_PLACED_FRAGMENT } else { sink.room() };
                sink.fragment(channel, &message.next_fragment(cursor, most));
                cursor.sent == message.len()
            }
            Entry::Progress if !credit.is_granted() => return Err(Stop::NoMarkerCredit),
            Entry::Progress => {
                credit.spend_on_progress();
                self.signals.pop_progress().inspect(|&time| sink.record(&Record::Progress { channel, time }));
                self.entries.pop_front();
                return Ok(());
            }
            Entry::Marker(payload) => {
                let cost = marker_cost(payload);
                if !credit.spend_on_marker(cost) {
                    return Err(Stop::NoMarkerCredit);
                }
                self.unsent_marker_cost -= cost;
                sink.record(&Record::Marker { channel, payload });
                true
            }
        };
        if is_done {
            self.sent += 1;
            if let Some(Entry::Message(message) | Entry::Fragments(message, _)) = self.entries.pop_front() {
                gone.push(message);
            }
        }
        Ok(())
    }

    /// The first message of the first run has no credit. If it has a reservation, it becomes an entry of its own,
    /// since a run can be paid for only with credit.
    fn take_out_reserved(&mut self, credit: &SendCredit) -> Result<(), Stop> {
        let Some(Entry::Run { chunk, range, count, crc }) = self.entries.front_mut() else { return Ok(()) };
        let payload = messages::split_first(&chunk.bytes()[range.clone()]).map_or(&[][..], |(payload, _)| payload);
        // A shorter one always fits the guaranteed window, and may not go in fragments.
        if payload.len() < MIN_FRAGMENTED_LEN || !credit.is_reserved(payload.len()) {
            return Err(Stop::NoCredit { len: payload.len() });
        }
        let message = Entry::Message(Bytes::copy_from_slice(payload).into());
        range.start += messages::encoded_len(payload.len());
        (*count, *crc) = (*count - 1, None);
        if *count == 0 {
            self.entries.pop_front();
        }
        self.entries.push_front(message);
        Ok(())
    }
}
