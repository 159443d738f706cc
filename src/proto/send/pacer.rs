//! Whether a message leaves at once, or gathers with those that follow.
//!
//! | Traffic | What happens |
//! |---|---|
//! | Lone messages, however frequent | Each leaves at once. |
//! | A burst | The same, with whatever has gathered while the previous write was under way. |
//! | Bursts that keep the connection writing: a *stream* | It leaves when a frame is full, or after the `gather` time. |
//!
//! Many short exchanges can look like a stream, and gathering would then hold up the very answers that their senders
//! wait for. Only trying tells the two apart: a real stream keeps its rate. Each time that the rate collapses instead,
//! the pause before the next try doubles.

use crate::stats::Traffic;
use crate::wire::FRAME_TARGET;
use std::time::{Duration, Instant};

/// Traffic is watched for this fraction of the gather time before it counts as a stream.
const WATCH_DIVISOR: u32 = 4;
/// The longest pause between tries, in gather times. Senders that wait for answers lose about one part in this many.
const LONGEST_PAUSE: u32 = 128;

pub(super) struct Pacer {
    gather: Duration,
    mode: Mode,
    /// What has been written since `since`.
    written: Traffic,
    since: Option<Instant>,
    /// The bytes that the last whole period brought, for each gather time.
    rate: u64,
    pause: Duration,
    next_try: Option<Instant>,
}

#[derive(Clone, Copy)]
enum Mode {
    AtOnce {
        writes: u64,
        lone_messages: u64,
        is_crowded: bool,
    },
    /// It stays one for as long as each gather time brings `least` bytes.
    Stream {
        least: u64,
        is_proven: bool,
    },
}

const AT_ONCE: Mode = Mode::AtOnce { writes: 0, lone_messages: 0, is_crowded: false };

impl Pacer {
    pub fn new(gather: Duration) -> Self {
        Self { gather, mode: AT_ONCE, written: Traffic::default(), since: None, rate: 0, pause: gather, next_try: None }
    }

    pub fn is_streaming(&self) -> bool {
        matches!(self.mode, Mode::Stream { .. })
    }

    /// The bytes that a stream brings in one gather time.
    pub fn stream_rate(&self) -> Option<u64> {
        self.is_streaming().then_some(self.rate)
    }

    /// A message has come after a quiet spell.
    pub fn on_lone_message(&mut self) {
        if let Mode::AtOnce { lone_messages, .. } = &mut self.mode {
            *lone_messages += 1;
        }
    }

    /// So many channels have data that the connection is busy, however seldom it gets round to a write.
    pub fn on_crowd(&mut self) {
        if let Mode::AtOnce { is_crowded, .. } = &mut self.mode {
            *is_crowded = true;
        }
    }

    /// The connection has taken `data`. Returns when it has to look again, if senders will not ask.
    pub fn on_write(&mut self, data: Traffic, was_for_timer: bool, now: Instant) -> Option<Instant> {
        if self.gather.is_zero() {
            return None;
        }
        self.written += data;
        let elapsed = now.saturating_duration_since(*self.since.get_or_insert(now));
        let per_gather = || (self.written.bytes as f64 * self.gather.div_duration_f64(elapsed)) as u64;
        let next = match &mut self.mode {
            Mode::AtOnce { writes, lone_messages, is_crowded } => {
                *writes += u64::from(data.messages > 0);
                // The first write of a burst comes after a pause of any length, so it takes two more to show a rate.
                let is_busy = *writes > 2 && elapsed < self.gather || self.written.bytes >= 2 * FRAME_TARGET as u64;
                let is_stream = (is_busy || *is_crowded) && 2 * *lone_messages < self.written.messages.max(*writes);
                (elapsed >= self.gather / WATCH_DIVISOR).then(|| match self.next_try {
                    // Full frames go without the timer, so a stream that fills them holds nobody up.
                    next_try if is_stream && next_try.is_none_or(|time| now >= time) => {
                        Mode::Stream { least: (per_gather() / 4 * 3).clamp(1, FRAME_TARGET as u64), is_proven: false }
                    }
                    _ => AT_ONCE,
                })
            }
            Mode::Stream { .. } if elapsed < self.gather => None,
            &mut Mode::Stream { least, .. } if per_gather() >= least => {
                self.pause = self.gather;
                Some(Mode::Stream { least, is_proven: true })
            }
            &mut Mode::Stream { is_proven, .. } => {
                if was_for_timer && data.messages > 0 && !is_proven {
                    self.next_try = Some(now + self.pause);
                    self.pause = (self.pause * 2).min(self.gather * LONGEST_PAUSE);
                }
                Some(AT_ONCE)
            }
        };
        if let Some(mode) = next {
            self.rate = per_gather();
            (self.mode, self.written, self.since) = (mode, Traffic::default(), Some(now));
        }
        self.is_streaming().then(|| now + self.gather)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GATHER: Duration = Duration::from_millis(1);
    const WRITE: Duration = Duration::from_micros(40);

    fn messages(count: u64) -> Traffic {
        Traffic { messages: count, bytes: 100 * count }
    }

    /// Runs a sender for a second, and returns for how many writes the timer was needed. `per_gather` is what it sends
    /// when nothing is written for a whole gather time.
    fn timed_writes(pacer: &mut Pacer, per_write: u64, per_gather: u64) -> u64 {
        let (start, mut timed) = (Instant::now(), 0);
        let (mut now, mut timer) = (start, None);
        while now < start + Duration::from_secs(1) {
            if per_write == 1 {
                pacer.on_lone_message();
            }
            now = timer.unwrap_or(now + WRITE);
            timed += u64::from(timer.is_some());
            timer =
                pacer.on_write(messages(if timer.is_some() { per_gather } else { per_write }), timer.is_some(), now);
        }
        timed
    }

    #[test]
    fn lone_messages_never_gather() {
        assert_eq!(timed_writes(&mut Pacer::new(GATHER), 1, 25), 0);
    }

    #[test]
    fn nothing_gathers_when_the_time_is_zero() {
        assert_eq!(timed_writes(&mut Pacer::new(Duration::ZERO), 40, 1000), 0);
    }

    #[test]
    fn a_sender_that_keeps_its_rate_gathers_for_good() {
        assert!(timed_writes(&mut Pacer::new(GATHER), 40, 1000) >= 999);
    }

    #[test]
    fn senders_that_wait_for_their_answers_are_seldom_held_up() {
        assert!((1..20).contains(&timed_writes(&mut Pacer::new(GATHER), 10, 10)));
    }
}
