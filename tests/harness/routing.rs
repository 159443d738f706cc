//! Which task gets which tuple, and in what order.

use crate::kit::*;
use crate::support::proxy::{Direction, Proxy};
use crate::support::{MIB, loopback, payload, wait_until};
use taskwire::harness::{
    Bolt, Collector, Event, Grouping, Next, Stream, TaskContext, TaskResult, Topology, TopologyConfig,
};
use taskwire::{LinkConfig, TaskId};

/// The numbers that each of a bolt's four tasks gets from a spout on worker 0.
fn shares(grouping: Grouping<u64>, count: u64, workers: usize) -> [Vec<u64>; 4] {
    let (logs, mut topology) = ([(); 4].map(|()| Log::new()), Topology::builder("test"));
    topology.spout("numbers", 1, emitting(0..count));
    let shared = logs.clone();
    let record = bolt(move |number, _: &mut Collector<()>, index| {
        shared[index].push(number);
        Ok(())
    });
    topology.bolt("record", 4, record).input("numbers", grouping);
    run(topology, workers).unwrap();
    logs.map(|log| log.all())
}

#[test]
fn shuffle_all_and_global_divide_as_they_say() {
    assert_eq!(shares(Grouping::shuffle(), 8, 2), [[0, 4], [1, 5], [2, 6], [3, 7]]);
    assert_eq!(shares(Grouping::all(), 3, 3), [[0, 1, 2]; 4]);
    assert_eq!(shares(Grouping::global(), 3, 2), [below(3), vec![], vec![], vec![]]);
}

#[test]
fn local_first_leaves_its_worker_only_if_it_has_to() {
    assert_eq!(shares(Grouping::local_first(), 4, 2), [vec![], vec![0, 2], vec![], vec![1, 3]]);
    assert_eq!(shares(Grouping::local_first(), 4, 5), [[0], [1], [2], [3]]);
}

#[test]
fn fields_keeps_each_key_on_one_task_and_spreads_the_keys() {
    for share in shares(Grouping::fields_by(|number| format!("key {}", number % 1000)), 2000, 2) {
        let (first, second) = share.split_at(share.len() / 2);
        assert!(first.iter().map(|number| number + 1000).eq(second.iter().copied()));
        assert!((190..310).contains(&first.len()), "{} of 1000 keys on one of four tasks", first.len());
    }
}

#[test]
fn partial_key_splits_a_frequent_key_between_two_tasks_and_no_more() {
    // Half of all tuples have the key 0.
    let key = |number: &u64| if number.is_multiple_of(2) { 0 } else { number % 200 };
    let shares = shares(Grouping::partial_key_by(key), 4000, 2);
    let tasks_with = |wanted| shares.iter().filter(|share| share.iter().any(|number| key(number) == wanted)).count();
    assert!(tasks_with(0) == 2 && (1..200).all(|key| tasks_with(key) <= 2));
    assert!(shares.iter().all(|share| share.len() < 1400), "{:?}", shares.map(|share| share.len()));
    assert_eq!(shares.concat().len(), 4000);
}

#[test]
fn a_custom_grouping_picks_none_one_or_several_tasks() {
    let bits = Grouping::custom(|&number: &u64, tasks| (0..tasks).filter(move |bit| number >> bit & 1 == 1));
    assert_eq!(shares(bits, 7, 2), [vec![1, 3, 5], vec![2, 3, 6], vec![4, 5, 6], vec![]]);
}

/// Sends each number to the task of `sink` that has its remainder as index.
struct Dealer(Vec<TaskId>);

impl Bolt for Dealer {
    type Input = u64;
    type Output = u64;

    fn prepare(&mut self, context: &TaskContext) -> TaskResult {
        self.0 = context.tasks_of("sink");
        Ok(())
    }

    fn execute(&mut self, number: u64, out: &mut Collector<u64>) -> TaskResult {
        Ok(out.emit_direct(Stream::DEFAULT, self.0[number as usize % self.0.len()], number)?)
    }
}

#[test]
fn a_direct_emit_reaches_the_named_task_and_is_anchored() {
    let (numbers, mut topology) = (Replaying::new(30), Topology::builder_with("test", acking()));
    topology.spout("numbers", 1, clones(&numbers));
    topology.bolt("dealer", 1, || Dealer(Vec::new())).input("numbers", Grouping::shuffle());
    let mut is_first = true;
    let check = bolt(move |number: u64, out: &mut Collector<()>, index| {
        assert_eq!(number as usize % 3, index);
        if std::mem::take(&mut is_first) {
            out.reject();
        }
        Ok(())
    });
    topology.bolt("sink", 3, check).input("dealer", Grouping::direct());
    run(topology, 2).unwrap();
    assert_eq!((numbers.failed.sorted(), numbers.acked.sorted()), (below(3), below(30)));
}

#[test]
fn an_emit_that_its_grouping_cannot_place_fails_the_sender() {
    for (grouping, task, cause) in [
        (Grouping::direct(), None, "`sink` takes the stream directly, so an emit has to name a task"),
        (Grouping::direct(), Some(0), "task 0 does not take the stream with a direct grouping"),
        (Grouping::direct(), Some(3), "task 3 does not take the stream with a direct grouping"),
        (Grouping::shuffle(), Some(1), "task 1 does not take the stream with a direct grouping"),
        (Grouping::custom(|_, tasks| [tasks]), None, "the grouping of `sink` has chosen index 2 of 2 tasks"),
    ] {
        let mut topology = Topology::builder("test");
        let source = spout(move |out| {
            _ = match task {
                Some(task) => out.emit_direct_tracked(Stream::DEFAULT, TaskId(task), 0u64, 0),
                None => out.emit(0u64),
            };
            Ok(Next::Done)
        });
        topology.spout("source", 1, source);
        topology.bolt("sink", 2, sink(drop::<u64>)).input("source", grouping);
        assert_eq!(run(topology, 1).unwrap_err().to_string(), format!("task source[0] failed: {cause}"));
    }
}

/// Workers built from different versions have to agree, so these must not change.
#[test]
fn the_hash_of_a_key_is_the_same_in_every_process() {
    assert_eq!(
        format!("{:?}", shares(Grouping::fields(|number| number), 12, 1)),
        "[[3, 4], [8, 9], [5, 6, 10], [0, 1, 2, 7, 11]]"
    );
    assert_eq!(
        format!("{:?}", shares(Grouping::fields_by(|number| format!("a longer key {number}")), 12, 1)),
        "[[10], [4, 5, 6], [1, 2, 3, 7, 8, 9, 11], [0]]"
    );
}

#[test]
fn each_sources_order_is_kept_with_any_number_of_codec_threads() {
    const COUNT: u64 = 6000;
    for (serializers, deserializers) in [(0, 0), (1, 1), (2, 3), (0, 4)] {
        let config = TopologyConfig::new().serialize_threads(serializers).deserialize_threads(deserializers);
        let mut topology = Topology::builder_with("test", config.queue_capacity(256));
        topology.spout("numbers", 3, emitting((0..COUNT).map(|number| (number, [0u8; 100]))));
        let mut next = [0; 3];
        let check = bolt(move |(number, _): (u64, [u8; 100]), out: &mut Collector<()>, _| {
            let next = &mut next[out.source().unwrap().index()];
            assert_eq!(number, std::mem::replace(next, number + 1));
            Ok(())
        });
        topology.bolt("check", 4, check).input("numbers", Grouping::all());
        let tasks = run(topology, 3).unwrap();
        assert!(tasks[3..].iter().all(|task| task.metrics.executed == 3 * COUNT));
    }
}

#[test]
fn named_streams_have_their_own_types_and_subscribers_and_keep_their_order_where_they_meet() {
    const ODD: Stream<u64> = Stream::new("odd");
    const TEXT: Stream<String> = Stream::new("text");
    let (both, texts, mut topology) = (Log::new(), Log::new(), Topology::builder("test"));
    let source = spout(|out| {
        for number in 0..500u64 {
            if number % 2 == 0 { out.emit(number) } else { out.emit_to(ODD, number) }?;
        }
        out.emit_to(TEXT, "the end".into())?;
        Ok(Next::Done)
    });
    topology.spout("source", 1, source).declare(TEXT).declare(ODD);
    let log = both.clone();
    let record = bolt(move |number, out: &mut Collector<()>, _| {
        log.push((number, out.stream().unwrap().to_owned()));
        Ok(())
    });
    topology.bolt("both", 1, record).input("source", Grouping::global()).input_from("source", ODD, Grouping::global());
    topology.bolt("texts", 1, logging(&texts)).input_from("source", TEXT, Grouping::shuffle());
    run(topology, 2).unwrap();
    assert_eq!(
        both.all(),
        Vec::from_iter((0..500).map(|number| (number, ["default", "odd"][number as usize % 2].to_owned())))
    );
    assert_eq!(texts.all(), ["the end"]);
}

#[test]
fn emitting_to_an_undeclared_stream_fails_the_task_even_if_it_ignores_the_error() {
    for (stream, name) in [(Stream::<u8>::new("other"), "other"), (Stream::DEFAULT, "default")] {
        let mut topology = Topology::builder("test");
        let source = spout::<u64, _>(move |out| {
            _ = out.emit_to(stream, 1);
            Ok(Next::Done)
        });
        topology.spout("source", 1, source);
        let expected = format!("task source[0] failed: its component declares no stream `{name}` of `u8`");
        assert_eq!(run(topology, 1).unwrap_err().to_string(), expected);
    }
}

#[test]
fn empty_and_large_tuples_cross_in_order() {
    let tuples = Vec::from_iter([0, 10, 5 * MIB, 0, 20_000, 70_000, 1].map(|len| payload(0, len as u64, len)));
    let (seen, mut topology) = (Log::new(), Topology::builder("test"));
    topology.spout("source", 1, emitting(tuples.clone().into_iter()));
    topology.bolt("sink", 1, logging::<Vec<u8>>(&seen)).input("source", Grouping::shuffle());
    run(topology, 2).unwrap();
    assert!(seen.all() == tuples);
}

#[test]
fn the_backlog_of_a_lost_session_never_follows_tuples_of_the_next() {
    const HALF: u64 = 20_000;
    const BACKLOG: u64 = 32 * 1024;
    for threads in [0, 2] {
        let (is_busy, is_redialled, may_go_on, seen) = (Gate::default(), Gate::default(), Gate::default(), Log::new());
        let (busy, redialled, mut next) = (is_busy.clone(), is_redialled.clone(), 0);
        let numbers = spout(move |out| {
            if (next == 1 && !busy.is_open()) || (next == HALF && !redialled.is_open()) {
                return Ok(Next::IdleFor(MILLISECOND));
            }
            out.emit(next)?;
            next += 1;
            Ok(if next == 2 * HALF { Next::Done } else { Next::More })
        });
        let (gate, log) = (may_go_on.clone(), seen.clone());
        let slow = sink(move |number: u64| {
            is_busy.open();
            gate.pass();
            log.push(number);
        });
        let config = acking().queue_capacity(256).deserialize_threads(threads);
        let mut topology = Topology::builder_with("test", config);
        topology.spout("numbers", 1, numbers);
        topology.bolt("slow", 1, slow).input("numbers", Grouping::global());
        let (config, events) = watched();
        let config = config.link(LinkConfig::new().session_timeout(100 * MILLISECOND));
        let topology = topology.build().unwrap();
        let workers = [0, 1].map(|index| topology.bind_with(index, loopback(), config.clone()).unwrap());
        let (target, proxy) = (workers[1].local_addr(), Proxy::to(workers[1].local_addr()));
        let table = [workers[0].local_addr(), proxy.address()];
        let workers = workers.map(|worker| worker.start(table).unwrap());

        wait_until("the bolt has a backlog", || proxy.bytes_read(Direction::ToServer) > BACKLOG);
        wait_until("the spout rests", || workers[0].tasks()[0].metrics.emitted == HALF);
        proxy.set_target(None);
        proxy.cut();
        wait_until("the session is lost", || {
            events.all().iter().any(|it| matches!(it, Event::Redialling { worker: 1, .. }))
        });
        let before = proxy.bytes_read(Direction::ToServer);
        proxy.set_target(Some(target));
        is_redialled.open();
        wait_until("the new channel has a backlog", || proxy.bytes_read(Direction::ToServer) > before + BACKLOG);
        may_go_on.open();

        for error in workers.iter().map(|worker| outcome(worker).unwrap_err().to_string()) {
            assert!(error.ends_with("no spout replays an untracked tuple"), "{error}");
        }
        let seen = seen.all();
        assert_eq!(seen.windows(2).find(|pair| pair[0] >= pair[1]), None);
        assert!(seen.ends_with(&Vec::from_iter(HALF..2 * HALF)));
    }
}
