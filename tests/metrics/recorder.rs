//! A recorder that tests can read.

use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, Recorder, SharedString, Unit};
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

#[derive(Default)]
pub struct Memory {
    /// By text such as `name{connection=server,task=2}`.
    series: Mutex<BTreeMap<String, Arc<AtomicU64>>>,
    /// Each metric's kind and help.
    pub descriptions: Mutex<BTreeMap<String, (&'static str, String)>>,
}

impl Memory {
    /// The series whose text starts with `prefix`, each with the rest of its text.
    pub fn all(&self, prefix: &str) -> Vec<(String, f64)> {
        let (series, descriptions) = (self.series.lock(), self.descriptions.lock());
        let read = |(text, bits): (&String, &Arc<AtomicU64>)| {
            let (kind, bits) = (descriptions[text.split_once('{').unwrap().0].0, bits.load(SeqCst));
            Some((text.strip_prefix(prefix)?.into(), if kind == "gauge" { f64::from_bits(bits) } else { bits as f64 }))
        };
        series.iter().filter_map(read).collect()
    }

    #[track_caller]
    pub fn value(&self, series: &str) -> f64 {
        self.all(series).first().expect(series).1
    }

    /// As an exporter does with series that have been idle.
    pub fn forget(&self) {
        self.series.lock().clear();
    }

    fn register(&self, key: &Key) -> Arc<AtomicU64> {
        let labels: Vec<_> = key.labels().map(|label| format!("{}={}", label.key(), label.value())).collect();
        self.series.lock().entry(format!("{}{{{}}}", key.name(), labels.join(","))).or_default().clone()
    }
}

impl Recorder for Memory {
    fn describe_counter(&self, name: KeyName, _: Option<Unit>, help: SharedString) {
        self.descriptions.lock().insert(name.as_str().into(), ("counter", help.to_string()));
    }

    fn describe_gauge(&self, name: KeyName, _: Option<Unit>, help: SharedString) {
        self.descriptions.lock().insert(name.as_str().into(), ("gauge", help.to_string()));
    }

    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        Counter::from_arc(self.register(key))
    }

    fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::from_arc(self.register(key))
    }

    fn register_histogram(&self, _: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::noop()
    }
}
