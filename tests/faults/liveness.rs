//! Dead links are found, and live ones never stall or get taken for dead.

use crate::rig::*;
use crate::support::proxy::{Direction, Faults};
use crate::support::{DEADLINE, KIB, payload, serve, take_payloads, wait_until};
use std::thread;
use std::time::{Duration, Instant};
use taskwire::{IConnection, LinkChange, LinkConfig, ServerConfig};

#[test]
fn a_link_that_swallows_everything_is_found_and_replaced_when_idle_and_when_busy() {
    for sent_into_the_void in [0, 20] {
        let (rig, events) = (Rig::new(server_config()), Events::default());
        let link = events.watch(quiet_link().silence_timeout(ms(100)).handshake_timeout(ms(250)));
        let (client, mut sequence) = (rig.client_with(client_config(link)), Sequence::mixed());
        let mut channel = client.channel(SOURCE, TASK).unwrap();
        sequence.send(&mut channel, 0..1);
        channel.flush(DEADLINE).unwrap();

        rig.swallow(Direction::ToClient);
        rig.swallow(Direction::ToServer);
        let dials = rig.proxy.connections_accepted();
        sequence.send(&mut channel, 1..1 + sent_into_the_void);
        events.wait_for_down("silent");
        wait_until("that link is replaced", || rig.proxy.connections_accepted() > dials);
        rig.clear_faults();
        sequence.send(&mut channel, 1 + sent_into_the_void..50);
        sequence.take_until(&rig.queue, 50);
        assert!(rig.server.stats().resumes > 0);
    }
}

#[test]
fn a_server_finds_that_its_client_has_fallen_silent() {
    let events = Events::default();
    let link = events.watch(quiet_link().silence_timeout(ms(100)));
    let rig = Rig::new(ServerConfig::new().link(link));
    let client = rig.client();
    assert_flows(&client, &rig.queue);
    rig.swallow(Direction::ToServer);
    events.wait_for_down("silent");
    wait_until("the connection is freed", || client.stats().connections == 0);
    assert_eq!(rig.server.stats().sessions, 1);
}

#[test]
fn a_consumer_that_stops_for_ten_times_every_timeout_causes_no_disconnect_and_no_loss() {
    at_some_pace(ms(60), |timeout| {
        let events = Events::default();
        let link = LinkConfig::new().silence_timeout(timeout).handshake_timeout(timeout).session_timeout(timeout);
        let (context, server) = serve(ServerConfig::new().link(events.watch(link.clone())).budget(0));
        let queue = server.register_queue(TASK).unwrap();
        let config = client_config(events.watch(link)).connect_timeout(timeout).queue_timeout(timeout);
        let client = context.connect_async_with(server.local_addr(), config).unwrap();
        let mut channel = client.channel(SOURCE, TASK).map_err(|error| error.to_string())?;
        let sent = (0..).take_while(|&number| channel.try_send(&payload(SOURCE.0, number, 1000)).is_ok()).count();

        let waited = channel.flush(10 * timeout);
        if events.changes() != [LinkChange::Up, LinkChange::Up] || !waited.as_ref().is_err_and(|e| e.is_timeout()) {
            return Err(format!("{waited:?} after {:?}", events.changes()));
        }
        let mut sequence = Sequence::of(|_| 1000);
        while sequence.taken() < sent as u64 {
            match queue.recv_timeout(DEADLINE).unwrap() {
                taskwire::Delivery::Lost(lost) => return Err(lost.reason().to_string()),
                delivery => sequence.check(&delivery),
            }
        }
        Ok(())
    });
}

#[test]
fn a_slow_link_that_takes_many_timeouts_for_one_message_is_not_silent() {
    at_some_pace(ms(60), |timeout| {
        let link = quiet_link().silence_timeout(timeout);
        let rig = Rig::new(ServerConfig::new().link(link.clone()));
        let bytes_per_second = Some((100.0 * KIB as f64 / (5 * timeout).as_secs_f64()) as u64);
        rig.proxy
            .set_faults(Direction::ToServer, Faults { bytes_per_second, fragment: Some(KIB), ..Faults::default() });
        let client = rig.client_with(client_config(link));
        let mut channel = client.channel(SOURCE, TASK).unwrap();
        channel.send(&[7; 100 * KIB]).unwrap();
        wait_until("it arrives or the link breaks", || rig.server.stats().messages + client.stats().resumes > 0);
        if client.stats().resumes == 0 { Ok(()) } else { Err("the link was given up".into()) }
    });
}

#[test]
fn a_link_that_has_only_carried_heartbeats_for_long_takes_a_full_window_at_once() {
    let rig = Rig::new(server_config());
    let client = rig.client_with(client_config(quiet_link().heartbeat(ms(1))));
    let mut channel = client.channel(SOURCE, TASK).unwrap();
    wait_until("there is credit", || channel_stats(&client, SOURCE).credit > 0);
    let (window, started) = (channel_stats(&client, SOURCE).credit, Instant::now());
    wait_until("heartbeats have been answered", || client.stats().round_trip.is_some());
    thread::sleep(ms(300).saturating_sub(started.elapsed()));

    assert!(client.available(TASK));
    (0..window / 128).for_each(|_| channel.try_send(&[0; 127]).unwrap());
    channel.flush(DEADLINE).unwrap();
    assert_eq!((channel_stats(&client, SOURCE).blocked, client.stats().pauses), (Duration::ZERO, 0));
}

#[test]
fn a_lone_message_arrives_whether_it_just_fills_a_read_or_just_misses() {
    let (context, server) = serve(server_config());
    let queue = server.register_queue(TASK).unwrap();
    let client = context.connect_async_with(server.local_addr(), client_config(quiet_link())).unwrap();
    let mut channel = client.channel(SOURCE, TASK).unwrap();
    for len in (12..=18).flat_map(|power| (1 << power) - 48..=(1 << power) + 2) {
        let sent = payload(0, len as u64, len);
        channel.send(&sent).unwrap();
        assert!(take_payloads(&queue, 1) == [sent], "{len}");
    }
}

#[test]
fn a_stream_that_arrives_a_few_bytes_at_a_time_never_stalls() {
    let rig = Rig::new(server_config().guaranteed_window(4 * KIB).budget(0));
    rig.proxy.set_faults(Direction::ToServer, Faults { fragment: Some(7), ..Faults::default() });
    rig.proxy.set_faults(Direction::ToClient, Faults { fragment: Some(1), ..Faults::default() });
    let mut channel = rig.client().channel(SOURCE, TASK).unwrap();
    let mut sequence = Sequence::of(|number| 300 * number as usize);
    for number in 0..20 {
        sequence.send(&mut channel, number..number + 1);
        sequence.take_until(&rig.queue, number + 1);
    }
}
