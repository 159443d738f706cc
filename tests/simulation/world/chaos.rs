//! The first part of a run: random work and random faults.

use super::flow::Item;
use super::ledger::Ledger;
use super::producer::Job;
use super::sender::Sender;
use super::settings::{KIB, LONGEST_CHAOS, LONGEST_MESSAGE, Settings};
use super::{World, trace};
use crate::dice::Dice;
use std::time::Duration;
use taskwire::internals::network::{Direction, Fault, Trap};
use taskwire::{LostReason, Marker};

/// More come only to replace one.
const USUAL_CLIENTS: usize = 6;
const MOST_FLOWS_PER_CLIENT: usize = 8;

impl World {
    pub(super) fn suffer(&mut self, dice: &mut Dice<'_>) {
        let count = if matches!(dice, Dice::Scripted(_)) { 300 } else { dice.size(20..=300) };
        for _ in 0..count {
            if dice.is_spent() || self.network.elapsed() > LONGEST_CHAOS + self.time_at_rest {
                break;
            }
            match dice.index(if self.settings.aligner.is_some() { 23 } else { 20 }) {
                0..=4 => self.pass_time(dice),
                5..=9 => self.disturb_producer(dice),
                10 | 11 => self.disturb_path(dice),
                12 | 13 => self.disturb_consumer(dice),
                14 => self.disturb_client(dice),
                15 if dice.one_in(3) => self.fence(dice),
                15 if self.settings.has_tight_limits() && dice.one_in(2) => self.replace_client(dice),
                15 => self.disturb_server(dice),
                16..=18 => self.signal(dice),
                19 if dice.one_in(6) => self.suspend(dice),
                19 => self.cancel(dice),
                _ => self.coordinate(dice),
            }
        }
    }

    pub(super) fn pass_time(&mut self, dice: &mut Dice<'_>) {
        let time = dice.millis(&[0, 1, 3, 10, 30, 30, 120, 400]);
        // Stopping early lets the next event strike in the middle of things.
        let steps = dice.pick(&[1, 3, 10, 30, 100, 300]);
        trace!("{:?}: up to {steps} steps or {time:?}", self.network.elapsed());
        if dice.one_in(16) {
            self.network.skip(time);
        }
        let limit = self.network.now() + time;
        (0..steps).all(|_| self.step(limit));
        self.audit();
    }

    fn disturb_producer(&mut self, dice: &mut Dice<'_>) {
        let sender = dice.index(self.senders.len());
        let (sender, ledger, settings) = (&mut self.senders[sender], &mut self.ledger, &self.settings);
        let producer = dice.index(sender.producers.len());
        let (Some(client), producer) = (&sender.client, &mut sender.producers[producer]) else { return };
        let (item, count) = match dice.index(16) {
            0 | 1 => (Item::Message(dice.size(0..=3)), dice.size(1..=40)),
            2..=4 => (Item::Message(dice.size(0..=300)), dice.size(1..=30)),
            5..=8 => (Item::Message(dice.size(300..=1500)), dice.size(1..=12)),
            9 => (Item::Message(settings.guaranteed_window - dice.size(0..=8)), dice.size(1..=2)),
            10 | 11 => (Item::Message(dice.size(KIB..=12 * KIB)), dice.size(1..=3)),
            12 if settings.is_long => (Item::Message(400 * KIB), dice.size(40..=80)),
            12 if settings.is_large => (Item::Message(dice.size(KIB..=LONGEST_MESSAGE)), dice.size(1..=2)),
            12 if dice.one_in(4) => (Item::Message(64 * KIB - 2 + dice.size(0..=4)), 1),
            _ if !producer.is_leased() => (Item::Message(0), 1),
            13 => (Item::Marker(dice.size(0..=Marker::MAX_SIZE)), dice.size(1..=5)),
            _ => (Item::Marker(dice.size(0..=20)), 1),
        };
        if (settings.max_message_size + 1..=sender.settings.max_message_size).contains(&item.len()) {
            ledger.excuse(&LostReason::MessageTooLarge);
        }
        let choice = dice.index(32);
        trace!("flow {}: action {choice} with {count} of {item:?}", producer.source);
        match choice {
            0..=17 => (0..count).for_each(|_| producer.assign(Job::Send(item))),
            18..=21 => producer.assign(Job::Confirm(item)),
            22..=26 => (0..count).for_each(|_| producer.try_once(Job::Send(item), client, ledger)),
            27 | 28 => producer.give_up(client, ledger),
            29 if ledger.excuses_nothing() => producer.lease(client, settings, ledger),
            30 if producer.is_leased() => producer.assign(Job::Finish),
            31 if producer.is_leased() => producer.abandon(ledger),
            _ => {}
        }
    }

    /// Has a producer send urgent markers or progress.
    fn signal(&mut self, dice: &mut Dice<'_>) {
        let sender = dice.index(self.senders.len());
        let sender = &mut self.senders[sender];
        let mut leased: Vec<_> = sender.producers.iter_mut().filter(|producer| producer.is_leased()).collect();
        let (Some(client), count @ 1..) = (&sender.client, leased.len()) else { return };
        let producer = leased.swap_remove(dice.index(count));
        let (job, count) = match dice.index(16) {
            0..=4 => (Job::Urgent(dice.size(0..=20)), dice.size(1..=3)),
            5 | 6 => (Job::Urgent(dice.size(0..=Marker::MAX_SIZE)), dice.size(1..=5)),
            7 => (Job::Urgent(Marker::MAX_SIZE), dice.size(1..=3)),
            8..=13 => (Job::Progress, dice.size(1..=3)),
            _ => (Job::Progress, dice.size(1..=30)),
        };
        let between = [Item::Message(0), Item::Message(dice.size(0..=1500)), Item::Marker(1)];
        let (between, choice) = (Job::Send(dice.pick(&between)), dice.index(32));
        trace!("flow {}: action {choice} with {count} of {job:?} and {between:?}", producer.source);
        for _ in 0..count {
            match choice {
                0..=11 => producer.interrupt(job),
                12..=15 => producer.try_once(job, client, &mut self.ledger),
                16..=22 => [between, job].into_iter().for_each(|job| producer.assign(job)),
                _ => producer.assign(job),
            }
        }
        match choice {
            21..=26 => producer.assign(Job::Flush),
            27 => producer.assign(Job::Finish),
            15 => producer.abandon(&mut self.ledger),
            _ => {}
        }
    }

    fn cancel(&mut self, dice: &mut Dice<'_>) {
        let (index, choice) = (dice.index(self.senders.len()), dice.index(16));
        let (sender, ledger) = (&mut self.senders[index], &mut self.ledger);
        let producer = dice.index(sender.producers.len());
        trace!("client {index}: cancelling {choice}, at flow {}", sender.producers[producer].source);
        match choice {
            0..=4 if sender.producers[producer].is_leased() => {
                if choice == 0 {
                    sender.flush(ledger);
                }
                sender.producers[producer].abort(ledger);
                if choice < 3 {
                    sender.flush(ledger);
                    sender.open(&self.settings, dice, ledger);
                }
            }
            5 if self.settings.is_harsh => {
                let last_acts: [fn(&mut Sender, &mut Ledger); 3] = [|_, _| {}, Sender::flush, Sender::close];
                dice.pick(&last_acts)(sender, ledger);
                sender.abort(ledger);
            }
            _ => sender.take_loss(ledger),
        }
    }

    fn disturb_path(&mut self, dice: &mut Dice<'_>) {
        let sender = dice.index(self.senders.len());
        let path = &self.senders[sender].path;
        let direction = dice.pick(&[Direction::ToServer, Direction::ToClient]);
        let farthest = dice.pick(&[0, 100, if direction == Direction::ToServer { 10_000 } else { 300 }]);
        let fault = match dice.index(8) {
            0..=2 => Fault::Cut,
            3 => Fault::HalfOpen,
            4 => Fault::BlackHole,
            5 | 6 => Fault::Flip(dice.size(1..=255) as u8),
            _ => Fault::Delay(Duration::from_millis(dice.number(1..=1200))),
        };
        let trap = Trap { direction, after: dice.size(0..=farthest), fault };
        let choice = dice.index(16);
        trace!("path {sender}: action {choice} with {trap:?}");
        match choice {
            0..=7 => path.set_trap(trap),
            8..=10 => path.plan_trap(trap),
            11 => path.set_blocked(true),
            _ => path.set_blocked(false),
        }
    }

    fn disturb_consumer(&mut self, dice: &mut Dice<'_>) {
        // Mostly the latest server, since the others get nothing new.
        let age = usize::from(dice.one_in(8));
        let Some(receiver) = self.receivers.iter_mut().nth_back(age) else { return };
        let (task, choice) = (self.settings.any_task(dice), dice.index(16));
        trace!("task {task} of age {age}: action {choice}");
        match choice {
            0..=2 => receiver.consumer(task).reader.is_stalled = true,
            3 | 4 => receiver.consumer(task).reader.is_stalled = false,
            5..=7 => (0..dice.size(1..=4)).for_each(|_| receiver.receive(task, &mut self.ledger)),
            8 | 9 => receiver.consumer(task).keeps_markers = !dice.one_in(4),
            10 | 11 => receiver.consumer(task).release_markers(&mut self.ledger),
            12 => receiver.control.is_stalled ^= true,
            13 if self.settings.is_harsh => {
                self.ledger.drop_queue(task);
                receiver.drop_queue(task, &mut self.ledger);
            }
            _ => receiver.register(task, &self.settings),
        }
    }

    fn disturb_client(&mut self, dice: &mut Dice<'_>) {
        let (index, choice, count) = (dice.index(self.senders.len()), dice.index(16), self.senders.len());
        let (sender, ledger) = (&mut self.senders[index], &mut self.ledger);
        trace!("client {index}: action {choice}");
        match choice {
            0..=4 if sender.producers.len() <= MOST_FLOWS_PER_CLIENT => {
                sender.open(&self.settings, dice, ledger);
            }
            14 | 15 if sender.producers.len() <= 2 * MOST_FLOWS_PER_CLIENT && dice.one_in(2) => {
                (0..dice.size(1..=5)).for_each(|_| send_short_flow(sender, &self.settings, dice, ledger));
            }
            5..=7 => sender.flush(ledger),
            8..=10 => sender.time_out(self.settings.is_harsh, ledger),
            11 if dice.one_in(2) => sender.close(ledger),
            12 if dice.one_in(2) => sender.abandon(ledger),
            13 if self.settings.is_harsh && dice.one_in(2) => {
                [LostReason::ReactorStopped, LostReason::SessionExpired]
                    .iter()
                    .for_each(|reason| ledger.excuse(reason));
                self.network.crash_client(&sender.path, dice.one_in(2));
                self.start_successor(index, dice);
            }
            _ if count < USUAL_CLIENTS => self.start_client(dice),
            _ => {}
        }
    }

    fn disturb_server(&mut self, dice: &mut Dice<'_>) {
        let Some(receiver) = self.receivers.last_mut().filter(|receiver| receiver.is_live()) else {
            trace!("a server starts");
            return self.start_server(dice);
        };
        if !self.settings.is_harsh || !dice.one_in(8) {
            return;
        }
        let has_crashed = dice.one_in(2);
        trace!("the server stops (crashed: {has_crashed})");
        if has_crashed {
            self.ledger.excuse(&LostReason::ReactorStopped);
            self.network.crash_servers(dice.one_in(2));
        } else {
            self.ledger.excuse(&LostReason::ServerClosed);
        }
        receiver.close(&mut self.ledger);
        self.ledger.excuse(&LostReason::ServerRestarted);
        if dice.one_in(2) {
            self.start_server(dice);
            self.start_client(dice);
        }
    }
}

/// Starts a flow with one message, one marker or nothing in it, and finishes it if it has a `Channel`.
fn send_short_flow(sender: &mut Sender, settings: &Settings, dice: &mut Dice<'_>, ledger: &mut Ledger) {
    let before = sender.producers.len();
    sender.open(settings, dice, ledger);
    let (Some(producer), Some(client)) = (sender.producers.get_mut(before), &sender.client) else { return };
    if producer.is_leased() {
        let item = dice.pick(&[None, Some(Item::Marker(1)), Some(Item::Message(1))]);
        item.map(Job::Send).into_iter().chain([Job::Finish]).for_each(|job| producer.assign(job));
    } else {
        producer.assign(Job::Send(Item::Message(1)));
    }
    producer.act(client, ledger);
}
