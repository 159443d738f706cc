use super::{
    Cap, FOREVER, KIB, LARGEST_BUFFER, LONGEST_NAME, LinkConfig, MIB, Protocol, check_duration, check_not_below,
    check_range,
};
use crate::error::Error;
use crate::guide::Guide;
use std::sync::Arc;
use std::time::Duration;

/// Settings of a [`Client`](crate::Client) or an [`AsyncClient`](crate::AsyncClient). They are checked when the client
/// is made.
///
/// ```
/// use std::time::Duration;
/// use taskwire::{ClientConfig, Context, IConnection, Outbound, TaskId, TaskMessage};
///
/// let context = Context::new()?;
/// let server = context.bind("127.0.0.1:0")?;
///
/// let config = ClientConfig::new().name("worker-3").connect_timeout(Duration::from_secs(120)).budget(32 << 20);
/// let client = context.connect_with(server.local_addr(), config)?;
/// client.send(TaskMessage::control(TaskId(1), TaskId(0), "ready"))?;
/// assert_eq!(server.stats().peers[0].peer.name(), "worker-3");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct ClientConfig {
    pub(crate) link: LinkConfig,
    pub(crate) name: Arc<str>,
    pub(crate) protocol: Protocol,
    #[cfg(feature = "jstorm")]
    pub(crate) worker_port: u16,
    pub(crate) guaranteed_buffer: usize,
    pub(crate) max_buffer: Cap,
    pub(crate) budget: usize,
    pub(crate) gather: Duration,
    pub(crate) connect_timeout: Duration,
    pub(crate) queue_timeout: Duration,
    pub(crate) first_redial: Duration,
    pub(crate) longest_redial: Duration,
    pub(crate) trusts_refusals: bool,
    pub(crate) waits_for_epoch: bool,
    /// Whether dropping a queue cancels its channels, so that what they still had is no loss. Only for streams.
    pub(crate) lets_consumers_cancel: bool,
    /// Whether another server ends the session once the name has moved to it. Only for streams, whose queries wait.
    pub(crate) trusts_successors: bool,
    /// Only a mesh's clients have one.
    pub(crate) guide: Option<Arc<Guide>>,
    pub(crate) compresses: bool,
    pub(crate) has_tls: bool,
    #[cfg(feature = "tls")]
    pub(crate) tls: Option<super::ClientTls>,
}

impl Default for ClientConfig {
    fn default() -> Self {
        Self {
            link: LinkConfig::default(),
            name: "".into(),
            protocol: Protocol::default(),
            #[cfg(feature = "jstorm")]
            worker_port: 0,
            guaranteed_buffer: 64 * KIB,
            max_buffer: Cap::Default(5 * MIB),
            budget: 128 * MIB,
            gather: Duration::from_millis(1),
            connect_timeout: Duration::from_secs(60),
            queue_timeout: Duration::from_secs(30),
            first_redial: Duration::from_millis(10),
            longest_redial: Duration::from_secs(1),
            trusts_refusals: false,
            waits_for_epoch: false,
            lets_consumers_cancel: false,
            trusts_successors: false,
            guide: None,
            compresses: false,
            has_tls: false,
            #[cfg(feature = "tls")]
            tls: None,
        }
    }
}

impl ClientConfig {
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

    /// The name of the worker that sends, up to 255 bytes. Default: empty. The server shows it as
    /// [`Peer::name`](crate::Peer::name).
    ///
    /// Give a worker the same name each time it starts. If the restarted worker then meets one of the server's limits,
    /// the server ends its old, disconnected sessions to make room.
    pub fn name(mut self, name: &str) -> Self {
        self.name = name.into();
        self
    }

    /// The wire format that the client uses. Default: [`Protocol::Native`].
    pub fn protocol(mut self, protocol: Protocol) -> Self {
        self.protocol = protocol;
        self
    }

    /// The port on which this worker listens, which JStorm's format carries at the end of each batch. Default: 0.
    /// JStorm names its transit-time metric after it, and nothing else depends on it.
    #[cfg(feature = "jstorm")]
    pub fn worker_port(mut self, port: u16) -> Self {
        self.worker_port = port;
        self
    }

    /// How many bytes each channel can always buffer, whatever the other channels do. It is at least 4 KiB. Default: 64
    /// KiB. The memory is allocated only when it is used, and does not count against the [`budget`](Self::budget).
    pub fn guaranteed_buffer(mut self, bytes: usize) -> Self {
        self.guaranteed_buffer = bytes;
        self
    }

    /// How many bytes of unsent and unacknowledged messages make a channel full. Default: 5 MiB, which rises by itself
    /// on a link with a long round trip. The message or batch that crosses the limit is still accepted.
    ///
    /// A channel moves at most this much in each round trip. If you set it, keep it above the server's
    /// [`max_window`](crate::ServerConfig::max_window).
    ///
    /// A channel is full sooner when many channels send to the same task. Once that task's consumer has started, each
    /// of them buffers only its [credit](crate::Context#terms), its guaranteed buffer, and its share of the queue's
    /// [`capacity`](crate::QueueConfig::capacity).
    pub fn max_buffer(mut self, bytes: usize) -> Self {
        self.max_buffer = Cap::Chosen(bytes);
        self
    }

    /// How many bytes all channels together may buffer beyond their [guaranteed buffers](Self::guaranteed_buffer).
    /// Default: 128 MiB.
    ///
    /// A quarter of it, or 1 MiB if that is more, may be sent and not yet acknowledged. That is the most that the
    /// client moves in one round trip.
    pub fn budget(mut self, bytes: usize) -> Self {
        self.budget = bytes;
        self
    }

    /// How long the messages of a steady stream may be collected into one write, up to 1 s. Default: 1 ms.
    ///
    /// A single message, a short burst, a marker and anything that is flushed are never delayed by it. Zero turns it
    /// off, which costs a steady sender many more system calls and wake-ups. A manual context writes at every turn.
    ///
    /// With more than 128 busy channels the time grows, so that looking at them takes only a small share of it.
    pub fn gather(mut self, time: Duration) -> Self {
        self.gather = time;
        self
    }

    /// How long to keep dialling a server that has never answered. Default: 60 s. `Duration::MAX` never gives up.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.connect_timeout = timeout.min(FOREVER);
        self
    }

    /// How long a channel waits, once it has a place on the server, for its target's queue to be registered. Default: 30 s.
    /// It then fails with [`NoQueue`](crate::LostReason::NoQueue).
    pub fn queue_timeout(mut self, timeout: Duration) -> Self {
        self.queue_timeout = timeout.min(FOREVER);
        self
    }

    /// The pause between attempts to connect, which doubles from `first` to `longest`. Default: 10 ms and 1 s.
    ///
    /// Each pause is shortened by up to half at random. The pause also keeps growing while new connections break within
    /// a second without having delivered anything.
    pub fn redial(mut self, first: Duration, longest: Duration) -> Self {
        (self.first_redial, self.longest_redial) = (first.min(FOREVER), longest.min(FOREVER));
        self
    }

    /// Whether "connection refused" counts as proof that the server has died. Default: off.
    ///
    /// When it is on and the client already has a session, a refused connection ends that session at once, with
    /// [`ServerGone`](crate::LostReason::ServerGone). A killed process is then noticed within milliseconds, as long as
    /// its host is up. A network failure or a suspended process causes no refusal, so those still take the timeouts.
    ///
    /// Leave it off if a proxy or a firewall may refuse connections while the server is alive.
    pub fn trust_refusals(mut self, on: bool) -> Self {
        self.trusts_refusals = on;
        self
    }

    /// Whether to keep dialling a server that is still on an older [epoch](LinkConfig::epoch). Default: off.
    ///
    /// The client then fails with [`WrongPeer`](crate::LostReason::WrongPeer) only at its
    /// [connect timeout](Self::connect_timeout). A server on a later epoch still ends it at once.
    pub fn wait_for_epoch(mut self, on: bool) -> Self {
        self.waits_for_epoch = on;
        self
    }

    /// Compresses data with LZ4 whenever the link is the bottleneck and compression raises the rate. Default: off.
    ///
    /// The client measures both, so the setting costs almost nothing on a fast link or with data that does not shrink.
    /// Credit and the memory bound count uncompressed bytes. The server needs no setting, but nothing is compressed
    /// unless it was built with the feature `lz4`.
    ///
    /// TLS does not hide how well data compresses. Leave this off if a client sends secrets together with data chosen
    /// by someone who can also watch the link.
    ///
    /// ```
    /// use taskwire::{ClientConfig, Context};
    ///
    /// let context = Context::new()?;
    /// let server = context.bind("127.0.0.1:0")?;
    /// let client = context.connect_async_with(server.local_addr(), ClientConfig::new().compress(true))?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[cfg(feature = "lz4")]
    pub fn compress(mut self, on: bool) -> Self {
        self.compresses = on;
        self
    }

    /// Connects with TLS only. Default: off. It takes an `Arc<`[`rustls::ClientConfig`]`>`, or a
    /// [`ClientTls`](crate::tls::ClientTls) made from one. A local client ignores it. See [`tls`](crate::tls).
    #[cfg(feature = "tls")]
    pub fn tls(mut self, tls: impl Into<super::ClientTls>) -> Self {
        (self.has_tls, self.tls) = (true, Some(tls.into()));
        self
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        self.link.check()?;
        check_range("name", self.name.len(), 0..=LONGEST_NAME)?;
        self.protocol.check_tls(self.has_tls)?;
        if self.compresses && !self.protocol.is_native() {
            return Err(Error::invalid_setting("compress", "JStorm's format has no compression"));
        }
        check_range("guaranteed_buffer", self.guaranteed_buffer, 4 * KIB..=LARGEST_BUFFER)?;
        check_not_below(("max_buffer", self.max_buffer.bytes()), ("guaranteed_buffer", self.guaranteed_buffer))?;
        check_range("max_buffer", self.max_buffer.bytes(), 0..=LARGEST_BUFFER)?;
        check_range("budget", self.budget, 4 * KIB..=usize::MAX)?;
        check_range("gather", self.gather, Duration::ZERO..=Duration::from_secs(1))?;
        check_duration("connect_timeout", self.connect_timeout)?;
        check_duration("queue_timeout", self.queue_timeout)?;
        check_duration("redial", self.first_redial)?;
        check_not_below(("redial", self.longest_redial), ("first", self.first_redial))
    }
}
