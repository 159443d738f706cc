//! The recorded files, and a socket to play them on.

use crate::decoder::{Frame, HEADER_LEN, MAGIC, body_len, decode};
use crate::support::DEADLINE;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::Instant;

pub const TRAFFIC: &str = include_str!("traffic.hex");
pub const RESERVATION: &str = include_str!("reservation.hex");
pub const RECALL: &str = include_str!("recall.hex");
pub const PAUSE: &str = include_str!("pause.hex");
pub const REFUSAL: &str = include_str!("refusal.hex");
pub const SERVER_CLOSE: &str = include_str!("server_close.hex");
pub const WRONG_JOB: &str = include_str!("wrong_job.hex");
pub const ALL: [&str; 7] = [TRAFFIC, RESERVATION, RECALL, PAUSE, REFUSAL, SERVER_CLOSE, WRONG_JOB];

pub struct Line {
    pub is_from_client: bool,
    pub bytes: Vec<u8>,
    pub frame: Frame,
}

pub fn lines(recording: &str) -> impl Iterator<Item = Line> {
    recording.lines().map(|line| {
        let mut bytes = Vec::new();
        for word in line[1..].split_whitespace() {
            let (digits, times) = word.split_once('*').unwrap_or((word, "1"));
            let once = (0..digits.len()).step_by(2).map(|at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap());
            bytes.extend(once.collect::<Vec<_>>().repeat(times.parse().unwrap()));
        }
        Line { is_from_client: line.starts_with('>'), frame: decode(&bytes), bytes }
    })
}

/// A connection to today's client or server.
pub struct Socket {
    stream: TcpStream,
    /// For the whole connection, since heartbeats would keep a timeout on each read from passing.
    deadline: Instant,
}

impl Socket {
    pub fn new(mut stream: TcpStream) -> Self {
        stream.set_nonblocking(false).unwrap();
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(DEADLINE)).unwrap();
        stream.set_write_timeout(Some(DEADLINE)).unwrap();
        stream.write_all(MAGIC).unwrap();
        Self { stream, deadline: Instant::now() + DEADLINE }
    }

    pub fn write(&mut self, frame: &[u8]) {
        self.stream.write_all(frame).unwrap();
    }

    #[track_caller]
    fn read_bytes(&mut self, len: usize, awaited: &str) -> Vec<u8> {
        assert!(Instant::now() < self.deadline, "timed out waiting for {awaited}");
        let mut bytes = vec![0; len];
        self.stream.read_exact(&mut bytes).unwrap_or_else(|error| panic!("waiting for {awaited}: {error}"));
        bytes
    }

    #[track_caller]
    pub fn read_first(&mut self) -> Frame {
        assert_eq!(self.read_bytes(MAGIC.len(), "the magic"), MAGIC);
        self.read("the handshake")
    }

    #[track_caller]
    pub fn read(&mut self, awaited: &str) -> Frame {
        let header = self.read_bytes(HEADER_LEN, awaited);
        let body = self.read_bytes(body_len(&header), awaited);
        decode(&[header, body].concat())
    }

    /// Ends this side, and returns what the other still sends.
    pub fn hang_up(mut self) -> Vec<Frame> {
        self.stream.shutdown(Shutdown::Write).unwrap();
        let mut rest = Vec::new();
        while self.stream.peek(&mut [0]).is_ok_and(|read| read > 0) {
            rest.push(self.read("the hang-up"));
        }
        rest
    }
}
