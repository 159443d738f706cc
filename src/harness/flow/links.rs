//! The mesh's clients as tasks use them: numbered, and replaced only when the supervisor says so.

use super::stop::{Waiter, Wakers};
use super::succession::Generation;
use crate::harness::control::Message;
use crate::harness::model::error::Stopped;
use crate::mesh::{self, Mesh};
use crate::{AsyncClient, Error, IConnection, LostReason, TaskId, TaskMessage};
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::Poll;

/// Stands for a worker, or the master, where a control message needs a task.
const NO_TASK: TaskId = TaskId(u32::MAX);

pub fn control_message(message: &Message) -> TaskMessage {
    let task = message.task().unwrap_or(NO_TASK);
    match message {
        Message::Heartbeat(..) => TaskMessage::control(task, NO_TASK, message.encode()),
        _ => TaskMessage::control(NO_TASK, task, message.encode()),
    }
}

/// A worker's name in the mesh, and its server's.
pub fn name_of(worker: usize) -> String {
    format!("worker {worker}")
}

/// By the index of the worker at the other end.
pub type Links = BTreeMap<usize, Arc<Link>>;

/// The way to one other worker. Only the supervisor decides what a loss means; a sender that meets one just waits,
/// for the next session or for the end.
pub struct Link {
    mesh: Mesh,
    name: String,
    state: Mutex<(Session, Wakers)>,
}

#[derive(Clone)]
pub struct Session {
    pub client: AsyncClient,
    pub generation: Generation,
}

impl Session {
    /// Whether `error` means the end of the whole session, which is the supervisor's to deal with.
    pub fn is_ended_by(&self, error: &Error) -> bool {
        // A worker drops a queue early only when it is ending, and then its session goes too.
        self.client.is_closed() || matches!(error, Error::Lost(LostReason::QueueDropped))
    }
}

impl Link {
    /// `None` if the mesh has no such worker.
    pub fn new(mesh: &Mesh, worker: usize) -> Option<Self> {
        let name = name_of(worker);
        let session = Session { client: mesh.client(&name)?, generation: Generation::first() };
        Some(Self { mesh: mesh.clone(), name, state: Mutex::new((session, Wakers::default())) })
    }

    pub fn session(&self) -> Session {
        self.state.lock().0.clone()
    }

    /// Why the session has ended, if it has.
    pub fn loss(&self) -> Option<LostReason> {
        self.session().client.lost_reason()
    }

    pub fn redial(&self) -> Result<(), mesh::Error> {
        self.mesh.redial(&self.name)?;
        let client = self.mesh.client(&self.name).ok_or_else(|| mesh::Error::UnknownName(self.name.clone()))?;
        let (session, waiting) = &mut *self.state.lock();
        *session = Session { client, generation: session.generation.next() };
        waiting.wake_all();
        Ok(())
    }

    /// Waits until `lost` has been replaced.
    pub fn session_after(&self, lost: &Session, waiter: &Waiter) -> Result<Session, Stopped> {
        waiter.until(|waker| {
            let (session, waiting) = &mut *self.state.lock();
            if session.generation.number > lost.generation.number {
                Poll::Ready(session.clone())
            } else {
                waiting.enlist(waker)
            }
        })
    }
}
