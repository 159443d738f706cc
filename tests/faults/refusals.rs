//! Which refusals end a client at once, and which it outlasts.

use crate::mock::Listener;
use crate::rig::*;
use crate::support::{DEADLINE, loopback, serve, wait_until};
use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;
use taskwire::{
    ClientConfig, Context, ContextConfig, IConnection, LinkChange, LinkConfig, LostReason, Server, ServerConfig,
};

const NAME: &str = "worker.invalid:1";

fn ours() -> LinkConfig {
    quiet_link().job("clicks").epoch(5).worker("north")
}

/// No timeout ends it.
fn patient(link: LinkConfig) -> ClientConfig {
    client_config(link).connect_timeout(Duration::MAX)
}

fn server(link: LinkConfig) -> Server {
    serve(ServerConfig::new().link(link)).1
}

/// Its resolver is told how many look-ups came before.
fn resolving(resolve: impl Fn(usize) -> Vec<SocketAddr> + Send + Sync + 'static) -> Scoped {
    let count = AtomicUsize::new(0);
    Scoped::new(ContextConfig::new().resolver(move |_| Ok(resolve(count.fetch_add(1, SeqCst)))))
}

#[test]
fn strangers_at_other_addresses_or_from_stale_look_ups_do_not_hide_the_server() {
    let rig = Rig::new(ServerConfig::new().link(ours()));
    let strangers = [ours().job("orders"), ours().worker("south"), ours().epoch(4)].map(server);
    let all: Vec<_> = strangers.iter().chain([&rig.server]).map(Server::local_addr).collect();
    let in_turn = all.clone();
    for context in [resolving(move |_| all.clone()), resolving(move |count| vec![in_turn[(count / 3).min(3)]])] {
        let client = context.connect_async_with(NAME, patient(ours())).unwrap();
        assert_flows(&client, &rig.queue);
        client.close(DEADLINE).unwrap();
        rig.queue.recv_timeout(DEADLINE).unwrap();
    }
}

#[test]
fn a_session_is_resumed_although_every_later_look_up_leads_to_a_stranger_or_another_incarnation() {
    let rig = Rig::new(ServerConfig::new().link(ours()));
    let strangers = [ours().job("orders"), ours()].map(server);
    let (right, stale) = (rig.proxy.address(), strangers.each_ref().map(Server::local_addr));
    let context = resolving(move |count| vec![if count == 0 { right } else { stale[count % 2] }]);
    let client = context.connect_async_with(NAME, patient(ours())).unwrap();
    assert_flows(&client, &rig.queue);
    rig.unplug();
    wait_until("both have refused", || strangers.iter().all(|it| it.stats().rejected_connections > 0));
    rig.plug_in();
    assert_flows(&client, &rig.queue);
}

#[test]
fn a_name_that_only_ever_leads_to_a_stranger_ends_with_its_refusal() {
    let stranger = server(ours().job("orders"));
    let address = stranger.local_addr();
    at_some_pace(ms(100), |timeout| {
        let context = resolving(move |_| vec![address]);
        match end_of(&context.connect_async_with(NAME, patient(ours()).connect_timeout(timeout)).unwrap()) {
            LostReason::WrongPeer(text) if text.contains("orders") => Ok(()),
            other => Err(other.to_string()),
        }
    });
}

#[test]
fn a_restart_at_the_address_of_the_session_is_final_behind_a_name_too() {
    let mut rig = Rig::new(server_config());
    let ((_port, dead), address) = (refusing_port(), rig.proxy.address());
    let context = resolving(move |_| vec![dead, address]);
    let client = context.connect_async_with(NAME, patient(quiet_link())).unwrap();
    assert_flows(&client, &rig.queue);
    rig.restart();
    assert_eq!(end_of(&client), LostReason::ServerRestarted);
}

#[test]
fn a_client_can_wait_for_its_epoch_but_not_for_one_that_is_over() {
    let rig = Rig::new(ServerConfig::new().link(ours().epoch(4)));
    let (waiting, address) = (|link| patient(link).wait_for_epoch(true), rig.server.local_addr());
    let client = rig.client_with(waiting(ours()));
    wait_until("it has been refused", || rig.server.stats().rejected_connections >= 3);
    rig.server.set_epoch(5).unwrap();
    assert_flows(&client, &rig.queue);

    let context = resolving(move |_| vec![address]);
    let behind_a_name = context.connect_async_with(NAME, waiting(ours().epoch(4))).unwrap();
    for client in [behind_a_name, rig.client_with(waiting(ours().epoch(4))), rig.client_with(waiting(ours().job("x")))]
    {
        assert!(matches!(end_of(&client), LostReason::WrongPeer(_)));
    }
    at_some_pace(ms(100), |timeout| {
        match end_of(&rig.client_with(waiting(ours().epoch(6)).connect_timeout(timeout))) {
            LostReason::WrongPeer(text) if text.contains("epoch 5") => Ok(()),
            other => Err(other.to_string()),
        }
    });
}

#[test]
fn an_idle_client_that_trusts_refusals_ends_with_its_server_and_others_wait() {
    for &protocol in PROTOCOLS {
        let ((serving, mut reactor), context) = (Context::manual().unwrap(), Scoped::default());
        let server = serving.bind_with(loopback(), server_config().protocol(protocol)).unwrap();
        let events = Events::default();
        let [trusting, wary] = [true, false].map(|trusts| {
            let config = patient(events.watch(quiet_link())).protocol(protocol).trust_refusals(trusts);
            context.connect_async_with(server.local_addr(), config).unwrap()
        });
        wait_until("both are up", || reactor.turn(Some(ms(1))).is_ok() && events.changes().len() == 2);
        // Its sockets close with no goodbye, as those of a killed process do.
        drop(reactor);
        assert_eq!(end_of(&trusting), LostReason::ServerGone);
        events.wait_for(&LinkChange::Lost(LostReason::ServerGone));
        assert!(matches!(wary.wait_closed(ms(50)), Err(taskwire::Error::TimedOut)));
    }
}

#[test]
fn only_a_refusal_by_the_address_of_the_session_is_trusted() {
    let rig = Rig::new(server_config());
    let ((_port, dead), address) = (refusing_port(), rig.proxy.address());
    // Refusals come before there is a session, and then from another address after each failed connection.
    let context = resolving(move |count| if count < 3 { vec![dead] } else { vec![address, dead] });
    let client = context.connect_async_with(NAME, patient(quiet_link()).trust_refusals(true)).unwrap();
    assert_flows(&client, &rig.queue);
    rig.unplug();
    wait_until("dials have failed", || rig.proxy.connections_accepted() > 4);
    rig.plug_in();
    assert_flows(&client, &rig.queue);
}

#[test]
fn a_trusted_refusal_is_heard_although_the_name_has_moved_to_a_successor() {
    let (first, successor) = (Listener::new(), server(quiet_link()));
    let (old, new) = (first.address(), successor.local_addr());
    let context = resolving(move |count| vec![if count == 0 { old } else { new }]);
    let client = context.connect_async_with(NAME, patient(quiet_link()).trust_refusals(true)).unwrap();
    let mut peer = first.accept();
    peer.admit();
    wait_until("there is a session", || client.stats().sessions == 1);
    drop((first, peer));
    assert_eq!(end_of(&client), LostReason::ServerGone);
}
