//! Who can bind where, and who reaches whom.

use crate::{HOUR, SECOND};
use std::io::ErrorKind;
use taskwire::testing::Network;
use taskwire::{Error, IConnection};

#[test]
fn a_dial_reaches_what_it_would_on_real_machines() {
    const REFUSED: Option<&str> = Some("refused");
    for (bound, dialler, dialled, failure) in [
        ("0.0.0.0:7", "b", "a:7", None),
        ("a:7", "b", "10.0.0.1:7", None),
        ("10.0.0.1:7", "a", "A:7", None),
        ("0.0.0.0:7", "a", "localhost:7", None),
        ("127.0.0.1:7", "a", "127.0.0.1:7", None),
        ("127.0.0.1:7", "b", "a:7", REFUSED),
        ("0.0.0.0:7", "b", "127.0.0.1:7", REFUSED),
        ("a:7", "a", "127.0.0.1:7", REFUSED),
        ("a:7", "b", "a:8", REFUSED),
        ("a:7", "b", "c:7", Some("no host of that name")),
        ("a:7", "b", "10.0.0.9:7", Some("unreachable")),
    ] {
        let mut network = Network::new(1);
        let (a, dialler) = (network.host("a"), network.host(dialler));
        let server = network.context(a).bind(bound).unwrap();
        let client = network.context(dialler).connect_async(dialled).unwrap();
        network.run_for(SECOND);
        let (found, sessions) = (client.stats().last_failure, server.stats().sessions);
        match failure {
            None => assert_eq!((found, sessions), (None, 1), "{bound} {dialled}"),
            Some(words) => assert!(found.as_ref().is_some_and(|it| it.contains(words)), "{bound} {dialled} {found:?}"),
        }
    }
}

#[test]
fn a_port_is_one_servers_until_it_closes_and_a_peer_has_its_hosts_address() {
    let mut network = Network::new(1);
    let (a, b) = (network.host("a"), network.host("b"));
    let (context, other) = (network.context(a), network.context(b));
    let server = context.bind("a:0").unwrap();
    let address = server.local_addr();
    let refusal = |outcome| if let Err(Error::Bind { cause, .. }) = outcome { Some(cause.kind()) } else { None };
    assert_eq!(refusal(context.bind(address)), Some(ErrorKind::AddrInUse));
    assert_eq!(refusal(other.bind(address)), Some(ErrorKind::AddrNotAvailable));
    other.bind(("b", address.port())).unwrap();

    let _client = other.connect_async(address).unwrap();
    network.run_until(SECOND, || server.stats().sessions == 1).unwrap();
    assert_eq!((address.ip(), server.stats().peers[0].peer.address().unwrap().ip()), (a.ip(), b.ip()));
    network.block_on(HOUR, server.close_async()).unwrap().unwrap();
    context.bind(address).unwrap();
}

#[cfg(feature = "tls")]
#[test]
fn tls_is_refused_and_not_quietly_left_out() {
    use taskwire::tls::rustls;
    #[allow(deprecated, reason = "no handshake takes place")]
    let provider = std::sync::Arc::new(rustls::crypto::ring::default_provider());
    let builder = rustls::ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions().unwrap();
    let tls = builder.with_root_certificates(rustls::RootCertStore::empty()).with_no_client_auth();
    let mut network = Network::new(1);
    let host = network.host("a");
    let config = taskwire::ClientConfig::new().tls(std::sync::Arc::new(tls));
    let outcome = network.context(host).connect_async_with("a:7", config);
    assert!(matches!(outcome, Err(Error::InvalidSetting { setting: "tls", .. })));
}
