//! The built-in codecs, who is spared them, and what happens when one fails.

use crate::kit::*;
use std::collections::{BTreeMap, HashMap};
use std::fmt::Debug;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use taskwire::harness::{
    Array, Codec, Collector, Event, Grouping, List, RunError, TaskResult, Topology, TopologyConfig, WorkerConfig,
};
use taskwire::{Bytes, LinkConfig};

fn survives<T: Codec + PartialEq + Debug>(value: T) {
    let mut bytes = vec![9];
    value.encode(&mut bytes).unwrap();
    assert_eq!((bytes[0], T::decode(&bytes[1..]).unwrap()), (9, value));
}

#[test]
fn built_in_types_survive_their_encoding() {
    survives((String::from("größe"), (vec![0u8, 255], Bytes::from("bytes"))));
    survives(((u8::MAX, i16::MIN), (u128::MAX, (-0.5f32, f64::MAX))));
    survives(((usize::MAX, isize::MIN), ((true, false), ((), [1u8, 2, 3]))));
    survives((String::new(), Vec::new()));
}

#[test]
fn built_in_types_refuse_what_they_did_not_write() {
    assert_eq!(u32::decode(&[1, 2, 3]).unwrap_err().to_string(), "expected 4 bytes, found 3");
    assert!(String::decode(&[0xff]).is_err() && bool::decode(&[2]).is_err() && <()>::decode(&[0]).is_err());
    assert!(<(String, String)>::decode(&[9, 0, 0, 0, b'a']).is_err());
}

fn encoded(value: impl Codec) -> Vec<u8> {
    let mut bytes = Vec::new();
    value.encode(&mut bytes).unwrap();
    bytes
}

fn refusal<T: Codec + Debug>(bytes: &[u8]) -> String {
    T::decode(bytes).unwrap_err().to_string()
}

#[test]
fn compound_types_survive_their_encoding() {
    survives((None::<()>, Some(()), Some(None::<u8>), Some(String::new())));
    survives((1u8, 2u16, 3u32, 4u64, 5i8, 6i16, 7i32, 8i64, true, (), 0.5f32, String::from("last")));
    survives((7u8,));
    survives(List(vec![List(vec![]), List(vec![()]), List(vec![(), ()])]));
    survives((Array([String::from("a"), String::new()]), Array::<u64, 0>([])));
    survives(BTreeMap::from([(String::new(), List(vec![1.5])), (String::from("b"), List(vec![]))]));
    survives((0..100u32).map(|key| ((key, key % 2 == 0), Some(key))).collect::<HashMap<_, _>>());
}

/// Workers of different releases exchange these, and checkpoints store them.
#[test]
fn the_encodings_of_compound_types_do_not_change() {
    assert_eq!(encoded((1u16, 2u8)), [2, 0, 0, 0, 1, 0, 2]);
    assert_eq!(encoded((1u8, 2u8, 3u8)), [1, 0, 0, 0, 1, 1, 0, 0, 0, 2, 3]);
    assert_eq!((encoded(None::<u8>), encoded(Some(7u8))), (vec![0], vec![1, 7]));
    let two_items = [1, 0, 0, 0, 5, 1, 0, 0, 0, 6];
    assert_eq!(encoded(List(vec![5u8, 6])), two_items);
    assert_eq!(encoded(Array([5u8, 6])), two_items);
    assert_eq!(encoded(BTreeMap::from([(5u8, 6u8)])), two_items);
    assert_eq!(encoded(HashMap::from([(5u8, 6u8)])), two_items);
}

#[test]
fn compound_types_refuse_what_they_did_not_write() {
    for bytes in [&[][..], &[0, 0], &[2, 0]] {
        assert_eq!(refusal::<Option<u8>>(bytes), "an option is neither a lone 0 nor a 1 and a value");
    }
    assert_eq!(refusal::<(u8, u8, u8)>(&[1, 0, 0, 0, 1, 1]), "a field of a tuple is cut short");
    assert_eq!(refusal::<List<String>>(&[255, 255, 255, 255, b'a']), "an item is cut short");
    assert_eq!(refusal::<Array<u8, 2>>(&encoded(List(vec![1u8]))), "expected 2 items, found 1");
    assert_eq!(refusal::<Array<u8, 2>>(&encoded(List(vec![1u8; 9]))), "expected 2 items, found more");
    assert_eq!(refusal::<BTreeMap<u8, u8>>(&encoded(List(vec![1u8]))), "an item is cut short");
    let repeated = encoded(List(vec![1u8, 2, 1, 3]));
    assert_eq!(refusal::<BTreeMap<u8, u8>>(&repeated), "a map has the same key twice");
    assert_eq!(refusal::<HashMap<u8, u8>>(&repeated), "a map has the same key twice");
}

#[test]
fn damaged_bytes_are_refused_or_are_exactly_another_value() {
    type Nested = (Option<u8>, List<(String, Array<bool, 2>)>, List<Option<()>>);
    let value: Nested = (Some(1), List(vec![("ab".into(), Array([true, false])); 3]), List(vec![None, Some(())]));
    let (clean, mut random) = (encoded(value), fastrand::Rng::with_seed(1));
    let mut accepted = 0;
    for _ in 0..20_000 {
        let mut bytes = clean[..clean.len() - random.usize(..12)].to_vec();
        let at = random.usize(..bytes.len());
        bytes[at] = if random.bool() { random.u8(..4) } else { random.u8(..) };
        if let Ok(other) = Nested::decode(&bytes) {
            assert_eq!(encoded(other), bytes);
            accepted += 1;
        }
    }
    assert!((100..19_000).contains(&accepted), "{accepted}");
}

#[cfg(feature = "serde")]
#[test]
fn serde_types_survive_their_encoding() {
    use taskwire::harness::Serde;
    survives(Serde(std::collections::BTreeMap::from([(String::from("a"), vec![Some(1.5), None])])));
    assert!(Serde::<bool>::decode(&[1, 0]).is_err() && Serde::<String>::decode(&[5, b'a']).is_err());
}

#[test]
fn only_tuples_that_leave_their_worker_reach_the_codec() {
    static CALLS: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];

    #[derive(Clone)]
    struct Counted;

    impl Codec for Counted {
        fn encode(&self, _: &mut Vec<u8>) -> TaskResult {
            CALLS[0].fetch_add(1, SeqCst);
            Ok(())
        }

        fn decode(_: &[u8]) -> TaskResult<Self> {
            CALLS[1].fetch_add(1, SeqCst);
            Ok(Self)
        }
    }

    for threads in [0, 1] {
        for (workers, grouping, executed, remote) in
            [(1, Grouping::all(), 2000, 0), (2, Grouping::local_first(), 1000, 0), (2, Grouping::all(), 2000, 1000)]
        {
            let config = TopologyConfig::new().serialize_threads(threads).deserialize_threads(threads);
            let (seen, mut topology) = (Log::new(), Topology::builder_with("test", config));
            topology.spout("source", 1, emitting(std::iter::repeat_n(Counted, 1000)));
            topology.bolt("sink", 2, logging::<Counted>(&seen)).input("source", grouping);
            let tasks = run(topology, workers).unwrap();
            assert_eq!((seen.len(), CALLS.each_ref().map(|calls| calls.swap(0, SeqCst))), (executed, [remote; 2]));
            let times = [tasks[0].metrics.serialize_time, tasks[1].metrics.deserialize_time];
            assert_eq!(times.map(|time| time.is_zero()), [remote == 0; 2]);
        }
    }
}

/// 13 cannot be decoded, and 666 cannot be encoded.
#[derive(Clone)]
struct Picky(u64);

impl Codec for Picky {
    fn encode(&self, out: &mut Vec<u8>) -> TaskResult {
        if self.0 == 666 { Err("beastly".into()) } else { self.0.encode(out) }
    }

    fn decode(bytes: &[u8]) -> TaskResult<Self> {
        Some(u64::decode(bytes)?).filter(|&number| number != 13).map(Self).ok_or("unlucky".into())
    }
}

#[test]
fn an_undecodable_tuple_is_reported_with_its_source_and_failed_and_its_neighbours_go_on() {
    for threads in [0, 2] {
        let (numbers, (config, events)) = (Replaying::new(20), watched());
        let mut topology = Topology::builder_with("test", acking().deserialize_threads(threads));
        topology.spout("numbers", 1, clones(&numbers));
        let mut is_replay = false;
        let wrap = bolt(move |number, out: &mut Collector<Picky>, _| {
            Ok(out.emit(Picky(if number == 13 && std::mem::replace(&mut is_replay, true) { 0 } else { number }))?)
        });
        topology.bolt("wrap", 1, wrap).input("numbers", Grouping::shuffle());
        topology.bolt("sink", 1, sink(drop::<Picky>)).input("wrap", Grouping::shuffle());
        let tasks = outcome(&topology.build().unwrap().start_with(2, config).unwrap()).unwrap();

        assert_eq!((numbers.failed.all(), numbers.acked.sorted()), (vec![13], below(20)));
        assert_eq!((tasks[2].metrics.executed, tasks[2].metrics.failed), (20, 1));
        let events: Vec<_> = events.all().iter().map(Event::to_string).collect();
        assert_eq!(events, ["task sink[0] cannot decode a tuple from wrap[0]: unlucky"]);
    }
}

fn failure_of<T: Codec + Sync>(tuple: T, threads: usize) -> RunError {
    let config = TopologyConfig::new().serialize_threads(threads).deserialize_threads(threads);
    let mut topology = Topology::builder_with("test", config);
    topology.spout("source", 1, emitting(std::iter::once(tuple)));
    topology.bolt("sink", 1, sink(drop::<T>)).input("source", Grouping::shuffle());
    let config = WorkerConfig::new().link(LinkConfig::new().max_message_size(100_000));
    outcome(&topology.build().unwrap().start_with(2, config).unwrap()).unwrap_err()
}

#[test]
fn a_tuple_that_cannot_cross_and_that_nobody_would_replay_stops_the_topology() {
    for threads in [0, 1] {
        assert_eq!(
            failure_of(Picky(13), threads).to_string(),
            "task sink[0] failed: cannot decode a tuple from source[0]: unlucky"
        );
        assert_eq!(
            failure_of(Picky(666), threads).to_string(),
            "task source[0] failed: cannot encode a tuple for sink[0]: beastly"
        );
        let error = failure_of(vec![0u8; 200_000], threads).to_string();
        assert!(error.starts_with("task source[0] failed: cannot send") && error.contains("of 100000"), "{error}");
    }
}
