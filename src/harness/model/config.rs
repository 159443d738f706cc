//! Settings. Setters never fail; the call that takes the settings checks them.

use super::error::TopologyError;
use super::event::Event;
use crate::{ClientConfig, LinkConfig, QueueConfig, ServerConfig};
use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

/// Stands in for any longer duration, so that adding one to an `Instant` cannot overflow.
pub const FOREVER: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

/// Settings of a [`Topology`](crate::harness::Topology), which hold for each of its tasks.
///
/// ```
/// use std::time::Duration;
/// use taskwire::harness::{Topology, TopologyConfig};
///
/// let config = TopologyConfig::new().ackers(2).target_delay(Duration::from_millis(200));
/// let topology = Topology::builder_with("orders", config);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct TopologyConfig {
    pub(in crate::harness) ackers: usize,
    pub(in crate::harness) ack_timeout: Duration,
    pub(in crate::harness) max_pending: usize,
    pub(in crate::harness) skips_timed_out: Option<bool>,
    pub(in crate::harness) queue_capacity: usize,
    pub(in crate::harness) target_delay: Option<Duration>,
    pub(in crate::harness) low_mark: f64,
    pub(in crate::harness) high_mark: f64,
    pub(in crate::harness) serialize_threads: usize,
    pub(in crate::harness) deserialize_threads: usize,
    pub(in crate::harness) heartbeat: Duration,
    pub(in crate::harness) stuck_timeout: Duration,
    pub(in crate::harness) throttle: Option<Duration>,
}

impl Default for TopologyConfig {
    fn default() -> Self {
        Self {
            ackers: 0,
            ack_timeout: Duration::from_secs(30),
            max_pending: 16_384,
            skips_timed_out: None,
            queue_capacity: 4096,
            target_delay: None,
            low_mark: 0.2,
            high_mark: 0.8,
            serialize_threads: 0,
            deserialize_threads: 0,
            heartbeat: Duration::from_secs(1),
            stuck_timeout: Duration::from_secs(120),
            throttle: None,
        }
    }
}

impl TopologyConfig {
    /// The default settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// How many acker tasks there are, up to 1,024. Default: 0, which turns acking off: a tracked tuple is then acked
    /// as soon as it is emitted, and its failure stops the topology, as the loss of a worker does.
    pub fn ackers(mut self, count: usize) -> Self {
        self.ackers = count;
        self
    }

    /// How long a tracked tuple may take. Default: 30 s. It is failed after one to one and a half times this.
    pub fn ack_timeout(mut self, timeout: Duration) -> Self {
        self.ack_timeout = timeout.min(FOREVER);
        self
    }

    /// The number of pending tuples at which a spout task is not asked for more. Default: 16,384.
    ///
    /// After timeouts a task keeps fewer: as many as were answered in half an [`ack_timeout`](Self::ack_timeout).
    pub fn max_pending(mut self, tuples: usize) -> Self {
        self.max_pending = tuples;
        self
    }

    /// Whether bolts are spared the tuples that their spout has given up, after a timeout or the loss of a worker.
    ///
    /// By default they are, once that spout's task has emitted a failed id again. Turn it on for a spout that replays
    /// under new ids.
    pub fn skip_timed_out(mut self, on: bool) -> Self {
        self.skips_timed_out = Some(on);
        self
    }

    /// Keeps no more in front of each bolt than it works through in about this time, from 2 ms to an hour.
    /// Default: 100 ms with checkpoints, and otherwise off.
    ///
    /// Its execute queue, the batches that are sent to it and its queue in the transport all shrink to fit, but a few
    /// tuples from each source always do. Every worker has to have it on, or none.
    pub fn target_delay(mut self, delay: Duration) -> Self {
        self.target_delay = Some(delay);
        self
    }

    /// How many tuples fill a task's execute queue, and each of its serialize queues. Default: 4,096.
    pub fn queue_capacity(mut self, tuples: usize) -> Self {
        self.queue_capacity = tuples;
        self
    }

    /// The fractions of the capacity at which those who fill a queue go on, and above which they wait.
    /// Default: 0.2 and 0.8.
    pub fn watermarks(mut self, low: f64, high: f64) -> Self {
        (self.low_mark, self.high_mark) = (low, high);
        self
    }

    /// The threads that encode each task's tuples for other workers, up to 64. Default: 0, the executor's own.
    /// Each serves its share of the target tasks.
    pub fn serialize_threads(mut self, count: usize) -> Self {
        self.serialize_threads = count;
        self
    }

    /// The threads that decode each task's tuples from other workers, up to 64. Default: 0, the executor's own.
    pub fn deserialize_threads(mut self, count: usize) -> Self {
        self.deserialize_threads = count;
        self
    }

    /// The time between a task's heartbeats to the master. Default: 1 s. A change of status is sent at once.
    pub fn heartbeat(mut self, interval: Duration) -> Self {
        self.heartbeat = interval.min(FOREVER);
        self
    }

    /// How long a task may stay in one call before it is reported as stuck, from two heartbeats. Default: 120 s.
    ///
    /// With ackers or checkpoints, a worker also waits this long for one that is lost or has yet to start, and at least
    /// for its client's `connect_timeout`. Then it fails with `WorkerLost`.
    pub fn stuck_timeout(mut self, timeout: Duration) -> Self {
        self.stuck_timeout = timeout.min(FOREVER);
        self
    }

    /// Turns the topology-wide throttle on, with this time between its checks of each queue. Default: off.
    ///
    /// When a bolt's queue has been too full at four checks in a row, each spout upstream waits that bolt's time for each
    /// tuple. Once the queue has been nearly empty at four, the wait shrinks to zero over four more. As in JStorm, the
    /// wait ignores parallelism. Backpressure bounds memory without it.
    pub fn throttle(mut self, check_interval: Duration) -> Self {
        self.throttle = Some(check_interval.min(FOREVER));
        self
    }

    pub(in crate::harness) fn check(&self) -> Result<(), TopologyError> {
        check_range("ackers", self.ackers, 0..=1024)?;
        check_duration("ack_timeout", self.ack_timeout)?;
        check_range("max_pending", self.max_pending, 1..=usize::MAX)?;
        check_range("queue_capacity", self.queue_capacity, 1..=usize::MAX)?;
        check_range("serialize_threads", self.serialize_threads, 0..=64)?;
        check_range("deserialize_threads", self.deserialize_threads, 0..=64)?;
        check_duration("heartbeat", self.heartbeat)?;
        check_range("stuck_timeout", self.stuck_timeout, (2 * self.heartbeat).min(FOREVER)..=FOREVER)?;
        self.throttle.map_or(Ok(()), |interval| check_duration("throttle", interval))?;
        let delays = Duration::from_millis(2)..=Duration::from_secs(3600);
        self.target_delay.map_or(Ok(()), |delay| check_range("target_delay", delay, delays))?;
        let (low, high) = (self.low_mark, self.high_mark);
        if !(0.0 <= low && low < high && high <= 1.0) {
            let problem = format!("low {low} and high {high} do not satisfy 0 <= low < high <= 1");
            return Err(TopologyError::InvalidSetting { setting: "watermarks", problem });
        }
        Ok(())
    }
}

pub fn check_range<T: PartialOrd + fmt::Debug>(
    setting: &'static str,
    value: T,
    range: RangeInclusive<T>,
) -> Result<(), TopologyError> {
    if range.contains(&value) {
        return Ok(());
    }
    let (side, bound) = if value < *range.start() { ("least", range.start()) } else { ("most", range.end()) };
    Err(TopologyError::InvalidSetting { setting, problem: format!("it is {value:?}, and must be at {side} {bound:?}") })
}

pub fn check_duration(setting: &'static str, value: Duration) -> Result<(), TopologyError> {
    check_range(setting, value, Duration::from_millis(1)..=Duration::MAX)
}

/// Settings of a [`Worker`](crate::harness::Worker): its transport, and where its events go.
///
/// ```
/// use taskwire::ClientConfig;
/// use taskwire::harness::{Event, WorkerConfig};
///
/// let config = WorkerConfig::new().client(ClientConfig::new().trust_refusals(true)).on_event(|event| {
///     if let Event::Redialling { worker, .. } = event {
///         eprintln!("worker {worker} has to be restarted");
///     }
/// });
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct WorkerConfig {
    pub(in crate::harness) link: LinkConfig,
    pub(in crate::harness) server: ServerConfig,
    pub(in crate::harness) client: ClientConfig,
    pub(in crate::harness) queue: QueueConfig,
    pub(in crate::harness) close_timeout: Duration,
    pub(in crate::harness) events: EventHook,
}

impl Default for WorkerConfig {
    fn default() -> Self {
        Self {
            link: LinkConfig::default(),
            server: ServerConfig::default(),
            client: ClientConfig::default(),
            queue: QueueConfig::default(),
            close_timeout: Duration::from_secs(5),
            events: EventHook(None),
        }
    }
}

impl WorkerConfig {
    /// The default settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// The link settings of the server and the clients. The harness sets the job name and the worker name itself.
    pub fn link(mut self, link: LinkConfig) -> Self {
        self.link = link;
        self
    }

    /// The server's settings, apart from those of its links.
    pub fn server(mut self, server: ServerConfig) -> Self {
        self.server = server;
        self
    }

    /// The settings of the client to each other worker, apart from its name, those of its link and its queue timeout.
    ///
    /// Turn [`trust_refusals`](ClientConfig::trust_refusals) on to notice a killed worker without a timeout.
    pub fn client(mut self, client: ClientConfig) -> Self {
        self.client = client;
        self
    }

    /// The settings of the transport's queue for each task, which holds tuples that are still encoded.
    pub fn queue(mut self, queue: QueueConfig) -> Self {
        self.queue = queue;
        self
    }

    /// How long an ending worker tries to tell the others. Default: 5 s. It takes this long only if one cannot be
    /// reached.
    pub fn close_timeout(mut self, timeout: Duration) -> Self {
        self.close_timeout = timeout.min(FOREVER);
        self
    }

    /// Calls `hook` for each [`Event`], however often it repeats. The log, through `tracing`, gets five of each kind
    /// at once, and then one a second.
    ///
    /// It runs on one of the worker's threads and holds that up, so it must not wait for the topology. A panic in it
    /// is caught and logged.
    pub fn on_event(mut self, hook: impl Fn(&Event) + Send + Sync + 'static) -> Self {
        self.events = EventHook(Some(Arc::new(hook)));
        self
    }
}

type Callback = dyn Fn(&Event) + Send + Sync;

#[derive(Clone)]
pub struct EventHook(Option<Arc<Callback>>);

impl EventHook {
    pub fn call(&self, event: &Event) {
        self.0.iter().for_each(|hook| hook(event));
    }
}

impl fmt::Debug for EventHook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.0.is_some() { "<function>" } else { "None" })
    }
}

/// What happens when a bolt's [`execute`](crate::harness::Bolt::execute) returns an error. Set it with
/// [`on_error`](crate::harness::BoltBuilder::on_error).
///
/// A panic, or an error in any other call, stops the topology under every policy.
///
/// ```
/// use std::time::Duration;
/// use taskwire::harness::ErrorPolicy;
///
/// let reconnect = ErrorPolicy::restart(5, Duration::from_secs(1));
/// assert_ne!(reconnect, ErrorPolicy::default());
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ErrorPolicy(pub(in crate::harness) OnError);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum OnError {
    #[default]
    Stop,
    FailTuple,
    Restart {
        limit: u64,
        pause: Duration,
    },
}

impl ErrorPolicy {
    /// Stops the topology. This is the default.
    pub fn stop() -> Self {
        Self(OnError::Stop)
    }

    /// Fails the tuple, and goes on with the next. No spout replays an untracked tuple, so that one is dropped.
    /// A tracked one stops a topology that has no ackers.
    pub fn fail_tuple() -> Self {
        Self(OnError::FailTuple)
    }

    /// Fails the tuple, cleans the bolt up, waits for `pause`, and makes and prepares a new one.
    ///
    /// Each task does so at most `limit` times in its life, and its next error stops the topology. An error in the
    /// new bolt's `prepare` takes another restart. Queued tuples are kept, and those that the old bolt held time out.
    pub fn restart(limit: u64, pause: Duration) -> Self {
        Self(OnError::Restart { limit, pause: pause.min(FOREVER) })
    }
}
