//! A server's clients: the way back to each, and what each uses.

use super::notices::{Notices, SessionId};
use crate::id::IdMap;
use crate::peer::Peer;
use crate::stats::{PeerStats, SessionLabel};
use crate::wake::Wakes;
use crate::wire::LinkMessage;
use std::collections::{BTreeSet, HashMap};
use std::task::Waker;
use std::time::Duration;

/// One session.
pub(crate) struct Remote {
    pub peer: Peer,
    pub presence: Presence,
    /// Whether it has given way to a successor. The next sweep ends it, even if it has resumed by then.
    pub is_superseded: bool,
    pub notices: Notices,
    pub label: SessionLabel,
    /// The bits that the session has agreed on.
    pub features: u64,
    /// The shortest that any of its channels has measured.
    pub round_trip: Option<Duration>,
    pub(super) channels: u64,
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
    pub fn attach(&mut self, connection: Waker, label: SessionLabel, features: u64) -> Option<Waker> {
        (self.label, self.features) = (label, features);
        self.set_presence(Presence::Connected);
        self.notices.repeat();
        self.connection.replace(connection)
    }

    pub fn set_presence(&mut self, presence: Presence) {
        if self.presence != Presence::Ended {
            self.presence = presence;
        }
    }

    /// Whether it has to go if `successor` meets a limit. One worker may have several clients of one name, so only a
    /// session without a connection does.
    pub fn gives_way_to(&self, successor: &Peer) -> bool {
        self.presence == Presence::Awaited && self.peer.is_namesake_of(successor)
    }
}

#[derive(Default)]
pub(crate) struct Remotes {
    by_id: IdMap<SessionId, Remote>,
    /// Names are the clients' choice, so this map needs a keyed hash.
    by_name: HashMap<Box<str>, BTreeSet<SessionId>>,
    /// Those that have found no free place, which a predecessor may be the cause of.
    at_limit: BTreeSet<SessionId>,
    has_superseded: bool,
}

impl Remotes {
    pub fn add(&mut self, session: SessionId, peer: Peer) -> &mut Remote {
        if !peer.name().is_empty() {
            self.by_name.entry(peer.name().into()).or_default().insert(session);
        }
        self.by_id.entry(session).or_insert(Remote {
            peer,
            presence: Presence::Connected,
            is_superseded: false,
            notices: Notices::default(),
            label: SessionLabel::default(),
            features: 0,
            round_trip: None,
            channels: 0,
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
        self.at_limit.remove(&session);
        if self.by_name.get_mut(peer.name()).is_some_and(|named| named.remove(&session) && named.is_empty()) {
            self.by_name.remove(peer.name());
        }
    }

    pub fn post(&mut self, session: SessionId, notice: LinkMessage, wakes: &mut Wakes) {
        let Some(remote) = self.get(session).filter(|remote| notice.features() & !remote.features == 0) else { return };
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
    fn of_worker(&self, session: SessionId) -> impl Iterator<Item = (SessionId, &Remote)> {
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

    /// Whether the session's worker may have another channel, if need be at the cost of its predecessors.
    pub(super) fn make_room_below(&mut self, limit: u64, session: SessionId) -> bool {
        let channels = |remotes: &Self| -> u64 {
            let staying = remotes.of_worker(session).filter(|(id, it)| *id == session || !it.is_superseded);
            staying.map(|(_, it)| it.channels).sum()
        };
        channels(self) < limit || self.supersede(session) && channels(self) < limit
    }

    /// Has the session's predecessors give way to it, and says whether there were any.
    fn supersede(&mut self, session: SessionId) -> bool {
        let is_predecessor = |(id, it): &(_, &Remote)| *id < session && it.presence == Presence::Awaited;
        let predecessors: Vec<_> = self.of_worker(session).filter(is_predecessor).map(|(id, _)| id).collect();
        for id in &predecessors {
            self.by_id.get_mut(id).into_iter().for_each(|remote| remote.is_superseded = true);
            self.has_superseded = true;
        }
        !predecessors.is_empty()
    }

    /// The session has found no free place for a channel.
    pub(super) fn note_limit(&mut self, session: SessionId) {
        if self.by_id.get(&session).is_some_and(|remote| !remote.peer.name().is_empty()) {
            self.at_limit.insert(session);
        }
    }

    pub fn wants_sweep(&self) -> bool {
        self.has_superseded || !self.at_limit.is_empty()
    }

    /// Says whether any session has given way since the last sweep. Those that found no place are forgotten, unless
    /// channels `are_still_parked`.
    pub fn sweep(&mut self, are_still_parked: bool) -> bool {
        let at_limit = if are_still_parked { self.at_limit.clone() } else { std::mem::take(&mut self.at_limit) };
        at_limit.into_iter().for_each(|session| _ = self.supersede(session));
        std::mem::take(&mut self.has_superseded)
    }

    /// The live sessions, oldest first.
    pub fn stats(&self) -> Vec<PeerStats> {
        let mut live: Vec<_> = self.by_id.iter().filter(|(_, remote)| remote.presence != Presence::Ended).collect();
        live.sort_unstable_by_key(|(id, _)| **id);
        let stats = |remote: &Remote| PeerStats {
            peer: remote.peer.clone(),
            connected: remote.presence == Presence::Connected,
            channels: remote.channels,
            borrowed_bytes: remote.loans,
        };
        live.into_iter().map(|(_, remote)| stats(remote)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::peer::Facts;

    #[test]
    fn a_session_that_has_given_way_gets_no_room_by_it() {
        let (mut remotes, [old, new]) = (Remotes::default(), [1, 2].map(SessionId));
        for session in [old, new] {
            remotes.add(session, Facts { name: "worker".into(), ..Facts::default() }.into());
        }
        remotes.get(old).unwrap().channels = 2;
        assert!(!remotes.make_room_below(2, new));
        remotes.get(old).unwrap().set_presence(Presence::Awaited);
        assert!(remotes.make_room_below(2, new));
        remotes.get(old).unwrap().set_presence(Presence::Connected);
        assert!(!remotes.make_room_below(2, old));
        assert!(remotes.sweep(false) && remotes.get(old).unwrap().is_superseded);
    }
}
