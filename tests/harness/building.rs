//! A wrong topology, setting or placement is refused by name.

use crate::kit::*;
use crate::support::loopback;
use crate::support::proxy::Proxy;
use std::time::Duration;
use taskwire::harness::{
    Grouping, RunError, Running, Stream, Topology, TopologyBuilder, TopologyConfig, Worker, WorkerConfig,
};

const SIDE: Stream<u64> = Stream::new("side");

fn with_spout(config: TopologyConfig) -> TopologyBuilder {
    let mut topology = Topology::builder_with("test", config);
    topology.spout("numbers", 1, emitting(0u64..));
    topology
}

fn refusal(add: impl FnOnce(&mut TopologyBuilder)) -> String {
    let mut topology = with_spout(TopologyConfig::new());
    add(&mut topology);
    topology.build().unwrap_err().to_string()
}

fn add_relay(topology: &mut TopologyBuilder, name: &str, parallelism: usize, inputs: &[&str]) {
    let bolt = topology.bolt(name, parallelism, relay::<u64>);
    inputs.iter().fold(bolt, |bolt, input| bolt.input(input, Grouping::shuffle()));
}

#[test]
fn a_wrong_component_is_refused_by_name() {
    let cases: [(&str, usize, &[&str], &str); 9] = [
        ("numbers", 1, &["numbers"], "two components are named `numbers`"),
        ("a", 0, &["numbers"], "component `a` has a parallelism of zero"),
        ("a", usize::MAX, &["numbers"], "component `a` takes the topology above 65536 tasks"),
        ("a", 1, &[], "bolt `a` has no input"),
        ("a", 1, &["nubmers"], "bolt `a` subscribes to unknown component `nubmers`"),
        ("a", 1, &["numbers", "numbers"], "bolt `a` subscribes to stream `default` of `numbers` twice"),
        ("a", 1, &["numbers", "a"], "the cycle a -> a could deadlock"),
        ("__acker", 1, &["numbers"], "the name \"__acker\" is empty"),
        ("a\0", 1, &["numbers"], "the name \"a\\0\" is empty"),
    ];
    for (name, parallelism, inputs, expected) in cases {
        let refusal = refusal(|topology| add_relay(topology, name, parallelism, inputs));
        assert!(refusal.starts_with(expected), "{refusal}");
    }
    assert_eq!(Topology::builder("empty").build().unwrap_err().to_string(), "the topology has no spout");
}

#[test]
fn a_cycle_is_named_without_the_bolts_around_it() {
    let refusal = refusal(|topology| {
        add_relay(topology, "after", 1, &["c"]);
        add_relay(topology, "a", 1, &["numbers", "c"]);
        add_relay(topology, "b", 1, &["a"]);
        add_relay(topology, "c", 1, &["b"]);
    });
    assert_eq!(refusal, "the cycle c -> a -> b -> c could deadlock");
}

#[test]
fn a_wrong_stream_is_refused_by_name() {
    assert_eq!(
        refusal(|it| _ = it.bolt("a", 1, relay::<i8>).input("numbers", Grouping::all())),
        "bolt `a` takes `i8`, but stream `default` of `numbers` carries `u64`"
    );
    assert_eq!(
        refusal(|it| _ = it.bolt("a", 1, relay::<u64>).input_from("numbers", SIDE, Grouping::all())),
        "bolt `a` subscribes to stream `side`, which `numbers` does not declare"
    );
    assert_eq!(
        refusal(|it| _ = it.spout("b", 1, emitting(0u64..)).declare(SIDE).declare(SIDE)),
        "component `b` declares stream `side` twice"
    );
}

#[test]
fn a_stream_is_direct_for_all_of_its_subscribers_or_for_none() {
    let refusal = refusal(|topology| {
        add_relay(topology, "plain", 1, &["numbers"]);
        topology.bolt("direct", 1, relay::<u64>).input("numbers", Grouping::direct());
    });
    assert_eq!(
        refusal,
        "bolt `direct` takes stream `default` of `numbers` directly, but that stream is not only direct"
    );
}

#[test]
fn a_senseless_setting_is_refused_by_name() {
    let new = TopologyConfig::new;
    for (setting, config) in [
        ("ackers", new().ackers(2000)),
        ("ack_timeout", new().ack_timeout(Duration::ZERO)),
        ("max_pending", new().max_pending(0)),
        ("queue_capacity", new().queue_capacity(0)),
        ("watermarks", new().watermarks(0.8, 0.2)),
        ("watermarks", new().watermarks(f64::NAN, 0.2)),
        ("serialize_threads", new().serialize_threads(65)),
        ("deserialize_threads", new().deserialize_threads(65)),
        ("heartbeat", new().heartbeat(Duration::ZERO)),
        ("stuck_timeout", new().stuck_timeout(MILLISECOND)),
        ("target_delay", new().target_delay(MILLISECOND)),
        ("throttle", new().throttle(Duration::ZERO)),
    ] {
        let refusal = with_spout(config).build().unwrap_err().to_string();
        assert!(refusal.starts_with(&format!("invalid setting `{setting}`")), "{refusal}");
    }
}

#[test]
fn the_most_extreme_settings_run() {
    let (never, most) = (Duration::MAX, usize::MAX);
    let config = acking().ack_timeout(never).heartbeat(never).stuck_timeout(never).throttle(never);
    for config in [config.clone().max_pending(most).queue_capacity(most), config.queue_capacity(1).watermarks(0., 1.)] {
        let (numbers, mut topology) = (Replaying::new(300), Topology::builder_with("test", config));
        topology.spout("numbers", 1, clones(&numbers));
        topology.bolt("relay", 2, relay::<u64>).input("numbers", Grouping::shuffle()).tick(never);
        run(topology, 2).unwrap();
        assert_eq!(numbers.acked.sorted(), below(300));
    }
}

#[test]
fn a_senseless_placement_is_refused() {
    let topology = with_spout(TopologyConfig::new()).build().unwrap();
    assert!(matches!(topology.start(0), Err(RunError::Placement(_))));
    assert!(matches!(topology.bind(0, "no port"), Err(RunError::Transport(_))));
    let worker = topology.bind(1, loopback()).unwrap();
    let table = [worker.local_addr()];
    assert_eq!(
        worker.start(table).unwrap_err().to_string(),
        "invalid placement: a table of 1 addresses has no worker 1"
    );
}

#[test]
fn workers_of_different_shapes_refuse_each_other_even_with_acking() {
    let bind = |index| {
        let mut topology = with_spout(acking());
        add_relay(&mut topology, "relay", 1 + index, &["numbers"]);
        topology.build().unwrap().bind(index, loopback()).unwrap()
    };
    let (first, second) = (bind(0), bind(1));
    let table = [first.local_addr(), second.local_addr()];
    let error = outcome(&first.start(table).unwrap()).unwrap_err().to_string();
    assert!(error.starts_with("worker 1 was lost: wrong peer") && error.contains("shape"), "{error}");
}

#[test]
fn the_master_refuses_a_worker_whose_table_has_another_length() {
    let topology = with_spout(acking()).build().unwrap();
    let config = WorkerConfig::new().close_timeout(MILLISECOND);
    let [master, other] = [0, 1].map(|index| topology.bind_with(index, loopback(), config.clone()).unwrap());
    let absent = Proxy::without_target();
    let table = [master.local_addr(), other.local_addr(), absent.address()];
    let (master, _other) = (master.start(&table[..2]).unwrap(), other.start(table).unwrap());
    assert_eq!(outcome(&master).unwrap_err().to_string(), "invalid placement: worker 1 has 3 addresses, the master 2");
}

#[test]
fn the_handles_cross_threads() {
    fn shared<T: Send + Sync + std::fmt::Debug>() {}
    shared::<(Topology, Worker, Running, RunError)>();
}
