//! What a mesh and one of its clients tell each other.
//!
//! A client alone judges its server by its own dials. A mesh also has the session from that worker, and so knows more.

use crate::reason::LostReason;
use parking_lot::Mutex;

/// Which client of which process a session belongs to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Origin {
    /// That of the worker's own server, which ties the session to the one in the other direction.
    pub incarnation: u64,
    /// Counts the worker's clients. It has one for each peer, so a later client has replaced every earlier one.
    pub serial: u64,
}

/// What a mesh makes of the worker that a client dials.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Outlook {
    /// Nothing, so the client's settings decide.
    #[default]
    Unknown,
    /// Its own connection is up, so a refusal is a proxy's or a firewall's.
    Alive,
    /// It has been here, so a refusal does not mean that it has yet to start.
    Silent,
    /// It has left, and will not answer again.
    Left,
}

/// No other lock is taken under its own.
#[derive(Debug)]
pub(crate) struct Guide {
    pub origin: Origin,
    /// The client only finds out whether the port refuses. It hangs up on whoever answers, and so opens no session.
    pub is_probe: bool,
    advice: Mutex<Advice>,
}

#[derive(Debug, Default)]
struct Advice {
    outlook: Outlook,
    is_standby: bool,
    is_hurried: bool,
    server: Option<u64>,
    has_farewell: bool,
}

impl Guide {
    pub fn new(origin: Origin) -> Self {
        Self { origin, is_probe: false, advice: Mutex::default() }
    }

    pub fn probe(origin: Origin) -> Self {
        Self { is_probe: true, ..Self::new(origin) }
    }

    pub fn advise(&self, outlook: Outlook, is_standby: bool) {
        let mut advice = self.advice.lock();
        (advice.outlook, advice.is_standby) = (outlook, is_standby);
    }

    /// Whether nobody has been given the client yet. It then has nothing to lose, and dials for as long as it takes.
    pub fn is_standby(&self) -> bool {
        self.advice.lock().is_standby
    }

    pub fn is_peer_alive(&self) -> bool {
        self.advice.lock().outlook == Outlook::Alive
    }

    /// Cuts the pause before the next dial short.
    pub fn hurry(&self) {
        self.advice.lock().is_hurried = true;
    }

    pub fn take_hurry(&self) -> bool {
        std::mem::take(&mut self.advice.lock().is_hurried)
    }

    /// The incarnation of the server that has welcomed the client.
    pub fn server(&self) -> Option<u64> {
        self.advice.lock().server
    }

    pub fn on_welcome(&self, incarnation: u64) {
        let mut advice = self.advice.lock();
        (advice.server, advice.is_hurried) = (Some(incarnation), false);
    }

    /// Whether that server has closed with the word that its worker has delivered all that it had for this one.
    pub fn has_farewell(&self) -> bool {
        self.advice.lock().has_farewell
    }

    pub fn on_farewell(&self) {
        self.advice.lock().has_farewell = true;
    }

    /// Why the client should give up after a dial or a connection has failed, if it should.
    pub fn judge_failure(&self, is_refusal: bool, trusts_refusals: bool) -> Option<LostReason> {
        let Advice { outlook, server, .. } = *self.advice.lock();
        let has_been_there = match outlook {
            // A session may still have to say goodbye to a peer that waits for that.
            Outlook::Left => return (is_refusal || server.is_none()).then_some(LostReason::ServerClosed),
            Outlook::Alive => return None,
            Outlook::Silent => true,
            Outlook::Unknown => server.is_some(),
        };
        (is_refusal && trusts_refusals && has_been_there).then_some(LostReason::ServerGone)
    }
}
