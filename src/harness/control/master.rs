//! The topology master: it hears every task, and decides when the topology starts, slows down, drains and ends.

use super::checkpoints::{Checkpoints, Step};
use super::throttle::Throttle;
use super::{Heartbeat, Message, Orders, Phase, Standing};
use crate::TaskId;
use crate::harness::model::component::Role;
use crate::harness::model::event::{Event, ThrottleState};
use crate::harness::model::plan::{Placement, Plan};
use crate::harness::model::report::{TaskReport, TaskStatus};
use std::sync::Arc;
use std::time::Instant;

pub enum Action {
    Send {
        worker: usize,
        message: Message,
    },
    Report(Event),
    /// Every task has stored its state for this checkpoint.
    Commit(u64),
    /// Every task has finished.
    End,
}

pub struct Master {
    plan: Arc<Plan>,
    placement: Placement,
    orders: Orders,
    standings: Vec<Option<Standing>>,
    tasks: Vec<Option<Heard>>,
    throttle: Throttle,
    checkpoints: Option<Checkpoints>,
    throttle_state: ThrottleState,
    /// Whether anything was heard since the last decision.
    has_news: bool,
    actions: Vec<Action>,
}

struct Heard {
    beat: Heartbeat,
    at: Instant,
    is_reported_stuck: bool,
}

impl Master {
    /// Its checkpoints have ids above `last_checkpoint`.
    pub fn new(plan: Arc<Plan>, placement: Placement, seed: u64, last_checkpoint: u64) -> Self {
        Self {
            placement,
            orders: Orders::default(),
            standings: vec![None; placement.workers],
            tasks: plan.tasks().map(|_| None).collect(),
            throttle: Throttle::new(&plan, seed),
            checkpoints: plan.checkpoints.map(|interval| Checkpoints::new(interval, last_checkpoint)),
            throttle_state: ThrottleState::Normal,
            has_news: false,
            actions: Vec::new(),
            plan,
        }
    }

    pub fn hear_task(&mut self, task: TaskId, beat: Heartbeat, now: Instant) {
        let Some(heard) = self.tasks.get_mut(task.0 as usize) else { return };
        let is_reported_stuck = heard.as_ref().is_some_and(|heard| heard.is_reported_stuck);
        *heard = Some(Heard { beat, at: now, is_reported_stuck });
        self.has_news = true;
    }

    /// Has a task count as stuck also if it never sends a heartbeat, as when it will not stop for a rollback.
    pub fn expect_all_tasks(&mut self, now: Instant) {
        (0..self.tasks.len() as u32).for_each(|task| self.hear_task(TaskId(task), Heartbeat::default(), now));
    }

    pub fn note_committed(&mut self, checkpoint: u64) {
        self.checkpoints.iter_mut().for_each(Checkpoints::note_committed);
        self.actions.push(Action::Report(Event::Checkpointed { checkpoint }));
        self.has_news = true;
    }

    pub fn hear_worker(&mut self, standing: Standing) {
        let Some(slot) = self.standings.get_mut(standing.worker) else { return };
        *slot = Some(standing);
        self.has_news = true;
        let mut merged = self.orders;
        merged.merge(standing.orders);
        if merged != self.orders {
            self.announce(merged);
        } else if merged != standing.orders {
            self.send_orders(standing.worker);
        } else if merged.phase == Phase::Draining && standing.worker != Placement::MASTER {
            self.send_orders(Placement::MASTER);
        }
    }

    /// To be called at each check of the throttle.
    pub fn check_throttle(&mut self) {
        let (state, waits) = self.throttle.check(|task| Some(&self.tasks[task.0 as usize].as_ref()?.beat));
        for (spout, wait) in waits {
            let worker = self.placement.worker_of(spout);
            self.actions.push(Action::Send { worker, message: Message::Wait(spout, wait) });
        }
        if std::mem::replace(&mut self.throttle_state, state) != state {
            self.actions.push(Action::Report(Event::Throttle { state }));
        }
    }

    /// What follows from all that was heard.
    pub fn decide(&mut self, now: Instant) -> Vec<Action> {
        // The master's own worker is heard at every heartbeat, so the silence of others is noticed too.
        if std::mem::take(&mut self.has_news) || self.deadline().is_some_and(|due| now >= due) {
            self.find_stuck(now);
            self.advance(now);
        }
        std::mem::take(&mut self.actions)
    }

    /// When [`decide`](Self::decide) has something to do without any news.
    pub fn deadline(&self) -> Option<Instant> {
        self.checkpoints.as_ref()?.deadline()
    }

    pub fn reports(&self) -> Vec<TaskReport> {
        let heard = self.plan.tasks().zip(&self.tasks).filter_map(|(task, heard)| Some((task, heard.as_ref()?)));
        heard.map(|(task, heard)| heard.beat.clone().into_report(task, self.placement)).collect()
    }

    fn find_stuck(&mut self, now: Instant) {
        for (task, heard) in self.plan.tasks().zip(&mut self.tasks) {
            let Some(heard) = heard else { continue };
            let is_stuck = heard.beat.is_stuck || now - heard.at > self.plan.config.stuck_timeout;
            if !std::mem::replace(&mut heard.is_reported_stuck, is_stuck) && is_stuck {
                self.actions.push(Action::Report(Event::Stuck { task: task.clone() }));
            }
        }
    }

    fn advance(&mut self, now: Instant) {
        let all = |holds: &dyn Fn(Role, TaskStatus) -> bool| {
            self.plan.tasks().zip(&self.tasks).all(|(task, heard)| {
                heard.as_ref().is_some_and(|heard| holds(self.plan.component_of(task.id()).role, heard.beat.status))
            })
        };
        if self.standings.contains(&None) || !all(&|_, status| status != TaskStatus::Starting) {
            return;
        }
        if all(&|_, status| status == TaskStatus::Finished) {
            return self.actions.push(Action::End);
        }
        // With acking the drain waits for a worker that may be restarting, since a loss in the drain is fatal.
        let is_whole = self.plan.config.ackers == 0 || self.standings.iter().flatten().all(|it| it.reaches_all);
        let is_exhausted = all(&|role, status| role != Role::Spout || status == TaskStatus::Exhausted);
        let is_saved = self.take_checkpoints(is_exhausted, now);
        let mut orders = self.orders;
        orders.advance(if is_exhausted && is_whole && is_saved { Phase::Draining } else { Phase::Running });
        if orders != self.orders {
            self.announce(orders);
        }
    }

    /// Says whether there is none left to take.
    fn take_checkpoints(&mut self, is_exhausted: bool, now: Instant) -> bool {
        while let Some(checkpoints) = &mut self.checkpoints {
            let all_saved = |id| self.tasks.iter().flatten().all(|heard| heard.beat.saved == id);
            match checkpoints.step(all_saved, is_exhausted, now) {
                Some(Step::Begin(id)) => self.tell_all(&Message::Checkpoint(id)),
                Some(Step::Commit(id)) => self.actions.push(Action::Commit(id)),
                None => return checkpoints.are_over(),
            }
        }
        true
    }

    fn announce(&mut self, orders: Orders) {
        self.orders = orders;
        (0..self.placement.workers).for_each(|worker| self.send_orders(worker));
    }

    /// The master's own worker drains last. If it died as the only one that knew, its successor would start the spouts
    /// again, for bolts that have finished.
    fn send_orders(&mut self, worker: usize) {
        let drains = |peer: usize| self.standings[peer].is_some_and(|it| it.orders.phase == Phase::Draining);
        if worker != Placement::MASTER || self.orders.phase < Phase::Draining || self.placement.peers().all(drains) {
            self.actions.push(Action::Send { worker, message: Message::Orders(self.orders) });
        }
    }

    fn tell_all(&mut self, message: &Message) {
        let send = |worker| Action::Send { worker, message: message.clone() };
        self.actions.extend((0..self.placement.workers).map(send));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::harness::model::component::Component;
    use crate::harness::model::config::TopologyConfig;

    #[test]
    fn its_own_worker_drains_only_when_every_other_has_said_that_it_does() {
        let spout = Component::new("spout", Role::Spout, 1, Vec::new());
        let plan = Plan::new("test".into(), TopologyConfig::new(), None, vec![spout]).unwrap();
        let (mut master, now) = (Master::new(plan.into(), Placement { worker: 0, workers: 3 }, 0, 0), Instant::now());
        master.hear_task(TaskId(0), Heartbeat { status: TaskStatus::Exhausted, ..Heartbeat::default() }, now);
        let mut told_after = |worker, phase| {
            let orders = Orders { phase, ..Orders::default() };
            master.hear_worker(Standing { worker, workers: 3, orders, reaches_all: true, ..Standing::default() });
            let told = |action| if let Action::Send { worker, .. } = action { Some(worker) } else { None };
            Vec::from_iter(master.decide(now).into_iter().filter_map(told))
        };
        assert_eq!([0, 1, 2].map(|worker| told_after(worker, Phase::Starting)), [vec![], vec![], vec![1, 2]]);
        assert_eq!([1, 2].map(|worker| told_after(worker, Phase::Draining)), [vec![], vec![0]]);
    }
}
