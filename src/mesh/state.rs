//! The rules for the whole table, with no socket or clock. Those for each peer are in `member.rs`.

use super::member::{Action, Closing, Member, Session};
use super::{Change, Error, Event, Missing, Why};
use crate::guide::{Guide, Origin};
use crate::{Address, LinkChange, LostReason};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem::discriminant;
use std::sync::Arc;

/// A peer that keeps coming and going must not fill the memory of an engine that reads no events.
const MOST_UNREAD_PER_PEER: usize = 16;
/// Nor must workers that no table ever lists.
const MOST_EARLY_LEAVERS: usize = 4096;

/// What the driver has to do.
pub(super) enum Command<S> {
    Evict(S, LostReason),
    /// Abort every client, and forget it.
    Forgive,
    Client(String, Order),
}

/// What is to be done with the latest client for a peer. See [`Action`].
pub(super) enum Order {
    Dial { address: Address, guide: Arc<Guide>, is_standby: bool },
    HandOut,
    Wake,
    Close,
    Fail(LostReason),
    Remove,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Phase {
    Open,
    Closing,
    Closed,
}

pub(super) struct State<S> {
    epoch: u64,
    /// It is higher while the server changes its epoch. The peers are not to blame for what that does to their sessions.
    next_epoch: u64,
    phase: Phase,
    peers: BTreeMap<String, Entry<S>>,
    /// The sessions that are of no peer, and whether each has a connection. A later table may make them a peer's.
    others: Vec<(S, bool)>,
    /// Those of them that have closed. A later table must not have this worker wait for them.
    early_leavers: VecDeque<S>,
    /// Names that a table of this epoch has dropped. When one comes back, it means a new process.
    removed: BTreeSet<String>,
    /// That of the latest client.
    origin: Origin,
    events: VecDeque<Event>,
    commands: VecDeque<Command<S>>,
}

struct Entry<S> {
    address: Address,
    /// That of its latest client. Events of earlier ones may still be on their way.
    guide: Arc<Guide>,
    member: Member<S>,
}

impl<S: Session> State<S> {
    pub fn new(epoch: u64, incarnation: u64) -> Self {
        Self {
            epoch,
            next_epoch: epoch,
            phase: Phase::Open,
            peers: BTreeMap::new(),
            others: Vec::new(),
            early_leavers: VecDeque::new(),
            removed: BTreeSet::new(),
            origin: Origin { incarnation, serial: 0 },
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

    pub fn begin_close(&mut self, closing: Closing) {
        if self.phase == Phase::Open {
            self.phase = Phase::Closing;
            self.enter_next_epoch();
            for name in Vec::from_iter(self.peers.keys().cloned()) {
                self.change(&name, |member| member.close(closing));
            }
        }
    }

    pub fn end(&mut self) {
        self.phase = Phase::Closed;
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

    /// Says whether `epoch` is a new one, which [`update`](Self::update) then has to begin.
    pub fn prepare_for(&mut self, epoch: u64) -> Result<bool, Error> {
        self.check_open()?;
        if epoch < self.next_epoch {
            return Err(Error::OldEpoch { given: epoch, current: self.next_epoch });
        }
        Ok(std::mem::replace(&mut self.next_epoch, epoch) < epoch)
    }

    fn enter_next_epoch(&mut self) {
        if std::mem::replace(&mut self.epoch, self.next_epoch) != self.next_epoch {
            self.peers.clear();
            self.removed.clear();
            self.events.clear();
            self.commands.push_back(Command::Forgive);
        }
    }

    /// The server is in the next epoch already, and has ended the sessions of any other.
    pub fn update(&mut self, table: BTreeMap<String, Address>) {
        self.enter_next_epoch();
        for name in Vec::from_iter(self.peers.keys().filter(|&name| !table.contains_key(name)).cloned()) {
            self.change(&name, Member::remove);
            self.peers.remove(&name);
            self.removed.insert(name.clone());
            self.commands.push_back(Command::Client(name, Order::Remove));
        }
        for (name, address) in table {
            let new =
                || Entry { address: address.clone(), guide: Guide::new(self.origin).into(), member: Member::new() };
            let entry = self.peers.entry(name.clone()).or_insert_with(new);
            let has_moved = std::mem::replace(&mut entry.address, address.clone()) != address;
            self.change(&name, if has_moved { Member::relocate } else { Member::renew });
        }
        for session in std::mem::take(&mut self.early_leavers) {
            self.on_inbound(&session, &LinkChange::Up);
            self.on_inbound(&session, &LinkChange::Closed);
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

    /// `client` is `None` for the latest.
    pub fn on_outbound(&mut self, name: &str, client: Option<Origin>, change: &LinkChange) {
        if let Some(entry) = self.peers.get(name).filter(|it| client.is_none_or(|client| it.guide.origin == client)) {
            let server = entry.guide.server();
            let leaver = server.filter(|_| entry.guide.has_farewell() && matches!(change, LinkChange::Lost(_)));
            self.change(name, |member| {
                leaver.into_iter().for_each(|process| member.on_farewell(process));
                member.on_outbound(change, server);
            });
        }
    }

    pub fn on_inbound(&mut self, session: &S, change: &LinkChange) {
        if session.epoch() == self.epoch && self.peers.contains_key(session.name()) {
            return self.change(session.name(), |member| member.on_inbound(session, change));
        }
        match (self.others.iter().position(|(other, _)| other == session), change) {
            (None, LinkChange::Up) => {
                self.early_leavers.retain(|other| other.name() != session.name());
                self.others.push((session.clone(), true));
            }
            (None, _) => {}
            (Some(index), LinkChange::Up | LinkChange::Resumed) => self.others[index] = (session.clone(), true),
            (Some(index), LinkChange::Down(_)) => {
                let (known, is_connected) = &mut self.others[index];
                *is_connected &= !known.has_connection_of(session);
            }
            (Some(index), _) => {
                let (session, _) = self.others.remove(index);
                let was_dropped = session.epoch() == self.epoch && self.removed.contains(session.name());
                if *change == LinkChange::Closed && session.epoch() >= self.epoch && !was_dropped {
                    self.early_leavers.push_back(session);
                    self.early_leavers.drain(..self.early_leavers.len().saturating_sub(MOST_EARLY_LEAVERS));
                }
            }
        }
    }

    pub fn has_peer(&self, name: &str) -> bool {
        self.peers.contains_key(name)
    }

    /// Applies `change` to a peer, and turns its actions into events and commands.
    pub fn change(&mut self, name: &str, change: impl FnOnce(&mut Member<S>)) {
        let is_listening = self.phase != Phase::Closed && self.epoch == self.next_epoch;
        let Some(entry) = self.peers.get_mut(name).filter(|_| is_listening) else { return };
        change(&mut entry.member);
        for action in entry.member.take_actions() {
            let order = match action {
                Action::Report(change) => {
                    enqueue(&mut self.events, name, self.epoch, change);
                    continue;
                }
                Action::Evict(session, reason) => {
                    self.commands.push_back(Command::Evict(session, reason));
                    continue;
                }
                Action::Dial | Action::StandBy | Action::Probe => {
                    self.origin.serial += 1;
                    let guide = if action == Action::Probe { Guide::probe } else { Guide::new };
                    entry.guide = guide(self.origin).into();
                    let is_standby = action != Action::Dial;
                    Order::Dial { address: entry.address.clone(), guide: entry.guide.clone(), is_standby }
                }
                Action::Hurry => {
                    entry.guide.hurry();
                    Order::Wake
                }
                Action::HandOut => Order::HandOut,
                Action::Close => Order::Close,
                Action::Fail(reason) => Order::Fail(reason),
            };
            self.commands.push_back(Command::Client(name.into(), order));
        }
        let (outlook, is_standby) = entry.member.advice();
        entry.guide.advise(outlook, is_standby);
    }

    /// The peers for which `why` has a reason.
    pub fn missing(&self, why: impl Fn(&Member<S>) -> Option<Why>) -> Vec<Missing> {
        let missing = |(name, entry): (&String, &Entry<S>)| {
            why(&entry.member).map(|why| Missing { name: name.clone(), address: entry.address.clone(), why })
        };
        self.peers.iter().filter_map(missing).collect()
    }

    pub fn may_close_server(&self) -> bool {
        let is_done = |entry: &Entry<S>| !entry.member.has_client() && entry.member.why_keep_server().is_none();
        self.phase == Phase::Closed || self.peers.values().all(is_done)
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
