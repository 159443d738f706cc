//! Workers in this process that can be lost and restarted as if each were a process of its own.

use crate::kit::*;
use crate::support::loopback;
use crate::support::proxy::Proxy;
use taskwire::harness::{Event, Running, TaskReport, Topology, WorkerConfig};

pub struct Cluster {
    topology: Topology,
    config: WorkerConfig,
    pub events: Log<Event>,
    workers: Vec<Option<Running>>,
    /// By the worker that dials, and then by the one that is dialled.
    proxies: Vec<Vec<Proxy>>,
    addresses: Vec<std::net::SocketAddr>,
}

impl Cluster {
    pub fn start(topology: Topology, workers: usize) -> Self {
        let (config, events) = watched();
        Self::start_with(topology, workers, config.close_timeout(200 * MILLISECOND), events)
    }

    pub fn start_with(topology: Topology, workers: usize, config: WorkerConfig, events: Log<Event>) -> Self {
        let proxies = (0..workers).map(|_| (0..workers).map(|_| Proxy::without_target()).collect()).collect();
        let (addresses, workers) = (vec![loopback(); workers], (0..workers).map(|_| None).collect());
        let mut cluster = Self { topology, config, events, workers, proxies, addresses };
        (0..cluster.workers.len()).for_each(|index| cluster.restart(index));
        cluster
    }

    pub fn worker(&self, index: usize) -> &Running {
        self.workers[index].as_ref().unwrap()
    }

    pub fn workers(&self) -> impl Iterator<Item = &Running> {
        self.workers.iter().flatten()
    }

    /// Breaks the worker's connections, and lets it have none while `outage` runs.
    pub fn cut_off(&mut self, index: usize, outage: impl FnOnce()) {
        let worker = self.disconnect(index);
        outage();
        self.workers[index] = worker;
        self.connect();
    }

    fn disconnect(&mut self, index: usize) -> Option<Running> {
        let worker = self.workers[index].take();
        self.connect();
        let other_ends = self.proxies.iter().map(|row| &row[index]);
        self.proxies[index].iter().chain(other_ends).for_each(Proxy::cut);
        worker
    }

    /// Cuts the worker off, so that the others hear no farewell, and stops it. `release` has to let its calls return.
    pub fn kill(&mut self, index: usize, release: impl FnOnce()) {
        let doomed = self.disconnect(index);
        release();
        drop(doomed);
    }

    pub fn restart(&mut self, index: usize) {
        let worker = self.topology.bind_with(index, loopback(), self.config.clone()).unwrap();
        self.addresses[index] = worker.local_addr();
        self.workers[index] = Some(worker.start(self.proxies[index].iter().map(Proxy::address)).unwrap());
        self.connect();
    }

    fn connect(&self) {
        for (row, from) in self.proxies.iter().zip(&self.workers) {
            for ((proxy, to), &address) in row.iter().zip(&self.workers).zip(&self.addresses) {
                proxy.set_target((from.is_some() && to.is_some()).then_some(address));
            }
        }
    }

    /// Expects every worker to drain, and returns the tasks by id.
    #[track_caller]
    pub fn finish(&self) -> Vec<TaskReport> {
        let mut tasks = Vec::from_iter(self.workers().flat_map(|worker| outcome(worker).unwrap()));
        tasks.sort_by_key(|report| report.task.id());
        tasks
    }
}
