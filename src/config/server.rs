use super::{Cap, Hook, KIB, LARGEST_BUFFER, LinkConfig, MIB, Protocol, check_not_below, check_range};
use crate::error::Error;
use crate::id::TaskId;
use crate::peer::Peer;
use std::sync::Arc;

pub(crate) type Admit = Hook<dyn Fn(&Peer, TaskId, TaskId) -> bool + Send + Sync>;

/// Settings of a [`Server`](crate::Server). Its windows govern every client that sends to it.
#[derive(Clone, Debug)]
#[must_use]
pub struct ServerConfig {
    pub(crate) link: LinkConfig,
    pub(crate) protocol: Protocol,
    pub(crate) guaranteed_window: usize,
    pub(crate) max_window: Cap,
    pub(crate) budget: usize,
    pub(crate) max_channels: usize,
    pub(crate) admit: Option<Admit>,
    pub(crate) max_channels_per_peer: Option<usize>,
    pub(crate) budget_per_peer: Option<usize>,
    pub(crate) max_sessions: usize,
    pub(crate) max_connections: usize,
    pub(crate) backlog: u32,
    pub(crate) reuse_address: bool,
    /// Unlike `tls`, it stays in a copy [without hooks](Self::without_hooks).
    pub(crate) has_tls: bool,
    #[cfg(feature = "tls")]
    pub(crate) tls: Option<super::ServerTls>,
}

impl Default for ServerConfig {
    fn default() -> Self {
        Self {
            link: LinkConfig::default(),
            protocol: Protocol::default(),
            guaranteed_window: 32 * KIB,
            max_window: Cap::Default(Self::DEFAULT_MAX_WINDOW),
            budget: 128 * MIB,
            max_channels: Self::DEFAULT_MAX_CHANNELS,
            admit: None,
            max_channels_per_peer: None,
            budget_per_peer: None,
            max_sessions: 4096,
            max_connections: 8192,
            backlog: 1024,
            reuse_address: cfg!(unix),
            has_tls: false,
            #[cfg(feature = "tls")]
            tls: None,
        }
    }
}

impl ServerConfig {
    pub(crate) const DEFAULT_MAX_CHANNELS: usize = 16_384;
    pub(crate) const DEFAULT_MAX_WINDOW: usize = 4 * MIB;

    /// The default settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// Identity, timeouts and socket options.
    pub fn link(mut self, link: LinkConfig) -> Self {
        self.link = link;
        self
    }

    /// Amends the [`link`](Self::link) settings, for code that is handed these settings by its own caller.
    pub fn map_link(mut self, amend: impl FnOnce(LinkConfig) -> LinkConfig) -> Self {
        self.link = amend(self.link);
        self
    }

    /// What the server speaks on its port. Default: [`Protocol::Native`], which its local clients always speak.
    pub fn protocol(mut self, protocol: Protocol) -> Self {
        self.protocol = protocol;
        self
    }

    /// The credit in bytes that each channel has whatever the others do, from 4 KiB. Default: 32 KiB.
    /// It is not part of the budget. Only a queue's [`target_delay`](crate::QueueConfig::target_delay) gives less.
    pub fn guaranteed_window(mut self, bytes: usize) -> Self {
        self.guaranteed_window = bytes;
        self
    }

    /// The most credit in bytes that a channel can have. Default: 4 MiB, and more on a long link if the consumer keeps
    /// up. A channel moves at most this much per round trip; a larger message travels alone.
    pub fn max_window(mut self, bytes: usize) -> Self {
        self.max_window = Cap::Chosen(bytes);
        self
    }

    /// The bytes that all channels together may borrow above their guaranteed windows. Default: 128 MiB.
    /// With 0, every channel stays at its guaranteed window.
    pub fn budget(mut self, bytes: usize) -> Self {
        self.budget = bytes;
        self
    }

    /// The most channels, over all sessions. Default: 16,384. A channel counts until its consumer takes its end.
    ///
    /// A further one waits for a place. It fails with [`ChannelLimit`](crate::LostReason::ChannelLimit) if channels
    /// that are still open keep every place.
    pub fn max_channels(mut self, count: usize) -> Self {
        self.max_channels = count;
        self
    }

    /// Decides whether a peer may send from a source task to a target task. Default: all may. It is asked for each new
    /// channel and each control message.
    ///
    /// What it refuses delivers nothing, not even [`Lost`](crate::Lost), and the session goes on. The sender gets
    /// [`NotAdmitted`](crate::LostReason::NotAdmitted). A client of the first release cannot be told of a refused control
    /// message. A panic counts as a refusal.
    ///
    /// It runs in the middle of reading a connection, so it has to be quick, and must not call into this crate.
    ///
    /// ```
    /// use taskwire::{Peer, ServerConfig, TaskId};
    ///
    /// let config = ServerConfig::new().admit(|peer: &Peer, _source: TaskId, target: TaskId| {
    ///     target != TaskId(0) || peer.name() == "coordinator"
    /// });
    /// ```
    pub fn admit(mut self, decide: impl Fn(&Peer, TaskId, TaskId) -> bool + Send + Sync + 'static) -> Self {
        self.admit = Some(Hook(Arc::new(decide)));
        self
    }

    /// The most channels of one peer. Default: no limit of its own. A further one fails with
    /// [`ChannelLimit`](crate::LostReason::ChannelLimit), and a channel counts until its consumer takes its end.
    ///
    /// The live sessions of one [name](crate::ClientConfig::name) and TLS key are one peer. Each session without a name
    /// is a peer by itself.
    pub fn max_channels_per_peer(mut self, count: usize) -> Self {
        self.max_channels_per_peer = Some(count);
        self
    }

    /// The part of the [`budget`](Self::budget) that the windows of one [peer](Self::max_channels_per_peer) may borrow,
    /// in bytes. Default: no limit of its own. A message that fits no window still travels alone.
    pub fn budget_per_peer(mut self, bytes: usize) -> Self {
        self.budget_per_peer = Some(bytes);
        self
    }

    /// The most sessions, including those that wait for a new connection. Default: 4,096.
    pub fn max_sessions(mut self, count: usize) -> Self {
        self.max_sessions = count;
        self
    }

    /// The most open connections, including those still in their handshake. Default: 8,192.
    /// Further ones are closed as soon as they are accepted.
    pub fn max_connections(mut self, count: usize) -> Self {
        self.max_connections = count;
        self
    }

    /// How many connections the kernel may queue before they are accepted. Default: 1,024.
    ///
    /// The kernel silently caps it, and [`Stats`](crate::Stats::backlog) has the number in effect.
    pub fn backlog(mut self, count: u32) -> Self {
        self.backlog = count;
        self
    }

    /// Sets `SO_REUSEADDR`, so that a restarted server can take its port at once. Default: on under Unix, and off
    /// under Windows, where it would let another process take a live port.
    pub fn reuse_address(mut self, on: bool) -> Self {
        self.reuse_address = on;
        self
    }

    /// Accepts TLS only. Default: off. It takes an `Arc<`[`rustls::ServerConfig`]`>`. Unless that demands a client
    /// certificate, anyone who can reach the port can send. See [`tls`](crate::tls).
    #[cfg(feature = "tls")]
    pub fn tls(mut self, tls: impl Into<super::ServerTls>) -> Self {
        (self.has_tls, self.tls) = (true, Some(tls.into()));
        self
    }

    /// A copy for state that outlives the server. The user's functions may hold its handles, and so keep it alive.
    pub(crate) fn without_hooks(&self) -> Self {
        Self {
            link: LinkConfig { on_event: None, ..self.link.clone() },
            admit: None,
            #[cfg(feature = "tls")]
            tls: None,
            ..self.clone()
        }
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        const MOST: usize = 1 << 24;
        self.link.check()?;
        self.protocol.check_tls(self.has_tls)?;
        #[cfg(feature = "tls")]
        self.tls.iter().try_for_each(super::ServerTls::check)?;
        check_range("guaranteed_window", self.guaranteed_window, 4 * KIB..=LARGEST_BUFFER)?;
        check_not_below(("max_window", self.max_window.bytes()), ("guaranteed_window", self.guaranteed_window))?;
        check_range("max_window", self.max_window.bytes(), 0..=LARGEST_BUFFER)?;
        check_range("max_channels", self.max_channels, 1..=MOST)?;
        check_range("max_channels_per_peer", self.max_channels_per_peer.unwrap_or(1), 1..=MOST)?;
        self.protocol.check_peer_setting("admit", self.admit.is_some())?;
        self.protocol.check_peer_setting("max_channels_per_peer", self.max_channels_per_peer.is_some())?;
        self.protocol.check_peer_setting("budget_per_peer", self.budget_per_peer.is_some())?;
        check_range("max_sessions", self.max_sessions, 1..=MOST)?;
        check_range("max_connections", self.max_connections, 1..=MOST)?;
        check_range("backlog", self.backlog, 1..=MOST as u32)
    }
}
