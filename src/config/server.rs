use super::{Cap, Hook, KIB, LARGEST_BUFFER, LinkConfig, MIB, Protocol, check_not_below, check_range};
use crate::error::Error;
use crate::id::TaskId;
use crate::peer::Peer;
use std::sync::Arc;

pub(crate) type Admit = Hook<dyn Fn(&Peer, TaskId, TaskId) -> bool + Send + Sync>;

/// Settings of a [`Server`](crate::Server). They are checked when the server is bound.
///
/// The server decides how much [credit](crate::Context#terms) each channel gets, so these settings also pace every
/// client that sends to it.
///
/// ```
/// use std::time::Duration;
/// use taskwire::{Context, Error, LostReason, ServerConfig, TaskId};
///
/// let config = ServerConfig::new().budget(32 << 20).max_channels(1);
/// let server = Context::new()?.bind_with("127.0.0.1:0", config)?;
/// let queue = server.register_queue(TaskId(7))?;
///
/// let client = server.local_client();
/// let mut first = client.channel(TaskId(1), TaskId(7))?;
/// first.send(b"record")?;
/// first.flush(Duration::from_secs(30))?;
///
/// let second = client.channel(TaskId(2), TaskId(7))?;
/// assert!(matches!(second.wait_closed(Duration::from_secs(30)), Err(Error::Lost(LostReason::ChannelLimit))));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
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
    /// Whether dropping a queue cancels its channels. Only for streams. Their queue comes first, so a missing one was
    /// dropped, and a refusal counts only what the consumer has taken as accepted.
    pub(crate) lets_consumers_cancel: bool,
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
            lets_consumers_cancel: false,
            has_tls: false,
            #[cfg(feature = "tls")]
            tls: None,
        }
    }
}

impl ServerConfig {
    pub(crate) const DEFAULT_MAX_CHANNELS: usize = 16_384;
    /// The highest value of any setting that counts things.
    pub(crate) const MOST_COUNT: usize = 1 << 24;
    pub(crate) const DEFAULT_MAX_WINDOW: usize = 4 * MIB;

    /// The default settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// The settings that clients and servers have in common: the job's identity, timeouts and socket options.
    pub fn link(mut self, link: LinkConfig) -> Self {
        self.link = link;
        self
    }

    /// Changes some of the [`link`](Self::link) settings, and keeps the rest as they are.
    pub fn map_link(mut self, amend: impl FnOnce(LinkConfig) -> LinkConfig) -> Self {
        self.link = amend(self.link);
        self
    }

    /// The wire format that the server uses on its port. Default: [`Protocol::Native`], which local clients always use.
    pub fn protocol(mut self, protocol: Protocol) -> Self {
        self.protocol = protocol;
        self
    }

    /// How many bytes each channel can always have on the way or in the queue, whatever the other channels do. It is at
    /// least 4 KiB. Default: 32 KiB.
    ///
    /// It does not count against the [`budget`](Self::budget). A channel gets less only from a queue with a
    /// [`target_delay`](crate::QueueConfig::target_delay).
    pub fn guaranteed_window(mut self, bytes: usize) -> Self {
        self.guaranteed_window = bytes;
        self
    }

    /// The most bytes that one channel can have on the way or in the queue. Default: 4 MiB, which rises by itself on a
    /// link with a long round trip while the consumer keeps up.
    ///
    /// A channel moves at most this much in each round trip. A message that is larger is still delivered, by itself.
    pub fn max_window(mut self, bytes: usize) -> Self {
        self.max_window = Cap::Chosen(bytes);
        self
    }

    /// How many bytes all channels together may have on the way or queued beyond their
    /// [guaranteed windows](Self::guaranteed_window). Default: 128 MiB. With 0, every channel stays at its guaranteed
    /// window.
    pub fn budget(mut self, bytes: usize) -> Self {
        self.budget = bytes;
        self
    }

    /// The most channels that the server has at once, from all clients together. Default: 16,384. A channel counts
    /// until its consumer has taken its `End` or `Lost`.
    ///
    /// At the limit a new channel waits for a place, and so does what it has accepted. One task's finished channels take
    /// at most 3/8 of the limit, so that a stalled task leaves room for the others.
    ///
    /// If unfinished [`Channel`](crate::Channel)s keep every place, a new channel that has accepted nothing fails with
    /// [`ChannelLimit`](crate::LostReason::ChannelLimit). So does a send that would have to wait for its place.
    pub fn max_channels(mut self, count: usize) -> Self {
        self.max_channels = count;
        self
    }

    /// Sets the function that decides whether a peer may send from a source task to a target task. It is called for
    /// each new channel and each control message. Default: everything is allowed.
    ///
    /// When it returns false or panics, the consumer gets nothing, not even [`Lost`](crate::Lost). The sender gets
    /// [`NotAdmitted`](crate::LostReason::NotAdmitted), and its session goes on.
    ///
    /// The function runs while a connection is being read, so it has to be quick, and must not call into this crate.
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

    /// The most channels that one peer has at once. Default: no separate limit. A further channel waits or fails as it
    /// does at [`max_channels`](Self::max_channels).
    ///
    /// Live sessions with the same [name](crate::ClientConfig::name) and the same TLS key count as one peer. Each
    /// session without a name is a peer by itself.
    pub fn max_channels_per_peer(mut self, count: usize) -> Self {
        self.max_channels_per_peer = Some(count);
        self
    }

    /// How many bytes of the [`budget`](Self::budget) the channels of one [peer](Self::max_channels_per_peer) may use.
    /// Default: no separate limit. A message that is too large for its channel's window is still delivered, by itself.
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
        self.link.check()?;
        self.protocol.check_tls(self.has_tls)?;
        #[cfg(feature = "tls")]
        self.tls.iter().try_for_each(super::ServerTls::check)?;
        check_range("guaranteed_window", self.guaranteed_window, 4 * KIB..=LARGEST_BUFFER)?;
        check_not_below(("max_window", self.max_window.bytes()), ("guaranteed_window", self.guaranteed_window))?;
        check_range("max_window", self.max_window.bytes(), 0..=LARGEST_BUFFER)?;
        check_range("max_channels", self.max_channels, 1..=Self::MOST_COUNT)?;
        check_range("max_channels_per_peer", self.max_channels_per_peer.unwrap_or(1), 1..=Self::MOST_COUNT)?;
        self.protocol.check_peer_setting("admit", self.admit.is_some())?;
        self.protocol.check_peer_setting("max_channels_per_peer", self.max_channels_per_peer.is_some())?;
        self.protocol.check_peer_setting("budget_per_peer", self.budget_per_peer.is_some())?;
        check_range("max_sessions", self.max_sessions, 1..=Self::MOST_COUNT)?;
        check_range("max_connections", self.max_connections, 1..=Self::MOST_COUNT)?;
        check_range("backlog", self.backlog, 1..=Self::MOST_COUNT as u32)
    }
}
