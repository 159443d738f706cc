//! Takes a connection within one host off TCP and into shared memory. The TCP socket stays open and silent, so that its
//! addresses go on naming the connection.

mod bell;
pub(crate) mod handover;
pub(crate) mod mapping;

use super::service::Readiness;
use super::socket::{Registrar, Socket};
use super::tcp::Layer;
use crate::endpoint::{Endpoint, Stream, Turn, pump};
use crate::proto::session::Want;
use crate::ring::Rings;
use crate::wire::Offer;
use bell::Bell;
use handover::{Listener, unless_blocked};
use mapping::{Allocated, Mappings};
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::task::Poll;

/// The path of one connection after another.
#[derive(Default)]
pub(super) enum Path {
    #[default]
    Tcp,
    /// A client's last connection ended in the middle of its move. The move takes the server one more turn than TCP
    /// does, which may be one too many, so the next dial makes no offer.
    Interrupted,
    /// A client's three steps.
    Offered(Listener, Offer),
    Called(Bell, Offer),
    /// It waits for the bell's first ring or its end, which say where the welcome is.
    Answered(Allocated, Bell),
    /// A server's one step.
    Calling(Bell),
    Shared(Rings<Mappings>, Bell),
}

/// Goes on with TCP.
fn give_up(cause: &io::Error, turn: &mut Turn<'_>) -> Path {
    let cause = cause.to_string();
    turn.wakes.call(move || tracing::debug!(cause, "a connection within this host stays on TCP"));
    Path::Tcp
}

impl Path {
    /// Takes a client as far as it can go without waiting.
    fn answer(self) -> io::Result<Self> {
        Ok(match self {
            Self::Offered(listener, offer) => match unless_blocked(listener.accept())? {
                Some(bell) => {
                    drop(listener);
                    Self::Called(bell, offer).answer()?
                }
                None => Self::Offered(listener, offer),
            },
            Self::Called(bell, offer) => match handover::answer(&bell, &offer)? {
                Some(memory) => Self::Answered(memory, bell),
                None => Self::Called(bell, offer),
            },
            other => other,
        })
    }

    /// The same for a server.
    fn take_up(self, offer: &Offer, registrar: &Registrar) -> io::Result<Self> {
        let Self::Calling(mut bell) = self else { return handover::call(offer, registrar).map(Self::Calling) };
        Ok(match handover::conclude(&mut bell, offer)? {
            Some(mappings) => Self::Shared(Rings::new(mappings), bell),
            None => Self::Calling(bell),
        })
    }

    /// Acts on what has come on the Unix socket, but for a client's answer. Says whether there may be more.
    fn listen(&mut self, turn: &mut Turn<'_>) -> io::Result<bool> {
        if matches!(self, Self::Offered(..) | Self::Called(..)) {
            *self = std::mem::take(self).answer().unwrap_or_else(|error| give_up(&error, turn));
        }
        let (Self::Answered(_, bell) | Self::Shared(_, bell)) = self else { return Ok(false) };
        let has_more = bell.listen();
        if matches!(self, Self::Answered(_, bell) if bell.has_rung() || bell.has_ended()) {
            *self = match std::mem::take(self) {
                Self::Answered(memory, bell) if bell.has_rung() => Self::Shared(Rings::new(memory.confirm()?), bell),
                _ => Self::Tcp,
            };
        }
        if matches!(self, Self::Shared(rings, _) if !rings.memory().are_present()) {
            return Err(io::Error::other("a forked child has no share in its parent's memory"));
        }
        Ok(has_more)
    }
}

impl Layer for Path {
    fn offer(&mut self, socket: &Socket) -> Option<Offer> {
        if matches!(std::mem::take(self), Self::Interrupted) {
            return None;
        }
        // Anywhere else an offer would only take a descriptor for each dial.
        let (own, peer) = socket.ends().ok().filter(|(own, peer)| own.ip() == peer.ip() || is_loopback(peer))?;
        let (listener, offer) = Listener::offer(own, peer, socket.registrar()).ok()?;
        *self = Self::Offered(listener, offer);
        Some(offer)
    }

    fn note(&mut self, ready: Readiness) {
        if let Self::Answered(_, bell) | Self::Shared(_, bell) = self {
            bell.note(ready);
        }
    }

    fn transfer(&mut self, endpoint: &mut dyn Endpoint, socket: &mut Socket, turn: &mut Turn<'_>) -> io::Result<bool> {
        let more_to_hear = !turn.is_write_only && self.listen(turn)?;
        let has_more = pump(endpoint, &mut Carrier { path: self, socket }, turn)?;
        match self {
            Self::Shared(rings, bell) => {
                turn.watch = (!turn.is_write_only).then(|| rings.watch());
                if endpoint.want() == Want::HalfClose {
                    bell.half_close()?;
                }
            }
            _ if endpoint.want() == Want::HalfClose => socket.half_close()?,
            // The welcome came over TCP.
            Self::Offered(..) | Self::Called(..) if endpoint.has_session() => *self = Self::Tcp,
            _ => {}
        }
        Ok(has_more || more_to_hear)
    }

    fn close(&mut self, _: &mut Socket) {
        *self = if matches!(self, Self::Called(..) | Self::Answered(..)) { Self::Interrupted } else { Self::Tcp };
    }
}

fn is_loopback(address: &std::net::SocketAddr) -> bool {
    address.ip().to_canonical().is_loopback()
}

/// Whichever has the connection's bytes at the moment.
struct Carrier<'a> {
    path: &'a mut Path,
    socket: &'a mut Socket,
}

impl Stream for Carrier<'_> {
    fn answer(&mut self, offer: Option<&Offer>, turn: &mut Turn<'_>) -> Poll<()> {
        // A proxy is there for a reason, and makes the two sides see different addresses.
        let is_direct =
            |offer: &&Offer| self.socket.ends().is_ok_and(|(own, peer)| offer.ends == Offer::ends(peer, own));
        let taken = offer.filter(is_direct).map(|it| std::mem::take(self.path).take_up(it, self.socket.registrar()));
        *self.path = taken.unwrap_or(Ok(Path::Tcp)).unwrap_or_else(|error| give_up(&error, turn));
        if matches!(self.path, Path::Calling(_)) { Poll::Pending } else { Poll::Ready(()) }
    }

    fn is_shared(&self) -> bool {
        matches!(self.path, Path::Shared(..))
    }
}

fn ring_if_owed(rings: &mut Rings<Mappings>, bell: &mut Bell) -> io::Result<()> {
    if rings.take_bell() { bell.ring() } else { Ok(()) }
}

impl Read for Carrier<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.path {
            Path::Answered(..) | Path::Shared(..) => self.read_vectored(&mut [IoSliceMut::new(buffer)]),
            _ => self.socket.read(buffer),
        }
    }

    fn read_vectored(&mut self, buffers: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        match self.path {
            Path::Answered(..) => Err(ErrorKind::WouldBlock.into()),
            Path::Shared(rings, bell) => match rings.read(buffers) {
                // The end was seen before this read, so all that the peer wrote has been.
                Err(error) if error.kind() == ErrorKind::WouldBlock && bell.has_ended() => Ok(0),
                // The bytes may hold a goodbye, so a bell that fails ends only a later read.
                read => read.inspect(|_| _ = ring_if_owed(rings, bell)),
            },
            _ => self.socket.read_vectored(buffers),
        }
    }
}

impl Write for Carrier<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        let Path::Shared(rings, bell) = self.path else { return self.socket.write_vectored(slices) };
        // The write that the bell failed for is in the ring, though its caller was told otherwise and may repeat it.
        bell.check()?;
        let written = rings.write(slices)?;
        ring_if_owed(rings, bell).map(|()| written)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
