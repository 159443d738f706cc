//! The bolt's executor.

use super::emitter::Emitter;
use super::executor::{Executor, Pace, Setup};
use super::pending::Settled;
use super::timing::{Sizing, Ticks};
use super::{Anchor, Bolt, Collector, State};
use crate::TaskId;
use crate::harness::flow::bundle::{Bundle, Content, Parcel, Reject, Signal};
use crate::harness::flow::events::Warning;
use crate::harness::flow::lineage::Lineage;
use crate::harness::flow::packet::PacketReader;
use crate::harness::flow::queue::Weight;
use crate::harness::flow::receiver::TaskReceiver;
use crate::harness::model::codec::Codec;
use crate::harness::model::config::OnError;
use crate::harness::model::error::{BoxError, TaskResult};
use crate::harness::model::event::Event;
use crate::harness::model::report::TaskStatus;
use std::collections::{BTreeSet, VecDeque};
use std::task::Poll;
use std::time::Instant;

pub struct BoltExecutor<B: Bolt> {
    /// `None` in the pause of a restart.
    bolt: Option<B>,
    make: Box<dyn Fn() -> B>,
    is_prepared: bool,
    out: Collector<B::Output>,
    setup: Setup,
    receiver: TaskReceiver,
    /// What the receiver has taken from the transport, and the execute queue has had no room for.
    unqueued: VecDeque<(Parcel, Weight)>,
    in_hand: InHand<B::Input>,
    /// The source and stream of the parcel in hand, and its weight in the execute queue.
    origin: (TaskId, usize),
    weight: Weight,
    pace: Pace,
    sizing: Option<Sizing>,
    /// The sources that are not done, and those whose end has not come.
    busy: BTreeSet<TaskId>,
    open: BTreeSet<TaskId>,
    /// Whether one has ended without being done, as in a shutdown with checkpoints.
    is_pausing: bool,
    input: Input,
    /// Windows close when their input ends, so a bolt in front of one finishes before it says that it is done.
    finishes_early: bool,
}

/// Whether the bolt is owed a call of `end_of_input`.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Input {
    /// Yes, as soon as its sources are done.
    Open,
    /// No: it has had one, and no tuple since.
    Ended,
    /// Yes, when its sources have ended. They have sent untracked tuples while done, from `tick` or `finish`. Nothing
    /// waits for those.
    Trailing,
}

/// What is left of a parcel.
enum InHand<T> {
    Nothing,
    Tuples(VecDeque<(T, Lineage)>),
    /// Each tuple is decoded just before its call, so that the allocator can hand the last one's memory to the next.
    Packet(PacketReader),
    Undecodable(Vec<Reject>),
    Signal(Signal),
    /// These two can close any number of windows, and stay in hand for a call each.
    Progress(u64),
    EndOfInput,
}

#[inline]
fn made<B>(bolt: &mut Option<B>) -> &mut B {
    bolt.as_mut().expect("a task that is stopped in a restart calls nothing more")
}

impl<B: Bolt> BoltExecutor<B> {
    pub fn new(make: Box<dyn Fn() -> B>, emitter: Emitter<B::Output>, setup: Setup, receiver: TaskReceiver) -> Self {
        let (plan, task) = (&emitter.state.plan, emitter.cell.name.id());
        let target_delay = plan.config.target_delay.filter(|_| plan.is_bolt(task));
        Self {
            bolt: Some(make()),
            make,
            is_prepared: false,
            setup,
            receiver,
            unqueued: VecDeque::new(),
            in_hand: InHand::Nothing,
            origin: (task, 0),
            weight: Weight(0),
            pace: Pace::new(),
            sizing: target_delay.map(|delay| Sizing::new(delay, plan.config.queue_capacity)),
            busy: BTreeSet::from_iter(plan.sources_of(task)),
            open: BTreeSet::from_iter(plan.sources_of(task)),
            is_pausing: false,
            finishes_early: plan.leads_to_windows(task),
            input: Input::Open,
            out: Collector::new(emitter),
        }
    }

    /// Executes one run of tuples, of which mail never takes the first. Says whether there were no more.
    fn consume(&mut self) -> TaskResult<bool> {
        // Signals count towards the run's length, but say nothing of how long the bolt's calls take.
        let (stride, mut calls, mut signals) = (self.pace.begin(&mut self.out.emitter), 0, 0);
        let is_dry = loop {
            match &mut self.in_hand {
                InHand::Packet(packet) if packet.tuples_left() > 0 => {
                    let Ok((encoding, lineage)) = packet.take() else {
                        return Err(self.receiver.fail_malformed(self.origin.0).into());
                    };
                    self.out.current = Some(Anchor::new(lineage));
                    if self.out.emitter.tally.decoding.is_due() {
                        let decoded = self.out.emitter.tally.decoding.time(|| B::Input::decode(encoding));
                        self.execute_decoded(decoded)?;
                    } else {
                        let decoded = B::Input::decode(encoding);
                        self.execute_decoded(decoded)?;
                    }
                }
                InHand::Tuples(tuples) if !tuples.is_empty() => {
                    let Some((tuple, lineage)) = tuples.pop_front() else { continue };
                    self.out.current = Some(Anchor::new(lineage));
                    self.execute(tuple)?;
                }
                InHand::Progress(_) | InHand::EndOfInput => self.advance()?,
                _ => match self.take_other()? {
                    true => signals += 1,
                    false if self.take_parcel()? => continue,
                    false => break true,
                },
            }
            calls += 1;
            if calls >= stride || self.out.emitter.is_called_away() {
                break false;
            }
        };
        self.out.origin = None;
        let busy = self.pace.end(calls - signals, &mut self.out.emitter)?;
        if let Some(sizing) = &mut self.sizing
            && let Some(capacity) = sizing.note_run(calls, busy, self.out.emitter.take_waits())
        {
            self.out.emitter.state.resize_queue(&self.out.emitter.cell, capacity);
        }
        Ok(is_dry)
    }

    #[inline(always)]
    fn execute_decoded(&mut self, decoded: TaskResult<B::Input>) -> TaskResult {
        match decoded {
            Ok(tuple) => self.execute(tuple),
            Err(cause) => {
                let lineage = self.out.hold().lineage;
                self.fail_undecodable(Reject { lineage, cause })
            }
        }
    }

    /// The collector has the tuple's anchor already.
    #[inline(always)]
    fn execute(&mut self, tuple: B::Input) -> TaskResult {
        if self.out.current.as_ref().is_some_and(|anchor| self.out.settled.covers(&anchor.lineage)) {
            self.out.emitter.tally.skipped += 1;
            self.out.current = None;
            return Ok(());
        }
        if self.input != Input::Open {
            let is_tracked = self.out.current.as_ref().is_some_and(|anchor| anchor.lineage.is_tracked());
            self.input = if is_tracked || !self.busy.is_empty() { Input::Open } else { Input::Trailing };
        }
        self.out.origin = Some(self.origin);
        if let Err(cause) = made(&mut self.bolt).execute(tuple, &mut self.out) {
            self.recover(cause)?;
        }
        let out = &mut self.out;
        out.emitter.tally.executed += 1;
        for hook in &mut out.emitter.hooks {
            hook.executed(out.emitter.state.plan.name_of(self.origin.0));
        }
        if out.ack_current() {
            out.emitter.count_ack();
        }
        Ok(out.emitter.send_full()?)
    }

    /// Applies the bolt's policy to an error in `execute`.
    #[cold]
    fn recover(&mut self, mut cause: BoxError) -> TaskResult {
        let (state, cell) = (self.out.emitter.state.clone(), self.out.emitter.cell.clone());
        let OnError::Restart { limit, pause } = state.plan.component_of(cell.name.id()).on_error else {
            return self.out.fail_or_pass_on(cause);
        };
        loop {
            state.stop.check()?;
            if cell.vitals(|vitals| vitals.metrics.restarts) >= limit {
                return Err(cause);
            }
            cell.vitals(|vitals| vitals.metrics.restarts += 1);
            state.events.report(&Event::Restarting { task: cell.name.clone(), cause: cause.into() });
            self.out.reject();
            self.out.emitter.flush_fully()?;
            // A bolt that is broken is likely to fail here too.
            if let Err(cause) = self.close() {
                state.events.warn_of(Warning::Cleanup, &format_args!("task {} cannot clean up: {cause}", cell.name));
            }
            // The next may need a port or a lock that this one has.
            self.bolt = None;
            let until = Instant::now() + pause;
            while Instant::now() < until {
                state.stop.check()?;
                let waited = self.out.emitter.pause(Some(until));
                self.out.emitter.aside += waited;
            }
            self.bolt = Some((self.make)());
            match (self.open(), self.out.emitter.progress) {
                (Ok(()), 0) => return Ok(()),
                (Ok(()), time) => return self.tell_progress(time),
                (Err(next), _) => cause = next,
            }
        }
    }

    /// Deals with what is in hand, if that is no batch. Says whether it was.
    fn take_other(&mut self) -> TaskResult<bool> {
        match std::mem::replace(&mut self.in_hand, InHand::Nothing) {
            InHand::Signal(signal) => self.take_signal(signal)?,
            InHand::Undecodable(rejects) => rejects.into_iter().try_for_each(|it| self.fail_undecodable(it))?,
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// Gives back the room of the parcel that is done, and takes the next. Says whether there was one.
    fn take_parcel(&mut self) -> TaskResult<bool> {
        let (cell, started) = (&self.out.emitter.cell, Instant::now());
        cell.queue.release(std::mem::take(&mut self.weight));
        if self.out.emitter.state.plan.config.deserialize_threads == 0 {
            self.receiver.pump(&mut self.unqueued)?;
        }
        // Both wake other threads, which may take this one's core.
        self.out.emitter.aside += started.elapsed();
        let Poll::Ready((Parcel { source, content }, weight)) = cell.queue.poll_pop(cell.waiter.waker()) else {
            return Ok(false);
        };
        let (stream, in_hand) = match content {
            Content::Tuples(bundle) => {
                let bundle = bundle.into_any().downcast::<Bundle<B::Input>>().expect("the plan has checked the types");
                (bundle.stream, InHand::Tuples(bundle.tuples))
            }
            Content::Packet(packet) => (packet.stream, InHand::Packet(packet)),
            Content::Undecodable(rejects) => (0, InHand::Undecodable(rejects)),
            Content::Signal(signal) => (0, InHand::Signal(signal)),
        };
        (self.in_hand, self.origin, self.weight) = (in_hand, (source, stream), weight);
        Ok(true)
    }

    fn take_signal(&mut self, signal: Signal) -> TaskResult {
        let source = self.origin.0;
        self.out.origin = None;
        match signal {
            // It jumps ahead as sources end, which in a pause must close no window.
            Signal::Progress(time) if time > self.out.emitter.progress && !self.is_pausing && !self.busy.is_empty() => {
                self.in_hand = InHand::Progress(time);
            }
            Signal::Progress(_) => {}
            Signal::Barrier(barrier) => self.checkpoint(barrier)?,
            Signal::NotDone => {
                self.busy.extend(self.open.get(&source));
                self.out.emitter.set_done(false)?;
            }
            Signal::Done => _ = self.busy.remove(&source),
            Signal::End => self.is_pausing |= self.open.remove(&source) && self.busy.contains(&source),
        }
        // Not later, so that what the bolt then emits precedes the last barrier.
        if self.busy.is_empty() {
            self.end_input()?;
        }
        Ok(self.out.emitter.send_full()?)
    }

    fn end_input(&mut self) -> TaskResult {
        match self.input {
            Input::Open => self.in_hand = InHand::EndOfInput,
            Input::Trailing if self.open.is_empty() => self.in_hand = InHand::EndOfInput,
            _ => self.out.emitter.set_done(true)?,
        }
        Ok(())
    }

    /// Makes one call for the progress in hand, and passes that on after the last.
    fn advance(&mut self) -> TaskResult {
        self.out.origin = None;
        self.tell_progress(if let InHand::Progress(time) = self.in_hand { time } else { u64::MAX })?;
        if !std::mem::take(&mut self.out.has_more_windows) {
            if let InHand::Progress(time) = std::mem::replace(&mut self.in_hand, InHand::Nothing) {
                self.out.emitter.send_progress(time)?;
            } else {
                self.input = Input::Ended;
                made(&mut self.bolt).end_of_input(&mut self.out)?;
                if self.finishes_early {
                    made(&mut self.bolt).finish(&mut self.out)?;
                }
                self.out.emitter.set_done(true)?;
                self.out.emitter.end_run();
            }
        }
        Ok(self.out.emitter.send_full()?)
    }

    fn has_finished(&self) -> bool {
        self.finishes_early && self.input == Input::Ended && self.busy.is_empty()
    }

    fn tell_progress(&mut self, time: u64) -> TaskResult {
        let emitter = &self.out.emitter;
        let uses_time = emitter.state.plan.component_of(emitter.cell.name.id()).time_step > 0;
        if uses_time { made(&mut self.bolt).on_progress(time, &mut self.out) } else { Ok(()) }
    }

    #[cold]
    fn fail_undecodable(&mut self, Reject { lineage, cause }: Reject) -> TaskResult {
        let (state, is_tracked) = (self.out.emitter.state.clone(), lineage.is_tracked());
        let (task, source) = (self.out.emitter.cell.name.clone(), state.plan.name_of(self.origin.0));
        // No spout would hear of an untracked tuple's failure, so the topology's caller has to.
        let fatal = (!is_tracked).then(|| format!("cannot decode a tuple from {source}: {cause}"));
        state.events.report(&Event::Undecodable { task, source: source.clone(), cause: cause.into() });
        self.out.fail(Anchor::new(lineage));
        Ok(fatal.map_or(Ok(()), Err)?)
    }

    fn read_mail(&mut self, ticks: &mut Ticks) -> TaskResult {
        let emitter = &mut self.out.emitter;
        let mail = emitter.cell.mailbox.take();
        ticks.is_woken |= mail.is_woken;
        if mail.has_settled {
            self.out.settled = Settled::new(emitter.state.settled());
        }
        if mail.has_new_session {
            emitter.repeat_signals()?;
        }
        Ok(())
    }

    /// Says whether the bolt has emitted anything.
    fn tick(&mut self, ticks: &mut Ticks, now: Instant) -> TaskResult<bool> {
        let (sent, aside) = (self.out.emitter.sent(), self.out.emitter.aside);
        if !self.has_finished() {
            made(&mut self.bolt).tick(&mut self.out)?;
        }
        let ended = Instant::now();
        ticks.note_tick(now, ended);
        if let Some(sizing) = &mut self.sizing {
            sizing.note_tick((ended - now).saturating_sub(self.out.emitter.aside - aside));
        }
        self.out.emitter.deadline = ticks.next;
        self.out.emitter.flush()?;
        Ok(self.out.emitter.sent() > sent)
    }
}

impl<B: Bolt> Executor for BoltExecutor<B> {
    type Output = B::Output;

    fn parts(&mut self) -> (&mut Emitter<B::Output>, &Setup) {
        (&mut self.out.emitter, &self.setup)
    }

    fn checkpoint_state(&mut self, state: &mut State) -> TaskResult {
        // What `end_of_input` has emitted is in the state downstream, so a restore must not call it again.
        if state.keep_end_of_input(self.input == Input::Ended)? {
            self.input = Input::Ended;
        }
        made(&mut self.bolt).checkpoint_state(state)
    }

    fn open(&mut self) -> TaskResult {
        made(&mut self.bolt).prepare(&self.setup.context)?;
        self.is_prepared = true;
        Ok(())
    }

    fn run(&mut self) -> TaskResult {
        let (state, cell) = (self.out.emitter.state.clone(), self.out.emitter.cell.clone());
        let mut ticks = Ticks::new(state.plan.component_of(cell.name.id()).tick, Instant::now());
        self.out.emitter.deadline = ticks.next;
        state.set_status(&cell, TaskStatus::Running);
        let mut is_dry = true;
        loop {
            state.stop.check()?;
            self.read_mail(&mut ticks)?;
            let now = Instant::now();
            let has_tuples = !is_dry && !self.out.emitter.is_crowded();
            let has_tick_emitted = ticks.is_due(has_tuples, now) && self.tick(&mut ticks, now)?;
            // Ticks that use up all the room downstream must not starve the tuples.
            if self.out.emitter.is_crowded() && !has_tick_emitted {
                self.out.emitter.flush()?;
                continue;
            }
            is_dry = self.consume()?;
            if is_dry && self.busy.is_empty() {
                self.end_input()?;
                is_dry = !matches!(self.in_hand, InHand::EndOfInput);
            }
            if is_dry && self.open.is_empty() {
                return if self.has_finished() { Ok(()) } else { made(&mut self.bolt).finish(&mut self.out) };
            }
            // A flush may have waited, and used up the wake-up for a parcel or for mail that came meanwhile.
            is_dry = is_dry && !self.take_parcel()?;
            if is_dry && !ticks.is_woken && !cell.mailbox.has_mail() && !self.out.emitter.is_crowded() {
                state.stop.check()?;
                self.out.emitter.pause(ticks.next);
            }
        }
    }

    fn close(&mut self) -> TaskResult {
        if std::mem::take(&mut self.is_prepared) { made(&mut self.bolt).cleanup() } else { Ok(()) }
    }
}
