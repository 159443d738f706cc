//! What a context on a simulated host has in place of sockets and event loops.

use super::hosts::{Host, Hosts};
use crate::address::Address;
use crate::api::{LocalPlace, Runtime, Simulator, protocols};
use crate::clock::Clock;
use crate::config::{ClientConfig, ServerConfig};
use crate::error::Error;
use crate::shared::{Inbox, Outbox};
use crate::sim::{Listener, Node};
use parking_lot::{Mutex, MutexGuard};
use std::net::SocketAddr;
use std::sync::Arc;
use std::thread;
use std::thread::ThreadId;

#[derive(Clone)]
pub(super) struct HostProcess {
    pub hosts: Arc<Mutex<Hosts>>,
    pub host: Host,
    /// The host's count when the context was made.
    pub deaths: u64,
    pub clock: Clock,
    /// The thread that runs the network.
    pub driver: ThreadId,
}

impl HostProcess {
    fn lock_if_alive(&self) -> Result<MutexGuard<'_, Hosts>, Error> {
        let mut hosts = self.hosts.lock();
        if hosts.machine(self.host).deaths == self.deaths { Ok(hosts) } else { Err(Error::Closed) }
    }

    /// If the host has been killed, the node is dropped after the lock, since that can run the engine's code.
    fn start(&self, node: Node) -> Result<(), Error> {
        self.lock_if_alive()?.started.push(node);
        Ok(())
    }
}

impl Simulator for HostProcess {
    fn bind(
        &self,
        runtime: &Runtime,
        address: &Address,
        config: &ServerConfig,
    ) -> Result<(Arc<Inbox>, SocketAddr), Error> {
        refuse_tls(config.has_tls)?;
        let incarnation = self.lock_if_alive()?.random.u64(..);
        let (node, inbox) = Listener::start(runtime, self.host.process(), config, incarnation);
        runtime.register(|registry| registry.add_server(&inbox))?;
        let mut hosts = self.lock_if_alive()?;
        let vacancy = hosts.vacancy(self.host, address);
        let local_addr = vacancy.map_err(|cause| Error::Bind { address: address.to_string(), cause: cause.into() })?;
        hosts.listen(self.host, local_addr, &inbox);
        hosts.started.push(node);
        Ok((inbox, local_addr))
    }

    fn dial(&self, runtime: &Runtime, address: &Address, config: ClientConfig) -> Result<Arc<Outbox>, Error> {
        refuse_tls(config.has_tls)?;
        let seed = self.lock_if_alive()?.random.u64(..);
        let mut node = Node::new(&self.clock, self.host.process());
        let (outbox, endpoint) = protocols::client(
            runtime,
            Some(address),
            config,
            node.slot.wakers(),
            protocols::Randomness::from_seed(seed),
        );
        node.connect(endpoint, None);
        let (hosts, host, address) = (self.hosts.clone(), self.host, address.clone());
        node.route = Some(Arc::new(move |seed| hosts.lock().dial(host, &address, seed)));
        runtime.register(|registry| registry.add_client(&outbox))?;
        self.start(node).map(|()| outbox)
    }

    fn reserve_local(&self) -> LocalPlace {
        let (node, process) = (Node::new(&self.clock, self.host.process()), self.clone());
        let wakers = node.slot.wakers();
        let start = move |link| {
            node.slot.fill(Box::new(link));
            // A link that is dropped fails its client.
            _ = process.start(node);
        };
        (wakers, Box::new(start))
    }

    fn is_driven_by_this_thread(&self) -> bool {
        thread::current().id() == self.driver
    }
}

fn refuse_tls(has_tls: bool) -> Result<(), Error> {
    if has_tls { Err(Error::invalid_setting("tls", "the simulated network carries no TLS")) } else { Ok(()) }
}
