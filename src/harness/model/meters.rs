//! Users' own counters and gauges.

use super::error::TaskResult;
use super::report::TaskMetrics;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// With these two limits a task's heartbeat always fits in a control message.
pub const MOST_METERS: usize = 100;
pub const LONGEST_METER_NAME: usize = 64;

/// A number that only goes up, and appears in [`TaskMetrics::counters`]. Clones share it, on any thread.
///
/// It comes from [`TaskContext::counter`](crate::harness::TaskContext::counter). The default one belongs to no task,
/// and stands in until `open` or `prepare`.
///
/// ```
/// use taskwire::harness::{Bolt, Collector, Counter, Gauge, TaskContext, TaskResult};
///
/// #[derive(Default)]
/// struct Measure {
///     bytes: Counter,
///     last_length: Gauge,
/// }
///
/// impl Bolt for Measure {
///     type Input = String;
///     type Output = ();
///
///     fn prepare(&mut self, context: &TaskContext) -> TaskResult {
///         (self.bytes, self.last_length) = (context.counter("bytes")?, context.gauge("last length")?);
///         Ok(())
///     }
///
///     fn execute(&mut self, line: String, _: &mut Collector<()>) -> TaskResult {
///         self.bytes.add(line.len() as u64);
///         self.last_length.set(line.len() as f64);
///         Ok(())
///     }
/// }
/// ```
#[derive(Clone, Debug, Default)]
pub struct Counter(Arc<AtomicU64>);

impl Counter {
    /// Adds `amount`. The sum wraps around at 2⁶⁴.
    #[inline]
    pub fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Relaxed);
    }

    /// The sum so far.
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// A number that is set, and appears in [`TaskMetrics::gauges`]. It starts at zero, and is used as a [`Counter`] is.
#[derive(Clone, Debug, Default)]
pub struct Gauge(Arc<AtomicU64>);

impl Gauge {
    /// Replaces the value.
    #[inline]
    pub fn set(&self, value: f64) {
        self.0.store(value.to_bits(), Relaxed);
    }

    /// The latest value.
    pub fn get(&self) -> f64 {
        f64::from_bits(self.0.load(Relaxed))
    }
}

/// Those of one task.
#[derive(Default)]
pub struct Meters {
    counters: BTreeMap<String, Counter>,
    gauges: BTreeMap<String, Gauge>,
}

impl Meters {
    pub fn counter(&mut self, name: &str) -> TaskResult<Counter> {
        find_or_add(&mut self.counters, self.gauges.len(), name)
    }

    pub fn gauge(&mut self, name: &str) -> TaskResult<Gauge> {
        find_or_add(&mut self.gauges, self.counters.len(), name)
    }

    pub fn read_into(&self, metrics: &mut TaskMetrics) {
        metrics.counters = self.counters.iter().map(|(name, counter)| (name.clone(), counter.get())).collect();
        metrics.gauges = self.gauges.iter().map(|(name, gauge)| (name.clone(), gauge.get())).collect();
    }
}

fn find_or_add<M: Clone + Default>(meters: &mut BTreeMap<String, M>, others: usize, name: &str) -> TaskResult<M> {
    if !(1..=LONGEST_METER_NAME).contains(&name.chars().count()) || name.contains(char::is_control) {
        let rule = format!("1 to {LONGEST_METER_NAME} characters, and no control character");
        return Err(format!("the name of a counter or gauge has {rule}, unlike {name:?}").into());
    }
    if !meters.contains_key(name) && meters.len() + others >= MOST_METERS {
        return Err(format!("`{name}` would take the task above {MOST_METERS} counters and gauges").into());
    }
    Ok(meters.entry(name.into()).or_default().clone())
}
