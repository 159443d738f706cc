//! Two bounded pipes that behave as a TCP connection does, and what can go wrong in them.

use super::Signal;
use crate::clock::Clock;
use crate::endpoint::Stream;
use parking_lot::Mutex;
use std::collections::VecDeque;
use std::io::{self, IoSlice, Read, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// One of a connection's two pipes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the side that dialled.
    ToServer,
    /// From the side that accepted.
    ToClient,
}

impl Direction {
    /// The other pipe.
    #[must_use]
    pub fn reverse(self) -> Self {
        if self == Self::ToServer { Self::ToClient } else { Self::ToServer }
    }
}

/// How a healthy connection carries bytes.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// The time from a write until its bytes can be read.
    pub latency: Duration,
    /// The bytes, written and not yet read, at which a pipe takes no more.
    pub capacity: usize,
    /// If set, each read and write moves a random number of bytes up to this.
    pub longest_transfer: Option<usize>,
}

impl Default for Shape {
    fn default() -> Self {
        Self { latency: Duration::from_millis(1), capacity: 64 * 1024, longest_transfer: None }
    }
}

/// What happens at one place in a pipe. The bytes before it arrive intact.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// Both ends see a reset.
    Cut,
    /// The pipe's reader sees a reset, and its writer hears nothing more.
    HalfOpen,
    /// Nothing more comes out of this pipe, not even its end.
    BlackHole,
    /// These bits of the next byte are inverted.
    Flip(u8),
    /// The rest is held up for this long.
    Delay(Duration),
}

/// A fault that waits for its place.
#[derive(Clone, Copy, Debug)]
pub struct Trap {
    /// The pipe that it lies in.
    pub direction: Direction,
    /// How many more bytes pass first.
    pub after: usize,
    /// What happens then.
    pub fault: Fault,
}

enum Packet {
    Bytes(usize),
    Fin,
    Reset,
}

#[derive(Default)]
struct Pipe {
    /// The first `arrived` can be read, and the rest belong to the packets in flight.
    bytes: VecDeque<u8>,
    arrived: usize,
    in_flight: VecDeque<(Instant, Packet)>,
    held_until: Option<Instant>,
    written: usize,
    /// Each with the value of `written` at which it springs.
    traps: Vec<(usize, Fault)>,
    next_flip: u8,
    /// Once the pipe is severed, the bytes that it has taken since. They fill it as unacknowledged ones would.
    swallowed: Option<usize>,
    is_shut: bool,
    fin_arrived: bool,
    reset_arrived: bool,
    /// `None` once the socket that reads it is dropped.
    reader: Option<Signal>,
    writer_waits: bool,
}

pub(crate) struct Pipes {
    pipes: [Pipe; 2],
    /// Whether nothing arrives for now.
    is_partitioned: bool,
    shape: Shape,
    clock: Clock,
    random: fastrand::Rng,
}

impl Pipes {
    pub fn new(shape: Shape, clock: Clock, seed: u64) -> Self {
        let random = fastrand::Rng::with_seed(seed);
        Self { pipes: Default::default(), is_partitioned: false, shape, clock, random }
    }

    pub fn set_partitioned(&mut self, is_partitioned: bool) {
        self.is_partitioned = is_partitioned;
        self.deliver();
    }

    pub fn set_latency(&mut self, latency: Duration) {
        self.shape.latency = latency;
    }

    fn pipe(&mut self, direction: Direction) -> &mut Pipe {
        &mut self.pipes[direction as usize]
    }

    pub fn written(&self, direction: Direction) -> usize {
        self.pipes[direction as usize].written
    }

    pub fn is_abandoned(&self) -> bool {
        self.pipes.iter().all(|pipe| pipe.reader.is_none())
    }

    pub fn set_trap(&mut self, trap: Trap) {
        let pipe = self.pipe(trap.direction);
        pipe.traps.push((pipe.written + trap.after, trap.fault));
        self.spring_traps(trap.direction);
        self.deliver();
    }

    pub fn clear_traps(&mut self) {
        self.pipes.iter_mut().for_each(|pipe| (pipe.traps, pipe.next_flip) = (Vec::new(), 0));
    }

    fn spring_traps(&mut self, direction: Direction) {
        loop {
            let (now, pipe) = (self.clock.now(), self.pipe(direction));
            let Some(index) = pipe.traps.iter().position(|(at, _)| *at == pipe.written) else { return };
            match pipe.traps.remove(index).1 {
                Fault::Flip(bits) => pipe.next_flip ^= bits,
                Fault::Delay(time) => pipe.held_until = pipe.held_until.max(Some(now + time)),
                Fault::BlackHole => self.sever(direction, None),
                fault @ (Fault::Cut | Fault::HalfOpen) => {
                    self.sever(direction, Some(Packet::Reset));
                    self.sever(direction.reverse(), (fault == Fault::Cut).then_some(Packet::Reset));
                }
            }
        }
    }

    fn sever(&mut self, direction: Direction, last: Option<Packet>) {
        last.into_iter().for_each(|packet| self.send(direction, packet));
        self.pipe(direction).swallowed.get_or_insert(0);
    }

    fn send(&mut self, direction: Direction, packet: Packet) {
        let (due, pipe) = (self.clock.now() + self.shape.latency, self.pipe(direction));
        if pipe.swallowed.is_none() {
            pipe.in_flight.push_back((pipe.held_until.map_or(due, |held| held.max(due)), packet));
        }
    }

    pub fn next_arrival(&self) -> Option<Instant> {
        let dues = self.pipes.iter().filter_map(|pipe| pipe.in_flight.front().map(|(due, _)| *due));
        dues.min().filter(|_| !self.is_partitioned)
    }

    /// Lets the packets that are due arrive.
    pub fn deliver(&mut self) {
        if self.is_partitioned {
            return;
        }
        let now = self.clock.now();
        for direction in [Direction::ToServer, Direction::ToClient] {
            while self.pipe(direction).in_flight.front().is_some_and(|(due, _)| *due <= now)
                && let Some((_, packet)) = self.pipe(direction).in_flight.pop_front()
            {
                let pipe = self.pipe(direction);
                match packet {
                    Packet::Bytes(count) => pipe.arrived += count,
                    Packet::Fin => pipe.fin_arrived = true,
                    Packet::Reset => pipe.reset_arrived = true,
                }
                match &pipe.reader {
                    Some(reader) => reader.raise(),
                    None if pipe.arrived > 0 => self.sever(direction.reverse(), Some(Packet::Reset)),
                    None => {}
                }
            }
        }
    }

    fn transfer_limit(&mut self) -> usize {
        self.shape.longest_transfer.map_or(usize::MAX, |longest| self.random.usize(1..=longest))
    }

    fn read(&mut self, direction: Direction, buffer: &mut [u8]) -> io::Result<usize> {
        let (limit, pipe) = (self.transfer_limit(), self.pipe(direction));
        match pipe.arrived.min(buffer.len()).min(limit) {
            0 if pipe.fin_arrived => Ok(0),
            0 if pipe.reset_arrived => Err(io::ErrorKind::ConnectionReset.into()),
            0 => Err(io::ErrorKind::WouldBlock.into()),
            count => {
                pipe.bytes.read_exact(&mut buffer[..count])?;
                pipe.arrived -= count;
                if std::mem::take(&mut pipe.writer_waits) {
                    self.pipe(direction.reverse()).reader.iter().for_each(Signal::raise);
                }
                Ok(count)
            }
        }
    }

    fn write(&mut self, direction: Direction, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        if self.pipe(direction.reverse()).reset_arrived || self.pipe(direction).is_shut {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        let (limit, capacity, pipe) = (self.transfer_limit(), self.shape.capacity, self.pipe(direction));
        let room = capacity - pipe.bytes.len() - pipe.swallowed.unwrap_or(0);
        if room == 0 {
            pipe.writer_waits = true;
            return Err(io::ErrorKind::WouldBlock.into());
        }
        let to_next_trap = pipe.traps.iter().map(|(at, _)| at - pipe.written).min().unwrap_or(usize::MAX);
        let count = slices.iter().map(|slice| slice.len()).sum::<usize>().min(room).min(limit).min(to_next_trap);
        pipe.written += count;
        if let Some(swallowed) = &mut pipe.swallowed {
            *swallowed += count;
        } else if count > 0 {
            let start = pipe.bytes.len();
            for slice in slices {
                pipe.bytes.extend(&slice[..slice.len().min(start + count - pipe.bytes.len())]);
            }
            pipe.bytes[start] ^= std::mem::take(&mut pipe.next_flip);
            self.send(direction, Packet::Bytes(count));
        }
        self.spring_traps(direction);
        self.deliver();
        Ok(count)
    }
}

/// One end of a connection. It never blocks.
pub struct Socket {
    connection: Arc<Mutex<Pipes>>,
    output: Direction,
}

impl Socket {
    /// `signal` is raised when something arrives, and when there is room after a write was refused.
    pub(super) fn new(connection: &Arc<Mutex<Pipes>>, output: Direction, signal: Signal) -> Self {
        connection.lock().pipe(output.reverse()).reader = Some(signal);
        Self { connection: connection.clone(), output }
    }

    pub(super) fn written(&self) -> usize {
        self.connection.lock().written(self.output)
    }

    /// The peer will hear nothing more from this end.
    pub(super) fn unplug(&self) {
        self.connection.lock().sever(self.output, None);
    }

    pub(super) fn half_close(&self) {
        let mut connection = self.connection.lock();
        if !std::mem::replace(&mut connection.pipe(self.output).is_shut, true) {
            connection.send(self.output, Packet::Fin);
            connection.deliver();
        }
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let mut connection = self.connection.lock();
        let input = connection.pipe(self.output.reverse());
        input.reader = None;
        let last = if input.arrived > 0 { Packet::Reset } else { Packet::Fin };
        connection.send(self.output, last);
        connection.deliver();
    }
}

impl Stream for Socket {}

impl Read for Socket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.connection.lock().read(self.output.reverse(), buffer)
    }
}

impl Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        self.connection.lock().write(self.output, slices)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
