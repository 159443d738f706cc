//! Workers with the default timeouts, in the simulated network.

use std::time::Duration;
use taskwire::mesh::{Change, Error, Mesh, MeshConfig};
use taskwire::testing::Network;
use taskwire::{ClientConfig, Delivery, IConnection, LostReason, Outbound, TaskId, TaskMessage};

const TABLE: [(&str, &str); 2] = [("a", "a:7000"), ("b", "b:7000")];
const TASK: TaskId = TaskId(7);
/// Far below any timeout.
const MOMENT: Duration = Duration::from_millis(100);
const SECOND: Duration = Duration::from_secs(1);
const LONG: Duration = Duration::from_secs(300);

fn network() -> Network {
    let mut network = Network::new(1);
    _ = TABLE.map(|(name, _)| network.host(name));
    network
}

fn start(network: &mut Network, name: &str, table: &[(&str, &str)], config: MeshConfig) -> Mesh {
    let host = network.host(name);
    Mesh::bind(&network.context(host), name, table.iter().copied(), config).unwrap()
}

fn changes(mesh: &Mesh) -> Vec<Change> {
    std::iter::from_fn(|| mesh.try_recv().ok()).map(|event| event.change().clone()).collect()
}

fn joined() -> (Network, [Mesh; 2]) {
    let mut network = network();
    let meshes = ["a", "b"].map(|name| start(&mut network, name, &TABLE, MeshConfig::new()));
    network.run_for(MOMENT);
    assert_eq!(meshes.each_ref().map(changes), [[Change::Joined], [Change::Joined]]);
    (network, meshes)
}

fn message() -> TaskMessage {
    TaskMessage::new(TaskId(1), TASK, "hello")
}

#[test]
fn live_workers_join_again_after_an_outage_of_any_length() {
    let (mut network, [a, b]) = joined();
    let (hosts, queue) = (["a", "b"].map(|name| network.host(name)), b.server().register_queue(TASK).unwrap());
    network.partition(hosts[0], hosts[1]);
    network.run_for(LONG);
    assert!(a.client("b").unwrap().try_send(message()).is_err());
    network.heal(hosts[0], hosts[1]);
    network
        .block_on(Duration::from_secs(5), async { a.wait_async().await.and(b.wait_async().await) })
        .unwrap()
        .unwrap();
    for changes in [&a, &b].map(changes) {
        assert!(matches!(changes[..], [Change::Lost(_), Change::Joined]), "{changes:?}");
    }
    a.client("b").unwrap().try_send(message()).unwrap();
    assert!(matches!(network.block_on(MOMENT, queue.recv_async()), Ok(Ok(Delivery::Batch(_)))));
}

#[test]
fn a_late_starter_is_dialled_as_soon_as_it_arrives() {
    let mut network = network();
    let a = start(&mut network, "a", &TABLE, MeshConfig::new());
    network.run_for(LONG);
    assert!(matches!(a.try_wait(), Err(Error::Unreachable { .. })));
    let _b = start(&mut network, "b", &TABLE, MeshConfig::new());
    network.run_for(Duration::from_millis(20));
    a.try_wait().unwrap();
}

#[test]
fn a_late_order_changes_nothing() {
    let (mut network, [a, b]) = joined();
    a.update(2, TABLE).unwrap();
    assert!(matches!(a.update(1, [TABLE[0]]), Err(Error::OldEpoch { given: 1, current: 2, .. })));
    b.update(1, TABLE).unwrap();
    network.run_for(MOMENT);
    assert_eq!((a.server().epoch(), changes(&a), a.client("b").is_some()), (2, vec![], true));
}

#[test]
fn a_peer_that_leaves_before_it_has_joined_is_not_waited_for() {
    // Either of them may have yet to hear of the other.
    for (of_a, of_b) in [(&TABLE[..], &TABLE[..]), (&TABLE[..1], &TABLE[..]), (&TABLE[..], &TABLE[1..])] {
        let mut network = network();
        let b = start(&mut network, "b", of_b, MeshConfig::new());
        let a = start(&mut network, "a", of_a, MeshConfig::new());
        if of_b.len() == 1 {
            network.run_for(MOMENT);
        }
        network.block_on(MOMENT, b.close_async()).unwrap().unwrap();
        network.run_for(MOMENT);
        a.update(0, TABLE).unwrap();
        a.try_wait().unwrap();
        assert_eq!(changes(&a).into_iter().find(|change| *change != Change::Joined), Some(Change::Left));
        network.block_on(MOMENT, a.close_async()).unwrap().unwrap();
    }
}

#[test]
fn messages_for_a_peer_that_has_left_are_lost_at_once() {
    let mut network = network();
    let a = start(&mut network, "a", &TABLE[..1], MeshConfig::new());
    let b = start(&mut network, "b", &TABLE, MeshConfig::new());
    network.block_on(MOMENT, b.close_async()).unwrap().unwrap();
    network.run_for(MOMENT);
    a.update(0, TABLE).unwrap();
    a.client("b").unwrap().try_send(message()).unwrap();
    let error = network.block_on(MOMENT, a.close_async()).unwrap().unwrap_err();
    let Error::Undelivered { cause, .. } = error else { panic!("{error}") };
    assert!(matches!(cause.error(), taskwire::Error::Lost(LostReason::ServerClosed)), "{cause}");
}

#[test]
fn a_name_that_comes_back_into_the_table_is_waited_for() {
    let (mut network, [a, b]) = joined();
    a.update(0, [TABLE[0]]).unwrap();
    network.run_for(LONG);
    network.block_on(MOMENT, b.close_async()).unwrap().unwrap();
    network.run_for(MOMENT);
    a.update(0, TABLE).unwrap();
    assert!(matches!(a.try_wait(), Err(Error::Waiting(_))));
}

#[test]
fn closing_together_waits_for_a_peer_that_starts_late() {
    let mut network = network();
    let a = start(&mut network, "a", &TABLE, MeshConfig::new().close_together(true));
    let queue = a.server().register_queue(TASK).unwrap();
    network.block_on(Duration::from_secs(10), a.close_async()).unwrap_err();
    let b = start(&mut network, "b", &TABLE, MeshConfig::new().close_together(true));
    b.client("a").unwrap().try_send(message()).unwrap();
    let both = futures::future::try_join(a.close_async(), b.close_async());
    network.block_on(MOMENT, both).unwrap().unwrap();
    assert!(matches!(queue.try_recv(), Ok(Delivery::Batch(_))));
}

#[test]
fn a_worker_that_is_evicted_on_arrival_does_not_dial_in_a_tight_loop() {
    let (mut network, [a, _b]) = joined();
    let mut evictions = 0;
    _ = network.run_until(Duration::from_secs(10), || {
        evictions += a.server().evict("b");
        false
    });
    assert!((2..30).contains(&evictions), "{evictions}");
}

#[test]
fn a_peer_that_is_killed_after_our_client_has_closed_does_not_hold_up_the_close() {
    for is_cut_before in [false, true] {
        let mut network = network();
        let [a, b] = ["a", "b"].map(|name| start(&mut network, name, &TABLE, MeshConfig::new().close_together(true)));
        let hosts = ["a", "b"].map(|name| network.host(name));
        network.run_for(MOMENT);
        network.block_on(MOMENT, a.close_async()).unwrap_err();
        if is_cut_before {
            // A peer that is alive has to notice nothing.
            network.partition(hosts[0], hosts[1]);
            network.run_for(Duration::from_secs(30));
            network.heal(hosts[0], hosts[1]);
            network.block_on(LONG, a.close_async()).unwrap_err();
        }
        assert_eq!([&a, &b].map(changes), [vec![Change::Joined], vec![Change::Joined, Change::Left]]);
        network.kill(hosts[1]);
        network.block_on(MOMENT, a.close_async()).unwrap().unwrap();
        assert!(matches!(changes(&a)[..], [Change::Lost(_)]));
    }
}

#[test]
fn a_close_that_waits_for_a_broken_connection_opens_no_session_with_a_live_peer() {
    let mut network = network();
    let slow = MeshConfig::new().client(ClientConfig::new().redial(10 * SECOND, 10 * SECOND));
    let a = start(&mut network, "a", &TABLE, MeshConfig::new().close_together(true));
    let b = start(&mut network, "b", &TABLE, slow);
    let hosts = ["a", "b"].map(|name| network.host(name));
    network.run_for(MOMENT);
    network.block_on(MOMENT, a.close_async()).unwrap_err();
    for _ in 0..3 {
        network.cut(hosts[0], hosts[1]);
        network.block_on(20 * SECOND, a.close_async()).unwrap_err();
        assert_eq!((b.server().stats().sessions, b.server().stats().rejected_connections), (0, 0));
    }
    assert_eq!(changes(&b), [Change::Joined, Change::Left]);
    network.block_on(MOMENT, futures::future::try_join(a.close_async(), b.close_async())).unwrap().unwrap();
}
