//! What the scheduler runs: a listener, or an endpoint with its socket.

use super::{Path, Signal, Socket};
use crate::endpoint::{Endpoint, Janitor, Turn, pump};
use crate::proto::Want;
use std::time::Instant;

pub(super) struct Node {
    pub signal: Signal,
    pub deadline: Option<Instant>,
    pub role: Role,
}

pub(super) enum Role {
    Listener(Janitor),
    Carrier(Carrier),
}

pub(super) struct Carrier {
    pub socket: Option<Socket>,
    /// Only a client has one.
    pub path: Option<Path>,
    pub endpoint: Box<dyn Endpoint>,
}

/// What a node needs after its turn.
pub(super) enum Next {
    Again,
    Wait(Option<Instant>),
    Dial,
    Done,
}

impl Node {
    pub fn is_ready(&self, now: Instant) -> bool {
        self.signal.is_raised() || self.deadline.is_some_and(|deadline| deadline <= now)
    }

    pub fn carrier(&self) -> Option<&Carrier> {
        match &self.role {
            Role::Listener(_) => None,
            Role::Carrier(carrier) => Some(carrier),
        }
    }

    pub fn path(&self) -> Option<&Path> {
        self.carrier()?.path.as_ref()
    }

    pub fn socket(&self) -> Option<&Socket> {
        self.carrier()?.socket.as_ref()
    }

    pub fn run(&mut self, turn: &mut Turn<'_>) -> Next {
        self.signal.take();
        match &mut self.role {
            Role::Listener(janitor) if janitor.host().is_closing() => Next::Done,
            Role::Listener(janitor) => Next::Wait(janitor.run(turn)),
            Role::Carrier(carrier) => carrier.run(turn),
        }
    }
}

impl Carrier {
    fn run(&mut self, turn: &mut Turn<'_>) -> Next {
        let mut has_more = false;
        match self.socket.as_mut().map(|socket| pump(&mut *self.endpoint, socket, turn)) {
            None => self.endpoint.advance(turn),
            Some(Ok(more)) => has_more = more,
            Some(Err(cause)) => {
                self.socket = None;
                self.endpoint.disconnected(&cause, turn);
            }
        }
        let want = self.endpoint.want();
        match want {
            Want::Traffic => {}
            Want::HalfClose => self.socket.iter().for_each(Socket::half_close),
            Want::Dial | Want::NoConnection | Want::Exit => self.socket = None,
        }
        match want {
            Want::Dial => Next::Dial,
            Want::Exit => Next::Done,
            _ if has_more => Next::Again,
            _ => Next::Wait(self.endpoint.deadline()),
        }
    }
}
