//! Turns one snapshot after another into changes of counters and gauges.

use super::labels::Values;
use super::table::{self, Metric, Reading};
use crate::{ChannelId, Stats, TaskId};
use metrics::{Label, counter, describe_counter, describe_gauge, gauge};
use std::collections::HashMap;
use std::sync::Arc;
use std::{fmt, mem};

const DEFAULT_LIMIT: usize = 256;
const MICROS_PER_SECOND: u64 = 1_000_000;

/// Publishes the [`Stats`] of one server or client to the `metrics` recorder. The [module](super) has an
/// example.
///
/// Dropping it sets its gauges to zero, and its round trip to NaN.
pub struct Publisher {
    labels: Vec<Label>,
    tasks: Values,
    peers: Values,
    last: Readings,
    /// That of the client in the last snapshot.
    session: Option<u32>,
    /// What each counter has yet to rise by, in its readings' units. Counters hold only whole numbers.
    remainders: HashMap<Series, u64>,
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
    rises: HashMap<Series, Rise>,
    gauges: HashMap<Series, Level>,
}

struct Rise {
    amount: u64,
    /// The amount that makes the counter rise by one.
    unit: u64,
}

struct Level {
    value: f64,
    /// What the gauge is set to when its sources have gone, since a series cannot be deleted.
    afterwards: f64,
}

impl Readings {
    fn add<T>(&mut self, last: &Self, metrics: &[Metric<T>], stats: &T, source: Source, label: Option<Label>) {
        for Metric { name, reading, .. } in metrics {
            let series = (*name, label.clone());
            match reading {
                Reading::Total(read) => self.count(last, series, source, read(stats), 1),
                Reading::TotalTime(read) => {
                    self.count(last, series, source, read(stats).as_micros() as u64, MICROS_PER_SECOND)
                }
                Reading::Sum(read) => *self.gauge(series) += read(stats) as f64,
                Reading::Longest(read) => {
                    let longest = self.gauge(series);
                    *longest = longest.max(read(stats).as_secs_f64());
                }
                Reading::Measured(read) => {
                    let level = read(stats).map(|time| Level { value: time.as_secs_f64(), afterwards: f64::NAN });
                    self.gauges.extend(level.map(|level| (series, level)));
                }
            }
        }
    }

    fn count(&mut self, last: &Self, series: Series, source: Source, total: u64, unit: u64) {
        let before = last.totals.get(&(series.0, source)).copied().unwrap_or(0);
        self.totals.insert((series.0, source), total);
        // A total that has fallen is of a new client or queue, which started from zero.
        self.rises.entry(series).or_insert(Rise { amount: 0, unit }).amount +=
            total.checked_sub(before).unwrap_or(total);
    }

    fn gauge(&mut self, series: Series) -> &mut f64 {
        &mut self.gauges.entry(series).or_insert(Level { value: 0.0, afterwards: 0.0 }).value
    }
}

impl Publisher {
    /// A publisher whose series all have the label `connection` with this value. No other publisher may have the same
    /// labels at the same time.
    pub fn new(connection: impl Into<String>) -> Self {
        let (tasks, peers) = (Values::new(DEFAULT_LIMIT), Values::new(DEFAULT_LIMIT));
        let (labels, last, session, remainders) = Default::default();
        Self { labels, tasks, peers, last, session, remainders }.label("connection", connection)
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
        if mem::replace(&mut self.session, stats.session).is_some_and(|before| Some(before) != stats.session) {
            // Another client has taken its place, and has started from zero.
            self.last.totals.clear();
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
        for (series, Rise { amount, unit }) in mem::take(&mut now.rises) {
            let counter = counter!(series.0, labels(&series.1));
            let remainder = self.remainders.entry(series).or_default();
            counter.increment((*remainder + amount) / unit);
            *remainder = (*remainder + amount) % unit;
        }
        for ((name, label), level) in self.last.gauges.iter().filter(|(series, _)| !now.gauges.contains_key(series)) {
            gauge!(*name, labels(label)).set(level.afterwards);
        }
        for ((name, label), level) in &now.gauges {
            gauge!(*name, labels(label)).set(level.value);
        }
        self.last = now;
    }
}

fn describe<T>(metrics: &[Metric<T>]) {
    for Metric { name, reading, help } in metrics {
        match reading {
            Reading::Total(_) | Reading::TotalTime(_) => describe_counter!(*name, *help),
            Reading::Sum(_) | Reading::Longest(_) | Reading::Measured(_) => describe_gauge!(*name, *help),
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
