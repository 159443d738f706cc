//! What timely's own configuration has no place for.

use std::fmt;
use std::time::Duration;
use taskwire::{ClientConfig, Context, LinkConfig, Server, ServerConfig};
use timely::communication::Hooks;

/// Shorter than taskwire's own timeouts, since a timely job makes no progress while any process is missing.
pub(crate) const PATIENCE: Duration = Duration::from_secs(10);

/// taskwire's settings and timely's hooks, for [`execute_with`](crate::execute_with).
///
/// The defaults differ from taskwire's in two ways: `session_timeout` is 10 s, and
/// [`trust_refusals`](ClientConfig::trust_refusals) is on. A configuration that you pass in replaces these defaults
/// too.
///
/// ```
/// use taskwire_timely::Settings;
/// use taskwire_timely::taskwire::{ClientConfig, LinkConfig, ServerConfig};
///
/// // With a job name, a process of another job cannot join this one by mistake.
/// let link = LinkConfig::new().job("collatz");
/// let settings = Settings::new()
///     .server(ServerConfig::new().link(link.clone()))
///     .client(ClientConfig::new().link(link).trust_refusals(true));
///
/// let guards = taskwire_timely::execute_with(timely::Config::process(2), settings, |worker| worker.index())?;
/// assert_eq!(guards.join(), [Ok(0), Ok(1)]);
/// # Ok::<(), taskwire_timely::Error>(())
/// ```
#[must_use]
pub struct Settings {
    pub(crate) listener: Listener,
    pub(crate) client: ClientConfig,
    pub(crate) hooks: Hooks,
}

#[derive(Debug)]
pub(crate) enum Listener {
    Unbound(Box<ServerConfig>),
    Bound(Context, Server),
}

impl Default for Settings {
    fn default() -> Self {
        let link = LinkConfig::new().session_timeout(PATIENCE);
        Self {
            listener: Listener::Unbound(ServerConfig::new().link(link.clone()).into()),
            client: ClientConfig::new().link(link).trust_refusals(true),
            hooks: Hooks::default(),
        }
    }
}

impl Settings {
    /// The default settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// The settings of the server that listens on this process's address. It replaces [`bound`](Self::bound).
    pub fn server(mut self, config: ServerConfig) -> Self {
        self.listener = Listener::Unbound(config.into());
        self
    }

    /// Uses a `server` that is already bound, and makes the clients on `context`. This process's own address in
    /// timely's configuration is then not used. It replaces [`server`](Self::server).
    ///
    /// The job takes the server over, and closes it when it ends. It gives the server its
    /// [`worker`](LinkConfig::worker) name, so bind it without one: peers then keep dialling until the job has started.
    pub fn bound(mut self, context: Context, server: Server) -> Self {
        self.listener = Listener::Bound(context, server);
        self
    }

    /// The settings of the client for each peer. Its `connect_timeout` is how long a peer may take to start. Turn its
    /// `trust_refusals` on for the job to fail as soon as a process is killed.
    pub fn client(mut self, config: ClientConfig) -> Self {
        self.client = config;
        self
    }

    /// Timely's hooks: `log_fn`, `refill` and `spill`.
    pub fn hooks(mut self, hooks: Hooks) -> Self {
        self.hooks = hooks;
        self
    }
}

impl fmt::Debug for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Settings")
            .field("listener", &self.listener)
            .field("client", &self.client)
            .finish_non_exhaustive()
    }
}
