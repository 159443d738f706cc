//! An endpoint together with whatever carries its bytes.

use super::service::{Readiness, Service};
use crate::clock::Absence;
use crate::endpoint::{Dialled, Endpoint, Next, Turn};
use crate::proto::session::Want;
use std::io;
use std::net::SocketAddr;
use std::task::Poll;
use std::time::Instant;

/// One socket after another: TCP with its layer, or the simulation's.
pub(crate) trait Transport: Send {
    fn note(&mut self, _: Readiness) {}

    /// Starts or continues a dial. It leaves the transport connected if it succeeds.
    ///
    /// Once there has been a session, a failure is of the kind `ConnectionRefused` only if that session's address refused.
    fn dial(&mut self, now: Instant) -> Poll<io::Result<Option<SocketAddr>>>;

    /// Describes the connection that the last dial made.
    fn dialled(&mut self) -> Dialled {
        Dialled::default()
    }

    /// Puts off the deadline of a dial that is pending.
    fn excuse(&mut self, _: Absence) {}

    /// When a dial that is pending wants to be continued at the latest.
    fn dial_deadline(&self) -> Option<Instant> {
        None
    }

    /// Gives `endpoint` one turn on the socket, and shuts down writing if it asks. Says whether it could go on at once.
    /// `None` means that there is no socket.
    fn transfer(&mut self, endpoint: &mut dyn Endpoint, turn: &mut Turn<'_>) -> Option<io::Result<bool>>;

    /// Closes the socket, if there is one.
    fn close(&mut self);
}

pub(crate) struct Connection<T> {
    pub transport: T,
    /// Last, so that the socket is closed by the time the endpoint's end is announced.
    pub endpoint: Box<dyn Endpoint>,
}

impl<T: Transport> Connection<T> {
    fn write(&mut self, turn: &mut Turn<'_>) -> Next {
        if !self.endpoint.has_session() {
            // It will write by itself when it has one.
            return Next::Wait(self.endpoint.deadline());
        }
        match self.transport.transfer(&mut *self.endpoint, turn) {
            Some(Ok(false)) => Next::Wait(self.endpoint.deadline()),
            // A whole turn will meet the same error, and can act on it.
            _ => Next::Again,
        }
    }

    fn dial(&mut self, turn: &mut Turn<'_>) -> Next {
        match self.transport.dial(turn.now) {
            Poll::Pending => {
                return Next::Wait(self.endpoint.deadline().into_iter().chain(self.transport.dial_deadline()).min());
            }
            Poll::Ready(Ok(peer)) => self.endpoint.connected(peer, self.transport.dialled(), turn),
            Poll::Ready(Err(cause)) => self.endpoint.disconnected(&cause, turn),
        }
        Next::Again
    }
}

impl<T: Transport> Service for Connection<T> {
    fn run(&mut self, ready: Readiness, turn: &mut Turn<'_>) -> Next {
        if turn.is_write_only {
            return self.write(turn);
        }
        self.transport.note(ready);
        let mut has_more = false;
        match self.transport.transfer(&mut *self.endpoint, turn) {
            None => self.endpoint.advance(turn),
            Some(Ok(more)) => has_more = more,
            Some(Err(cause)) => {
                self.transport.close();
                self.endpoint.disconnected(&cause, turn);
            }
        }
        let want = self.endpoint.want();
        if !matches!(want, Want::Traffic | Want::HalfClose) {
            self.transport.close();
        }
        match want {
            Want::Dial => self.dial(turn),
            Want::Exit => Next::Done,
            _ if has_more => Next::Again,
            _ => Next::Wait(self.endpoint.deadline()),
        }
    }

    fn excuse(&mut self, absence: Absence) {
        self.transport.excuse(absence);
        self.endpoint.excuse(absence);
    }
}
