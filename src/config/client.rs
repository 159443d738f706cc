use super::{
    Cap, FOREVER, KIB, LARGEST_BUFFER, LONGEST_NAME, LinkConfig, MIB, Protocol, check_duration, check_not_below,
    check_range,
};
use crate::error::Error;
use std::sync::Arc;
use std::time::Duration;

/// Settings of a [`Client`](crate::Client) or an [`AsyncClient`](crate::AsyncClient).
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

    /// The name of the worker that sends, up to 255 bytes. Default: empty. A server shows it as
    /// [`Peer::name`](crate::Peer::name), unless it is of the first release.
    ///
    /// Give a worker the same name whenever it starts. If it then meets one of the server's limits, the sessions that it
    /// has left behind give way to it.
    pub fn name(mut self, name: &str) -> Self {
        self.name = name.into();
        self
    }

    /// What the client speaks. Default: [`Protocol::Native`].
    pub fn protocol(mut self, protocol: Protocol) -> Self {
        self.protocol = protocol;
        self
    }

    /// The port on which this worker listens, for the end of each batch in JStorm's format. Default: 0.
    /// JStorm names its transit-time metric after it, and nothing else depends on it.
    #[cfg(feature = "jstorm")]
    pub fn worker_port(mut self, port: u16) -> Self {
        self.worker_port = port;
        self
    }

    /// The bytes that each channel may buffer whatever the others do, from 4 KiB. Default: 64 KiB.
    /// They are allocated on use, and are not part of the budget.
    pub fn guaranteed_buffer(mut self, bytes: usize) -> Self {
        self.guaranteed_buffer = bytes;
        self
    }

    /// The bytes, unsent or unacknowledged, at which a channel takes no more. Default: 5 MiB, and more when the server
    /// opens the channel's window for a long link. The message or the batch that crosses it is still taken. If you set
    /// it, keep it above the server's window, since a channel moves no more than this per round trip.
    ///
    /// A channel is full sooner if it shares a running task with many others: beyond its credit and its guaranteed
    /// buffer, it then keeps only its share of that task's [`capacity`](crate::QueueConfig::capacity).
    pub fn max_buffer(mut self, bytes: usize) -> Self {
        self.max_buffer = Cap::Chosen(bytes);
        self
    }

    /// The bytes that all channels together may borrow above their guaranteed buffers. Default: 128 MiB.
    /// A quarter of it, or 1 MiB if that is more, may await acknowledgement. So a client moves that much per round trip.
    pub fn budget(mut self, bytes: usize) -> Self {
        self.budget = bytes;
        self
    }

    /// How long messages may gather in a sustained stream before they are written, up to 1 s. Default: 1 ms.
    ///
    /// A lone message, a short burst, a marker and whatever is flushed never wait for it. Zero turns gathering off,
    /// which costs a steady sender many more system calls and wake-ups. A manual context writes at every turn.
    ///
    /// With 128 or more busy channels, a stream gathers a microsecond longer for each of them.
    pub fn gather(mut self, time: Duration) -> Self {
        self.gather = time;
        self
    }

    /// How long to keep dialling a server that has never answered. Default: 60 s. `Duration::MAX` never gives up.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.connect_timeout = timeout.min(FOREVER);
        self
    }

    /// How long a channel waits, once connected, for its target's queue to be registered. Default: 30 s.
    /// It then fails with [`NoQueue`](crate::LostReason::NoQueue).
    pub fn queue_timeout(mut self, timeout: Duration) -> Self {
        self.queue_timeout = timeout.min(FOREVER);
        self
    }

    /// The pause between dials, which doubles from `first` to `longest`. Default: 10 ms and 1 s.
    /// Each pause is cut by up to half at random. It also grows while connections break within a second, having
    /// delivered nothing.
    pub fn redial(mut self, first: Duration, longest: Duration) -> Self {
        (self.first_redial, self.longest_redial) = (first.min(FOREVER), longest.min(FOREVER));
        self
    }

    /// Whether a refused dial proves that the server has died. Default: off.
    ///
    /// Once there is a session, a dial that its address refuses then ends it at once, with
    /// [`ServerGone`](crate::LostReason::ServerGone). So a killed process is noticed within milliseconds, as long as its
    /// host is up. A cut or a stopped process refuses nothing. Leave it off if a proxy or a firewall may refuse for a
    /// server that lives.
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

    /// Compresses data with LZ4 while the link is what limits its rate, and while that raises the rate. Default: off.
    ///
    /// The client measures both, so a fast link, or data that does not shrink, costs next to nothing. Credit and the
    /// memory bound count plain bytes. The server needs the feature `lz4` and no setting; without it nothing is
    /// compressed.
    ///
    /// TLS does not hide a frame's length. So leave this off if secrets share a client with data that someone chooses
    /// who can also watch the link.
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
