//! The public calls, and the loop that runs connections, tasks and faults.

use super::hosts::{Hosts, Pair};
use super::process::HostProcess;
use super::tasks::Tasks;
use super::{Clock, Host, Task, TimedOut};
use crate::Context;
use crate::sim::{Direction, Fault, Pipes, Scheduler, Signal, Trap};
use parking_lot::Mutex;
use std::pin::pin;
use std::sync::Arc;
use std::task::{self, Poll};
use std::time::{Duration, Instant};
use std::{fmt, thread};

/// Work that never waits, such as a local channel's, would stop the clock. So this many steps take [`BUSY_TIME`].
const BUSY_STEPS: u32 = 100;
const BUSY_TIME: Duration = Duration::from_millis(1);
const LONGEST_LATENCY: Duration = Duration::from_secs(24 * 3600);
const LONGEST_RANDOM_DELAY_MS: u64 = 2000;
/// A random fault lies within this many bytes, so that it also hits the middle of a frame.
const FARTHEST_RANDOM_FAULT: usize = 200;

/// Hosts that are joined by memory and share a simulated clock. The [module](super) has an example.
///
/// Nothing happens on it except within [`run_for`](Self::run_for), [`run_until`](Self::run_until) and
/// [`block_on`](Self::block_on). It stays on the thread that made it. Dropping it kills every host.
pub struct Network {
    seed: u64,
    scheduler: Scheduler,
    hosts: Arc<Mutex<Hosts>>,
    tasks: Tasks,
    clock: Clock,
    random: fastrand::Rng,
    /// The steps since the clock last moved.
    busy_steps: u32,
    faults: Option<RandomFaults>,
}

struct RandomFaults {
    interval: Duration,
    next: Instant,
}

impl Network {
    /// A network with no hosts. `seed` decides everything that it leaves to chance.
    pub fn new(seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let scheduler = Scheduler::new(random.u64(..));
        Self {
            seed,
            hosts: Arc::new(Mutex::new(Hosts::new(scheduler.clock(), random.fork()))),
            tasks: Tasks::default(),
            clock: Clock::new(scheduler.clock()),
            scheduler,
            random,
            busy_steps: 0,
            faults: None,
        }
    }

    /// The host of this name, which is added if it is new. The name then works in addresses, as in `"name:7000"`.
    pub fn host(&mut self, name: &str) -> Host {
        self.hosts.lock().find_or_add(name)
    }

    /// Makes a context whose servers and clients are on `host`. It lasts until the host is killed.
    ///
    /// This is also how a host that was killed or switched off starts again.
    pub fn context(&mut self, host: Host) -> Context {
        let (mut hosts, clock) = (self.hosts.lock(), self.scheduler.clock());
        let machine = hosts.machine(host);
        machine.has_power = true;
        let (deaths, driver) = (machine.deaths, thread::current().id());
        Context::simulated(HostProcess { hosts: self.hosts.clone(), host, deaths, clock: clock.clone(), driver }, clock)
    }

    /// Starts `future` on `host`. It stands still while the host is suspended, and is dropped when the host is killed.
    ///
    /// If it panics, so does the call that runs the network.
    pub fn spawn<F: Future + 'static>(&mut self, host: Host, future: F) -> Task<F::Output> {
        self.tasks.spawn(host, future)
    }

    /// A handle to its clock.
    pub fn clock(&self) -> Clock {
        self.clock.clone()
    }

    /// Runs all that happens in the next `time`.
    pub fn run_for(&mut self, time: Duration) {
        _ = self.run_until(time, || false);
    }

    /// Runs until `condition` holds, for at most `timeout`. It is checked first, and then after every step.
    pub fn run_until(&mut self, timeout: Duration, mut condition: impl FnMut() -> bool) -> Result<(), TimedOut> {
        self.run(timeout, None, || condition().then_some(()))
    }

    /// Runs until `future` has completed, for at most `timeout`. The future belongs to no host.
    pub fn block_on<F: Future>(&mut self, timeout: Duration, future: F) -> Result<F::Output, TimedOut> {
        let (mut future, signal) = (pin!(future), Signal::default());
        let mut context = task::Context::from_waker(signal.waker());
        self.run(timeout, Some(&signal), || match signal.take().then(|| future.as_mut().poll(&mut context))? {
            Poll::Ready(output) => Some(output),
            Poll::Pending => None,
        })
    }

    /// Ends all that runs on `host`, as `SIGKILL` would. Its peers see their connections close with no goodbye, and
    /// their dials are refused.
    ///
    /// Its tasks are dropped, and the handles of its contexts fail from now on. Nothing that they do reaches a peer.
    pub fn kill(&mut self, host: Host) {
        self.crash(host, false);
    }

    /// Like [`kill`](Self::kill), but the peers see nothing: their connections fall silent, and their dials time out.
    pub fn power_off(&mut self, host: Host) {
        self.crash(host, true);
    }

    /// Stops the tasks and the I/O of `host` until [`resume`](Self::resume), as `SIGSTOP` or a long garbage collection
    /// would. Its connections stay open, and its ports still take dials.
    pub fn suspend(&mut self, host: Host) {
        self.adopt_started();
        self.scheduler.suspend_process(host.process());
    }

    /// Lets a suspended host go on.
    pub fn resume(&mut self, host: Host) {
        self.scheduler.wake_process(&host.process());
    }

    /// Resets the connections that two hosts have now. Their clients can dial again at once.
    pub fn cut(&mut self, one: Host, other: Host) {
        let trap = Trap { direction: Direction::ToServer, after: 0, fault: Fault::Cut };
        self.change_connections(one, other, |pipes| pipes.set_trap(trap));
    }

    /// Lets nothing pass between two hosts until [`heal`](Self::heal). Neither is told, and their dials time out.
    pub fn partition(&mut self, one: Host, other: Host) {
        self.hosts.lock().partitions.insert(Pair::new(one, other));
        self.change_connections(one, other, |pipes| pipes.set_partitioned(true));
    }

    /// Ends a partition. What it has held up arrives now, on the connections that neither side has given up.
    pub fn heal(&mut self, one: Host, other: Host) {
        self.hosts.lock().partitions.remove(&Pair::new(one, other));
        self.change_connections(one, other, |pipes| pipes.set_partitioned(false));
    }

    /// Sets how long bytes take between two hosts, each way, from now on. Default: 1 ms. It is cut to one day.
    pub fn set_latency(&mut self, one: Host, other: Host, latency: Duration) {
        let latency = latency.min(LONGEST_LATENCY);
        self.hosts.lock().latencies.insert(Pair::new(one, other), latency);
        self.change_connections(one, other, |pipes| pipes.set_latency(latency));
    }

    /// Has a random fault hit a random connection, once in each `interval` on average. `None` stops that, and is the
    /// default.
    ///
    /// The connection is reset at one end or both, falls silent in one direction, has a byte damaged, or is held up for
    /// up to 2 s. A session survives each of these, unless they come too fast for it to resume.
    pub fn set_random_faults(&mut self, interval: Option<Duration>) {
        self.faults = interval.map(|interval| RandomFaults { interval, next: self.next_fault(interval) });
    }

    fn change_connections(&mut self, one: Host, other: Host, change: impl Fn(&mut Pipes)) {
        let connections = self.hosts.lock().connections(Some(Pair::new(one, other)));
        connections.iter().for_each(|pipes| change(&mut pipes.lock()));
    }

    fn crash(&mut self, host: Host, loses_power: bool) {
        let mut hosts = self.hosts.lock();
        let machine = hosts.machine(host);
        machine.deaths += 1;
        machine.has_power &= !loses_power;
        drop(hosts);
        self.adopt_started();
        self.resume(host);
        // The connections go first, so that no destructor of a task can say goodbye.
        self.scheduler.crash(&host.process(), loses_power);
        self.tasks.kill(host);
    }

    fn adopt_started(&mut self) {
        let started = std::mem::take(&mut self.hosts.lock().started);
        started.into_iter().for_each(|node| self.scheduler.add(node));
    }

    /// While `signal` is raised, `attempt` has more to do at this instant.
    fn run<T>(
        &mut self,
        timeout: Duration,
        signal: Option<&Signal>,
        mut attempt: impl FnMut() -> Option<T>,
    ) -> Result<T, TimedOut> {
        let limit = self.clock.after(timeout);
        loop {
            if let Some(outcome) = attempt() {
                return Ok(outcome);
            }
            if !self.step(limit, signal) {
                return Err(TimedOut);
            }
        }
    }

    /// Does one piece of work, or else moves the clock toward `limit`. False once it can do neither.
    fn step(&mut self, limit: Instant, signal: Option<&Signal>) -> bool {
        let now = self.clock.now();
        self.adopt_started();
        let next = [self.clock.wake_sleepers(), self.inject_fault()].into_iter().flatten().fold(limit, Instant::min);
        if self.busy_steps >= BUSY_STEPS {
            // Not past a timer, which would then fire late.
            self.scheduler.skip(BUSY_TIME.min(next.saturating_duration_since(now)));
            self.busy_steps = 0;
            return now < limit;
        }
        let has_worked = self.work() || signal.is_some_and(Signal::is_raised);
        let goes_on = has_worked || self.scheduler.step(next) || now < limit;
        self.busy_steps = if self.clock.now() == now { self.busy_steps + 1 } else { 0 };
        goes_on
    }

    /// Polls one task, or gives one connection a turn.
    fn work(&mut self) -> bool {
        let Self { scheduler, tasks, random, .. } = self;
        (random.bool() && scheduler.turn())
            || tasks.poll_one(random, |host| !scheduler.is_suspended(&host.process()))
            || scheduler.turn()
    }

    /// Sets the random fault that is due, and says when the next one is.
    fn inject_fault(&mut self) -> Option<Instant> {
        let RandomFaults { interval, next } = *self.faults.as_ref()?;
        if next <= self.clock.now() {
            let (connections, random) = (self.hosts.lock().connections(None), &mut self.random);
            let flip = Fault::Flip(random.u8(1..));
            let delay = Fault::Delay(Duration::from_millis(random.u64(..LONGEST_RANDOM_DELAY_MS)));
            let faults = [Fault::Cut, Fault::HalfOpen, Fault::BlackHole, flip, delay];
            let trap = Trap {
                direction: if random.bool() { Direction::ToServer } else { Direction::ToClient },
                after: random.usize(..FARTHEST_RANDOM_FAULT),
                fault: faults[random.usize(..faults.len())],
            };
            random.choice(connections).into_iter().for_each(|pipes| pipes.lock().set_trap(trap));
            self.set_random_faults(Some(interval));
        }
        self.faults.as_ref().map(|faults| faults.next)
    }

    /// Always later than now, or the clock would never move.
    fn next_fault(&mut self, interval: Duration) -> Instant {
        let pause = (interval / 1000).saturating_mul(self.random.u32(..2000));
        self.clock.after(pause.max(BUSY_TIME))
    }
}

/// Servers and clients hold the network's state, and it holds them.
impl Drop for Network {
    fn drop(&mut self) {
        let hosts = self.hosts.lock().all();
        hosts.for_each(|host| self.kill(host));
    }
}

impl fmt::Debug for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Network").field("seed", &self.seed).field("clock", &self.clock).finish_non_exhaustive()
    }
}
