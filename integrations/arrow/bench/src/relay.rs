//! A slow link.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

const PER_BYTE: Duration = Duration::from_nanos(8);
/// How far it may catch up after oversleeping.
const BURST: Duration = Duration::from_millis(2);

/// Relays one connection to `server`, at 1 Gbit/s in that direction. Returns the address to dial.
pub fn gigabit(server: SocketAddr) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        let (client, server) = (listener.accept().unwrap().0, TcpStream::connect(server).unwrap());
        [&client, &server].iter().for_each(|stream| stream.set_nodelay(true).unwrap());
        thread::scope(|scope| {
            scope.spawn(|| (io::copy(&mut &server, &mut &client), client.shutdown(Shutdown::Write)));
            _ = (pace(&client, &server), server.shutdown(Shutdown::Write));
        });
    });
    address
}

fn pace(mut from: &TcpStream, mut to: &TcpStream) -> io::Result<()> {
    let (mut buffer, mut due) = (vec![0; 64 * 1024], Instant::now());
    while let len @ 1.. = from.read(&mut buffer)? {
        due = due.max(Instant::now() - BURST) + PER_BYTE * len as u32;
        thread::sleep(due.saturating_duration_since(Instant::now()));
        to.write_all(&buffer[..len])?;
    }
    Ok(())
}
