//! A worker's own thread. It reads the control queue, sends heartbeats, mends links, runs the master, and at the end
//! closes the worker. It never waits for a task or for room, so control messages always flow.

use super::monitor::Monitor;
use super::post::Post;
use super::transport::Transport;
use crate::harness::control::{Action, Farewell, Master, Message, Phase, Standing};
use crate::harness::flow::links::Links;
use crate::harness::flow::stop::Ending;
use crate::harness::flow::worker_state::WorkerState;
use crate::harness::model::error::RunError;
use crate::harness::model::event::Event;
use crate::harness::model::plan::Placement;
use crate::mesh::Mesh;
use crate::{ControlQueue, LostReason};
use parking_lot::Mutex;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::task::{self, Poll};
use std::time::{Duration, Instant};

/// When to try again after a client's control lane had no room.
const RETRY: Duration = Duration::from_millis(20);

/// Dropping it stops the worker, and waits for its tasks.
pub struct Supervisor {
    state: Arc<WorkerState>,
    control: ControlQueue,
    mesh: Mesh,
    links: Links,
    post: Post,
    monitors: Vec<Monitor>,
    pub master: Option<Arc<Mutex<Master>>>,
    last_standing: Option<Standing>,
    next_heartbeat: Instant,
    next_check: Option<Instant>,
    /// The workers that have said farewell.
    gone: BTreeSet<usize>,
    close_timeout: Duration,
    transport: Option<Transport>,
}

impl Supervisor {
    pub fn new(
        state: Arc<WorkerState>,
        transport: Transport,
        mesh: Mesh,
        links: Links,
        close_timeout: Duration,
    ) -> Self {
        let (now, placement) = (Instant::now(), state.placement);
        let master = || Arc::new(Mutex::new(Master::new(state.plan.clone(), placement, fastrand::u64(..))));
        Self {
            control: mesh.server().control_queue(),
            mesh,
            links,
            post: Post::default(),
            monitors: state.cells.values().map(|cell| Monitor::new(cell.clone(), now)).collect(),
            master: (placement.worker == Placement::MASTER).then(master),
            last_standing: None,
            next_heartbeat: now,
            next_check: state.plan.config.throttle.map(|_| now),
            gone: BTreeSet::new(),
            close_timeout,
            transport: Some(transport),
            state,
        }
    }

    pub fn run(mut self) {
        while !self.state.stop.is_set() {
            // A worker says farewell before it closes its server. Looking at the links first, and acting on them only
            // after the control queue, keeps an orderly end from being taken for a loss.
            let losses: Vec<_> = self.links.iter().filter_map(|(&worker, link)| Some((worker, link.loss()?))).collect();
            let reached = self.transport.as_ref().map_or(0, Transport::workers_reached);
            let reaches_all = losses.is_empty() && reached == self.links.len();
            self.read_control();
            for (worker, reason) in losses {
                if !self.gone.contains(&worker) {
                    self.mend(worker, reason);
                }
            }
            let now = Instant::now();
            self.report(reaches_all, now);
            self.run_master(now);
            let retry = self.post.send(&self.links).then(|| now + RETRY);
            if !self.state.stop.is_set() {
                self.state
                    .supervisor
                    .pause([Some(self.next_heartbeat), self.next_check, retry].into_iter().flatten().min());
            }
        }
        self.say_farewell();
    }

    fn read_control(&mut self) {
        let waker = self.state.supervisor.waker().clone();
        while let Poll::Ready(Ok(message)) = self.control.poll_recv(&mut task::Context::from_waker(&waker)) {
            match Message::decode(message.payload()) {
                Some(message) => self.handle(message),
                None => tracing::warn!("a control message from task {} is malformed", message.source()),
            }
        }
    }

    fn handle(&mut self, message: Message) {
        let state = &self.state;
        let mailbox = message.task().and_then(|task| state.cells.get(&task)).map(|cell| &cell.mailbox);
        match (message, mailbox, &self.master) {
            (Message::Verdicts(_, verdicts), Some(mailbox), _) => mailbox.post(|mail| mail.verdicts.push(verdicts)),
            (Message::Wait(_, wait), Some(mailbox), _) => mailbox.post(|mail| mail.wait = Some(wait)),
            (Message::Orders(orders), ..) => state.amend_orders(|own| own.merge(orders)),
            (Message::Heartbeat(task, beat), _, Some(master)) => master.lock().hear_task(task, beat, Instant::now()),
            (Message::Standing(Standing { worker, workers, .. }), ..) if workers != state.placement.workers => {
                let own = state.placement.workers;
                self.fail(RunError::Placement(format!("worker {worker} has {workers} addresses, the master {own}")));
            }
            (Message::Standing(standing), _, Some(master)) => master.lock().hear_worker(standing),
            (Message::Farewell(Farewell { worker, failure }), ..) => {
                self.gone.insert(worker);
                let failure = failure.map(|(worker, message)| RunError::Remote { worker, message });
                state.stop.set(failure.map_or(Ending::Drained, Ending::Failed));
            }
            (message, ..) => tracing::warn!("a control message has come to the wrong worker: {message:?}"),
        }
    }

    fn fail(&self, error: RunError) {
        self.state.stop.set(Ending::Failed(error));
    }

    /// Tuples were lost with the session. Only acking makes up for that, and only while the spouts still run.
    fn mend(&mut self, worker: usize, reason: LostReason) {
        use LostReason::{Evicted, ServerClosed, ServerGone, ServerRestarted, SessionExpired, Unreachable};
        let may_return =
            matches!(reason, ServerRestarted | ServerClosed | ServerGone | Evicted | SessionExpired | Unreachable(_));
        let can_replay = self.state.plan.config.ackers > 0 && self.state.orders().phase < Phase::Draining;
        let goes_on = may_return && can_replay && !self.state.stop.is_set();
        // A restarted worker is dialled in any case, to be told of the end.
        if (goes_on || reason == ServerRestarted)
            && let Err(error) = self.links[&worker].redial()
        {
            return self.fail(RunError::of_mesh(error));
        }
        if goes_on {
            self.state.events.report(&Event::Redialling { worker, reason });
            self.next_heartbeat = Instant::now();
        } else {
            self.fail(RunError::WorkerLost { worker, reason });
        }
    }

    /// Tells the master what is due, and what has changed.
    fn report(&mut self, reaches_all: bool, now: Instant) {
        let (config, mut has_news) = (&self.state.plan.config, self.state.take_news());
        if now >= self.next_heartbeat {
            self.next_heartbeat = now + config.heartbeat;
            self.monitors.iter_mut().for_each(|monitor| monitor.probe(config.stuck_timeout, now));
            (self.last_standing, has_news) = (None, true);
        }
        if self.next_check.is_some_and(|due| now >= due) {
            self.next_check = config.throttle.map(|interval| now + interval);
            self.monitors.iter_mut().for_each(Monitor::check_pressure);
            self.master.iter().for_each(|master| master.lock().check_throttle());
            has_news = true;
        }
        if has_news {
            let beats = self.monitors.iter_mut().filter_map(Monitor::heartbeat);
            beats.for_each(|beat| self.post.queue(Placement::MASTER, beat));
        }
        let Placement { worker, workers } = self.state.placement;
        let standing = Standing { worker, workers, orders: self.state.orders(), reaches_all };
        if self.last_standing.replace(standing) != Some(standing) {
            self.post.queue(Placement::MASTER, Message::Standing(standing));
        }
    }

    fn run_master(&mut self, now: Instant) {
        let Some(master) = self.master.clone() else { return };
        self.post.take_for(Placement::MASTER).into_iter().for_each(|message| self.handle(message));
        let actions = master.lock().decide(now);
        for action in actions {
            match action {
                Action::Send { worker: Placement::MASTER, message } => self.handle(message),
                Action::Send { worker, message } => self.post.queue(worker, message),
                Action::Report(event) => self.state.events.report(&event),
                Action::End => self.state.stop.set(Ending::Drained),
            }
        }
    }

    /// Tells the others how the topology has ended, and waits until each has said the same or has gone.
    fn say_farewell(&mut self) {
        let worker = self.state.placement.worker;
        let failure = match self.state.stop.ending() {
            Some(Ending::Drained) => None,
            Some(Ending::Failed(RunError::Remote { worker, message })) => Some((worker, message)),
            Some(Ending::Failed(error)) => Some((worker, error.to_string())),
            Some(Ending::Stopped) | None => Some((worker, "the topology was stopped".into())),
        };
        let farewell = Message::Farewell(Farewell { worker, failure });
        self.post = Post::default();
        self.links.keys().for_each(|&peer| self.post.queue(peer, farewell.clone()));
        let deadline = Instant::now() + self.close_timeout;
        loop {
            let retry = self.post.send(&self.links).then(|| Instant::now() + RETRY);
            self.read_control();
            let mut unheard = self.links.iter().filter(|(peer, _)| !self.gone.contains(peer));
            if unheard.all(|(_, link)| link.loss().is_some()) || Instant::now() >= deadline {
                return;
            }
            self.state.supervisor.pause(Some(retry.map_or(deadline, |retry| retry.min(deadline))));
        }
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        self.state.stop.set(Ending::Stopped);
        // This wakes the tasks that wait for room in a channel.
        _ = self.mesh.close(Duration::ZERO);
        self.transport = None;
        self.state.join_tasks();
    }
}
