//! Makes a client's connections without blocking: resolves the name, then tries its addresses in turn.

use super::resolver::{Answer, Resolver};
use super::service::Readiness;
use super::socket::{Registrar, Socket};
use crate::address::{Address, Form};
use crate::config::LinkConfig;
use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::task::{Poll, Waker};
use std::time::Instant;

pub(crate) struct Dialler {
    address: Address,
    config: LinkConfig,
    resolver: Resolver,
    registrar: Registrar,
    waker: Waker,
    step: Step,
    untried: VecDeque<SocketAddr>,
    /// Addresses that took a connection and then gave no session. They go last, so that they hide no other.
    disappointed: Vec<SocketAddr>,
    /// The address of the latest connection.
    current: Option<SocketAddr>,
    /// The address that last gave a session, which goes first.
    proven: Option<SocketAddr>,
}

enum Step {
    Idle,
    Resolving(Answer),
    Connecting { socket: Socket, address: SocketAddr, until: Instant },
}

impl Dialler {
    /// `waker` has the owner poll again.
    pub fn new(address: Address, config: LinkConfig, resolver: Resolver, registrar: Registrar, waker: Waker) -> Self {
        let (untried, disappointed) = Default::default();
        Self {
            address,
            config,
            resolver,
            registrar,
            waker,
            step: Step::Idle,
            untried,
            disappointed,
            current: None,
            proven: None,
        }
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        if let Step::Connecting { until, .. } = self.step { Some(until) } else { None }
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
    }

    /// Starts or continues one dial. It fails once every address has.
    pub(super) fn poll(&mut self, now: Instant) -> Poll<io::Result<(Socket, SocketAddr)>> {
        let mut failure = io::Error::from(io::ErrorKind::AddrNotAvailable);
        loop {
            match (std::mem::replace(&mut self.step, Step::Idle), &self.address.0) {
                (Step::Idle, Form::Literal(address)) => self.untried = [*address].into(),
                (Step::Idle, Form::Name(name)) => {
                    self.step = Step::Resolving(self.resolver.ask(name, &self.waker));
                    continue;
                }
                (Step::Resolving(answer), _) => match answer.get() {
                    Some(Ok(addresses)) => self.line_up(addresses.clone()),
                    Some(Err(problem)) => return Poll::Ready(Err(io::Error::other(problem.clone()))),
                    None => {
                        self.step = Step::Resolving(answer);
                        return Poll::Pending;
                    }
                },
                (Step::Connecting { socket, address, until }, _) => {
                    let error = match socket.is_connected() {
                        Ok(true) => {
                            self.current = Some(address);
                            return Poll::Ready(Ok((socket, address)));
                        }
                        Ok(false) if now < until => {
                            self.step = Step::Connecting { socket, address, until };
                            return Poll::Pending;
                        }
                        Ok(false) => io::ErrorKind::TimedOut.into(),
                        Err(error) => error,
                    };
                    failure = at(address, &error);
                }
            }
            self.step = loop {
                let Some(address) = self.untried.pop_front() else { return Poll::Ready(Err(failure)) };
                match Socket::connect(address, &self.config, self.registrar.clone())
                    .and_then(|mut socket| socket.register().map(|()| socket))
                {
                    Ok(socket) => {
                        break Step::Connecting { socket, address, until: now + self.config.handshake_timeout };
                    }
                    Err(error) => failure = at(address, &error),
                }
            };
        }
    }

    fn line_up(&mut self, mut addresses: Vec<SocketAddr>) {
        let latest = self.current.take();
        self.disappointed.retain(|address| addresses.contains(address) && Some(*address) != latest);
        self.disappointed.extend(latest);
        let rank = |address: &SocketAddr| {
            (self.disappointed.iter().position(|other| other == address), Some(*address) != self.proven)
        };
        addresses.sort_by_key(rank);
        self.untried = addresses.into();
    }
}

fn at(address: SocketAddr, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{address}: {error}"))
}
