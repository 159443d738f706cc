//! The rules of alignment, with no clock, queue or lock.

use super::inputs::Inputs;
use super::{Barrier, Cause, Checkpoint, Event, Input};
use crate::{Batch, Delivery, Marker, Overtaken, TaskId};
use std::collections::{BTreeMap, VecDeque};
use std::mem;

/// | Phase | Entered on | An awaited input's batch | Its marker |
/// |---|---|---|---|
/// | `Aligning` | The first barrier | Goes into the snapshot | Is held |
/// | `Hurried` | An urgent barrier, or `stop_aligning` | None comes, since the snapshot is due | |
/// | `Storing` | The `Snapshot` event | Is stored | Is dropped |
#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Aligning,
    Hurried,
    Storing,
}

/// The checkpoint that is under way.
struct Pending {
    phase: Phase,
    checkpoint: Checkpoint,
    /// Its own markers, which keep later messages out of the snapshot.
    held: Vec<Marker>,
    /// Markers of later checkpoints, from inputs that have brought this one's. They wait for it to end, or a fast input
    /// could supersede every checkpoint before a slow one completes it.
    early: Vec<(Input, Barrier, Marker)>,
}

/// Its driver takes events until there is none, and only then passes it a delivery.
pub(super) struct State {
    max_in_flight: usize,
    inputs: Inputs,
    pending: Option<Pending>,
    /// No checkpoint up to this one can start any more.
    spent: Option<Barrier>,
    events: VecDeque<Event>,
    /// The last that was yielded.
    progress: Option<u64>,
    has_finished: bool,
}

impl State {
    pub fn new(max_in_flight: usize) -> Self {
        Self {
            max_in_flight,
            inputs: Inputs::default(),
            pending: None,
            spent: None,
            events: VecDeque::new(),
            progress: None,
            has_finished: false,
        }
    }

    /// Conclusions are drawn here, one at a time, so that the engine's answer to an event still counts: it can keep an
    /// input after its `End`, or abandon a checkpoint after its `Snapshot`.
    pub fn next_event(&mut self) -> Option<Event> {
        self.events
            .pop_front()
            .or_else(|| self.advance_checkpoint())
            .or_else(|| self.advance_progress())
            .or_else(|| self.finish())
    }

    pub fn on_delivery(&mut self, target: TaskId, delivery: Delivery) {
        let (input, channel) = (Input::new(delivery.source(), target), delivery.channel());
        let is_declared = self.inputs.is_declared(input);
        if self.inputs.use_channel(input, channel) && is_declared {
            self.fail(Cause::Overlap(input));
        }
        match delivery {
            Delivery::Lost(lost) => {
                self.events.push_back(Event::Lost(lost));
                self.lose(input);
                self.inputs.end_channel(input, channel);
            }
            Delivery::End(end) => {
                self.inputs.end_channel(input, channel);
                self.events.push_back(if is_declared {
                    Event::End(end)
                } else {
                    Event::Undeclared(Delivery::End(end))
                });
            }
            _ if !is_declared => self.events.push_back(Event::Undeclared(delivery)),
            Delivery::Batch(batch) => self.on_batch(input, batch),
            Delivery::Progress(progress) => self.inputs.advance(input, progress.time()),
            Delivery::Marker(marker) => match Barrier::decode(marker.payload()) {
                Some(barrier) => self.on_marker(input, barrier, marker),
                None => self.events.push_back(Event::Other(Delivery::Marker(marker))),
            },
            Delivery::Urgent(urgent) => match Barrier::decode(urgent.payload()) {
                Some(barrier) => self.on_urgent(input, barrier, urgent.overtaken()),
                None => self.events.push_back(Event::Other(Delivery::Urgent(urgent))),
            },
        }
    }

    pub fn on_closed(&mut self, target: TaskId) {
        self.events.push_back(Event::Closed(target));
        self.on_backlogs(target, Vec::new(), true);
    }

    /// What the old queue still had is gone, the ends of its channels too. Its markers hold nothing in the new one.
    pub fn on_replaced(&mut self, target: TaskId) {
        self.pending.iter_mut().for_each(|pending| pending.early.retain(|(input, ..)| input.target() != target));
        for input in self.inputs.of_queue(target) {
            if self.inputs.forget_channels(input) && self.inputs.is_declared(input) {
                self.inputs.lose(input);
                self.fail(Cause::Lost(input));
            }
        }
    }

    /// Whether an unaligned checkpoint waits for an input, which may have finished behind a backlog.
    pub fn wants_backlogs(&self) -> bool {
        self.is_in(Phase::Storing) && self.inputs.awaits_any()
    }

    /// Takes the source of each channel in a queue, with all that the channel has left if it has finished.
    pub fn on_backlogs(&mut self, target: TaskId, backlogs: Vec<(TaskId, Option<Overtaken>)>, is_closed: bool) {
        let mut by_source = BTreeMap::new();
        for (source, rest) in backlogs {
            // With a second channel, the end of one is not the input's.
            by_source.entry(source).and_modify(|rest| *rest = None).or_insert(rest);
        }
        for input in self.inputs.of_queue(target) {
            match by_source.remove(&input.source()) {
                Some(Some(rest)) => self.on_rest(input, rest),
                // Without a channel it gets no `Lost` from its queue, and would be awaited for ever.
                None if is_closed => self.lose(input),
                _ => {}
            }
        }
    }

    pub fn add_input(&mut self, input: Input, has_successors: bool) {
        self.inputs.add(input, has_successors);
    }

    pub fn remove_input(&mut self, input: Input) {
        self.inputs.remove(input);
    }

    pub fn mark_idle(&mut self, input: Input) {
        self.inputs.set_idle(input, true);
    }

    /// The checkpoint that waits for its barriers before its snapshot.
    pub fn aligning(&self) -> Option<Barrier> {
        self.current().filter(|_| self.is_in(Phase::Aligning))
    }

    pub fn stop_aligning(&mut self) {
        // With every barrier in, there is nothing to hurry.
        if self.inputs.awaits_any() {
            self.hurry();
        }
    }

    pub fn abandon(&mut self, barrier: Barrier) {
        self.spent = self.spent.max(Some(barrier));
        if self.current().is_some_and(|current| current <= barrier) {
            self.fail(Cause::Requested);
        }
    }

    fn current(&self) -> Option<Barrier> {
        self.pending.as_ref().map(|pending| pending.checkpoint.barrier())
    }

    fn is_in(&self, phase: Phase) -> bool {
        self.pending.as_ref().is_some_and(|pending| pending.phase == phase)
    }

    fn on_batch(&mut self, input: Input, batch: Batch) {
        self.inputs.set_idle(input, false);
        // What an input delivers after its barrier is either later than that, or already stored as a view.
        if self.is_in(Phase::Storing) && self.inputs.is_awaited(input) {
            self.store(|checkpoint| checkpoint.add_batch(input, &batch));
        }
        self.events.push_back(Event::Batch(batch));
    }

    fn on_marker(&mut self, input: Input, barrier: Barrier, marker: Marker) {
        if let Some(pending) = &mut self.pending
            && barrier > pending.checkpoint.barrier()
            && !self.inputs.is_awaited(input)
        {
            return pending.early.push((input, barrier, marker));
        }
        if self.join(barrier) && self.inputs.is_awaited(input) {
            self.inputs.pass_barrier(input);
            if let Some(pending) = self.pending.as_mut().filter(|pending| pending.phase != Phase::Storing) {
                pending.held.push(marker);
            }
        }
    }

    fn on_urgent(&mut self, input: Input, barrier: Barrier, view: &Overtaken) {
        if !self.join(barrier) {
            return;
        }
        self.hurry();
        // Otherwise it upgrades a marker that has been taken, and all that it passed lies behind that.
        if self.inputs.is_awaited(input) {
            self.inputs.pass_barrier(input);
            let mut view = view.clone();
            if let Some(in_front) = barrier.position_in(&view) {
                view.truncate(in_front);
            }
            self.store(|checkpoint| checkpoint.add_view(input, view));
        }
    }

    /// An end overtakes nothing by itself, so an unaligned checkpoint takes what lies in front of it as in flight.
    fn on_rest(&mut self, input: Input, mut rest: Overtaken) {
        let Some(barrier) = self.current().filter(|_| self.is_in(Phase::Storing)) else { return };
        if !self.inputs.is_awaited(input) {
            return;
        }
        if let Some(in_front) = barrier.position_in(&rest) {
            rest.truncate(in_front);
            self.inputs.pass_barrier(input);
        } else if rest.is_empty() || !self.inputs.pass_end(input) {
            return;
        }
        self.store(|checkpoint| checkpoint.add_view(input, rest));
    }

    /// Starts the checkpoint of `barrier` if that is new. Says whether it is the one under way.
    fn join(&mut self, barrier: Barrier) -> bool {
        // The end of one checkpoint can start another, from its early markers.
        while self.current().is_some_and(|current| current < barrier) {
            self.fail(Cause::Superseded(barrier));
        }
        if self.spent < Some(barrier) {
            self.spent = Some(barrier);
            self.inputs.await_barrier(barrier);
            let checkpoint = Checkpoint::new(barrier);
            self.pending = Some(Pending { phase: Phase::Aligning, checkpoint, held: Vec::new(), early: Vec::new() });
            self.events.push_back(Event::Started(barrier));
            if let Some(cause) = self.inputs.fault() {
                self.fail(cause);
            }
        }
        self.current() == Some(barrier)
    }

    fn hurry(&mut self) {
        if let Some(pending) = self.pending.as_mut().filter(|pending| pending.phase == Phase::Aligning) {
            pending.phase = Phase::Hurried;
        }
    }

    fn store(&mut self, add: impl FnOnce(&mut Checkpoint)) {
        let Some(Pending { checkpoint, .. }) = &mut self.pending else { return };
        add(checkpoint);
        if checkpoint.size() > self.max_in_flight {
            self.fail(Cause::TooLarge);
        }
    }

    fn lose(&mut self, input: Input) {
        self.inputs.lose(input);
        // What is lost behind the barrier is no part of this checkpoint.
        if self.inputs.is_awaited(input) {
            self.fail(Cause::Lost(input));
        }
    }

    fn fail(&mut self, cause: Cause) {
        self.conclude(|checkpoint| Event::Abandoned { barrier: checkpoint.barrier(), cause });
    }

    /// Ends the checkpoint that is under way, if any, and lets its channels go.
    fn conclude(&mut self, outcome: impl FnOnce(Checkpoint) -> Event) {
        let Some(Pending { checkpoint, early, .. }) = self.pending.take() else { return };
        self.events.push_back(outcome(checkpoint));
        for (input, barrier, marker) in early {
            if self.inputs.is_declared(input) {
                self.on_marker(input, barrier, marker);
            }
        }
    }

    fn advance_checkpoint(&mut self) -> Option<Event> {
        let pending = self.pending.as_mut()?;
        match (pending.phase, self.inputs.awaits_any()) {
            (Phase::Aligning | Phase::Storing, true) => None,
            (Phase::Aligning, false) | (Phase::Hurried, _) => {
                let aligned = mem::replace(&mut pending.phase, Phase::Storing) == Phase::Aligning;
                // Nothing is taken from their channels until the engine has made its snapshot and asks again.
                pending.held.clear();
                Some(Event::Snapshot { barrier: pending.checkpoint.barrier(), aligned })
            }
            (Phase::Storing, false) => {
                self.conclude(Event::Complete);
                self.events.pop_front()
            }
        }
    }

    fn advance_progress(&mut self) -> Option<Event> {
        let time = self.inputs.progress().filter(|&time| Some(time) > self.progress)?;
        self.progress = Some(time);
        Some(Event::Progress(time))
    }

    fn finish(&mut self) -> Option<Event> {
        let had_finished = mem::replace(&mut self.has_finished, self.inputs.are_finished());
        (self.has_finished && !had_finished).then_some(Event::Finished)
    }
}
