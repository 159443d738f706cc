//! A server knows who sends, and can refuse or limit them.

use crate::rig::*;
use crate::support::proxy::Proxy;
use crate::support::{DEADLINE, KIB, MIB, next, serve, wait_until};
use std::error::Error as _;
use std::sync::mpsc;
use std::time::Duration;
use taskwire::{
    AsyncClient, ClientConfig, Delivery, Error, IConnection, LinkChange, LinkConfig, LostReason, Outbound, Peer,
    ServerConfig, TaskId, TaskMessage,
};

fn named(rig: &Rig, name: &str) -> AsyncClient {
    rig.context.connect_async_with(rig.server.local_addr(), ClientConfig::new().name(name)).unwrap()
}

#[test]
fn deliveries_control_messages_events_and_statistics_show_the_same_peer() {
    let (events, reported) = mpsc::channel();
    let link = LinkConfig::new().epoch(7);
    let watched = link.clone().on_event(move |event| _ = events.send(event.clone()));
    let config = ClientConfig::new().link(link).name("w\n3");
    let rig = Rig::with(ServerConfig::new().link(watched), config.clone());
    for is_local in [false, true] {
        let client = if is_local { rig.server.local_client_with(config.clone()).unwrap() } else { rig.client.clone() };
        let control = TaskMessage::control(SOURCE, TARGET, "control");
        client.send(control.clone()).unwrap();
        client.send(TaskMessage::new(SOURCE, TARGET, "data")).unwrap();
        let peer = next(&rig.queue).peer().clone();
        assert_eq!((peer.name(), peer.epoch(), peer.address().is_none()), ("w\n3", 7, is_local));
        assert_eq!(peer.certificates().count(), 0);
        assert!(peer.to_string().starts_with(r#""w\n3" "#), "{peer}");

        let received = rig.server.control_queue().recv_timeout(DEADLINE).unwrap();
        assert_eq!((received.peer(), control.peer(), &received), (Some(&peer), None, &control));
        let event = reported.recv_timeout(DEADLINE).unwrap();
        assert_eq!((event.change(), event.remote()), (&LinkChange::Up, Some(&peer)));
        let stats = rig.server.stats();
        assert_eq!(stats.channels.last().unwrap().remote, peer);
        let listed = stats.peers.last().unwrap();
        assert_eq!((&listed.peer, listed.connected, listed.channels), (&peer, true, 1));
    }
}

#[test]
fn a_name_is_empty_by_default_and_has_a_limit() {
    let rig = Rig::new();
    rig.flow(1, 10).deposit(1);
    assert_eq!(next(&rig.queue).peer().name(), "");
    let refusal = rig.server.local_client_with(ClientConfig::new().name(&"n".repeat(256))).unwrap_err();
    assert!(matches!(refusal, Error::InvalidSetting { setting: "name", .. }), "{refusal}");
}

fn only_source_one() -> ServerConfig {
    ServerConfig::new().admit(|peer: &Peer, source, target| {
        assert_ne!(source, TaskId(666), "a panic counts as a refusal");
        (peer.name(), source, target) == ("friend", SOURCE, TARGET)
    })
}

#[test]
fn a_channel_that_is_not_admitted_delivers_nothing_and_its_session_goes_on() {
    let rig = Rig::with(only_source_one(), ClientConfig::new().name("friend"));
    let local = rig.server.local_client();
    for (client, source) in [(&rig.client, TaskId(2)), (&rig.client, TaskId(666)), (&local, SOURCE)] {
        let mut channel = client.channel(source, TARGET).unwrap();
        _ = channel.send(b"refused");
        assert_failed_with(&channel.wait_closed(DEADLINE).unwrap_err(), LostReason::NotAdmitted);
        assert_failed_with(channel.send(b"again").unwrap_err().error(), LostReason::NotAdmitted);
    }
    let mut flow = rig.flow(1, 10);
    flow.deposit(1);
    drain(&rig.queue, std::slice::from_ref(&flow));
    assert!(rig.queue.try_recv().is_err());
    rig.assert_link_never_broke();
}

#[test]
fn only_the_control_message_that_is_not_admitted_fails_and_its_credit_comes_back() {
    let (context, server) = serve(only_source_one());
    let client = context.connect_with(server.local_addr(), ClientConfig::new().name("friend")).unwrap();
    // More than a whole window of each.
    for _ in 0..10 {
        let refusal = client.send(TaskMessage::control(TaskId(2), TARGET, vec![0; 60 * KIB])).unwrap_err();
        assert_failed_with(refusal.error(), LostReason::NotAdmitted);
        client.send(TaskMessage::control(SOURCE, TARGET, "admitted")).unwrap();
        assert_eq!(server.control_queue().try_recv().unwrap().payload(), b"admitted");
    }
    assert_eq!((client.flush(DEADLINE).unwrap_err().unconfirmed(), server.stats().discarded_messages), (10, 10));

    client.take_loss().unwrap();
    (0..5).for_each(|_| client.try_send(TaskMessage::control(TaskId(2), TARGET, "")).unwrap());
    assert_eq!(client.flush(DEADLINE).unwrap_err().unconfirmed(), 5);
    client.take_loss().unwrap();
    client.close(DEADLINE).unwrap();
}

#[test]
fn the_sessions_of_one_name_share_a_limit_on_channels_that_others_do_not() {
    let rig = Rig::with(ServerConfig::new().max_channels_per_peer(2), ClientConfig::new().name("greedy"));
    let open = |client: &AsyncClient, source| {
        let mut channel = client.channel(TaskId(source), TARGET).unwrap();
        channel.send(&[]).unwrap();
        channel.flush(DEADLINE).unwrap();
        channel
    };
    let (second, other) = (named(&rig, "greedy"), named(&rig, "other"));
    let (first, _second) = (open(&rig.client, 1), open(&second, 2));
    for client in [&rig.client, &second] {
        let channel = client.channel(TaskId(3), TARGET).unwrap();
        assert_failed_with(&channel.wait_closed(DEADLINE).unwrap_err(), LostReason::ChannelLimit);
    }
    let _others = [5, 6].map(|source| open(&other, source));

    first.finish().unwrap();
    while !matches!(next(&rig.queue), Delivery::End(_)) {}
    open(&second, 7);
}

#[test]
fn one_peer_borrows_no_more_than_its_part_of_the_budget() {
    let rig = Rig::with(ServerConfig::new().budget_per_peer(MIB / 4), ClientConfig::new().name("greedy"));
    let (mut flows, _queues) = rig.stalled_tasks(8, 1000);
    flows.push(Flow::open(&named(&rig, "greedy"), SOURCE, TARGET, 1000));
    flows.push(Flow::open(&named(&rig, "other"), TaskId(2), TARGET, 1000));
    stall(&rig.server, &mut flows);
    let borrowed = |name| -> u64 {
        rig.server.stats().peers.iter().filter(|it| it.peer.name() == name).map(|it| it.borrowed_bytes).sum()
    };
    for name in ["greedy", "other"] {
        wait_until("it has borrowed", || borrowed(name) > 0);
        assert!(borrowed(name) <= MIB as u64 / 4, "{name}");
    }
    drain(&rig.queue, &flows[8..]);
}

#[test]
fn errors_name_the_server_the_task_and_what_the_link_last_met() {
    let (context, server) = serve(ServerConfig::new().link(LinkConfig::new().worker("far")));
    let (_queue, proxy) = (server.register_queue(TARGET).unwrap(), Proxy::to(server.local_addr()));
    let link = LinkConfig::new().worker("far").session_timeout(Duration::from_millis(200));
    let client = context.connect_async_with(proxy.address(), ClientConfig::new().link(link)).unwrap();
    let mut flow = Flow::open(&client, SOURCE, TARGET, 10);
    flow.deposit(1);
    let too_large = flow.channel.send_marker(&[0; 10 * KIB]).unwrap_err();
    assert_eq!((too_large.task(), too_large.source().is_none()), (Some(TARGET), true));

    proxy.set_target(None);
    proxy.cut();
    _ = flow.channel.send(b"lost");
    wait_until("the session expires", || client.lost_reason() == Some(LostReason::SessionExpired));
    let (send, flush) = (flow.channel.send(&[]).unwrap_err(), flow.channel.flush(DEADLINE));
    let flush = flush.and_then(|()| client.flush(DEADLINE)).unwrap_err();
    let place = format!("\"far\" at {}", proxy.address());
    assert!(send.to_string().ends_with(&format!("task {TARGET} of {place}")), "{send}");
    assert!(flush.to_string().ends_with(&place), "{flush}");
    assert_eq!((send.peer().unwrap().name(), flush.peer().unwrap().address()), ("far", Some(proxy.address())));
    assert!([send.source(), flush.source()].iter().all(|cause| cause.unwrap().is::<std::io::Error>()));
}
