//! Tables, and workers that start in any order.

use crate::kit::*;
use crate::support::proxy::Proxy;
use crate::support::{DEADLINE, loopback, next, serve, wait_until};
use std::time::Duration;
use taskwire::mesh::{Change, Error, Mesh, Why};
use taskwire::{Context, IConnection, LostReason, ServerConfig};

#[test]
fn workers_start_in_any_order_and_each_reaches_all() {
    for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
        let (names, proxies) = (["a", "b", "c"], [(); 3].map(|()| Proxy::without_target()));
        let table: Table = names.iter().zip(&proxies).map(|(&name, proxy)| (name.into(), proxy.address())).collect();
        let mut workers: Vec<Worker> = Vec::new();
        for index in order {
            // Those before it have dialled in vain.
            wait_until("it is dialled", || workers.is_empty() || proxies[index].connections_accepted() > 0);
            assert!(workers.iter().all(|worker| worker.missing().iter().any(|(name, _)| name == names[index])));
            let worker = Worker::new(names[index]);
            proxies[index].set_target(Some(worker.server().local_addr()));
            worker.update(0, table.clone()).unwrap();
            workers.push(worker);
        }
        workers.iter().for_each(Worker::settle);
        for (from, to) in workers.iter().flat_map(|from| workers.iter().map(move |to| (from, to))) {
            from.open_channel_to(to).finish().unwrap();
            assert_eq!(next(&to.queue).peer().name(), from.name());
        }
    }
}

#[test]
fn a_wait_says_whom_it_waits_for_and_why() {
    let (a, silent, present, nobody) = (Worker::new("a"), Worker::new("b"), Worker::new("d"), Proxy::without_target());
    let table = [table_of(&[&a, &silent, &present]), vec![("c".into(), nobody.address())]].concat();
    [&a, &present].into_iter().for_each(|worker| worker.update(0, table.clone()).unwrap());

    wait_until(
        "each has its reason",
        || matches!(&a.missing()[..], [(b, Why::NotArrived), (c, Why::Dialling(Some(_)))] if b == "b" && c == "c"),
    );
    let text = a.wait(Duration::from_millis(1)).unwrap_err().to_string();
    assert!(text.contains(&format!("\"c\" at {} (the last dial failed: ", nobody.address())), "{text}");
}

#[test]
fn a_wait_fails_at_once_for_a_worker_at_the_wrong_place() {
    let (a, b) = (Worker::new("a"), Worker::new("b"));
    a.update(0, [a.entry(), ("c".into(), b.server().local_addr())]).unwrap();
    let error = a.wait(DEADLINE).unwrap_err();
    assert!(matches!(&error, Error::Unreachable { name, reason: LostReason::WrongPeer(_), .. } if name == "c"));
    a.expect_loss("c");
}

#[test]
fn a_worker_that_starts_after_the_connect_timeout_still_joins() {
    let brief = client_config(link()).connect_timeout(Duration::from_millis(300));
    let (a, late, proxy) = (Worker::with("a", config().client(brief)), Worker::new("b"), Proxy::without_target());
    let table = vec![a.entry(), ("b".into(), proxy.address())];
    a.update(0, table.clone()).unwrap();
    assert!(matches!(a.wait(DEADLINE), Err(Error::Unreachable { reason: LostReason::Unreachable(_), .. })));
    a.expect_loss("b");

    proxy.set_target(Some(late.server().local_addr()));
    late.update(0, table).unwrap();
    // On a busy machine even this dial can take too long.
    while a.next_change("b") != Change::Joined {}
}

#[test]
fn a_bound_server_is_taken_over_with_its_epoch_and_its_sessions() {
    let (context, server) = serve(ServerConfig::new().link(link().worker("b").epoch(5)));
    let a = Worker::new("a");
    let table = vec![a.entry(), ("b".into(), server.local_addr())];
    a.update(5, table.clone()).unwrap();
    wait_until("it is connected", || a.missing() == [("b".into(), Why::NotArrived)]);

    let queue = server.register_queue(TASK).unwrap();
    let b = Worker { mesh: Mesh::with_server(&context, server, "b", table, config()).unwrap(), queue };
    [&a, &b].into_iter().for_each(Worker::settle);
    // The session is older than the mesh, which still hears of its end.
    a.close(DEADLINE).unwrap();
    assert_eq!(b.next_change("a"), Change::Left);
}

#[test]
fn a_server_without_a_name_is_dialled_until_a_mesh_has_taken_it_over() {
    let ((context, server), a) = (serve(ServerConfig::new().link(link())), Worker::new("a"));
    let table = vec![a.entry(), ("b".into(), server.local_addr())];
    a.update(0, table.clone()).unwrap();
    wait_until("a dial has failed", || matches!(a.missing()[..], [(_, Why::Dialling(Some(_)))]));
    let _b = Mesh::with_server(&context, server, "b", table, config()).unwrap();
    a.settle();
}

#[test]
fn a_bad_table_gets_a_typed_error_and_changes_nothing() {
    let ([a, b], long) = (joined(["a", "b"]), "n".repeat(256));
    let (own, other, unbound) = (a.entry().1.to_string(), b.entry().1.to_string(), loopback().to_string());
    let (own, other) = (own.as_str(), other.as_str());
    let check = |table: &[(&str, &str)], is_right: fn(&Error) -> bool| {
        let bound = Mesh::bind(&Context::new().unwrap(), "a", table.iter().copied(), config());
        for error in [bound.unwrap_err(), a.update(1, table.iter().copied()).unwrap_err()] {
            assert!(is_right(&error), "{table:?}: {error:?}");
        }
    };
    let is_bad_address = |error: &Error| matches!(error, Error::BadEntry { name, cause: taskwire::Error::InvalidAddress { .. }, .. } if name == "b");
    check(&[], |error| matches!(error, Error::UnknownName(name) if name == "a"));
    check(&[("b", other)], |error| matches!(error, Error::UnknownName(name) if name == "a"));
    check(&[("a", own), ("", other)], |error| matches!(error, Error::EmptyName));
    check(&[("a", own), ("a", other)], |error| matches!(error, Error::DuplicateName(name) if name == "a"));
    check(&[("a", own), (&long, other)], |error| matches!(error, Error::BadEntry { .. }));
    check(&[("a", own), ("b", "no port")], is_bad_address);
    check(&[("a", own), ("b", &unbound)], is_bad_address);

    assert!(matches!(a.declare_dead("z"), Err(Error::UnknownName(_))));
    assert!(matches!(a.redial("a"), Err(Error::OwnName(_))));
    assert!(a.client("z").is_none());
    assert_eq!((a.server().epoch(), a.client("b").unwrap().is_closed()), (0, false));
    a.expect_no_event();
}

#[test]
fn a_bad_setting_or_a_taken_port_gets_a_typed_error() {
    let (context, b) = (Context::new().unwrap(), Worker::new("b"));
    for peers in [vec![], vec![b.entry()]] {
        let table = [peers, vec![("a".into(), loopback())]].concat();
        let error = Mesh::bind(&context, "a", table, config().client(client_config(link()).budget(0))).unwrap_err();
        assert!(matches!(error, Error::Transport(taskwire::Error::InvalidSetting { setting: "budget", .. })));
    }
    let error = Mesh::bind(&context, "b", [b.entry()], config()).unwrap_err();
    assert!(matches!(error, Error::Transport(taskwire::Error::Bind { .. })));
}
