//! Which client leads to which task.

use super::{AsyncClient, Outbound};
use crate::error::{Error, SendError};
use crate::id::{IdMap, TaskId};
use crate::message::TaskMessage;
use parking_lot::RwLock;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

/// A table that says through which client each task is reached. It can be changed while other threads send, and its
/// clones share it.
///
/// A send uses the route that it found when it began, and a change does not wait for such a send. Messages that a
/// task's old client has already queued still go to the old server, so order is kept only within each client.
///
/// ```
/// use taskwire::{Context, Delivery, Error, Routes, TaskId, TaskMessage};
///
/// let context = Context::new()?;
/// let server = context.bind("127.0.0.1:0")?;
/// let queue = server.register_queue(TaskId(7))?;
///
/// let routes = Routes::new();
/// routes.insert(TaskId(7), context.connect_async(server.local_addr())?);
/// routes.send(TaskMessage::new(TaskId(1), TaskId(7), "hello"))?;
/// assert!(matches!(queue.recv()?, Delivery::Batch(_)));
///
/// let failure = routes.send(TaskMessage::new(TaskId(1), TaskId(8), "hello")).unwrap_err();
/// assert!(matches!(failure.error(), Error::NoRoute(TaskId(8))));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Routes<C = AsyncClient>(Arc<RwLock<IdMap<TaskId, C>>>);

impl Routes {
    /// An empty table of [`AsyncClient`]s. For confirmed sends, use `Routes::<Client>::default()`.
    pub fn new() -> Self {
        Self::default()
    }
}

impl<C: Outbound + Clone> Routes<C> {
    /// Sends `task`'s messages through `client` from now on. Returns the client that it replaces.
    pub fn insert(&self, task: TaskId, client: C) -> Option<C> {
        self.0.write().insert(task, client)
    }

    /// Removes `task`'s route and returns its client.
    pub fn remove(&self, task: TaskId) -> Option<C> {
        self.0.write().remove(&task)
    }

    /// The client that leads to `task`.
    pub fn get(&self, task: TaskId) -> Option<C> {
        self.0.read().get(&task).cloned()
    }

    /// Whether `task` has a route and is [`available`](crate::IConnection::available) on it.
    pub fn available(&self, task: TaskId) -> bool {
        self.0.read().get(&task).is_some_and(|client| client.available(task))
    }

    /// Calls [`Outbound::send`] on the client for the message's target. If there is none, it fails with
    /// [`Error::NoRoute`] and hands the message back.
    pub fn send(&self, message: TaskMessage) -> Result<(), SendError> {
        self.route(message, C::send)
    }

    /// Like [`send`](Self::send), with [`Outbound::try_send`].
    pub fn try_send(&self, message: TaskMessage) -> Result<(), SendError> {
        self.route(message, C::try_send)
    }

    /// Like [`send`](Self::send), with [`Outbound::send_timeout`].
    pub fn send_timeout(&self, message: TaskMessage, timeout: Duration) -> Result<(), SendError> {
        self.route(message, |client, message| client.send_timeout(message, timeout))
    }

    fn route(
        &self,
        message: TaskMessage,
        send: impl FnOnce(&C, TaskMessage) -> Result<(), SendError>,
    ) -> Result<(), SendError> {
        let (client, message) = self.look_up(message)?;
        send(&client, message)
    }

    pub(super) fn look_up(&self, message: TaskMessage) -> Result<(C, TaskMessage), SendError> {
        match self.get(message.target()) {
            Some(client) => Ok((client, message)),
            None => Err(SendError::not_sent(Error::NoRoute(message.target()), message)),
        }
    }
}

impl<C> Default for Routes<C> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<C> Clone for Routes<C> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<C: fmt::Debug> fmt::Debug for Routes<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.0.read().iter()).finish()
    }
}
