//! Workers in the simulated network, through any order of starts, exits, deaths, partitions, moves and updates.
//!
//! `TASKWIRE_MESH_SEEDS` sets how many seeds run, and `TASKWIRE_MESH_SEED` picks one, whose story is then printed.

use futures::FutureExt;
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};
use taskwire::mesh::{Cause, Change, Error, Mesh, MeshConfig};
use taskwire::testing::{Host, Network, Task};
use taskwire::{AsyncClient, Delivery, LinkConfig, LostReason, Outbound, TaskId, TaskMessage, TaskQueue};

const DEFAULT_SEEDS: u64 = 50;
const STEPS: usize = 40;
const TASK: TaskId = TaskId(7);
/// Longer than a silence and a session's timeout, and then a new client's.
const SETTLING: Duration = Duration::from_secs(150);
/// What a close may take if nobody is away.
const PROMPT: Duration = Duration::from_secs(2);

/// What may happen in a run. The milder it is, the more can be said of the events.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Weather {
    /// Workers only start, get their table, send and leave.
    Calm,
    /// They also die and move, and tables and epochs change.
    Rough,
    /// The network fails too.
    Stormy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Death {
    Kill,
    PowerCut,
    /// The mesh is dropped, as in a panic.
    Panic,
}

#[derive(Clone, PartialEq)]
struct Order {
    epoch: u64,
    table: BTreeMap<usize, Host>,
}

struct Process {
    host: Host,
    mesh: Mesh,
    queue: TaskQueue,
    order: Order,
    /// By peer, the last event since that peer entered the table.
    views: BTreeMap<usize, Change>,
    /// By peer, how many more losses there is a cause for.
    causes: BTreeMap<usize, usize>,
    /// All events since the last look.
    news: Vec<(usize, Change)>,
    /// What it has sent in this epoch.
    sent: Vec<(u64, AsyncClient)>,
    exit: Option<(Instant, Task<Result<(), Error>>)>,
}

struct World {
    random: fastrand::Rng,
    is_verbose: bool,
    weather: Weather,
    closes_together: bool,
    /// Two for each worker.
    hosts: Vec<Host>,
    order: Order,
    processes: BTreeMap<usize, Process>,
    partitions: BTreeSet<(Host, Host)>,
    received: BTreeSet<u64>,
    last_message: u64,
    start: Instant,
    network: Network,
}

fn name(worker: usize) -> String {
    worker.to_string()
}

fn table(order: &Order) -> Vec<(String, std::net::SocketAddr)> {
    order.table.iter().map(|(&worker, host)| (name(worker), (host.ip(), 7000).into())).collect()
}

impl World {
    fn new(seed: u64, is_verbose: bool) -> Self {
        let (mut random, mut network) = (fastrand::Rng::with_seed(seed), Network::new(seed));
        let workers = random.usize(2..=4);
        let hosts: Vec<_> = (0..2 * workers).map(|index| network.host(&format!("host-{index}"))).collect();
        for (index, &one) in hosts.iter().enumerate() {
            for &other in &hosts[..index] {
                network.set_latency(one, other, Duration::from_micros(random.u64(50..5000)));
            }
        }
        Self {
            weather: [Weather::Calm, Weather::Rough, Weather::Rough, Weather::Stormy, Weather::Stormy]
                [random.usize(..5)],
            closes_together: random.u8(..4) == 0,
            order: Order { epoch: 0, table: (0..workers).map(|worker| (worker, hosts[2 * worker])).collect() },
            processes: BTreeMap::new(),
            partitions: BTreeSet::new(),
            received: BTreeSet::new(),
            last_message: 0,
            start: network.clock().now(),
            random,
            is_verbose,
            hosts,
            network,
        }
    }

    fn tell(&self, what: std::fmt::Arguments<'_>) {
        if self.is_verbose {
            println!("{:>12.4?} {what}", self.network.clock().now() - self.start);
        }
    }

    fn workers(&self) -> usize {
        self.hosts.len() / 2
    }

    fn is_running(&self, worker: usize) -> bool {
        self.processes.get(&worker).is_some_and(|process| process.exit.is_none())
    }

    /// Each other worker may now report one more loss of this one.
    fn give_cause(&mut self, worker: usize) {
        self.processes.values_mut().for_each(|process| *process.causes.entry(worker).or_default() += 1);
    }

    fn start(&mut self, worker: usize, has_table: bool) {
        let Some(&host) = self.order.table.get(&worker).filter(|_| !self.processes.contains_key(&worker)) else {
            return;
        };
        self.tell(format_args!("{worker} starts on {host:?}"));
        let order = Order { epoch: self.order.epoch, table: [(worker, host)].into() };
        let config = MeshConfig::new().link(LinkConfig::new().epoch(order.epoch)).close_together(self.closes_together);
        let mesh = Mesh::bind(&self.network.context(host), &name(worker), table(&order), config).unwrap();
        let queue = mesh.server().register_queue(TASK).unwrap();
        let (views, causes, news, sent) = Default::default();
        self.processes.insert(worker, Process { host, mesh, queue, order, views, causes, news, sent, exit: None });
        if has_table {
            self.update(worker);
        }
    }

    /// Gives a worker the latest order.
    fn update(&mut self, worker: usize) {
        let order = self.order.clone();
        if !self.is_running(worker) || !order.table.contains_key(&worker) {
            return;
        }
        self.tell(format_args!("{worker} gets epoch {} and {:?}", order.epoch, order.table));
        let process = self.processes.get_mut(&worker).unwrap();
        let old = std::mem::replace(&mut process.order, order.clone());
        process.mesh.update(order.epoch, table(&order)).unwrap();
        if old.epoch < order.epoch {
            assert!(matches!(process.mesh.update(old.epoch, table(&old)), Err(Error::OldEpoch { .. })));
            process.sent.clear();
            process.views.clear();
        }
        process.views.retain(|peer, _| order.table.contains_key(peer));
        let is_new = |peer: &usize| old.epoch < order.epoch || old.table.get(peer) != order.table.get(peer);
        for peer in (0..self.workers()).filter(is_new) {
            // A session with either may end, and the new client may be refused or find nobody.
            if self.weather > Weather::Calm {
                *self.processes.get_mut(&worker).unwrap().causes.entry(peer).or_default() += 1;
            }
            let had_client = old.table.contains_key(&peer);
            if let Some(other) = self.processes.get_mut(&peer).filter(|_| had_client) {
                *other.causes.entry(worker).or_default() += 1;
            }
        }
    }

    fn send(&mut self, from: usize, to: usize) -> Option<u64> {
        self.last_message += 1;
        let (number, process) = (self.last_message, self.processes.get_mut(&from)?);
        let client = process.mesh.client(&name(to))?;
        client.try_send(TaskMessage::new(TaskId(1), TASK, number.to_le_bytes().to_vec())).ok()?;
        process.sent.push((number, client));
        self.tell(format_args!("{from} sends message {number} to {to}"));
        Some(number)
    }

    fn exit(&mut self, worker: usize) {
        if self.is_running(worker) {
            self.tell(format_args!("{worker} closes"));
            let process = self.processes.get_mut(&worker).unwrap();
            let mesh = process.mesh.clone();
            let task = self.network.spawn(process.host, async move { mesh.close_async().await });
            process.exit = Some((self.network.clock().now(), task));
            // It may be unable to tell a peer that is in another epoch or at another address, or that lacks messages.
            if self.weather > Weather::Calm || !self.has_received(&self.processes[&worker]) {
                self.give_cause(worker);
            }
        }
    }

    fn die(&mut self, worker: usize, death: Death) {
        self.observe();
        let Some(Process { host, mesh, queue, exit, .. }) = self.processes.remove(&worker) else { return };
        self.tell(format_args!("{worker} dies: {death:?}"));
        self.give_cause(worker);
        if death == Death::Panic && exit.is_none() {
            drop(mesh);
            self.run_for(Duration::from_millis(u64::from(self.last_message as u8 % 2)));
        }
        self.drain(&queue);
        if death == Death::PowerCut { self.network.power_off(host) } else { self.network.kill(host) }
    }

    /// The worker's next process is on its other host.
    fn relocate(&mut self, worker: usize) {
        let (hosts, is_down) = (&self.hosts[2 * worker..], !self.processes.contains_key(&worker));
        if let Some(host) = self.order.table.get_mut(&worker).filter(|_| is_down) {
            *host = hosts[usize::from(*host == hosts[0])];
        }
    }

    fn drain(&mut self, queue: &TaskQueue) {
        while let Ok(delivery) = queue.try_recv() {
            match delivery {
                Delivery::Batch(batch) => batch.iter().for_each(|message| {
                    assert!(self.received.insert(u64::from_le_bytes(message.try_into().unwrap())), "a duplicate");
                }),
                Delivery::Lost(lost) if self.weather == Weather::Calm => {
                    assert_eq!(*lost.reason(), LostReason::ServerClosed, "only its own close cuts a channel short");
                }
                _ => {}
            }
        }
    }

    fn has_received(&self, process: &Process) -> bool {
        process.sent.iter().all(|(number, _)| self.received.contains(number))
    }

    /// Takes the messages and the events, and ends the processes that have closed.
    fn observe(&mut self) {
        Vec::from_iter(self.processes.values().map(|it| it.queue.clone())).iter().for_each(|queue| self.drain(queue));
        for worker in Vec::from_iter(self.processes.keys().copied()) {
            while let Ok(event) = self.processes[&worker].mesh.try_recv() {
                self.tell(format_args!("    {worker} hears: {event}"));
                self.judge(worker, event.name().parse().unwrap(), event.change().clone());
            }
            let Some((began, task)) = &mut self.processes.get_mut(&worker).unwrap().exit else { continue };
            let (time, outcome) = (self.network.clock().now() - *began, task.now_or_never().flatten());
            let (process, is_alone) = (&self.processes[&worker], !self.closes_together);
            if self.weather == Weather::Calm && is_alone && self.has_received(process) && outcome.is_none() {
                assert!(time < PROMPT, "{worker} stalls in its close");
            }
            if let Some(outcome) = outcome {
                self.tell(format_args!("    {worker} has closed: {outcome:?}"));
                assert!(outcome.is_err() || self.has_received(process), "{worker} has lost a message, and closed well");
                assert!(matches!(outcome, Ok(()) | Err(Error::Undelivered { .. })));
                assert!(outcome.is_ok() || !process.sent.is_empty());
                self.network.kill(self.processes.remove(&worker).unwrap().host);
            }
        }
    }

    fn judge(&mut self, worker: usize, peer: usize, change: Change) {
        let process = self.processes.get_mut(&worker).unwrap();
        let before = process.views.insert(peer, change.clone());
        match &change {
            Change::Joined => assert_ne!(before, Some(Change::Joined), "{peer} has joined {worker} twice"),
            // It has not started in time, or had left before this worker started.
            Change::Lost(Cause::Outbound(LostReason::Unreachable(_))) if before.is_none() => {}
            // A new process has arrived from an address that this worker has yet to hear of.
            Change::Lost(Cause::Outbound(LostReason::Unreachable(_))) if process.order != self.order => {}
            Change::Lost(cause) if self.weather < Weather::Stormy => {
                let causes = process.causes.entry(peer).or_default();
                *causes =
                    causes.checked_sub(1).unwrap_or_else(|| panic!("{worker} has no cause to lose {peer}: {cause}"));
            }
            _ => {}
        }
        process.news.push((peer, change));
    }

    /// Looks at every close as it ends, and often enough that no event is crowded out.
    fn run_for(&mut self, time: Duration) {
        let clock = self.network.clock();
        let end = clock.now() + time;
        loop {
            let has_closed = |process: &Process| process.exit.as_ref().is_some_and(|(_, task)| task.is_finished());
            let slice = end.saturating_duration_since(clock.now()).min(Duration::from_secs(1));
            _ = self.network.run_until(slice, || self.processes.values().any(has_closed));
            self.observe();
            if clock.now() >= end {
                return;
            }
        }
    }

    fn step(&mut self) {
        let (worker, other) = (self.random.usize(..self.workers()), self.random.usize(..self.workers()));
        let link = [worker, other].map(|it| self.order.table.get(&it).copied().unwrap_or(self.hosts[2 * it]));
        let choices = [10, 19, 24][self.weather as usize];
        match self.random.u8(..choices) {
            0..=2 => self.start(worker, true),
            3 => self.start(worker, false),
            4 | 5 => self.update(worker),
            6 | 7 => _ = self.send(worker, other),
            8 | 9 => self.exit(worker),
            10 => self.die(worker, Death::Kill),
            11 => self.die(worker, Death::PowerCut),
            12 => self.die(worker, Death::Panic),
            13 => self.relocate(worker),
            14 => self.order.epoch += 1,
            15 => (0..self.workers()).for_each(|worker| self.update(worker)),
            16 if self.order.table.contains_key(&worker) && self.order.table.len() > 2 => {
                self.order.table.remove(&worker);
            }
            16 => {
                _ = self.order.table.entry(worker).or_insert(self.processes.get(&worker).map_or(link[0], |it| it.host))
            }
            17 | 18 if self.is_running(worker) => {
                let is_dead = !self.processes.contains_key(&other);
                self.tell(format_args!("{worker} {} {other}", if is_dead { "gives up on" } else { "redials" }));
                let process = self.processes.get_mut(&worker).unwrap();
                let was_gone = matches!(process.views.get(&other), Some(Change::Left) | None);
                *process.causes.entry(other).or_default() += usize::from(was_gone);
                _ = if is_dead { process.mesh.declare_dead(&name(other)) } else { process.mesh.redial(&name(other)) };
            }
            19 | 20 if worker != other => {
                self.tell(format_args!("{worker} and {other} are parted"));
                self.partitions.insert((link[0], link[1]));
                self.network.partition(link[0], link[1]);
            }
            21 | 22 => self.heal(),
            23 => self.network.cut(link[0], link[1]),
            _ => {}
        }
        let longest = [0, 1_000, 10_000, 10_000, 100_000, 2_000_000, 20_000_000, 100_000_000][self.random.usize(..8)];
        let pause = Duration::from_micros(self.random.u64(..=longest));
        self.run_for(pause);
    }

    fn heal(&mut self) {
        self.tell(format_args!("the network heals"));
        std::mem::take(&mut self.partitions).into_iter().for_each(|(one, other)| self.network.heal(one, other));
    }

    /// Once the faults have stopped, all who live have joined, and each loss has reached its sender.
    fn settle(&mut self) {
        self.heal();
        self.network.set_random_faults(None);
        for worker in 0..self.workers() {
            if !self.order.table.contains_key(&worker) {
                self.die(worker, Death::Kill);
            } else if self.random.bool() {
                self.start(worker, false);
            }
            self.update(worker);
        }
        self.run_for(SETTLING);
        for (&worker, process) in &self.processes {
            assert!(process.exit.is_none() || self.closes_together, "{worker} never closes");
            for (number, client) in process.sent.iter().filter(|(number, _)| !self.received.contains(number)) {
                let flushed = client.flush(Duration::ZERO).map_err(|failure| failure.error().clone());
                assert!(matches!(flushed, Err(taskwire::Error::Lost(_))), "{worker} has lost {number}: {flushed:?}");
            }
        }
        for (worker, peer) in
            self.pairs().into_iter().filter(|&(worker, _)| self.is_running(worker)).collect::<Vec<_>>()
        {
            let has_joined = self.processes[&worker].views.get(&peer) == Some(&Change::Joined);
            assert_eq!(has_joined, self.is_running(peer), "{worker} is wrong about {peer}");
            if has_joined {
                self.assert_reaches(worker, peer);
            }
        }
    }

    fn pairs(&self) -> Vec<(usize, usize)> {
        let workers = || self.order.table.keys().copied();
        workers().flat_map(|one| workers().map(move |other| (one, other))).filter(|(one, other)| one != other).collect()
    }

    fn assert_reaches(&mut self, worker: usize, peer: usize) {
        let number = self.send(worker, peer).unwrap_or_else(|| panic!("{worker} has a dead client for {peer}"));
        self.run_for(Duration::from_millis(100));
        assert!(self.received.contains(&number), "{worker} does not reach {peer}");
    }

    /// From whatever state the faults have left, one more end is reported exactly once.
    fn end_one(&mut self) {
        let running = Vec::from_iter((0..self.workers()).filter(|&worker| self.is_running(worker)));
        let Some(&victim) = self.random.choice(&running) else { return };
        self.processes.values_mut().for_each(|process| process.news.clear());
        let death = self.random.choice([Some(Death::Kill), Some(Death::PowerCut), Some(Death::Panic), None]).unwrap();
        self.weather = self.weather.max(Weather::Rough);
        match death {
            Some(death) => self.die(victim, death),
            None => self.exit(victim),
        }
        let pause = self.random.choice([Duration::ZERO, Duration::from_millis(20), PROMPT, SETTLING]).unwrap();
        self.run_for(pause);
        let returns = !self.processes.contains_key(&victim) && self.random.bool();
        if returns {
            if self.random.bool() {
                self.relocate(victim);
                running.iter().for_each(|&worker| self.update(worker));
            }
            self.start(victim, true);
        }
        self.run_for(SETTLING);
        for worker in running.into_iter().filter(|&worker| worker != victim) {
            let news = self.processes[&worker].news.iter().filter(|(peer, _)| *peer == victim);
            let news = Vec::from_iter(news.map(|(_, change)| change.clone()));
            let is_right = match &news[..] {
                [end, rest @ ..] => {
                    let is_exit = *end == Change::Left;
                    *end != Change::Joined && is_exit == death.is_none() && rest == &[Change::Joined][..returns.into()]
                }
                [] => false,
            };
            assert!(is_right, "{worker} has heard {news:?} of {victim}");
            if returns {
                self.assert_reaches(worker, victim);
            }
        }
    }

    fn run(&mut self) {
        self.tell(format_args!("{:?}, closing together: {}", self.weather, self.closes_together));
        if self.weather == Weather::Stormy && self.random.bool() {
            self.network.set_random_faults(Some(Duration::from_secs(5)));
        }
        (0..STEPS).for_each(|_| self.step());
        self.settle();
        self.end_one();
        (0..self.workers()).for_each(|worker| self.exit(worker));
        // One that closes together gives a peer the connect timeout to come.
        self.run_for(if self.closes_together { SETTLING } else { PROMPT });
        assert_eq!(Vec::from_iter(self.processes.keys()), [&0; 0], "these never close");
    }
}

#[test]
fn live_workers_join_and_each_death_and_each_loss_is_reported() {
    let setting = |name| std::env::var(name).ok().map(|value| value.parse::<u64>().expect(name));
    let (one, count) = (setting("TASKWIRE_MESH_SEED"), setting("TASKWIRE_MESH_SEEDS").unwrap_or(DEFAULT_SEEDS));
    let fails = |&seed: &u64| std::panic::catch_unwind(|| World::new(seed, one.is_some()).run()).is_err();
    let failed = Vec::from_iter(one.map_or(0..count, |seed| seed..seed + 1).filter(fails).take(10));
    assert_eq!(failed, [0; 0], "run one of these seeds with TASKWIRE_MESH_SEED");
}
