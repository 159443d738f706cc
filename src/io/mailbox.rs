//! What other threads leave for an event loop.

use super::service::Slot;
use mio::Token;
use std::sync::Arc;

/// How long a loop goes on.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Stop {
    #[default]
    Never,
    WhenIdle,
    Now,
}

#[derive(Default)]
pub(super) struct Mail {
    pub woken: Vec<Token>,
    pub spawned: Vec<(Token, Arc<Slot>)>,
    /// Set by the loop before it sleeps, and cleared by the first to wake it: one system call however many do.
    pub is_asleep: bool,
    /// Keeps the next poll from sleeping.
    pub is_interrupted: bool,
    /// Whether any of it must not wait for a borrower to come back.
    pub is_urgent: bool,
    pub stop: Stop,
}

impl Mail {
    pub fn has_work(&self) -> bool {
        !self.woken.is_empty() || !self.spawned.is_empty()
    }
}
