//! A process's place in the mesh, from the first dial to the last goodbye.

use crate::blame::{Blame, Fault};
use crate::error::Error;
use crate::linger::{LINGER, completion, linger};
use crate::settings::Listener;
use crate::shape::Shape;
use std::collections::BTreeMap;
use std::sync::{Arc, Once, OnceLock, Weak};
use std::time::Duration;
use taskwire::mesh::{self, Mesh, MeshConfig};
use taskwire::{
    Address, AsyncClient, ClientConfig, Context, IConnection, LinkChange, LinkEvent, LostReason, Outbound, Peer, Server,
};

/// Frees a server's port when it is dropped, whoever else has a handle.
pub(crate) struct Listening(pub Server);

impl Drop for Listening {
    fn drop(&mut self) {
        _ = self.0.close(LINGER);
    }
}

/// Dropping it closes everything, and waits for that: the process is likely to exit next.
pub(crate) struct Port {
    links: Arc<Links>,
    closing: Once,
}

/// What the I/O thread gets to see of a port. It must never be the one to close it.
struct Links {
    mesh: Mesh,
    peers: Vec<usize>,
    blame: Blame,
    /// The clients that the job runs on, once the processes have met. The mesh may go on to dial a restarted one.
    settled: OnceLock<BTreeMap<usize, AsyncClient>>,
}

fn name_of(peer: usize) -> String {
    format!("process {peer}")
}

fn from_mesh(error: mesh::Error) -> Error {
    match error {
        mesh::Error::Transport(cause) | mesh::Error::BadEntry { cause, .. } => cause.into(),
        other => Error::Config(other.to_string()),
    }
}

impl Port {
    pub fn open(listener: Listener, shape: &Shape, client: ClientConfig) -> Result<Self, Error> {
        let own = shape.process();
        shape.peers().try_for_each(|peer| shape.check_address(peer))?;
        let (context, server) = match listener {
            Listener::Bound(context, server) => (context, server),
            Listener::Unbound(config) => {
                shape.check_address(own)?;
                let context = Context::new()?;
                let server = context.bind_with(shape.address(own), *config)?;
                (context, server)
            }
        };
        let watched = Arc::<OnceLock<Weak<Links>>>::default();
        let slot = watched.clone();
        let watch = move |event: &LinkEvent| {
            if let (LinkChange::Lost(_), Some(links)) = (event.change(), slot.get().and_then(Weak::upgrade)) {
                links.fence();
            }
        };
        let config = MeshConfig::new().close_together(true);
        // These two are left to the client's own settings.
        let config = config.trust_refusals(false).wait_for_epoch(false);
        let config = config.client(client.map_link(|link| link.also_on_event(watch)));
        let own_name = format!("process {own}");
        let table = shape.peers().map(|peer| (name_of(peer), Address::from(shape.address(peer))));
        let table = table.chain([(own_name.clone(), server.local_addr().into())]);
        let blame = Blame::new(own, shape.processes(), server.control_queue());
        let mesh = Mesh::with_server(&context, server.clone(), &own_name, table, config).map_err(|error| {
            drop(Listening(server));
            from_mesh(error)
        })?;
        let links = Arc::new(Links { mesh, peers: shape.peers().collect(), blame, settled: OnceLock::new() });
        watched.get_or_init(|| Arc::downgrade(&links));
        Ok(Self { links, closing: Once::new() })
    }

    pub fn process(&self) -> usize {
        self.links.blame.own
    }

    pub fn server(&self) -> &Server {
        self.links.mesh.server()
    }

    pub fn client(&self, process: usize) -> AsyncClient {
        self.links.client(process)
    }

    pub fn redial(&self, process: usize) -> Result<(), Error> {
        self.links.mesh.redial(&name_of(process)).map_err(from_mesh)
    }

    /// Takes `session` for that of `process`.
    pub fn recognise(&self, process: usize, session: &Peer) {
        self.links.blame.session(process).get_or_init(|| session.clone());
    }

    /// From now on these are the clients, and the loss of one is the loss of its process.
    pub fn settle(&self, clients: BTreeMap<usize, AsyncClient>) {
        self.links.settled.get_or_init(|| clients);
        self.links.fence();
    }

    /// Says what is behind a failure of the link with `process`.
    pub fn trace(&self, process: usize, cause: taskwire::Error) -> Fault {
        let is_fenced = matches!(cause, taskwire::Error::Lost(LostReason::Evicted));
        let reason = self.client(process).lost_reason().filter(|_| is_fenced);
        self.links.blame.trace(process, reason.map_or(cause, taskwire::Error::Lost))
    }

    /// Tells the peers that the job has failed, and closes. They would otherwise take this process's exit for the
    /// cause, or for a broken connection. It returns when that is done, also to a second caller.
    pub fn abandon(&self) {
        self.abandon_within(LINGER);
    }

    pub fn abandon_within(&self, patience: Duration) {
        self.closing.call_once(|| {
            let Links { peers, blame, .. } = &*self.links;
            // Before anything closes, which would look like a peer's fault.
            let words = blame.last_words();
            let tell = |&peer: &usize| {
                let client = self.client(peer);
                _ = client.try_send(words.clone());
                (peer, completion(async move { client.close_async().await }))
            };
            let mut untold: Vec<_> = peers.iter().map(tell).collect();
            // A peer that has failed too needs no telling, and may never read what is still queued for it.
            linger(patience, || {
                untold.retain_mut(|(peer, is_closed)| !is_closed() && blame.last_words_of(*peer).is_none());
                untold.is_empty()
            });
            self.hang_up();
        });
    }

    fn hang_up(&self) {
        _ = self.links.mesh.close(Duration::ZERO);
        // That does not wait for the port to be free.
        _ = self.server().close(LINGER);
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        self.closing.call_once(|| {
            // A peer whose last acknowledgement was lost with a connection has to come back for it.
            linger(LINGER, completion(self.links.mesh.close_async()));
            self.hang_up();
        });
    }
}

impl Links {
    fn client(&self, process: usize) -> AsyncClient {
        let settled = self.settled.get().and_then(|clients| clients.get(&process).cloned());
        settled.or_else(|| self.mesh.client(&name_of(process))).expect("every peer is in the table")
    }

    /// Ends the session of each peer whose client is lost, since that is what wakes timely's receive thread.
    /// It goes by the session, as a process of the first release has no name.
    fn fence(&self) {
        for (&peer, client) in self.settled.get().into_iter().flatten() {
            if let Some(session) = self.blame.session(peer).get()
                && client.lost_reason().is_some_and(|reason| reason != LostReason::ClientClosed)
            {
                self.mesh.server().evict_session(session);
            }
        }
    }
}
