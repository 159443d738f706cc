//! Accepts a server's connections and deals them to the loops.

use super::connection::Connection;
use super::service::{Readiness, Service};
use super::socket::{Registrar, Socket};
use super::spawner::Spawner;
use super::system::concerns_one_connection;
use super::tcp::Tcp;
use crate::config::ServerConfig;
use crate::endpoint::{Endpoint, Next, Turn, Wakers};
use crate::shared::{Inbox, Incident, Sweeper};
use mio::Interest;
use mio::net::{TcpListener, TcpStream};
use std::io;
use std::net::{Shutdown, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

const ACCEPTS_PER_TURN: usize = 64;
/// Out of descriptors, the waiting connection brings no second event, and trying again at once would spin.
const ACCEPT_RETRY: Duration = Duration::from_millis(50);

/// Makes the endpoint for a new connection, unless the server has too many.
pub(crate) type Accept = fn(&Arc<Inbox>, Option<SocketAddr>, Wakers, &mut Turn<'_>) -> Option<Box<dyn Endpoint>>;

pub(crate) struct Listener {
    socket: TcpListener,
    registrar: Registrar,
    is_registered: bool,
    is_readable: bool,
    retry_at: Option<Instant>,
    config: ServerConfig,
    accept: Accept,
    spawner: Arc<Spawner>,
    /// Last, so that the port is free by the time `close` returns.
    sweeper: Sweeper,
}

impl Listener {
    pub fn new(
        (socket, registrar): (TcpListener, Registrar),
        config: ServerConfig,
        accept: Accept,
        spawner: Arc<Spawner>,
        sweeper: Sweeper,
    ) -> Self {
        Self {
            socket,
            registrar,
            is_registered: false,
            is_readable: true,
            retry_at: None,
            config,
            accept,
            spawner,
            sweeper,
        }
    }

    /// Says whether more connections may be waiting.
    fn accept_some(&mut self, turn: &mut Turn<'_>) -> io::Result<bool> {
        if !self.is_registered {
            self.registrar.register(&mut self.socket, Interest::READABLE)?;
            self.is_registered = true;
        }
        accept_each(|| self.socket.accept(), |(stream, peer)| self.hand_over(stream, peer, turn))
    }

    fn hand_over(&self, stream: TcpStream, peer: SocketAddr, turn: &mut Turn<'_>) {
        let place = self.spawner.reserve();
        // Setting options fails if the peer has already gone, and then there is nothing to serve.
        let Ok(socket) = Socket::accepted(stream, &self.config.link, place.registrar()) else { return };
        if let Some(endpoint) = (self.accept)(self.sweeper.inbox(), Some(peer), place.wakers(), turn) {
            let connection = Connection { transport: Tcp::accepted(socket, &self.config), endpoint };
            if turn.hooks.is_empty() {
                place.spawn(connection);
            } else {
                // The hook hears of the connection before anything that it brings.
                turn.hooks.push(Box::new(move || place.spawn(connection)));
            }
        }
    }
}

impl Service for Listener {
    fn run(&mut self, ready: Readiness, turn: &mut Turn<'_>) -> Next {
        if self.sweeper.inbox().is_closing() {
            return Next::Done;
        }
        self.is_readable |= ready.readable || ready.hung_up;
        self.retry_at.take_if(|due| *due <= turn.now);
        if self.is_readable && self.retry_at.is_none() {
            match self.accept_some(turn) {
                Ok(more) => self.is_readable = more,
                Err(error) => {
                    self.sweeper.inbox().note(Incident::AcceptFailure, None, &error, turn.wakes);
                    self.retry_at = Some(turn.now + ACCEPT_RETRY);
                }
            }
        }
        let next_sweep = self.sweeper.run(turn.now, turn.wakes);
        if self.is_readable && self.retry_at.is_none() {
            return Next::Again;
        }
        Next::Wait(next_sweep.into_iter().chain(self.retry_at).min())
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // A forked child may hold a copy of the descriptor. On Linux this stops the listening all the same.
        self.registrar.close(&mut self.socket, |socket| _ = socket2::SockRef::from(socket).shutdown(Shutdown::Both));
    }
}

/// Takes a turn's worth of connections, and says whether more may be waiting.
fn accept_each<T>(mut accept: impl FnMut() -> io::Result<T>, mut take: impl FnMut(T)) -> io::Result<bool> {
    let mut failures = 0;
    for _ in 0..ACCEPTS_PER_TURN {
        match accept() {
            Ok(connection) => take(connection),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(false),
            // An error that fills a whole turn is the listener's after all, as under a sandbox, and must not spin.
            Err(error) if concerns_one_connection(&error) && failures + 1 < ACCEPTS_PER_TURN => failures += 1,
            Err(error) => return Err(error),
        }
    }
    Ok(true)
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;
    use libc::*;

    /// How many connections a turn takes, if `accept` fails with `code` so many times before it finds one.
    fn taken_after(code: i32, times: usize) -> io::Result<usize> {
        let mut codes = std::iter::repeat_n(Some(code), times).chain([None, Some(EAGAIN)]);
        let accept = || codes.next().flatten().map_or(Ok(()), |code| Err(io::Error::from_raw_os_error(code)));
        let mut taken = 0;
        accept_each(accept, |()| taken += 1).map(|_| taken)
    }

    #[test]
    fn only_an_error_of_the_listener_itself_pauses_it() {
        let of_the_network = [ENETDOWN, ENETUNREACH, EHOSTDOWN, EHOSTUNREACH, ENONET, ETIMEDOUT, ECONNABORTED];
        for code in [EPROTO, ENOPROTOOPT, EOPNOTSUPP, EPERM].into_iter().chain(of_the_network) {
            assert_eq!(taken_after(code, 3).ok(), Some(1), "{code}");
            assert!(taken_after(code, 1000).is_err(), "{code} would spin");
        }
        for code in [EMFILE, ENFILE, ENOBUFS, ENOMEM] {
            assert!(taken_after(code, 1).is_err(), "{code}");
        }
    }
}
