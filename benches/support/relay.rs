//! A slow link on loopback.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

/// A relay that passes 1 Gbit/s towards `server`. It holds little, so the sender's socket fills.
pub fn gigabit_link(server: SocketAddr) -> SocketAddr {
    const BUFFER: usize = 64 * 1024;
    const TIME_PER_BYTE: Duration = Duration::from_nanos(8);
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    socket2::SockRef::from(&listener).set_recv_buffer_size(BUFFER).unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        let (near, far) = (&listener.accept().unwrap().0, &TcpStream::connect(server).unwrap());
        [near, far].iter().for_each(|stream| stream.set_nodelay(true).unwrap());
        thread::scope(|scope| {
            scope.spawn(|| io::copy(&mut &*far, &mut &*near));
            let (mut buffer, mut due) = (vec![0; BUFFER], Instant::now());
            while let Ok(len @ 1..) = (&*near).read(&mut buffer)
                && (&*far).write_all(&buffer[..len]).is_ok()
            {
                // It makes up for oversleeping, but not for time in which it had nothing to carry.
                due = due.max(Instant::now() - Duration::from_millis(2)) + TIME_PER_BYTE * len as u32;
                thread::sleep(due.saturating_duration_since(Instant::now()));
            }
            _ = far.shutdown(Shutdown::Both);
        });
    });
    address
}
