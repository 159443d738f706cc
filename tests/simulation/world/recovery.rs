//! The second part of a run: the faults stop, and everything has to move again and come to an end.

use super::World;
use super::audit::far_end;
use super::flow::Item;
use super::producer::{Job, Producer};
use super::sender::Sender;
use crate::dice::Dice;
use taskwire::{AsyncClient, IConnection, Stats, TaskId};

const ANY_LENS: &[usize] = &[0, 100, 2000, 9000];

impl World {
    pub(super) fn recover(&mut self) {
        self.senders.iter().for_each(|sender| sender.path.heal());
        if self.live_receiver().is_none() {
            self.start_server(&mut Dice::Scripted(&[]));
        }
        self.stop_checkpoints();
        self.pass_the_stalled();
        self.pass_the_held();
        self.drain();
        self.make_last_checkpoint();
        self.count_credit();
        self.close_clients();
        self.check_late_tasks();
        self.probe_places();
        self.close_server();
        self.senders.iter().for_each(|sender| sender.check_changes(&self.ledger));
        self.audit();
        let awaited: Vec<_> = self.senders.iter_mut().flat_map(Sender::awaited).collect();
        self.ledger.settle(self.senders.iter().flat_map(|sender| sender.finished(&self.ledger)).chain(awaited));
    }

    pub(super) fn producers(&self) -> impl Iterator<Item = &Producer> {
        self.senders.iter().flat_map(|sender| &sender.producers)
    }

    /// Has each of `sources` send one more message, and waits until all that they sent is confirmed.
    fn confirm(&mut self, goal: &str, sources: &[TaskId], lens: &[usize], may_wait: fn(&Self, TaskId) -> bool) {
        for producer in self.senders.iter_mut().flat_map(|sender| &mut sender.producers) {
            if sources.contains(&producer.source) {
                let len = lens[self.random.usize(..lens.len())];
                producer.assign(Job::Confirm(Item::Message(len)));
            }
        }
        self.reach(goal, |world| {
            world.producers().all(|p| p.is_idle() || !sources.contains(&p.source) || may_wait(world, p.source))
        });
    }

    /// Stalled tasks and held channels stay so, and must hold up nobody else.
    fn pass_the_stalled(&mut self) {
        let receiver = self.receivers.last_mut().unwrap();
        receiver.consumers.iter_mut().for_each(|consumer| consumer.keeps_markers = false);
        let receiver = self.receivers.last().unwrap();
        let is_free = |source: &TaskId| match self.ledger[*source].target {
            Some(task) => receiver.consumers[task.0 as usize].is_consuming() && !self.ledger[*source].is_held,
            None => !receiver.control.is_stalled,
        };
        let free: Vec<_> = self.producers().map(|producer| producer.source).filter(is_free).collect();
        self.confirm("the channels that nothing holds have delivered", &free, ANY_LENS, Self::is_shut_out);
    }

    /// An urgent marker has to get through a held channel, however full that is.
    fn pass_the_held(&mut self) {
        let (receiver, ledger) = (self.receivers.last().unwrap(), &self.ledger);
        let mut awaited = Vec::new();
        for producer in self.senders.iter_mut().flat_map(|sender| &mut sender.producers) {
            let flow = &ledger[producer.source];
            if flow.is_held && flow.target.is_some_and(|task| receiver.consumers[task.0 as usize].is_consuming()) {
                let is_open = producer.is_leased() && flow.intent.is_none();
                producer.interrupt(Job::Urgent(3));
                awaited.push((flow.source, flow.urgent.len() + usize::from(is_open)));
            }
        }
        self.reach("urgent markers have passed the held ones", |world| {
            let is_owed =
                |source| awaited.iter().any(|it| it.0 == source && world.ledger[source].delivered.urgent < it.1);
            !world.live_sources().into_iter().any(is_owed)
        });
    }

    fn drain(&mut self) {
        for receiver in &mut self.receivers {
            receiver.control.is_stalled = false;
            for task in self.settings.tasks() {
                receiver.register(task, &self.settings);
                let consumer = receiver.consumer(task);
                (consumer.reader.is_stalled, consumer.keeps_markers) = (false, false);
                consumer.release_markers(&mut self.ledger);
            }
        }
        // A queue that has only now been registered has a new aligner.
        self.abandon_checkpoints();
        self.leave_a_place();
        let all: Vec<_> = self.producers().map(|producer| producer.source).collect();
        self.confirm("every channel has delivered", &all, ANY_LENS, |_, _| false);
        self.reach("every flush and close has returned", |world| !world.senders.iter().any(Sender::is_in_a_call));
    }

    /// Credit goes back in steps of less than half a window, so half a window more has to bring back every byte. It
    /// takes a second round if the window was shrinking meanwhile.
    ///
    /// Under a target a channel is sure of no credit until it asks.
    fn count_credit(&mut self) {
        let window = self.settings.guaranteed_window;
        let short_of_credit = |world: &mut Self| -> Vec<_> {
            world.reach("both sides agree on credit, and every task is available", Self::is_at_rest);
            let channels = world.live_clients().flat_map(|(_, stats)| stats.channels);
            channels
                .filter(|it| it.credit < window as u64 && !world.settings.has_target_delay(it.target))
                .map(|channel| channel.source)
                .collect()
        };
        let mut short = short_of_credit(self);
        for _ in 0..2 {
            self.confirm("half a window more has been delivered", &short, &[window / 2], |_, _| false);
            short = short_of_credit(self);
        }
        assert!(short.is_empty(), "flows {short:?} have lost credit\n{}", self.describe());
    }

    fn live_clients(&self) -> impl Iterator<Item = (&AsyncClient, Stats)> {
        let clients = self.senders.iter().filter(|sender| sender.is_open()).filter_map(|sender| sender.client.as_ref());
        clients.map(|client| (client, client.stats())).filter(|(_, stats)| stats.sessions > 0)
    }

    /// The flows that an open client has neither lost nor brought to their end.
    pub(super) fn live_sources(&self) -> Vec<TaskId> {
        self.live_clients().flat_map(|(_, stats)| stats.channels).map(|channel| channel.source).collect()
    }

    fn is_at_rest(&self) -> bool {
        let server = self.receivers.last().unwrap().stats();
        // A target has to take back what an idle channel has earned.
        let most = self.settings.target_delay.map_or(u64::MAX, |_| 2 * self.settings.guaranteed_window as u64 + 1);
        let places: u64 = server.peers.iter().map(|peer| peer.channels).sum();
        places <= server.channels.len() as u64
            && self.live_clients().all(|(client, stats)| {
                stats.borrowed_bytes == 0
                    && stats.channels.iter().all(|own| own.credit <= most)
                    && stats.channels.iter().all(|own| self.ledger[own.source].intent.is_none())
                    && stats
                        .channels
                        .iter()
                        .all(|own| far_end(&server, own).is_some_and(|far| far.credit == own.credit))
                    && self.settings.tasks().all(|task| client.available(task))
            })
    }

    fn close_clients(&mut self) {
        for producer in self.senders.iter_mut().flat_map(|sender| &mut sender.producers) {
            if producer.is_leased() && self.random.u8(..8) > 0 {
                producer.assign(Job::Send(Item::Message(1)));
                producer.assign(Job::Finish);
            }
        }
        self.reach("every channel has been finished", |world| world.producers().all(Producer::is_idle));
        self.senders.iter_mut().for_each(|sender| sender.close(&mut self.ledger));
        self.reach("every client has closed and every session is over", |world| {
            world.network.endpoints() == 0 && !world.senders.iter().any(Sender::is_in_a_call)
        });
        self.audit();
        for stats in self.receivers.iter().filter(|receiver| receiver.is_live()).map(|receiver| receiver.stats()) {
            let left = [stats.borrowed_bytes, stats.queued_bytes, stats.sessions, stats.connections];
            assert!(left == [0; 4] && stats.channels.is_empty(), "something was never given back: {stats:?}");
        }
    }

    /// A channel that came before its task's queue has been heard of, even if it was lost before that.
    fn check_late_tasks(&mut self) {
        let early = self.ledger.flows().iter().filter(|flow| flow.was_early_at == Some(self.receivers.len() - 1));
        let early: Vec<_> = early.filter(|flow| !flow.has_met_a_drop).map(|flow| flow.source).collect();
        // The server remembers only as many as it has places, and none of an earlier epoch.
        if early.is_empty() || self.ledger.flows().len() > self.settings.max_channels {
            return;
        }
        for source in early {
            let flow = &self.ledger[source];
            if self.ledger.clients[flow.client].epoch == self.epoch {
                assert!(flow.outcome.is_some(), "a late task never heard of {flow:?}");
                self.ledger.note("channels that came before their queue");
            }
        }
    }

    fn close_server(&mut self) {
        self.receivers.last_mut().unwrap().close(&mut self.ledger);
        self.reach("every queue has reported its end", |world| {
            world.receivers.iter().all(|receiver| receiver.has_ended())
        });
    }
}
