//! One connection, from either end: frames in, frames out, and the deadline of its current stage.

use crate::clock::Absence;
use crate::config::{FOREVER, LinkConfig};
use crate::pool::BufferPool;
use crate::reason::LostReason;
use crate::wire::{
    EncodedFrame, FRAME_TARGET, FrameBuilder, FrameKind, FrameReader, LinkMessage, Options, Recipient, WireError,
};
use std::collections::VecDeque;
use std::io::{self, IoSlice, Read, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// How long to read after a goodbye. Closing with unread input would reset the connection and could lose it.
const FAREWELL: Duration = Duration::from_secs(2);
const SLICES_PER_WRITE: usize = 128;
/// Keeps a peer from asking for heartbeats without pause.
const SHORTEST_HEARTBEAT: Duration = Duration::from_millis(1);

/// What a state machine needs from whatever carries its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Want {
    /// Make a new connection, and report how that went.
    Dial,
    /// Keep reading and writing.
    Traffic,
    /// Shut down writing, and keep reading.
    HalfClose,
    /// Drop the connection, if there is one.
    NoConnection,
    /// Drop the connection and the state machine.
    Exit,
}

pub(crate) struct Link {
    stage: Stage,
    handshake_timeout: Duration,
    silence_timeout: Duration,
    reader: FrameReader,
    last_heard: Instant,
    out: VecDeque<Arc<EncodedFrame>>,
    /// How much of the first frame in `out` has been written.
    written: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Greeting { until: Instant },
    Open,
    Leaving { until: Instant },
}

impl Link {
    pub fn new(config: &LinkConfig, pool: BufferPool, now: Instant) -> Self {
        Self {
            stage: Stage::Greeting { until: now + config.handshake_timeout },
            handshake_timeout: config.handshake_timeout,
            silence_timeout: config.silence_timeout,
            reader: FrameReader::new(pool),
            last_heard: now,
            out: VecDeque::new(),
            written: 0,
        }
    }

    /// How often to speak so as to use up at most `sixths` of a peer's silence timeout.
    pub fn heartbeat_for(silence_timeout: Duration, sixths: u32) -> Duration {
        (silence_timeout.min(FOREVER) * sixths / 6).max(SHORTEST_HEARTBEAT)
    }

    pub fn is_greeting(&self) -> bool {
        matches!(self.stage, Stage::Greeting { .. })
    }

    pub fn is_open(&self) -> bool {
        self.stage == Stage::Open
    }

    /// Whether everything has been written. New frames are built only then, so that they take what has gathered
    /// meanwhile, and so that a peer that does not read cannot make them pile up.
    pub fn is_flushed(&self) -> bool {
        self.out.is_empty()
    }

    pub fn want(&self) -> Want {
        if matches!(self.stage, Stage::Leaving { .. }) && self.is_flushed() { Want::HalfClose } else { Want::Traffic }
    }

    /// Starts this side's half of the stream.
    pub fn send_magic(&mut self) {
        self.send(EncodedFrame::magic());
    }

    /// The handshake is over, and has agreed on `options`.
    pub fn open(&mut self, options: Options) {
        self.reader.agree(options);
        self.stage = Stage::Open;
    }

    pub fn send(&mut self, frame: impl Into<Arc<EncodedFrame>>) {
        self.out.push_back(frame.into());
    }

    pub fn send_messages(&mut self, messages: impl IntoIterator<Item = LinkMessage>) {
        let mut messages = messages.into_iter().peekable();
        while messages.peek().is_some() {
            let mut frame = FrameBuilder::new(FrameKind::Link);
            while frame.len() < FRAME_TARGET
                && let Some(message) = messages.next()
            {
                if matches!(message, LinkMessage::Grant(_, grant) if grant.is_placed) {
                    self.reader.expect_placed();
                }
                frame.link_message(&message);
            }
            self.send(frame.finish());
        }
    }

    /// Says goodbye. From then on input is read and thrown away.
    pub fn leave(&mut self, reason: Option<LostReason>, now: Instant) {
        self.send_messages([LinkMessage::Goodbye(reason)]);
        self.hang_up(now);
    }

    /// Leaves without a goodbye.
    pub fn hang_up(&mut self, now: Instant) {
        self.stage = Stage::Leaving { until: now + FAREWELL };
    }

    pub fn deadline(&self) -> Instant {
        match self.stage {
            Stage::Greeting { until } | Stage::Leaving { until } => until,
            Stage::Open => self.last_heard + self.silence_timeout,
        }
    }

    pub fn excuse(&mut self, absence: Absence) {
        match &mut self.stage {
            Stage::Greeting { until } => absence.extend(until, self.handshake_timeout),
            Stage::Open => absence.shift(&mut self.last_heard),
            Stage::Leaving { until } => absence.extend(until, FAREWELL),
        }
    }

    pub fn check_deadline(&self, now: Instant) -> io::Result<()> {
        let problem = match self.stage {
            _ if now < self.deadline() => return Ok(()),
            Stage::Greeting { .. } => "the handshake timed out",
            Stage::Open => "the peer fell silent",
            Stage::Leaving { .. } => "the peer did not hang up",
        };
        Err(io::Error::new(io::ErrorKind::TimedOut, problem))
    }

    /// Reads once. See [`FrameReader::read`].
    pub fn read(
        &mut self,
        input: &mut dyn Read,
        scratch: &mut [u8],
        now: Instant,
        recipient: &mut impl Recipient,
    ) -> io::Result<Result<usize, WireError>> {
        if matches!(self.stage, Stage::Leaving { .. }) {
            return match input.read(scratch)? {
                0 => Err(io::ErrorKind::UnexpectedEof.into()),
                read => Ok(Ok(read)),
            };
        }
        let read = self.reader.read(input, scratch, recipient)?;
        self.last_heard = now;
        Ok(read)
    }

    /// Writes once. Returns 0 if there is nothing to write.
    pub fn write(&mut self, output: &mut dyn Write) -> io::Result<usize> {
        if self.is_flushed() {
            return Ok(0);
        }
        // A lone message should not pay for setting up the long list.
        let is_small = self.out.len() == 1 && self.out[0].slices().nth(1).is_none();
        let slices: &mut [_] =
            if is_small { &mut [IoSlice::new(&[])] } else { &mut [IoSlice::new(&[]); SLICES_PER_WRITE] };
        let mut skip = self.written;
        let unwritten = self.out.iter().flat_map(|frame| frame.slices()).filter_map(|slice| {
            let skipped = skip.min(slice.len());
            skip -= skipped;
            Some(&slice[skipped..]).filter(|rest| !rest.is_empty())
        });
        let count = slices.iter_mut().zip(unwritten).map(|(slot, slice)| *slot = IoSlice::new(slice)).count();
        let wrote = output.write_vectored(&slices[..count])?;
        if wrote == 0 {
            return Err(io::ErrorKind::WriteZero.into());
        }
        self.written += wrote;
        while let Some(len) = self.out.front().map(|frame| frame.wire_len()).filter(|&len| len <= self.written) {
            self.written -= len;
            self.out.pop_front();
        }
        Ok(wrote)
    }
}

/// Makes bad bytes a reason to drop the connection.
pub(crate) fn invalid_data(error: WireError) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, error)
}
