//! What a session does about time: expiry, fencing, heartbeats and backoff.

use crate::calls::tried;
use crate::pair::{
    HANDSHAKE_TIMEOUT, HEARTBEAT, MOMENT, Pair, SESSION_TIMEOUT, SILENCE_TIMEOUT, SOURCE, Seen, TARGET, WINDOW, send,
};
use std::task::Poll;
use std::time::Duration;
use taskwire::internals::network::Direction::{ToClient, ToServer};
use taskwire::internals::network::{Fault, Path, Shape, Trap};
use taskwire::{ClientConfig, Error, IConnection, LinkChange, LostReason, Marker, ServerConfig, TaskId};

fn pauses_between_dials(path: &Path) -> Vec<Duration> {
    path.dials().windows(2).map(|pair| pair[1] - pair[0]).collect()
}

#[test]
fn an_expired_sessions_id_is_final() {
    let mut pair = Pair::with(|client, link| client.link(link.session_timeout(Duration::MAX)), |server, _| server);
    let mut channel = pair.open();
    let held = send(&mut channel, b"held");
    pair.network.run_for(MOMENT);
    pair.path.set_blocked(true);
    pair.strike(ToServer, Fault::Cut);
    send(&mut channel, b"in flight");
    assert_eq!(pair.consume_for(SESSION_TIMEOUT - MOMENT), [held]);
    assert_eq!(pair.consume_for(2 * MOMENT), [Seen::Lost(LostReason::SessionExpired)]);

    pair.path.heal();
    assert_eq!(pair.consume_for(SESSION_TIMEOUT), [], "the client came back as a new one");
    assert_eq!(pair.client_changes.all().last(), Some(&LinkChange::Lost(LostReason::SessionExpired)));
    assert_eq!((pair.server.stats().sessions, pair.network.endpoints()), (0, 0));
    assert!(matches!(tried(channel.try_send(b"late")), Poll::Ready(Err(Error::Lost(LostReason::SessionExpired)))));
    let error = pair.close().0.unwrap_err();
    assert_eq!(error.not_sent() + error.unconfirmed(), 1);
}

#[test]
fn a_restarted_server_is_told_from_an_expired_session() {
    for lost_power in [false, true] {
        let mut pair = Pair::new();
        let mut channel = pair.open();
        pair.network.crash_servers(lost_power);
        let restarted = pair.network.bind(ServerConfig::new()).unwrap();
        send(&mut channel, b"in flight");
        let error = pair.close().0.unwrap_err();
        assert!(matches!(error.error(), Error::Lost(LostReason::ServerRestarted)), "{error}");
        assert_eq!((error.not_sent(), error.unconfirmed(), restarted.stats().sessions), (0, 1, 0));
    }
}

#[test]
fn a_stale_connection_is_fenced_off_when_the_session_resumes() {
    // The server would bear with the old connection for ever, so only the fence can end it.
    let mut pair = Pair::with(|client, _| client, |server, link| server.link(link.silence_timeout(Duration::MAX)));
    let mut channel = pair.open();
    pair.strike(ToServer, Fault::Delay(3 * SILENCE_TIMEOUT));
    pair.strike(ToClient, Fault::BlackHole);
    let first = send(&mut channel, b"on both connections");
    assert_eq!(pair.consume_for(SILENCE_TIMEOUT + MOMENT), [first]);
    let stats = pair.server.stats();
    assert_eq!((stats.resumes, stats.connections, stats.sessions), (1, 1, 1));

    let second = send(&mut channel, b"on the new one");
    assert_eq!(pair.consume_for(2 * SESSION_TIMEOUT), [second]);
    assert_eq!(pair.server_changes.all(), [LinkChange::Up, LinkChange::Resumed]);
}

#[test]
fn a_late_hello_does_not_take_the_session_from_a_newer_connection() {
    let mut pair = Pair::with(|client, _| client, |server, link| server.link(link.handshake_timeout(Duration::MAX)));
    let mut channel = pair.open();
    pair.path.plan_trap(Trap { direction: ToServer, after: 0, fault: Fault::Delay(3 * HANDSHAKE_TIMEOUT) });
    pair.strike(ToServer, Fault::Cut);
    pair.network.run_for(2 * HANDSHAKE_TIMEOUT);
    assert_eq!(pair.server.stats().connections, 2, "the first hello should still be on its way");

    pair.network.run_for(2 * SESSION_TIMEOUT);
    let sent = send(&mut channel, b"still here");
    assert_eq!(pair.consume_for(MOMENT), [sent]);
    let stats = pair.server.stats();
    assert_eq!((stats.resumes, stats.connections, pair.path.dials().len()), (1, 1, 3));
}

#[test]
fn a_frame_that_always_fails_ends_the_session_by_its_deadline() {
    let mut pair = Pair::new();
    let mut channel = pair.open();
    // Far enough in to spare every handshake.
    let trap = Trap { direction: ToServer, after: WINDOW / 4, fault: Fault::Flip(1) };
    pair.path.set_trap(trap);
    (0..10_000).for_each(|_| pair.path.plan_trap(trap));
    send(&mut channel, &[7; WINDOW / 2]);
    let started = pair.network.now();
    let (closed, seen) = pair.close();

    let error = closed.unwrap_err();
    assert!(matches!(error.error(), Error::Lost(LostReason::SessionExpired)), "{error}");
    assert_eq!((error.not_sent(), error.unconfirmed()), (0, 1));
    assert!((SESSION_TIMEOUT..SESSION_TIMEOUT + MOMENT).contains(&(pair.network.now() - started)));
    let stats = pair.server.stats();
    assert!((5..100).contains(&stats.resumes) && stats.checksum_failures >= stats.resumes, "{stats:?}");
    assert_eq!([seen, pair.consume_for(2 * SESSION_TIMEOUT)].concat(), [Seen::Lost(LostReason::SessionExpired)]);
}

#[test]
fn a_release_that_is_lost_with_its_connection_heals() {
    let mut pair = Pair::new();
    let mut channel = pair.open();
    let sent = send(&mut channel, &[7; WINDOW * 9 / 10]);
    pair.network.run_for(MOMENT);
    assert!(!pair.client.available(TARGET));

    pair.strike(ToClient, Fault::BlackHole);
    assert_eq!(pair.consume_for(MOMENT), [sent]);
    assert!(!pair.server.stats().tasks[0].paused && !pair.client.available(TARGET));
    pair.network.run_for(SILENCE_TIMEOUT);
    assert!(pair.client.available(TARGET));
    assert_eq!(pair.client.stats().channels[0].credit, WINDOW as u64, "the credit was lost too");
}

#[test]
fn a_pause_that_is_lost_with_its_connection_is_repeated() {
    let mut pair = Pair::new();
    let mut channel = pair.open();
    pair.strike(ToClient, Fault::BlackHole);
    send(&mut channel, &[7; WINDOW * 9 / 10]);
    pair.network.run_for(MOMENT);
    assert!(pair.server.stats().tasks[0].paused && pair.client.available(TARGET));
    pair.network.run_for(SILENCE_TIMEOUT);
    assert!(!pair.client.available(TARGET));
}

#[test]
fn ten_thousand_idle_heartbeats_change_nothing() {
    let mut pair = Pair::new();
    let mut channel = pair.open();
    pair.network.run_for(2 * HEARTBEAT);
    let state = |pair: &Pair| format!("{:?} {:?}", pair.client.stats(), pair.server.stats());
    let before = state(&pair);
    pair.network.run_for(10_000 * HEARTBEAT);
    assert_eq!(state(&pair), before);
    assert_eq!([pair.client_changes.all(), pair.server_changes.all()], [[LinkChange::Up], [LinkChange::Up]]);
    for direction in [ToServer, ToClient] {
        assert!((10..64).contains(&(pair.path.written(direction) / 10_000)), "not one small frame per heartbeat");
    }
    let sent = send(&mut channel, b"awake");
    assert_eq!(pair.consume_for(2 * Shape::default().latency), [sent]);
}

#[test]
fn a_consumer_that_stops_for_ten_times_every_timeout_causes_no_disconnect() {
    let small = |client: ClientConfig, _| {
        client.guaranteed_buffer(WINDOW).max_buffer(WINDOW).connect_timeout(HEARTBEAT).queue_timeout(HEARTBEAT)
    };
    let mut pair = Pair::with(small, |server, _| server);
    let mut channel = pair.open();
    let mut sent = Vec::new();
    for payload in (0..=u8::MAX).map(|index| [index; 200]) {
        pair.network.run_for(MOMENT);
        if tried(channel.try_send(&payload)).is_pending() {
            break;
        }
        sent.push(Seen::Message(payload.to_vec()));
    }
    assert!(sent.len() < 256 && pair.client.stats().queued_bytes > 0, "the sender never had to wait");

    pair.network.run_for(10 * (HANDSHAKE_TIMEOUT + SILENCE_TIMEOUT + SESSION_TIMEOUT));
    assert_eq!([pair.client_changes.all(), pair.server_changes.all()], [[LinkChange::Up], [LinkChange::Up]]);
    channel.finish().unwrap();
    sent.push(Seen::End);
    let (closed, seen) = pair.close();
    assert!(closed.is_ok() && seen == sent, "{closed:?}");
}

#[test]
fn backoff_grows_with_jitter_and_resets_only_after_a_good_handshake() {
    let (first, longest) = (Duration::from_millis(100), Duration::from_millis(1600));
    let mut pair = Pair::with(|client, _| client.redial(first, longest), |server, _| server);
    pair.path.set_blocked(true);
    assert!(pair.network.run_until(SESSION_TIMEOUT, || pair.path.dials().len() == 9));
    let pauses = pauses_between_dials(&pair.path);
    for (pause, full) in pauses.iter().zip([1, 2, 4, 8, 16, 16, 16, 16].map(|factor| first * factor)) {
        assert!((full / 2..=full).contains(pause), "{pauses:?}");
    }
    assert!(pauses[4..].windows(2).all(|pair| pair[0] != pair[1]), "no jitter: {pauses:?}");

    // These connect, and break in the middle of the welcome.
    pair.path.heal();
    (0..3).for_each(|_| pair.path.plan_trap(Trap { direction: ToClient, after: 20, fault: Fault::Cut }));
    assert!(pair.network.run_until(SESSION_TIMEOUT, || pair.client.stats().connections == 1));
    let pauses = pauses_between_dials(&pair.path);
    assert!(pauses.len() == 12 && pauses[8..].iter().all(|pause| *pause >= longest / 2), "{pauses:?}");

    pair.strike(ToClient, Fault::Cut);
    assert!(pair.network.run_until(first + Shape::default().latency, || pair.path.dials().len() == 14));
}

#[test]
fn a_client_finds_a_half_open_link_and_resumes() {
    let faults = [(ToServer, Fault::HalfOpen), (ToServer, Fault::BlackHole), (ToClient, Fault::BlackHole)];
    for ((direction, fault), is_idle) in faults.into_iter().flat_map(|fault| [(fault, true), (fault, false)]) {
        let mut pair = Pair::new();
        let mut channel = pair.open();
        pair.strike(direction, fault);
        let sent = Vec::from_iter((!is_idle).then(|| send(&mut channel, b"into the void")));
        assert_eq!(pair.consume_for(SILENCE_TIMEOUT + MOMENT), sent, "{direction:?} {fault:?}");
        let changes = pair.client_changes.all();
        assert!(matches!(changes[..], [LinkChange::Up, LinkChange::Down(_), LinkChange::Resumed]), "{changes:?}");
    }
}

#[test]
fn a_server_finds_that_its_client_has_lost_power() {
    let mut pair = Pair::new();
    let _channel = pair.open();
    pair.strike(ToClient, Fault::BlackHole);
    pair.network.crash_client(&pair.path, true);
    pair.network.run_for(SILENCE_TIMEOUT - 2 * MOMENT);
    assert_eq!(pair.server.stats().connections, 1);
    pair.network.run_for(2 * MOMENT);
    assert_eq!(pair.server.stats().connections, 0);
    assert_eq!(pair.consume_for(SESSION_TIMEOUT), [Seen::Lost(LostReason::SessionExpired)]);
    assert_eq!(pair.network.endpoints(), 0);
}

#[test]
fn a_refused_message_above_the_servers_limit_does_not_end_the_session() {
    let limit = 64 * 1024;
    let mut pair = Pair::with(
        |client, _| client.guaranteed_buffer(WINDOW).budget(WINDOW),
        |server, link| server.link(link.max_message_size(limit)),
    );
    let mut channel = pair.client.channel(SOURCE, TARGET).unwrap();
    let oversized = vec![0; limit + 1];
    assert!(tried(channel.try_send(&oversized)).is_pending());
    pair.network.run_for(MOMENT);
    assert!(matches!(tried(channel.try_send(&oversized)), Poll::Ready(Err(Error::TooLarge { .. }))));
    let sent = send(&mut channel, b"small");
    assert_eq!(pair.consume_for(MOMENT), [sent]);
}

#[test]
fn data_behind_a_marker_without_credit_does_not_starve_other_channels() {
    let (window, stalled_task) = (16 * WINDOW, TaskId(8));
    let mut pair = Pair::with(
        |client, _| client.guaranteed_buffer(WINDOW).budget(WINDOW),
        |server, _| server.guaranteed_window(window).max_window(window),
    );
    let _unread = pair.server.register_queue(stalled_task).unwrap();
    let mut stalled = pair.client.channel(SOURCE, stalled_task).unwrap();
    let mut live = pair.open();
    let is_stuck = (0..100).any(|_| {
        pair.network.run_for(MOMENT);
        tried(stalled.try_send_marker(&[0; Marker::MAX_SIZE])).is_pending()
    });
    assert!(is_stuck, "the markers never ran out of credit");
    // The channel has credit for it, and yet it could not leave.
    _ = tried(stalled.try_send(&vec![0; window / 2]));

    let sent = send(&mut live, &vec![1; window / 2]);
    assert_eq!(pair.consume_for(MOMENT), [sent]);
}

#[test]
fn a_link_that_breaks_more_often_than_once_a_frame_still_delivers_everything() {
    for (after, fault) in [(10_000, Fault::Cut), (70_000, Fault::Cut), (30_000, Fault::Flip(1))] {
        let mut pair =
            Pair::with(|client, _| client, |server, _| server.guaranteed_window(1 << 20).max_window(1 << 20));
        let mut channel = pair.open();
        let trap = Trap { direction: ToServer, after, fault };
        pair.path.set_trap(trap);
        (0..1000).for_each(|_| pair.path.plan_trap(trap));
        // Runs, whole messages, fragments on credit and fragments on a reservation.
        let lengths = [0, 100, 254, 255, 1024, 1025, 5000].repeat(20).into_iter().chain([100_000, 300_000, 7, 1 << 20]);
        let payloads =
            lengths.enumerate().map(|(index, len)| (index..index + len).map(|at| (at % 251) as u8).collect());
        let mut sent: Vec<_> = payloads.map(|payload: Vec<u8>| send(&mut channel, &payload)).collect();
        channel.finish().unwrap();
        sent.push(Seen::End);
        let (closed, seen) = pair.close();
        closed.unwrap();
        assert!(seen == sent, "{} of {} arrived, or they differ", seen.len(), sent.len());
        assert!(pair.server.stats().resumes > 20);
    }
}
