//! What spouts emit through.

use super::emitter::Emitter;
use super::pending::Pending;
use super::tracking::{Ack, AckKind, new_edge};
use crate::TaskId;
use crate::harness::flow::lineage::{Branch, Lineage};
use crate::harness::model::codec::Codec;
use crate::harness::model::error::Stopped;
use crate::harness::model::stream::Stream;
use fastrand::Rng;
use std::collections::HashSet;
use std::fmt;

/// Takes a spout's tuples. `O` is the type of its default stream.
///
/// Tuples gather in batches, which leave when they are full, after a short run of calls, and before the executor waits
/// for anything. An emit waits while a target has no room, and fails only when the topology is stopping. Emitting to a
/// stream that the component has not declared fails the task.
///
/// ```
/// use taskwire::harness::{SpoutCollector, Stream, TaskResult};
///
/// const ALARMS: Stream<String> = Stream::new("alarms");
///
/// fn emit_reading(second: u64, degrees: f64, out: &mut SpoutCollector<(u64, f64)>) -> TaskResult {
///     out.emit_progress(second)?;
///     out.emit((second, degrees))?;
///     if degrees > 100.0 {
///         out.emit_to(ALARMS, format!("{degrees} degrees"))?;
///     }
///     Ok(())
/// }
/// ```
pub struct SpoutCollector<O> {
    pub(super) emitter: Emitter<O>,
    pub(super) pending: Pending,
    /// Tracked tuples that count as processed already, since there are no ackers.
    pub(super) unfollowed: Vec<u64>,
    pub(super) emitted: u64,
    /// Whether it is known to replay. Until then, the ids of the last tuples that were given up.
    pub(super) replays: bool,
    pub(super) given_up: HashSet<u64>,
}

impl<O: Codec> SpoutCollector<O> {
    pub(super) fn new(emitter: Emitter<O>) -> Self {
        Self {
            emitter,
            pending: Pending::new(),
            unfollowed: Vec::new(),
            emitted: 0,
            replays: false,
            given_up: HashSet::new(),
        }
    }

    /// Emits a tuple to the default stream, and forgets it.
    #[inline]
    pub fn emit(&mut self, tuple: O) -> Result<(), Stopped> {
        self.emitter.push(tuple, |_| Lineage::Untracked)?;
        self.conclude(None)
    }

    /// Like [`emit`](Self::emit), to a named stream.
    pub fn emit_to<T: Codec>(&mut self, stream: Stream<T>, tuple: T) -> Result<(), Stopped> {
        self.emitter.push_to(stream, None, tuple, |_| Lineage::Untracked)?;
        self.conclude(None)
    }

    /// Emits a tuple to the default stream. Later, either [`ack`](crate::harness::Spout::ack) or
    /// [`fail`](crate::harness::Spout::fail) is called with `id`, once, unless the topology is stopped first.
    ///
    /// Without [ackers](crate::harness::TopologyConfig::ackers) it is acked at once, and its failure stops the topology.
    #[inline]
    pub fn emit_tracked(&mut self, tuple: O, id: u64) -> Result<(), Stopped> {
        let mut root = self.root(id);
        self.emitter.push(tuple, |rng| root.branch(rng))?;
        self.conclude(Some(root))
    }

    /// Like [`emit_tracked`](Self::emit_tracked), to a named stream.
    pub fn emit_tracked_to<T: Codec>(&mut self, stream: Stream<T>, tuple: T, id: u64) -> Result<(), Stopped> {
        let mut root = self.root(id);
        self.emitter.push_to(stream, None, tuple, |rng| root.branch(rng))?;
        self.conclude(Some(root))
    }

    /// Like [`emit_to`](Self::emit_to), for one task of a bolt with a [direct](crate::harness::Grouping::direct)
    /// grouping. [`TaskContext::tasks_of`](super::TaskContext::tasks_of) has the ids. Any other id fails this task.
    pub fn emit_direct<T: Codec>(&mut self, stream: Stream<T>, task: TaskId, tuple: T) -> Result<(), Stopped> {
        self.emitter.push_to(stream, Some(task), tuple, |_| Lineage::Untracked)?;
        self.conclude(None)
    }

    /// Like [`emit_direct`](Self::emit_direct), and [tracked](Self::emit_tracked).
    pub fn emit_direct_tracked<T: Codec>(
        &mut self,
        stream: Stream<T>,
        task: TaskId,
        tuple: T,
        id: u64,
    ) -> Result<(), Stopped> {
        let mut root = self.root(id);
        self.emitter.push_to(stream, Some(task), tuple, |rng| root.branch(rng))?;
        self.conclude(Some(root))
    }

    /// Promises that no later tuple of this task is earlier than `time`, in event time. That closes the
    /// [windows](super::Windows::by_time) downstream that end by then. A time that is not above the last is ignored.
    ///
    /// It is cheap enough to call for every tuple, since it is sent only when it can close a window.
    /// [`Next::Done`](super::Next::Done) counts as the greatest time.
    #[inline]
    pub fn emit_progress(&mut self, time: u64) -> Result<(), Stopped> {
        self.emitter.send_progress(time)?;
        self.emitter.send_full()
    }

    /// Sends what has gathered. Only a spout that is about to block needs this.
    pub fn flush(&mut self) -> Result<(), Stopped> {
        self.emitter.flush_fully()
    }

    /// Tells the bolts to skip the tuples that were given up, if replays take their place.
    #[cold]
    pub(super) fn announce_settled(&self) {
        let (state, cell) = (&self.emitter.state, &self.emitter.cell);
        if state.plan.config.skips_timed_out.unwrap_or(self.replays) {
            cell.vitals(|vitals| vitals.settled = Some(self.pending.settled()));
            state.note_settled(cell.name.id(), self.pending.settled());
            state.announce_news();
        }
    }

    #[inline]
    fn root(&mut self, id: u64) -> Root {
        Root { id, root: self.emitter.has_ackers().then(|| self.pending.next_root()), edges: 0 }
    }

    #[inline(always)]
    fn conclude(&mut self, tracked: Option<Root>) -> Result<(), Stopped> {
        self.emitted += 1;
        match tracked {
            Some(Root { id, root: Some(root), edges }) => {
                self.pending.insert(id);
                if !self.given_up.is_empty() && self.given_up.contains(&id) {
                    (self.replays, self.given_up) = (true, HashSet::new());
                    self.announce_settled();
                }
                let spout = self.emitter.cell.name.id();
                self.emitter.push_ack(Ack { root, edges, kind: AckKind::Emitted { spout } });
            }
            Some(Root { id, .. }) => self.unfollowed.push(id),
            None => {}
        }
        self.emitter.send_full()
    }
}

/// A tracked tuple while it is being emitted.
struct Root {
    id: u64,
    root: Option<u64>,
    edges: u64,
}

impl Root {
    #[inline]
    fn branch(&mut self, rng: &mut Rng) -> Lineage {
        self.root
            .map_or(Lineage::Unfollowed, |root| Lineage::One(Branch { root, edge: new_edge(rng, &mut self.edges) }))
    }
}

impl<O> fmt::Debug for SpoutCollector<O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SpoutCollector").field("task", &self.emitter.cell.name).finish_non_exhaustive()
    }
}
