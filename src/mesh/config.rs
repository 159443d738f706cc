//! A mesh's settings.

use crate::{ClientConfig, LinkConfig, ServerConfig};

/// Settings of a [`Mesh`](super::Mesh).
///
/// ```
/// use taskwire::mesh::{Mesh, MeshConfig};
/// use taskwire::{Context, LinkConfig};
///
/// let config = MeshConfig::new().link(LinkConfig::new().job("word-count").epoch(2));
/// let mesh = Mesh::bind(&Context::new()?, "a", [("a", "127.0.0.1:0")], config)?;
/// assert_eq!(mesh.server().epoch(), 2);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct MeshConfig {
    server: ServerConfig,
    client: ClientConfig,
    link: Option<LinkConfig>,
    trust_refusals: bool,
    wait_for_epoch: bool,
    pub(super) close_together: bool,
}

impl Default for MeshConfig {
    fn default() -> Self {
        Self {
            server: ServerConfig::default(),
            client: ClientConfig::default(),
            link: None,
            trust_refusals: true,
            wait_for_epoch: true,
            close_together: false,
        }
    }
}

impl MeshConfig {
    /// The default settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// The settings of the server that [`Mesh::bind`](super::Mesh::bind) makes. The mesh sets the server's
    /// [`worker`](crate::LinkConfig::worker) name, and takes its own first epoch from these settings.
    pub fn server(mut self, config: ServerConfig) -> Self {
        self.server = config;
        self
    }

    /// The settings of every client, including the local one. The mesh sets each client's name and epoch, and applies
    /// [`trust_refusals`](Self::trust_refusals) and [`wait_for_epoch`](Self::wait_for_epoch).
    pub fn client(mut self, config: ClientConfig) -> Self {
        self.client = config;
        self
    }

    /// The job's name, the first epoch and the timeouts, for the server and the clients alike. They replace the link
    /// settings within [`server`](Self::server) and [`client`](Self::client), in whichever order the three are called.
    pub fn link(mut self, link: LinkConfig) -> Self {
        self.link = Some(link);
        self
    }

    /// Turns on [`ClientConfig::trust_refusals`]. Default: on. A refusal is not trusted while the peer's own connection
    /// is up. Turn it off if one proxy or firewall can break the connections in both directions, and then refuse a dial.
    pub fn trust_refusals(mut self, on: bool) -> Self {
        self.trust_refusals = on;
        self
    }

    /// Turns on [`ClientConfig::wait_for_epoch`]. Default: on, so that workers can move to a new epoch in any order.
    pub fn wait_for_epoch(mut self, on: bool) -> Self {
        self.wait_for_epoch = on;
        self
    }

    /// Whether [`Mesh::close`](super::Mesh::close) keeps the server open until every peer has closed its client, also
    /// one that has yet to connect. Default: off, so that a worker can leave while the others go on.
    pub fn close_together(mut self, on: bool) -> Self {
        self.close_together = on;
        self
    }

    fn link_or(&self, own: LinkConfig) -> LinkConfig {
        self.link.clone().unwrap_or(own)
    }

    pub(super) fn server_named(&self, name: &str) -> ServerConfig {
        self.server.clone().map_link(|link| self.link_or(link).worker(name))
    }

    pub(super) fn client_between(&self, from: &str, to: &str, epoch: u64) -> ClientConfig {
        let mut config = self.client.clone().name(from).map_link(|link| self.link_or(link).epoch(epoch).worker(to));
        if self.trust_refusals {
            config = config.trust_refusals(true);
        }
        if self.wait_for_epoch {
            config = config.wait_for_epoch(true);
        }
        config
    }
}
