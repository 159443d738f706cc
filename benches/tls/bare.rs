//! rustls on a blocking socket, with a length before each message.

use crate::pki::{Authority, SERVER_NAME};
use crate::support::links::{BARE_BUFFER, Receiver, look_at_buffered, sockets};
use rustls::{ClientConnection, ServerConnection, StreamOwned};
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::net::TcpStream;
use std::thread;

type Sending = BufWriter<StreamOwned<ClientConnection, TcpStream>>;
type Receiving = StreamOwned<ServerConnection, ReadAhead>;

/// Returns once the handshake is done.
pub fn link(authority: &Authority) -> (Sending, Receiving) {
    let (mut near, far) = sockets();
    let mut far = ReadAhead(BufReader::with_capacity(BARE_BUFFER, far));
    let mut client = ClientConnection::new(authority.client(), SERVER_NAME.try_into().unwrap()).unwrap();
    let mut server = ServerConnection::new(authority.server()).unwrap();
    // The default limit would split a full buffer into several system calls.
    client.set_buffer_limit(None);
    thread::scope(|scope| {
        scope.spawn(|| server.complete_io(&mut far).unwrap());
        client.complete_io(&mut near).unwrap();
    });
    (BufWriter::with_capacity(BARE_BUFFER, StreamOwned::new(client, near)), StreamOwned::new(server, far))
}

impl Receiver for Receiving {
    fn receive(&mut self) -> usize {
        look_at_buffered(self)
    }
}

/// By itself, rustls makes at least one system call for each record.
pub struct ReadAhead(BufReader<TcpStream>);

impl Read for ReadAhead {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl Write for ReadAhead {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.get_mut().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.get_mut().flush()
    }
}
