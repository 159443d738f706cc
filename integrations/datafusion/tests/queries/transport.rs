//! What the transport promises a query.

use crate::cluster::{Cluster, DEADLINE, Network, ONE_AT_A_TIME, SCALE, coordinator, run, wait_until};
use crate::support::tpch;
use datafusion::error::DataFusionError;
use datafusion::prelude::SessionContext;
use datafusion_distributed::{DistributedExt, Worker, WorkerQueryContext};
use futures::{StreamExt, TryStreamExt};
use http::HeaderMap;
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use taskwire::streams::{Error, Streams, StreamsConfig};
use taskwire_datafusion::{Transport, WorkerError};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::sync::OnceCell;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use url::Url;

/// Shuffles both sides, and has 180 million rows.
const HUGE_JOIN: &str = "lineitem a join lineitem b on a.l_suppkey = b.l_suppkey";

/// DataFusion's own result of a TPC-H query, from one process.
async fn expected(number: usize) -> &'static [String] {
    static RESULTS: OnceCell<Vec<Vec<String>>> = OnceCell::const_new();
    let results = RESULTS.get_or_init(async || {
        let (session, mut results) = (SessionContext::new(), Vec::new());
        tpch::register(&session, SCALE).await;
        for number in 1..=22 {
            results.push(run(&session, &tpch::query(number)).await.unwrap());
            assert!(results[number - 1].iter().any(|row| row.contains(char::is_numeric)), "query {number} is empty");
        }
        results
    });
    &results.await[number - 1]
}

fn worker_error(error: &DataFusionError) -> &WorkerError {
    match error.find_root() {
        DataFusionError::External(root) => root.downcast_ref().unwrap(),
        _ => panic!("{error}"),
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn tpch_gives_the_results_of_one_process_also_while_connections_are_cut() {
    for network in [Network::Sound, Network::Cutting] {
        let cluster = Cluster::start(network).await;
        for number in 1..=22 {
            let (expected, before) = (expected(number).await, cluster.coordinator.received());
            assert_eq!(run(&cluster.session, &tpch::query(number)).await.unwrap(), expected, "query {number}");
            assert!(cluster.coordinator.received() > before, "query {number} was not distributed");
        }
        assert_eq!(cluster.flights(), [0, 0]);
        assert!(cluster.workers.iter().all(|worker| worker.received() > 10 << 20));
        let cuts = cluster.counts.cuts.load(Relaxed);
        println!("{cuts} cuts");
        assert_eq!(cuts > 100, network == Network::Cutting);
        cluster.assert_nothing_is_left().await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_same_cuts_fail_flights_queries() {
    let (cluster, mut failures) = (Cluster::start(Network::CuttingFlight).await, 0);
    for number in 1..=22 {
        match run(&cluster.session, &tpch::query(number)).await {
            Ok(rows) => assert_eq!(rows, expected(number).await),
            Err(_) => failures += 1,
        }
    }
    println!("{failures} of 22 queries failed, in {} cuts", cluster.counts.cuts.load(Relaxed));
    assert!((1..22).contains(&failures));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_coordinator_that_workers_cannot_dial_gets_its_results_with_flight() {
    let cluster = Cluster::start(Network::CoordinatorIsUnreachable).await;
    for number in [3, 10, 13] {
        assert_eq!(run(&cluster.session, &tpch::query(number)).await.unwrap(), expected(number).await);
    }
    assert!(matches!(cluster.flights(), [0, (1..)]) && cluster.coordinator.received() == 0, "{:?}", cluster.flights());
    assert!(cluster.workers.iter().all(|worker| worker.received() > 100_000));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_error_two_stages_away_reaches_the_user_with_its_text() {
    let cluster = Cluster::start(Network::Sound).await;
    for (term, text) in [("1 / (l_linenumber - 7)", "Divide by zero"), ("explode(l_partkey)", "the fuse was lit")] {
        let sql = format!("select l_suppkey, sum({term}) from lineitem group by l_suppkey");
        let error = run(&cluster.session, &sql).await.unwrap_err();
        let WorkerError { worker, message, .. } = worker_error(&error);
        assert!(cluster.urls.contains(worker) && message.contains(text) && !message.contains("worker"), "{error}");
        assert!(error.to_string().contains(text));
    }
    assert_eq!(run(&cluster.session, &tpch::query(3)).await.unwrap(), expected(3).await);
    cluster.assert_nothing_is_left().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_worker_sees_the_headers_and_can_refuse_a_request() {
    let cluster = Cluster::start(Network::Sound).await;
    let with_tokens = |tokens: [&[u8]; 2]| {
        let mut headers = HeaderMap::new();
        tokens.into_iter().for_each(|token| _ = headers.append("x-token", token.try_into().unwrap()));
        cluster.session.clone().with_distributed_passthrough_headers(headers).unwrap()
    };
    assert_eq!(run(&with_tokens([b"right", b""]), &tpch::query(1)).await.unwrap(), expected(1).await);
    let error = run(&with_tokens([b"caf\xe9", b"wrong"]), &tpch::query(1)).await.unwrap_err();
    assert!(worker_error(&error).message.contains(r#"refused ["caf\xe9", "wrong"]"#), "{error}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_malformed_request_fails_only_its_own_streams() {
    let cluster = Cluster::start(Network::Sound).await;
    let (streams, worker) = (cluster.coordinator.transport.streams(), cluster.workers[0].transport.streams());
    for request in [&b"\xff\xff"[..], b"\x0a\x01x"] {
        for mut receiver in streams.open_async(worker.local_addr(), request, 2).await.unwrap() {
            let Err(Error::Failed(text)) = receiver.recv_async().await else { panic!("it did not fail") };
            assert!(String::from_utf8_lossy(&text).contains("malformed request"));
        }
    }
    assert_eq!(run(&cluster.session, &tpch::query(1)).await.unwrap(), expected(1).await);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_limit_stops_the_work_upstream() {
    let cluster = Cluster::start(Network::Sound).await;
    // The limit cannot be pushed below the second join, so only a cancellation stops the first.
    let upstream = format!("select tick(greatest(a.l_orderkey, b.l_orderkey)) k from {HUGE_JOIN}");
    let sql = format!("select o_custkey from orders join ({upstream}) on o_orderkey = k limit 3");
    assert_eq!(run(&cluster.session, &sql).await.unwrap().len(), 3);
    cluster.assert_nothing_is_left().await;
    let ticks = cluster.counts.ticks.load(Relaxed);
    println!("{ticks} rows");
    assert!((1..45_000_000).contains(&ticks));
}

#[tokio::test(flavor = "multi_thread")]
async fn queued_bytes_count_against_the_memory_pools() {
    let cluster = Cluster::start(Network::Sound).await;
    let frame = cluster.session.sql(&format!("select a.l_orderkey, b.l_partkey from {HUGE_JOIN}")).await.unwrap();
    let mut batches = frame.execute_stream().await.unwrap();
    batches.try_next().await.unwrap();
    for node in cluster.workers.iter().chain([&cluster.coordinator]) {
        wait_until("a pool counts what waits for the stalled reader", async || {
            let queued = node.transport.streams().stats().iter().map(|stats| stats.queued_bytes as usize).sum();
            queued > 4 << 20 && (queued..2 * queued).contains(&node.pool.transport.now.load(Relaxed))
        })
        .await;
    }
    assert!(cluster.coordinator.pool.transport.peak.load(Relaxed) < 6 * (5 << 20));
    drop(batches);
    cluster.assert_nothing_is_left().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn ten_thousand_short_queries_with_a_third_cancelled_leave_nothing() {
    let cluster = Cluster::start(Network::Sound).await;
    let sql = "select n_regionkey, count(*) from nation group by n_regionkey";
    let query = async |patience| {
        let Ok(rows) = tokio::time::timeout(patience, run(&cluster.session, sql)).await else { return 1 };
        assert_eq!(rows.unwrap(), ["0,5", "1,5", "2,5", "3,5", "4,5"]);
        0
    };
    let started = Instant::now();
    futures::stream::iter([DEADLINE; 100]).map(&query).buffer_unordered(4).count().await;
    let (typical, runtime) = (started.elapsed() / 25, tokio::runtime::Handle::current().metrics());
    cluster.assert_nothing_is_left().await;
    let (tasks, mut random) = (runtime.num_alive_tasks(), fastrand::Rng::with_seed(25));

    let patience = (0..10_000).map(|number| if number % 3 == 0 { typical.mul_f64(random.f64()) } else { DEADLINE });
    let outcomes: Vec<usize> = futures::stream::iter(patience).map(&query).buffer_unordered(4).collect().await;
    let cancelled: usize = outcomes.iter().sum();
    println!("{cancelled} were cancelled in time");
    assert!(cancelled > 1000 && cluster.workers.iter().all(|worker| worker.received() > 1_000_000));
    cluster.assert_nothing_is_left().await;
    wait_until("the runtime has no more tasks than before", async || runtime.num_alive_tasks() <= tasks).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_killed_worker_fails_its_queries_within_two_seconds_and_is_named() {
    let _turn = ONE_AT_A_TIME.lock().await;
    let (mut processes, mut urls) = (Vec::new(), Vec::<Url>::new());
    for _ in 0..3 {
        let mut command = tokio::process::Command::new(env!("CARGO_BIN_EXE_taskwire-datafusion"));
        command.arg("--worker").stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true);
        let mut process = command.spawn().unwrap();
        let line = BufReader::new(process.stdout.take().unwrap()).lines().next_line().await;
        urls.push(line.unwrap().unwrap().parse().unwrap());
        processes.push(process);
    }
    let transport = Transport::bind("127.0.0.1:0").unwrap().with_addresses(|url| Ok(url.query().unwrap().into()));
    let session = SessionContext::from(coordinator(&urls, Arc::new(transport)).build());
    tpch::register(&session, SCALE).await;
    let frame = session.sql(&format!("select a.l_orderkey, b.l_partkey from {HUGE_JOIN}")).await.unwrap();
    let mut running = frame.clone().execute_stream().await.unwrap();
    running.try_next().await.unwrap();

    processes[1].kill().await.unwrap();
    // The query that was running, and then one that starts afterwards.
    for mut running in [Some(running), None] {
        let started = Instant::now();
        let batches = match running.take() {
            Some(batches) => batches,
            None => frame.clone().execute_stream().await.unwrap(),
        };
        let error = batches.try_for_each(async |_| Ok(())).await.unwrap_err();
        println!("after {:?}: {error}", started.elapsed());
        assert!(started.elapsed() < Duration::from_secs(2) && error.to_string().contains(urls[1].as_str()));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn by_default_a_worker_listens_on_the_port_after_its_urls() {
    let _turn = ONE_AT_A_TIME.lock().await;
    let start = |_| {
        let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
        let address = incoming.local_addr().unwrap();
        let transport = Transport::bind((address.ip(), address.port().checked_add(1)?)).ok()?;
        let resolver = transport.clone();
        let worker = Worker::from_session_builder(move |query: WorkerQueryContext| {
            std::future::ready(Ok(query.builder.with_distributed_channel_resolver(resolver.clone()).build()))
        });
        tokio::spawn(transport.serve(worker.clone()));
        tokio::spawn(Server::builder().add_service(worker.into_worker_server()).serve_with_incoming(incoming));
        format!("http://{address}").parse().ok()
    };
    let urls: Vec<Url> = (0..100).filter_map(start).take(2).collect();
    let transport = Transport::bind("127.0.0.1:0").unwrap();
    let session = SessionContext::from(coordinator(&urls, Arc::new(transport.clone())).build());
    tpch::register(&session, SCALE).await;
    assert_eq!(run(&session, &tpch::query(13)).await.unwrap(), expected(13).await);
    assert!(transport.streams().stats()[0].bytes > 0);
}

#[tokio::test]
async fn a_worker_that_no_longer_serves_leaves_no_request_waiting() {
    let context = taskwire::Context::new().unwrap();
    let [asking, serving] = [(); 2].map(|()| Streams::bind(&context, "127.0.0.1:0", StreamsConfig::new()).unwrap());
    let transport = Transport::new(serving.clone());
    let task = tokio::spawn(transport.serve(Worker::default()));
    let ask = async || asking.open_async(serving.local_addr(), "no request", 1).await?.remove(0).recv_async().await;
    assert!(matches!(tokio::time::timeout(DEADLINE, ask()).await.unwrap(), Err(Error::Failed(_))));
    task.abort();
    task.await.unwrap_err();
    assert!(matches!(tokio::time::timeout(DEADLINE, ask()).await.unwrap(), Err(Error::Lost { .. })));
}
