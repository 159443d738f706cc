//! A mismatch delivers nothing, ends the client with its cause, and is counted and logged by the server.

use crate::pki::{Authority, SERVER_NAME, VERSIONS, new_key};
use crate::rig::*;
use crate::support::proxy::Proxy;
use crate::support::{DEADLINE, loopback, serve, wait_until};
use crate::{authority, authority_for_each_version, log, mentions, mutual, tls_client};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;
use taskwire::tls::ClientTls;
use taskwire::{
    ClientConfig, Context, ContextConfig, Error, IConnection, LostReason, Outbound, RecvError, ServerConfig,
};

/// Returns the client's reason. The server's log has to hold `logged`.
#[track_caller]
fn refusal(server: ServerConfig, client: ClientConfig, logged: &str) -> LostReason {
    log::start(tracing::Level::WARN);
    let (events, started) = (Events::default(), Instant::now());
    let rig = Rig::new(server.link(events.watch(quiet_link())));
    let local = rig.server.local_client();
    assert_flows(&local, &rig.queue);

    let client = rig.context.connect_async_with(rig.server.local_addr(), client).unwrap();
    let accepted = client.send(message("secret")).is_ok();
    wait_until("the client gives up", || client.is_closed());
    let error = client.close(DEADLINE).unwrap_err();
    assert_eq!((error.not_sent(), error.unconfirmed()), (accepted.into(), 0));
    wait_until("only the local client is left", || rig.server.stats().connections == 1);
    let stats = rig.server.stats();
    assert!((1..=3).contains(&stats.rejected_connections), "{stats:?}");
    assert_eq!((stats.sessions, stats.messages, stats.checksum_failures), (1, 1, 0));
    assert_eq!(rig.queue.try_recv().unwrap_err(), RecvError::Empty);
    assert_flows(&local, &rig.queue);
    let warnings = events.warnings();
    assert!(mentions(&warnings[0], logged), "{warnings:?} lacks {logged:?}");
    assert!(warnings.len() as u64 <= 1 + started.elapsed().as_secs(), "{warnings:?}");
    reason_of(error.error())
}

#[track_caller]
fn assert_tls(reason: &LostReason, cause: &str) {
    assert!(matches!(reason, LostReason::Tls(text) if mentions(text, cause)), "{reason:?} lacks {cause:?}");
}

#[test]
fn a_plain_client_is_told_that_its_server_uses_tls() {
    let text = "the server uses TLS, the client does not";
    let reason = refusal(server_config().tls(authority().server()), client_config(quiet_link()), text);
    assert_eq!(reason, LostReason::Incompatible(text.into()));
}

#[test]
fn a_tls_client_is_told_that_its_server_is_plain() {
    let reason = refusal(server_config(), tls_client(authority().client()), "the peer uses TLS");
    assert_eq!(reason, LostReason::Incompatible("the client uses TLS, the server does not".into()));
}

#[test]
fn a_client_with_no_certificate_delivers_nothing() {
    for ours in authority_for_each_version() {
        let reason =
            refusal(server_config().tls(ours.server()), tls_client(ours.anonymous_client()), "no certificates");
        assert_tls(&reason, "CertificateRequired");
    }
}

#[test]
fn a_client_with_a_foreign_forged_or_expired_certificate_delivers_nothing() {
    for ours in authority_for_each_version() {
        for (credentials, logged, alert) in [
            (Authority::new("theirs", VERSIONS[0]).issue("client"), "UnknownIssuer", "UnknownCA"),
            (authority().issue("client"), "BadSignature", "DecryptError"),
            (ours.issue_with("client", &new_key(), 2001), "expired", "CertificateExpired"),
        ] {
            let reason = refusal(server_config().tls(ours.server()), tls_client(ours.client_as(credentials)), logged);
            assert_tls(&reason, alert);
        }
    }
}

#[test]
fn a_server_with_a_foreign_or_expired_certificate_or_another_name_gets_nothing() {
    for ours in authority_for_each_version() {
        for (credentials, cause, alert) in [
            (Authority::new("theirs", VERSIONS[0]).issue(SERVER_NAME), "UnknownIssuer", "UnknownCA"),
            (ours.issue_with(SERVER_NAME, &new_key(), 2001), "expired", "CertificateExpired"),
            (ours.issue("worker.test"), "not valid for name", "BadCertificate"),
        ] {
            assert_tls(
                &refusal(server_config().tls(ours.server_as(credentials)), tls_client(ours.client()), alert),
                cause,
            );
        }
    }
}

#[test]
fn sides_with_no_application_protocol_in_common_are_told() {
    let ours = authority();
    let (mut server, mut client) = (Arc::unwrap_or_clone(ours.server()), Arc::unwrap_or_clone(ours.client()));
    (server.alpn_protocols, client.alpn_protocols) = (vec![b"one".into()], vec![b"other".into()]);
    let reason = refusal(server_config().tls(Arc::new(server)), tls_client(Arc::new(client)), "protocol");
    assert_tls(&reason, "NoApplicationProtocol");
}

fn by_dialled_name(authority: &Authority) -> taskwire::ClientConfig {
    client_config(quiet_link()).tls(authority.client())
}

#[test]
fn the_name_is_the_dialled_host_unless_another_is_given() {
    let ours = authority();
    let rig = Rig::new(server_config().tls(ours.server_as(ours.issue("worker.test"))));
    let address = rig.server.local_addr();
    let context = Scoped::new(ContextConfig::new().resolver(move |_| Ok(vec![address])));
    let by_host = context.connect_async_with("worker.test:1", by_dialled_name(&ours)).unwrap();
    assert_flows(&by_host, &rig.queue);
    let named = ClientTls::from(ours.client()).server_name("worker.test");
    assert_flows(&rig.client_with(client_config(quiet_link()).tls(named)), &rig.queue);

    let address = loopback();
    let config = server_config().tls(ours.server_as(ours.issue(&address.ip().to_string())));
    let server = context.bind_with(address, config).unwrap();
    let by_address = context.connect_async_with(server.local_addr(), by_dialled_name(&ours)).unwrap();
    assert_flows(&by_address, &server.register_queue(rig.queue.task()).unwrap());
}

#[test]
fn senseless_settings_are_refused_at_once() {
    let (ours, context) = (authority(), Context::new().unwrap());
    let proxy = Proxy::without_target();
    let client = client_config(quiet_link()).tls(ClientTls::from(ours.client()).server_name("not a name"));
    let error = context.connect_async_with(proxy.address(), client).unwrap_err();
    assert!(matches!(error, Error::InvalidSetting { setting: "server_name", .. }), "{error}");
    let mut server = Arc::unwrap_or_clone(ours.server());
    server.max_fragment_size = Some(1);
    let error = context.bind_with(loopback(), server_config().tls(Arc::new(server))).unwrap_err();
    assert!(matches!(error, Error::InvalidSetting { setting: "tls", .. }), "{error}");
}

#[test]
fn addresses_that_refuse_do_not_hide_one_that_accepts() {
    let ours = authority();
    let wrong = [(); 4].map(|()| serve(server_config().tls(ours.server())).1);
    let rig = Rig::new(server_config().tls(ours.server_as(ours.issue("worker.test"))));
    let addresses: Vec<_> = wrong.iter().chain([&rig.server]).map(|server| server.local_addr()).collect();
    let context = Scoped::new(ContextConfig::new().resolver(move |_| Ok(addresses.clone())));
    assert_flows(&context.connect_async_with("worker.test:1", by_dialled_name(&ours)).unwrap(), &rig.queue);
}

#[test]
fn a_stale_look_up_that_leads_to_another_host_is_not_final() {
    let ours = authority();
    let stranger = serve(server_config().tls(ours.server())).1;
    let rig = Rig::new(server_config().tls(ours.server_as(ours.issue("worker.test"))));
    let (stale, right) = (stranger.local_addr(), rig.server.local_addr());
    let resolve = move |_: &str| Ok(vec![if stranger.stats().rejected_connections < 5 { stale } else { right }]);
    let context = Scoped::new(ContextConfig::new().resolver(resolve));
    assert_flows(&context.connect_async_with("worker.test:1", by_dialled_name(&ours)).unwrap(), &rig.queue);
}

#[test]
fn a_session_outlasts_refusals_in_either_direction() {
    let (ours, theirs) = (authority(), Authority::new("theirs", VERSIONS[0]));
    let (rig, client) = mutual(&ours);
    for refusing in [theirs.server(), theirs.server_as(ours.issue(SERVER_NAME))] {
        assert_flows(&client, &rig.queue);
        let stand_in = serve(server_config().tls(refusing)).1;
        rig.proxy.set_target(Some(stand_in.local_addr()));
        rig.proxy.cut();
        wait_until("it has been refused", || stand_in.stats().rejected_connections >= 5);
        rig.plug_in();
    }
    assert_flows(&client, &rig.queue);
}

#[test]
fn a_session_whose_server_is_replaced_by_a_foreign_one_expires_with_the_cause() {
    at_some_pace(ms(300), |timeout| {
        let ours = authority();
        let mut rig = Rig::new(server_config().tls(ours.server()));
        let client = rig.client_with(tls_client(ours.client()).link(quiet_link().session_timeout(timeout)));
        assert_flows(&client, &rig.queue);
        rig.restart_with(server_config().tls(Authority::new("theirs", VERSIONS[0]).server()));
        match end_of(&client) {
            LostReason::Tls(text) if text.contains("UnknownIssuer") => Ok(()),
            other => Err(other.to_string()),
        }
    });
}

#[test]
fn a_panic_in_the_configuration_costs_one_connection() {
    #[derive(Debug)]
    struct PanicsOnce(AtomicBool, Arc<dyn ResolvesServerCert>);

    impl ResolvesServerCert for PanicsOnce {
        fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
            assert!(self.0.swap(true, Relaxed), "on purpose");
            self.1.resolve(hello)
        }
    }

    let ours = authority();
    let mut server = Arc::unwrap_or_clone(ours.server());
    server.cert_resolver = Arc::new(PanicsOnce(false.into(), server.cert_resolver));
    let rig = Rig::new(server_config().tls(Arc::new(server)));
    assert_flows(&rig.client_with(tls_client(ours.client())), &rig.queue);
    assert_eq!(rig.server.stats().rejected_connections, 1);
}
