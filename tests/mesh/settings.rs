//! The caller's own settings and hooks.

use crate::kit::*;
use crate::support::{DEADLINE, wait_until};
use std::sync::{Arc, Mutex};
use taskwire::mesh::{Change, Error, Mesh, MeshConfig};
use taskwire::{LinkChange, LinkConfig, LostReason, ServerConfig};

type Log = Arc<Mutex<Vec<(String, LinkChange)>>>;

fn logging() -> (LinkConfig, Log) {
    let log = Log::default();
    let shared = log.clone();
    let link = link().on_event(move |event| {
        shared.lock().unwrap().push((event.remote().unwrap().name().into(), event.change().clone()));
    });
    (link, log)
}

#[test]
fn the_hooks_of_the_server_and_the_clients_still_run() {
    let ((server, on_server), (client, on_client)) = (logging(), logging());
    let a = Worker::with("a", config().server(ServerConfig::new().link(server)).client(client_config(client)));
    let b = Worker::new("b");
    join(0, &table_of(&[&a, &b]), &[&a, &b]);
    for log in [on_server, on_client] {
        wait_until("the hook has run", || *log.lock().unwrap() == [("b".into(), LinkChange::Up)]);
    }
}

#[test]
fn a_hook_that_panics_does_not_blind_the_mesh() {
    let a = Worker::with("a", config_with(link().on_event(|_| std::panic::resume_unwind(Box::new(())))));
    let b = Worker::new("b");
    join(0, &table_of(&[&a, &b]), &[&a, &b]);
    b.close(DEADLINE).unwrap();
    assert_eq!(a.next_change("b"), Change::Left);
}

#[test]
fn the_job_name_and_the_admission_rule_still_hold() {
    let picky = ServerConfig::new().link(link()).admit(|peer, _, _| peer.name() == "a");
    let (a, b) = (Worker::with("a", config().server(picky)), Worker::new("b"));
    join(0, &table_of(&[&a, &b]), &[&a, &b]);
    let _local = a.open_channel_to(&a);
    let mut refused = b.channel_to("a");
    _ = refused.send(b"refused");
    assert_eq!(end_of(refused.wait_closed(DEADLINE)), LostReason::NotAdmitted);

    let stranger = Worker::with("c", config_with(link().job("another")));
    stranger.update(0, table_of(&[&a, &stranger])).unwrap();
    assert!(matches!(stranger.wait(DEADLINE), Err(Error::Unreachable { reason: LostReason::WrongPeer(_), .. })));
}

#[cfg(feature = "tls")]
#[test]
fn under_mutual_tls_only_the_same_certificate_replaces_a_peer() {
    use crate::pki::{Authority, SERVER_NAME, VERSIONS};
    use taskwire::IConnection;
    use taskwire::mesh::Cause;
    use taskwire::tls::ClientTls;

    let authority = Authority::new("ours", VERSIONS[0]);
    let secure = |name, rustls| {
        let client = client_config(link()).tls(ClientTls::from(rustls).server_name(SERVER_NAME));
        Worker::with(name, config().server(ServerConfig::new().link(link()).tls(authority.server())).client(client))
    };
    let own = authority.client();
    let (a, b) = (secure("a", authority.client()), secure("b", own.clone()));
    let proxies = join_through_proxies([&a, &b]);
    let _channel = b.open_channel_to(&a);
    proxies.iter().for_each(block);
    let connections = || a.server().stats().connections + a.client("b").unwrap().stats().connections;
    wait_until("the connections are gone", || connections() == 0);

    let (impostor, successor) = (secure("b", authority.client()), secure("b", own));
    impostor.update(0, table_of(&[&a, &impostor])).unwrap();
    let _other = impostor.open_channel_to(&a);
    a.expect_no_event();
    successor.update(0, table_of(&[&a, &successor])).unwrap();
    assert_eq!(a.expect_loss("b"), Cause::Replaced);
}

/// The caller's hook runs before the mesh's own has heard of the loss.
#[test]
fn a_hook_can_have_a_lost_client_replaced() {
    let calls: [fn(&Mesh, &Table); 2] =
        [|mesh, _| mesh.redial("b").unwrap(), |mesh, table| mesh.update(0, table.clone()).unwrap()];
    for replace in calls {
        let slot = Arc::new(Mutex::new(None::<(Mesh, Table)>));
        let shared = slot.clone();
        let hooked = link().on_event(move |event| {
            if let Some((mesh, table)) =
                shared.lock().unwrap().take_if(|_| matches!(event.change(), LinkChange::Lost(_)))
            {
                replace(&mesh, &table);
            }
        });
        let (a, b) = (Worker::with("a", config().client(client_config(hooked))), Worker::new("b"));
        join(0, &table_of(&[&a, &b]), &[&a, &b]);
        *slot.lock().unwrap() = Some((a.mesh.clone(), table_of(&[&a, &b])));

        b.server().evict("a");
        assert_eq!(a.expect_loss("b").reason(), LostReason::Evicted);
        assert_eq!(a.next_change("b"), Change::Joined);
        a.open_channel_to(&b);
    }
}

#[test]
fn one_link_setting_serves_the_server_and_the_clients() {
    let job = || link().job("clicks").epoch(4);
    // The later calls bring link settings of another job.
    let shared = MeshConfig::new().link(job()).server(ServerConfig::new()).client(client_config(link()));
    let (a, b) = (Worker::with("a", shared), Worker::with("b", config_with(job())));
    assert_eq!(a.server().epoch(), 4);
    join(4, &table_of(&[&a, &b]), &[&a, &b]);
}
