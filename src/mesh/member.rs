//! The rules for one peer, with no socket, lock or clock.
//!
//! A peer has two sessions: our client's with its server, and its client's with ours. Each handshake says which
//! *process* is at the other end, so the rules are about processes. One has joined when it has both sessions, and is
//! alive while either has a connection. Its end is reported once, whichever session tells of it first.

#[cfg(test)]
mod tests;

use super::{Cause, Change, Why};
use crate::guide::{Origin, Outlook};
use crate::{LinkChange, LostReason};
use std::collections::VecDeque;

/// A process that has been reported can still open sessions, but hardly after this many successors.
const MOST_REPORTED: usize = 16;

/// The incarnation of a worker's server.
type Process = u64;
/// Orders the handshakes with one peer.
type Moment = u64;

/// A session that a mesh has opened on this worker's server. Two are equal if they are the same session.
pub(super) trait Session: Clone + PartialEq {
    fn name(&self) -> &str;
    fn epoch(&self) -> u64;
    fn origin(&self) -> Origin;
    /// Without mutual TLS, all have the same.
    fn has_credentials_of(&self, other: &Self) -> bool;
    /// With several I/O threads, a connection's break can be heard of after the next connection's start.
    fn has_connection_of(&self, other: &Self) -> bool;
}

/// What has to be done for a peer, in this order.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Action<S> {
    Report(Change),
    Evict(S, LostReason),
    /// Replace the client, which has ended. Events of the old one must not come here any more.
    Dial,
    /// The same, but the engine keeps the old one until [`HandOut`](Self::HandOut).
    StandBy,
    HandOut,
    /// Like [`StandBy`](Self::StandBy), with a client that opens no session. It ends if the port refuses.
    Probe,
    /// Have the client dial now, if it is between two dials.
    Hurry,
    /// Have the client deliver what it has, and say goodbye.
    Close,
    Fail(LostReason),
}

/// How this worker closes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Closing {
    Alone,
    Together,
}

pub(super) struct Member<S> {
    presence: Presence,
    client: Client,
    /// The latest session that a client has had.
    reached: Option<Contact>,
    /// The process that a client has said goodbye to.
    told: Option<Process>,
    /// Oldest first. There are several only while a predecessor or a stray process has one.
    inbound: Vec<Inbound<S>>,
    /// The session that last joined, which has the peer's credentials.
    partner: Option<S>,
    /// The processes whose end has been reported since they last joined.
    reported: VecDeque<Process>,
    /// Why the engine's latest client gave up without ever having a session.
    failure: Option<LostReason>,
    closing: Option<Closing>,
    probe: Probe,
    now: Moment,
    actions: Vec<Action<S>>,
}

#[derive(Debug, PartialEq, Eq)]
enum Presence {
    Awaited,
    Joined(Process),
    Left,
    Lost(Cause),
}

#[derive(Default)]
struct Client {
    stage: Stage,
    /// The engine has not been given it yet.
    is_standby: bool,
    /// The process that it is meant for has left.
    is_orphan: bool,
    is_draining: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Dialling,
    Connected,
    Broken,
    Lost,
    /// This side has ended it, so it is not replaced unasked.
    Closed,
}

/// Finds out whether a peer is dead once the client has closed. A new session would make this worker join again.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Probe {
    Off,
    Dialling,
    /// It has ended by itself, and another would too.
    Spent,
}

#[derive(Clone, Copy)]
struct Contact {
    process: Process,
    began: Moment,
    /// The latest handshake, at which the process was alive.
    heard: Moment,
}

struct Inbound<S> {
    session: S,
    contact: Contact,
    is_connected: bool,
    /// Its own server has closed, so it may still say goodbye but will not resume.
    is_last_connection: bool,
}

impl<S: Session> Member<S> {
    pub fn new() -> Self {
        Self {
            presence: Presence::Awaited,
            client: Client::default(),
            reached: None,
            told: None,
            inbound: Vec::new(),
            partner: None,
            reported: VecDeque::new(),
            failure: None,
            closing: None,
            probe: Probe::Off,
            now: 0,
            actions: vec![Action::Dial],
        }
    }

    pub fn take_actions(&mut self) -> Vec<Action<S>> {
        std::mem::take(&mut self.actions)
    }

    /// `server` is the process that has welcomed the client, if one has.
    pub fn on_outbound(&mut self, change: &LinkChange, server: Option<Process>) {
        match (change, server) {
            (LinkChange::Lost(reason), _) if self.probe == Probe::Dialling => {
                self.probe = Probe::Spent;
                if *reason == LostReason::ServerGone {
                    self.bury_silent(&Cause::Outbound(LostReason::ServerGone));
                }
            }
            _ if !self.has_client() => return,
            (LinkChange::Up, Some(process)) => {
                (self.client.stage, self.failure) = (Stage::Connected, None);
                self.reached = Some(self.meet(process));
            }
            (LinkChange::Up | LinkChange::Resumed, _) => {
                let now = self.tick();
                self.client.stage = Stage::Connected;
                self.reached.iter_mut().for_each(|contact| contact.heard = now);
            }
            (LinkChange::Down(_), _) => self.client.stage = Stage::Broken,
            (LinkChange::Closed, _) => (self.client.stage, self.told) = (Stage::Closed, server),
            (LinkChange::Lost(reason), Some(process)) => self.lose_session(process, reason),
            (LinkChange::Lost(reason), None) => self.lose_dialler(reason),
        }
        self.settle();
    }

    /// The client's server has closed, and says that its worker has delivered all that it had for us. The goodbye of
    /// that worker's own client may still be on the way, or it may never have had one for us.
    pub fn on_farewell(&mut self, process: Process) {
        if self.has_client() {
            self.depart(process, Change::Left);
        }
    }

    /// No client could be made, and another attempt would fare no better.
    pub fn on_dial_error(&mut self, reason: &LostReason) {
        if self.probe == Probe::Dialling {
            self.probe = Probe::Spent;
        } else {
            self.lose_dialler(reason);
            self.client.stage = Stage::Closed;
        }
    }

    pub fn on_inbound(&mut self, session: &S, change: &LinkChange) {
        match (self.inbound.iter().position(|inbound| inbound.session == *session), change) {
            (None, LinkChange::Up) => self.admit(session),
            // It was refused, or has been evicted.
            (None, _) => return,
            (Some(index), LinkChange::Up | LinkChange::Resumed) => {
                let (now, inbound) = (self.tick(), &mut self.inbound[index]);
                (inbound.session, inbound.is_connected, inbound.contact.heard) = (session.clone(), true, now);
            }
            (Some(index), LinkChange::Down(_)) => {
                let inbound = &mut self.inbound[index];
                inbound.is_connected &= !inbound.session.has_connection_of(session);
            }
            (Some(index), LinkChange::Closed) => {
                let process = self.inbound.remove(index).contact.process;
                self.depart(process, Change::Left);
            }
            (Some(index), LinkChange::Lost(reason)) => {
                let process = self.inbound.remove(index).contact.process;
                self.depart(process, Change::Lost(Cause::Inbound(reason.clone())));
            }
        }
        self.settle();
    }

    /// Gives the engine a client that has not ended.
    pub fn renew(&mut self) {
        if !self.has_client() {
            self.dial(false);
        } else if std::mem::take(&mut self.client.is_standby) {
            self.failure = None;
            self.actions.push(Action::HandOut);
            self.hurry();
        }
    }

    /// The engine expects the peer back, even if it has left.
    pub fn redial(&mut self) {
        if self.presence == Presence::Left {
            (self.presence, self.client.is_orphan) = (Presence::Awaited, false);
        }
        self.renew();
    }

    pub fn declare_dead(&mut self) {
        self.give_up(Cause::Declared);
        self.end_sessions(&LostReason::Evicted);
        self.settle();
    }

    /// The table no longer has the peer.
    pub fn remove(&mut self) {
        self.end_sessions(&LostReason::Evicted);
    }

    /// The table has another address for the peer, so its process has been replaced. The successor may be here already.
    pub fn relocate(&mut self) {
        let old = self.reached.map(|contact| contact.process).into_iter();
        for process in Vec::from_iter(old.chain(self.processes().filter(|&process| !self.is_alive(process)))) {
            self.bury(process, Cause::Replaced);
        }
        self.fail_client(Cause::Replaced.reason());
        self.presence = Presence::Awaited;
        self.dial(false);
    }

    pub fn close(&mut self, closing: Closing) {
        self.closing = Some(closing);
        self.settle();
    }

    /// What the client should make of its dials, and whether it stands by.
    pub fn advice(&self) -> (Outlook, bool) {
        let (server, &Client { is_standby, is_orphan, .. }) = (self.server(), &self.client);
        let is_standby = is_standby || self.probe == Probe::Dialling;
        let is_news = |inbound: &Inbound<S>| is_standby || !self.reported.contains(&inbound.contact.process);
        let outlook = if self.connected().any(|process| server.is_none_or(|server| server == process)) {
            Outlook::Alive
        } else if is_orphan {
            Outlook::Left
        } else if self.inbound.iter().any(is_news) {
            Outlook::Silent
        } else {
            Outlook::Unknown
        };
        (outlook, is_standby)
    }

    /// Why the peer has neither joined nor left.
    pub fn why_absent(&self) -> Option<Why> {
        Some(match (&self.presence, self.client.stage) {
            (Presence::Joined(_) | Presence::Left, _) => return None,
            (_, Stage::Dialling) if !self.client.is_standby => Why::Dialling(None),
            (Presence::Lost(cause), _) => Why::Lost(cause.clone()),
            (_, Stage::Dialling) => Why::Dialling(None),
            (_, Stage::Lost | Stage::Closed) => Why::Lost(Cause::Outbound(LostReason::ClientClosed)),
            (_, Stage::Connected) if self.inbound.is_empty() => Why::NotArrived,
            (_, Stage::Connected | Stage::Broken) => Why::Broken,
        })
    }

    /// Why waiting for the peer is of no use.
    pub fn failure(&self) -> Option<&LostReason> {
        self.failure.as_ref().filter(|_| self.presence != Presence::Left)
    }

    pub fn has_client(&self) -> bool {
        !matches!(self.client.stage, Stage::Lost | Stage::Closed)
    }

    /// Why the client should not close yet: its goodbye would not reach a peer that may be alive.
    pub fn why_keep_client(&self) -> Option<Why> {
        match self.client.stage {
            _ if self.client.is_draining || !self.has_client() => None,
            Stage::Broken => Some(Why::Broken),
            // The server will wait for that session, and only the client can find out that the peer is dead.
            _ if self.why_keep_server() == Some(Why::Broken) => Some(Why::Broken),
            _ if self.closing != Some(Closing::Together) => None,
            // The server stays for that session, so its farewell would come too late.
            Stage::Dialling if self.connected().next().is_some() => Some(Why::Dialling(None)),
            // Its process has left already, and may be waiting for this goodbye.
            _ if self.server().is_some_and(|process| self.reported.contains(&process)) => None,
            _ if self.presence == Presence::Awaited => self.why_absent(),
            _ => None,
        }
    }

    /// Why the server should not close yet. A peer whose connection broke may have to come back for an acknowledgement.
    pub fn why_keep_server(&self) -> Option<Why> {
        self.inbound.iter().find_map(|Inbound { contact, is_connected, .. }| match is_connected {
            _ if self.reached.is_some_and(|reached| reached.process != contact.process) => None,
            // A peer that cannot be told any more might wait for us in turn.
            true if !self.has_client() && self.told != Some(contact.process) => None,
            true => (self.closing == Some(Closing::Together)).then_some(Why::Open),
            false => (!self.reported.contains(&contact.process)).then_some(Why::Broken),
        })
    }

    /// The process that the client has a session with.
    fn server(&self) -> Option<Process> {
        let has_session = matches!(self.client.stage, Stage::Connected | Stage::Broken);
        self.reached.filter(|_| has_session).map(|contact| contact.process)
    }

    /// The process of each session, in either direction.
    fn processes(&self) -> impl Iterator<Item = Process> {
        self.server().into_iter().chain(self.inbound.iter().map(|inbound| inbound.contact.process))
    }

    /// The process of each inbound session that has a connection.
    fn connected(&self) -> impl Iterator<Item = Process> {
        self.inbound.iter().filter(|inbound| inbound.is_connected).map(|inbound| inbound.contact.process)
    }

    fn is_alive(&self, process: Process) -> bool {
        self.client.stage == Stage::Connected && self.server() == Some(process)
            || self.connected().any(|other| other == process)
    }

    fn tick(&mut self) -> Moment {
        self.now += 1;
        self.now
    }

    /// A session with `process` has begun.
    fn meet(&mut self, process: Process) -> Contact {
        if !self.reported.contains(&process) && !matches!(self.presence, Presence::Joined(_)) {
            (self.presence, self.client.is_orphan) = (Presence::Awaited, false);
        }
        let now = self.tick();
        Contact { process, began: now, heard: now }
    }

    fn admit(&mut self, session: &S) {
        let Origin { incarnation: process, serial } = session.origin();
        if let Some(index) = self.inbound.iter().position(|inbound| inbound.contact.process == process) {
            let known = &self.inbound[index].session;
            if !session.has_credentials_of(known) {
                return;
            }
            // A process has one client for us, so it has given the earlier one up. That one's hello can be read late.
            if serial < known.origin().serial {
                return self.actions.push(Action::Evict(session.clone(), LostReason::SessionExpired));
            }
            let old = self.inbound.remove(index).session;
            self.depart(process, Change::Lost(Cause::Inbound(LostReason::SessionExpired)));
            self.actions.push(Action::Evict(old, LostReason::SessionExpired));
        }
        let contact = self.meet(process);
        self.inbound.push(Inbound { session: session.clone(), contact, is_connected: true, is_last_connection: false });
        if self.has_client() && !self.client.is_standby {
            self.hurry();
        } else if self.closing.is_none() {
            self.renew();
        }
    }

    fn end_client(&mut self, reason: &LostReason) {
        let is_own_doing = matches!(reason, LostReason::ClientClosed | LostReason::ReactorStopped);
        self.client.stage = if is_own_doing { Stage::Closed } else { Stage::Lost };
    }

    fn lose_session(&mut self, process: Process, reason: &LostReason) {
        let (cause, was_dialling) = (Cause::Outbound(reason.clone()), self.client.stage == Stage::Broken);
        self.end_client(reason);
        match reason {
            // Only the answer to a dial says who is at the address now. In a goodbye these are the peer's view of us.
            LostReason::ServerGone | LostReason::ServerRestarted | LostReason::WrongPeer(_) if was_dialling => {
                self.bury(process, cause);
                if *reason == LostReason::ServerRestarted && self.closing.is_none() {
                    self.dial(false);
                }
            }
            LostReason::ServerClosed => match self.inbound.iter_mut().find(|it| it.contact.process == process) {
                // Its client's goodbye may still be on the way, and says whether this is an orderly exit.
                Some(inbound) => inbound.is_last_connection = true,
                None => self.depart(process, Change::Lost(cause)),
            },
            _ => self.depart(process, Change::Lost(cause)),
        }
    }

    /// The client has ended without ever having a session.
    fn lose_dialler(&mut self, reason: &LostReason) {
        let cause = Cause::Outbound(reason.clone());
        self.end_client(reason);
        match reason {
            LostReason::ServerClosed if self.client.is_orphan => {}
            LostReason::ServerGone => {
                self.bury_silent(&cause);
                self.give_up(cause);
            }
            _ => {
                self.failure = Some(reason.clone());
                self.give_up(cause);
            }
        }
    }

    /// Draws what follows from any change.
    fn settle(&mut self) {
        while let Some((process, cause)) = self.find_dead() {
            self.bury(process, cause);
        }
        let server = self.server().filter(|_| self.client.stage == Stage::Connected);
        let partner = self.inbound.iter().find(|it| it.is_connected && Some(it.contact.process) == server);
        if let Some(partner) = partner.filter(|it| self.presence != Presence::Joined(it.contact.process)) {
            self.join(partner.contact, partner.session.clone());
        }
        if self.closing.is_none() {
            // A peer that has left is not dialled: its successor will dial us.
            if self.client.stage == Stage::Lost && matches!(self.presence, Presence::Awaited | Presence::Lost(_)) {
                let has_successor = self.connected().any(|process| !self.reported.contains(&process));
                self.dial(!has_successor);
            }
        } else if self.why_keep_client().is_some() {
            // A client that stands by would never give up.
            self.renew();
        } else if self.has_client() && !std::mem::replace(&mut self.client.is_draining, true) {
            self.actions.push(Action::Close);
        } else if !self.has_client() {
            self.settle_probe();
        }
    }

    fn settle_probe(&mut self) {
        match (self.probe, self.why_keep_server() == Some(Why::Broken)) {
            (Probe::Off, true) => {
                self.probe = Probe::Dialling;
                self.actions.extend([Action::Probe, Action::Hurry]);
            }
            (Probe::Dialling, false) => {
                self.probe = Probe::Off;
                self.actions.push(Action::Fail(LostReason::ClientClosed));
            }
            _ => {}
        }
    }

    fn find_dead(&self) -> Option<(Process, Cause)> {
        if let Some(inbound) = self.inbound.iter().find(|it| it.is_last_connection && !it.is_connected) {
            return Some((inbound.contact.process, Cause::Outbound(LostReason::ServerClosed)));
        }
        self.processes().find(|&process| self.is_replaced(process)).map(|process| (process, Cause::Replaced))
    }

    /// Whether `process` has no connection, and another one has turned up since it was last heard of. One that has a
    /// connection gives way to nobody: the newcomer may be a stray, or a predecessor whose hello was read late.
    fn is_replaced(&self, process: Process) -> bool {
        let contacts = self.inbound.iter().map(|inbound| inbound.contact).chain(self.reached);
        let heard = contacts.filter(|contact| contact.process == process).map(|contact| contact.heard).max();
        let is_later = |other: &Contact| other.process != process && Some(other.began) > heard;
        let mut sessions = self.inbound.iter().map(|inbound| &inbound.session).chain(&self.partner);
        let own = sessions.find(|session| session.origin().incarnation == process);
        let is_successor = |other: &Inbound<S>| {
            other.is_connected
                && is_later(&other.contact)
                && own.is_none_or(|own| other.session.has_credentials_of(own))
        };
        let has_lost_address = self.client.stage == Stage::Connected && self.reached.as_ref().is_some_and(is_later);
        !self.is_alive(process) && (has_lost_address || self.inbound.iter().any(is_successor))
    }

    fn join(&mut self, contact: Contact, session: S) {
        // Their connections are half open, and their loss must not be reported after this.
        let earlier = self.inbound.iter().map(|inbound| inbound.contact).filter(|other| other.began < contact.began);
        let joined = if let Presence::Joined(process) = self.presence { Some(process) } else { None };
        for process in Vec::from_iter(joined.into_iter().chain(earlier.map(|other| other.process))) {
            self.bury(process, Cause::Replaced);
        }
        self.renew();
        self.reported.retain(|&process| process != contact.process);
        (self.presence, self.partner) = (Presence::Joined(contact.process), Some(session));
        self.client.is_orphan = false;
        self.actions.push(Action::Report(Change::Joined));
    }

    /// Reports a process as dead, and ends its sessions.
    fn bury(&mut self, process: Process, cause: Cause) {
        let reason = cause.reason();
        self.depart(process, Change::Lost(cause));
        let dead = self.inbound.extract_if(.., |inbound| inbound.contact.process == process);
        self.actions.extend(dead.map(|inbound| Action::Evict(inbound.session, reason.clone())));
        if self.server() == Some(process) {
            self.fail_client(reason);
        }
    }

    /// The port refuses, so each process that has no connection is dead.
    fn bury_silent(&mut self, cause: &Cause) {
        for process in Vec::from_iter(self.processes().filter(|&process| !self.is_alive(process))) {
            self.bury(process, cause.clone());
        }
    }

    /// Reports the end of a process, unless that is no news.
    fn depart(&mut self, process: Process, change: Change) {
        let is_news = match self.presence {
            // Any other is a stray.
            Presence::Joined(joined) if joined != process => return,
            // It has outlived the loss of a session, and is now not to be waited for.
            Presence::Lost(_) if change == Change::Left && self.reported.back() == Some(&process) => true,
            _ => self.note_reported(process),
        };
        if is_news {
            self.presence = match &change {
                _ if self.processes().any(|other| !self.reported.contains(&other)) => Presence::Awaited,
                Change::Lost(cause) => Presence::Lost(cause.clone()),
                _ => Presence::Left,
            };
            self.client.is_orphan = self.presence == Presence::Left;
            self.actions.push(Action::Report(change));
            if self.client.is_orphan {
                self.hurry();
            }
        }
    }

    /// Reports the peer as lost, whichever process it is, unless that is no news.
    fn give_up(&mut self, cause: Cause) {
        if matches!(self.presence, Presence::Awaited | Presence::Joined(_)) {
            Vec::from_iter(self.processes()).into_iter().for_each(|process| _ = self.note_reported(process));
            self.presence = Presence::Lost(cause.clone());
            self.actions.push(Action::Report(Change::Lost(cause)));
        }
    }

    /// Says whether it had yet to be.
    fn note_reported(&mut self, process: Process) -> bool {
        let is_new = !self.reported.contains(&process);
        self.reported.extend(is_new.then_some(process));
        self.reported.drain(..self.reported.len().saturating_sub(MOST_REPORTED));
        is_new
    }

    fn end_sessions(&mut self, reason: &LostReason) {
        self.actions.extend(self.inbound.drain(..).map(|inbound| Action::Evict(inbound.session, reason.clone())));
        self.fail_client(reason.clone());
    }

    fn fail_client(&mut self, reason: LostReason) {
        if self.has_client() {
            self.client.stage = Stage::Lost;
            self.actions.push(Action::Fail(reason));
        }
    }

    fn hurry(&mut self) {
        self.actions.extend(matches!(self.client.stage, Stage::Dialling | Stage::Broken).then_some(Action::Hurry));
    }

    fn dial(&mut self, is_standby: bool) {
        self.client = Client { is_standby, ..Client::default() };
        self.failure.take_if(|_| !is_standby);
        self.actions.push(if is_standby { Action::StandBy } else { Action::Dial });
    }
}
