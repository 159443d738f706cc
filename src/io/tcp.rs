//! TCP as a transport.

use super::connection::Transport;
use super::dial::Dialler;
use super::layer::Layer;
use super::resolver::Resolver;
use super::service::Readiness;
use super::socket::{Registrar, Socket};
use crate::address::Address;
use crate::clock::Absence;
use crate::config::{ClientConfig, ServerConfig};
use crate::endpoint::{Dialled, Endpoint, Turn, pump};
use crate::error::Error;
use crate::proto::session::Want;
use std::io;
use std::net::SocketAddr;
use std::task::{Poll, Waker, ready};
use std::time::Instant;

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
        let tcp = Self { socket: None, dialler: Some(dialler), layer: None };
        #[cfg(feature = "tls")]
        if let Some(tls) = &config.tls {
            return Ok(Self { layer: Some(Box::new(super::tls::Tls::client(tls, address)?)), ..tcp });
        }
        Ok(tcp)
    }

    #[cfg_attr(not(feature = "tls"), expect(unused_variables))]
    pub(super) fn accepted(socket: Socket, config: &ServerConfig) -> Self {
        let tcp = Self { socket: Some(socket), dialler: None, layer: None };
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
    }

    fn dial(&mut self, now: Instant) -> Poll<io::Result<Option<SocketAddr>>> {
        let (socket, address) = ready!(self.dialler.as_mut().ok_or(io::ErrorKind::NotConnected)?.poll(now))?;
        self.socket = Some(socket);
        Poll::Ready(Ok(Some(address)))
    }

    fn dialled(&self) -> Dialled {
        let (Some(dialler), Some(socket)) = (&self.dialler, &self.socket) else { return Dialled::default() };
        Dialled { certainty: dialler.certainty(), buffers: socket.buffers(dialler.config()) }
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
