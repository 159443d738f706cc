//! Looks after a worker's tasks, and makes its heartbeats.

use super::peers::Peers;
use crate::harness::control::{Heartbeat, Message, Pressure, Standing};
use crate::harness::flow::cell::{Pulse, TaskCell};
use crate::harness::flow::worker_state::WorkerState;
use crate::harness::model::plan::Placement;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Says what has changed at once, and everything at each heartbeat.
pub struct Reports {
    monitors: Vec<Monitor>,
    last_standing: Option<Standing>,
    next_heartbeat: Instant,
    next_check: Option<Instant>,
    has_news: bool,
}

impl Reports {
    pub fn new(state: &WorkerState, now: Instant) -> Self {
        Self {
            monitors: state.cells.values().map(|cell| Monitor::new(cell.clone(), now)).collect(),
            last_standing: None,
            next_heartbeat: now,
            next_check: state.plan.config.throttle.map(|_| now),
            has_news: false,
        }
    }

    pub fn deadline(&self) -> Instant {
        self.next_check.map_or(self.next_heartbeat, |check| check.min(self.next_heartbeat))
    }

    /// For a worker that has joined.
    pub fn repeat_all(&mut self, now: Instant) {
        self.next_heartbeat = now;
        self.monitors.iter_mut().for_each(|monitor| monitor.last_broadcast = None);
    }

    /// Looks at the tasks if it is time. Says whether the throttle is due for a check.
    pub fn check(&mut self, state: &WorkerState, now: Instant) -> bool {
        let config = &state.plan.config;
        if now >= self.next_heartbeat {
            self.next_heartbeat = now + config.heartbeat;
            self.monitors.iter_mut().for_each(|monitor| monitor.probe(config.stuck_timeout, now));
            (self.last_standing, self.has_news) = (None, true);
        }
        let is_due = self.next_check.is_some_and(|due| now >= due);
        if is_due {
            self.next_check = config.throttle.map(|interval| now + interval);
            self.monitors.iter_mut().for_each(Monitor::check_pressure);
            self.has_news = true;
        }
        is_due
    }

    pub fn report_tasks(&mut self, state: &WorkerState, peers: &mut Peers) {
        if !(state.take_news() | std::mem::take(&mut self.has_news)) {
            return;
        }
        for monitor in &mut self.monitors {
            monitor.heartbeat().into_iter().for_each(|beat| peers.queue(Placement::MASTER, beat));
            monitor.broadcast(state).iter().for_each(|message| peers.queue_for_all(message));
        }
    }

    pub fn report_worker(&mut self, standing: Standing, peers: &mut Peers) {
        if self.last_standing.replace(standing) != Some(standing) {
            peers.queue(Placement::MASTER, Message::Standing(standing));
        }
    }
}

struct Monitor {
    cell: Arc<TaskCell>,
    /// The executor's last sign of life, and when that was first seen.
    pulse: (Pulse, Instant),
    pressure: Pressure,
    is_stuck: bool,
    last_sent: Option<Heartbeat>,
    last_broadcast: Option<Message>,
}

impl Monitor {
    fn new(cell: Arc<TaskCell>, now: Instant) -> Self {
        let (pressure, last_sent, last_broadcast) = Default::default();
        Self { cell, pulse: (Pulse::default(), now), pressure, is_stuck: false, last_sent, last_broadcast }
    }

    /// Finds out whether the executor has answered the last probe, sends the next, and makes a heartbeat due.
    fn probe(&mut self, stuck_timeout: Duration, now: Instant) {
        let pulse = self.cell.vitals(|vitals| vitals.pulse);
        if pulse.is_waiting || pulse != self.pulse.0 {
            self.pulse = (pulse, now);
        }
        self.is_stuck = now - self.pulse.1 >= stuck_timeout;
        self.cell.mailbox.probe();
        self.last_sent = None;
    }

    fn check_pressure(&mut self) {
        self.pressure.check(self.cell.queue.is_high(), &self.cell.heartbeat().metrics);
        // So that its counters are fresh at the next check.
        self.cell.mailbox.probe();
    }

    /// A heartbeat, if one is due or the master has something to learn.
    fn heartbeat(&mut self) -> Option<Message> {
        let beat = Heartbeat { is_stuck: self.is_stuck, overload: self.pressure.overload(), ..self.cell.heartbeat() };
        let gist = |beat: &Heartbeat| (beat.status, beat.overload, beat.confirmed_wait, beat.saved);
        if self.last_sent.as_ref().is_some_and(|last| gist(last) == gist(&beat)) {
            return None;
        }
        self.last_sent = Some(beat.clone());
        Some(Message::Heartbeat(self.cell.name.id(), beat))
    }

    /// What every worker has to know of the task, if that has changed.
    fn broadcast(&mut self, state: &WorkerState) -> Option<Message> {
        let task = self.cell.name.id();
        let broadcast = match state.plan.config.target_delay {
            Some(_) if state.plan.is_bolt(task) => Message::BatchSize(task, state.batch_size(task)),
            _ => Message::Settled(task, self.cell.vitals(|vitals| vitals.settled.clone())?),
        };
        Some(broadcast).filter(|it| self.last_broadcast.replace(it.clone()).as_ref() != Some(it))
    }
}
