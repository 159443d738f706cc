//! Where a worker's events and warnings go: each event to the user's hook, and a limited number to the log.

use crate::harness::model::config::EventHook;
use crate::harness::model::event::Event;
use parking_lot::Mutex;
use std::collections::HashMap;
use std::fmt::Display;
use std::mem::{Discriminant, discriminant};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

/// Each topic is logged this often at once, and then once an interval.
const BURST: u32 = 5;
const INTERVAL: Duration = Duration::from_secs(1);

pub struct EventSink {
    hook: EventHook,
    limits: Mutex<HashMap<Topic, Limit>>,
}

/// A flood of one topic hides no other.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Topic {
    Event(Discriminant<Event>),
    Warning(Warning),
    HookPanic,
}

/// What is logged, and is no event.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Warning {
    StrayMessage,
    LateTuple,
    Cleanup,
}

impl EventSink {
    pub fn new(hook: EventHook) -> Self {
        Self { hook, limits: Mutex::default() }
    }

    pub fn report(&self, event: &Event) {
        match event {
            Event::Checkpointed { .. } => tracing::debug!("{event}"),
            Event::Restored { .. } => tracing::info!("{event}"),
            _ => self.warn(Topic::Event(discriminant(event)), event),
        }
        if catch_unwind(AssertUnwindSafe(|| self.hook.call(event))).is_err()
            && let Some(suppressed) = self.admit(Topic::HookPanic)
        {
            tracing::error!(suppressed, "a worker's event hook panicked");
        }
    }

    pub fn warn_of(&self, kind: Warning, text: &dyn Display) {
        self.warn(Topic::Warning(kind), text);
    }

    fn warn(&self, topic: Topic, text: &dyn Display) {
        if let Some(suppressed) = self.admit(topic) {
            // A cause can quote a tuple, which must not start a line of its own.
            tracing::warn!(suppressed, "{}", text.to_string().replace(char::is_control, " "));
        }
    }

    fn admit(&self, topic: Topic) -> Option<u64> {
        let now = Instant::now();
        self.limits.lock().entry(topic).or_insert(Limit { paid_until: now, suppressed: 0 }).admit(now)
    }
}

/// The transport has one like it, which is not in the public API.
struct Limit {
    /// Each line moves it on by an interval.
    paid_until: Instant,
    suppressed: u64,
}

impl Limit {
    /// If a line may be logged, returns how many were left out before it.
    fn admit(&mut self, now: Instant) -> Option<u64> {
        if self.paid_until > now + (BURST - 1) * INTERVAL {
            self.suppressed += 1;
            return None;
        }
        self.paid_until = self.paid_until.max(now) + INTERVAL;
        Some(std::mem::take(&mut self.suppressed))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_gets_a_burst_and_then_a_line_a_second_that_counts_the_rest() {
        let start = Instant::now();
        let mut limit = Limit { paid_until: start, suppressed: 0 };
        let lines = (0..=2000).filter_map(|millis| limit.admit(start + Duration::from_millis(millis)));
        assert_eq!(Vec::from_iter(lines), [0, 0, 0, 0, 0, 995, 999]);
    }
}
