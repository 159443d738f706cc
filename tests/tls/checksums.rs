//! Data frames go without a body checksum only where both ends have agreed to that under TLS.

use crate::mock::{Listener, Peer, hello, open, welcome};
use crate::rig::{Rig, server_config};
use crate::{authority, scripted_client, tls_client};
use rustls::{ServerConnection, StreamOwned};
use std::io::{Read, Write};
use taskwire::internals::wire::{
    FrameBuilder, FrameKind, HEADER_LEN, Header, Hello, LinkMessage, MAX_BODY_LEN, NO_BODY_CRC, Seq, Welcome,
};
use taskwire::{IConnection, Outbound, TaskId, TaskMessage};

/// Offers `features`, and sends a frame without a checksum. Returns what the server took up.
fn send_unchecked(peer: &mut Peer<impl Read + Write>, features: u64) -> u64 {
    let agreed = peer.greet(&Hello { features, ..hello() }).unwrap().features;
    let mut frame = FrameBuilder::data(Seq(1));
    frame.record(&open(0, TaskId(1)));
    peer.write(&frame.finish_without_body_crc().to_vec());
    agreed
}

#[test]
fn a_server_does_without_checksums_only_for_a_client_that_offers_it() {
    let authority = authority();
    let rig = Rig::new(server_config().tls(authority.server()));
    let mut peer = scripted_client(&rig, &authority.client());
    assert_eq!(send_unchecked(&mut peer, !0) & NO_BODY_CRC, NO_BODY_CRC);
    peer.expect(|message| (message == LinkMessage::Ack(Seq(1))).then_some(()));

    let mut peer = scripted_client(&rig, &authority.client());
    assert_eq!(send_unchecked(&mut peer, 0), 0);
    peer.expect_hang_up();
    assert_eq!(rig.server.stats().checksum_failures, 1);
}

#[test]
fn a_server_without_tls_insists_on_checksums() {
    let rig = Rig::new(server_config());
    let mut peer = Peer::connect(rig.server.local_addr());
    assert_eq!(send_unchecked(&mut peer, NO_BODY_CRC), 0);
    peer.expect_hang_up();
    assert_eq!(rig.server.stats().checksum_failures, 1);
}

#[test]
fn a_client_leaves_checksums_out_only_for_a_server_that_takes_that_up() {
    for features in [0, NO_BODY_CRC] {
        let (authority, listener) = (authority(), Listener::new());
        let client = listener.client(tls_client(authority.client()));
        let connection = ServerConnection::new(authority.server()).unwrap();
        let mut peer = Peer::over(StreamOwned::new(connection, listener.accept().stream));
        peer.reply(&Welcome { features, ..welcome() }.encode().to_vec());
        client.send(TaskMessage::new(TaskId(1), TaskId(2), &b"text"[..])).unwrap();
        let (header, body) = std::iter::repeat_with(|| {
            let mut header = [0; HEADER_LEN];
            peer.stream.read_exact(&mut header).unwrap();
            let header = Header::decode(&header, MAX_BODY_LEN).unwrap();
            let mut body = vec![0; header.body_len as usize];
            peer.stream.read_exact(&mut body).unwrap();
            (header, body)
        })
        .take(100)
        .find(|(header, _)| header.kind == FrameKind::Data)
        .unwrap();
        assert_eq!(header.body_crc, if features == 0 { crc32fast::hash(&body) } else { 0 });
    }
}
