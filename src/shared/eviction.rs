//! Ending sessions that their clients have not ended.

use super::Inbox;
use crate::peer::Peer;
use crate::proto::recv::{Remote, SessionId};
use crate::proto::session::wrong_epoch;
use crate::reason::LostReason;
use crate::wake::Wakes;
use std::sync::Arc;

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

    pub fn set_epoch(&self, epoch: u64) {
        let mut state = self.state.lock();
        state.sessions.epoch = epoch;
        // Those that start from here on are of this epoch, or of one that a later call has set.
        let last = SessionId(state.sessions.last_serial);
        drop(state);
        let verdict = |id, remote: &Remote| {
            (id <= last && remote.peer.epoch() != epoch).then(|| wrong_epoch(remote.peer.epoch(), epoch))
        };
        self.end_sessions(verdict, &mut Wakes::default());
        self.state.lock().common.missed.keep_epoch(epoch);
    }

    /// Makes room at a limit: ends the chosen sessions, if they still have no connection. Says whether there were any.
    pub(super) fn evict_awaited(&self, is_chosen: impl Fn(SessionId, &Peer) -> bool, wakes: &mut Wakes) -> bool {
        let verdict = |id, it: &Remote| (it.is_awaited() && is_chosen(id, &it.peer)).then_some(LostReason::Evicted);
        self.end_sessions(verdict, wakes) > 0
    }
}
