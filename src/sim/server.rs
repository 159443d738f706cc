//! A server's handles, with attempts in place of calls that wait.

use super::Signal;
use super::signal::waiter;
use crate::config::QueueConfig;
use crate::endpoint::Host;
use crate::error::{Error, RecvError};
use crate::id::TaskId;
use crate::message::TaskMessage;
use crate::queue::inbound::{Delivery, TaskInbox};
use crate::reason::LostReason;
use crate::stats::Stats;
use std::sync::Arc;
use std::task::Poll;

/// Stands for a [`crate::Server`]. It serves until it is closed or crashed.
pub struct Server(Arc<Host>);

impl Server {
    pub(super) fn new(host: Arc<Host>) -> Self {
        Self(host)
    }

    /// See [`crate::Server::register_queue_with`].
    pub fn register_queue(&self, task: TaskId, config: &QueueConfig) -> Result<TaskQueue, Error> {
        config.check()?;
        Ok(TaskQueue { inbox: self.0.inbox.register(task, config)?, host: self.0.clone() })
    }

    /// Takes the next control message, or has `signal` raised when there may be one.
    pub fn recv_control(&self, signal: Option<&Signal>) -> Poll<Result<TaskMessage, RecvError>> {
        self.0.inbox.control.take(waiter(signal))
    }

    /// Ends every session, and frees the address.
    pub fn close(&self) {
        self.0.close(&LostReason::ServerClosed);
    }

    /// Ready once it has closed and every connection is gone.
    pub fn poll_closed(&self, signal: Option<&Signal>) -> Poll<()> {
        self.0.poll_closed(waiter(signal))
    }

    /// See [`crate::IConnection::stats`].
    pub fn stats(&self) -> Stats {
        self.0.stats()
    }
}

/// Stands for a [`crate::TaskQueue`].
pub struct TaskQueue {
    inbox: Arc<TaskInbox>,
    host: Arc<Host>,
}

impl TaskQueue {
    /// Takes the next delivery, or has `signal` raised when there may be one.
    pub fn recv(&self, signal: Option<&Signal>) -> Poll<Result<Delivery, RecvError>> {
        self.inbox.take(waiter(signal))
    }
}

impl Drop for TaskQueue {
    fn drop(&mut self) {
        self.host.inbox.unregister(&self.inbox);
    }
}
