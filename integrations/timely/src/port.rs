//! A process's server and clients, from the first dial to the last goodbye.

use crate::settings::Listener;
use crate::shape::Shape;
use std::thread;
use std::time::{Duration, Instant};
use taskwire::{AsyncClient, ClientConfig, Context, Error, IConnection, Server};

/// How long a process that is about to leave stays for its peers: twice the longest default pause between dials.
pub(crate) const LINGER: Duration = Duration::from_secs(2);

/// Dropping it closes everything, and waits for that: the process is likely to exit next.
pub(crate) struct Port {
    context: Context,
    server: Server,
    clients: Vec<AsyncClient>,
}

impl Port {
    pub fn open(listener: Listener, shape: &Shape) -> Result<Self, crate::Error> {
        let (context, server) = match listener {
            Listener::Bound(context, server) => (context, server),
            Listener::Unbound(config) => {
                let context = Context::new()?;
                let server = shape.with_address(shape.process(), |address| context.bind_with(address, *config))?;
                (context, server)
            }
        };
        Ok(Self { context, server, clients: Vec::new() })
    }

    pub fn server(&self) -> &Server {
        &self.server
    }

    pub fn dial(&mut self, address: &str, config: &ClientConfig) -> Result<AsyncClient, Error> {
        let client = self.context.connect_async_with(address, config.clone())?;
        self.clients.retain(|client| !client.is_closed());
        self.clients.push(client.clone());
        Ok(client)
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        let deadline = Instant::now() + LINGER;
        let left = || deadline.saturating_duration_since(Instant::now());
        let has_failed = self.clients.iter().any(|client| !client.is_closed()) || thread::panicking();
        // A job that ends well has closed its clients, and one that does not has reported why.
        self.clients.iter().for_each(|client| _ = client.close(left()));
        // A peer whose last acknowledgement was lost with a connection has to come back for it.
        while !has_failed && self.server.stats().sessions > 0 && !left().is_zero() {
            thread::sleep(Duration::from_millis(1));
        }
        _ = self.server.close(LINGER);
    }
}
