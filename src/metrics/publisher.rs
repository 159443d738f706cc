//! Turns one snapshot after another into changes of counters and gauges.

use super::labels::Values;
use super::table::{self, Metric, Reading};
use crate::{ChannelId, Stats, TaskId};
use metrics::{Label, counter, describe_counter, describe_gauge, gauge};
use std::collections::HashMap;
use std::sync::Arc;
use std::{fmt, mem};

const DEFAULT_LIMIT: usize = 256;

/// Publishes the [`Stats`] of one server or client to the `metrics` recorder. See the [module's guide](super) for an
/// example and the names.
///
/// Dropping it sets its gauges to zero.
pub struct Publisher {
    labels: Vec<Label>,
    tasks: Values,
    peers: Values,
    last: Readings,
}

/// A metric's name, and its `task` or `peer` label if it has one.
type Series = (&'static str, Option<Label>);

/// What a total was read from.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Source {
    Connection,
    Task(TaskId),
    Channel(ChannelId),
}

/// One snapshot, by series.
#[derive(Default)]
struct Readings {
    totals: HashMap<(&'static str, Source), u64>,
    rises: HashMap<Series, u64>,
    gauges: HashMap<Series, f64>,
}

impl Readings {
    fn add<T>(&mut self, last: &Self, metrics: &[Metric<T>], stats: &T, source: Source, label: Option<Label>) {
        for Metric { name, reading, .. } in metrics {
            let series = (*name, label.clone());
            match reading {
                Reading::Total(read) => {
                    let (total, before) = (read(stats), last.totals.get(&(name, source)).copied().unwrap_or(0));
                    // A total that has fallen is of a new client or queue, which started from zero.
                    *self.rises.entry(series).or_default() += total.checked_sub(before).unwrap_or(total);
                    self.totals.insert((name, source), total);
                }
                Reading::Sum(read) => *self.gauges.entry(series).or_default() += read(stats) as f64,
                Reading::Longest(read) => {
                    let Some(time) = read(stats) else { continue };
                    let longest = self.gauges.entry(series).or_default();
                    *longest = longest.max(time.as_secs_f64());
                }
            }
        }
    }
}

impl Publisher {
    /// A publisher whose series all have the label `connection` with this value. No other publisher may have the same
    /// labels at the same time.
    pub fn new(connection: impl Into<String>) -> Self {
        let (tasks, peers) = (Values::new(DEFAULT_LIMIT), Values::new(DEFAULT_LIMIT));
        Self { labels: Vec::new(), tasks, peers, last: Readings::default() }.label("connection", connection)
    }

    /// Adds a label to all its series, such as the job's name. Its key must not be `connection`, `task` or `peer`.
    #[must_use]
    pub fn label(mut self, key: &'static str, value: impl Into<String>) -> Self {
        self.labels.push(Label::new(key, Arc::<str>::from(value.into())));
        self
    }

    /// How many tasks ever get series of their own. Default: 256. The rest are combined under an empty `task`.
    #[must_use]
    pub fn max_tasks(mut self, count: usize) -> Self {
        self.tasks.limit = count;
        self
    }

    /// How many peers' names ever get series of their own. Default: 256. The rest are combined under an empty `peer`.
    #[must_use]
    pub fn max_peers(mut self, count: usize) -> Self {
        self.peers.limit = count;
        self
    }

    /// Raises the counters by what has happened since the last call, and sets the gauges.
    pub fn publish(&mut self, stats: &Stats) {
        if self.last.totals.is_empty() {
            describe(table::CONNECTION);
            describe(table::TASK);
            describe(table::CHANNEL);
            describe(table::PEER);
        }
        let (mut now, last) = (Readings::default(), &self.last);
        let mut task_label = |task: TaskId| Some(Label::new("task", self.tasks.admit(&task.to_string())));
        now.add(last, table::CONNECTION, stats, Source::Connection, None);
        for task in &stats.tasks {
            now.add(last, table::TASK, task, Source::Task(task.task), task_label(task.task));
        }
        for channel in &stats.channels {
            now.add(last, table::CHANNEL, channel, Source::Channel(channel.channel), task_label(channel.target));
        }
        for peer in &stats.peers {
            let label = Label::new("peer", self.peers.admit(peer.peer.name()));
            now.add(last, table::PEER, peer, Source::Connection, Some(label));
        }
        self.advance(now);
    }

    /// No handle is kept, since an exporter that has dropped an idle series no longer reads the old one.
    fn advance(&mut self, mut now: Readings) {
        let labels = |own: &Option<Label>| self.labels.iter().chain(own).cloned().collect::<Vec<_>>();
        for ((name, label), rise) in mem::take(&mut now.rises) {
            counter!(name, labels(&label)).increment(rise);
        }
        let departed = self.last.gauges.keys().filter(|series| !now.gauges.contains_key(series));
        for ((name, label), value) in departed.map(|series| (series, &0.0)).chain(&now.gauges) {
            gauge!(*name, labels(label)).set(*value);
        }
        self.last = now;
    }
}

fn describe<T>(metrics: &[Metric<T>]) {
    for Metric { name, reading, help } in metrics {
        match reading {
            Reading::Total(_) => describe_counter!(*name, *help),
            Reading::Sum(_) | Reading::Longest(_) => describe_gauge!(*name, *help),
        }
    }
}

impl Drop for Publisher {
    fn drop(&mut self) {
        self.advance(Readings::default());
    }
}

impl fmt::Debug for Publisher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Publisher").field("labels", &self.labels).finish_non_exhaustive()
    }
}
