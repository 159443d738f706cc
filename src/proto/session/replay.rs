//! Data frames that are kept until the server acknowledges them.

use crate::wire::{EncodedFrame, Seq, WireError, split};
use std::collections::VecDeque;
use std::sync::Arc;

/// Covers a frame's own allocations and its first receipts.
const FRAME_OVERHEAD: usize = 256;

/// `R` is a receipt: whatever the caller wants back when a frame is acknowledged.
pub(super) struct Replay<R> {
    frames: VecDeque<Kept<R>>,
    acked: Seq,
    footprint: usize,
}

struct Kept<R> {
    frame: Arc<EncodedFrame>,
    receipts: Vec<R>,
    footprint: usize,
}

impl<R> Replay<R> {
    pub fn new() -> Self {
        Self { frames: VecDeque::new(), acked: Seq(0), footprint: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }

    pub fn footprint(&self) -> usize {
        self.footprint
    }

    pub fn acked(&self) -> Seq {
        self.acked
    }

    pub fn last(&self) -> Seq {
        Seq(self.acked.0 + self.frames.len() as u64)
    }

    pub fn push(&mut self, frame: Arc<EncodedFrame>, receipts: Vec<R>) {
        let footprint = frame.footprint() + receipts.capacity() * size_of::<R>() + FRAME_OVERHEAD;
        self.footprint += footprint;
        self.frames.push_back(Kept { frame, receipts, footprint });
    }

    /// Lets go of the oldest frame if `seq` covers it.
    pub fn pop_through(&mut self, seq: Seq) -> Option<Vec<R>> {
        let kept = if self.acked < seq { self.frames.pop_front()? } else { return None };
        self.acked = self.acked.next();
        self.footprint -= kept.footprint;
        // A payload's owner may panic in its `drop`, and Rust would then leak a return value that is already made.
        drop(kept.frame);
        Some(kept.receipts)
    }

    /// Cuts the frames after `seq` into smaller ones, which renumbers them. The server must have none of them, and no
    /// connection that could still bring one.
    pub fn split_after(&mut self, seq: Seq, target: usize) -> Result<(), WireError> {
        for mut kept in self.frames.split_off((seq.0 - self.acked.0) as usize) {
            self.footprint -= kept.footprint;
            let mut pieces = split(&kept.frame, self.last().next(), target)?.into_iter().peekable();
            while let Some(piece) = pieces.next() {
                let receipts = if pieces.peek().is_none() { std::mem::take(&mut kept.receipts) } else { Vec::new() };
                self.push(Arc::new(piece), receipts);
            }
        }
        Ok(())
    }

    /// For frames that were built for a connection without checksums, and now have to go on one with them.
    pub fn add_body_crcs(&mut self) {
        self.frames.iter_mut().for_each(|kept| Arc::make_mut(&mut kept.frame).add_body_crc());
    }

    pub fn after(&self, seq: Seq) -> impl Iterator<Item = Arc<EncodedFrame>> {
        self.frames.iter().skip(seq.0.saturating_sub(self.acked.0) as usize).map(|kept| kept.frame.clone())
    }
}
