//! The statistics as JSON and as metrics, from servers and clients on the simulated network.

mod recorder;

use recorder::Memory;
use serde_json::json;
use std::collections::BTreeSet;
use std::time::Duration;
use taskwire::metrics::Publisher;
use taskwire::testing::Network;
use taskwire::{AsyncClient, ClientConfig, Context, IConnection, Outbound, Server, TaskId, TaskMessage};

const SECOND: Duration = Duration::from_secs(1);

struct Rig {
    network: Network,
    context: Context,
    server: Server,
}

impl Rig {
    fn new() -> Self {
        let mut network = Network::new(1);
        let host = network.host("host");
        let context = network.context(host);
        Self { server: context.bind("host:7000").unwrap(), network, context }
    }

    /// A client that has sent `count` messages to `task`, a second ago.
    fn client(&mut self, name: &str, task: u32, count: usize) -> AsyncClient {
        let client = self.context.connect_async_with("host:7000", ClientConfig::new().name(name)).unwrap();
        (0..count).for_each(|_| client.try_send(TaskMessage::new(TaskId(0), TaskId(task), "abc")).unwrap());
        self.network.run_for(SECOND);
        client
    }

    fn end(&mut self, client: &AsyncClient) {
        client.abort();
        self.network.run_for(SECOND);
    }
}

fn with_recorder(test: impl FnOnce(&Memory)) {
    let memory = Memory::default();
    metrics::with_local_recorder(&memory, || test(&memory));
}

#[test]
fn statistics_serialize_with_plain_ids_tags_and_peers() {
    let mut rig = Rig::new();
    let _queue = rig.server.register_queue(TaskId(2)).unwrap();
    let client = rig.client("a \"name\"", 2, 3);
    let stats = rig.server.stats();
    let (server, client) = (json!(stats), json!(client.stats()));
    let peer = json!({"name": "a \"name\"", "epoch": 0, "address": "10.0.0.1:32768"});
    assert_eq!([&server["peers"][0]["peer"], &server["channels"][0]["remote"]], [&peer; 2]);
    assert_eq!([&server["messages"], &server["tasks"][0]["task"], &client["channels"][0]["target"]], [3, 2, 2]);
    assert_eq!(client["channels"][0]["tag"], stats.channels[0].tag.unwrap().to_string());
    assert!(client["channels"][0]["channel"].is_u64() && server["round_trip"].is_null());
    assert_eq!(client["round_trip"], json!({"secs": 0, "nanos": 2_000_000}));
}

#[test]
fn the_manual_lists_exactly_what_is_published() {
    with_recorder(|memory| {
        let mut rig = Rig::new();
        let _queue = rig.server.register_queue(TaskId(2)).unwrap();
        let client = rig.client("a", 2, 1);
        Publisher::new("client").publish(&client.stats());
        Publisher::new("server").publish(&rig.server.stats());

        let published: BTreeSet<_> =
            memory.all("").iter().map(|it| it.0.split_once('{').unwrap().0.to_owned()).collect();
        let descriptions = memory.descriptions.lock().clone();
        assert!(descriptions.keys().eq(&published));
        let rows = descriptions.iter().map(|(name, (kind, help))| format!("| `{name}` | {kind} | {help} |"));
        let manual = include_str!("../../docs/operating.md").lines().filter(|line| line.starts_with("| `taskwire_"));
        assert_eq!(rows.collect::<BTreeSet<_>>(), manual.map(String::from).collect());
    });
}

#[test]
fn counters_rise_once_for_each_message_even_when_a_client_is_replaced() {
    with_recorder(|memory| {
        let (mut rig, mut publisher) = (Rig::new(), Publisher::new("b").label("job", "j"));
        let _queue = rig.server.register_queue(TaskId(2)).unwrap();
        for (count, total) in [(5, 5.0), (2, 7.0), (3, 10.0)] {
            let client = rig.client("a", 2, count);
            (0..2).for_each(|_| publisher.publish(&client.stats()));
            assert_eq!(memory.value("taskwire_messages_total{connection=b,job=j}"), total);
        }
        assert_eq!(memory.value("taskwire_round_trip_seconds"), 0.002);
        drop(publisher);
        assert_eq!((memory.value("taskwire_sessions"), memory.value("taskwire_messages_total")), (0.0, 10.0));
    });
}

#[test]
fn an_unknown_round_trip_has_no_value() {
    const SERIES: &str = "taskwire_round_trip_seconds";
    with_recorder(|memory| {
        let (mut rig, mut publisher) = (Rig::new(), Publisher::new("c"));
        let unanswered = rig.context.connect_async("host:7001").unwrap();
        publisher.publish(&unanswered.stats());
        assert_eq!(memory.all(SERIES), []);
        publisher.publish(&rig.client("a", 2, 0).stats());
        assert_eq!(memory.value(SERIES), 0.002);
        publisher.publish(&unanswered.stats());
        assert!(memory.value(SERIES).is_nan());
    });
}

#[test]
fn blocked_time_is_counted_in_seconds_however_often_it_is_published() {
    with_recorder(|memory| {
        let (mut rig, mut publisher) = (Rig::new(), Publisher::new("c"));
        let (_queue, client) = (rig.server.register_queue(TaskId(2)).unwrap(), rig.client("a", 2, 0));
        let mut channel = client.channel(TaskId(1), TaskId(2)).unwrap();
        for _ in 0..40 {
            while channel.try_send(&[0; 60_000]).is_ok() {}
            rig.network.run_for(SECOND / 4);
            publisher.publish(&client.stats());
        }
        let blocked = client.stats().channels[0].blocked;
        assert!(blocked > 5 * SECOND, "{blocked:?}");
        assert_eq!(memory.value("taskwire_channel_blocked_seconds_total"), blocked.as_secs() as f64);
    });
}

#[test]
fn what_has_gone_is_set_to_zero_once_and_then_left_alone() {
    with_recorder(|memory| {
        let (mut rig, mut publisher) = (Rig::new(), Publisher::new("s"));
        let queue = rig.server.register_queue(TaskId(2)).unwrap();
        let client = rig.client("a", 2, 3);
        let gauges = ["taskwire_peer_sessions{connection=s,peer=a}", "taskwire_task_queued_bytes{connection=s,task=2}"];
        publisher.publish(&rig.server.stats());
        assert_eq!(gauges.map(|it| memory.value(it)), [1.0, 12.0]);

        drop(queue);
        rig.end(&client);
        publisher.publish(&rig.server.stats());
        assert_eq!(gauges.map(|it| memory.value(it)), [0.0; 2]);
        memory.forget();
        publisher.publish(&rig.server.stats());
        assert!(memory.all("").iter().all(|(series, _)| series.ends_with("{connection=s}")));

        let _returned = rig.client("a", 2, 0);
        publisher.publish(&rig.server.stats());
        assert_eq!(memory.value(gauges[0]), 1.0);
    });
}

#[test]
fn peers_and_tasks_that_keep_changing_add_no_series_beyond_the_limits() {
    with_recorder(|memory| {
        let (mut rig, mut publisher) = (Rig::new(), Publisher::new("s").max_peers(2).max_tasks(1));
        let mut live = Vec::new();
        for index in 0..20 {
            let queue = rig.server.register_queue(TaskId(index)).unwrap();
            let client = rig.client(&format!("worker-{index}"), index, 2);
            publisher.publish(&rig.server.stats());
            if index < 17 { rig.end(&client) } else { live.push((queue, client)) }
        }
        let values = |name| memory.all(&format!("taskwire_{name}{{connection=s,"));
        let sessions = [("peer=worker-0}".into(), 0.0), ("peer=worker-1}".into(), 0.0), ("peer=}".into(), 3.0)];
        assert_eq!(values("peer_sessions"), sessions);
        assert_eq!(values("task_messages_total"), [("task=0}".into(), 2.0), ("task=}".into(), 38.0)]);
        assert!((2.9..3.0).contains(&values("task_oldest_seconds")[1].1));
    });
}
