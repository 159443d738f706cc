//! Decides when a client compresses: while its link is the bottleneck, and while that raises its rate.
//!
//! The evidence is the server's acknowledgements, which do not wait for any consumer. One that takes longer than a round
//! trip shows that the link was busy meanwhile. A socket that blocks would not do: a proxy can take a whole window
//! without blocking, and loopback blocks whenever its reader is not running.

use crate::pool::BufferPool;
use crate::wire::{EncodedFrame, Seq, compress};
use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// A frame becomes a probe once this much data and time lie between it and the last.
const PROBE_BYTES: u64 = 64 * 1024;
const PROBE_GAP: Duration = Duration::from_millis(1);
/// After this long a frame's worth of data will do, since a slow link's window can be smaller than `PROBE_BYTES`.
const LONGEST_PROBE_GAP: Duration = Duration::from_millis(5);
/// Each decision rests on at least this much time.
const PERIOD: Duration = Duration::from_millis(20);
/// In bytes a second. One core compresses little faster than this.
const FASTEST_LINK: f64 = 400e6;
/// A link is the bottleneck if it is known to be busy for this share of a period.
const BUSY_SHARE: f64 = 0.75;
/// Compression has to raise the rate by this factor, in at least one of so many periods in a row.
const LEAST_GAIN: f64 = 1.1;
const MOST_MISSES: u32 = 3;
/// After so many periods the link is measured without compression again, since it may have become faster.
const LONGEST_SPELL: u32 = 100;
/// The most periods between two attempts that gain nothing.
const LONGEST_PAUSE: u32 = 256;
/// A shorter frame saves too little.
const SHORTEST_FRAME: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mode {
    Plain { pause: u32 },
    Compressing { plain_rate: f64, periods: u32, misses: u32 },
}

/// A frame whose acknowledgement is asked for and timed.
struct Probe {
    seq: Seq,
    sent_at: Instant,
    /// The plain bytes since the probe before it.
    bytes: u64,
}

struct Period {
    began: Instant,
    last_ack: Instant,
    busy: Duration,
    bytes: u64,
}

pub(super) struct Compression {
    mode: Mode,
    last_pause: u32,
    round_trip: Duration,
    unprobed: u64,
    last_probe: Instant,
    probes: VecDeque<Probe>,
    period: Option<Period>,
}

impl Compression {
    pub fn new(now: Instant) -> Self {
        Self {
            mode: Mode::Plain { pause: 0 },
            last_pause: 0,
            round_trip: Duration::MAX,
            unprobed: 0,
            last_probe: now,
            probes: VecDeque::new(),
            period: None,
        }
    }

    /// What to write in place of `frame`, if anything.
    pub fn apply(&self, frame: &EncodedFrame, pool: &BufferPool) -> Option<EncodedFrame> {
        (self.is_on() && frame.wire_len() >= SHORTEST_FRAME).then(|| compress(frame, pool))?
    }

    fn is_on(&self) -> bool {
        matches!(self.mode, Mode::Compressing { .. })
    }

    /// A frame of `len` plain bytes has gone. Says whether its acknowledgement has to be asked for.
    pub fn on_sent(&mut self, seq: Seq, len: usize, now: Instant) -> bool {
        self.unprobed += len as u64;
        let gap = if self.unprobed >= PROBE_BYTES { PROBE_GAP } else { LONGEST_PROBE_GAP };
        let is_probe = self.unprobed >= SHORTEST_FRAME as u64 && now >= self.last_probe + gap;
        if is_probe {
            self.probes.push_back(Probe { seq, sent_at: now, bytes: std::mem::take(&mut self.unprobed) });
            self.last_probe = now;
        }
        is_probe
    }

    /// What is on its way now says nothing about the link, as after a resume.
    pub fn forget_probes(&mut self) {
        self.probes.clear();
        self.period = None;
    }

    pub fn on_round_trip(&mut self, time: Duration) {
        self.round_trip = self.round_trip.min(time);
    }

    pub fn on_ack(&mut self, seq: Seq, now: Instant) {
        while let Some(&Probe { sent_at, bytes, .. }) = self.probes.front().filter(|probe| probe.seq <= seq) {
            self.probes.pop_front();
            self.on_round_trip(now.saturating_duration_since(sent_at));
            match &mut self.period {
                // What this acknowledges was carried before the period.
                None => self.period = Some(Period::new(now)),
                Some(period) if period.began == now => {}
                Some(period) => {
                    period.busy += now.saturating_duration_since(period.last_ack.max(sent_at + self.round_trip));
                    (period.last_ack, period.bytes) = (now, period.bytes + bytes);
                }
            }
        }
        if let Some(period) = self.period.take_if(|period| period.last_ack >= period.began + PERIOD) {
            let (was_on, time) = (self.is_on(), period.last_ack - period.began);
            self.decide(period.bytes as f64 / time.as_secs_f64(), period.busy.div_duration_f64(time));
            if was_on == self.is_on() {
                self.period = Some(Period::new(now));
            } else {
                // Those frames would show how the old mode did.
                self.forget_probes();
            }
        }
    }

    fn decide(&mut self, rate: f64, busy_share: f64) {
        self.mode = match self.mode {
            Mode::Plain { pause: 0 } if busy_share >= BUSY_SHARE && rate < FASTEST_LINK => {
                Mode::Compressing { plain_rate: rate, periods: 0, misses: 0 }
            }
            Mode::Plain { pause } => Mode::Plain { pause: pause.saturating_sub(1) },
            Mode::Compressing { periods: LONGEST_SPELL, .. } => {
                self.last_pause = 0;
                Mode::Plain { pause: 0 }
            }
            Mode::Compressing { plain_rate, periods, misses } => {
                let misses = if rate >= plain_rate * LEAST_GAIN { 0 } else { misses + 1 };
                if misses < MOST_MISSES {
                    Mode::Compressing { plain_rate, periods: periods + 1, misses }
                } else {
                    self.last_pause = (4 * self.last_pause).clamp(2, LONGEST_PAUSE);
                    Mode::Plain { pause: self.last_pause }
                }
            }
        };
    }
}

impl Period {
    fn new(now: Instant) -> Self {
        Self { began: now, last_ack: now, busy: Duration::ZERO, bytes: 0 }
    }
}
