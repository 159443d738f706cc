//! Makes a client's connections without blocking: resolves the name, then tries its addresses in turn.

use super::resolver::{Answer, Resolver};
use super::service::Readiness;
use super::socket::{Registrar, Socket};
use crate::address::{Address, Form};
use crate::clock::Absence;
use crate::config::{ClientConfig, LinkConfig};
use crate::guide::Guide;
use crate::proto::session::Certainty;
use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

/// How long a resume waits for a look-up before it tries the session's address.
const RESUME_PATIENCE: Duration = Duration::from_millis(250);
const ADDRESSES_REMEMBERED: usize = 64;

pub(crate) struct Dialler {
    address: Address,
    config: LinkConfig,
    trusts_refusals: bool,
    trusts_successors: bool,
    guide: Option<Arc<Guide>>,
    resolver: Resolver,
    registrar: Registrar,
    waker: Waker,
    step: Step,
    /// A look-up that a dial has stopped waiting for. The next one takes its answer, so a slow resolver is still heard.
    overdue: Option<Answer>,
    untried: VecDeque<SocketAddr>,
    /// What has gone wrong in this dial.
    failure: Option<io::Error>,
    /// Addresses that took a connection and then gave no session. They go last, so that they hide no other.
    disappointed: Vec<SocketAddr>,
    /// The address of the latest connection.
    current: Option<SocketAddr>,
    /// The address that last gave a session. Every dial can fall back on it.
    proven: Option<SocketAddr>,
    /// Whether the last look-up has addresses, and that one is not among them.
    has_moved: bool,
}

enum Step {
    Idle,
    Resolving { answer: Answer, until: Instant },
    Connecting { socket: Socket, address: SocketAddr, until: Instant },
}

impl Dialler {
    /// `waker` has the owner poll again.
    pub fn new(
        address: Address,
        config: &ClientConfig,
        resolver: Resolver,
        registrar: Registrar,
        waker: Waker,
    ) -> Self {
        Self {
            address,
            config: config.link.clone(),
            trusts_refusals: config.trusts_refusals,
            trusts_successors: config.trusts_successors,
            guide: config.guide.clone(),
            resolver,
            registrar,
            waker,
            step: Step::Idle,
            overdue: None,
            untried: VecDeque::new(),
            failure: None,
            disappointed: Vec::new(),
            current: None,
            proven: None,
            has_moved: false,
        }
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        match self.step {
            Step::Idle => None,
            Step::Resolving { until, .. } | Step::Connecting { until, .. } => Some(until),
        }
    }

    pub(super) fn excuse(&mut self, absence: Absence) {
        let look_up_timeout = self.look_up_timeout();
        match &mut self.step {
            Step::Idle => {}
            Step::Resolving { until, .. } => absence.extend(until, look_up_timeout),
            Step::Connecting { until, .. } => absence.extend(until, self.config.handshake_timeout),
        }
    }

    pub(super) fn note(&mut self, ready: Readiness) {
        if let Step::Connecting { socket, .. } = &mut self.step {
            socket.note(ready);
        }
    }

    /// The latest connection has a session.
    pub(super) fn prove(&mut self) {
        self.proven = self.current.take().or(self.proven);
        self.disappointed.clear();
        self.overdue = None;
    }

    pub(super) fn config(&self) -> &LinkConfig {
        &self.config
    }

    /// How sure it is that no other address can do better than the one that has just been connected to.
    pub(super) fn certainty(&self) -> Certainty {
        let is_last = self.untried.iter().all(|other| self.disappointed.contains(other));
        match self.address.0 {
            Form::Name(_) if self.current == self.proven && is_last => Certainty::LastResort,
            Form::Name(_) if self.has_moved && self.trusts_successors => Certainty::LastResort,
            Form::Name(_) => Certainty::MayBeStale,
            _ => Certainty::Fixed,
        }
    }

    /// Starts or continues one dial. It fails once every address has, or at a refusal that it trusts.
    pub(super) fn poll(&mut self, now: Instant) -> Poll<io::Result<(Socket, SocketAddr)>> {
        loop {
            match (std::mem::replace(&mut self.step, Step::Idle), &self.address.0) {
                (Step::Idle, Form::Name(name)) => {
                    let answer = self.overdue.take().filter(|answer| answer.get().is_some());
                    let ask = || self.resolver.ask(name, &self.waker, self.config.handshake_timeout, now);
                    self.step =
                        Step::Resolving { answer: answer.unwrap_or_else(ask), until: now + self.look_up_timeout() };
                    continue;
                }
                (Step::Idle, _) => self.line_up(self.resolver.resolve_now(&self.address)),
                (Step::Resolving { answer, until }, _) => match answer.get() {
                    Some(outcome) => self.line_up(outcome.clone().map_err(io::Error::other)),
                    None if now < until => {
                        self.step = Step::Resolving { answer, until };
                        return Poll::Pending;
                    }
                    None => {
                        self.overdue = Some(answer);
                        let problem = format!("cannot resolve {}: the look-up timed out", self.address);
                        self.line_up(Err(io::Error::new(io::ErrorKind::TimedOut, problem)));
                    }
                },
                (Step::Connecting { mut socket, address, until }, _) => match socket.is_connected() {
                    Ok(true) => {
                        self.current = Some(address);
                        return Poll::Ready(Ok((socket, address)));
                    }
                    Ok(false) if now < until => {
                        self.step = Step::Connecting { socket, address, until };
                        return Poll::Pending;
                    }
                    Ok(false) => self.fail(address, &io::ErrorKind::TimedOut.into()),
                    Err(error) => self.fail(address, &error),
                },
            }
            self.step = loop {
                let Some(address) = self.untried.pop_front() else {
                    return Poll::Ready(Err(self.failure.take().unwrap_or(io::ErrorKind::AddrNotAvailable.into())));
                };
                match Socket::connect(address, &self.config, self.registrar.clone()) {
                    Ok(socket) => {
                        break Step::Connecting { socket, address, until: now + self.config.handshake_timeout };
                    }
                    Err(error) => self.fail(address, &error),
                }
            };
        }
    }

    fn look_up_timeout(&self) -> Duration {
        self.config.handshake_timeout.min(if self.proven.is_some() { RESUME_PATIENCE } else { Duration::MAX })
    }

    /// The session's address goes first if the look-up has it, and otherwise after those that the look-up has.
    fn line_up(&mut self, found: io::Result<Vec<SocketAddr>>) {
        self.failure = None;
        let mut addresses = found.unwrap_or_else(|error| {
            self.failure = Some(error);
            Vec::new()
        });
        self.has_moved = !addresses.is_empty() && self.proven.is_some_and(|proven| !addresses.contains(&proven));
        // The server dials back over the same version of IP.
        addresses.sort_by_key(|address| self.config.source.is_some_and(|own| own.is_ipv4() != address.is_ipv4()));
        addresses.sort_by_key(|address| Some(*address) != self.proven);
        addresses.extend(self.proven.filter(|proven| !addresses.contains(proven)));
        let latest = self.current.take();
        // Those that this look-up lacks are kept, since a name may give its addresses one at a time.
        self.disappointed.retain(|address| Some(*address) != latest);
        self.disappointed.extend(latest);
        self.disappointed.drain(..self.disappointed.len().saturating_sub(ADDRESSES_REMEMBERED));
        addresses.sort_by_key(|address| self.disappointed.iter().position(|other| other == address));
        self.untried = addresses.into();
    }

    fn trusts_refusals(&self) -> bool {
        self.trusts_refusals && !self.guide.as_deref().is_some_and(Guide::is_peer_alive)
    }

    fn fail(&mut self, address: SocketAddr, error: &io::Error) {
        let mut kind = error.kind();
        if kind == io::ErrorKind::ConnectionRefused && self.proven.is_some_and(|proven| proven != address) {
            // See `Transport::dial`.
            kind = io::ErrorKind::Other;
        } else if kind == io::ErrorKind::ConnectionRefused && self.proven.is_some() && self.trusts_refusals() {
            self.untried.clear();
        }
        self.failure = Some(io::Error::new(kind, format!("{address}: {error}")));
    }
}
