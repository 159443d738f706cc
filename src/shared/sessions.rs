//! How a server, its sessions and its connections begin and end.

use super::inbox::{Inbox, State};
use super::table::{Entry, ServerHook, Session, Sessions};
use crate::clock::Clock;
use crate::config::{EventHook, ServerConfig};
use crate::event::LinkEvent;
use crate::peer::Peer;
use crate::pool::BufferPool;
use crate::proto::recv::{Presence, Remote, Routes, SessionId};
use crate::proto::session::{Refusal, ServerSession, wrong_epoch};
use crate::reason::LostReason;
use crate::stats::{SessionLabel, Stats};
use crate::sync::Mutex;
use crate::wake::{Wait, Wakes};
use crate::wire::{LinkMessage, Mismatch};
use std::fmt::Display;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

/// A loan or a consumer counts as idle after one to two of these.
const SWEEP_INTERVAL: Duration = Duration::from_millis(100);
/// So many of a server's connections can be in shared memory, which is a worker on each core of a large host.
const MOST_RINGS: usize = 64;

/// Something that is counted and logged, and costs at most one connection.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Incident {
    Checksum,
    Rejection,
    AcceptFailure,
}

/// Keeps `close` waiting while it lives, and has its owner woken when closing begins.
pub(crate) struct Membership {
    pub inbox: Arc<Inbox>,
    pub serial: u64,
    on_event: Option<ServerHook>,
}

impl Membership {
    pub fn hook(&self) -> Option<EventHook> {
        self.on_event.as_ref()?.lock().clone()
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        // Before `close` can return, so that its caller finds the hook gone.
        self.on_event = None;
        let mut wakes = Wakes::default();
        let sessions = &mut self.inbox.state.lock().sessions;
        sessions.members.remove(&self.serial);
        if sessions.members.is_empty() {
            sessions.closers.wake_all(&mut wakes);
        }
    }
}

/// Counts as an open connection while it lives.
pub(crate) struct ConnectionPermit {
    inbox: Arc<Inbox>,
    has_rings: bool,
}

impl ConnectionPermit {
    /// Takes or gives back a part of the server's total of shared memory. Says whether it has one now.
    pub fn want_rings(&mut self, is_wanted: bool) -> bool {
        if self.has_rings != is_wanted {
            let rings = &mut self.inbox.state.lock().sessions.rings;
            *rings -= usize::from(self.has_rings);
            self.has_rings = is_wanted && *rings < MOST_RINGS;
            *rings += usize::from(self.has_rings);
        }
        self.has_rings
    }
}

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        self.want_rings(false);
        self.inbox.count(|counters| counters.connections -= 1);
    }
}

impl Inbox {
    pub fn is_closing(&self) -> bool {
        self.state.lock().sessions.is_closing
    }

    pub fn count<T>(&self, change: impl FnOnce(&mut Stats) -> T) -> T {
        change(&mut self.state.lock().sessions.counters)
    }

    pub fn join(self: &Arc<Self>, waker: Waker) -> Membership {
        let sessions = &mut self.state.lock().sessions;
        let serial = sessions.next_serial();
        sessions.members.insert(serial, waker);
        Membership { inbox: self.clone(), serial, on_event: sessions.on_event.clone() }
    }

    pub fn add_hook(&self, hook: impl Fn(&LinkEvent) + Send + Sync + 'static) {
        let Some(shared) = self.state.lock().sessions.on_event.clone() else { return };
        let mut current = shared.lock();
        *current = Some(EventHook::after(current.take(), hook));
    }

    pub fn admit_connection(self: &Arc<Self>, peer: Option<SocketAddr>, wakes: &mut Wakes) -> Option<ConnectionPermit> {
        let has_room = self.count(|Stats { connections, .. }| {
            let has_room = *connections < self.config.max_connections as u64;
            *connections += u64::from(has_room);
            has_room
        });
        if !has_room {
            self.note(Incident::Rejection, peer, &"the server is at its connection limit", wakes);
        }
        has_room.then(|| ConnectionPermit { inbox: self.clone(), has_rings: false })
    }

    /// The session with this secret. It is started unless the client wants to `resume` it on that incarnation.
    /// `Ok(None)` means that the client should try again.
    pub fn session(
        &self,
        peer: &Peer,
        secret: u128,
        resume: Option<u64>,
        wakes: &mut Wakes,
    ) -> Result<Option<Arc<Mutex<Session>>>, Refusal> {
        let mut guard = self.state.lock();
        let State { sessions, common, .. } = &mut *guard;
        let reason = match sessions.by_secret.get(&secret) {
            // The epoch may have changed since the hello was judged.
            _ if peer.epoch() != sessions.epoch => return Err(Refusal::Mismatch(Mismatch::Epoch(sessions.epoch))),
            _ if resume.is_some_and(|incarnation| incarnation != sessions.incarnation) => LostReason::ServerRestarted,
            // A new client of a closing server is really an early client of the next one.
            _ if sessions.is_closing && resume.is_none() => return Ok(None),
            _ if sessions.is_closing => LostReason::ServerClosed,
            Some(entry) if entry.owner.identity() == peer.identity() => return Ok(Some(entry.session.clone())),
            Some(_) => return Err(Refusal::Mismatch(Mismatch::Identity)),
            None if resume.is_some() => LostReason::SessionExpired,
            None if sessions.by_secret.len() >= self.config.max_sessions => {
                drop(guard);
                if self.evict_awaited(|_, other| other.is_namesake_of(peer), wakes) {
                    return self.session(peer, secret, resume, wakes);
                }
                LostReason::SessionLimit
            }
            None => {
                let id = SessionId(sessions.next_serial());
                let protocol = ServerSession::new(sessions.incarnation, self.clock.now());
                let mut routes = Routes::new((id, peer.clone()), &self.config, self.pool.clone(), common, wakes);
                routes.admit = sessions.admit.clone();
                let session = Arc::new(Mutex::new(Session { id, secret, protocol, routes, ended: None }));
                sessions.by_secret.insert(secret, Entry { id, session: session.clone(), owner: peer.clone() });
                return Ok(Some(session));
            }
        };
        Err(Refusal::Other(reason))
    }

    /// From now on `connection` is woken for the session's notices, and all that still stand are due again.
    pub fn attach(&self, session: SessionId, connection: Waker, label: SessionLabel, wakes: &mut Wakes) {
        let replaced = self.state.lock().common.remotes.get(session).and_then(|it| it.attach(connection, label));
        replaced.iter().for_each(|old| wakes.wake(old));
    }

    /// The session has lost its connection. The caller holds its lock.
    pub fn await_resume(&self, session: SessionId) {
        self.state.lock().common.remotes.get(session).into_iter().for_each(|it| it.set_presence(Presence::Awaited));
    }

    pub fn collect_notices(&self, session: SessionId) -> Vec<LinkMessage> {
        self.state.lock().common.remotes.collect(session)
    }

    /// Frees the notices of a session that has ended, once its connection has no more use for them.
    pub fn detach(&self, session: SessionId) {
        self.state.lock().common.remotes.remove(session);
    }

    pub fn end_session(&self, session: &mut Session, reason: LostReason, wakes: &mut Wakes) {
        if session.ended.is_none() {
            session.routes.close(&reason, &mut self.tasks(self.clock.now(), wakes));
            session.ended = Some(reason);
            self.state.lock().sessions.by_secret.remove(&session.secret);
        }
    }

    /// Counts `incident`, and logs it unless another was logged within the last second.
    pub fn note(&self, incident: Incident, peer: Option<SocketAddr>, cause: &dyn Display, wakes: &mut Wakes) {
        let now = self.clock.now();
        let sessions = &mut self.state.lock().sessions;
        match incident {
            Incident::Checksum => sessions.counters.checksum_failures += 1,
            Incident::Rejection => sessions.counters.rejected_connections += 1,
            Incident::AcceptFailure => sessions.counters.accept_failures += 1,
        }
        let Some(suppressed) = sessions.warnings.admit_at(now) else { return };
        let cause = cause.to_string();
        wakes.call(move || tracing::warn!(?incident, ?peer, suppressed, "connection dropped: {cause}"));
    }

    /// Ends every session now. The connections then say goodbye in the background.
    pub fn close(&self, reason: &LostReason) {
        let mut wakes = Wakes::default();
        let mut state = self.state.lock();
        state.sessions.is_closing = true;
        let _dropped_outside_the_lock = (state.sessions.on_event.take(), state.sessions.admit.take());
        let mut sessions: Vec<_> = state.sessions.by_secret.values().map(|it| (it.id, it.session.clone())).collect();
        drop(state);
        // Oldest first, so that the order of the consumers' `Lost` does not depend on random secrets.
        sessions.sort_unstable_by_key(|(id, _)| *id);
        for (_, session) in sessions {
            self.end_session(&mut session.lock(), reason.clone(), &mut wakes);
        }
        self.close_queues(&mut wakes);
        self.state.lock().sessions.members.values().for_each(|member| wakes.wake(member));
    }

    /// Ready once the port is free and every connection is gone.
    pub fn poll_closed(&self, wait: Wait<'_>) -> Poll<()> {
        let sessions = &mut self.state.lock().sessions;
        if sessions.members.is_empty() { Poll::Ready(()) } else { sessions.closers.add(wait) }
    }
}

/// Does a server's work that belongs to no connection. Its listener owns it, and the server closes when it is dropped.
pub(crate) struct Sweeper {
    membership: Membership,
    next_sweep: Option<Instant>,
}

impl Sweeper {
    /// Starts a server. `waker` makes the owner call [`run`](Self::run), and `incarnation` is random.
    pub fn start(config: &ServerConfig, pool: BufferPool, clock: Clock, waker: Waker, incarnation: u64) -> Self {
        let (on_event, admit) = (Some(Arc::new(config.link.on_event.clone().into())), config.admit.clone());
        let (epoch, worker) = (config.link.epoch, config.link.worker.clone());
        let sessions = Sessions { incarnation, epoch, worker, on_event, admit, ..Sessions::default() };
        let inbox = Arc::new(Inbox::new(config, sessions, pool, clock, waker.clone()));
        Self { membership: inbox.join(waker), next_sweep: None }
    }

    pub fn inbox(&self) -> &Arc<Inbox> {
        &self.membership.inbox
    }

    /// Returns when to run again. An idle server has no such time.
    pub fn run(&mut self, now: Instant, wakes: &mut Wakes) -> Option<Instant> {
        let inbox = &self.membership.inbox;
        if self.next_sweep.take_if(|due| *due <= now).is_some() {
            inbox.sweep(now, wakes);
        }
        if inbox.state.lock().common.is_sweep_wanted {
            self.next_sweep.get_or_insert(now + SWEEP_INTERVAL);
        }
        self.next_sweep
    }
}

impl Drop for Sweeper {
    fn drop(&mut self) {
        if !self.inbox().is_closing() {
            self.inbox().close(&LostReason::ReactorStopped);
        }
    }
}

impl Inbox {
    /// Ends each session for which `verdict` has a reason, and returns how many. The caller holds no session's lock.
    fn end_sessions(&self, verdict: impl Fn(SessionId, &Remote) -> Option<LostReason>, wakes: &mut Wakes) -> usize {
        let mut guard = self.state.lock();
        let state = &mut *guard;
        let is_chosen = |id| state.common.remotes.peek(id).is_some_and(|remote| verdict(id, remote).is_some());
        let mut chosen: Vec<_> = state.sessions.by_secret.values().filter(|it| is_chosen(it.id)).cloned().collect();
        drop(guard);
        chosen.sort_unstable_by_key(|entry| entry.id);
        let mut count = 0;
        for entry in chosen {
            // It may have resumed meanwhile, which it cannot while we have its lock.
            let session = &mut *entry.session.lock();
            let state = self.state.lock();
            let remote = state.common.remotes.peek(entry.id).filter(|_| session.ended.is_none());
            let Some((remote, reason)) = remote.and_then(|it| Some((it, verdict(entry.id, it)?))) else { continue };
            // Its connection says goodbye, and reports the end.
            remote.connection.iter().for_each(|connection| wakes.wake(connection));
            drop(state);
            self.end_session(session, reason, wakes);
            count += 1;
        }
        count
    }

    pub fn evict(&self, is_chosen: impl Fn(&Peer) -> bool, reason: &LostReason) -> usize {
        self.end_sessions(|_, remote| is_chosen(&remote.peer).then(|| reason.clone()), &mut Wakes::default())
    }

    pub fn incarnation(&self) -> u64 {
        self.state.lock().sessions.incarnation
    }

    /// The epoch and the worker's name that a hello has to match.
    pub fn place(&self) -> (u64, Arc<str>) {
        let sessions = &self.state.lock().sessions;
        (sessions.epoch, sessions.worker.clone())
    }

    pub fn announce_leaving(&self, undelivered: Vec<String>) {
        self.state.lock().sessions.undelivered = Some(undelivered);
    }

    /// What the client of a session that has ended for `reason` is told.
    pub fn goodbye(&self, peer: &Peer, reason: &LostReason) -> Option<LostReason> {
        let has_all = |undelivered: &Vec<String>| !undelivered.iter().any(|name| name == peer.name());
        let is_farewell = self.state.lock().sessions.undelivered.as_ref().is_some_and(has_all);
        (*reason != LostReason::ServerClosed || !is_farewell).then(|| reason.clone())
    }

    pub fn set_worker(&self, name: &str) {
        self.state.lock().sessions.worker = name.into();
    }

    pub fn epoch(&self) -> u64 {
        self.state.lock().sessions.epoch
    }

    /// Fails with the current epoch, if that is later.
    pub fn set_epoch(&self, epoch: u64) -> Result<(), u64> {
        let mut state = self.state.lock();
        if epoch < state.sessions.epoch {
            return Err(state.sessions.epoch);
        }
        state.sessions.epoch = epoch;
        // Those that start from here on are of this epoch, or of one that a later call has set.
        let last = SessionId(state.sessions.last_serial);
        drop(state);
        let verdict = |id, remote: &Remote| {
            (id <= last && remote.peer.epoch() < epoch).then(|| wrong_epoch(remote.peer.epoch(), epoch))
        };
        self.end_sessions(verdict, &mut Wakes::default());
        self.state.lock().common.missed.keep_epoch(epoch);
        Ok(())
    }

    /// Makes room at a limit: ends the chosen sessions, if they still have no connection. Says whether there were any.
    pub(super) fn evict_awaited(&self, is_chosen: impl Fn(SessionId, &Peer) -> bool, wakes: &mut Wakes) -> bool {
        let verdict = |id, it: &Remote| (it.is_awaited() && is_chosen(id, &it.peer)).then_some(LostReason::Evicted);
        self.end_sessions(verdict, wakes) > 0
    }
}
