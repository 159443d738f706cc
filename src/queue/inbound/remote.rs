//! The way back to one client.

use crate::id::TaskId;
use crate::proto::Notices;
use crate::queue::Wakes;
use crate::stats::SessionLabel;
use crate::sync::Mutex;
use crate::wire::{ChannelNumber, LinkMessage};
use std::task::Waker;

/// Tells a server's remotes apart, oldest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct RemoteId(pub u64);

/// Consumers leave notices here, and the session's connection collects them.
pub(super) struct Remote {
    pub id: RemoteId,
    mailbox: Mutex<Mailbox>,
}

#[derive(Default)]
struct Mailbox {
    notices: Notices,
    connection: Option<Waker>,
    label: SessionLabel,
}

impl Remote {
    pub fn new(id: RemoteId) -> Self {
        Self { id, mailbox: Mutex::default() }
    }

    pub fn label(&self) -> SessionLabel {
        self.mailbox.lock().label
    }

    pub fn set_label(&self, label: SessionLabel) {
        self.mailbox.lock().label = label;
    }

    pub fn post(&self, notice: LinkMessage, wakes: &mut Wakes) {
        let mut mailbox = self.mailbox.lock();
        if !mailbox.notices.has_unsent() {
            mailbox.connection.iter().for_each(|waker| wakes.wake(waker));
        }
        mailbox.notices.post(notice);
    }

    /// Starts over on a new connection, and wakes the old one so that it lets go.
    pub fn attach(&self, connection: Waker, wakes: &mut Wakes) {
        let mut mailbox = self.mailbox.lock();
        mailbox.connection.replace(connection).iter().for_each(|old| wakes.wake(old));
        mailbox.notices.repeat_all();
    }

    pub fn collect(&self) -> Vec<LinkMessage> {
        let mut mailbox = self.mailbox.lock();
        std::iter::from_fn(|| mailbox.notices.next_unsent()).collect()
    }

    pub fn paused_tasks(&self) -> Vec<TaskId> {
        self.mailbox.lock().notices.paused_tasks().collect()
    }

    /// Frees the notices that nobody will collect any more.
    pub fn clear(&self) {
        self.mailbox.lock().notices = Notices::default();
    }

    pub fn forget(&self, channel: ChannelNumber) {
        self.mailbox.lock().notices.forget(channel);
    }
}
