//! Collects the library's events, by the thread that logged them.

use std::fmt::{Debug, Write};
use std::sync::Mutex;
use std::thread::{self, ThreadId};
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

static LINES: Mutex<Vec<(ThreadId, String)>> = Mutex::new(Vec::new());

pub fn start(level: Level) {
    // It fails if another test has started it.
    _ = tracing::subscriber::set_global_default(Collector(level));
    // Another test may have reached a line meanwhile, which would then stay disabled.
    tracing::callsite::rebuild_interest_cache();
}

pub fn lines_of(thread: ThreadId) -> Vec<String> {
    LINES.lock().unwrap().iter().filter(|(author, _)| *author == thread).map(|(_, line)| line.clone()).collect()
}

struct Collector(Level);

impl Subscriber for Collector {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        *metadata.level() <= self.0
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = String::new();
        event.record(&mut |field: &Field, value: &dyn Debug| write!(line, "{field}={value:?} ").unwrap());
        LINES.lock().unwrap().push((thread::current().id(), line));
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}
