//! Every metric's name and meaning, and where in the statistics it is read. `docs/operating.md` has the same table.

use crate::{ChannelStats, PeerStats, Stats, TaskStats};
use Reading::{Longest, Measured, Sum, Total, TotalTime};
use std::time::Duration;

pub(super) struct Metric<T> {
    pub name: &'static str,
    pub reading: Reading<T>,
    pub help: &'static str,
}

/// How a metric is read from one source, and how the sources that share a series are combined.
pub(super) enum Reading<T> {
    /// A counter that rises by what all of them have risen.
    Total(fn(&T) -> u64),
    /// Likewise, in whole seconds.
    TotalTime(fn(&T) -> Duration),
    /// A gauge of their sum.
    Sum(fn(&T) -> u64),
    /// A gauge of the longest time, in seconds.
    Longest(fn(&T) -> Duration),
    /// A gauge in seconds that has a single source, and no value unless that has one.
    Measured(fn(&T) -> Option<Duration>),
}

impl<T> Metric<T> {
    const fn new(name: &'static str, reading: Reading<T>, help: &'static str) -> Self {
        Self { name, reading, help }
    }
}

#[rustfmt::skip]
pub(super) const CONNECTION: &[Metric<Stats>] = &[
    Metric::new("taskwire_messages_total", Total(|it| it.messages), "Data messages that a client has taken to send, or that a server has received"),
    Metric::new("taskwire_bytes_total", Total(|it| it.bytes), "Bytes of the data messages"),
    Metric::new("taskwire_saved_bytes_total", Total(|it| it.saved_bytes), "Bytes that compression has spared a client's link"),
    Metric::new("taskwire_queued_bytes", Sum(|it| it.queued_bytes), "Data not yet sent, or not yet consumed"),
    Metric::new("taskwire_borrowed_bytes", Sum(|it| it.borrowed_bytes), "Memory borrowed from the budget"),
    Metric::new("taskwire_connections", Sum(|it| it.connections), "Open connections"),
    Metric::new("taskwire_sessions", Sum(|it| it.sessions), "Live sessions, connected or not"),
    Metric::new("taskwire_shared_memory_sessions", Sum(|it| it.shared_memory_sessions), "Sessions that are connected through shared memory"),
    Metric::new("taskwire_round_trip_seconds", Measured(|it| it.round_trip), "A client's latest heartbeat round trip"),
    Metric::new("taskwire_resumes_total", Total(|it| it.resumes), "Times that a session went on over a new connection"),
    Metric::new("taskwire_pauses_total", Total(|it| it.pauses), "Times that a task was paused, because its queue was nearly full"),
    Metric::new("taskwire_checksum_failures_total", Total(|it| it.checksum_failures), "Frames with a wrong checksum"),
    Metric::new("taskwire_rejected_connections_total", Total(|it| it.rejected_connections), "Connections dropped for a broken rule or a limit"),
    Metric::new("taskwire_accept_failures_total", Total(|it| it.accept_failures), "Times that accept lacked descriptors or memory"),
    Metric::new("taskwire_unknown_messages_total", Total(|it| it.unknown_messages), "JStorm messages of an unknown type"),
    Metric::new("taskwire_discarded_messages_total", Total(|it| it.discarded_messages), "Refused control messages, and JStorm messages with no queue"),
];

#[rustfmt::skip]
pub(super) const TASK: &[Metric<TaskStats>] = &[
    Metric::new("taskwire_task_messages_total", Total(|it| it.messages), "Messages that have arrived for the task"),
    Metric::new("taskwire_task_bytes_total", Total(|it| it.bytes), "Bytes that have arrived for the task"),
    Metric::new("taskwire_task_queued_bytes", Sum(|it| it.queued_bytes), "Data that waits for the consumer"),
    Metric::new("taskwire_task_level_bytes", Sum(|it| it.level), "Queued data that no marker holds back"),
    Metric::new("taskwire_task_capacity_bytes", Sum(|it| it.capacity), "The queue's capacity"),
    Metric::new("taskwire_task_window_bytes", Sum(|it| it.size), "Data that senders may have queued or on the way"),
    Metric::new("taskwire_task_oldest_seconds", Longest(|it| it.oldest), "How long the oldest queued message has waited"),
    Metric::new("taskwire_task_consumed_bytes_per_second", Sum(|it| it.rate), "The consumer's recent rate"),
    Metric::new("taskwire_task_paused", Sum(|it| it.paused.into()), "1 while the task is paused, and otherwise 0"),
    Metric::new("taskwire_task_pauses_total", Total(|it| it.pauses), "Times that the task was paused"),
];

#[rustfmt::skip]
pub(super) const CHANNEL: &[Metric<ChannelStats>] = &[
    Metric::new("taskwire_channels", Sum(|_| 1), "Live channels to the task"),
    Metric::new("taskwire_channel_queued_bytes", Sum(|it| it.queued_bytes), "Data that waits in channels to the task"),
    Metric::new("taskwire_channel_blocked_seconds_total", TotalTime(|it| it.blocked), "Time that channels to the task have spent under backpressure"),
    Metric::new("taskwire_channel_stalled_seconds", Longest(|it| it.stalled), "The longest that a channel to the task has been stuck"),
    Metric::new("taskwire_channel_held_seconds", Longest(|it| it.held_for), "The longest that a marker has been holding a channel to the task"),
];

#[rustfmt::skip]
pub(super) const PEER: &[Metric<PeerStats>] = &[
    Metric::new("taskwire_peer_sessions", Sum(|_| 1), "The peer's live sessions"),
    Metric::new("taskwire_peer_connections", Sum(|it| it.connected.into()), "The peer's sessions that have a connection"),
    Metric::new("taskwire_peer_shared_memory_sessions", Sum(|it| it.shared_memory.into()), "The peer's sessions that are connected through shared memory"),
    Metric::new("taskwire_peer_channels", Sum(|it| it.channels), "The peer's channels"),
    Metric::new("taskwire_peer_borrowed_bytes", Sum(|it| it.borrowed_bytes), "Credit that the peer's channels have borrowed"),
];
