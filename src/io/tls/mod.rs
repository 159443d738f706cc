//! TLS between a socket and any endpoint. The endpoint's handshake deadline runs from the moment of connecting, so it
//! covers this handshake too.

mod failure;
mod stream;

use super::socket::Socket;
use super::tcp::Layer;
use crate::address::Address;
use crate::config::{ClientTls, ServerTls};
use crate::endpoint::{Endpoint, TlsEvent, Turn, pump};
use crate::error::Error;
use crate::proto::session::Want;
use crate::wire::{FrameBuilder, FrameKind, LinkMessage, MAGIC};
use failure::{Failure, Refusals, guarded};
use rustls::pki_types::ServerName;
use rustls::{ClientConnection, ServerConnection};
use std::io::{self, Write};
use std::sync::Arc;
use stream::{Records, Stream};

pub(super) struct Tls {
    side: Side,
    /// The current connection's, from its first turn.
    records: Option<Records>,
}

enum Side {
    Client { config: Arc<rustls::ClientConfig>, name: ServerName<'static>, refusals: Refusals },
    Server(Arc<rustls::ServerConfig>),
}

impl Tls {
    pub fn client(tls: &ClientTls, address: &Address) -> Result<Self, Error> {
        let (config, name) = (tls.rustls.clone(), tls.server_name_at(address)?);
        Ok(Self { side: Side::Client { config, name, refusals: Refusals::default() }, records: None })
    }

    pub fn server(tls: &ServerTls) -> Self {
        Self { side: Side::Server(tls.rustls.clone()), records: None }
    }
}

impl Side {
    fn start(&mut self) -> Result<Records, Failure> {
        let records = guarded(|| match self {
            Self::Client { config, name, refusals } => {
                refusals.dialled();
                let connection = ClientConnection::new(config.clone(), name.clone())?;
                Ok(Records::new(connection.into()))
            }
            Self::Server(config) => Ok(Records::new(ServerConnection::new(config.clone())?.into())),
        });
        records.map_err(Failure::Handshake)
    }

    /// Tells `endpoint`, and a client that does not speak TLS. Returns the cause to drop the connection with.
    fn fail(
        &mut self,
        failure: &Failure,
        endpoint: &mut dyn Endpoint,
        socket: &mut Socket,
        turn: &mut Turn<'_>,
    ) -> io::Error {
        let reason = failure.reason(matches!(self, Self::Server(_)));
        let cause = io::Error::new(io::ErrorKind::InvalidData, reason.clone());
        let mut is_refusal = false;
        match self {
            Self::Client { refusals, .. } => {
                is_refusal = failure.may_be_refusal() && !endpoint.has_session() && refusals.is_one_too_many();
            }
            Self::Server(_) if matches!(failure, Failure::PlainPeer) => {
                let mut goodbye = FrameBuilder::new(FrameKind::Link);
                goodbye.link_message(&LinkMessage::Goodbye(Some(reason.clone())));
                // Nothing has been written yet, so there is room. If the client is gone, a read will say so.
                _ = socket.write(&[&MAGIC[..], &goodbye.finish().to_vec()].concat());
            }
            Self::Server(_) => {}
        }
        let event = match failure {
            _ if is_refusal => TlsEvent::Refused(reason),
            _ if failure.is_damage() => TlsEvent::Damaged(reason),
            _ => TlsEvent::Failed(reason),
        };
        endpoint.on_tls(event, turn);
        cause
    }
}

fn exchange(endpoint: &mut dyn Endpoint, stream: &mut Stream<'_>, turn: &mut Turn<'_>) -> io::Result<bool> {
    let mut has_more = false;
    if stream.records.is_handshaking() {
        has_more = unless_blocked(stream.shake_hands())?;
        if let Some(identity) = stream.records.peer_identity() {
            endpoint.on_tls(TlsEvent::Identified(identity), turn);
        }
    }
    has_more |= pump(endpoint, stream, turn)?;
    // TLS has things of its own to say, also when the endpoint has none.
    unless_blocked(if endpoint.want() == Want::HalfClose { stream.half_close() } else { stream.flush() })?;
    Ok(has_more)
}

/// Says whether the step was done. One that was blocked is tried again at the socket's next event.
fn unless_blocked(step: io::Result<()>) -> io::Result<bool> {
    match step {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(false),
        step => step.map(|()| true),
    }
}

impl Layer for Tls {
    fn transfer(&mut self, endpoint: &mut dyn Endpoint, socket: &mut Socket, turn: &mut Turn<'_>) -> io::Result<bool> {
        let records = match &mut self.records {
            Some(records) => records,
            vacant => vacant.insert(self.side.start().map_err(|why| self.side.fail(&why, endpoint, socket, turn))?),
        };
        let error = match exchange(endpoint, &mut Stream { records, socket }, turn) {
            Err(error) => error,
            has_more => return has_more,
        };
        let Some(failure) = (!turn.is_write_only).then(|| records.take_failure()).flatten() else { return Err(error) };
        let cause = self.side.fail(&failure, endpoint, socket, turn);
        // A server stays until the client hangs up: closing with unread input could lose the alert that says why.
        if endpoint.want() == Want::HalfClose { Ok(true) } else { Err(cause) }
    }

    fn close(&mut self, socket: &mut Socket) {
        if let Some(records) = &mut self.records.take() {
            // An alert or a `close_notify` goes only if it can go at once.
            _ = Stream { records, socket }.half_close();
        }
    }
}
