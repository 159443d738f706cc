//! Tells a worker that cannot connect for want of file descriptors from one whose peers are only late.

use crate::harness::model::error::RunError;
use std::time::{Duration, Instant};

const INTERVAL: Duration = Duration::from_millis(100);

/// The transport takes a failed dial or accept for something that passes, and would try for its whole timeout.
pub struct DescriptorWatch {
    /// `None` once the worker has been connected to all others.
    pub next: Option<Instant>,
    was_short: bool,
}

impl DescriptorWatch {
    pub fn new(now: Instant) -> Self {
        Self { next: Some(now + INTERVAL), was_short: false }
    }

    /// Fails if the two descriptors of a connection could not be had twice in a row.
    pub fn check(&mut self, is_connected: bool, now: Instant) -> Result<(), RunError> {
        self.next = self.next.filter(|_| !is_connected);
        if self.next.is_none_or(|due| now < due) {
            return Ok(());
        }
        self.next = Some(now + INTERVAL);
        let shortage = std::io::pipe().err();
        let was_short = std::mem::replace(&mut self.was_short, shortage.is_some());
        shortage.filter(|_| was_short).map_or(Ok(()), |cause| Err(RunError::Descriptors { cause: cause.into() }))
    }
}
