//! Which client leads to which task.

use super::{AsyncClient, Outbound};
use crate::error::{Error, SendError};
use crate::id::{IdMap, TaskId};
use crate::message::TaskMessage;
use parking_lot::RwLock;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

/// A table from task to client that can change while senders run. Clones share the table.
///
/// A send uses the route that it found when it began, and no change waits for it. Messages that a task's old client
/// has queued still go the old way, so order holds only within each client.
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

    /// [`Outbound::send`] on the target's client. Without a route, the message comes back with [`Error::NoRoute`].
    pub fn send(&self, message: TaskMessage) -> Result<(), SendError> {
        self.route(message, C::send)
    }

    /// [`Outbound::try_send`] on the target's client.
    pub fn try_send(&self, message: TaskMessage) -> Result<(), SendError> {
        self.route(message, C::try_send)
    }

    /// [`Outbound::send_timeout`] on the target's client.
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
