//! How many calls an executor makes between two flushes.

use super::emitter::Emitter;
use crate::harness::model::codec::Codec;
use crate::harness::model::error::Stopped;
use std::time::{Duration, Instant};

/// About how long the user's code runs before what it has emitted is sent.
const STRETCH: Duration = Duration::from_micros(500);
const LONGEST_STRIDE: u32 = 2048;

/// Sizes the runs of calls between two flushes by how long calls take, so that the clock is read once a run. Slow code
/// is flushed after every call, and fast code fills its batches.
pub struct Pace {
    stride: u32,
    started: Instant,
}

impl Pace {
    pub fn new() -> Self {
        Self { stride: 1, started: Instant::now() }
    }

    /// Starts a run, and returns how many calls it may have.
    pub fn begin<O: Codec>(&mut self, emitter: &mut Emitter<O>) -> u32 {
        emitter.begin_run();
        if self.stride > 1 {
            emitter.state.ask_for_probe();
        }
        self.started = Instant::now();
        self.stride
    }

    /// Ends the run: publishes its counters, and sends what it has emitted.
    pub fn end<O: Codec>(&mut self, calls: u32, emitter: &mut Emitter<O>) -> Result<(), Stopped> {
        let mut busy = Duration::ZERO;
        if calls > 0 {
            busy = self.started.elapsed().saturating_sub(emitter.blocked);
            let fitting = STRETCH.as_nanos() * u128::from(calls) / busy.as_nanos().max(1);
            // It grows only when it was used up, or a trickle of quick calls would earn a long run of slow ones.
            let longest = LONGEST_STRIDE.min(self.stride.max(2 * calls));
            self.stride = fitting.clamp(1, longest.into()) as u32;
        }
        emitter.publish(busy);
        emitter.flush()
    }
}
