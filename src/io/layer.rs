//! What may lie between a socket and its endpoint.

use super::socket::Socket;
use crate::address::Address;
use crate::config::{ClientConfig, ServerConfig};
use crate::endpoint::{Endpoint, Turn};
use crate::error::Error;
use std::io;
use std::net::SocketAddr;

/// Changes the bytes of a carrier's connections, one connection after another.
pub(crate) trait Layer: Send {
    /// The next connection is a dialled one, to `peer`.
    fn dialled(&mut self, peer: SocketAddr);

    /// Gives `endpoint` one turn, and shuts down writing if it asks. Says whether it could go on at once.
    fn transfer(&mut self, endpoint: &mut dyn Endpoint, socket: &mut Socket, turn: &mut Turn<'_>) -> io::Result<bool>;

    /// `socket` is about to be closed.
    fn close(&mut self, socket: &mut Socket);
}

#[cfg_attr(not(feature = "tls"), expect(unused_variables))]
pub(crate) fn client_layer(config: &ClientConfig, address: &Address) -> Result<Option<Box<dyn Layer>>, Error> {
    #[cfg(feature = "tls")]
    if let Some(tls) = &config.tls {
        return Ok(Some(Box::new(super::tls::Tls::client(tls, address)?)));
    }
    Ok(None)
}

#[cfg_attr(not(feature = "tls"), expect(unused_variables))]
pub(super) fn server_layer(config: &ServerConfig) -> Option<Box<dyn Layer>> {
    #[cfg(feature = "tls")]
    if let Some(tls) = &config.tls {
        return Some(Box::new(super::tls::Tls::server(tls)));
    }
    None
}
