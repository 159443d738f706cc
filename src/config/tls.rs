use crate::address::{Address, Form};
use crate::error::Error;
use rustls::pki_types::ServerName;
use std::sync::Arc;

/// A client's TLS settings, for [`ClientConfig::tls`](crate::ClientConfig::tls). Make it from an
/// `Arc<`[`rustls::ClientConfig`]`>`.
#[derive(Clone, Debug)]
#[must_use]
pub struct ClientTls {
    pub(crate) rustls: Arc<rustls::ClientConfig>,
    server_name: Option<String>,
}

impl From<Arc<rustls::ClientConfig>> for ClientTls {
    fn from(rustls: Arc<rustls::ClientConfig>) -> Self {
        Self { rustls, server_name: None }
    }
}

impl ClientTls {
    /// The DNS name or IP address that the server's certificate has to be valid for. Default: the host that is
    /// dialled.
    pub fn server_name(mut self, name: &str) -> Self {
        self.server_name = Some(name.into());
        self
    }

    pub(crate) fn server_name_at(&self, address: &Address) -> Result<ServerName<'static>, Error> {
        let name = match (&self.server_name, &address.0) {
            (Some(name), _) => name,
            (None, Form::Name(name)) => name.rsplit_once(':').map_or(name.as_str(), |(host, _)| host),
            (None, Form::Scoped(ip, ..)) => return Ok((*ip).into()),
            (None, Form::Literal(address)) => return Ok(address.ip().into()),
        };
        ServerName::try_from(name.to_owned())
            .map_err(|_| Error::invalid_setting("server_name", format!("{name:?} is not a DNS name or an IP address")))
    }
}

/// A server's TLS settings, for [`ServerConfig::tls`](crate::ServerConfig::tls). Make it from an
/// `Arc<`[`rustls::ServerConfig`]`>`.
#[derive(Clone, Debug)]
#[must_use]
pub struct ServerTls {
    pub(crate) rustls: Arc<rustls::ServerConfig>,
}

impl From<Arc<rustls::ServerConfig>> for ServerTls {
    fn from(rustls: Arc<rustls::ServerConfig>) -> Self {
        Self { rustls }
    }
}

impl ServerTls {
    pub(super) fn check(&self) -> Result<(), Error> {
        match rustls::ServerConnection::new(self.rustls.clone()) {
            Ok(_) => Ok(()),
            Err(error) => Err(Error::invalid_setting("tls", error.to_string())),
        }
    }
}
