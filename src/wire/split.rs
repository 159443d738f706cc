//! Cuts a data frame into smaller ones that have the same effect.

use super::{
    EncodedFrame, FrameBuilder, HEADER_LEN, MIN_FRAGMENTED_LEN, Payment, Record, Seq, WireError, data_frame, messages,
};

struct Pieces {
    done: Vec<EncodedFrame>,
    open: FrameBuilder,
    seq: Seq,
    target: usize,
}

impl Pieces {
    fn room(&mut self) -> usize {
        if self.open.len() >= self.target {
            self.seq = self.seq.next();
            self.done.push(std::mem::replace(&mut self.open, FrameBuilder::data(self.seq)).finish().compact());
        }
        self.target - self.open.len()
    }

    fn add(&mut self, record: Record<'_>) {
        match record {
            Record::Segment { channel, mut run } => {
                while let Some((first, after_first)) = messages::split_first(run) {
                    let room = self.room().min(run.len());
                    if first.len() > room.max(MIN_FRAGMENTED_LEN) {
                        self.add(Record::Begin { channel, len: first.len(), payment: Payment::Credit });
                        self.add(Record::Fragment { channel, bytes: first });
                        run = after_first;
                    } else {
                        let part;
                        (part, run) = run.split_at(messages::scan(&run[..room]).len.max(run.len() - after_first.len()));
                        self.open.record(&Record::Segment { channel, run: part });
                    }
                }
            }
            Record::Fragment { channel, mut bytes } => {
                while !bytes.is_empty() {
                    let part;
                    (part, bytes) = bytes.split_at(self.room().min(bytes.len()));
                    self.open.record(&Record::Fragment { channel, bytes: part });
                }
            }
            whole => {
                self.room();
                self.open.record(&whole);
            }
        }
    }
}

/// The records of `frame` in one or more frames of about `target` bytes, numbered from `first`. Only a marker or a
/// control message makes one much longer.
pub fn split(frame: &EncodedFrame, first: Seq, target: usize) -> Result<Vec<EncodedFrame>, WireError> {
    let bytes = frame.to_vec();
    let mut pieces = Pieces { done: Vec::new(), open: FrameBuilder::data(first), seq: first, target };
    for record in data_frame(&bytes[HEADER_LEN..])?.1 {
        pieces.add(record?);
    }
    pieces.done.push(pieces.open.finish().compact());
    Ok(pieces.done)
}
