//! An aligner's settings.

use std::time::Duration;

/// The settings of an [`Aligner`](super::Aligner). Every value is legal.
#[derive(Clone, Debug)]
#[must_use]
pub struct AlignerConfig {
    pub(super) timeout: Option<Duration>,
    pub(super) max_in_flight: usize,
}

impl Default for AlignerConfig {
    fn default() -> Self {
        Self { timeout: None, max_in_flight: 64 << 20 }
    }
}

impl AlignerConfig {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// How long the aligner waits for a checkpoint's other barriers, counted from [`Started`](super::Event::Started).
    /// After that it takes the checkpoint unaligned.
    ///
    /// By default there is no limit, and the aligner then reads a clock only in `recv_timeout`.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// The most bytes of messages that a [`Checkpoint`](super::Checkpoint) may have to store. A larger one is abandoned
    /// as [`TooLarge`](super::Cause::TooLarge). Default: 64 MiB.
    ///
    /// A message counts as its length plus 4 bytes, and each batch or [`Overtaken`](crate::Overtaken) as 128 more. The
    /// buffers that they keep allocated can be [larger](crate::Batch#memory).
    pub fn max_in_flight(mut self, bytes: usize) -> Self {
        self.max_in_flight = bytes;
        self
    }
}
