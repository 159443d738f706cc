use super::{FOREVER, Hook, KIB, LARGEST_BUFFER, LONGEST_NAME, MIB, check_duration, check_range};
use crate::error::Error;
use crate::event::LinkEvent;
use crate::wake::contain_panic;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

pub(crate) type EventHook = Hook<dyn Fn(&LinkEvent) + Send + Sync>;

impl EventHook {
    pub(crate) fn after(first: Option<Self>, second: impl Fn(&LinkEvent) + Send + Sync + 'static) -> Self {
        Self(Arc::new(move |event| {
            first.iter().for_each(|first| contain_panic(|| first(event)));
            second(event);
        }))
    }
}

/// The settings that clients and servers have in common: the job's identity, timeouts and socket options. One value can
/// be given to both.
///
/// ```
/// use taskwire::{ClientConfig, Context, Error, LinkConfig, LostReason, Outbound, ServerConfig, TaskId, TaskMessage};
///
/// let link = LinkConfig::new().job("word-count").epoch(2);
/// let context = Context::new()?;
/// let server = context.bind_with("127.0.0.1:0", ServerConfig::new().link(link.clone()))?;
///
/// // A worker that is left over from the job's previous attempt is refused.
/// let stale = context.connect_with(server.local_addr(), ClientConfig::new().link(link.epoch(1)))?;
/// let failure = stale.send(TaskMessage::control(TaskId(1), TaskId(0), "ready")).unwrap_err();
/// assert!(matches!(failure.error(), Error::Lost(LostReason::WrongPeer(_))));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct LinkConfig {
    pub(crate) job: Arc<str>,
    pub(crate) epoch: u64,
    pub(crate) worker: Arc<str>,
    pub(crate) max_message_size: usize,
    pub(crate) heartbeat: Duration,
    pub(crate) silence_timeout: Duration,
    pub(crate) handshake_timeout: Duration,
    pub(crate) session_timeout: Duration,
    pub(crate) shares_memory: bool,
    pub(crate) no_delay: bool,
    pub(crate) keep_alive: bool,
    pub(crate) socket_send_buffer: Option<usize>,
    pub(crate) socket_recv_buffer: Option<usize>,
    /// The address to dial from, where the server is going to dial back to it. Only for streams.
    pub(crate) source: Option<IpAddr>,
    pub(crate) on_event: Option<EventHook>,
}

impl Default for LinkConfig {
    fn default() -> Self {
        Self {
            job: "".into(),
            epoch: 0,
            worker: "".into(),
            max_message_size: 64 * MIB,
            heartbeat: Duration::from_secs(5),
            silence_timeout: Duration::from_secs(10),
            handshake_timeout: Duration::from_secs(5),
            session_timeout: Duration::from_secs(60),
            // This project's own suites are run a second time, over TCP.
            shares_memory: !(cfg!(feature = "unstable-internals") && std::env::var_os("TASKWIRE_TEST_TCP").is_some()),
            no_delay: true,
            keep_alive: true,
            socket_send_buffer: None,
            socket_recv_buffer: None,
            source: None,
            on_event: None,
        }
    }
}

impl LinkConfig {
    /// Every server accepts a message of this size, so smaller ones need no check.
    pub(crate) const SMALLEST_MESSAGE_LIMIT: usize = 64 * KIB;

    /// The default settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// The job's name, up to 255 bytes. Default: empty. A server refuses a client with another one.
    ///
    /// This catches mistakes. It is no authentication: a refusal tells the client the right name.
    pub fn job(mut self, name: &str) -> Self {
        self.job = name.into();
        self
    }

    /// The number of the job's current attempt. Default: 0. A server refuses a client with another epoch, so raise it
    /// whenever the job restarts, to keep out the workers of earlier attempts.
    pub fn epoch(mut self, epoch: u64) -> Self {
        self.epoch = epoch;
        self
    }

    /// The name of the worker that runs the server, up to 255 bytes. Default: empty.
    ///
    /// On a server it is its own name. On a client it is the name to expect, and an empty one matches any server.
    pub fn worker(mut self, name: &str) -> Self {
        self.worker = name.into();
        self
    }

    /// The largest payload in bytes, from 64 KiB to 1 GiB. Default: 64 MiB. If client and server differ, the lower
    /// limit applies.
    ///
    /// A client learns the server's limit when it connects. While it cannot reach the server it applies its own limit,
    /// and a queued message that later proves too large ends its channel with
    /// [`MessageTooLarge`](crate::LostReason::MessageTooLarge).
    pub fn max_message_size(mut self, bytes: usize) -> Self {
        self.max_message_size = bytes;
        self
    }

    /// The longest time between a client's heartbeats. Default: 5 s. It sends them sooner where either side's
    /// silence timeout is less than twice this.
    pub fn heartbeat(mut self, interval: Duration) -> Self {
        self.heartbeat = interval.min(FOREVER);
        self
    }

    /// How long a connection may stay silent before it counts as broken. Default: 10 s.
    pub fn silence_timeout(mut self, timeout: Duration) -> Self {
        self.silence_timeout = timeout.min(FOREVER);
        self
    }

    /// The time allowed for each step of a dial: the look-up, connecting to one address, and the whole handshake.
    /// Default: 5 s.
    pub fn handshake_timeout(mut self, timeout: Duration) -> Self {
        self.handshake_timeout = timeout.min(FOREVER);
        self
    }

    /// How long a [session](crate::Context#terms) waits for a new connection after its connection has broken. Default:
    /// 60 s.
    ///
    /// Its buffers stay allocated meanwhile. Consumers learn of a crashed sender only after this time, unless the
    /// engine [evicts](crate::Server::evict) it sooner.
    pub fn session_timeout(mut self, timeout: Duration) -> Self {
        self.session_timeout = timeout.min(FOREVER);
        self
    }

    /// Whether a connection within one host may move from TCP to shared memory. Default: on. Either end can turn it off.
    ///
    /// It does so only on Linux, without TLS, and with no proxy or address translation in between. A server has such
    /// memory for 64 connections, a little over 1 MiB for each. Any others stay on TCP, as do those for which the system
    /// refuses a step. [`Stats`](crate::Stats::shared_memory_sessions) tells which path is used.
    pub fn shared_memory(mut self, on: bool) -> Self {
        self.shares_memory = on;
        self
    }

    /// Sets `TCP_NODELAY`. Default: on.
    pub fn no_delay(mut self, on: bool) -> Self {
        self.no_delay = on;
        self
    }

    /// Sets `SO_KEEPALIVE`. Default: on. Heartbeats find a dead peer much sooner.
    pub fn keep_alive(mut self, on: bool) -> Self {
        self.keep_alive = on;
        self
    }

    /// Sets `SO_SNDBUF`, in bytes. Default: unset, which lets the kernel tune it.
    ///
    /// The kernel silently caps it, and [`Stats`](crate::Stats::socket_send_buffer) has the size in effect. A small one
    /// slows a link badly, even on loopback.
    pub fn socket_send_buffer(mut self, bytes: usize) -> Self {
        self.socket_send_buffer = Some(bytes);
        self
    }

    /// Sets `SO_RCVBUF`, in bytes. Default: unset, which lets the kernel tune it.
    ///
    /// The kernel silently caps it, and [`Stats`](crate::Stats::socket_recv_buffer) has the size in effect.
    pub fn socket_recv_buffer(mut self, bytes: usize) -> Self {
        self.socket_recv_buffer = Some(bytes);
        self
    }

    /// Calls `hook` when a link comes up, goes down, resumes or ends. [`LinkEvent`] has an example.
    ///
    /// Keep the hook short: it runs on an I/O thread, and none of that thread's connections is read or written until it
    /// returns. No lock is held, but a call that would have to wait fails with [`Error::WouldDeadlock`]. A panic in the
    /// hook is caught and logged. The hook is dropped when its client or server has closed.
    pub fn on_event(mut self, hook: impl Fn(&LinkEvent) + Send + Sync + 'static) -> Self {
        self.on_event = Some(Hook(Arc::new(hook)));
        self
    }

    /// Like [`on_event`](Self::on_event), but a hook that is set already stays, and runs first.
    pub fn also_on_event(mut self, hook: impl Fn(&LinkEvent) + Send + Sync + 'static) -> Self {
        self.on_event = Some(EventHook::after(self.on_event, hook));
        self
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        for (setting, name) in [("job", &self.job), ("worker", &self.worker)] {
            if name.len() > LONGEST_NAME {
                return Err(Error::invalid_setting(setting, format!("the name is longer than {LONGEST_NAME} bytes")));
            }
        }
        check_range("max_message_size", self.max_message_size, Self::SMALLEST_MESSAGE_LIMIT..=LARGEST_BUFFER)?;
        check_duration("heartbeat", self.heartbeat)?;
        check_duration("handshake_timeout", self.handshake_timeout)?;
        check_duration("session_timeout", self.session_timeout)?;
        check_range("silence_timeout", self.silence_timeout, Duration::from_millis(10)..=FOREVER)?;
        for (setting, size) in
            [("socket_send_buffer", self.socket_send_buffer), ("socket_recv_buffer", self.socket_recv_buffer)]
        {
            size.map_or(Ok(()), |size| check_range(setting, size, KIB..=LARGEST_BUFFER))?;
        }
        Ok(())
    }
}
