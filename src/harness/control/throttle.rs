//! The topology-wide throttle: how a worker finds a bolt overloaded, and how the master slows the spouts for it.

use super::{Heartbeat, Wait};
use crate::TaskId;
use crate::harness::model::component::Role;
use crate::harness::model::event::ThrottleState;
use crate::harness::model::plan::Plan;
use crate::harness::model::report::TaskMetrics;
use std::time::Duration;

const CHECKS_IN_A_ROW: u32 = 4;
const RELIEF_MARK: f64 = 0.05;

/// Finds out when a bolt is overloaded, and when it is relieved.
#[derive(Default)]
pub struct Pressure {
    high_checks: u32,
    low_checks: u32,
    /// The counters that the time per tuple is measured from.
    since: (u64, Duration),
    overload: Option<Duration>,
}

impl Pressure {
    /// `is_high` holds from when the queue passes its high mark until it is back at the low one.
    pub fn check(&mut self, is_high: bool, metrics: &TaskMetrics) {
        let now = (metrics.executed, metrics.execute_time);
        self.high_checks = if is_high { self.high_checks.saturating_add(1) } else { 0 };
        self.low_checks = if metrics.queue_fill < RELIEF_MARK { self.low_checks.saturating_add(1) } else { 0 };
        if self.high_checks >= CHECKS_IN_A_ROW && now.0 > self.since.0 {
            self.overload = Some(now.1.saturating_sub(self.since.1).div_f64((now.0 - self.since.0) as f64));
            self.high_checks = 0;
        } else if self.low_checks >= CHECKS_IN_A_ROW {
            self.overload = None;
        }
        if self.high_checks == 0 {
            self.since = now;
        }
    }

    /// The bolt's time per tuple, while it counts as overloaded.
    pub fn overload(&self) -> Option<Duration> {
        self.overload
    }
}

/// After relief a wait is halved at each check, and is zero at this one.
const STEPS_DOWN: u32 = 4;

pub struct Throttle {
    spouts: Vec<Spout>,
    /// Starts at random, so that no confirmation meant for an earlier master counts.
    last_serial: u64,
}

struct Spout {
    task: TaskId,
    downstream: Vec<TaskId>,
    wait: Wait,
    /// Zero while a bolt downstream is overloaded.
    steps_taken: u32,
}

impl Throttle {
    pub fn new(plan: &Plan, first_serial: u64) -> Self {
        let spout = |task| {
            let bolts = plan.downstream_of(task);
            let mut downstream = plan.tasks_in(Role::Bolt);
            downstream.retain(|&bolt| bolts.contains(&plan.component_number(bolt)));
            Spout { task, downstream, wait: Wait::default(), steps_taken: STEPS_DOWN }
        };
        Self { spouts: plan.tasks_in(Role::Spout).into_iter().map(spout).collect(), last_serial: first_serial }
    }

    /// Sets each spout's wait. Returns the state, and the waits that are not confirmed yet.
    pub fn check<'a>(
        &mut self,
        heartbeat_of: impl Fn(TaskId) -> Option<&'a Heartbeat>,
    ) -> (ThrottleState, Vec<(TaskId, Wait)>) {
        let mut unconfirmed = Vec::new();
        for spout in &mut self.spouts {
            let slowest = spout.downstream.iter().filter_map(|&bolt| heartbeat_of(bolt)?.overload).max();
            spout.steps_taken = if slowest.is_some() { 0 } else { STEPS_DOWN.min(spout.steps_taken + 1) };
            let eased = if spout.steps_taken < STEPS_DOWN { spout.wait.per_tuple / 2 } else { Duration::ZERO };
            let per_tuple = slowest.unwrap_or(eased);
            if per_tuple != spout.wait.per_tuple {
                self.last_serial = self.last_serial.wrapping_add(1);
                spout.wait = Wait { serial: self.last_serial, per_tuple };
            }
            if heartbeat_of(spout.task).is_some_and(|beat| beat.confirmed_wait != spout.wait.serial) {
                unconfirmed.push((spout.task, spout.wait));
            }
        }
        let state = match self.spouts.iter().map(|spout| spout.steps_taken).min() {
            Some(0) => ThrottleState::Throttled,
            Some(STEPS_DOWN) if unconfirmed.is_empty() => ThrottleState::Normal,
            _ => ThrottleState::Releasing,
        };
        (state, unconfirmed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each check finds ten more tuples executed, at a millisecond each.
    fn overloads(fills: &[f64]) -> Vec<Option<u128>> {
        let (mut pressure, mut metrics) = (Pressure::default(), TaskMetrics::default());
        let check = |&fill: &f64| {
            metrics.executed += 10;
            metrics.execute_time += Duration::from_millis(10);
            metrics.queue_fill = fill;
            pressure.check(fill > 0.8, &metrics);
            pressure.overload().map(|time| time.as_micros())
        };
        fills.iter().map(check).collect()
    }

    #[test]
    fn overload_takes_four_high_checks_in_a_row() {
        let found = overloads(&[0.9, 0.9, 0.9, 0.5, 0.9, 0.9, 0.9, 0.9]);
        assert_eq!(found, [None, None, None, None, None, None, None, Some(1000)]);
    }

    #[test]
    fn relief_takes_four_checks_in_a_row_below_a_twentieth() {
        let found = overloads(&[0.9, 0.9, 0.9, 0.9, 0.0, 0.0, 0.0, 0.05, 0.04, 0.04, 0.04, 0.04]);
        assert_eq!(found[3..11], [Some(1000); 8]);
        assert_eq!(found[11], None);
    }

    #[test]
    fn the_wait_follows_the_slowest_bolt_and_steps_down_and_only_a_confirmation_ends_it() {
        let spout = |task, downstream| Spout { task, downstream, wait: Wait::default(), steps_taken: STEPS_DOWN };
        let spouts = vec![spout(TaskId(0), vec![TaskId(2), TaskId(3)]), spout(TaskId(1), vec![TaskId(4)])];
        let mut throttle = Throttle { spouts, last_serial: 100 };
        let mut beats = vec![Heartbeat::default(); 5];
        let mut check = |beats: &[Heartbeat]| {
            let (state, waits) = throttle.check(|task| beats.get(task.0 as usize));
            (state, Vec::from_iter(waits.iter().map(|(task, wait)| (task.0, wait.per_tuple.as_millis()))))
        };
        assert_eq!(check(&beats), (ThrottleState::Normal, vec![]));

        beats[2].overload = Some(Duration::from_millis(1));
        beats[3].overload = Some(Duration::from_millis(8));
        assert_eq!(check(&beats), (ThrottleState::Throttled, vec![(0, 8)]));

        (beats[2].overload, beats[3].overload) = (None, None);
        for millis in [4, 2, 1, 0, 0] {
            assert_eq!(check(&beats), (ThrottleState::Releasing, vec![(0, millis)]));
        }
        beats[0].confirmed_wait = 104;
        assert_eq!(check(&beats).0, ThrottleState::Releasing, "that was the wait before the last");
        beats[0].confirmed_wait = 105;
        assert_eq!(check(&beats), (ThrottleState::Normal, vec![]));
    }
}
