//! A server ends sessions by name, by epoch, and to make way for their successors.

use crate::rig::*;
use crate::support::proxy::{Direction, Faults, Proxy};
use crate::support::{DEADLINE, next, wait_until};
use std::time::Duration;
use taskwire::{AsyncClient, ClientConfig, Delivery, Error, IConnection, LinkConfig, LostReason, ServerConfig, TaskId};

/// A client that can be made to look dead.
struct Worker {
    client: AsyncClient,
    proxy: Proxy,
}

impl Worker {
    fn start(rig: &Rig, name: &str) -> Self {
        let proxy = Proxy::to(rig.server.local_addr());
        Self { client: rig.context.connect_async_with(proxy.address(), ClientConfig::new().name(name)).unwrap(), proxy }
    }

    fn deposit(&self, source: u32) -> Flow {
        let mut flow = Flow::open(&self.client, TaskId(source), TARGET, 10);
        flow.deposit(1);
        flow
    }

    fn die(&self, rig: &Rig) {
        let absent = || rig.server.stats().peers.iter().filter(|it| !it.connected).count();
        let before = absent();
        self.proxy.set_target(None);
        self.proxy.cut();
        wait_until("the server misses it", || absent() > before);
    }
}

/// Its own client is closed, so that it takes no session.
fn rig(config: ServerConfig) -> Rig {
    let rig = Rig::with(config, ClientConfig::new());
    wait_until("it has a session", || rig.client.stats().sessions == 1);
    rig.client.close(DEADLINE).unwrap();
    wait_until("it has left", || rig.server.stats().sessions == 0);
    rig
}

#[test]
fn eviction_ends_every_session_of_the_name_after_its_data_and_the_name_may_come_back() {
    let rig = Rig::new();
    let [connected, dead, other] = ["w", "w", "other"].map(|name| Worker::start(&rig, name));
    let local = rig.server.local_client_with(ClientConfig::new().name("w")).unwrap();
    let mut flows =
        [connected.deposit(1), dead.deposit(2), other.deposit(3), Flow::open(&local, TaskId(4), TARGET, 10)];
    flows[3].deposit(1);
    dead.die(&rig);

    assert_eq!([rig.server.evict("w"), rig.server.evict("w")], [3, 0]);
    let mut tally = Tally::new(10);
    for _ in 0..3 {
        let delivery = tally.take_batches(&rig.queue);
        assert_eq!((delivery.peer().name(), tally.of(delivery.source())), ("w", 1));
        assert_lost(delivery, LostReason::Evicted);
    }
    for client in [&connected.client, &local] {
        assert_failed_with(&client.wait_closed(DEADLINE).unwrap_err(), LostReason::Evicted);
    }
    flows[2].deposit(1);
    let _back = Worker::start(&rig, "w").deposit(5);
}

#[test]
fn evicting_one_session_spares_its_namesake() {
    let rig = Rig::new();
    let [old, new] = ["w"; 2].map(|name| Worker::start(&rig, name));
    let _flow = old.deposit(1);
    let peer = next(&rig.queue).peer().clone();
    let mut flow = new.deposit(2);
    assert_eq!([(); 2].map(|()| rig.server.evict_session(&peer)), [true, false]);
    flow.deposit(1);
}

#[test]
fn a_new_epoch_ends_the_old_sessions_and_keeps_the_port_and_the_queue() {
    let rig = Rig::new();
    let local = rig.server.local_client();
    let mut flows = [rig.flow(1, 10), Flow::open(&local, TaskId(2), TARGET, 10)];
    flows.iter_mut().for_each(|flow| flow.deposit(1));
    rig.server.set_epoch(8).unwrap();
    assert_eq!(rig.server.epoch(), 8);
    for client in [&rig.client, &local, &rig.another_client()] {
        let error = client.wait_closed(DEADLINE).unwrap_err();
        assert!(error.to_string().contains("of epoch 0, the server of epoch 8"), "{error}");
    }
    let config = ClientConfig::new().link(LinkConfig::new().epoch(8));
    let clients = [rig.context.connect_async_with(rig.server.local_addr(), config).unwrap(), rig.server.local_client()];
    let mut new: Vec<_> = (3..).zip(&clients).map(|(source, it)| Flow::open(it, TaskId(source), TARGET, 10)).collect();
    new.iter_mut().for_each(|flow| flow.deposit(1));
    rig.server.set_epoch(8).unwrap();
    let late = rig.server.set_epoch(7).unwrap_err();
    assert!(matches!(late, Error::InvalidSetting { setting: "epoch", .. }) && rig.server.epoch() == 8, "{late}");

    let mut seen: Vec<_> = std::iter::from_fn(|| rig.queue.try_recv().ok())
        .map(|delivery| (delivery.source().0, delivery.peer().epoch(), matches!(delivery, Delivery::Lost(_))))
        .collect();
    seen.sort_unstable();
    assert_eq!(seen, [(1, 0, false), (1, 0, true), (2, 0, false), (2, 0, true), (3, 8, false), (4, 8, false)]);
}

#[test]
fn at_the_session_limit_a_dead_session_gives_way_to_its_successor_and_to_nobody_else() {
    let rig = rig(ServerConfig::new().max_sessions(3));
    let [dead, unnamed, alive] = ["dead", "", "alive"].map(|name| Worker::start(&rig, name));
    let _flows = [dead.deposit(1), unnamed.deposit(2), alive.deposit(3)];
    [&dead, &unnamed].iter().for_each(|worker| worker.die(&rig));
    for name in ["", "alive", "stranger"] {
        let newcomer = Worker::start(&rig, name);
        assert_failed_with(&newcomer.client.wait_closed(DEADLINE).unwrap_err(), LostReason::SessionLimit);
    }
    let successor = Worker::start(&rig, "dead");
    let _flow = successor.deposit(4);
    let lost = Tally::new(10).take_batches(&rig.queue);
    assert_eq!(lost.source(), TaskId(1));
    assert_lost(lost, LostReason::Evicted);
}

#[test]
fn at_a_channel_limit_a_dead_session_gives_way_to_its_successor_and_to_nobody_else() {
    for (config, is_shared) in
        [(ServerConfig::new().max_channels(10), true), (ServerConfig::new().max_channels_per_peer(10), false)]
    {
        let rig = rig(config);
        let dead = Worker::start(&rig, "w");
        let _flows: Vec<_> = (0..10).map(|source| dead.deposit(source)).collect();
        dead.die(&rig);
        if is_shared {
            let stranger = Worker::start(&rig, "stranger");
            let channel = stranger.client.channel(SOURCE, TARGET).unwrap();
            assert_failed_with(&channel.wait_closed(DEADLINE).unwrap_err(), LostReason::ChannelLimit);
            // Or its request could outlive it, and take one of the places.
            stranger.client.close(DEADLINE).unwrap();
        }
        let successor = Worker::start(&rig, "w");
        std::thread::scope(|scope| {
            let sending = scope.spawn(|| (10..20).map(|source| successor.deposit(source)).collect::<Vec<_>>());
            let mut tally = Tally::new(10);
            (0..10).for_each(|_| assert_lost(tally.take_batches(&rig.queue), LostReason::Evicted));
            let _flows = sending.join().unwrap();
            tally.take(&rig.queue, 20);
        });
    }
}

#[test]
fn below_every_limit_a_namesake_leaves_a_waiting_session_alone() {
    let rig = Rig::new();
    let cut_off = Worker::start(&rig, "w");
    let mut flow = cut_off.deposit(1);
    cut_off.die(&rig);
    let _other = Worker::start(&rig, "w").deposit(2);
    cut_off.proxy.set_target(Some(rig.server.local_addr()));
    flow.deposit(1);
}

#[test]
fn lost_welcomes_leave_one_session() {
    let rig = rig(ServerConfig::new().max_sessions(1));
    let proxy = Proxy::to(rig.server.local_addr());
    proxy.set_faults(Direction::ToClient, Faults { swallow: true, ..Faults::default() });
    let config = ClientConfig::new().link(LinkConfig::new().handshake_timeout(Duration::from_millis(100)));
    let client = rig.context.connect_async_with(proxy.address(), config).unwrap();
    wait_until("it has tried again", || proxy.connections_accepted() > 3);
    proxy.set_faults(Direction::ToClient, Faults::default());
    Flow::open(&client, SOURCE, TARGET, 10).deposit(1);
    assert_eq!(rig.server.stats().sessions, 1);
}
