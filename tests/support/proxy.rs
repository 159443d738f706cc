//! A TCP relay on loopback that slows, delays or damages what passes through it. The benchmarks use it too.
#![allow(dead_code, reason = "each program uses its own part")]

use std::io::{Read, Write};
use std::mem::ManuallyDrop;
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

/// The most that the relay reads at once.
const READ_LEN: usize = 64 * 1024;
/// How far a limited rate may catch up after oversleeping.
const CATCH_UP: Duration = Duration::from_millis(2);

/// The address of a relay that passes 1 Gbit/s towards `server`, until the process ends. It holds little, so the sender's
/// socket fills.
pub fn gigabit_link(server: SocketAddr) -> SocketAddr {
    let listener = listen();
    socket2::SockRef::from(&listener).set_recv_buffer_size(READ_LEN).unwrap();
    let proxy = ManuallyDrop::new(Proxy::on(listener));
    proxy.set_target(Some(server));
    proxy.set_faults(Direction::ToServer, Faults { bytes_per_second: Some(125_000_000), ..Faults::default() });
    proxy.address()
}

fn listen() -> TcpListener {
    TcpListener::bind(super::loopback::loopback()).unwrap()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    ToServer,
    ToClient,
}

/// What happens to the bytes of one direction. Offsets count all that was read in that direction, over all
/// connections. One that has just gone by when it is set means the next byte.
#[derive(Clone, Copy, Debug, Default)]
pub struct Faults {
    /// Reads and discards everything, the end of the stream too.
    pub swallow: bool,
    /// Cuts the connection before this byte, once.
    pub cut_at: Option<u64>,
    /// Flips a bit of this byte, once.
    pub flip_at: Option<u64>,
    /// Holds each byte back for this long, without limiting the rate.
    pub delay: Duration,
    pub bytes_per_second: Option<u64>,
    /// Writes at most this many bytes at a time.
    pub fragment: Option<usize>,
}

/// Stops when dropped.
pub struct Proxy {
    address: SocketAddr,
    shared: Arc<Shared>,
}

struct Shared {
    target: Mutex<Option<SocketAddr>>,
    faults: [Mutex<Faults>; 2],
    read: [AtomicU64; 2],
    accepted: AtomicU64,
    links: Mutex<Vec<Arc<[TcpStream; 2]>>>,
    stopped: AtomicBool,
}

impl Proxy {
    pub fn to(target: SocketAddr) -> Self {
        let proxy = Self::without_target();
        proxy.set_target(Some(target));
        proxy
    }

    /// An address that stays the test's own, for a server that does not exist yet.
    pub fn without_target() -> Self {
        Self::on(listen())
    }

    fn on(listener: TcpListener) -> Self {
        let shared = Arc::new(Shared {
            target: Mutex::default(),
            faults: Default::default(),
            read: Default::default(),
            accepted: AtomicU64::new(0),
            links: Mutex::default(),
            stopped: AtomicBool::new(false),
        });
        let proxy = Self { address: listener.local_addr().unwrap(), shared: shared.clone() };
        thread::spawn(move || {
            for client in listener.incoming().take_while(|_| !shared.stopped.load(SeqCst)).flatten() {
                shared.join(client);
            }
        });
        proxy
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Where new connections go. Without a target they are closed at once.
    pub fn set_target(&self, target: Option<SocketAddr>) {
        *self.shared.target.lock().unwrap() = target;
    }

    pub fn set_faults(&self, direction: Direction, faults: Faults) {
        *self.shared.faults[direction as usize].lock().unwrap() = faults;
    }

    /// Flips a bit of the byte that lies `distance` past what has been read, however much is under way.
    pub fn flip_ahead(&self, direction: Direction, distance: u64) {
        let mut faults = self.shared.faults[direction as usize].lock().unwrap();
        faults.flip_at = Some(self.bytes_read(direction) + distance);
    }

    /// Breaks every open connection, and loses what was on its way.
    pub fn cut(&self) {
        self.shared.links.lock().unwrap().drain(..).for_each(|link| sever(&link));
    }

    pub fn connections_accepted(&self) -> u64 {
        self.shared.accepted.load(SeqCst)
    }

    pub fn bytes_read(&self, direction: Direction) -> u64 {
        self.shared.read[direction as usize].load(SeqCst)
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.shared.stopped.store(true, SeqCst);
        // Wakes the accepting thread.
        _ = TcpStream::connect(self.address);
        self.cut();
    }
}

fn sever(link: &[TcpStream; 2]) {
    link.iter().for_each(|stream| _ = stream.shutdown(Shutdown::Both));
}

impl Shared {
    fn join(self: &Arc<Self>, client: TcpStream) {
        self.accepted.fetch_add(1, SeqCst);
        // Held until the link is listed, so that no connection to an old target escapes a later cut.
        let target = self.target.lock().unwrap();
        let Some(Ok(server)) = target.map(TcpStream::connect) else { return };
        let link = Arc::new([client, server]);
        link.iter().for_each(|stream| _ = stream.set_nodelay(true));
        let mut links = self.links.lock().unwrap();
        links.retain(|link| Arc::strong_count(link) > 1);
        links.push(link.clone());
        for direction in [Direction::ToServer, Direction::ToClient] {
            let (shared, link) = (self.clone(), link.clone());
            thread::spawn(move || shared.relay(&link, direction as usize));
        }
    }

    fn relay(&self, link: &[TcpStream; 2], from: usize) {
        let (queue, queued) = mpsc::sync_channel(256);
        thread::scope(|scope| {
            let writer = scope.spawn(|| forward(queued, &link[1 - from]));
            let is_cut = self.read_into(queue, &link[from], from);
            if !writer.join().unwrap() || is_cut {
                sever(link);
            } else if !self.faults[from].lock().unwrap().swallow {
                _ = link[1 - from].shutdown(Shutdown::Write);
            }
        });
    }

    /// Says whether the connection is to be cut.
    fn read_into(&self, queue: mpsc::SyncSender<Parcel>, mut input: &TcpStream, direction: usize) -> bool {
        let (mut buffer, mut busy_until) = (vec![0; READ_LEN], Instant::now());
        loop {
            let len = match input.read(&mut buffer) {
                Ok(0) => return false,
                Ok(len) => len,
                Err(_) => return !self.faults[direction].lock().unwrap().swallow,
            };
            let mut faults = self.faults[direction].lock().unwrap();
            let start = self.read[direction].fetch_add(len as u64, SeqCst);
            let take_due = |offset: &mut Option<u64>| {
                offset
                    .take_if(|offset| *offset < start + len as u64)
                    .map(|offset| offset.saturating_sub(start) as usize)
            };
            take_due(&mut faults.flip_at).inspect(|&at| buffer[at] ^= 0x10);
            let cut = take_due(&mut faults.cut_at);
            let Faults { swallow, delay, bytes_per_second, fragment, .. } = *faults;
            drop(faults);
            let passed = if swallow { 0 } else { cut.unwrap_or(len) };
            for piece in buffer[..passed].chunks(fragment.unwrap_or(usize::MAX)) {
                // The reader keeps the rate, so that the backlog builds up at the sender and not in the queue.
                if let Some(rate) = bytes_per_second {
                    let time = Duration::from_secs_f64(piece.len() as f64 / rate as f64);
                    busy_until = busy_until.max(Instant::now() - CATCH_UP) + time;
                    sleep_until(busy_until);
                }
                if queue.send(Parcel { bytes: piece.to_vec(), due: Instant::now() + delay }).is_err() {
                    return true;
                }
            }
            if cut.is_some() {
                return true;
            }
        }
    }
}

struct Parcel {
    bytes: Vec<u8>,
    due: Instant,
}

/// Says whether everything was written.
fn forward(parcels: mpsc::Receiver<Parcel>, mut output: &TcpStream) -> bool {
    parcels.into_iter().all(|Parcel { bytes, due }| {
        sleep_until(due);
        output.write_all(&bytes).is_ok()
    })
}

fn sleep_until(time: Instant) {
    thread::sleep(time.saturating_duration_since(Instant::now()));
}
