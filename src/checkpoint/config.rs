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

    /// How long a checkpoint is aligned, from its [`Started`](super::Event::Started), before it goes on unaligned.
    ///
    /// By default there is no limit, and the aligner then reads a clock only in `recv_timeout`.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// The most bytes of in-flight messages that a checkpoint may have. Above that it is abandoned as
    /// [`TooLarge`](super::Cause::TooLarge). The default is 64 MiB.
    ///
    /// A message counts as its length plus 4 bytes, and each batch or view as 128 more. They keep their buffers alive,
    /// which can be [larger](crate::Batch).
    pub fn max_in_flight(mut self, bytes: usize) -> Self {
        self.max_in_flight = bytes;
        self
    }
}
