//! What bolts emit through.

use super::emitter::Emitter;
use super::pending::Settled;
use super::tracking::{Ack, AckKind, Anchor, descend};
use crate::TaskId;
use crate::harness::flow::lineage::Lineage;
use crate::harness::model::codec::Codec;
use crate::harness::model::config::OnError;
use crate::harness::model::error::{BoxError, Stopped, TaskResult};
use crate::harness::model::event::Event;
use crate::harness::model::report::TaskName;
use crate::harness::model::stream::Stream;
use std::fmt;

/// Takes a bolt's tuples and acks. `O` is the type of its default stream.
///
/// It batches, waits and fails as a [`SpoutCollector`](super::SpoutCollector) does.
///
/// ```
/// use taskwire::harness::{Anchor, Bolt, Collector, Stream, TaskResult};
///
/// /// Adds up each two numbers. If a sum fails, both of its numbers do.
/// struct Pairs(Option<(u64, Anchor)>);
///
/// impl Bolt for Pairs {
///     type Input = u64;
///     type Output = u64;
///
///     fn execute(&mut self, number: u64, out: &mut Collector<u64>) -> TaskResult {
///         let Some((first, anchor)) = self.0.take() else {
///             self.0 = Some((number, out.hold()));
///             return Ok(());
///         };
///         let mut both = [anchor, out.hold()];
///         out.emit_anchored(Stream::DEFAULT, first + number, &mut both)?;
///         both.into_iter().for_each(|anchor| out.ack(anchor));
///         Ok(())
///     }
/// }
/// ```
pub struct Collector<O> {
    pub(super) emitter: Emitter<O>,
    /// The tuple that is being executed, until it is held or rejected.
    pub(super) current: Option<Anchor>,
    /// Its source task, and the number of its stream there.
    pub(super) origin: Option<(TaskId, usize)>,
    pub(super) settled: Settled,
    /// A window bolt has more windows to close for the progress that it was told, so it has to be told again.
    pub(super) has_more_windows: bool,
}

impl<O: Codec> Collector<O> {
    pub(super) fn new(emitter: Emitter<O>) -> Self {
        Self { emitter, current: None, origin: None, settled: Settled::default(), has_more_windows: false }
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
        self.emitter.push_to(stream, None, tuple, |rng| descend(self.current.as_mut_slice(), rng))?;
        self.emitter.send_full()
    }

    /// Emits a tuple that is anchored to exactly these: if it fails, they all do. With none it is untracked.
    pub fn emit_anchored<T: Codec>(
        &mut self,
        stream: Stream<T>,
        tuple: T,
        anchors: &mut [Anchor],
    ) -> Result<(), Stopped> {
        self.emitter.push_to(stream, None, tuple, |rng| descend(anchors, rng))?;
        self.emitter.send_full()
    }

    /// Like [`emit_to`](Self::emit_to), for one task of a bolt with a [direct](crate::harness::Grouping::direct)
    /// grouping. [`TaskContext::tasks_of`](super::TaskContext::tasks_of) has the ids. Any other id fails this task.
    pub fn emit_direct<T: Codec>(&mut self, stream: Stream<T>, task: TaskId, tuple: T) -> Result<(), Stopped> {
        self.emitter.push_to(stream, Some(task), tuple, |rng| descend(self.current.as_mut_slice(), rng))?;
        self.emitter.send_full()
    }

    /// Like [`emit_direct`](Self::emit_direct), and [anchored](Self::emit_anchored) to exactly these.
    pub fn emit_direct_anchored<T: Codec>(
        &mut self,
        stream: Stream<T>,
        task: TaskId,
        tuple: T,
        anchors: &mut [Anchor],
    ) -> Result<(), Stopped> {
        self.emitter.push_to(stream, Some(task), tuple, |rng| descend(anchors, rng))?;
        self.emitter.send_full()
    }

    /// Takes over the tuple that is being executed, to [`ack`](Self::ack) or [`fail`](Self::fail) it in a later call.
    ///
    /// From here on [`emit`](Self::emit) does not anchor to it. If there is no such tuple, the anchor stands for none.
    pub fn hold(&mut self) -> Anchor {
        self.current.take().unwrap_or(Anchor::new(Lineage::Untracked))
    }

    /// [Fails](Self::fail) the tuple that is being executed.
    pub fn reject(&mut self) {
        if let Some(anchor) = self.current.take() {
            self.fail(anchor);
        }
    }

    /// Acks a held tuple. Its spout is told once all that is anchored to it has been acked too.
    #[inline]
    pub fn ack(&mut self, anchor: Anchor) {
        if anchor.lineage.is_tracked() {
            report(&mut self.emitter, &anchor, AckKind::Acked);
            self.emitter.count_ack();
        }
    }

    /// Fails a held tuple, and with it every spout tuple that it descends from.
    ///
    /// Without ackers those were acked already, and cannot be replayed. If any was tracked, the topology stops.
    pub fn fail(&mut self, anchor: Anchor) {
        report(&mut self.emitter, &anchor, AckKind::Failed);
        self.emitter.count_failure();
        if anchor.lineage.is_tracked() {
            self.emitter.end_run();
        } else if anchor.lineage == Lineage::Unfollowed {
            let cause = "it has failed a tracked tuple, which no spout can replay since the topology has no `ackers`";
            self.emitter.state.fail(&self.emitter.cell, cause);
        }
    }

    /// Sends what has gathered. Only a bolt that is about to block needs this.
    pub fn flush(&mut self) -> Result<(), Stopped> {
        self.emitter.flush_fully()
    }

    /// Fails the tuple that is being executed if that is the bolt's policy for an error, or else passes the error on.
    pub(super) fn fail_or_pass_on(&mut self, cause: BoxError) -> TaskResult {
        let (state, task) = (&self.emitter.state, &self.emitter.cell.name);
        if state.stop.is_set() || state.plan.component_of(task.id()).on_error != OnError::FailTuple {
            return Err(cause);
        }
        state.events.report(&Event::TupleFailed { task: task.clone(), cause: cause.into() });
        self.reject();
        Ok(())
    }

    /// Says whether there was a tracked tuple, which it does not count.
    #[inline(always)]
    pub(super) fn ack_current(&mut self) -> bool {
        let Some(anchor) = &self.current else { return false };
        let is_tracked = anchor.lineage.is_tracked();
        report(&mut self.emitter, anchor, AckKind::Acked);
        self.current = None;
        is_tracked
    }
}

#[inline(always)]
fn report<O: Codec>(emitter: &mut Emitter<O>, anchor: &Anchor, kind: AckKind) {
    for branch in anchor.lineage.branches() {
        emitter.push_ack(Ack { root: branch.root, edges: branch.edge ^ anchor.children, kind });
    }
}

impl<O> fmt::Debug for Collector<O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Collector").field("task", &self.emitter.cell.name).finish_non_exhaustive()
    }
}
