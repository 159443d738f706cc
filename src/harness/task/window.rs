//! Bolts that take their tuples a window at a time.

use super::anchor::descend_from_all;
use super::{Anchor, Bolt, Collector, State, TaskContext};
use crate::harness::model::codec::{Codec, List};
use crate::harness::model::error::TaskResult;
use crate::harness::model::meters::Counter;
use crate::harness::model::stream::Stream;
use crate::harness::model::window::Shape;
use std::collections::{BTreeMap, btree_map};
use std::fmt;
use std::sync::Arc;

/// How a [`WindowBolt`]'s tuples are put into windows.
///
/// Windows *tumble* by default: each starts where the last one ends. With [`every`](Self::every) they *slide*, and
/// overlap. The first starts at zero.
///
/// ```
/// use taskwire::harness::Windows;
///
/// let hundreds = Windows::<String>::by_count(100);
/// let last_minute = Windows::by_time(60, |(second, _): &(u64, String)| *second).every(10);
/// ```
#[must_use]
pub struct Windows<T> {
    pub(in crate::harness) shape: Shape,
    pub(in crate::harness) time_of: Option<TimeOf<T>>,
}

type TimeOf<T> = Arc<dyn Fn(&T) -> u64 + Send + Sync>;

impl<T> Windows<T> {
    /// Each window has this many tuples, in the order in which the task gets them.
    pub fn by_count(size: u64) -> Self {
        Self { shape: Shape { size, slide: size }, time_of: None }
    }

    /// Each window covers this much event time, in the unit of `time_of`. It closes when the
    /// [progress](super::SpoutCollector::emit_progress) of every spout upstream has reached its end.
    pub fn by_time(size: u64, time_of: impl Fn(&T) -> u64 + Send + Sync + 'static) -> Self {
        Self { time_of: Some(Arc::new(time_of)), ..Self::by_count(size) }
    }

    /// Starts a window every `slide` tuples or units of time: at most the size, and at least a 65,536th of it.
    pub fn every(mut self, slide: u64) -> Self {
        self.shape.slide = slide;
        self
    }
}

impl<T> Clone for Windows<T> {
    fn clone(&self) -> Self {
        Self { shape: self.shape, time_of: self.time_of.clone() }
    }
}

impl<T> fmt::Debug for Windows<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Shape { size, slide }, by_time) = (self.shape, self.time_of.is_some());
        f.debug_struct("Windows").field("by_time", &by_time).field("size", &size).field("slide", &slide).finish()
    }
}

/// The tuples of one window. There is at least one.
#[derive(Debug)]
pub struct Window<'a, T> {
    start: u64,
    end: u64,
    panes: btree_map::Range<'a, u64, List<T>>,
}

impl<'a, T> Window<'a, T> {
    /// The earliest time in it, or the number of its first tuple, from zero.
    pub fn start(&self) -> u64 {
        self.start
    }

    /// Its start plus its size, which is the first time or number that is not in it. At most `u64::MAX`.
    pub fn end(&self) -> u64 {
        self.end
    }

    /// The number of its tuples.
    #[expect(clippy::len_without_is_empty, reason = "it is never empty")]
    pub fn len(&self) -> usize {
        self.panes.clone().map(|(_, pane)| pane.len()).sum()
    }

    /// Its tuples. By count they are in their order of arrival. By time they are not sorted.
    pub fn iter(&self) -> impl Iterator<Item = &'a T> + Clone + use<'a, T> {
        self.panes.clone().flat_map(|(_, pane)| pane.iter())
    }
}

/// A bolt that is called for each window, and not for each tuple. Add it with
/// [`window_bolt`](crate::harness::TopologyBuilder::window_bolt).
///
/// The harness keeps each tuple until its last window has closed, in checkpoints too, and acks it then. A tuple whose
/// windows have all closed goes to [`Stream::LATE`], and is counted as `late`.
///
/// ```
/// use taskwire::harness::{Collector, TaskResult, Window, WindowBolt};
///
/// struct Mean;
///
/// impl WindowBolt for Mean {
///     type Input = f64;
///     type Output = f64;
///
///     fn execute(&mut self, window: Window<f64>, out: &mut Collector<f64>) -> TaskResult {
///         Ok(out.emit(window.iter().sum::<f64>() / window.len() as f64)?)
///     }
/// }
/// ```
#[expect(unused_variables, reason = "the names document the arguments")]
pub trait WindowBolt: 'static {
    /// The tuples that it takes.
    type Input: Codec;
    /// The tuples of its default stream.
    type Output: Codec;

    /// Called first.
    fn prepare(&mut self, context: &TaskContext) -> TaskResult {
        Ok(())
    }

    /// Processes a window that has closed, in the order of their starts. What it emits is anchored to all of the
    /// window's tuples, and [`reject`](Collector::reject) fails them all.
    fn execute(&mut self, window: Window<Self::Input>, out: &mut Collector<Self::Output>) -> TaskResult;

    /// As [`Bolt::tick`].
    fn tick(&mut self, out: &mut Collector<Self::Output>) -> TaskResult {
        Ok(())
    }

    /// As [`Bolt::state`], for what it keeps from one window to the next.
    fn state(&mut self, state: &mut State) -> TaskResult {
        Ok(())
    }

    /// As [`Bolt::finish`], after the last window.
    fn finish(&mut self, out: &mut Collector<Self::Output>) -> TaskResult {
        Ok(())
    }

    /// As [`Bolt::cleanup`].
    fn cleanup(&mut self) -> TaskResult {
        Ok(())
    }
}

/// Makes a plain bolt of a window bolt. By count, a tuple's number stands for its time.
pub struct Windowed<W: WindowBolt> {
    bolt: W,
    windows: Windows<W::Input>,
    pane_len: u64,
    /// The tuples of the open windows, by the start of their pane.
    panes: BTreeMap<u64, List<W::Input>>,
    /// Those of the tracked ones, likewise.
    anchors: BTreeMap<u64, Vec<Anchor>>,
    /// Every window that ends by then has closed.
    progress: u64,
    late: Counter,
}

impl<W: WindowBolt> Windowed<W> {
    pub fn new(bolt: W, windows: Windows<W::Input>) -> Self {
        let (panes, anchors, late) = Default::default();
        Self { bolt, pane_len: windows.shape.pane(), windows, panes, anchors, progress: 0, late }
    }

    /// Closes the windows that end by `time`. The greatest time closes all.
    fn advance(&mut self, time: u64, out: &mut Collector<W::Output>) -> TaskResult {
        let shape = self.windows.shape;
        let mut first_open = shape.first_start(self.progress);
        // It jumps over empty windows, however many there are.
        while let Some(start) = self.panes.keys().next().map(|&pane| shape.first_start(pane).max(first_open))
            && start.saturating_add(shape.size) <= time
        {
            self.close(start, out)?;
            first_open = start.saturating_add(shape.slide);
            self.release_through(start.saturating_add(shape.slide - 1), out);
        }
        self.progress = self.progress.max(time);
        Ok(())
    }

    fn close(&mut self, start: u64, out: &mut Collector<W::Output>) -> TaskResult {
        let size = self.windows.shape.size;
        let panes = start..=start.saturating_add(size - 1);
        // The window counts as a tuple that is anchored to all of its own.
        let parents = self.anchors.range_mut(panes.clone()).flat_map(|(_, anchors)| anchors);
        (out.current, out.origin) = (Some(Anchor::new(descend_from_all(parents, &mut out.emitter.rng))), None);
        let window = Window { start, end: start.saturating_add(size), panes: self.panes.range(panes) };
        self.bolt.execute(window, out).or_else(|cause| out.excuse(cause))?;
        out.ack_current_uncounted();
        Ok(out.emitter.send_full()?)
    }

    fn release_through(&mut self, last: u64, out: &mut Collector<W::Output>) {
        while let Some(pane) = self.panes.first_entry().filter(|pane| *pane.key() <= last) {
            let (start, _) = pane.remove_entry();
            self.anchors.remove(&start).into_iter().flatten().for_each(|anchor| out.ack(anchor));
        }
    }
}

impl<W: WindowBolt> Bolt for Windowed<W> {
    type Input = W::Input;
    type Output = W::Output;

    fn prepare(&mut self, context: &TaskContext) -> TaskResult {
        if self.windows.time_of.is_some() {
            self.late = context.counter("late")?;
        }
        self.bolt.prepare(context)
    }

    fn execute(&mut self, tuple: W::Input, out: &mut Collector<W::Output>) -> TaskResult {
        let time = self.windows.time_of.as_ref().map_or(self.progress, |time_of| time_of(&tuple));
        if self.progress == u64::MAX || time < self.windows.shape.first_start(self.progress) {
            self.late.add(1);
            return Ok(out.emit_to(Stream::LATE, tuple)?);
        }
        let (pane, anchor) = (time - time % self.pane_len, out.hold());
        self.panes.entry(pane).or_default().push(tuple);
        if anchor.lineage.is_tracked() {
            self.anchors.entry(pane).or_default().push(anchor);
        }
        if self.windows.time_of.is_none() { self.advance(time + 1, out) } else { Ok(()) }
    }

    fn tick(&mut self, out: &mut Collector<W::Output>) -> TaskResult {
        self.bolt.tick(out)
    }

    fn progress(&mut self, time: u64, out: &mut Collector<W::Output>) -> TaskResult {
        if self.windows.time_of.is_some() { self.advance(time, out) } else { Ok(()) }
    }

    fn state(&mut self, state: &mut State) -> TaskResult {
        let shape = (self.windows.time_of.is_some(), self.windows.shape.size, self.windows.shape.slide);
        let mut stored = shape;
        state.keep("__window shape", &mut stored)?;
        if stored != shape {
            let (by_time, size, slide) = stored;
            let kind = if by_time { "time" } else { "count" };
            return Err(format!("the checkpoint has windows by {kind} of size {size} and slide {slide}").into());
        }
        state.keep("__window progress", &mut self.progress)?;
        state.keep("__window panes", &mut self.panes)?;
        self.bolt.state(state)
    }

    fn end_of_input(&mut self, out: &mut Collector<W::Output>) -> TaskResult {
        if self.windows.time_of.is_some() {
            return self.advance(u64::MAX, out);
        }
        // By count, one short window takes the tuples that have been in none. Replays then start a new one.
        let Shape { size, slide } = self.windows.shape;
        let start = self.windows.shape.first_start(self.progress);
        let has_new_tuples = start == 0 || self.progress > start - slide + size;
        if has_new_tuples && !self.panes.is_empty() {
            self.close(start, out)?;
        }
        self.release_through(u64::MAX, out);
        self.progress = 0;
        Ok(())
    }

    fn finish(&mut self, out: &mut Collector<W::Output>) -> TaskResult {
        self.bolt.finish(out)
    }

    fn cleanup(&mut self) -> TaskResult {
        self.bolt.cleanup()
    }
}
