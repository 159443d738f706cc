//! Every connection is verified, whatever the configurations say of TLS resumption.

use crate::mock::{Listener, Peer, hello, welcome};
use crate::pki::{SERVER_NAME, new_key};
use crate::rig::*;
use crate::support::wait_until;
use crate::{authority_for_each_version, mentions, scripted_client, tls_client};
use rustls::pki_types::UnixTime;
use rustls::time_provider::TimeProvider;
use rustls::{HandshakeKind, ServerConnection, StreamOwned};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;
use taskwire::{AsyncClient, IConnection, LostReason};

const LAST_YEAR: i32 = 2999;

/// Shows the last second of a certificate that ends in [`LAST_YEAR`], and then the next.
#[derive(Debug, Default)]
struct Calendar {
    is_past: AtomicBool,
}

impl TimeProvider for Calendar {
    fn current_time(&self) -> Option<UnixTime> {
        let last = rcgen::date_time_ymd(LAST_YEAR, 12, 31).unix_timestamp() as u64;
        Some(UnixTime::since_unix_epoch(Duration::from_secs(last + u64::from(self.is_past.load(SeqCst)))))
    }
}

#[track_caller]
fn assert_refused(client: &AsyncClient, cause: &str) {
    let reason = end_of(client);
    assert!(matches!(&reason, LostReason::Tls(text) if mentions(text, cause)), "{reason}");
}

#[test]
fn a_server_verifies_a_client_that_it_has_seen_before() {
    for (ours, is_stateless) in [false, true].into_iter().flat_map(|it| authority_for_each_version().map(|a| (a, it))) {
        let (mut server, calendar) = (Arc::unwrap_or_clone(ours.server()), Arc::<Calendar>::default());
        server.time_provider = calendar.clone();
        if is_stateless {
            server.ticketer = rustls::crypto::ring::Ticketer::new().unwrap();
        }
        let rig = Rig::new(server_config().tls(Arc::new(server)));
        let [expiring, valid] = [ours.client_as(ours.issue_with("client", &new_key(), LAST_YEAR)), ours.client()];
        let handshake = |tls| {
            let mut peer = scripted_client(&rig, tls);
            peer.greet(&hello()).unwrap();
            peer.stream.conn.handshake_kind().unwrap()
        };
        for tls in [&expiring, &valid] {
            assert_eq!([handshake(tls), handshake(tls)], [HandshakeKind::Full; 2]);
        }

        calendar.is_past.store(true, SeqCst);
        assert_refused(&rig.client_with(tls_client(expiring.clone())), "CertificateExpired");
        assert_eq!(handshake(&valid), HandshakeKind::Full);
    }
}

#[test]
fn a_client_verifies_a_server_that_hands_out_tickets() {
    for ours in authority_for_each_version() {
        let (listener, server, config) = (Listener::new(), ours.server(), tls_client(ours.client()));
        for _ in 0..2 {
            let client = listener.client(config.clone());
            let connection = ServerConnection::new(server.clone()).unwrap();
            let mut peer = Peer::over(StreamOwned::new(connection, listener.accept().stream));
            peer.reply(&welcome().encode().to_vec());
            wait_until("the client has read all", || client.stats().connections == 1);
            assert_eq!(peer.stream.conn.handshake_kind(), Some(HandshakeKind::Full));
            client.abort();
        }
    }
}

#[test]
fn a_client_refuses_a_known_server_whose_certificate_has_expired() {
    for ours in authority_for_each_version() {
        let rig = Rig::new(server_config().tls(ours.server_as(ours.issue_with(SERVER_NAME, &new_key(), LAST_YEAR))));
        let (mut tls, calendar) = (Arc::unwrap_or_clone(ours.client()), Arc::<Calendar>::default());
        tls.time_provider = calendar.clone();
        let config = tls_client(Arc::new(tls));
        assert_flows(&rig.client_with(config.clone()), &rig.queue);

        calendar.is_past.store(true, SeqCst);
        assert_refused(&rig.client_with(config), "expired");
    }
}
