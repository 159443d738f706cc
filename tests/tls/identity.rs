//! A session belongs to the key that opened it.

use crate::mock::{ask, hello, open};
use crate::pki::new_key;
use crate::rig::*;
use crate::support::take_payloads;
use crate::{authority, authority_for_each_version, scripted_client};
use taskwire::internals::wire::{ChannelNumber, Hello, Record, Seq};
use taskwire::{IConnection, LostReason};

#[test]
fn another_identity_can_neither_resume_a_session_nor_disturb_it() {
    for ours in authority_for_each_version() {
        let rig = Rig::new(server_config().tls(ours.open_server()));
        // The two certificates have the same name.
        let identities = [ours.client(), ours.client(), ours.anonymous_client()];
        for (owner, other) in [(0, 1), (1, 0), (0, 2), (2, 0)].map(|(a, b)| (&identities[a], &identities[b])) {
            let mut first = scripted_client(&rig, owner);
            let mut hello = hello();
            hello.resume = Some(first.greet(&hello).unwrap().incarnation);
            let resumes = rig.server.stats().resumes;
            for _ in 0..2 {
                let mut intruder = scripted_client(&rig, other);
                let reason = intruder.greet(&Hello { connection: 99, ..hello.clone() }).unwrap_err();
                assert!(matches!(&reason, LostReason::WrongPeer(text) if text.contains("Identity")), "{reason}");
            }
            first.send(&[ask(TASK), open(0, TASK), Record::Segment { channel: ChannelNumber(0), run: b"\x01a" }]);
            assert_eq!(take_payloads(&rig.queue, 1), [b"a"]);
            assert_eq!(rig.server.stats().resumes, resumes);

            // The intruder's connection number has not fenced the owner off.
            let mut second = scripted_client(&rig, owner);
            assert_eq!(second.greet(&Hello { connection: 2, ..hello }).unwrap().received, Seq(1));
        }
        assert_eq!(rig.server.stats().rejected_connections, 8);
    }
}

#[test]
fn a_certificate_that_is_renewed_with_its_key_keeps_its_sessions() {
    let (ours, key) = (authority(), new_key());
    let rig = Rig::new(server_config().tls(ours.server()));
    let [old, renewed] = [3000, 3001].map(|year| ours.client_as(ours.issue_with("client", &key, year)));
    let mut hello = hello();
    hello.resume = Some(scripted_client(&rig, &old).greet(&hello).unwrap().incarnation);
    scripted_client(&rig, &renewed).greet(&Hello { connection: 2, ..hello }).unwrap();
    assert_eq!((rig.server.stats().sessions, rig.server.stats().resumes), (1, 1));
}
