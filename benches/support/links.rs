//! One-way links over loopback: taskwire, and the bare socket that it is measured against.

use std::hint::black_box;
use std::io::{BufRead, BufReader, BufWriter, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};
use taskwire::{
    AsyncClient, Channel, ClientConfig, Context, Delivery, LinkConfig, QueueConfig, Server, ServerConfig, TaskId,
    TaskQueue,
};

pub const BARE_BUFFER: usize = 256 * 1024;

pub trait Sender: Send {
    fn send(&mut self, channel: usize, payload: &[u8]);
    /// Pushes out what is held back for batching.
    fn push(&mut self) {}
}

pub trait Receiver {
    /// Waits for messages, looks at each, and returns how many there were.
    fn receive(&mut self) -> usize;

    fn receive_all(&mut self, count: u64) {
        let mut received = 0;
        while received < count {
            received += self.receive() as u64;
        }
    }
}

/// The time from the first of `count` sends, spread over `channels`, until another thread has seen the last.
pub fn flood(
    (sender, receiver): &mut (impl Sender, impl Receiver + Send),
    channels: usize,
    size: usize,
    count: u64,
) -> Duration {
    let payload = vec![7; size];
    time_delivery(receiver, count, || {
        for _ in 0..count / channels as u64 {
            (0..channels).for_each(|channel| sender.send(channel, &payload));
        }
        sender.push();
    })
}

/// The time from the start of `send` until another thread has seen `count` messages.
pub fn time_delivery(receiver: &mut (impl Receiver + Send), count: u64, send: impl FnOnce()) -> Duration {
    let started = Instant::now();
    thread::scope(|scope| {
        scope.spawn(|| receiver.receive_all(count));
        send();
    });
    started.elapsed()
}

/// A server that keeps its sessions on TCP, as between two hosts.
pub fn bind(context: &Context) -> Server {
    bind_with(context, ServerConfig::new())
}

fn bind_with(context: &Context, config: ServerConfig) -> Server {
    context.bind_with("127.0.0.1:0", config.link(LinkConfig::new().shared_memory(false))).unwrap()
}

/// Two contexts, as two workers would have, and one connection between them.
pub struct Workers {
    pub server: Server,
    pub client: AsyncClient,
}

impl Workers {
    pub fn new() -> Self {
        Self::with(ServerConfig::new(), ClientConfig::new())
    }

    pub fn with(server: ServerConfig, client: ClientConfig) -> Self {
        let server = bind_with(&Context::new().unwrap(), server);
        let client = Context::new().unwrap().connect_async_with(server.local_addr(), client).unwrap();
        Self { server, client }
    }

    /// `relay` is given the server's address, and returns the one to dial.
    pub fn through(relay: impl FnOnce(SocketAddr) -> SocketAddr) -> Self {
        let server = bind(&Context::new().unwrap());
        Self { client: Context::new().unwrap().connect_async(relay(server.local_addr())).unwrap(), server }
    }

    pub fn link(&self, task: TaskId, channels: usize) -> (Vec<Channel>, TaskQueue) {
        self.link_with(task, channels, QueueConfig::new())
    }

    pub fn link_with(&self, task: TaskId, channels: usize, queue: QueueConfig) -> (Vec<Channel>, TaskQueue) {
        let open = |source| self.client.channel(TaskId(source), task).unwrap();
        ((0..channels as u32).map(open).collect(), self.server.register_queue_with(task, queue).unwrap())
    }
}

pub fn taskwire(channels: usize) -> (Vec<Channel>, TaskQueue) {
    Workers::new().link(TaskId(0), channels)
}

impl Sender for Vec<Channel> {
    #[inline]
    fn send(&mut self, channel: usize, payload: &[u8]) {
        self[channel].send(payload).unwrap();
    }
}

impl Receiver for TaskQueue {
    fn receive(&mut self) -> usize {
        look_at(self.recv().unwrap())
    }
}

/// Touches each message of a batch, and returns how many there are.
pub fn look_at(delivery: Delivery) -> usize {
    let Delivery::Batch(batch) = delivery else { panic!("expected a batch, got {delivery:?}") };
    batch.iter().for_each(|payload| _ = black_box(payload[0]));
    batch.len()
}

/// A blocking socket with a length before each message: no channels, no checksum, no flow control and no replay.
pub fn bare_tcp() -> (BufWriter<TcpStream>, BufReader<TcpStream>) {
    let (sending, receiving) = sockets();
    (BufWriter::with_capacity(BARE_BUFFER, sending), BufReader::with_capacity(BARE_BUFFER, receiving))
}

/// The sending and the receiving end of a connection.
pub fn sockets() -> (TcpStream, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let sending = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    sending.set_nodelay(true).unwrap();
    (sending, listener.accept().unwrap().0)
}

impl<W: Write + Send> Sender for BufWriter<W> {
    #[inline]
    fn send(&mut self, _: usize, payload: &[u8]) {
        self.write_all(&(payload.len() as u32).to_le_bytes()).unwrap();
        self.write_all(payload).unwrap();
    }

    fn push(&mut self) {
        self.flush().unwrap();
    }
}

impl Receiver for BufReader<TcpStream> {
    fn receive(&mut self) -> usize {
        look_at_buffered(self)
    }
}

/// Waits for messages with a length before each, touches them where they lie, and returns how many there were.
pub fn look_at_buffered(reader: &mut impl BufRead) -> usize {
    let buffered = reader.fill_buf().unwrap();
    let (mut rest, mut count) = (buffered, 0);
    while let Some((len, after)) = rest.split_first_chunk()
        && let Some((payload, after)) = after.split_at_checked(u32::from_le_bytes(*len) as usize)
    {
        black_box(payload[0]);
        (rest, count) = (after, count + 1);
    }
    let used = buffered.len() - rest.len();
    reader.consume(used);
    if count == 0 {
        // This message straddles two reads.
        let mut len = [0; 4];
        reader.read_exact(&mut len).unwrap();
        std::io::copy(&mut reader.take(u32::from_le_bytes(len).into()), &mut std::io::sink()).unwrap();
    }
    count.max(1)
}
