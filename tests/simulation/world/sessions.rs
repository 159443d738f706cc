//! What a server says of its sessions: whose each is, and that none ends without cause.

use super::ledger::Ledger;
use super::settings::Settings;
use std::sync::{Arc, Mutex};
use taskwire::{LinkChange, LinkEvent, LostReason, Peer, Stats};

struct Session {
    peer: Peer,
    last: LinkChange,
    has_resumed: bool,
    /// A namesake was refused at the session limit while it had no connection.
    was_in_the_way: bool,
}

#[derive(Default)]
pub struct Sessions {
    events: Arc<Mutex<Vec<LinkEvent>>>,
    known: Vec<Session>,
    /// Those that the server was told to end.
    fenced: Vec<(Peer, LostReason)>,
}

impl Sessions {
    pub fn hook(&self) -> impl Fn(&LinkEvent) + Send + Sync + use<> {
        let events = self.events.clone();
        move |event| events.lock().unwrap().push(event.clone())
    }

    /// Every peer that has had a session.
    pub fn peers(&self) -> impl Iterator<Item = &Peer> {
        self.known.iter().map(|session| &session.peer)
    }

    /// Whether the hook has been told of every session that the server was told to end.
    pub fn has_reported_fenced(&self) -> bool {
        let is_fenced = |session: &&Session| self.fenced.iter().any(|(peer, _)| *peer == session.peer);
        self.known.iter().filter(is_fenced).all(|session| matches!(session.last, LinkChange::Lost(_)))
    }

    pub fn fence(&mut self, peer: Peer, reason: LostReason) {
        self.fenced.push((peer, reason));
    }

    /// Checks the events since the last call, and the live sessions.
    pub fn audit(&mut self, stats: &Stats, epoch: u64, settings: &Settings, ledger: &mut Ledger) {
        let events = std::mem::take(&mut *self.events.lock().unwrap());
        for event in events {
            match event.remote() {
                Some(peer) => self.follow(peer, event.change(), settings, ledger),
                None => self.refuse(&event, ledger),
            }
        }
        for (index, live) in stats.peers.iter().enumerate() {
            let (peer, earlier) = (&live.peer, &stats.peers[..index]);
            let is_only = earlier.iter().all(|other| other.peer.address() != peer.address());
            assert!(is_only, "one client has two sessions: {stats:?}");
            assert_eq!(peer.epoch(), epoch, "a session has outlived its epoch");
            assert!(self.fenced.iter().all(|(fenced, _)| fenced != peer), "{peer} was evicted and lives");

            let placed = stats.channels.iter().filter(|channel| channel.remote == *peer).count();
            let allowed = placed..=settings.max_channels_per_peer.unwrap_or(usize::MAX);
            assert!(allowed.contains(&(live.channels as usize)), "{peer} has the wrong number of channels: {stats:?}");
            let namesakes = earlier.iter().filter(|other| are_namesakes(&other.peer, peer));
            let loans = live.borrowed_bytes + namesakes.map(|other| other.borrowed_bytes).sum::<u64>();
            assert!(settings.budget_per_peer.is_none_or(|most| loans <= most as u64), "{peer} has too much: {stats:?}");
        }
        let loans: u64 = stats.peers.iter().map(|peer| peer.borrowed_bytes).sum();
        assert!(loans <= stats.borrowed_bytes, "a peer has a loan that nobody gave: {stats:?}");
    }

    fn refuse(&mut self, event: &LinkEvent, ledger: &Ledger) {
        let client = ledger.client_at(event.peer());
        if *event.change() == LinkChange::Lost(LostReason::SessionLimit) && !client.name.is_empty() {
            for session in self.known.iter_mut().filter(|session| session.peer.name() == client.name) {
                session.was_in_the_way |= matches!(session.last, LinkChange::Down(_));
            }
        }
    }

    fn follow(&mut self, peer: &Peer, change: &LinkChange, settings: &Settings, ledger: &mut Ledger) {
        use LinkChange::{Closed, Down, Lost, Resumed, Up};
        ledger.check_peer(peer);
        let Some(session) = self.known.iter_mut().find(|session| session.peer == *peer) else {
            assert_eq!(*change, Up, "the first event of {peer}");
            return self.known.push(Session {
                peer: peer.clone(),
                last: Up,
                has_resumed: false,
                was_in_the_way: false,
            });
        };
        let last = std::mem::replace(&mut session.last, change.clone());
        assert!(*change != Up && !matches!(last, Closed | Lost(_)), "{peer} had {change:?} after {last:?}");
        session.has_resumed |= *change == Resumed;
        let has_stayed = matches!(change, Resumed | Lost(LostReason::SessionExpired));
        assert!(!(session.was_in_the_way && has_stayed), "{peer} did not give way to its successor");

        let fenced = self.fenced.iter().find(|(fenced, _)| fenced == peer).map(|(_, reason)| reason);
        match (change, fenced) {
            (Lost(LostReason::Evicted), Some(LostReason::Evicted)) => {}
            (Lost(LostReason::WrongPeer(_)), Some(LostReason::WrongPeer(_))) => {}
            (Closed | Lost(_), Some(reason)) => panic!("{peer} ended with {change:?}, not with {reason:?}"),
            (Lost(LostReason::WrongPeer(text)), None) => panic!("{peer} was ended without cause: {text}"),
            (Lost(LostReason::Evicted), None) => {
                let has_successor = ledger.clients.iter().filter(|client| client.name == peer.name()).count() > 1;
                // At the limit for one peer its channels are given away at once, so a resume does not save it.
                let was_away =
                    matches!(last, Down(_)) || session.has_resumed && settings.max_channels_per_peer.is_some();
                let may_give_way = was_away && !peer.name().is_empty() && has_successor;
                assert!(may_give_way && settings.has_tight_limits(), "{peer} gave way after {last:?}");
                ledger.note("sessions that gave way to a successor");
            }
            _ => {}
        }
    }
}

fn are_namesakes(one: &Peer, other: &Peer) -> bool {
    !one.name().is_empty() && one.name() == other.name()
}
