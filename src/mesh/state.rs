//! The rules for the whole table, with no socket, lock or clock. Those for each peer are in `member.rs`.

use super::member::{Action, Member, Session};
use super::{Change, Error, Event, Missing, Why};
use crate::{Address, LinkChange};
use std::collections::{BTreeMap, VecDeque};
use std::mem::discriminant;

/// A peer that keeps coming and going must not fill the memory of an engine that reads no events.
const MOST_UNREAD_PER_PEER: usize = 16;

/// Tells a peer's client from the earlier ones, whose events may still be on their way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct ClientId(u64);

/// What the driver has to do.
pub(super) enum Command<S> {
    /// Make a client, and abort the one that it replaces.
    Dial {
        name: String,
        address: Address,
        id: ClientId,
    },
    Abort(String),
    /// Abort the client, and forget it.
    Remove(String),
    Evict(S),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Phase {
    Open,
    Closing,
    Closed,
}

pub(super) struct State<S> {
    epoch: u64,
    phase: Phase,
    peers: BTreeMap<String, Entry<S>>,
    /// The sessions that are of no peer, and whether each has a connection. A later table may make them a peer's.
    others: Vec<(S, bool)>,
    last_id: ClientId,
    events: VecDeque<Event>,
    commands: VecDeque<Command<S>>,
}

struct Entry<S> {
    address: Address,
    client: ClientId,
    member: Member<S>,
}

impl<S: Session> State<S> {
    pub fn new(epoch: u64) -> Self {
        Self {
            epoch,
            phase: Phase::Open,
            peers: BTreeMap::new(),
            others: Vec::new(),
            last_id: ClientId::default(),
            events: VecDeque::new(),
            commands: VecDeque::new(),
        }
    }

    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    pub fn phase(&self) -> Phase {
        self.phase
    }

    pub fn advance(&mut self, phase: Phase) {
        self.phase = self.phase.max(phase);
    }

    pub fn check_open(&self) -> Result<(), Error> {
        if self.phase == Phase::Open { Ok(()) } else { Err(crate::Error::Closed.into()) }
    }

    pub fn next_command(&mut self) -> Option<Command<S>> {
        self.commands.pop_front()
    }

    pub fn next_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    /// The epoch is about to end, and the peers are not to blame for what that does to their sessions.
    pub fn expect_new_epoch(&mut self) {
        self.peers.values_mut().for_each(|entry| entry.member.expect_end());
    }

    /// The server is in `epoch` already, and has ended the sessions of any other.
    pub fn update(&mut self, epoch: u64, table: BTreeMap<String, Address>) {
        let removed: Vec<_> = self.peers.keys().filter(|&name| !table.contains_key(name)).cloned().collect();
        for name in removed {
            self.change(&name, Member::remove);
            self.peers.remove(&name);
            self.commands.push_back(Command::Remove(name));
        }
        if std::mem::replace(&mut self.epoch, epoch) != epoch {
            self.peers.clear();
            self.events.clear();
        }
        for (name, address) in table {
            let new = || Entry { address: address.clone(), client: ClientId::default(), member: Member::new() };
            let entry = self.peers.entry(name.clone()).or_insert_with(new);
            let has_moved = std::mem::replace(&mut entry.address, address.clone()) != address;
            self.change(&name, if has_moved { Member::relocate } else { Member::redial });
        }
        for (session, is_connected) in std::mem::take(&mut self.others) {
            self.adopt(&session, is_connected);
        }
    }

    /// Takes on a session that began earlier.
    pub fn adopt(&mut self, session: &S, is_connected: bool) {
        self.on_inbound(session, &LinkChange::Up);
        if !is_connected {
            self.on_inbound(session, &LinkChange::Down("".into()));
        }
    }

    pub fn on_outbound(&mut self, name: &str, client: ClientId, change: &LinkChange) {
        if self.peers.get(name).is_some_and(|entry| entry.client == client) {
            self.change(name, |member| member.on_outbound(change));
        }
    }

    pub fn on_inbound(&mut self, session: &S, change: &LinkChange) {
        if session.epoch() == self.epoch && self.peers.contains_key(session.name()) {
            return self.change(session.name(), |member| member.on_inbound(session, change));
        }
        match (self.others.iter().position(|(other, _)| other == session), change) {
            (None, LinkChange::Up) => self.others.push((session.clone(), true)),
            (None, _) => {}
            (Some(index), LinkChange::Up | LinkChange::Resumed) => self.others[index] = (session.clone(), true),
            (Some(index), LinkChange::Down(_)) => {
                let (known, is_connected) = &mut self.others[index];
                *is_connected &= !known.has_connection_of(session);
            }
            (Some(index), _) => _ = self.others.remove(index),
        }
    }

    pub fn member(&self, name: &str) -> Option<&Member<S>> {
        self.peers.get(name).map(|entry| &entry.member)
    }

    /// Applies `change` to a peer, and turns its actions into events and commands.
    pub fn change(&mut self, name: &str, change: impl FnOnce(&mut Member<S>)) {
        let Some(entry) = self.peers.get_mut(name).filter(|_| self.phase != Phase::Closed) else { return };
        change(&mut entry.member);
        for action in entry.member.take_actions() {
            match action {
                Action::Report(change) => enqueue(&mut self.events, name, self.epoch, change),
                Action::Evict(session) => self.commands.push_back(Command::Evict(session)),
                Action::Abort => self.commands.push_back(Command::Abort(name.into())),
                Action::Dial if self.phase == Phase::Closing => entry.member.on_outbound(&LinkChange::Closed),
                Action::Dial => {
                    self.last_id.0 += 1;
                    entry.client = self.last_id;
                    let address = entry.address.clone();
                    self.commands.push_back(Command::Dial { name: name.into(), address, id: entry.client });
                }
            }
        }
    }

    /// The peers for which `why` has a reason.
    pub fn missing(&self, why: impl Fn(&Member<S>) -> Option<Why>) -> Vec<Missing> {
        let missing = |(name, entry): (&String, &Entry<S>)| {
            why(&entry.member).map(|why| Missing { name: name.clone(), address: entry.address.clone(), why })
        };
        self.peers.iter().filter_map(missing).collect()
    }

    pub fn may_close_server(&self, closes_together: bool) -> bool {
        let is_needed = |entry: &Entry<S>| entry.member.why_keep_server(closes_together).is_some();
        !self.peers.values().any(is_needed) && (!closes_together || self.others.is_empty())
    }

    /// How a wait for all peers ends, once it does.
    pub fn outcome_of_wait(&self) -> Option<Result<(), Error>> {
        let failure = self.peers.iter().find_map(|(name, entry)| {
            let reason = entry.member.failure()?.clone();
            Some(Error::Unreachable { name: name.clone(), address: entry.address.clone(), reason })
        });
        match self.check_open().err().or(failure) {
            Some(error) => Some(Err(error)),
            None => self.peers.values().all(|entry| entry.member.why_absent().is_none()).then_some(Ok(())),
        }
    }
}

fn enqueue(events: &mut VecDeque<Event>, name: &str, epoch: u64, change: Change) {
    // Only an event of the same kind makes room, so a loss is never hidden.
    if events.iter().filter(|event| event.name == name).count() >= MOST_UNREAD_PER_PEER {
        let is_alike = |event: &Event| event.name == name && discriminant(&event.change) == discriminant(&change);
        if let Some(oldest) = events.iter().position(is_alike) {
            events.remove(oldest);
        }
    }
    events.push_back(Event { name: name.into(), epoch, change });
}
