//! TLS and mutual TLS over real sockets, with certificates that the tests make.

#[path = "../support/pki.rs"]
mod pki;
#[path = "../support/mod.rs"]
mod support;

#[path = "../faults/log.rs"]
mod log;
#[allow(dead_code)]
#[path = "../memory/meter.rs"]
mod meter;
#[allow(dead_code)]
#[path = "../faults/mock.rs"]
mod mock;
#[allow(dead_code)]
#[path = "../faults/rig.rs"]
mod rig;

mod checksums;
mod damage;
mod identity;
mod refusals;
mod strangers;
mod traffic;
mod verifying;

use mock::Peer;
use pki::{Authority, SERVER_NAME, VERSIONS};
use rig::{Rig, client_config, quiet_link, server_config};
use rustls::{ClientConnection, StreamOwned};
use std::net::TcpStream;
use std::sync::Arc;
use taskwire::{AsyncClient, ClientConfig, tls::ClientTls};

fn authority() -> Authority {
    Authority::new("ours", VERSIONS[0])
}

fn authority_for_each_version() -> [Authority; 2] {
    VERSIONS.map(|version| Authority::new("ours", version))
}

/// It never stops dialling by itself, so only a refusal can end it.
fn tls_client(rustls: Arc<rustls::ClientConfig>) -> ClientConfig {
    let tls = ClientTls::from(rustls).server_name(SERVER_NAME);
    client_config(quiet_link()).connect_timeout(std::time::Duration::MAX).tls(tls)
}

fn mutual(authority: &Authority) -> (Rig, AsyncClient) {
    let rig = Rig::new(server_config().tls(authority.server()));
    let client = rig.client_with(tls_client(authority.client()));
    (rig, client)
}

fn scripted_client(rig: &Rig, tls: &Arc<rustls::ClientConfig>) -> Peer<StreamOwned<ClientConnection, TcpStream>> {
    let address = rig.server.local_addr();
    let connection = ClientConnection::new(tls.clone(), SERVER_NAME.try_into().unwrap()).unwrap();
    Peer::over(StreamOwned::new(connection, Peer::connect(address).stream))
}

/// Releases of rustls differ in the letter case and the spaces of their messages.
fn mentions(text: &str, cause: &str) -> bool {
    let plain = |text: &str| text.to_lowercase().replace(' ', "");
    plain(text).contains(&plain(cause))
}
