//! The spout's executor.

use super::emitter::Emitter;
use super::executor::{Executor, Pace, Setup};
use super::pending::PendingLimit;
use super::{Next, Spout, SpoutCollector, State};
use crate::checkpoint::Barrier;
use crate::harness::control::Phase;
use crate::harness::model::config::FOREVER;
use crate::harness::model::error::TaskResult;
use crate::harness::model::report::TaskStatus;
use std::time::{Duration, Instant};

/// How far a throttled spout may run ahead, or catch up after oversleeping, so that waits shorter than a sleep add up.
const THROTTLE_SLACK: Duration = Duration::from_millis(1);

pub struct SpoutExecutor<S: Spout> {
    spout: S,
    out: SpoutCollector<S::Output>,
    setup: Setup,
    pace: Pace,
    limit: PendingLimit,
    mood: Mood,
    is_active: bool,
    /// Whether it has ever been done, so that what it emits now are replays.
    is_replaying: bool,
    next_rotation: Instant,
    wait_per_tuple: Duration,
    throttled_until: Instant,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mood {
    Eager,
    Idle { until: Option<Instant> },
    Done,
}

impl<S: Spout> SpoutExecutor<S> {
    pub fn new(spout: S, emitter: Emitter<S::Output>, setup: Setup) -> Self {
        let now = Instant::now();
        Self {
            spout,
            limit: PendingLimit::new(emitter.state.plan.config.max_pending),
            out: SpoutCollector::new(emitter),
            setup,
            pace: Pace::new(),
            mood: Mood::Eager,
            is_active: false,
            is_replaying: false,
            next_rotation: now,
            wait_per_tuple: Duration::ZERO,
            throttled_until: now,
        }
    }

    fn rouse(&mut self) {
        if self.mood != Mood::Done {
            self.mood = Mood::Eager;
        }
    }

    fn ack(&mut self, id: u64) -> TaskResult {
        self.rouse();
        self.out.emitter.between_calls()?;
        self.out.emitter.count_ack();
        self.spout.ack(id)
    }

    fn fail(&mut self, id: u64) -> TaskResult {
        self.mood = Mood::Eager;
        self.out.emitter.between_calls()?;
        self.out.emitter.count_failure();
        self.spout.fail(id)
    }

    fn read_mail(&mut self) -> TaskResult {
        let mail = self.out.emitter.cell.mailbox.take();
        if mail.is_woken {
            self.rouse();
        }
        if let Some(wait) = mail.wait {
            self.wait_per_tuple = wait.per_tuple;
            self.throttled_until = self.throttled_until.min(Instant::now() + wait.per_tuple.min(FOREVER));
            self.out.emitter.cell.vitals(|vitals| vitals.confirmed_wait = wait.serial);
            self.out.emitter.state.announce_news();
        }
        // A root that is not pending has timed out, or belongs to this task's life before a restart.
        let pending = self.out.pending.len();
        for verdicts in mail.verdicts {
            for root in verdicts.acked {
                self.out.pending.remove(root).map_or(Ok(()), |id| self.ack(id))?;
            }
            for root in verdicts.failed {
                self.out.pending.remove(root).map_or(Ok(()), |id| self.fail(id))?;
            }
        }
        self.limit.note_answers(pending - self.out.pending.len());
        if mail.has_new_session {
            self.out.emitter.repeat_signals()?;
        }
        // Nobody knows which of them went with the session.
        if mail.has_lost_tuples {
            let ids = self.out.pending.take_all();
            self.give_up(ids)?;
        }
        mail.checkpoint.map_or(Ok(()), |id| self.checkpoint(Barrier::new(id)))
    }

    fn expire(&mut self, now: Instant) -> TaskResult {
        if now < self.next_rotation {
            return Ok(());
        }
        self.next_rotation = now + self.out.emitter.state.plan.config.ack_timeout / 2;
        let ids = self.out.pending.rotate();
        self.limit.rotate(!ids.is_empty());
        self.give_up(ids)
    }

    /// Fails tuples that may still be queued somewhere.
    fn give_up(&mut self, ids: Vec<u64>) -> TaskResult {
        if !ids.is_empty() {
            self.out.given_up = ids.iter().copied().filter(|_| !self.out.replays).collect();
            self.out.announce_settled();
        }
        ids.into_iter().try_for_each(|id| self.fail(id))
    }

    fn set_active(&mut self, is_active: bool) -> TaskResult {
        if std::mem::replace(&mut self.is_active, is_active) == is_active {
            return Ok(());
        }
        self.rouse();
        if is_active { self.spout.activate() } else { self.spout.deactivate() }
    }

    fn signal_done(&mut self, is_done: bool) -> TaskResult {
        // With checkpoints a shutdown is only a pause: the next run goes on with what the bolts hold.
        let is_pause = self.mood != Mood::Done && self.out.emitter.state.plan.checkpoints.is_some();
        self.is_replaying |= is_done;
        // Bolts that wait for the end of the replays would hold the very tuples that keep the spout at its limit.
        let is_held_up = self.is_replaying && !self.has_room();
        Ok(self.out.emitter.set_done((is_done || is_held_up) && !is_pause)?)
    }

    fn has_room(&self) -> bool {
        self.out.pending.len() < self.limit.get()
    }

    /// When `next_tuple` is due. `None` if only news can make it so.
    fn due(&self) -> Option<Instant> {
        match self.mood {
            _ if !self.is_active || !self.has_room() => None,
            Mood::Eager => Some(self.throttled_until),
            Mood::Idle { until } => Some(until?.max(self.throttled_until)),
            Mood::Done => None,
        }
    }

    fn produce(&mut self, now: Instant) -> TaskResult {
        let max_pending = self.limit.get();
        let stride = self.pace.begin(&mut self.out.emitter);
        // Short waits are served together, or a slight throttle would cost the spout its batches.
        let burst = THROTTLE_SLACK.as_nanos().checked_div(self.wait_per_tuple.as_nanos()).unwrap_or(u128::MAX);
        let (mut calls, mut next) = (0, Next::More);
        while calls < stride && next == Next::More && self.out.pending.len() < max_pending {
            next = self.spout.next_tuple(&mut self.out)?;
            calls += 1;
            if self.out.emitter.is_called_away() || u128::from(self.out.emitted) > burst {
                break;
            }
        }
        self.mood = match next {
            Next::More => Mood::Eager,
            Next::Idle => Mood::Idle { until: None },
            Next::IdleFor(time) => Mood::Idle { until: Instant::now().checked_add(time) },
            Next::Done => Mood::Done,
        };
        let emitted = u32::try_from(std::mem::take(&mut self.out.emitted)).unwrap_or(u32::MAX);
        let from = self.throttled_until.max(now.checked_sub(THROTTLE_SLACK).unwrap_or(now));
        self.throttled_until = from + self.wait_per_tuple.saturating_mul(emitted).min(FOREVER);
        self.pace.end(calls, &mut self.out.emitter)?;
        std::mem::take(&mut self.out.unfollowed).into_iter().try_for_each(|id| self.ack(id))
    }
}

impl<S: Spout> Executor for SpoutExecutor<S> {
    type Output = S::Output;

    fn parts(&mut self) -> (&mut Emitter<S::Output>, &Setup) {
        (&mut self.out.emitter, &self.setup)
    }

    fn checkpoint_state(&mut self, state: &mut State) -> TaskResult {
        self.spout.checkpoint_state(state)
    }

    fn open(&mut self) -> TaskResult {
        self.spout.open(&self.setup.context)
    }

    fn run(&mut self) -> TaskResult {
        let (state, cell) = (self.out.emitter.state.clone(), self.out.emitter.cell.clone());
        loop {
            state.stop.check()?;
            // The time is read first, so that no tuple expires whose verdict had arrived by then.
            let now = Instant::now();
            self.read_mail()?;
            self.expire(now)?;
            let orders = state.orders();
            self.set_active(orders.phase == Phase::Running && orders.is_active() && state.has_met_all())?;

            let has_pending = self.out.pending.len() > 0;
            let is_done = self.mood == Mood::Done || orders.phase >= Phase::Stopping;
            self.signal_done(is_done)?;
            let is_exhausted = is_done && !has_pending;
            if is_exhausted && orders.phase == Phase::Draining {
                return Ok(());
            }
            let status = if self.is_active { TaskStatus::Running } else { TaskStatus::Inactive };
            state.set_status(&cell, if is_exhausted { TaskStatus::Exhausted } else { status });

            self.out.emitter.deadline = self.out.emitter.has_ackers().then_some(self.next_rotation);
            match self.due() {
                _ if self.out.emitter.is_crowded() => self.out.emitter.flush()?,
                Some(due) if due <= now => self.produce(now)?,
                due => {
                    self.out.emitter.publish(Duration::ZERO);
                    let deadline = due.into_iter().chain(has_pending.then_some(self.next_rotation)).min();
                    self.out.emitter.pause(deadline);
                }
            }
        }
    }

    fn close(&mut self) -> TaskResult {
        self.spout.close()
    }
}
