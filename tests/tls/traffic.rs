//! Nothing waits in a buffer of the TLS layer for traffic that may never come.

use crate::mock::{Listener, Peer, hello, link_frame};
use crate::rig::*;
use crate::support::proxy::{Direction, Faults};
use crate::support::{DEADLINE, KIB, MIB, payload, take_payloads, wait_until};
use crate::{authority, authority_for_each_version, mutual, scripted_client, tls_client};
use rustls::{ServerConnection, StreamOwned};
use std::io::{Read, Write};
use std::thread;
use taskwire::internals::wire::LinkMessage;
use taskwire::{IConnection, LostReason, Outbound, TaskMessage};

#[test]
fn a_large_message_passes_a_throttled_link_with_no_further_send() {
    let ours = authority();
    let rig = Rig::new(server_config().tls(ours.server()));
    let throttle = Faults { bytes_per_second: Some(12 * MIB as u64), fragment: Some(16 * KIB), ..Faults::default() };
    rig.proxy.set_faults(Direction::ToServer, throttle);
    let client = rig.client_with(tls_client(ours.client()).link(quiet_link().socket_send_buffer(4 * KIB)));
    // What matters is a last write that the socket cannot take whole.
    for len in [6 * MIB, 120 * KIB, 60 * KIB, 240 * KIB] {
        let large = payload(0, 0, len);
        client.send(TaskMessage::new(SOURCE, TASK, large.clone())).unwrap();
        assert!(take_payloads(&rig.queue, 1) == [large]);
    }
    assert_eq!(client.stats().resumes, 0);
}

#[test]
fn a_burst_above_the_budget_of_a_turn_is_read_to_its_end() {
    let ours = authority();
    let rig = Rig::new(server_config().tls(ours.server()));
    let mut peer = scripted_client(&rig, &ours.client());
    peer.greet(&hello()).unwrap();
    let padding = link_frame(&[]);
    for (stamp, frames_per_record) in [(1, 1), (2, 1000)] {
        peer.stream.conn.set_buffer_limit(None);
        let (record, ping) = (padding.repeat(frames_per_record), link_frame(&[LinkMessage::Ping(stamp)]));
        let records = std::iter::repeat_n(&record, 200).chain([&ping]);
        records.for_each(|bytes| peer.stream.conn.writer().write_all(bytes).unwrap());
        peer.stream.flush().unwrap();
        peer.expect(|message| (message == LinkMessage::Pong(stamp)).then_some(()));
    }
}

#[test]
fn a_lone_message_arrives_whether_it_just_fills_a_record_or_a_buffer_or_just_misses() {
    let (rig, client) = mutual(&authority());
    let mut channel = client.channel(SOURCE, TASK).unwrap();
    for len in (11..=17).flat_map(|power| (1 << power) - 140..=(1 << power) + 2) {
        let bytes = payload(1, 0, len);
        channel.send(&bytes).unwrap();
        assert!(take_payloads(&rig.queue, 1) == [bytes], "{len}");
    }
}

#[test]
fn a_handshake_and_a_stream_that_arrive_a_byte_at_a_time_never_stall() {
    for ours in authority_for_each_version() {
        let rig = Rig::new(server_config().tls(ours.server()));
        for direction in [Direction::ToServer, Direction::ToClient] {
            rig.proxy.set_faults(direction, Faults { fragment: Some(1), ..Faults::default() });
        }
        assert_flows(&rig.client_with(tls_client(ours.client())), &rig.queue);
        let plain = rig.client();
        wait_until("a plain client is refused", || plain.is_closed());
    }
}

#[test]
fn a_client_that_has_closed_has_sent_its_goodbye_and_close_notify() {
    let (ours, listener) = (authority(), Listener::new());
    let client = listener.client(tls_client(ours.client()));
    let connection = ServerConnection::new(ours.server()).unwrap();
    let mut server = Peer::over(StreamOwned::new(connection, listener.accept().stream));
    server.admit();
    wait_until("the session is up", || client.stats().sessions == 1);
    client.close(DEADLINE).unwrap();
    drop(listener);
    server.expect(|message| (message == LinkMessage::Goodbye(None)).then_some(()));
    assert_eq!(server.stream.read(&mut [0]).unwrap(), 0);
}

#[test]
fn a_server_that_closes_says_so_and_bears_garbage_after_its_goodbye() {
    let ours = authority();
    let (rig, client) = mutual(&ours);
    assert_flows(&client, &rig.queue);
    let mut peer = scripted_client(&rig, &ours.client());
    peer.greet(&hello()).unwrap();
    thread::scope(|scope| {
        let closing = scope.spawn(|| rig.server.close(DEADLINE));
        assert_eq!(peer.goodbye(), LostReason::ServerClosed);
        assert_eq!(peer.stream.read(&mut [0]).unwrap(), 0);
        _ = peer.stream.sock.write_all(&[0xff; 100]);
        drop(peer);
        closing.join().unwrap().unwrap();
    });
    wait_until("the client hears of it", || client.is_closed());
    assert_eq!(reason_of(client.send(message("late")).unwrap_err().error()), LostReason::ServerClosed);
    assert_eq!(rig.server.stats().checksum_failures, 0);
}

#[test]
fn a_blocked_sender_is_told_of_a_restart_and_a_new_client_flows() {
    let ours = authority();
    let (mut rig, client) = mutual(&ours);
    let error = thread::scope(|scope| {
        let send = |_| client.send_timeout(TaskMessage::new(SOURCE, TASK, vec![0; 50_000]), DEADLINE).err();
        let sender = scope.spawn(move || (0..5000).find_map(send).unwrap());
        wait_until("the task is paused", || client.stats().pauses > 0);
        rig.restart_with(server_config().tls(ours.server()));
        sender.join().unwrap()
    });
    assert_eq!(reason_of(error.error()), LostReason::ServerRestarted);
    assert_flows(&rig.client_with(tls_client(ours.client())), &rig.queue);
}
