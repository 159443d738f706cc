//! A slow bolt slows the spout, and no more than it has to.

use crate::kit::*;
use crate::support::{DEADLINE, KIB, wait_until};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::Instant;
use taskwire::harness::{Event, Grouping, Next, Running, ThrottleState, Topology, TopologyConfig};

const CAPACITY: usize = 16;
/// Several times what the queues and windows below can hold.
const MOST_IN_FLIGHT: u64 = 1000;

/// A spout of 1 KiB tuples, a relay, and a last bolt that takes a millisecond per tuple until it is relieved.
struct Pipeline {
    running: Running,
    events: Log<Event>,
    relief: Gate,
    emitted: Arc<AtomicU64>,
    executed: Arc<AtomicU64>,
}

impl Pipeline {
    fn start(config: TopologyConfig, workers: usize) -> Self {
        let (relief, emitted, executed) = <(Gate, Arc<AtomicU64>, Arc<AtomicU64>)>::default();
        let mut topology = Topology::builder_with("test", config.queue_capacity(CAPACITY));
        let (sent, done) = (emitted.clone(), executed.clone());
        let source = spout(move |out| {
            let in_flight = sent.fetch_add(1, SeqCst) - done.load(SeqCst);
            assert!(in_flight < MOST_IN_FLIGHT, "the spout is {in_flight} tuples ahead");
            out.emit_tracked(vec![0; KIB], 0)?;
            Ok(Next::More)
        });
        topology.spout("source", 1, source);
        topology.bolt("relay", 1, relay::<Vec<u8>>).input("source", Grouping::shuffle());
        let (relieved, done) = (relief.clone(), executed.clone());
        let slow = sink(move |_: Vec<u8>| {
            if !relieved.is_open() {
                thread::sleep(MILLISECOND);
            }
            done.fetch_add(1, SeqCst);
        });
        topology.bolt("slow", 1, slow).input("relay", Grouping::shuffle());
        let (worker, events) = watched();
        let running = topology.build().unwrap().start_with(workers, narrow(worker)).unwrap();
        Self { running, events, relief, emitted, executed }
    }

    fn await_executed(&self, more: u64) {
        let goal = self.executed.load(SeqCst) + more;
        wait_until("the bolt gets on", || self.executed.load(SeqCst) >= goal || self.running.has_ended());
    }

    fn throttle_states(&self) -> Vec<ThrottleState> {
        let state = |event| if let Event::Throttle { state, .. } = event { Some(state) } else { None };
        self.events.all().into_iter().filter_map(state).collect()
    }

    fn drain(self) {
        self.running.shutdown(DEADLINE).unwrap();
        assert_eq!(self.executed.load(SeqCst), self.emitted.load(SeqCst));
    }
}

#[test]
fn a_slow_last_bolt_holds_the_spout_back_hop_by_hop_and_then_lets_it_go() {
    let threads = TopologyConfig::new().serialize_threads(1).deserialize_threads(2);
    let cases = [(TopologyConfig::new(), 1), (TopologyConfig::new(), 2), (threads, 3), (acking(), 2)];
    for pipeline in cases.map(|(config, workers)| Pipeline::start(config, workers)) {
        pipeline.await_executed(100);
        let tasks = || pipeline.running.tasks();
        wait_until("the spout has waited", || {
            !tasks()[0].metrics.blocked_time.is_zero() || pipeline.running.has_ended()
        });
        wait_until("the queue shows full", || tasks()[2].metrics.queue_fill > 0.8 || pipeline.running.has_ended());
        pipeline.relief.open();
        pipeline.await_executed(3 * MOST_IN_FLIGHT);
        assert_eq!(pipeline.throttle_states(), []);
        pipeline.drain();
    }
}

#[test]
fn the_throttle_comes_on_under_a_slow_bolt_and_is_released_in_steps_afterwards() {
    use ThrottleState::{Normal, Releasing, Throttled};
    let pipeline = Pipeline::start(TopologyConfig::new().throttle(5 * MILLISECOND), 3);
    wait_until("the spout is throttled", || pipeline.throttle_states().contains(&Throttled));
    pipeline.await_executed(100);
    let before = pipeline.throttle_states().len();
    pipeline.relief.open();
    wait_until("the topology is normal", || pipeline.throttle_states()[before - 1..].contains(&Normal));
    let states = pipeline.throttle_states();
    assert!(states[0] == Throttled && !states.windows(2).any(|pair| pair == [Throttled, Normal]), "{states:?}");
    assert!(states.contains(&Releasing));
    pipeline.await_executed(3 * MOST_IN_FLIGHT);
    pipeline.drain();
}

#[test]
fn a_throttled_spout_waits_the_bolts_time_per_tuple_even_where_there_is_room() {
    const SLOW: u32 = 20;
    let config = TopologyConfig::new().queue_capacity(4).throttle(2 * MILLISECOND);
    let ((worker, events), calls, mut topology) = (watched(), Log::new(), Topology::builder_with("test", config));
    topology.spout("flood", 1, emitting(0u64..));
    // Its tuples go to a stream that nobody takes, so only the throttle can hold it back.
    let (log, unheard) = (calls.clone(), taskwire::harness::Stream::new("unheard"));
    let free = spout::<u64, _>(move |out| {
        log.push(Instant::now());
        out.emit_to(unheard, ())?;
        Ok(Next::IdleFor(MILLISECOND))
    });
    topology.spout("free", 1, free).declare(unheard);
    let slow = sink(|_: u64| thread::sleep(SLOW * MILLISECOND));
    topology.bolt("slow", 1, slow).input("flood", Grouping::shuffle()).input("free", Grouping::shuffle());
    let _running = topology.build().unwrap().start_with(2, worker).unwrap();
    wait_until("the spouts are throttled", || events.len() > 0);
    wait_until("ten calls in a row are as far apart as the bolt's", || {
        let calls = calls.all();
        calls.len() > 10 && calls.windows(2).rev().take(10).all(|pair| pair[1] - pair[0] > SLOW / 2 * MILLISECOND)
    });
}
