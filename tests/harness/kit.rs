//! Spouts and bolts made from closures, and ways to watch them.

use crate::support::proxy::{Direction, Faults, Proxy};
use crate::support::{DEADLINE, KIB, loopback, wait_until};
use std::collections::VecDeque;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use taskwire::harness::{
    Bolt, Codec, Collector, Event, Next, RunError, Running, Spout, SpoutCollector, TaskContext, TaskReport, TaskResult,
    Topology, TopologyBuilder, TopologyConfig, Worker, WorkerConfig,
};
use taskwire::{ClientConfig, ServerConfig};

pub const MILLISECOND: Duration = Duration::from_millis(1);

/// A list that tasks add to. Clones share it.
#[derive(Clone)]
pub struct Log<T>(Arc<Mutex<Vec<T>>>);

impl<T: Clone> Log<T> {
    pub fn new() -> Self {
        Self(Arc::default())
    }

    pub fn push(&self, entry: T) {
        self.0.lock().unwrap().push(entry);
    }

    pub fn len(&self) -> usize {
        self.0.lock().unwrap().len()
    }

    pub fn all(&self) -> Vec<T> {
        self.0.lock().unwrap().clone()
    }

    pub fn sorted(&self) -> Vec<T>
    where
        T: Ord,
    {
        let mut entries = self.all();
        entries.sort();
        entries
    }
}

/// Holds tasks up until the test opens it. Clones share it.
#[derive(Clone, Default)]
pub struct Gate(Arc<AtomicBool>);

impl Gate {
    pub fn open(&self) {
        self.0.store(true, SeqCst);
    }

    pub fn is_open(&self) -> bool {
        self.0.load(SeqCst)
    }

    pub fn pass(&self) {
        wait_until("the gate opens", || self.is_open());
    }
}

pub struct FnSpout<O, F>(F, PhantomData<O>);

/// Each task gets a clone of `next`.
pub fn spout<O, F>(next: F) -> impl Fn() -> FnSpout<O, F> + Send + Sync
where
    F: FnMut(&mut SpoutCollector<O>) -> TaskResult<Next> + Clone + Send + Sync,
{
    move || FnSpout(next.clone(), PhantomData)
}

impl<O: Codec, F: FnMut(&mut SpoutCollector<O>) -> TaskResult<Next> + 'static> Spout for FnSpout<O, F> {
    type Output = O;

    fn next_tuple(&mut self, out: &mut SpoutCollector<O>) -> TaskResult<Next> {
        self.0(out)
    }
}

pub struct Emitting<I>(I);

/// Each task emits `tuples`, untracked.
pub fn emitting<I: Clone>(tuples: I) -> impl Fn() -> Emitting<I> {
    move || Emitting(tuples.clone())
}

impl<I: Iterator<Item: Codec> + 'static> Spout for Emitting<I> {
    type Output = I::Item;

    fn next_tuple(&mut self, out: &mut SpoutCollector<I::Item>) -> TaskResult<Next> {
        let Some(tuple) = self.0.next() else { return Ok(Next::Done) };
        out.emit(tuple)?;
        Ok(Next::More)
    }
}

pub struct FnBolt<I, O, F>(F, usize, PhantomData<(I, O)>);

/// Each task gets a clone of `execute`, which is also told the task's index.
pub fn bolt<I, O, F>(execute: F) -> impl Fn() -> FnBolt<I, O, F> + Send + Sync
where
    F: FnMut(I, &mut Collector<O>, usize) -> TaskResult + Clone + Send + Sync,
{
    move || FnBolt(execute.clone(), 0, PhantomData)
}

impl<I: Codec, O: Codec, F: FnMut(I, &mut Collector<O>, usize) -> TaskResult + 'static> Bolt for FnBolt<I, O, F> {
    type Input = I;
    type Output = O;

    fn prepare(&mut self, context: &TaskContext) -> TaskResult {
        self.1 = context.task().index();
        Ok(())
    }

    fn execute(&mut self, tuple: I, out: &mut Collector<O>) -> TaskResult {
        self.0(tuple, out, self.1)
    }
}

pub struct Sink<I>(Box<dyn FnMut(I)>);

/// Each task hands its tuples to a clone of `take`.
pub fn sink<I>(take: impl FnMut(I) + Clone + 'static) -> impl Fn() -> Sink<I> {
    move || Sink(Box::new(take.clone()))
}

pub fn logging<I: Clone + 'static>(log: &Log<I>) -> impl Fn() -> Sink<I> + use<I> {
    let log = log.clone();
    sink(move |tuple| log.push(tuple))
}

impl<I: Codec> Bolt for Sink<I> {
    type Input = I;
    type Output = ();

    fn execute(&mut self, tuple: I, _: &mut Collector<()>) -> TaskResult {
        self.0(tuple);
        Ok(())
    }
}

/// Neither acks nor fails its first `count` tuples, and logs those.
pub fn forgetful(log: &Log<u64>, count: usize) -> impl Fn() -> Forgetful + use<> {
    clones(&Forgetful(log.clone(), count))
}

#[derive(Clone)]
pub struct Forgetful(Log<u64>, usize);

impl Bolt for Forgetful {
    type Input = u64;
    type Output = ();

    fn execute(&mut self, number: u64, out: &mut Collector<()>) -> TaskResult {
        if self.0.len() < self.1 {
            drop(out.hold());
            self.0.push(number);
        }
        Ok(())
    }
}

pub struct Relay<T>(PhantomData<T>);

pub fn relay<T>() -> Relay<T> {
    Relay(PhantomData)
}

impl<T: Codec> Bolt for Relay<T> {
    type Input = T;
    type Output = T;

    fn execute(&mut self, tuple: T, out: &mut Collector<T>) -> TaskResult {
        Ok(out.emit(tuple)?)
    }
}

/// Emits the numbers below a count, tracked, and each again whenever it fails.
#[derive(Clone)]
pub struct Replaying {
    unsent: VecDeque<u64>,
    pub acked: Log<u64>,
    pub failed: Log<u64>,
}

impl Replaying {
    pub fn new(count: u64) -> Self {
        Self { unsent: (0..count).collect(), acked: Log::new(), failed: Log::new() }
    }
}

impl Spout for Replaying {
    type Output = u64;

    fn next_tuple(&mut self, out: &mut SpoutCollector<u64>) -> TaskResult<Next> {
        let Some(number) = self.unsent.pop_front() else { return Ok(Next::Done) };
        out.emit_tracked(number, number)?;
        Ok(Next::More)
    }

    fn ack(&mut self, id: u64) -> TaskResult {
        self.acked.push(id);
        Ok(())
    }

    fn fail(&mut self, id: u64) -> TaskResult {
        self.failed.push(id);
        self.unsent.push_back(id);
        Ok(())
    }
}

pub fn clones<T: Clone>(original: &T) -> impl Fn() -> T + use<T> {
    let original = original.clone();
    move || original.clone()
}

pub fn below(count: u64) -> Vec<u64> {
    (0..count).collect()
}

/// Acking with a timeout that no test reaches.
pub fn acking() -> TopologyConfig {
    TopologyConfig::new().ackers(1).ack_timeout(100 * DEADLINE)
}

/// Settings that log the worker's events.
pub fn watched() -> (WorkerConfig, Log<Event>) {
    let events = Log::new();
    let log = events.clone();
    (WorkerConfig::new().on_event(move |event| log.push(event.clone())), events)
}

/// Lets the transport hold little between two tasks.
pub fn narrow(worker: WorkerConfig) -> WorkerConfig {
    worker.server(ServerConfig::new().max_window(32 * KIB)).client(ClientConfig::new().max_buffer(64 * KIB))
}

#[track_caller]
pub fn outcome(running: &Running) -> Result<Vec<TaskReport>, RunError> {
    wait_until("the topology ends", || running.has_ended());
    running.wait()
}

#[track_caller]
pub fn run(topology: TopologyBuilder, workers: usize) -> Result<Vec<TaskReport>, RunError> {
    outcome(&topology.build().unwrap().start(workers).unwrap())
}

/// Starts each worker by itself, as separate processes would, from a table with a proxy in front of each.
pub fn start_apart(topology: &Topology, workers: usize, config: &WorkerConfig) -> (Vec<Running>, Vec<Proxy>) {
    start_with_faults(topology, workers, config, Faults::default())
}

pub fn start_with_faults(
    topology: &Topology,
    workers: usize,
    config: &WorkerConfig,
    faults: Faults,
) -> (Vec<Running>, Vec<Proxy>) {
    let bind = |index| topology.bind_with(index, loopback(), config.clone()).unwrap();
    let workers: Vec<_> = (0..workers).map(bind).collect();
    let proxies: Vec<_> = workers.iter().map(|worker| Proxy::to(worker.local_addr())).collect();
    proxies.iter().for_each(|proxy| proxy.set_faults(Direction::ToServer, faults));
    let start = |worker: Worker| worker.start(proxies.iter().map(Proxy::address)).unwrap();
    (workers.into_iter().map(start).collect(), proxies)
}
