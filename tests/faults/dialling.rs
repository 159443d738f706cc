//! Names, addresses and the pace of redials. No test asks a real resolver.

use crate::mock::{Listener, link_frame};
use crate::rig::*;
use crate::support::proxy::Proxy;
use crate::support::{DEADLINE, take_payloads, wait_until};
use std::io::{self, Read};
use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Instant;
use taskwire::internals::wire::LinkMessage;
use taskwire::{ContextConfig, IConnection, LostReason, Outbound, Protocol};

const NAME: &str = "worker.invalid:1";

fn resolving(resolve: impl Fn(&str) -> io::Result<Vec<SocketAddr>> + Send + Sync + 'static) -> Scoped {
    Scoped::new(ContextConfig::new().resolver(resolve))
}

#[test]
fn each_dial_resolves_the_name_again() {
    let rig = Rig::new(server_config());
    let answer = Arc::new(Mutex::new(rig.proxy.address()));
    let context = resolving({
        let answer = answer.clone();
        move |_| Ok(vec![*answer.lock().unwrap()])
    });
    let client = context.connect_async_with(NAME, client_config(quiet_link())).unwrap();
    assert_flows(&client, &rig.queue);
    rig.unplug();
    *answer.lock().unwrap() = rig.server.local_addr();
    assert_flows(&client, &rig.queue);
    assert_eq!(client.stats().resumes, 1);
}

#[test]
fn addresses_that_refuse_hang_up_or_say_nothing_do_not_hide_the_live_one() {
    let rig = Rig::new(server_config());
    let ((_port, refusing), hanging_up, mute) = (refusing_port(), Proxy::without_target(), Listener::new());
    let addresses = vec![refusing, hanging_up.address(), mute.address(), rig.server.local_addr()];
    let context = resolving(move |_| Ok(addresses.clone()));
    let client = context.connect_async_with(NAME, client_config(quiet_link().handshake_timeout(ms(200)))).unwrap();
    assert_flows(&client, &rig.queue);
    wait_until("the one that hangs up has been tried", || hanging_up.connections_accepted() > 0);
    assert!(mute.try_accept().is_some());
}

#[test]
fn a_look_up_that_hangs_holds_up_no_other_client_and_no_shutdown() {
    let rig = Rig::new(server_config());
    let (address, (entered, has_entered), (_keep_stuck, stuck)) =
        (rig.server.local_addr(), mpsc::channel(), mpsc::channel::<()>());
    let stuck = Mutex::new(stuck);
    let context = resolving(move |name| {
        if name == NAME {
            entered.send(()).unwrap();
            _ = stuck.lock().unwrap().recv_timeout(2 * DEADLINE);
        }
        Ok(vec![address])
    });
    let waiting = context.connect_async(NAME).unwrap();
    waiting.send(message("waits for the name")).unwrap();
    has_entered.recv_timeout(DEADLINE).unwrap();

    let started = Instant::now();
    let other = context.connect_async_with("other.invalid:1", client_config(quiet_link().heartbeat(ms(1)))).unwrap();
    assert_flows(&other, &rig.queue);
    wait_until("a heartbeat is answered", || other.stats().round_trip.is_some());
    assert_eq!(context.shutdown(ms(10)).unwrap_err().not_sent(), 1);
    assert!(started.elapsed() < DEADLINE);
}

#[test]
fn a_session_is_resumed_at_its_address_while_the_resolver_fails_or_hangs() {
    for hangs in [false, true] {
        let (rig, (_keep_stuck, stuck)) = (Rig::new(server_config()), mpsc::channel::<()>());
        let (answer, stuck) = (Mutex::new(Some(rig.proxy.address())), Mutex::new(stuck));
        let context = resolving(move |_| {
            let first = answer.lock().unwrap().take();
            if first.is_none() && hangs {
                _ = stuck.lock().unwrap().recv_timeout(2 * DEADLINE);
            }
            first.map(|address| vec![address]).ok_or(io::Error::other("no name service"))
        });
        let client = context.connect_async_with(NAME, client_config(quiet_link())).unwrap();
        for _ in 0..3 {
            assert_flows(&client, &rig.queue);
            rig.proxy.cut();
        }
    }
}

#[test]
fn an_answer_that_comes_after_its_dial_has_given_up_is_used_by_the_next() {
    let (rig, (answer, answers)) = (Rig::new(server_config()), mpsc::channel());
    let answers = Mutex::new(answers);
    let context = resolving(move |_| answers.lock().unwrap().recv_timeout(2 * DEADLINE).map_err(io::Error::other));
    let config = client_config(quiet_link()).redial(ms(200), ms(200));
    let client = context.connect_async_with(NAME, config).unwrap();
    answer.send(vec![rig.proxy.address()]).unwrap();
    assert_flows(&client, &rig.queue);
    rig.unplug();
    wait_until("the old address has been tried", || rig.proxy.connections_accepted() > 1);
    answer.send(vec![rig.server.local_addr()]).unwrap();
    assert_flows(&client, &rig.queue);
}

#[test]
fn a_look_up_that_hangs_is_tried_again_on_a_bounded_number_of_threads() {
    for hanging in [3, 4] {
        let (rig, (_keep_stuck, stuck)) = (Rig::new(server_config()), mpsc::channel::<()>());
        let (address, stuck, calls) = (rig.server.local_addr(), Mutex::new(stuck), Arc::new(AtomicUsize::new(0)));
        let counted = calls.clone();
        let context = resolving(move |_| {
            if counted.fetch_add(1, SeqCst) < hanging {
                _ = stuck.lock().unwrap().recv_timeout(2 * DEADLINE);
            }
            Ok(vec![address])
        });
        let config = client_config(quiet_link().handshake_timeout(ms(100)));
        let client = context.connect_async_with(NAME, config.clone()).unwrap();
        wait_until("the resolver has been called four times", || calls.load(SeqCst) >= 4);
        if hanging == 3 {
            assert_flows(&client, &rig.queue);
        } else {
            let reason = end_of(&context.connect_async_with(NAME, config.connect_timeout(ms(400))).unwrap());
            assert!(matches!(&reason, LostReason::Unreachable(text) if text.contains("look-up")), "{reason}");
            assert_eq!(calls.load(SeqCst), 4);
        }
    }
}

#[test]
fn a_peer_that_drops_each_connection_after_the_handshake_is_dialled_ever_less_often() {
    for protocol in PROTOCOLS {
        at_some_pace(ms(4), |first| {
            let (listener, events, started) = (Listener::new(), Events::default(), Instant::now());
            let config = client_config(events.watch(quiet_link())).redial(first, 1000 * first);
            let _client = listener.client(config.protocol(*protocol));
            for round in 0..8 {
                let mut peer = listener.accept();
                if *protocol == Protocol::Native {
                    peer.admit();
                }
                wait_until("the client has the connection", || events.changes().len() > 2 * round);
            }
            // Seven pauses that double, each cut by at most half.
            if started.elapsed() >= first * 127 / 2 { Ok(()) } else { Err(format!("{:?}", started.elapsed())) }
        });
    }
}

#[test]
fn a_server_that_is_never_reached_is_reported_with_the_last_failure() {
    let (_port, refusing) = refusing_port();
    let context = resolving(|_| Err(io::Error::other("no such name")));
    for (address, cause) in [(NAME.to_owned(), "no such name".to_owned()), (refusing.to_string(), refusing.to_string())]
    {
        at_some_pace(ms(50), |timeout| {
            let config = client_config(quiet_link()).connect_timeout(timeout);
            let client = context.connect_async_with(&address, config).unwrap();
            let accepted = client.send(message("nowhere")).is_ok();
            let error = client.flush(DEADLINE).unwrap_err();
            assert_eq!((error.not_sent(), error.unconfirmed()), (accepted.into(), 0));
            match reason_of(error.error()) {
                LostReason::Unreachable(text) if text.contains(&cause) => Ok(()),
                other => Err(other.to_string()),
            }
        });
    }
}

#[test]
fn a_closed_client_stops_dialling() {
    let (dead, clock, context) = (Listener::new(), Proxy::without_target(), Scoped::default());
    let [client, _ticking] = [dead.address(), clock.address()]
        .map(|address| context.connect_async_with(address, client_config(quiet_link())).unwrap());
    client.send(message("never sent")).unwrap();
    (0..3).for_each(|_| drop(dead.accept()));
    assert_eq!(client.close(ms(1)).unwrap_err().not_sent(), 1);

    let dials_during_ten_of_the_other = || {
        let (start, mut dials) = (clock.connections_accepted(), 0);
        wait_until("the other client has dialled", || {
            dials += std::iter::from_fn(|| dead.try_accept()).count();
            clock.connections_accepted() >= start + 10
        });
        dials
    };
    assert!(dials_during_ten_of_the_other() <= 1, "only a dial that was under way may still land");
    assert_eq!(dials_during_ten_of_the_other(), 0);
}

#[test]
fn a_client_that_closes_between_its_hello_and_the_welcome_says_goodbye() {
    at_some_pace(ms(50), |pause| {
        let listener = Listener::new();
        let client = listener.client(client_config(quiet_link()));
        let mut peer = listener.accept();
        peer.stream.peek(&mut [0]).unwrap();
        // The close has this long to overtake the welcome.
        let closing = std::thread::spawn(move || client.close(DEADLINE));
        let started = Instant::now();
        wait_until("the close has had its time", || closing.is_finished() || started.elapsed() > pause);
        peer.admit();
        let goodbye = link_frame(&[LinkMessage::Goodbye(None)]);
        let mut said = Vec::new();
        _ = peer.stream.read_to_end(&mut said);
        closing.join().unwrap().unwrap();
        said.ends_with(&goodbye).then_some(()).ok_or(format!("it said {said:?}"))
    });
}

#[test]
fn failed_handshakes_lengthen_the_pause_with_jitter_and_only_a_good_one_resets_it() {
    at_some_pace(ms(8), |first| {
        let (listener, events) = (Listener::new(), Events::default());
        let config = client_config(events.watch(quiet_link())).redial(first, 1000 * first);
        let _client = listener.client(config);
        let mut peer = listener.accept();
        let pause_after = |peer| {
            let hung_up = Instant::now();
            drop(peer);
            (listener.accept(), hung_up.elapsed())
        };
        let mut has_jitter = false;
        for full in (0..6).map(|failures| first * (1 << failures)) {
            let pause;
            (peer, pause) = pause_after(peer);
            // The reactor reads its clock once per turn, and that turn may have begun before the hang-up.
            if pause < full / 4 {
                return Err(format!("a pause of up to {full:?} took {pause:?}"));
            }
            has_jitter |= pause < full;
        }
        peer.admit();
        events.wait_for(&taskwire::LinkChange::Up);
        let (_, pause) = pause_after(peer);
        if has_jitter && pause < first * 32 { Ok(()) } else { Err(format!("jitter: {has_jitter}, then {pause:?}")) }
    });
}

#[test]
fn an_echo_of_the_handshake_is_refused_and_the_real_server_is_reached_later() {
    let (rig, echo) = (Rig::new(server_config()), Listener::new());
    rig.proxy.set_target(Some(echo.address()));
    let client = rig.client();
    client.send(message("for the real one")).unwrap();
    let peer = echo.accept();
    rig.plug_in();
    // It ends when the client hangs up.
    io::copy(&mut (&peer.stream).take(10_000), &mut &peer.stream).unwrap();
    assert_eq!(take_payloads(&rig.queue, 1), [b"for the real one"]);
}
