//! The bolt's executor.

use super::emitter::Emitter;
use super::executor::{Executor, Pace};
use super::{Anchor, Bolt, Collector, TaskContext};
use crate::TaskId;
use crate::harness::flow::bundle::{AnyBundle, Bundle, Content, Parcel, Reject};
use crate::harness::flow::lineage::Lineage;
use crate::harness::flow::queue::Weight;
use crate::harness::flow::receiver::TaskReceiver;
use crate::harness::model::error::TaskResult;
use crate::harness::model::event::Event;
use crate::harness::model::report::TaskStatus;
use std::collections::{BTreeSet, VecDeque};
use std::task::Poll;
use std::time::Instant;

pub struct BoltExecutor<B: Bolt> {
    bolt: B,
    out: Collector<B::Output>,
    receiver: TaskReceiver,
    /// What the receiver has taken from the transport, and the execute queue has had no room for.
    unqueued: VecDeque<(Parcel, Weight)>,
    pace: Pace,
    /// The sources whose end has not come yet.
    open_sources: BTreeSet<TaskId>,
    /// What is left of the batch in hand, its source and stream, and its weight in the execute queue.
    tuples: VecDeque<(B::Input, Lineage)>,
    origin: (TaskId, usize),
    weight: Weight,
}

impl<B: Bolt> BoltExecutor<B> {
    pub fn new(bolt: B, emitter: Emitter<B::Output>, receiver: TaskReceiver) -> Self {
        let task = emitter.cell.name.id();
        Self {
            bolt,
            receiver,
            unqueued: VecDeque::new(),
            pace: Pace::new(),
            open_sources: emitter.state.plan.sources_of(task).into_iter().collect(),
            tuples: VecDeque::new(),
            origin: (task, 0),
            weight: Weight(0),
            out: Collector::new(emitter),
        }
    }

    /// Executes one run of tuples. Says whether it stopped because there were no more.
    fn consume(&mut self) -> TaskResult<bool> {
        let stride = self.pace.begin(&mut self.out.emitter);
        let (mut calls, mut is_dry) = (0, false);
        while calls < stride && !is_dry && !self.out.emitter.is_called_away() {
            match self.tuples.pop_front() {
                Some((tuple, lineage)) => {
                    self.execute(tuple, lineage)?;
                    calls += 1;
                }
                None => is_dry = !self.take_parcel()?,
            }
        }
        self.out.origin = None;
        self.pace.end(calls, &mut self.out.emitter)?;
        Ok(is_dry)
    }

    #[inline]
    fn execute(&mut self, tuple: B::Input, lineage: Lineage) -> TaskResult {
        let out = &mut self.out;
        (out.current, out.origin) = (Some(Anchor::new(lineage)), Some(self.origin));
        self.bolt.execute(tuple, out)?;
        out.emitter.tally.executed += 1;
        for hook in &mut out.emitter.hooks {
            hook.executed(out.emitter.state.plan.name_of(self.origin.0));
        }
        if let Some(anchor) = out.current.take() {
            out.ack(anchor);
        }
        Ok(out.emitter.send_full()?)
    }

    /// Gives back the room of the batch that is done, and takes the next. Says whether there was one.
    fn take_parcel(&mut self) -> TaskResult<bool> {
        let (started, cell) = (Instant::now(), &self.out.emitter.cell);
        cell.queue.release(std::mem::take(&mut self.weight));
        if self.out.emitter.state.plan.config.deserialize_threads == 0 {
            self.receiver.pump(&mut self.unqueued)?;
        }
        let Poll::Ready((Parcel { source, content }, weight)) = cell.queue.poll_pop(cell.waiter.waker()) else {
            return Ok(false);
        };
        self.weight = weight;
        match content {
            Content::Tuples(bundle) => self.take_tuples(source, bundle),
            Content::Packet(packet) => {
                let (bundle, rejects) = self.receiver.decode(source, &packet)?;
                self.take_tuples(source, bundle);
                self.fail_undecodable(source, rejects)?;
            }
            Content::Undecodable(rejects) => self.fail_undecodable(source, rejects)?,
            Content::End => _ = self.open_sources.remove(&source),
        }
        self.out.emitter.overhead += started.elapsed();
        Ok(true)
    }

    fn take_tuples(&mut self, source: TaskId, bundle: Box<dyn AnyBundle>) {
        let bundle = bundle.into_any().downcast::<Bundle<B::Input>>().expect("the plan has checked the types");
        (self.tuples, self.origin) = (bundle.tuples, (source, bundle.stream));
    }

    fn fail_undecodable(&mut self, source: TaskId, rejects: Vec<Reject>) -> TaskResult {
        for Reject { lineage, cause } in rejects {
            let (state, is_tracked) = (self.out.emitter.state.clone(), lineage.is_tracked());
            let (task, source) = (self.out.emitter.cell.name.clone(), state.plan.name_of(source));
            // No spout would hear of an untracked tuple's failure, so the topology's caller has to.
            let fatal = (!is_tracked).then(|| format!("cannot decode a tuple from {source}: {cause}"));
            state.events.report(&Event::Undecodable { task, source: source.clone(), cause: cause.into() });
            self.out.fail(Anchor::new(lineage));
            fatal.map_or(Ok(()), Err)?;
        }
        Ok(())
    }
}

impl<B: Bolt> Executor for BoltExecutor<B> {
    type Output = B::Output;

    fn emitter(&mut self) -> &mut Emitter<B::Output> {
        &mut self.out.emitter
    }

    fn open(&mut self, context: &TaskContext) -> TaskResult {
        self.bolt.prepare(context)
    }

    fn run(&mut self) -> TaskResult {
        let (state, cell) = (self.out.emitter.state.clone(), self.out.emitter.cell.clone());
        let interval = state.plan.component_of(cell.name.id()).tick;
        let tick_after_now = || Instant::now().checked_add(interval?);
        let mut next_tick = tick_after_now();
        state.set_status(&cell, TaskStatus::Running);
        loop {
            state.stop.check()?;
            let is_due = next_tick.is_some_and(|due| due <= Instant::now());
            if cell.mailbox.take().is_woken || is_due {
                self.bolt.tick(&mut self.out)?;
            }
            if is_due {
                next_tick = tick_after_now();
            }
            if !self.consume()? {
                continue;
            }
            if self.open_sources.is_empty() {
                return self.bolt.finish(&mut self.out);
            }
            // The flush may have waited, and used up the wake-up for a parcel or for mail that came meanwhile.
            if !self.take_parcel()? && !cell.mailbox.has_mail() {
                state.stop.check()?;
                cell.waiting(|| cell.waiter.pause(next_tick));
            }
        }
    }

    fn close(&mut self) -> TaskResult {
        self.bolt.cleanup()
    }
}
