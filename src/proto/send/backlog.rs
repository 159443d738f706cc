//! What a channel has accepted and not yet sent, and how credit lets it go.

use super::credit::SendCredit;
use super::message::{Cursor, Message};
use super::outcome::{Point, Position};
use super::sink::{LONGEST_PLACED_FRAGMENT, Run, Sink};
use crate::chunk::Chunk;
use crate::proto::data::{Data, Passed};
use crate::stats::Traffic;
use crate::wire::messages::{self, Extent};
use crate::wire::{
    ChannelNumber, MARKER_WINDOW, MIN_FRAGMENTED_LEN, MIN_PLACED_LEN, PROGRESS_COST, Payment, Record, marker_cost,
};
use bytes::Bytes;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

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
    /// The unsent signals, each after the count of those before it.
    urgent: VecDeque<(u64, Bytes)>,
    progress: VecDeque<(u64, u64)>,
    urgent_cost: u64,
    signals: u64,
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
    Run {
        chunk: Arc<Chunk>,
        range: Range<usize>,
        count: usize,
    },
    Message(Message),
    /// A message that is paid for and begun, and how much of it has gone.
    Fragments(Message, Cursor),
    Marker(Bytes),
    /// The place of a progress that is in `progress`.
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
        self.entries.is_empty() && !self.has_urgent()
    }

    /// Whether all that waits, and `cost` more of data, can leave whatever the consumer does.
    pub fn is_covered_with(&self, cost: u64, credit: &SendCredit) -> bool {
        let progress = self.progress.len() as u64 * PROGRESS_COST;
        self.unsent_bytes + progress + cost <= credit.available()
            && self.unsent_marker_cost <= credit.available_for_markers()
    }

    pub fn unsent_bytes(&self) -> u64 {
        self.unsent_bytes
    }

    pub fn has_urgent(&self) -> bool {
        !self.urgent.is_empty()
    }

    pub fn appended(&self) -> Point {
        Point { position: self.appended, signals: self.signals }
    }

    /// All before this has been written.
    pub fn sent(&self) -> Point {
        let firsts = [self.urgent.front().map(|(before, _)| *before), self.progress.front().map(|(before, _)| *before)];
        Point { position: self.sent, signals: firsts.into_iter().flatten().fold(self.signals, u64::min) }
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
            _ => self.entries.push_back(Entry::Run { chunk: chunk.clone(), range: new, count }),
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
        if let (Some(Entry::Progress), Some((_, last))) = (self.entries.back(), self.progress.back_mut()) {
            *last = time;
            return false;
        }
        self.progress.push_back((self.signals, time));
        self.signals += 1;
        self.entries.push_back(Entry::Progress);
        self.entries.len() > 1
    }

    /// Queues a copy if there is room, and says whether there was.
    pub fn push_urgent(&mut self, payload: &[u8], credit: &SendCredit) -> bool {
        // Without credit it would hold up data that has taken the budget on the promise to leave.
        let fits = self.urgent_cost + marker_cost(payload) <= credit.room_for_urgent().min(MARKER_WINDOW);
        if fits {
            self.urgent.push_back((self.signals, Bytes::copy_from_slice(payload)));
            (self.signals, self.urgent_cost) = (self.signals + 1, self.urgent_cost + marker_cost(payload));
        }
        fits
    }

    /// Writes the urgent markers that have credit. That is at most a window's worth, which fits in any frame.
    pub fn write_urgent(&mut self, channel: ChannelNumber, sink: &mut impl Sink, credit: &mut SendCredit) {
        while let Some((_, payload)) =
            self.urgent.front().filter(|(_, payload)| credit.spend_on_urgent(marker_cost(payload)))
        {
            sink.record(&Record::Urgent { channel, payload });
            self.urgent_cost -= marker_cost(payload);
            self.urgent.pop_front();
        }
    }

    /// Shares the messages and markers that are not wholly sent.
    pub fn view(&mut self) -> Vec<Unsent> {
        self.collect();
        let passed = self.entries.iter().filter_map(|entry| match entry {
            Entry::Run { chunk, range, count } => {
                Some(Unsent::Passed(Passed::Data(Data::run(Run::new(chunk, range.clone(), *count).share(), *count))))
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
        (self.unsent_bytes, self.unsent_marker_cost, self.urgent_cost) = (0, 0, 0);
        (self.urgent, self.progress) = Default::default();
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
        if self.has_urgent() {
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
        self.progress.shrink_to(4);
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
        let is_placed = credit.is_placed() && sink.can_place();
        let entry = self.entries.front_mut().ok_or(Stop::Empty)?;
        let is_done = match entry {
            Entry::Run { chunk, range, count } => {
                let bytes = &chunk.bytes()[range.clone()];
                let covered = match bytes.get(..credit.available().try_into().unwrap_or(usize::MAX)) {
                    Some(part) if part.len() < bytes.len() => messages::scan(part),
                    _ => Extent { count: *count, len: bytes.len() },
                };
                if covered.count == 0 {
                    return self.take_out_reserved(credit);
                }
                sink.run(channel, &Run::new(chunk, range.start..range.start + covered.len, covered.count));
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
                if is_placed && len >= MIN_PLACED_LEN || !sink.message(channel, message, payment) {
                    sink.record(&Record::Begin { channel, len, payment });
                    *entry = Entry::Fragments(message.clone(), Cursor::default());
                    return Ok(());
                }
                true
            }
            Entry::Fragments(message, cursor) => {
                // A server can place only a frame's first record, and each fragment costs it a read.
                if is_placed {
                    sink.start_frame();
                }
                let most = if is_placed { LONGEST_PLACED_FRAGMENT } else { sink.room() };
                sink.fragment(channel, &message.next_fragment(cursor, most));
                cursor.sent == message.len()
            }
            Entry::Progress if !credit.is_granted() => return Err(Stop::NoMarkerCredit),
            Entry::Progress => {
                credit.spend_on_progress();
                self.progress.pop_front().inspect(|&(_, time)| sink.record(&Record::Progress { channel, time }));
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
        let Some(Entry::Run { chunk, range, count }) = self.entries.front_mut() else { return Ok(()) };
        let payload = messages::split_first(&chunk.bytes()[range.clone()]).map_or(&[][..], |(payload, _)| payload);
        // A shorter one always fits the guaranteed window, and may not go in fragments.
        if payload.len() < MIN_FRAGMENTED_LEN || !credit.is_reserved(payload.len()) {
            return Err(Stop::NoCredit { len: payload.len() });
        }
        let message = Entry::Message(Bytes::copy_from_slice(payload).into());
        range.start += messages::encoded_len(payload.len());
        *count -= 1;
        if *count == 0 {
            self.entries.pop_front();
        }
        self.entries.push_front(message);
        Ok(())
    }
}
