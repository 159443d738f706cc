//! The rules for one peer, with no socket, lock or clock.
//!
//! A peer has two sessions: our client's with its server, and its client's with ours. Only the first can prove that a
//! process is dead, and nothing on the wire says whether the second is of the same process. Its [`Age`] has to tell.

#[cfg(test)]
mod tests;

use super::{Cause, Change, Why};
use crate::{LinkChange, LostReason};

/// A session on this worker's server. Two are equal if they are the same session.
pub(super) trait Session: Clone + PartialEq {
    fn name(&self) -> &str;
    fn epoch(&self) -> u64;
    /// Without mutual TLS, all have the same.
    fn has_credentials_of(&self, other: &Self) -> bool;
    /// With several I/O threads, a connection's break can be heard of after the next connection's start.
    fn has_connection_of(&self, other: &Self) -> bool;
}

/// What has to be done for a peer, in this order.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Action<S> {
    Report(Change),
    Evict(S),
    Abort,
    /// Replace the client. Events of the old one must not come here any more.
    Dial,
}

pub(super) struct Member<S> {
    presence: Presence,
    outbound: Outbound,
    /// The client's end would be no news: the peer was reported gone while it existed.
    is_outbound_reported: bool,
    /// Oldest first. There are several only until a predecessor's connection is found broken.
    inbound: Vec<Inbound<S>>,
    actions: Vec<Action<S>>,
}

#[derive(Debug, PartialEq, Eq)]
enum Presence {
    Awaited,
    Joined,
    Left,
    Lost(Cause),
}

#[derive(Debug, PartialEq, Eq)]
enum Outbound {
    Dialling,
    Connected,
    Broken,
    Ended(Cause),
    /// It ended without ever having a session.
    Failed(LostReason),
}

struct Inbound<S> {
    session: S,
    age: Age,
    is_connected: bool,
    /// Its end would be no news.
    is_reported: bool,
    /// Its own server has closed, so it may still say goodbye but will not resume.
    is_last_connection: bool,
    /// A client has been made since it arrived. One for each arrival keeps two workers from redialling in a loop.
    is_answered: bool,
}

/// Whether an inbound session is of the process that our client has its session with.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Age {
    /// It is: it arrived before the client's connection broke, and followed no other.
    Old,
    /// It followed another while the client seemed connected. The peer dialled again, or that connection is half open.
    Following,
    /// It arrived while the client had no connection, so it may be a successor's.
    New,
}

impl<S: Session> Member<S> {
    pub fn new() -> Self {
        Self {
            presence: Presence::Awaited,
            outbound: Outbound::Dialling,
            is_outbound_reported: false,
            inbound: Vec::new(),
            actions: vec![Action::Dial],
        }
    }

    pub fn take_actions(&mut self) -> Vec<Action<S>> {
        std::mem::take(&mut self.actions)
    }

    pub fn on_outbound(&mut self, change: &LinkChange) {
        match change {
            _ if self.has_outbound_ended() => {}
            LinkChange::Up | LinkChange::Resumed => {
                self.outbound = Outbound::Connected;
                // The process is alive, so no successor can have come yet.
                self.inbound.iter_mut().for_each(|it| (it.age, it.is_last_connection) = (Age::Old, false));
            }
            LinkChange::Down(_) => self.outbound = Outbound::Broken,
            LinkChange::Closed => self.outbound = Outbound::Ended(Cause::Outbound(LostReason::ClientClosed)),
            LinkChange::Lost(reason) => self.lose_outbound(reason),
        }
        self.settle();
    }

    pub fn on_inbound(&mut self, session: &S, change: &LinkChange) {
        match (self.inbound.iter().position(|inbound| inbound.session == *session), change) {
            (None, LinkChange::Up) => self.admit(session),
            // It was refused, or has been evicted.
            (None, _) => {}
            (Some(index), LinkChange::Up | LinkChange::Resumed) => {
                (self.inbound[index].session, self.inbound[index].is_connected) = (session.clone(), true);
            }
            (Some(index), LinkChange::Down(_)) => {
                let inbound = &mut self.inbound[index];
                inbound.is_connected &= !inbound.session.has_connection_of(session);
            }
            (Some(index), LinkChange::Closed) => self.end_inbound(index, Change::Left),
            (Some(index), LinkChange::Lost(reason)) => {
                self.end_inbound(index, Change::Lost(Cause::Inbound(reason.clone())));
            }
        }
        self.settle();
    }

    pub fn redial(&mut self) {
        if self.has_outbound_ended() {
            self.dial();
        }
    }

    pub fn declare_dead(&mut self) {
        if !self.is_outbound_reported || self.inbound.iter().any(|inbound| !inbound.is_reported) {
            self.depart(Change::Lost(Cause::Declared));
        }
        self.remove();
    }

    /// The table no longer has the peer.
    pub fn remove(&mut self) {
        self.evict(|_| true);
        if !self.has_outbound_ended() {
            self.outbound = Outbound::Ended(Cause::Declared);
            self.actions.push(Action::Abort);
        }
    }

    /// The table has another address for the peer, so its process has been replaced. The successor may be here already.
    pub fn relocate(&mut self) {
        if self.presence == Presence::Joined {
            self.depart(Change::Lost(Cause::Replaced));
        }
        self.evict(|inbound| inbound.age == Age::Old);
        self.presence = Presence::Awaited;
        self.dial();
    }

    /// Keeps the end of the present sessions from being reported.
    pub fn expect_end(&mut self) {
        self.is_outbound_reported = true;
        self.inbound.iter_mut().for_each(|inbound| inbound.is_reported = true);
    }

    /// Why the peer has neither joined nor left.
    pub fn why_absent(&self) -> Option<Why> {
        Some(match (&self.presence, &self.outbound) {
            (Presence::Joined | Presence::Left, _) => return None,
            (_, Outbound::Dialling) => Why::Dialling(None),
            (Presence::Lost(cause), _) | (_, Outbound::Ended(cause)) => Why::Lost(cause.clone()),
            (_, Outbound::Failed(reason)) => Why::Lost(Cause::Outbound(reason.clone())),
            (_, Outbound::Connected) if self.inbound.is_empty() => Why::NotArrived,
            (_, Outbound::Connected | Outbound::Broken) => Why::Broken,
        })
    }

    /// Why waiting for the peer is of no use.
    pub fn failure(&self) -> Option<&LostReason> {
        match &self.outbound {
            Outbound::Failed(reason) if self.presence != Presence::Left => Some(reason),
            _ => None,
        }
    }

    /// Why the client should not close yet: its goodbye would not reach a peer that may be alive.
    pub fn why_keep_client(&self) -> Option<Why> {
        match self.outbound {
            Outbound::Broken => Some(Why::Broken),
            // The server will wait for that session, and only the client can find out that the peer is dead.
            Outbound::Connected if !self.inbound.is_empty() && !self.has_connected_inbound() => Some(Why::Broken),
            Outbound::Dialling if self.has_connected_inbound() => Some(Why::Dialling(None)),
            _ => None,
        }
    }

    /// Why the server should not close yet. A peer whose connection broke may have to come back for an acknowledgement.
    pub fn why_keep_server(&self, closes_together: bool) -> Option<Why> {
        match self.inbound.is_empty() {
            true => None,
            false if !self.has_connected_inbound() => Some(Why::Broken),
            false => closes_together.then_some(Why::Open),
        }
    }

    fn has_outbound_ended(&self) -> bool {
        matches!(self.outbound, Outbound::Ended(_) | Outbound::Failed(_))
    }

    fn has_connected_inbound(&self) -> bool {
        self.inbound.iter().any(|inbound| inbound.is_connected)
    }

    fn admit(&mut self, session: &S) {
        let age = match self.outbound {
            Outbound::Connected if self.inbound.is_empty() && !self.is_outbound_reported => Age::Old,
            Outbound::Connected => Age::Following,
            _ => Age::New,
        };
        if self.presence != Presence::Joined {
            self.presence = Presence::Awaited;
        }
        self.inbound.push(Inbound {
            session: session.clone(),
            age,
            is_connected: true,
            is_reported: false,
            is_last_connection: false,
            is_answered: false,
        });
    }

    fn end_inbound(&mut self, index: usize, change: Change) {
        // A later session is a stray process's, as long as the first one lasts.
        if !self.inbound.remove(index).is_reported && index == 0 {
            self.depart(change);
        }
    }

    fn lose_outbound(&mut self, reason: &LostReason) {
        let cause = Cause::Outbound(reason.clone());
        let had_session = self.outbound != Outbound::Dialling;
        self.outbound = if had_session { Outbound::Ended(cause.clone()) } else { Outbound::Failed(reason.clone()) };
        match reason {
            _ if !had_session => {}
            // Nobody of this epoch is at the address now, so whoever came before that dial is dead.
            LostReason::ServerGone | LostReason::WrongPeer(_) => self.evict(|inbound| inbound.age != Age::New),
            LostReason::ServerRestarted => {
                // A successor is running, and the last session with a connection may be its own.
                let newest = self.inbound.iter().rfind(|inbound| inbound.is_connected).map(|it| it.session.clone());
                self.evict(|inbound| inbound.age == Age::Old && Some(&inbound.session) != newest.as_ref());
            }
            LostReason::ServerClosed => {
                // Its client's goodbye may still be on the way, and says whether this is an orderly exit.
                self.inbound.iter_mut().for_each(|inbound| inbound.is_last_connection = inbound.age == Age::Old);
                if self.inbound.iter().any(|inbound| inbound.is_last_connection) {
                    return;
                }
            }
            _ => {}
        }
        if !self.is_outbound_reported {
            self.depart(Change::Lost(cause));
        }
        if *reason == LostReason::ServerRestarted {
            self.dial();
        }
    }

    /// Draws what follows from any change.
    fn settle(&mut self) {
        while let Some((index, cause)) = (0..self.inbound.len()).find_map(|index| Some((index, self.why_dead(index)?)))
        {
            let session = self.inbound[index].session.clone();
            self.end_inbound(index, Change::Lost(cause));
            self.actions.push(Action::Evict(session));
        }
        if self.inbound.iter().any(|inbound| inbound.age != Age::Old && !inbound.is_answered) {
            self.redial();
        }
        if self.presence != Presence::Joined && self.outbound == Outbound::Connected && self.has_connected_inbound() {
            self.presence = Presence::Joined;
            self.is_outbound_reported = false;
            self.inbound.iter_mut().for_each(|inbound| inbound.is_reported = false);
            self.actions.push(Action::Report(Change::Joined));
        }
    }

    /// Why an inbound session will never resume. One that has a connection gives way to nobody: the newcomer may be a
    /// stray process, or a predecessor whose hello was read late.
    fn why_dead(&self, index: usize) -> Option<Cause> {
        let (inbound, later) = (&self.inbound[index], &self.inbound[index + 1..]);
        if inbound.is_connected {
            None
        } else if later.iter().any(|later| later.is_connected && later.session.has_credentials_of(&inbound.session)) {
            Some(Cause::Replaced)
        } else {
            inbound.is_last_connection.then_some(Cause::Outbound(LostReason::ServerClosed))
        }
    }

    fn depart(&mut self, change: Change) {
        self.presence = match &change {
            Change::Lost(cause) => Presence::Lost(cause.clone()),
            _ => Presence::Left,
        };
        self.expect_end();
        self.actions.push(Action::Report(change));
    }

    fn evict(&mut self, is_dead: impl Fn(&Inbound<S>) -> bool) {
        let dead = self.inbound.extract_if(.., |inbound| is_dead(inbound));
        self.actions.extend(dead.map(|inbound| Action::Evict(inbound.session)));
    }

    fn dial(&mut self) {
        (self.outbound, self.is_outbound_reported) = (Outbound::Dialling, false);
        self.inbound.iter_mut().for_each(|inbound| inbound.is_answered = true);
        if self.presence != Presence::Joined {
            self.presence = Presence::Awaited;
        }
        self.actions.push(Action::Dial);
    }
}
