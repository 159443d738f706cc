//! The hosts, their ports and the links between them.

use crate::address::{Address, Form};
use crate::clock::Clock;
use crate::shared::Inbox;
use crate::sim::{Acceptor, Answer, Node, Pipes, Process, Shape};
use parking_lot::Mutex;
use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::{Arc, Weak};
use std::time::Duration;

const FIRST_IP: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 1);
const FREE_PORTS: RangeInclusive<u16> = 32_768..=u16::MAX;
/// A dial that gets no answer fails after this, which is when TCP would try again.
const DIAL_TIMEOUT: Duration = Duration::from_secs(1);
const DEFAULT_LATENCY: Duration = Duration::from_millis(1);
/// How much a connection has on the way in each direction, at most.
const CAPACITY: usize = 256 * 1024;

/// One machine of a [`Network`](super::Network). It means nothing to any other network.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Host(u32);

impl Host {
    /// Its address. The first host has 10.0.0.1, the second 10.0.0.2, and so on.
    pub fn ip(self) -> IpAddr {
        Ipv4Addr::from_bits(FIRST_IP.to_bits() + self.0).into()
    }

    pub(super) fn process(self) -> Process {
        Process::Host(self.0)
    }
}

pub(super) struct Machine {
    name: String,
    /// How often it has been killed. A context from before the last time is dead.
    pub deaths: u64,
    pub has_power: bool,
    /// By port, each with the address that it was bound to.
    listeners: BTreeMap<u16, (IpAddr, Weak<Inbox>)>,
    last_port: u16,
}

impl Machine {
    fn listener(&self, port: u16) -> Option<(IpAddr, Arc<Inbox>)> {
        let (ip, inbox) = self.listeners.get(&port)?;
        Some((*ip, inbox.upgrade().filter(|inbox| !inbox.is_closing())?))
    }

    /// Ports are handed out in turn, so a restarted server does not get its predecessor's by chance.
    fn free_port(&mut self) -> io::Result<u16> {
        for _ in FREE_PORTS {
            self.last_port = self.last_port.wrapping_add(1).max(*FREE_PORTS.start());
            if self.listener(self.last_port).is_none() {
                return Ok(self.last_port);
            }
        }
        Err(ErrorKind::AddrInUse.into())
    }
}

/// Two hosts, whichever of them dials.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Pair(Host, Host);

impl Pair {
    pub fn new(one: Host, other: Host) -> Self {
        Self(one.min(other), one.max(other))
    }
}

/// What a network shares with its contexts. No user's code runs under its lock.
pub(super) struct Hosts {
    machines: Vec<Machine>,
    pub partitions: BTreeSet<Pair>,
    pub latencies: BTreeMap<Pair, Duration>,
    connections: Vec<(Pair, Weak<Mutex<Pipes>>)>,
    /// What the contexts have started since the scheduler last looked. A hook can start a client within a turn.
    pub started: Vec<Node>,
    pub random: fastrand::Rng,
    clock: Clock,
}

impl Hosts {
    pub fn new(clock: Clock, random: fastrand::Rng) -> Self {
        Self {
            machines: Vec::new(),
            partitions: BTreeSet::new(),
            latencies: BTreeMap::new(),
            connections: Vec::new(),
            started: Vec::new(),
            random,
            clock,
        }
    }

    pub fn all(&self) -> impl Iterator<Item = Host> + use<> {
        (0..self.machines.len() as u32).map(Host)
    }

    pub fn find_or_add(&mut self, name: &str) -> Host {
        self.named(name).unwrap_or_else(|| {
            let listeners = BTreeMap::new();
            self.machines.push(Machine { name: name.into(), deaths: 0, has_power: true, listeners, last_port: 0 });
            Host(self.machines.len() as u32 - 1)
        })
    }

    fn named(&self, name: &str) -> Option<Host> {
        self.all().find(|host| self.machines[host.0 as usize].name.eq_ignore_ascii_case(name))
    }

    pub fn machine(&mut self, host: Host) -> &mut Machine {
        self.machines.get_mut(host.0 as usize).expect("the host belongs to another network")
    }

    fn resolve(&self, address: &Address) -> io::Result<SocketAddr> {
        let ip = match &address.0 {
            Form::Literal(address) => return Ok(*address),
            Form::Scoped(..) => None,
            Form::Name(text) => text.rsplit_once(':').and_then(|(name, _)| {
                let localhost = name.eq_ignore_ascii_case("localhost").then_some(Ipv4Addr::LOCALHOST.into());
                self.named(name).map(Host::ip).or(localhost)
            }),
        };
        let unknown = || io::Error::new(ErrorKind::NotFound, "the simulated network has no host of that name");
        ip.zip(address.port().ok()).map(SocketAddr::from).ok_or_else(unknown)
    }

    /// Finds the free address that `address` stands for on `host`.
    pub fn vacancy(&mut self, host: Host, address: &Address) -> io::Result<SocketAddr> {
        let (address, machine) = (self.resolve(address)?, self.machine(host));
        match address.port() {
            _ if !means_own_host(address.ip()) && address.ip() != host.ip() => Err(ErrorKind::AddrNotAvailable.into()),
            0 => Ok((address.ip(), machine.free_port()?).into()),
            port if machine.listener(port).is_some() => Err(ErrorKind::AddrInUse.into()),
            _ => Ok(address),
        }
    }

    pub fn listen(&mut self, host: Host, address: SocketAddr, inbox: &Arc<Inbox>) {
        self.machine(host).listeners.insert(address.port(), (address.ip(), Arc::downgrade(inbox)));
    }

    pub fn dial(&mut self, from: Host, address: &Address, seed: u64) -> Answer {
        self.try_dial(from, address, seed).unwrap_or_else(|error| {
            let after = if error.kind() == ErrorKind::TimedOut { DIAL_TIMEOUT } else { Duration::ZERO };
            Answer::Failed { error, after }
        })
    }

    fn try_dial(&mut self, from: Host, address: &Address, seed: u64) -> io::Result<Answer> {
        let at = self.resolve(address)?;
        let is_loopback = means_own_host(at.ip());
        let to = if is_loopback { Some(from) } else { self.all().find(|host| host.ip() == at.ip()) };
        let to = to.ok_or(ErrorKind::HostUnreachable)?;
        let pair = Pair::new(from, to);
        if self.partitions.contains(&pair) || !self.machine(to).has_power {
            return Err(ErrorKind::TimedOut.into());
        }
        let takes_it = |(ip, _): &(IpAddr, _)| ip.is_unspecified() || ip.is_loopback() == is_loopback;
        let (_, inbox) = self.machine(to).listener(at.port()).filter(takes_it).ok_or(ErrorKind::ConnectionRefused)?;

        let own_ip = if is_loopback { Ipv4Addr::LOCALHOST.into() } else { from.ip() };
        let origin = (own_ip, self.machine(from).free_port()?).into();
        let latency = self.latencies.get(&pair).copied().unwrap_or(DEFAULT_LATENCY);
        let shape = Shape { latency, capacity: CAPACITY, longest_transfer: Some(CAPACITY / 4) };
        let pipes = Arc::new(Mutex::new(Pipes::new(shape, self.clock.clone(), seed)));
        self.connections.retain(|(_, pipes)| pipes.strong_count() > 0);
        self.connections.push((pair, Arc::downgrade(&pipes)));
        Ok(Answer::Accepted { pipes, by: Acceptor::Server(inbox, to.process()), from: Some(origin), at: Some(at) })
    }

    /// The connections between one pair of hosts, or with `None` all.
    pub fn connections(&self, between: Option<Pair>) -> Vec<Arc<Mutex<Pipes>>> {
        let chosen = self.connections.iter().filter(|(pair, _)| between.is_none_or(|between| between == *pair));
        chosen.filter_map(|(_, pipes)| pipes.upgrade()).collect()
    }
}

fn means_own_host(ip: IpAddr) -> bool {
    ip.is_loopback() || ip.is_unspecified()
}
