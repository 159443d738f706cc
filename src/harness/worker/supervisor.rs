//! A worker's own thread. It reads the control queue, sends heartbeats, mends links, runs the master, and at the end
//! closes the worker. It never waits for a task or for room, so control messages always flow.

use super::coordinator::Coordinator;
use super::monitor::Reports;
use super::peers::Peers;
use super::tasks::Tasks;
use crate::harness::control::{Action, Farewell, Message, Standing};
use crate::harness::flow::events::Warning;
use crate::harness::flow::stop::{Ending, StopSignal};
use crate::harness::flow::worker_state::WorkerState;
use crate::harness::model::error::RunError;
use crate::harness::model::hash::random_seed;
use crate::harness::model::plan::Placement;
use crate::{ControlQueue, LostReason, TaskMessage};
use parking_lot::Mutex;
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
    peers: Peers,
    reports: Reports,
    pub tasks: Tasks,
    pub coordinator: Option<Coordinator>,
    /// Tells this run of the worker from its predecessor's.
    run: u64,
    last_checkpoint: u64,
    next_probe: Option<Instant>,
    parting: Parting,
}

/// How a worker tells the others of the end.
pub enum Parting {
    Directly(Siblings),
    Within(Duration),
}

/// The workers of a topology that runs wholly in this process, and the first ending among them. They tell each other of
/// it directly, so that does not wait for a connection that may never come about.
#[derive(Clone, Default)]
pub struct Siblings(Arc<Mutex<Family>>);

type Family = (Vec<Arc<StopSignal>>, Option<Ending>);

impl Siblings {
    pub fn join(&self, worker: &Arc<StopSignal>) {
        let (workers, ending) = &mut *self.0.lock();
        ending.iter().for_each(|ending| worker.set(ending.clone()));
        workers.push(worker.clone());
    }

    fn end(&self, ending: Ending) {
        let (workers, first) = &mut *self.0.lock();
        let ending = first.get_or_insert(ending);
        workers.iter().for_each(|worker| worker.set(ending.clone()));
    }
}

impl Supervisor {
    pub fn new(
        state: Arc<WorkerState>,
        peers: Peers,
        tasks: Tasks,
        coordinator: Option<Coordinator>,
        parting: Parting,
    ) -> Self {
        let now = Instant::now();
        Self {
            control: peers.server().control_queue(),
            peers,
            reports: Reports::new(&state, now),
            tasks,
            coordinator,
            run: random_seed(),
            last_checkpoint: 0,
            next_probe: None,
            parting,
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
        // A worker says farewell before it closes. Taking the mesh's events first, and acting on them only after the
        // control queue, keeps an orderly end from being taken for a loss.
        let (changes, now) = (self.peers.take_changes(), Instant::now());
        self.read_control();
        for (worker, loss) in changes {
            match loss {
                Some(reason) if self.state.stop.has_ended() => self.peers.note_gone(worker, &reason),
                Some(reason) => self.peers.lose(worker, reason)?,
                None => {
                    self.peers.admit(worker);
                    self.reports.repeat_all(now);
                }
            }
        }
        let look = self.peers.check(now)?;
        self.tasks.go_on()?;
        self.probe(now);
        self.report(now);
        self.run_master(now)?;
        let retry = (self.peers.send(self.tasks.attempt()) || self.tasks.are_rolling_back()).then(|| now + RETRY);
        let master = self.coordinator.as_ref().and_then(|coordinator| coordinator.master.lock().deadline());
        Ok([Some(self.reports.deadline()), self.next_probe, look, master, retry].into_iter().flatten().min())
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
        match Message::from_wire(received.payload()) {
            Some((_, Message::Standing(Standing { worker, workers, .. }))) if workers != own => {
                self.fail(RunError::Placement(format!("worker {worker} has {workers} addresses, the master {own}")));
            }
            Some((attempt, message)) if message.is_of_one_attempt() && attempt != self.tasks.attempt() => {}
            Some((_, message)) => self.handle(message),
            None => events.warn_of(Warning::StrayMessage, &"a control message is malformed"),
        }
    }

    fn handle(&mut self, message: Message) {
        let state = &self.state;
        let mailbox = message.task().and_then(|task| state.cells.get(&task)).map(|cell| &cell.mailbox);
        match (message, mailbox, &mut self.coordinator) {
            (Message::Verdicts(_, verdicts), Some(mailbox), _) => mailbox.post(|mail| mail.verdicts.push(verdicts)),
            (Message::Wait(_, wait), Some(mailbox), _) => mailbox.post(|mail| mail.wait = Some(wait)),
            (Message::Orders(orders), ..) => state.amend_orders(|own| own.merge(orders)),
            (Message::Losses(worker, count), ..) => self.peers.hear_losses(worker, count),
            (Message::Settled(spout, serials), ..) => state.note_settled(spout, serials),
            (Message::BatchSize(bolt, size), ..) => state.set_batch_size(bolt, size),
            (Message::Heartbeat(task, beat), _, Some(coordinator)) => {
                coordinator.master.lock().hear_task(task, beat, Instant::now())
            }
            (Message::Standing(standing), _, Some(coordinator)) => coordinator.hear(standing, self.tasks.attempt()),
            (Message::Checkpoint(id), ..) => {
                self.last_checkpoint = id;
                state.post_to_all(|mail| mail.checkpoint = Some(id));
            }
            (Message::Attempt(attempt), ..) if state.plan.checkpoints.is_some() => {
                if attempt.run == self.run && attempt.number > self.tasks.attempt() {
                    self.tasks.roll_back(attempt);
                    self.peers.forget(Message::is_of_one_attempt);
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

    /// Tells the master and the other workers what is due, and what has changed.
    fn report(&mut self, now: Instant) {
        let Placement { worker, workers } = self.state.placement;
        let (orders, reaches_all, attempt) = (self.state.orders(), self.peers.are_all_joined(), self.tasks.attempt());
        let (run, losses, last_checkpoint) = (self.run, self.peers.losses, self.last_checkpoint);
        let standing = Standing { worker, workers, orders, reaches_all, attempt, run, losses, last_checkpoint };
        if self.reports.check(&self.state, now) {
            self.coordinator.iter().for_each(|coordinator| coordinator.master.lock().check_throttle());
        }
        // What halted tasks have to say is of the attempt before.
        if !self.tasks.are_rolling_back() {
            self.reports.report_tasks(&self.state, &mut self.peers);
        }
        self.reports.report_worker(standing, &mut self.peers);
    }

    fn run_master(&mut self, now: Instant) -> Result<(), RunError> {
        self.peers.take_own().into_iter().for_each(|message| self.handle(message));
        let Some(coordinator) = &mut self.coordinator else { return Ok(()) };
        for action in coordinator.decide(&self.state, now)? {
            match action {
                Action::Send { worker: Placement::MASTER, message } => {
                    self.handle(message);
                    // It may have something to report.
                    self.state.supervisor.waker().wake_by_ref();
                }
                Action::Send { worker, message } => self.peers.queue(worker, message),
                Action::Report(event) => self.state.events.report(&event),
                Action::Commit(_) => unreachable!("the coordinator has done it"),
                Action::End => self.state.stop.set(self.state.orders().unmended.map_or(Ending::Drained, |worker| {
                    let reason = LostReason::Disconnected("no spout replays an untracked tuple".into());
                    Ending::Failed(RunError::WorkerLost { worker, reason })
                })),
            }
        }
        Ok(())
    }

    /// Tells the others how the topology has ended, and waits until each has said the same or has gone.
    fn say_farewell(&mut self) {
        let (worker, ending) = (self.state.placement.worker, self.state.stop.ending());
        let farewell = match &ending {
            Some(Ending::Drained) => Farewell { worker, failure: None },
            Some(Ending::Failed(RunError::Remote { worker: origin, message })) => {
                Farewell::failed(worker, *origin, message)
            }
            Some(Ending::Failed(error)) => Farewell::failed(worker, worker, &error.to_string()),
            Some(Ending::Stopped) | None => Farewell::failed(worker, worker, "the topology was stopped"),
        };
        let timeout = match (&self.parting, ending) {
            (Parting::Directly(siblings), _) => return siblings.end(ending_after(farewell)),
            // Those that it has not reached by now it never will.
            (&Parting::Within(timeout), Some(Ending::Failed(RunError::Descriptors { .. }))) => timeout.min(5 * RETRY),
            (&Parting::Within(timeout), _) => timeout,
        };
        let (farewell, deadline) = (Message::Farewell(farewell), Instant::now() + timeout);
        self.peers.forget(|_| true);
        self.peers.queue_for_all(&farewell);
        loop {
            for (worker, loss) in self.peers.take_changes() {
                match loss {
                    Some(reason) => self.peers.note_gone(worker, &reason),
                    None => self.peers.queue(worker, farewell.clone()),
                }
            }
            let retry = self.peers.send(0).then(|| Instant::now() + RETRY);
            self.read_control();
            if self.state.placement.peers().all(|peer| self.peers.gone.contains(&peer)) || Instant::now() >= deadline {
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
        self.peers.close();
        self.state.join_tasks();
    }
}
