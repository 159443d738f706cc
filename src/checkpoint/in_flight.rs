//! The messages that a checkpoint stores beside its snapshot.

use super::{Barrier, Input};
use crate::{Batch, Overtaken};
use std::collections::BTreeMap;

/// Without these two, empty messages or a trickle of tiny batches would take memory that no limit counts.
const MESSAGE_OVERHEAD: usize = 4;
const PART_OVERHEAD: usize = 128;

/// The messages that a task has to store beside its snapshot, and to replay when it restores that snapshot.
///
/// They are *in flight*: they were sent before the barrier, but are neither in the task's snapshot nor in a sender's
/// [`Overtaken`]. An aligned checkpoint has none, unless an input was added after its snapshot.
///
/// It shares the messages' buffers, and keeps them allocated.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    barrier: Barrier,
    inputs: BTreeMap<Input, InFlight>,
    size: usize,
}

impl Checkpoint {
    pub(super) fn new(barrier: Barrier) -> Self {
        Self { barrier, inputs: BTreeMap::new(), size: 0 }
    }

    /// Its barrier.
    pub fn barrier(&self) -> Barrier {
        self.barrier
    }

    /// The messages of each input that has any.
    pub fn in_flight(&self) -> impl Iterator<Item = &InFlight> {
        self.inputs.values()
    }

    /// Their size in bytes, as [`max_in_flight`](super::AlignerConfig::max_in_flight) counts it.
    pub fn size(&self) -> usize {
        self.size
    }

    pub(super) fn add_batch(&mut self, input: Input, batch: &Batch) {
        self.count(batch.iter());
        self.push(input, Part::Taken(batch.clone()));
    }

    pub(super) fn add_view(&mut self, input: Input, view: Overtaken) {
        if !view.is_empty() {
            self.count(view.iter());
            self.push(input, Part::Queued(view));
        }
    }

    fn count<'a>(&mut self, payloads: impl Iterator<Item = &'a [u8]>) {
        let sizes = payloads.map(|payload| payload.len() + MESSAGE_OVERHEAD);
        self.size = sizes.chain([PART_OVERHEAD]).fold(self.size, usize::saturating_add);
    }

    fn push(&mut self, input: Input, part: Part) {
        self.inputs.entry(input).or_insert_with(|| InFlight { input, parts: Vec::new() }).parts.push(part);
    }
}

/// One input's messages in a [`Checkpoint`]. It is never empty.
#[derive(Clone, Debug)]
pub struct InFlight {
    input: Input,
    parts: Vec<Part>,
}

#[derive(Clone, Debug)]
enum Part {
    /// What the task took between its snapshot and this input's barrier.
    Taken(Batch),
    /// What that barrier, or the end of a channel, had in front of it in the queue.
    Queued(Overtaken),
}

impl Part {
    fn len(&self) -> usize {
        match self {
            Self::Taken(batch) => batch.len(),
            Self::Queued(view) => view.len(),
        }
    }

    fn iter(&self) -> impl Iterator<Item = &[u8]> + Clone {
        let (batch, view) = match self {
            Self::Taken(batch) => (Some(batch.iter()), None),
            Self::Queued(view) => (None, Some(view.iter())),
        };
        batch.into_iter().flatten().chain(view.into_iter().flatten())
    }
}

#[expect(clippy::len_without_is_empty, reason = "it never is")]
impl InFlight {
    /// The input that they came from.
    pub fn input(&self) -> Input {
        self.input
    }

    /// How many messages it has.
    pub fn len(&self) -> usize {
        self.parts.iter().map(Part::len).sum()
    }

    /// The payloads, in the order sent.
    pub fn iter(&self) -> impl Iterator<Item = &[u8]> + Clone {
        self.parts.iter().flat_map(Part::iter)
    }
}
