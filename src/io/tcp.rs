//! TCP as a transport.

use super::connection::Transport;
use super::dial::Dialler;
use super::resolver::Resolver;
use super::service::Readiness;
use super::socket::{Registrar, Socket};
use crate::address::Address;
use crate::clock::Absence;
use crate::config::{ClientConfig, LinkConfig, Protocol, ServerConfig};
use crate::endpoint::{Dialled, Endpoint, Turn, pump};
use crate::error::Error;
use crate::proto::session::Want;
use crate::wire::Offer;
use std::io;
use std::net::SocketAddr;
use std::task::{Poll, Waker, ready};
use std::time::Instant;

/// Lies between one socket after another and their endpoint: TLS, or the way into shared memory.
pub(super) trait Layer: Send {
    /// `socket` has just been dialled.
    fn offer(&mut self, _: &Socket) -> Option<Offer> {
        None
    }

    fn note(&mut self, _: Readiness) {}

    /// Gives `endpoint` one turn, and shuts down writing if it asks. Says whether it could go on at once.
    fn transfer(&mut self, endpoint: &mut dyn Endpoint, socket: &mut Socket, turn: &mut Turn<'_>) -> io::Result<bool>;

    /// `socket` is about to be closed.
    fn close(&mut self, socket: &mut Socket);
}

/// The layer of a connection without TLS.
#[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
fn plain_layer(link: &LinkConfig, protocol: Protocol) -> Option<Box<dyn Layer>> {
    #[cfg(target_os = "linux")]
    if link.shares_memory && protocol.is_native() {
        return Some(Box::<super::shm::Path>::default());
    }
    None
}

pub(crate) struct Tcp {
    socket: Option<Socket>,
    dialler: Option<Dialler>,
    layer: Option<Box<dyn Layer>>,
}

impl Tcp {
    /// `waker` has the connection run when a name has been looked up.
    pub fn dialling(
        address: &Address,
        config: &ClientConfig,
        resolver: Resolver,
        registrar: Registrar,
        waker: Waker,
    ) -> Result<Self, Error> {
        let dialler = Dialler::new(address.clone(), config, resolver, registrar, waker);
        let tcp = Self { socket: None, dialler: Some(dialler), layer: plain_layer(&config.link, config.protocol) };
        #[cfg(feature = "tls")]
        if let Some(tls) = &config.tls {
            return Ok(Self { layer: Some(Box::new(super::tls::Tls::client(tls, address)?)), ..tcp });
        }
        Ok(tcp)
    }

    pub(super) fn accepted(socket: Socket, config: &ServerConfig) -> Self {
        let tcp = Self { socket: Some(socket), dialler: None, layer: plain_layer(&config.link, config.protocol) };
        #[cfg(feature = "tls")]
        if let Some(tls) = &config.tls {
            return Self { layer: Some(Box::new(super::tls::Tls::server(tls))), ..tcp };
        }
        tcp
    }
}

impl Transport for Tcp {
    fn note(&mut self, ready: Readiness) {
        self.socket.iter_mut().for_each(|socket| socket.note(ready));
        self.dialler.iter_mut().for_each(|dialler| dialler.note(ready));
        self.layer.iter_mut().for_each(|layer| layer.note(ready));
    }

    fn dial(&mut self, now: Instant) -> Poll<io::Result<Option<SocketAddr>>> {
        let (socket, address) = ready!(self.dialler.as_mut().ok_or(io::ErrorKind::NotConnected)?.poll(now))?;
        self.socket = Some(socket);
        Poll::Ready(Ok(Some(address)))
    }

    fn dialled(&mut self) -> Dialled {
        let (Some(dialler), Some(socket)) = (&self.dialler, &self.socket) else { return Dialled::default() };
        let offer = self.layer.as_mut().and_then(|layer| layer.offer(socket));
        Dialled { certainty: dialler.certainty(), buffers: socket.buffers(dialler.config()), offer }
    }

    fn excuse(&mut self, absence: Absence) {
        self.dialler.iter_mut().for_each(|dialler| dialler.excuse(absence));
    }

    fn dial_deadline(&self) -> Option<Instant> {
        self.dialler.as_ref()?.deadline()
    }

    fn transfer(&mut self, endpoint: &mut dyn Endpoint, turn: &mut Turn<'_>) -> Option<io::Result<bool>> {
        let socket = self.socket.as_mut()?;
        let has_more = socket.register().and_then(|()| match &mut self.layer {
            Some(layer) => layer.transfer(endpoint, socket, turn),
            None => pump(endpoint, socket, turn).and_then(|has_more| match endpoint.want() {
                Want::HalfClose => socket.half_close().map(|()| has_more),
                _ => Ok(has_more),
            }),
        });
        self.dialler.iter_mut().filter(|_| endpoint.has_session()).for_each(Dialler::prove);
        Some(has_more)
    }

    fn close(&mut self) {
        if let Some(mut socket) = self.socket.take() {
            self.layer.iter_mut().for_each(|layer| layer.close(&mut socket));
        }
    }
}
