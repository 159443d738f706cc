//! Keeps a window bolt's tuples, and calls it when a window closes.

use super::{Anchor, Bolt, Collector, State, TaskContext, Window, WindowBolt, Windows};
use crate::harness::flow::events::Warning;
use crate::harness::flow::lineage::Lineage;
use crate::harness::model::codec::List;
use crate::harness::model::error::TaskResult;
use crate::harness::model::meters::Counter;
use crate::harness::model::stream::Stream;
use crate::harness::model::window::Shape;
use std::collections::BTreeMap;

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

    fn pass_on_late(&mut self, tuple: W::Input, out: &mut Collector<W::Output>) -> TaskResult {
        self.late.add(1);
        if !self.has_late_subscriber {
            let (events, task) = (&out.emitter.state.events, &out.emitter.cell.name);
            events.warn_of(Warning::LateTuple, &format_args!("task {task} drops a late tuple, which no bolt takes"));
        }
        Ok(out.emit_to(Stream::LATE, tuple)?)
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
            return self.pass_on_late(tuple, out);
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
