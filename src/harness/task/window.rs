//! Bolts that take their tuples a window at a time.

use super::{Anchor, Bolt, Collector, State, TaskContext};
use crate::harness::flow::lineage::Lineage;
use crate::harness::model::codec::{Codec, List};
use crate::harness::model::component::Shape;
use crate::harness::model::error::TaskResult;
use crate::harness::model::hash::spread;
use crate::harness::model::meters::Counter;
use crate::harness::model::stream::{Grouping, Rule, Stream};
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
    pub(super) start: u64,
    pub(super) end: u64,
    pub(super) panes: btree_map::Range<'a, u64, List<T>>,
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
/// The harness keeps each tuple until its last window has closed, in checkpoints too. A tuple whose windows all end by
/// the spouts' progress goes to [`Stream::LATE`](crate::harness::Stream::LATE), and is counted as `late`. If no bolt
/// takes that stream, it is an error under the bolt's [`ErrorPolicy`](crate::harness::ErrorPolicy). A tuple that an
/// acker follows stops the topology, since its replay would miss its window or count twice.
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

    /// Processes a window that has closed, in the order of their starts.
    ///
    /// If a result goes on to another window by time, give it the time `window.end() - 1`. An earlier one may be late.
    fn execute(&mut self, window: Window<Self::Input>, out: &mut Collector<Self::Output>) -> TaskResult;

    /// As [`Bolt::tick`](super::Bolt::tick).
    fn tick(&mut self, out: &mut Collector<Self::Output>) -> TaskResult {
        Ok(())
    }

    /// As [`Bolt::checkpoint_state`](super::Bolt::checkpoint_state), for what it keeps from one window to the next.
    fn checkpoint_state(&mut self, state: &mut State) -> TaskResult {
        Ok(())
    }

    /// As [`Bolt::finish`](super::Bolt::finish), after the last window.
    fn finish(&mut self, out: &mut Collector<Self::Output>) -> TaskResult {
        Ok(())
    }

    /// As [`Bolt::cleanup`](super::Bolt::cleanup).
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
    /// What the spouts have promised. Every window that ends by then has closed.
    progress: u64,
    /// In a burst of windows, the start of the next.
    next_start: Option<u64>,
    late: Counter,
    has_late_subscriber: bool,
    /// Whether it has had a tuple that was tracked without ackers.
    has_unfollowed: bool,
}

impl<W: WindowBolt> Windowed<W> {
    pub fn new(bolt: W, windows: Windows<W::Input>) -> Self {
        let (panes, late, pane_len) = (BTreeMap::new(), Counter::default(), windows.shape.pane());
        Self {
            bolt,
            pane_len,
            windows,
            panes,
            progress: 0,
            next_start: None,
            late,
            has_late_subscriber: false,
            has_unfollowed: false,
        }
    }

    /// Closes the first window that ends by `time`, and says whether there was one.
    ///
    /// The greatest time closes all that have tuples. But it ends only this input and promises nothing, so a tuple of
    /// the next run is not late for them.
    fn close_next(&mut self, time: u64, out: &mut Collector<W::Output>) -> TaskResult<bool> {
        let shape = self.windows.shape;
        let first_open = self.next_start.take().unwrap_or(shape.first_start(self.progress));
        // It jumps over empty windows, however many there are.
        let start = self.panes.keys().next().map(|&pane| shape.first_start(pane).max(first_open));
        let Some(start) = start.filter(|start| start.saturating_add(shape.size) <= time) else {
            self.progress = self.progress.max(if time < u64::MAX { time } else { 0 });
            return Ok(false);
        };
        self.close(start, out)?;
        self.next_start = Some(start.saturating_add(shape.slide));
        while let Some(pane) =
            self.panes.first_entry().filter(|pane| *pane.key() <= start.saturating_add(shape.slide - 1))
        {
            pane.remove();
        }
        Ok(true)
    }

    fn close(&mut self, start: u64, out: &mut Collector<W::Output>) -> TaskResult {
        let size = self.windows.shape.size;
        let panes = self.panes.range(start..=start.saturating_add(size - 1));
        // The window stands in for a tuple, whose failure is that of all of its own.
        (out.current, out.origin) = (Some(Anchor::new(self.lineage())), None);
        let window = Window { start, end: start.saturating_add(size), panes };
        self.bolt.execute(window, out).or_else(|cause| out.fail_or_pass_on(cause))?;
        out.current = None;
        Ok(())
    }

    fn lineage(&self) -> Lineage {
        if self.has_unfollowed { Lineage::Unfollowed } else { Lineage::Untracked }
    }

    fn pass_on_late(&mut self, tuple: W::Input, time: u64, out: &mut Collector<W::Output>) -> TaskResult {
        self.late.add(1);
        if self.has_late_subscriber {
            return Ok(out.emit_to(Stream::LATE, tuple)?);
        }
        let progress = self.progress;
        let cause =
            format!("a tuple of time {time} is late, after the progress {progress}, and no bolt takes `Stream::LATE`");
        out.fail_or_pass_on(cause.into())
    }

    /// A key's restored tuples have to be where its new ones will go, or two tasks would each close a part of its window.
    fn check_keys(&self, context: &TaskContext) -> TaskResult {
        let inputs = context.plan.component_of(context.task.id()).inputs.iter();
        let hashes = inputs.map(|input| match input.grouping.downcast_ref::<Grouping<W::Input>>() {
            Some(Grouping(Rule::Fields(hash))) => Some(hash),
            _ => None,
        });
        // Any other grouping may have brought any tuple.
        let Some(hashes) = hashes.collect::<Option<Vec<_>>>() else { return Ok(()) };
        let (index, tasks) = (context.task.index(), context.parallelism());
        let is_own = |tuple| hashes.iter().any(|hash| spread(hash(tuple), tasks) == index);
        if self.panes.values().flat_map(|pane| pane.iter()).all(is_own) {
            return Ok(());
        }
        Err("its restored windows have keys that now go to another task: the keys or their hashes have changed".into())
    }
}

impl<W: WindowBolt> Bolt for Windowed<W> {
    type Input = W::Input;
    type Output = W::Output;

    fn prepare(&mut self, context: &TaskContext) -> TaskResult {
        if self.windows.time_of.is_some() {
            self.late = context.counter("late")?;
            let subscribers = context.plan.subscribers(context.task.id(), Stream::<()>::LATE.name());
            self.has_late_subscriber = !subscribers.is_empty();
        }
        self.check_keys(context)?;
        self.bolt.prepare(context)
    }

    fn execute(&mut self, tuple: W::Input, out: &mut Collector<W::Output>) -> TaskResult {
        // A replay would come too late for its window, or be in one twice.
        match out.current.as_ref().map(|anchor| &anchor.lineage) {
            Some(Lineage::Unfollowed) => self.has_unfollowed = true,
            Some(lineage) if lineage.is_tracked() => {
                let cause =
                    "windows are not exact under acking, so give the topology `checkpoints` in place of `ackers`";
                return Err(out.emitter.state.fail(&out.emitter.cell, cause).into());
            }
            _ => {}
        }
        let time = self.windows.time_of.as_ref().map_or(self.progress, |time_of| time_of(&tuple));
        if time < self.windows.shape.first_start(self.progress) {
            return self.pass_on_late(tuple, time, out);
        }
        self.panes.entry(time - time % self.pane_len).or_default().push(tuple);
        while self.windows.time_of.is_none() && self.close_next(time + 1, out)? {}
        Ok(())
    }

    fn tick(&mut self, out: &mut Collector<W::Output>) -> TaskResult {
        self.bolt.tick(out)
    }

    fn on_progress(&mut self, time: u64, out: &mut Collector<W::Output>) -> TaskResult {
        out.has_more_windows = self.windows.time_of.is_some() && self.close_next(time, out)?;
        Ok(())
    }

    fn checkpoint_state(&mut self, state: &mut State) -> TaskResult {
        let shape = (self.windows.time_of.is_some(), self.windows.shape.size, self.windows.shape.slide);
        let mut stored = shape;
        state.refuse_rescaling("its windows are")?;
        state.keep("__window shape", &mut stored)?;
        if stored != shape {
            let (by_time, size, slide) = stored;
            let kind = if by_time { "time" } else { "count" };
            return Err(format!("the checkpoint has windows by {kind} of size {size} and slide {slide}").into());
        }
        state.keep("__window progress", &mut self.progress)?;
        state.keep("__window panes", &mut self.panes)?;
        self.bolt.checkpoint_state(state)
    }

    fn end_of_input(&mut self, out: &mut Collector<W::Output>) -> TaskResult {
        // By time, the greatest progress has closed them.
        if self.windows.time_of.is_some() {
            return Ok(());
        }
        // By count, one short window takes the tuples that have been in none. Later tuples start a new one.
        let Shape { size, slide } = self.windows.shape;
        let start = self.windows.shape.first_start(self.progress);
        let has_new_tuples = start == 0 || self.progress > start - slide + size;
        if has_new_tuples && !self.panes.is_empty() {
            self.close(start, out)?;
        }
        self.panes.clear();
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
