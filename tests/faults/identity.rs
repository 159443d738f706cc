//! Who is let in.

use crate::mock::{Listener, Peer, hello, link_frame, welcome};
use crate::rig::*;
use crate::support::{DEADLINE, wait_until};
use taskwire::internals::wire::{
    Hello, LZ4, LinkMessage, NAMED, PLACED, PROGRESS, SIZED, SessionKey, URGENT, VERSION, Welcome,
};
use taskwire::{IConnection, LinkChange, LostReason, Outbound, ServerConfig};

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

#[test]
fn a_client_of_other_versions_is_told_which_one_the_server_speaks() {
    let events = Events::default();
    let rig = Rig::new(ServerConfig::new().link(events.watch(quiet_link())));
    let greet = |versions| Peer::connect(rig.server.local_addr()).greet(&Hello { versions, features: !0, ..hello() });
    let reason = greet(41..=43).unwrap_err();
    let names_all = |text: &str| [41, 43, VERSION].iter().all(|version| text.contains(&format!(" {version}")));
    assert!(matches!(&reason, LostReason::Incompatible(text) if names_all(text)), "{reason}");
    events.wait_for(&LinkChange::Lost(reason));

    let agreed = greet(VERSION..=43).unwrap();
    let optional = if cfg!(feature = "lz4") { LZ4 } else { 0 };
    assert_eq!((agreed.version, agreed.features), (VERSION, URGENT | PROGRESS | SIZED | NAMED | PLACED | optional));
}

#[test]
fn a_client_passes_on_the_refusal_of_a_server_of_another_version() {
    let listener = Listener::new();
    let client = listener.client(client_config(quiet_link()));
    let reason = LostReason::Incompatible("only version 43 here".into());
    listener.accept().reply(&link_frame(&[LinkMessage::Goodbye(Some(reason.clone()))]));
    wait_until("the client gives up", || client.is_closed());
    assert_eq!(reason_of(client.close(DEADLINE).unwrap_err().error()), reason);
}

#[test]
fn a_client_hangs_up_on_a_version_that_it_did_not_offer() {
    let listener = Listener::new();
    let client = listener.client(client_config(quiet_link()));
    let mut peer = listener.accept();
    peer.reply(&Welcome { version: 43, ..welcome() }.encode().to_vec());
    peer.expect_hang_up();
    assert_eq!(client.stats().sessions, 0);
}

#[test]
fn session_ids_vary_in_every_bit_and_a_near_miss_opens_nothing() {
    let rigs = [(); 2].map(|()| Rig::new(server_config()));
    let greet = |rig: &Rig, resume| Peer::connect(rig.server.local_addr()).greet(&Hello { resume, ..hello() });
    let keys: Vec<_> = (0..64).map(|_| greet(&rigs[0], None).unwrap().session).collect();
    // A counter or a clock would leave its high bits alone. By chance a bit does so once in 2^63 runs.
    assert_eq!(keys.iter().fold(0, |varying, key| varying | key.id ^ keys[0].id), u128::MAX);
    let other = greet(&rigs[1], None).unwrap().session;
    assert!(other.id != keys[0].id && other.incarnation != keys[0].incarnation, "two servers start alike");

    for bit in [0, 64, 127] {
        let guess = SessionKey { id: keys[0].id ^ 1 << bit, ..keys[0] };
        assert_eq!(greet(&rigs[0], Some(guess)), Err(LostReason::SessionExpired));
    }
    assert_eq!(rigs[0].server.stats().resumes, 0);
}
