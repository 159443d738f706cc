//! The network of this project's own tests: any number of clients, and one address for a server.

use super::node::{Acceptor, Answer, Listener, Node, Process};
use super::{Path, Scheduler, Signal, Socket};
use crate::api::{AsyncClient, Client, Server, protocols};
use crate::config::{ClientConfig, ServerConfig};
use crate::error::Error;
use parking_lot::Mutex;
use std::collections::VecDeque;
use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

/// Who answers a dial, if anyone does.
pub(super) type Address = Arc<Mutex<Option<Acceptor>>>;

impl Scheduler {
    /// Starts a server, which takes over the address.
    pub fn bind(&mut self, config: ServerConfig) -> Result<Server, Error> {
        config.check()?;
        let (node, inbox) = Listener::start(&self.runtime, Process::Servers, &config, self.random.u64(..));
        *self.address.lock() = Some(Acceptor::Server(inbox.clone(), Process::Servers));
        self.add(node);
        Ok(Server::new(&self.runtime, inbox, SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0))))
    }

    /// Starts a client, which dials over `path`.
    pub fn connect(&mut self, config: ClientConfig, path: &Path) -> Result<AsyncClient, Error> {
        config.check()?;
        let mut node = Node::new(&self.runtime.clock, Process::Client(path.clone()));
        let (outbox, endpoint) = protocols::client(
            &self.runtime,
            None,
            config,
            node.slot.wakers(),
            protocols::Randomness::from_seed(self.random.u64(..)),
        );
        node.connect(endpoint, None);
        node.route = Some(Arc::new(self.route(path)));
        self.add(node);
        Ok(AsyncClient::simulated(&self.runtime, outbox))
    }

    fn route(&self, path: &Path) -> impl Fn(u64) -> Answer + use<> {
        let (address, path, clock) = (self.address.clone(), path.clone(), self.runtime.clock.clone());
        move |seed| {
            let mut address = address.lock();
            address.take_if(|acceptor| matches!(acceptor, Acceptor::Server(inbox, _) if inbox.is_closing()));
            match path.dial(address.is_some(), &clock, seed).zip(address.clone()) {
                Some((pipes, by)) => Answer::Accepted { pipes, by, from: path.origin(), at: None },
                None => Answer::Failed { error: ErrorKind::ConnectionRefused.into(), after: Duration::ZERO },
            }
        }
    }

    /// Takes over the address, for a caller that plays the server through [`accept_bare`](Self::accept_bare).
    pub fn bind_bare(&mut self) {
        *self.address.lock() = Some(Acceptor::Bare(Arc::new(Mutex::new(VecDeque::new()))));
    }

    /// The oldest connection to [`bind_bare`](Self::bind_bare) that has not been accepted.
    pub fn accept_bare(&mut self) -> Option<Socket> {
        if let Some(Acceptor::Bare(waiting)) = &*self.address.lock() { waiting.lock().pop_front() } else { None }
    }

    /// Dials, for a caller that plays a client.
    pub fn connect_bare(&mut self, path: &Path) -> Option<Socket> {
        self.dial(&self.route(path), Signal::default()).1.ok().map(|(socket, _)| socket)
    }

    /// Stops every server without a goodbye. Their sockets are closed, unless their machine has `lost_power`.
    pub fn crash_servers(&mut self, lost_power: bool) {
        self.crash(&Process::Servers, lost_power);
    }

    /// Stops the client on `path` in the same way.
    pub fn crash_client(&mut self, path: &Path, lost_power: bool) {
        self.crash(&process_of(Some(path)), lost_power);
    }

    /// Gives no more turns to the client on `path`, or with `None` to the servers. Their sockets go on working.
    pub fn suspend(&mut self, path: Option<&Path>) {
        self.suspend_process(process_of(path));
    }

    /// Ends a [`suspend`](Self::suspend).
    pub fn wake(&mut self, path: Option<&Path>) {
        self.wake_process(&process_of(path));
    }
}

fn process_of(path: Option<&Path>) -> Process {
    path.cloned().map_or(Process::Servers, Process::Client)
}

/// The same session, through the handle whose sends wait for the server.
pub fn confirming(client: &AsyncClient) -> Client {
    client.confirming()
}

/// Rises whenever the client accepts something, which tells the two waits of a confirmed send apart.
pub fn accepted(client: &AsyncClient) -> u64 {
    client.outbox().look(|sender| sender.accepted(client.outbox().clock.now()))
}
