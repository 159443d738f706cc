//! What a server has to tell each of its clients.

use crate::id::{IdMap, TaskId};
use crate::stats::SessionLabel;
use crate::wake::Wakes;
use crate::wire::{ChannelNumber, LinkMessage};
use std::collections::{BTreeMap, BTreeSet};
use std::task::Waker;
use std::time::Duration;

/// Tells a server's sessions apart, oldest first. Unlike the id on the wire it is no secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct SessionId(pub u64);

/// The way back to one client.
#[derive(Default)]
pub(crate) struct Remote {
    pub notices: Notices,
    pub label: SessionLabel,
    /// The bits that the session has agreed on.
    pub features: u64,
    /// The shortest that any of its channels has measured.
    pub round_trip: Option<Duration>,
    /// Has the session's connection collect the notices.
    connection: Option<Waker>,
}

impl Remote {
    /// Starts over on a new connection, and returns the old one's waker, so that it can be made to let go.
    pub fn attach(&mut self, connection: Waker, label: SessionLabel, features: u64) -> Option<Waker> {
        (self.label, self.features) = (label, features);
        self.notices.unsent.extend(self.notices.standing.keys());
        self.connection.replace(connection)
    }
}

#[derive(Default)]
pub(crate) struct Remotes(IdMap<SessionId, Remote>);

impl Remotes {
    pub fn add(&mut self, session: SessionId) -> &mut Remote {
        self.0.entry(session).or_default()
    }

    /// `None` once the session is gone. Its channels may still be waiting for their consumers.
    pub fn get(&mut self, session: SessionId) -> Option<&mut Remote> {
        self.0.get_mut(&session)
    }

    pub fn remove(&mut self, session: SessionId) {
        self.0.remove(&session);
    }

    pub fn post(&mut self, session: SessionId, notice: LinkMessage, wakes: &mut Wakes) {
        let Some(remote) = self.get(session) else { return };
        // A connection collects all notices at once, so one wake-up serves until then.
        if remote.notices.unsent.is_empty() {
            remote.connection.iter().for_each(|waker| wakes.wake(waker));
        }
        remote.notices.post(notice);
    }

    pub fn collect(&mut self, session: SessionId) -> Vec<LinkMessage> {
        self.get(session).map_or_else(Vec::new, |remote| std::iter::from_fn(|| remote.notices.next_unsent()).collect())
    }
}

/// The latest word on each topic. A client that does not read costs one entry per topic, and one that resumes is
/// simply told everything again.
#[derive(Debug, Default)]
pub(crate) struct Notices {
    standing: BTreeMap<Topic, LinkMessage>,
    unsent: BTreeSet<Topic>,
}

/// In the order of sending.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Topic {
    Task(TaskId),
    Session,
    Size(ChannelNumber),
    Credit(ChannelNumber),
    UrgentCredit(ChannelNumber),
    Reservation(ChannelNumber),
    Recall(ChannelNumber),
    Refusal(ChannelNumber),
}

impl Notices {
    fn post(&mut self, notice: LinkMessage) {
        let topic = match notice {
            LinkMessage::Pause(task) | LinkMessage::Release(task) => Topic::Task(task),
            LinkMessage::Sized { channel, .. } => Topic::Size(channel),
            LinkMessage::Credit { channel, .. } => Topic::Credit(channel),
            LinkMessage::UrgentCredit { channel, .. } => Topic::UrgentCredit(channel),
            LinkMessage::Reserved { channel, .. } => Topic::Reservation(channel),
            LinkMessage::Recall(channel) => Topic::Recall(channel),
            LinkMessage::Refuse { channel, .. } => Topic::Refusal(channel),
            _ => Topic::Session,
        };
        self.standing.insert(topic, notice);
        self.unsent.insert(topic);
    }

    fn next_unsent(&mut self) -> Option<LinkMessage> {
        let topic = self.unsent.pop_first()?;
        match self.standing.get(&topic)? {
            // A client forgets its pauses when it resumes, and a recall that is still needed is made again.
            LinkMessage::Release(_) | LinkMessage::Recall(_) => self.standing.remove(&topic),
            notice => Some(notice.clone()),
        }
    }

    pub fn paused_tasks(&self) -> impl Iterator<Item = TaskId> {
        self.standing.values().filter_map(|notice| match notice {
            LinkMessage::Pause(task) => Some(*task),
            _ => None,
        })
    }

    pub fn forget(&mut self, channel: ChannelNumber) {
        let topics =
            [Topic::Size, Topic::Credit, Topic::UrgentCredit, Topic::Reservation, Topic::Recall, Topic::Refusal];
        for topic in topics.map(|topic| topic(channel)) {
            self.standing.remove(&topic);
            self.unsent.remove(&topic);
        }
    }
}
