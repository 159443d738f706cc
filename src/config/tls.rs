use crate::address::{Address, Form};
use crate::error::Error;
use rustls::pki_types::ServerName;
use rustls::server::{NoServerSessionStorage, ProducesTickets};
use std::sync::Arc;

/// A client's TLS settings, for [`ClientConfig::tls`](crate::ClientConfig::tls). Make it from an
/// `Arc<`[`rustls::ClientConfig`]`>`.
///
/// This example encrypts the link and verifies the server. `docs/tls.md` shows mutual TLS, which
/// verifies the client too.
///
/// ```
/// use std::sync::Arc;
/// use taskwire::tls::{ClientTls, rustls};
/// use taskwire::{ClientConfig, Context, Outbound, ServerConfig, TaskId, TaskMessage};
///
/// # let made = rcgen::generate_simple_self_signed(["worker.example".to_owned()])?;
/// # let (authority, key) = (made.cert.der().clone(), made.signing_key.serialize_der().try_into()?);
/// # #[allow(deprecated)]
/// # let provider = Arc::new(rustls::crypto::ring::default_provider());
/// # let server_tls = rustls::ServerConfig::builder_with_provider(provider.clone()).with_safe_default_protocol_versions()?;
/// # let server_tls = server_tls.with_no_client_auth().with_single_cert(vec![authority.clone()], key)?;
/// # let context = Context::new()?;
/// # let server = context.bind_with("127.0.0.1:0", ServerConfig::new().tls(Arc::new(server_tls)))?;
/// let mut roots = rustls::RootCertStore::empty();
/// roots.add(authority)?;
/// let tls = rustls::ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
/// let tls = tls.with_root_certificates(roots).with_no_client_auth();
///
/// // The client dials an IP address, but the server's certificate is for a name.
/// let tls = ClientTls::from(Arc::new(tls)).server_name("worker.example");
/// let client = context.connect_with(server.local_addr(), ClientConfig::new().tls(tls))?;
/// client.send(TaskMessage::control(TaskId(1), TaskId(0), "ready"))?;
/// assert_eq!(server.control_queue().recv()?.payload(), b"ready");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct ClientTls {
    pub(crate) rustls: Arc<rustls::ClientConfig>,
    server_name: Option<String>,
}

impl From<Arc<rustls::ClientConfig>> for ClientTls {
    fn from(rustls: Arc<rustls::ClientConfig>) -> Self {
        // A resumed TLS session would skip the verifier, and so outlive its certificate's expiry or revocation.
        let mut rustls = Arc::unwrap_or_clone(rustls);
        rustls.resumption = rustls::client::Resumption::disabled();
        Self { rustls: rustls.into(), server_name: None }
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
///
/// This example lets any client connect, as long as it uses TLS. `docs/tls.md` shows mutual TLS,
/// which keeps strangers out.
///
/// ```
/// use std::sync::Arc;
/// use taskwire::tls::{ServerTls, rustls};
/// use taskwire::{Context, Error, LostReason, Outbound, ServerConfig, TaskId, TaskMessage};
///
/// # let made = rcgen::generate_simple_self_signed(["worker.example".to_owned()])?;
/// # let (chain, key) = (vec![made.cert.der().clone()], made.signing_key.serialize_der().try_into()?);
/// # #[allow(deprecated)]
/// # let provider = Arc::new(rustls::crypto::ring::default_provider());
/// let tls = rustls::ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
/// let tls = tls.with_no_client_auth().with_single_cert(chain, key)?;
/// let context = Context::new()?;
/// let server = context.bind_with("127.0.0.1:0", ServerConfig::new().tls(ServerTls::from(Arc::new(tls))))?;
///
/// let plain = context.connect(server.local_addr())?;
/// let failure = plain.send(TaskMessage::control(TaskId(1), TaskId(0), "ready")).unwrap_err();
/// assert!(matches!(failure.error(), Error::Lost(LostReason::Incompatible(_))));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct ServerTls {
    pub(crate) rustls: Arc<rustls::ServerConfig>,
}

impl From<Arc<rustls::ServerConfig>> for ServerTls {
    fn from(rustls: Arc<rustls::ServerConfig>) -> Self {
        // As for a client: every connection has to pass the verifier.
        let mut rustls = Arc::unwrap_or_clone(rustls);
        (rustls.session_storage, rustls.ticketer) = (Arc::new(NoServerSessionStorage {}), Arc::new(NoTickets));
        Self { rustls: rustls.into() }
    }
}

#[derive(Debug)]
struct NoTickets;

impl ProducesTickets for NoTickets {
    fn enabled(&self) -> bool {
        false
    }

    fn lifetime(&self) -> u32 {
        0
    }

    fn encrypt(&self, _: &[u8]) -> Option<Vec<u8>> {
        None
    }

    fn decrypt(&self, _: &[u8]) -> Option<Vec<u8>> {
        None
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
