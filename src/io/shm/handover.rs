//! How the two ends of a TCP connection come to share memory, between its hello and its welcome.
//!
//! 1. The client binds an abstract Unix socket, and its hello has the [`Offer`].
//! 2. The server sends one datagram there, with its proof, its memory and the other end of a [`Bell`].
//! 3. The client sends its own proof and memory on that.
//! 4. The server rings. From then on all bytes go through the rings.
//!
//! A side that fails at any step closes its Unix socket, and both go on with TCP, where nothing has been read meanwhile.

use super::bell::{Bell, SEND_NOW};
use super::mapping::{Mappings, OwnMemory};
use crate::io::socket::Registrar;
use crate::wire::Offer;
use mio::Interest;
use mio::net::UnixDatagram;
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage};
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net as unix;

/// The length of the ring that a client writes.
pub const CLIENT_RING: usize = 1 << 20;
/// A server sends only notices and acknowledgements.
pub const SERVER_RING: usize = 1 << 16;

const CONTROL_LEN: usize = rustix::cmsg_space!(ScmRights(2));

/// Where the maker of `offer` waits for the server.
pub fn address_of(offer: &Offer) -> io::Result<unix::SocketAddr> {
    unix::SocketAddr::from_abstract_name(format!("taskwire-{:032x}", offer.name))
}

/// Sends `proof` and up to two `files` as one message.
pub fn pass(socket: impl AsFd, proof: u128, files: &[BorrowedFd<'_>]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); CONTROL_LEN];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(files));
    Ok(net::sendmsg(socket, &[IoSlice::new(&proof.to_le_bytes())], &mut control, SEND_NOW).map(drop)?)
}

/// Takes the next message's files, if it has `proof` and as many as expected.
pub fn receive<const N: usize>(socket: impl AsFd, proof: u128) -> io::Result<[OwnedFd; N]> {
    let (mut space, mut bytes) = ([MaybeUninit::uninit(); CONTROL_LEN], [0; size_of::<u128>()]);
    let (mut control, flags) = (RecvAncillaryBuffer::new(&mut space), RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC);
    net::recvmsg(socket, &mut [IoSliceMut::new(&mut bytes)], &mut control, flags)?;
    let files = control.drain().filter_map(|message| match message {
        RecvAncillaryMessage::ScmRights(files) => Some(files),
        _ => None,
    });
    let files = files.flatten().collect::<Vec<_>>().try_into().ok().filter(|_| bytes == proof.to_le_bytes());
    files.ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, "the peer did not pass its proof and its memory"))
}

/// A client that has made an offer.
pub(in crate::io) struct Offered {
    socket: UnixDatagram,
    registrar: Registrar,
    pub offer: Offer,
}

impl Offered {
    pub fn new(client: SocketAddr, server: SocketAddr, registrar: &Registrar) -> io::Result<Self> {
        let mut random = [[0; size_of::<u128>()]; 3];
        getrandom::fill(random.as_flattened_mut()).map_err(|error| io::Error::other(error.to_string()))?;
        let [name, server_proof, client_proof] = random.map(u128::from_le_bytes);
        let offer = Offer { name, server_proof, client_proof, ends: Offer::ends(client, server) };
        let mut socket = UnixDatagram::bind_addr(&address_of(&offer)?)?;
        registrar.register(&mut socket, Interest::READABLE)?;
        Ok(Self { socket, registrar: registrar.clone(), offer })
    }

    /// It fails with `WouldBlock` until the server's datagram has come. A stranger's ends the attempt.
    pub fn answer(&self) -> io::Result<(Mappings, Bell)> {
        let [peer, bell] = self.socket.try_io(|| receive(&self.socket, self.offer.server_proof))?;
        // The datagram is gone, so whatever fails from here on must not look like a reason to wait.
        let answer = || {
            let ((own, file), bell) = (OwnMemory::new(CLIENT_RING)?, Bell::new(bell, &self.registrar)?);
            let mappings = own.join(&peer, SERVER_RING)?;
            pass(bell.socket(), self.offer.client_proof, &[file.as_fd()]).map(|()| (mappings, bell))
        };
        answer().map_err(io::Error::other)
    }
}

impl Drop for Offered {
    fn drop(&mut self) {
        self.registrar.close(&mut self.socket, |_| {});
    }
}

/// A server that has taken an offer up.
pub(in crate::io) struct Accepted {
    own: OwnMemory,
    bell: Bell,
    client_proof: u128,
}

impl Accepted {
    pub fn new(offer: &Offer, registrar: &Registrar) -> io::Result<Self> {
        // Only a process of this host and network namespace can be reached there.
        let client = unix::UnixDatagram::unbound()?;
        client.connect_addr(&address_of(offer)?)?;
        let ((own, file), (near, far)) = (OwnMemory::new(SERVER_RING)?, unix::UnixStream::pair()?);
        let bell = Bell::new(near.into(), registrar)?;
        pass(&client, offer.server_proof, &[file.as_fd(), far.as_fd()])?;
        Ok(Self { own, bell, client_proof: offer.client_proof })
    }

    /// It fails with `WouldBlock` until the client has answered.
    pub fn receive(&self) -> io::Result<OwnedFd> {
        let socket = self.bell.socket();
        socket.try_io(|| receive(socket, self.client_proof)).map(|[file]| file)
    }

    pub fn conclude(self, file: &OwnedFd) -> io::Result<(Mappings, Bell)> {
        let mappings = self.own.join(file, CLIENT_RING)?;
        self.bell.ring().map(|()| (mappings, self.bell))
    }
}
