//! A process's place in the mesh, from the first dial to the last goodbye.

use crate::blame::{Blame, Fault};
use crate::error::Error;
use crate::settings::Listener;
use crate::shape::Shape;
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Arc, Once, OnceLock, Weak};
use std::task::Poll;
use std::time::Duration;
use taskwire::mesh::{self, Mesh, MeshConfig};
use taskwire::{
    Address, AsyncClient, ClientConfig, Context, IConnection, LinkChange, LinkEvent, LostReason, Outbound, Server,
};

/// How long a process that is about to leave stays for its peers: twice the longest default pause between dials.
pub(crate) const LINGER: Duration = Duration::from_secs(2);
/// A process that is suspended uses up only one of these, since its peers may have been suspended too.
const LINGER_STEP: Duration = Duration::from_millis(100);

/// Frees a server's port when it is dropped, whoever else has a handle.
pub(crate) struct Listening(pub Server);

impl Drop for Listening {
    fn drop(&mut self) {
        _ = self.0.close(LINGER);
    }
}

/// Dropping it closes everything, and waits for that: the process is likely to exit next.
pub(crate) struct Port {
    context: Context,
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
        let hook = |react: fn(&Links, &LinkEvent)| {
            let watched = watched.clone();
            move |event: &LinkEvent| watched.get().and_then(Weak::upgrade).iter().for_each(|it| react(it, event))
        };
        server.also_on_event(hook(Links::turn_away));
        // These two are left to the client's own settings.
        let config = MeshConfig::new().trust_refusals(false).wait_for_epoch(false).close_together(true);
        let config = config.client(client.map_link(|link| link.also_on_event(hook(|links, _| links.fence()))));
        let names = Vec::from_iter((0..shape.processes()).map(|process| shape.name_of(process)));
        let table = shape.peers().map(|peer| (&names[peer], Address::from(shape.address(peer))));
        let table = table.chain([(&names[own], server.local_addr().into())]);
        let mesh = Mesh::with_server(&context, server.clone(), &names[own], table, config).map_err(|error| {
            drop(Listening(server.clone()));
            from_mesh(error)
        })?;
        let blame = Blame::new(own, names, server.control_queue());
        let links = Arc::new(Links { mesh, peers: shape.peers().collect(), blame, settled: OnceLock::new() });
        watched.get_or_init(|| Arc::downgrade(&links));
        Ok(Self { context, links, closing: Once::new() })
    }

    pub fn process(&self) -> usize {
        self.links.blame.own
    }

    pub fn mesh(&self) -> &Mesh {
        &self.links.mesh
    }

    pub fn blame(&self) -> &Blame {
        &self.links.blame
    }

    pub fn client(&self, process: usize) -> AsyncClient {
        self.links.client(process)
    }

    /// Returns the new client.
    pub fn redial(&self, process: usize) -> Result<AsyncClient, Error> {
        self.mesh().redial(&self.blame().names[process]).map_err(from_mesh)?;
        Ok(self.client(process))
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
                (peer, Box::pin(async move { client.close_async().await }))
            };
            let mut untold: Vec<_> = peers.iter().map(tell).collect();
            // A peer that has failed too needs no telling, and may never read what is still queued for it.
            let told = poll_fn(|context| {
                untold.retain_mut(|(peer, closing)| {
                    closing.as_mut().poll(context).is_pending() && blame.last_words_of(*peer).is_none()
                });
                if untold.is_empty() { Poll::Ready(()) } else { Poll::Pending }
            });
            self.linger(patience, told);
            self.hang_up();
        });
    }

    /// Waits for `future`, for a `patience` that passes only while this process runs.
    pub fn linger(&self, patience: Duration, future: impl Future) {
        let (mut future, steps) = (pin!(future), patience.as_millis().div_ceil(LINGER_STEP.as_millis()));
        _ = (0..steps).any(|_| self.context.block_on(LINGER_STEP, future.as_mut()).is_ok());
    }

    fn hang_up(&self) {
        _ = self.links.mesh.close(Duration::ZERO);
        // That does not wait for the port to be free.
        _ = self.mesh().server().close(LINGER);
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        self.closing.call_once(|| {
            // A peer whose last acknowledgement was lost with a connection has to come back for it.
            self.linger(LINGER, self.mesh().close_async());
            self.hang_up();
        });
    }
}

impl Links {
    fn client(&self, process: usize) -> AsyncClient {
        let settled = self.settled.get().and_then(|clients| clients.get(&process).cloned());
        settled.or_else(|| self.mesh.client(&self.blame.names[process])).expect("every peer is in the table")
    }

    /// A job that runs takes no new session. It would be a stray's, or that of the next job on these addresses.
    fn turn_away(&self, event: &LinkEvent) {
        if let (LinkChange::Up, Some(session), Some(_)) = (event.change(), event.remote(), self.settled.get()) {
            self.mesh.server().evict_session(session);
        }
    }

    /// Ends the session of each peer whose client is lost, since that is what wakes timely's receive thread.
    fn fence(&self) {
        for (&peer, client) in self.settled.get().into_iter().flatten() {
            if client.lost_reason().is_some_and(|reason| reason != LostReason::ClientClosed) {
                self.mesh.server().evict(&self.blame.names[peer]);
            }
        }
    }
}
