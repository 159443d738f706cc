//! A worker's own thread. It reads the control queue, sends heartbeats, mends links, runs the master, and at the end
//! closes the worker. It never waits for a task or for room, so control messages always flow.

use super::coordinator::Coordinator;
use super::descriptors::DescriptorWatch;
use super::monitor::Reports;
use super::peers::Peers;
use super::post::Post;
use super::siblings::Siblings;
use super::tasks::Tasks;
use super::transport::Transport;
use crate::harness::control::{Action, Farewell, Message, Phase, Presence, Standing};
use crate::harness::flow::events::Warning;
use crate::harness::flow::links::{Links, worker_named};
use crate::harness::flow::stop::Ending;
use crate::harness::flow::worker_state::WorkerState;
use crate::harness::model::error::RunError;
use crate::harness::model::event::Event;
use crate::harness::model::hash::random_seed;
use crate::harness::model::plan::Placement;
use crate::mesh::Mesh;
use crate::{ControlQueue, LostReason, TaskMessage};
use std::sync::Arc;
use std::task::{self, Poll};
use std::time::{Duration, Instant};

/// When to try again after a client's control lane had no room, or to look again for the end of halted tasks.
const RETRY: Duration = Duration::from_millis(20);
/// The longest that a run of calls goes on after they have turned slow, apart from the call that is under way.
const PROBE: Duration = Duration::from_millis(10);

/// Dropping it stops the worker, and waits for its tasks.
pub struct Supervisor {
    state: Arc<WorkerState>,
    control: ControlQueue,
    mesh: Mesh,
    links: Links,
    peers: Peers,
    post: Post,
    reports: Reports,
    pub tasks: Tasks,
    pub coordinator: Option<Coordinator>,
    /// Tells this run of the worker from its predecessor's.
    run: u64,
    last_checkpoint: u64,
    next_probe: Option<Instant>,
    descriptors: DescriptorWatch,
    parting: Parting,
    transport: Option<Transport>,
}

/// How a worker tells the others of the end.
pub enum Parting {
    Directly(Siblings),
    Within(Duration),
}

impl Supervisor {
    pub fn new(
        state: Arc<WorkerState>,
        (transport, mesh, links): (Transport, Mesh, Links),
        tasks: Tasks,
        coordinator: Option<Coordinator>,
        parting: Parting,
    ) -> Self {
        let now = Instant::now();
        Self {
            control: mesh.server().control_queue(),
            mesh,
            links,
            peers: Peers::new(state.placement.peers()),
            post: Post::default(),
            reports: Reports::new(&state, now),
            tasks,
            coordinator,
            run: random_seed(),
            last_checkpoint: 0,
            next_probe: None,
            descriptors: DescriptorWatch::new(now),
            parting,
            transport: Some(transport),
            state,
        }
    }

    pub fn run(mut self) {
        while !self.state.stop.has_ended() {
            match self.turn() {
                Ok(deadline) if !self.state.stop.has_ended() => self.state.supervisor.pause(deadline),
                Ok(_) => {}
                Err(error) => self.fail(error),
            }
        }
        self.say_farewell();
    }

    /// Returns when the next is due.
    fn turn(&mut self) -> Result<Option<Instant>, RunError> {
        // A worker says farewell before it closes its server. Looking at the links first, and acting on them only
        // after the control queue, keeps an orderly end from being taken for a loss.
        let losses: Vec<_> = self.links.iter().filter_map(|(&worker, link)| Some((worker, link.loss()?))).collect();
        let (reached, dialled_by) =
            self.transport.as_ref().map_or((0, 0), |it| it.workers_connected(self.state.placement));
        let reaches_all = losses.is_empty() && reached == self.links.len();
        self.read_control();
        for (worker, reason) in losses {
            if !self.peers.gone.contains(&worker) {
                self.mend(worker, reason)?;
            }
        }
        if dialled_by >= self.links.len() {
            self.state.note_dialled_by_all();
        }
        if reaches_all && self.peers.note_all_reached() {
            self.state.post_to_all(|mail| mail.has_lost_tuples = true);
        }
        let now = Instant::now();
        self.descriptors.check(reaches_all && self.state.is_dialled_by_all(), now)?;
        self.tasks.go_on()?;
        self.tasks.discard_stragglers();
        self.probe(now);
        self.report(reaches_all, now);
        self.run_master(now)?;
        let retry = (self.send_post() || self.tasks.are_rolling_back()).then(|| now + RETRY);
        let master = self.coordinator.as_ref().and_then(|coordinator| coordinator.master.lock().deadline());
        let deadlines = [Some(self.reports.deadline()), self.next_probe, self.descriptors.next, master, retry];
        Ok(deadlines.into_iter().flatten().min())
    }

    /// Says whether anything is left.
    fn send_post(&mut self) -> bool {
        let is_current = |worker| self.state.plan.excludes_released_workers() || self.peers.has_greeted(worker);
        self.post.send(&self.links, self.tasks.attempt(), is_current)
    }

    fn probe(&mut self, now: Instant) {
        if self.next_probe.take_if(|due| now >= *due).is_some() {
            self.state.probe_all();
        }
        if self.state.wants_probe() {
            self.next_probe.get_or_insert(now + PROBE);
        }
    }

    fn read_control(&mut self) {
        let waker = self.state.supervisor.waker().clone();
        while let Poll::Ready(Ok(message)) = self.control.poll_recv(&mut task::Context::from_waker(&waker)) {
            self.receive(&message);
        }
    }

    fn receive(&mut self, received: &TaskMessage) {
        let (events, own) = (&self.state.events, self.state.placement.workers);
        match Message::from_wire(received) {
            Some((Message::Greeting { losses }, _)) => {
                let worker = received.peer().and_then(|peer| worker_named(peer.name()));
                if worker.is_some_and(|worker| self.peers.hear_greeting(worker, losses)) {
                    self.state.post_to_all(|mail| mail.has_lost_tuples = true);
                }
            }
            Some((Message::Standing(Standing { worker, workers, .. }), _)) if workers != own => {
                self.fail(RunError::Placement(format!("worker {worker} has {workers} addresses, the master {own}")));
            }
            Some((message, attempt)) if message.is_of_one_attempt() && attempt != self.tasks.attempt() => {}
            Some((message, _)) => self.handle(message),
            None => {
                let problem = format!("a control message from task {} is malformed", received.source());
                events.warn_of(Warning::StrayMessage, &problem);
            }
        }
    }

    fn handle(&mut self, message: Message) {
        let state = &self.state;
        let mailbox = message.task().and_then(|task| state.cells.get(&task)).map(|cell| &cell.mailbox);
        match (message, mailbox, &mut self.coordinator) {
            (Message::Verdicts(_, verdicts), Some(mailbox), _) => mailbox.post(|mail| mail.verdicts.push(verdicts)),
            (Message::Wait(_, wait), Some(mailbox), _) => mailbox.post(|mail| mail.wait = Some(wait)),
            (Message::Orders(orders), ..) => state.amend_orders(|own| own.merge(orders)),
            (Message::Settled(spout, serials), ..) => state.note_settled(spout, serials),
            (Message::BatchSize(bolt, size), ..) => state.set_batch_size(bolt, size),
            (Message::Heartbeat(task, beat), _, Some(coordinator)) => {
                coordinator.master.lock().hear_task(task, beat, Instant::now())
            }
            (Message::Standing(standing), _, Some(coordinator)) => coordinator.master.lock().hear_worker(standing),
            (Message::Presence(presence), _, Some(coordinator)) => coordinator.hear(presence),
            (Message::Checkpoint(id), ..) => {
                self.last_checkpoint = id;
                state.post_to_all(|mail| mail.checkpoint = Some(id));
            }
            (Message::Attempt(attempt), ..) if state.plan.checkpoints.is_some() => {
                if attempt.run == self.run && attempt.number > self.tasks.attempt() {
                    self.tasks.roll_back(attempt);
                    self.post.forget_attempt();
                    self.reports = Reports::new(state, Instant::now());
                }
            }
            (Message::Farewell(farewell), ..) => {
                self.peers.gone.insert(farewell.worker);
                state.stop.set(ending_after(farewell));
            }
            _ => state.events.warn_of(Warning::StrayMessage, &"a control message has come to the wrong worker"),
        }
    }

    fn fail(&self, error: RunError) {
        self.state.stop.set(Ending::Failed(error));
    }

    /// Tuples were lost with the session. Only acking or a checkpoint makes up for that.
    fn mend(&mut self, worker: usize, reason: LostReason) -> Result<(), RunError> {
        use LostReason::{Evicted, ServerClosed, ServerGone, ServerRestarted, SessionExpired, Unreachable};
        let may_return = match reason {
            ServerRestarted | ServerClosed | ServerGone | Evicted | SessionExpired => true,
            // In the drain it may have ended for good, with a farewell that never arrived.
            Unreachable(_) => self.state.orders().phase < Phase::Draining,
            _ => false,
        };
        let goes_on = may_return && self.state.plan.can_recover() && !self.state.stop.has_ended();
        // A restarted worker is dialled in any case, to be told of the end.
        if goes_on || reason == ServerRestarted {
            self.links[&worker].redial().map_err(RunError::of_mesh)?;
        }
        if !goes_on {
            return Err(RunError::WorkerLost { worker, reason });
        }
        self.peers.note_redial(worker, &reason);
        self.state.post_to_all(|mail| mail.has_new_session = true);
        self.reports.repeat_all(Instant::now());
        self.state.events.report(&Event::Redialling { worker, reason });
        Ok(())
    }

    /// Tells the master and the other workers what is due, and what has changed.
    fn report(&mut self, reaches_all: bool, now: Instant) {
        let Placement { worker, workers } = self.state.placement;
        self.peers.take_greetings().for_each(|(peer, greeting)| self.post.queue(peer, greeting));
        let standing = Standing { worker, workers, orders: self.state.orders(), reaches_all };
        let (run, losses, attempt) = (self.run, self.peers.losses, self.tasks.attempt());
        let presence = Presence { worker, run, losses, reaches_all, attempt, last_checkpoint: self.last_checkpoint };
        if self.reports.check(&self.state, now) {
            self.coordinator.iter().for_each(|coordinator| coordinator.master.lock().check_throttle());
        }
        // What halted tasks have to say is of the attempt before.
        if !self.tasks.are_rolling_back() {
            self.reports.report_tasks(&self.state, &mut self.post);
        }
        self.reports.report_worker(standing, self.state.plan.checkpoints.map(|_| presence), &mut self.post);
    }

    fn run_master(&mut self, now: Instant) -> Result<(), RunError> {
        if self.coordinator.is_some() {
            self.post.take_for(Placement::MASTER).into_iter().for_each(|message| self.handle(message));
        }
        let Some(coordinator) = &mut self.coordinator else { return Ok(()) };
        for action in coordinator.decide(&self.state, now)? {
            match action {
                Action::Send { worker: Placement::MASTER, message } => {
                    self.handle(message);
                    // It may have something to report.
                    self.state.supervisor.waker().wake_by_ref();
                }
                Action::Send { worker, message } => self.post.queue(worker, message),
                Action::Report(event) => self.state.events.report(&event),
                Action::Commit(_) => unreachable!("the coordinator has done it"),
                Action::End => self.state.stop.set(Ending::Drained),
            }
        }
        Ok(())
    }

    /// Tells the others how the topology has ended, and waits until each has said the same or has gone.
    fn say_farewell(&mut self) {
        let (worker, ending) = (self.state.placement.worker, self.state.stop.ending());
        let failure = match &ending {
            Some(Ending::Drained) => None,
            Some(Ending::Failed(RunError::Remote { worker, message })) => Some((*worker, message.clone())),
            Some(Ending::Failed(error)) => Some((worker, error.to_string())),
            Some(Ending::Stopped) | None => Some((worker, "the topology was stopped".into())),
        };
        let farewell = Farewell { worker, failure };
        let timeout = match (&self.parting, ending) {
            (Parting::Directly(siblings), _) => return siblings.end(ending_after(farewell)),
            // Those that it has not reached by now it never will.
            (&Parting::Within(timeout), Some(Ending::Failed(RunError::Descriptors { .. }))) => timeout.min(5 * RETRY),
            (&Parting::Within(timeout), _) => timeout,
        };
        self.post = Post::default();
        self.links.keys().for_each(|&peer| self.post.queue(peer, Message::Farewell(farewell.clone())));
        let deadline = Instant::now() + timeout;
        loop {
            let retry = self.send_post().then(|| Instant::now() + RETRY);
            self.read_control();
            let mut unheard = self.links.iter().filter(|(peer, _)| !self.peers.gone.contains(peer));
            if unheard.all(|(_, link)| link.loss().is_some()) || Instant::now() >= deadline {
                return;
            }
            self.state.supervisor.pause(Some(retry.map_or(deadline, |retry| retry.min(deadline))));
        }
    }
}

fn ending_after(farewell: Farewell) -> Ending {
    farewell.failure.map_or(Ending::Drained, |(worker, message)| Ending::Failed(RunError::Remote { worker, message }))
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        self.state.stop.set(Ending::Stopped);
        _ = self.mesh.close(Duration::ZERO);
        self.transport = None;
        self.state.join_tasks();
    }
}
