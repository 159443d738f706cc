//! A server with few places for channels: who may have to wait for one, and that they all come back.

use super::World;
use super::ledger::{Client, address_of};
use super::producer::Job;
use super::settings::Settings;
use crate::calls::{once, tried};
use std::task::Poll;
use std::time::Duration;
use taskwire::internals::network::{Direction, Fault, Network, Path, Trap};
use taskwire::{
    AsyncClient, Channel, ChannelStats, ClientConfig, Delivery, IConnection, LinkConfig, LostReason, TaskId, TaskQueue,
};

const STALLED: TaskId = TaskId(100);
const LIVE: TaskId = TaskId(101);
const PATIENCE: Duration = Duration::from_secs(20);

/// Whether `channel` is sure not to block, which it does at four times the limit.
pub fn may_open(client: &AsyncClient, target: TaskId, settings: &Settings) -> bool {
    let weight = |channel: &ChannelStats| 1 + usize::from(channel.target == target);
    client.stats().channels.iter().map(weight).sum::<usize>() < 4 * settings.max_channels
}

impl World {
    /// Whether the flow lacks a place, and all that it could have are kept by `Channel`s, stalls and holds.
    pub(super) fn is_shut_out(&self, source: TaskId) -> bool {
        let (receiver, flow) = (self.receivers.last().unwrap(), &self.ledger[source]);
        if !self.settings.has_tight_limits() || flow.target.is_none() {
            return false;
        }
        let is_leased = |source| self.producers().any(|it| it.source == source && it.is_leased());
        let mut kept = receiver.stats().channels;
        kept.retain(|it| it.held || is_leased(it.source) || !receiver.consumers[it.target.0 as usize].is_consuming());
        let name = self.ledger.clients[flow.client].name;
        let is_own = |it: &&ChannelStats| {
            self.ledger[it.source].client == flow.client || !name.is_empty() && it.remote.name() == name
        };
        let is_full = kept.len() >= self.settings.max_channels
            || kept.iter().filter(is_own).count() >= self.settings.places_for_one();
        is_full && kept.iter().all(|it| it.source != source)
    }

    /// Finishes so many `Channel`s that one place is left for all other flows to share.
    pub(super) fn leave_a_place(&mut self) {
        let producers = self.senders.iter_mut().flat_map(|sender| &mut sender.producers);
        let extra = producers.filter(|producer| producer.is_leased()).skip(self.settings.places_for_one() - 1);
        extra.for_each(|producer| producer.assign(Job::Finish));
    }

    /// With every earlier session over, a new client finds all places free, and a stalled task does not fill them.
    pub(super) fn probe_places(&mut self) {
        if !self.settings.has_tight_limits() {
            return;
        }
        let path = Path::default();
        path.set_origin(address_of(self.ledger.clients.len()));
        self.ledger.clients.push(Client { name: "", epoch: self.epoch, has_aborted: false, taken: None });
        for _ in (0..self.random.usize(..6)).filter(|_| self.settings.session_timeout > PATIENCE) {
            let direction = if self.random.bool() { Direction::ToServer } else { Direction::ToClient };
            path.plan_trap(Trap { direction, after: self.random.usize(..600), fault: Fault::Cut });
        }
        let config = ClientConfig::new().link(LinkConfig::new().epoch(self.epoch));
        let client = self.network.connect(config, &path).unwrap();
        let server = &self.receivers.last().unwrap().server;
        let queues = [STALLED, LIVE].map(|task| server.register_queue(task).unwrap());
        let (network, settings) = (&mut self.network, &self.settings);
        let mut probe = Probe { network, settings, client, queues, is_stalled: false, ends: [0; 2], opened: [0; 2] };

        probe.fill();
        // The shares of tasks are parts of the server's limit, and need a few places to divide.
        if settings.max_channels >= 4 && settings.max_channels_per_peer.is_none() {
            probe.pass_a_backlog(&mut self.random);
            self.ledger.note("live tasks that passed a stalled one's backlog");
        }
        probe.wait("the probe has closed", |probe| matches!(once(probe.client.close_async()), Poll::Ready(Ok(()))));
        // Its goodbye may have been cut off.
        assert!(probe.run(settings.session_timeout + PATIENCE, |probe| probe.network.endpoints() == 0));
    }
}

/// A client with two tasks of its own. The arrays have the stalled one first.
struct Probe<'a> {
    network: &'a mut Network,
    settings: &'a Settings,
    client: AsyncClient,
    queues: [TaskQueue; 2],
    is_stalled: bool,
    opened: [u32; 2],
    ends: [u32; 2],
}

impl Probe<'_> {
    /// Whether `is_done` comes to hold in `time`, while the tasks consume.
    fn run(&mut self, time: Duration, mut is_done: impl FnMut(&Self) -> bool) -> bool {
        let limit = self.network.now() + time;
        loop {
            for (queue, ends) in self.queues.iter().zip(&mut self.ends).skip(self.is_stalled.into()) {
                while let Ok(delivery) = queue.try_recv() {
                    assert!(!matches!(delivery, Delivery::Lost(_)), "{delivery:?}");
                    *ends += u32::from(matches!(delivery, Delivery::End(_)));
                }
            }
            if is_done(self) {
                return true;
            }
            if !self.network.turn() && !self.network.step(limit) {
                return false;
            }
        }
    }

    fn wait(&mut self, goal: &str, is_done: impl FnMut(&Self) -> bool) {
        assert!(self.run(PATIENCE, is_done), "stalled before {goal}: {:?}", self.client.stats());
    }

    fn open(&mut self, task: TaskId) -> Channel {
        let opened = &mut self.opened[usize::from(task == LIVE)];
        *opened += 1;
        // No server bars these sources.
        self.client.channel(TaskId(4 * *opened), task).unwrap()
    }

    fn fill(&mut self) {
        let mut channels: Vec<_> = (0..self.settings.places_for_one()).map(|_| self.open(LIVE)).collect();
        self.wait("every place is taken", |probe| probe.client.stats().channels.iter().all(|it| it.credit > 0));
        let extra = self.client.channel(TaskId(0), LIVE).unwrap();
        self.wait("one more is refused", |_| extra.lost_reason().is_some_and(|it| it == LostReason::ChannelLimit));
        channels.drain(..).for_each(|channel| channel.finish().unwrap());
        self.wait("every place is given back", |probe| probe.ends == probe.opened);
    }

    /// Sends a channel with one message, one marker or nothing. Returns it if it is still waiting for room after `time`.
    fn send_short(&mut self, task: TaskId, kind: u8, time: Duration) -> Option<Channel> {
        let mut channel = self.open(task);
        let mut send = |_: &Self| match kind {
            0 => true,
            1 => tried(channel.try_send(b"short")).map(Result::unwrap).is_ready(),
            _ => tried(channel.try_send_marker(b"short")).map(Result::unwrap).is_ready(),
        };
        if !self.run(time, &mut send) {
            return Some(channel);
        }
        channel.finish().unwrap();
        None
    }

    fn pass_a_backlog(&mut self, random: &mut fastrand::Rng) {
        self.is_stalled = true;
        while may_open(&self.client, STALLED, self.settings) {
            let waiting = self.send_short(STALLED, random.u8(..3), Duration::from_millis(random.u64(..150)));
            waiting.into_iter().for_each(|channel| channel.finish().unwrap());
        }
        self.run(Duration::from_millis(random.u64(..1000)), |_| false);
        for _ in 0..2 * self.settings.max_channels {
            self.wait("there is room for a live channel", |probe| may_open(&probe.client, LIVE, probe.settings));
            assert!(self.send_short(LIVE, random.u8(..3), PATIENCE).is_none(), "a stalled task holds up a live one");
        }
        self.wait("the live task has had every channel", |probe| probe.ends[1] == probe.opened[1]);
        self.is_stalled = false;
        self.wait("the stalled task has had every channel", |probe| probe.ends == probe.opened);
    }
}
