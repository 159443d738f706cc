//! Data frames go without a body checksum only where both ends have agreed to that under TLS.

use crate::mock::{Listener, Peer, ask, hello, welcome};
use crate::rig::{Rig, server_config};
use crate::{authority, scripted_client, tls_client};
use rustls::{ServerConnection, StreamOwned};
use std::io::{Read, Write};
use taskwire::internals::wire::{
    FrameBuilder, FrameKind, HEADER_LEN, Header, Hello, LinkMessage, MAX_BODY_LEN, Options, Seq, Welcome,
};
use taskwire::{IConnection, Outbound, TaskId, TaskMessage};

/// Sends a frame without a checksum, whether it has offered that or not. Says whether the server agreed.
fn send_unchecked(peer: &mut Peer<impl Read + Write>, no_body_crc: bool) -> bool {
    let agreed =
        peer.greet(&Hello { options: Options { no_body_crc, lz4: false }, ..hello() }).unwrap().options.no_body_crc;
    let mut frame = FrameBuilder::data(Seq(1));
    frame.record(&ask(TaskId(1)));
    peer.write(&frame.finish_without_body_crc().to_vec());
    agreed
}

#[test]
fn a_server_does_without_checksums_only_for_a_client_that_offers_it() {
    let authority = authority();
    let rig = Rig::new(server_config().tls(authority.server()));
    let mut peer = scripted_client(&rig, &authority.client());
    assert!(send_unchecked(&mut peer, true));
    peer.expect(|message| (message == LinkMessage::Ack(Seq(1))).then_some(()));

    let mut peer = scripted_client(&rig, &authority.client());
    assert!(!send_unchecked(&mut peer, false));
    peer.expect_hang_up();
    assert_eq!(rig.server.stats().checksum_failures, 1);
}

#[test]
fn a_server_without_tls_insists_on_checksums() {
    let rig = Rig::new(server_config());
    let mut peer = Peer::connect(rig.server.local_addr());
    assert!(!send_unchecked(&mut peer, true));
    peer.expect_hang_up();
    assert_eq!(rig.server.stats().checksum_failures, 1);
}

#[test]
fn a_client_leaves_checksums_out_only_for_a_server_that_takes_that_up() {
    for no_body_crc in [false, true] {
        let (authority, listener) = (authority(), Listener::new());
        let client = listener.client(tls_client(authority.client()));
        let connection = ServerConnection::new(authority.server()).unwrap();
        let mut peer = Peer::over(StreamOwned::new(connection, listener.accept().stream));
        peer.reply(&Welcome { options: Options { no_body_crc, lz4: false }, ..welcome() }.encode().to_vec());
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
        assert_eq!(header.body_crc, if no_body_crc { 0 } else { crc32fast::hash(&body) });
    }
}
