use super::{KIB, LARGEST_BUFFER, MIB, check_range};
use crate::error::Error;

/// Settings of a [`TaskQueue`](crate::TaskQueue).
#[derive(Clone, Debug)]
#[must_use]
pub struct QueueConfig {
    pub(crate) capacity: usize,
    pub(crate) marks: Option<Marks>,
}

/// Fractions of the capacity.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Marks {
    pub low: f64,
    pub high: f64,
}

impl Default for QueueConfig {
    fn default() -> Self {
        Self { capacity: 4 * MIB, marks: Some(Marks { low: 0.2, high: 0.8 }) }
    }
}

impl QueueConfig {
    /// The default settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// The backlog in bytes that counts as full, from 4 KiB to 1 GiB. Default: 4 MiB.
    ///
    /// The task's busy channels share it as credit above their guaranteed windows. It is no hard limit: what is
    /// already in flight is always accepted.
    pub fn capacity(mut self, bytes: usize) -> Self {
        self.capacity = bytes;
        self
    }

    /// The fractions of the capacity below which the task is released, and above which it is under flow control.
    /// Default: 0.2 and 0.8. They decide [`available`](crate::IConnection::available), and limit nothing.
    pub fn watermarks(mut self, low: f64, high: f64) -> Self {
        self.marks = Some(Marks { low, high });
        self
    }

    /// Never puts the task under flow control, so that `available` stays true. Credit still bounds its memory.
    pub fn without_watermarks(mut self) -> Self {
        self.marks = None;
        self
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        check_range("capacity", self.capacity, 4 * KIB..=LARGEST_BUFFER)?;
        match self.marks {
            Some(Marks { low, high }) if !(0.0 <= low && low < high && high <= 1.0) => Err(Error::invalid_setting(
                "watermarks",
                format!("low {low} and high {high} do not satisfy 0 <= low < high <= 1"),
            )),
            _ => Ok(()),
        }
    }
}
