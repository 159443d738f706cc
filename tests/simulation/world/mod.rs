//! Several clients and one address, put through random work and faults, and held to the crate's promises.
//!
//! Senders and consumers here are as strict as blocked threads: one that had to wait tries again only when woken.

mod aligning;
mod audit;
mod barriers;
mod chaos;
mod coordinator;
mod fencing;
mod flow;
mod ledger;
mod places;
mod producer;
mod receiver;
mod recovery;
mod sender;
mod sessions;
mod settings;
mod signals;
mod suspending;

use crate::dice::Dice;
use ledger::Ledger;
use receiver::Receiver;
use sender::Sender;
use settings::{ClientSettings, Settings};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;
use std::time::{Duration, Instant};
use taskwire::checkpoint::Barrier;
use taskwire::internals::network::Network;

const MOST_CLIENTS: usize = 9;

static IS_TRACING: LazyLock<bool> = LazyLock::new(|| std::env::var_os("TASKWIRE_TRACE").is_some());

macro_rules! trace {
    ($($text:tt)*) => {
        if *$crate::world::IS_TRACING {
            println!($($text)*);
        }
    };
}
use trace;

/// How often each thing happened, which shows what the runs reach.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Summary(BTreeMap<String, u64>);

impl Summary {
    fn add(&mut self, what: impl Into<String>, count: u64) {
        *self.0.entry(what.into()).or_default() += count;
    }

    pub fn has(&self, what: &str) -> bool {
        self.0.get(what).is_some_and(|&count| count > 0)
    }

    pub fn absorb(&mut self, other: Self) {
        other.0.into_iter().for_each(|(what, count)| self.add(what, count));
    }
}

/// One whole run. It panics if a promise is broken.
pub fn simulate(mut dice: Dice<'_>) -> Summary {
    let mut world = World::new(&mut dice);
    world.suffer(&mut dice);
    world.recover();
    world.summary()
}

struct World {
    network: Network,
    settings: Settings,
    senders: Vec<Sender>,
    /// Every server that there has been, oldest first. Consumers go on draining the dead ones.
    receivers: Vec<Receiver>,
    ledger: Ledger,
    /// That of the last checkpoint that was started. The first has id 1.
    barrier: Barrier,
    /// That of the live server, and of new clients.
    epoch: u64,
    /// The senders that do not run now. The number after the last stands for the servers.
    suspended: BTreeSet<usize>,
    /// For how long nobody has run.
    time_at_rest: Duration,
    /// Decides who runs next.
    random: fastrand::Rng,
}

impl World {
    fn new(dice: &mut Dice<'_>) -> Self {
        let seed = dice.number(0..=0xffff);
        let mut ledger = Ledger::default();
        let settings = Settings::choose(dice, &mut ledger);
        trace!("{settings:#?}");
        let (network, random) = (Network::new(seed), fastrand::Rng::with_seed(seed));
        let (senders, receivers, barrier) = (Vec::new(), Vec::new(), Barrier::new(0));
        let (epoch, suspended, time_at_rest) = Default::default();
        let mut world =
            Self { network, settings, senders, receivers, ledger, barrier, epoch, suspended, time_at_rest, random };
        if !dice.one_in(8) {
            world.start_server(dice);
        }
        (0..dice.size(1..=3)).for_each(|_| world.start_client(dice));
        world
    }

    fn live_receiver(&mut self) -> Option<&mut Receiver> {
        self.receivers.last_mut().filter(|receiver| receiver.is_live())
    }

    fn start_server(&mut self, dice: &mut Dice<'_>) {
        let mut receiver = Receiver::start(&mut self.network, &self.settings, self.epoch);
        for task in self.settings.tasks().filter(|_| !dice.one_in(6)) {
            receiver.register(task, &self.settings);
        }
        self.receivers.push(receiver);
    }

    fn start_client(&mut self, dice: &mut Dice<'_>) {
        self.start_client_with(self.settings.choose_client(self.epoch, dice), dice);
    }

    fn start_client_with(&mut self, own: ClientSettings, dice: &mut Dice<'_>) {
        if self.senders.len() == MOST_CLIENTS {
            return;
        }
        let mut sender = Sender::start(&mut self.network, &self.settings, own, &mut self.ledger);
        (0..dice.size(1..=3)).for_each(|_| sender.open(&self.settings, dice, &mut self.ledger));
        self.senders.push(sender);
    }

    /// Lets one party act, if any can without the clock moving.
    fn act(&mut self) -> bool {
        let (senders, parties) = (self.senders.len(), self.senders.len() + self.receivers.len());
        // Half of the turns go to the endpoints first.
        let first = self.random.usize(..2 * parties);
        first >= parties && self.network.turn()
            || (0..parties).map(|offset| (first + offset) % parties).any(|party| match self.senders.get_mut(party) {
                _ if self.suspended.contains(&party.min(senders)) => false,
                Some(sender) => sender.act(&mut self.ledger),
                None => self.receivers[party - senders].act(&mut self.ledger),
            })
            || self.network.turn()
    }

    /// False once nothing more happens up to `limit`.
    fn step(&mut self, limit: Instant) -> bool {
        if self.act() {
            return true;
        }
        if self.random.u8(..32) == 0 {
            self.audit();
            assert!(!self.network.has_overlooked_work(), "an endpoint had something to write and was not woken");
            return true;
        }
        self.network.step(limit)
    }

    /// Runs until `is_done` holds at a moment when nobody can act.
    fn reach(&mut self, goal: &str, is_done: impl Fn(&Self) -> bool) {
        trace!("{:?}: waiting until {goal}", self.network.elapsed());
        let limit = self.network.now() + 2 * self.settings.session_timeout + Duration::from_secs(120);
        loop {
            while self.act() {}
            if is_done(self) {
                return;
            }
            assert!(self.step(limit), "stalled before {goal}\n{}", self.describe());
        }
    }

    fn describe(&self) -> String {
        let senders = self.senders.iter().map(Sender::describe);
        senders.chain(self.receivers.iter().map(Receiver::describe)).collect::<Vec<_>>().join("\n")
    }

    fn summary(&self) -> Summary {
        let mut summary = Summary::default();
        summary.add("simulated microseconds", (self.network.elapsed() - self.time_at_rest).as_micros() as u64);
        summary.add("runs in which nothing may be lost", self.ledger.excuses_nothing().into());
        summary.add("runs with a target delay", self.settings.target_delay.is_some().into());
        let is_tight_and_lossless = self.settings.has_tight_limits() && self.ledger.excuses_nothing();
        summary.add("runs with few places in which nothing may be lost", is_tight_and_lossless.into());
        summary.add("servers", self.receivers.len() as u64);
        summary.add("clients", self.senders.len() as u64);
        for stats in self.receivers.iter().map(Receiver::stats) {
            summary.add("messages", stats.messages);
            summary.add("bytes", stats.bytes);
            summary.add("resumes", stats.resumes);
            summary.add("pauses", stats.pauses);
            summary.add("checksum failures", stats.checksum_failures);
        }
        self.ledger.outcomes().for_each(|outcome| summary.add(outcome, 1));
        summary
    }
}
