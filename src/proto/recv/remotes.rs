//! A server's clients: the way back to each, and what each uses.

use super::notices::{Notices, SessionId};
use crate::id::{IdMap, TaskId};
use crate::peer::Peer;
use crate::stats::{PeerStats, SessionLabel};
use crate::wake::Wakes;
use crate::wire::{Ask, LinkMessage, Places};
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::task::Waker;
use std::time::Duration;

/// What one session wants for one task. `ask.spent <= answer.limit <= ask.wanted`.
#[derive(Default)]
pub(super) struct Request {
    pub ask: Ask,
    pub answer: Places,
    /// Its number in the line, while it wants more than it has.
    pub turn: Option<u64>,
}

/// One session.
pub(crate) struct Remote {
    pub peer: Peer,
    pub presence: Presence,
    pub notices: Notices,
    pub label: SessionLabel,
    /// The shortest that any of its channels has measured.
    pub round_trip: Option<Duration>,
    pub(super) requests: BTreeMap<TaskId, Request>,
    /// The places that it has, and those of them whose channels are leased.
    pub(super) places: u64,
    pub(super) leased: u64,
    pub(super) loans: u64,
    /// Has the session's connection collect the notices.
    pub connection: Option<Waker>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Presence {
    Connected,
    /// Its connection is broken, and its client may be dead.
    Awaited,
    /// It is over, and only its last notices remain.
    Ended,
}

impl Remote {
    /// Starts over on a new connection, and returns the old one's waker, so that it can be made to let go.
    pub fn attach(&mut self, connection: Waker, label: SessionLabel) -> Option<Waker> {
        self.label = label;
        self.set_presence(Presence::Connected);
        self.notices.repeat();
        self.connection.replace(connection)
    }

    pub fn set_presence(&mut self, presence: Presence) {
        if self.presence != Presence::Ended {
            self.presence = presence;
        }
    }

    /// One worker may have several clients of one name, so only a session that is awaited gives way to a successor.
    pub fn is_awaited(&self) -> bool {
        self.presence == Presence::Awaited
    }
}

#[derive(Default)]
pub(crate) struct Remotes {
    by_id: IdMap<SessionId, Remote>,
    /// Names are the clients' choice, so this map needs a keyed hash.
    by_name: HashMap<Box<str>, BTreeSet<SessionId>>,
}

impl Remotes {
    pub fn add(&mut self, session: SessionId, peer: Peer) -> &mut Remote {
        if !peer.name().is_empty() {
            self.by_name.entry(peer.name().into()).or_default().insert(session);
        }
        self.by_id.entry(session).or_insert(Remote {
            peer,
            presence: Presence::Connected,
            notices: Notices::default(),
            label: SessionLabel::default(),
            round_trip: None,
            requests: BTreeMap::new(),
            places: 0,
            leased: 0,
            loans: 0,
            connection: None,
        })
    }

    /// `None` once the session is gone. Its channels may still be waiting for their consumers.
    pub fn get(&mut self, session: SessionId) -> Option<&mut Remote> {
        self.by_id.get_mut(&session)
    }

    pub fn peek(&self, session: SessionId) -> Option<&Remote> {
        self.by_id.get(&session)
    }

    pub fn remove(&mut self, session: SessionId) {
        let Some(Remote { peer, .. }) = self.by_id.remove(&session) else { return };
        if self.by_name.get_mut(peer.name()).is_some_and(|named| named.remove(&session) && named.is_empty()) {
            self.by_name.remove(peer.name());
        }
    }

    pub fn post(&mut self, session: SessionId, notice: LinkMessage, wakes: &mut Wakes) {
        let Some(remote) = self.get(session) else { return };
        // A connection collects all notices at once, so one wake-up serves until then.
        if !remote.notices.has_unsent() {
            remote.connection.iter().for_each(|waker| wakes.wake(waker));
        }
        remote.notices.post(notice);
    }

    pub fn collect(&mut self, session: SessionId) -> Vec<LinkMessage> {
        self.get(session).map_or_else(Vec::new, |remote| std::iter::from_fn(|| remote.notices.next_unsent()).collect())
    }

    /// The session, and the other live ones of its worker. They share the limits for one peer.
    pub(super) fn of_worker(&self, session: SessionId) -> impl Iterator<Item = (SessionId, &Remote)> {
        let own = self.by_id.get(&session);
        let named = own.and_then(|own| self.by_name.get(own.peer.name())).into_iter().flatten();
        let others = named.filter(move |id| **id != session).filter_map(move |id| {
            let other = self.by_id.get(id).filter(|other| other.presence != Presence::Ended)?;
            own?.peer.is_namesake_of(&other.peer).then_some((*id, other))
        });
        own.map(|own| (session, own)).into_iter().chain(others)
    }

    pub(super) fn loans_of_worker(&self, session: SessionId) -> u64 {
        self.of_worker(session).map(|(_, remote)| remote.loans).sum()
    }

    pub(super) fn ids(&self) -> impl Iterator<Item = SessionId> {
        self.by_id.keys().copied()
    }

    /// The live sessions, oldest first.
    pub fn stats(&self) -> Vec<PeerStats> {
        let mut live: Vec<_> = self.by_id.iter().filter(|(_, remote)| remote.presence != Presence::Ended).collect();
        live.sort_unstable_by_key(|(id, _)| **id);
        let stats = |remote: &Remote| PeerStats {
            peer: remote.peer.clone(),
            connected: remote.presence == Presence::Connected,
            shared_memory: remote.presence == Presence::Connected && remote.label.is_shared,
            channels: remote.places,
            borrowed_bytes: remote.loans,
        };
        live.into_iter().map(|(_, remote)| stats(remote)).collect()
    }
}
