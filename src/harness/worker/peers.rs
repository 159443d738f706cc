//! A worker's place in the mesh: what it makes of the mesh's events, and the control messages that it sends.

use crate::harness::control::{Message, Phase};
use crate::harness::flow::links::{Routes, name_of, worker_named};
use crate::harness::flow::worker_state::WorkerState;
use crate::harness::model::config::WorkerConfig;
use crate::harness::model::error::RunError;
use crate::harness::model::event::Event;
use crate::harness::model::plan::Plan;
use crate::mesh::{self, Change, Mesh, MeshConfig};
use crate::{Address, Context, Error, LostReason, Outbound, Server, TaskId};
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::mem::{Discriminant, discriminant};
use std::sync::Arc;
use std::task::{self, Poll};
use std::time::{Duration, Instant};

/// How long the server gets to say goodbye to its clients.
const GOODBYE: Duration = Duration::from_secs(1);
/// How often a worker that misses a peer asks whether to give up.
const LOOK: Duration = Duration::from_millis(100);

/// Dropping it joins the I/O thread.
pub struct Transport {
    pub context: Arc<Context>,
    pub server: Server,
}

impl Transport {
    /// By its two names the server refuses a worker of another topology, and one that has it at another place in the
    /// table.
    pub fn bind(worker: usize, address: Address, plan: &Plan, config: &WorkerConfig) -> Result<Self, Error> {
        let server = config.server.clone().link(config.link.clone().job(&plan.job()).worker(&name_of(worker)));
        let context = Arc::new(Context::new()?);
        let server = context.bind_with(address, server).inspect_err(|_| _ = context.shutdown(GOODBYE))?;
        Ok(Self { context, server })
    }

    /// Dials the other workers.
    pub fn join(
        &self,
        mut table: Vec<Address>,
        state: &WorkerState,
        config: &WorkerConfig,
    ) -> Result<Mesh, mesh::Error> {
        // A worker may listen long before it is started.
        let client =
            config.client.clone().link(config.link.clone().job(&state.plan.job())).queue_timeout(Duration::MAX);
        // These two are left to the client's own settings.
        let config = MeshConfig::new().client(client).trust_refusals(false).wait_for_epoch(false);
        let own = state.placement.worker;
        table[own] = self.server.local_addr().into();
        Mesh::with_server(&self.context, self.server.clone(), &name_of(own), (0..).map(name_of).zip(table), config)
    }
}

impl Drop for Transport {
    fn drop(&mut self) {
        // Whatever is still unsent is of no use to anyone.
        _ = self.context.shutdown(GOODBYE);
    }
}

/// A message replaces an unsent one on the same subject, which bounds what gathers for a worker that is away.
type Subject = (Discriminant<Message>, Option<TaskId>);

struct Outage {
    since: Instant,
    /// `None` for a worker that has yet to come.
    loss: Option<LostReason>,
}

impl Outage {
    fn begin() -> Self {
        Self { since: Instant::now(), loss: None }
    }
}

pub struct Peers {
    state: Arc<WorkerState>,
    routes: Routes,
    /// The workers that are not joined.
    absent: BTreeMap<usize, Outage>,
    /// Those that need no farewell.
    pub gone: BTreeSet<usize>,
    /// How many lost sessions this worker has replaced, and the last such count of each other worker.
    pub losses: u64,
    losses_heard: BTreeMap<usize, u64>,
    /// When to look again whether to give up, and whether descriptors were short the last time.
    next_look: Instant,
    was_short: bool,
    unsent: BTreeMap<usize, HashMap<Subject, Message>>,
    transport: Option<Transport>,
}

impl Peers {
    pub fn new(state: Arc<WorkerState>, transport: Transport, routes: Routes) -> Self {
        Self {
            routes,
            absent: state.placement.peers().map(|worker| (worker, Outage::begin())).collect(),
            gone: BTreeSet::new(),
            losses: 0,
            losses_heard: BTreeMap::new(),
            next_look: Instant::now() + LOOK,
            was_short: false,
            unsent: BTreeMap::new(),
            transport: Some(transport),
            state,
        }
    }

    pub fn are_all_joined(&self) -> bool {
        self.absent.is_empty()
    }

    pub fn server(&self) -> &Server {
        self.routes.mesh.server()
    }

    /// Each worker that has joined, or that has gone and why. The supervisor is woken for the next.
    pub fn take_changes(&self) -> Vec<(usize, Option<LostReason>)> {
        let (context, mut changes) = (&mut task::Context::from_waker(self.state.supervisor.waker()), Vec::new());
        while let Poll::Ready(Ok(event)) = self.routes.mesh.poll_recv(context) {
            let loss = match event.change() {
                Change::Joined => None,
                Change::Left => Some(LostReason::ClientClosed),
                Change::Lost(cause) => Some(cause.reason()),
            };
            changes.extend(worker_named(event.name()).map(|worker| (worker, loss)));
        }
        changes
    }

    /// Tuples were lost with the session. Only acking or a checkpoint makes up for that.
    pub fn lose(&mut self, worker: usize, reason: LostReason) -> Result<(), RunError> {
        use LostReason::*;
        let may_return = !matches!(
            reason,
            ClientClosed | WrongPeer(_) | Incompatible(_) | Tls(_) | Violation(_) | SessionLimit | ReactorStopped
        );
        if !may_return || !self.state.plan.can_recover() {
            return Err(self.give_up(worker, reason));
        }
        self.absent.entry(worker).or_insert_with(Outage::begin).loss = Some(reason.clone());
        self.state.events.report(&Event::Redialling { worker, reason });
        self.check_drain()
    }

    fn give_up(&mut self, worker: usize, reason: LostReason) -> RunError {
        self.note_gone(worker, &reason);
        RunError::WorkerLost { worker, reason }
    }

    pub fn note_gone(&mut self, worker: usize, reason: &LostReason) {
        // A successor has yet to be told of the end.
        self.gone.extend((*reason != LostReason::ServerRestarted).then_some(worker));
    }

    pub fn admit(&mut self, worker: usize) {
        if let Some((link, client)) = self.routes.links.get(&worker).zip(self.routes.mesh.client(&name_of(worker))) {
            link.replace(client);
        }
        // Only now can a replay get through, so only now are the spouts told.
        if self.absent.remove(&worker).is_some_and(|absence| absence.loss.is_some()) {
            self.state
                .amend_orders(|orders| orders.unmended = orders.unmended.or(orders.has_untracked.then_some(worker)));
            self.losses += 1;
            self.state.post_to_all(|mail| (mail.has_new_session, mail.has_lost_tuples) = (true, true));
            self.state.stop.wake_all();
        }
        self.tell_losses();
    }

    fn tell_losses(&mut self) {
        if self.state.has_met_all() {
            self.queue_for_all(&Message::Losses(self.state.placement.worker, self.losses));
        }
    }

    /// Tuples of this worker's spouts can go with any session. The first count is of losses before their time.
    pub fn hear_losses(&mut self, worker: usize, count: u64) {
        if worker < self.state.placement.workers && self.losses_heard.insert(worker, count).is_some_and(|it| it < count)
        {
            self.state.post_to_all(|mail| mail.has_lost_tuples = true);
        }
    }

    /// Fails if it is of no use to go on. Otherwise returns when to call again at the latest.
    pub fn check(&mut self, now: Instant) -> Result<Option<Instant>, RunError> {
        self.check_drain()?;
        if self.are_all_joined() {
            if !self.state.has_met_all() {
                self.state.note_all_met();
                self.tell_losses();
            }
            return Ok(None);
        }
        if now >= self.next_look {
            self.next_look = now + LOOK;
            self.check_descriptors()?;
            self.check_absent(now)?;
        }
        Ok(Some(self.next_look))
    }

    /// No worker is waited for without limit: it may have ended with the topology, and its farewell not have come through.
    fn check_absent(&mut self, now: Instant) -> Result<(), RunError> {
        let Err(mesh::Error::Unreachable { name, reason, .. }) = self.routes.mesh.try_wait() else {
            // The mesh dials on anyway. This starts the connect timeout, after which it calls the worker unreachable.
            self.absent.keys().for_each(|&worker| _ = self.routes.mesh.redial(&name_of(worker)));
            return Ok(());
        };
        let is_draining = self.state.orders().phase == Phase::Draining;
        let patience = if is_draining { Duration::ZERO } else { self.state.plan.config.stuck_timeout };
        let is_overdue = |worker: &usize| self.absent.get(worker).is_some_and(|it| now - it.since >= patience);
        worker_named(&name).filter(is_overdue).map_or(Ok(()), |worker| Err(self.give_up(worker, reason)))
    }

    /// Ackers make up for no loss in the drain, where nothing is pending.
    fn check_drain(&mut self) -> Result<(), RunError> {
        if self.state.orders().phase < Phase::Draining || self.state.plan.checkpoints.is_some() {
            return Ok(());
        }
        let loss = self.absent.iter().find_map(|(&worker, absence)| Some((worker, absence.loss.clone()?)));
        loss.map_or(Ok(()), |(worker, reason)| Err(self.give_up(worker, reason)))
    }

    /// The transport takes a failed dial or accept for something that passes, and would try for its whole timeout. So
    /// a starting worker fails if the two descriptors of a connection could not be had twice in a row.
    fn check_descriptors(&mut self) -> Result<(), RunError> {
        let shortage = if self.state.has_met_all() { None } else { std::io::pipe().err() };
        let was_short = std::mem::replace(&mut self.was_short, shortage.is_some());
        shortage.filter(|_| was_short).map_or(Ok(()), |cause| Err(RunError::Descriptors { cause: cause.into() }))
    }

    pub fn queue(&mut self, worker: usize, message: Message) {
        self.unsent.entry(worker).or_default().insert((discriminant(&message), message.task()), message);
    }

    pub fn queue_for_all(&mut self, message: &Message) {
        self.state.placement.peers().for_each(|worker| self.queue(worker, message.clone()));
    }

    /// What this worker has queued for itself.
    pub fn take_own(&mut self) -> Vec<Message> {
        self.unsent.remove(&self.state.placement.worker).into_iter().flat_map(HashMap::into_values).collect()
    }

    pub fn forget(&mut self, is_stale: impl Fn(&Message) -> bool) {
        self.unsent.values_mut().for_each(|unsent| unsent.retain(|_, message| !is_stale(message)));
    }

    /// Sends what there is room for, and says whether anything is left. It cannot wait for room, since the supervisor
    /// alone reads the control queue.
    pub fn send(&mut self, attempt: u64) -> bool {
        self.unsent.retain(|&worker, unsent| {
            let Some(client) = self.routes.mesh.client(&name_of(worker)) else { return false };
            unsent.retain(|_, message| client.try_send(message.to_wire(attempt)).is_err());
            !unsent.is_empty()
        });
        !self.unsent.is_empty()
    }

    pub fn close(&mut self) {
        _ = self.routes.mesh.close(Duration::ZERO);
        self.transport = None;
    }
}
