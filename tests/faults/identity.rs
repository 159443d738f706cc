//! Who is let in.

use crate::mock::{Listener, Peer, hello};
use crate::rig::*;
use crate::support::DEADLINE;
use std::io::Read;
use std::time::Duration;
use taskwire::internals::wire::{FrameKind, Hello, MAGIC};
use taskwire::{ContextConfig, IConnection, LinkChange, LostReason, Outbound, ServerConfig};

#[test]
fn a_wrong_job_epoch_or_worker_is_refused_once_with_both_values_on_both_sides() {
    let right = quiet_link().job("billing").epoch(31).worker("w-north");
    let events = Events::default();
    let rig = Rig::new(ServerConfig::new().link(events.watch(right.clone())));
    let wrong = [
        (right.clone().job("search"), ["search", "billing"]),
        (right.clone().epoch(30), ["30", "31"]),
        (right.clone().worker("w-south"), ["w-south", "w-north"]),
    ];
    for (link, values) in wrong {
        let client = rig.client_with(client_config(link));
        let accepted = client.send(message("for another")).is_ok();
        let error = client.flush(DEADLINE).unwrap_err();
        assert_eq!((error.not_sent(), error.unconfirmed()), (accepted.into(), 0));
        let reason = reason_of(error.error());
        assert!(matches!(&reason, LostReason::WrongPeer(text) if values.iter().all(|v| text.contains(v))), "{reason}");
        events.wait_for(&LinkChange::Lost(reason));
    }
    let stats = rig.server.stats();
    assert_eq!((stats.rejected_connections, stats.sessions, stats.messages), (3, 0, 0));
    for link in [right.clone(), right.worker("")] {
        let client = rig.client_with(client_config(link));
        assert_flows(&client, &rig.queue);
        client.close(DEADLINE).unwrap();
        rig.queue.recv_timeout(DEADLINE).unwrap();
    }
    assert_eq!(rig.proxy.connections_accepted(), 5, "a refused client dialled again");
}

/// What a client of version 1 says first, with default settings.
const OLD_HELLO: &[u8] = b"TASKWIRE\x01\x00\x00\x00\x1b\x00\x00\x00\x04V@[Q\xa52*\x01\x01>\x00\x00\x00\x90N\x01\x00\x00\x01\x02\x03\x04\x05\x06\x07\x08\x09\x0a\x0b\x0c\x0d\x0e\x0f\x10";

/// A link frame with `Goodbye` and code 7, which every version reads and writes alike.
fn incompatible(text: &str) -> Vec<u8> {
    let body = [&[5, 7, text.len() as u8], text.as_bytes()].concat();
    let start = [4, body.len() as u32, crc32fast::hash(&body)].map(u32::to_le_bytes).concat();
    [&start[..], &crc32fast::hash(&start).to_le_bytes(), &body].concat()
}

#[test]
fn a_client_of_version_1_is_refused_at_once_in_bytes_that_it_can_read() {
    let events = Events::default();
    let rig = Rig::new(ServerConfig::new().link(events.watch(quiet_link())));
    let (mut peer, mut answer) = (Peer::connect(rig.server.local_addr()), Vec::new());
    peer.write(OLD_HELLO);
    peer.stream.read_to_end(&mut answer).unwrap();
    let text = "the client speaks protocol version 1, the server version 2";
    assert_eq!(answer, [&MAGIC[..], &incompatible(text)].concat());
    events.wait_for(&LinkChange::Lost(LostReason::Incompatible(text.into())));
}

#[test]
fn the_refusal_of_a_server_of_version_1_ends_a_client_at_once_also_behind_a_name() {
    let listener = Listener::new();
    let address = listener.address();
    let context = Scoped::new(ContextConfig::new().resolver(move |_| Ok(vec![address])));
    for server in [address.to_string(), "worker.invalid:1".to_owned()] {
        let config = client_config(quiet_link()).connect_timeout(Duration::MAX);
        let (client, mut peer) = (context.connect_async_with(&*server, config).unwrap(), listener.accept());
        // Such a server reads only the two versions before it refuses.
        assert!(matches!(peer.frame(), Some((FrameKind::Hello, body)) if body.starts_with(&[2, 2])));
        peer.write(&[&MAGIC[..], &incompatible("only version 1")].concat());
        assert_eq!(end_of(&client), LostReason::Incompatible("only version 1".into()));
    }
}

#[test]
fn session_ids_vary_in_every_bit() {
    let listener = Listener::new();
    let id = |_| {
        let (client, mut peer) = (listener.client(client_config(quiet_link())), listener.accept());
        let hello = Hello::decode(&peer.frame().unwrap().1).unwrap();
        client.abort();
        hello.session
    };
    let ids: Vec<_> = (0..64).map(id).collect();
    // A counter or a clock would leave its high bits alone. By chance a bit does so once in 2^63 runs.
    assert_eq!(ids.iter().fold(0, |varying, id| varying | id ^ ids[0]), u128::MAX);
}

#[test]
fn a_near_miss_of_a_sessions_id_opens_nothing() {
    let (rigs, first) = ([(); 2].map(|()| Rig::new(server_config())), hello());
    let greet = |rig: &Rig, hello: &Hello| Peer::connect(rig.server.local_addr()).greet(hello);
    let [incarnation, other] = rigs.each_ref().map(|rig| greet(rig, &first).unwrap().incarnation);
    assert_ne!(incarnation, other, "two servers start alike");
    for bit in [0, 64, 127] {
        let guess = Hello { session: first.session ^ 1 << bit, resume: Some(incarnation), connection: 2, ..hello() };
        assert_eq!(greet(&rigs[0], &guess), Err(LostReason::SessionExpired));
    }
    assert_eq!(rigs[0].server.stats().resumes, 0);
}
