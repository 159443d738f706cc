//! An engine on the mesh and the aligner, whose counts have to be exact after any faults.
//!
//! Each worker's source sends a share of the records to the workers that own them, and its counter adds up what it
//! gets. When a worker fails, the test starts a new epoch from the last checkpoint, as an engine's supervisor would.

use crate::{HOUR, SECOND};
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;
use taskwire::checkpoint::{Aligner, AlignerConfig, Barrier, Event};
use taskwire::mesh::{Change, Mesh, MeshConfig};
use taskwire::testing::{Clock, Host, Network};
use taskwire::{Context, TaskId};
use tokio::sync::watch;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const WORKERS: usize = 3;
const TABLE: [(&str, &str); WORKERS] = [("a", "a:7000"), ("b", "b:7000"), ("c", "c:7000")];
const COUNTER: TaskId = TaskId(100);
/// The records between two checkpoints. A checkpoint's id is the number of records before it.
const INTERVAL: u64 = 30;

/// What outlasts a worker.
#[derive(Default)]
struct Shared {
    /// Each counter's sum, by checkpoint and epoch.
    checkpoints: BTreeMap<(u64, u64), BTreeMap<usize, u64>>,
    has_failed: bool,
    history: Vec<String>,
}

impl Shared {
    fn latest(&self) -> (u64, [u64; WORKERS]) {
        let latest = self.checkpoints.iter().rfind(|(_, parts)| parts.len() == WORKERS);
        latest.map_or((0, [0; WORKERS]), |((id, _), parts)| (*id, std::array::from_fn(|index| parts[&index])))
    }
}

#[derive(Clone, Copy, Default)]
struct Order {
    epoch: u64,
    start: u64,
    sums: [u64; WORKERS],
}

fn owner(record: u64) -> usize {
    (record * record / 7) as usize % WORKERS
}

struct Worker {
    index: usize,
    mesh: Mesh,
    clock: Clock,
    shared: Rc<RefCell<Shared>>,
}

impl Worker {
    fn new(context: &Context, index: usize, clock: Clock, shared: Rc<RefCell<Shared>>) -> Self {
        Self { index, mesh: Mesh::bind(context, TABLE[index].0, TABLE, MeshConfig::new()).unwrap(), clock, shared }
    }

    async fn run(self, mut orders: watch::Receiver<Order>) {
        loop {
            let order = *orders.borrow_and_update();
            tokio::select! {
                biased;
                _ = orders.changed() => continue,
                Err(cause) = self.attempt(order) => {
                    self.record(format!("stopped: {cause}"));
                    self.shared.borrow_mut().has_failed = true;
                }
            }
            orders.changed().await.unwrap();
        }
    }

    fn record(&self, what: String) {
        self.shared.borrow_mut().history.push(format!("{:?} {}: {what}", self.clock.elapsed(), self.mesh.name()));
    }

    async fn attempt(&self, order: Order) -> Result {
        self.mesh.update(order.epoch, TABLE)?;
        let work = async {
            self.mesh.wait_async().await?;
            tokio::try_join!(self.source(order), self.counter(order))
        };
        tokio::try_join!(self.watch_peers(), work).map(drop)
    }

    async fn watch_peers(&self) -> Result {
        loop {
            let event = self.mesh.recv_async().await?;
            if let Change::Lost(_) = event.change() {
                return Err(event.to_string().into());
            }
        }
    }

    async fn source(&self, order: Order) -> Result {
        let mut outputs = Vec::new();
        for (name, _) in TABLE {
            outputs.push(self.mesh.client(name).ok_or("no client")?.channel(TaskId(self.index as u32), COUNTER)?);
        }
        for start in (order.start..).step_by(INTERVAL as usize) {
            for record in (start..start + INTERVAL).skip(self.index).step_by(WORKERS) {
                outputs[owner(record)].send_async(&record.to_le_bytes()).await?;
                self.clock.sleep(Duration::from_millis(200 + 100 * self.index as u64)).await;
            }
            for output in &mut outputs {
                output.send_marker_async(&Barrier::new(start + INTERVAL).encode()).await?;
            }
        }
        unreachable!("the input has no end")
    }

    async fn counter(&self, order: Order) -> Result {
        let (mut aligner, mut sum) = (Aligner::new(AlignerConfig::new()), order.sums[self.index]);
        aligner.add_queue(&self.mesh.server().register_queue(COUNTER)?, (0..WORKERS as u32).map(TaskId));
        loop {
            match aligner.recv_async().await? {
                Event::Batch(batch) => {
                    sum += batch.iter().map(|record| u64::from_le_bytes(record.try_into().unwrap())).sum::<u64>();
                }
                Event::Snapshot { barrier, .. } => {
                    self.record(format!("stored {sum} at {}", barrier.id()));
                    let checkpoints = &mut self.shared.borrow_mut().checkpoints;
                    checkpoints.entry((barrier.id(), order.epoch)).or_default().insert(self.index, sum);
                }
                Event::Lost(lost) => return Err(format!("lost {}: {}", lost.peer(), lost.reason()).into()),
                _ => {}
            }
        }
    }
}

struct Job {
    network: Network,
    hosts: [Host; WORKERS],
    orders: watch::Sender<Order>,
    shared: Rc<RefCell<Shared>>,
}

impl Job {
    fn start_worker(&mut self, index: usize) {
        let context = self.network.context(self.hosts[index]);
        let worker = Worker::new(&context, index, self.network.clock(), self.shared.clone());
        self.network.spawn(self.hosts[index], worker.run(self.orders.subscribe()));
    }

    fn start_epoch(&mut self) {
        let (start, sums) = self.shared.borrow().latest();
        self.shared.borrow_mut().has_failed = false;
        self.orders.send_modify(|order| *order = Order { epoch: order.epoch + 1, start, sums });
    }

    /// Runs until one more checkpoint is complete, with a new epoch after each failure.
    fn run_to_checkpoint(&mut self) {
        let id = self.shared.borrow().latest().0 + INTERVAL;
        for _ in 0..20 {
            self.run_until(|shared| shared.has_failed || shared.latest().0 >= id);
            if !self.shared.borrow().has_failed {
                return;
            }
            self.start_epoch();
        }
        panic!("the job keeps failing: {:#?}", self.shared.borrow().history);
    }

    /// The workers have to find out by themselves.
    fn wait_for_failure(&mut self) {
        self.run_until(|shared| shared.has_failed);
    }

    fn run_until(&mut self, condition: impl Fn(&Shared) -> bool) {
        let outcome = self.network.run_until(HOUR, || condition(&self.shared.borrow()));
        assert!(outcome.is_ok(), "the job is stuck: {:#?}", self.shared.borrow().history);
    }
}

/// Runs the job through each kind of fault, checks its sums, and returns its history.
fn run(seed: u64) -> Vec<String> {
    let (mut network, mut random) = (Network::new(seed), fastrand::Rng::with_seed(seed));
    network.set_random_faults(Some(SECOND));
    let hosts = TABLE.map(|(name, _)| network.host(name));
    let mut job = Job { network, hosts, orders: watch::Sender::default(), shared: Rc::default() };
    (0..WORKERS).for_each(|index| job.start_worker(index));

    for fault in 0..5 {
        job.run_to_checkpoint();
        job.network.run_for(Duration::from_millis(random.u64(..5000)));
        let victim = random.usize(..WORKERS);
        let (host, other) = (hosts[victim], hosts[(victim + 1) % WORKERS]);
        match fault {
            0 => job.network.cut(host, other),
            1 | 2 => {
                if fault == 1 {
                    job.network.kill(host)
                } else {
                    job.network.power_off(host)
                }
                job.wait_for_failure();
                job.start_epoch();
                job.start_worker(victim);
            }
            3 => {
                job.network.partition(host, other);
                job.wait_for_failure();
                job.network.heal(host, other);
            }
            _ => {
                job.network.suspend(host);
                job.wait_for_failure();
                job.network.resume(host);
            }
        }
    }
    job.run_to_checkpoint();

    let shared = job.shared.borrow();
    let (records, sums) = shared.latest();
    let expected = std::array::from_fn(|index| (0..records).filter(|&record| owner(record) == index).sum());
    assert_eq!(sums, expected, "seed {seed}");
    assert!(job.orders.borrow().epoch >= 4);
    shared.history.clone()
}

#[test]
fn the_sums_are_exact_after_every_kind_of_fault() {
    let seeds = std::env::var("TASKWIRE_SEEDS").map_or(8, |count| count.parse().unwrap());
    for seed in 0..seeds {
        println!("seed {seed}");
        run(seed);
    }
}

#[test]
fn a_seed_repeats_its_run() {
    let histories = [1, 2, 3].map(run);
    assert_eq!([1, 2, 3].map(run), histories);
    assert_ne!(histories[0], histories[1]);
}
