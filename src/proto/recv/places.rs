//! The server's limit on channels: who may open one, and who waits.
//!
//! A channel has a *place* from when that is granted until its consumer has taken its end. Unfinished channels may fill
//! the limit, since a job needs them all. A task's *backlog*, the places that only its consumer or their `Open` can
//! settle, is kept to a share, so that stalled tasks leave room for the others.

use super::notices::SessionId;
use super::remotes::{Remotes, Request};
use crate::config::ServerConfig;
use crate::id::TaskId;
use crate::wake::Wakes;
use crate::wire::{self, Ask, LinkMessage, WireError, require};
use std::collections::{BTreeMap, BTreeSet};

/// One record or receive looks at no more of the line than this, however long that is. The sweep sees to the rest.
const TURNS_AT_ONCE: usize = 16;

/// How a place is counted, besides being taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Use {
    /// Only its channel's user can free it.
    Leased,
    Backlog,
    Other,
}

/// How many places a request may get.
#[derive(Clone, Copy)]
enum Allowed {
    Share,
    One,
}

#[derive(Default, PartialEq)]
struct Account {
    backlog: u64,
    /// What a new channel may send before it has a grant.
    credit: u64,
}

pub(crate) struct Places {
    total: u64,
    per_peer: Option<u64>,
    used: u64,
    leased: u64,
    accounts: BTreeMap<TaskId, Account>,
    /// The requests that wait, oldest first, and the same by task.
    line: BTreeMap<u64, (TaskId, SessionId)>,
    line_by_task: BTreeSet<(TaskId, u64)>,
    last_turn: u64,
}

/// What has to give way, since sessions wait at a limit.
#[derive(Default)]
pub(crate) struct Shortage {
    /// Dead sessions whose successors wait.
    pub predecessors: BTreeSet<SessionId>,
    /// The sessions whose shared channels have to finish.
    pub holders: BTreeSet<SessionId>,
}

impl Places {
    pub(super) fn new(config: &ServerConfig) -> Self {
        let (total, per_peer) = (config.max_channels as u64, config.max_channels_per_peer.map(|it| it as u64));
        let (accounts, line, line_by_task) = Default::default();
        Self { total, per_peer, used: 0, leased: 0, accounts, line, line_by_task, last_turn: 0 }
    }

    pub fn has_waiting(&self) -> bool {
        !self.line.is_empty()
    }

    pub(super) fn set_credit(&mut self, task: TaskId, credit: u64) {
        self.change_account(task, |account| account.credit = credit);
    }

    fn change_account(&mut self, task: TaskId, change: impl FnOnce(&mut Account)) {
        let account = self.accounts.entry(task).or_default();
        change(account);
        if *account == Account::default() {
            self.accounts.remove(&task);
        }
    }

    /// Takes a session's new request in place of its old one.
    pub(super) fn ask(
        &mut self,
        (task, session): (TaskId, SessionId),
        ask: Ask,
        remotes: &mut Remotes,
        wakes: &mut Wakes,
    ) -> Result<(), WireError> {
        let Some(remote) = remotes.get(session) else { return Ok(()) };
        let has_room = ask.spent == ask.wanted || (remote.requests.len() as u64) < self.total;
        require(has_room || remote.requests.contains_key(&task), "a session asked for too many tasks at once")?;
        let request = remote.requests.entry(task).or_default();
        let is_in_order = (request.ask.spent..=ask.wanted).contains(&ask.spent) && request.ask.wanted <= ask.wanted;
        require(is_in_order, "a request for places went back")?;
        let given_up = request.answer.limit.min(ask.spent) - request.ask.spent;
        request.ask = ask;
        if request.answer.limit < ask.spent {
            request.answer = wire::Places { limit: ask.spent, ..wire::Places::default() };
        }
        self.review((task, session), remotes);
        self.free((task, session), Use::Backlog, given_up, remotes, wakes);
        Ok(())
    }

    /// An `Open` uses a place that was granted. It counts as backlog until it is [recounted](Self::recount).
    pub(super) fn spend(&mut self, key: (TaskId, SessionId), remotes: &mut Remotes) -> Result<(), WireError> {
        let request = remotes.get(key.1).and_then(|remote| remote.requests.get_mut(&key.0));
        let request = request.filter(|request| request.ask.spent < request.answer.limit);
        request.ok_or(WireError::Violation("a channel was opened without a place"))?.ask.spent += 1;
        self.review(key, remotes);
        Ok(())
    }

    /// Likewise for a sender that knows no credit, and so cannot wait. Says whether there was a place.
    pub fn take(&mut self, key: (TaskId, SessionId), remotes: &mut Remotes) -> bool {
        (self.used < self.total).then(|| self.count(key, 1, remotes)).is_some()
    }

    fn count(&mut self, (task, session): (TaskId, SessionId), count: u64, remotes: &mut Remotes) {
        self.used += count;
        self.change_account(task, |account| account.backlog += count);
        remotes.get(session).into_iter().for_each(|remote| remote.places += count);
    }

    pub(super) fn recount(
        &mut self,
        (task, session): (TaskId, SessionId),
        (old, new): (Use, Use),
        remotes: &mut Remotes,
        wakes: &mut Wakes,
    ) {
        let moved = |count: &mut u64, kind| *count = *count + u64::from(new == kind) - u64::from(old == kind);
        moved(&mut self.leased, Use::Leased);
        remotes.get(session).into_iter().for_each(|remote| moved(&mut remote.leased, Use::Leased));
        self.change_account(task, |account| moved(&mut account.backlog, Use::Backlog));
        if old == Use::Backlog {
            self.serve(Some(task), TURNS_AT_ONCE, remotes, wakes);
        }
    }

    /// Gives `count` places back. Only backlog can be more than one.
    pub(super) fn free(
        &mut self,
        (task, session): (TaskId, SessionId),
        kind: Use,
        count: u64,
        remotes: &mut Remotes,
        wakes: &mut Wakes,
    ) {
        if kind != Use::Backlog {
            self.recount((task, session), (kind, Use::Backlog), remotes, wakes);
        }
        // Below the limits, only a share can keep another task waiting. The sweep sees to those.
        let concerns_all = count > 0 && (self.used == self.total || self.per_peer.is_some());
        self.used -= count;
        self.change_account(task, |account| account.backlog -= count);
        remotes.get(session).into_iter().for_each(|remote| remote.places -= count);
        self.serve((!concerns_all).then_some(task), TURNS_AT_ONCE, remotes, wakes);
        self.grant((task, session), Allowed::Share, remotes, wakes);
    }

    /// Drops the requests of a session that is over.
    pub(super) fn forget(&mut self, session: SessionId, remotes: &mut Remotes, wakes: &mut Wakes) {
        let requests = remotes.get(session).map(|remote| std::mem::take(&mut remote.requests)).unwrap_or_default();
        requests.iter().for_each(|(task, request)| self.leave_line(*task, request.turn));
        for (task, request) in requests {
            self.free((task, session), Use::Backlog, request.answer.limit - request.ask.spent, remotes, wakes);
        }
    }

    fn leave_line(&mut self, task: TaskId, turn: Option<u64>) {
        if let Some(turn) = turn {
            self.line.remove(&turn);
            self.line_by_task.remove(&(task, turn));
        }
    }

    /// Has the request in line if it wants more, and drops it once it is spent.
    fn review(&mut self, (task, session): (TaskId, SessionId), remotes: &mut Remotes) {
        let Some(remote) = remotes.get(session) else { return };
        let Some(request) = remote.requests.get_mut(&task) else { return };
        if request.answer.limit == request.ask.wanted {
            self.leave_line(task, request.turn.take());
        } else if request.turn.is_none() {
            self.last_turn += 1;
            request.turn = Some(self.last_turn);
            self.line.insert(self.last_turn, (task, session));
            self.line_by_task.insert((task, self.last_turn));
        }
        if request.ask.spent == request.ask.wanted {
            remote.requests.remove(&task);
            remote.notices.forget_places(task);
        }
    }

    /// How much the task's backlog may grow. One task can have 3/8 of the limit, and all together little over 3/4.
    fn room_for_backlog(&self, task: TaskId) -> u64 {
        let free = self.total - self.used;
        let share = free.saturating_sub(self.total / 4).max(free / 256).max(1);
        share.saturating_sub(self.accounts.get(&task).map_or(0, |account| account.backlog)).div_ceil(2)
    }

    fn room_for_peer(&self, session: SessionId, remotes: &Remotes) -> u64 {
        let used = || remotes.of_worker(session).map(|(_, remote)| remote.places).sum();
        self.per_peer.map_or(u64::MAX, |limit| limit.saturating_sub(used()))
    }

    /// Gives the first `most` requests for `only`, or for any task, one turn each, and sends them to the back.
    fn serve(&mut self, only: Option<TaskId>, most: usize, remotes: &mut Remotes, wakes: &mut Wakes) {
        let last = self.last_turn;
        for _ in 0..most {
            let next = match only {
                _ if self.used == self.total => None,
                Some(task) if self.room_for_backlog(task) == 0 => None,
                Some(task) => self.line_by_task.range((task, 0)..=(task, last)).next().map(|it| &it.1),
                None => self.line.range(..=last).next().map(|it| it.0),
            };
            let Some(&key) = next.and_then(|turn| self.line.get(turn)) else { break };
            let request = remotes.get(key.1).and_then(|remote| remote.requests.get_mut(&key.0));
            self.leave_line(key.0, request.and_then(|request| request.turn.take()));
            self.grant(key, Allowed::Share, remotes, wakes);
            self.review(key, remotes);
        }
    }

    /// The task's consumer has nothing to take, so its backlog lies behind markers, and it may be waiting for a channel
    /// that has no place. A source with no channel gets one whatever the share, and any other is passed over.
    ///
    /// Only one source does, since the consumer may have stalled since it looked.
    pub(super) fn serve_idle_consumer(
        &mut self,
        task: TaskId,
        has_channel: impl Fn(SessionId, TaskId) -> bool,
        remotes: &mut Remotes,
        wakes: &mut Wakes,
    ) {
        let turns = self.line_by_task.range((task, 0)..=(task, u64::MAX));
        for (_, session) in Vec::from_iter(turns.filter_map(|(_, turn)| self.line.get(turn).copied())) {
            let Some(Request { ask, answer, .. }) = remotes.get(session).and_then(|it| it.requests.get(&task)) else {
                continue;
            };
            if has_channel(session, ask.next) {
                let answer = wire::Places { passed_over: Some(ask.next), ..*answer };
                remotes.post(session, LinkMessage::Places(task, answer), wakes);
            } else if self.grant((task, session), Allowed::One, remotes, wakes) {
                break;
            }
        }
    }

    /// A client that has stopped must not gather places, so it gets none while it is away or has half the room unused.
    /// Says whether it got any.
    fn grant(
        &mut self,
        (task, session): (TaskId, SessionId),
        allowed: Allowed,
        remotes: &mut Remotes,
        wakes: &mut Wakes,
    ) -> bool {
        let room = (self.total - self.used).min(self.room_for_peer(session, remotes));
        let request = remotes.get(session).filter(|it| !it.is_awaited()).and_then(|it| it.requests.get_mut(&task));
        let Some(Request { ask, answer, turn }) = request else { return false };
        let (share, unfinished) = match allowed {
            // Unfinished channels are backlog only until they open, so they need not come a share at a time.
            Allowed::Share => (self.room_for_backlog(task).div_ceil(2), ask.unfinished),
            Allowed::One => (1, 0),
        };
        let share = share.saturating_sub(answer.limit - ask.spent);
        if room == 0 || share == 0 || answer.limit == ask.wanted {
            return false;
        }
        let count = share.max(unfinished).min(room).min(ask.wanted - answer.limit);
        ask.unfinished = ask.unfinished.saturating_sub(count);
        let credit = self.accounts.get(&task).map_or(0, |account| account.credit);
        *answer = wire::Places { limit: answer.limit + count, credit, ..wire::Places::default() };
        let answer = LinkMessage::Places(task, *answer);
        self.leave_line(task, turn.take());
        remotes.post(session, answer, wakes);
        self.count((task, session), count, remotes);
        self.review((task, session), remotes);
        true
    }

    /// Looks after those who wait at a limit, and tells them if only a user could free a place.
    pub fn sweep(&mut self, remotes: &mut Remotes, wakes: &mut Wakes) -> Shortage {
        self.serve(None, usize::MAX, remotes, wakes);
        let (mut shortage, is_full) = (Shortage::default(), self.used == self.total);
        if is_full && self.has_waiting() {
            shortage.holders.extend(remotes.ids());
        }
        for &(task, session) in self.line.values() {
            let mut is_refused = false;
            if is_full || self.room_for_peer(session, remotes) == 0 {
                let leased: u64 = remotes.of_worker(session).map(|(_, remote)| remote.leased).sum();
                is_refused = self.leased == self.total || self.per_peer.is_some_and(|limit| leased >= limit);
                for (id, remote) in remotes.of_worker(session) {
                    shortage.holders.insert(id);
                    if id < session && remote.is_awaited() && remote.places > 0 {
                        shortage.predecessors.insert(id);
                        is_refused = false;
                    }
                }
            }
            if let Some(Request { answer, .. }) = remotes.get(session).and_then(|it| it.requests.get_mut(&task))
                && std::mem::replace(&mut answer.is_refused, is_refused) != is_refused
            {
                let answer = LinkMessage::Places(task, *answer);
                remotes.post(session, answer, wakes);
            }
        }
        shortage
    }
}
