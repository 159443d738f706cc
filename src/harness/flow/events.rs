//! Where a worker's events and warnings go: each event to the user's hook, and a limited number to the log.

use crate::harness::model::config::EventHook;
use crate::harness::model::event::Event;
use crate::log_limit::LogLimit;
use parking_lot::Mutex;
use std::collections::HashMap;
use std::fmt::Display;
use std::mem::{Discriminant, discriminant};
use std::panic::{AssertUnwindSafe, catch_unwind};

pub struct EventSink {
    hook: EventHook,
    limits: Mutex<HashMap<Topic, LogLimit>>,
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
        self.limits.lock().entry(topic).or_default().admit()
    }
}
