//! Starts the workers, commits their checkpoints, kills them, rolls the job back, and checks the result.

use crate::input::{INTERVAL, count_directly};
use crate::messages::{Order, Report};
use crate::process::{DEADLINE, Line, Process};
use crate::store::{Commit, Store};
use crate::support::{Result, say};
use crate::worker::name;
use std::collections::BTreeMap;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

/// The number of workers in each third of the kills.
const SIZES: [usize; 3] = [3, 4, 2];
/// How much input an attempt gets. Those that are to be killed get more than they can finish.
const PLENTY: u64 = 10_000 * INTERVAL;
const REST: u64 = 5 * INTERVAL;

pub fn run(seed: u64, kills: u64) -> Result<()> {
    say!("seed {seed}")?;
    let mut random = fastrand::Rng::with_seed(seed);
    // Made before the job, so that it is removed after the workers have ended.
    let folder = tempfile::tempdir().map_err(|error| format!("cannot make a folder for the checkpoints: {error}"))?;
    let mut job = Job::new(Store::at(folder.path().into()));

    for kill in 0..kills {
        let workers = SIZES[(kill * 3 / kills) as usize];
        let restored = job.restart(workers, PLENTY)?;
        // With no checkpoint to wait for, the kill can fall into the recovery itself.
        job.run_to(restored + random.u64(0..3) * INTERVAL)?;
        let moment = Instant::now() + Duration::from_micros(random.u64(..40_000));
        while job.hear_until(moment)? {}
        job.kill(random.usize(..workers))?;
        // A checkpoint proves that all had joined, so the survivors have to find the death by themselves.
        if job.committed > restored {
            job.wait_for_survivors()?;
        }
    }
    let end = job.restart(SIZES[2], REST)? + REST;
    job.run_to(end)?;
    std::mem::take(&mut job.workers).into_values().try_for_each(Process::wait_for_success)?;

    let (counted, expected) = (job.store.read(job.store.last_commit()?)?, count_directly(end));
    if counted != expected {
        let total: u64 = counted.values().sum();
        let wrong = expected.iter().filter(|(key, count)| counted.get(key) != Some(count)).count();
        return Err(format!("counted {total} of {end} records, and {wrong} keys are wrong").into());
    }
    say!("exact: {end} records under {} keys, after {kills} kills", counted.len())?;
    Ok(())
}

struct Job {
    store: Store,
    epoch: u64,
    workers: BTreeMap<usize, Process>,
    /// How many parts each incomplete checkpoint of this epoch has.
    parts: BTreeMap<u64, u64>,
    committed: u64,
    /// Once a worker of this epoch is killed, how many others have stopped.
    stopped: Option<usize>,
    reporter: Sender<Line>,
    reports: Receiver<Line>,
}

impl Job {
    fn new(store: Store) -> Self {
        let (reporter, reports) = mpsc::channel();
        Self {
            store,
            epoch: 0,
            workers: BTreeMap::new(),
            parts: BTreeMap::new(),
            committed: 0,
            stopped: None,
            reporter,
            reports,
        }
    }

    /// Starts a new epoch from the last complete checkpoint, whose id it returns. Survivors keep their processes.
    fn restart(&mut self, workers: usize, records: u64) -> Result<u64> {
        self.epoch += 1;
        self.parts.clear();
        self.stopped = None;
        self.workers.retain(|&index, _| index < workers);
        for index in 0..workers {
            if !self.workers.contains_key(&index) {
                self.workers.insert(index, Process::start(index, self.store.folder(), self.reporter.clone())?);
            }
        }
        say!("epoch {}: {workers} workers start at record {}", self.epoch, self.committed)?;
        let addresses = self.workers.values().map(|worker| worker.address).collect();
        let order = Order { epoch: self.epoch, end: self.committed + records, addresses };
        self.workers.values_mut().try_for_each(|worker| worker.send(&order))?;
        Ok(self.committed)
    }

    fn kill(&mut self, index: usize) -> Result<()> {
        self.workers.remove(&index).into_iter().for_each(Process::kill);
        self.stopped = Some(0);
        say!("  killed {}", name(index))
    }

    fn wait_for_survivors(&mut self) -> Result<()> {
        let start = Instant::now();
        self.hear_while("the survivors to stop", |job| job.stopped < Some(job.workers.len()))?;
        say!("  all had noticed after {:.1?}", start.elapsed())?;
        Ok(())
    }

    fn run_to(&mut self, checkpoint: u64) -> Result<()> {
        self.hear_while("a checkpoint", |job| job.committed < checkpoint)
    }

    fn hear_while(&mut self, awaited: &str, condition: impl Fn(&Self) -> bool) -> Result<()> {
        let deadline = Instant::now() + DEADLINE;
        while condition(self) {
            if !self.hear_until(deadline)? {
                return Err(format!("timed out waiting for {awaited}").into());
            }
        }
        Ok(())
    }

    /// Acts on the next report. Says whether there was one before `deadline`.
    fn hear_until(&mut self, deadline: Instant) -> Result<bool> {
        let left = deadline.checked_duration_since(Instant::now());
        let Some(Ok((index, line))) = left.map(|left| self.reports.recv_timeout(left)) else { return Ok(false) };
        match Report::parse(&line)? {
            // After a kill the parts that come in can no longer be counted against the number of workers.
            Report::Stored { epoch, id } if epoch == self.epoch && self.stopped.is_none() => self.count_part(id)?,
            Report::Stopped { epoch, cause } if epoch == self.epoch => {
                say!("  {} stopped: {cause}", name(index))?;
                *self.stopped.as_mut().ok_or("a worker stopped, although none was killed")? += 1;
            }
            _ => {}
        }
        Ok(true)
    }

    fn count_part(&mut self, id: u64) -> Result<()> {
        let parts = self.parts.remove(&id).unwrap_or(0) + 1;
        if parts < self.workers.len() as u64 {
            self.parts.insert(id, parts);
        } else {
            self.store.commit(Commit { epoch: self.epoch, id, parts })?;
            self.committed = id;
        }
        Ok(())
    }
}
