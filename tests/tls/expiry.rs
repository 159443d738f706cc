//! TLS resumption does not let a certificate outlive its date.

use crate::mock::hello;
use crate::pki::{SERVER_NAME, new_key};
use crate::rig::*;
use crate::{authority_for_each_version, mentions, scripted_client, tls_client};
use rustls::HandshakeKind;
use rustls::pki_types::UnixTime;
use rustls::time_provider::TimeProvider;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;
use taskwire::{AsyncClient, LostReason};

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
fn a_client_with_tickets_is_refused_once_its_certificate_has_expired() {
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
            assert_eq!([handshake(tls), handshake(tls)], [HandshakeKind::Full, HandshakeKind::Resumed]);
        }

        calendar.is_past.store(true, SeqCst);
        assert_refused(&rig.client_with(tls_client(expiring.clone())), "CertificateExpired");
        assert_eq!(handshake(&valid), HandshakeKind::Resumed);
    }
}

#[test]
fn a_client_with_tickets_refuses_a_server_whose_certificate_has_expired() {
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
