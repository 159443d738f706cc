//! How the two ends of a TCP connection come to share memory, between its hello and its welcome.
//!
//! 1. The client binds an abstract Unix socket, and its hello has the [`Offer`].
//! 2. The server connects there, which makes the [`Bell`], and sends its proof.
//! 3. The client sends its own proof, and passes the memory.
//! 4. The server rings. From then on all bytes go through the rings.
//!
//! A side that fails at any step closes its Unix socket, and both go on with TCP, where nothing has been read meanwhile.

use super::bell::Bell;
use super::mapping::{Allocated, Mappings};
use crate::io::socket::Registrar;
use crate::wire::Offer;
use mio::Interest;
use mio::net::{UnixListener, UnixStream};
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net as unix;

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
    Ok(net::sendmsg(socket, &[IoSlice::new(&proof.to_le_bytes())], &mut control, SendFlags::NOSIGNAL).map(drop)?)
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
    files
        .ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, "the peer did not prove itself, or passed no memory"))
}

/// Where a client waits for its server.
pub(in crate::io) struct Listener {
    socket: UnixListener,
    registrar: Registrar,
}

impl Listener {
    pub fn offer(client: SocketAddr, server: SocketAddr, registrar: &Registrar) -> io::Result<(Self, Offer)> {
        let mut random = [[0; size_of::<u128>()]; 3];
        getrandom::fill(random.as_flattened_mut()).map_err(|error| io::Error::other(error.to_string()))?;
        let [name, server_proof, client_proof] = random.map(u128::from_le_bytes);
        let offer = Offer { name, server_proof, client_proof, ends: Offer::ends(client, server) };
        let mut socket = UnixListener::bind_addr(&address_of(&offer)?)?;
        registrar.register(&mut socket, Interest::READABLE)?;
        Ok((Self { socket, registrar: registrar.clone() }, offer))
    }

    /// Only the first caller is heard. If that is a stranger, the server finds nobody there.
    pub fn accept(&self) -> io::Result<Bell> {
        Bell::new(self.socket.accept()?.0, &self.registrar)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.registrar.close(&mut self.socket, |_| {});
    }
}

/// Step 2. Only a process of this host and network namespace can be reached so.
pub(super) fn call(offer: &Offer, registrar: &Registrar) -> io::Result<Bell> {
    let bell = Bell::new(UnixStream::connect_addr(&address_of(offer)?)?, registrar)?;
    pass(bell.socket(), offer.server_proof, &[]).map(|()| bell)
}

/// Step 3, or `None` until the server's proof has come.
pub(super) fn answer(bell: &Bell, offer: &Offer) -> io::Result<Option<Allocated>> {
    let Some([]) = unless_blocked(bell.socket().try_io(|| receive(bell.socket(), offer.server_proof)))? else {
        return Ok(None);
    };
    let memory = Allocated::new()?;
    pass(bell.socket(), offer.client_proof, &memory.files())?;
    Ok(Some(memory))
}

/// Step 4, or `None` until the client has answered.
pub(super) fn conclude(bell: &mut Bell, offer: &Offer) -> io::Result<Option<Mappings>> {
    let Some(files) = unless_blocked(bell.socket().try_io(|| receive(bell.socket(), offer.client_proof)))? else {
        return Ok(None);
    };
    let mappings = Mappings::of_server(&files)?;
    bell.ring().map(|()| Some(mappings))
}

pub(super) fn unless_blocked<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
        outcome => outcome.map(Some),
    }
}
