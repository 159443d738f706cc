//! What takes a process of its own. Each of these tests starts this program again, to run itself as the child.

use crate::kit::*;
use crate::support::proxy::Proxy;
use crate::support::{DEADLINE, loopback, wait_until};
use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::process::{self, Command, Stdio};
use std::{env, thread};
use taskwire::harness::{Event, Grouping, Next, RunError, Running, Topology, TopologyConfig, WorkerConfig};
use taskwire::{ClientConfig, LinkConfig, LostReason};

const ORDERS: &str = "TASKWIRE_TEST_CHILD";

/// Killed when dropped.
struct Child(process::Child);

impl Child {
    fn spawn(orders: &str) -> Self {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args([thread::current().name().unwrap(), "--exact", "--nocapture"]).env(ORDERS, orders);
        Self(command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap())
    }

    /// One that plays a [`Pair`]'s child, and its address.
    fn worker(parent: SocketAddr, is_doomed: bool) -> (Self, SocketAddr) {
        let (mut child, mut line) = (Self::spawn(&format!("{parent} {is_doomed}")), String::new());
        BufReader::new(child.0.stderr.as_mut().unwrap()).read_line(&mut line).unwrap();
        (child, line.trim().parse().unwrap())
    }

    fn assert_success(mut self) {
        wait_until("the child exits", || self.0.try_wait().unwrap().is_some());
        let errors = std::io::read_to_string(self.0.stderr.take().unwrap()).unwrap();
        assert!(self.0.wait().unwrap().success(), "{errors}");
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

const COUNT: u64 = 3000;
/// The first child never gets past this tuple, so there is always something to lose.
const FATAL_TUPLE: u64 = 1000;

/// Two workers, of which the child has the one with this index. The spout and the sink are on the other.
struct Pair {
    child: usize,
    config: TopologyConfig,
    /// Keeps the topology from draining.
    is_endless: bool,
}

impl Pair {
    fn topology(&self, numbers: &Replaying, seen: &Log<u64>, is_doomed: bool) -> Topology {
        let mut topology = Topology::builder_with("test", self.config.clone());
        let relay = bolt(move |number: u64, out, _| {
            if is_doomed && number >= FATAL_TUPLE {
                Gate::default().pass();
            }
            Ok(out.emit(number)?)
        });
        // Tasks are dealt in turn. Where the child is worker 1, the acker is there too.
        if self.child == 1 {
            topology.spout("numbers", 1, clones(numbers));
        }
        topology.bolt("relay", 1, relay).input("numbers", Grouping::shuffle());
        if self.child == 0 {
            topology.spout("numbers", 1, clones(numbers));
            topology.spout("done at once", 1, emitting(0..1u64));
        }
        topology.bolt("sink", 1, logging(seen)).input("relay", Grouping::shuffle());
        if self.is_endless {
            topology.spout("idle", 1, spout::<(), _>(|_| Ok(Next::Idle)));
        }
        topology.build().unwrap()
    }

    /// Says whether this process is the child, whose part is then over.
    fn play_child(&self) -> bool {
        let Ok(orders) = env::var(ORDERS) else { return false };
        let (parent, is_doomed) = orders.split_once(' ').unwrap();
        let topology = self.topology(&Replaying::new(0), &Log::new(), is_doomed == "true");
        let worker = topology.bind(self.child, loopback()).unwrap();
        eprintln!("{}", worker.local_addr());
        outcome(&worker.start([parent; 2]).unwrap()).unwrap();
        true
    }

    /// Kills the child in the middle of the stream, with nothing in front of its port.
    fn kill(&self, config: WorkerConfig) -> Running {
        let seen = Log::new();
        let topology = self.topology(&Replaying::new(COUNT), &seen, false);
        let worker = topology.bind_with(1 - self.child, loopback(), config.close_timeout(MILLISECOND)).unwrap();
        let (_doomed, address) = Child::worker(worker.local_addr(), true);
        let running = worker.start([address; 2]).unwrap();
        wait_until("tuples come through the child", || seen.len() > 0);
        running
    }

    /// Kills the child in the middle of the stream, and starts another.
    fn restart(&self, numbers: &Replaying, seen: &Log<u64>, config: WorkerConfig) -> (Running, Child, Proxy) {
        let topology = self.topology(numbers, seen, false);
        let (worker, proxy) =
            (topology.bind_with(1 - self.child, loopback(), config).unwrap(), Proxy::without_target());
        let parent = worker.local_addr();
        let start_child = |is_doomed: bool| {
            let (child, address) = Child::worker(parent, is_doomed);
            proxy.set_target(Some(address));
            child
        };
        let running = worker.start([proxy.address(); 2]).unwrap();
        let doomed = start_child(true);
        wait_until("tuples come through the child", || seen.len() > 0);
        // The port is about to be free for anyone.
        proxy.set_target(None);
        drop(doomed);
        let child = start_child(false);
        (running, child, proxy)
    }
}

fn every_tuple_is_acked_after_a_restart_of(child: usize) {
    let pair = Pair { child, config: acking().ack_timeout(500 * MILLISECOND).max_pending(500), is_endless: false };
    if pair.play_child() {
        return;
    }
    let (numbers, seen, (config, events)) = (Replaying::new(COUNT), Log::new(), watched());
    let (running, second, _proxy) = pair.restart(&numbers, &seen, config);
    outcome(&running).unwrap();
    second.assert_success();

    assert_eq!(numbers.acked.sorted(), below(COUNT));
    let mut seen = seen.sorted();
    seen.dedup();
    assert_eq!(seen, below(COUNT));
    assert!(events.all().iter().any(|event| matches!(event, Event::Redialling { worker, .. } if *worker == child)));
}

#[test]
fn every_tuple_is_acked_after_a_worker_with_a_bolt_and_the_acker_is_killed_and_restarted() {
    every_tuple_is_acked_after_a_restart_of(1);
}

#[test]
fn every_tuple_is_acked_after_the_masters_worker_is_killed_and_restarted() {
    every_tuple_is_acked_after_a_restart_of(0);
}

#[test]
fn without_acking_a_restarted_worker_stops_the_topology() {
    let pair = Pair { child: 1, config: TopologyConfig::new(), is_endless: true };
    if !pair.play_child() {
        let (running, _child, _proxy) = pair.restart(&Replaying::new(COUNT), &Log::new(), WorkerConfig::new());
        assert!(matches!(outcome(&running), Err(RunError::WorkerLost { worker: 1, .. })));
    }
}

fn trusting_refusals(config: WorkerConfig) -> WorkerConfig {
    config.link(LinkConfig::new().session_timeout(100 * DEADLINE)).client(ClientConfig::new().trust_refusals(true))
}

#[test]
fn a_killed_worker_is_lost_at_a_refused_dial_only_if_refusals_are_trusted() {
    let pair = Pair { child: 1, config: TopologyConfig::new(), is_endless: true };
    if pair.play_child() {
        return;
    }
    let plain = WorkerConfig::new().link(LinkConfig::new().session_timeout(200 * MILLISECOND));
    let trusting = trusting_refusals(WorkerConfig::new());
    for (config, expected) in [(plain, LostReason::SessionExpired), (trusting, LostReason::ServerGone)] {
        let error = outcome(&pair.kill(config)).unwrap_err();
        assert!(matches!(&error, RunError::WorkerLost { worker: 1, reason, .. } if *reason == expected), "{error}");
    }
}

#[test]
fn with_acking_a_worker_whose_port_refuses_is_dialled_anew() {
    let pair = Pair { child: 1, config: acking(), is_endless: true };
    if pair.play_child() {
        return;
    }
    let (config, events) = watched();
    let running = pair.kill(trusting_refusals(config));
    let is_news = |it: &Event| matches!(it, Event::Redialling { worker: 1, reason: LostReason::ServerGone, .. });
    wait_until("it is dialled anew", || events.all().iter().any(is_news));
    running.stop().unwrap();
    assert_eq!(events.len(), 1);
}

#[cfg(target_os = "linux")]
#[test]
fn no_thread_or_descriptor_outlives_a_topology_however_it_ends() {
    if env::var(ORDERS).is_err() {
        return Child::spawn("").assert_success();
    }

    /// Makes its thread slow to exit, so that one that is not joined is seen.
    struct Straggler(Log<()>);

    impl Drop for Straggler {
        fn drop(&mut self) {
            thread::sleep(20 * MILLISECOND);
            self.0.push(());
        }
    }

    thread_local!(static STRAGGLER: std::cell::OnceCell<Straggler> = const { std::cell::OnceCell::new() });

    let count = |folder| std::fs::read_dir(folder).unwrap().count();
    let (threads, descriptors) = (count("/proc/self/task"), count("/proc/self/fd"));
    for ending in ["finish", "fail", "shutdown", "stop", "drop"] {
        let mut topology = Topology::builder_with("test", acking().serialize_threads(2).deserialize_threads(2));
        topology.spout("numbers", 1, emitting(0..if ending == "finish" { 100 } else { u64::MAX }));
        let exits = Log::new();
        let log = exits.clone();
        let straggling = sink(move |number: u64| {
            STRAGGLER.with(|it| _ = it.get_or_init(|| Straggler(log.clone())));
            assert!(ending != "fail" || number < 100);
        });
        topology.bolt("sink", 1, straggling).input("numbers", Grouping::shuffle());
        let mut running = Some(topology.build().unwrap().start(3).unwrap());
        let handle = running.as_ref().unwrap();
        wait_until("tuples flow", || handle.tasks()[1].metrics.executed > 0);
        match ending {
            "shutdown" => drop(handle.shutdown(DEADLINE).unwrap()),
            "stop" => drop(handle.stop().unwrap()),
            "drop" => drop(running.take()),
            _ => assert_eq!(outcome(handle).is_err(), ending == "fail"),
        }
        assert_eq!((count("/proc/self/fd"), exits.len()), (descriptors, 1), "after {ending}");
        // The kernel lists a thread for a moment after it has been joined.
        wait_until("the threads are gone", || count("/proc/self/task") == threads);
    }
}
