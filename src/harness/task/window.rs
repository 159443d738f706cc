//! Bolts that take their tuples a window at a time.

use super::{Collector, State, TaskContext};
use crate::harness::model::codec::{Codec, List};
use crate::harness::model::error::TaskResult;
use crate::harness::model::window::Shape;
use std::collections::btree_map;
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
/// the spouts' progress goes to [`Stream::LATE`](crate::harness::Stream::LATE), and is counted as `late`. A tuple that an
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
