//! A mesh's settings.

use crate::{ClientConfig, ServerConfig};

/// Settings of a [`Mesh`](super::Mesh).
#[derive(Clone, Debug)]
#[must_use]
pub struct MeshConfig {
    server: ServerConfig,
    client: ClientConfig,
    trust_refusals: bool,
    wait_for_epoch: bool,
    check_names: bool,
    pub(super) close_together: bool,
}

impl Default for MeshConfig {
    fn default() -> Self {
        Self {
            server: ServerConfig::default(),
            client: ClientConfig::default(),
            trust_refusals: true,
            wait_for_epoch: true,
            check_names: true,
            close_together: false,
        }
    }
}

impl MeshConfig {
    /// The default settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// The settings of the server that [`Mesh::bind`](super::Mesh::bind) makes. The mesh sets its worker name, and
    /// starts in its epoch.
    pub fn server(mut self, config: ServerConfig) -> Self {
        self.server = config;
        self
    }

    /// The settings of every client, the local one too. The mesh sets their name and epoch, and what the next three
    /// settings say.
    pub fn client(mut self, config: ClientConfig) -> Self {
        self.client = config;
        self
    }

    /// Turns on [`ClientConfig::trust_refusals`]. Default: on. Turn it off if a proxy or a firewall can refuse a dial to
    /// a live worker.
    pub fn trust_refusals(mut self, on: bool) -> Self {
        self.trust_refusals = on;
        self
    }

    /// Turns on [`ClientConfig::wait_for_epoch`]. Default: on, so that workers can move to a new epoch in any order.
    pub fn wait_for_epoch(mut self, on: bool) -> Self {
        self.wait_for_epoch = on;
        self
    }

    /// Has each client expect a server whose [`worker`](crate::LinkConfig::worker) name is the one in the table.
    /// Default: on. Turn it off for servers that were bound without those names.
    pub fn check_names(mut self, on: bool) -> Self {
        self.check_names = on;
        self
    }

    /// Has [`Mesh::close`](super::Mesh::close) keep the server open until every client of it has closed.
    /// Default: off, so that a worker can leave while the others go on.
    pub fn close_together(mut self, on: bool) -> Self {
        self.close_together = on;
        self
    }

    pub(super) fn server_named(&self, name: &str) -> ServerConfig {
        self.server.clone().map_link(|link| link.worker(name))
    }

    pub(super) fn client_between(&self, from: &str, to: &str, epoch: u64) -> ClientConfig {
        let mut config = self.client.clone().name(from).map_link(|link| link.epoch(epoch));
        if self.trust_refusals {
            config = config.trust_refusals(true);
        }
        if self.wait_for_epoch {
            config = config.wait_for_epoch(true);
        }
        if self.check_names {
            config = config.map_link(|link| link.worker(to));
        }
        config
    }
}
