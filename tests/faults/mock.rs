//! A peer that follows the test's script rather than the protocol.

use crate::rig::Scoped;
use crate::support::{DEADLINE, KIB, MIB, loopback, wait_until};
use std::cell::OnceCell;
use std::collections::VecDeque;
use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Instant;
use taskwire::internals::BufferPool;
use taskwire::internals::wire::{
    Ask, ChannelNumber, Frame, FrameBuilder, FrameKind, FrameReader, Hello, Limits, LinkMessage, MAGIC, Options,
    Record, Seq, Tenure, Welcome,
};
use taskwire::{AsyncClient, ClientConfig, LostReason, TaskId};

/// Each is for another session.
pub fn hello() -> Hello {
    Hello {
        options: Options::default(),
        job: "".into(),
        epoch: 0,
        worker: "".into(),
        silence_timeout: 10 * DEADLINE,
        connection: 1,
        name: "".into(),
        session: fastrand::u128(..),
        resume: None,
        origin: None,
        offer: None,
    }
}

pub fn welcome() -> Welcome {
    Welcome {
        options: Options::default(),
        incarnation: 1,
        received: Seq(0),
        silence_timeout: 10 * DEADLINE,
        limits: Limits { guaranteed_window: 32 * KIB, max_message_size: 64 * MIB, max_channels: 100 },
    }
}

/// Asks for a place for the session's first channel. A server with room grants it before it reads on.
pub fn ask(target: TaskId) -> Record<'static> {
    Record::Ask(target, Ask { spent: 0, wanted: 1, unfinished: 1, ..Ask::default() })
}

pub fn open(channel: u64, target: TaskId) -> Record<'static> {
    let (source, channel) = (TaskId(channel as u32), ChannelNumber(channel));
    Record::Open { channel, source, target, tenure: Tenure::Leased, credit: 0 }
}

pub fn data_frame(seq: u64, records: &[Record<'_>]) -> Vec<u8> {
    let mut frame = FrameBuilder::data(Seq(seq));
    records.iter().for_each(|record| frame.record(record));
    frame.finish().to_vec()
}

pub fn link_frame(messages: &[LinkMessage]) -> Vec<u8> {
    let mut frame = FrameBuilder::new(FrameKind::Link);
    messages.iter().for_each(|message| frame.link_message(message));
    frame.finish().to_vec()
}

pub struct Listener {
    clients: OnceCell<Scoped>,
    socket: TcpListener,
}

impl Listener {
    pub fn new() -> Self {
        let socket = TcpListener::bind(loopback()).unwrap();
        socket.set_nonblocking(true).unwrap();
        Self { clients: OnceCell::new(), socket }
    }

    /// A real client that dials it, for as long as it exists.
    pub fn client(&self, config: ClientConfig) -> AsyncClient {
        self.clients.get_or_init(Scoped::default).connect_async_with(self.address(), config).unwrap()
    }

    pub fn address(&self) -> SocketAddr {
        self.socket.local_addr().unwrap()
    }

    pub fn try_accept(&self) -> Option<Peer> {
        self.socket.accept().ok().map(|(stream, _)| Peer::on(stream))
    }

    #[track_caller]
    pub fn accept(&self) -> Peer {
        let mut peer = None;
        wait_until("a client dials", || {
            peer = self.try_accept();
            peer.is_some()
        });
        peer.unwrap()
    }
}

pub struct Peer<S = TcpStream> {
    pub stream: S,
    reader: FrameReader,
    frames: VecDeque<(FrameKind, Vec<u8>)>,
    notices: VecDeque<LinkMessage>,
    frames_sent: u64,
}

impl Peer {
    pub fn on(stream: TcpStream) -> Self {
        stream.set_nonblocking(false).unwrap();
        stream.set_read_timeout(Some(DEADLINE)).unwrap();
        stream.set_write_timeout(Some(DEADLINE)).unwrap();
        _ = stream.set_nodelay(true);
        Self::over(stream)
    }

    pub fn connect(server: SocketAddr) -> Self {
        Self::on(TcpStream::connect(server).unwrap())
    }

    /// A client with a new session.
    pub fn join(server: SocketAddr) -> Self {
        let mut peer = Self::connect(server);
        peer.greet(&hello()).unwrap();
        peer
    }
}

impl<S: Read + Write> Peer<S> {
    pub fn over(stream: S) -> Self {
        let reader = FrameReader::new(BufferPool::default());
        Self { stream, reader, frames: VecDeque::new(), notices: VecDeque::new(), frames_sent: 0 }
    }

    /// The other side may already have hung up, which is for the test to find out by reading.
    pub fn write(&mut self, bytes: &[u8]) {
        _ = self.stream.write_all(bytes);
    }

    pub fn say_hello(&mut self, hello: &Hello) {
        self.write(&[&MAGIC[..], &hello.encode().to_vec()].concat());
    }

    pub fn greet(&mut self, hello: &Hello) -> Result<Welcome, LostReason> {
        self.say_hello(hello);
        self.answer()
    }

    /// The server's answer to a hello.
    pub fn answer(&mut self) -> Result<Welcome, LostReason> {
        match self.frame().expect("the server hung up without an answer") {
            (FrameKind::Welcome, body) => Ok(Welcome::decode(&body).unwrap()),
            refusal => {
                self.frames.push_front(refusal);
                Err(self.goodbye())
            }
        }
    }

    /// Answers a client's hello with `frame`.
    pub fn reply(&mut self, frame: &[u8]) {
        assert_eq!(self.frame().expect("the client hung up").0, FrameKind::Hello);
        self.write(&[&MAGIC, frame].concat());
    }

    pub fn admit(&mut self) {
        self.reply(&welcome().encode().to_vec());
    }

    pub fn send(&mut self, records: &[Record<'_>]) {
        self.frames_sent += 1;
        self.write(&data_frame(self.frames_sent, records));
    }

    /// `None` once the other side has hung up.
    pub fn frame(&mut self) -> Option<(FrameKind, Vec<u8>)> {
        while self.frames.is_empty() {
            let read = self.reader.read(&mut self.stream, &mut [0; 4096], &mut |frame: Frame<'_>| {
                self.frames.push_back((frame.kind, frame.body.to_vec()));
                Ok(())
            });
            match read {
                Ok(read) => _ = read.unwrap(),
                Err(error) if is_timeout(&error) => panic!("the other side neither spoke nor hung up"),
                Err(_) => return None,
            }
        }
        self.frames.pop_front()
    }

    /// Skips link messages until `pick` likes one.
    pub fn expect<T>(&mut self, mut pick: impl FnMut(LinkMessage) -> Option<T>) -> T {
        let deadline = Instant::now() + DEADLINE;
        loop {
            if let Some(picked) = std::iter::from_fn(|| self.notices.pop_front()).find_map(&mut pick) {
                return picked;
            }
            assert!(Instant::now() < deadline, "the expected link message never came");
            if let (FrameKind::Link, body) = self.frame().expect("the other side hung up") {
                self.notices.extend(LinkMessage::decode_all(&body).map(Result::unwrap));
            }
        }
    }

    pub fn goodbye(&mut self) -> LostReason {
        self.expect(|message| match message {
            LinkMessage::Goodbye(reason) => reason,
            LinkMessage::Mismatch(mismatch) => Some(LostReason::WrongPeer(format!("{mismatch:?}").into())),
            _ => None,
        })
    }

    #[track_caller]
    pub fn expect_hang_up(&mut self) {
        let deadline = Instant::now() + DEADLINE;
        loop {
            match self.stream.read(&mut [0; 4096]) {
                Ok(0) => return,
                Err(error) if !is_timeout(&error) => return,
                _ => assert!(Instant::now() < deadline, "the connection stayed open"),
            }
        }
    }
}

fn is_timeout(error: &std::io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut)
}
