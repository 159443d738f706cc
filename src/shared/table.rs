//! A server's table of sessions and connections, and its counters. It lies under the server's lock.

use crate::config::{Admit, EventHook};
use crate::id::IdMap;
use crate::log_limit::LogLimit;
use crate::peer::Peer;
use crate::proto::recv::{Routes, SessionId, Task};
use crate::proto::session::ServerSession;
use crate::reason::LostReason;
use crate::stats::Stats;
use crate::sync::Mutex;
use crate::wake::WaitList;
use std::collections::HashMap;
use std::sync::Arc;
use std::task::Waker;

/// A resumed connection may run on another thread than the one before it, so a session has a lock. Only the
/// connection that it belongs to takes it regularly.
pub(crate) struct Session {
    pub id: SessionId,
    /// What a client needs to resume it.
    pub secret: u128,
    pub protocol: ServerSession,
    pub routes: Routes<Arc<Mutex<Task>>>,
    pub ended: Option<LostReason>,
}

/// A session, and who opened it. That is kept outside its lock, so that nobody else gets as far as taking the lock.
#[derive(Clone)]
pub(super) struct Entry {
    pub id: SessionId,
    pub session: Arc<Mutex<Session>>,
    pub owner: Peer,
}

/// Shared with every connection, so that a hook which is added later reaches them too. No lock is taken under it.
pub(super) type ServerHook = Arc<parking_lot::Mutex<Option<EventHook>>>;

#[derive(Default)]
pub(super) struct Sessions {
    pub incarnation: u64,
    pub epoch: u64,
    pub worker: Arc<str>,
    pub by_secret: HashMap<u128, Entry>,
    /// The listener and every connection. The server has closed when all are gone.
    pub members: IdMap<u64, Waker>,
    pub last_serial: u64,
    /// These two are let go of when closing begins, since they may hold the server's own handle.
    pub on_event: Option<ServerHook>,
    pub admit: Option<Admit>,
    pub is_closing: bool,
    /// Set once its mesh has delivered what it could. Its goodbyes are then clean ones, but to the workers named here.
    pub undelivered: Option<Vec<String>>,
    pub closers: WaitList,
    /// The connections that are in shared memory, or are moving there.
    pub rings: usize,
    /// Those of the statistics that count connections and what went wrong with them.
    pub counters: Stats,
    pub warnings: LogLimit<1>,
}

impl Sessions {
    pub fn next_serial(&mut self) -> u64 {
        self.last_serial += 1;
        self.last_serial
    }

    pub fn stats(&self) -> Stats {
        Stats { sessions: self.by_secret.len() as u64, ..self.counters.clone() }
    }
}
