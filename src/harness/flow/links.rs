//! A worker's clients, one for each other worker, and their replacement when a session is lost.

use super::stop::{Waiter, Wakers};
use super::succession::Generation;
use crate::harness::control::Message;
use crate::harness::model::error::Stopped;
use crate::{
    Address, AsyncClient, ClientConfig, Context, Error, IConnection, LinkChange, LinkConfig, LostReason, TaskId,
    TaskMessage,
};
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::{Poll, Waker};

/// Stands for a worker, or the master, where a control message needs a task.
const NO_TASK: TaskId = TaskId(u32::MAX);

pub fn control_message(message: &Message) -> TaskMessage {
    let task = message.task().unwrap_or(NO_TASK);
    match message {
        Message::Heartbeat(..) => TaskMessage::control(task, NO_TASK, message.encode()),
        _ => TaskMessage::control(NO_TASK, task, message.encode()),
    }
}

/// By the index of the worker at the other end.
pub type Links = BTreeMap<usize, Arc<Link>>;

/// The way to one other worker. Only the supervisor decides what a loss means; a sender that meets one just waits,
/// for the next session or for the end.
pub struct Link {
    dialler: Dialler,
    state: Mutex<(Session, Wakers)>,
}

pub struct Dialler {
    pub context: Context,
    pub address: Address,
    pub client: ClientConfig,
    pub link: LinkConfig,
    /// Woken whenever a session's health changes.
    pub supervisor: Waker,
}

#[derive(Clone)]
pub struct Session {
    pub client: AsyncClient,
    pub generation: Generation,
    health: Arc<Mutex<Health>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Health {
    Down,
    Up,
    Lost(LostReason),
}

impl Session {
    /// Whether `error` means the end of the whole session, which is the supervisor's to deal with.
    pub fn is_ended_by(&self, error: &Error) -> bool {
        // A worker drops a queue early only when it is ending, and then its session goes too.
        self.client.is_closed() || matches!(error, Error::Lost(LostReason::QueueDropped))
    }
}

impl Dialler {
    fn dial(&self, generation: Generation) -> Result<Session, Error> {
        let health = Arc::new(Mutex::new(Health::Down));
        let (shared, supervisor) = (health.clone(), self.supervisor.clone());
        let link = self.link.clone().on_event(move |event| {
            *shared.lock() = match event.change() {
                LinkChange::Up | LinkChange::Resumed => Health::Up,
                LinkChange::Lost(reason) => Health::Lost(reason.clone()),
                _ => Health::Down,
            };
            supervisor.wake_by_ref();
        });
        let client = self.context.connect_async_with(&self.address, self.client.clone().link(link))?;
        Ok(Session { client, generation, health })
    }
}

impl Link {
    pub fn open(dialler: Dialler) -> Result<Self, Error> {
        Ok(Self { state: Mutex::new((dialler.dial(Generation::first())?, Wakers::default())), dialler })
    }

    pub fn session(&self) -> Session {
        self.state.lock().0.clone()
    }

    pub fn health(&self) -> Health {
        self.state.lock().0.health.lock().clone()
    }

    pub fn redial(&self) -> Result<(), Error> {
        let session = self.dialler.dial(self.session().generation.next())?;
        let mut state = self.state.lock();
        state.0 = session;
        state.1.wake_all();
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
