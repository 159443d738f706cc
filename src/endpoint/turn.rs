//! What an endpoint is, and one turn of it.

use crate::clock::Absence;
use crate::config::EventHook;
use crate::event::{LinkChange, LinkEvent};
use crate::peer::Peer;
use crate::proto::session::{Certainty, Want};
use crate::ring::Watch;
use crate::shared::Connection;
use crate::stats::SocketBuffers;
use crate::wake::Wakes;
use crate::wire::{FRAME_TARGET, Offer};
use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Instant;

/// The size of [`Turn::scratch`]. The start of a large frame is copied out of it, so it is small.
pub(crate) const SCRATCH_LEN: usize = 32 * 1024;
/// What one connection may read, and then write, before the others get their turn. Consumers are woken, and
/// acknowledgements read, only between turns.
const BYTES_PER_TURN: usize = FRAME_TARGET;
const CALLS_PER_TURN: usize = 16;

/// A call of the user's event hook, which has to be made on the I/O thread.
pub(crate) type Hook = Box<dyn FnOnce() + Send>;

/// What an endpoint is lent while it runs.
pub(crate) struct Turn<'a> {
    pub now: Instant,
    /// Whether it is a sender's, which only writes. Such a turn has no scratch buffer, and leaves no hooks.
    pub is_write_only: bool,
    pub scratch: &'a mut [u8],
    pub wakes: &'a mut Wakes,
    pub hooks: &'a mut Vec<Hook>,
    /// A whole turn leaves here what its event loop has to look at, since no event will come for it.
    pub watch: Option<Watch>,
}

impl Turn<'_> {
    /// Logs `change`, and tells the user's hook.
    pub fn report(
        &mut self,
        hook: Option<&EventHook>,
        remote: Option<&Peer>,
        peer: Option<SocketAddr>,
        change: LinkChange,
    ) {
        if let Some(hook) = hook.cloned() {
            let event = LinkEvent { peer, remote: remote.cloned(), change: change.clone() };
            self.hooks.push(Box::new(move || hook(&event)));
        }
        self.wakes.call(move || tracing::debug!(?peer, ?change, "link changed"));
    }
}

/// When something wants its next turn.
pub(crate) enum Next {
    /// Its budget ran out. No event will announce the rest.
    Again,
    Wait(Option<Instant>),
    Done,
}

/// The ways to get an endpoint run.
#[derive(Clone)]
pub(crate) struct Wakers {
    /// A turn on its event loop, as soon as possible.
    pub turn: Waker,
    /// The same, but a loop that a consumer has borrowed may wait for that consumer to come back.
    pub turn_unhurried: Waker,
    /// For a client's handles.
    pub connection: Arc<dyn Connection>,
}

/// What a transport knows of the connection that it has just made.
#[derive(Default)]
pub(crate) struct Dialled {
    pub certainty: Certainty,
    pub buffers: SocketBuffers,
    pub offer: Option<Offer>,
}

/// One connection's bytes. It never blocks.
pub(crate) trait Stream: Read + Write {
    /// How many bytes have been written that the peer's host is not known to have, if the system can tell.
    #[cfg_attr(not(feature = "jstorm"), expect(dead_code))]
    fn undelivered(&self) -> Option<usize> {
        None
    }

    /// Takes up a hello's offer as far as it can, or with `None` turns it down. Until it is ready, nothing may be
    /// written, and each turn has to call it again.
    fn answer(&mut self, _: Option<&Offer>, _: &mut Turn<'_>) -> Poll<()> {
        Poll::Ready(())
    }

    /// Whether the bytes go through shared memory.
    fn is_shared(&self) -> bool {
        false
    }
}

/// What an endpoint learns from TLS. After any failure its connection is dropped, unless it then wants to half-close.
#[cfg(feature = "tls")]
pub(crate) enum TlsEvent {
    /// It comes before the connection's first byte, if the peer has a certificate.
    Identified(crate::peer::Identity),
    /// A record failed its integrity check.
    Damaged(crate::reason::LostReason),
    /// Any other failure, which another dial may not repeat.
    Failed(crate::reason::LostReason),
    /// A client's handshake has been refused so often in a row that damage is not the cause.
    Refused(crate::reason::LostReason),
}

/// Its connection runs it when its socket is ready, it is woken or its deadline passes: through [`pump`] if there is a
/// socket, or else through `advance`. Then the connection does what `want` says.
pub(crate) trait Endpoint: Send {
    /// Reads a turn's worth and acts on it. Says whether there may be more.
    fn read(&mut self, stream: &mut dyn Stream, turn: &mut Turn<'_>) -> io::Result<bool>;

    /// Acts on the time, and on a close that a handle has asked for.
    fn advance(&mut self, turn: &mut Turn<'_>);

    /// Writes a turn's worth. Says whether there is more. Bytes that met `WouldBlock` are the first to be offered
    /// again, since TLS may have encrypted them already.
    fn write(&mut self, stream: &mut dyn Stream, turn: &mut Turn<'_>) -> io::Result<bool>;

    /// The dial that [`Want::Dial`] asked for has succeeded.
    fn connected(&mut self, _peer: Option<SocketAddr>, _: Dialled, _: &mut Turn<'_>) {}

    /// The connection has failed and been dropped, or the dial has failed.
    fn disconnected(&mut self, cause: &io::Error, turn: &mut Turn<'_>);

    #[cfg(feature = "tls")]
    fn on_tls(&mut self, _: TlsEvent, _: &mut Turn<'_>) {}

    /// Puts off every deadline by which it judges its peer.
    fn excuse(&mut self, absence: Absence);

    fn want(&self) -> Want;

    /// Whether the connection is past its handshake.
    fn has_session(&self) -> bool;

    fn deadline(&self) -> Option<Instant>;
}

/// Gives `endpoint` one turn on `stream`. Says whether it could go on at once.
pub(crate) fn pump(endpoint: &mut dyn Endpoint, stream: &mut dyn Stream, turn: &mut Turn<'_>) -> io::Result<bool> {
    if turn.is_write_only {
        return endpoint.write(stream, turn);
    }
    // Reading comes first, so that a turn that is late does not mistake the peer for silent.
    let more_to_read = endpoint.read(stream, turn)?;
    endpoint.advance(turn);
    if !turn.hooks.is_empty() {
        // A hook hears of a change before the peer, or a `close` that waits for the last write, can act on it.
        return Ok(true);
    }
    let more_to_write = endpoint.write(stream, turn).inspect_err(|_| {
        // A peer that has hung up may have said why.
        _ = endpoint.read(stream, turn);
    })?;
    Ok(more_to_read || more_to_write)
}

/// Repeats one read or write until it returns 0 or would block. Says whether it stopped for the turn's budget instead.
pub(crate) fn repeat(mut transfer: impl FnMut() -> io::Result<usize>) -> io::Result<bool> {
    let mut bytes = 0;
    for _ in 0..CALLS_PER_TURN {
        match transfer() {
            Ok(0) => return Ok(false),
            Ok(count) => bytes += count,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(false),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
        if bytes >= BYTES_PER_TURN {
            break;
        }
    }
    Ok(true)
}
