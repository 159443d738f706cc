//! A bad server costs its client a typed error, never a hang or a spin.

use crate::mock::{Listener, Peer, link_frame, welcome};
use crate::rig::*;
use crate::support::{DEADLINE, wait_until};
use taskwire::internals::wire::{FrameKind, Header, LinkMessage, Mismatch, Seq, Welcome};
use taskwire::{AsyncClient, IConnection, LinkConfig, LostReason, Outbound};

fn admitted(link: LinkConfig) -> (AsyncClient, Listener, Peer) {
    let listener = Listener::new();
    let client = listener.client(client_config(link));
    let mut peer = listener.accept();
    peer.admit();
    (client, listener, peer)
}

#[track_caller]
fn loss_of(client: &AsyncClient) -> LostReason {
    wait_until("the session is lost", || client.is_closed());
    reason_of(client.close(DEADLINE).unwrap_err().error())
}

#[test]
fn a_server_that_breaks_a_rule_ends_the_session_and_is_told_why() {
    let offences = [
        (link_frame(&[LinkMessage::Ack(Seq(1000))]), "never sent"),
        (link_frame(&[LinkMessage::Ping(1)]), "client's message"),
        (link_frame(&[LinkMessage::Mismatch(Mismatch::Identity)]), "after its welcome"),
        (welcome().encode().to_vec(), "second welcome"),
        (Header { kind: FrameKind::Link, body_len: u32::MAX, body_crc: 0 }.encode().to_vec(), "size limit"),
    ];
    for (offence, rule) in offences {
        let (client, _listener, mut peer) = admitted(quiet_link());
        peer.write(&offence);
        let reason = loss_of(&client);
        assert!(matches!(&reason, LostReason::Violation(text) if text.contains(rule)), "{reason} lacks {rule:?}");
        assert_eq!(peer.goodbye(), reason);
    }
}

#[test]
fn a_server_that_resumes_from_a_position_it_cannot_have_confirms_nothing() {
    let (client, listener, peer) = admitted(quiet_link());
    client.send(message("never confirmed")).unwrap();
    wait_until("the session is up", || client.stats().sessions == 1);
    drop(peer);
    let mut peer = listener.accept();
    peer.reply(&Welcome { received: Seq(1000), ..welcome() }.encode().to_vec());
    assert!(matches!(loss_of(&client), LostReason::Violation(_)));
    assert_eq!(client.close(DEADLINE).unwrap_err().not_sent(), 1);
}

#[test]
fn a_frame_that_always_breaks_the_connection_is_not_replayed_for_ever() {
    let (client, listener, mut first) = admitted(quiet_link().session_timeout(ms(200)));
    client.send(message("poison")).unwrap();
    while first.frame().unwrap().0 != FrameKind::Data {}
    drop(first);
    wait_until("the client gives up", || {
        if let Some(mut peer) = listener.try_accept()
            && peer.frame().is_some()
        {
            peer.write(&[&b"TASKWIRE"[..], &welcome().encode().to_vec()].concat());
            peer.frame();
        }
        client.is_closed()
    });
    assert_eq!(loss_of(&client), LostReason::SessionExpired);
}

#[test]
fn a_server_that_talks_and_never_acknowledges_is_given_up() {
    let (client, _listener, mut peer) = admitted(quiet_link().silence_timeout(ms(200)).session_timeout(ms(50)));
    _ = client.send(message("ignored"));
    wait_until("the client gives up", || {
        peer.write(&link_frame(&[LinkMessage::Ack(Seq(0))]));
        client.is_closed()
    });
    assert_eq!(loss_of(&client), LostReason::SessionExpired);
}

#[cfg(target_os = "linux")]
#[test]
fn a_server_that_stops_reading_and_shuts_its_side_is_given_up_without_a_spin() {
    use std::sync::mpsc;
    use taskwire::internals::wire::Places;
    let (report, cpu_times) = mpsc::channel();
    let link = quiet_link().session_timeout(ms(600)).socket_send_buffer(4096).on_event(move |_| {
        let stat = std::fs::read_to_string("/proc/thread-self/stat").unwrap();
        let user_and_system_ticks = stat.rsplit_once(')').unwrap().1.split_whitespace().skip(11).take(2);
        _ = report.send(ms(10 * user_and_system_ticks.map(|ticks| ticks.parse::<u64>().unwrap()).sum::<u64>()));
    });
    let (client, _listener, mut peer) = admitted(link);
    let mut channel = client.channel(SOURCE, TASK).unwrap();
    while peer.frame().unwrap().0 != FrameKind::Data {}
    peer.write(&link_frame(&[LinkMessage::Places(TASK, Places { limit: 1, credit: 1 << 40, ..Places::default() })]));
    wait_until("there is credit", || channel_stats(&client, SOURCE).credit > 0);
    while channel.send_timeout(&[0; 30_000], ms(200)).is_ok() {}
    peer.stream.shutdown(std::net::Shutdown::Write).unwrap();

    assert_eq!(loss_of(&client), LostReason::SessionExpired);
    let [up, _down, lost] = [(); 3].map(|()| cpu_times.recv_timeout(DEADLINE).unwrap());
    assert!(lost - up < ms(120), "the I/O thread ran for {:?}", lost - up);
}

#[cfg(feature = "lz4")]
#[test]
fn a_client_expands_nothing_that_a_server_sends() {
    use taskwire::internals::wire::{ChannelNumber, FrameBuilder, Options, Record, compress};
    let listener = Listener::new();
    let client = listener.client(client_config(quiet_link()).compress(true));
    let mut peer = listener.accept();
    peer.reply(&Welcome { options: Options { lz4: true, ..Options::default() }, ..welcome() }.encode().to_vec());
    wait_until("the session is up", || client.stats().sessions == 1);
    let mut frame = FrameBuilder::data(Seq(1));
    frame.record(&Record::Fragment { channel: ChannelNumber(0), bytes: &[0; 100_000] });
    peer.write(&compress(&frame.finish(), &Default::default()).unwrap().to_vec());
    let reason = loss_of(&client);
    assert!(matches!(&reason, LostReason::Violation(text) if text.contains("not agreed")), "{reason}");
}
