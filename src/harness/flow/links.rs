//! The mesh's clients as tasks use them: numbered, and replaced only when the supervisor says so.

use super::stop::Wakers;
use super::succession::Generation;
use crate::harness::control::Attempt;
use crate::harness::model::error::MOST_TASKS;
use crate::mesh::{self, Mesh};
use crate::{AsyncClient, Channel, Error, IConnection, LostReason, TaskId};
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Poll, Waker};

const NAME_PREFIX: &str = "worker ";

/// A worker's name in the mesh, and its server's.
pub fn name_of(worker: usize) -> String {
    format!("{NAME_PREFIX}{worker}")
}

pub fn worker_named(name: &str) -> Option<usize> {
    name.strip_prefix(NAME_PREFIX)?.parse().ok()
}

/// By the index of the worker at the other end.
pub type Links = BTreeMap<usize, Arc<Link>>;

/// How the tasks of one attempt reach their targets.
pub struct Routes {
    /// With checkpoints there is one to this worker too, since an aligner reads only the transport's queues.
    pub links: Links,
    pub attempt: Attempt,
}

impl Routes {
    /// Each attempt has queues of its own, so that nothing from an earlier one can arrive. The sessions go on.
    pub fn queue_of(&self, task: TaskId) -> TaskId {
        let round = self.attempt.number % u64::from(u16::MAX);
        TaskId(task.0 + round as u32 * MOST_TASKS as u32)
    }
}

/// The way to one worker. Only the supervisor decides what a loss means; a sender that meets one just waits, for the
/// next session or for the end.
pub struct Link {
    mesh: Mesh,
    name: String,
    /// The number of the session's generation, to be read without the lock.
    number: AtomicU64,
    state: Mutex<State>,
}

struct State {
    session: Session,
    waiting: Wakers,
    /// The source and target of each channel that has ended. Its task is gone, and a restarted target would wait for it.
    ended: Vec<(TaskId, TaskId)>,
}

#[derive(Clone)]
pub struct Session {
    pub client: AsyncClient,
    generation: Generation,
}

impl Session {
    pub fn open(&self, source: TaskId, target: TaskId) -> Result<Channel, Error> {
        let mut channel = self.client.channel(source, target)?;
        // A new channel has room for it.
        channel.try_send_marker(&self.generation.encode()).map_err(|error| error.error().clone())?;
        Ok(channel)
    }

    /// Whether `error` means the end of the whole session or attempt, which is the supervisor's to deal with.
    pub fn is_ended_by(&self, error: &Error) -> bool {
        // A worker drops a queue only when it ends or rolls back.
        self.client.is_closed() || matches!(error, Error::Lost(LostReason::QueueDropped))
    }
}

impl Link {
    /// `None` if the mesh has no such worker.
    pub fn new(mesh: &Mesh, worker: usize) -> Option<Self> {
        let name = name_of(worker);
        let session = Session { client: mesh.client(&name)?, generation: Generation::first() };
        let number = AtomicU64::new(session.generation.number);
        let state = Mutex::new(State { session, waiting: Wakers::default(), ended: Vec::new() });
        Some(Self { mesh: mesh.clone(), name, number, state })
    }

    pub fn session(&self) -> Session {
        self.state.lock().session.clone()
    }

    /// Why the session has ended, if it has.
    pub fn loss(&self) -> Option<LostReason> {
        self.session().client.lost_reason()
    }

    pub fn redial(&self) -> Result<(), mesh::Error> {
        self.mesh.redial(&self.name)?;
        let client = self.mesh.client(&self.name).ok_or_else(|| mesh::Error::UnknownName(self.name.clone()))?;
        let state = &mut *self.state.lock();
        state.session = Session { client, generation: state.session.generation.next() };
        self.number.store(state.session.generation.number, Ordering::Release);
        for &(source, target) in &state.ended {
            // It fails only if this session is lost too, and the next is told again.
            _ = state.session.open(source, target).and_then(Channel::finish);
        }
        state.waiting.wake_all();
        Ok(())
    }

    #[inline]
    pub fn has_replaced(&self, session: &Session) -> bool {
        self.number.load(Ordering::Acquire) > session.generation.number
    }

    /// Ready once `lost` has been replaced.
    pub fn poll_replaced(&self, lost: &Session, waker: &Waker) -> Poll<()> {
        let mut state = self.state.lock();
        if self.has_replaced(lost) { Poll::Ready(()) } else { state.waiting.enlist(waker) }
    }

    /// Has the end of a channel in `session` repeated in every later one. Says no if there is a later one already.
    pub fn repeat_end(&self, session: &Session, source: TaskId, target: TaskId) -> bool {
        let mut state = self.state.lock();
        let is_current = !self.has_replaced(session);
        state.ended.extend(is_current.then_some((source, target)));
        is_current
    }
}
