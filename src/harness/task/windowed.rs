//! Keeps a window bolt's tuples, and calls it when a window closes.

use super::anchor::descend_from_all;
use super::{Anchor, Bolt, Collector, State, TaskContext, Window, WindowBolt, Windows};
use crate::harness::flow::events::Warning;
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
    /// Those of the tracked ones, likewise, each with its tuple's place in the pane.
    anchors: BTreeMap<u64, Vec<(usize, Anchor)>>,
    /// Every window that ends by then has closed.
    progress: u64,
    late: Counter,
    has_late_subscriber: bool,
}

impl<W: WindowBolt> Windowed<W> {
    pub fn new(bolt: W, windows: Windows<W::Input>) -> Self {
        let (panes, anchors, late) = Default::default();
        Self {
            bolt,
            pane_len: windows.shape.pane(),
            windows,
            panes,
            anchors,
            progress: 0,
            late,
            has_late_subscriber: false,
        }
    }

    /// Closes the windows that end by `time`. The greatest time closes all that have tuples, and leaves the later ones
    /// for a replay, a restarted spout or the next run.
    fn advance(&mut self, time: u64, out: &mut Collector<W::Output>) -> TaskResult {
        let shape = self.windows.shape;
        let mut first_open = shape.first_start(self.progress);
        // It jumps over empty windows, however many there are.
        while let Some(start) = self.panes.keys().next().map(|&pane| shape.first_start(pane).max(first_open))
            && start.saturating_add(shape.size) <= time
        {
            self.close(start, out)?;
            (first_open, self.progress) = (start.saturating_add(shape.slide), start.saturating_add(shape.size));
            self.release_through(start.saturating_add(shape.slide - 1), out);
        }
        if time < u64::MAX {
            self.progress = self.progress.max(time);
        }
        Ok(())
    }

    fn close(&mut self, start: u64, out: &mut Collector<W::Output>) -> TaskResult {
        let size = self.windows.shape.size;
        let panes = start..=start.saturating_add(size - 1);
        // The window counts as a tuple that is anchored to all of its own.
        let parents = self.anchors.range_mut(panes.clone()).flat_map(|(_, anchors)| anchors).map(|it| &mut it.1);
        (out.current, out.origin) = (Some(Anchor::new(descend_from_all(parents, &mut out.emitter.rng))), None);
        let window = Window { start, end: start.saturating_add(size), panes: self.panes.range(panes) };
        self.bolt.execute(window, out).or_else(|cause| out.fail_or_pass_on(cause))?;
        out.ack_current();
        Ok(out.emitter.send_full()?)
    }

    fn release_through(&mut self, last: u64, out: &mut Collector<W::Output>) {
        while let Some(pane) = self.panes.first_entry().filter(|pane| *pane.key() <= last) {
            let (start, _) = pane.remove_entry();
            self.anchors.remove(&start).into_iter().flatten().for_each(|(_, anchor)| out.ack(anchor));
        }
    }

    /// Drops the tuples that their spouts have given up. Beside their replays they would count twice, and fill
    /// without limit a window that cannot close.
    fn drop_settled(&mut self, out: &mut Collector<W::Output>) {
        // By count they stay, or a window would have fewer tuples than its size.
        if !std::mem::take(&mut out.has_settled_more) || self.windows.time_of.is_none() {
            return;
        }
        for (start, anchors) in &mut self.anchors {
            let tuples = self.panes.remove(start).unwrap_or_default().0;
            let (mut tracked, mut kept) = (std::mem::take(anchors).into_iter().peekable(), Vec::new());
            for (place, tuple) in tuples.into_iter().enumerate() {
                let anchor = tracked.next_if(|it| it.0 == place).map(|it| it.1);
                if !anchor.as_ref().is_some_and(|anchor| out.settled.covers(&anchor.lineage)) {
                    anchors.extend(anchor.map(|anchor| (kept.len(), anchor)));
                    kept.push(tuple);
                }
            }
            self.panes.extend((!kept.is_empty()).then_some((*start, List(kept))));
        }
        self.anchors.retain(|_, anchors| !anchors.is_empty());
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
        self.drop_settled(out);
        let time = self.windows.time_of.as_ref().map_or(self.progress, |time_of| time_of(&tuple));
        if self.progress == u64::MAX || time < self.windows.shape.first_start(self.progress) {
            return self.pass_on_late(tuple, out);
        }
        let (start, anchor) = (time - time % self.pane_len, out.hold());
        let pane = self.panes.entry(start).or_default();
        if anchor.lineage.is_tracked() {
            self.anchors.entry(start).or_default().push((pane.len(), anchor));
        }
        pane.push(tuple);
        if self.windows.time_of.is_none() { self.advance(time + 1, out) } else { Ok(()) }
    }

    fn tick(&mut self, out: &mut Collector<W::Output>) -> TaskResult {
        self.bolt.tick(out)
    }

    fn on_progress(&mut self, time: u64, out: &mut Collector<W::Output>) -> TaskResult {
        // Tuples that were given up stay in a window that closes now, since their replays would be late for it.
        if self.windows.time_of.is_some() { self.advance(time, out) } else { Ok(()) }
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
