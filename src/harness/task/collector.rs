//! What spouts and bolts emit through.

use super::emitter::Emitter;
use super::expiring::Expiring;
use super::tracking::{Ack, AckKind};
use crate::TaskId;
use crate::harness::flow::lineage::{Branch, Lineage};
use crate::harness::model::codec::Codec;
use crate::harness::model::error::Stopped;
use crate::harness::model::report::TaskName;
use crate::harness::model::stream::Stream;
use fastrand::Rng;
use std::fmt;

/// Takes a spout's tuples. `O` is the type of its default stream.
///
/// Tuples gather in batches, which leave when they are full, after a short run of calls, and before the executor waits
/// for anything. An emit waits while a target has no room, and fails only when the topology is stopping. Emitting to a
/// stream that the component has not declared fails the task.
pub struct SpoutCollector<O> {
    pub(super) emitter: Emitter<O>,
    /// The spout's id for each root.
    pub(super) pending: Expiring<u64>,
    /// Tracked tuples that count as processed already, since there are no ackers.
    pub(super) unfollowed: Vec<u64>,
    pub(super) emitted: u64,
}

impl<O: Codec> SpoutCollector<O> {
    pub(super) fn new(emitter: Emitter<O>) -> Self {
        Self { emitter, pending: Expiring::default(), unfollowed: Vec::new(), emitted: 0 }
    }

    /// Emits a tuple to the default stream, and forgets it.
    #[inline]
    pub fn emit(&mut self, tuple: O) -> Result<(), Stopped> {
        self.emitter.push(tuple, |_| Lineage::Untracked)?;
        self.conclude(None)
    }

    /// Like [`emit`](Self::emit), to a named stream.
    pub fn emit_to<T: Codec>(&mut self, stream: Stream<T>, tuple: T) -> Result<(), Stopped> {
        self.emitter.push_to(stream, tuple, |_| Lineage::Untracked)?;
        self.conclude(None)
    }

    /// Emits a tuple to the default stream. Later, either [`ack`](crate::harness::Spout::ack) or
    /// [`fail`](crate::harness::Spout::fail) is called with `id`, once, unless the topology is stopped first.
    #[inline]
    pub fn emit_tracked(&mut self, tuple: O, id: u64) -> Result<(), Stopped> {
        let mut root = self.root(id);
        self.emitter.push(tuple, |rng| root.branch(rng))?;
        self.conclude(Some(root))
    }

    /// Like [`emit_tracked`](Self::emit_tracked), to a named stream.
    pub fn emit_tracked_to<T: Codec>(&mut self, stream: Stream<T>, tuple: T, id: u64) -> Result<(), Stopped> {
        let mut root = self.root(id);
        self.emitter.push_to(stream, tuple, |rng| root.branch(rng))?;
        self.conclude(Some(root))
    }

    /// Sends what has gathered. Only a spout that is about to block needs this.
    pub fn flush(&mut self) -> Result<(), Stopped> {
        self.emitter.flush()
    }

    #[inline]
    fn root(&mut self, id: u64) -> Root {
        Root { id, root: self.emitter.has_ackers().then(|| self.emitter.rng.u64(..)), edges: 0 }
    }

    #[inline]
    fn conclude(&mut self, tracked: Option<Root>) -> Result<(), Stopped> {
        self.emitted += 1;
        match tracked {
            Some(Root { id, root: Some(root), edges }) => {
                self.pending.insert(root, id);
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
        self.root.map_or(Lineage::Untracked, |root| Lineage::One(Branch { root, edge: new_edge(rng, &mut self.edges) }))
    }
}

#[inline]
fn new_edge(rng: &mut Rng, opened: &mut u64) -> u64 {
    let edge = rng.u64(..);
    *opened ^= edge;
    edge
}

/// A tuple that a bolt has yet to ack or fail. See [`Collector::hold`].
///
/// If it is dropped instead, the spout tuples that it descends from time out.
#[derive(Debug)]
#[must_use = "a held tuple times out unless it is acked"]
pub struct Anchor {
    lineage: Lineage,
    /// The XOR of the edges to the tuples that are anchored to it.
    children: u64,
}

impl Anchor {
    pub(super) fn new(lineage: Lineage) -> Self {
        Self { lineage, children: 0 }
    }
}

/// The lineage of a new child of `anchors`.
#[inline]
fn descend(anchors: &mut [Anchor], rng: &mut Rng) -> Lineage {
    match anchors {
        [] | [Anchor { lineage: Lineage::Untracked, .. }] => Lineage::Untracked,
        [Anchor { lineage: Lineage::One(parent), children }] => {
            Lineage::One(Branch { root: parent.root, edge: new_edge(rng, children) })
        }
        _ => {
            let mut branches = Vec::new();
            for anchor in anchors {
                let edge = new_edge(rng, &mut anchor.children);
                branches.extend(anchor.lineage.branches().iter().map(|parent| Branch { root: parent.root, edge }));
            }
            Lineage::merged(branches)
        }
    }
}

/// Takes a bolt's tuples and acks. `O` is the type of its default stream.
///
/// It batches, waits and fails as a [`SpoutCollector`] does.
pub struct Collector<O> {
    pub(super) emitter: Emitter<O>,
    /// The tuple that is being executed, until it is held or rejected.
    pub(super) current: Option<Anchor>,
    /// Its source task, and the number of its stream there.
    pub(super) origin: Option<(TaskId, usize)>,
}

impl<O: Codec> Collector<O> {
    pub(super) fn new(emitter: Emitter<O>) -> Self {
        Self { emitter, current: None, origin: None }
    }

    /// The task that emitted the tuple that is being executed. `None` outside `execute`.
    pub fn source(&self) -> Option<&TaskName> {
        self.origin.map(|(source, _)| self.emitter.state.plan.name_of(source))
    }

    /// The name of the stream of the tuple that is being executed. `None` outside `execute`.
    pub fn stream(&self) -> Option<&str> {
        let (source, stream) = self.origin?;
        Some(self.emitter.state.plan.component_of(source).streams.get(stream)?.name)
    }

    /// Emits a tuple to the default stream, anchored to the tuple that is being executed, if there is one.
    #[inline]
    pub fn emit(&mut self, tuple: O) -> Result<(), Stopped> {
        self.emitter.push(tuple, |rng| descend(self.current.as_mut_slice(), rng))?;
        self.emitter.send_full()
    }

    /// Like [`emit`](Self::emit), to a named stream.
    pub fn emit_to<T: Codec>(&mut self, stream: Stream<T>, tuple: T) -> Result<(), Stopped> {
        self.emitter.push_to(stream, tuple, |rng| descend(self.current.as_mut_slice(), rng))?;
        self.emitter.send_full()
    }

    /// Emits a tuple that is anchored to exactly these: if it fails, they all do. With none it is untracked.
    pub fn emit_anchored<T: Codec>(
        &mut self,
        stream: Stream<T>,
        tuple: T,
        anchors: &mut [Anchor],
    ) -> Result<(), Stopped> {
        self.emitter.push_to(stream, tuple, |rng| descend(anchors, rng))?;
        self.emitter.send_full()
    }

    /// Takes over the tuple that is being executed, to [`ack`](Self::ack) or [`fail`](Self::fail) it in a later call.
    ///
    /// From here on [`emit`](Self::emit) does not anchor to it. If there is no such tuple, the anchor stands for none.
    pub fn hold(&mut self) -> Anchor {
        self.current.take().unwrap_or(Anchor::new(Lineage::Untracked))
    }

    /// Fails the tuple that is being executed.
    pub fn reject(&mut self) {
        if let Some(anchor) = self.current.take() {
            self.fail(anchor);
        }
    }

    /// Acks a held tuple. Its spout is told once all that is anchored to it has been acked too.
    #[inline]
    pub fn ack(&mut self, anchor: Anchor) {
        if anchor.lineage.is_tracked() {
            self.report(&anchor, AckKind::Acked);
            self.emitter.count_ack();
        }
    }

    /// Fails a held tuple, and with it every spout tuple that it descends from.
    pub fn fail(&mut self, anchor: Anchor) {
        self.report(&anchor, AckKind::Failed);
        self.emitter.count_failure();
    }

    /// Sends what has gathered. Only a bolt that is about to block needs this.
    pub fn flush(&mut self) -> Result<(), Stopped> {
        self.emitter.flush()
    }

    #[inline]
    fn report(&mut self, anchor: &Anchor, kind: AckKind) {
        for branch in anchor.lineage.branches() {
            self.emitter.push_ack(Ack { root: branch.root, edges: branch.edge ^ anchor.children, kind });
        }
    }
}

impl<O> fmt::Debug for SpoutCollector<O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SpoutCollector").field("task", &self.emitter.cell.name).finish_non_exhaustive()
    }
}

impl<O> fmt::Debug for Collector<O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Collector").field("task", &self.emitter.cell.name).finish_non_exhaustive()
    }
}
